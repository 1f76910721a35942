"""What a pruning run reports: each layer's density and width, and the savings against the original."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor

from .. import distributed
from ..layers import kind_of, masks_of, shape_of, weights_of
from ..models import Model
from ..profiling import count, weight_uses
from ..runs import Result
from ..utils import Columns, format_count, format_list, format_table, log, plots, warn, write_csv

Row = dict[str, Any]


def layer_rows(model: Model, scores: Mapping[str, Tensor] | None = None) -> list[Row]:
    """Return a row of counts for each weight that multiplies an input, and every other tensor that has a mask."""
    masks, weights, rows = masks_of(model.net), weights_of(model.net), []
    uses, _ = weight_uses(model, model.example())
    for name, tensor in model.net.named_parameters():
        if name not in weights and tensor not in uses and name not in masks:
            continue
        size, nonzero, times = tensor.numel(), int(tensor.count_nonzero()), uses.get(tensor, 0)
        kept = int(masks[name].sum()) if name in masks else size
        row = {"layer": name, "shape": "x".join(map(str, tensor.shape)), "masked": name in masks, "params": size}
        row |= {"kept": kept, "nonzero": nonzero, "density": kept / size}
        row |= {"macs": size * times, "effective_macs": nonzero * times}
        if scores and name in scores:
            for prefix, values in (("score", scores[name].double()), ("abs_score", scores[name].double().abs())):
                statistics = {"mean": values.mean(), "variance": values.var(correction=0), "sum": values.sum()}
                row |= {f"{prefix}_{key}": float(value) for key, value in statistics.items()}
        rows.append(row)
    return rows


def mask_counts(rows: list[Row]) -> Row:
    """Return the keys that result.json adds for the tensors with masks."""
    total, kept = (sum(row[key] for row in rows if row["masked"]) for key in ("params", "kept"))
    emptied = [row["layer"] for row in rows if not row["kept"]]
    if emptied:
        warn(f"nothing is left of {format_list(emptied)}; --min-density sets a floor for each layer")
    sparsity = (total - kept) / max(1, total)
    return {"mask_params": total, "mask_kept": kept, "mask_sparsity": sparsity, "empty_layers": len(emptied)}


def write_density(rows: list[Row], folder: Path) -> None:
    """Write layers.csv and, if any weight is masked, density.png."""
    write_csv(folder / "layers.csv", rows)
    if all(row["density"] == 1 for row in rows):
        return
    with plots.bars(folder / "density.png", [row["layer"].removesuffix(".weight") for row in rows]) as axes:
        bars = axes.barh(range(len(rows)), [100 * row["density"] for row in rows])
        axes.bar_label(bars, fmt="%.3g", padding=2, fontsize=7)
        axes.set(xlabel="density (%)")


def log_density(rows: list[Row]) -> None:
    """Print each layer's sparsity, and the ratio of all weights to the nonzero ones."""
    columns: Columns = {"layer": ("layer", str), "nonzero": ("nonzero", "{:,}".format)}
    columns |= {"params": ("weights", "{:,}".format), "sparsity": ("sparsity", "{:.4f}".format)}
    log(format_table([row | {"sparsity": 1 - row["nonzero"] / row["params"]} for row in rows], columns))
    total, nonzero = pd.DataFrame(rows)[["params", "nonzero"]].sum()
    log(f"total / nonzero: {total:,} / {nonzero:,} = {total / max(1, nonzero):.2f}x")


def layer_widths(before: Model, after: Model) -> pd.DataFrame:
    """Return each `layer`'s `start_channels` and `channels`, which count its outputs. A removed block's have none."""
    start, now = (
        {name: shape_of(layer)[0] for name, layer in model.net.named_modules() if kind_of(layer).inputs}
        for model in (before, after)
    )
    channels = {name: now.get(name, 0) for name in start}
    return pd.DataFrame({"start_channels": start, "channels": channels}).reset_index(names="layer")


def write_widths(before: Model, after: Model, folder: Path) -> None:
    """Write the `layer_widths` as widths.csv and widths.png."""
    table = layer_widths(before, after)
    write_csv(folder / "widths.csv", table)
    with plots.bars(folder / "widths.png", list(table["layer"])) as axes:
        for key, colour in (("start_channels", "lightgrey"), ("channels", "C0")):
            axes.barh(table.index, table[key], color=colour, label=key.replace("_", " "))
        axes.set(xlabel="output channels")
        axes.legend()


def report_savings(original: Model, model: Model, folder: Path, scores: Mapping[str, Tensor] | None = None) -> Result:
    """Count a pruned model against its original, write layers.csv, and return the keys that result.json adds."""
    rows, start, cost = layer_rows(model, scores), count(original, original.example()), count(model, model.example())
    result = mask_counts(rows) | {"start_params": start["params"], "start_macs": start["macs"]}
    if distributed.is_main():
        write_density(rows, folder)
    if result["mask_params"]:
        effective = f"{format_count(cost['effective_macs'])} MACs without the zeros"
        log(f"sparsity {cost['sparsity']:.4f}; {effective}, in theory: dense kernels do not skip them")
    return result
