"""The bodies of OpenAI's requests, as far as regraft acts on them. A setting that it cannot honour is refused."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictBool, model_validator

from regraft.data.messages import read_messages
from regraft.data.rows import Fields, RowError, as_text
from regraft.data.tool_schemas import read_tools
from regraft.images.marks import SLOT
from regraft.images.parts import map_images, text_part
from regraft.serving.responding import Call

_MOST_INPUTS, _MOST_CHOICES = 2048, 32
_WITHOUT_EFFECT: dict[str, list[Any]] = {
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
    "logprobs": [False],
    "top_logprobs": [0],
    "echo": [False],
    "suffix": [""],
    "best_of": [1],
    "functions": [[]],
    "response_format": [{"type": "text"}],
    "tool_choice": ["auto", "none"],
    "modalities": [["text"]],
}
"""Settings that would change the answer, with the values at which they do not."""


def _as_a_list(value: Any) -> Any:
    values = value if isinstance(value, list) else [value]
    if any(isinstance(one, int | list) for one in values):
        raise ValueError("give text, since a client's token ids may be another tokenizer's")
    return values


Text = Annotated[str, Field(min_length=1)]
Inputs = Annotated[list[str | Fields], BeforeValidator(_as_a_list), Field(min_length=1, max_length=_MOST_INPUTS)]
Count = Annotated[int, Field(gt=0)]


class Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        stated = {name: value for name, value in given.items() if value is not None}
        for name, harmless in _WITHOUT_EFFECT.items():
            if name in stated and stated[name] not in harmless:
                raise ValueError(f"{name} can only be {' or '.join(map(as_text, harmless))} here")
        return stated


class Question(Body):
    def calls(self) -> list[Call]:
        raise NotImplementedError


class Writing(Question):
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 0.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63 - _MOST_CHOICES)] | None = None
    stop: Annotated[
        list[Annotated[Text, Field(max_length=256)]], BeforeValidator(_as_a_list), Field(max_length=16)
    ] = []
    n: Annotated[Count, Field(le=_MOST_CHOICES)] = 1
    stream: bool = False
    stream_options: dict[str, Any] = {}

    def _choices(self, **asked: Any) -> list[Call]:
        # Smaller values are greedy in effect, and would divide by next to nothing.
        sampling = {"temperature": self.temperature * (self.temperature > 1e-5), "top_p": max(self.top_p, 1e-9)}
        limits = {
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "stop": self.stop,
            "is_streamed": self.stream,
        }
        seeds = (None if self.seed is None else self.seed + number for number in range(self.n))
        return [Call.model_validate(asked | sampling | limits | {"seed": seed}) for seed in seeds]


class _Parameters(BaseModel):
    properties: dict[str, Any] = {}


class _Function(BaseModel):
    name: Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]
    parameters: _Parameters | None = None


class Chat(Writing):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    tools: list[dict[str, Any]] = []
    tool_choice: str = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}

    @model_validator(mode="after")
    def _can_be_answered(self) -> Self:
        try:
            messages, tools = read_messages(map_images(self.messages, lambda _: text_part(""))), read_tools(self.tools)
        except RowError as error:
            raise ValueError(str(error)) from None
        if not messages or messages[-1]["role"] not in ("user", "tool"):
            raise ValueError("the last message must be the user's or a tool's")
        if any(SLOT in message["content"] for message in messages):
            raise ValueError("an image part has no image. Give it as image_url: {url: ...}")
        for tool in tools:
            _Function.model_validate(tool["function"])
        if self.chat_template_kwargs.keys() - {"enable_thinking", "thinking", "reasoning_effort"}:
            raise ValueError("chat_template_kwargs may have only enable_thinking, thinking and reasoning_effort")
        return self

    def calls(self) -> list[Call]:
        tools, arguments = self.tools * (self.tool_choice != "none"), self.chat_template_kwargs
        return self._choices(
            route="chat/completions",
            messages=self.messages,
            tools=tools,
            template_arguments=arguments,
            takes_one_call=not self.parallel_tool_calls,
        )


class Completion(Writing):
    prompt: Annotated[Inputs, Field(max_length=_MOST_CHOICES)]

    def calls(self) -> list[Call]:
        return [call for prompt in self.prompt for call in self._choices(route="completions", inputs=[prompt])]


class Classification(Question):
    input: Inputs

    def calls(self) -> list[Call]:
        return [Call(route="classify", inputs=self.input)]


class Embeddings(Question):
    input: Annotated[list[Text], BeforeValidator(_as_a_list), Field(min_length=1, max_length=_MOST_INPUTS)]
    input_type: Literal["query", "passage", "document"] = "passage"
    dimensions: Count | None = None
    encoding_format: Literal["float", "base64"] = "float"

    def calls(self) -> list[Call]:
        role = {"as_queries": self.input_type == "query", "dimensions": self.dimensions}
        return [Call.model_validate({"route": "embeddings", "inputs": self.input, **role})]


class Feedback(Body):
    model_config = ConfigDict(extra="forbid")  # A misspelt correction would be lost.

    id: Annotated[str, Field(pattern=r"^tr-[0-9a-f]{32}$")]
    index: Annotated[int, Field(ge=0, lt=_MOST_INPUTS)] | None = None
    good: StrictBool | None = None
    correction: str | list[str] | dict[str, Any] | None = None

    @model_validator(mode="after")
    def _says_one_thing(self) -> Self:
        if self.good is None and self.correction is None:
            raise ValueError("give 'good', a 'correction', or both")
        if self.good and self.correction is not None:
            raise ValueError("a good answer needs no correction. Give only one of them")
        if isinstance(self.correction, str) and not self.correction.strip():
            raise ValueError("the correction is empty. Give the right answer, or leave it out")
        return self
