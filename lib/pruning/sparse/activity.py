"""Two studies of a sparse network's activations, from Dettmers and Zettlemoyer (2019): an estimate of what sparse
kernels could gain, and how far its channels specialise in one class."""

import statistics
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from ... import distributed
from ...data import Split
from ...layers import Layer, forward_hooks, layers_of
from ...models import Model
from ...profiling import time_in_turns
from ...utils import Figures, atomic, plots, write_csv

WEAKEST_SHARE = 0.05


def _by_channel(layer: nn.Module, x: Tensor) -> Tensor:
    """[image, channel, position]."""
    x = x if isinstance(layer, nn.Conv2d) else x.movedim(-1, 1)
    return x.reshape(*x.shape[:2], -1)


def _cost_row(layer: Layer, x: Tensor) -> dict[str, float]:
    used = layer.weight.reshape(getattr(layer, "groups", 1), -1, layer.weight.shape[1], layer.weight.shape[2:].numel())
    return {
        "dense_ms": statistics.median(time_in_turns([partial(layer.forward, x)], x.device, 0.05)[0]),
        "weight_density": float(layer.weight.bool().float().mean()),
        "input_density": float(x.bool().float().mean()),
        "weight_channels": float(used.any(3).any(1).float().mean()),
        "input_channels": float(_by_channel(layer, x).any(2).float().mean()),
    }


@torch.no_grad()
def estimate_speedup(model: Model, images: Tensor, folder: Path) -> dict[str, float]:
    """Estimate what ideal sparse kernels could gain in the convolutions, or else in the linear layers."""
    names = {layer: name for name, layer in layers_of(model.net).items()}
    names = {layer: name for layer, name in names.items() if isinstance(layer, nn.Conv2d)} or names
    rows: list[Figures] = []
    with forward_hooks(names, lambda layer, x, _: rows.append({"layer": names[layer]} | _cost_row(layer, x))):
        model(images)
    write_csv(folder / "speedup.csv", rows)

    def gain(kind: str) -> float:
        left = sum(row["dense_ms"] * row[f"weight_{kind}"] * row[f"input_{kind}"] for row in rows)
        return sum(row["dense_ms"] for row in rows) / left if left else float("inf")

    return {"estimated_speedup_ideal": gain("density"), "estimated_speedup_channels": gain("channels")}


@torch.no_grad()
def class_activity(model: Model, split: Split, batch_size: int) -> dict[str, Tensor]:
    """Sum the |activation| that enters each layer but the first, as [channel, class]. All ranks must call it."""
    names = {layer: name for name, layer in list(layers_of(model.net).items())[1:]}
    shapes = {name: (x.weight.shape[1] * getattr(x, "groups", 1), model.card.output_count) for x, name in names.items()}
    sums = {name: torch.zeros(shape, device=split.device) for name, shape in shapes.items()}

    def add(labels: Tensor, layer: Layer, x: Tensor, _: Tensor) -> None:
        sums[names[layer]].index_add_(1, labels, _by_channel(layer, x).abs().sum(2).T)

    for images, labels in split.batches(batch_size, shard=True):
        with forward_hooks(names, partial(add, labels)):
            model(images)
    return {name: distributed.sum_over_ranks(tensor).cpu() for name, tensor in sums.items()}


def specialisation(activity: Tensor) -> Tensor:
    """Return each channel's largest class share, without the weakest that make up 5% of the layer's activity."""
    totals, order = activity.sum(1).sort()
    strong = totals.cumsum(0) > WEAKEST_SHARE * totals.sum()
    return activity[order][strong].amax(1) / totals[strong]


def write_features(activity: dict[str, Tensor], folder: Path) -> None:
    """Write features.pt, and features.png with each layer's histogram of specialisation."""
    with atomic(folder / "features.pt") as file:
        torch.save(activity, file)
    columns, rows = min(4, len(activity)) or 1, (len(activity) + 3) // 4 or 1
    with plots.figure(folder / "features.png", columns, (max(5, 2.8 * columns), 1 + 1.8 * rows), rows) as panels:
        canvas = (panels if columns == 1 else panels.flat[0]).figure
        for axes, (name, sums) in zip(canvas.axes, activity.items(), strict=False):
            axes.hist(specialisation(sums).numpy(), bins=40, range=(0, 1))
            axes.set_title(f"into {name}", fontsize=8)
        for axes in canvas.axes[len(activity) :]:
            axes.set_visible(False)
        canvas.supxlabel("specialisation: the largest class's share of a channel's activity", fontsize=9)
        canvas.supylabel("channels", fontsize=9)
