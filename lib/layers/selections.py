"""Comparing two networks that select, as detectors do by top-k, thresholds and NMS.

A small change of their scores reorders all that follows. So one network can be made to repeat the other's selections,
and where it cannot, as a file cannot, the rows of their outputs are paired.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..utils import tensors_in

SELECTING = ("topk", "sort", "argsort", "nms", "nonzero", "argwhere", "masked_select")


class Selections(TorchFunctionMode):
    """Inside `recording`, it keeps each index or mask that is made of floats. Inside `repeating`, those are used."""

    def __init__(self, is_needed: bool = True) -> None:
        super().__init__()
        self.is_needed, self.has_selected, self._repeats = is_needed, False, False
        self._kept: dict[Any, deque[Tensor]] = defaultdict(deque)

    def recording(self) -> AbstractContextManager[Any]:
        """Return the context of the first network's pass."""
        self._kept.clear()
        self._repeats = False
        return self if self.is_needed else nullcontext()

    def repeating(self) -> AbstractContextManager[Any]:
        """Return the context of the second network's pass, on the same batch."""
        self._repeats = True
        return self if self.is_needed else nullcontext()

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        output, given = function(*args, **kwargs), tensors_in((args, kwargs))
        is_masking = name == "__getitem__" and any(index.dtype == torch.bool for index in given[1:])
        self.has_selected |= name in SELECTING or is_masking or (name == "where" and len(args) == 1 and not kwargs)
        has_values = name in ("topk", "sort", "max", "min") and isinstance(output, tuple)
        chosen = output[1] if has_values else output
        is_of_floats = bool(given) and given[0].is_floating_point()
        if not is_of_floats or not isinstance(chosen, Tensor) or chosen.is_floating_point():
            return output
        kept = self._kept[name, tuple(tensor.shape for tensor in given)]
        if not self._repeats:
            kept.append(chosen.clone())
        if not self._repeats or not kept:
            return output
        chosen = kept.popleft()
        if not has_values:
            return chosen
        place = 2 if name == "topk" else 1
        axis = kwargs.get("dim", args[place] if len(args) > place else -1)
        values = args[0].gather(axis, chosen if chosen.ndim == args[0].ndim else chosen.unsqueeze(axis))
        return type(output)((values.view_as(chosen), chosen))


def paired_rows(found: Sequence[Tensor], wanted: Sequence[Tensor]) -> list[Tensor]:
    """Return the rows of a table, such as boxes, scores and labels, that are nearest to each of the wanted rows."""
    if not len(found[0]) or not len(wanted[0]):
        return list(found)
    distances = found[0].new_zeros((), dtype=torch.float32)
    for ours, theirs in zip(found, wanted, strict=True):
        ours, theirs = (column.detach().reshape(len(column), -1).float() for column in (ours, theirs))
        scale = theirs.square().mean().sqrt().clamp_min(1e-20) * theirs.shape[1] ** 0.5
        distances = distances + torch.cdist(theirs / scale, ours / scale, compute_mode="donot_use_mm_for_euclid_dist")
    return [column[distances.argmin(1)] for column in found]
