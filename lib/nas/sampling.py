"""Drawing the subnets of each training step. The samplers themselves are in train_supernet.py."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from ..genes import Genes
from ..utils import UserError, derive_seed


class Subnets(Protocol):
    """What a sampler draws from: a Space, or the TrainedSubnets of a network's parts."""

    def largest(self) -> Genes:
        """Return the most expensive subnet."""

    def smallest(self) -> Genes:
        """Return the cheapest subnet."""

    def sample(self, rng: random.Random) -> Genes:
        """Draw a subnet at random."""

    def restricted_to_largest(self, widths: float, depths: float) -> "Subnets":
        """Return the largest subnets, which have these shares of the smaller widths and depths."""


Sampler = Callable[[Subnets, random.Random, float], list[Genes]]  # the number is the epochs so far, such as 2.5


@dataclass(frozen=True)
class StepSampler:
    """Calls a sampler with draws that depend only on the seed and the step, so that all ranks get the same subnets."""

    sampler: Sampler
    space: Subnets
    seed: int
    steps_per_epoch: int

    def _draw(self, step: int) -> list[Genes]:
        rng = random.Random(derive_seed(self.seed, "subnets", step))
        return list(self.sampler(self.space, rng, step / self.steps_per_epoch))

    @cached_property
    def count(self) -> int:
        """The number of subnets in a step."""
        return len(self._draw(0))

    def __call__(self, step: int) -> list[Genes]:
        subnets = self._draw(step)
        if len(subnets) != self.count or not subnets:
            raise UserError(
                f"a sampler must return equally many subnets in each step, not {self.count} and {len(subnets)}"
            )
        return subnets
