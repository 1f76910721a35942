"""Genetic search under a budget, as in Single Path One-Shot (Guo et al. 2020), and the Pareto front of what it saw.

The search is a function of its seed and of the scores. So it resumes by replaying itself over the scores on record.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ..errors import UserError
from ..log import amount
from ..models.architecture import Arch, Cost
from ..seeds import derive_seed
from .space import Space

__all__ = ["Budget", "Candidate", "GeneticSpec", "evolve", "pareto_front"]

TRIES_PER_CHILD = 50


@dataclass(frozen=True)
class Budget:
    macs: int | None = None
    params: int | None = None

    def excess(self, cost: Cost) -> float:
        """0 within the budget; otherwise by what share it is overspent."""
        limits = ((cost.macs, self.macs), (cost.params, self.params))
        return sum(max(0, spent - limit) / max(1, limit) for spent, limit in limits if limit is not None)

    def require(self, least: Cost) -> None:
        for name, limit, needed in (("macs", self.macs, least.macs), ("params", self.params, least.params)):
            if limit is not None and limit < needed:
                raise UserError(
                    f"no architecture fits --max-{name} {limit}; the smallest possible is {needed} ({amount(needed)})"
                )


@dataclass(frozen=True)
class Candidate:
    arch: Arch
    generation: int
    fitness: float
    macs: int
    params: int

    @property
    def merit(self) -> tuple[float, int, int]:
        """Of equally accurate candidates the cheaper is better."""
        return self.fitness, -self.macs, -self.params


@dataclass(frozen=True)
class GeneticSpec:
    population: int = 32
    generations: int = 6  # of children, after the first population
    crossover: float = 0.5  # the share of children that have two parents
    seed: int = 0


class _Breeder:
    def __init__(self, space: Space, cost: Callable[[Arch], Cost], budget: Budget) -> None:
        self.space, self.excess = space, lambda arch: budget.excess(cost(arch))
        self.seen: dict[Arch, None] = {}  # a set that keeps its order

    def within_budget(self, arch: Arch, rng: random.Random) -> Arch:
        """Take random steps towards the budget. Drawing again would hardly ever meet a tight one."""
        while excess := self.excess(arch):
            steps = list(self.space.neighbours(arch))
            rng.shuffle(steps)
            arch = next((step for step in steps if self.excess(step) < excess), self.space.smallest())
        return arch

    def new(self, count: int, propose: Callable[[], Arch], rng: random.Random) -> list[Arch]:
        """Up to `count` affordable architectures that have not been seen; fewer only if there are no more."""
        found: list[Arch] = []
        while len(found) < count:
            proposals = (propose() for _ in range(TRIES_PER_CHILD))
            arch = next(filter(self._is_open, proposals), None) or next(
                filter(self._is_open, self._frontier(rng)), None
            )
            if arch is None:
                break
            self.seen[arch] = None
            found.append(arch)
        return found

    def _is_open(self, arch: Arch) -> bool:
        return arch not in self.seen and not self.excess(arch)

    def _frontier(self, rng: random.Random) -> Iterator[Arch]:
        """Cost falls with every gene, so single steps connect all affordable architectures: if one is left, one is
        next to something seen."""
        for arch in rng.sample(list(self.seen), len(self.seen)):
            yield from self.space.neighbours(arch)


def evolve(
    space: Space,
    fitness: Callable[[Sequence[Arch]], Sequence[float]],
    cost: Callable[[Arch], Cost],
    budget: Budget,
    spec: GeneticSpec,
    start: Arch | None = None,
) -> Iterator[list[Candidate]]:
    """After each generation, all candidates so far. It ends early when every affordable architecture is scored."""
    budget.require(cost(space.smallest()))
    breeder, rng = _Breeder(space, cost, budget), random.Random(derive_seed(spec.seed, "search"))
    candidates: list[Candidate] = []
    population: list[Arch] = []  # best first

    def founder() -> Arch:
        arch = space.sample(rng) if start is None else start
        if start is not None and breeder.seen:
            for _ in range(rng.randint(1, 4)):
                arch = space.mutate(arch, rng)
        return breeder.within_budget(arch, rng)

    def parent() -> Arch:
        return population[min(rng.randrange(len(population)) for _ in range(3))]  # a tournament of three

    def child() -> Arch:
        if rng.random() < spec.crossover:
            arch = space.crossover(parent(), parent(), rng)
        else:
            arch = space.mutate(parent(), rng)
        while rng.random() < 0.3:
            arch = space.mutate(arch, rng)
        return arch

    for generation in range(spec.generations + 1):
        archs = breeder.new(spec.population, child if generation else founder, rng)
        if not archs:
            return
        scores = zip(archs, fitness(archs), strict=True)
        candidates = candidates + [Candidate(arch, generation, score, *cost(arch)) for arch, score in scores]
        population = [c.arch for c in sorted(candidates, key=lambda c: c.merit, reverse=True)[: spec.population]]
        yield candidates


def pareto_front(candidates: Sequence[Candidate], cost: str = "macs") -> list[Candidate]:
    """From cheap to dear, the candidates that are more accurate than every one that costs no more."""
    front: list[Candidate] = []
    for candidate in sorted(candidates, key=lambda c: (getattr(c, cost), -c.fitness)):
        if not front or candidate.fitness > front[-1].fitness:
            front.append(candidate)
    return front
