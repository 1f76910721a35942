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


def _slope(comparisons: Sequence[Comparison], bound: float, power: float) -> float:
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
        return math.inf
    if not expected_error:
        return (max(0.0, measured) + MARGIN * error) / scale
    if not error:
        return (expected + MARGIN * expected_error) / scale
    prior_error = math.hypot(EXPECTED_SPREAD * expected, expected_error)
    trust = prior_error**2 / (prior_error**2 + error**2)  # in the labels
    points = trust * measured + (1 - trust) * EXPECTED_SHARE * expected
    return (max(0.0, points) + MARGIN * error * math.sqrt(trust)) / scale


class DropCurve:
    """The points that a model loses at a divergence, erring a little on the high side."""

    def __init__(self, comparisons: Sequence[Comparison], bound: float, power: float = Referee.drop_power) -> None:
        self.bound, self.power, self.slope = bound, power, max(1e-12, _slope(comparisons, bound, power))

    def points(self, divergence: float) -> float:
        """Return the estimated drop."""
        return self.slope * divergence**self.power if divergence > 1e-9 else 0.0

    def estimate(self, comparison: Comparison) -> float:
        """Return a model's drop. Far over the bound, its own figure is better than the curve."""
        own = comparison.measured or comparison.expected
        is_far = own is not None and own.points - 2 * own.error > TELLING_BOUNDS * self.bound
        return own.points if own and is_far else self.points(comparison.divergence)

    @property
    def most_divergence(self) -> float:
        """The divergence at which the bound is reached."""
        return (max(0.0, self.bound) / self.slope) ** (1 / self.power)

    def allows(self, comparison: Comparison) -> bool:
        """Return whether a model is within the bound: by the curve, unless its own figure clearly says no."""
        own = comparison.measured or comparison.expected
        is_contradicted = own is not None and own.points - 2 * own.error > self.bound
        return self.points(comparison.divergence) <= self.bound and not is_contradicted
