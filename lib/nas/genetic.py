"""Genetic search under a budget, as in Single Path One-Shot (Guo et al. 2020), and its two controls: regularised
evolution (Real et al. 2019) and random search.

A search is a function of its seed and of the scores. So it resumes by replaying itself over the scores on record.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from ..genes import Genes, GeneSpace
from ..profiling import Budget
from ..utils import derive_seed, flag, same_as_flag, values
from .candidates import Candidate, Score, best_of
from .surrogate import upper_confidence_bounds

TRIES_PER_CHILD = 50
BRED_PER_CHILD = 8  # for the surrogate to choose from
MAX_FITTED = 512  # the surrogate's fit is cubic in its number of candidates
SCORED_PER_PICK = 50  # so one fit picks a further child for each so many candidates that have been scored
_search_flag = partial(flag, common=True)


@dataclass(frozen=True)
class GeneticSpec:
    """How the search breeds, and for how long."""

    population: int = _search_flag(
        values.positive_int, 32, "size of the population (default: 32; parts 8; a table 10, or 20 for evolution)"
    )
    generations: int = _search_flag(
        values.natural, 4, "generations after the first population (default: 4; parts 8)", used_with="no --evaluations"
    )
    children: int | None = _search_flag(
        values.positive_int, None, "candidates scored in each generation (default: --population; parts 4; a table 1)"
    )
    evaluations: int | None = _search_flag(
        values.positive_int, None, "candidates to score in all (default on a table: 100)"
    )
    crossover: float = _search_flag(
        values.fraction, 0.5, "share of the children that have two parents", used_with="--algorithm ga"
    )
    algorithm: str = _search_flag(
        ("ga", "evolution", "random"), "ga", "the genetic algorithm, or one of its two controls"
    )
    surrogate: bool = _search_flag(
        bool, True, "score only the children that a Gaussian process finds most promising", used_with="--algorithm ga"
    )
    seed: int = same_as_flag(0)

    def sizes(self) -> list[int]:
        """Return how many candidates each generation scores."""
        children = self.children or self.population
        total = self.evaluations or self.population + self.generations * children
        first = min(self.population, total)
        return [first, *(min(children, total - done) for done in range(first, total, children))]


class _Breeder:
    """Proposes architectures that are affordable and new."""

    def __init__(
        self, space: GeneSpace, budget: Budget, rng: random.Random, is_futile: Callable[[Genes], bool]
    ) -> None:
        self.space, self.budget, self.rng, self.is_futile = space, budget, rng, is_futile
        self.seen: dict[Genes, None] = {}  # a set that keeps its order
        self.started: set[Genes] = set()

    def excess(self, genes: Genes) -> float:
        return self.budget.excess(self.space.cost(genes), genes)

    def is_open(self, genes: Genes) -> bool:
        return genes not in self.seen and not self.excess(genes) and not self.is_futile(genes)

    def within_budget(self, genes: Genes, by_depth: float = 0.0) -> Genes:
        """Take random steps towards the budget. A share `by_depth` of them drops a block, while that is possible."""
        while excess := self.excess(genes):
            steps = list(self.space.neighbours(genes))
            self.rng.shuffle(steps)
            if by_depth and self.rng.random() < by_depth:
                steps.sort(key=lambda step: -list(self.space.encode(step)).count(0))
            genes = next((step for step in steps if self.excess(step) < excess), self.space.smallest())
        return genes

    def at_random(self) -> Genes:
        for _ in range(TRIES_PER_CHILD):
            if not self.excess(genes := self.space.sample(self.rng)):
                break
        return self.within_budget(genes)  # drawing again would hardly ever meet a tight budget

    def near(self, starts: Sequence[Genes]) -> Genes:
        """Each of the starts itself, and from then on their mutants."""
        waiting = [start for start in starts if start not in self.seen and start not in self.started]
        self.started.update(waiting[:1])
        start = waiting[0] if waiting else self.rng.choice(starts) if len(starts) > 1 else starts[0]
        for _ in range(0 if waiting else self.rng.randint(1, 4)):
            start = self.space.mutate(start, self.rng)
        # Few of all steps drop a block, yet trained weights often bear that better than narrow blocks.
        return self.within_budget(start, by_depth=self.rng.choice((0.0, 0.5, 1.0, 1.0)))

    def child(self, ranked: Sequence[Candidate], crossover: float) -> Genes:
        rng = self.rng
        first, second = (ranked[min(rng.randrange(len(ranked)) for _ in range(3))].genes for _ in range(2))
        genes = self.space.crossover(first, second, rng) if rng.random() < crossover else self.space.mutate(first, rng)
        while rng.random() < 0.3:
            genes = self.space.mutate(genes, rng)
        return genes

    def mutant(self, youngest: Sequence[Candidate]) -> Genes:
        """Of the winner of a tournament of five."""
        return self.space.mutate(best_of(self.rng.sample(youngest, min(5, len(youngest)))).genes, self.rng)

    def new(self, count: int, propose: Callable[[], Genes]) -> list[Genes]:
        """Fewer than `count` only if there are no more."""
        found: list[Genes] = []
        while len(found) < count:
            genes = next(filter(self.is_open, (propose() for _ in range(TRIES_PER_CHILD))), None)
            if genes is None:
                shuffled = self.rng.sample(list(self.seen), len(self.seen))
                genes = next(filter(self.is_open, self.space.beyond(shuffled)), None)
            if genes is None:
                break
            self.seen[genes] = None
            found.append(genes)
        return found

    def most_promising(self, count: int, propose: Callable[[], Genes], ranked: Sequence[Candidate]) -> list[Genes]:
        bred = dict.fromkeys(propose() for _ in range(max(self.space.least_bred, BRED_PER_CHILD * count)))
        pool, known = list(filter(self.is_open, bred)), ranked[:MAX_FITTED]
        if len(pool) > count:
            networks = [candidate.genes for candidate in known] + pool
            codes, costs = (
                [self.space.encode(genes) for genes in networks],
                [self.space.cost(genes) for genes in networks],
            )
            bounds = upper_confidence_bounds(codes, costs, [candidate.score.merit for candidate in known])
            pool = sorted(pool, key=dict(zip(pool, bounds, strict=True)).__getitem__, reverse=True)[:count]
        self.seen.update(dict.fromkeys(pool))
        return pool + self.new(count - len(pool), propose)


def evolve(
    space: GeneSpace,
    fitness: Callable[[Sequence[Genes]], Sequence[float | Score]],
    budget: Budget,
    spec: GeneticSpec,
    starts: Sequence[Genes] = (),
    known: Sequence[Candidate] = (),
    rivals: bool = True,
    is_futile: Callable[[Genes], bool] = lambda genes: False,
) -> Iterator[list[Candidate]]:
    """Search, and yield all candidates so far after each generation. It ends early if no affordable one is left.

    The first population is random, or the `starts` and their mutants. The `known` candidates of an earlier search are
    not scored again. As `rivals`, they may also be parents. No candidate `is_futile`.
    """
    budget.require(space.cost(space.smallest()))
    candidates, first = list(known), known[-1].generation + 1 if known else 0
    breeder = _Breeder(space, budget, random.Random(derive_seed(spec.seed, "search", first)), is_futile)
    breeder.seen.update(dict.fromkeys(candidate.genes for candidate in known))

    picked: list[Genes] = []  # by the surrogate's last fit, and not scored yet

    def breed(count: int, founding: bool) -> list[Genes]:
        if founding and starts and spec.algorithm != "random":
            return breeder.new(count, lambda: breeder.near(starts))
        if founding or spec.algorithm == "random":
            return breeder.new(count, breeder.at_random)
        parents = candidates if rivals else candidates[len(known) :]
        if spec.algorithm == "evolution":
            return breeder.new(count, lambda: breeder.mutant(parents[-spec.population :]))
        if len(picked) < count:
            ranked = sorted(parents, key=lambda candidate: candidate.merit, reverse=True)
            child = partial(breeder.child, ranked[: spec.population], spec.crossover)
            if not spec.surrogate:
                return breeder.new(count, child)
            picked.extend(breeder.most_promising(max(count, len(ranked) // SCORED_PER_PICK), child, ranked))
        children, picked[:count] = picked[:count], []
        return children

    for generation, count in enumerate(spec.sizes(), first):
        networks = breed(count, founding=generation == first)
        if not networks:
            return
        scores = [score if isinstance(score, Score) else Score(score) for score in fitness(networks)]
        scored = zip(networks, scores, strict=True)
        predicted_ms = budget.latency.predicted_ms if budget.latency else lambda genes: None
        candidates = candidates + [
            Candidate(a, generation, score, *space.cost(a), predicted_ms(a)) for a, score in scored
        ]
        yield candidates
