"""The config keys of the tasks `preference` and `reward_model`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from regraft.config.schema.types import Positive, Section, Text


class PreferenceConfig(Section):
    """How a model learns from [better and worse answers](preferences.md). Changing a key starts a new run."""

    loss: Literal["dpo", "ipo", "simpo", "orpo", "kto"] = "dpo"
    """The [loss](preferences.md#losses) for pairs: `dpo`, `ipo`, `simpo`, `orpo` or `kto`. A row with one answer and a
    thumb is always trained by KTO."""
    beta: Positive = 0.1
    """The loss's β. For `dpo`, `ipo` and `kto`, a higher value keeps the model closer to where it began."""
    margin: Annotated[float, Field(ge=0)] = 0.5
    """SimPO's target margin, gamma."""
    sft_weight: Annotated[float, Field(ge=0)] | None = None
    """The weight of the supervised loss on the good answers, which is added. By default, 1 for `orpo`, or else 0."""
    rejected: Text | None = None
    """With `data.prompt` and `data.completion`, the worse answer's template. By default, the column `rejected`."""

    @model_validator(mode="after")
    def _keys_fit_together(self) -> Self:
        if "margin" in self.stated() and self.loss != "simpo":
            raise ValueError(f"preference.margin has no effect on the loss '{self.loss}'. Remove it, or use simpo")
        return self

    def stated(self) -> dict[str, Any]:
        return self.model_dump(exclude_defaults=True)


class RewardModelConfig(Section):
    """How a [reward model](rewards.md#a-reward-model) reads its rows. Changing a key starts a new run."""

    rejected: Text | None = None
    """With `data.prompt` and `data.completion`, the worse answer's template. By default, the column `rejected`."""
