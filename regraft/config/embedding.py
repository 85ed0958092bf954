"""The config keys of the task `embedding`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from regraft.config.types import Auto, Count, Fraction, Listed, Positive, Section, Text

Pooling = Literal["mean", "cls", "lasttoken", "max", "weightedmean", "mean_sqrt_len_tokens"]
"""By sentence-transformers' names."""

INSTRUCTION_SLOT = "{instruction}"
_IN_CONTEXT_KEYS = {"examples", "most_examples", "example_length"}


class SolvedExample(Section):
    query: Text
    response: Text


class EmbeddingConfig(Section):
    pooling: Pooling | Auto = "auto"
    query_prompt: str | None = None
    passage_prompt: str | None = None
    instruction: Text | None = None
    in_context: bool = False
    examples: Annotated[int, Field(ge=0)] | list[SolvedExample] = 2
    most_examples: Annotated[int, Field(ge=0)] = 5
    example_length: Count = 64
    group_size: Count = 8
    in_batch_negatives: bool = True
    temperature: Positive | Auto = "auto"
    distillation: Annotated[float, Field(ge=0)] = 1.0
    dimensions: Annotated[list[Count], Listed] = []
    mine_negatives: Annotated[int, Field(ge=0)] = 0
    mining_margin: Fraction = 0.05

    @model_validator(mode="after")
    def _keys_fit_together(self) -> Self:
        if not self.in_context and (idle := _IN_CONTEXT_KEYS.intersection(self.stated())):
            raise ValueError(f"embedding.{min(idle)} is for in-context queries. Set embedding.in_context: true")
        if self.in_context and self.query_prompt is not None:
            raise ValueError("embedding.in_context sets the query's prompt. Use embedding.instruction for its words")
        if self.mine_negatives and self.group_size == 1:
            raise ValueError("embedding.group_size is 1, which leaves no room for mined negatives. Raise it")
        return self

    def stated(self) -> dict[str, Any]:
        return self.model_dump(exclude_defaults=True)
