"""How models are asked on preference rows, and how each is then measured against the base."""

from collections.abc import Mapping
from functools import partial

from regraft.errors import InputError
from regraft.evaluation.eval_job import EvalJob
from regraft.evaluation.eval_sets import EvalSet
from regraft.evaluation.metrics.ranking import OF_EMBEDDERS
from regraft.evaluation.results import Outcome, Outcomes
from regraft.inference.eval_model import EvalModel
from regraft.models.metadata import PromptFormat
from regraft.objectives.preference.layout import judging
from regraft.objectives.sft.evaluation import CHECKED_ON_REFERENCES
from regraft.objectives.sft.own_answers import BaseLosses, base_job, own_format, read_by_the_base


def check_eval_set(eval_set: EvalSet) -> None:
    if misfit := next((name for name in eval_set.metrics if name in {*OF_EMBEDDERS, *CHECKED_ON_REFERENCES}), None):
        raise InputError(
            f"{eval_set.section}: {misfit} cannot be measured on preference rows. Use another metric, or measure it on "
            "a set of rows with right answers, in evaluate.sets."
        )
    if eval_set.templates:
        raise InputError("evaluate.templates has no effect on preference rows. Remove it.")


def formats_for(model: EvalModel, eval_set: EvalSet, is_base: bool = False) -> dict[str, PromptFormat]:
    of_rows = eval_set.rows.prompt_format
    assert of_rows.preference
    return own_format(model, eval_set, partial(judging, rejected=of_rows.preference.rejected, task=of_rows.task))


def outcomes(eval_jobs: Mapping[str, dict[str, EvalJob]]) -> dict[str, dict[str, Outcomes]]:
    """Every model is measured against the base. Against a champion, a candidate that continues it would be favoured."""
    jobs = {role: next(iter(own.values())) for role, own in eval_jobs.items()}
    base = base_job(jobs)
    base_losses = read_by_the_base(base, jobs, base)
    of_base = {row.row_id: row for row in base.outcomes().rows}
    found = {}
    for role, job in jobs.items():
        own, losses = job.outcomes(), base_losses.get(role)
        rows = [_against(row, of_base[row.row_id], losses) for row in own.rows if _fits(row, of_base)]
        measured = own.model_copy(update={"rows": rows, "too_long": own.too_long + len(own.rows) - len(rows)})
        found[role] = dict.fromkeys(eval_jobs[role], measured)
    return found


def _fits(row: Outcome, of_base: Mapping[str, Outcome]) -> bool:
    """Under another prompt or tokenizer, a long answer is cut at another place, and so is another answer."""
    base = of_base.get(row.row_id)
    return base is not None and (row.tokens_hash == base.tokens_hash or not (row.truncated or base.truncated))


def _against(row: Outcome, base: Outcome, base_losses: BaseLosses | None) -> Outcome:
    assert row.log_probs
    assert base.log_probs
    pairs = zip(row.log_probs, base.log_probs, strict=True)
    ratios = tuple(None if own is None or other is None else own - other for own, other in pairs)
    read = {} if base_losses is None else {"base_loss": base_losses.get(row.row_id, (0.0, 0))}
    return row.model_copy(update={"log_ratios": ratios, **read})
