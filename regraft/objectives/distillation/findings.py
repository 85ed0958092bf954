"""What a student's run tells beside its scores: what the teacher gave, and what its context is worth."""

from __future__ import annotations

from statistics import fmean
from typing import TYPE_CHECKING, Any

from regraft.data.rows import RowError
from regraft.data.store import EvalRow, read_eval_rows, stored_rows
from regraft.evaluation.eval_job import EvalJob
from regraft.evaluation.results import EvalFolder
from regraft.evaluation.runner import ensure_scored, metric_values, plan_eval_job
from regraft.lora.lookup import LoadOptions
from regraft.models.tokenizer import load_tokenizer
from regraft.objectives.distillation.store import StudentStore
from regraft.objectives.distillation.top_tokens import tokens_kept
from regraft.objectives.distillation.views import View
from regraft.objectives.interface import Findings
from regraft.registry.lookup import of_base
from regraft.system import folders
from regraft.training.schedule import stated_precision

if TYPE_CHECKING:
    from regraft.runs.run import Run

_ANY_LENGTH = 2**31


def job_with_context(run: Run, view: View) -> EvalJob | None:
    """The base on those held-out rows that have all that the view shows. None if there are none."""
    eval_set = run.eval_sets[0]
    if not (held := [one for one in read_eval_rows(eval_set.rows.path) if _can_show(view, one)]):
        return None
    rows = stored_rows(lambda: held, [], view.prompt_format, [eval_set.rows.digest, view])
    rows = rows.model_copy(update={"shots": view.shots or eval_set.rows.shots})
    loading = LoadOptions(stated_precision(run.config.train), trust_remote_code=run.base.trust_remote_code)
    base = of_base(run.base, "the base with the context", loading)
    return plan_eval_job(
        base, eval_set.model_copy(update={"rows": rows, "max_length": _ANY_LENGTH}), view.prompt_format
    )


def _can_show(view: View, held: EvalRow) -> bool:
    try:
        view.read(held.fields)
    except RowError:
        return False
    return True


def ensure_scored_with_context(run: Run, view: View) -> bool:
    """Returns whether the outcomes were there already."""
    job = job_with_context(run, view)
    was_there = not (job and folders.find_damage(job.folder))
    ensure_scored([job] if job else [])
    return was_there


def findings(run: Run, view: View | None, context: str) -> Findings:
    """`view` is the base's with the context, which `context` names in words."""
    store = StudentStore(run.data.folder)
    teaching, rows = store.teaching, run.data.summary.counts.train_rows
    figures: dict[str, Any] = {
        "model_labelled_rows": teaching.model_labelled_rows,
        "text_only": store.sequences is None,
    }
    sentences = [f"{teaching.model_labelled_rows:,} of the {rows:,} training rows are model-labelled, by the teacher."]
    if teaching.text_only_because:
        sentences.append(f"The teacher {teaching.text_only_because}, and so supplied text alone.")
    elif store.sequences is not None:
        sentences.append(f"The student learnt the teacher's {tokens_kept(run):,} likeliest tokens at each position.")
    job = view and job_with_context(run, view)
    if not (job and (compared := _compare(run, job))):
        return Findings(figures, "The teacher", sentences)
    saved, count = compared["tokens_saved"], compared["rows"]
    sentences.append(
        f"Without {context}, a request is {saved:,.0f} tokens shorter on average. On {count:,} held-out rows:"
    )
    titles = {
        "student": f"Student, without {context}",
        "base": "Base, without it",
        "base_with_context": "Base, with it",
    }
    table = {title: compared[role] for role, title in titles.items()}
    return Findings(figures | compared, "The teacher", sentences, scores=table)


def _compare(run: Run, job: EvalJob) -> dict[str, Any] | None:
    """On the rows that all three were scored on."""
    ensure_scored([job])
    folder = EvalFolder(root=run.folder.eval)
    found = {
        "student": folder.outcomes("candidate"),
        "base": folder.outcomes("base"),
        "base_with_context": job.outcomes().rows,
    }
    if not (
        common := set.intersection(*({row.row_id for row in rows if not row.is_erased} for rows in found.values()))
    ):
        return None
    found = {role: [row for row in rows if row.row_id in common] for role, rows in found.items()}
    tokenizer = load_tokenizer(run.base.folder, run.base.trust_remote_code)
    without, with_it = (
        fmean(len(tokenizer.encode(row.prompt, verbose=False)) for row in found[role])
        for role in ("student", "base_with_context")
    )
    scores = {role: metric_values(rows, run.eval_sets[0].metrics) for role, rows in found.items()}
    return scores | {"rows": len(common), "tokens_saved": with_it - without}
