"""Which channels matter least. To add a measure, write a function like these and give it a line in IMPORTANCE.

`l2` is after Li et al. (2017), `bn` after Liu et al. (2017), and `taylor` after Molchanov et al. (2019).
They rank channels and heads. Only `error`, in surgeon.py, also puts a price on blocks.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import distributed
from ...layers import BatchNorm, own_weights, tensor_named
from ...utils import UserError, format_list, is_user_code, load_function, suggest_or_list, true_float32
from .ranking import ImportanceInputs, Ranking
from .surgeon import error
from .surgery import ChannelGroup


def _summed(inputs: ImportanceInputs, group: ChannelGroup, of: Callable[[Any, Tensor], Tensor | None]) -> Tensor:
    """Per channel, over the group's tensors. `of(module, tensor)` has a value for each entry, if the tensor counts."""
    total, net = torch.zeros(group.size, dtype=torch.float64), inputs.model.net
    for name, axis, table in group.cuts(net):
        values = of(net.get_submodule(name.rpartition(".")[0]), tensor_named(net, name))
        if values is not None:
            total += _along(values.detach(), axis).cpu()[table].sum(1)
    return total


def _along(tensor: Tensor, dim: int) -> Tensor:
    return tensor.movedim(dim, 0).reshape(tensor.shape[dim], -1).sum(1)


def l2(inputs: ImportanceInputs) -> list[Ranking]:
    """Rank by the norm of a channel's weights, relative to its group's mean."""

    def squares(layer: Any, tensor: Tensor) -> Tensor | None:
        return tensor.square() if tensor in {*own_weights(layer).values()} else None

    norms = [_summed(inputs, group, squares).sqrt() for group in inputs.groups]
    return [Ranking.of(norm / norm.mean().clamp_min(1e-30)) for norm in norms]  # layers' norms have scales of their own


def bn(inputs: ImportanceInputs) -> list[Ranking]:
    """Rank by the size of a channel's BatchNorm scales."""

    def scale(layer: Any, tensor: Tensor | None = None) -> Tensor | None:
        is_scale = isinstance(layer, BatchNorm) and layer.affine and (tensor is None or tensor is layer.weight)
        return layer.weight.abs() if is_scale else None

    net, groups = inputs.model.net, inputs.groups
    counts = [sum(scale(net.get_submodule(name)) is not None for name in group.outputs) for group in groups]
    bare = [group.name for group, count in zip(inputs.groups, counts, strict=True) if not count]
    if bare:
        raise UserError(f"--importance bn needs a BatchNorm after {format_list(bare)}; --exclude them, or use l2")
    return [Ranking.of(_summed(inputs, group, scale) / count) for group, count in zip(groups, counts, strict=True)]


@true_float32()
def taylor(inputs: ImportanceInputs) -> list[Ranking]:
    """Rank by the squared gradient of the loss in a gate on the channel, summed over the batches."""
    if inputs.labelled is None:
        raise UserError("--importance taylor is for classifiers; use error, l2 or bn")
    model, cuts = inputs.model, [list(group.cuts(inputs.model.net, "inputs")) for group in inputs.groups]
    axes = {name: axis for group_cuts in cuts for name, axis, _ in group_cuts}
    weights = {f"net.{name}": model.net.get_parameter(name).detach().requires_grad_() for name in axes}
    totals = [torch.zeros(group.size, dtype=torch.float64) for group in inputs.groups]
    for images, labels in inputs.labelled.batches(len(inputs.batches[0]), shard=True):
        with torch.enable_grad():
            loss = F.cross_entropy(
                torch.func.functional_call(model, weights, images, tie_weights=False), labels, reduction="sum"
            )
        gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
        effects = {
            n: _along(w.data * g, axes[n]).cpu() for n, w, g in zip(axes, weights.values(), gradients, strict=True)
        }
        for group_cuts, total in zip(cuts, totals, strict=True):
            total += sum((effects[name][table].sum(1) for name, _, table in group_cuts), 0 * total).square()
    return [Ranking.of(distributed.sum_over_ranks(total.to(model.mean.device))) for total in totals]


Importance = Callable[[ImportanceInputs], list[Ranking]]
IMPORTANCE: dict[str, Importance] = {"error": error, "l2": l2, "bn": bn, "taylor": taylor}


def importance_function(name: str | Callable[..., Any], known: Mapping[str, Any] = IMPORTANCE) -> Importance:
    """Return the function, or that of a name or of FILE.py:FUNCTION. It may return a group's scores or its Ranking."""
    if callable(name):
        function, name = name, getattr(name, "__name__", "the importance")
    elif is_user_code(name):
        function = load_function(name)
    elif name in known:
        function = known[name]
    else:
        raise UserError(f"there is no importance {name!r}{suggest_or_list(name, [*known, 'FILE.py:FUNCTION'])}")
    if function in (error, l2, bn, taylor):
        return function

    def ranking(found: object, group: ChannelGroup) -> Ranking:
        if isinstance(found, Ranking) and len(found.order) == group.size:
            return found
        scores = found.losses[found.order.argsort()] if isinstance(found, Ranking) else found
        table = group.outputs.get(group.name, torch.empty(0))
        if isinstance(scores, Tensor) and scores.shape in ((group.size,), (table.numel(),)) and scores.isfinite().all():
            is_by_channel = len(scores) != group.size  # where the group has heads
            return Ranking.of(scores.cpu()[table].mean(1) if is_by_channel else scores)
        raise UserError(f"{name} must give a finite score for each of the {group.size} {group.kind} of {group.name}")

    def checked(inputs: ImportanceInputs) -> list[Ranking]:
        found = function(inputs)
        found = [found.get(group.name) for group in inputs.groups] if isinstance(found, Mapping) else found
        if not isinstance(found, Sequence) or len(found) != len(inputs.groups):
            raise UserError(f"{name} must return a list with a tensor of scores for each of `inputs.groups`")
        return [*map(ranking, found, inputs.groups)]

    return checked
