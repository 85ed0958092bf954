"""Runs a classifier, on evaluation rows or for `regraft predict`. Only children import this."""

import logging
import math
from collections.abc import Generator, Iterator, Sequence

import numpy as np

from regraft.data.store import EvalRow, read_eval_rows, sample
from regraft.evaluation.eval_job import EvalJob
from regraft.evaluation.results import Outcome, Outcomes, model_labelled
from regraft.evaluation.rewards.records import Attempt
from regraft.inference.loading import LoadedModel
from regraft.models.base import LABEL_HEAD
from regraft.models.metadata import TrainedRows
from regraft.objectives.classification.classifier import Classifier, Floats
from regraft.objectives.classification.layout import TASK, LabelEncoder, LabelLayout, Labelled, as_answer
from regraft.objectives.classification.preparation import input_hash
from regraft.objectives.classification.serving import Label, LabellingJob, Labels
from regraft.objectives.embedding.embedding_tokenizer import Tokens
from regraft.objectives.embedding.forward import Embedder
from regraft.system.jobs import ProgressEvent

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 2048
_UNKNOWN_LABEL = 1e-6
"""The probability that stands in for a label which the model does not have, so that its loss is finite."""


class Runner:
    def __init__(self, loaded: LoadedModel) -> None:
        model = loaded.eval_model
        self._title, self.classifier = model.title, Classifier.read(model.adapter or model.folder, model.title)
        assert model.metadata
        embedding = model.metadata.prompt_format.embedding
        assert embedding
        self._encoder, self._embedder = LabelEncoder(loaded.tokenizer, embedding), Embedder(loaded, embedding)

    def run(self, rows: Sequence[list[str]]) -> Iterator[tuple[list[tuple[Floats, Tokens]], ProgressEvent]]:
        """Some rows at a time: each one's probabilities, and its tokens."""
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            tokens = self._encoder.encode(rows[start : start + _ROWS_AT_ONCE])
            found = self.classifier.probabilities(self._embedder.unit_vectors(tokens).cpu().numpy())
            event = ProgressEvent(done=start + len(tokens), total=len(rows), note=f"labels of {self._title}")
            yield list(zip(found, tokens, strict=True)), event

    def labels_of(self, rows: Sequence[list[str]]) -> list[list[str]]:
        return [self.classifier.decide(line).labels for found, _ in self.run(rows) for line, _ in found]


def score(loaded: LoadedModel, eval_job: EvalJob, share: int, shares: int) -> Generator[ProgressEvent, None, Outcomes]:
    layout, runner = LabelLayout(eval_job.prompt_format), Runner(loaded)
    chosen = sample(read_eval_rows(eval_job.rows.path), eval_job.limit)
    usable = [(held, read) for held in chosen if not (read := layout.read_row(held.row)).dropped_because]
    as_lists = runner.classifier.is_multi_label or any(len(read.labels) != 1 for _, read in usable)
    own = usable[len(usable) * share // shares : len(usable) * (share + 1) // shares]
    judge = _Judge(runner.classifier, TrainedRows(loaded.eval_model.adapter or loaded.eval_model.folder), as_lists)
    outcomes: list[Outcome] = []
    for found, event in runner.run([read.texts for _, read in own]):
        outcomes += [judge.outcome(*row, line) for row, (line, _) in zip(own[len(outcomes) :], found, strict=False)]
        yield event
    return Outcomes(rows=outcomes, too_long=len(chosen) - len(usable), labels=runner.classifier.labels, vocabulary=TASK)


class _Judge:
    def __init__(self, classifier: Classifier, trained: TrainedRows, as_lists: bool) -> None:
        self._classifier, self._trained, self._as_lists = classifier, trained, as_lists
        self._numbers = {label: number for number, label in enumerate(classifier.labels)}

    def outcome(self, held: EvalRow, read: Labelled, probabilities: Floats) -> Outcome:
        decided, reference = self._classifier.decide(probabilities), as_answer(read.labels, self._as_lists)
        answer, row_id = as_answer(decided.labels, self._as_lists), held.row.id
        return Outcome(
            row_id=f"{row_id:016x}",
            group=f"{held.group:016x}",
            in_training=self._trained.has_any([row_id, input_hash(read)]),
            loss_sum=self._loss(probabilities, read.labels),
            label_tokens=1,
            label_bytes=len(reference.encode()),
            row=held.fields,
            prompt="\n".join(read.texts),
            reference=reference,
            prediction=answer,
            choice=answer,
            confidence=decided.confidence,
            abstains=decided.abstains if self._classifier.abstention else None,
            has_label_lists=self._as_lists or None,
            **model_labelled(held.fields),
        )

    def _loss(self, probabilities: Floats, labels: list[str]) -> float:
        known = [self._numbers[label] for label in labels if label in self._numbers]
        if self._classifier.is_multi_label:
            chances = np.where(np.isin(np.arange(len(probabilities)), known), probabilities, 1 - probabilities)
        else:
            chances = probabilities[known] if len(labels) == 1 else np.zeros(1)
        unknown = (len(labels) - len(known)) * math.log(_UNKNOWN_LABEL)
        return float(-np.log(np.maximum(chances, _UNKNOWN_LABEL)).sum() - unknown)


def label_all(job: LabellingJob) -> Iterator[ProgressEvent]:
    runner, labels, cut = Runner(LoadedModel(job.eval_model, LABEL_HEAD)), [], 0
    for found, event in runner.run(job.texts):
        labels += [Label.of(runner.classifier.decide(line), runner.classifier.is_multi_label) for line, _ in found]
        cut += sum(tokens.truncated for _, tokens in found)
        yield event
    if cut:
        log.warning("%d of %d texts are longer than the model takes, and were cut.", cut, len(labels))
    Labels(labels=labels).save(job.out)


def label_probabilities(runner: Runner, layout: LabelLayout, label: str, attempts: Sequence[Attempt]) -> list[float]:
    """As a reward. A classifier of two columns gets the prompt and the answer in them."""

    def texts(attempt: Attempt) -> list[str]:
        if len(layout.columns) > 2:
            raise attempt.error(f"a classifier that reads {len(layout.columns)} columns is no reward. Name another")
        given = [attempt.question, attempt.answer] if len(layout.columns) == 2 else [attempt.to_classify]
        return layout.texts(dict(zip(layout.columns_as_written, given, strict=False)))

    number = runner.classifier.labels.index(label)
    return [float(line[number]) for found, _ in runner.run(list(map(texts, attempts))) for line, _ in found]
