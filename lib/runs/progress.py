"""What a run shows of its figures: a line for each epoch, the curves, and its result beside its start."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from ..utils import describe_accuracy, describe_score, format_count, plots, scored_key

# The keys of an epoch's row that are scores. Those of training are of augmented batches, and only metrics.csv has them.
SCORE = re.compile(r"(val|test|clean_train)_(?!(.*_)?(loss|images|top5|low|high|divergence)$).*")


def describe_epoch(row: Mapping[str, float], epochs: int) -> str:
    """Write an epoch's row as one line."""
    words = []
    for name in filter(SCORE.fullmatch, row):
        count = row.get(f"{name.partition('_')[0]}_images")
        interval = (row[f"{name}_low"], row[f"{name}_high"]) if f"{name}_low" in row else None
        if count and (interval or name.endswith(("top1", "agreement"))) and not math.isnan(row[name]):
            words.append(f"{name} {describe_accuracy(row[name], int(count), interval)}")
        elif not math.isnan(row[name]):
            words.append(f"{name} {row[name]:.2f}")
    if "train_loss" in row:
        taught = [f"teacher loss {row['train_teacher_loss']:.4f}"] if "train_teacher_loss" in row else []
        words = [f"loss {row['train_loss']:.4f}", *taught, *words, f"{row['images_per_second']:.0f} images/s"]
    if row.get("skipped_steps"):
        words.append(f"{row['skipped_steps']:.0f} non-finite steps skipped")
    return "  ".join([f"epoch {row['epoch']}/{epochs}", *words])


def plot_curves(history: Sequence[Mapping[str, float]], result: Mapping[str, object], path: Path) -> None:
    """Plot the losses and the scores against the epoch, and the original's test score if the result has it."""
    table = pd.DataFrame(history)
    losses = [name for name in table if name.endswith("loss")]
    scores = [name for name in table if SCORE.fullmatch(name) or name == "train_top1"]
    with plots.figure(path, columns=2, size=(10, 4)) as panels:
        start = result.get(f"start_{(key := scored_key(result))}")
        if start is not None:
            panels[1].axhline(start, color="grey", linestyle=":", label=f"the original's test {key}")
        for axes, names, label in zip(panels, (losses, scores), ("loss", "score"), strict=True):
            for name in names:
                axes.plot(table["epoch"], table[name], marker=".", label=name)
            axes.set(xlabel="epoch", ylabel=label)
            axes.locator_params(axis="x", integer=True)
            if names:
                axes.legend()


def describe_outcome(result: Mapping[str, Any]) -> str:
    """Write a result's score, cost and latency, each beside the starting model's. It is empty if there are none."""
    parts, key = [], scored_key(result)
    if key and result[key] is not None:
        parts.append(f"{key} {describe_score(result, key)}")
        if result.get("runtime", "").endswith("int8") and result.get(f"file_{key}") is not None:
            parts[-1] += f" in floats and {result[f'file_{key}']:.2f} in int8"
        start = result.get(f"start_{key}")
        if start is not None:
            parts[-1] += f", from {start:{'.3g' if 0 < abs(start) < 1 else '.2f'}} at the start"
    for key, unit, write in (("macs", "MACs", format_count), ("latency_ms", "ms", "{:.3g}".format)):
        if result.get(key) is not None and result.get(f"start_{key}") is not None:
            parts.append(f"{write(result[key])} {unit}, from {write(result[f'start_{key}'])}")
    if result.get("runtime", "pytorch") != "pytorch" and "pytorch_latency_ms" in result:
        theirs = f"{result['pytorch_latency_ms']:.3g} from {result['start_pytorch_latency_ms']:.3g}"
        parts[-1] += f", in {result['runtime']} (in PyTorch {theirs})"
    return "; ".join(parts)
