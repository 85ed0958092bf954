"""The config keys of the task `rl`."""

from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from regraft.config.schema.evaluation import JUDGE, metric_name, names_a_function, names_a_model
from regraft.config.schema.types import Count, Listed, Positive, Section
from regraft.errors import suggest

WITH_A_REFERENCE = (
    "exact_match",
    "token_f1",
    "rouge_l",
    "bleu",
    "chrf",
    "final_number",
    "tool_call",
    "vqa_accuracy",
    "anls",
    "relaxed_accuracy",
)
"""The built-in metrics of one answer that compare it with the row's own."""
_BUILT_IN = (*WITH_A_REFERENCE, "json_valid", "empty_answers", "repetition", "answer_length", JUDGE)


def _check_reward(reward: str) -> str:
    if not (reward in _BUILT_IN or names_a_function(reward) or names_a_model(reward)):
        raise ValueError(
            f"rl.rewards: '{reward}' is no reward. {suggest(reward, _BUILT_IN)} Name your own function as "
            "module:function, or a model by its hub id, path or address"
        )
    return reward


class RlConfig(Section):
    """How a model learns from [rewards](rewards.md). Changing a key starts a new run."""

    rewards: Annotated[list[Annotated[str, AfterValidator(_check_reward)]], Listed] = []
    """The [rewards](rewards.md#rewards), which are added up: built-in metrics, functions as `module:function`, reward
    models, classifiers as `MODEL#LABEL`, or `judge`. A run needs one."""
    reward_weights: Annotated[list[float], Listed] = []
    """A weight for each reward, in their order. By default, each counts once."""
    group_size: Annotated[int, Field(ge=2, le=1024)] = 8
    """The number of answers that are sampled for each prompt."""
    max_new_tokens: Count = 256
    """The maximum number of tokens in a sampled answer."""
    temperature: Positive = 1.0
    """The temperature of sampling, in training and in evaluation."""
    kl: Annotated[float, Field(ge=0)] = 0.0
    """The weight of the KL divergence from the model at step 0. A higher value keeps the model closer to that."""

    @model_validator(mode="after")
    def _keys_fit_together(self) -> Self:
        if self.reward_weights and len(self.reward_weights) != len(self.rewards):
            counts = f"{len(self.reward_weights)} numbers for {len(self.rewards)} rewards"
            raise ValueError(f"rl.reward_weights has {counts}. Give one for each")
        if len(set(map(metric_name, self.rewards))) < len(self.rewards):
            raise ValueError("rl.rewards: two of them have one name. Remove or rename one")
        return self

    @property
    def weighted(self) -> dict[str, float]:
        return dict(zip(self.rewards, self.reward_weights or [1.0] * len(self.rewards), strict=True))
