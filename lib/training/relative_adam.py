"""Adam whose step is a share of each channel's own size, after Nero (Liu, Bernstein, Meister and Yue 2021).

A trained layer's channels can differ in size by orders of magnitude, which the next normalisation hides. One step for
the whole tensor, as LAMB's, then wipes out the small ones.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..layers import BatchNorm


def _size(layer: nn.Module, parameter: Tensor) -> Tensor:
    if isinstance(layer, BatchNorm | nn.LayerNorm | nn.GroupNorm):
        return layer.weight.abs()  # the spread of its outputs, by which a shift counts too
    axes = tuple(range(1, parameter.ndim)) if parameter.ndim > 1 else None
    return parameter.square().mean(axes, keepdim=True).sqrt()


class RelativeAdam(torch.optim.Adam):
    """The sizes are those that the model has now."""

    @torch.no_grad()
    def __init__(self, model: nn.Module, lr: float) -> None:
        pairs = ((layer, own) for layer in model.modules() for own in layer.parameters(recurse=False))
        self.sizes = {parameter: _size(layer, parameter) for layer, parameter in pairs if parameter.requires_grad}
        super().__init__(list(self.sizes), lr, betas=(0.9, 0.99), foreach=True)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        before = [parameter.clone() for parameter in self.sizes]
        super().step()
        for (parameter, size), old in zip(self.sizes.items(), before, strict=True):
            parameter.sub_(old).mul_(size).add_(old)
