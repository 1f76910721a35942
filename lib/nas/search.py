"""A search within a budget: its rounds, its choice of a winner, and what it writes."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from .. import distributed
from ..export import RUNTIMES, ExportSpec
from ..genes import Genes
from ..models import Model
from ..profiling import Budget
from ..runs import Result, Run
from ..shipping import Point, Shipment
from ..utils import Columns, describe_score, expect, format_count, format_table, log, operation, plots, warn, write_csv
from . import forecast
from .candidates import Candidate, Score, best_of, pareto_front
from .fitness import Fitness
from .front import front_budgets, front_members, share_of
from .genetic import GeneticSpec, evolve
from .scoreboard import Scoreboard
from .space import Space
from .workshop import Workshop, write_subnet

AXES = {"macs": (1e6, "MACs (millions)"), "params": (1e3, "parameters (thousands)")}
AXES |= {"latency_ms": (1, "predicted latency (ms)")}
FEW_IMAGES = 128  # that a file is calibrated on, if the space has none
RIVAL_REACH = 2.0  # a lever whose sketch diverges less than so many times the best one's is judged after a full refit


class Search:
    """A genetic search of a space within a budget, for one winner or for a `front` of so many. All ranks must call it.

    A resumed search goes through its rounds again, and finds their scores on its Scoreboard.
    """

    def __init__(
        self,
        run: Run,
        space: Space,
        fitness: Fitness,
        budget: Budget,
        spec: GeneticSpec,
        workshop: Workshop,
        front: int | None = None,
        rounds: int = 1,
    ) -> None:
        self.run, self.space, self.fitness, self.budget = run, space, fitness, budget
        self.spec, self.front, self.rounds, self.val_key = spec, front, rounds, fitness.task.val_key
        self.workshop = workshop
        self.board = Scoreboard(run, space, fitness)
        self.bests: list[Candidate] = []  # under each budget of the front; the last is the winner
        self.baselines: dict[str, Candidate] = {}  # by lever: what it reaches alone within the budget
        self.judged: dict[Genes, Score] = {}
        if budget.latency:
            budget.latency.keep_in(run.folder)

    def _in_time(self) -> list[Candidate]:
        """Return the candidates, but for those that have been timed over the budget."""
        latency, candidates = self.budget.latency, self.board.candidates
        return [own for own in candidates if not latency or latency.confirmed.get(own.genes, 0) <= latency.max_ms]

    def _winner(self) -> Candidate:
        """Return the best candidate; under a latency budget, the best that is timed within it."""
        ranked = {own.genes: own for own in sorted(self.board.candidates, key=lambda own: own.merit, reverse=True)}
        return ranked[self.budget.latency.first_within(list(ranked)) if self.budget.latency else next(iter(ranked))]

    def _levers(self, budget: Budget) -> dict[str, Candidate]:
        """Score what each lever reaches alone, and all kinds of part together, as `prune.py channels` has them."""
        found = {}
        for lever, genes in self.space.baselines(budget).items():
            ms = budget.latency.predicted_ms(genes) if budget.latency else None
            found[lever] = Candidate(genes, 0, self.board.race([genes])[0], *self.space.cost(genes), ms)
        return found

    def _judge(self, genes: Genes) -> Score | None:
        listed = self.board.recorded(("judged", genes), lambda: (score := self.fitness.judge(genes)) and [*score])
        if listed:
            self.judged[genes] = Score(*listed)
        return self.judged.get(genes)

    def _judged(self, best: Candidate, levers: Sequence[Candidate]) -> Candidate:
        """Return a budget's best candidate, unless a single lever does better, by the fitness's judge if it has one."""
        latency, reach = self.budget.latency, RIVAL_REACH * (best.score.divergence or math.inf)
        rivals = {own.genes: own for own in levers if (own.score.divergence or 0) <= reach and own.genes != best.genes}
        rivals = {genes: own for genes, own in rivals.items() if not latency or latency.is_within(genes)}
        if not rivals:
            return best
        finalists = [*rivals.values(), best]
        scores = {own: self._judge(own.genes) or own.score for own in finalists}
        theirs = ", ".join(scores[own].describe() for own in rivals.values())
        log(f"the best candidate has {scores[best].describe()}; simpler ways have {theirs}")
        return max(reversed(finalists), key=lambda own: scores[own].merit)

    def _round(self, start: Genes | None) -> None:
        """Search under each budget of the front, from the lowest to the highest."""
        budgets, board, levers, unused = front_budgets(self.budget, self.front or 1, self.space), self.board, [], 0
        for number, budget in enumerate(budgets):
            moves, starts = self.space.along(budget, start)
            levers.append(self._levers(budget))
            if levers[-1]:
                starts.insert(min(len(starts), 1), best_of(list(levers[-1].values())).genes)
            spec, before = share_of(self.spec, number, len(budgets), unused), board.candidates
            for candidates in evolve(moves, board.race, budget, spec, starts, before, rivals=len(budgets) == 1):
                board.note_generation(candidates, budget.own_cost, self.run)
            unused = sum(spec.sizes()) - (len(board.candidates) - len(before))
        self.space.release()
        winner, bests, self.baselines = self._winner(), [], levers[-1]
        for budget in budgets[:-1]:
            within = [own for own in self._in_time() if not budget.excess(self.space.cost(own.genes), own.genes)]
            bests.append(best_of(within or [winner]))
        self.bests = [self._judged(best, [*own.values()]) for best, own in zip([*bests, winner], levers, strict=True)]

    def _ship(self, model: Model, result: Result, folder: Path) -> Shipment:
        """A budget of latency was timed with every layer of int8 in integers, so its file has them so."""
        spec = ExportSpec(max_drop=None, float_layers=[]) if self.budget.latency else ExportSpec()
        has_accuracy = not self.workshop.start.card.untrained_head and self.fitness.task.test_metric in result
        examples = self.space.examples if self.space.examples.calibration else self.fitness.task.examples(FEW_IMAGES)
        return self.workshop.ship(model, folder, examples, spec, self.workshop.int8, has_accuracy=has_accuracy)

    def _write_baselines(self, winner: Genes, speedup: float) -> list[Point]:
        """Time each lever's network in the winner's runtime. `speedup` is the winner's."""
        rows, points, runtime = [], [], self.workshop.int8 or self.workshop.floats
        stopwatch = self.workshop.stopwatch.timing_in(runtime)
        for lever, candidate in self.baselines.items():
            genes = candidate.genes
            score = self.judged.get(genes, candidate.score)
            with operation("export", 1):
                own = speedup if genes == winner else 1 / stopwatch.share(self.space.build(genes), 1)
            row = replace(candidate, score=score).row(self.val_key)
            row.pop("generation")
            rows.append(
                {"lever": lever} | row | {"refitted": int(genes in self.judged), "speedup": own, "val_drop": score.drop}
            )
            points.append(
                Point(
                    f"{lever.replace(' ', ', ')} alone",
                    RUNTIMES[runtime].describe(),
                    own,
                    score.drop,
                    is_estimated=True,
                )
            )
        if self.space.levers:
            table = rows or pd.DataFrame(columns=["lever"])
            distributed.on_main(lambda: write_csv(self.run.folder / "baselines.csv", table))
        return points

    def _save_front(self, count: int, winner: tuple[Model, Result]) -> None:
        """Make, time and write the models of the front. The winner has been made already."""
        members, metric = (
            front_members(self._in_time(), self.bests, self.budget.own_cost),
            self.fitness.task.test_metric,
        )
        if len(members) < count:
            warn(f"the front has {len(members)} models, not {count}: no more candidates were within the budget")
        latency = self.budget.latency
        keys = [metric, f"{metric}_low", f"{metric}_high", "test_images", "macs", "params", "latency_ms", self.val_key]
        keys += ["image_size", "speedup", "drop", "drop_low", "drop_high"]
        rows, qualities = [], []
        for number, member in enumerate(members, 1):
            is_winner, name, arch = member is self.bests[-1], f"front-{number}", self.space.describe(member.genes)
            result = self.run.finished(name) or {}
            if json.dumps(result.get("arch")) != json.dumps(arch):
                made = (
                    winner if is_winner else self.fitness.make(member.genes, member.score, self.run, f"tuned-{number}")
                )
                (model, result), inner = made, self.run.fresh_inner(name)
                write_subnet(self.space, model, member.genes, inner.folder)
                result = result | self._ship(model, result, inner.folder).result
                if latency:
                    result |= {
                        "latency_ms": latency.start_ms * latency.stopwatch.share(model),
                        "start_latency_ms": latency.start_ms,
                    }
                inner.finish(result | {"arch": arch})
            result = result | {self.val_key: math.nan} if result[self.val_key] is None else result
            row = {"path": f"front-{number}/model.pt"} | {key: result.get(key) for key in keys}
            rows.append(row | {"winner": int(is_winner)})
            qualities.append(
                member.score._replace(fitness=result[self.val_key], divergence=result.get("val_divergence")).quality
            )
        if behind := [f"front-{n + 1}" for n in range(1, len(qualities)) if qualities[n] <= max(qualities[:n])]:
            warn(f"on validation data, a cheaper model of the front does as well as {', '.join(behind)}")
        distributed.on_main(lambda: write_csv(self.run.folder / "front.csv", rows))
        columns: Columns = {"path": ("front", str), "test": (f"test {metric}", str), "macs": ("MACs", format_count)}
        columns |= {"params": ("params", format_count), "latency_ms": ("ms", "{:.3g}".format)}
        log(format_table([row | {"test": describe_score(row, metric)} for row in rows], columns))
        log(f"the starting model takes {result['start_latency_ms']:.3g} ms")

    def __call__(self, start: Genes | None = None) -> Result:
        """Search from `start`, write the winner, the front and the report, and return the result."""
        space, run, latency, board = self.space, self.run, self.budget.latency, self.board
        finalists = forecast.total([self.fitness.finalist_costs()] * ((self.front or 1) + bool(space.levers)))
        scores = self.rounds * round(self.fitness.round_cost(self.spec, self.front))
        files = forecast.total([self.fitness.task.shipping_costs()] * (1 + (self.front or 0)))
        expect(space.preparation_costs() + Counter(score=scores, export=len(space.levers)) + finalists + files)
        space.fit_to(self.budget)
        for number in range(1, self.rounds + 1):
            self._round(start)
            start = self.bests[-1].genes
            self.fitness.after_round(start, run, number)
        winner, start_macs, candidates = self.bests[-1], space.start_cost().macs, board.candidates
        model, result = self.fitness.make(winner.genes, winner.score, run, "winner")
        write_subnet(space, model, winner.genes, run.folder)
        score = self.fitness.of_original(space.supernet)
        original = score and Candidate(
            space.largest(), 0, score, *space.start_cost(), latency.start_ms if latency else None
        )
        plotted = [*dict.fromkeys([*candidates, winner])]
        distributed.on_main(lambda: _plot_pareto(plotted, winner, original, self.val_key, run.folder / "pareto.png"))
        shipped, changes = self._ship(model, result, run.folder)
        levers = self._write_baselines(winner.genes, shipped["speedup"])
        if self.front:
            self._save_front(self.front, (model, result))
        if len(candidates) < self.rounds * sum(self.spec.sizes()):
            log(f"stopped early: all {len(candidates)} architectures within the budget have been scored")
        log(
            f"the winner has {winner.macs / start_macs:.0%} of the starting model's MACs: {space.to_list(winner.genes)}"
        )
        log(f"arch.json, candidates.csv and pareto.png are in {run.folder}")
        result = (
            result | shipped | {"arch": space.describe(winner.genes), "start_macs": start_macs} | self.budget.result()
        )
        result |= {"latency_ms": latency.confirmed[winner.genes]} if latency else {}
        self.workshop.report(run, model, result | shipped, changes, levers)
        result |= {"candidates": len(candidates), "search_seconds": board.seconds}
        return result | self.fitness.speed(len(candidates), board.seconds)


def _plot_pareto(
    candidates: Sequence[Candidate], winner: Candidate, original: Candidate | None, val_key: str, path: Path
) -> None:
    by_divergence, generations = winner.score.divergence is not None, [c.generation for c in candidates]
    y = {c: abs(c.score.quality) for c in candidates}
    with plots.figure(path, columns=2, size=(10, 4)) as panels:
        for axes, cost in zip(panels, ("latency_ms", "macs") if winner.latency_ms else ("macs", "params"), strict=True):
            front, (unit, label) = pareto_front(candidates, cost), AXES[cost]
            x = {c: getattr(c, cost) / unit for c in candidates}
            dots = axes.scatter(list(x.values()), list(y.values()), s=14, c=generations, alpha=0.8)
            axes.step([x[c] for c in front], [y[c] for c in front], "k", where="post", lw=1, label="Pareto front")
            axes.plot(x[winner], y[winner], "r*", markersize=14, label="winner")
            if original:
                axes.plot(getattr(original, cost) / unit, abs(original.score.quality), "kx", label="the original")
            axes.set(xlabel=label, ylabel="divergence from the original" if by_divergence else f"{val_key} (%)")
            axes.yaxis.set_inverted(by_divergence)
        panels[0].legend(loc="lower right")
        ticks = range(0, max(generations) + 1, 1 + max(generations) // 10)
        panels[1].figure.colorbar(dots, label="generation", ticks=ticks)
