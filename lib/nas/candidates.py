"""What a search deals in: budgets, scores, candidates and their Pareto front."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

from ..models import Cost
from ..utils import UserError, format_count
from .interface import A
from .latency import LatencyBudget


@dataclass(frozen=True)
class Budget:
    """The limits of a search. None is no limit."""

    macs: int | None = None
    params: int | None = None
    latency: LatencyBudget | None = None

    @property
    def own_cost(self) -> str:
        """The field of a Candidate that a front runs along: latency, or else MACs, or else parameters."""
        return "latency_ms" if self.latency else "params" if self.params and not self.macs else "macs"

    def excess(self, cost: Cost, arch: Any = None) -> float:
        """Return 0 within the budget, and otherwise the share by which it is overspent. Latency needs `arch`."""
        limits = ((cost.macs, self.macs), (cost.params, self.params))
        late = self.latency.excess(arch) if self.latency else 0.0
        return late + sum(max(0, spent - limit) / max(1, limit) for spent, limit in limits if limit is not None)

    def winner(self, candidates: "Sequence[Candidate[Any]]") -> "Candidate[Any]":
        """Return the best candidate; under a latency budget, the best that is timed within it."""
        if self.latency is None:
            return best_of(candidates)
        ranked = {c.arch: c for c in sorted(candidates, key=lambda candidate: candidate.merit, reverse=True)}
        return ranked[self.latency.first_within(list(ranked))]

    def limits(self) -> dict[str, int | None]:
        """Return the limits, by their keys in result.json."""
        return {"max_macs": self.macs, "max_params": self.params}

    def require(self, least: Cost) -> None:
        """Raise a UserError if the smallest architecture, of cost `least`, is over the budget."""
        for name, limit, needed in (("macs", self.macs, least.macs), ("params", self.params, least.params)):
            if limit is not None and limit < needed:
                smallest = f"{needed} ({format_count(needed)})"
                raise UserError(f"no architecture fits --max-{name} {limit}; the smallest possible is {smallest}")


class Score(NamedTuple):
    """How well a candidate did."""

    fitness: float  # validation accuracy
    loss: float = 0.0  # where it is measured, it settles the ties of a small validation set
    epochs: int = 0  # of fine-tuning
    divergence: float | None = None  # from the original's outputs. Where it is measured, it ranks in place of accuracy

    @property
    def quality(self) -> float:
        """What a search raises."""
        return self.fitness if self.divergence is None else -self.divergence

    def describe(self) -> str:
        """Write what ranks it as a phrase."""
        if self.divergence is not None:
            return f"divergence {self.divergence:.4g}"
        return f"{self.fitness:.2f}%" + f" after {self.epochs} epoch(s)" * bool(self.epochs)

    @property
    def merit(self) -> tuple[float, ...]:
        """The key to sort by. A candidate that earned more epochs is ahead of one that was dropped before them."""
        return self.epochs, self.quality, -self.loss


@dataclass(frozen=True)
class Candidate(Generic[A]):
    """A scored architecture, with its cost."""

    arch: A
    generation: int
    score: Score
    macs: int
    params: int
    latency_ms: float | None = None  # as predicted, under a latency budget

    @property
    def fitness(self) -> float:
        """Its validation accuracy."""
        return self.score.fitness

    def row(self, val_key: str = "val_top1") -> dict[str, float]:
        """Return its columns of candidates.csv, with its fitness under `val_key`."""
        tuned = {"val_loss": self.score.loss, "epochs": self.score.epochs} if self.score.epochs else {}
        tuned |= {} if self.score.divergence is None else {"divergence": self.score.divergence}
        cost: dict[str, float] = {"macs": self.macs, "params": self.params}
        cost |= {} if self.latency_ms is None else {"latency_ms": self.latency_ms}
        return {"generation": self.generation, val_key: self.fitness} | tuned | cost

    @property
    def merit(self) -> tuple[float, ...]:
        """The key to sort by. Of equally good candidates the cheaper is better."""
        return *self.score.merit, -self.macs, -self.params


def best_of(candidates: Sequence[Candidate[A]]) -> Candidate[A]:
    """Return the candidate of the highest merit."""
    return max(candidates, key=lambda candidate: candidate.merit)


def pareto_front(candidates: Sequence[Candidate[A]], cost: str = "macs") -> list[Candidate[A]]:
    """Return the candidates that are better than every one that costs no more, cheapest first."""
    front: list[Candidate[A]] = []
    for candidate in sorted(candidates, key=lambda c: (getattr(c, cost), -c.score.quality)):
        if not front or candidate.score.quality > front[-1].score.quality:
            front.append(candidate)
    return front
