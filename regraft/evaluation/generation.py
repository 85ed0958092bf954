"""Greedy answers, in batches of similar length."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import takewhile

import torch
from transformers import GenerationConfig

from regraft.data import batching
from regraft.evaluation.memory import within_memory
from regraft.models.loading import Model

_BATCH_TOKENS = {"cpu": 4096, "cuda": 32_768}


def generate(
    model: Model, prompts: Sequence[list[int]], max_new_tokens: int, stop_ids: list[int]
) -> Iterator[dict[int, list[int]]]:
    """Yields each batch's answers by the position of their prompts, without the stop token."""
    # The model's own settings could add sampling or a repetition penalty, even when asked for greedy search.
    model.generation_config = GenerationConfig(do_sample=False, eos_token_id=stop_ids, pad_token_id=stop_ids[0])
    for allowance, positions in _by_allowance(model, prompts, max_new_tokens).items():
        lengths = [len(prompts[position]) + allowance for position in positions]
        for group in batching.group_by_length(lengths, _BATCH_TOKENS[model.device.type]):
            batch = [positions[member] for member in group]
            answers = within_memory(partial(_generate_batch, model, allowance, stop_ids), [prompts[at] for at in batch])
            yield dict(zip(batch, answers, strict=True))


def _by_allowance(model: Model, prompts: Sequence[list[int]], max_new_tokens: int) -> dict[int, list[int]]:
    """A prompt near the model's last position may grow less, and must not shorten the answers batched with it."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    positions = defaultdict(list)
    for position, prompt in enumerate(prompts):
        positions[min(max_new_tokens, limit - len(prompt)) if limit > len(prompt) else max_new_tokens].append(position)
    return positions


def _generate_batch(model: Model, allowance: int, stop_ids: list[int], prompts: list[list[int]]) -> list[list[int]]:
    width = max(map(len, prompts))
    input_ids = [[stop_ids[0]] * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    output = model.generate(
        input_ids=torch.tensor(input_ids, device=model.device),
        attention_mask=torch.tensor(mask, device=model.device),
        max_new_tokens=allowance,
    )
    return [list(takewhile(lambda token: token not in stop_ids, row)) for row in output[:, width:].tolist()]
