"""The space of a trained network's removable parts: a gene is a width, a number of heads, or whether a block runs.

A subnet keeps each group's most important channels, as in Once-for-All (Cai et al. 2020), and is then refitted to the
original. So such a supernet needs no training. Training adds updates to a few subnets, which those near them borrow.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import pruning
from ..checkpoint import fingerprint
from ..data import Split
from ..genes import Genes
from ..layers import recalibrate, refresh_statistics, tensor_named, weights_of
from ..models import Model, Predictor
from ..profiling import Budget
from ..tasks import PictureTask
from ..utils import Progress, log, rebatch, silence, true_float32
from .allocations import Allocations
from .candidates import Score
from .fitness import Divergence
from .space import Scorer, Space

ROUGH_IMAGES = 256  # at most, for a candidate's refit
JUDGED_IMAGES = 2048  # of the validation split, on which a winner must beat the greedy plan
FEW_IMAGES = 200


class PartSpace(pruning.Parts, Space):
    """Its supernet is the original network, whose weights never change."""

    def __init__(
        self,
        original: Predictor,
        groups: Sequence[pruning.ChannelGroup],
        rankings: Sequence[pruning.Ranking],
        multiple: int | None = None,
        calibration_images: int = 1024,
        updates: Mapping[Genes, dict[str, Tensor]] | None = None,
    ) -> None:
        pruning.Parts.__init__(self, original, groups, multiple, rankings=rankings)
        Space.__init__(self, original, dict(zip(self.names, self.choices, strict=True)))
        self.updates = dict(updates or {})  # by anchor: what training added to its refitted parameters
        self.calibration_images = calibration_images  # of the refits that the updates were trained from

    def note(self) -> dict[str, Any]:
        parts = {"groups": [*map(vars, self.groups)], "rankings": [*map(vars, self.rankings)]}
        return parts | {
            "multiple": self.multiple,
            "calibration_images": self.calibration_images,
            "updates": self.updates,
        }

    @classmethod
    def from_note(cls, supernet: Predictor, note: Any) -> "PartSpace":
        groups = [pruning.ChannelGroup(**fields) for fields in note["groups"]]
        rankings = [pruning.Ranking(**fields) for fields in note["rankings"]]
        return cls(supernet, **note | {"groups": groups, "rankings": rankings})

    def digest(self) -> str:
        return super().digest() + "".join(fingerprint(nn.ParameterList(own.values())) for own in self.updates.values())

    def defaults(self) -> dict[str, Any]:
        search = {"population": 8, "children": 4, "generations": 14, "fitness_images": 512}
        return search | {"calibration_images": self.calibration_images}

    def calibrate(self, task: PictureTask, images: int) -> None:
        self.examples = task.examples(images)

    def extract(self, genes: Genes) -> Model:
        subnet = self.apply(genes, self.examples)
        self._add_updates(subnet, genes, self.examples.calibration)
        return subnet

    @torch.no_grad()
    @true_float32()
    def scorer(self, task: PictureTask, val: Split) -> Scorer:
        """The score is the Divergence after a rough refit, for which the original runs only once."""
        if len(task.held_out_images()) < FEW_IMAGES:
            log("so few images may mislead the search; train_supernet.py --val-fraction holds out more")
        original, divergence = self.supernet, Divergence(task, self.supernet, val)
        few = list(rebatch([next(rebatch(self.examples.calibration, ROUGH_IMAGES))], 64))
        names = [name for name, weight in weights_of(original.net).items() if weight.requires_grad]
        refit = pruning.Refit(original, original, names, {}, None, few, pruning.ROUGH)
        batch = next(rebatch(few, refit.examples_in_a_pass(few)))
        refit.record_original(batch)

        @torch.no_grad()
        @true_float32()
        def score(genes: Genes) -> Score:
            subnet = self.build(genes)
            if genes != self.largest():
                outputs = pruning.surviving_outputs(original, self.groups, self.kept(genes))
                with silence():
                    refit.for_copy(subnet, outputs).fit_model(batch, Progress(len(names)))
                if self.updates:
                    refresh_statistics(subnet, few[:2])
                    self._add_updates(subnet, genes, few)
            return divergence(subnet)

        return lambda networks: [*map(score, networks)]

    def judge(self, task: PictureTask) -> Callable[[Model], Score]:
        return Divergence(task, self.supernet, task.held_out_images().sample(JUDGED_IMAGES))

    def fit_to(self, budget: Budget) -> None:
        """All candidates spend the budget, so a formula of latency that is a little low would put them all over it."""
        if budget.latency:
            budget.latency.aim(lambda: self.greedy(budget))

    def along(self, budget: Budget, start: Genes | None) -> tuple[Allocations, Genes]:
        return Allocations(self, budget), self.greedy(budget, start)

    def anchors(self) -> list[Genes]:
        return list(self.updates)

    def _shares(self, genes: Genes) -> dict[Genes, float]:
        """Of the anchors on either side, by nearness in the logarithm of the MACs. The original is one too."""
        anchors = sorted({*self.updates, self.largest()}, key=self.cost)
        own, *places = (math.log(self.cost(other).macs) for other in (genes, *anchors))
        shares = zip(anchors, (float(np.interp(own, places, row)) for row in np.eye(len(anchors))), strict=True)
        return {anchor: share for anchor, share in shares if share and anchor in self.updates}

    def _entries(self, genes: Genes) -> dict[Tensor, dict[int, Tensor]]:
        """By tensor, since two names may share one, and by axis: the mask of the entries that a subnet has."""
        entries: dict[Tensor, dict[int, Tensor]] = defaultdict(dict)
        for (name, axis), stays in pruning.surviving_entries(self.supernet.net, self.groups, self.kept(genes)).items():
            entries[tensor_named(self.supernet.net, name)][axis] = stays.cpu()
        return entries

    @torch.no_grad()
    def _add_updates(self, subnet: Model, genes: Genes, calibration: Sequence[Tensor]) -> None:
        """Add to a refitted subnet the nearest anchors' updates of the weights that it shares with them."""
        if not (shares := self._shares(genes)):
            return
        ours, parameters = self._entries(genes), dict(subnet.net.named_parameters())
        for anchor, share in shares.items():
            theirs = self._entries(anchor)
            for name in parameters.keys() & self.updates[anchor].keys():
                whole = self.supernet.net.get_parameter(name)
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
