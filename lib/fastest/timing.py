"""Timing a search's files, so that a change in the machine's load does not change which one wins."""

from ..models import Model
from ..profiling import Stopwatch

TIMING_SECONDS, MAX_TIMING_SECONDS = 0.6, 3.0  # between the two, the turns end when the ratio is steady


class SpeedupTimer:
    """Times each file in turns with a reference, which is the fastest file within the bound so far.

    Other work on the machine slows int8 and floats by different shares. So two files that were each timed against the
    start, some minutes apart, can be in the wrong order by a third.
    """

    def __init__(self, start_stopwatch: Stopwatch) -> None:
        self._stopwatch, self._reference_speedup = start_stopwatch, 1.0

    def speedup(self, model: Model, file: Model) -> float:
        """Return how many times as fast a model's file is as the start's float file."""
        reference_ms, ms = self._stopwatch.both_ms(model, TIMING_SECONDS, True, file, MAX_TIMING_SECONDS)
        return self._reference_speedup * reference_ms / ms

    def keep_if_fastest(self, model: Model, file: Model, speedup: float) -> None:
        """Make a file that is within the bound the reference, if it is faster than the reference."""
        if speedup > self._reference_speedup:
            self._stopwatch, self._reference_speedup = self._stopwatch.with_reference(model, file), speedup
