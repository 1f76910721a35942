"""The sensitivity scan of Li et al. (2017): accuracy as each group of channels alone is pruned."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...models import Model
from ...utils import log, plots, silence, write_csv
from .channels import remove_channels
from .parts import Parts
from .repairs import Examples

Row = dict[str, Any]


def scan_sensitivity(
    parts: Parts, ratios: Sequence[float], examples: Examples, repair: str, measure: Callable[[Model], Row], metric: str
) -> list[Row]:
    """Return a row for each ranked part and ratio: the `measure` of the network with that share of the part removed."""
    rows = []
    for group, ranking in zip(parts.groups, parts.rankings, strict=True):
        for ratio in ratios:
            gone = min(group.size - 1, round(ratio * group.size))
            kept = {group.name: ranking.order.argsort() >= gone}
            with silence():
                pruned = remove_channels(parts.model, [group], kept, examples.calibration, repair, examples.held_out)
            rows.append({"layer": group.name, "ratio": ratio, "channels": group.size - gone} | measure(pruned))
        log(f"{group.name}: " + "  ".join(f"{row['ratio']:g}: {row[metric]:.2f}" for row in rows[-len(ratios) :]))
    return rows


def write_sensitivity(rows: Sequence[Row], metric: str, start: float, split: str, folder: Path) -> None:
    """Write sensitivity.csv and sensitivity.png. `start` is the unpruned network's `metric` on the `split`."""
    from matplotlib import colormaps

    write_csv(folder / "sensitivity.csv", rows)
    layers = pd.DataFrame(rows).sort_values("ratio", kind="stable").groupby("layer", sort=False)
    with plots.figure(folder / "sensitivity.png", size=(7 + 1.6 * (len(layers) // 25), 4.8)) as axes:
        for (name, scan), colour in zip(layers, colormaps["turbo"](np.linspace(0.05, 0.95, len(layers))), strict=True):
            axes.plot([0, *scan["ratio"]], [start, *scan[metric]], marker=".", color=colour, label=f" {name}")
        axes.set(xlabel="share of one layer's channels removed", ylabel=f"{split} {metric} (%)")
        axes.legend(fontsize=7, loc="upper left", bbox_to_anchor=(1, 1), ncols=1 + len(layers) // 25)
