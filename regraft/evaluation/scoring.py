"""Runs each model over the held-out rows, and keeps every row's outcome."""

import heapq
import logging
import math
from collections.abc import Generator, Iterator

import torch

from regraft.data import batching
from regraft.data.encoding import Encoder
from regraft.data.examples import Example
from regraft.data.plain_loss import row_losses
from regraft.data.split import EvalRow, read_eval_rows
from regraft.errors import RegraftError
from regraft.evaluation.generation import generate
from regraft.evaluation.jobs import SCORES, Advance, Contestant, EvaluationJob, Scores
from regraft.evaluation.memory import within_memory
from regraft.evaluation.metrics import GENERATED, Outcome, matches_exactly, summarise
from regraft.models.loading import best_device, load_model
from regraft.models.tokenizer import declared_stop_ids, load_tokenizer

log = logging.getLogger(__name__)

_LOSS_BATCH_TOKENS = {"cpu": 1024, "cuda": 4096}
# "auto" max_new_tokens: room for the longest reference and a little more, up to a cap.
_SPARE_TOKENS, _MOST_NEW_TOKENS = 8, 256


def score_models(job: EvaluationJob) -> Iterator[Advance]:
    rows = _chosen_rows(job)
    metrics, counts = {}, {}
    for name, contestant in job.contestants.items():
        outcomes = (yield from _Scorer(name, contestant, job, rows).score()) if rows else []
        lines = (outcome.model_dump_json(exclude_none=True) + "\n" for outcome in outcomes)
        (job.out / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")
        metrics[name], counts[name] = summarise(outcomes, job.metrics), len(outcomes)
    if len(set(counts.values())) > 1:
        log.warning("The tokenizers differ in which rows fit data.max_length, so these many were scored: %s.", counts)
    Scores(metrics=metrics, rows=counts).save(job.out / SCORES)


def _chosen_rows(job: EvaluationJob) -> list[EvalRow]:
    """A limit keeps the rows with the lowest ids, since files are often sorted by label."""
    rows = enumerate(read_eval_rows(job.rows))
    if job.limit:
        lowest = heapq.nsmallest(job.limit, rows, key=lambda item: item[1].row.id)
        return [row for _, row in sorted(lowest)]
    return [row for _, row in rows]


class _Scorer:
    def __init__(self, name: str, contestant: Contestant, job: EvaluationJob, rows: list[EvalRow]) -> None:
        self._name, self._job = name, job
        tokenizer = load_tokenizer(contestant.folder, contestant.trust_remote_code)
        self._encoder = Encoder(tokenizer, contestant.prompt_format, job.max_length, contestant.new_tokens)
        self._stop_ids = self._encoder.stop_ids(declared_stop_ids(contestant.folder))
        encoded_rows = ((row, self._encoder.encode(row.row)) for row in rows)
        self._rows = [(row, encoded) for row, encoded in encoded_rows if encoded.examples]
        self._model = load_model(contestant.folder, job.dtype, contestant.trust_remote_code, best_device())
        self._generates = bool(GENERATED.intersection(job.metrics))

    def score(self) -> Generator[Advance, None, list[Outcome]]:
        losses = yield from self._losses()
        answers = (yield from self._answers()) if self._generates and self._rows else {}
        return [self._outcome(position, loss, answers.get(position)) for position, loss in enumerate(losses)]

    def _losses(self) -> Generator[Advance, None, list[float]]:
        owners = [position for position, (_, encoded) in enumerate(self._rows) for _ in encoded.examples]
        examples = [example for _, encoded in self._rows for example in encoded.examples]
        sums, done = [0.0] * len(self._rows), 0
        for group in batching.group_by_length(list(map(len, examples)), _LOSS_BATCH_TOKENS[self._model.device.type]):
            losses = within_memory(self._row_losses, [examples[member] for member in group])
            for member, loss in zip(group, losses, strict=True):
                sums[owners[member]] += loss
            done += len(group)
            yield Advance(done=done, total=len(examples), note=f"{self._name}'s loss")
        if not math.isfinite(sum(sums)):
            raise RegraftError(f"The {self._name}'s loss is not finite in {self._job.dtype}. Set merge.dtype: fp32.")
        return sums

    @torch.inference_mode()
    def _row_losses(self, examples: list[Example]) -> list[float]:
        return row_losses(self._model, examples).tolist()

    def _answers(self) -> Generator[Advance, None, dict[int, str]]:
        questions = [encoded.question for _, encoded in self._rows if encoded.question]
        allowance = self._job.max_new_tokens
        if allowance == "auto":
            allowance = min(max(question.answer_tokens for question in questions) + _SPARE_TOKENS, _MOST_NEW_TOKENS)
        answers: dict[int, str] = {}
        for batch in generate(self._model, [question.prompt_ids for question in questions], allowance, self._stop_ids):
            answers |= {position: self._encoder.codec.decode(ids) for position, ids in batch.items()}
            yield Advance(done=len(answers), total=len(questions), note=f"{self._name}'s answers")
        return answers

    def _outcome(self, position: int, loss_sum: float, prediction: str | None) -> Outcome:
        row, encoded = self._rows[position]
        question = encoded.question
        return Outcome(
            row_id=f"{row.row.id:016x}",
            in_training=row.in_training,
            loss_sum=loss_sum,
            label_tokens=sum(example.label_count for example in encoded.examples),
            prompt=self._encoder.codec.decode(question.prompt_ids) if question else None,
            reference=question.answer if question else None,
            prediction=prediction,
            exact_match=matches_exactly(prediction, question.answer) if question and prediction is not None else None,
        )
