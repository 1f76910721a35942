"""Learning how divergence turns into lost points, so that a bound on points becomes one on divergence.

A drop that is measured on a few hundred pictures is about as uncertain as a usual bound is large, and the best of many
such figures is flattered too. So all models of a search are pooled into one curve, and are ranked by divergence.
"""

import math
from collections.abc import Sequence

from ..tasks import Comparison, Referee

TELLING_BOUNDS = 3  # a model that loses more than so many times the bound says ever less about it
ERROR_IN_COMMON = 0.7  # the models are judged on the same pictures, so pooling takes little off their errors
EXPECTED_SHARE, EXPECTED_SPREAD = 0.75, 0.35  # a true drop, as a share of what the original's answers lead to expect
MARGIN = 0.5  # standard errors that are added to an estimate


def _slopes(comparisons: Sequence[Comparison], bound: float, power: float) -> tuple[float, float]:
    """The points that are lost for each unit of the divergence's power, and for each point that is expected."""
    totals = {"measured": [0.0, 0.0], "expected": [0.0, 0.0]}  # of the points, and of their errors
    scale = 0.0
    for own in comparisons:
        if (guess := own.expected or own.measured) is None or not 1e-9 < own.divergence < math.inf:
            continue
        weight = min(1.0, TELLING_BOUNDS * max(bound, 1e-6) / max(guess.points, 1e-9)) ** 2
        scale += weight * own.divergence**power
        for kind, total in totals.items():
            if drop := getattr(own, kind):
                total[:] = total[0] + weight * drop.points, total[1] + weight * ERROR_IN_COMMON * drop.error
    (measured, error), (expected, expected_error) = totals.values()
    if not scale:
        return math.inf, 0.0
    if not expected_error:
        points = max(0.0, measured) + MARGIN * error
    elif not error:
        points = expected + MARGIN * expected_error
    else:
        prior_error = math.hypot(EXPECTED_SPREAD * expected, expected_error)
        trust = prior_error**2 / (prior_error**2 + error**2)  # in the labels
        points = trust * measured + (1 - trust) * EXPECTED_SHARE * expected
        points = max(0.0, points) + MARGIN * error * math.sqrt(trust)
    return max(1e-12, points / scale), min(1.0, points / expected) if expected > 0 else 0.0


class DropCurve:
    """The points that a model loses at a divergence, erring a little on the high side."""

    def __init__(self, comparisons: Sequence[Comparison], bound: float, power: float = Referee.drop_power) -> None:
        self.bound, self.power = bound, power
        self.slope, self.expected_share = _slopes(comparisons, bound, power)

    def divergence_of(self, comparison: Comparison) -> float:
        """Return the divergence that a model counts as having. It is higher than its own if its answers have changed
        more than is usual for that, as they do after a cut of channels or blocks."""
        points = self.expected_share * comparison.expected.points if comparison.expected else 0.0
        return max(comparison.divergence, (max(0.0, points) / self.slope) ** (1 / self.power))

    def points(self, divergence: float) -> float:
        """Return the estimated drop."""
        return self.slope * divergence**self.power if divergence > 1e-9 else 0.0

    def estimate(self, comparison: Comparison) -> float:
        """Return a model's drop. It is the curve's, unless the model's own figure is clearly over the bound."""
        own = comparison.measured or comparison.expected
        if own is not None and own.points - 2 * own.error > self.bound:
            return own.points
        return self.points(self.divergence_of(comparison))

    @property
    def most_divergence(self) -> float:
        """The divergence at which the bound is reached."""
        return (max(0.0, self.bound) / self.slope) ** (1 / self.power)

    def allows(self, comparison: Comparison) -> bool:
        """Return whether a model is within the bound."""
        return self.estimate(comparison) <= self.bound
