"""The config keys of distillation, and of the task `document`."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from regraft.config.schema.types import Count, FreeForm, Listed, Section, Text, check_url


def names_a_text_file(context: str) -> bool:
    return bool(re.fullmatch(r"(/[^{}\n]*|[^{}\s]+)\.(txt|md|jinja|prompt)", context, re.I))


class DistillConfig(Section):
    """The [teacher](distillation.md) that a language model or a classifier learns from."""

    teacher: Text | None = None
    """A hub id, a folder, a run or an address in the registry, or with `url` a model's name on that server. With only
    `context`, or for documents, the teacher is the base."""
    context: Text | None = None
    """[Text that only the teacher sees](distillation.md#a-long-prompt), or a `.txt` or `.md` file that holds it. It is
    a template, and may name columns in braces."""
    answer_weight: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The weight of the cross-entropy on the answers' own tokens. The KL divergence from the teacher has the rest."""
    top_k: Count | Literal["all"] = 32
    """How many of the teacher's [likeliest tokens](distillation.md#top-tokens) to keep at each position, or `all`."""
    max_new_tokens: Count = 512
    """The maximum number of tokens in an answer that the teacher writes."""
    labels: Annotated[list[Text], Listed] = []
    """The labels that a language model chooses from when it teaches a classifier. By default, those of your rows."""
    url: Text | None = None
    """An [OpenAI-compatible server](distillation.md#a-teacher-behind-a-server), such as `http://127.0.0.1:8000/v1`.
    Prompts are sent to it, with the key in `REGRAFT_TEACHER_KEY` if that is set."""
    options: FreeForm = {}
    """More fields for the server's requests, such as `{reasoning_effort: low}`. `null` removes one of regraft's own."""
    max_calls: Annotated[int, Field(ge=0)] = 10_000
    """A run that needs more calls to a server than this is refused before the first."""
    requests_per_minute: Annotated[float, Field(ge=1)] | None = None
    """The most requests to send in a minute, with retries. By default, there is no limit."""
    concurrency: Annotated[int, Field(gt=0, le=256)] = 4
    """How many requests are open at once."""
    timeout_seconds: Annotated[float, Field(gt=0, le=86_400)] = 300.0
    """How long to wait for one reply."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        check_url("distill.url", self.url)
        if self.url and not self.teacher:
            raise ValueError("distill.url needs the name of the model on that server. Set distill.teacher")
        return self

    @property
    def has_a_teacher(self) -> bool:
        return bool(self.teacher or self.context)


class DocumentConfig(Section):
    """How [documents](documents.md) become questions and answers. `distill` names the teacher that answers them."""

    writer: Text | None = None
    """The model that writes the questions, in any form that `distill.teacher` takes. By default, the teacher."""
    writer_url: Text | None = None
    """The writer's server, with the key in `REGRAFT_WRITER_KEY`. The options and limits of `distill` apply to it."""
    questions_per_fact: Annotated[int, Field(gt=0, le=100)] = 2
    """How many questions are written about each name, number or term of a sentence. Raising it keeps the earlier
    ones."""
    passage_length: Annotated[int, Field(ge=100, le=20_000)] = 1200
    """The most characters in a passage, which is all that the teacher sees when it answers."""
    answers: Literal["short", "sentences"] = "short"
    """`short` answers are a few words from the passage. With `sentences` the teacher answers in full."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        check_url("document.writer_url", self.writer_url)
        if self.writer_url and not self.writer:
            raise ValueError("document.writer_url needs the name of the model on that server. Set document.writer")
        return self
