"""Throughput of training and of inference on real batches, after a warm-up, over all ranks."""

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .. import distributed
from ..data import Split, TrainingBatches
from ..schedulers import Schedule
from ..training import Batch, Batches, Method, Objective, Stepper, StepSpec, autocast_type
from ..utils import Figures, UserError, flag, log, values

WARMUP_STEPS = 5


@dataclass(frozen=True)
class BenchSpec:
    """Whether a run only measures throughput."""

    bench: str | None = flag(
        ("train", "infer"), None, "only measure the throughput of this", needs="no --task detector"
    )
    bench_steps: int = flag(values.positive_int, 30, "steps that --bench times, after its warm-up", used_with="--bench")


def _time(work: Callable[[Batch, int], object], batches: Iterator[Batch], steps: int, device: torch.device) -> Figures:
    for step in range(WARMUP_STEPS):
        work(next(batches), step)
    distributed.synchronize(device)
    distributed.gather(None)  # all ranks start together
    images, waited, began = 0, 0.0, time.perf_counter()
    for step in range(WARMUP_STEPS, WARMUP_STEPS + steps):
        asked = time.perf_counter()
        batch = next(batches)
        waited += time.perf_counter() - asked
        images += len(batch[0])
        work(batch, step)
    distributed.synchronize(device)
    counts, waits, times = zip(*distributed.gather((images, waited, time.perf_counter() - began)), strict=True)
    return {
        "images_per_second": sum(counts) / max(times),
        "data_wait_percent": 100 * sum(waits) / sum(times),
        "step_ms": 1000 * max(times) / steps,
        "images": sum(counts),
        "processes": len(counts),
    }


def bench_training(
    model: nn.Module,
    objective: Objective,
    batches: Batches,
    optimizer: Optimizer,
    schedule: Schedule,
    spec: StepSpec,
    steps: int,
    method: Method | None = None,
) -> Figures:
    """Measure the throughput of the very updates that the loop makes. They change the model."""
    stepper = Stepper(model.train(), objective, optimizer, schedule, spec, method)
    endless = (batch for epoch in itertools.count() for batch in batches.epoch(epoch))
    return _time(stepper, endless, steps, stepper.device)


@torch.no_grad()
def bench_inference(
    model: nn.Module, split: Split, batch_size: int, precision: str, compiled: bool, steps: int
) -> Figures:
    """Measure the throughput of forward passes. `batch_size` is over all ranks; a small split is repeated."""
    each = batch_size // distributed.world_size()
    rows = torch.arange((WARMUP_STEPS + steps) * each) + distributed.rank() * each
    forward: Any = torch.compile(model.eval()) if compiled else model.eval()
    dtype = autocast_type(precision, split.device)

    def endless() -> Iterator[Batch]:
        while True:
            batch = None
            for batch in split.views((rows % len(split)).split(each)):
                yield batch
            if batch is None:
                raise UserError("none of the test pictures could be read; check the files")

    with torch.autocast(split.device.type, dtype, enabled=dtype is not None):
        return _time(lambda batch, _: forward(batch[0]), endless(), steps, split.device)


def benchmark(
    bench: BenchSpec,
    model: nn.Module,
    objective: Objective,
    batches: Batches,
    optimizer: Optimizer,
    schedule: Schedule,
    spec: StepSpec,
    method: Method | None = None,
) -> Figures:
    """Return the throughput that --bench asks for. The other arguments are those of `train`."""
    if bench.bench == "train":
        result = bench_training(model, objective, batches, optimizer, schedule, spec, bench.bench_steps, method)
    else:
        assert isinstance(batches, TrainingBatches)
        result = bench_inference(
            model, batches.data.test, batches.batch_size, spec.precision, spec.compile, bench.bench_steps
        )
    log(f"{result['images_per_second']:.0f} images/s; waiting for data: {result['data_wait_percent']:.1f}%")
    return result
