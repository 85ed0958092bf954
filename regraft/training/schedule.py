"""The experiment: the number of steps, the learning rate of each, and the rows in its batch.

docs/performance.md compares what "auto" chooses with other values.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from regraft.config.schema.training import LoraConfig, Schedule, TrainConfig
from regraft.config.schema.types import Auto
from regraft.data.store import IMAGE
from regraft.models.base import Shape
from regraft.records import ABSENT_IF_NONE, Record
from regraft.system.hardware import Precision

# The usual LoRA rates, 1e-3 for a width of 576 and 2e-4 for 4,096, joined by a power law.
_NARROW_WIDTH, _NARROW_LR, _LR_EXPONENT = 576, 1e-3, 0.82
_LR_SHARE_WITHOUT_LORA = 0.1
# A few dozen steps of a fresh Adam undo more than they have time to mend: at 0.2, two points on Banking77.
_LR_SHARE_OF_AN_INCREMENT = 0.05
# More questions about one image in a step would save few tokens, and make its gradient less varied.
_QUESTIONS_TOGETHER, _FEWEST_IMAGES_IN_A_STEP = 4, 2


@dataclass(frozen=True)
class Defaults:
    wanted_steps: int
    most_epochs: int
    lr_share: float

    def epochs(self, steps_per_epoch: int) -> int:
        return min(self.most_epochs, math.ceil(self.wanted_steps / steps_per_epoch))

    def lr(self, width: int | None, lora: LoraConfig) -> float:
        share = self.lr_share * (_LR_SHARE_WITHOUT_LORA if lora.whole_modules == "all" else 1)
        return float(f"{share * _NARROW_LR * min(1, _NARROW_WIDTH / (width or 1)) ** _LR_EXPONENT:.2g}")


class Store(Protocol):
    """An objective's training items on disk."""

    @property
    def index(self) -> NDArray[Any]:
        """A record for each item, with its "weight"."""

    def pools(self) -> list[NDArray[np.intp]]:
        """Positions, in an order that does not depend on the files'. A batch is drawn from one pool."""

    def contents(self) -> NDArray[np.uint64]:
        """For each item, a hash of all that is learnt from it."""


class Replay(Record):
    """An epoch has the new items, and a fresh draw of the others."""

    new: Path
    """A file of the new items' contents."""
    digest: str
    """Of that file."""
    ratio: float
    """Old items for each new one."""

    def weights(self, store: Store, batch_size: int) -> NDArray[np.float64]:
        weights, is_new = np.array(store.index["weight"]), np.isin(store.contents(), np.load(self.new))
        wanted = max(self.ratio * weights[is_new].sum(), batch_size - weights[is_new].sum())
        weights[~is_new] *= min(1, wanted / (weights[~is_new].sum() or 1))
        return weights


class Plan(Record):
    seed: int
    steps: int
    batch_size: int
    lr: float
    schedule: Schedule
    warmup_steps: int
    min_lr_ratio: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    max_grad_norm: float
    precision: Precision | Auto
    """As configured: with "auto", a run that began on one kind of device may end on another."""
    replay: Annotated[Replay | None, ABSENT_IF_NONE] = None

    def batch_order(self, store: Store) -> "BatchOrder":
        return BatchOrder(store, self.seed, self.batch_size, self.replay)

    def as_an_increment(self, store: Store, replay: Replay) -> "Plan":
        """It has as many epochs, each of which is shorter."""
        increment = self.model_copy(update={"replay": replay})
        share = increment.batch_order(store).steps_per_epoch / self.batch_order(store).steps_per_epoch
        steps = math.ceil(round(self.steps * share, 6))
        shorter = {"steps": steps, "warmup_steps": min(self.warmup_steps, steps // 5)}
        return increment.model_copy(update=shorter | {"lr": float(f"{self.lr * _LR_SHARE_OF_AN_INCREMENT:.2g}")})

    def lr_at(self, step: int) -> float:
        """Steps count from 1. The peak is at the last warm-up step and the minimum at the last step."""
        peak = max(self.warmup_steps, 1)
        if step <= peak:
            return self.lr * step / peak
        progress = (step - peak) / (self.steps - peak)
        left = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant": 1}[self.schedule]
        return self.lr * (self.min_lr_ratio + (1 - self.min_lr_ratio) * left)


class BatchOrder:
    """Which examples each step trains on. That depends only on the seed, the set of rows and the batch size."""

    def __init__(self, store: Store, seed: int, batch_size: int, replay: Replay | None = None) -> None:
        self._seed, self._batch_size = seed, batch_size
        all_weights = replay.weights(store, batch_size) if replay else store.index["weight"]
        self._pools = [
            {float(weight): pool[weights == weight] for weight in np.unique(weights[weights > 0])}
            for pool in store.pools()
            for weights in [all_weights[pool]]
            if weights.any()
        ]
        self._images = np.array(store.index[IMAGE]) if IMAGE in (store.index.dtype.names or ()) else None
        self._epoch = lru_cache(maxsize=1)(self._batches)
        self.steps_per_epoch = len(self._epoch(0))

    def positions(self, step: int) -> list[int]:
        epoch, batch = divmod(step - 1, self.steps_per_epoch)
        return list(map(int, self._epoch(epoch)[batch]))

    def _batches(self, epoch: int) -> list[NDArray[np.intp]]:
        # Unlike default_rng, RandomState promises the same numbers in every version of NumPy.
        random = np.random.RandomState([self._seed, epoch])
        shuffled = [_shuffle(pool, random) for pool in self._pools]
        if self._images is not None:
            together = min(_QUESTIONS_TOGETHER, self._batch_size // _FEWEST_IMAGES_IN_A_STEP)
            shuffled = [_by_image(own, self._images[own], max(1, together), random) for own in shuffled]
        batches = [own[at : at + self._batch_size] for own in shuffled for at in range(0, len(own), self._batch_size)]
        return batches if len(shuffled) == 1 else [batches[number] for number in random.permutation(len(batches))]


def _shuffle(by_weight: dict[float, NDArray[np.intp]], random: np.random.RandomState) -> NDArray[np.intp]:
    """A weight of 2.5 gives each example twice, and a third time to a half that is drawn anew each epoch."""
    drawn = [
        np.resize(random.permutation(positions), max(1, round(weight * len(positions))))
        for weight, positions in by_weight.items()
    ]
    return random.permutation(np.concatenate(drawn))


def _by_image(
    shuffled: NDArray[np.intp], images: NDArray[np.uint64], together: int, random: np.random.RandomState
) -> NDArray[np.intp]:
    """Runs of rows about one image, in a random order. Only within a step can rows share an image's tokens."""
    order = images.argsort(kind="stable")
    images = images[order]
    begins_a_run = ((np.arange(len(images)) - images.searchsorted(images)) % together == 0) | (images == 0)
    places = random.permutation(int(begins_a_run.sum()))[begins_a_run.cumsum() - 1]
    return shuffled.take(order[places.argsort(kind="stable")])  # type: ignore[no-any-return]


def make_plan(train: TrainConfig, lora: LoraConfig, seed: int, store: Store, defaults: Defaults, shape: Shape) -> Plan:
    per_epoch = BatchOrder(store, seed, train.batch_size).steps_per_epoch
    epochs = defaults.epochs(per_epoch) if train.epochs == "auto" else train.epochs
    resolved = {
        "seed": seed,
        "precision": stated_precision(train),
        "steps": train.max_steps or max(1, math.ceil(round(epochs * per_epoch, 6))),
        "lr": defaults.lr(shape.hidden_size, lora) if train.lr == "auto" else train.lr,
    }
    return Plan(**train.model_dump(include=set(Plan.model_fields)) | resolved)


def stated_precision(train: TrainConfig) -> Precision | Auto:
    """Left on "auto", it follows the user's DeepSpeed JSON if that has an opinion."""
    bf16 = (train.deepspeed or {}).get("bf16")
    enabled = bf16.get("enabled") if isinstance(bf16, dict) else None
    if train.precision == "auto" and isinstance(enabled, bool):
        return "bf16" if enabled else "fp32"
    return train.precision
