"""Channel pruning: the checked surgery and its repair, the sensitivity scan, and the report of widths."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import plots
from ..errors import UserError
from ..evaluation import recalibrate
from ..files import write_csv
from ..log import say, silence
from ..models import Model
from ..profiling.counts import layers_of
from .importance import Ranking
from .refit import refit
from .surgery import Check, Group, Kept, pack, survivors

__all__ = ["checked_pack", "remove_channels", "scan_sensitivity", "write_sensitivity", "write_widths"]

Row = dict[str, Any]


def checked_pack(model: Model, groups: Sequence[Group], kept: Kept) -> Model:
    if not Check(model)(groups, kept):
        raise UserError("these widths would change the network's outputs; try --width-multiple 8, or --exclude layers")
    return pack(model, groups, kept)


def remove_channels(
    model: Model, groups: Sequence[Group], kept: Kept, batches: Sequence[Tensor], repair: str = "refit"
) -> Model:
    """A packed copy. `repair` is `refit`, `batchnorm` for new statistics alone, or `none`."""
    packed = checked_pack(model, groups, kept)
    outputs, inputs = survivors(model.net, groups, kept)
    if repair == "refit":
        # Where many groups are cut, the layers between them gain from a refit too.
        others = [name for name, layer in layers_of(packed.net).items() if layer.weight.requires_grad and len(kept) > 1]
        refit(packed, model, batches, [*inputs, *others], outputs)
    elif repair == "batchnorm":
        recalibrate(packed, batches)
    return packed.eval()


def scan_sensitivity(
    groups: Sequence[Group],
    rankings: Sequence[Ranking],
    ratios: Sequence[float],
    score: Callable[[Group, Kept], Row],
    metric: str,
) -> list[Row]:
    """Each group by itself, with each ratio of its channels removed."""
    rows = []
    for group, ranking in zip(groups, rankings, strict=True):
        for ratio in ratios:
            gone = min(group.size - 1, round(ratio * group.size))
            with silence():
                figures = score(group, {group.name: ranking.order.argsort() >= gone})
            rows.append({"layer": group.name, "ratio": ratio, "channels": group.size - gone} | figures)
        say(f"{group.name}: " + "  ".join(f"{row['ratio']:g}: {row[metric]:.2f}" for row in rows[-len(ratios) :]))
    return rows


def write_sensitivity(rows: Sequence[Row], metric: str, start: float, split: str, folder: Path) -> None:
    from matplotlib import colormaps

    write_csv(folder / "sensitivity.csv", rows)
    names = list(dict.fromkeys(row["layer"] for row in rows))
    with plots.figure(folder / "sensitivity.png", size=(7 + 1.6 * (len(names) // 25), 4.8)) as axes:
        for name, shade in zip(names, torch.linspace(0.05, 0.95, len(names)).tolist(), strict=True):
            points = [(0, start), *sorted((row["ratio"], row[metric]) for row in rows if row["layer"] == name)]
            axes.plot(*zip(*points, strict=True), marker=".", color=colormaps["turbo"](shade), label=f" {name}")
        axes.set(xlabel="share of one layer's channels removed", ylabel=f"{split} {metric} (%)")
        axes.legend(fontsize=7, loc="upper left", bbox_to_anchor=(1, 1), ncols=1 + len(names) // 25)


def write_widths(before: Model, after: Model, folder: Path) -> None:
    now: Mapping[str, Any] = layers_of(after.net)
    rows = [
        {"layer": name, "start_channels": len(layer.weight), "channels": len(now[name].weight)}
        for name, layer in layers_of(before.net).items()
    ]
    write_csv(folder / "widths.csv", rows)
    with plots.bars(folder / "widths.png", [str(row["layer"]) for row in rows]) as axes:
        for key, colour in (("start_channels", "lightgrey"), ("channels", "C0")):
            axes.barh(range(len(rows)), [row[key] for row in rows], color=colour, label=key.replace("_", " "))
        axes.set(xlabel="output channels")
        axes.legend()
