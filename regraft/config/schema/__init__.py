"""The whole config. Layers below a run import only the sections that they need."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr, model_validator

from regraft.config.schema.classification import ClassificationConfig
from regraft.config.schema.distillation import DistillConfig, DocumentConfig
from regraft.config.schema.embedding import EmbeddingConfig
from regraft.config.schema.evaluation import EvaluateConfig, GateConfig
from regraft.config.schema.preference import PreferenceConfig, RewardModelConfig
from regraft.config.schema.rl import RlConfig
from regraft.config.schema.training import (
    PROMPT_KEYS,
    DataConfig,
    LoraConfig,
    MergeConfig,
    ModelConfig,
    RetrainConfig,
    SweepConfig,
    TrainConfig,
    TuneConfig,
)
from regraft.config.schema.types import NAME_PATTERN, Count, Section, Task, Templated, Text, check_templates
from regraft.config.yaml_text import map_text
from regraft.errors import suggest
from regraft.redaction import redact, redact_tokens

TASK_SECTIONS = {
    "embedding": ["corpus"],
    "classification": [],
    "preference": [],
    "reward_model": [],
    "rl": [],
    "document": [],
}
"""The tasks that have a section of their name, and the keys of `data` that only they read."""
_WITHOUT_ANSWERS = ("rl",)
"""The tasks whose rows need only a prompt."""
_WITH_A_TEACHER = ("document",)
"""The tasks that have one although `distill` names none."""


class Config(Section):
    name: Annotated[str, Field(pattern=NAME_PATTERN, max_length=100)] = "regraft"
    """The name of the MLflow experiment and of the registered model. Each run's name begins with it."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """The random seed for the adapter's initial weights, the order of the rows, and dropout."""
    task: Task | None = None
    """What to train: `text`, `completion`, `chat`, `preference`, `reward_model`, `rl`, `document`, `classification` or
    `embedding`. By default it is inferred from the data, but a classifier, a reward model and documents have to be
    asked for."""
    storage: Text | None = None
    """A folder or fsspec URL to [copy checkpoints to](scheduling.md#machines-that-vanish), to resume elsewhere."""
    keep_runs: Count | Literal["all"] = 3
    """How many runs of this name [keep their large files](scheduling.md#disk) on disk, or `all`."""
    model: ModelConfig
    data: DataConfig
    classification: ClassificationConfig = ClassificationConfig()
    embedding: EmbeddingConfig = EmbeddingConfig()
    preference: PreferenceConfig = PreferenceConfig()
    reward_model: RewardModelConfig = RewardModelConfig()
    rl: RlConfig = RlConfig()
    distill: DistillConfig = DistillConfig()
    document: DocumentConfig = DocumentConfig()
    lora: LoraConfig = LoraConfig()
    train: TrainConfig = TrainConfig()
    merge: MergeConfig = MergeConfig()
    evaluate: EvaluateConfig = EvaluateConfig()
    gate: GateConfig = GateConfig()
    retrain: RetrainConfig = RetrainConfig()
    tune: TuneConfig = TuneConfig()
    sweep: SweepConfig = SweepConfig()

    _references: Mapping[tuple[str, ...], Any] = PrivateAttr(default_factory=dict)

    @model_validator(mode="after")
    def _guards_name_sets_and_suites(self) -> Self:
        named = {"set": list(self.evaluate.sets), "suite": [one.name for one in self.evaluate.suites]}
        for guard, (kind, known) in product(self.gate.guards, named.items()):
            if (name := getattr(guard, kind)) and name not in known:
                remedy = suggest(name, known).rstrip(".") if known else "Add it there"
                raise ValueError(f"gate.guards: evaluate.{kind}s has no '{name}'. {remedy}")
        return self

    @model_validator(mode="after")
    def _keys_fit_the_task(self) -> Self:
        for key, task in self._keys_of_one_task():
            if task != self.stated_task:
                raise ValueError(f"{key} has no effect on the task '{self.stated_task}'. Remove it")
        for key, section in self._templated().items():
            is_answered = key == "data" and self.distill.has_a_teacher
            check_templates(key, section, needs_answers=not (is_answered or self.stated_task in _WITHOUT_ANSWERS))
        return self

    @model_validator(mode="after")
    def _has_the_teacher_that_keys_need(self) -> Self:
        stated = self.distill.model_dump(exclude_defaults=True)
        if stated and not self.has_a_teacher:
            raise ValueError(f"distill.{next(iter(stated))} has no effect without a teacher. Set distill.teacher")
        if self.distill.options and not (self.distill.url or self.document.writer_url):
            raise ValueError("distill.options are for a server. Set distill.url, or remove them")
        return self

    def _templated(self) -> dict[str, Templated]:
        return {**{f"evaluate.sets.{name}": one for name, one in self.evaluate.sets.items()}, "data": self.data}

    @property
    def has_a_teacher(self) -> bool:
        return self.distill.has_a_teacher or self.stated_task in _WITH_A_TEACHER

    @property
    def stated_task(self) -> str | None:
        """`task`, or the one that a key implies."""
        return self.task or next((task for _, task in self._keys_of_one_task()), None)

    def _keys_of_one_task(self) -> Iterator[tuple[str, str]]:
        for task, data_keys in TASK_SECTIONS.items():
            yield from ((f"{task}.{key}", task) for key in getattr(self, task).model_dump(exclude_defaults=True))
            yield from ((f"data.{key}", task) for key in data_keys if getattr(self.data, key))
        for key, section in self._templated().items():
            if isinstance(section.prompt, list):
                yield f"A list in {key}.prompt", "classification"

    def as_written(self) -> dict[str, Any]:
        """With text from the environment left as its `${NAME}` reference."""
        content = self.model_dump(mode="json")
        for (*sections, key), written in self._references.items():
            section = content
            for name in sections:
                section = section[name]
            if not isinstance(section[key], int | float):
                section[key] = written
        return content

    def shareable(self) -> dict[str, Any]:
        """As it may be shown or stored."""
        content = self.as_written()
        hidden: dict[str, Any] = map_text(content, redact)
        # A URL in a prompt is the user's text, and the saved config must give the same prompt again.
        for clear, section in zip(_with_prompts(content), _with_prompts(hidden), strict=True):
            section |= {key: map_text(clear[key], redact_tokens) for key in PROMPT_KEYS.intersection(clear)}
        return hidden


def _with_prompts(content: dict[str, Any]) -> list[dict[str, Any]]:
    evaluate = content["evaluate"]
    return [
        *(content[name] for name in ("data", "distill", *TASK_SECTIONS)),
        evaluate,
        evaluate["judge"],
        *evaluate["sets"].values(),
    ]
