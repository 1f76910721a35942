"""Training a PartSpace: a few subnets along its front, the anchors, take turns to learn from the original.

Each has weights of its own, since each starts from its own refit. The original is the largest subnet, and stays.
"""

import copy
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..genes import Genes, admitted
from ..layers import refresh_statistics
from ..models import Model
from ..training import Batch, Loss
from .parts import PartSpace
from .strategies import Uniform


@dataclass(frozen=True)
class TrainedSubnets:
    """The architectures that a strategy draws from, cheapest first."""

    plans: tuple[Genes, ...]

    def smallest(self) -> Genes:
        """Return the cheapest."""
        return self.plans[0]

    def sample(self, rng: random.Random) -> Genes:
        """Draw one at random."""
        return rng.choice(self.plans)

    def opened(self, widths: float, depths: float) -> "TrainedSubnets":
        """Return the most expensive, and a share of the others."""
        return TrainedSubnets(admitted(self.plans, (widths + depths) / 2))

    def run(self, model: nn.Module, images: Tensor, genes: Genes) -> Tensor:
        """Return the outputs of one of the Anchors."""
        return model(images, genes=genes)


class Anchors(nn.Module):
    """The module that is trained: the refitted subnets of these architectures. All ranks must build it."""

    def __init__(self, space: PartSpace, plans: Sequence[Genes]) -> None:
        super().__init__()
        self.subnets = {plan: space.apply(plan) for plan in plans}
        self.registered = nn.ModuleList(self.subnets.values())
        self._refits = {plan: _weights(subnet) for plan, subnet in self.subnets.items()}

    def updates(self, calibration: Sequence[Tensor]) -> dict[Genes, dict[str, Tensor]]:
        """Return how each subnet's parameters have changed since its refit. Those that have not are left out.

        A subnet that is taken out gets the BatchNorm statistics of unaugmented images. They differ from those of
        training by enough to cost points, so the scales and shifts are first changed to suit them.
        """
        updates = {}
        for plan, trained in self.subnets.items():
            if all(map(torch.equal, _weights(trained).values(), self._refits[plan].values())):
                continue
            refresh_statistics(subnet := copy.deepcopy(trained).eval(), calibration)
            changes = {name: weight - self._refits[plan][name] for name, weight in _weights(subnet).items()}
            updates[plan] = {name: change for name, change in changes.items() if change.any()}
        return updates

    def forward(self, images: Tensor, genes: Genes | None = None) -> Tensor:
        """With no `genes` all of them run, as when the loop renews BatchNorm statistics."""
        return self.subnets[genes](images) if genes else torch.stack([net(images) for net in self.registered]).mean(0)


def _weights(model: Model) -> dict[str, Tensor]:
    return {name: parameter.detach().to("cpu", copy=True) for name, parameter in model.net.named_parameters()}


@dataclass
class EachAnchor:
    """An objective in which each subnet that a strategy draws minimises the strategy's own, with an equal share."""

    strategy: Uniform

    @property
    def passes(self) -> int:
        return len(self.strategy.students(0))

    def __call__(self, model: nn.Module, batch: Batch, step: int) -> Iterator[Loss]:
        for plan in self.strategy.students(step):
            subnet: Any = partial(self.strategy.space.run, model, genes=plan)
            for loss, metrics in self.strategy.objective(subnet, batch, step):
                yield loss / self.passes, {name: value / self.passes for name, value in metrics.items()}
