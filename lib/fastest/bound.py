"""Whether a file is within the bound. This is a pure function of its drops, so it can be tested by simulation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..tasks import Drop

# The fastest of several files that pass has had luck (selection bias). So each file is held to the confidence that
# Šidák's correction gives for so many tries. The sizes of one network are tested in order, and count as one try
# (Angelopoulos et al. 2021). benchmarks/bound.py measures how often the choice is truly over the bound.
TRIES, CASCADE_TRIES = 2, 4


class Drops(NamedTuple):
    """What a file loses on the validation pictures: in its score, and for top-1 also in the mean over the classes."""

    measured: Sequence[Drop] = ()  # by labels
    expected: Sequence[Drop] = ()  # by the start's own probabilities. It is less noisy, and errs on the high side

    def to_lists(self) -> list[list[list]]:
        """Return it as plain values."""
        return [[[*drop] for drop in drops] for drops in self]

    @staticmethod
    def from_lists(lists: Sequence[Sequence[Sequence]]) -> "Drops":
        """Undo `to_lists`."""
        return Drops(*([Drop(*fields) for fields in drops] for drops in lists))


class Estimate(NamedTuple):
    """A file's drop in points, and what the true one is at most."""

    points: float
    at_most: float


@dataclass(frozen=True)
class Bound:
    """A file may lose at most `max_drop` points, in a share `confidence` of all searches."""

    max_drop: float
    confidence: float
    tries: int = TRIES

    def estimate(self, drops: Drops) -> Estimate:
        """Return the lower of the measured and the expected drop. The labels count if they refute the expected one."""
        level = self.confidence ** (1 / self.tries)
        measured, expected = (
            Estimate(kind[0].points, max(drop.at_most(level) for drop in kind)) if kind else None for kind in drops
        )
        if measured and expected and any(drop.at_least(level) > expected.at_most for drop in drops.measured):
            return measured
        return min(filter(None, (measured, expected)), key=lambda estimate: estimate.at_most)

    def holds(self, drops: Drops) -> bool:
        """Return whether a file with these drops is within the bound."""
        return self.estimate(drops).at_most <= self.max_drop
