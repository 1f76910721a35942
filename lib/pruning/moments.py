"""Statistics of what goes into and comes out of layers, over calibration images. The ranks share out the batches."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import distributed
from ..models import Classifier
from ..models.edits import Norm
from ..profiling.counts import Layer, layers_of, watching
from ..seeds import generator

__all__: list[str] = []

MOST_UNFOLDED = 2**23  # numbers at a time


def my_share(batches: Sequence[Tensor]) -> list[tuple[int, Tensor]]:
    return list(enumerate(batches))[distributed.rank() :: distributed.world_size()]


def as_rows(layer: Layer, weight: Tensor | None = None) -> Tensor:
    """A weight as [convolution group, output, input]."""
    weight = layer.weight.detach() if weight is None else weight
    return weight.reshape(getattr(layer, "groups", 1), -1, weight.shape[1:].numel())


def _patches(layer: Layer, x: Tensor) -> Tensor:
    """[group, input, sample]: what `as_rows` multiplies."""
    if isinstance(layer, nn.Linear):
        return x.reshape(1, -1, x.shape[-1]).mT
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    x = F.pad(x, layer._reversed_padding_repeated_twice, mode)
    for dim, kernel, stride, dilation in zip((2, 3), layer.kernel_size, layer.stride, layer.dilation, strict=True):
        x = x.unfold(dim, dilation * (kernel - 1) + 1, stride)[..., ::dilation]
    return x.permute(1, 4, 5, 0, 2, 3).reshape(layer.groups, layer.weight.shape[1:].numel(), -1)


def _outputs(layer: Layer, y: Tensor) -> Tensor:
    """[group, output, sample]."""
    y = y.movedim(-1 if isinstance(layer, nn.Linear) else 1, 0)
    return y.reshape(*as_rows(layer).shape[:2], -1)


def _pieces(layer: Layer, x: Tensor) -> Iterator[slice]:
    step = max(1, MOST_UNFOLDED // (x[0].numel() * layer.weight.shape[2:].numel()))
    return (slice(start, start + step) for start in range(0, len(x), step))


class Moments:
    """Means of a layer's unfolded inputs x, of x x^T, and if wanted outputs are given, of y and y x^T."""

    def __init__(self, layer: Layer) -> None:
        self.layer, (groups, outputs, inputs) = layer, as_rows(layer).shape
        zeros = partial(torch.zeros, dtype=torch.float64, device=layer.weight.device)
        self.count, self.x, self.y = zeros(()), zeros(groups, inputs, 1), zeros(groups, outputs, 1)
        self.xx, self.yx = zeros(groups, inputs, inputs), zeros(groups, outputs, inputs)

    def add(self, x: Tensor, y: Tensor | None = None) -> None:
        for piece in _pieces(self.layer, x):
            patches = _patches(self.layer, x[piece])
            self.count += patches.shape[2]
            self.x += patches.sum(2, keepdim=True)
            self.xx += patches @ patches.mT
            if y is not None:
                wanted = _outputs(self.layer, y[piece])
                self.y += wanted.sum(2, keepdim=True)
                self.yx += wanted @ patches.mT

    def close(self, centred: bool) -> "Moments":
        """Turn the ranks' sums into means, and those into covariances if the layer can shift its outputs."""
        self.centred, self.count = centred, (count := distributed.total(self.count).clamp_min(1))
        self.x, self.y, self.xx, self.yx = (
            distributed.total(t).div_(count) for t in (self.x, self.y, self.xx, self.yx)
        )
        if centred:
            self.xx -= self.x @ self.x.mT
            self.yx -= self.y @ self.x.mT
        return self


class _Arrived(Exception):
    pass


def at_layer(model: nn.Module, layer: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
    """The layer's input and output. The rest of the forward pass is left out."""
    seen = []

    def stop(_: nn.Module, x: Tensor, y: Tensor) -> None:
        seen.append((x, y))
        raise _Arrived

    with watching([layer], stop), suppress(_Arrived):
        model(images)
    return seen[0]


@torch.no_grad()
def following_norms(model: Classifier) -> dict[str, str]:
    """The BatchNorm that takes each layer's output as it is, by name."""
    names, made, found = {module: name for name, module in model.net.named_modules()}, [], {}

    def note(module: nn.Module, x: Tensor, y: Tensor) -> None:
        if isinstance(module, Layer):
            made.append((names[module], y, y._version))
        else:  # an operation in place, such as a ReLU, leaves the same tensor at a later version
            found.update({name: names[module] for name, out, version in made if out is x and version == x._version})

    training = model.training
    with watching([module for module in names if isinstance(module, Layer | Norm)], note):
        model.eval()(model.example())
    model.train(training)
    return found


@dataclass
class Sensitivity:
    outputs: Tensor  # how much the network's outputs move, squared, per unit of squared error in each output channel
    inputs: Tensor  # each input channel's variance


def _by_channel(layer: Layer, tensor: Tensor) -> Tensor:
    """[image, channel, position]."""
    tensor = tensor.movedim(-1, 1) if isinstance(layer, nn.Linear) else tensor
    return tensor.reshape(*tensor.shape[:2], -1)


def sensitivities(model: Classifier, batches: Sequence[Tensor]) -> Mapping[str, Sensitivity]:
    """To first order, from the gradients of random projections of the outputs. It needs no labels.

    The error that it tries is the layer's response under random signs on its weights. Like a pruning error, and unlike
    white noise, that is smooth across positions, so pooling does not average it away.
    """
    layers = layers_of(model.net)
    widths = {x: (len(x.weight), len(x.weight), x.weight.shape[1] * len(as_rows(x))) for x in layers.values()}
    sums = {layer: [layer.weight.new_zeros(width) for width in three] for layer, three in widths.items()}

    @torch.no_grad()
    def add(rng: torch.Generator, layer: Any, x: Tensor, gradient: Tensor) -> None:
        weight = layer.weight * torch.randn(layer.weight.shape, generator=rng).sign().to(x.device)
        error = _by_channel(layer, F.linear(x, weight) if weight.ndim == 2 else layer._conv_forward(x, weight, None))
        error = error - error.mean((0, 2), keepdim=True)
        moved, tried, variance = sums[layer]
        moved += (error * _by_channel(layer, gradient)).sum(2).square().sum(0)
        tried += error.square().mean(2).sum(0)
        variance += _by_channel(layer, x).var((0, 2), correction=0) * len(x)

    def watch(rng: torch.Generator, layer: Layer, x: Tensor, y: Tensor) -> None:
        y.register_hook(partial(add, rng, layer, x.detach()))

    for index, batch in my_share(batches):
        images, rng = batch.clone().requires_grad_(), generator("projection", index)
        with watching(layers.values(), partial(watch, rng)), torch.enable_grad():
            outputs = model(images)
        torch.autograd.grad(outputs, images, torch.randn(outputs.shape, generator=rng).to(outputs))
    totals = {name: [distributed.total(part) for part in sums[layer]] for name, layer in layers.items()}
    count = sum(map(len, batches))
    return {name: Sensitivity(a / b.clamp_min(1e-30), c / count) for name, (a, b, c) in totals.items()}
