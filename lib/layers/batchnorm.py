"""Recomputing BatchNorm statistics."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..utils import true_float32
from .kinds import BatchNorm, evaluating, forward_hooks


@torch.no_grad()
@true_float32()
def recalibrate(model: nn.Module, batches: Iterable[Tensor]) -> None:
    """Replace the BatchNorm statistics by their plain average over the batches, and leave the model in eval mode."""
    norms = {m: m.momentum for m in model.modules() if isinstance(m, BatchNorm)}
    model.eval()
    for norm in norms:
        norm.reset_running_stats()
        norm.momentum = None
        norm.train()
    for images in batches:
        model(images)
    for norm, momentum in norms.items():
        norm.momentum = momentum
    model.eval()


def _has_settled(norm: Any) -> bool:
    """Whether its statistics have forgotten their first values. Some published weights do not count their steps."""
    if norm.running_var is None:
        return False
    steps = int(norm.num_batches_tracked)
    if not steps:
        return bool((norm.running_var != 1).any())
    return norm.momentum is None or (1 - norm.momentum) ** steps < 0.01 * min(1.0, float(norm.running_var.mean()))


@torch.no_grad()
def input_spread(model: nn.Module, batches: Iterable[object]) -> float:
    """Return the deviation of what the first BatchNorm sees, over its stored one. It is 1 if that has none to trust."""
    first: list[Any] = []
    moments: list[Tensor] = []  # of each batch, by channel: the mean and the mean square

    def note(norm: nn.Module, x: Tensor, _: Tensor) -> None:
        first[:] = first or [norm]
        if norm is first[0]:
            values = x.transpose(0, 1).flatten(1).double()
            moments.append(torch.stack([values.mean(1), values.square().mean(1)]))

    norms = [module for module in model.modules() if isinstance(module, BatchNorm)]
    with forward_hooks(norms, note), evaluating(model):
        for batch in batches if norms else ():
            model(batch)
    if not first or not _has_settled(first[0]):
        return 1.0
    mean, mean_square = torch.stack(moments).mean(0)
    return float(((mean_square - mean.square()).sum().clamp_min(0) / first[0].running_var.sum()).sqrt())


def statistics_lag(model: nn.Module, steps: int) -> bool:
    """Return whether a BatchNorm that is training has too low a momentum to follow its weights within these steps.

    PyTorch's own 0.1 counts as enough. MobileNetV3 has 0.01, which suits ImageNet's long epochs.
    """
    norms = [m for m in model.modules() if isinstance(m, BatchNorm) and m.training and m.track_running_stats]
    return any(norm.momentum is None or 0 < norm.momentum < min(0.1, 5 / steps) for norm in norms)


@torch.no_grad()
@true_float32()
def refresh_statistics(model: nn.Module, batches: Iterable[object]) -> None:
    """Give each BatchNorm the statistics of what it now sees, with a scale and a shift that keep its function.

    Training normalises by the batch, so with stale statistics its first step would compute something else.
    """
    norms = [m for m in model.modules() if isinstance(m, BatchNorm) and m.affine and m.running_mean is not None]
    seen: dict[Any, list[tuple[Tensor, Tensor]]] = {}

    def note(norm: Any, x: Tensor, _: Tensor) -> None:
        if x.numel() > x.shape[1] and norm.weight.requires_grad:
            seen.setdefault(norm, []).append(torch.batch_norm_update_stats(x, None, None, 0.0))

    with forward_hooks(norms, note), evaluating(model):
        for batch in batches if norms else ():
            model(batch)
    for norm, parts in seen.items():
        means, variances = map(torch.stack, zip(*parts, strict=True))
        mean, variance = means.mean(0), variances.mean(0) + means.var(0, correction=0)
        gain = norm.weight / (norm.running_var + norm.eps).sqrt()
        norm.bias.add_(gain * (mean - norm.running_mean))
        norm.weight.copy_(gain * (variance + norm.eps).sqrt())
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(variance)
