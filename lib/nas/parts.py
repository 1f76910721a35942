"""The space of a trained network's removable parts: a gene is a width, a number of heads, or whether a block runs.

A subnet keeps each group's most important channels, as in Once-for-All (Cai et al. 2020), and is then refitted to the
original. So such a supernet needs no training. Training adds updates to a few subnets, which those near them borrow.
"""

import copy
import math
import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import pruning
from ..layers import recalibrate, tensor_named
from ..models import Classifier, Cost
from .allocations import LATENCY_TERMS, Allocations
from .candidates import Budget
from .genes import Genes, GeneSpace


class PartSpace(GeneSpace):
    """A `SearchSpace`. Its supernet is the original network, whose weights never change."""

    def __init__(
        self,
        original: Classifier,
        groups: Sequence[pruning.ChannelGroup],
        rankings: Sequence[pruning.Ranking],
        multiple: int | None = None,
        calibration_images: int = 1024,
        updates: Mapping[Genes, dict[str, Tensor]] | None = None,
    ) -> None:
        self.groups, self.rankings, self.multiple = groups, rankings, multiple
        self.updates = dict(updates or {})  # by anchor: what training added to its refitted parameters
        self.calibration_images = calibration_images  # of the refits that the updates were trained from
        self.held_out: Sequence[Tensor] = ()  # images that judge a subnet's refit; with none, some of its own do
        self.chooser = chooser = pruning.WidthChooser(groups, pruning.CostFormula(original, groups), multiple)
        ranges = zip(chooser.narrowest.tolist(), chooser.full.tolist(), chooser.step.tolist(), strict=True)
        super().__init__([group.name for group in groups], [[*range(*own), own[1]] for own in ranges])
        self._blocks = chooser.costs.blocks.tolist()

    def canonical(self, genes: Sequence[int]) -> Genes:
        """What lies in a removed block has its full width."""
        runs, places = [*genes, 1], zip(genes, self.groups, self._blocks, strict=True)
        return tuple(gene if runs[block] or group.kind == "blocks" else group.size for gene, group, block in places)

    def of_shares(self, shares: Sequence[float]) -> Genes:
        """Return the architecture that comes nearest to keeping these shares of the groups."""
        pairs = zip(self.choices, shares, strict=True)
        return self.canonical([min(own, key=lambda width: abs(width - share * own[-1])) for own, share in pairs])

    def sample(self, rng: random.Random) -> Genes:
        """Many independent genes would nearly always add up to the same cost, so they are drawn around a level."""
        level, dropping = rng.uniform(0.2, 1), rng.uniform(0, 0.4)
        blocks = self.chooser.is_block.tolist()
        return self.of_shares([rng.random() > dropping if block else level * rng.uniform(0.4, 1.6) for block in blocks])

    def encode(self, arch: Genes) -> list[int]:
        runs = [*arch, 1]
        return [gene * runs[block] for gene, block in zip(arch, self._blocks, strict=True)]

    def along(self, budget: Budget, start: Genes | None) -> tuple[Allocations, Genes]:
        moves = Allocations(self, budget)
        return moves, moves.greedy(start)

    def run(self, model: nn.Module, images: Tensor, arch: Genes) -> Tensor:
        return model(images, arch=arch)

    def cost(self, arch: Genes) -> Cost:
        """Return an architecture's cost."""
        return Cost(**{key: int(amount) for key, amount in self.chooser.costs(torch.tensor(arch)).items()})

    def cost_formula(self, supernet: Classifier) -> Callable[[Genes], Cost]:
        return cache(self.cost)

    def latency_features(self, arch: Genes) -> list[float]:
        totals = self.chooser.costs.totals(torch.tensor(arch))
        return [1, *(float(totals[key]) for key in LATENCY_TERMS)]

    def kept(self, arch: Genes) -> dict[str, Tensor]:
        """Return, by group name, the mask of the channels that stay."""
        return self.chooser.kept(self.rankings, torch.tensor(arch))

    def build(self, supernet: Classifier, arch: Genes) -> Any:
        return pruning.pack_channels(supernet, self.groups, self.kept(arch)).eval()

    def refitted(self, supernet: Classifier, arch: Genes, calibration: Sequence[Tensor]) -> Any:
        """Return a subnet as `prune.py channels` would make it, with no update. All ranks must call it."""
        if arch == self.largest():
            return copy.deepcopy(supernet).eval()
        return pruning.remove_channels(supernet, self.groups, self.kept(arch), calibration, held_out=self.held_out)

    def extract(self, supernet: Classifier, arch: Genes, calibration: Sequence[Tensor]) -> Classifier:
        subnet = self.refitted(supernet, arch, calibration)
        self.add_updates(subnet, supernet, arch, calibration)
        return subnet

    def _shares(self, arch: Genes) -> dict[Genes, float]:
        """Of the anchors on either side, by nearness in the logarithm of the MACs. The original is one too."""
        anchors = sorted({*self.updates, self.largest()}, key=self.cost)
        own, *places = (math.log(self.cost(other).macs) for other in (arch, *anchors))
        shares = zip(anchors, (float(np.interp(own, places, row)) for row in np.eye(len(anchors))), strict=True)
        return {anchor: share for anchor, share in shares if share and anchor in self.updates}

    def _entries(self, supernet: Classifier, arch: Genes) -> dict[Tensor, dict[int, Tensor]]:
        """By tensor, since two names may share one, and by axis: the mask of the entries that a subnet has."""
        entries: dict[Tensor, dict[int, Tensor]] = defaultdict(dict)
        for (name, axis), stays in pruning.surviving_entries(supernet.net, self.groups, self.kept(arch)).items():
            entries[tensor_named(supernet.net, name)][axis] = stays.cpu()
        return entries

    @torch.no_grad()
    def add_updates(self, subnet: Classifier, supernet: Classifier, arch: Genes, calibration: Sequence[Tensor]) -> None:
        """Add to a refitted subnet the nearest anchors' updates of the weights that it shares with them."""
        if not (shares := self._shares(arch)):
            return
        ours, parameters = self._entries(supernet, arch), dict(subnet.net.named_parameters())
        for anchor, share in shares.items():
            theirs = self._entries(supernet, anchor)
            for name in parameters.keys() & self.updates[anchor].keys():
                whole = supernet.net.get_parameter(name)
                update = _moved(self.updates[anchor][name], theirs[whole], ours[whole])
                parameters[name].add_(update.to(whole.device), alpha=share)
        recalibrate(subnet, calibration)

    def to_json(self) -> dict[str, Any]:
        return {"kind": "parts"} | super().to_json()


def _moved(tensor: Tensor, source: Mapping[int, Tensor], target: Mapping[int, Tensor]) -> Tensor:
    """A tensor of one subnet in the layout of another. Each is given by the mask of its entries along each cut axis."""
    for axis, stays in source.items():
        shape = (*tensor.shape[:axis], len(stays), *tensor.shape[axis + 1 :])
        tensor = tensor.new_zeros(shape).index_copy(axis, stays.nonzero()[:, 0], tensor)
    for axis, stays in target.items():
        tensor = tensor.index_select(axis, stays.nonzero()[:, 0])
    return tensor
