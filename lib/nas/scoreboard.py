"""What a search has computed so far. It is kept in the run's last.pt, so a resumed search computes nothing twice."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar, cast

from .. import distributed
from ..genes import Genes
from ..profiling import Budget
from ..runs import Run
from ..utils import UserError, format_count, log, operation, report_progress, write_csv
from .candidates import Candidate, Score, best_of, pareto_front
from .fitness import Fitness

T = TypeVar("T")


class SearchRecord:
    """The content of a search's last.pt. `digest` stands for the weights that it started from."""

    def __init__(self, run: Run, digest: str) -> None:
        saved = run.load_state("search") or {}
        if saved.get("fingerprint") not in (None, digest):
            raise UserError(
                "the starting weights or the pictures have changed since this search began; start a new one"
            )
        self.run, self.digest = run, digest
        self.scores: list[list] = saved.get("scores", [])  # each is a network as a list, and the fields of its Score
        self.seconds: float = saved.get("seconds", 0.0)  # of scoring
        self._values: dict[str, object] = saved.get("records", {})
        if saved:
            log(f"resuming with {len(self.scores)} scores on record")

    def save(self) -> None:
        """Write last.pt. All ranks must call it."""
        state = {"fingerprint": self.digest, "scores": self.scores, "seconds": self.seconds, "records": self._values}
        self.run.save_state("search", state)

    def computed_once(self, key: object, compute: Callable[[], T]) -> T:
        """Return the plain values or tensors that `compute()` gives, or those that are on record under this key."""
        if repr(key) not in self._values:
            self._values[repr(key)] = compute()
            self.save()
        return cast(T, self._values[repr(key)])


class Scoreboard:
    """Scores networks by a fitness, and keeps all candidates. The ranks share the work, and all must call it."""

    def __init__(self, fitness: Fitness, run: Run, record: SearchRecord | None = None) -> None:
        self.fitness, self.space, self.run = fitness, fitness.space, run
        self.record = record or SearchRecord(run, self.space.digest())
        scores = ((self.space.from_list(gene_list), Score(*score)) for gene_list, *score in self.record.scores)
        self._known = {(genes, score.effort): score for genes, score in scores}
        self.candidates: list[Candidate] = []
        self._history: list[dict[str, float]] = []

    def _scores(self, networks: Sequence[Genes], effort: int) -> list[Score]:
        """Each rank computes its share of the scores that are not on record."""
        new = sorted({genes for genes in networks if (genes, effort) not in self._known})  # so a share begins alike
        rank, ranks = distributed.rank(), distributed.world_size()
        between_saves = self.fitness.candidates_per_save * ranks
        for first in range(0, len(new), between_saves):
            began, chunk = time.perf_counter(), new[first : first + between_saves]
            rank_networks = chunk[len(chunk) * rank // ranks : len(chunk) * (rank + 1) // ranks]
            with operation("score", sum(self.fitness.cost(genes, effort) for genes in chunk)):
                scores = [
                    score for share in distributed.gather(self.fitness.scores(rank_networks, effort)) for score in share
                ]
            for genes, score in zip(chunk, scores, strict=True):
                self._known[genes, effort] = score
                self.record.scores.append([self.space.to_list(genes), *score])
            self.record.seconds += time.perf_counter() - began
            self.record.save()
            described = ", ".join(score.describe() for score in scores[:4])
            report_progress(f"score {len(self._known)}  {described}", seldom=True)
        return [self._known[genes, effort] for genes in networks]

    def as_candidates(self, networks: Sequence[Genes], budget: Budget, generation: int = 0) -> list[Candidate]:
        """Score networks that are compared with each other, and do not keep them among the candidates."""
        candidates = []
        for genes, score in zip(networks, self.fitness.score_in_rounds(self._scores, networks), strict=True):
            latency_ms = budget.latency.predicted_ms(genes) if budget.latency else None
            candidates.append(Candidate(genes, generation, score, *self.space.cost(genes), latency_ms))
        return candidates

    def score_generation(self, networks: Sequence[Genes], budget: Budget) -> list[Candidate]:
        """Score the next generation, keep its candidates, and write the run's tables."""
        if not networks:
            return []
        generation = self.as_candidates(networks, budget, len(self._history))
        self.candidates = self.candidates + generation
        self._write_tables(budget.own_cost)
        return generation

    def replace_score(self, candidate: Candidate, score: Score) -> Candidate:
        """Give a candidate the score that it has since its weights have changed, and return it."""
        rescored = replace(candidate, score=score)
        self._known[candidate.genes, score.effort] = score
        self.candidates = [rescored if other.genes == candidate.genes else other for other in self.candidates]
        return rescored

    def _write_tables(self, cost: str) -> None:
        """The Pareto front runs along this `cost`."""
        best, generation, name = best_of(self.candidates), len(self._history), self.fitness.name
        row = {"generation": generation, "candidates": len(self.candidates), "seconds": self.record.seconds}
        left_out = (*row, "val_loss", "epochs", "images")
        self._history.append(row | {key: value for key, value in best.row(name).items() if key not in left_out})
        self.run.record(self._history, len(self.candidates))
        front = set(pareto_front(self.candidates, cost))
        rows = [
            candidate.row(name)
            | {"pareto": int(candidate in front), "arch": json.dumps(self.space.to_list(candidate.genes))}
            for candidate in self.candidates
        ]
        distributed.on_main(lambda: write_csv(self.run.folder / "candidates.csv", rows))
        report_progress(f"generation {generation}  best {best.score.describe()} at {format_count(best.macs)} MACs")
