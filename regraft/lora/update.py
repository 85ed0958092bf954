"""One module's low-rank update, and the arithmetic on it. Only `dense` and `principal` touch a full matrix."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from regraft.records import digest


@dataclass(frozen=True)
class Update:
    """`scale * up @ down`. The shapes are the same for Conv1D and embedding tables, whose weights are transposed."""

    down: Tensor
    """PEFT's A, as [rank, inputs]."""
    up: Tensor
    """PEFT's B, as [outputs, rank]."""
    scale: float
    is_for_a_table: bool = False

    @property
    def rank(self) -> int:
        return self.down.shape[0]

    @property
    def shape(self) -> tuple[int, int]:
        return self.up.shape[0], self.down.shape[1]

    def dense(self) -> Tensor:
        return self.scale * self.up @ self.down

    def to(self, device: torch.device) -> "Update":
        return replace(self, down=self.down.to(device), up=self.up.to(device))

    def times(self, weight: float) -> "Update":
        return replace(self, up=self.up * weight)

    def at_scale(self, scale: float) -> "Update":
        """The same matrix."""
        return replace(self.times(self.scale / scale), scale=scale)

    def part(self, start: int, stop: int | None = None) -> "Update":
        return replace(self, down=self.down[start:stop], up=self.up[:, start:stop])

    def singular_values(self) -> Tensor:
        return self._svd()[1]

    def resized(self, rank: int, random: torch.Generator) -> "Update":
        """The same matrix if the rank allows, and otherwise the nearest one."""
        smaller = self._truncated(rank) if rank < self.rank else self
        return joined([smaller, blank(self.shape, rank - smaller.rank, random)], self.scale)._revived(random)

    def _revived(self, random: torch.Generator) -> "Update":
        """Other tools pad with zeros in both factors, where neither would ever get a gradient."""
        is_alive = self.down.any(dim=1) | self.up.any(dim=0)
        return replace(self, down=torch.where(is_alive[:, None], self.down, blank(self.shape, self.rank, random).down))

    def _truncated(self, rank: int) -> "Update":
        # A gets the unit vectors, so that a direction whose singular value is 0 can still learn.
        left, values, right = self._svd()
        return replace(self, down=right[:rank].float(), up=(left * values / self.scale)[:, :rank].float())

    def _svd(self) -> tuple[Tensor, Tensor, Tensor]:
        """Orthonormal bases of both factors leave a core of rank by rank, which has the product's singular values."""
        (of_up, up), (of_down, down) = torch.linalg.qr(self.up.double()), torch.linalg.qr(self.down.double().T)
        left, values, right = torch.linalg.svd(self.scale * up @ down.T, full_matrices=False)
        return of_up @ left, values, right @ of_down.T


def seeded(*parts: object) -> torch.Generator:
    return torch.Generator().manual_seed(int(digest(*parts)[:15], 16))


def blank(shape: tuple[int, int], rank: int, random: torch.Generator) -> Update:
    """Zero, and able to learn: A is drawn as PEFT draws it."""
    outputs, inputs = shape
    down = (2 * torch.rand(rank, inputs, generator=random) - 1) / math.sqrt(inputs)
    return Update(down, torch.zeros(outputs, rank), 1.0)


def joined(updates: Sequence[Update], scale: float) -> Update:
    """Their exact sum, with their directions one after another."""
    down = torch.cat([update.down for update in updates])
    up = torch.cat([update.at_scale(scale).up for update in updates], dim=1)
    return replace(updates[0], down=down, up=up, scale=scale)


def principal(matrix: Tensor, rank: int, scale: float) -> Update:
    """The nearest matrix of at most this rank, in two factors of equal size."""
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    sizes = (values[:rank] / scale).sqrt()
    return Update((sizes[:, None] * right[:rank]).cpu(), (left[:, :rank] * sizes).cpu(), scale)
