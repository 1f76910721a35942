"""Adam on whitened inputs (after Desjardins et al. 2015), whose step is a share of each output channel's spread.

In a trained network, channels differ in size by orders of magnitude, and neighbouring inputs are nearly equal. A step
that is even among a tensor's weights, as Adam's or LAMB's, then moves some outputs by far more than they vary.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..layers import BatchNorm, evaluating, forward_hooks

LARGEST_BLOCK = 512  # of inputs that are whitened together
SAMPLED_SIDE = 12  # of a map, in places
DAMPING, FAINTEST = 1e-2, 1e-3  # added to the inputs' correlations, and to their squares as a share of the mean
PLAIN_SHARE = 0.3  # of the rate, for parameters that are not whitened


def _inputs(layer: nn.Linear | nn.Conv2d, x: Tensor) -> Tensor:
    """[group, block, sample, input]: what the weights multiply."""
    if isinstance(layer, nn.Linear):
        rows = x.reshape(1, -1, x.shape[-1])
    else:
        padding = tuple(gap * (side // 2) for side, gap in zip(layer.kernel_size, layer.dilation, strict=True))
        strides = tuple(max(1, side // SAMPLED_SIDE) for side in x.shape[-2:])
        patches = F.unfold(x.reshape(-1, *x.shape[-3:]), layer.kernel_size, layer.dilation, padding, strides)
        rows = patches.unflatten(1, (layer.groups, -1)).permute(1, 0, 3, 2).flatten(1, 2)
    block = max(size for size in range(1, LARGEST_BLOCK + 1) if rows.shape[2] % size == 0)
    return rows.unflatten(2, (-1, block)).transpose(1, 2)


def _whitening(moments: Tensor) -> Tensor:
    squares = moments.diagonal(0, -2, -1)
    scales = (squares + FAINTEST * squares.mean() + 1e-20).rsqrt()
    values, vectors = torch.linalg.eigh((moments * scales[..., None] * scales[..., None, :]).double())
    return scales[..., None] * (vectors * (values.clamp_min(0) + DAMPING).rsqrt()[..., None, :] @ vectors.mT).float()


def _times(weight: Tensor, matrices: Tensor) -> Tensor:
    groups, blocks, size, _ = matrices.shape
    return (weight.reshape(groups, -1, blocks, size).transpose(1, 2) @ matrices).transpose(1, 2).reshape(weight.shape)


def _measure(model: nn.Module, batches: Sequence[object]) -> dict[Any, list[Tensor]]:
    """By dense layer: its inputs' second moments, and its outputs' mean and mean square."""
    sums: dict[Any, list[Any]] = {}

    def note(layer: Any, x: Tensor, y: Tensor) -> None:
        if y.numel():
            rows, outputs = _inputs(layer, x), y.movedim(-1 if isinstance(layer, nn.Linear) else -3, 0)
            outputs = outputs.reshape(len(outputs), -1).double()
            batch_sums = 1, rows.mT @ rows / rows.shape[2], outputs.mean(1), outputs.square().mean(1)
            sums[layer] = [total + part for total, part in zip(sums.get(layer, [0] * 4), batch_sums, strict=True)]

    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    dense = [layer for layer in layers if layer.weight.count_nonzero() > 0.95 * layer.weight.numel()]
    with forward_hooks(dense, note), evaluating(model):
        for batch in batches:
            model(batch)
    return {layer: [total / calls for total in totals] for layer, (calls, *totals) in sums.items()}


class WhitenedAdam(torch.optim.Adam):
    """Inputs and spreads are measured once, on these batches. Other parameters step by a share of their own size."""

    @torch.no_grad()
    def __init__(self, model: nn.Module, lr: float, batches: Sequence[object]) -> None:
        sizes = {parameter: PLAIN_SHARE * parameter.square().mean().sqrt() for parameter in model.parameters()}
        for norm in (layer for layer in model.modules() if isinstance(layer, BatchNorm | nn.LayerNorm | nn.GroupNorm)):
            sizes |= {parameter: PLAIN_SHARE * norm.weight.abs() for parameter in norm.parameters(recurse=False)}
        self.whitenings: dict[Tensor, Tensor] = {}
        for layer, (moments, mean, mean_square) in _measure(model, batches).items():
            weight, variance = layer.weight, (mean_square - mean**2).clamp_min(0).float()
            if len(variance) == len(weight) and moments.shape[1] * moments.shape[2] == weight[0].numel():
                self.whitenings[weight] = _whitening(moments)
                sizes[weight] = (variance / weight[0].numel()).sqrt().view(-1, *[1] * (weight.ndim - 1))
        self.sizes = {parameter: sizes[parameter] for parameter in model.parameters() if parameter.requires_grad}
        super().__init__(list(self.sizes), lr, betas=(0.9, 0.99), foreach=True)

    @torch.no_grad()
    def step(self, closure: object = None) -> Any:
        """Adam moves each parameter from zero, and that move is then brought into the weights' own units."""
        before = {parameter: parameter.clone() for parameter in self.sizes if parameter.grad is not None}
        for parameter in before:
            if parameter.grad is not None and parameter in self.whitenings:
                parameter.grad.copy_(_times(parameter.grad, self.whitenings[parameter]))
            parameter.zero_()
        super().step()
        for parameter, old in before.items():
            move = _times(parameter, self.whitenings[parameter].mT) if parameter in self.whitenings else parameter
            parameter.copy_(old + self.sizes[parameter] * move)
