"""The genetic search, against brute force on a space small enough to list."""

import itertools
import random

import pytest
from helpers import evolved
from hypothesis import given
from hypothesis import strategies as st

from lib import nas
from lib.models import ResNetChoices
from lib.models.architecture import Block, Skeleton, cost
from lib.models.resnet_choices import RESNET_SPACES
from lib.nas.candidates import Candidate, Score, pareto_front
from lib.profiling import Budget
from lib.utils import UserError

SMALL = ResNetChoices(Skeleton((4, 8), 4), ((1, 2), (1, 1)), (0.5, 1.0), (3, 5))
BLOCKS = [Block(scale, 1, kernel) for scale in SMALL.scales for kernel in SMALL.kernels]
EVERY = [(first, (last,)) for n in (1, 2) for first in itertools.product(BLOCKS, repeat=n) for last in BLOCKS]


class Costed(nas.ResNetSpace):
    """A space with no supernet."""

    def cost(self, genes):
        return cost(self.arch_of(genes), self.ranges.skeleton, 3, 32, 10)


def cost_in(choices):
    return lambda arch: cost(arch, choices.skeleton, 3, 32, 10)


def search(choices, fitness, budget=None, start=None, **spec):
    space, asked = Costed(None, choices), []

    def score(networks):
        asked.extend(map(space.arch_of, networks))
        return [fitness(space.arch_of(genes)) for genes in networks]

    candidates = evolved(
        space, score, budget or Budget(), nas.GeneticSpec(**spec), [space.genes_of(start)] if start else []
    )
    return candidates, asked


def noise(arch):
    return random.Random(repr(arch)).random()


@given(st.sampled_from(EVERY), st.sampled_from(EVERY), st.integers(0, 99))
def test_a_long_search_scores_each_affordable_architecture_once_and_stops(by_macs, by_params, seed):
    price = cost_in(SMALL)
    budget = Budget(price(by_macs).macs, price(by_params).params)
    _, asked = search(SMALL, noise, budget, population=6, generations=1000, seed=seed)
    assert sorted(asked) == sorted(
        a for a in EVERY if price(a).macs <= budget.macs and price(a).params <= budget.params
    )


def test_it_beats_random_draws_on_a_fitness_with_structure():
    space = RESNET_SPACES["cifar"]

    def fitness(arch):
        return sum(noise((s, i, block)) for s, blocks in enumerate(arch) for i, block in enumerate(blocks))

    for seed in range(5):
        candidates, _ = search(space, fitness, population=16, generations=15, seed=seed)
        rng, genes = random.Random(seed), Costed(None, space)
        assert max(c.fitness for c in candidates) > max(fitness(genes.arch_of(genes.sample(rng))) for _ in candidates)


def test_a_tight_budget_in_a_huge_space_is_met():
    space = RESNET_SPACES["resnet50"]
    limit = round(1.05 * (genes := Costed(None, space)).cost(genes.smallest()).macs)
    candidates, _ = search(space, noise, Budget(macs=limit), population=4, generations=1)
    assert len(candidates) == 8
    assert max(c.macs for c in candidates) <= limit


def test_a_given_architecture_is_the_first_candidate():
    assert search(SMALL, noise, start=EVERY[17], population=4, generations=0)[1][0] == EVERY[17]


def test_an_impossible_budget_names_the_least_cost():
    least = min(cost_in(SMALL)(arch).params for arch in EVERY)
    with pytest.raises(UserError, match=f"smallest possible is {least} "):
        search(SMALL, noise, Budget(params=least - 1))


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=25))
def test_the_pareto_front_is_what_nothing_dominates(points):
    front = pareto_front([Candidate((), 0, Score(fitness), macs, 0) for fitness, macs in points])
    undominated = {p for p in points if not any(q != p and q[0] >= p[0] and q[1] <= p[1] for q in points)}
    assert [(c.fitness, c.macs) for c in front] == sorted(undominated)
