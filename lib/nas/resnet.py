"""The space of a resnet_nas. A stage's genes are its depth, then each block's places among the scales and kernels."""

import copy
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ..data import Split
from ..genes import Genes, admitted
from ..models import (
    Arch,
    Block,
    Cost,
    Predictor,
    ResNetChoices,
    ResNetNAS,
    arch_from_json,
    arch_to_json,
    cost,
    space_from_json,
)
from ..tasks import PictureTask
from ..utils import JsonObject, UserError
from .candidates import Score
from .inherit import InheritedAccuracy
from .space import Scorer, Space

GENES_PER_BLOCK = len(Block._fields)


class ResNetSpace(Space):
    """Its supernet is a resnet_nas of these choices' stem and planes. Only their largest gives subnets weights."""

    candidates_per_save = 64

    def __init__(self, supernet: Predictor, choices: ResNetChoices) -> None:
        genes: dict[str, range] = {}
        for stage, (fewest, most) in enumerate(choices.depths, 1):
            genes[f"layer{stage}"] = range(fewest, most + 1)
            for block in range(most):
                for name, values in zip(Block._fields, choices.of_block, strict=True):
                    genes[f"layer{stage}.{block}.{name}"] = range(len(values))
        super().__init__(supernet, genes)
        self.ranges = self.sampled_ranges = choices  # `sample` draws from the second
        self.skips_parameters = any(fewest < most for fewest, most in choices.depths)

    def arch_of(self, genes: Sequence[int]) -> Arch:
        """Return the architecture of these genes."""
        stages, start = [], 0
        for _, most in self.ranges.depths:
            block_offsets = range(start + 1, start + 1 + GENES_PER_BLOCK * genes[start], GENES_PER_BLOCK)
            places = (
                zip(self.ranges.of_block, genes[first : first + GENES_PER_BLOCK], strict=True)
                for first in block_offsets
            )
            stages.append(tuple(Block(*(values[place] for values, place in block_places)) for block_places in places))
            start += 1 + GENES_PER_BLOCK * most
        return tuple(stages)

    def genes_of(self, arch: Arch, index_base: int = 0) -> Genes:
        """Undo `arch_of`. The genes of absent blocks are 0, and those of the others count from `index_base`."""
        genes: list[int] = []
        for blocks, (_, most) in zip(arch, self.ranges.depths, strict=True):
            genes.append(len(blocks))
            for block in blocks:
                genes += [
                    index_base + values.index(value) for value, values in zip(block, self.ranges.of_block, strict=True)
                ]
            genes += [0] * GENES_PER_BLOCK * (most - len(blocks))
        return tuple(genes)

    def supernet_genes(self) -> Genes | None:
        """Return the genes of the supernet's own architecture, if that is in the space."""
        return self.genes_of(self._net.arch) if self._net.arch in self.ranges else None

    def canonical(self, genes: Sequence[int]) -> Genes:
        return self.genes_of(self.arch_of(genes))

    def encode(self, genes: Genes) -> list[int]:
        counted_from_one = self.genes_of(self.arch_of(genes), index_base=1)
        return [gene for name, gene in zip(self.names, counted_from_one, strict=True) if "." in name]

    def sample(self, rng: random.Random) -> Genes:
        ranges = self.sampled_ranges
        depths = (rng.randint(*limits) for limits in ranges.depths)  # each is drawn just before its stage's blocks
        return self.genes_of(
            tuple(tuple(Block(*map(rng.choice, ranges.of_block)) for _ in range(depth)) for depth in depths)
        )

    def restricted_to_largest(self, widths: float, depths: float) -> "ResNetSpace":
        """Kernels always vary."""
        space = copy.copy(self)
        open_depths = tuple((admitted(range(low, high + 1), depths)[0], high) for low, high in self.ranges.depths)
        space.sampled_ranges = replace(self.ranges, scales=admitted(self.ranges.scales, widths), depths=open_depths)
        return space

    def _variants(self, arch: Arch) -> Iterator[Arch]:
        """Yield every architecture with one gene changed, or with one stage a block shorter or longer."""
        smallest_block = Block(*(values[0] for values in self.ranges.of_block))
        for stage, (blocks, (fewest, most)) in enumerate(zip(arch, self.ranges.depths, strict=True)):
            variants = [blocks[:-1]] if len(blocks) > fewest else []
            if len(blocks) < most:
                variants += [(*blocks, block) for block in dict.fromkeys((smallest_block, blocks[-1]))]
            for index, block in enumerate(blocks):
                for name, values in zip(Block._fields, self.ranges.of_block, strict=True):
                    changed = (block._replace(**{name: value}) for value in values)
                    variants += [(*blocks[:index], new, *blocks[index + 1 :]) for new in changed if new != block]
            yield from ((*arch[:stage], variant, *arch[stage + 1 :]) for variant in variants)

    def neighbours(self, genes: Genes) -> list[Genes]:
        return [*map(self.genes_of, self._variants(self.arch_of(genes)))]

    def mutate(self, genes: Genes, rng: random.Random) -> Genes:
        arch = self.arch_of(genes)
        return self.genes_of(rng.choice([*self._variants(arch)] or [arch]))

    def crossover(self, first: Genes, second: Genes, rng: random.Random) -> Genes:
        """Return the first parent's blocks up to a random cut, and the second's from there on."""
        ours, theirs = self.arch_of(first), self.arch_of(second)
        stage, index = rng.choice([(stage, index) for stage, blocks in enumerate(ours) for index in range(len(blocks))])
        return self.genes_of(
            (*ours[:stage], ours[stage][: index + 1] + theirs[stage][index + 1 :], *theirs[stage + 1 :])
        )

    def to_list(self, genes: Genes) -> list[object]:
        return arch_to_json(self.arch_of(genes))

    describe = to_list

    def from_list(self, listed: list[Any]) -> Genes:
        return self.read(listed, "a search's record")

    def read(self, document: object, source: str) -> Genes:
        arch = arch_from_json(document, source)
        if arch not in self.ranges:
            raise UserError(f"{source} is not in the space that is searched; check its depths, scales and kernels")
        return self.genes_of(arch)

    def to_json(self) -> JsonObject:
        return self.ranges.to_json()

    @classmethod
    def from_note(cls, supernet: Predictor, note: object) -> "ResNetSpace":
        return cls(supernet, space_from_json(note))

    @property
    def _net(self) -> ResNetNAS:
        assert isinstance(self.supernet.net, ResNetNAS)
        return self.supernet.net

    def arch_cost(self, arch: Arch, image_size: int) -> Cost:
        """Return the cost of any architecture. One that lacks the last stages has the plain head of a cut tail."""
        card, skeleton = self.supernet.card, self._net.skeleton
        if len(arch) < len(skeleton.planes):
            shorter = replace(skeleton, planes=skeleton.planes[: len(arch)])
            return cost(arch, shorter, card.channels, image_size, len(card.classes))
        head = card.output_count, card.options.get("emb_size", 0), self._net.fc.bias is not None
        return cost(arch, skeleton, card.channels, image_size, *head)

    def cost(self, genes: Genes) -> Cost:
        return self.arch_cost(self.arch_of(genes), self.supernet.card.image_size)

    def start_cost(self) -> Cost:
        return self.arch_cost(self._net.arch, self.supernet.card.image_size)

    def inner_values(self, arch: Arch) -> float:
        """Return a number that is proportional to the count of the values inside the blocks."""
        planes = self.ranges.skeleton.planes
        return sum(block.width(planes[stage]) / 4**stage for stage, blocks in enumerate(arch) for block in blocks)

    def latency_features(self, genes: Genes) -> list[float]:
        """Return a constant, the MACs, each stage's depth, and the number of values inside the blocks."""
        arch = self.arch_of(genes)
        return [1, cost(arch, self.ranges.skeleton, 1, 256, 1).macs, *map(len, arch), self.inner_values(arch)]

    def build(self, genes: Genes) -> Predictor:
        return self.sliced(arch=self.to_list(genes))

    def run(self, model: nn.Module, images: Tensor, genes: Genes) -> Tensor:
        return model(images, arch=self.arch_of(genes))

    def scorer(self, task: PictureTask, val: Split) -> Scorer:
        if self.supernet.card.own_task or self.supernet.card.one_output:
            return super().scorer(task, val)
        inherited_accuracy = InheritedAccuracy(self.supernet, self.examples.calibration, val, task.spec.eval_batch_size)
        return lambda networks: [Score(top1) for top1 in inherited_accuracy([*map(self.arch_of, networks)])]
