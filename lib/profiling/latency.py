"""Timing several pieces of work in turns, so that a machine's changing speed touches them all alike."""

import copy
import itertools
import math
import platform
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import cpuinfo
import torch
from torch import Tensor, nn

from .. import distributed
from ..checkpoint import fingerprint
from ..export import RUNTIMES, Exporter, require
from ..models import Model
from ..utils import UserError, flag, map_tensors, tensors_in, values, warn

USUAL_RUNTIME = "onnx"
WARMUP, MIN_TURNS, MAX_TIMES_A_SECOND = 2, 5, 400
BURST_MS, BURST_CALLS = 25, 20
STEADY = 0.03  # the most by which the 95% interval of a steady ratio reaches to either side, as a share of it
PATIENCE_SECONDS, PATIENCE_TURNS = 40, 60  # a ratio that is unsteady after both is given up


@cache
def cpu_name() -> str:
    """Return the processor's name, to which all times belong."""
    return cpuinfo.get_cpu_info().get("brand_raw") or platform.machine()


@contextmanager
def on_threads(count: int) -> Iterator[None]:
    """Inside the block, PyTorch and all files in their runtimes use so many threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def time_ms(work: Callable[[], object], device: torch.device) -> float:
    """Time one call, in milliseconds."""
    distributed.synchronize(device)
    began = time.perf_counter()
    work()
    distributed.synchronize(device)
    return 1000 * (time.perf_counter() - began)


def _burst(work: Callable[[], object], device: torch.device) -> list[float]:
    """A short call would mostly measure the cold caches and the busy threads that the work before it has left. So it
    is repeated, and its first time dropped."""
    times = [time_ms(work, device)]
    while sum(times) < BURST_MS and len(times) <= BURST_CALLS:
        times.append(time_ms(work, device))
    return times[1:] or times


def _ratios(times: Sequence[float], reference: Sequence[float]) -> list[float]:
    return [ours / theirs for ours, theirs in zip(times, reference, strict=True)]


def _uncertainty(ratios: Sequence[float]) -> float:
    """Half the width of the median's 95% interval, from the order statistics, as a share of the median."""
    ordered, outside = sorted(ratios), math.floor(len(ratios) / 2 - 0.98 * math.sqrt(len(ratios)))
    return (ordered[-1 - outside] - ordered[outside]) / 2 / statistics.median(ordered) if outside >= 0 else math.inf


def time_in_turns(
    works: Sequence[Callable[[], object]],
    device: torch.device,
    seconds: float = 0.5,
    bursts: bool = False,
    steady: bool = False,
    max_seconds: float = math.inf,
) -> list[list[float]]:
    """Return each work's times in milliseconds, after a warm-up. Turns go on for about `seconds`.

    With `steady`, each turn gives one time, and turns go on until the last work's share of the first's time is known,
    or until `max_seconds` are over.
    """
    for work in [*works] * WARMUP:
        work()
    times: list[list[float]] = [[] for _ in works]
    began = time.perf_counter()
    deadline = began + seconds
    for turn in itertools.count(1):
        for work, work_times in zip(works, times, strict=True):
            burst = _burst(work, device) if bursts else [time_ms(work, device)]
            work_times += [statistics.median(burst)] if steady else burst
        enough = time.perf_counter() > deadline or min(map(len, times)) >= MAX_TIMES_A_SECOND * seconds
        if turn < MIN_TURNS or not enough:
            continue
        if not steady or time.perf_counter() > began + max_seconds:
            break
        reach = _uncertainty(_ratios(times[-1], times[0]))
        if reach <= STEADY:
            break
        if turn >= PATIENCE_TURNS and time.perf_counter() > deadline + PATIENCE_SECONDS:
            raise UserError(f"timings are unsteady (±{reach:.0%}); stop other work on this machine, or give --max-macs")
    return times


@torch.no_grad()
def time_models(
    models: Sequence[nn.Module],
    batches: Sequence[Sequence[Tensor]],
    seconds: float,
    steady: bool = False,
    max_seconds: float = math.inf,
) -> list[list[float]]:
    """Return the milliseconds of each model's forward passes in eval mode. Each goes round its own batches."""

    def passes(model: nn.Module, model_batches: Sequence[Tensor]) -> Callable[[], Any]:
        endless = itertools.cycle(model_batches)
        return lambda: model(next(endless))

    works = [passes(model.eval(), model_batches) for model, model_batches in zip(models, batches, strict=True)]
    device = max(
        (tensors_in(model_batches[0])[0].device for model_batches in batches), key=lambda device: device.type != "cpu"
    )
    return time_in_turns(works, device, seconds, bursts=True, steady=steady, max_seconds=max_seconds)


def latencies_ms(
    models: Sequence[nn.Module],
    batches: Sequence[Any],
    seconds: float = 0.5,
    steady: bool = False,
    max_seconds: float = math.inf,
) -> list[float]:
    """Return each model's median forward pass on its batch. All ranks must call it, and get rank 0's times.

    With `steady`, the others' are the first's times their median share of it, which is known to within STEADY.
    """

    def measure() -> list[float]:
        times = time_models(models, [[batch] for batch in batches], seconds, steady, max_seconds)
        if not steady:
            return [*map(statistics.median, times)]
        return [
            statistics.median(times[0]) * statistics.median(_ratios(model_times, times[0])) for model_times in times
        ]

    return distributed.on_main(measure)


@dataclass(frozen=True)
class TimingSpec:
    """How latency is measured."""

    latency_batch_size: int = flag(values.positive_int, 1, "batch size at which latency is measured")
    latency_runtime: str | None = flag(
        tuple(RUNTIMES), None, "where the result ships and is timed (default: onnx; int8 under --max-drop)", common=True
    )
    latency_threads: int = flag(values.positive_int, 1, "CPU threads on which latency is measured")


class Stopwatch:
    """The timer of latency budgets, in one of the `RUNTIMES`. All ranks must call it, and rank 0 measures.

    A machine's speed drifts, so each model is timed in turns with a reference, as a share of that one's time.
    If no runtime is chosen, a reference that cannot be exported is timed in PyTorch.
    """

    def __init__(self, reference: Model, spec: TimingSpec) -> None:
        self.runtime, self.batch_size = spec.latency_runtime or USUAL_RUNTIME, spec.latency_batch_size
        self.threads = spec.latency_threads
        require([self.runtime])
        self.original, self._last = reference, ("", reference)  # a model is often timed twice, and an export is slow
        try:
            self.reference = self._in_runtime(reference)
        except UserError as error:
            if spec.latency_runtime:
                raise
            warn(f"the result is timed and shipped in PyTorch: {error}")
            self.runtime, self.reference = "pytorch", reference

    def _in_runtime(self, model: Model) -> Model:
        if self.runtime == "pytorch":
            return model
        key = distributed.on_main(lambda: fingerprint(model))
        if key != self._last[0]:
            made: list[Model] = []  # stays on rank 0; the others wait, and hear of a failure
            distributed.on_main(lambda: made.append(Exporter(model).convert(self.runtime).model))
            self._last = key, made[0] if made else model
        return self._last[1]

    def _batch(self, model: Model) -> object:
        images = model.example(self.batch_size)
        return images if self.runtime == "pytorch" else map_tensors(Tensor.cpu, images)

    def timing_in(self, runtime: str) -> "Stopwatch":
        """Return a stopwatch that times other models in this runtime, against the same reference in its own."""
        stopwatch = copy.copy(self)
        stopwatch.runtime, stopwatch._last = runtime, ("", self.original)
        return stopwatch

    def with_reference(self, model: Model, file: Model) -> "Stopwatch":
        """Return a stopwatch whose reference is this file of another model."""
        stopwatch = copy.copy(self)
        stopwatch.original, stopwatch.reference = model, file
        return stopwatch

    def start_ms(self) -> float:
        """Return the reference's latency."""
        with on_threads(self.threads):
            return latencies_ms([self.reference], [self._batch(self.original)], seconds=2)[0]

    def both_ms(
        self,
        model: Model,
        seconds: float = 0.5,
        steady: bool = False,
        file: Model | None = None,
        max_seconds: float = math.inf,
    ) -> list[float]:
        """Return the reference's latency and the model's, or that of this `file` of it."""
        runners = self.reference, file or self._in_runtime(model)
        with on_threads(self.threads):
            return latencies_ms(runners, [self._batch(self.original), self._batch(model)], seconds, steady, max_seconds)

    def share(self, model: Model, seconds: float = 0.5, steady: bool = False) -> float:
        """Return the model's latency as a share of the reference's. One that decides on a budget must be `steady`."""
        before, after = self.both_ms(model, seconds, steady)
        return after / before
