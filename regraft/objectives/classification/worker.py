"""The child process's side of the baseline, and of the choice between it and the fine-tuned model."""

import logging
import shutil
from collections.abc import Generator, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from regraft.inference.loading import LoadedModel
from regraft.lora.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, START
from regraft.lora.initialisation import create_adapter
from regraft.lora.lookup import LoadOptions
from regraft.models.loading import best_device
from regraft.objectives.classification import fitting
from regraft.objectives.classification.anchors import Anchors
from regraft.objectives.classification.classifier import CLASSIFIER, Classifier, Score, Selection
from regraft.objectives.classification.fitting import Layer, Rows
from regraft.objectives.classification.steps import (
    ADAPTER,
    ANCHORS,
    BASELINE,
    TRAINING_LAYER,
    Baseline,
    FittingJob,
    Suspect,
)
from regraft.objectives.classification.store import LabelStore
from regraft.objectives.embedding.forward import Embedder
from regraft.registry.lookup import of_adapter
from regraft.system.jobs import ProgressEvent

log = logging.getLogger(__name__)

_ROWS_AT_ONCE, _MOST_SUSPECTS = 2048, 10_000


class _Fitter:
    """Of all training rows, in an order that does not depend on the files'."""

    def __init__(self, job: FittingJob) -> None:
        self._job, self.store = job, LabelStore(job.blank.data)
        self.order = self.store.canonical_order()
        self.calibrates = self._tensor(self.store.calibrates[self.order])
        self.groups = self._tensor(self.store.groups[self.order])
        self._targets = self._tensor(self.store.targets(self.order))
        self._needs_a_label = bool(self._targets.ndim == 1 or self._targets.any(1).all())

    def embed(self, adapter: Path, title: str) -> Generator[ProgressEvent, None, Rows]:
        job, embedding = self._job, self._job.blank.metadata.prompt_format.embedding
        assert embedding
        loading = LoadOptions(dtype=job.precision, trust_remote_code=job.blank.base.trust_remote_code)
        model = LoadedModel(of_adapter(adapter, job.blank.base, title, loading), job.blank.base.head)
        embedder, positions, parts = Embedder(model, embedding), self.order.tolist(), []
        for start in range(0, len(positions), _ROWS_AT_ONCE):
            parts.append(embedder.unit_vectors(list(map(self.store.tokens, positions[start : start + _ROWS_AT_ONCE]))))
            yield ProgressEvent(done=start + len(parts[-1]), total=len(positions), note=f"vectors of {title}")
        weights = self._tensor(self.store.index["weight"][positions]).float()
        return Rows(torch.cat(parts).to(best_device()), self._targets, weights, len(self.store.labels.names))

    def calibrated(self, layer: Layer, aside: Rows) -> tuple[Layer, Score]:
        layer = layer.rescaled(*fitting.calibration(layer(aside.vectors), aside.targets))
        return layer, fitting.score(layer(aside.vectors), aside.targets, self._needs_a_label)

    def best_strength(self, layers: dict[float, Layer], aside: Rows) -> tuple[float, Score | None]:
        if not len(aside):
            return fitting.USUAL_STRENGTH, None
        scores = {strength: self.calibrated(layer, aside)[1] for strength, layer in layers.items()}
        return min(scores.items(), key=lambda item: item[1].brier)

    def out_of_fold_calibration(self, logits: Tensor, rows: Rows) -> tuple[float, float]:
        """A row whose label no other fold has is sure to be wrong, and would flatten every probability."""
        usable = fitting.has_labels_in_other_folds(rows, self.groups)
        if not usable.any():
            log.warning("The labels have too few rows to calibrate the confidence. Give each of them three or more.")
            return 1.0, 0.0
        return fitting.calibration(logits[usable], rows.targets[usable])

    def classifier(self, layer: Layer, unseen: tuple[Tensor, Tensor] | None = None) -> Classifier:
        """`unseen` has the calibrated logits and the targets of rows that the layer was not fitted to."""
        abstention = None
        if unseen and (target := self._job.target_precision):
            abstention = fitting.find_threshold(*fitting.confidence_and_truth(*unseen, self._needs_a_label), target)
        return Classifier(
            labels=self.store.labels.names,
            is_multi_label=self.store.labels.is_multi_label,
            needs_a_label=self._needs_a_label,
            abstention=abstention,
            layer=Classifier.packed(layer.weight.cpu().numpy(), layer.bias.cpu().numpy()),
        )

    def suspects(self, logits: Tensor, classifier: Classifier) -> Iterator[Suspect]:
        """By how much likelier the suggested labels are than the row's own."""
        own = (-fitting.row_losses(logits, self._targets)).exp().cpu().numpy()
        confidence, is_right = fitting.confidence_and_truth(logits, self._targets, self._needs_a_label)
        wrong = np.flatnonzero(~is_right)
        for line in wrong[np.argsort((own / confidence)[wrong], kind="stable")][:_MOST_SUSPECTS]:
            found = classifier.decide(
                fitting.probabilities(logits[line][None].double(), self._targets)[0].cpu().numpy()
            )
            yield Suspect(
                position=self.order[line],
                suggested=found.labels,
                confidence=found.confidence,
                probability_of_own=own[line],
            )

    @staticmethod
    def _tensor(values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(best_device())


def fit_baseline(job: FittingJob) -> Iterator[ProgressEvent]:
    """It is fitted to all training rows, and calibrated by cross-validation, as a user would do it without regraft."""
    fitter, adapter = _Fitter(job), job.baseline / ADAPTER
    adapter.mkdir()
    create_adapter(job.blank.model_copy(update={"out": adapter}))
    rows = yield from fitter.embed(adapter, "the base")
    learnt = rows.only(~fitter.calibrates)
    Anchors.of(learnt, fitter.groups[~fitter.calibrates]).save(job.baseline / ANCHORS)
    layers = {one: fitting.logistic_regression(learnt, one) for one in fitting.STRENGTHS}
    fitter.classifier(layers[fitting.USUAL_STRENGTH]).save(job.baseline / TRAINING_LAYER)
    strength, score = fitter.best_strength(layers, rows.only(fitter.calibrates))
    unseen = fitting.out_of_fold_logits(rows, fitter.groups, strength)
    scale, shift = fitter.out_of_fold_calibration(unseen, rows)
    layer, unseen = fitting.logistic_regression(rows, strength).rescaled(scale, shift), unseen * scale + shift
    classifier = fitter.classifier(layer, (unseen, rows.targets))
    classifier.save(adapter / CLASSIFIER)
    Baseline(score=score, suspects=list(fitter.suspects(unseen, classifier))).save(job.baseline / BASELINE)


def choose_candidate(job: FittingJob) -> Iterator[ProgressEvent]:
    """Gives the trained adapter a calibrated layer. Unless that beats the baseline, the baseline takes its place."""
    fitter, frozen, own = _Fitter(job), Baseline.load(job.baseline / BASELINE).score, None
    if frozen:
        rows = yield from fitter.embed(job.trained, "the fine-tuned model")
        # The rows that were trained on now lie nearer to their labels than new ones will. Their frozen vectors do not.
        both = Anchors.load(job.baseline / ANCHORS, best_device()).beside(rows.only(~fitter.calibrates))
        aside = rows.only(fitter.calibrates)
        layer, own = fitter.calibrated(fitting.logistic_regression(both, fitting.FINAL_STRENGTH), aside)
    if is_fine_tuned := bool(own and frozen and own.brier < frozen.brier):
        classifier = fitter.classifier(layer, (layer(aside.vectors), aside.targets))
    else:
        log.info("Fine-tuning has not beaten the base's frozen vectors, so their classifier is the candidate.")
        classifier = Classifier.load(job.baseline / ADAPTER / CLASSIFIER)
        (job.trained / START).unlink(missing_ok=True)
        for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
            shutil.copyfile(job.baseline / ADAPTER / name, job.trained / name)
    if classifier.abstention and not classifier.abstention.is_confirmed:
        log.warning("The calibration rows cannot confirm classification.target_precision. Add rows, or lower it.")
    rows_aside = int(fitter.calibrates.sum())
    selection = Selection(is_fine_tuned=is_fine_tuned, calibration_rows=rows_aside, fine_tuned=own, frozen=frozen)
    classifier.model_copy(update={"selection": selection}).save(job.trained / CLASSIFIER)
