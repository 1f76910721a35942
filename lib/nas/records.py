"""A search's records: the scores that make it resumable, the table of candidates, and the Pareto plot."""

import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from .. import distributed, plots
from ..errors import UserError
from ..files import write_csv
from ..log import Progress, say
from ..models.architecture import Arch, arch_from_json, arch_to_json
from ..run import Run
from .genetic import Candidate, pareto_front

__all__ = ["RecordedFitness", "write_candidates"]


class RecordedFitness:
    """Shares candidates out among the ranks, and keeps every score in last.pt so that none is computed twice.

    `fingerprint` stands for all that the scores depend on. Each rank scores up to `chunk` candidates between saves.
    """

    def __init__(
        self,
        fitness: Callable[[Sequence[Arch]], Sequence[float]],
        run: Run,
        fingerprint: str,
        expected: int,
        chunk: int,
    ) -> None:
        self.fitness, self.run, self.fingerprint, self.chunk = fitness, run, fingerprint, chunk
        self.scores: dict[Arch, float] = {}
        self.seconds = 0.0
        self.computed = 0  # by this process and its peers, not by the run before a resume
        if (saved := run.load_state("search")) is not None:
            if saved["fingerprint"] != fingerprint:
                raise UserError("the supernet has changed since this search began; start a new search")
            self.scores = {arch_from_json(arch): score for arch, score in saved["scores"]}
            self.seconds = saved["seconds"]
            say(f"resuming with {len(self.scores)} scores on record")
        self.progress = Progress(expected, min(expected, len(self.scores)), unit="candidate")

    def __call__(self, archs: Sequence[Arch]) -> list[float]:
        new = sorted(set(archs) - set(self.scores))  # sorted, so that a rank's candidates begin alike
        rank, ranks = distributed.rank(), distributed.world_size()
        for start in range(0, len(new), self.chunk * ranks):
            began, chunk = time.perf_counter(), new[start : start + self.chunk * ranks]
            mine = chunk[len(chunk) * rank // ranks : len(chunk) * (rank + 1) // ranks]
            shares = distributed.gather(list(self.fitness(mine)))
            self.scores.update(zip(chunk, (score for share in shares for score in share), strict=True))
            self.seconds += time.perf_counter() - began
            self.computed += len(chunk)
            scores = [[arch_to_json(arch), score] for arch, score in self.scores.items()]
            self.run.save_state("search", {"fingerprint": self.fingerprint, "scores": scores, "seconds": self.seconds})
            self.progress.advance(len(chunk))
        return [self.scores[arch] for arch in archs]


def write_candidates(candidates: Sequence[Candidate], folder: Path) -> None:
    """candidates.csv, in the order of their making."""
    front = set(pareto_front(candidates))
    rows = [
        {"generation": c.generation, "val_top1": c.fitness, "macs": c.macs, "params": c.params}
        | {"pareto": int(c in front), "arch": json.dumps(arch_to_json(c.arch))}
        for c in candidates
    ]
    write_csv(folder / "candidates.csv", rows)


def plot_pareto(candidates: Sequence[Candidate], winner: Candidate, path: Path) -> None:
    with plots.figure(path, columns=2, size=(10, 4)) as panels:
        for axes, cost, unit, label in zip(
            panels, ("macs", "params"), (1e6, 1e3), ("MACs (millions)", "parameters (thousands)"), strict=True
        ):
            front = pareto_front(candidates, cost)
            x = {c: getattr(c, cost) / unit for c in candidates}
            generations = [c.generation for c in candidates]
            dots = axes.scatter(list(x.values()), [c.fitness for c in candidates], s=14, c=generations, alpha=0.8)
            axes.step([x[c] for c in front], [c.fitness for c in front], "k", where="post", lw=1, label="Pareto front")
            axes.plot(x[winner], winner.fitness, "r*", markersize=14, label="winner")
            axes.set(xlabel=label, ylabel="validation accuracy (%)")
        panels[0].legend(loc="lower right")
        panels[1].figure.colorbar(
            dots, label="generation", ticks=range(0, max(generations) + 1, 1 + max(generations) // 10)
        )
