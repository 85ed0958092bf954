"""Greedy generation, in batches of similar length from which finished rows drop out.

Prompts are read as one pack, so a shared prefix is computed once, if that gives the logits of the model's own pass.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch

from regraft.data.stats import MOST_LABEL_TOKENS
from regraft.data.tokenize import EMPTY, Example
from regraft.forward import packing
from regraft.forward.paths import FastPath, ModelPath, PlainPath
from regraft.forward.startup_check import (
    TOLERANCES,
    changes_logits,
    explained,
    packing_fallback_reason,
    rows_to_compare,
)
from regraft.inference.batching import CACHE, Batch, Draft, prefill
from regraft.inference.loading import FORWARD_TOKENS, LoadedModel, within_memory
from regraft.inference.prediction import Prediction, PredictionJob, Predictions, PromptBuilder
from regraft.inference.streaming import Sampling
from regraft.models.loading import Model, max_positions
from regraft.system.jobs import ProgressEvent

log = logging.getLogger(__name__)

_BATCH_TOKENS = {"cpu": 8192, "cuda": 32_768}


@dataclass(frozen=True)
class Answer:
    ids: list[int]
    """Without the EOS token."""
    cut_short: bool
    ending: int | None = field(default=None, compare=False)
    """The EOS token."""


def generate(
    path: ModelPath, prompts: Sequence[list[int]], max_new_tokens: int, stop_ids: list[int]
) -> Iterator[dict[int, Answer]]:
    """Yields each batch's answers by the position of their prompts. A repeated prompt is answered once."""
    model = path.model
    positions = defaultdict(list)
    for position, prompt in enumerate(prompts):
        positions[tuple(prompt)].append(position)
    # Sorted, so that batches, and with them the rounding, do not depend on the order of the rows.
    for allowance, alike in _by_allowance(model, sorted(positions), max_new_tokens).items():
        lengths = [len(prompt) + allowance for prompt in alike]
        for group in packing.group_by_length(lengths, _BATCH_TOKENS[model.device.type]):
            batch = [alike[member] for member in group]
            answers = within_memory(partial(_generate_batch, path, allowance, stop_ids), batch)
            yield {at: answer for prompt, answer in zip(batch, answers, strict=True) for at in positions[prompt]}


def confidences(path: ModelPath, prompts: Sequence[list[int]], answers: dict[int, Answer]) -> dict[int, float]:
    """The probability of each whole answer with its end, for those that are short enough to be labels."""
    limit = max_positions(path.model) or math.inf
    examples = {
        position: EMPTY.followed_by(prompts[position], [*answer.ids, answer.ending])
        for position, answer in answers.items()
        if answer.ending is not None and len(answer.ids) < min(MOST_LABEL_TOKENS, limit - len(prompts[position]))
    }
    positions, rows, found = list(examples), list(examples.values()), dict[int, float]()
    for group in path.split(rows, FORWARD_TOKENS[path.model.device.type]) if rows else ():
        losses = within_memory(partial(row_losses, path), [rows[member] for member in group])
        found |= {positions[member]: math.exp(-loss) for member, loss in zip(group, losses, strict=True)}
    return found


@torch.inference_mode()
def row_losses(path: ModelPath, examples: list[Example]) -> list[float]:
    with path.in_use():
        return path.row_losses(examples).tolist()


def _by_allowance(
    model: Model, prompts: list[tuple[int, ...]], max_new_tokens: int
) -> dict[int, list[tuple[int, ...]]]:
    """A prompt near the model's last position may grow less, and must not shorten the answers batched with it."""
    limit = max_positions(model) or 0
    alike = defaultdict(list)
    for prompt in prompts:
        alike[min(max_new_tokens, limit - len(prompt)) if limit > len(prompt) else max_new_tokens].append(prompt)
    return alike


def _generate_batch(
    path: ModelPath, allowance: int, stop_ids: list[int], prompts: list[tuple[int, ...]]
) -> list[Answer]:
    drafts = [Draft(list(prompt), Sampling(max_new_tokens=allowance)) for prompt in prompts]
    batch = Batch(path.model, drafts, stop_ids, as_a_pack=isinstance(path, FastPath))
    while batch.drafts:
        batch.advance()
    return [Answer(draft.ids, cut_short=draft.ending is None, ending=draft.ending) for draft in drafts]


def choose_path(model: Model, rows: Sequence[list[int]]) -> ModelPath:
    """`rows` are the token ids that the model will be run on."""
    by_length = sorted((row for row in rows if len(row) > 1), key=lambda row: (len(row), row))
    # The check's backward pass would hold all the weights that are now fetched layer by layer.
    is_offloaded = any(parameter.is_meta for parameter in model.parameters())
    if len(by_length) < 2 or is_offloaded:
        return PlainPath(model)
    examples = rows_to_compare(by_length[-1], by_length[len(by_length) // 4])
    fast = FastPath(model, in_chunks=not changes_logits(model, examples[-1]))
    if fallback_reason := packing_fallback_reason(model, examples) or explained(lambda: _compare(fast, examples)):
        log.info("Evaluation takes the plain path, because %s.", fallback_reason)
        return PlainPath(model)
    return fast


@torch.no_grad()
def _compare(fast: FastPath, examples: list[Example]) -> str | None:
    expected = [PlainPath(fast.model).label_logits([example]) for example in examples]
    with fast.in_use():
        packed = fast.label_logits(examples)
    prefilled = _next_logits(fast.model, [example.input_ids[:-1] for example in examples])
    gap = max(_gap(packed, torch.cat(expected)), _gap(prefilled, torch.stack([own[-1] for own in expected])))
    return None if gap <= TOLERANCES[fast.model.dtype] else f"on packed rows its logits are off by {gap:.2%}"


def _next_logits(model: Model, prompts: list[list[int]]) -> torch.Tensor:
    """As generation gets them: from the prefilled cache and each prompt's last token."""
    lengths = torch.tensor(list(map(len, prompts)), device=model.device)[:, None]
    logits: torch.Tensor = model(
        input_ids=torch.tensor([prompt[-1:] for prompt in prompts], device=model.device),
        attention_mask=torch.arange(int(lengths.max()), 0, -1, device=model.device) <= lengths,
        position_ids=lengths - 1,
        **{CACHE: prefill(model, prompts)},
    ).logits
    return logits[:, -1]


def _gap(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """By spreads: an offset that a position's logits share changes nothing, and would make any gap look small."""
    actual, expected = actual.float().cpu(), expected.float().cpu()
    return float(((actual - expected).std(dim=-1).norm() / expected.std(dim=-1).norm()).nan_to_num(1))


def answer_all(job: PredictionJob) -> Iterator[ProgressEvent]:
    loaded = LoadedModel(job.eval_model)
    builder = PromptBuilder(loaded.prompt_format, lambda asked: loaded.encoder(asked, max_length=2**62))
    prompts = [builder.prompt_ids(question.given, question.origin) for question in job.questions]
    found: dict[int, Prediction] = {}
    path = choose_path(loaded.model, prompts)
    for batch in generate(path, prompts, job.max_new_tokens, loaded.stop_ids(builder.encoder)):
        confidence = confidences(path, prompts, batch)
        for position, answer in batch.items():
            found[position] = Prediction(
                input=job.questions[position].given,
                prediction=builder.encoder.codec.decode(answer.ids),
                cut_short=answer.cut_short,
                confidence=confidence.get(position),
            )
        yield ProgressEvent(done=len(found), total=len(prompts), note="answers")
    Predictions(predictions=[found[position] for position in range(len(prompts))]).save(job.out)
