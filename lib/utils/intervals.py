"""How far an accuracy may be from the truth, given the number of pictures that it was measured on."""

import math
from collections.abc import Mapping
from typing import Any

Z = 1.96  # for 95% of a normal distribution


def wilson_interval(percent: float, count: float) -> tuple[float, float]:
    """Return the 95% interval of Wilson (1927) around an accuracy, in percent."""
    share, weight = percent / 100, Z**2 / count
    centre = (share + weight / 2) / (1 + weight)
    reach = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    return 100 * max(centre - reach, 0), 100 * min(centre + reach, 1)


def mean_interval(mean: float, deviation: float, count: float) -> tuple[float, float]:
    """Return the normal 95% interval around the mean of so many scores."""
    reach = Z * deviation / math.sqrt(count)
    return mean - reach, mean + reach


def scored_key(result: Mapping[str, Any]) -> str | None:
    """Return the key of a result's test score, such as `top1`: the first that has an interval."""
    return next(
        (key for key in result if f"{key}_low" in result and not key.startswith(("val_", "test_", "drop"))), None
    )


def describe_accuracy(percent: float | None, count: int, interval: tuple[float, float] | None = None) -> str:
    """Write an accuracy with its 95% interval and its count: `85.00 (82.7 to 87.1 on 1000)`."""
    if percent is None or math.isnan(percent):
        return "unknown"
    low, high = interval or wilson_interval(percent, count)
    if 0 < abs(percent) < 1:  # such as a regression's error
        return f"{percent:.3g} ({low:.3g} to {high:.3g} on {count:.0f})"
    return f"{percent:.2f} ({low:.1f} to {high:.1f} on {count:.0f})"


def describe_score(result: Mapping[str, Any], key: str) -> str:
    """`describe_accuracy` of a result's test score, whose interval is under KEY_low and KEY_high."""
    return describe_accuracy(result[key], result["test_images"], (result[f"{key}_low"], result[f"{key}_high"]))
