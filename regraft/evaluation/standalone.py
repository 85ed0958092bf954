"""`regraft evaluate`: scores any model on the rows that a config names, without a run or a gate."""

from pathlib import Path

from regraft import folders
from regraft.config import Config
from regraft.data.embedding import sets as embedding_sets
from regraft.data.embedding.formats import states_an_embedder, wants_an_embedder
from regraft.data.eval_rows import RowSet
from regraft.data.sets import prepare_held_out, prepare_sets
from regraft.data.sources import find_data, find_files
from regraft.errors import InputError
from regraft.evaluation.contestant import Contestant
from regraft.evaluation.exams import check_references, plan_exams
from regraft.evaluation.scores import ensure_evaluated, evaluation_key
from regraft.home import home
from regraft.models.card import PromptFormat


def evaluate_model(contestant: Contestant, config: Config) -> Path:
    """Returns the folder with the scores and every row's outcome."""
    held_out = _held_out(contestant, config)
    if not held_out.path.stat().st_size:
        raise InputError("The split holds out no rows to evaluate on. Set data.eval, or raise data.eval_fraction.")
    exams = plan_exams(config, held_out, prepare_sets(config, held_out))
    for exam in exams:
        check_references(exam, contestant.tokenizer_folder, contestant.trust_remote_code)
    contestants = {"candidate": contestant}
    target = home("evaluations") / evaluation_key(contestants, exams)[:12]
    with folders.locked(target):
        ensure_evaluated(contestants, exams, target)
    return target


def _held_out(contestant: Contestant, config: Config) -> RowSet:
    if _is_to_embed(contestant, config):
        prompt_format = PromptFormat(task="embedding", embedding=contestant.own_embedding_format(config))
        return embedding_sets.prepare_held_out(config, prompt_format)
    own = contestant.card.prompt_format if contestant.card and not contestant.only_embeds else None
    return prepare_held_out(config, own)


def _is_to_embed(contestant: Contestant, config: Config) -> bool:
    """The config decides, or else what the model is known to be, or else the columns."""
    if config.task or config.embedding_keys:
        return states_an_embedder(config)
    if contestant.card or contestant.only_embeds:
        return contestant.only_embeds
    return wants_an_embedder(config, lambda: find_files(config.data.eval, "eval") or find_data(config.data)[0])
