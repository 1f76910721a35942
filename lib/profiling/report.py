"""A profile's tables on the screen, and its plots."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import plots
from ..log import amount, say

__all__ = ["plot_comparison", "plot_layers", "say_comparison", "say_layers"]

Rows = Sequence[Mapping[str, Any]]
Columns = dict[str, tuple[str, Callable[[Any], str]]]  # by key: the heading, and how a value is written
ACCURACIES = {"top1": "top-1 (%)", "ap_easy": "easy AP", "ap": "AP"}
MARKERS = {"pytorch": "o", "onnx": "s", "int8": "^", "pt2": "D"}
MOST_BARS = 40


def _size(count: float) -> str:
    return f"{amount(count)}B"


def _time(ms: float) -> str:
    return f"{ms:.3f}" if ms < 10 else f"{ms:.1f}"


def _ratio(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio >= 0.05 else f"{ratio:.2g}x"


def _say_table(rows: Rows, columns: Columns, words: int, screen: bool = True) -> None:
    """The first `words` columns are set left. A column with nothing to say is left out."""
    columns = {key: column for key, column in columns.items() if any(row.get(key) for row in rows)}
    lines = [[heading for heading, _ in columns.values()]]
    lines += [["" if row.get(key) is None else write(row[key]) for key, (_, write) in columns.items()] for row in rows]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    for line in lines:
        cells = (cell.ljust(widths[at]) if at < words else cell.rjust(widths[at]) for at, cell in enumerate(line))
        say("  ".join(cells).rstrip(), screen)


def say_layers(rows: Rows, screen: bool = True) -> None:
    columns: Columns = {"layer": ("layer", str), "type": ("type", str), "output": ("output", str)}
    columns |= {"params": ("params", amount), "nonzero_params": ("nonzero", amount), "macs": ("MACs", amount)}
    columns |= {"self_cpu_ms": ("self ms", _time), "total_cpu_ms": ("total ms", _time), "cuda_ms": ("CUDA ms", _time)}
    columns |= {"memory_bytes": ("memory", _size), "calls": ("calls", str)}
    summed = ("params", "nonzero_params", "macs", "self_cpu_ms", "cuda_ms", "memory_bytes")
    _say_table([*rows, {"layer": "sum"} | {key: sum(row[key] for row in rows) for key in summed}], columns, 3, screen)


def say_comparison(rows: Rows) -> None:
    columns: Columns = {"model": ("model", str), "format": ("format", str)}
    if len({row["image_size"] for row in rows}) > 1:
        columns["image_size"] = ("pixels", str)
    columns |= {key: (heading, "{:.2f}".format) for key, heading in ACCURACIES.items()}
    columns |= {"params": ("params", amount), "macs": ("MACs", amount), "file_bytes": ("file", _size)}
    columns |= {"peak_memory_bytes": ("memory", _size), "latency_ms": ("median ms", _time)}
    columns |= {"latency_p90_ms": ("p90", _time), "latency_std_ms": ("deviation", _time)}
    columns |= {"images_per_second": ("images/s", amount)}
    if len(rows) > 1:
        columns |= {"size_ratio": ("size", _ratio), "speedup": ("speed", _ratio)}
    _say_table(rows, columns, 2)


def plot_layers(rows: Rows, path: Path) -> None:
    """The slowest layers, in the order that they run."""
    key = "cuda_ms" if any(row["cuda_ms"] for row in rows) else "self_cpu_ms"
    slowest = {row["layer"] for row in sorted(rows, key=lambda row: -row[key])[:MOST_BARS]}
    shown = [row for row in rows if row["layer"] in slowest]
    with plots.bars(path, [row["layer"] for row in shown]) as axes:
        for offset, column, label in ((-0.2, key, "time"), (0.2, "macs", "MACs")):
            whole = sum(row[column] for row in rows) or 1
            shares = [100 * row[column] / whole for row in shown]
            axes.barh([at + offset for at in range(len(shown))], shares, 0.4, label=label)
        axes.set(xlabel="% of the model's", title=f"the {len(shown)} slowest of {len(rows)} layers")
        axes.legend()


def plot_comparison(rows: Rows, path: Path) -> None:
    """Accuracy against latency, or with no accuracy the latencies alone."""
    label = f"median latency at batch {rows[0]['batch_size']} (ms)"
    key = next((key for key in ACCURACIES if all(row.get(key) is not None for row in rows)), None)
    if key is None:
        with plots.bars(path, [f"{row['model']} ({row['format']})" for row in rows]) as axes:
            axes.barh(range(len(rows)), [row["latency_ms"] for row in rows])
            axes.set(xlabel=label)
        return
    models = list(dict.fromkeys(row["model"] for row in rows))
    with plots.figure(path, size=(8, 4.2)) as axes:
        points = []
        for row in rows:
            style = {"marker": MARKERS[row["format"]], "color": f"C{models.index(row['model']) % 10}"}
            points += axes.plot(row["latency_ms"], row[key], markersize=9, linestyle="", **style)
        names = [f"{row['model']}, {row['format']}, {_size(row['file_bytes'])}" for row in rows]
        axes.legend(points, names, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=9)
        axes.set(xlabel=label, ylabel=ACCURACIES[key], xlim=(0, None))
        axes.margins(y=0.2)
        axes.grid(alpha=0.3)
