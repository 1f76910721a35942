"""The results of a search within a budget: what it gives to `ship_search`, and its plot."""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

from .. import distributed
from ..export import ExportSpec
from ..genes import Genes
from ..models import Model
from ..profiling import Budget
from ..runs import Result
from ..shipping import Baseline, FileMeasurement, Finalist, Shipper, ship_search
from ..utils import log, operation, plots, warn
from .breeding import GeneticSpec
from .candidates import Candidate, pareto_front
from .finalists import Finalists
from .fitness import NO_LEVER
from .parts import PartSpace
from .scoreboard import Scoreboard

AXES = {"macs": (1e6, "MACs (millions)"), "params": (1e3, "parameters (thousands)")}
AXES |= {"latency_ms": (1, "predicted latency (ms)")}
FALLBACK_CALIBRATION_IMAGES = 128  # that a file is calibrated on, if the space has none


def _ship(scoreboard: Scoreboard, shipper: Shipper, budget: Budget, model: Model, folder: Path) -> FileMeasurement:
    """A budget of latency was timed with every layer of int8 in integers, so its file has them so."""
    spec = ExportSpec(max_drop=None, float_layers=[]) if budget.latency else ExportSpec()
    examples = scoreboard.space.examples
    examples = examples if examples.calibration else scoreboard.fitness.task.examples(FALLBACK_CALIBRATION_IMAGES)
    has_accuracy = not shipper.start.card.untrained_head
    measurement = shipper.ship(model, folder, examples, spec, shipper.int8_runtime, has_accuracy)
    if budget.latency and folder != scoreboard.run.folder:  # in the units of the budget, since a machine's speed drifts
        start_ms = budget.latency.start_ms
        measurement.result.update(
            latency_ms=start_ms * budget.latency.stopwatch.share(model), start_latency_ms=start_ms
        )
    return measurement


def _baselines(scoreboard: Scoreboard, finalists: Finalists, shipper: Shipper) -> list[Baseline]:
    """Time each single lever's network in the winner's runtime."""
    runtime, baselines = shipper.int8_runtime or shipper.stopwatch.runtime, []
    stopwatch = shipper.stopwatch.timing_in(runtime)
    start = finalists.baselines.get(NO_LEVER)

    @cache  # two levers may reach the same network
    def speedup_of(genes: Genes) -> float:
        return 1 / stopwatch.share(scoreboard.space.build(genes), 1)

    for lever, candidate in finalists.baselines.items():
        is_winner = candidate.genes == finalists.winner.genes
        needs_no_timing = is_winner or (lever == NO_LEVER and not shipper.int8_runtime)
        with operation("export", 1):
            speedup = 1.0 if needs_no_timing else speedup_of(candidate.genes)
        row: Result = {"lever": lever, "runtime": runtime} | candidate.row(scoreboard.fitness.name)
        del row["generation"]
        row |= {"refitted": int(candidate.genes in finalists.final_scores)}
        drop = start.score.quality - candidate.score.quality if start else candidate.score.drop
        name = "the start" if lever == NO_LEVER else f"{lever.replace(' ', ', ')} alone"
        baselines.append(Baseline(name, row | {"speedup": speedup, "val_drop": drop}, is_winner))
    return baselines


def _plot_pareto(
    candidates: Sequence[Candidate], winner: Candidate, original: Candidate | None, fitness_name: str, path: Path
) -> None:
    by_divergence = winner.score.divergence is not None
    generations = [candidate.generation for candidate in candidates]

    def y_value(candidate: Candidate) -> float:
        return -candidate.score.quality if by_divergence else candidate.fitness

    with plots.figure(path, columns=2, size=(10, 4)) as panels:
        for axes, cost in zip(panels, ("latency_ms", "macs") if winner.latency_ms else ("macs", "params"), strict=True):
            front, (unit, label) = pareto_front(candidates, cost), AXES[cost]
            x = {candidate: getattr(candidate, cost) / unit for candidate in candidates}
            dots = axes.scatter([*map(x.get, candidates)], [*map(y_value, candidates)], s=14, c=generations, alpha=0.8)
            axes.step([*map(x.get, front)], [*map(y_value, front)], "k", where="post", lw=1, label="Pareto front")
            axes.plot(x[winner], y_value(winner), "r*", markersize=14, label="winner")
            if original:
                axes.plot(getattr(original, cost) / unit, y_value(original), "kx", label="the original")
            axes.set(xlabel=label, ylabel="divergence from the original" if by_divergence else fitness_name)
            axes.yaxis.set_inverted(by_divergence)
        panels[0].legend(loc="lower right")
        ticks = range(0, max(generations) + 1, 1 + max(generations) // 10)
        panels[1].figure.colorbar(dots, label="generation", ticks=ticks)


def _write_plot(scoreboard: Scoreboard, finalists: Finalists, budget: Budget) -> None:
    space, fitness = scoreboard.space, scoreboard.fitness
    winner, start = finalists.winner, finalists.baselines.get(NO_LEVER)
    score = start.score if start else fitness.original_score()
    start_ms = budget.latency.start_ms if budget.latency else None
    original = score and Candidate(space.largest(), 0, score, *space.start_cost(), start_ms)
    plotted, path = [*dict.fromkeys([*scoreboard.candidates, winner])], scoreboard.run.folder / "pareto.png"
    distributed.on_main(lambda: _plot_pareto(plotted, winner, original, fitness.name, path))


def _warn_of_dominated_members(finalists: Finalists) -> None:
    qualities = [candidate.score.quality for candidate in finalists.front]  # from the cheapest on
    dominated = [f"front-{n + 1}" for n in range(1, len(qualities)) if qualities[n] <= max(qualities[:n])]
    if dominated:
        warn(f"on validation data, a cheaper model of the front does as well as {', '.join(dominated)}")


def ship_winners(
    scoreboard: Scoreboard,
    finalists: Finalists,
    budget: Budget,
    spec: GeneticSpec,
    shipper: Shipper,
    front: int | None = None,
) -> Result:
    """Make and write the winner and any `front` of so many, and return the result. All ranks must call it."""
    space, fitness, run, winner = scoreboard.space, scoreboard.fitness, scoreboard.run, finalists.winner
    shipper.start = fitness.start
    members = {
        candidate: Finalist(
            space.describe(candidate.genes),
            space.to_json(),
            partial(fitness.make, candidate.genes, candidate.score, run),
            partial(_ship, scoreboard, shipper, budget),
        )
        for candidate in finalists.front
    }
    if front and len(members) < front:
        warn(f"the front has {len(members)} models, not {front}: no more candidates were within the budget")
    if front:
        _warn_of_dominated_members(finalists)
    _write_plot(scoreboard, finalists, budget)
    baselines = (
        _baselines(scoreboard, finalists, shipper) if finalists.baselines or isinstance(space, PartSpace) else None
    )
    _, result = ship_search(run, shipper, members[winner], [*members.values()] if front else (), baselines)

    count, start_macs = len(scoreboard.candidates), space.start_cost().macs
    if count < sum(spec.generation_sizes()):
        log(f"stopped early: all {count} architectures within the budget have been scored")
    log(f"the winner has {winner.macs / start_macs:.0%} of the starting model's MACs: {space.to_list(winner.genes)}")
    log(f"arch.json, candidates.csv and pareto.png are in {run.folder}")
    result |= {"start_macs": start_macs} | budget.result()
    if budget.latency:
        result["latency_ms"] = budget.latency.confirmed[winner.genes]
    seconds = scoreboard.record.seconds
    return result | {"candidates": count, "search_seconds": seconds} | fitness.speed(count, seconds)
