"""The table and the plot of what each layer keeps."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from .. import plots
from ..errors import some
from ..files import write_csv
from ..log import say
from ..masks import masks_of
from ..models import Model
from ..profiling.counts import Layer, positions

__all__ = ["layer_rows", "say_density", "write_density"]

Row = dict[str, Any]


def layer_rows(model: Model, scores: Mapping[str, Tensor] | None = None) -> list[Row]:
    """One for each convolution and linear weight, and for every other tensor that has a mask."""
    masks, (uses, _), rows = masks_of(model.net), positions(model, model.example()), []
    for name, tensor in model.net.named_parameters():
        owner, _, attribute = name.rpartition(".")
        layer: Any = model.net.get_submodule(owner)
        is_weight = isinstance(layer, Layer) and attribute == "weight"
        if not is_weight and name not in masks:
            continue
        size, nonzero, times = tensor.numel(), int(tensor.count_nonzero()), uses.get(layer, 0) * is_weight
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
    """The keys that result.json adds for the tensors with masks."""
    total, kept = (sum(row[key] for row in rows if row["masked"]) for key in ("params", "kept"))
    emptied = [row["layer"] for row in rows if not row["kept"]]
    if emptied:
        say(f"warning: nothing is left of {some(emptied)}; --min-density sets a floor for each layer")
    sparsity = (total - kept) / max(1, total)
    return {"mask_params": total, "mask_kept": kept, "mask_sparsity": sparsity, "empty_layers": len(emptied)}


def write_density(rows: list[Row], folder: Path) -> None:
    write_csv(folder / "layers.csv", rows)
    with plots.bars(folder / "density.png", [row["layer"].removesuffix(".weight") for row in rows]) as axes:
        bars = axes.barh(range(len(rows)), [100 * row["density"] for row in rows])
        axes.bar_label(bars, fmt="%.3g", padding=2, fontsize=7)
        axes.set(xlabel="density (%)")


def say_density(rows: list[Row]) -> None:
    width = max(len(row["layer"]) for row in rows)
    for row in rows:
        sparsity = 1 - row["nonzero"] / row["params"]
        say(f"{row['layer']:<{width}}  {row['nonzero']:>9,} of {row['params']:>9,}  sparsity {sparsity:.4f}")
    total, nonzero = (sum(row[key] for row in rows) for key in ("params", "nonzero"))
    say(f"total / nonzero: {total:,} / {nonzero:,} = {total / max(1, nonzero):.2f}x")
