"""The table and the plot at the top of a sweep over pruners and sparsities."""

from pathlib import Path
from statistics import fmean
from typing import Any

from .. import plots
from ..files import write_csv

__all__ = ["write_sweep"]


def draw_sweep(rows: list[dict[str, Any]], path: Path) -> None:
    """Accuracy against compression, as the mean over seeds."""
    with plots.figure(path) as axes:
        for pruner in dict.fromkeys(row["pruner"] for row in rows):
            own = [row for row in rows if row["pruner"] == pruner]
            levels = sorted({row["compression"] for row in own})
            points = [(level, fmean(row["top1"] for row in own if row["compression"] == level)) for level in levels]
            if pruner == "unpruned":
                axes.axhline(points[0][1], color="grey", linestyle=":", label=pruner)
            else:
                axes.plot(*zip(*points, strict=True), marker="o", label=f" {pruner}")  # legends drop a leading _
        axes.set(xlabel="compression: -log10 of the density", ylabel="test top-1 (%)")
        axes.legend()


def write_sweep(rows: list[dict[str, Any]], folder: Path) -> None:
    write_csv(folder / "sweep.csv", rows)
    draw_sweep(rows, folder / "sweep.png")
