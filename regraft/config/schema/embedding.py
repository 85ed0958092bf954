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
    """How an embedder is trained. [Embedders](embedders.md) explains these keys. Changing one starts a new run."""

    pooling: Pooling | Auto = "auto"
    """How token states become one vector: `mean`, `cls`, `lasttoken`, `max`, `weightedmean` or `mean_sqrt_len_tokens`.
    `auto` chooses by the base model."""
    query_prompt: str | None = None
    """The text to put before each query. By default, the model's own query prompt."""
    passage_prompt: str | None = None
    """The text to put before each passage. By default, the model's own passage prompt."""
    instruction: Text | None = None
    """The task instruction for queries whose row has no `prompt` field."""
    in_context: bool = False
    """Put solved examples before each query, as bge-en-icl does. The base must be a decoder."""
    examples: Annotated[int, Field(ge=0)] | list[SolvedExample] = 2
    """The in-context examples used outside training: a number of training rows, or a list of `{query, response}`."""
    most_examples: Annotated[int, Field(ge=0)] = 5
    """The maximum number of in-context examples before a query in training."""
    example_length: Count = 64
    """When a row serves as an in-context example, its query and response are each cut to this many tokens."""
    group_size: Count = 8
    """The maximum number of passages for each row in a step: one positive, and the rest negatives."""
    in_batch_negatives: bool = True
    """Also use the passages of the batch's other rows as negatives."""
    temperature: Positive | Auto = "auto"
    """The contrastive loss's temperature. `auto` is 0.02, or 1 for a model that compares by dot product."""
    distillation: Annotated[float, Field(ge=0)] = 1.0
    """The weight of the distillation loss, for rows that have a teacher's scores."""
    dimensions: Annotated[list[Count], Listed] = []
    """Shorter vector lengths to train as well (Matryoshka), as in `64,128`."""
    mine_negatives: Annotated[int, Field(ge=0)] = 0
    """The number of hard negatives to mine for each row."""
    mining_margin: Fraction = 0.05
    """A mined negative must score at least this share below the query's weakest positive. `0.05` is 5%."""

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
