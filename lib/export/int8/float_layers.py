"""Choosing the layers that stay in floats. Each measure here takes the layers that are to be in integers."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import chain

from ...utils import Progress

Measure = Callable[[Sequence[str]], float]
HARMFUL_ERROR = 0.1  # of one layer alone, as a share of the outputs' norm
RANKING_MACS = 5 * 10**12  # of all trials together: enough for each layer of a ResNet-50 on the most images
FEWEST_TRIALS, FEWEST_IMAGES, MOST_IMAGES = 16, 4, 16


def harmful_layers(layers: Sequence[str], error: Measure) -> list[str]:
    """Return the layers that alone cause a harmful error. Halving finds them in a few trials, and none in one."""
    if error(layers) <= HARMFUL_ERROR:
        return []
    half = len(layers) // 2
    return harmful_layers(layers[:half], error) + harmful_layers(layers[half:], error) if half else [*layers]


def ranking_effort(layers: int, macs: int) -> tuple[int, int]:
    """Return how many trials rank the layers of a network, and on how many images. Each trial runs all of it."""
    passes = RANKING_MACS // max(1, macs)
    trials = max(1, min(layers, max(FEWEST_TRIALS, passes // FEWEST_IMAGES)))
    return trials, min(MOST_IMAGES, max(FEWEST_IMAGES, passes // trials))


def costliest_layers(
    layers: Sequence[str], error: Measure, drop: Measure, max_drop: float, trials: int
) -> tuple[list[str], float]:
    """Return the layers of largest error, enough of them to bring the drop within `max_drop`, and that drop.

    Where there are fewer `trials` than layers, neighbours are tried together, and stay together.
    """
    groups = [[*layers[len(layers) * n // trials : len(layers) * (n + 1) // trials]] for n in range(trials)]
    ranked, count = [group for group in groups if group], 0
    while (lost := drop([*chain(*ranked[count:])])) > max_drop and count < len(ranked):
        if not count:
            ranked = _by_falling_error(ranked, error)
        count = min(len(ranked), max(1, math.ceil(1.5 * count)))
    return [*chain(*ranked[:count])], lost


def _by_falling_error(groups: Sequence[list[str]], error: Measure) -> list[list[str]]:
    errors = []
    with closing(Progress(len(groups), unit="trial")) as progress:
        for group in groups:
            errors.append(error(group))
            progress.tick(f"trying {group[0]} in int8")
    return [groups[n] for n in sorted(range(len(groups)), key=lambda n: -errors[n])]
