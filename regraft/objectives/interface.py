"""All that regraft asks of an objective. docs/architecture.md shows how to add one.

The flow's process loads every objective, so an objective imports torch only inside the methods that a child calls.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from pydantic_core import core_schema

from regraft.objectives.registry import load_objective

if TYPE_CHECKING:
    from rich.text import Text

    from regraft.config import Config
    from regraft.config.schema.evaluation import SetConfig
    from regraft.config.schema.training import DataConfig
    from regraft.data.feedback import Taught
    from regraft.data.readers import DataFile
    from regraft.data.row_ids import RowIds
    from regraft.data.rows import Fields, Row
    from regraft.data.sources import DataFiles
    from regraft.data.split import Reading
    from regraft.data.store import RowSet
    from regraft.evaluation.eval_job import EvalJob
    from regraft.evaluation.eval_sets import EvalSet
    from regraft.evaluation.results import Outcomes
    from regraft.evaluation.rewards.records import AnswerScorer
    from regraft.inference.eval_model import EvalModel
    from regraft.inference.loading import LoadedModel
    from regraft.lora.parents import Parents
    from regraft.merge.jobs import MergeJob
    from regraft.models.base import Base, Head
    from regraft.models.loading import Model
    from regraft.models.metadata import ModelMetadata, PromptFormat
    from regraft.models.tokenizer import Tokenizer
    from regraft.runs.run import Run
    from regraft.serving.responding import Hosting, Responder
    from regraft.system.jobs import ProgressEvent
    from regraft.training.distributed import World
    from regraft.training.launch import TrainJob
    from regraft.training.schedule import Defaults, Store
    from regraft.training.task import TrainingTask
    from regraft.training.trainable_model import TrainableModel


@dataclass(frozen=True)
class ColumnChoice:
    """What a model is given and what it answers, as names or as paths such as `answers.text.0`."""

    inputs: list[str]
    target: str | None
    other_inputs: list[str] = field(default_factory=list)
    other_targets: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class FirstConfig:
    """What `regraft init` writes."""

    task: str
    base: str
    states_task: bool = False
    templates: dict[str, str | list[str]] = field(default_factory=dict)
    """By their key in `data`. A well-known layout needs none."""
    unused_columns: list[str] = field(default_factory=list)
    columns: ColumnChoice | None = None
    hints: list[str] = field(default_factory=list)
    """More keys of `data`, as comments."""
    about_eval: str = "without it, a tenth of the rows is held out"
    has_labels: bool = False
    metrics: list[str] = field(default_factory=lambda: ["exact_match", "macro_f1"])
    """Written only for labels."""
    gate_metric: str | None = None


class RowSizes(NamedTuple):
    """Of one of the `train.batch_size` items in a step. Memory is estimated from these."""

    longest: int
    """The tokens of the longest sequence."""
    sequences: int
    mean_tokens: float
    mean_labels: float


class TokenCounts(NamedTuple):
    tokens: int
    labels: int


class Preview(NamedTuple):
    """What `regraft check` shows of the training rows."""

    examples: list[dict[str, Any]]
    lines: list[Text]
    profile: dict[str, Any]
    about_tokens: str


class DefaultMetrics(NamedTuple):
    always: list[str]
    usual: list[str]
    """Unless `evaluate.metrics` lists others."""
    gate: str | None = None
    """In place of the default of `gate.metric`."""


class Wording(NamedTuple):
    """For the report and the model card."""

    changed_rows: str = "Rows that changed"
    prompt: str = "Prompt"
    reference: str = "Reference"
    answer_of: str = "{}"
    library: str = "transformers"
    first_rival: str = "the base"
    """What a first model is compared with."""
    notice: str | None = None
    """What a person must do when a new version goes into service."""


class RowTable(NamedTuple):
    heading: str
    about: str
    columns: list[str]
    rows: list[list[str]]


class Findings(NamedTuple):
    """What a run has found beside its scores."""

    figures: dict[str, Any] = {}
    """For result.json and MLflow."""
    heading: str = ""
    sentences: list[str] = []
    tables: list[RowTable] = []
    files: list[Path] = []
    """In the run's folder. Only these and the tables may quote the data."""
    scores: dict[str, dict[str, float]] = {}
    """A table after the sentences: by each line's title, its metrics."""


class Calls(NamedTuple):
    """What a model is asked before any training."""

    role: str
    """Such as "teacher"."""
    model: str
    new: int
    cached: int
    is_upper_bound: bool = False
    """Whether it depends on replies that have not come yet."""

    def in_words(self) -> str:
        new = f"{'at most ' * self.is_upper_bound}{self.new:,} {'call' if self.new == 1 else 'calls'}"
        return f"The {self.role}, {self.model}, takes {new}; {self.cached:,} replies are there from before."


class Completed(NamedTuple):
    """The rows to train and evaluate on, with all that models have added to the user's."""

    files: DataFiles
    calls: Sequence[Calls] = ()
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class PredictRequest:
    """The arguments of `regraft predict`."""

    texts: Sequence[str]
    file: str | None
    max_new_tokens: int
    out: Path | None
    role: Literal["query", "passage"] | None
    dimensions: int | None
    registered_as: tuple[str, int] | None
    images: Sequence[str] = ()

    def named_texts(self) -> dict[str, str]:
        """By what a message calls each."""
        is_alone = len(self.texts) == 1
        return {"TEXT" if is_alone else f"Text {number}": text for number, text in enumerate(self.texts, 1)}


class Objective(ABC):
    """It holds no state, so a job for a child process carries only its name."""

    head: ClassVar[Head]
    wording: ClassVar[Wording] = Wording()
    has_token_loss: ClassVar[bool] = True
    """Whether `loss` is a mean over label tokens, in training and in evaluation."""
    caches_gradients: ClassVar[bool] = False
    """Then `train.micro_batch_tokens: auto` differs from any number, and `regraft tune` tries it too."""
    sets_share_settings: ClassVar[bool] = True
    """Whether `evaluate.sets` take their metrics from `evaluate`."""
    gives_answers: ClassVar[bool] = True
    """Whether it gives a text for a row. Any two such models can be compared, each in its own format."""
    base_is_rival: ClassVar[bool] = True
    """Otherwise a first model is compared with always giving the commonest answer."""
    learns_from_bad_answers: ClassVar[bool] = False
    """Then feedback gives a row for every judged answer, and replaces none of the user's."""
    adapter_files: ClassVar[tuple[str, ...]] = ()
    """Its own files in an adapter's folder."""
    writes_tokens: ClassVar[bool] = False
    """Then another engine can run it, and it can be exported as GGUF."""
    has_a_teacher: ClassVar[bool] = False
    """Then `complete_rows` may take long and cost money."""
    takes_images: ClassVar[bool] = False
    """Images are then part of its examples' token ids, and need no code of its own."""
    vllm_arguments: ClassVar[tuple[str, ...] | None] = ()
    """None if vLLM cannot serve it."""
    adapter_serving_obstacle: ClassVar[str | None] = None
    """Why a server needs the merged model, and cannot take the adapter."""

    # Recognising

    @abstractmethod
    def recognises_row(self, fields: Fields, data: DataConfig) -> bool:
        """Whether a config without `task` means this objective."""

    def recognises_model(self, folder: Path, writes_text: bool) -> bool:
        """Whether a model without regraft's metadata is of this kind."""
        return False

    def first_config(self, file: DataFile, stated: ColumnChoice) -> FirstConfig:
        """For rows that it recognises. Only the default objective gets what `--input` and `--target` say."""
        raise NotImplementedError

    def first_config_of_files(self, source: str) -> FirstConfig | None:
        """For a source that holds files of its own kind, and no rows."""
        return None

    def better_first_config(self, found: FirstConfig, file: DataFile, base: str | None) -> FirstConfig | None:
        """In place of the default objective's, for the columns that it has chosen. `base` is what `--base` says."""
        return None

    # Identity

    def stated_settings(self, config: Config) -> dict[str, Any] | None:
        """The keys of its own config section that are set."""
        return None

    def run_identity(self, config: Config) -> list[object]:
        """What else the weights depend on, beside the data, the prompt format, `lora` and `train`."""
        return []

    def training_rows(self, config: Config, files: DataFiles, digests: Mapping[str, str]) -> list[str | None]:
        """Digests of the rows that the weights depend on, those of `data.train` first. `digests` are by config key."""
        return [digests["data.train"]]

    def with_defaults(self, config: Config) -> Config:
        """For keys of `evaluate` and `gate` whose defaults do not follow from the rows' format."""
        return config

    # Data

    def find_files(self, config: Config) -> DataFiles:
        from regraft.data.sources import DataFiles

        return DataFiles(config.data, config.evaluate.sets, self.takes_images)

    def files_to_erase(self, config: Config, source: str, columns: Sequence[str]) -> list[DataFile]:
        """Those that `regraft erase` is given. `columns` are the prompt's."""
        from regraft.data.sources import find_files

        return find_files(source, "eval", "FILE", config.data.encoding, columns)

    def derived_rows(self, name: str, rows: Sequence[Row]) -> list[Row]:
        """What regraft has made of rows that are to be erased. Their copies go too, but they are not barred."""
        return []

    def complete_rows(self, config: Config, files: DataFiles, is_a_dry_run: bool) -> Completed:
        """Adds what a teacher writes. In a dry run nobody is asked, and stand-ins take the place of new replies."""
        return Completed(files)

    def complete_held_out(self, config: Config, files: DataFiles) -> DataFiles:
        """Only the rows of `data.eval`, as a run would complete them."""
        return self.complete_rows(config, files.with_split([], files.held_out), is_a_dry_run=False).files

    @abstractmethod
    def row_layout(self, config: Config, first_row: Row) -> Reading:
        """It says what a row's inputs and answer are, for the split and for comparing one night with another."""

    @abstractmethod
    def feedback_row(self, config: Config, like: Row | None, taught: Taught) -> Fields:
        """`like` is one of the user's own rows, if there are any. A RowError says why it does not fit."""

    def layout_columns(self, has_templates: bool) -> str:
        """A regular expression for the columns, in lower case, that are read although no template names them."""
        return ".*"

    def own_templates(self, config: Config) -> list[str]:
        """Those in its own config section that name columns."""
        return []

    def data_key(self, config: Config, base: Base, files: DataFiles, parents: Parents) -> list[object]:
        """What else the prepared data depends on, beside the files, `data` and the tokenizer."""
        return []

    @abstractmethod
    def write_data(self, config: Config, base: Base, files: DataFiles, parents: Parents, out: Path) -> None:
        """The training store, the held-out rows and the summary."""

    @abstractmethod
    def prepare_set(self, section: str, settings: SetConfig, files: list[DataFile], held_out: RowSet) -> RowSet:
        """One of `evaluate.sets`."""

    @abstractmethod
    def prepare_held_out(self, config: Config, files: DataFiles, model: EvalModel) -> RowSet:
        """For `regraft evaluate`, which trains nothing."""

    @abstractmethod
    def open_store(self, data: Path) -> Store: ...

    def count_tokens(self, prepare_data: Callable[[], Path], row_ids: RowIds | None) -> TokenCounts | None:
        """Of these training rows, or of all. Only an objective whose tokens a release has corrected needs it."""
        return None

    @abstractmethod
    def preview(self, run: Run, tokenizer: Tokenizer, count: int) -> Preview: ...

    # Training

    def check_trainable(self, config: Config, data: Path) -> None:  # noqa: B027
        """Refuses a run that could learn nothing."""

    @abstractmethod
    def defaults(self, data: Path) -> Defaults:
        """For the epochs and the learning rate."""

    def extra_steps(self, run: Run) -> dict[str, Callable[[], bool]]:
        """Cached work before training, by the name of its Prefect task. Each returns whether it was reused."""
        return {}

    def rewards(self, config: Config) -> dict[str, float]:
        """Those that it trains on, with their weights. They are found once for a run, and are then its `scorers`."""
        return {}

    def training_settings(self, run: Run) -> dict[str, Any]:
        """They reach `training_task` as the job's `settings`."""
        return {}

    @abstractmethod
    def row_sizes(self, job: TrainJob) -> RowSizes: ...

    @abstractmethod
    def training_task(self, trainable: TrainableModel, job: TrainJob, world: World) -> TrainingTask:
        """The batches, the forward passes and the loss. It is called in each training process."""

    def finish_adapter(self, run: Run, adapter: Path) -> None:  # noqa: B027
        """Work after the last step, on the copy of its checkpoint that becomes `adapter/`."""

    # Merging

    def prepare_tokenizer(self, tokenizer: Tokenizer, prompt_format: PromptFormat) -> None:  # noqa: B027
        """Before it is saved with the adapter."""

    @abstractmethod
    def probe_rows(self, run: Run, count: int) -> list[list[int]]:
        """Token ids on which the merge is verified."""

    @abstractmethod
    def save_merged(self, model: Model, tokenizer: Tokenizer, job: MergeJob) -> None: ...

    # Evaluation

    @abstractmethod
    def default_metrics(self, rows: RowSet) -> DefaultMetrics: ...

    @abstractmethod
    def check_eval_set(self, eval_set: EvalSet) -> None:
        """Refuses metrics and keys that do not fit the rows."""

    def check_references(self, eval_set: EvalSet, tokenizer_folder: Path, trust_remote_code: bool) -> None:  # noqa: B027
        """Refuses, before any training, the references that a metric could never be right about."""

    @abstractmethod
    def formats_for(self, model: EvalModel, eval_set: EvalSet, is_base: bool = False) -> dict[str, PromptFormat]:
        """The formats to score a model in, by name. The first is its own, or else the data's."""

    def takes_shots(self, rows: RowSet) -> bool:
        """Whether such rows are solved examples, for `evaluate.shots`."""
        return False

    def before_scoring(self, eval_job: EvalJob) -> None:  # noqa: B027
        """Cached work that `score` needs."""

    @abstractmethod
    def score(
        self, loaded: LoadedModel, eval_job: EvalJob, share: int, shares: int
    ) -> Generator[ProgressEvent, None, Outcomes]:
        """Runs a model over one process's share of the rows."""

    def outcomes(self, eval_jobs: Mapping[str, dict[str, EvalJob]]) -> dict[str, dict[str, Outcomes]]:
        """Of one set's finished jobs, by role and format. Here one model can be measured against another."""
        return {role: {name: job.outcomes() for name, job in own.items()} for role, own in eval_jobs.items()}

    def layout_of(self, prompt_format: PromptFormat) -> Reading:
        """For one that writes tokens: it reads a row's prompt, which a judge or a reward is shown with an answer."""
        raise NotImplementedError

    def labels_to_reward(self, model: EvalModel) -> list[str] | None:
        """For a model that is named as a reward or a metric. Empty if it gives one score, and None if it gives none."""
        return None

    def answer_scorer(self, loaded: LoadedModel, label: str | None) -> AnswerScorer:
        """For such a model, with one of those labels."""
        raise NotImplementedError

    def baseline(self, eval_set: EvalSet) -> dict[str, float] | None:
        """The scores of a method that needs no model."""
        return None

    def base_adapter(self, run: Run) -> Path | None:
        """With which the base is scored, if it cannot do the task as it is."""
        return None

    def findings(self, run: Run) -> Findings:
        return Findings()

    # Serving

    @abstractmethod
    def stated_format(self, config: Config, model: EvalModel) -> PromptFormat | None:
        """To record with a model that regraft did not train, when it is promoted by hand."""

    def save_format(self, prompt_format: PromptFormat, model: Path, trust_remote_code: bool) -> None:  # noqa: B027
        """Writes that format into such a model's own files."""

    @abstractmethod
    def predict(self, model: EvalModel, request: PredictRequest) -> tuple[dict[str, Any], list[str]]:
        """The document for `--json`, and the lines for a terminal."""

    @abstractmethod
    def responder(self, loaded: LoadedModel, hosting: Hosting) -> Responder:
        """For `regraft serve`."""

    @abstractmethod
    def write_mlflow_flavor(self, model: Path, out: Path, trust_remote_code: bool) -> None:
        """The small files with which MLflow serves the weights."""

    def prepare_export(self, metadata: ModelMetadata, source: Path, out: Path, trust_remote_code: bool) -> None:  # noqa: B027
        """Changes the copied files for an inference server."""

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        by_name = core_schema.plain_serializer_function_ser_schema(lambda one: f"{one.__module__}:{type(one).__name__}")
        return core_schema.no_info_plain_validator_function(
            lambda value: value if isinstance(value, cls) else load_objective(value), serialization=by_name
        )
