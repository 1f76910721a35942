"""What a search has found so far. It is kept in the run's last.pt, and a resumed search finds it there."""

import json
import time
from collections.abc import Callable, Sequence
from typing import Any

from .. import distributed
from ..genes import Genes
from ..runs import Run
from ..utils import UserError, format_count, log, operation, report_progress, write_csv
from .candidates import Candidate, Score, best_of, pareto_front
from .fitness import Fitness
from .space import Space


class Scoreboard:
    """Shares candidates among the ranks, and computes nothing twice. All ranks must call it."""

    def __init__(self, run: Run, space: Space, fitness: Fitness) -> None:
        self.run, self.space, self.fitness, self.digest = run, space, fitness, space.digest()
        self.known: dict[tuple[Genes, int], Score] = {}  # by the genes and the effort
        self.records: dict[str, Any] = {}
        self.seconds = 0.0  # of scoring
        self.candidates: Sequence[Candidate] = []
        self.history: list[dict[str, float]] = []
        if (saved := run.load_state("search")) is not None:
            if saved["fingerprint"] != self.digest:
                raise UserError("the starting weights have changed since this search began; start a new one")
            scores = ((space.from_list(listed), Score(*score)) for listed, *score in saved["scores"])
            self.known, self.seconds = {(genes, score.effort): score for genes, score in scores}, saved["seconds"]
            self.records = saved.get("records", {})
            log(f"resuming with {len(self.known)} scores on record")

    def _save(self) -> None:
        rows = [[self.space.to_list(genes), *score] for (genes, _), score in self.known.items()]
        state = {"fingerprint": self.digest, "scores": rows, "seconds": self.seconds, "records": self.records}
        self.run.save_state("search", state)

    def scores(self, networks: Sequence[Genes], effort: int) -> list[Score]:
        """Return the networks' scores. Each rank computes its share of those that are not on record."""
        new = sorted({genes for genes in networks if (genes, effort) not in self.known})  # so a share begins alike
        rank, ranks = distributed.rank(), distributed.world_size()
        for first in range(0, len(new), self.fitness.scored_together * ranks):
            began, some = time.perf_counter(), new[first : first + self.fitness.scored_together * ranks]
            mine = some[len(some) * rank // ranks : len(some) * (rank + 1) // ranks]
            with operation("score", sum(self.fitness.cost(genes, effort) for genes in some)):
                scores = [score for share in distributed.gather(self.fitness.scores(mine, effort)) for score in share]
            self.known |= {(genes, effort): score for genes, score in zip(some, scores, strict=True)}
            self.seconds += time.perf_counter() - began
            self._save()
            report_progress(f"score {len(self.known)}  {', '.join(own.describe() for own in scores[:4])}", seldom=True)
        return [self.known[genes, effort] for genes in networks]

    def race(self, networks: Sequence[Genes]) -> Sequence[Score]:
        """Return the scores of one generation."""
        return self.fitness.race(self.scores, networks)

    def recorded(self, key: Any, compute: Callable[[], Any]) -> Any:
        """Return the plain values that `compute()` gives, or those that are on record under this key."""
        if repr(key) not in self.records:
            self.records[repr(key)] = compute()
            self._save()
        return self.records[repr(key)]

    def note_generation(self, candidates: Sequence[Candidate], cost: str, run: Run) -> None:
        """Take these as all candidates so far, and write a run's tables. Their Pareto front runs along `cost`."""
        self.candidates, best, generation = candidates, best_of(candidates), len(self.history)
        row, val_key = (
            {"generation": generation, "candidates": len(candidates), "seconds": self.seconds},
            self.fitness.task.val_key,
        )
        own = {
            key: value for key, value in best.row(val_key).items() if key not in (*row, "val_loss", "epochs", "images")
        }
        self.history.append(row | own)
        run.record(self.history, len(candidates))
        front = set(pareto_front(candidates, cost))
        rows = [
            candidate.row(val_key)
            | {"pareto": int(candidate in front), "arch": json.dumps(self.space.to_list(candidate.genes))}
            for candidate in candidates
        ]
        distributed.on_main(lambda: write_csv(run.folder / "candidates.csv", rows))
        report_progress(f"generation {generation}  best {best.score.describe()} at {format_count(best.macs)} MACs")
