"""The one generator: a batch of answers that rows leave as they finish, and that others can join."""

import inspect
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache, GenerationConfig
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from regraft.images.inputs import continuing
from regraft.inference.prefill import CACHE
from regraft.inference.roomy_cache import RoomyLayer, make_room
from regraft.inference.streaming import Sampling
from regraft.models.loading import Model, max_positions

# Dropping rows copies the cache, so it waits until this share of the batch has finished.
_FINISHED_SHARE = 0.2


@dataclass(eq=False)
class Draft:
    """An answer while it is being written."""

    prompt: list[int]
    sampling: Sampling
    on_token: Callable[[int], None] = lambda token: None
    ids: list[int] = field(default_factory=list)
    ending: int | None = None
    """The EOS token, which is not among the ids."""
    log_probability: float = 0.0
    surprisal: float = 0.0
    """The negative log-probability of the draws, at their temperature. Its mean estimates the entropy."""
    is_abandoned: bool = False

    def __len__(self) -> int:
        return len(self.prompt) + len(self.ids)

    @property
    def tokens_left(self) -> int:
        has_ended = self.is_abandoned or self.ending is not None
        return 0 if has_ended else self.sampling.max_new_tokens - len(self.ids)

    def take(self, token: int, stop_ids: list[int]) -> None:
        if token in stop_ids:
            self.ending = token
        else:
            self.ids.append(token)
        self.on_token(token)


def sample(logits: Tensor, drafts: Sequence[Draft]) -> Tensor:
    """A token for each. A draw depends only on the seed and the step, and so not on the other rows of the batch."""
    settings = [(one.sampling.temperature, one.sampling.top_p, _draw(one)) for one in drafts]
    temperatures, top_ps, draws = torch.tensor(settings, dtype=torch.float64, device=logits.device).T[:, :, None]
    chances = (logits / temperatures.float()).softmax(1)
    if narrowed := [number for number, one in enumerate(drafts) if one.sampling.top_p < 1]:
        chances[narrowed] *= _is_in_the_nucleus(chances[narrowed], top_ps[narrowed])
    sums = chances.cumsum(1, dtype=torch.float64)
    tokens = torch.searchsorted(sums, draws * sums[:, -1:], right=True).clamp_(max=logits.shape[1] - 1)
    for draft, log_chance in zip(drafts, chances.gather(1, tokens).log()[:, 0].tolist(), strict=True):
        draft.surprisal -= log_chance
    return tokens[:, 0]


def _draw(draft: Draft) -> float:
    seed = draft.sampling.seed
    return random.Random(None if seed is None else f"{seed}/{len(draft.ids)}").random()


def _is_in_the_nucleus(chances: Tensor, top_ps: Tensor) -> Tensor:
    ordered, tokens = chances.sort(descending=True, stable=True)
    before = ordered.cumsum(1, dtype=torch.float64) - ordered
    return torch.empty_like(chances, dtype=torch.bool).scatter_(1, tokens, before < top_ps)


class Batch:
    """Calls `generate` again and again, each time on the rows that are still writing and their part of its cache.

    Rows are padded on the left. A cache holds all but the last token of each.
    """

    def __init__(self, model: Model, drafts: Sequence[Draft], stop_ids: list[int], cache: Any = None) -> None:
        # The model's own settings could add sampling or a repetition penalty, even when asked for greedy search.
        model.generation_config = GenerationConfig(do_sample=False, eos_token_id=stop_ids, pad_token_id=stop_ids[0])
        self._model, self._stop_ids, self.drafts = model, stop_ids, list(drafts)
        self._cache = cache
        self._can_pause = CACHE in inspect.signature(model.forward).parameters

    @torch.inference_mode()
    def advance(self, should_pause: Callable[[], bool] = lambda: False) -> None:
        """Until a row has no tokens left, enough rows have finished, or `should_pause` says so."""
        if hasattr(self._model.base_model, "rope_deltas"):  # Qwen-VL keeps an offset for each row of its last call.
            self._model.base_model.rope_deltas = None
        with continuing(self._model, [draft.prompt for draft in self.drafts]):
            output = self._model.generate(
                **self._inputs(),
                max_new_tokens=self._steps(),
                logits_processor=[self._choose],
                stopping_criteria=[partial(self._after_a_step, should_pause)],
                return_dict_in_generate=True,
                **({} if self._cache is None else {CACHE: make_room(self._cache)}),
            )
        # Without a cache the prompts are read again, so such a model is not paused a second time.
        self._can_pause &= _can_go_on_from(output.get(CACHE))
        self._cache = output[CACHE] if self._can_pause else None
        self._drop_finished()

    def join(self, other: "Batch") -> None:
        if self._cache is not None and other._cache is None:
            other.advance(lambda: True)
        if not other.drafts:
            return
        self.drafts += other.drafts
        if self._cache is not None:
            for ours, theirs in zip(self._fitted(self._cache), self._fitted(other._cache), strict=True):
                ours.keys, ours.values = torch.cat([ours.keys, theirs.keys]), torch.cat([ours.values, theirs.values])

    def _steps(self) -> int:
        """A model that would read its prompts again takes finished rows along, as far as its positions go."""
        left = [draft.tokens_left for draft in self.drafts]
        room = (max_positions(self._model) or math.inf) - max(map(len, self.drafts))
        return int(max(1, min(left), 0 if self._can_pause else min(max(left), room)))

    def _inputs(self) -> dict[str, Tensor]:
        width, tensor = max(map(len, self.drafts)), partial(torch.tensor, device=self._model.device)
        ids = [[self._stop_ids[0]] * (width - len(draft)) + draft.prompt + draft.ids for draft in self.drafts]
        mask = [[0] * (width - len(draft)) + [1] * len(draft) for draft in self.drafts]
        return {"input_ids": tensor(ids), "attention_mask": tensor(mask)}

    def _choose(self, _: Tensor, logits: Tensor) -> Tensor:
        """`generate` is greedy, so it takes the token that is put on top."""
        going = {row: draft for row, draft in enumerate(self.drafts) if draft.tokens_left}
        drawn = [row for row, draft in going.items() if draft.sampling.temperature]
        told = [row for row, draft in going.items() if draft.sampling.wants_probability]
        if not (drawn or told):
            return logits
        tokens = logits.argmax(1)
        if drawn:
            tokens[drawn] = sample(logits[drawn], [going[row] for row in drawn])
        for row in told:
            going[row].log_probability += float(logits[row, tokens[row]] - logits[row].logsumexp(0))
        return logits.scatter_(1, tokens[:, None], torch.inf)

    def _after_a_step(self, should_pause: Callable[[], bool], ids: Tensor, *_: Any, **__: Any) -> Tensor:
        for draft, token in zip(self.drafts, ids[:, -1].tolist(), strict=True):
            if draft.tokens_left:
                draft.take(token, self._stop_ids)
        finished = sum(not draft.tokens_left for draft in self.drafts) / len(self.drafts)
        pauses = finished == 1 or (self._can_pause and (finished >= _FINISHED_SHARE or should_pause()))
        return torch.full((len(ids),), pauses, device=ids.device)

    def _drop_finished(self) -> None:
        kept = [place for place, draft in enumerate(self.drafts) if draft.tokens_left]
        has_shrunk, self.drafts = len(kept) < len(self.drafts), [self.drafts[place] for place in kept]
        if kept and has_shrunk and self._cache is not None:
            self._cache.reorder_cache(torch.tensor(kept))
            self._fitted(self._cache)

    def _fitted(self, cache: Any) -> list[Any]:
        """The cache's layers, padded or cut on the left to this batch's width."""
        width = max(map(len, self.drafts)) - 1
        layers = [layer for layer in cache.layers if layer.get_seq_length()]
        for layer in layers:
            missing = (min(width, layer.sliding_window - 1) if layer.is_sliding else width) - layer.keys.shape[-2]
            if missing:
                layer.keys, layer.values = (pad(part, (0, 0, missing, 0)) for part in (layer.keys, layer.values))
            if layer.is_sliding:
                layer.cumulative_length = width
        return layers


def _can_go_on_from(cache: Any) -> bool:
    """Only from plain attention's: `generate` cannot resume from a recurrent state."""
    plain = DynamicLayer, RoomyLayer, DynamicSlidingWindowLayer
    return type(cache) is DynamicCache and all(type(layer) in plain for layer in cache.layers)
