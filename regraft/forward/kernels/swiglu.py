"""The middle of a gated MLP with LoRA.

Its activations are the widest of a block. Each thin LoRA product would pass over them once more, so here those
products are made on the tiles that the activation function loads anyway.

`gate` and `up` are the frozen layers' outputs. `narrow` is their input times both scaled As, `bs` stacks their Bs, and
`a` is the scaled A of the layer that follows.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from regraft.forward.kernels.tiles import Matrix, add, load, store, tile_width

# On an H100 it gives 2.5 TB/s forward and 2.3 backward. No other that was tried is more than 1% faster.
_TILING = {"ROWS": 64, "COLUMNS": 64, "STEPS": 8, "STAGES": 3, "num_warps": 4}


def activate(gate: Tensor, up: Tensor, narrow: Tensor, bs: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
    """`silu(gate) * up` with both updates added first, and its product with `a`."""
    tokens, width = gate.shape
    hidden, next_narrow = torch.empty_like(gate), gate.new_zeros((tokens, len(a)), dtype=torch.float32)
    grid = triton.cdiv(width, _TILING["COLUMNS"] * _TILING["STEPS"]), triton.cdiv(tokens, _TILING["ROWS"])
    _forward[grid](gate, up, narrow, bs, a, hidden, next_narrow, tokens, **_sizes(a), **_TILING)
    return hidden, next_narrow.to(gate.dtype)


def gradients(
    gate: Tensor, up: Tensor, narrow: Tensor, bs: Tensor, a: Tensor, of_hidden: Tensor, of_next: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Of `gate`, `up` and `narrow`, and of the Bs with the transposed `a` after them."""
    tokens, width = gate.shape
    of_gate, of_up = torch.empty_like(gate), torch.empty_like(up)
    sums = [gate.new_zeros(shape, dtype=torch.float32) for shape in (narrow.shape, (3, width, len(a)))]
    grid = triton.cdiv(width, _TILING["COLUMNS"]), triton.cdiv(tokens, _TILING["ROWS"] * _TILING["STEPS"])
    _backward[grid](gate, up, narrow, bs, a, of_hidden, of_next, of_gate, of_up, *sums, tokens, **_sizes(a), **_TILING)
    return of_gate, of_up, sums[0].to(gate.dtype), sums[1].to(gate.dtype)


def _sizes(a: Tensor) -> dict[str, Any]:
    return {"WIDTH": a.shape[1], "RANK": len(a), "RANKS": tile_width(len(a))}


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    gate: Matrix, up: Matrix, narrow: Matrix, bs: Matrix, a: Matrix,
    hidden: Matrix, next_narrow: Matrix, tokens: tl.tensor,
    WIDTH: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEPS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes some rows, and steps along their columns."""
    rows, ranks = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, RANKS)
    narrow_gate = load(narrow, rows, ranks, tokens, RANK, 2 * RANK)
    narrow_up = load(narrow + RANK, rows, ranks, tokens, RANK, 2 * RANK)
    product = tl.zeros((ROWS, RANKS), tl.float32)
    for step in tl.range(STEPS, num_stages=STAGES):
        columns = (tl.program_id(0) * STEPS + step) * COLUMNS + tl.arange(0, COLUMNS)
        b_gate = load(bs, columns, ranks, WIDTH, RANK, RANK)
        b_up = load(bs + WIDTH * RANK, columns, ranks, WIDTH, RANK, RANK)
        g = tl.dot(narrow_gate, b_gate.T) + load(gate, rows, columns, tokens, WIDTH, WIDTH)
        u = tl.dot(narrow_up, b_up.T) + load(up, rows, columns, tokens, WIDTH, WIDTH)
        h = (g * tl.sigmoid(g) * u).to(b_up.dtype)
        store(hidden, h, rows, columns, tokens, WIDTH)
        product = tl.dot(h, load(a, ranks, columns, RANK, WIDTH, WIDTH).T, product)
    add(next_narrow, product, rows, ranks, tokens, RANK, RANK)


@triton.jit(do_not_specialize=["tokens"])
def _backward(
    gate: Matrix, up: Matrix, narrow: Matrix, bs: Matrix, a: Matrix, of_hidden: Matrix, of_next: Matrix,
    of_gate: Matrix, of_up: Matrix, of_narrow: Matrix, of_factors: Matrix, tokens: tl.tensor,
    WIDTH: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEPS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes some columns, and steps along their rows."""
    columns, ranks = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, RANKS)
    b_gate = load(bs, columns, ranks, WIDTH, RANK, RANK)
    b_up = load(bs + WIDTH * RANK, columns, ranks, WIDTH, RANK, RANK)
    own_a = load(a, ranks, columns, RANK, WIDTH, WIDTH)
    of_b_gate = tl.zeros((COLUMNS, RANKS), tl.float32)
    of_b_up, of_a = tl.zeros_like(of_b_gate), tl.zeros_like(of_b_gate)
    for step in tl.range(STEPS, num_stages=STAGES):
        rows = (tl.program_id(1).to(tl.int64) * STEPS + step) * ROWS + tl.arange(0, ROWS)
        narrow_gate = load(narrow, rows, ranks, tokens, RANK, 2 * RANK)
        narrow_up = load(narrow + RANK, rows, ranks, tokens, RANK, 2 * RANK)
        of_product = load(of_next, rows, ranks, tokens, RANK, RANK)
        g = tl.dot(narrow_gate, b_gate.T) + load(gate, rows, columns, tokens, WIDTH, WIDTH)
        u = tl.dot(narrow_up, b_up.T) + load(up, rows, columns, tokens, WIDTH, WIDTH)
        of_h = tl.dot(of_product, own_a) + load(of_hidden, rows, columns, tokens, WIDTH, WIDTH)
        sigmoid = tl.sigmoid(g)
        silu = g * sigmoid
        h, of_u = (silu * u).to(b_up.dtype), (of_h * silu).to(b_up.dtype)
        of_g = (of_h * u * (sigmoid + silu * (1 - sigmoid))).to(b_up.dtype)
        store(of_gate, of_g, rows, columns, tokens, WIDTH)
        store(of_up, of_u, rows, columns, tokens, WIDTH)
        add(of_narrow, tl.dot(of_g, b_gate), rows, ranks, tokens, RANK, 2 * RANK)
        add(of_narrow + RANK, tl.dot(of_u, b_up), rows, ranks, tokens, RANK, 2 * RANK)
        of_b_gate = tl.dot(of_g.T, narrow_gate, of_b_gate)
        of_b_up = tl.dot(of_u.T, narrow_up, of_b_up)
        of_a = tl.dot(h.T, of_product, of_a)
    add(of_factors, of_b_gate, columns, ranks, WIDTH, RANK, RANK)
    add(of_factors + WIDTH * RANK, of_b_up, columns, ranks, WIDTH, RANK, RANK)
    add(of_factors + 2 * WIDTH * RANK, of_a, columns, ranks, WIDTH, RANK, RANK)
