"""Losses and greedy answers together, with each reference as a draft.

The pass that gives a row's loss also shows how far greedy decoding would follow its reference. A fine-tuned model
mostly follows all of it, and otherwise generation goes on from the first difference, with that pass's keys and values.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from transformers import DynamicCache

from regraft.data.tokenize import Example
from regraft.forward.losses import token_losses
from regraft.forward.packing import build_prefix_tree
from regraft.forward.packs import context_of
from regraft.forward.paths import FastPath, ModelPath, by_row, targets_of
from regraft.inference.batching import Draft
from regraft.inference.generation import Answer, blank_draft, finish
from regraft.inference.loading import FORWARD_TOKENS, within_memory
from regraft.inference.prefill import PackedCache, keeping_keys
from regraft.system.hardware import main_memory

# The keys and values of unfinished rows are kept until there are so many, which makes batches of similar lengths.
_WAITING_TOKENS = {"cpu": 8192, "cuda": 16_384}
_MOST_MEMORY_FOR_WAITING = 0.08


class Reference(NamedTuple):
    example: Example
    prompt: list[int] | None = None
    """If an answer is wanted: the example's beginning, after which every token is a label."""


class Scored(NamedTuple):
    """By the references' positions."""

    losses: dict[int, float]
    answers: dict[int, Answer]


class ReferenceReader:
    def __init__(
        self, path: ModelPath, references: Sequence[Reference], max_new_tokens: int, stop_ids: list[int]
    ) -> None:
        self._path, self._references, self._stop_ids = path, references, stop_ids
        self._askers: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for position in sorted(range(len(references)), key=lambda position: references[position].example.input_ids):
            if prompt := references[position].prompt:
                self._askers[tuple(prompt)].append(position)
        # A repeated prompt is answered once.
        self._drafts = {
            first: blank_draft(path.model, list(prompt), max_new_tokens) for prompt, (first, *_) in self._askers.items()
        }
        self._waiting: list[Draft] = []
        self._caches: list[PackedCache] = []

    def score(self) -> Iterator[Scored]:
        examples, device = [example for example, _ in self._references], self._path.model.device.type
        most_bytes = _MOST_MEMORY_FOR_WAITING * (torch.cuda.mem_get_info()[0] if device == "cuda" else main_memory())
        for group in self._path.split(examples, FORWARD_TOKENS[device]):
            losses = dict(zip(group, within_memory(self._read, group), strict=True))
            yield Scored(losses, self._answers(self._drafts[at] for at in group if at in self._drafts))
            held = sum(tensor.nbytes for cache in self._caches for tensor in cache.tensors)
            if sum(map(len, self._waiting)) >= _WAITING_TOKENS[device] or held >= most_bytes:
                yield from self._finish_waiting()
        yield from self._finish_waiting()

    def _read(self, positions: list[int]) -> list[float]:
        """It changes nothing until all is computed, so that it can be repeated in halves."""
        examples = [self._references[position].example for position in positions]
        keeps_keys = isinstance(self._path, FastPath) and any(position in self._drafts for position in positions)
        losses, likeliest = _read(self._path, examples, cache := DynamicCache() if keeps_keys else None)
        taken = {
            member: self._followed(self._drafts[position], examples[member], likeliest[member])
            for member, position in enumerate(positions)
            if position in self._drafts
        }
        going = {member: draft for member, draft in taken.items() if draft.tokens_left}
        if going and cache is not None:
            paths = build_prefix_tree(list(map(context_of, examples))).paths
            own = [paths[member][: len(draft) - 1] for member, draft in going.items()]
            self._caches.append(PackedCache.of(cache, own).compacted())
        self._drafts |= {positions[member]: draft for member, draft in taken.items()}
        self._waiting += going.values()
        return losses

    def _followed(self, blank: Draft, example: Example, likeliest: list[int]) -> Draft:
        """With greedy decoding's tokens, up to the first that is not the reference's."""
        draft, reference = Draft(blank.prompt, blank.sampling), example.input_ids[len(blank.prompt) :]
        for token, wanted in zip(likeliest[-len(reference) :], reference, strict=True):
            draft.take(token, self._stop_ids)
            if token != wanted or not draft.tokens_left:
                break
        return draft

    def _finish_waiting(self) -> Iterator[Scored]:
        drafts, read = self._waiting, PackedCache.joined(self._caches) if self._caches else None
        self._waiting, self._caches = [], []
        for batch in finish(self._path, drafts, self._stop_ids, read):
            yield Scored({}, self._answers(batch))

    def _answers(self, drafts: Iterable[Draft]) -> dict[int, Answer]:
        finished = (draft for draft in drafts if not draft.tokens_left)
        return {position: Answer.of(draft) for draft in finished for position in self._askers[tuple(draft.prompt)]}


@torch.inference_mode()
def _read(path: ModelPath, examples: list[Example], cache: DynamicCache | None) -> tuple[list[float], list[list[int]]]:
    """Each example's loss, and the likeliest token in the place of each of its labels."""
    targets, losses, likeliest = targets_of(examples), [], []
    more = {} if cache is None else keeping_keys(cache)
    with path.in_use():
        for logits in path.logit_chunks(examples, **more):
            losses.append(token_losses(logits, targets[: len(logits)]))
            likeliest.append(logits.max(-1).indices)
            targets = targets[len(logits) :]
    tokens = torch.cat(likeliest).cpu().split([example.label_count for example in examples])
    return by_row(torch.cat(losses).cpu(), examples).tolist(), [own.tolist() for own in tokens]
