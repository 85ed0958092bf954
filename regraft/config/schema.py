"""Every config key, with its type and default."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, model_validator

from regraft.config.yaml_text import guess_types, map_text
from regraft.redaction import redact, redact_tokens

_PROMPT_KEYS = ("system", "prompt", "completion", "text", "chat_template", "chat_template_args")


def _split_commas(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _split_targets(value: Any) -> Any:
    return "all-linear" if value in ("all-linear", ["all-linear"]) else _split_commas(value)


def _short_dtype_name(value: Any) -> Any:
    return {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}.get(str(value), value)


Auto = Literal["auto"]
Task = Literal["text", "completion", "chat"]
Metric = Literal["loss", "perplexity", "exact_match"]
Precision = Literal["fp32", "bf16"]
Dtype = Literal["fp32", "bf16", "fp16"]
Schedule = Literal["linear", "cosine", "constant"]

Count = Annotated[int, Field(gt=0)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
FreeForm = Annotated[dict[str, Any], BeforeValidator(guess_types)]
Listed = BeforeValidator(_split_commas)
DtypeName = BeforeValidator(_short_dtype_name)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ModelConfig(Section):
    base: Text
    revision: Text | None = None
    trust_remote_code: bool = False
    new_tokens: Annotated[list[Text], Listed] = []


class Source(Section):
    path: Text
    weight: Annotated[float, Field(gt=0, le=1000)] = 1.0


Sources = Text | Source | Annotated[list[Text | Source], Field(min_length=1)]


class DataConfig(Section):
    train: Sources
    eval: Text | Annotated[list[Text], Field(min_length=1)] | None = None
    eval_fraction: Fraction = 0.1
    group_by: Text | None = None
    system: str | None = None
    prompt: Text | None = None
    completion: Text | None = None
    text: Text | None = None
    chat_template: Text | None = None
    chat_template_args: FreeForm = {}
    allow_special_tokens: bool = False
    max_length: Annotated[int, Field(ge=2)] = 1024

    @model_validator(mode="after")
    def _templates_fit_together(self) -> Self:
        if (self.prompt is None) != (self.completion is None):
            raise ValueError("data.prompt and data.completion go together. Set both, or neither")
        if self.prompt and self.text:
            raise ValueError("data.text cannot be combined with data.prompt and data.completion. Remove one")
        return self


class LoraConfig(Section):
    rank: Count = 16
    alpha: Positive = 32.0
    dropout: Fraction = 0.0
    targets: Annotated[
        Literal["all-linear"] | Annotated[list[Text], Field(min_length=1)], BeforeValidator(_split_targets)
    ] = "all-linear"

    def identity(self) -> dict[str, Any]:
        """The settings in a form that ignores the order of the targets."""
        return self.model_dump() | {
            "targets": self.targets if self.targets == "all-linear" else sorted({*self.targets})
        }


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
    ranks: Count | Auto = "auto"
    zero: Annotated[int, Field(ge=0, le=2)] | Auto = "auto"
    micro_batch_tokens: Count | Auto = "auto"
    fast_path: bool = True
    deepspeed: FreeForm | None = None


class MergeConfig(Section):
    dtype: Annotated[Dtype | Auto, DtypeName] = "auto"


class EvaluateConfig(Section):
    metrics: Annotated[list[Metric], Listed] | None = None
    max_new_tokens: Count | Auto = "auto"
    limit: Count | None = None


class Config(Section):
    # The name becomes part of a path, so it cannot hold a separator or begin with a dot.
    name: Annotated[str, Field(pattern=r"^\w[\w.-]*$", max_length=100)] = "regraft"
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    task: Task | None = None
    model: ModelConfig
    data: DataConfig
    lora: LoraConfig = LoraConfig()
    train: TrainConfig = TrainConfig()
    merge: MergeConfig = MergeConfig()
    evaluate: EvaluateConfig = EvaluateConfig()

    _references: Mapping[tuple[str, ...], Any] = PrivateAttr(default_factory=dict)

    def shareable(self) -> dict[str, Any]:
        """The config as it may be shown or stored: text from the environment is left as its `${NAME}` reference."""
        content = self.model_dump(mode="json")
        for (*sections, key), written in self._references.items():
            section = content
            for name in sections:
                section = section[name]
            if not isinstance(section[key], int | float):
                section[key] = written
        # A URL in a prompt is the user's text, and the saved config must give the same prompt again.
        prompts = {key: map_text(content["data"][key], redact_tokens) for key in _PROMPT_KEYS}
        hidden: dict[str, Any] = map_text(content, redact)
        hidden["data"] |= prompts
        return hidden
