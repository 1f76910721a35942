"""Training a PartSpace: a few subnets along its front, the anchors, take turns to learn from the original.

Each has weights of its own, since each starts from its own refit. The original is the largest subnet, and stays.
"""

import copy
import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..genes import Genes, admitted
from ..layers import refresh_statistics
from ..models import Model
from .parts import PartSpace


@dataclass(frozen=True)
class TrainedSubnets:
    """The anchors' architectures, cheapest first, for a sampler to draw from."""

    plans: tuple[Genes, ...]
    whole: Genes  # the original network, which teaches and does not train

    def largest(self) -> Genes:
        """Return the original network."""
        return self.whole

    def smallest(self) -> Genes:
        """Return the cheapest anchor."""
        return self.plans[0]

    def sample(self, rng: random.Random) -> Genes:
        """Draw an anchor at random."""
        return rng.choice(self.plans)

    def restricted_to_largest(self, widths: float, depths: float) -> "TrainedSubnets":
        """Return the most expensive anchor, and a share of the others."""
        return TrainedSubnets(admitted(self.plans, (widths + depths) / 2), self.whole)


class Anchors(nn.Module):
    """The module that is trained: the refitted subnets of these architectures. All ranks must build it."""

    def __init__(self, space: PartSpace, plans: Sequence[Genes]) -> None:
        super().__init__()
        self.subnets = {plan: space.apply(plan) for plan in plans}
        self.registered = nn.ModuleList(self.subnets.values())  # saved runs have their weights under this name
        self._initial_weights = {plan: _weights(subnet) for plan, subnet in self.subnets.items()}

    def updates(self, calibration: Sequence[Tensor]) -> dict[Genes, dict[str, Tensor]]:
        """Return how each subnet's parameters have changed since its refit. Those that have not are left out.

        A subnet that is taken out gets the BatchNorm statistics of unaugmented images. They differ from those of
        training by enough to cost points, so the scales and shifts are first changed to suit them.
        """
        updates = {}
        for plan, trained in self.subnets.items():
            if all(map(torch.equal, _weights(trained).values(), self._initial_weights[plan].values())):
                continue
            subnet = copy.deepcopy(trained).eval()
            refresh_statistics(subnet, calibration)
            changes = {name: weight - self._initial_weights[plan][name] for name, weight in _weights(subnet).items()}
            updates[plan] = {name: change for name, change in changes.items() if change.any()}
        return updates

    def forward(self, images: Tensor, genes: Genes | None = None) -> Tensor:
        """With no `genes` all of them run, as when the loop renews BatchNorm statistics."""
        return self.subnets[genes](images) if genes else torch.stack([net(images) for net in self.registered]).mean(0)


def _weights(model: Model) -> dict[str, Tensor]:
    return {name: parameter.detach().to("cpu", copy=True) for name, parameter in model.net.named_parameters()}
