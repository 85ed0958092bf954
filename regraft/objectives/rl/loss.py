"""GRPO's loss, which raises the probability of the answers that beat their group's mean reward.

Each sample is trained on once, by the model that drew it. So the ratio of probabilities is 1, and needs no clipping.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from regraft.config.schema.rl import RlConfig
from regraft.data.tokenize import EMPTY, Example
from regraft.forward.attention import moved
from regraft.forward.paths import ModelPath
from regraft.objectives.rl.sampling import Group
from regraft.objectives.sft.training import FILLER, ExampleLoss
from regraft.training.deepspeed import FlatAdapter
from regraft.training.distributed import World
from regraft.training.loop import Measured, Term
from regraft.training.trainable_model import TrainableModel

_STEPS_BETWEEN_LOOKS = 10
"""Without a KL term, the divergence is measured only so often, since it costs a pass."""


@dataclass(frozen=True)
class Sample(Example):
    advantage: float = 0.0


_FILLER = Sample(FILLER.input_ids, FILLER.labels)


@dataclass(frozen=True)
class GrpoLoss:
    settings: RlConfig
    roll_out: Callable[[Sequence[Group]], dict[str, float]]
    """It fills the groups, and returns their metrics."""
    path: ModelPath
    micro_batch_tokens: int
    trainable: TrainableModel
    world: World
    start: Tensor | None
    """The trained weights at step 0."""
    last_step: int

    def terms(self, batch: Sequence[Group]) -> Iterator[Term]:
        metrics, step = self.roll_out(batch), batch[0].step
        is_a_look = step % _STEPS_BETWEEN_LOOKS == 0 or step == self.last_step
        with_kl, samples = self.start is not None and bool(self.settings.kl or is_a_look), list(_samples_of(batch))
        part = partial(self._part, sum(sample.label_count for sample in samples), with_kl)
        place = self.world.rank, self.world.size, self.trainable.in_lockstep
        dividing = ExampleLoss(part, self.path, self.micro_batch_tokens, *place, _FILLER, fewest_passes=1)
        # An answer that is as good as its group has no gradient but the KL term's, and so needs no pass.
        first, *others = dividing.terms([one for one in samples if one.advantage or with_kl] or [_FILLER])
        yield partial(self._with_metrics, first, metrics)
        yield from others

    def _with_metrics(self, term: Term, metrics: dict[str, float]) -> Measured:
        """Every process knows them whole, and the loop adds up what each gives."""
        loss, own = Measured.of(term())
        shares = {name: torch.tensor(value / self.world.size, dtype=torch.float64) for name, value in metrics.items()}
        return Measured(loss, {**shares, **own})

    def _part(self, tokens: int, with_kl: bool, path: ModelPath, samples: Sequence[Sample], _: object) -> Term:
        losses = path.stage_tokens(samples, self.settings.temperature)
        of_tokens = [sample.advantage for sample in samples for _ in range(sample.label_count)]
        advantages = moved(torch.tensor(of_tokens), self.world.device)

        def term() -> Measured:
            reference = self._log_probs_at_the_start(losses) if with_kl else None
            log_probs = -losses()
            ratios = (log_probs - log_probs.detach()).exp()
            if reference is None:
                return Measured(-(ratios * advantages).sum() / tokens, {})
            divergences = (gaps := reference - log_probs).expm1() - gaps
            costs = self.settings.kl * divergences - advantages if self.settings.kl else -advantages
            return Measured((ratios * costs).sum() / tokens, {"kl": divergences.sum() / tokens})

        return term

    @torch.no_grad()
    def _log_probs_at_the_start(self, losses: Callable[[], Tensor]) -> Tensor:
        adapter = self.trainable.adapter
        assert isinstance(adapter, FlatAdapter)
        assert self.start is not None
        with adapter.holding(self.start), self.trainable.without_dropout():
            log_probs = -losses()
        self.trainable.release()
        return log_probs


def _samples_of(batch: Sequence[Group]) -> Iterator[Sample]:
    for group in batch:
        for answer, advantage in zip(group.answers, group.advantages(), strict=True):
            example = EMPTY.followed_by(group.prompt, answer)
            yield Sample(example.input_ids, example.labels, advantage)
