"""The calls that return a table."""

from collections.abc import Iterable
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..profiling import profile_layers
from ..utils import batch_length, names_in, rebatch, tensors_in
from .inputs import as_model, beside, prepare
from .networks import apart_from_the_caller


@apart_from_the_caller()
def profile(net: nn.Module, batch: Any) -> pd.DataFrame:
    """Return a row for each layer: its parameters, its MACs per example, and its time and memory for the batch."""
    model, _ = as_model(net, batch)
    return pd.DataFrame(profile_layers(model, [model.first_batch] * 3).rows)


def _sums(ours: Tensor, theirs: Tensor) -> dict[str, float]:
    """What one batch adds to an output's figures. Rows that are missing altogether count as zeros."""
    is_float, theirs = theirs.is_floating_point(), theirs.double()
    ours = ours.double() if ours.shape == theirs.shape else torch.zeros_like(theirs)
    sums = {"count": theirs.numel(), "sum": theirs.sum(), "square": theirs.square().sum()}
    sums |= {"error": (ours - theirs).square().sum(), "largest": (ours - theirs).abs().max()}
    if is_float and theirs.ndim > 1:
        axis = 2 if theirs.ndim == 3 else 1
        same = ours.argmax(axis) == theirs.argmax(axis)
        sums |= {"vectors": same.numel(), "same": same.sum(), "cosine": F.cosine_similarity(ours, theirs, axis).sum()}
    elif not is_float:
        sums |= {"vectors": theirs.numel(), "same": (ours == theirs).sum()}
    return {key: float(total) for key, total in sums.items()}  # type: ignore[arg-type]


@apart_from_the_caller()
def compare(net: nn.Module, small: nn.Module, batches: Iterable[Any], *, max_examples: int = 1024) -> pd.DataFrame:
    """Return a row for each output, with how far it moves from `net` to `small`.

    `change` is the root mean square of the difference, as a share of the output's standard deviation. `cosine` and
    `agreement`, the percentage of equal argmaxes, are along the channels.
    """
    model, examples = prepare(net, batches, max_examples)
    other, names, rows = beside(model, small), names_in(model.output_template, "output"), []
    with torch.no_grad():
        for batch in rebatch(examples, 1) if model.returns_list else examples:
            wanted = model(batch)
            outputs = zip(names, tensors_in(model.paired(other(batch), wanted)), tensors_in(wanted), strict=True)
            rows += [{"output": name} | _sums(ours, theirs) for name, ours, theirs in outputs if theirs.numel()]
    columns = ["output", "count", "sum", "square", "error", "largest", "vectors", "same", "cosine"]
    by_output = pd.DataFrame(rows, columns=columns).groupby("output", sort=False)
    sums = by_output.sum(min_count=1)
    table = {
        "examples": sum(map(batch_length, examples)),
        "change": (sums["error"] / (sums["square"] - sums["sum"] ** 2 / sums["count"]).clip(1e-300)) ** 0.5,
        "largest_difference": by_output["largest"].max(),
        "cosine": sums["cosine"] / sums["vectors"],
        "agreement": 100 * sums["same"] / sums["vectors"],
    }
    return pd.DataFrame(table).reset_index()
