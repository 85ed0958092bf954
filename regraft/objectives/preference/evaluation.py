"""How models are asked on preference rows, and how each is then measured against the base."""

from collections.abc import Mapping

from regraft.config.schema.evaluation import DATA_TEMPLATE, OWN_TEMPLATE
from regraft.data.rows import Row
from regraft.data.store import EvalRow, read_eval_rows, stored_rows
from regraft.errors import InputError
from regraft.evaluation.eval_job import EvalJob
from regraft.evaluation.eval_sets import EvalSet
from regraft.evaluation.metrics.ranking import OF_EMBEDDERS
from regraft.evaluation.results import Outcome, Outcomes
from regraft.evaluation.runner import ensure_scored
from regraft.inference.eval_model import EvalModel
from regraft.lora.lookup import named_base
from regraft.models.base import LM_HEAD, fetch_weights
from regraft.models.metadata import PromptFormat
from regraft.models.tokenizer import has_chat_template
from regraft.objectives.preference.layout import PreferenceLayout, judging, supervised_format
from regraft.objectives.sft.evaluation import CHECKED_ON_REFERENCES, ITS_DATA, first_unreadable

_ROOM_FOR_AN_ANSWER = 1024


def check_eval_set(eval_set: EvalSet) -> None:
    if misfit := next((name for name in eval_set.metrics if name in {*OF_EMBEDDERS, *CHECKED_ON_REFERENCES}), None):
        raise InputError(
            f"{eval_set.section}: {misfit} cannot be measured on preference rows. Use another metric, or measure it on "
            "a set of rows with right answers, in evaluate.sets."
        )
    if eval_set.templates:
        raise InputError("evaluate.templates has no effect on the task 'preference'. Remove it.")


def formats_for(model: EvalModel, eval_set: EvalSet, is_base: bool = False) -> dict[str, PromptFormat]:
    """The answers are the same text for every model. The prompt is the model's own, if it has one."""
    model.require_head(LM_HEAD, model.only_objective)
    of_rows, own = eval_set.rows.prompt_format, model.metadata.prompt_format if model.metadata else None
    assert of_rows.preference
    if own is None or own.task == "text":
        keeps_own = model.is_in_service and has_chat_template(model.tokenizer_folder)
        return {DATA_TEMPLATE: of_rows.model_copy(update={"chat_template": None}) if keeps_own else of_rows}
    prompt = (own.prompt or of_rows.prompt) if of_rows.prompt else None
    templates = {"prompt": prompt, "completion": of_rows.completion}
    chosen = judging(own.model_copy(update=templates), of_rows.preference.rejected)
    if own.prompt and not prompt:
        raise InputError(
            f"{model.title} was trained with a prompt template, which these rows do not use. Set data.prompt, "
            "data.completion and preference.rejected, or give this model another name."
        )
    if unreadable := first_unreadable(PreferenceLayout(chosen, section=ITS_DATA), eval_set.rows):
        origin, problem = unreadable
        raise InputError(
            f"{origin}: {model.title} cannot be asked in the format that it was trained on: {problem}. "
            "Keep its columns in the evaluation rows, or give this model another name."
        )
    return {OWN_TEMPLATE: chosen}


def outcomes(eval_jobs: Mapping[str, dict[str, EvalJob]]) -> dict[str, dict[str, Outcomes]]:
    """Every model is measured against the base. Against a champion, a candidate that continues it would be favoured."""
    jobs = {role: next(iter(own.values())) for role, own in eval_jobs.items()}
    base = jobs.get("base") or _job_of_the_base(jobs["candidate"])
    readings = {role: _reading_by(base, job) for role, job in jobs.items() if job.max_new_tokens}
    ensure_scored([base, *(job for job, _ in readings.values())])
    of_base = {row.row_id: row for row in base.outcomes().rows}
    found = {}
    for role, job in jobs.items():
        own, losses = job.outcomes(), _base_losses(*readings[role]) if role in readings else None
        rows = [_against(row, of_base[row.row_id], losses) for row in own.rows if _fits(row, of_base)]
        measured = own.model_copy(update={"rows": rows, "too_long": own.too_long + len(own.rows) - len(rows)})
        found[role] = dict.fromkeys(eval_jobs[role], measured)
    return found


def _fits(row: Outcome, of_base: Mapping[str, Outcome]) -> bool:
    """Under another prompt or tokenizer, a long answer is cut at another place, and so is another answer."""
    base = of_base.get(row.row_id)
    return base is not None and (row.tokens_hash == base.tokens_hash or not (row.truncated or base.truncated))


def _job_of_the_base(job: EvalJob) -> EvalJob:
    """For `regraft evaluate` and a sweep. A model that names no base is its own."""
    model = job.eval_model
    if not (pin := model.pin or (model.metadata and model.metadata.base)):
        return job
    if model.pin:
        folder = model.folder
    else:
        fetch_weights(base := named_base(pin.source, pin.revision, model.trust_remote_code))
        folder, pin = base.folder, base.pin
    untrained = {"title": "the base", "folder": folder, "adapter": None, "content": pin.revision, "metadata": None}
    changes = {"eval_model": model.model_copy(update=untrained), "max_new_tokens": None}
    return job.model_copy(update=changes | {"prompt_format": job.rows.prompt_format})


def _reading_by(base: EvalJob, job: EvalJob) -> tuple[EvalJob, dict[str, str]]:
    """The job in which the base scores a model's own answers as references, and the id that each row has there."""
    layout, held = PreferenceLayout(base.prompt_format), {one.row.id: one for one in read_eval_rows(job.rows.path)}
    by_prompt, ids = dict[str, EvalRow](), {}
    for outcome in (one for one in job.outcomes().rows if one.prediction.strip()):
        own = held[int(outcome.row_id, 16)]
        answered = EvalRow(layout.answered(own.fields, outcome.prediction), own.origin, own.inputs, own.group)
        ids[outcome.row_id] = f"{Row(by_prompt.setdefault(outcome.prompt, answered).fields, '').id:016x}"
    asked = supervised_format(base.prompt_format)
    rows = stored_rows(by_prompt.values, [], asked, [row.to_line() for row in by_prompt.values()])
    sizes = {"limit": None, "max_new_tokens": None, "max_length": base.max_length + _ROOM_FOR_AN_ANSWER}
    return base.model_copy(update={"rows": rows, "prompt_format": asked, **sizes}), ids


def _base_losses(reading: EvalJob, ids: dict[str, str]) -> dict[str, tuple[float, int]]:
    read = {row.row_id: (row.loss_sum, row.label_tokens) for row in reading.outcomes().rows}
    return {row_id: read[there] for row_id, there in ids.items() if there in read}


def _against(row: Outcome, base: Outcome, base_losses: dict[str, tuple[float, int]] | None) -> Outcome:
    assert row.log_probs
    assert base.log_probs
    pairs = zip(row.log_probs, base.log_probs, strict=True)
    ratios = tuple(None if own is None or other is None else own - other for own, other in pairs)
    read = {} if base_losses is None else {"base_loss": base_losses.get(row.row_id, (0.0, 0))}
    return row.model_copy(update={"log_ratios": ratios, **read})
