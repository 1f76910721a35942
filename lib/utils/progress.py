"""The time that a job has left: one bar in a terminal or a notebook, and an `eta` in the log's lines.

Work nests: a sweep has runs, a run has operations, and an operation has steps. The time left is the outermost's.
"""

import math
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tqdm import tqdm

from .logger import is_shown, log

QUIET_SECONDS, REDRAW_SECONDS = 10, 0.2
BAR_FORMAT = "{percentage:3.0f}%|{bar:20}| {elapsed} so far, {desc}"
USUAL_SECONDS = {"export": 8.0}  # of the kinds of operation that are counted by the piece, until one has been seen
TELLING_SHARE = 0.1  # of an operation. Its first steps may include the setting up of all
_open: list["Progress"] = []  # from the outermost inwards


class Progress:
    """So many units of work that take about equally long. Whatever is opened after it is a part of the next unit."""

    def __init__(self, total: int, done: int = 0, unit: str = "step") -> None:
        self._total, self._first, self._done, self._unit, self._text = total, done, done, unit, ""
        self._began = self._advanced = self._reported = self._drawn = time.monotonic()
        has_bar = not _open and is_shown() and (sys.stderr.isatty() or "ipykernel" in sys.modules)
        self._bar = tqdm(total=1, leave=False, dynamic_ncols=True, bar_format=BAR_FORMAT) if has_bar else None
        _open.append(self)

    def seconds_left(self, inside: float) -> float:
        """Return its time left, or NaN if that is not known yet. `inside` is that of the work in its current unit."""
        spent, finished = time.monotonic() - self._advanced, self._done - self._first
        pace = (self._advanced - self._began) / finished if finished else spent + inside
        return max(inside, pace - spent) + pace * (self._total - self._done - 1) if self._done < self._total else inside

    def advance(self, count: int = 1) -> None:
        """Count some units as done."""
        self._close_inside()
        self._done, self._advanced = self._done + count, time.monotonic()
        _draw()

    def report(self, text: str, seldom: bool = False) -> None:
        """`report_progress`, with its position."""
        report_progress(f"{self._unit} {self._done}/{max(self._done, self._total)}  {text}", seldom)

    def tick(self, text: str) -> None:
        """Advance by one, and report if it has been quiet for a while."""
        self.advance()
        self.report(text, seldom=True)

    def _close_inside(self) -> None:
        while self in _open[:-1]:
            _open.pop()

    def close(self) -> None:
        """End it, with whatever is open inside it."""
        self._close_inside()
        if self in _open:
            _open.pop()
        if self._bar is not None:
            self._bar.close()


class Job(Progress):
    """Operations of several kinds. A kind goes at its own pace once it has been seen, and until then at the others'."""

    def __init__(self) -> None:
        super().__init__(0)
        self.expected: dict[str, float] = {}  # by kind: the cost of the operations that have not begun
        self.costs, self.seconds = defaultdict[str, float](float), defaultdict[str, float](float)  # of those that ended
        self.running: tuple[str, float, float] | None = None  # its kind, its cost and its start

    def seconds_left(self, inside: float) -> float:
        kind, cost, began = self.running or ("", 0.0, time.monotonic())
        spent = time.monotonic() - began
        costs, seconds = self.costs.copy(), self.seconds.copy()
        if self.costs and spent < TELLING_SHARE * (spent + inside):
            inside = 0.0
        if inside and cost:  # the running operation's steps tell how long it will take
            costs[kind], seconds[kind] = costs[kind] + cost, seconds[kind] + spent + inside
        by_image = [kind for kind in costs if costs[kind] and kind not in USUAL_SECONDS]
        if not (self.expected and by_image):
            return math.nan
        mean_pace = sum(seconds[kind] for kind in by_image) / sum(costs[kind] for kind in by_image)

        def pace(kind: str) -> float:
            return seconds[kind] / costs[kind] if costs[kind] else USUAL_SECONDS.get(kind, mean_pace)

        return (inside or max(0.0, cost * pace(kind) - spent)) + sum(
            pace(k) * left for k, left in self.expected.items()
        )


def expect(costs: Mapping[str, float]) -> None:
    """Say which `operation`s the run has yet to do: the cost of all of each kind, in passes of one image.

    The first call begins the run's Job. With no costs, the time left is not known yet.
    """
    job = _open[-1] if _open and isinstance(_open[-1], Job) else Job()
    job.expected = dict(costs)


@contextmanager
def operation(kind: str, cost: float, resumed: float = 0) -> Iterator[None]:
    """Time a piece of work that the Job may `expect`. Any operation inside it is a part of it.

    `resumed` is the cost of the part that an earlier process has done.
    """
    job = _open[-1] if _open else None
    if not isinstance(job, Job) or job.running:
        yield
        return
    if kind in job.expected:
        job.expected[kind] = max(0.0, job.expected[kind] - cost - resumed)
    job.running = kind, cost, (began := time.monotonic())
    try:
        yield
    finally:
        job.running = None
        job._close_inside()
    job.seconds[kind] += (time.monotonic() - began) * bool(cost)
    job.costs[kind] += cost
    _draw()


def _seconds_left() -> float:
    left = 0.0
    for progress in reversed(_open):
        left = progress.seconds_left(left)
    return left


def _draw() -> None:
    if not _open or (job := _open[0])._bar is None or time.monotonic() - job._drawn < REDRAW_SECONDS:
        return
    job._drawn = time.monotonic()
    spent, left = job._drawn - job._began, _seconds_left()
    job._bar.n = 0 if math.isnan(left) else spent / (spent + left)
    job._bar.set_description_str(f"{'?' if math.isnan(left) else tqdm.format_interval(left)} left  {job._text}")


def report_progress(text: str, seldom: bool = False) -> None:
    """Show the text in the bar, or else log it with the job's time left: if `seldom`, only after a quiet while."""
    if not (_open and is_shown()):
        return
    (job := _open[0])._text = text
    if not seldom or time.monotonic() - job._reported > QUIET_SECONDS:
        job._reported, left = time.monotonic(), _seconds_left()
        log(text if math.isnan(left) else f"{text}  eta {tqdm.format_interval(left)}", screen=job._bar is None)
    _draw()


def end_progress() -> None:
    """Close all that is open, as at the end of a job, or after an error."""
    if _open:
        _open[0].close()
