"""CPU kernels for the two operators behind torch's `varlen_attn`, which refuse what the GPU's refuse.

With them, torch's own wrapper, its autograd and its compiler run on real numbers. Devices and NCCL stay untested.
"""

from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import torch

from regraft.forward import attention


@contextmanager
def flash_on_cpu(unused_keys=False):
    """Inside, half precision takes the GPU's layout. Yields the window of each forward call.

    The real kernel lets keys follow the last row's, but only CUDA graphs have a reason to give it any.
    """
    windows = []

    def forward(*arguments, **options):
        windows.append((options["window_size_left"], options["window_size_right"]))
        assert unused_keys or arguments[4][-1] == len(arguments[1])
        return _forward(*arguments, **options)

    with (
        torch.library._scoped_library("aten", "IMPL") as kernels,
        mock.patch.object(attention, "has_kernel", lambda device, dtype: dtype != torch.float32),
    ):
        kernels.impl("_flash_attention_forward", forward, "CPU")
        kernels.impl("_flash_attention_backward", _backward, "CPU")
        yield windows


def _check(query, key, value, starts, longest):
    assert {query.dtype, key.dtype, value.dtype} in ({torch.bfloat16}, {torch.float16}), "only fp16 and bf16"
    assert query.shape[2] <= 256, "heads of at most 256"
    assert query.shape[2] % 8 == 0, "heads of a multiple of 8"
    assert query.shape[2] == key.shape[2] == value.shape[2], "one width for queries, keys and values"
    assert query.stride(2) == key.stride(2) == value.stride(2) == 1, "a contiguous last dimension"
    for part, bounds, most in zip((query, key), starts, longest, strict=True):
        assert (bounds.dtype, bounds[0]) == (torch.int32, 0)
        assert bounds[-1] == len(part) if part is query else bounds[-1] <= len(part)
        assert 0 <= bounds.diff().min() <= bounds.diff().max() <= most


def _rows(query, key, starts, is_causal, scale, window_size_left, window_size_right, **_):
    """Each row's queries and keys as slices, and its masked scores. The ends of the two are aligned."""
    key = key.repeat_interleave(query.shape[1] // key.shape[1], dim=1)
    ahead_most = 0 if is_causal else window_size_right
    for queries, keys in zip(*(map(slice, *zip(*pairwise(one.tolist()), strict=True)) for one in starts), strict=True):
        ahead = torch.arange(keys.start - keys.stop, 0) - torch.arange(queries.start - queries.stop, 0)[:, None]
        is_hidden = (ahead > ahead_most) & (ahead_most >= 0) | (-ahead > window_size_left) & (window_size_left >= 0)
        scores = scale * torch.einsum("qhd,khd->hqk", query[queries].float(), key[keys].float())
        yield queries, keys, scores.masked_fill(is_hidden, -torch.inf)


def _forward(query, key, value, query_starts, key_starts, max_q, max_k, dropout, is_causal, debug, **options):
    _check(query, key, value, (query_starts, key_starts), (max_q, max_k))
    value = value.repeat_interleave(query.shape[1] // value.shape[1], dim=1).float()
    output, logsumexp = torch.empty_like(query), torch.empty(query.shape[1], len(query))
    for queries, keys, scores in _rows(query, key, (query_starts, key_starts), is_causal, **options):
        output[queries] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), value[keys])
        logsumexp[:, queries] = scores.logsumexp(-1)
    return output, logsumexp, torch.empty(0), torch.empty(0), torch.empty(0)


def _backward(upstream, query, key, value, output, logsumexp, *layout, **options):
    starts, is_causal, group = layout[:2], layout[5], query.shape[1] // key.shape[1]
    upstream, wide_key, wide_value = (
        upstream.float(),
        *(one.float().repeat_interleave(group, 1) for one in (key, value)),
    )
    # The GPU's kernel does not write the gradient of keys after the last row.
    of_query, of_key, of_value = (torch.full_like(part, torch.nan) for part in (query, wide_key, wide_value))
    for queries, keys, scores in _rows(query, key, starts, is_causal, **options):
        weights = (scores - logsumexp[:, queries, None]).exp()
        of_weights = torch.einsum("qhd,khd->hqk", upstream[queries], wide_value[keys])
        of_scores = options["scale"] * weights * (of_weights - (upstream * output)[queries].sum(-1).T[..., None])
        of_query[queries] = torch.einsum("hqk,khd->qhd", of_scores, wide_key[keys])
        of_key[keys] = torch.einsum("hqk,qhd->khd", of_scores, query[queries].float())
        of_value[keys] = torch.einsum("hqk,qhd->khd", weights, upstream[queries])
    summed = (of_key.unflatten(1, (-1, group)).sum(2), of_value.unflatten(1, (-1, group)).sum(2))
    return of_query, torch.empty_like(key).copy_(summed[0]), torch.empty_like(value).copy_(summed[1])
