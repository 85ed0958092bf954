"""The config keys of the task `embedding`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from regraft.config.schema.types import Auto, Count, Fraction, Listed, Positive, Section, Text

Pooling = Literal["mean", "cls", "lasttoken", "max", "weightedmean", "mean_sqrt_len_tokens"]
"""By sentence-transformers' names."""

INSTRUCTION_SLOT = "{instruction}"
_IN_CONTEXT_KEYS = {"examples", "most_examples", "example_length"}


class SolvedExample(Section):
    query: Text
    response: Text


class EmbeddingConfig(Section):
    """[Embedders](embedders.md) explains these. Changing one starts a new run."""

    pooling: Pooling | Auto = "auto"
    """`mean`, `cls`, `lasttoken`, `max`, `weightedmean` or `mean_sqrt_len_tokens`."""
    query_prompt: str | None = None
    """What stands before a query, in place of the model's own prompt."""
    passage_prompt: str | None = None
    """Likewise before a passage."""
    instruction: Text | None = None
    """For queries whose row has no `prompt`."""
    in_context: bool = False
    """Solved examples before each query, for a decoder."""
    examples: Annotated[int, Field(ge=0)] | list[SolvedExample] = 2
    """The fixed examples: so many training rows, or a list of `{query, response}`."""
    most_examples: Annotated[int, Field(ge=0)] = 5
    """Before a query in training."""
    example_length: Count = 64
    """Tokens to which a row's query and response are each cut as an example."""
    group_size: Count = 8
    """A row's passages in a step: one positive, and negatives."""
    in_batch_negatives: bool = True
    """Whether the other rows' passages are negatives too."""
    temperature: Positive | Auto = "auto"
    """0.02, or 1 for a model that compares by dot product."""
    distillation: Annotated[float, Field(ge=0)] = 1.0
    """The weight of the teacher's scores, where rows have them."""
    dimensions: Annotated[list[Count], Listed] = []
    """Matryoshka lengths, as in `64,128`."""
    mine_negatives: Annotated[int, Field(ge=0)] = 0
    """Hard negatives to mine for each row."""
    mining_margin: Fraction = 0.05
    """How far they must score below the positives, as a share."""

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
