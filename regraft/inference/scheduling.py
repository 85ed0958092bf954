"""Runs the requests of many threads on one model: answers join a running batch, and other work is pooled."""

import logging
import math
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from typing import Generic

import torch

from regraft.errors import OutOfMemoryError
from regraft.forward.paths import FastPath
from regraft.images.marks import count_image_tokens
from regraft.inference.batching import Batch, Draft
from regraft.inference.generation import choose_path
from regraft.inference.loading import Answer, Item
from regraft.inference.prefill import prefill
from regraft.inference.streaming import Detokenizer, Piece, Pieces, Sampling
from regraft.models.loading import Model, max_positions

log = logging.getLogger(__name__)

_MOST_ROWS = {"cpu": 64, "cuda": 256}
_MOST_TOKENS = {"cpu": 32_768, "cuda": 131_072}
"""With the padding."""
_LONGEST_PACKED = 256
"""Packs are used only up to the length at which they were checked, and a longer check delays each switch."""
MODEL_THREAD = ThreadPoolExecutor(1)
"""Each thread that computes gets OpenMP workers of its own, and all are slower if they outnumber the cores."""


class Scheduler:
    """regraft's own engine."""

    def __init__(self, model: Model, stop_ids: list[int], decode: Callable[[list[int]], str], text: list[int]) -> None:
        """`text` has tokens to check packs on."""
        self._model, self._stop_ids, self._decode = model, stop_ids, decode
        row = (text * _LONGEST_PACKED)[: min(_LONGEST_PACKED, max_positions(model) or _LONGEST_PACKED)]
        self._longest_packed = len(row) if isinstance(choose_path(model, [row, text[::-1]]), FastPath) else 0
        self._waiting, self._is_called = deque[Draft](), False
        self._outputs: dict[Draft, SimpleQueue[int | Exception]] = {}
        self._running: list[Draft] = []
        self._most_rows = _MOST_ROWS[model.device.type]

    def stream(self, prompt: list[int], sampling: Sampling) -> Pieces:
        output, text = SimpleQueue[int | Exception](), Detokenizer(self._decode)
        self._outputs[draft := Draft(prompt, sampling, output.put)] = output
        self._waiting.append(draft)
        if not self._is_called:  # Under steady load the calls would pile up behind the one that never ends.
            self._is_called = True
            MODEL_THREAD.submit(self._serve_all)
        try:
            for count in range(1, sampling.max_new_tokens + 1):
                if isinstance(token := output.get(), Exception):
                    raise token
                if token in self._stop_ids:
                    probability = math.exp(draft.log_probability) if sampling.wants_probability else None
                    yield Piece(text.rest(), count, True, probability)
                    return
                yield Piece(text.add(token), count)
            yield Piece(text.rest(), sampling.max_new_tokens)
        finally:
            draft.is_abandoned = True
            del self._outputs[draft]

    def _serve_all(self) -> None:
        self._is_called = False
        while self._waiting:
            try:
                self._run_until_idle()
            except torch.OutOfMemoryError:
                self._try_fewer()
            except Exception as error:
                self._fail(error)
        self._running, self._most_rows = [], _MOST_ROWS[self._model.device.type]

    def _run_until_idle(self) -> None:
        self._running, batch = [], None
        while self._running or self._waiting:
            if newcomers := self._admit():
                as_a_pack = len(newcomers) > 1 and all(map(self._was_checked, newcomers))
                cache = prefill(self._model, [one.prompt + one.ids for one in newcomers]) if as_a_pack else None
                joining = Batch(self._model, newcomers, self._stop_ids, cache)
                if batch and batch.drafts:
                    batch.join(joining)
                else:
                    batch = joining
            if batch and batch.drafts:
                batch.advance(self._has_room)
                self._running = list(batch.drafts)

    def _was_checked(self, draft: Draft) -> bool:
        """Packs were, on rows of text."""
        return len(draft) <= self._longest_packed and not count_image_tokens(draft.prompt)

    def _admit(self) -> list[Draft]:
        before = len(self._running)
        while self._has_room():
            if (draft := self._waiting.popleft()).tokens_left:
                self._running.append(draft)
        return self._running[before:]

    def _has_room(self) -> bool:
        """For the one that has waited longest."""
        if not (self._waiting and self._running):
            return bool(self._waiting)
        rows, width = len(self._running) + 1, max(map(len, [*self._running, self._waiting[0]]))
        return rows <= self._most_rows and rows * width <= _MOST_TOKENS[self._model.device.type]

    def _try_fewer(self) -> None:
        """They go on from the tokens that they have."""
        if len(self._running) > 1:
            self._most_rows = len(self._running) // 2
            log.warning("The GPU's memory ran out, so fewer requests share a batch until the queue is empty.")
            self._waiting.extendleft(reversed(self._running))
        else:
            self._fail(OutOfMemoryError("The GPU has too little memory for this request. Lower --max-tokens."))

    def _fail(self, error: Exception) -> None:
        for draft in self._running:
            with suppress(KeyError):  # Its reader has gone.
                self._outputs[draft].put(error)


class Pooled(Generic[Item, Answer]):
    """Calls `work` in one thread, on the items of all who are waiting."""

    def __init__(self, work: Callable[[list[Item]], list[Answer]]) -> None:
        self._work = work
        self._waiting = deque[tuple[list[Item], Future[list[Answer]]]]()

    def __call__(self, items: list[Item]) -> list[Answer]:
        self._waiting.append((items, answers := Future[list[Answer]]()))
        MODEL_THREAD.submit(self._serve_all)
        return answers.result()

    def _serve_all(self) -> None:
        self._serve([self._waiting.popleft() for _ in range(len(self._waiting))])

    def _serve(self, calls: list[tuple[list[Item], Future[list[Answer]]]]) -> None:
        try:
            found = iter(self._work([item for items, _ in calls for item in items]) if calls else ())
        except Exception as error:
            for call in calls:  # One caller's bad item must not fail the others.
                self._serve([call]) if len(calls) > 1 else call[1].set_exception(error)
        else:
            for items, answers in calls:
                answers.set_result([next(found) for _ in items])
