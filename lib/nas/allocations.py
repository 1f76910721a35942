"""Searching a PartSpace along one budget. Each move gives some parts more and others less, so that the budget stays
spent, as in EvoPress (Sieberling et al. 2024)."""

import math
import random
from collections.abc import Sequence

import torch

from ..genes import Genes, GeneSpace
from ..models import Cost
from ..profiling import Budget
from ..pruning import Parts

BLOCK_MOVES = 0.2  # the share of mutations that remove or restore a block
PRICE_NOISE = 0.3  # of the logarithm
FORCED = 1e4  # the bias of a gene that a mutation has just widened
HALVINGS = 12


class Allocations(GeneSpace):
    """Those plans of a network's ranked parts that spend a budget."""

    def __init__(self, parts: Parts, budget: Budget) -> None:
        super().__init__(dict(zip(parts.names, parts.choices, strict=True)))
        self.parts, self.budget = parts, budget
        self.chooser, self.limits = parts.chooser_for(budget)

    def cost(self, genes: Genes) -> Cost:
        return self.parts.cost(genes)

    def canonical(self, genes: Sequence[int]) -> Genes:
        return self.parts.canonical(genes)

    def encode(self, genes: Genes) -> list[int]:
        return self.parts.encode(genes)

    def _excess(self, genes: Genes) -> float:
        return self.budget.excess(self.cost(genes), genes)

    def scaled(self, shares: Sequence[float]) -> Genes:
        """Return the most expensive plan within the budget whose widths are in these proportions."""
        low, high = 0.0, 1 / max(1e-3, min(share for share in shares if share))
        found = over_budget = self.smallest()
        for _ in range(HALVINGS):
            factors = torch.where(self.chooser.is_block, 1, middle := (low + high) / 2)
            arch = self.parts.of_shares((factors * torch.tensor(shares)).tolist())
            if self._excess(arch):
                high, over_budget = middle, arch
            else:
                low, found = middle, arch
        # Groups of one size all take their next width at the same scale. As many as fit get it.
        for place, width in enumerate(over_budget):
            if width > found[place] and not self._excess(wider := (*found[:place], width, *found[place + 1 :])):
                found = wider
        return self.canonical(found)

    def sample(self, rng: random.Random) -> Genes:
        shares = (torch.tensor(self.parts.sample(rng)) / self.chooser.full).tolist()
        return self.scaled(shares) if any(shares) else self.smallest()

    def _rebalanced(self, parent: Genes, genes: Sequence[int], rng: random.Random, force: bool) -> Genes:
        """The genes, narrowed or widened to the budget. The prices are levelled at the parent's widths, or else
        each step would lead back to the greedy allocation."""
        rankings, before, widths = self.parts.rankings, torch.tensor(parent), torch.tensor(genes)
        prices = self.chooser.next_prices(rankings, self.limits, before)
        prices = prices.where(~self.chooser.is_block & (prices > 0), torch.nan)
        bias = (prices.nanmedian() / prices).nan_to_num(1.0).clamp(0.01, 100)
        bias *= torch.tensor([rng.lognormvariate(0, PRICE_NOISE) for _ in genes])
        bias *= FORCED ** (widths - before).sign().double() if force else 1
        return self.canonical(self.chooser.within(rankings, self.limits, widths, bias).tolist())

    def mutate(self, arch: Genes, rng: random.Random) -> Genes:
        """Remove or restore a block, or scale a run of neighbouring groups of one kind."""
        genes, kinds, runs = list(arch), [group.kind for group in self.parts.groups], self.encode(arch)
        blocks = [place for place, kind in enumerate(kinds) if kind == "blocks"]
        widths = [place for place, kind in enumerate(kinds) if kind != "blocks" and runs[place]]
        if blocks and (not widths or rng.random() < BLOCK_MOVES):
            genes[rng.choice(blocks)] ^= 1
            return self._rebalanced(arch, genes, rng, force=True)
        kind = kinds[rng.choice(widths)]
        alike = [place for place in widths if kinds[place] == kind]
        length = round(max(1, len(alike) / 2) ** rng.random())
        first, change = rng.randint(1 - length, len(alike) - 1), rng.choice((-1, 1)) * rng.uniform(0.1, 0.5)
        for place in alike[max(0, first) : first + length]:
            beyond = [width for width in self.choices[place] if (width - arch[place]) * change > 0] or [arch[place]]
            genes[place] = min(beyond, key=lambda width: abs(math.log(width / arch[place]) - change))
        return self._rebalanced(arch, genes, rng, force=True)

    def crossover(self, first: Genes, second: Genes, rng: random.Random) -> Genes:
        """The second parent's genes between two cuts, and the first's elsewhere."""
        start, end = sorted(rng.randint(0, len(first)) for _ in range(2))
        mixed = self.canonical((*first[:start], *second[start:end], *first[end:]))
        return self._rebalanced(mixed, mixed, rng, force=False)
