"""The child processes that run a teacher: for its replies, and for its likeliest tokens."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from regraft.data.rows import Row
from regraft.data.store import TokenStore
from regraft.data.tokenize import Encoder, Example
from regraft.errors import RegraftError
from regraft.forward.matmul import reorder_weights
from regraft.forward.paths import ModelPath
from regraft.inference.chat_server import Reply
from regraft.inference.eval_model import EvalModel
from regraft.inference.generation import blank_draft, choose_path, finish
from regraft.inference.label_scoring import choose
from regraft.inference.loading import FORWARD_TOKENS, LoadedModel, take_share, within_memory
from regraft.objectives.distillation.asking import AskingJob, Request, seed_of
from regraft.objectives.distillation.replies import add_reply
from regraft.objectives.distillation.top_tokens import TopTokensJob, open_table
from regraft.system.hardware import keep_freed_memory
from regraft.system.jobs import ProgressEvent

_PROMPTS_AT_ONCE, _SEQUENCES_AT_ONCE = 256, 8192
_BATCH_TOKENS = 32_768
"""Also on a CPU. A context makes prompts long, and a step costs nearly as much for a few rows as for many."""
Prompts = dict[str, list[int]]
"""By their keys."""


def _load(model: EvalModel) -> LoadedModel:
    keep_freed_memory(of_any_size=True)
    reorder_weights((loaded := LoadedModel(model)).model)
    return loaded


def write_replies(job: AskingJob) -> Iterator[ProgressEvent]:
    rows, loaded, view = job.rows(take_share()), _load(job.model), job.request.view
    encoder = loaded.encoder(view.prompt_format, 2**62)
    encoder.put_first([Row(fields, "A solved example") for fields in view.shots])
    asked = {key: encoder.encode(Row(view.with_an_answer(one), "A row for the teacher")) for key, one in rows.items()}
    prompts = {key: one.question.prompt_ids for key, one in asked.items() if one.question and not one.truncated}
    for key in rows.keys() - prompts.keys():  # too long for the model
        add_reply(job.replies, key, rows[key], Reply(""))
    path, keys, done = choose_path(loaded.model, list(prompts.values())), list(prompts), 0
    reply = partial(_chosen if job.request.labels else _written, path, encoder, loaded.stop_ids(encoder), job.request)
    for start in range(0, len(keys), _PROMPTS_AT_ONCE):
        for batch in reply({key: prompts[key] for key in keys[start : start + _PROMPTS_AT_ONCE]}):
            for key, one in batch.items():
                add_reply(job.replies, key, rows[key], one)
            yield ProgressEvent(done=(done := done + len(batch)), total=len(keys), note="replies")


def _written(
    path: ModelPath, encoder: Encoder, stop_ids: list[int], request: Request, prompts: Prompts
) -> Iterator[dict[str, Reply]]:
    keys = {blank_draft(path.model, prompt, request.max_new_tokens): key for key, prompt in prompts.items()}
    for draft, key in keys.items():
        draft.sampling = draft.sampling.model_copy(update={"temperature": request.temperature, "seed": seed_of(key)})
    for batch in finish(path, list(keys), stop_ids, budget=_BATCH_TOKENS):
        yield {keys[draft]: Reply(encoder.codec.decode(draft.ids), draft.ending is None) for draft in batch}


def _chosen(
    path: ModelPath, encoder: Encoder, stop_ids: list[int], request: Request, prompts: Prompts
) -> Iterator[dict[str, Reply]]:
    keys, codec = list(prompts), encoder.codec
    a_prompt = codec.decode(prompts[keys[0]])
    labels = [[*codec.encode_after(a_prompt, codec.escape(label)), stop_ids[0]] for label in request.labels]
    for batch in choose(path, list(prompts.values()), labels):
        yield {keys[at]: Reply(request.labels[label]) for at, label in batch.items()}


def write_top_tokens(job: TopTokensJob) -> Iterator[ProgressEvent]:
    wanted, store = np.array_split(job.wanted, job.shares)[take_share()].tolist(), TokenStore(job.sequences)
    model, table, done = _load(job.model).model, open_table(job.folder, "r+"), 0
    for start in range(0, len(wanted), _SEQUENCES_AT_ONCE):
        places = wanted[start : start + _SEQUENCES_AT_ONCE]
        examples = [store[position] for position, _ in places]
        path = choose_path(model, [example.input_ids for example in examples])
        for group in path.split(examples, FORWARD_TOKENS[model.device.type]):
            found = within_memory(partial(_top_tokens, path, job, table.dtype), [examples[member] for member in group])
            for (_, first), lines in zip((places[member] for member in group), found, strict=True):
                table[first : first + len(lines)] = lines
            yield ProgressEvent(done=(done := done + len(group)), total=len(wanted), note="top tokens")
    table.flush()


@torch.inference_mode()
def _top_tokens(
    path: ModelPath, job: TopTokensJob, line: np.dtype[np.void], examples: Sequence[Example]
) -> list[NDArray[np.void]]:
    with path.in_use():
        lines = np.concatenate([_top_of(logits, job, line) for logits in path.logit_chunks(examples)])
    if not np.isfinite(lines["chances"]).all():
        raise RegraftError(f"The teacher's logits are not finite in {path.model.dtype}. Set train.precision: fp32.")
    return np.split(lines, np.cumsum([example.label_count for example in examples])[:-1])


def _top_of(logits: torch.Tensor, job: TopTokensJob, line: np.dtype[np.void]) -> NDArray[np.void]:
    chances, (theirs, ours) = logits[:, : job.width].softmax(1, dtype=torch.float32), job.end_tokens
    if theirs != ours:  # The student is to end where the teacher would, but with its own token.
        chances[:, ours] += chances[:, theirs]
        chances[:, theirs] = 0
    top, lines = chances.topk(line["ids"].shape[0], sorted=False), np.empty(len(chances), line)
    lines["ids"], lines["chances"] = top.indices.cpu().numpy(), top.values.cpu().numpy()
    lines["rest"] = chances.scatter_(1, top.indices, 0).sum(1).cpu().numpy()
    return lines
