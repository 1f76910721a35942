"""What the genetic algorithm of search_ga.py needs: its settings, and children that are new and within the budget.

A search is a function of its seed and of the scores. So it resumes by running again over the scores on record.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from ..genes import Genes, GeneSpace
from ..profiling import Budget
from ..utils import derive_seed, flag, same_as_flag, values
from .candidates import Candidate, best
from .surrogate import upper_confidence_bounds

TRIES_PER_CHILD = 50
PROPOSALS_PER_CHILD = 8  # for the surrogate to choose from
MAX_SURROGATE_SAMPLES = 512  # the surrogate's fit is cubic in its number of candidates
SCORED_PER_EXTRA_CHILD = 50  # so one fit picks a further child for each so many candidates that have been scored
_search_flag = partial(flag, common=True)

Mutation = Callable[[Genes, GeneSpace, random.Random], Genes]
GenerationScorer = Callable[[Sequence[Genes]], list[Candidate]]  # scores one generation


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

    def generation_sizes(self) -> list[int]:
        """Return how many candidates each generation scores."""
        children = self.children or self.population
        total = self.evaluations or self.population + self.generations * children
        first = min(self.population, total)
        return [first, *(min(children, total - done) for done in range(first, total, children))]


class Breeder:
    """Collects networks that are within the budget, and that have not been scored before.

    The first population is the `starts` and their mutants, or else random. The `scored` candidates of an earlier search
    are not proposed again, and with `reuse_scored_as_parents` they may be parents in this one.
    """

    def __init__(
        self,
        space: GeneSpace,
        budget: Budget,
        seed: int,
        starts: Sequence[Genes] = (),
        scored: Sequence[Candidate] = (),
        reuse_scored_as_parents: bool = True,
    ) -> None:
        budget.require(space.cost(space.smallest()))
        self.space, self.budget, self.starts = space, budget, starts
        first_generation = scored[-1].generation + 1 if scored else 0
        self.rng = random.Random(derive_seed(seed, "search", first_generation))
        self.earlier_candidates = list(scored) if reuse_scored_as_parents else []
        self._seen = dict.fromkeys(candidate.genes for candidate in scored)  # a set that keeps its order
        self._used_starts: set[Genes] = set()
        self._queued_children: list[Genes] = []  # by the surrogate's last fit, and not scored yet

    def _excess(self, genes: Genes) -> float:
        return self.budget.excess(self.space.cost(genes), genes)

    def _is_new_and_affordable(self, genes: Genes) -> bool:
        return genes not in self._seen and not self._excess(genes)

    def _shrink_to_budget(self, genes: Genes, block_removal_share: float = 0.0) -> Genes:
        """Take random steps towards the budget. `block_removal_share` of them drop a block, while that is possible."""
        excess = self._excess(genes)
        while excess:
            steps = list(self.space.neighbours(genes))
            self.rng.shuffle(steps)
            if block_removal_share and self.rng.random() < block_removal_share:
                steps.sort(key=lambda step: -list(self.space.encode(step)).count(0))
            genes = next((step for step in steps if self._excess(step) < excess), self.space.smallest())
            excess = self._excess(genes)
        return genes

    def random_network(self) -> Genes:
        """Draw a network within the budget."""
        for _ in range(TRIES_PER_CHILD):
            genes = self.space.sample(self.rng)
            if not self._excess(genes):
                break
        return self._shrink_to_budget(genes)  # drawing again would hardly ever meet a tight budget

    def _start_or_mutant(self, mutate: Mutation) -> Genes:
        waiting = [start for start in self.starts if start not in self._seen and start not in self._used_starts]
        if waiting:
            genes = waiting[0]
            self._used_starts.add(genes)
        else:
            genes = self.rng.choice(self.starts) if len(self.starts) > 1 else self.starts[0]
            for _ in range(self.rng.randint(1, 4)):
                genes = mutate(genes, self.space, self.rng)
        # Few of all steps drop a block, yet trained weights often bear that better than narrow blocks.
        return self._shrink_to_budget(genes, block_removal_share=self.rng.choice((0.0, 0.5, 1.0, 1.0)))

    def first_population(self, count: int, mutate: Mutation) -> list[Genes]:
        """Return each of the starts and then their mutants, or with no starts random networks."""
        return self.new_networks(count, partial(self._start_or_mutant, mutate) if self.starts else self.random_network)

    def new_networks(self, count: int, propose: Callable[[], Genes]) -> list[Genes]:
        """Call `propose` until so many networks are new and within the budget. They are fewer only if none is left."""
        found: list[Genes] = []
        while len(found) < count:
            genes = next(filter(self._is_new_and_affordable, (propose() for _ in range(TRIES_PER_CHILD))), None)
            if genes is None:
                shuffled = self.rng.sample(list(self._seen), len(self._seen))
                genes = next(filter(self._is_new_and_affordable, self.space.unseen_neighbours(shuffled)), None)
            if genes is None:
                break
            self._seen[genes] = None
            found.append(genes)
        return found

    def _select_by_surrogate(
        self, count: int, propose: Callable[[], Genes], fitted: Sequence[Candidate]
    ) -> list[Genes]:
        bred = dict.fromkeys(propose() for _ in range(max(self.space.min_proposals, PROPOSALS_PER_CHILD * count)))
        pool = list(filter(self._is_new_and_affordable, bred))
        if len(pool) > count:
            networks = [candidate.genes for candidate in fitted] + pool
            codes, costs = [*map(self.space.encode, networks)], [*map(self.space.cost, networks)]
            bounds = upper_confidence_bounds(codes, costs, [candidate.score.sort_key for candidate in fitted])
            pool = sorted(pool, key=dict(zip(pool, bounds, strict=True)).__getitem__, reverse=True)[:count]
        self._seen.update(dict.fromkeys(pool))
        return pool + self.new_networks(count - len(pool), propose)

    def most_promising(self, count: int, propose: Callable[[], Genes], candidates: Sequence[Candidate]) -> list[Genes]:
        """As `new_networks`, but propose many, and return those that a surrogate of the candidates rates highest."""
        if len(self._queued_children) < count:
            wanted = max(count, len(candidates) // SCORED_PER_EXTRA_CHILD)
            self._queued_children += self._select_by_surrogate(wanted, propose, best(candidates, MAX_SURROGATE_SAMPLES))
        children, self._queued_children = self._queued_children[:count], self._queued_children[count:]
        return children


Evolve = Callable[[Breeder, GenerationScorer, GeneticSpec], list[Candidate]]  # the function `evolve` of search_ga.py
