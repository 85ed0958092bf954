"""`regraft evaluate`: scores any model on the rows that a config names, without a run or a gate."""

from pathlib import Path

from regraft import folders
from regraft.config.schema import Config
from regraft.data.files import rows_of
from regraft.data.rows import Fields
from regraft.data.sources import DataFiles
from regraft.errors import InputError
from regraft.evaluation.contestant import Contestant
from regraft.evaluation.exams import plan_exams, prepare_sets
from regraft.evaluation.scores import ensure_evaluated, evaluation_key
from regraft.home import home
from regraft.objectives.interface import Objective
from regraft.objectives.registry import resolve_objective, stated_objective


def evaluate_model(contestant: Contestant, config: Config) -> Path:
    """Returns the folder with the scores and every row's outcome."""
    files = DataFiles(config.data, config.evaluate.sets)
    held_out = _objective_to_score_by(contestant, config, files).prepare_held_out(config, files, contestant)
    if not held_out.path.stat().st_size:
        raise InputError("The split holds out no rows to evaluate on. Set data.eval, or raise data.eval_fraction.")
    sets = prepare_sets(config.evaluate.sets, files, held_out)
    exams = plan_exams(config.evaluate, config.gate, config.data.max_length, held_out, sets)
    for exam in exams:
        held_out.objective.check_references(exam, contestant.tokenizer_folder, contestant.trust_remote_code)
    contestants = {"candidate": contestant}
    target = home("evaluations") / evaluation_key(contestants, exams)[:12]
    with folders.locked(target):
        ensure_evaluated(contestants, exams, target)
    return target


def _objective_to_score_by(contestant: Contestant, config: Config, files: DataFiles) -> Objective:
    """The config decides, or else what the model is known to be, or else the columns."""

    def first_row() -> Fields:
        return next(rows_of((files.held_out if config.data.eval else files.train)[0])).fields

    return stated_objective(config) or contestant.only_objective or resolve_objective(config, first_row)
