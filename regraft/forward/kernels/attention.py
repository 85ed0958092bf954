"""Flash attention on a prefix tree, which reads a shared key where it lies and needs no copy of it for each row.

A program takes some neighbouring tokens, with all the query heads of one key head. Depth first, these tokens see
only each other and the first one's ancestors. `paths` and `lineage` are those of `Varlen`.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from regraft.forward.kernels.tiles import Matrix, Tile, add, load, store, tile_width

_FORWARD = {"ROWS": 64, "KEYS": 64, "num_stages": 2, "num_warps": 4}
_BACKWARD = {"ROWS": 128, "KEYS": 64, "num_stages": 2, "num_warps": 8}
_MOST_TOKENS = 64
"""Of a program: as many as a word has bits."""
_LOG2_E = math.log2(math.e)


def attend(
    query: Tensor, key: Tensor, value: Tensor, paths: Tensor, lineage: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """The output, and the base-2 logarithm of each softmax's sum."""
    output, log_sums = torch.empty_like(query), query.new_empty(query.shape[:2], dtype=torch.float32)
    parts = query, key, value, paths, lineage, output, log_sums
    _launch(_forward, _FORWARD, parts, scale)
    return output, log_sums


def gradients(
    query: Tensor, key: Tensor, value: Tensor, paths: Tensor, lineage: Tensor,
    output: Tensor, log_sums: Tensor, of_output: Tensor, scale: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Of the queries, and of the keys with the values after them. Those are sums over many programs, in fp32."""
    of_query, sums = torch.empty_like(query), key.new_zeros((2, *key.shape), dtype=torch.float32)
    parts = query, key, value, paths, lineage, output, log_sums, of_output, of_query, *sums
    _launch(_backward, _BACKWARD, (*parts, scale), scale)
    return of_query, sums


def _launch(kernel: Any, tiling: dict[str, int], arguments: tuple[Any, ...], scale: float) -> None:
    query, key = arguments[:2]
    (tokens, heads, width), group = key.shape, query.shape[1] // key.shape[1]
    rows = min(tiling["ROWS"], _MOST_TOKENS * group)
    # Where the group does not divide the rows, a token at each end has some of its heads in the next program.
    spanned = triton.cdiv(rows, group) + bool(rows % group)
    sizes = {"HEADS": heads, "GROUP": group, "WIDTH": width, "COLUMNS": tile_width(width), "ROWS": rows}
    sizes["TOKENS"] = triton.next_power_of_2(spanned)
    grid = triton.cdiv(tokens * group, rows), heads
    kernel[grid](*arguments, tokens, scale * _LOG2_E, **tiling | sizes)


@triton.jit
def _own_queries(HEADS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr) -> tuple[Tile, Tile]:
    """The token of each, and its row in [tokens * query heads, width]."""
    numbers = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    own = numbers // GROUP
    return own, (own.to(tl.int64) * HEADS + tl.program_id(1)) * GROUP + numbers % GROUP


@triton.jit
def _span(
    paths: Matrix, lineage: Matrix, tokens: int, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tuple[int, Matrix, int, int]:
    """The program's first token, its ancestors and their number, and how many keys the program sees."""
    first, end = tl.program_id(0) * ROWS // GROUP, tl.minimum(tl.cdiv((tl.program_id(0) + 1) * ROWS, GROUP), tokens)
    depth = tl.load(lineage + tokens + first)
    return first, paths + tl.load(lineage + first), depth, depth + end - first


@triton.jit
def _sight(own: Tile, first: int, lineage: Matrix, tokens: int, TOKENS: tl.constexpr) -> tuple[Tile, Tile]:
    """For each query: how many of the first token's ancestors it sees, and a bit for each of the program's tokens."""
    near = first + tl.arange(0, TOKENS)
    depths = tl.load(lineage + tokens + near, near < tokens, other=0)
    last_descendants = tl.load(lineage + 2 * tokens + near, near < tokens, other=-1)
    is_earlier = near[None, :] <= own[:, None]
    is_seen = is_earlier & (own[:, None] <= last_descendants[None, :])
    bits = tl.sum(is_seen.to(tl.uint64) << tl.arange(0, TOKENS).to(tl.uint64)[None, :], 1)
    return tl.min(tl.where(is_earlier, depths[None, :], tokens), 1), bits


@triton.jit
def _keys(numbers: Tile, first: int, ancestors: Matrix, depth: int) -> Tile:
    """The tokens that have these numbers among the program's keys."""
    earlier = tl.load(ancestors + numbers, numbers < depth, other=0).to(tl.int32)
    return tl.where(numbers < depth, earlier, first + numbers - depth)


@triton.jit
def _mask(shared: Tile, bits: Tile, ahead: int, KEYS: tl.constexpr) -> Tile:
    """Of a step's keys, of which the first `shared` are seen, and whose own tokens begin `ahead`.

    It is one word for each query. A mask from numbers that were loaded for each key takes twice the time.
    """
    last = tl.minimum(tl.maximum(shared, 1), 64).to(tl.uint64) - 1
    word = tl.where(shared > 0, ((tl.zeros_like(bits) + 2) << last) - 1, 0)
    shift = tl.minimum(tl.abs(ahead), 63).to(tl.uint64)
    word |= tl.where(ahead < 0, bits >> shift, tl.where(ahead < 64, bits << shift, 0))
    columns = tl.arange(0, KEYS)[None, :]  # In halves, it needs fewer registers.
    half = tl.where(columns < 32, word.to(tl.uint32)[:, None], (word >> 32).to(tl.uint32)[:, None])
    return half & (1 << columns % 32).to(tl.uint32) != 0


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    query: Matrix, key: Matrix, value: Matrix, paths: Matrix, lineage: Matrix, output: Matrix, log_sums: Matrix,
    tokens: tl.tensor, to_exponent: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    own, rows = _own_queries(HEADS, GROUP, ROWS)
    first, ancestors, depth, count = _span(paths, lineage, tokens, GROUP, ROWS)
    shared, bits = _sight(own, first, lineage, tokens, TOKENS)
    columns, height, head = tl.arange(0, COLUMNS), tokens * HEADS * GROUP, tl.program_id(1) * WIDTH
    q = load(query, rows, columns, height, WIDTH, WIDTH)
    highest = tl.full((ROWS,), -1e30, tl.float32)  # Finite, because a query may see none of a step's keys.
    total, mixed = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in tl.range(0, count, KEYS):
        keys = _keys(start + tl.arange(0, KEYS), first, ancestors, depth)
        is_seen = _mask(shared - start, bits, depth - start, KEYS)
        k = load(key + head, keys, columns, tokens, WIDTH, HEADS * WIDTH)
        v = load(value + head, keys, columns, tokens, WIDTH, HEADS * WIDTH)
        scores = tl.where(is_seen, tl.dot(q, k.T) * to_exponent, float("-inf"))
        before, highest = highest, tl.maximum(highest, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - highest[:, None]), tl.exp2(before - highest)
        total = total * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None])
    total = tl.where(rows < height, total, 1.0)
    store(output, mixed * (1 / total)[:, None], rows, columns, height, WIDTH)
    tl.store(log_sums + rows, highest + tl.log2(total), rows < height)


@triton.jit(do_not_specialize=["tokens"])
def _backward(
    query: Matrix, key: Matrix, value: Matrix, paths: Matrix, lineage: Matrix, output: Matrix, log_sums: Matrix,
    of_output: Matrix, of_query: Matrix, of_key: Matrix, of_value: Matrix,
    scale: tl.tensor, tokens: tl.tensor, to_exponent: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    own, rows = _own_queries(HEADS, GROUP, ROWS)
    first, ancestors, depth, count = _span(paths, lineage, tokens, GROUP, ROWS)
    shared, bits = _sight(own, first, lineage, tokens, TOKENS)
    columns, height, head = tl.arange(0, COLUMNS), tokens * HEADS * GROUP, tl.program_id(1) * WIDTH
    q, of_o = load(query, rows, columns, height, WIDTH, WIDTH), load(of_output, rows, columns, height, WIDTH, WIDTH)
    along_output = tl.sum(of_o.to(tl.float32) * load(output, rows, columns, height, WIDTH, WIDTH), 1)
    log_sum, of_q = tl.load(log_sums + rows, rows < height, other=0.0), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in tl.range(0, count, KEYS):
        numbers = start + tl.arange(0, KEYS)
        keys, is_seen = _keys(numbers, first, ancestors, depth), _mask(shared - start, bits, depth - start, KEYS)
        k = load(key + head, keys, columns, tokens, WIDTH, HEADS * WIDTH)
        v = load(value + head, keys, columns, tokens, WIDTH, HEADS * WIDTH)
        weights = tl.exp2(tl.where(is_seen, tl.dot(q, k.T) * to_exponent - log_sum[:, None], float("-inf")))
        of_scores = (weights * (tl.dot(of_o, v.T) - along_output[:, None]) * scale).to(q.dtype)
        of_q = tl.dot(of_scores, k, of_q)
        keys = tl.where(numbers < count, keys, tokens)  # The others would only get zeros.
        add(of_value + head, tl.dot(weights.to(q.dtype).T, of_o), keys, columns, tokens, WIDTH, HEADS * WIDTH)
        add(of_key + head, tl.dot(of_scores.T, q), keys, columns, tokens, WIDTH, HEADS * WIDTH)
    store(of_query, of_q, rows, columns, height, WIDTH)
