"""`regraft evaluate`: scores any model on the rows that a config names, without a run or a gate."""

from pathlib import Path

from regraft import folders
from regraft.config import Config
from regraft.data.sets import prepare_held_out, prepare_sets
from regraft.errors import InputError
from regraft.evaluation.contestant import Contestant
from regraft.evaluation.exams import check_references, plan_exams
from regraft.evaluation.scores import ensure_evaluated, evaluation_key
from regraft.home import home


def evaluate_model(contestant: Contestant, config: Config) -> Path:
    """Returns the folder with the scores and every row's outcome."""
    held_out = prepare_held_out(config, contestant.card.prompt_format if contestant.card else None)
    if not held_out.path.stat().st_size:
        raise InputError("The split holds out no rows to evaluate on. Set data.eval, or raise data.eval_fraction.")
    exams = plan_exams(config, held_out, prepare_sets(config, held_out.prompt_format))
    for exam in exams:
        check_references(exam, contestant.tokenizer_folder, contestant.trust_remote_code)
    contestants = {"candidate": contestant}
    target = home("evaluations") / evaluation_key(contestants, exams)[:12]
    with folders.locked(target):
        ensure_evaluated(contestants, exams, target)
    return target
