"""Objectives that train a supernet. A step's subnets depend on the seed and the step, so all ranks draw the same.

Sandwich with in-place distillation: Yu and Huang (2019). Uniform: Guo et al. (2020). Progressive: Cai et al. (2020).

A block that a step skips has no gradient, and the optimiser leaves it alone. The unused slices of a block that does
run have zero gradient: they decay and coast on their momentum.
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from torch import Tensor, nn

from ..genes import Genes
from ..training import Batch, Loss, Objective
from ..utils import UserError, derive_seed
from .space import Space


class Subnets(Protocol):
    """What a strategy draws its subnets from: a Space, or TrainedSubnets."""

    def smallest(self) -> Genes: ...
    def sample(self, rng: random.Random) -> Genes: ...
    def opened(self, widths: float, depths: float) -> "Subnets": ...
    def run(self, model: nn.Module, images: Tensor, genes: Genes) -> Tensor: ...


@dataclass
class Uniform:
    """One random subnet a step minimises the task's `objective`."""

    space: Subnets
    objective: Objective
    seed: int = 0

    @property
    def passes(self) -> int:
        return 1

    def space_at(self, step: int) -> Subnets:
        """Return the space that a step's subnet is drawn from."""
        return self.space

    def students(self, step: int) -> list[Genes]:
        """Return the one subnet that a step trains."""
        return [self.space_at(step).sample(random.Random(derive_seed(self.seed, "subnets", step)))]

    def __call__(self, model: nn.Module, batch: Batch, step: int) -> Iterator[Loss]:
        subnet: Any = partial(self.space.run, model, genes=self.students(step)[0])
        return self.objective(subnet, batch, step)


@dataclass
class Sandwich(Uniform):
    """The largest subnet minimises the `objective`. Some random subnets and the smallest learn its outputs."""

    random_subnets: int = 1

    @property
    def passes(self) -> int:
        return 2 + self.random_subnets

    def students(self, step: int) -> list[Genes]:
        """Return the subnets that a step trains, apart from the largest."""
        rng = random.Random(derive_seed(self.seed, "subnets", step))
        return [*(self.space.sample(rng) for _ in range(self.random_subnets)), self.space.smallest()]

    def __call__(self, model: nn.Module, batch: Batch, step: int) -> Iterator[Loss]:
        space, students, taught = self.space, self.students(step), []
        assert isinstance(space, Space)

        def largest(images: Tensor) -> Tensor:
            outputs = space.run(model, images, space.largest())
            taught.append(outputs.detach())
            return outputs

        yield from self.objective(largest, batch, step)  # type: ignore[arg-type]
        for genes in students:
            loss = space.supernet.distillation_loss(space.run(model, batch[0], genes), taught[0], temperature=1.0)
            yield loss, {"distill_loss": loss / len(students)}


def _share(step: int, start: float, end: float) -> float:
    return 1.0 if step >= end else max(0.0, (step - start) / max(end - start, 1e-9))


@dataclass
class Progressive(Uniform):
    """Uniform over a growing space. Smaller widths open one by one between the first two steps of `opening`, and
    smaller depths between the last two."""

    opening: tuple[float, ...] = (0, 0, 0)

    def __post_init__(self) -> None:
        if len(self.opening) != 3 or list(self.opening) != sorted(self.opening):
            raise UserError("--opening-epochs needs three rising epochs: scales start, depths start, all is open")

    def space_at(self, step: int) -> Subnets:
        start, middle, end = self.opening
        return self.space.opened(_share(step, start, middle), _share(step, middle, end))
