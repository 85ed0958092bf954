"""The config keys that say what is trained, how, and when: each section with its types and defaults."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from regraft.config.schema.evaluation import Metric
from regraft.config.schema.types import (
    Auto,
    Count,
    Fraction,
    FreeForm,
    Layers,
    Listed,
    Paths,
    Positive,
    Removable,
    Section,
    Sources,
    Text,
    check_templates,
    split_commas,
)
from regraft.system.hardware import Dtype, Precision

PROMPT_KEYS = {"system", "prompt", "completion", "text", "chat_template", "chat_template_args", "templates"}
_METHOD_KEYS = {"layers", "ranks", "whole_modules", "rslora", "dora", "init", "lr_ratio"}
SpaceByKey = Annotated[FreeForm, Removable]
"""By dotted config key: a list of choices, a range, or the one value that every trial takes."""


PROMPT_KEYS |= {"query_prompt", "passage_prompt", "instruction", "examples"}


def _names_or(word: str) -> BeforeValidator:
    return BeforeValidator(lambda value: word if value in (word, [word]) else split_commas(value))


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"data.encoding: '{name}' is no text encoding. Name one such as cp1251 or shift_jis") from None
    return name


def _short_dtype_name(value: Any) -> Any:
    return {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}.get(str(value), value)


Schedule = Literal["linear", "cosine", "constant"]
Quantization = Literal["nf4"]
DtypeName = BeforeValidator(_short_dtype_name)


class ModelConfig(Section):
    """The base model."""

    base: Text
    """A hub id or a folder. For a gated model, set `HF_TOKEN`."""
    revision: Text | None = None
    """A branch, tag or commit on the hub, in place of the main branch."""
    trust_remote_code: bool = False
    """Run the code that comes with the model."""
    new_tokens: Annotated[list[Text], Listed] = []
    """Tokens to add. Only their rows of the input embeddings and the head are trained, each starting as the mean of
    the tokens that spelled it. A padded embedding matrix that has spare rows keeps its size."""
    quantization: Quantization | None = None
    """`nf4` for [QLoRA](scaling.md#qlora)."""

    @property
    def rounding(self) -> list[str]:
        """For digests. It is empty without quantisation, so that stored runs keep their names."""
        return [self.quantization] if self.quantization else []


class DataConfig(Section):
    """The rows, and how they become tokens. [Data](data.md) explains these."""

    train: Sources | None = None
    """A file, folder, glob or URL, `{path, weight}`, `{sql, url, weight}`, or a list of them. A run needs it."""
    eval: Paths | None = None
    """The same, without weights. Left out, rows are [held out](data.md#the-held-out-split) by a hash."""
    corpus: Paths | None = None
    """What an [embedder](embedders.md#evaluation) searches, given as `data.eval` is. Left out, every passage in the
    data."""
    encoding: Annotated[Text, AfterValidator(_known_encoding)] | None = None
    """Of the [data files](data.md#files-as-they-are-saved) that are not Unicode, such as `cp1251` or `shift_jis`.
    Left out, they are read as Windows-1252, with a warning."""
    eval_fraction: Fraction = 0.1
    """The share that the split holds out; `0` for no evaluation."""
    group_by: Text | None = None
    """A column whose rows stay on one side of the split, and count as one observation in the gate. Left out, the input
    fields."""
    split_by_date: Text | None = None
    """A date column. The split then holds out the newest rows."""
    system: str | None = None
    """A system prompt for chat rows that have none."""
    prompt: Text | None = None
    """A [template](data.md#layouts) over columns, for what the model is given."""
    completion: Text | None = None
    """Likewise, for what it is to write."""
    text: Text | None = None
    """The template for the task `text`, in place of `{text}`."""
    chat_template: Text | None = None
    """A Jinja file, Jinja text, or `default`, in place of the model's."""
    chat_template_args: FreeForm = {}
    """Variables for the chat template, such as `{enable_thinking: false}`."""
    allow_special_tokens: bool = False
    """Read special-token text in rows as tokens."""
    max_length: Annotated[int, Field(ge=2)] = 1024
    """Tokens in a sequence; never more than the base has positions."""

    @model_validator(mode="after")
    def _keys_fit_together(self) -> Self:
        check_templates("data", self.prompt, self.completion, self.text)
        if self.eval and self.split_by_date:
            raise ValueError("data.eval and data.split_by_date both choose the evaluation rows. Remove one")
        return self

    def settings(self) -> dict[str, Any]:
        """For digests: without the sources, for which their contents stand in."""
        return self.model_dump(exclude={"train", "eval", "corpus", *([] if self.encoding else ["encoding"])})


class LoraConfig(Section):
    """The adapter. [Adapters](adapters.md) explains the methods, continuing and stacking."""

    rank: Count = 16
    """The rank of each module's update."""
    alpha: Positive = 32.0
    """The update is scaled by alpha / rank."""
    dropout: Fraction = 0.0
    """Above 0, rows share no prefixes, and a run repeats exactly only with the same ranks and micro-batches."""
    targets: Annotated[Literal["all-linear"] | Annotated[list[Text], Field(min_length=1)], _names_or("all-linear")] = (
        "all-linear"
    )
    """Every linear layer but the head, BERT's pooler and Mamba's `out_proj` and `dt_proj`, or a list of layer names."""
    layers: Layers | None = None
    """Only these layers, from 0, as in `0-3,7`. Stacked experts are then left out."""
    ranks: dict[Text, Count] = {}
    """Other ranks for some targets, as in `{q_proj: 8, layers.0.mlp.up_proj: 32}`. The longest matching name counts,
    and alpha stays."""
    whole_modules: Annotated[Literal["all"] | list[Text], _names_or("all")] = []
    """Modules to train whole, or `all` for full fine-tuning."""
    rslora: bool = False
    """Scale by alpha / √rank."""
    dora: bool = False
    """Also train the length of each weight's rows."""
    init: Literal["zero", "pissa"] = "zero"
    """Or `pissa`, to start from each weight's principal rank components."""
    lr_ratio: Positive = 1.0
    """LoRA+: B's learning rate, as a multiple of `train.lr`."""
    continue_from: Text | None = None
    """An adapter, a run or `models:/NAME@champion` to go on training."""
    stack_on: Annotated[list[Text], Listed] = []
    """Adapters that are merged into the base first, and stay frozen."""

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
    """Changing a key up to `precision` starts a new run.

    The others change [speed](scaling.md), never the experiment, and may differ each time a run is resumed.
    """

    epochs: Positive | Auto = "auto"
    """May be a fraction. `auto` is 1 to 3, enough for 300 steps; for [labels](performance.md#the-defaults) 1 to 5,
    enough for 700."""
    max_steps: Count | None = None
    """When set, it wins over epochs."""
    batch_size: Count = 16
    """Sequences in an optimizer step, over all ranks. An epoch's last, short batch is trained."""
    lr: Positive | Auto = "auto"
    """The peak. `auto` goes by the model's width: 1e-3 up to 576, 2e-4 at 4,096; times 2 for labels, 0.3 for an
    embedder, and 0.1 for full fine-tuning."""
    schedule: Schedule = "linear"
    """After the warm-up: `linear`, `cosine` or `constant`."""
    warmup_steps: Annotated[int, Field(ge=0)] = 10
    """The learning rate rises linearly, and peaks at this step."""
    min_lr_ratio: Annotated[float, Field(ge=0, le=1)] = 0.1
    """The last step's learning rate, as a share of the peak."""
    betas: Annotated[tuple[Fraction, Fraction], Listed] = (0.9, 0.999)
    """AdamW's two decay rates."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    """AdamW's weight decay."""
    max_grad_norm: Annotated[float, Field(ge=0)] = 1.0
    """`0` turns clipping off."""
    precision: Annotated[Precision | Auto, DtypeName] = "auto"
    """`fp32` or `bf16`; `auto` follows `bf16.enabled` in `train.deepspeed`, or else is bf16 on a GPU that has it. The
    adapter's weights and Adam's state are always fp32."""
    save_every: Count = 100
    """Steps between checkpoints."""
    save_every_minutes: Positive = 15.0
    """Also save when this long has passed."""
    keep_checkpoints: Count = 3
    """The latest so many stay on disk."""
    stall_minutes: Annotated[float, Field(gt=0, le=100_000)] = 30.0
    """Ranks that finish no step for this long, start-up included, are taken to hang. They are ended, and training
    resumes from its checkpoint."""
    ranks: Count | Auto = "auto"
    """What the hostfile or the launcher gives; otherwise the visible GPUs, or 1. Any number works on a CPU."""
    zero: Annotated[int, Field(ge=0, le=3)] | Auto = "auto"
    """ZeRO stage 0 to 3. `auto` goes by the base's size and the devices."""
    micro_batch_tokens: Count | Auto = "auto"
    """`auto` goes by free memory. After running out of it, a run lowers any value."""
    activation_checkpointing: bool | Auto = "auto"
    """Likewise by free memory."""
    compile: bool | Auto = "auto"
    """Compile the blocks. `auto` does so on a GPU, for a run of over 2e16 FLOPs a rank, and never under stage 3."""
    fast_path: bool = True
    """Packed rows and shared prefixes, if the model passes the [start-up check](architecture.md#the-start-up-check)."""
    deepspeed: FreeForm | None = None
    """Your DeepSpeed JSON, as a file or a mapping. `"auto"` leaves a value to regraft. Batch sizes, optimizer,
    scheduler, clipping and precision come from the keys above, and a contradiction is an error."""
    hostfile: Text | None = None
    """A file of `host slots=N` lines."""
    tune: bool = False
    """[Search](tuning.md#regraft-tune) for the fastest engine settings once, and train with them."""


class MergeConfig(Section):
    """The [merged model](runs.md#merging). Changing this retrains nothing."""

    dtype: Annotated[Dtype | Auto, DtypeName] = "auto"
    """`fp32`, `bf16` or `fp16`; `auto` is the precision of training."""


class RetrainConfig(Section):
    """When a [scheduled run](scheduling.md#each-night) is skipped or stopped."""

    min_new_rows: Annotated[int, Field(ge=0)] = 0
    """Skip the run until `data.train` has this many new rows. With `0`, any change counts."""
    max_shrink: Annotated[float, Field(ge=0, le=1)] = 0.3
    """Stop if a source has lost more than this share of its rows; `1` never stops."""
    force: bool = False
    """Neither skip nor stop. Finished work is still reused."""


class TuneConfig(Section):
    """The [search](tuning.md#regraft-tune) for the fastest engine settings."""

    space: SpaceByKey = {}
    """Choices for engine settings. Left out, whatever is on `auto`."""
    steps: Count | Auto = "auto"
    """Timed steps in a trial. `auto` is 3 to 20: enough for 200,000 tokens on a GPU, or 2,000 on a CPU."""
    trial_minutes: Positive = 10.0
    """After which a trial is ended."""
    budget_minutes: Positive = 60.0
    """For all trials together, also across a resume."""
    exhaustive: bool = False
    """Try every valid, distinct combination, whatever the estimate says."""


class SweepConfig(Section):
    """The [search](tuning.md#regraft-sweep) for the best model. Only another winner retrains anything."""

    space: SpaceByKey = {}
    """Choices and ranges, by config key. A sweep needs it."""
    method: Literal["grid", "random", "tpe"] | Auto = "auto"
    """`grid`, `random` or `tpe`."""
    trials: Count | Auto = "auto"
    """`auto` is 20, or all of a `grid`."""
    metric: Metric | None = None
    """What selects on the validation rows, in place of `gate.metric`."""
    validation_fraction: Annotated[float, Field(gt=0, le=0.5)] = 0.1
    """Of the training rows."""
    stop_early: bool = True
    """Whether weak trials are stopped before their last step."""
    parallel: Count | Auto = "auto"
    """Trials at a time. `auto` is as many as the GPUs allow, or 1 on a CPU."""
