"""A profile's tables on the screen, and its plots."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..export import RUNTIMES
from ..utils import Columns, describe_score, format_count, format_table, log, plots, scored_key

Rows = Sequence[Mapping[str, Any]]
ACCURACIES = {"top1": "top-1 (%)", "ap_easy": "easy AP", "ap": "AP"}
MAX_BARS = 40


def _size(count: float) -> str:
    return f"{format_count(count)}B"


def _time(ms: float) -> str:
    return f"{ms:.3f}" if ms < 10 else f"{ms:.1f}"


def _ratio(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio >= 0.05 else f"{ratio:.2g}x"


def _scores(rows: Rows) -> dict[str, str]:
    """Return the headings of ACCURACIES, and of the scores of users' own tasks, by their keys."""
    return ACCURACIES | {key: key for key in map(scored_key, rows) if key and key not in ACCURACIES}


def log_layers(rows: Rows, screen: bool = True) -> None:
    """Log the table of a model's layers."""
    columns: Columns = {"layer": ("layer", str), "type": ("type", str), "output": ("output", str)}
    columns |= {"params": ("params", format_count), "nonzero_params": ("nonzero", format_count)}
    columns |= {"macs": ("MACs", format_count)}
    columns |= {"self_cpu_ms": ("self ms", _time), "total_cpu_ms": ("total ms", _time), "cuda_ms": ("CUDA ms", _time)}
    columns |= {"memory_bytes": ("memory", _size), "calls": ("calls", format)}
    summed = ("params", "nonzero_params", "macs", "self_cpu_ms", "cuda_ms", "memory_bytes")
    total = {"layer": "sum"} | {key: sum(row[key] for row in rows) for key in summed}
    log(format_table([*rows, total], columns), screen)


def log_comparison(rows: Rows) -> None:
    """Log the table of models and exports."""
    columns: Columns = {"model": ("model", str), "format": ("format", str)}
    if len({row["image_size"] for row in rows}) > 1:
        columns["image_size"] = ("pixels", format)
    scores = _scores(rows)
    columns |= {key: (heading, str) for key, heading in scores.items()}
    rows = [{**row, **{key: describe_score(row, key) for key in scores if key in row}} for row in rows]
    columns |= {"params": ("params", format_count), "macs": ("MACs", format_count), "file_bytes": ("file", _size)}
    columns |= {"peak_memory_bytes": ("memory", _size), "latency_ms": ("median ms", _time)}
    columns |= {"latency_p90_ms": ("p90", _time), "latency_std_ms": ("deviation", _time)}
    columns |= {"images_per_second": ("images/s", format_count)}
    if len(rows) > 1:
        columns |= {"size_ratio": ("size", _ratio), "speedup": ("speed", _ratio)}
    log(format_table(rows, columns))


def plot_layers(rows: Rows, path: Path) -> None:
    """Plot the time and MACs of the slowest layers, in the order that they run."""
    table = pd.DataFrame(rows)
    key = "cuda_ms" if table["cuda_ms"].any() else "self_cpu_ms"
    shown = table.nlargest(MAX_BARS, key).sort_index()
    with plots.bars(path, list(shown["layer"])) as axes:
        for offset, column, label in ((-0.2, key, "time"), (0.2, "macs", "MACs")):
            shares = 100 * shown[column] / (table[column].sum() or 1)
            axes.barh(np.arange(len(shown)) + offset, shares, 0.4, label=label)
        axes.set(xlabel="% of the model's", title=f"the {len(shown)} slowest of {len(rows)} layers")
        axes.legend()


def plot_comparison(rows: Rows, path: Path) -> None:
    """Plot accuracy against latency, or with no accuracy the latencies alone."""
    label = f"median latency at batch {rows[0]['batch_size']} (ms)"
    key = next((key for key in _scores(rows) if all(row.get(key) is not None for row in rows)), None)
    if key is None:
        with plots.bars(path, [f"{row['model']} ({row['format']})" for row in rows]) as axes:
            axes.barh(range(len(rows)), [row["latency_ms"] for row in rows])
            axes.set(xlabel=label)
        return
    models = list(dict.fromkeys(row["model"] for row in rows))
    with plots.figure(path, size=(8, 4.2)) as axes:
        points = []
        for row in rows:
            style = {"marker": RUNTIMES[row["format"]].marker, "color": f"C{models.index(row['model']) % 10}"}
            points += axes.plot(row["latency_ms"], row[key], markersize=9, linestyle="", **style)
        names = [f"{row['model']}, {row['format']}, {_size(row['file_bytes'])}" for row in rows]
        axes.legend(points, names, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=9)
        axes.set(xlabel=label, ylabel=_scores(rows)[key], xlim=(0, None))
        axes.margins(y=0.2)
        axes.grid(alpha=0.3)
