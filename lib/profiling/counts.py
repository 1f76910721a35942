"""Counting a built model's parameters and multiply-accumulates (MACs)."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

__all__ = ["count"]

Layer = nn.Conv2d | nn.Linear


def layers_of(net: nn.Module) -> dict[str, Layer]:
    return {name: module for name, module in net.named_modules() if isinstance(module, Layer)}


@contextmanager
def watching(modules: Iterable[nn.Module], hook: Callable[[Any, Any, Tensor], Any]) -> Iterator[None]:
    """Inside the block, each of the modules' forward passes calls `hook(module, input, output)`."""
    handles = [
        module.register_forward_hook(lambda m, inputs, y: hook(m, next(iter(inputs), None), y)) for module in modules
    ]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


@contextmanager
def counting() -> Iterator[FlopCounterMode]:
    """Attention is run as plain products: the counter does not see the CPU's fused kernels."""
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        yield counter


def positions(model: nn.Module, example: Tensor) -> tuple[dict[Layer, int], int]:
    """How often each layer uses each of its weights, in the order that they first run, and the whole model's MACs."""
    uses: dict[Layer, int] = {}

    def note(layer: Layer, _: Tensor, output: Tensor) -> None:
        uses[layer] = uses.get(layer, 0) + output.numel() // len(layer.weight)

    training = model.training
    try:
        with watching(layers_of(model).values(), note), counting() as counter:
            model.eval()(example)
    finally:
        model.train(training)
    return uses, counter.get_total_flops() // 2


def count(model: nn.Module, example: Tensor) -> dict[str, Any]:
    """The size and cost keys of result.json, for an example batch of one image.

    MACs are those of convolutions and matrix products. Prunable weights are those of convolution and linear layers.
    """
    layers, (uses, macs) = layers_of(model).values(), positions(model, example)
    zeros = {layer: layer.weight.numel() - int(layer.weight.count_nonzero()) for layer in layers}
    prunable, parameters = sum(layer.weight.numel() for layer in layers), list(model.parameters())
    return {
        "params": sum(p.numel() for p in parameters),
        "trainable_params": sum(p.numel() for p in parameters if p.requires_grad),
        "nonzero_params": sum(int(p.count_nonzero()) for p in parameters),
        "prunable_params": prunable,
        "sparsity": sum(zeros.values()) / max(1, prunable),
        "macs": macs,
        "effective_macs": macs - sum(zeros[layer] * times for layer, times in uses.items()),
    }
