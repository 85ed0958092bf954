"""Scores answers by each of some rewards, and adds the scores up. Only children import this."""

import math
from collections.abc import Sequence
from functools import cached_property
from types import SimpleNamespace

from regraft.config.schema.evaluation import JUDGE, model_and_label, names_a_function
from regraft.evaluation.rewards.classifiers import ForeignClassifier
from regraft.evaluation.rewards.functions import FunctionScorer, built_in_scorer
from regraft.evaluation.rewards.judge import Judge
from regraft.evaluation.rewards.records import AnswerScorer, Attempt, Reward, Scorers
from regraft.inference.loading import LoadedModel

Scores = Sequence[float | None]


class Rewarder:
    """It loads a model when that is first needed, and keeps it."""

    def __init__(self, scorers: Scorers) -> None:
        self._scorers, self._loaded = scorers, dict[str, AnswerScorer]()
        self.progress = SimpleNamespace(global_step=1, max_steps=1)
        """What a function is told of training. In evaluation it is over."""

    @cached_property
    def judge(self) -> Judge:
        assert self._scorers.judge
        return Judge(self._scorers.judge, self._scorers.may_quote)

    def scores(self, reward: Reward, attempts: Sequence[Attempt]) -> Scores:
        scores = self.load(reward)(attempts) if attempts else []
        for attempt, score in zip(attempts, scores, strict=True):
            if score is not None and not math.isfinite(score):
                raise attempt.error(
                    f"the reward {reward.name} is {score} on this row. Make it give a finite number, or None to leave "
                    "an answer out"
                )
        return scores

    def load(self, reward: Reward) -> AnswerScorer:
        if reward.name not in self._loaded:
            self._loaded[reward.name] = self._scorer(reward)
        return self._loaded[reward.name]

    def _scorer(self, reward: Reward) -> AnswerScorer:
        if model := reward.model:
            label = model_and_label(reward.name)[1]
            if not model.metadata:
                return ForeignClassifier(model, label)
            return model.objective.answer_scorer(LoadedModel(model, model.objective.head), label)
        if names_a_function(reward.name):
            return FunctionScorer(reward.name, self._scorers, self.progress)
        return self.judge.rate if reward.name == JUDGE else built_in_scorer(reward.name)


def total_reward(rewards: Sequence[Reward], scores: Scores) -> float | None:
    """Of one answer. As in TRL, a reward that gives no score adds nothing."""
    parts = [reward.weight * score for reward, score in zip(rewards, scores, strict=True) if score is not None]
    return sum(parts) if parts else None
