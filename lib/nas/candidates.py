"""What a search deals in: budgets, scores, candidates and their Pareto front."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from ..errors import UserError
from ..log import amount
from ..models.architecture import Cost
from .latency import LatencyBudget

__all__ = ["Budget", "Candidate", "Score", "best_of", "pareto_front"]

A = TypeVar("A", bound=Hashable)  # an architecture: a resnet_nas's, or a table's key


@dataclass(frozen=True)
class Budget:
    macs: int | None = None
    params: int | None = None
    latency: LatencyBudget | None = None

    def excess(self, cost: Cost, arch: Any = None) -> float:
        """0 within the budget; otherwise by what share it is overspent. A latency needs the architecture."""
        limits = ((cost.macs, self.macs), (cost.params, self.params))
        late = self.latency.excess(arch) if self.latency else 0.0
        return late + sum(max(0, spent - limit) / max(1, limit) for spent, limit in limits if limit is not None)

    def winner(self, candidates: "Sequence[Candidate[Any]]") -> "Candidate[Any]":
        """The best, among those that are timed within the budget if it has a latency."""
        if self.latency is None:
            return best_of(candidates)
        ranked = {c.arch: c for c in sorted(candidates, key=lambda candidate: candidate.merit, reverse=True)}
        return ranked[self.latency.first_within(list(ranked))]

    def limits(self) -> dict[str, int | None]:
        return {"max_macs": self.macs, "max_params": self.params}

    def require(self, least: Cost) -> None:
        for name, limit, needed in (("macs", self.macs, least.macs), ("params", self.params, least.params)):
            if limit is not None and limit < needed:
                raise UserError(
                    f"no architecture fits --max-{name} {limit}; the smallest possible is {needed} ({amount(needed)})"
                )


class Score(NamedTuple):
    fitness: float  # validation accuracy
    loss: float = 0.0  # where it is measured, it settles the ties of a small validation set
    epochs: int = 0  # of fine-tuning

    @property
    def merit(self) -> tuple[float, ...]:
        """A candidate that earned more epochs is ahead of one that was dropped before them."""
        return self.epochs, self.fitness, -self.loss


@dataclass(frozen=True)
class Candidate(Generic[A]):
    arch: A
    generation: int
    score: Score
    macs: int
    params: int

    @property
    def fitness(self) -> float:
        return self.score.fitness

    def row(self) -> dict[str, float]:
        """For candidates.csv."""
        tuned = {"val_loss": self.score.loss, "epochs": self.score.epochs} if self.score.epochs else {}
        return {
            "generation": self.generation,
            "val_top1": self.fitness,
            **tuned,
            "macs": self.macs,
            "params": self.params,
        }

    @property
    def merit(self) -> tuple[float, ...]:
        """Of equally good candidates the cheaper is better."""
        return *self.score.merit, -self.macs, -self.params


def best_of(candidates: Sequence[Candidate[A]]) -> Candidate[A]:
    return max(candidates, key=lambda candidate: candidate.merit)


def pareto_front(candidates: Sequence[Candidate[A]], cost: str = "macs") -> list[Candidate[A]]:
    """From cheap to dear, the candidates that are more accurate than every one that costs no more."""
    front: list[Candidate[A]] = []
    for candidate in sorted(candidates, key=lambda c: (getattr(c, cost), -c.fitness)):
        if not front or candidate.fitness > front[-1].fitness:
            front.append(candidate)
    return front
