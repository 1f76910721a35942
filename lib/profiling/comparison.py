"""Models and their exports side by side: timed in turns, each against the first."""

import copy
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..log import say
from ..models import Model
from .counts import layers_of
from .latency import milliseconds, time_models

__all__ = ["Entry", "compare", "log_batches"]

LEAST_SPARSITY = 0.05  # that is worth timing
LEAST_GAIN = 1.1  # that is told from noise


@dataclass(frozen=True)
class Entry:
    """A model in one runtime, and its row so far, which has `model`, `format` and `file_bytes`."""

    model: Model
    batches: Sequence[Tensor]
    row: dict[str, Any]


@torch.no_grad()
def _without_zeros(model: Model) -> Model:
    dense = copy.deepcopy(model)
    for layer in layers_of(dense.net).values():
        layer.weight.masked_fill_(layer.weight == 0, 1e-3 * layer.weight.abs().mean() + 1e-9)
    return dense


def compare(entries: Sequence[Entry], seconds: float) -> list[str]:
    """Add the timings and ratios to the rows. Returns a remark on each sparse model, which is also timed with its zeros
    filled in."""
    sparse = [at for at, entry in enumerate(entries) if entry.row.get("sparsity", 0) >= LEAST_SPARSITY]
    models = [entry.model for entry in entries] + [_without_zeros(entries[at].model) for at in sparse]
    batches = [entry.batches for entry in entries] + [entries[at].batches for at in sparse]
    times, first = time_models(models, batches, seconds * len(models)), entries[0].row
    for entry, own in zip(entries, times, strict=False):
        row, median, size = entry.row, statistics.median(own), len(entry.batches[0])
        row |= {"batch_size": size, "latency_ms": median, "latency_p90_ms": float(np.percentile(own, 90))}
        row |= {"latency_std_ms": statistics.stdev(own), "timed_passes": len(own)}
        row |= {"images_per_second": 1000 * size / median, "speedup": first["latency_ms"] / median}
        for key, ratio in (("file_bytes", "size_ratio"), ("macs", "macs_ratio"), ("params", "params_ratio")):
            row[ratio] = row[key] / first[key] if first[key] else None
    remarks = []
    for at, dense in zip(sparse, times[len(entries) :], strict=True):
        row = entries[at].row
        row["zeros_speedup"] = gain = statistics.median(dense) / row["latency_ms"]
        verdict = "speed" if gain >= LEAST_GAIN else "no speed, since dense kernels do not skip them"
        remarks.append(
            f"{row['model']} is {row['sparsity']:.0%} zeros, and {gain:.2f}x as fast as with them filled in: "
            f"the zeros brought {verdict}"
        )
    return remarks


@torch.no_grad()
def log_batches(entry: Entry, labels: Sequence[Tensor] | None) -> list[dict[str, Any]]:
    """Run each batch once. Returns its time and, with labels, its accuracy, which also go to log.txt."""
    rows: list[dict[str, Any]] = []
    for number, images in enumerate(entry.batches):
        outputs: list[Any] = []
        ms = milliseconds(lambda: outputs.append(entry.model(images)), images.device)  # noqa: B023
        row = {"model": entry.row["model"], "format": entry.row["format"], "batch": number + 1, "ms": round(ms, 4)}
        if labels:
            row["top1"] = 100 * float((outputs[0].argmax(1).cpu() == labels[number].cpu()).double().mean())
        say("  ".join(f"{key} {value}" for key, value in row.items()), screen=False)
        rows.append(row)
    return rows
