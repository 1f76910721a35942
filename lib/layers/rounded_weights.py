"""Keeping quantised weights quantised, through later training and refits.

A card's edit `rounded_weights` has the `bits`, `groups` and `symmetric` of each such weight, by its name.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .quantisers import quantise

Roundings = Mapping[str, Mapping[str, Any]]


def _rows_of(net: nn.Module, roundings: Roundings) -> dict[str, tuple[nn.Parameter, int]]:
    """Each weight that is still there, and its number of groups. A weight that lost channels may have fewer."""
    weights = {name: weight for name, weight in net.named_parameters() if name in roundings}
    return {name: (weight, math.gcd(roundings[name]["groups"], weight.numel())) for name, weight in weights.items()}


@torch.no_grad()
def round_weights(net: nn.Module, roundings: Roundings) -> None:
    """Quantise, in place, each of these weights that has more values than its bits allow. Zeros stay zero."""
    for name, (weight, groups) in _rows_of(net, roundings).items():
        bits, symmetric = roundings[name]["bits"], roundings[name]["symmetric"]
        ordered = weight.reshape(groups, -1).sort(1).values
        is_new_value = torch.cat([ordered[:, :1] != 0, (ordered.diff(dim=1) != 0) & (ordered[:, 1:] != 0)], 1)
        if is_new_value.sum(1).max() > 2**bits:
            weight.copy_(quantise(weight, bits, groups, symmetric) * (weight != 0))


class FloatWeights:
    """Trains quantised weights by the straight-through estimator (Bengio et al. 2013).

    The optimiser moves a float copy of each. The network gets the nearest of the values that the weight began with.
    """

    def __init__(self, net: nn.Module, roundings: Roundings) -> None:
        round_weights(net, roundings)
        self.weights: dict[str, nn.Parameter] = {}
        self.levels: dict[str, Tensor] = {}  # [group, level], in rising order
        for name, (weight, groups) in _rows_of(net, roundings).items():
            values = [row.unique() for row in weight.detach().reshape(groups, -1)]
            most = max(map(len, values))
            self.levels[name] = torch.stack([torch.cat([row, row[-1:].expand(most - len(row))]) for row in values])
            self.weights[name] = weight
        self.floats = {name: weight.detach().clone() for name, weight in self.weights.items()}

    @torch.no_grad()
    def before_step(self) -> None:
        """Put the float copies into the network, for the optimiser."""
        for name, weight in self.weights.items():
            weight.copy_(self.floats[name])

    @torch.no_grad()
    def after_step(self) -> None:
        """Keep what the optimiser has made of the floats, and round the network's weights again."""
        for name, weight in self.weights.items():
            self.floats[name].copy_(weight)
            levels = self.levels[name]
            midpoints = (levels[:, :-1] + levels[:, 1:]) / 2
            nearest = torch.searchsorted(midpoints, weight.reshape(len(levels), -1).contiguous())
            weight.copy_(levels.gather(1, nearest).view(weight.shape) * (weight != 0))
