"""Runs a reward model: on evaluation rows, on questions, and as another model's reward. Only children import this."""

from collections.abc import Generator, Iterator, Sequence
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor

from regraft.data.preferences import Text, read_asked
from regraft.data.rows import Fields, Row, RowError, Template, as_text, columns_in, with_plain_names
from regraft.data.tokenize import Encoded, Encoder
from regraft.evaluation.results import Outcome
from regraft.evaluation.rewards.records import Attempt
from regraft.inference.loading import LoadedModel
from regraft.models.base import SCALAR_HEAD, SCORE_LAYER
from regraft.models.loading import Model, max_positions, without_peft
from regraft.objectives.embedding.embedding_tokenizer import Tokens
from regraft.objectives.embedding.forward import TextPooler
from regraft.objectives.reward_model.preparation import PairEncoder, WholeTurns
from regraft.objectives.reward_model.serving import Scores, ScoringJob
from regraft.objectives.sft.own_answers import OpenLayout, supervised_format
from regraft.objectives.sft.scoring import Rows, Scorer
from regraft.system.jobs import ProgressEvent

POOLING: Final = "lasttoken"
_ROWS_AT_ONCE, _UNLIMITED = 512, 2**31
_ONE_TOKEN = "a"


def scores_of(model: Model, vectors: Tensor) -> Tensor:
    scores: Tensor = without_peft(model).get_submodule(SCORE_LAYER)(vectors.to(model.dtype))
    return scores[:, 0].float()


class _Head:
    """Scores sequences of tokens."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._model, self.longest = loaded.model, max_positions(loaded.model) or _UNLIMITED
        self._pooled = TextPooler(loaded, POOLING, self.longest)

    @torch.no_grad()
    def __call__(self, sequences: Sequence[list[int]]) -> list[float]:
        weight = self._model.get_submodule(SCORE_LAYER).weight
        if not sequences or not (weight.is_meta or weight.any()):  # That of a base.
            return [0.0] * len(sequences)
        return scores_of(self._model, self._pooled.embed(list(map(Tokens, sequences)))).tolist()


class PairScorer(Scorer):
    def _make_encoder(self) -> Encoder:
        return self._loaded.encoder(self._eval_job.prompt_format, self._eval_job.max_length, PairEncoder)

    def _score_new(self, rows: Rows, allowance: int, labels: list[str]) -> Generator[ProgressEvent, None, None]:
        head, positions = _Head(self._loaded), list(rows)
        for start in range(0, len(positions), _ROWS_AT_ONCE):
            some = positions[start : start + _ROWS_AT_ONCE]
            scores = iter(head([one.input_ids for at in some for one in rows[at].examples if one]))
            for at in some:
                good, bad = (next(scores) if one else None for one in rows[at].examples)
                self._found[at] |= _as_an_outcome(good, bad)
            yield self._progress(start + len(some), len(positions), "scores")

    def _vocabulary(self) -> str:
        return self._eval_job.prompt_format.task

    def _computed_part(self, outcome: Outcome) -> dict[str, Any]:
        return outcome.model_dump(include={"log_ratios", "loss_sum", "prediction"})

    def _label_tokens(self, encoded: Encoded) -> int:
        return 1


def _as_an_outcome(good: float | None, bad: float | None) -> dict[str, Any]:
    shown = ", ".join(f"{side} {score:.2f}" for side, score in {"good": good, "bad": bad}.items() if score is not None)
    loss = float(np.logaddexp(0, (bad or 0) - (good or 0)))
    return {"log_ratios": (good, bad), "loss_sum": loss, "prediction": shown}


class Runner:
    """Scores single answers, in the format that the model was trained on."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._format, self._title, self.head = loaded.prompt_format, loaded.eval_model.title, _Head(loaded)
        self._layout = OpenLayout(self._format, section="the model's data")
        self._encoder = loaded.encoder_up_to(supervised_format(self._format), _UNLIMITED, WholeTurns)
        self.columns = columns_in(self._format.prompt or "{prompt}")
        self._answer = Template(self._format.completion or "{completion}", "the model's completion template", True)
        self.example: Fields = dict.fromkeys([*self.columns, *self._answer.columns], "Hello")

    def of_attempts(self, attempts: Sequence[Attempt]) -> list[float]:
        return self.head([self.tokens(self._asked_in(one), one.answer, one.origin) for one in attempts])

    def _asked_in(self, attempt: Attempt) -> Fields:
        if self._format.prompt and (len(self.columns) > 1 or set(self.columns) <= attempt.fields.keys()):
            return attempt.fields
        if self._format.prompt or self._format.asked_as != "chat":
            return dict.fromkeys(self.columns, attempt.question)
        return {"messages": attempt.messages, "tools": attempt.tools}

    def tokens_of_row(self, fields: Fields, origin: str) -> list[int]:
        """For a row that holds its answer."""
        try:
            return self.tokens(fields, self._answer_in(fields), origin)
        except RowError as error:
            raise Row(fields, origin).error(error) from None

    def _answer_in(self, fields: Fields) -> Text:
        plain = with_plain_names(fields)
        if self._format.prompt:
            return as_text(plain["completion"]) if "completion" in plain else self._answer.render(fields)
        judged = read_asked(fields)
        if (answer := judged.bad if judged.good is None else judged.good) is None:
            raise RowError("it has no answer to score. Add 'completion', or end 'messages' with the assistant's")
        return answer

    def tokens(self, asked: Fields, answer: Text, origin: str) -> list[int]:
        """A sampled answer may be empty, which no training row is. It is then only its ending."""
        is_empty, row = isinstance(answer, str) and not answer.strip(), Row(asked, origin)
        try:
            encoded = self._encoder.encode(
                Row(self._layout.answered(asked, _ONE_TOKEN if is_empty else answer), origin)
            )
        except RowError as error:
            raise row.error(f"{self._title} cannot read it: {error}") from None
        if not encoded.question or len(prompt := encoded.question.prompt_ids) >= self.head.longest:
            raise row.error(f"its prompt is empty, or longer than {self._title} takes. Change it")
        return (prompt + encoded.examples[-1].input_ids[len(prompt) + is_empty :])[: self.head.longest]


def score_all(job: ScoringJob) -> Iterator[ProgressEvent]:
    runner, scores = Runner(LoadedModel(job.eval_model, SCALAR_HEAD)), list[float]()
    sequences = [runner.tokens_of_row(*row) for row in job.rows]
    for start in range(0, len(sequences), _ROWS_AT_ONCE):
        scores += runner.head(sequences[start : start + _ROWS_AT_ONCE])
        yield ProgressEvent(done=len(scores), total=len(sequences), note="scores")
    Scores(scores=scores).save(job.out)
