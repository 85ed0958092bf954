"""Runs a GGUF file in llama.cpp on its run's held-out rows, and sets its scores beside the model's own."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from regraft.evaluation.metrics import BUILT_IN, is_graded
from regraft.evaluation.metrics.text import split_thinking
from regraft.evaluation.results import Outcome, read_outcomes
from regraft.inference.loading import LoadedModel
from regraft.inference.prediction import PromptBuilder
from regraft.inference.streaming import Sampling
from regraft.serving.engines import LlamaCpp, llama_cpp
from regraft.serving.gguf.job import GgufJob, GgufScores
from regraft.system.jobs import ProgressEvent

log = logging.getLogger(__name__)

_MOST_ROWS, _AT_ONCE, _SPARE_TOKENS = 1000, 4, 8
_PROBE = "It's 12345.6 km to Zürich,  isn't it?\n\n\tdef f(x): return x[0]  # OK"
_OF_ANSWERS = [
    name
    for name, metric in BUILT_IN.items()
    if metric.needs == "answers" and name not in ("ece", "base_loss") and not is_graded(name)
]
"""llama.cpp gives no confidence, and neither the base nor a reward is at hand."""


def try_file(job: GgufJob, loaded: LoadedModel) -> Iterator[ProgressEvent]:
    assert job.scores
    builder = PromptBuilder(loaded.prompt_format, lambda asked: loaded.encoder_up_to(asked, 2**62))
    outcomes = read_outcomes(job.held_out) if job.held_out else []
    rows = sorted(
        (one for one in outcomes if one.row and one.prediction and not (one.is_sampled or one.shots)),
        key=lambda one: one.row_id,
    )
    rows, codec = rows[:_MOST_ROWS], builder.encoder.codec
    prompts = [builder.prompt_ids(row.row or {}, "A held-out row") for row in rows]
    longest = max((len(codec.encode(row.thinking + row.prediction)) for row in rows), default=0)
    # An answer that was cut short in the evaluation is cut at the same place.
    allowances = [
        len(codec.encode(row.thinking + row.prediction)) if row.cut_short else longest + _SPARE_TOKENS for row in rows
    ]
    with llama_cpp(loaded, job.file, max(map(len, prompts), default=0) + longest + 256) as engine:
        _check_tokens(engine, loaded, [_PROBE, *(row.prompt for row in rows)])

        def answer(prompt: list[int], allowance: int) -> str:
            pieces = engine.stream(prompt, Sampling(max_new_tokens=allowance))
            return split_thinking("".join(piece.text for piece in pieces))[1]

        theirs = []
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            for row, text in zip(rows, pool.map(answer, prompts, allowances), strict=True):
                theirs.append(row.model_copy(update={"prediction": text}))
                yield ProgressEvent(done=len(theirs), total=len(rows), note="held-out rows in llama.cpp")
    same = sum(one.prediction == other.prediction for one, other in zip(rows, theirs, strict=True))
    GgufScores(rows=len(rows), same_answers=same, model=_scores(rows), file=_scores(theirs)).save(job.scores)


def _check_tokens(engine: LlamaCpp, loaded: LoadedModel, texts: list[str]) -> None:
    """Behind a special token, as a template has them."""
    marked = [f"{loaded.tokenizer.eos_token}{text}" for text in texts]
    if differ := sum(
        engine.tokenize(text) != loaded.tokenizer.encode(text, add_special_tokens=False) for text in marked
    ):
        log.warning("llama.cpp makes other tokens of %d of %d texts. 'regraft serve' avoids that.", differ, len(texts))


def _scores(rows: list[Outcome]) -> dict[str, float]:
    found = {}
    for name in (name for name in _OF_ANSWERS if rows and name in rows[0].scores):
        scores = BUILT_IN[name].row_scores(rows)
        scored = [row.model_copy(update={"scores": {name: one}}) for row, one in zip(rows, scores, strict=True)]
        found[name] = BUILT_IN[name].value(scored)
    return found
