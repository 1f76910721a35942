"""The calls that return a table."""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..profiling import profile_layers
from ..utils import batch_length, names_in, rebatch, tensors_in
from .inputs import as_model, as_second_model, model_and_examples
from .networks import isolated_torch_state

THRESHOLDS = (0, 0.5)  # between two classes: of one logit, and of one probability


@isolated_torch_state()
def profile(net: nn.Module, batch: object) -> pd.DataFrame:
    """Return a row for each layer: its parameters, its MACs per example, and its time and memory for the batch."""
    model, _ = as_model(net, batch)
    return pd.DataFrame(profile_layers(model, [model.first_batch] * 3).rows)


def _agreement_sums(ours: Tensor, theirs: Tensor) -> dict[str, Tensor | int]:
    """How many answers an output has, and how many of them agree. One channel answers by its side of a threshold."""
    axis = 2 if theirs.ndim == 3 else 1
    has_nan = ours.isnan() | theirs.isnan()
    if theirs.ndim > 1 and theirs.shape[axis] > 1:
        same = (ours.argmax(axis) == theirs.argmax(axis)) & ~has_nan.any(axis)
        return {"vectors": same.numel(), "same": same.sum(), "cosine": F.cosine_similarity(ours, theirs, axis).sum()}
    sums: dict[str, Tensor | int] = {"scalars": theirs.numel()}
    sums["no_probability"] = sum(int(((x < 0) | (x > 1)).sum()) for x in (ours, theirs))
    for threshold in THRESHOLDS:
        sums[f"above_{threshold}"] = (theirs > threshold).sum()
        sums[f"same_at_{threshold}"] = (((ours > threshold) == (theirs > threshold)) & ~has_nan).sum()
    return sums


def _sums(ours: Tensor, theirs: Tensor) -> dict[str, float]:
    """What one batch adds to an output's figures. Where the shapes differ, ours count as zeros."""
    is_float, theirs = theirs.is_floating_point(), theirs.double()
    if not theirs.numel():  # the original has found nothing, so all of ours is error
        theirs = torch.zeros_like(ours, dtype=torch.float64)
    ours = ours.double() if ours.shape == theirs.shape else torch.zeros_like(theirs)
    sums: dict[str, Tensor | int] = {"count": theirs.numel(), "sum": theirs.sum(), "square": theirs.square().sum()}
    sums |= {"error": (ours - theirs).square().sum(), "largest": (ours - theirs).abs().max()}
    sums |= _agreement_sums(ours, theirs) if is_float else {"vectors": theirs.numel(), "same": (ours == theirs).sum()}
    return {key: float(total) for key, total in sums.items()}


def _output_row(batches: list[dict[str, float]]) -> dict[str, float]:
    """One output's row, from the `_sums` of its batches. A NaN in any of them stays NaN."""
    total = defaultdict(float, {key: sum(sums.get(key, 0) for sums in batches) for key in set().union(*batches)})
    variance = total["square"] - total["sum"] ** 2 / total["count"]
    agreement = total["same"] / total["vectors"] if total["vectors"] else math.nan
    if total["scalars"] and not total["vectors"]:
        threshold = THRESHOLDS[0] if total["no_probability"] else THRESHOLDS[1]
        agreement = total[f"same_at_{threshold}"] / total["scalars"]
        if agreement == 1 and total[f"above_{threshold}"] in (0, total["scalars"]):
            agreement = math.nan  # the threshold divides nothing, as in a regression
    return {
        "change": math.sqrt(total["error"] / max(variance, 1e-300)),
        "largest_difference": float(np.max([sums["largest"] for sums in batches])),
        "cosine": total["cosine"] / total["vectors"] if "cosine" in total else math.nan,
        "agreement": 100 * agreement,
    }


@isolated_torch_state()
def compare(
    net: nn.Module, small: nn.Module, batches: Iterable[object], *, max_examples: int = 1024, check_inputs: bool = True
) -> pd.DataFrame:
    """Return a row for each output, with how far it moves from `net` to `small`.

    `change` is the root mean square of the difference, as a share of the output's standard deviation. `cosine` and
    `agreement`, the percentage of equal argmaxes, are along the channels. An output of one channel has no cosine, and
    its answer is its sign, or for a probability its side of 0.5.
    """
    model, examples = model_and_examples(net, batches, max_examples, check_inputs)
    other, names = as_second_model(model, small), names_in(model.output_template, "output")
    sums: dict[str, list[dict[str, float]]] = defaultdict(list)
    with torch.no_grad():
        for batch in rebatch(examples, 1) if model.returns_list else examples:
            wanted = model(batch)
            outputs = zip(names, tensors_in(model.paired(other(batch), wanted)), tensors_in(wanted), strict=True)
            for name, ours, theirs in outputs:
                if ours.numel() or theirs.numel():
                    sums[name].append(_sums(ours, theirs))
    count = sum(map(batch_length, examples))
    rows = [{"output": name, "examples": count} | _output_row(by_batch) for name, by_batch in sums.items()]
    return pd.DataFrame(rows, columns=["output", "examples", "change", "largest_difference", "cosine", "agreement"])
