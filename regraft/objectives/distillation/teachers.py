"""Finds the model that a config names as a teacher, and the format in which it is asked."""

from dataclasses import dataclass
from typing import Any

from regraft.config import Config
from regraft.errors import InputError
from regraft.inference.chat_server import Endpoint
from regraft.inference.eval_model import EvalModel
from regraft.lora.lookup import LoadOptions
from regraft.models.base import describe_base
from regraft.models.metadata import PromptFormat
from regraft.models.tokenizer import has_chat_template
from regraft.objectives.distillation.views import read_context
from regraft.registry.lookup import identity_of, locate, of_base
from regraft.training.schedule import stated_precision

TEACHER = "teacher"
_OF_A_SERVER = {"options", "concurrency", "timeout_seconds", "requests_per_minute"}


@dataclass(frozen=True)
class Teacher:
    """Or any other model that is asked for rows. It is run here, or else it has an endpoint."""

    role: str
    name: str
    model: EvalModel | None = None
    endpoint: Endpoint | None = None

    @property
    def identity(self) -> object:
        """The address counts, since many servers ignore the model's name."""
        return [self.endpoint.url, self.name] if self.endpoint else self.model and self.model.content

    @property
    def writes_text(self) -> bool:
        return not self.model or (self.model.writes_text and self.model.objective.writes_tokens)

    def require_text(self) -> "Teacher":
        if not self.writes_text:
            raise InputError(f"The {self.role}, {self.name}, writes no text. Name a language model.")
        return self

    def format_for(self, students: PromptFormat, keeps_plain_text: bool = False) -> PromptFormat:
        """One that regraft trained is asked as it was trained. Any other gets a chat if it has a template for one."""
        if not self.model:
            return students.model_copy(update={"task": "chat"})
        own = self.model.metadata and self.model.metadata.prompt_format
        if students.task == "text":
            return students
        if own and own.task != "text":
            templates = (own if own.prompt else students).model_dump(include={"prompt", "completion"})
            return own.model_copy(update=templates | {"vision": None})
        return self.as_a_chat(students) if self._chats and not keeps_plain_text else students

    def as_a_chat(self, asked: PromptFormat) -> PromptFormat:
        return asked.model_copy(update={"task": "chat"} | ({"chat_template": None} if self._chats else {}))

    @property
    def _chats(self) -> bool:
        return bool(self.model and has_chat_template(self.model.tokenizer_folder))


def find_teacher(config: Config) -> Teacher:
    return find_model(config, TEACHER, "distill.teacher", config.distill.teacher, config.distill.url)


def find_model(config: Config, role: str, key: str, name: str | None, url: str | None) -> Teacher:
    """Without a name it is the base. A hub model's weights are fetched only when it is run."""
    if name and url:
        settings = config.distill.model_dump(include=_OF_A_SERVER)
        return Teacher(role, name, endpoint=Endpoint(url, name, role=role, section="distill", **settings))
    loading = LoadOptions(stated_precision(config.train), trust_remote_code=config.model.trust_remote_code)
    if not name:
        return Teacher(role, "the base", of_base(describe_base(config.model, head=None), f"the {role}", loading))
    try:
        return Teacher(
            role, name, locate(name, loading, with_weights=False).model_copy(update={"title": f"the {role}"})
        )
    except InputError as error:
        raise InputError(f"{key} is run here, since it has no url: {error}") from None


def portable_model(key: str, name: str | None, url: str | None) -> object:
    """For digests: by its content, with no path."""
    try:
        return [url, name] if url else name and identity_of(name)
    except InputError as error:
        raise InputError(f"{key} is run here, since it has no url: {error}") from None


def teachers_settings(config: Config) -> dict[str, Any]:
    """All of `distill` that can change a result."""
    own = config.distill
    stated = own.model_dump(
        include={"answer_weight", "top_k", "max_new_tokens", "labels", "options"}, exclude_defaults=True
    )
    return stated | {TEACHER: portable_model("distill.teacher", own.teacher, own.url), "context": read_context(config)}
