"""How far a figure may be from the truth, given the examples that it was measured on.

tests/test_intervals.py simulates how often each kind of interval covers the truth.
"""

import math
from collections.abc import Mapping
from statistics import NormalDist
from typing import Any

EACH_END = 0.975  # the confidence in each end of a 95% interval
# For 1, 2 and 3 events: the lowest mean of a Poisson distribution that gives so many one time in twenty.
FEW_EVENTS = (0.0513, 0.3554, 0.8177)


def wilson_interval(percent: float, count: float) -> tuple[float, float]:
    """Return the 95% interval of Wilson (1927) around an accuracy, in percent.

    It is too short beside one to three hits or misses, where it is extended as by Brown, Cai and DasGupta (2001).
    """
    weight = NormalDist().inv_cdf(EACH_END) ** 2 / count

    def lowest(share: float) -> float:
        reach = math.sqrt(weight * share * (1 - share) + weight**2 / 4)
        low, events = (share + weight / 2 - reach) / (1 + weight), round(share * count)
        return max(0.0, min(low, FEW_EVENTS[events - 1] / count) if 1 <= events <= len(FEW_EVENTS) else low)

    return 100 * lowest(percent / 100), 100 * (1 - lowest(1 - percent / 100))


def interval_of_share(percent: float, variance: float, most_trials: float) -> tuple[float, float]:
    """Return a 95% interval around a score from 0 to 100, such as an AP, whose variance a bootstrap has estimated.

    It is Wilson's, for as many trials as would give a share this variance. A perfect score has no variance, so the
    trials are limited.
    """
    trials = min(most_trials, percent * (100 - percent) / variance) if variance > 1e-9 else most_trials
    return wilson_interval(percent, max(1.0, trials))


def tango_bound(broken: float, fixed: float, count: float, confidence: float) -> float:
    """Return the upper end of Tango's (1998) score interval for a paired drop of accuracy, in points.

    Of `count` pictures, so many have become wrong, and so many right.
    """
    quantile, low, high = NormalDist().inv_cdf(confidence), (broken - fixed) / count, 1.0
    for _ in range(40):
        drop = (low + high) / 2
        linear = (2 * count - broken + fixed) * drop - broken - fixed
        root = math.sqrt(max(0.0, linear**2 + 8 * count * fixed * drop * (1 - drop)))
        likeliest_fixed = (root - linear) / (4 * count)  # the share, if this is the true drop
        deviation = math.sqrt(max(0.0, count * (2 * likeliest_fixed + drop * (1 - drop))))
        if count * drop - (broken - fixed) <= quantile * deviation:
            low = drop
        else:
            high = drop
    return 100 * low


def margin(error: float, jump: float, count: float, confidence: float) -> float:
    """Return how far the truth may lie to one side of a mean of `count` examples, which has this standard error.

    A sample that lacks the rare, extreme examples has too low a mean, and too low an error as well. So this is a score
    interval: the variance is the one that the mean would have at the end of the margin, had it got there by further
    examples that each move it by `jump`.
    """
    from scipy.special import stdtrit

    quantile = float(stdtrit(max(1.0, min(count, 1e6) - 1), confidence))  # of Student's t
    half = quantile**2 * jump / 2
    return half + math.hypot(half, quantile * error)


def mean_interval(mean: float, deviation: float, count: float, lowest: float, highest: float) -> tuple[float, float]:
    """Return the 95% interval around the mean of so many scores, which lie between `lowest` and `highest`."""
    below, above = mean - lowest, highest - mean
    if lowest == highest:  # the sample says nothing of the unit, so take a score to change by its own size, or by 1
        below = above = abs(mean) or 1.0
    error = deviation / math.sqrt(count)
    return mean - margin(error, below / count, count, EACH_END), mean + margin(error, above / count, count, EACH_END)


def scored_key(result: Mapping[str, object]) -> str | None:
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
