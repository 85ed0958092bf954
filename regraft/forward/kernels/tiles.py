"""Reads and writes tiles of a row-major matrix, which may reach over its edges."""

from typing import TypeAlias

import triton
import triton.language as tl

_NARROWEST_DOT = 16

Matrix: TypeAlias = tl.tensor
"""The address of its first element."""
Tile: TypeAlias = tl.tensor


def tile_width(columns: int) -> int:
    return max(_NARROWEST_DOT, int(triton.next_power_of_2(columns)))


@triton.jit
def _places(rows: Tile, columns: Tile, height: int, width: int, stride: int) -> tuple[Tile, Tile]:
    """A tile's offsets in a matrix, and which of them lie inside it."""
    return rows[:, None] * stride + columns[None, :], (rows[:, None] < height) & (columns[None, :] < width)


@triton.jit
def load(matrix: Matrix, rows: Tile, columns: Tile, height: int, width: int, stride: int) -> Tile:
    offsets, is_inside = _places(rows, columns, height, width, stride)
    return tl.load(matrix + offsets, is_inside, other=0.0)


@triton.jit
def store(matrix: Matrix, tile: Tile, rows: Tile, columns: Tile, height: int, width: int) -> None:
    offsets, is_inside = _places(rows, columns, height, width, width)
    tl.store(matrix + offsets, tile, is_inside)


@triton.jit
def add(matrix: Matrix, tile: Tile, rows: Tile, columns: Tile, height: int, width: int, stride: int) -> None:
    offsets, is_inside = _places(rows, columns, height, width, stride)
    tl.atomic_add(matrix + offsets, tile, is_inside, sem="relaxed")
