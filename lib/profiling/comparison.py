"""Models and their exports side by side: timed in turns, each against the first."""

import copy
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..export import RUNTIMES
from ..layers import weights_of
from ..models import Model
from ..utils import Figures, batch_length, log
from .latency import time_models, time_ms
from .no_faster import NO_FASTER, why_int8_is_no_faster, why_smaller_is_no_faster

MIN_SPARSITY = 0.05  # that is worth timing
MIN_GAIN = 1.1  # that is told from noise


@dataclass(frozen=True)
class TimedModel:
    """A model in one runtime, and its row so far, which has `model`, `format` and `file_bytes`."""

    model: Model
    batches: Sequence[Tensor]
    row: Figures
    scored: Model | None = None  # in its place, if it ends in NMS


@torch.no_grad()
def _without_zeros(model: Model) -> Model:
    dense = copy.deepcopy(model)
    for weight in weights_of(dense.net).values():
        weight.masked_fill_(weight == 0, 1e-3 * weight.abs().mean() + 1e-9)
    return dense


def compare(entries: Sequence[TimedModel], seconds: float) -> list[str]:
    """Time the models in turns, and add the times and ratios to their rows.

    A sparse model is also timed with its zeros filled in. Returns a remark on each of those, and on each that is
    no faster than it was meant to be.
    """
    sparse = [index for index, entry in enumerate(entries) if entry.row.get("sparsity", 0) >= MIN_SPARSITY]
    models = [entry.model for entry in entries] + [_without_zeros(entries[index].model) for index in sparse]
    batches = [entry.batches for entry in entries] + [entries[index].batches for index in sparse]
    times, first = time_models(models, batches, seconds * len(models)), entries[0].row
    for entry, entry_times in zip(entries, times, strict=False):
        row, median, size = entry.row, statistics.median(entry_times), batch_length(entry.batches[0])
        row |= {"batch_size": size, "latency_ms": median, "latency_p90_ms": float(np.percentile(entry_times, 90))}
        row |= {"latency_std_ms": statistics.stdev(entry_times), "timed_passes": len(entry_times)}
        row |= {"images_per_second": 1000 * size / median, "speedup": first["latency_ms"] / median}
        for key, ratio in (("file_bytes", "size_ratio"), ("macs", "macs_ratio"), ("params", "params_ratio")):
            row[ratio] = row[key] / first[key] if first[key] else None
    remarks = []
    for index, dense in zip(sparse, times[len(entries) :], strict=True):
        row = entries[index].row
        row["zeros_speedup"] = gain = statistics.median(dense) / row["latency_ms"]
        verdict = "speed" if gain >= MIN_GAIN else "no speed, since dense kernels do not skip them"
        speed = f"{gain:.2f}x as fast as with them filled in"
        remarks.append(f"{row['model']} is {row['sparsity']:.0%} zeros, and {speed}: the zeros brought {verdict}")
    return [*remarks, *_no_faster(entries)]


def _no_faster(entries: Sequence[TimedModel]) -> Iterator[str]:
    """An int8 file is held against its own floats, and a model with fewer MACs against the first in its runtime."""
    found, first = {(entry.row["model"], entry.row["format"]): entry for entry in entries}, entries[0]

    def is_no_faster(row: Figures, than: tuple[str, str | None]) -> bool:
        return than in found and found[than].row["latency_ms"] < NO_FASTER * row["latency_ms"]

    for (name, runtime), entry in found.items():
        if runtime in RUNTIMES and is_no_faster(entry.row, (name, floats := RUNTIMES[runtime].floats)):
            reason = why_int8_is_no_faster(runtime, len(entry.row.get("float_layers", ())))
            yield f"{name} is no faster in {runtime} than in {floats}: {reason}"
        is_smaller = (name, "pytorch") in found and NO_FASTER * entry.row["macs"] < first.row["macs"]
        if is_smaller and is_no_faster(entry.row, (first.row["model"], runtime)):
            reason = why_smaller_is_no_faster(first.model, found[name, "pytorch"].model, runtime)
            yield f"{name} is no faster than {first.row['model']} in {runtime}: {reason}"


@torch.no_grad()
def log_batches(entry: TimedModel, labels: Sequence[Tensor] | None) -> list[Figures]:
    """Run each batch once. Returns its time and, with labels, its accuracy, which also go to log.txt."""
    rows: list[Figures] = []
    for number, images in enumerate(entry.batches):
        outputs: list[Any] = []
        ms = time_ms(lambda: outputs.append(entry.model(images)), images.device)  # noqa: B023
        row = {"model": entry.row["model"], "format": entry.row["format"], "batch": number + 1, "ms": round(ms, 4)}
        if labels:
            row["top1"] = 100 * float((outputs[0].argmax(1).cpu() == labels[number].cpu()).double().mean())
        log("  ".join(f"{key} {value}" for key, value in row.items()), screen=False)
        rows.append(row)
    return rows
