"""Counting a built model's parameters and multiply-accumulates (MACs)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

__all__ = ["count"]


def count(model: nn.Module, example: Tensor) -> dict[str, Any]:
    """The size and cost keys of result.json, for an example batch of one image.

    MACs are those of convolutions and matrix products. Prunable weights are those of convolution and linear layers.
    """
    layers = [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.Linear)]
    zeros = {layer: layer.weight.numel() - int(layer.weight.count_nonzero()) for layer in layers}
    spared = 0

    def spare(layer: Any, _inputs: Any, output: Tensor) -> None:
        nonlocal spared
        spared += zeros[layer] * (output.numel() // len(layer.weight))  # each weight is used once per position

    training, hooks = model.training, [layer.register_forward_hook(spare) for layer in layers]
    try:
        with torch.enable_grad(), FlopCounterMode(display=False) as counter:  # no_grad would fuse attention unseen
            model.eval()(example)
    finally:
        model.train(training)
        for hook in hooks:
            hook.remove()
    macs, prunable = counter.get_total_flops() // 2, sum(layer.weight.numel() for layer in layers)
    parameters = list(model.parameters())
    return {
        "params": sum(p.numel() for p in parameters),
        "trainable_params": sum(p.numel() for p in parameters if p.requires_grad),
        "nonzero_params": sum(int(p.count_nonzero()) for p in parameters),
        "prunable_params": prunable,
        "sparsity": sum(zeros.values()) / max(1, prunable),
        "macs": macs,
        "effective_macs": macs - spared,
    }
