"""Patterns: which weights are kept or removed together.

A weight is seen as a matrix with a row per output channel. A pattern cuts that matrix into tiles, its units.
"""

import re
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Pattern:
    """`weight`, `row` (of a kernel), `kernel`, `filter`, `column`, a block such as `4x4`, or N:M such as `2:4`."""

    name: str = "weight"

    @property
    def n_of_m(self) -> tuple[int, int] | None:
        """N weights are kept of every M that follow each other along the input channels."""
        found = re.fullmatch(r"(\d+):(\d+)", self.name)
        return (int(found[1]), int(found[2])) if found else None

    def tile(self, shape: torch.Size) -> tuple[int, int]:
        """Return a unit's rows and columns in a weight of this shape."""
        if len(shape) < 2 or self.name == "weight" or self.n_of_m:
            return 1, 1
        block = re.fullmatch(r"(\d+)x(\d+)", self.name)
        if block:
            return min(int(block[1]), shape[0]), min(int(block[2]), shape[1:].numel())
        across = {"row": shape[3:].numel(), "kernel": shape[2:].numel(), "filter": shape[1:].numel(), "column": 1}
        return shape[0] if self.name == "column" else 1, across[self.name]

    def sums(self, tensor: Tensor) -> Tensor:
        """Return the sum over each unit, as a flat tensor. Blocks at the matrix's edges may be smaller."""
        down, across = self.tile(tensor.shape)
        if down == across == 1:
            return tensor.reshape(-1)
        matrix = tensor.reshape(len(tensor), -1)
        matrix = F.pad(matrix, (0, -matrix.shape[1] % across, 0, -len(matrix) % down))
        return matrix.view(len(matrix) // down, down, -1, across).sum((1, 3)).flatten()

    def sizes(self, like: Tensor) -> Tensor:
        """Return the number of weights in each unit."""
        return self.sums(torch.ones((), dtype=torch.long, device=like.device).expand(like.shape))

    def means(self, tensor: Tensor) -> Tensor:
        """Return the mean over each unit."""
        return self.sums(tensor) if self.tile(tensor.shape) == (1, 1) else self.sums(tensor) / self.sizes(tensor)

    def whole_units(self, mask: Tensor) -> Tensor:
        """Return the mask with every unit of which it keeps anything kept whole."""
        return self.spread(self.sums(mask).bool(), mask.shape)

    def spread(self, units: Tensor, shape: torch.Size) -> Tensor:
        """Give each weight the value of its unit."""
        down, across = self.tile(shape)
        if down == across == 1:
            return units.view(shape)
        grid = units.view(-(-shape[0] // down), -1).repeat_interleave(down, 0).repeat_interleave(across, 1)
        return grid[: shape[0], : shape[1:].numel()].reshape(shape)
