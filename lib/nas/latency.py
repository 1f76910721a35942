"""A budget of milliseconds. A search proposes far more architectures than can be timed, so it steers by a formula
that is fitted to a few timings, and its winner is then timed itself."""

import copy
import json
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .. import distributed
from ..models import Classifier
from ..profiling import Stopwatch
from ..utils import Progress, UserError, derive_seed, log, write_json
from .interface import SearchSpace, from_lists, to_lists

FILE = "latency.json"
CONFIRMING_SECONDS, LAST_TRIES = 2.0, 8
AIMS, NEAR_ENOUGH, AIMED_AT = 6, 0.92, 0.97  # tries to spend the budget, and shares of it


class LatencyBudget:
    """A limit on the latency of architectures, timed against the network `start`. All ranks must build it.

    `limit` turns the start's milliseconds into the budget. Every timing is kept in the run folder, so that a search
    that is `resumed` from there replays itself exactly.
    """

    def __init__(
        self,
        start: Classifier,
        space: SearchSpace[Any],
        stopwatch: Stopwatch,
        limit: Callable[[float], float],
        samples: int = 16,
        resumed: Path | None = None,
    ) -> None:
        from scipy.optimize import nnls

        self.start, self.stopwatch, self.space = start, stopwatch, space
        self.folder: Path | None = None
        self.aimed: Any = None  # an architecture that spends the budget, and is timed within it
        path = resumed and resumed / FILE
        saved = distributed.on_main(lambda: json.loads(path.read_text()) if path and path.exists() else None)
        self.start_ms: float = saved["start_ms"] if saved else stopwatch.start_ms()
        self.max_ms = limit(self.start_ms)
        self.sampled = {from_lists(arch): ms for arch, ms in saved["sampled"]} if saved else {}
        self.confirmed = {from_lists(arch): ms for arch, ms in saved["confirmed"]} if saved else {}
        if not saved:
            self._sample(space, samples)
        times = np.array(list(self.sampled.values()))
        table = np.array([self.space.latency_features(arch) for arch in self.sampled]) / times[:, None]
        scales = table.max(0).clip(1e-30)
        self.weights = nnls(table / scales, np.ones(len(times)))[0] / scales
        error = np.abs(table @ self.weights - 1).mean()
        log(f"the budget is {self.max_ms:.3g} ms, of {self.start_ms:.3g}")
        if len(times) > len(self.weights):  # with fewer, it can fit anything
            log(f"the formula that steers the search is {error:.1%} off its timings, on average")
        # The smallest was timed within the budget, and the search must have somewhere to begin.
        self.allowed_ms = max(self.max_ms, self.predicted_ms(space.smallest()))

    def _time(self, arch: Any, seconds: float, steady: bool) -> float:
        return self.start_ms * self.stopwatch.share(self.space.build(self.start, arch), seconds, steady)

    def _sample(self, space: SearchSpace[Any], count: int) -> None:
        rng, progress = random.Random(derive_seed("latency")), Progress(count, unit="timing")
        for arch in dict.fromkeys([space.smallest(), *(space.sample(rng) for _ in range(count - 1))]):
            self.sampled[arch] = ms = self._time(arch, 0.5, steady=arch == space.smallest())
            if arch == space.smallest() and ms > self.max_ms:
                raise UserError(f"the smallest architecture takes {ms:.3g} ms here; raise --max-latency-ms")
            progress.tick(f"{ms:.3g} ms")
        progress.close()

    def keep_in(self, folder: Path) -> None:
        """Write the timings to this folder's latency.json, now and after each new one."""
        self.folder, parts = folder, {"sampled": self.sampled, "confirmed": self.confirmed}
        content = {key: [[to_lists(arch), ms] for arch, ms in times.items()] for key, times in parts.items()}
        distributed.on_main(lambda: write_json(folder / FILE, {"start_ms": self.start_ms} | content, indent=None))

    def predicted_ms(self, arch: Any) -> float:
        """Return the fitted formula's latency."""
        return float(self.weights @ self.space.latency_features(arch))

    def excess(self, arch: Any) -> float:
        """Return the share by which the predicted latency is over the budget, or 0."""
        return max(0.0, self.predicted_ms(arch) / self.allowed_ms - 1)

    def lowered(self, allowed_ms: float) -> "LatencyBudget":
        """Return a budget that steers to a lower latency, and shares this one's timings."""
        lower = copy.copy(self)
        lower.allowed_ms = allowed_ms
        return lower

    def is_within(self, arch: Any) -> bool:
        """Return whether the architecture is timed within the budget."""
        if arch not in self.confirmed:
            self.confirmed[arch] = self._time(arch, CONFIRMING_SECONDS, steady=True)
            if self.confirmed[arch] > self.max_ms:
                log(f"passing over a candidate that takes {self.confirmed[arch]:.3g} ms")
            if self.folder:
                self.keep_in(self.folder)
        return self.confirmed[arch] <= self.max_ms

    def aim(self, spending: Callable[[], Any]) -> None:
        """Correct `allowed_ms` until the architecture that is `spending` it is timed just within the budget.

        Where all candidates spend it, a formula that is a little too low would put all of them over the budget.
        """
        smallest = self.space.smallest()
        fast, slow = (self.predicted_ms(smallest), self.sampled[smallest]), None  # each as predicted and as timed
        for _ in range(AIMS):
            is_within = self.is_within(arch := spending())
            point = self.predicted_ms(arch), self.confirmed[arch]
            if is_within:
                fast, self.aimed, allowed_ms = point, arch, self.allowed_ms
                if point[1] >= NEAR_ENOUGH * self.max_ms or arch == self.space.largest():
                    break
            slow = slow if is_within else point
            wanted = AIMED_AT * self.max_ms
            between = slow and float(np.interp(wanted, (fast[1], slow[1]), (fast[0], slow[0])))
            self.allowed_ms = between or point[0] * wanted / point[1]
        self.allowed_ms = self.allowed_ms if self.aimed is None else allowed_ms

    def first_within(self, ranked: Sequence[Any]) -> Any:
        """Return the first architecture that is timed within the budget.

        After a miss, those predicted to be faster are tried, and last the fastest few, in case the miss was noise.
        """
        bar = np.inf
        for arch in ranked:
            if self.predicted_ms(arch) < bar or arch == self.aimed:
                if self.is_within(arch):
                    return arch
                bar = self.predicted_ms(arch)
        for arch in filter(self.is_within, sorted(ranked, key=self.predicted_ms)[:LAST_TRIES]):
            return arch
        raise UserError(f"no candidate was timed within {self.max_ms:.3g} ms; search again with a larger budget")

    def metrics(self, winner: Any) -> dict[str, float]:
        """Return the winner's measured latency, the budget and the start's latency, for result.json."""
        return {"latency_ms": self.confirmed[winner], "max_latency_ms": self.max_ms, "start_latency_ms": self.start_ms}
