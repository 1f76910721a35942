"""Training batches of a user's own inputs, which have no labels and may have unlike shapes."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..utils import SavedState, alike_examples, batch_length, generator, rebatch
from .batches import BatchSpec

ZOOM = 0.25  # a crop's side differs from the picture's by up to this share. More would blur what a network sees
WHOLE_SHARE = 0.25  # of the pictures, which are not cropped


def _cropped_and_mirrored(pictures: Tensor, rng: torch.Generator) -> Tensor:
    count = len(pictures)
    sides = 1 + ZOOM * (2 * torch.rand(count, 2, generator=rng) - 1)
    sides = sides.where(torch.rand(count, 1, generator=rng) > WHOLE_SHARE, 1)
    centres = (1 - sides) * (2 * torch.rand(count, 2, generator=rng) - 1)
    sides[:, 0] *= 2 * torch.randint(2, (count,), generator=rng) - 1
    transforms = torch.cat([sides.diag_embed(), centres[..., None]], 2).to(pictures.device)
    grid = F.affine_grid(transforms, list(pictures.shape), align_corners=False)
    return F.grid_sample(pictures, grid, "bicubic", "reflection", align_corners=False)


class ExampleBatches:
    """Each epoch has all the examples in a new order. Pictures that are the only input are cropped and mirrored."""

    def __init__(self, batches: Sequence[object], spec: BatchSpec) -> None:
        self.examples, self.spec = list(rebatch(batches, 1)), spec
        self._length = sum(1 for _ in alike_examples(self.examples, spec.batch_size))
        self.batch_size = round(len(self.examples) / self._length)

    def __len__(self) -> int:
        return self._length

    def epoch(self, epoch: int, start: int = 0) -> Iterator[tuple[Any, Tensor]]:
        """Yield the batches from the `start`-th on, each with labels that mean nothing."""
        rng = generator(self.spec.seed, "examples", epoch)
        shuffled = [self.examples[place] for place in torch.randperm(len(self.examples), generator=rng)]
        groups = list(alike_examples(shuffled, self.spec.batch_size))
        for number in torch.randperm(len(groups), generator=rng)[start:].tolist():
            batch = next(rebatch(groups[number], self.spec.batch_size))
            if isinstance(batch, Tensor) and batch.ndim == 4 and batch.is_floating_point():
                batch = _cropped_and_mirrored(batch, generator(self.spec.seed, "crops", epoch, number))
            yield batch, torch.zeros(batch_length(batch))

    def state_dict(self) -> SavedState:
        return {}

    def load_state_dict(self, state: SavedState) -> None:
        pass
