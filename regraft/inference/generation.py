"""Greedy generation, in batches of similar length from which finished rows drop out.

Prompts are read as one pack, so a shared prefix is computed once, if that gives the logits of the model's own pass.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import torch

from regraft.data.stats import MOST_LABEL_TOKENS
from regraft.data.tokenize import EMPTY, Example
from regraft.forward import packing
from regraft.forward.image_check import image_fallback_reason, require_own_image_logits
from regraft.forward.paths import FastPath, ModelPath, PlainPath
from regraft.forward.startup_check import (
    TOLERANCES,
    changes_logits,
    explained,
    logit_gap,
    packing_fallback_reason,
    rows_to_compare,
)
from regraft.inference.batching import Batch, Draft
from regraft.inference.loading import FORWARD_TOKENS, LoadedModel, within_memory
from regraft.inference.prediction import Prediction, PredictionJob, Predictions, PromptBuilder
from regraft.inference.prefill import CACHE, PackedCache, prefill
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

    @classmethod
    def of(cls, draft: Draft) -> Self:
        return cls(draft.ids, cut_short=draft.ending is None, ending=draft.ending)


def generate(
    path: ModelPath, prompts: Sequence[list[int]], max_new_tokens: int, stop_ids: list[int]
) -> Iterator[dict[int, Answer]]:
    """Yields each batch's answers by the position of their prompts. A repeated prompt is answered once."""
    model = path.model
    positions = defaultdict(list)
    for position, prompt in enumerate(prompts):
        positions[tuple(prompt)].append(position)
    # Sorted, so that batches, and with them the rounding, do not depend on the order of the rows.
    drafts = [blank_draft(model, list(prompt), max_new_tokens) for prompt in sorted(positions)]
    for batch in finish(path, drafts, stop_ids):
        yield {at: Answer.of(draft) for draft in batch for at in positions[tuple(draft.prompt)]}


def blank_draft(model: Model, prompt: list[int], max_new_tokens: int) -> Draft:
    """A prompt near the model's last position may grow less."""
    room = (max_positions(model) or 0) - len(prompt)
    return Draft(prompt, Sampling(max_new_tokens=min(max_new_tokens, room) if room > 0 else max_new_tokens))


def finish(
    path: ModelPath, drafts: list[Draft], stop_ids: list[int], read: PackedCache | None = None, budget: int = 0
) -> Iterator[list[Draft]]:
    """Yields each batch when it is written. `read` has all but the last token of each draft.

    `budget` is the most tokens in a batch, in place of the usual.
    """
    lengths = [len(draft) + draft.tokens_left for draft in drafts]
    for group in packing.group_by_length(lengths, budget or _BATCH_TOKENS[path.model.device.type]):
        unused = [replace(read, paths=[read.paths[member] for member in group])] if read else []
        yield within_memory(partial(_write, path, stop_ids, unused), [drafts[member] for member in group])


def _write(path: ModelPath, stop_ids: list[int], unused: list[PackedCache], drafts: list[Draft]) -> list[Draft]:
    """Only a first attempt has its rows read. If memory runs out, each half goes on from the tokens that it has."""
    going = [draft for draft in drafts if draft.tokens_left]

    def cache() -> Any:
        if unused:
            return unused.pop().padded(path.model)
        return prefill(path.model, [one.prompt + one.ids for one in going]) if isinstance(path, FastPath) else None

    batch = Batch(path.model, going, stop_ids, cache() if going else None)
    while batch.drafts:
        batch.advance()
    return drafts


def confidences(
    path: ModelPath, prompts: Sequence[list[int]] | Mapping[int, list[int]], answers: dict[int, Answer]
) -> dict[int, float]:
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


def choose_path(model: Model, rows: Sequence[list[int]]) -> ModelPath:
    """`rows` are the token ids that the model will be run on."""
    by_length = sorted((row for row in rows if len(row) > 1), key=lambda row: (len(row), row))
    if has_images := any(min(row) < 0 for row in by_length):
        require_own_image_logits(model)
    # The check's backward pass would hold all the weights that are now fetched layer by layer.
    is_offloaded = any(parameter.is_meta for parameter in model.parameters())
    if len(by_length) < 2 or is_offloaded:
        return PlainPath(model)
    examples = rows_to_compare(by_length[-1], by_length[len(by_length) // 4])
    fast = FastPath(model, in_chunks=not changes_logits(model, examples[-1]))
    fallback_reason = packing_fallback_reason(model, examples) or explained(lambda: _compare(fast, examples))
    if fallback_reason := fallback_reason or (image_fallback_reason(fast) if has_images else None):
        log.info("Evaluation takes the plain path, because %s.", fallback_reason)
        return PlainPath(model)
    return fast


@torch.no_grad()
def _compare(fast: FastPath, examples: list[Example]) -> str | None:
    expected = [PlainPath(fast.model).label_logits([example]) for example in examples]
    with fast.in_use():
        packed = fast.label_logits(examples)
    prefilled = _next_logits(fast.model, [example.input_ids[:-1] for example in examples])
    gap = max(logit_gap(packed, torch.cat(expected)), logit_gap(prefilled, torch.stack([own[-1] for own in expected])))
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


def answer_all(job: PredictionJob) -> Iterator[ProgressEvent]:
    loaded = LoadedModel(job.eval_model)
    builder = PromptBuilder(loaded.prompt_format, lambda asked: loaded.encoder(asked, max_length=2**62))
    prompts = [builder.prompt_ids(question.given, question.origin, question.images) for question in job.questions]
    found: dict[int, Prediction] = {}
    path = choose_path(loaded.model, prompts)
    for batch in generate(path, prompts, job.max_new_tokens, loaded.stop_ids(builder.encoder)):
        confidence = confidences(path, prompts, batch)
        for position, answer in batch.items():
            found[position] = Prediction(
                input=job.questions[position].shown or job.questions[position].given,
                prediction=builder.encoder.codec.decode(answer.ids).removeprefix(builder.encoder.answer_lead),
                cut_short=answer.cut_short,
                confidence=confidence.get(position),
            )
        yield ProgressEvent(done=len(found), total=len(prompts), note="answers")
    Predictions(predictions=[found[position] for position in range(len(prompts))]).save(job.out)
