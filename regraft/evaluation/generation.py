"""Greedy answers, in batches of similar length from which finished rows drop out."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from transformers import DynamicCache, GenerationConfig
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from regraft.data import batching
from regraft.evaluation.memory import within_memory
from regraft.evaluation.prefill import CACHE, prefill
from regraft.models.loading import Model, max_positions
from regraft.packing.paths import FastPath, ModelPath

_BATCH_TOKENS = {"cpu": 8192, "cuda": 32_768}
# Dropping rows copies the cache, so it waits until this share of the batch has finished.
_FINISHED_SHARE = 0.2


@dataclass(frozen=True)
class Answer:
    ids: list[int]
    """Without the stop token."""
    cut_short: bool


def generate(
    path: ModelPath, prompts: Sequence[list[int]], max_new_tokens: int, stop_ids: list[int]
) -> Iterator[dict[int, Answer]]:
    """Yields each batch's answers by the position of their prompts. A repeated prompt is answered once."""
    model = path.model
    # The model's own settings could add sampling or a repetition penalty, even when asked for greedy search.
    model.generation_config = GenerationConfig(do_sample=False, eos_token_id=stop_ids, pad_token_id=stop_ids[0])
    positions = defaultdict(list)
    for position, prompt in enumerate(prompts):
        positions[tuple(prompt)].append(position)
    # Sorted, so that batches, and with them the rounding, do not depend on the order of the rows.
    for allowance, alike in _by_allowance(model, sorted(positions), max_new_tokens).items():
        lengths = [len(prompt) + allowance for prompt in alike]
        for group in batching.group_by_length(lengths, _BATCH_TOKENS[model.device.type]):
            batch = [alike[member] for member in group]
            answers = within_memory(partial(_generate_batch, path, allowance, stop_ids), batch)
            yield {at: answer for prompt, answer in zip(batch, answers, strict=True) for at in positions[prompt]}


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
    batch = _Batch(path.model, prompts, stop_ids, prefill(path.model, prompts) if isinstance(path, FastPath) else None)
    answers: dict[int, Answer] = {}
    while batch.rows:
        batch.advance(allowance)
        answers |= batch.drop_finished(allowance)
    return [answers[row] for row in range(len(prompts))]


class _Batch:
    """Calls `generate` again and again, each time on the rows that are still writing and their part of its cache."""

    def __init__(self, model: Model, prompts: list[tuple[int, ...]], stop_ids: list[int], cache: Any) -> None:
        self._model, self._stop_ids, self._width = model, stop_ids, max(map(len, prompts))
        tensor = partial(torch.tensor, device=model.device)
        self._ids = tensor([[stop_ids[0]] * (self._width - len(prompt)) + [*prompt] for prompt in prompts])
        self._mask = tensor([[0] * (self._width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        self._stops = tensor(stop_ids)
        self._cache = cache
        self._can_pause = CACHE in inspect.signature(model.forward).parameters
        self.rows = list(range(len(prompts)))

    def advance(self, allowance: int) -> None:
        written = self._ids.shape[1] - self._width
        output = self._model.generate(
            input_ids=self._ids,
            attention_mask=torch.nn.functional.pad(self._mask, (0, written), value=1),
            max_new_tokens=allowance - written,
            stopping_criteria=[self._should_pause] if self._can_pause else [],
            return_dict_in_generate=True,
            **({} if self._cache is None else {CACHE: self._cache}),
        )
        # Without a cache the prompts are read again, so that happens only once.
        self._can_pause &= _can_go_on_from(output.get(CACHE))
        self._ids, self._cache = output.sequences, output[CACHE] if self._can_pause else None

    def drop_finished(self, allowance: int) -> dict[int, Answer]:
        finished, kept = {}, []
        for place, (row, written) in enumerate(zip(self.rows, self._ids[:, self._width :].tolist(), strict=True)):
            ids = list(takewhile(lambda token: token not in self._stop_ids, written))
            if len(ids) < len(written) or len(ids) >= allowance:
                finished[row] = Answer(ids, cut_short=len(ids) == len(written))
            else:
                kept.append(place)
        self.rows, self._ids, self._mask = [self.rows[place] for place in kept], self._ids[kept], self._mask[kept]
        if kept and self._cache is not None:
            self._cache.reorder_cache(torch.tensor(kept))
        return finished

    def _should_pause(self, ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        # A finished row is padded with a stop token, so its last token tells.
        return (torch.isin(ids[:, -1], self._stops).float().mean() >= _FINISHED_SHARE).expand(len(ids))


def _can_go_on_from(cache: Any) -> bool:
    """Only from plain attention's: `generate` cannot resume from a recurrent state."""
    plain = DynamicLayer, DynamicSlidingWindowLayer
    return type(cache) is DynamicCache and all(type(layer) in plain for layer in cache.layers)
