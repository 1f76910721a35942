"""A search's records: the scores that make it resumable, the table of candidates, the winner, the front, the plot."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from .. import distributed
from ..checkpoint import save_model
from ..classification import describe_result
from ..models import Classifier, Cost
from ..profiling import Stopwatch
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
from .candidates import Budget, Candidate, Score, best_of, pareto_front
from .fitness import Fitness
from .front import front_budgets, front_members, share_of
from .genetic import GeneticSpec, evolve
from .interface import A, SearchSpace, from_lists, to_lists
from .parts import PartSpace

Candidates = Sequence[Candidate[Any]]
Make = Callable[[Any, str], tuple[Classifier, Result]]  # from an architecture and a folder's name
AXES = {"macs": (1e6, "MACs (millions)"), "params": (1e3, "parameters (thousands)")}
AXES |= {"latency_ms": (1, "predicted latency (ms)")}


class SearchRecord:
    """Shares candidates out among the ranks, and keeps every score in last.pt so that none is computed twice.

    `fingerprint` stands for all that the scores depend on. Each rank scores up to `chunk` candidates between saves.
    With `front`, the search is for so many models, which the `stopwatch` times. `val_key` says what a fitness is.
    """

    def __init__(
        self,
        run: Run,
        fingerprint: str,
        expected: int,
        chunk: int,
        budget: Budget,
        front: int | None = None,
        stopwatch: Stopwatch | None = None,
        val_key: str = "val_top1",
    ) -> None:
        self.budget, self.front, self.stopwatch, self.val_key = budget, front, stopwatch, val_key
        self.run, self.fingerprint, self.expected, self.chunk = run, fingerprint, expected, chunk
        self.known: dict[tuple[Any, int], Score] = {}
        self.seconds = 0.0
        self.candidates: Candidates = []
        self.bests: Candidates = []  # under each budget of the front
        self.history: list[dict[str, float]] = []
        if (saved := run.load_state("search")) is not None:
            if saved["fingerprint"] != fingerprint:
                raise UserError("the starting weights have changed since this search began; start a new one")
            scores = ((from_lists(arch), Score(*score)) for arch, *score in saved["scores"])
            self.known, self.seconds = {(arch, score.epochs): score for arch, score in scores}, saved["seconds"]
            log(f"resuming with {len(self.known)} scores on record")
        if budget.latency:
            budget.latency.keep_in(run.folder)
        self.progress = Progress(expected, min(expected, len(self.known)), unit="score")

    def shared(self, fitness: Fitness, epochs: int = 0) -> Fitness:
        """Wrap a fitness that all ranks then call together: each computes its share of what is not on record."""

        def scores(archs: Sequence[Any]) -> list[Score]:
            new = sorted({arch for arch in archs if (arch, epochs) not in self.known})  # so a share begins alike
            step = self.chunk * distributed.world_size()
            for start in range(0, len(new), step):
                self._add(fitness, new[start : start + step], epochs)
            return [self.known[arch, epochs] for arch in archs]

        return scores

    def _add(self, fitness: Fitness, archs: Sequence[Any], epochs: int) -> None:
        began, rank, ranks = time.perf_counter(), distributed.rank(), distributed.world_size()
        shares = distributed.gather(fitness(archs[len(archs) * rank // ranks : len(archs) * (rank + 1) // ranks]))
        scores = [score for share in shares for score in share]
        self.known |= {(arch, epochs): score for arch, score in zip(archs, scores, strict=True)}
        self.seconds += time.perf_counter() - began
        rows = [[to_lists(arch), *score] for (arch, _), score in self.known.items()]
        self.run.save_state("search", {"fingerprint": self.fingerprint, "scores": rows, "seconds": self.seconds})
        self.progress.advance(len(archs) - 1)
        self.progress.tick(", ".join(score.describe() for score in scores[:4]))

    def _note_generation(self, candidates: Candidates) -> None:
        self.candidates, best, generation = candidates, best_of(candidates), len(self.history)
        row = {"generation": generation, "candidates": len(candidates), "seconds": self.seconds}
        self.history.append(
            row | {key: x for key, x in best.row(self.val_key).items() if key not in (*row, "val_loss", "epochs")}
        )
        self.run.record(self.history, len(candidates))
        path, front = self.run.folder / "candidates.csv", set(pareto_front(candidates, self.budget.own_cost))
        rows = [
            c.row(self.val_key) | {"pareto": int(c in front), "arch": json.dumps(to_lists(c.arch))} for c in candidates
        ]
        distributed.on_main(lambda: write_csv(path, rows))
        self.progress.report(f"generation {generation}  best {best.score.describe()} at {format_count(best.macs)} MACs")

    def follow(self, generations: Iterable[Candidates]) -> Candidate[Any]:
        """Run a search, writing each generation down. Returns the winner so far."""
        for candidates in generations:
            self._note_generation(candidates)
        self.winner = self.budget.winner(self.candidates)
        return self.winner

    def search(
        self,
        space: SearchSpace[A],
        fitness: Fitness,
        cost: Callable[[A], Cost],
        spec: GeneticSpec,
        start: A | None,
        judge: Callable[[A], Score] | None = None,
    ) -> Candidate[A]:
        """`follow` a genetic search, which for a front goes from the lowest of its budgets to the highest.

        A `judge` is a fitness that is too slow for all candidates. It settles whether a budget's best beats its start.
        """
        smallest, starts = space.smallest(), []
        if self.budget.latency and isinstance(space, PartSpace):
            self.budget.latency.aim(lambda: space.along(self.budget, None)[1])
        anchors: list[Cost] = [*map(cost, space.updates)] if isinstance(space, PartSpace) else []
        budgets = front_budgets(self.budget, self.front or 1, smallest, cost(smallest), cost(space.largest()), anchors)

        def generations() -> Iterator[Candidates]:
            unused = 0
            for number, budget in enumerate(budgets):
                moves, first = space.along(budget, start)
                starts.append(first)
                own, before = share_of(spec, number, len(budgets), unused), self.candidates
                yield from evolve(moves, fitness, cost, budget, own, first, before, len(budgets) == 1)
                unused = sum(own.sizes()) - (len(self.candidates) - len(before))

        def checked(best: Candidate[A], first: A | None) -> Candidate[A]:
            rival = next((c for c in self.candidates if c.arch == first), best)
            if judge is None or rival is best or (self.budget.latency and not self.budget.latency.is_within(first)):
                return best
            ours, theirs = distributed.gather([judge(best.arch), judge(rival.arch)])[0]
            log(f"after a full refit, the best candidate has {ours.describe()}, and the first {theirs.describe()}")
            return best if ours.merit > theirs.merit else rival

        winner = self.follow(generations())
        lower = (
            [c for c in self._not_late() if not own.excess(cost(c.arch), c.arch)] or [winner] for own in budgets[:-1]
        )
        self.bests = [*map(checked, [*map(best_of, lower), winner], starts)]
        self.winner = self.bests[-1]
        return self.winner

    def _not_late(self) -> Candidates:
        """The candidates, but for those that have been timed over the budget."""
        latency = self.budget.latency
        return [c for c in self.candidates if not latency or latency.confirmed.get(c.arch, 0) <= latency.max_ms]

    def save_front(self, space: SearchSpace[Any], make: Make, winner: tuple[Classifier, Result]) -> None:
        """Make, time and write the models of the front, if one is wanted. The winner has been made already."""
        if not (self.front and self.stopwatch):
            return
        members, rows = front_members(self._not_late(), self.bests, self.budget.own_cost), []
        if len(members) < self.front:
            warn(f"the front has {len(members)} models, not {self.front}: no more candidates were within the budget")
        start_ms = self.budget.latency.start_ms if self.budget.latency else self.stopwatch.start_ms()
        qualities: list[float] = []
        for number, member in enumerate(members, 1):
            model, result = winner if member is self.winner else make(member.arch, f"tuned-{number}")
            result = result | {"latency_ms": start_ms * self.stopwatch.share(model), "start_latency_ms": start_ms}
            inner = self.run.fresh_inner(f"front-{number}")
            distributed.on_main(partial(_write_model, model, space, member.arch, inner.folder))
            inner.finish(result | {"arch": space.describe(member.arch)})
            metric = "agreement" if "agreement" in result else "top1"
            keys = (
                metric,
                f"{metric}_low",
                f"{metric}_high",
                "test_images",
                "macs",
                "params",
                "latency_ms",
                self.val_key,
            )
            figures = {key: result[key] for key in keys}
            rows.append({"path": f"front-{number}/model.pt"} | figures)
            qualities.append(Score(result[self.val_key], divergence=result.get("val_divergence")).quality)
        if behind := [f"front-{n + 1}" for n in range(1, len(qualities)) if qualities[n] <= max(qualities[:n])]:
            warn(f"on validation data, a cheaper model of the front does as well as {', '.join(behind)}")
        distributed.on_main(lambda: write_csv(self.run.folder / "front.csv", rows))
        columns: Columns = {"path": ("front", str), "test": (f"test {metric}", str), "macs": ("MACs", format_count)}
        shown = [row | {"test": describe_score(row, metric)} for row in rows]
        columns |= {"params": ("params", format_count), "latency_ms": ("ms", "{:.3g}".format)}
        log(f"{format_table(shown, columns)}\nthe starting model takes {start_ms:.3g} ms")

    def finish(self, model: Classifier, space: SearchSpace[Any], start: Cost, result: Result) -> Result:
        """Write the winner's files, and its result with the search's own keys. `start` is the starting model's cost."""
        winner, folder, latency = self.winner, self.run.folder, self.budget.latency
        self.progress.close()
        distributed.on_main(lambda: _write_model(model, space, winner.arch, folder))
        distributed.on_main(lambda: _plot_pareto(self.candidates, winner, self.val_key, folder / "pareto.png"))
        if len(self.known) < self.expected:
            log(f"stopped early: all {len(self.candidates)} architectures within the budget have been scored")
        log(f"winner: {describe_result(result)}; {winner.macs / start.macs:.0%} of the starting model's MACs")
        timed = latency.metrics(winner.arch) if latency else {}
        if timed:
            log(f"it is timed at {timed['latency_ms']:.3g} ms, within {timed['max_latency_ms']:.3g}")
        log(f"architecture: {to_lists(winner.arch)}")
        log(f"arch.json, candidates.csv and pareto.png are in {folder}")
        limits = self.budget.limits() | {"start_macs": start.macs} | timed
        effort = {"candidates": len(self.candidates), "search_seconds": self.seconds}
        return self.run.finish(result | {"arch": space.describe(winner.arch)} | limits | effort)


def _write_model(model: Classifier, space: SearchSpace[Any], arch: Any, folder: Path) -> None:
    save_model(model, folder / "model.pt")
    write_json(folder / "arch.json", space.describe(arch), indent=None)
    write_json(folder / "space.json", space.to_json(), indent=None)


def _plot_pareto(candidates: Candidates, winner: Candidate[Any], val_key: str, path: Path) -> None:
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
