"""Limits on MACs, parameters and latency, for pruning and for search.

Far more networks are proposed than can be timed. So a formula that is fitted to a few timings guides the choice, and
the chosen network is then timed itself.
"""

import copy
import json
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from .. import distributed
from ..genes import Genes
from ..models import Cost, Model
from ..utils import Progress, UserError, derive_seed, flag, format_count, log, values, warn, write_json
from .latency import Stopwatch

FILE = "latency.json"
CONFIRMING_SECONDS, LAST_TRIES = 2.0, 8
MOST_AIMS = 7  # timings that correct the formula until the budget is spent
AIMED_SHARE, ENOUGH_SHARE = 0.98, 0.95  # of the budget


@dataclass(frozen=True)
class BudgetSpec:
    """The limits as a user writes them. A percentage is of the starting model's cost."""

    max_macs: str | None = flag(values.budget, None, "budget of MACs per image: such as 20M, or 50%", common=True)
    max_params: str | None = flag(values.budget, None, "budget of parameters: such as 300k, or 50%", common=True)
    max_latency_ms: str | None = flag(
        values.duration, None, "budget of measured latency: such as 5, or 70%", common=True
    )

    def __bool__(self) -> bool:
        return any(vars(self).values())


class TimedSpace(Protocol):
    """What a LatencyLimit needs of the networks that it chooses among."""

    def smallest(self) -> Genes: ...
    def largest(self) -> Genes: ...
    def sample(self, rng: random.Random) -> Genes: ...
    def build(self, genes: Genes) -> Model: ...
    def latency_features(self, genes: Genes) -> Sequence[float]: ...
    def to_list(self, genes: Genes) -> list[object]: ...
    def from_list(self, listed: list[Any]) -> Genes: ...


class LatencyLimit:
    """A limit on the latency of a space's networks, which are timed against the stopwatch's. All ranks must build it.

    With no `limit` it is only the formula, which is fitted to so many `samples`. A search that is `resumed` from a
    folder takes its timings from there, and so replays itself exactly.
    """

    def __init__(
        self, space: TimedSpace, stopwatch: Stopwatch, limit: str | None, samples: int, resumed: Path | None = None
    ) -> None:
        from scipy.optimize import nnls

        self.space, self.stopwatch = space, stopwatch
        self.folder: Path | None = None
        self.aimed: Genes | None = None  # a network that spends the budget, and is timed within it
        if stopwatch.original.mean.is_cuda and (stopwatch.runtime, stopwatch.batch_size) == ("pytorch", 1):
            advice = "give the --latency-batch-size or the --latency-runtime that you ship with"
            warn(f"at batch 1 a GPU's latency is mostly kernel launches, which fewer channels do not reduce; {advice}")
        path = resumed and resumed / FILE
        saved: dict[str, Any] = distributed.on_main(
            lambda: json.loads(path.read_bytes()) if path and path.exists() else {}
        )
        self.start_ms: float = saved.get("start_ms") or stopwatch.start_ms()
        self.max_ms = values.resolve_duration(limit, self.start_ms) if limit else np.inf
        self.sampled = {space.from_list(listed): ms for listed, ms in saved.get("sampled", ())}
        self.confirmed = {space.from_list(listed): ms for listed, ms in saved.get("confirmed", ())}
        if not saved:
            self._sample(samples)
        times = np.array(list(self.sampled.values()))
        table = np.array([space.latency_features(genes) for genes in self.sampled]) / times[:, None]
        scales = table.max(0).clip(1e-30)
        self.weights = nnls(table / scales, np.ones(len(times)))[0] / scales
        if limit:
            log(f"the budget is {self.max_ms:.3g} ms, of {self.start_ms:.3g}")
        if len(times) > len(self.weights):  # with fewer timings, the formula can fit anything
            log(f"the formula of latency is {np.abs(table @ self.weights - 1).mean():.1%} off its timings, on average")
        # The smallest network was timed within the budget, so the formula must allow it.
        self.allowed_ms = max(self.max_ms, self.predicted_ms(space.smallest()))

    def _time(self, genes: Genes, seconds: float, steady: bool) -> float:
        return self.start_ms * self.stopwatch.share(self.space.build(genes), seconds, steady)

    def _sample(self, count: int) -> None:
        rng, progress, smallest = (
            random.Random(derive_seed("latency")),
            Progress(count, unit="timing"),
            self.space.smallest(),
        )
        for genes in dict.fromkeys([smallest, *(self.space.sample(rng) for _ in range(count - 1))]):
            self.sampled[genes] = ms = self._time(genes, 0.5, steady=genes == smallest and self.max_ms < np.inf)
            if genes == smallest and ms > self.max_ms:
                raise UserError(f"the smallest network takes {ms:.3g} ms here; raise --max-latency-ms")
            progress.tick(f"{ms:.3g} ms")
        progress.close()

    def keep_in(self, folder: Path) -> None:
        """Write the timings to this folder's latency.json, now and after each new one."""
        self.folder, content = folder, dict[str, Any](start_ms=self.start_ms)
        for key, times in {"sampled": self.sampled, "confirmed": self.confirmed}.items():
            content[key] = [[self.space.to_list(genes), ms] for genes, ms in times.items()]
        distributed.on_main(lambda: write_json(folder / FILE, content, indent=None))

    def predicted_ms(self, genes: Genes) -> float:
        """Return the formula's latency."""
        return float(self.weights @ self.space.latency_features(genes))

    def lowered(self, allowed_ms: float) -> "LatencyLimit":
        """Return a limit that allows a lower predicted latency, and shares this one's timings."""
        lower = copy.copy(self)
        lower.allowed_ms = allowed_ms
        return lower

    def is_within(self, genes: Genes) -> bool:
        """Return whether the network is timed within the budget."""
        if genes not in self.confirmed:
            self.confirmed[genes] = self._time(genes, CONFIRMING_SECONDS, steady=True)
            log(f"a candidate takes {self.confirmed[genes]:.3g} ms, against {self.max_ms:.3g}")
            if self.folder:
                self.keep_in(self.folder)
        return self.confirmed[genes] <= self.max_ms

    def aim(self, spend: Callable[[], Genes], spent_share: float = 1.0) -> None:
        """Correct `allowed_ms` until the network of `spend()` is timed just within this share of the budget."""
        smallest, most_ms = self.space.smallest(), spent_share * self.max_ms
        wanted_ms = AIMED_SHARE * most_ms
        fast, slow = (self.predicted_ms(smallest), self.sampled[smallest]), None  # each as predicted and as timed
        allowed_ms = None  # that led to `aimed`
        for _ in range(MOST_AIMS):
            genes = spend()
            if self.is_within(genes) and self.confirmed[genes] <= most_ms:
                self.aimed, allowed_ms = genes, self.allowed_ms
                fast = self.predicted_ms(genes), self.confirmed[genes]
                if fast[1] >= ENOUGH_SHARE * most_ms or genes == self.space.largest():
                    break
            else:
                slow = self.predicted_ms(genes), self.confirmed[genes]
            if slow is None:
                self.allowed_ms *= wanted_ms / fast[1]
            else:  # clamp the step: latency is a staircase, so interpolation alone can repeat a point
                share = np.clip((wanted_ms - fast[1]) / max(slow[1] - fast[1], 1e-9), 0.1, 0.9)
                self.allowed_ms = float(fast[0] + share * (slow[0] - fast[0]))
        self.allowed_ms = allowed_ms or self.allowed_ms

    def first_within(self, ranked: Sequence[Genes]) -> Genes:
        """Return the first network that is timed within the budget.

        After a miss, those predicted to be faster are tried, and last the fastest few, in case the miss was noise.
        """
        missed_ms = np.inf
        for genes in ranked:
            if self.predicted_ms(genes) < missed_ms or genes == self.aimed:
                if self.is_within(genes):
                    return genes
                missed_ms = self.predicted_ms(genes)
        for genes in filter(self.is_within, sorted(ranked, key=self.predicted_ms)[:LAST_TRIES]):
            return genes
        raise UserError(f"no candidate was timed within {self.max_ms:.3g} ms; search again with a larger budget")


@dataclass(frozen=True)
class Budget:
    """The limits on a network. None is no limit."""

    macs: int | None = None
    params: int | None = None
    latency: LatencyLimit | None = None

    @staticmethod
    def of(spec: BudgetSpec, whole: Cost) -> "Budget":
        """Return the limits on MACs and parameters, where a percentage is of `whole`. `timed` adds that on latency."""
        macs = values.resolve_budget(spec.max_macs, whole.macs) if spec.max_macs else None
        params = values.resolve_budget(spec.max_params, whole.params) if spec.max_params else None
        return Budget(macs, params)

    def timed(
        self, spec: BudgetSpec, space: TimedSpace, stopwatch: Stopwatch, samples: int = 10, resumed: Path | None = None
    ) -> "Budget":
        """Return the budget with the spec's LatencyLimit, if it has one. All ranks must call it."""
        if not spec.max_latency_ms:
            return self
        return replace(self, latency=LatencyLimit(space, stopwatch, spec.max_latency_ms, samples, resumed))

    @property
    def sizes(self) -> dict[str, int]:
        """The limits on `macs` and `params` that it has."""
        return {key: limit for key, limit in (("macs", self.macs), ("params", self.params)) if limit is not None}

    @property
    def own_cost(self) -> str:
        """The cost that a front runs along: latency, or else MACs, or else parameters."""
        return "latency_ms" if self.latency else "params" if self.params and not self.macs else "macs"

    def excess(self, cost: Cost, genes: Genes = ()) -> float:
        """Return 0 within the budget, and otherwise the share by which it is overspent. Latency needs the `genes`."""
        late = max(0.0, self.latency.predicted_ms(genes) / self.latency.allowed_ms - 1) if self.latency else 0.0
        return late + sum(max(0, getattr(cost, key) - limit) / max(1, limit) for key, limit in self.sizes.items())

    def use(self, cost: Cost, genes: Genes = ()) -> float:
        """Return the largest share of a limit that a network takes. It is within the budget up to 1."""
        shares = [getattr(cost, key) / max(1, limit) for key, limit in self.sizes.items()]
        return max(
            [0.0, *shares, *([self.latency.predicted_ms(genes) / self.latency.allowed_ms] if self.latency else [])]
        )

    def require(self, least: Cost) -> None:
        """Raise a UserError if the smallest network, of cost `least`, is over the budget."""
        for key, limit in self.sizes.items():
            needed = getattr(least, key)
            if needed > limit:
                raise UserError(
                    f"no network fits --max-{key} {limit}; the smallest possible is {needed} ({format_count(needed)})"
                )

    def result(self) -> dict[str, float | None]:
        """Return the limits, and the latency that a percentage was of, by their keys in result.json."""
        timed = (
            {"max_latency_ms": self.latency.max_ms, "start_latency_ms": self.latency.start_ms} if self.latency else {}
        )
        return {"max_macs": self.macs, "max_params": self.params} | timed
