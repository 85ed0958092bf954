"""Which metrics fit rows of prompts, how a model is asked on them, and the base's view of its samples."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from regraft.config.schema.rl import WITH_A_REFERENCE
from regraft.data.image_places import without_images
from regraft.data.rows import Row
from regraft.data.store import read_eval_rows
from regraft.errors import InputError
from regraft.evaluation.eval_job import EvalJob
from regraft.evaluation.eval_sets import EvalSet
from regraft.evaluation.metrics import find_metric
from regraft.evaluation.metrics.labels import LABEL_METRICS
from regraft.evaluation.metrics.text import find_final_number
from regraft.evaluation.results import Outcomes
from regraft.inference.eval_model import EvalModel
from regraft.models.metadata import PromptFormat
from regraft.models.tokenizer import load_tokenizer
from regraft.objectives.rl.layout import PromptEncoder, sampled
from regraft.objectives.sft import evaluation as supervised
from regraft.objectives.sft.own_answers import base_job, own_format, read_by_the_base


def check_eval_set(eval_set: EvalSet) -> None:
    for name in eval_set.metrics:
        if find_metric(name).needs != "answers" or name in {*LABEL_METRICS, "ece"}:
            raise InputError(
                f"{eval_set.section}: {name} cannot be measured on sampled answers. Use another metric, or measure it "
                "on a set of rows with right answers, in evaluate.sets."
            )
    if eval_set.templates:
        raise InputError("evaluate.templates has no effect on the task 'rl'. Remove it.")


def check_references(eval_set: EvalSet, tokenizer_folder: Path, trust_remote_code: bool) -> None:
    of_rows = eval_set.rows.prompt_format
    if not of_rows.sampling:
        return supervised.check_references(eval_set, tokenizer_folder, trust_remote_code)
    rewards = [one.name for one in eval_set.scorers.rewards] if eval_set.scorers else []
    if needy := [name for name in (*eval_set.metrics, *rewards) if name in WITH_A_REFERENCE]:
        encoder = PromptEncoder(load_tokenizer(tokenizer_folder, trust_remote_code), of_rows, eval_set.max_length)
        for held in read_eval_rows(eval_set.rows.path):
            if question := encoder.encode(Row(without_images(held.fields), held.origin)).question:
                require_reference(needy, held.row, question.answer)
    return None


def require_reference(metrics: list[str], row: Row, reference: str) -> None:
    if not reference.strip():
        raise row.error(
            f"{metrics[0]} needs an answer to compare with, and this row has none. Add the column 'completion', or "
            "name another with data.prompt and data.completion"
        )
    if "final_number" in metrics and find_final_number(reference) is None:
        raise row.error("final_number finds no number in this row's answer. Correct the row, or use another reward")


def formats_for(model: EvalModel, eval_set: EvalSet, is_base: bool = False) -> dict[str, PromptFormat]:
    sampling = eval_set.rows.prompt_format.sampling
    assert sampling
    return own_format(model, eval_set, partial(sampled, **sampling.model_dump(exclude={"asked_as"})))


def outcomes(eval_jobs: Mapping[str, dict[str, EvalJob]]) -> dict[str, dict[str, Outcomes]]:
    jobs = {role: next(iter(own.values())) for role, own in eval_jobs.items()}
    found = {}
    for role, losses in read_by_the_base(base_job(jobs), jobs).items():
        own = jobs[role].outcomes()
        rows = [
            row.model_copy(update={"base_loss": losses.get(row.row_id, (0.0, 0)), "is_sampled": True})
            for row in own.rows
        ]
        found[role] = dict.fromkeys(eval_jobs[role], own.model_copy(update={"rows": rows}))
    return found
