"""Every config key, with its type and default."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr, model_validator

from regraft.config.embedding import EmbeddingConfig
from regraft.config.judging import EvaluateConfig, GateConfig
from regraft.config.searching import SweepConfig, TuneConfig
from regraft.config.types import (
    NAME_PATTERN,
    Auto,
    Count,
    Fraction,
    FreeForm,
    Layers,
    Listed,
    Paths,
    Positive,
    Section,
    Sources,
    Task,
    Text,
    check_templates,
    split_commas,
)
from regraft.config.yaml_text import map_text
from regraft.errors import suggest
from regraft.redaction import redact, redact_tokens

PROMPT_KEYS = {"system", "prompt", "completion", "text", "chat_template", "chat_template_args", "templates"}
PROMPT_KEYS |= {"query_prompt", "passage_prompt", "instruction", "examples"}
_METHOD_KEYS = {"layers", "ranks", "whole_modules", "rslora", "dora", "init", "lr_ratio"}


def _names_or(word: str) -> BeforeValidator:
    return BeforeValidator(lambda value: word if value in (word, [word]) else split_commas(value))


def _short_dtype_name(value: Any) -> Any:
    return {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}.get(str(value), value)


Precision = Literal["fp32", "bf16"]
Dtype = Literal["fp32", "bf16", "fp16"]
Schedule = Literal["linear", "cosine", "constant"]
Quantization = Literal["nf4"]
DtypeName = BeforeValidator(_short_dtype_name)


class ModelConfig(Section):
    base: Text
    revision: Text | None = None
    trust_remote_code: bool = False
    new_tokens: Annotated[list[Text], Listed] = []
    quantization: Quantization | None = None

    @property
    def rounding(self) -> list[str]:
        """For digests. It is empty without quantisation, so that stored runs keep their names."""
        return [self.quantization] if self.quantization else []


class DataConfig(Section):
    train: Sources | None = None
    eval: Paths | None = None
    corpus: Paths | None = None
    eval_fraction: Fraction = 0.1
    group_by: Text | None = None
    split_by_date: Text | None = None
    system: str | None = None
    prompt: Text | None = None
    completion: Text | None = None
    text: Text | None = None
    chat_template: Text | None = None
    chat_template_args: FreeForm = {}
    allow_special_tokens: bool = False
    max_length: Annotated[int, Field(ge=2)] = 1024

    @model_validator(mode="after")
    def _keys_fit_together(self) -> Self:
        check_templates("data", self.prompt, self.completion, self.text)
        if self.eval and self.split_by_date:
            raise ValueError("data.eval and data.split_by_date both choose the evaluation rows. Remove one")
        return self

    def settings(self) -> dict[str, Any]:
        """For digests: without the sources, for which their contents stand in."""
        return self.model_dump(exclude={"train", "eval", "corpus"})


class LoraConfig(Section):
    rank: Count = 16
    alpha: Positive = 32.0
    dropout: Fraction = 0.0
    targets: Annotated[Literal["all-linear"] | Annotated[list[Text], Field(min_length=1)], _names_or("all-linear")] = (
        "all-linear"
    )
    layers: Layers | None = None
    ranks: dict[Text, Count] = {}
    whole_modules: Annotated[Literal["all"] | list[Text], _names_or("all")] = []
    rslora: bool = False
    dora: bool = False
    init: Literal["zero", "pissa"] = "zero"
    lr_ratio: Positive = 1.0
    continue_from: Text | None = None
    stack_on: Annotated[list[Text], Listed] = []

    @model_validator(mode="after")
    def _keys_fit_together(self) -> Self:
        if self.whole_modules == "all" and (idle := sorted(self._changed(_METHOD_KEYS - {"whole_modules"}))):
            raise ValueError(f"lora.{idle[0]} has no effect when lora.whole_modules is 'all'. Remove one")
        return self

    @property
    def parents(self) -> list[str]:
        return [*self.stack_on, *([self.continue_from] if self.continue_from else [])]

    def stated(self) -> dict[str, Any]:
        """For digests: without the parents, and without methods that are off, so that stored runs keep their names."""
        return self.model_dump(include={"rank", "alpha", "dropout", "targets"}) | self._changed(_METHOD_KEYS)

    def identity(self) -> dict[str, Any]:
        """The same in a form that ignores the order of names."""
        return {key: sorted({*value}) if isinstance(value, list) else value for key, value in self.stated().items()}

    def _changed(self, keys: set[str]) -> dict[str, Any]:
        return self.model_dump(include=keys, exclude_defaults=True)


class TrainConfig(Section):
    epochs: Positive | Auto = "auto"
    max_steps: Count | None = None
    batch_size: Count = 16
    lr: Positive | Auto = "auto"
    schedule: Schedule = "linear"
    warmup_steps: Annotated[int, Field(ge=0)] = 10
    min_lr_ratio: Annotated[float, Field(ge=0, le=1)] = 0.1
    betas: Annotated[tuple[Fraction, Fraction], Listed] = (0.9, 0.999)
    eps: Positive = 1e-8
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    max_grad_norm: Annotated[float, Field(ge=0)] = 1.0
    precision: Annotated[Precision | Auto, DtypeName] = "auto"
    save_every: Count = 100
    save_every_minutes: Positive = 15.0
    keep_checkpoints: Count = 3
    stall_minutes: Annotated[float, Field(gt=0, le=100_000)] = 30.0
    ranks: Count | Auto = "auto"
    zero: Annotated[int, Field(ge=0, le=3)] | Auto = "auto"
    micro_batch_tokens: Count | Auto = "auto"
    activation_checkpointing: bool | Auto = "auto"
    compile: bool | Auto = "auto"
    fast_path: bool = True
    deepspeed: FreeForm | None = None
    hostfile: Text | None = None
    tune: bool = False


class MergeConfig(Section):
    dtype: Annotated[Dtype | Auto, DtypeName] = "auto"


class RetrainConfig(Section):
    min_new_rows: Annotated[int, Field(ge=0)] = 0
    max_shrink: Annotated[float, Field(ge=0, le=1)] = 0.3
    force: bool = False


class Config(Section):
    name: Annotated[str, Field(pattern=NAME_PATTERN, max_length=100)] = "regraft"
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    task: Task | None = None
    storage: Text | None = None
    keep_runs: Count | Literal["all"] = 3
    model: ModelConfig
    data: DataConfig
    embedding: EmbeddingConfig = EmbeddingConfig()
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
    def _guards_name_sets(self) -> Self:
        sets = self.evaluate.sets
        for name in (guard.set for guard in self.gate.guards if guard.set and guard.set not in sets):
            remedy = suggest(name, sets).rstrip(".") if sets else "Add it there"
            raise ValueError(f"gate.guards: evaluate.sets has no '{name}'. {remedy}")
        return self

    @model_validator(mode="after")
    def _embedding_keys_fit_the_task(self) -> Self:
        if self.task not in (None, "embedding") and self.embedding_keys:
            raise ValueError(f"{self.embedding_keys[0]} has no effect on the task '{self.task}'. Remove it")
        return self

    @property
    def embedding_keys(self) -> list[str]:
        """The keys that are set, of those that only an embedder has a use for."""
        return [
            *(f"embedding.{key}" for key in self.embedding.stated()),
            *(["data.corpus"] if self.data.corpus else []),
        ]

    def gating_on(self, metric: str) -> Self:
        """With this as `gate.metric`, unless one is set."""
        gate = self.gate if "metric" in self.gate.model_fields_set else self.gate.model_copy(update={"metric": metric})
        return self.model_copy(update={"gate": gate})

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
    return [content["data"], content["embedding"], content["evaluate"], *content["evaluate"]["sets"].values()]
