"""The space of the resnet_nas networks that are remapped from one, which may be deeper or wider than that one.

Two genes follow those of the architecture: how many stages are kept, and the size of the input.
"""

import copy
import random
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..genes import Genes
from ..layers import Tail, recalibrate, weights_of
from ..models import (
    Arch,
    Cost,
    Model,
    Predictor,
    ResNetChoices,
    ResNetNAS,
    arch_to_json,
    build,
    load_tensors,
    remap,
    resized,
    set_layout,
    without_tail,
)
from ..nas import ResNetSpace, Space
from ..profiling import Budget
from ..pruning import refit, smaller_models
from ..utils import JsonObject, UserError, leading, seed_torch

GRID_MUTATION_SHARE = 0.4  # of the mutations change the tail or the input's size
REFIT_IMAGES = 128


def _net_of(model: Model) -> ResNetNAS:
    assert isinstance(model.net, ResNetNAS)
    return model.net


def _sorted_by_importance(model: Predictor) -> Predictor:
    """The same function, so that a narrower block keeps the leading channels."""
    model = copy.deepcopy(model)
    load_tensors(model.net, remap(model.net.state_dict(), _net_of(model), "all")[0])
    return model


class RemappedSpace(Space):
    """Its supernet is the start. If that is no supernet of shared weights, each network that is cut is refitted to it.

    `levers` may have `tail` and `resolution`. The depths, widths and kernels always vary.
    """

    def __init__(
        self, start: Predictor, choices: ResNetChoices, has_shared_weights: bool, levers: Collection[str], seed: int = 0
    ) -> None:
        self.resnets, self.has_shared_weights, self.seed = ResNetSpace(start, choices), has_shared_weights, seed
        stages, size = len(choices.depths), start.card.image_size
        grid_genes = {
            "stages": range(1 if "tail" in levers else stages, stages + 1),
            "image_size": [*(smaller_models(start) if "resolution" in levers else ()), size],
        }
        super().__init__(start, {**dict(zip(self.resnets.names, self.resnets.choices, strict=True)), **grid_genes})
        self._whole_grid = stages, size
        self._source = start if has_shared_weights else _sorted_by_importance(start)
        # The stages of a tail that is cut off have these blocks, for the case that a mutation brings them back.
        self._usual_arch = self.resnets.arch_of(self.resnets.supernet_genes() or self.resnets.smallest())

    # Genes.

    def _genes_of(self, arch: Arch, stages: int, size: int) -> Genes:
        return *self.resnets.genes_of(arch[:stages] + self._usual_arch[stages:]), stages, size

    def canonical(self, genes: Sequence[int]) -> Genes:
        return self._genes_of(self.resnets.arch_of(genes), *genes[-2:])

    def start_genes(self) -> Genes | None:
        genes = self.resnets.supernet_genes()
        return genes and genes + self._whole_grid

    def sample(self, rng: random.Random) -> Genes:
        genes = self.resnets.sample(rng)
        grid = (rng.choice(values) if len(values) > 1 else values[0] for values in self.choices[-2:])
        return self.canonical((*genes, *grid))

    def _grid_neighbours(self, genes: Genes) -> list[Genes]:
        """Those with one stage more or fewer, or with the next size of the input."""
        found = []
        for place in (len(genes) - 2, len(genes) - 1):
            values = self.choices[place]
            index = values.index(genes[place])
            next_values = (*values[max(0, index - 1) : index], *values[index + 1 : index + 2])
            found += [self.canonical((*genes[:place], value, *genes[place + 1 :])) for value in next_values]
        return found

    def neighbours(self, genes: Genes) -> list[Genes]:
        changed = dict.fromkeys(self.canonical(other + genes[-2:]) for other in self.resnets.neighbours(genes[:-2]))
        return [other for other in changed if other != genes] + self._grid_neighbours(genes)

    def mutate(self, genes: Genes, rng: random.Random) -> Genes:
        grid_neighbours = self._grid_neighbours(genes)
        if grid_neighbours and rng.random() < GRID_MUTATION_SHARE:
            return rng.choice(grid_neighbours)
        return self.canonical(self.resnets.mutate(genes[:-2], rng) + genes[-2:])

    def crossover(self, first: Genes, second: Genes, rng: random.Random) -> Genes:
        """The child has the first parent's input and first blocks, and the second parent's last blocks and tail."""
        return self.canonical((*self.resnets.crossover(first[:-2], second[:-2], rng), second[-2], first[-1]))

    def encode(self, genes: Genes) -> list[int]:
        """The tail counts for as much as half of all other genes, and so does the size."""
        codes = self.resnets.encode(genes[:-2])
        return [*codes, *genes[-2:] * (len(codes) // 2)]

    def to_list(self, genes: Genes) -> list[object]:
        """The stages that are kept, and then any other size of the input than the start's."""
        stages, size = genes[-2:]
        listed = self.resnets.to_list(genes[:-2])[:stages]
        return listed if genes[-2:] == self._whole_grid else [*listed, {"image_size": size}]

    describe = to_list

    def from_list(self, listed: list[Any]) -> Genes:
        return self.read(listed, "a search's record")

    def read(self, document: object, source: str) -> Genes:
        if not (isinstance(document, list) and document and isinstance(document[-1], dict)):
            return self.resnets.read(document, source) + self._whole_grid
        *kept, last = document
        if len(kept) not in self.choices[-2] or last.get("image_size") not in self.choices[-1]:
            raise UserError(f"{source} is not in the space that is searched; check its stages and its image_size")
        stages = [*kept, *arch_to_json(self._usual_arch)[len(kept) :]]
        return *self.resnets.read(stages, source), len(kept), last["image_size"]

    def to_json(self) -> JsonObject:
        return self.resnets.to_json()

    # Costs and controls.

    def cost(self, genes: Genes) -> Cost:
        stages, size = genes[-2:]
        return self.resnets.arch_cost(self.resnets.arch_of(genes)[:stages], size)

    def start_cost(self) -> Cost:
        return self.resnets.start_cost()

    def latency_features(self, genes: Genes) -> list[float]:
        """Return a constant, the MACs, the number of blocks, and the number of values inside the blocks."""
        stages, size = genes[-2:]
        arch = self.resnets.arch_of(genes)[:stages]
        return [1, self.cost(genes).macs, sum(map(len, arch)), size**2 * self.resnets.inner_values(arch)]

    def _ladder(self, lever: str) -> Iterator[Genes]:
        """Ever cheaper networks that differ from the start in one lever."""
        arch, ranges, (stages, size) = self._usual_arch, self.resnets.ranges, self._whole_grid
        if lever == "resolution":
            yield from (self._genes_of(arch, stages, smaller) for smaller in reversed(self.choices[-1][:-1]))
        elif lever == "tail":
            for kept in reversed(self.choices[-2][:-1]):
                for depth in range(len(arch[kept - 1]), ranges.depths[kept - 1][0] - 1, -1):
                    yield self._genes_of((*arch[: kept - 1], arch[kept - 1][:depth]), kept, size)
        elif lever == "channels":
            for most in reversed(ranges.scales):
                narrow = (tuple(block._replace(scale=min(most, block.scale)) for block in blocks) for blocks in arch)
                yield self._genes_of(tuple(narrow), stages, size)
        else:
            while any(spare := [len(blocks) - fewest for blocks, (fewest, _) in zip(arch, ranges.depths, strict=True)]):
                deepest = spare.index(max(spare))
                arch = (*arch[:deepest], arch[deepest][:-1], *arch[deepest + 1 :])
                yield self._genes_of(arch, stages, size)

    def baselines(self, budget: Budget) -> dict[str, Genes]:
        def is_within(genes: Genes) -> bool:
            return not budget.excess(self.cost(genes), genes)

        start = self.start_genes()
        if start is None or is_within(start):
            return {}
        levers = ("resolution", "tail", "channels", "blocks")
        found = {lever: next(filter(is_within, self._ladder(lever)), None) for lever in levers}
        return {lever: genes for lever, genes in found.items() if genes is not None}

    def search_space_and_starts(self, budget: Budget, start: Genes | None) -> tuple["RemappedSpace", list[Genes]]:
        """A supernet's first population is random. Another start's has the start itself, and each single lever."""
        if self.has_shared_weights:
            return self, [] if start is None else [start]
        starts = [start or self.start_genes(), *self.baselines(budget).values()]
        return self, [genes for genes in starts if genes is not None]

    # Networks.

    def _remapped(self, genes: Genes) -> tuple[Predictor, bool]:
        """The network with its tail, at its size, and whether any of the source's weights were cut."""
        card, device = self._source.card, self._source.mean.device
        with torch.random.fork_rng(devices=[]):
            seed_torch(torch.device("cpu"), self.seed, "weights")
            model = build(replace(card, options=card.options | {"arch": self.resnets.to_list(genes[:-2])})).to(device)
        tensors, is_cut = remap(self._source.net.state_dict(), _net_of(model), "none")
        load_tensors(model.net, tensors)
        set_layout(model, self._source.channels_last)
        return self._at_size(model.eval(), genes), is_cut

    def _at_size(self, model: Predictor, genes: Genes) -> Predictor:
        return model if genes[-1] == model.card.image_size else resized(model, genes[-1])

    def _tail(self, genes: Genes) -> Tail | None:
        arch, stages = self.resnets.arch_of(genes), genes[-2]
        later = [f"layer{stage + 1}" for stage in range(stages, len(arch))]
        return Tail(f"layer{stages}.{len(arch[stages - 1]) - 1}", [*later, "embedding", "fc"]) if later else None

    def _without_tail(self, model: Predictor, genes: Genes) -> Predictor:
        tail = self._tail(genes)
        return without_tail(model, tail) if tail else model

    def build(self, genes: Genes) -> Predictor:
        return self._without_tail(self._remapped(genes)[0], genes)

    def _refit(self, model: Predictor, genes: Genes) -> None:
        """Fit each layer to the source's layer of its name, unless it has grown outputs which that layer lacks."""
        original, tail = self._at_size(self._source, genes), self._tail(genes)
        original_widths = {name: len(weight) for name, weight in weights_of(original.net).items()}
        kept_outputs = {
            name: torch.arange(original_widths[name]) < len(weight)
            for name, weight in weights_of(model.net).items()
            if len(weight) <= original_widths.get(name, 0)
            and name.startswith("layer")
            and not (tail and tail.holds(name))
        }
        batches = [*map(model.sized, leading(self.examples.calibration, REFIT_IMAGES))]
        refit(model, original, batches, kept_outputs, kept_outputs)

    def extract(self, genes: Genes) -> Predictor:
        model, is_cut = self._remapped(genes)
        if self.has_shared_weights:
            recalibrate(model, self.examples.calibration)
        elif is_cut:
            self._refit(model, genes)
        return self._without_tail(model, genes)

    # Rounds with source data.

    def with_supernet(self, supernet: Predictor) -> "RemappedSpace":
        """The other supernet may differ only in its head."""
        space = copy.copy(self)
        space.supernet = supernet
        space._source = supernet if self.has_shared_weights else _sorted_by_importance(supernet)
        return space

    def uncut(self, genes: Genes) -> Genes:
        """Return the network with the same blocks, but with its tail and the start's input."""
        return genes[:-2] + self._whole_grid

    def after_learning(self, genes: Genes, network: Model) -> "RemappedSpace":
        """Return the space whose networks are remapped from this `uncut` one."""
        assert isinstance(network, Predictor)
        space = copy.copy(self)
        space.has_shared_weights, space._source = False, _sorted_by_importance(network)
        return space
