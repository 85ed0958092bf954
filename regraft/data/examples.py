"""What a row becomes."""

from dataclasses import dataclass, field
from functools import cached_property

UNTRAINED = -100


@dataclass(frozen=True)
class Example:
    """One sequence for the model. Labels are not shifted: each is its own token's id, or UNTRAINED."""

    input_ids: list[int]
    labels: list[int]

    def __len__(self) -> int:
        return len(self.input_ids)

    @cached_property
    def label_count(self) -> int:
        return len(self.labels) - self.labels.count(UNTRAINED)

    def followed_by(self, context: list[int], answer: list[int]) -> "Example":
        return Example(self.input_ids + context + answer, self.labels + [UNTRAINED] * len(context) + answer)


EMPTY = Example([], [])


@dataclass(frozen=True)
class Question:
    """What to generate from, and the answer to compare with."""

    prompt_ids: list[int]
    answer: str
    answer_tokens: int
    tool_calls: int = 0


@dataclass(frozen=True)
class Encoded:
    examples: list[Example] = field(default_factory=list)
    """Usually one; several for a long document, or a chat whose template rewrites earlier turns; none if dropped."""
    question: Question | None = None
    prompt_hashes: list[int] = field(default_factory=list)
    """One for each trained answer, by which the same prompt is recognised in another row."""
    label_bytes: int = 0
    """The size of the trained text in UTF-8. A stop token counts as one byte."""
    truncated: bool = False
    uses_tools: bool = False
    has_special_text: bool = False
    dropped_because: str | None = None
