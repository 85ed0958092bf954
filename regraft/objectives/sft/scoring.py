"""Scores a language model on evaluation rows: each row's loss, answer and likeliest label."""

import logging
import math
from collections.abc import Generator, Iterator
from itertools import chain, islice
from typing import Any

from regraft.data.rows import Row, text_hash
from regraft.data.store import read_eval_rows, sample
from regraft.data.tokenize import Encoded, Encoder
from regraft.errors import RegraftError
from regraft.evaluation.eval_job import EvalJob
from regraft.evaluation.metrics.labels import closed_set
from regraft.evaluation.metrics.text import split_thinking
from regraft.evaluation.results import Outcome, Outcomes, model_labelled
from regraft.forward.paths import ModelPath
from regraft.inference.generation import Answer, choose_path, confidences
from regraft.inference.label_scoring import choose
from regraft.inference.loading import LoadedModel
from regraft.inference.references import Reference, ReferenceReader
from regraft.models.metadata import TrainedRows
from regraft.records import digest
from regraft.system.jobs import ProgressEvent

log = logging.getLogger(__name__)

# "auto" max_new_tokens: room for the longest reference and a little more, up to a cap.
_SPARE_TOKENS, _MOST_NEW_TOKENS = 8, 512

Work = Generator[ProgressEvent, None, None]
Rows = dict[int, Encoded]
"""By their position in the share."""


class Scorer:
    """Scores one share of the rows. What the outcomes depend on is taken from all of them."""

    def __init__(self, loaded: LoadedModel, eval_job: EvalJob, share: int, shares: int) -> None:
        self._loaded, self._eval_job = loaded, eval_job
        self._encoder = self._make_encoder()
        solved = [Row(fields, "evaluate.shots") for fields in eval_job.rows.shots or ()]
        self._shots = {"shots": [f"{one:016x}" for one in self._encoder.put_first(solved)]} if solved else {}
        self._stop_ids = loaded.stop_ids(self._encoder)
        chosen = sample(read_eval_rows(eval_job.rows.path), eval_job.limit)
        self._all = [(held, encoded) for held in chosen if (encoded := self._encoder.encode(held.row)).examples]
        self._too_long = len(chosen) - len(self._all)
        self._all_questions = [encoded.question for _, encoded in self._all if encoded.question]
        self._rows = self._all[len(self._all) * share // shares : len(self._all) * (share + 1) // shares]
        self._found: list[dict[str, Any]] = [{"loss_sum": 0.0} for _ in self._rows]

    def _make_encoder(self) -> Encoder:
        return self._loaded.encoder(self._eval_job.prompt_format, self._eval_job.max_length)

    def score(self) -> Generator[ProgressEvent, None, Outcomes]:
        labels, allowance = self._labels(), self._allowance()
        basis = digest(self._loaded.dtype, allowance, labels if self._eval_job.chooses else None)
        if new := self._take_known(basis):
            yield from self._score_new(new, allowance, labels)
        return Outcomes(
            rows=list(self._outcomes()),
            too_long=self._too_long,
            labels=list(dict.fromkeys(split_thinking(label)[1] for label in labels)),
            vocabulary=self._vocabulary(),
            basis=basis,
        )

    def _score_new(self, rows: Rows, allowance: int, labels: list[str]) -> Work:
        path = self._choose_path()
        yield from self._add_losses_and_answers(path, rows, allowance)
        if self._all_questions and self._eval_job.chooses:
            yield from self._add_choices(path, rows, labels)

    def _choose_path(self) -> ModelPath:
        return choose_path(self._loaded.model, [one.input_ids for _, own in self._all for one in own.examples if one])

    def _vocabulary(self) -> str:
        """Losses are compared for each token only where this is the same."""
        return digest(self._loaded.tokenizer.get_vocab())

    def _labels(self) -> list[str]:
        """Those of all rows, since a limit must not make the choice easier."""
        if self._eval_job.labels is None:
            return []
        questions = (self._encoder.encode(held.row).question for held in read_eval_rows(self._eval_job.rows.path))
        return closed_set([*(question.answer for question in questions if question), *self._eval_job.labels])

    def _allowance(self) -> int:
        """Of new tokens. It is 0 if no answers are wanted."""
        stated = self._eval_job.max_new_tokens if self._all_questions else None
        if stated != "auto":
            return stated or 0
        return min(max(question.answer_tokens for question in self._all_questions) + _SPARE_TOKENS, _MOST_NEW_TOKENS)

    def _take_known(self, basis: str) -> Rows:
        """Returns the rows that are left to score."""
        known, new = self._eval_job.known(basis), Rows()
        for position, (held, encoded) in enumerate(self._rows):
            if (outcome := known.get(held.row.id)) and outcome.tokens_hash == _tokens_hash(encoded):
                self._found[position] = self._computed_part(outcome)
            else:
                new[position] = encoded
        if len(new) < len(self._rows):
            reused = len(self._rows) - len(new), len(self._rows), self._loaded.eval_model.title
            log.info("On %d of %d rows, the outcomes of %s are known from before.", *reused)
        return new

    def _computed_part(self, outcome: Outcome) -> dict[str, Any]:
        answer = {"prediction", "cut_short"} if self._eval_job.max_new_tokens and self._all_questions else set()
        others = outcome.model_dump(include={"thinking", "confidence", "choice", "log_probs"}, exclude_defaults=True)
        return outcome.model_dump(include={"loss_sum", *answer}) | others

    def _add_losses_and_answers(self, path: ModelPath, rows: Rows, allowance: int) -> Work:
        by_row = {position: self._references(encoded, allowance > 0) for position, encoded in rows.items()}
        owners = [position for position, own in by_row.items() for _ in own]
        references = [one for own in by_row.values() for one in own]
        done, total = 0, len(references) + sum(one.prompt is not None for one in references)
        losses: dict[int, float] = {}
        for scored in ReferenceReader(path, references, allowance, self._stop_ids).score():
            self._require_finite(sum(scored.losses.values()))
            losses |= scored.losses
            self._add_answers(path, scored.answers, owners, references)
            done += len(scored.losses) + len(scored.answers)
            yield self._progress(done, total, "losses and answers" if allowance else "loss")
        in_order = (losses[number] for number in range(len(references)))
        for position, own in by_row.items():
            self._found[position] |= self._of_losses(rows[position], list(islice(in_order, len(own))))

    def _references(self, encoded: Encoded, with_answer: bool) -> list[Reference]:
        """A row's question is answered at the end of its last example."""
        *earlier, last = encoded.examples
        prompt = encoded.question.prompt_ids if encoded.question and with_answer else None
        return [*map(Reference, earlier), Reference(last, prompt)]

    def _of_losses(self, encoded: Encoded, losses: list[float]) -> dict[str, Any]:
        return {"loss_sum": sum(losses)}

    def _label_tokens(self, encoded: Encoded) -> int:
        return sum(example.label_count for example in encoded.examples)

    def _require_finite(self, loss: float) -> None:
        if not math.isfinite(loss):
            title, dtype = self._loaded.eval_model.title, self._loaded.dtype
            raise RegraftError(f"The loss of {title} is not finite in {dtype}. Use fp32 (merge.dtype, or --dtype).")

    def _add_answers(
        self, path: ModelPath, answers: dict[int, Answer], owners: list[int], references: list[Reference]
    ) -> None:
        for number, answer in answers.items():
            thinking, prediction = split_thinking(self._encoder.codec.decode(answer.ids))
            own = self._encoder.own_answer(prediction)
            self._found[owners[number]] |= {"prediction": own, "cut_short": answer.cut_short and own == prediction}
            self._found[owners[number]] |= {"thinking": thinking} if thinking else {}
        if self._eval_job.needs_confidence:
            prompts = {number: references[number].prompt or [] for number in answers}
            for number, confidence in confidences(path, prompts, answers).items():
                self._found[owners[number]]["confidence"] = confidence

    def _add_choices(self, path: ModelPath, rows: Rows, labels: list[str]) -> Work:
        prompts = {position: encoded.question.prompt_ids for position, encoded in rows.items() if encoded.question}
        codec, owners, done = self._encoder.codec, list(prompts), 0
        a_prompt = codec.decode(self._all_questions[0].prompt_ids)
        label_ids = [[*codec.encode_after(a_prompt, label), self._stop_ids[0]] for label in labels]
        for batch in choose(path, list(prompts.values()), label_ids):
            for number, label in batch.items():
                self._found[owners[number]]["choice"] = split_thinking(labels[label])[1]
            done += len(batch)
            yield self._progress(done, len(prompts), "likeliest labels")

    def _progress(self, done: int, total: int, what: str) -> ProgressEvent:
        where = f" on {self._eval_job.set_name}" if self._eval_job.set_name else ""
        return ProgressEvent(done=done, total=total, note=f"{what} of {self._loaded.eval_model.title}{where}")

    def _outcomes(self) -> Iterator[Outcome]:
        eval_model = self._loaded.eval_model
        trained = TrainedRows(eval_model.adapter or eval_model.folder)
        for (held, encoded), found in zip(self._rows, self._found, strict=True):
            if question := encoded.question:
                prompt = self._encoder.codec.decode(question.prompt_ids)
                found |= {"row": held.fields, "prompt": prompt, "reference": split_thinking(question.answer)[1]}
                found |= {"references": listed} if (listed := self._encoder.layout.references(held.fields)) else {}
            row_id, (*earlier_prompts, last_prompt) = held.row.id, encoded.prompt_hashes
            yield Outcome(
                row_id=f"{row_id:016x}",
                group=f"{held.group:016x}",
                in_training=trained.has_any([row_id, *last_prompt]),
                earlier_turn_in_training=trained.has_any([*chain(*earlier_prompts)]),
                turns=len(encoded.prompt_hashes),
                truncated=encoded.truncated,
                label_tokens=self._label_tokens(encoded),
                label_bytes=encoded.label_bytes,
                tokens_hash=_tokens_hash(encoded),
                **found | self._shots | model_labelled(held.fields),
            )


def _tokens_hash(encoded: Encoded) -> str:
    return f"{text_hash(repr(encoded.examples)):016x}"
