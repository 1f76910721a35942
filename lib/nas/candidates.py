"""What a search deals in: scores, candidates and their Pareto front."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..genes import Genes


class Score(NamedTuple):
    """How well a candidate did."""

    fitness: float  # the task's validation score, such as accuracy
    loss: float = 0.0  # where it is measured, it settles the ties of a small validation set
    epochs: int = 0  # of fine-tuning
    divergence: float | None = None  # from the original's outputs. Where it is measured, it ranks in place of accuracy
    is_error: bool = False  # whether the fitness is best at its lowest
    images: int = 0  # that it was scored on, where candidates race on few and on more
    drop: float | None = None  # the points that it is taken to lose against the original, where that is estimated

    @property
    def effort(self) -> int:
        """What was spent on it. Scores are comparable only at the same effort."""
        return self.epochs or self.images

    @property
    def quality(self) -> float:
        """What a search raises."""
        if self.divergence is not None:
            return -self.divergence
        return -self.fitness if self.is_error else self.fitness

    def describe(self) -> str:
        """Write what ranks it as a phrase."""
        if self.divergence is not None:
            return f"divergence {self.divergence:.4g}"
        return f"{self.fitness:.2f}" + f" after {self.epochs} epoch(s)" * bool(self.epochs)

    @property
    def sort_key(self) -> tuple[float, ...]:
        """The key to sort by. A candidate that earned more effort is ahead of one that was dropped before it."""
        return self.effort, self.quality, -self.loss


@dataclass(frozen=True)
class Candidate:
    """A scored architecture, with its cost."""

    genes: Genes
    generation: int
    score: Score
    macs: int
    params: int
    latency_ms: float | None = None  # as predicted, under a latency budget

    @property
    def fitness(self) -> float:
        """Its validation score."""
        return self.score.fitness

    def row(self, fitness_name: str = "val_top1") -> dict[str, float]:
        """Return its columns of candidates.csv, with its fitness under this name."""
        score_columns = {"val_loss": self.score.loss, "epochs": self.score.epochs} if self.score.epochs else {}
        score_columns |= (
            {} if self.score.divergence is None else {"divergence": self.score.divergence, "images": self.score.images}
        )
        cost: dict[str, float] = {"macs": self.macs, "params": self.params}
        cost |= {} if self.latency_ms is None else {"latency_ms": self.latency_ms}
        return {"generation": self.generation, fitness_name: self.fitness} | score_columns | cost

    @property
    def sort_key(self) -> tuple[float, ...]:
        """The key to sort by. Of equally good candidates the cheaper is better."""
        return *self.score.sort_key, -self.macs, -self.params


def best_of(candidates: Sequence[Candidate]) -> Candidate:
    """Return the candidate of the highest merit."""
    return max(candidates, key=lambda candidate: candidate.sort_key)


def best(candidates: Sequence[Candidate], count: int) -> list[Candidate]:
    """Return so many of the best candidates, the best first."""
    return sorted(candidates, key=lambda candidate: candidate.sort_key, reverse=True)[:count]


def pareto_front(candidates: Sequence[Candidate], cost: str = "macs") -> list[Candidate]:
    """Return the candidates that are better than every one that costs no more, cheapest first."""
    front: list[Candidate] = []
    for candidate in sorted(candidates, key=lambda c: (getattr(c, cost), -c.score.quality)):
        if not front or candidate.score.quality > front[-1].score.quality:
            front.append(candidate)
    return front
