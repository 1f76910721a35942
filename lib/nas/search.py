"""Running a search: sharing its candidates among the ranks, keeping their scores, and writing its winners."""

import json
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from .. import distributed
from ..checkpoint import save_model
from ..genes import Genes
from ..models import Model
from ..profiling import Budget, Stopwatch
from ..runs import Result, Run
from ..utils import (
    Columns,
    Progress,
    UserError,
    describe_score,
    format_count,
    format_table,
    log,
    plots,
    warn,
    write_csv,
    write_json,
)
from .candidates import Candidate, Score, best_of, pareto_front
from .fitness import Fitness
from .front import front_budgets, front_members, share_of
from .genetic import GeneticSpec, evolve
from .space import Space

AXES = {"macs": (1e6, "MACs (millions)"), "params": (1e3, "parameters (thousands)")}
AXES |= {"latency_ms": (1, "predicted latency (ms)")}


class Search:
    """A genetic search of a space within a budget, for one winner or for a `front` of so many. All ranks must call it.

    Every score is kept in the run's last.pt. A resumed search goes through its rounds again, and finds them there.
    """

    def __init__(
        self,
        run: Run,
        space: Space,
        fitness: Fitness,
        budget: Budget,
        spec: GeneticSpec,
        front: int | None = None,
        rounds: int = 1,
    ) -> None:
        self.run, self.space, self.fitness, self.budget = run, space, fitness, budget
        self.spec, self.front, self.rounds = spec, front, rounds
        self.digest, self.val_key = space.digest(), fitness.task.val_key
        self.known: dict[tuple[Genes, int], Score] = {}  # by the genes and the epochs of training
        self.seconds = 0.0
        self.candidates: Sequence[Candidate] = []
        self.bests: list[Candidate] = []  # under each budget of the front; the last is the winner
        self.history: list[dict[str, float]] = []
        if (saved := run.load_state("search")) is not None:
            if saved["fingerprint"] != self.digest:
                raise UserError("the starting weights have changed since this search began; start a new one")
            scores = ((space.from_list(listed), Score(*score)) for listed, *score in saved["scores"])
            self.known, self.seconds = {(genes, score.epochs): score for genes, score in scores}, saved["seconds"]
            log(f"resuming with {len(self.known)} scores on record")
        if budget.latency:
            budget.latency.keep_in(run.folder)
        self.expected = rounds * fitness.evaluations(spec, front)
        self.progress = Progress(self.expected, min(self.expected, len(self.known)), unit="score")

    def _scores(self, networks: Sequence[Genes], epochs: int) -> list[Score]:
        """Return the networks' scores. Each rank computes its share of those that are not on record."""
        new = sorted({genes for genes in networks if (genes, epochs) not in self.known})  # so a share begins alike
        rank, ranks = distributed.rank(), distributed.world_size()
        for first in range(0, len(new), self.fitness.scored_together * ranks):
            began, some = time.perf_counter(), new[first : first + self.fitness.scored_together * ranks]
            mine = self.fitness.scores(some[len(some) * rank // ranks : len(some) * (rank + 1) // ranks], epochs)
            scores = [score for share in distributed.gather(mine) for score in share]
            self.known |= {(genes, epochs): score for genes, score in zip(some, scores, strict=True)}
            self.seconds += time.perf_counter() - began
            rows = [[self.space.to_list(genes), *score] for (genes, _), score in self.known.items()]
            self.run.save_state("search", {"fingerprint": self.digest, "scores": rows, "seconds": self.seconds})
            self.progress.advance(len(some) - 1)
            self.progress.tick(", ".join(score.describe() for score in scores[:4]))
        return [self.known[genes, epochs] for genes in networks]

    def _note_generation(self, candidates: Sequence[Candidate]) -> None:
        self.candidates, best, generation = candidates, best_of(candidates), len(self.history)
        row = {"generation": generation, "candidates": len(candidates), "seconds": self.seconds}
        own = {key: value for key, value in best.row(self.val_key).items() if key not in (*row, "val_loss", "epochs")}
        self.history.append(row | own)
        self.run.record(self.history, len(candidates))
        front = set(pareto_front(candidates, self.budget.own_cost))
        rows = [
            candidate.row(self.val_key)
            | {"pareto": int(candidate in front), "arch": json.dumps(self.space.to_list(candidate.genes))}
            for candidate in candidates
        ]
        distributed.on_main(lambda: write_csv(self.run.folder / "candidates.csv", rows))
        self.progress.report(f"generation {generation}  best {best.score.describe()} at {format_count(best.macs)} MACs")

    def _in_time(self) -> list[Candidate]:
        """Return the candidates, but for those that have been timed over the budget."""
        latency = self.budget.latency
        return [own for own in self.candidates if not latency or latency.confirmed.get(own.genes, 0) <= latency.max_ms]

    def _winner(self) -> Candidate:
        """Return the best candidate; under a latency budget, the best that is timed within it."""
        ranked = {own.genes: own for own in sorted(self.candidates, key=lambda own: own.merit, reverse=True)}
        return (
            ranked[self.budget.latency.first_within(list(ranked))] if self.budget.latency else best_of(self.candidates)
        )

    def _judged(self, best: Candidate, start: Genes | None) -> Candidate:
        """Return a budget's best candidate, unless the fitness's judge prefers the one that its search started from."""
        rival = next((candidate for candidate in self.candidates if candidate.genes == start), best)
        if rival is best or (ours := self.fitness.judge(best.genes)) is None:
            return best
        if self.budget.latency and not self.budget.latency.is_within(rival.genes):
            return best
        ours, theirs = distributed.gather([ours, self.fitness.judge(rival.genes) or ours])[0]
        log(f"after a full refit, the best candidate has {ours.describe()}, and the first {theirs.describe()}")
        return best if ours.merit > theirs.merit else rival

    def _round(self, start: Genes | None) -> None:
        """Search under each budget of the front, from the lowest to the highest."""
        budgets, fitness = (
            front_budgets(self.budget, self.front or 1, self.space),
            partial(self.fitness.race, self._scores),
        )
        starts, unused = [], 0
        for number, budget in enumerate(budgets):
            moves, first = self.space.along(budget, start)
            spec, before = share_of(self.spec, number, len(budgets), unused), self.candidates
            for candidates in evolve(moves, fitness, budget, spec, first, before, rivals=len(budgets) == 1):
                self._note_generation(candidates)
            unused = sum(spec.sizes()) - (len(self.candidates) - len(before))
            starts.append(first)
        winner, bests = self._winner(), []
        for budget in budgets[:-1]:
            within = [own for own in self._in_time() if not budget.excess(self.space.cost(own.genes), own.genes)]
            bests.append(best_of(within or [winner]))
        self.bests = [*map(self._judged, [*bests, winner], starts)]

    def _write(self, model: Model, genes: Genes, folder: Path) -> None:
        save_model(model, folder / "model.pt")
        write_json(folder / "arch.json", self.space.describe(genes), indent=None)
        write_json(folder / "space.json", self.space.to_json(), indent=None)

    def _save_front(self, count: int, stopwatch: Stopwatch, winner: tuple[Model, Result]) -> None:
        """Make, time and write the models of the front. The winner has been made already."""
        members, metric = (
            front_members(self._in_time(), self.bests, self.budget.own_cost),
            self.fitness.task.test_metric,
        )
        if len(members) < count:
            warn(f"the front has {len(members)} models, not {count}: no more candidates were within the budget")
        start_ms = self.budget.latency.start_ms if self.budget.latency else stopwatch.start_ms()
        keys = metric, f"{metric}_low", f"{metric}_high", "test_images", "macs", "params", "latency_ms", self.val_key
        rows, qualities = [], []
        for number, member in enumerate(members, 1):
            is_winner = member is self.bests[-1]
            model, result = (
                winner if is_winner else self.fitness.make(member.genes, member.score, self.run, f"tuned-{number}")
            )
            result = result | {"latency_ms": start_ms * stopwatch.share(model), "start_latency_ms": start_ms}
            inner = self.run.fresh_inner(f"front-{number}")
            distributed.on_main(partial(self._write, model, member.genes, inner.folder))
            inner.finish(result | {"arch": self.space.describe(member.genes)})
            rows.append({"path": f"front-{number}/model.pt"} | {key: result[key] for key in keys})
            qualities.append(
                member.score._replace(fitness=result[self.val_key], divergence=result.get("val_divergence")).quality
            )
        if behind := [f"front-{n + 1}" for n in range(1, len(qualities)) if qualities[n] <= max(qualities[:n])]:
            warn(f"on validation data, a cheaper model of the front does as well as {', '.join(behind)}")
        distributed.on_main(lambda: write_csv(self.run.folder / "front.csv", rows))
        columns: Columns = {"path": ("front", str), "test": (f"test {metric}", str), "macs": ("MACs", format_count)}
        columns |= {"params": ("params", format_count), "latency_ms": ("ms", "{:.3g}".format)}
        log(format_table([row | {"test": describe_score(row, metric)} for row in rows], columns))
        log(f"the starting model takes {start_ms:.3g} ms")

    def __call__(self, start: Genes | None = None, stopwatch: Stopwatch | None = None) -> Result:
        """Search from `start`, write the winner and the front, which the stopwatch times, and return the result."""
        space, run, latency = self.space, self.run, self.budget.latency
        space.fit_to(self.budget)
        for number in range(1, self.rounds + 1):
            self._round(start)
            start = self.bests[-1].genes
            self.fitness.after_round(start, run, number)
        self.progress.close()
        winner, start_macs = self.bests[-1], space.start_cost().macs
        model, result = self.fitness.make(winner.genes, winner.score, run, "winner")
        if self.front and stopwatch:
            self._save_front(self.front, stopwatch, (model, result))
        distributed.on_main(lambda: self._write(model, winner.genes, run.folder))
        distributed.on_main(lambda: _plot_pareto(self.candidates, winner, self.val_key, run.folder / "pareto.png"))
        if len(self.known) < self.expected:
            log(f"stopped early: all {len(self.candidates)} architectures within the budget have been scored")
        log(
            f"the winner has {winner.macs / start_macs:.0%} of the starting model's MACs: {space.to_list(winner.genes)}"
        )
        log(f"arch.json, candidates.csv and pareto.png are in {run.folder}")
        result = result | {"arch": space.describe(winner.genes), "start_macs": start_macs} | self.budget.result()
        result |= {"latency_ms": latency.confirmed[winner.genes]} if latency else {}
        result |= {"candidates": len(self.candidates), "search_seconds": self.seconds}
        return result | self.fitness.speed(len(self.candidates), self.seconds)


def _plot_pareto(candidates: Sequence[Candidate], winner: Candidate, val_key: str, path: Path) -> None:
    by_divergence, generations = winner.score.divergence is not None, [c.generation for c in candidates]
    y = {c: abs(c.score.quality) for c in candidates}
    with plots.figure(path, columns=2, size=(10, 4)) as panels:
        for axes, cost in zip(panels, ("latency_ms", "macs") if winner.latency_ms else ("macs", "params"), strict=True):
            front, (unit, label) = pareto_front(candidates, cost), AXES[cost]
            x = {c: getattr(c, cost) / unit for c in candidates}
            dots = axes.scatter(list(x.values()), list(y.values()), s=14, c=generations, alpha=0.8)
            axes.step([x[c] for c in front], [y[c] for c in front], "k", where="post", lw=1, label="Pareto front")
            axes.plot(x[winner], y[winner], "r*", markersize=14, label="winner")
            axes.set(xlabel=label, ylabel="divergence from the original" if by_divergence else f"{val_key} (%)")
            axes.yaxis.set_inverted(by_divergence)
        panels[0].legend(loc="lower right")
        ticks = range(0, max(generations) + 1, 1 + max(generations) // 10)
        panels[1].figure.colorbar(dots, label="generation", ticks=ticks)
