"""What a step's samples tell, for MLflow and the report."""

from collections.abc import Sequence
from statistics import fmean

from regraft.config.schema.evaluation import metric_name
from regraft.evaluation.rewards.records import Reward
from regraft.objectives.rl.sampling import Group


def step_metrics(batch: Sequence[Group], rewards: Sequence[Reward]) -> dict[str, float]:
    """A reward that has scored no answer is left out."""
    rollouts = [one for group in batch for one in group.rollouts]
    by_reward = {
        f"reward_{metric_name(own.name)}": [one.scores[n] for one in rollouts] for n, own in enumerate(rewards)
    }
    scores = {"reward": [one.reward for one in rollouts]} | (by_reward if len(rewards) > 1 else {})
    given = {name: [score for score in own if score is not None] for name, own in scores.items()}
    unscored = fmean(None in one.scores for one in rollouts)
    return {name: fmean(own) for name, own in given.items() if own} | {
        "reward_std": fmean(group.spread for group in batch),
        "flat_groups": fmean(not group.spread for group in batch),
        "entropy": sum(one.surprisal for one in rollouts) / sum(len(one.ids) for one in rollouts),
        "length": fmean(len(one.ids) for one in rollouts),
        "cut_short": fmean(not one.has_ended for one in rollouts),
        **({"unscored": unscored} if unscored else {}),
    }
