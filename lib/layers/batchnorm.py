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


@torch.no_grad()
def input_spread(model: nn.Module, batch: Any) -> float:
    """Return the deviation that the first trained BatchNorm sees for a batch, over its stored one; else 1."""
    ratios: list[float] = []

    def note(norm: Any, x: Tensor, _: Tensor) -> None:
        if not ratios:
            variance = x.transpose(0, 1).flatten(1).float().var(1, correction=0)
            ratios.append(float((variance.sum() / norm.running_var.sum()).sqrt()))

    norms = [m for m in model.modules() if isinstance(m, BatchNorm) and m.num_batches_tracked]
    with forward_hooks(norms[:1], note), evaluating(model):
        model(batch)
    return ratios[0] if ratios else 1.0


def statistics_lag(model: nn.Module, steps: int) -> bool:
    """Return whether a BatchNorm that is training has too low a momentum to follow its weights within these steps.

    PyTorch's own 0.1 counts as enough. MobileNetV3 has 0.01, which suits ImageNet's long epochs.
    """
    norms = [m for m in model.modules() if isinstance(m, BatchNorm) and m.training and m.track_running_stats]
    return any(norm.momentum is None or 0 < norm.momentum < min(0.1, 5 / steps) for norm in norms)


@torch.no_grad()
@true_float32()
def refresh_statistics(model: nn.Module, batches: Iterable[Any]) -> None:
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
