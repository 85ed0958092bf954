"""The kinds of value that config keys take."""

import re
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema

from regraft.config.yaml_text import guess_types
from regraft.errors import InputError, suggest
from regraft.objectives.registry import OBJECTIVES


def split_commas(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def read_layers(value: Any) -> list[int]:
    """Numbers and ranges, as in `0-3,7`, in the order given."""
    parts = split_commas(value) if isinstance(value, str | list) else [value]
    ranges = [re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", str(part)) for part in parts]
    spans = [range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0) for found in ranges]
    if not (spans and all(spans)):
        raise ValueError(f"{value!r} are no layers. Write numbers from 0 and rising ranges, as in 0-3,7")
    return [layer for span in spans for layer in span]


def _known_task(task: str) -> str:
    if task not in OBJECTIVES:
        raise ValueError(f"'{task}' is no task. {suggest(task, OBJECTIVES).rstrip('.')}")
    return task


def _without_removed(named: Any) -> Any:
    """A later layer removes an entry by setting it to null."""
    return {name: item for name, item in named.items() if item is not None} if isinstance(named, dict) else named


Auto = Literal["auto"]
Task = Annotated[str, AfterValidator(_known_task), WithJsonSchema({"enum": list(OBJECTIVES), "type": "string"})]

Count = Annotated[int, Field(gt=0)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
FreeForm = Annotated[dict[str, Any], BeforeValidator(guess_types)]
Listed = BeforeValidator(split_commas)
Removable = BeforeValidator(_without_removed)
Layers = Annotated[list[int], BeforeValidator(read_layers)]

NAME_PATTERN = r"^\w[\w.-]*$"
"""A name becomes part of a path, so it cannot hold a separator or begin with a dot."""
NAME_RULE = "Use letters, digits, '_', '-' and '.', and begin with a letter or digit"


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


Prompt = Text | Annotated[list[Text], Field(min_length=2, max_length=2)]


class Templated(Section):
    """A section whose `prompt` may be a pair."""

    if TYPE_CHECKING:
        prompt: Prompt | None = None
        completion: Text | None = None
        text: Text | None = None

    @property
    def prompts(self) -> list[str]:
        return [self.prompt] if isinstance(self.prompt, str) else self.prompt or []

    @property
    def first_prompt(self) -> str | None:
        return next(iter(self.prompts), None)

    @property
    def all_templates(self) -> list[str]:
        return [*self.prompts, *filter(None, [self.completion, self.text])]


Weight = Annotated[float, Field(gt=0, le=1000)]


class Source(Section):
    path: Text
    weight: Weight = 1.0


class Query(Section):
    sql: Text
    url: Text


class WeightedQuery(Query):
    weight: Weight = 1.0


class TracesSource(Section):
    traces: Annotated[str, Field(pattern=NAME_PATTERN)]
    weight: Weight = 1.0


_AnySource = Text | Source | WeightedQuery | TracesSource
Paths = Text | Query | Annotated[list[Text | Query], Field(min_length=1)]
Sources = _AnySource | Annotated[list[_AnySource], Field(min_length=1)]


def check_url(key: str, url: str | None) -> None:
    if url and not re.match(r"https?://[^/\s]", url):
        raise ValueError(f"{key} is no web address. Write it as in http://127.0.0.1:8000/v1")


def valid_name(name: str) -> str:
    """For a name that comes as an argument, and so has not passed the schema."""
    if not re.fullmatch(NAME_PATTERN, name):
        raise InputError(f"'{name}' cannot be a name. {NAME_RULE}.")
    return name


def check_templates(key: str, section: Templated, needs_answers: bool) -> None:
    if bool(section.prompt) != bool(section.completion) and (needs_answers or section.completion):
        raise ValueError(f"{key}.prompt and {key}.completion go together. Set both, or neither")
    if section.prompt and section.text:
        raise ValueError(f"{key}.text cannot be combined with {key}.prompt and {key}.completion. Remove one")
