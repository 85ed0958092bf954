"""`regraft evaluate`: scores any model on the rows that a config names, without a run or a gate."""

from contextlib import suppress
from pathlib import Path

from regraft.config.schema import Config
from regraft.data.readers import rows_of
from regraft.data.rows import Fields
from regraft.data.sources import DataFiles
from regraft.errors import InputError
from regraft.evaluation.eval_sets import EvalSet, plan_eval_sets, prepare_sets
from regraft.evaluation.runner import ensure_evaluated, evaluation_key
from regraft.evaluation.suites import find_suites
from regraft.inference.eval_model import EvalModel
from regraft.objectives.interface import Objective
from regraft.objectives.registry import resolve_objective, stated_objective
from regraft.runs.current_rows import CurrentFiles
from regraft.runs.scorers import find_scorers
from regraft.runs.shots import with_shots
from regraft.runs.validation import RunInputs
from regraft.system import folders
from regraft.system.folders import home


def evaluate_model(eval_model: EvalModel, config: Config) -> Path:
    """Returns the folder with the scores and every row's outcome."""
    has_rows = config.data.eval or config.data.train
    eval_models, eval_sets = {"candidate": eval_model}, _eval_sets(eval_model, config) if has_rows else []
    suites = find_suites(config.evaluate.suites, [], eval_model.objective)
    target = home("evaluations") / evaluation_key(eval_models, eval_sets, suites)[:12]
    with folders.locked(target):
        ensure_evaluated(eval_models, eval_sets, target, suites=suites)
    return target


def _eval_sets(eval_model: EvalModel, config: Config) -> list[EvalSet]:
    config = _with_own_image_column(config, eval_model)
    files = CurrentFiles(config, needs_mlflow=False)
    objective = _objective_to_score_by(eval_model, config, files)
    config, split = objective.with_defaults(config), _as_a_run_splits(config, objective, files)
    held_out = objective.prepare_held_out(config, split, eval_model)
    if not held_out.path.stat().st_size:
        raise InputError("The split holds out no rows to evaluate on. Set data.eval, or raise data.eval_fraction.")
    held_out, sets = with_shots(config, split, held_out, prepare_sets(config.evaluate.sets, files, held_out))
    scorers = find_scorers(config, objective)
    eval_sets = plan_eval_sets(config.evaluate, config.gate, config.data.max_length, held_out, sets, scorers)
    for eval_set in eval_sets:
        held_out.objective.check_references(eval_set, eval_model.tokenizer_folder, eval_model.trust_remote_code)
    return eval_sets


def _with_own_image_column(config: Config, eval_model: EvalModel) -> Config:
    """A config that leaves the templates to the model leaves it this column too."""
    own = eval_model.metadata.prompt_format.vision if eval_model.metadata else None
    if not own or config.data.images or config.data.all_templates:
        return config
    return config.model_copy(update={"data": config.data.model_copy(update={"images": own.column})})


def _as_a_run_splits(config: Config, objective: Objective, files: DataFiles) -> DataFiles:
    """A config that leaves the templates to the model can have had no run. Any other fault is found again later."""
    if not config.data.train or (objective.has_a_teacher and config.data.eval and not config.evaluate.shots):
        return objective.complete_held_out(config, files)  # A teacher is asked only about the rows that are needed.
    if objective.has_a_teacher:
        return RunInputs(config, files, needs_mlflow=False).split_files
    with suppress(InputError):
        return RunInputs(config, files, needs_mlflow=False).split_files
    return files


def _objective_to_score_by(eval_model: EvalModel, config: Config, files: DataFiles) -> Objective:
    """The config decides, or else the columns, unless the model is known to be of another kind."""

    def first_row() -> Fields:
        return next(rows_of((files.held_out if config.data.eval else files.train)[0])).fields

    if stated := stated_objective(config):
        return stated
    own, of_rows = eval_model.only_objective, resolve_objective(config, first_row)
    return own if own and own.head != of_rows.head else of_rows
