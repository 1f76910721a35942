"""The genetic lever: short searches that mix all the genes of the start's space, each under a budget of latency."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ..genes import Genes
from ..models import Model
from ..nas import (
    Breeder,
    DivergenceFitness,
    Fitness,
    InheritedFitness,
    ModelFitness,
    PartSpace,
    Scoreboard,
    best_of,
    within_budget,
)
from ..profiling import Budget, LatencyLimit
from ..tasks import PictureTask
from ..utils import log
from .ladders import log_skipped
from .levers import MAX_EXPECTED_PRUNING_SPEEDUP, plan_proposal
from .proposals import Proposal
from .settings import GeneticSettings
from .state import SearchState

ROUNDS = 3
SUBNET_IMAGES = 512  # that score a subnet of shared weights


def _fitness(search: SearchState, images: int | None) -> Fitness:
    """It compares outputs on some validation pictures. It reads no labels, so those stay a fair judge of the file."""
    space, task = search.space, search.task
    if isinstance(space, PartSpace):
        return DivergenceFitness(space, task, images)
    assert isinstance(task, PictureTask)
    comparator = task.comparator(search.start, images or SUBNET_IMAGES)

    def negative_divergence(model: Model) -> float:
        return -comparator(model).divergence

    return ModelFitness(negative_divergence, InheritedFitness(space, task, images))


def _best_within(scoreboard: Scoreboard, budget: Budget, start: Genes, settings: GeneticSettings) -> Genes | None:
    """Run one round, with its share of the evaluations, and return the best of all candidates within its budget."""
    space, spec = scoreboard.space, settings.spec
    evaluations = math.ceil(sum(spec.generation_sizes()) / ROUNDS)
    spec = replace(spec, evaluations=evaluations, population=min(spec.population, max(2, evaluations // 2)))
    moves, starts = space.search_space_and_starts(budget, start)
    starts = [] if spec.algorithm == "random" else starts
    breeder = Breeder(moves, budget, spec.seed, starts, scoreboard.candidates, reuse_scored_as_parents=False)
    settings.evolve(breeder, partial(scoreboard.score_generation, budget=budget), spec)
    within = within_budget(scoreboard.candidates, budget)
    return best_of(within).genes if within else None


def genetic(search: SearchState) -> Iterator[Proposal]:
    """Propose each round's best network. The budget falls if its file is within the bound, and rises if not."""
    space, settings, base = search.space, search.genetic, search.fastest_from_start_network()
    is_part_space, start = isinstance(space, PartSpace), base.proposal.plan or ()
    if settings is None or space.smallest() == space.largest():
        return
    if is_part_space and settings.spec.evaluations is None:
        log(f"{search.lever_name}: skipped; --evaluations turns it on")
        return
    if (
        is_part_space
        and search.allowed_files()
        and MAX_EXPECTED_PRUNING_SPEEDUP * base.speedup < search.speedup_to_beat
    ):
        log_skipped(search)
        return
    if search.limits.excess(space.cost(space.smallest())):  # only a student is within the budget
        log_skipped(search)
        return
    run, stopwatch = search.run, search.shipper.stopwatch.timing_in(base.runtime)
    latency = LatencyLimit(space, stopwatch, None, settings.latency_samples, run.folder if run.resume else None)
    latency.keep_in(run.folder)
    scoreboard = Scoreboard(_fitness(search, settings.fitness_images), run, search.record)
    least_ms, within_ms = latency.predicted_ms(space.smallest()), latency.predicted_ms(start)
    over_ms = max(least_ms, within_ms / MAX_EXPECTED_PRUNING_SPEEDUP) if is_part_space else least_ms
    for _ in range(ROUNDS):
        budget_ms = max(least_ms, math.sqrt(within_ms * over_ms))
        plan = _best_within(scoreboard, replace(search.limits, latency=latency.lowered(budget_ms)), start, settings)
        if plan is None:
            break
        proposal = plan_proposal(search, plan)
        yield proposal
        if search.is_within(proposal):
            within_ms, start = budget_ms, plan
        else:
            over_ms = budget_ms
    if isinstance(space, PartSpace):
        space.forget_moments()
