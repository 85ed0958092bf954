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
    Prompt,
    Removable,
    Section,
    Sources,
    Templated,
    Text,
    split_commas,
)
from regraft.system.hardware import Dtype, Precision

PROMPT_KEYS = {"system", "prompt", "completion", "text", "chat_template", "chat_template_args", "templates"}
_METHOD_KEYS = {"layers", "ranks", "whole_modules", "rslora", "dora", "init", "lr_ratio", "vision"}
SpaceByKey = Annotated[FreeForm, Removable]
"""By dotted config key: a list of choices, a range, or the one value that every trial takes."""


PROMPT_KEYS |= {"query_prompt", "passage_prompt", "instruction", "examples", "rejected", "rubric", "context"}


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
ImagePart = Literal["projector", "encoder"]
DtypeName = BeforeValidator(_short_dtype_name)


class ModelConfig(Section):
    """The base model."""

    base: Text
    """The model to fine-tune, as a Hugging Face hub id or a folder. For a gated model, set `HF_TOKEN`."""
    revision: Text | None = None
    """The branch, tag or commit to take from the hub. By default, the main branch."""
    trust_remote_code: bool = False
    """Allow the model's own Python code to run."""
    new_tokens: Annotated[list[Text], Listed] = []
    """Tokens to add to the vocabulary. Only their rows of the embedding matrices are trained, each starting as the mean
    of the tokens that used to spell it. A padded matrix with enough spare rows keeps its size."""
    quantization: Quantization | None = None
    """Set it to `nf4` to train on a 4-bit base model ([QLoRA](scaling.md#qlora))."""

    @property
    def rounding(self) -> list[str]:
        """For digests. It is empty without quantisation, so that stored runs keep their names."""
        return [self.quantization] if self.quantization else []


class DataConfig(Templated):
    """Where the rows come from, and how they become tokens. [Data](data.md) explains these keys."""

    train: Sources | None = None
    """The training data: a file, folder, glob, URL, `{path, weight}`, `{sql, url, weight}`,
    [`{traces, weight}`](feedback.md), or a list of those. A run needs it."""
    eval: Paths | None = None
    """The evaluation data: a file, folder, glob, URL, `{sql, url}`, or a list of those. By default, rows are
    [held out](data.md#the-held-out-split) from `data.train`."""
    corpus: Paths | None = None
    """The documents that an [embedder](embedders.md#evaluation) searches, in any form that `data.eval` takes. By
    default, every passage in the data."""
    encoding: Annotated[Text, AfterValidator(_known_encoding)] | None = None
    """The encoding of [data files](data.md#files-as-they-are-saved) that are not Unicode, such as `cp1251` or
    `shift_jis`. By default they are read as Windows-1252, with a warning."""
    id: Text | None = None
    """A column that [identifies a row over time](nights.md#what-changed), such as a ticket number. By default, a row is
    known by its input."""
    eval_fraction: Fraction = 0.1
    """The share of `data.train` to hold out when there is no `data.eval`. With `0`, nothing is held out."""
    group_by: Text | None = None
    """A column, such as a customer id. Rows with the same value stay on one side of the split, and count as one
    observation in the gate. By default, rows are grouped by their input."""
    split_by_date: Text | None = None
    """A date column. If you set it, the newest rows are held out."""
    system: str | None = None
    """A system prompt for chat rows that have none."""
    prompt: Prompt | None = None
    """The [template](data.md#layouts) for the model's input, with columns in braces, such as `Question: {text}`. A
    classifier also takes a list of two, for a [pair of texts](classifiers.md#pairs-of-texts)."""
    completion: Text | None = None
    """The template for the answer that the model should write, or for a classifier's label, such as `{category}`."""
    text: Text | None = None
    """The template for each document when the task is `text`. By default, `{text}`."""
    images: Text | None = None
    """The column with each row's [images](images.md), as paths, URLs or bytes: one, a list, or none. Without templates,
    a column named `image` or `images` is found by itself."""
    image_size: Annotated[int, Field(ge=16, le=8192)] | None = None
    """The longest side, in pixels, at which the model [sees an image](images.md#size). By default, its own limit."""
    chat_template: Text | None = None
    """A chat template to use in place of the model's: a Jinja file, Jinja text, or `default` for regraft's own."""
    chat_template_args: FreeForm = {}
    """Variables for the chat template, such as `{enable_thinking: false}`."""
    allow_special_tokens: bool = False
    """Read text such as `</s>` in your rows as the special token that it spells, and not as ordinary text."""
    max_length: Annotated[int, Field(ge=2)] = 1024
    """The maximum number of tokens in a sequence. The base model's context length also limits it. An image's
    tokens count only towards the latter."""

    @model_validator(mode="after")
    def _keys_fit_together(self) -> Self:
        if self.eval and self.split_by_date:
            raise ValueError("data.eval and data.split_by_date both choose the evaluation rows. Remove one")
        if self.images and any(f"{{{self.images}}}" in template for template in self.all_templates):
            raise ValueError(f"a template names '{self.images}', which holds images. Write <image> where they go")
        return self

    @property
    def asks_for_a_chat(self) -> bool:
        return bool(self.system or self.chat_template or self.chat_template_args)

    def settings(self) -> dict[str, Any]:
        """For digests: without the sources, for which their contents stand in."""
        unset = (key for key in ("encoding", "images", "image_size") if not getattr(self, key))
        return self.model_dump(exclude={"train", "eval", "corpus", "id", *unset})


class LoraConfig(Section):
    """The adapter. [Adapters](adapters.md) explains the methods, continuing and stacking."""

    rank: Count = 16
    """The LoRA rank of each module's update."""
    alpha: Positive = 32.0
    """LoRA's alpha. The update is scaled by alpha / rank."""
    dropout: Fraction = 0.0
    """LoRA dropout. Above 0, a shared prefix is computed again for each row, and a run repeats exactly only with the
    same process count and micro-batches."""
    targets: Annotated[Literal["all-linear"] | Annotated[list[Text], Field(min_length=1)], _names_or("all-linear")] = (
        "all-linear"
    )
    """The names of the modules to adapt. `all-linear` is every linear layer except the head, BERT's pooler, and Mamba's
    `out_proj` and `dt_proj`."""
    layers: Layers | None = None
    """Adapt only these layers, counted from 0, as in `0-3,7`. Experts stored in one tensor are then left out."""
    ranks: dict[Text, Count] = {}
    """A different LoRA rank for some targets, as in `{q_proj: 8, layers.0.mlp.up_proj: 32}`. The longest matching name
    wins, and alpha stays the same."""
    whole_modules: Annotated[Literal["all"] | list[Text], _names_or("all")] = []
    """Modules to train fully, without LoRA, such as `[lm_head]`. Use `all` for full fine-tuning."""
    vision: Annotated[list[ImagePart], Listed] = []
    """The parts of an [image model](images.md#what-is-trained) to adapt beside its language model: `projector`,
    `encoder`, or both."""
    rslora: bool = False
    """Use rsLoRA, which scales the update by alpha / √rank."""
    dora: bool = False
    """Use DoRA, which also trains the magnitude of each row of a weight."""
    init: Literal["zero", "pissa"] = "zero"
    """How the adapter starts: `zero` as in plain LoRA, or `pissa` from each weight's top singular vectors."""
    lr_ratio: Positive = 1.0
    """For LoRA+: the learning rate of the B matrices, as a multiple of `train.lr`."""
    continue_from: Text | None = None
    """An adapter to go on training: a folder, a run, or an address such as `models:/NAME@champion`."""
    stack_on: Annotated[list[Text], Listed] = []
    """Adapters to merge into the base and keep frozen, while a new one is trained on top."""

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
    """Changing a key from `epochs` to `precision` starts a new run.

    The later keys affect [speed](scaling.md) and not what is learnt, so you may change them when you resume a run.
    """

    epochs: Positive | Auto = "auto"
    """The number of epochs, which may be a fraction. `auto` takes enough for 300 steps, up to 3 epochs; if the answers
    are [labels](performance.md#the-defaults), enough for 700 steps, up to 5 epochs. A classifier takes enough for
    1,000 steps, up to 3 epochs. Preferences and a reward model take enough for 50, up to 2, and reinforcement learning
    enough for 50, up to 3."""
    max_steps: Count | None = None
    """The number of optimizer steps. If you set it, `train.epochs` is ignored."""
    batch_size: Count = 16
    """The number of sequences, of preference rows, or of prompts to sample from, in an optimizer step, over all
    processes. An epoch's last, short batch is kept."""
    lr: Positive | Auto = "auto"
    """The peak learning rate. `auto` is 1e-3 up to a hidden size of 576, and falls to 2e-4 at 4,096. That is multiplied
    by 2 for a language model on labels, 0.7 for a classifier, 0.5 for reinforcement learning and a reward model,
    0.3 for an embedder, 0.1 for preferences, and 0.1 for full fine-tuning."""
    schedule: Schedule = "linear"
    """The learning-rate schedule after the warm-up: `linear`, `cosine` or `constant`."""
    warmup_steps: Annotated[int, Field(ge=0)] = 10
    """The number of steps over which the learning rate rises linearly to its peak."""
    min_lr_ratio: Annotated[float, Field(ge=0, le=1)] = 0.1
    """The last step's learning rate, as a share of the peak."""
    betas: Annotated[tuple[Fraction, Fraction], Listed] = (0.9, 0.999)
    """AdamW's two decay rates."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    """AdamW's weight decay."""
    max_grad_norm: Annotated[float, Field(ge=0)] = 1.0
    """Gradients are clipped to this norm. `0` turns clipping off."""
    precision: Annotated[Precision | Auto, DtypeName] = "auto"
    """The compute precision, `fp32` or `bf16`. `auto` follows `bf16.enabled` in `train.deepspeed`, or else is bf16 on a
    GPU that supports it and fp32 elsewhere. The adapter's weights and Adam's state are always fp32."""
    save_every: Count = 100
    """The number of steps between checkpoints."""
    save_every_minutes: Positive = 15.0
    """Also save a checkpoint when this many minutes have passed since the last one."""
    keep_checkpoints: Count = 3
    """How many of the latest checkpoints to keep on disk."""
    stall_minutes: Annotated[float, Field(gt=0, le=100_000)] = 30.0
    """If a training step, a query, a metric or any other part of a run [makes no progress](nights.md#hangs) for this
    many minutes, regraft assumes a hang. It ends that part and tries again, in training from the last checkpoint."""
    ranks: Count | Auto = "auto"
    """The number of training processes. `auto` is what the hostfile or launcher gives, or else one for each visible
    GPU, or 1 on a CPU, where any number works."""
    zero: Annotated[int, Field(ge=0, le=3)] | Auto = "auto"
    """The ZeRO stage, from 0 to 3. `auto` chooses by the size of the base model and the devices."""
    micro_batch_tokens: Count | Auto = "auto"
    """The micro-batch size in tokens. `auto` chooses by free memory. If memory runs out, any value is lowered."""
    activation_checkpointing: bool | Auto = "auto"
    """Recompute activations in the backward pass to save memory. `auto` does so if free memory is short."""
    compile: bool | Auto = "auto"
    """Compile the transformer blocks. `auto` does so on a GPU if the run takes over 2e16 FLOPs in each process, but
    never under ZeRO stage 3."""
    cuda_graphs: bool = True
    """Replay a language model's passes as [CUDA graphs](scaling.md#cuda-graphs) where that is possible."""
    fast_path: bool = True
    """Pack rows without padding and compute shared prefixes once, if the model passes the
    [start-up check](architecture.md#the-start-up-check)."""
    deepspeed: FreeForm | None = None
    """Your DeepSpeed JSON, as a file or a mapping. `"auto"` leaves a value to regraft. Batch sizes, optimizer,
    scheduler, clipping and precision come from the other `train` keys, and contradicting those is an error."""
    hostfile: Text | None = None
    """A DeepSpeed hostfile of `host slots=N` lines, to train on several machines."""
    tune: bool = False
    """[Search](tuning.md#regraft-tune) for the fastest engine settings before training. Later runs reuse them."""


class MergeConfig(Section):
    """How the [merged model](runs.md#merging) is saved. Changing this does not repeat the training."""

    dtype: Annotated[Dtype | Auto, DtypeName] = "auto"
    """The merged model's precision: `fp32`, `bf16` or `fp16`. `auto` is the precision of training."""


class RetrainConfig(Section):
    """When a [scheduled run](nights.md#skipped-nights) is skipped or stopped, and how much it trains."""

    min_new_rows: Annotated[int, Field(ge=0)] = 0
    """Skip runs until this many new rows have arrived since the last training. With `0`, any change starts a run."""
    max_shrink: Annotated[float, Field(ge=0, le=1)] = 0.3
    """Fail if a data source has lost more than this share of its rows since the last run. `1` turns this off."""
    force: bool = False
    """Train even if nothing is new, a data source has shrunk, or the champion cannot be scored on the new data.
    Finished work is still reused."""
    incremental: bool = False
    """[Continue from the champion](nights.md#incremental-nights) on the new and corrected rows, and retrain in full
    only when that is due."""
    replay: Annotated[float, Field(ge=0, le=1000)] = 2.0
    """How many old rows an incremental night trains on for each new one. They are drawn anew in each epoch."""
    full_every_days: Annotated[float, Field(gt=0, le=100_000)] = 30.0
    """With `retrain.incremental`, retrain in full when the last full training is so many days old."""
    max_changed: Annotated[float, Field(ge=0, le=1)] = 0.1
    """With `retrain.incremental`, retrain in full when more than this share of the rows has been changed or removed
    since the champion's last full training."""


class TuneConfig(Section):
    """The [search](tuning.md#regraft-tune) for the fastest engine settings."""

    space: SpaceByKey = {}
    """The values to try for each engine setting. By default, the settings that are on `auto` are searched."""
    steps: Count | Auto = "auto"
    """The number of timed steps in a trial. `auto` is 3 to 20: enough for 200,000 tokens on a GPU, 2,000 on a CPU."""
    trial_minutes: Positive = 10.0
    """The time limit for one trial, in minutes."""
    budget_minutes: Positive = 60.0
    """The time limit for all trials together, in minutes. Resuming the search does not reset it."""
    exhaustive: bool = False
    """Try every valid, distinct combination, even those that are estimated not to fit in memory."""


class SweepConfig(Section):
    """The [hyper-parameter search](tuning.md#regraft-sweep). The final model is retrained only if the winner
    changes."""

    space: SpaceByKey = {}
    """The values or the range to try for each config key. A sweep needs it."""
    method: Literal["grid", "random", "tpe"] | Auto = "auto"
    """How to pick trials: `grid`, `random` or `tpe`. `auto` is a grid if that fits in `sweep.trials`, or else TPE."""
    trials: Count | Auto = "auto"
    """The number of trials. `auto` is 20, or every combination of a grid."""
    metric: Metric | None = None
    """The metric that picks the winner on the validation rows. By default, `gate.metric`."""
    validation_fraction: Annotated[float, Field(gt=0, le=0.5)] = 0.1
    """The share of the training rows that is set aside to score the trials."""
    stop_early: bool = True
    """Stop a trial early if it scores worse than the median of the finished ones."""
    parallel: Count | Auto = "auto"
    """How many trials run at once. `auto` is as many as the GPUs allow, or 1 on a CPU."""
