"""A front of several models from one search: its budgets, and the choice of its members."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..profiling import Budget
from .candidates import Candidate, pareto_front
from .genetic import GeneticSpec
from .space import Space

MAX_SPAN = 4.0  # the default ratio of the highest budget to the lowest
NEAR = 1.15  # a ratio of MACs
STEP = math.sqrt(2)  # the default ratio of one budget to the next, while the span allows


def front_budgets(budget: Budget, count: int, space: Space) -> list[Budget]:
    """Return `count` budgets that rise by equal ratios in the budget's own cost, up to the budget itself.

    A budget of MACs moves to the cost of a trained anchor that is near it.
    """
    smallest, anchors = space.smallest(), [*map(space.cost, space.anchors())]
    cost, whole = space.cost(smallest), space.cost(space.largest())
    if latency := budget.latency:
        low, high = latency.predicted_ms(smallest), latency.allowed_ms
    else:
        most = getattr(whole, budget.own_cost)
        low, high = getattr(cost, budget.own_cost), min(most, getattr(budget, budget.own_cost) or most)
    limits = np.geomspace(max(low, high / min(MAX_SPAN, STEP ** (count - 1))), high, count)[:-1].clip(low).tolist()
    if latency:
        return [*(replace(budget, latency=latency.lowered(limit)) for limit in limits), budget]
    for anchor in anchors if budget.own_cost == "macs" and limits else ():
        nearest = min(range(len(limits)), key=lambda place: abs(math.log(limits[place] / anchor.macs)))
        if anchor.macs < high / NEAR and 1 / NEAR < limits[nearest] / anchor.macs < NEAR:
            limits[nearest] = anchor.macs
    return [*(replace(budget, **{budget.own_cost: math.ceil(limit)}) for limit in limits), budget]  # type: ignore[arg-type]


def share_of(spec: GeneticSpec, number: int, count: int, unused: int = 0) -> GeneticSpec:
    """Return the part of a search that one of `count` budgets gets, with what the lower ones have left `unused`."""
    if count == 1:
        return spec
    total = max(count, sum(spec.sizes()))
    population, children = (max(2, size // count) for size in (spec.population, spec.children or spec.population))
    evaluations = total * (number + 1) // count - total * number // count + unused
    return replace(spec, population=population, children=children, evaluations=evaluations)


def front_members(candidates: Sequence[Candidate], bests: Sequence[Candidate], key: str) -> list[Candidate]:
    """Return a candidate for each budget, in rising order of the cost `key`. `bests` has each budget's best.

    Where one is the best under several, others of the Pareto front, and then those behind it, fill the gaps.
    """
    winner, chosen = bests[-1], dict.fromkeys(bests)
    left = [c for c in candidates if c not in chosen]

    def room(candidate: Candidate) -> tuple[bool, float]:
        gaps = (abs(math.log(getattr(candidate, key) / getattr(other, key))) for other in chosen)
        return getattr(candidate, key) <= getattr(winner, key), min(gaps)

    while left and len(chosen) < len(bests):
        on_front = [c for c in pareto_front(candidates, key) if c not in chosen]
        left.remove(filler := max(on_front or pareto_front(left, key), key=room))
        chosen[filler] = None
    return sorted(chosen, key=lambda candidate: getattr(candidate, key))
