"""A step's first half: each process samples the groups of its rows and rewards them, and all get the results."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import NamedTuple

import torch

from regraft.data.codec import TextCodec
from regraft.data.rows import short_hash
from regraft.errors import RegraftError
from regraft.evaluation.rewards.records import Attempt
from regraft.evaluation.rewards.rewarding import Rewarder, total_reward
from regraft.forward.paths import ModelPath
from regraft.inference.batching import Draft
from regraft.inference.generation import finish
from regraft.inference.streaming import Sampling
from regraft.objectives.rl.layout import PromptLayout
from regraft.objectives.rl.store import Settings, StoredRow
from regraft.training.distributed import World

_LEAST_SPREAD = 1e-4


class Rollout(NamedTuple):
    """One sampled answer."""

    ids: list[int]
    """With its EOS token, if it has ended."""
    text: str
    has_ended: bool
    surprisal: float
    scores: list[float | None]
    reward: float | None


@dataclass
class Group:
    """A row in one step."""

    step: int
    stored: StoredRow
    prompt: list[int]
    room: int
    size: int
    question: str = ""
    rollouts: list[Rollout] = field(default_factory=list)

    def __len__(self) -> int:
        return sum(len(self.prompt) + len(answer) for answer in self.answers)

    @property
    def answers(self) -> list[list[int]]:
        """Until they are sampled, stand-ins of the greatest length, by which memory is estimated."""
        return [one.ids for one in self.rollouts] or [[number] * self.room for number in range(self.size)]

    @property
    def rewards(self) -> list[float]:
        return [one.reward for one in self.rollouts if one.reward is not None]

    @property
    def spread(self) -> float:
        return stdev(rewards) if len(rewards := self.rewards) > 1 else 0.0

    def advantages(self) -> list[float]:
        """An answer without a reward is left out, and has none."""
        if not (spread := self.spread):
            return [0.0] * len(self.rollouts)
        mean = fmean(self.rewards)
        return [0.0 if one.reward is None else (one.reward - mean) / (spread + _LEAST_SPREAD) for one in self.rollouts]


@dataclass(frozen=True)
class Sampler:
    settings: Settings
    seed: int
    path: ModelPath
    stop_ids: list[int]
    world: World
    is_sharded: bool

    def draw(self, groups: Sequence[Group]) -> list[list[Draft]]:
        """The samples of a group read their prompt once."""
        drafts = [[Draft(group.prompt, self._sampling(group, n)) for n in range(group.size)] for group in groups]
        with self._in_lockstep():
            list(finish(self.path, [draft for own in drafts for draft in own], self.stop_ids))
        for group, own in zip(groups, drafts, strict=True):
            if not math.isfinite(sum(draft.surprisal for draft in own)):
                raise RegraftError(
                    f"Training stopped at step {group.step}: the model's probabilities are not finite. Earlier "
                    "checkpoints are kept. Lower train.lr, or check the base's weights."
                )
        return drafts

    def _sampling(self, group: Group, number: int) -> Sampling:
        seed = short_hash([self.seed, group.step, group.stored.row.id, number])
        return Sampling(max_new_tokens=group.room, temperature=self.settings.rl.temperature, seed=seed)

    @contextmanager
    def _in_lockstep(self) -> Iterator[None]:
        """Under ZeRO-3 a pass needs every process's shards, so one that has finished runs idle ones until all have."""
        if not self.is_sharded:
            yield
            return
        model = self.path.model
        with model.register_forward_pre_hook(lambda *_: self.world.any(True) and None, prepend=True):
            yield
        with torch.inference_mode():
            while self.world.any(False):
                model(input_ids=torch.zeros((1, 1), dtype=torch.int64, device=self.world.device), use_cache=False)


class GroupRewarder:
    def __init__(self, settings: Settings, codec: TextCodec, steps: int) -> None:
        self._rewards, self._codec, self._layout = settings.scorers.rewards, codec, PromptLayout(settings.of_rows)
        self._rewarder = Rewarder(settings.scorers)
        self._rewarder.progress.max_steps = steps
        for reward in self._rewards:  # Loaded now, a reward's model counts when free memory is measured.
            self._rewarder.load(reward)

    def rewarded(self, groups: Sequence[Group], drafts: list[list[Draft]]) -> list[tuple[str, list[Rollout]]]:
        """For each group, its question and its answers."""
        attempts = [self._attempts(group, own) for group, own in zip(groups, drafts, strict=True)]
        self._rewarder.progress.global_step = groups[0].step - 1 if groups else 0
        in_a_line = [attempt for own in attempts for attempt in own]
        scores = zip(*(self._rewarder.scores(reward, in_a_line) for reward in self._rewards), strict=True)
        return [
            (own[0].question, [self._rollout(*one) for one in zip(own, own_drafts, scores, strict=False)])
            for own, own_drafts in zip(attempts, drafts, strict=True)
        ]

    def _attempts(self, group: Group, drafts: list[Draft]) -> list[Attempt]:
        row = group.stored.row
        asked = Attempt.at(row, self._layout.read(row.fields))
        asked = asked._replace(prompt=self._codec.decode(group.prompt), reference=group.stored.reference)
        endings = ([] if one.ending is None else [one.ending] for one in drafts)
        return [
            asked._replace(text=self._codec.decode(one.ids), ids=one.ids + ending)
            for one, ending in zip(drafts, endings, strict=True)
        ]

    def _rollout(self, attempt: Attempt, draft: Draft, scores: Sequence[float | None]) -> Rollout:
        total = total_reward(self._rewards, scores)
        return Rollout(attempt.ids, attempt.text, draft.ending is not None, draft.surprisal, list(scores), total)
