"""Products of an input with a weight, caught as they are computed: also where a layer is never called as a module."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..utils import Options
from .attention import opened_attention

_CONV = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_TRANSPOSED = ("input", "weight", "bias", "stride", "padding", "output_padding", "groups", "dilation")
ARGUMENTS: dict[Any, tuple[str, ...]] = {
    F.linear: _CONV[:3],
    **dict.fromkeys((F.conv1d, F.conv2d, F.conv3d), _CONV),
    **dict.fromkeys((F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d), _TRANSPOSED),
}


def channels_as_columns(tensor: Tensor, axis: int, index: Tensor | None = None) -> Tensor:
    """Return [position, channel]: all positions of all examples, or those at `index`."""
    moved = tensor.movedim(axis, -1)
    if index is None or moved.ndim == 1:
        return moved.reshape(-1, moved.shape[-1])
    return moved[torch.unravel_index(index, moved.shape[:-1])]


@dataclass(frozen=True)
class WeightLayout:
    """How a weight is read as matrices: [group, output, input], where an input is a channel's whole kernel in turn."""

    shape: torch.Size
    groups: int = 1
    transposed: bool = False

    @property
    def kernel(self) -> int:
        """The number of a matrix's columns for each input channel."""
        return self.shape[2:].numel()

    def matrices(self, weight: Tensor) -> Tensor:
        """Return a tensor of the weight's shape as matrices."""
        if self.transposed:  # the same as a convolution with the mirrored kernel, of the input with zeros put in
            weight = weight.transpose(0, 1).flip(*range(2, weight.ndim))
        return weight.reshape(self.groups, len(weight) // self.groups, -1)

    def weight(self, matrices: Tensor) -> Tensor:
        """Undo `matrices`."""
        if not self.transposed:
            return matrices.reshape(self.shape)
        return (
            matrices.reshape(self.shape[1], self.shape[0], *self.shape[2:])
            .transpose(0, 1)
            .flip(*range(2, len(self.shape)))
        )


@dataclass(frozen=True)
class Product:
    """One call of F.linear or of a convolution, with a parameter as its weight."""

    name: str  # the weight's
    function: Callable[..., Tensor]
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    options: Options

    @property
    def axis(self) -> int:
        """The channel axis of its input and its output."""
        return -1 if self.function is F.linear else 1

    @property
    def layout(self) -> WeightLayout:
        """How its weight is read as matrices."""
        return WeightLayout(self.weight.shape, self.options.get("groups", 1), ARGUMENTS[self.function] is _TRANSPOSED)

    def __call__(self, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        """Compute it: with its own weight and bias, or with these."""
        return self.function(self.x, *((self.weight, self.bias) if weight is None else (weight, bias)), **self.options)

    def _per_side(self, option: str, default: int) -> list[int]:
        value, sides = self.options.get(option, default), self.x.ndim - 2
        return [value] * sides if isinstance(value, int) else [*value] * (sides // len(value))

    def _padded(self) -> tuple[Tensor, list[int]]:
        """The input, channels-last, as a convolution with no padding would read it, and that one's strides."""
        x, strides = self.x.movedim(1, -1), self._per_side("stride", 1)
        spans = [d * (k - 1) for d, k in zip(self._per_side("dilation", 1), self.weight.shape[2:], strict=True)]
        word = self.options.get("padding")
        if isinstance(word, str):
            pads = [(span // 2, span - span // 2) if word == "same" else (0, 0) for span in spans]
        else:
            pads = [(pad, pad) for pad in self._per_side("padding", 0)]
        if self.layout.transposed:
            spread = x.new_zeros(
                len(x), *((n - 1) * s + 1 for n, s in zip(x.shape[1:], strides, strict=False)), x.shape[-1]
            )
            spread[(slice(None), *(slice(None, None, stride) for stride in strides))] = x
            sides = zip(spans, pads, self._per_side("output_padding", 0), strict=True)
            x, pads, strides = spread, [(span - a, span - a + more) for span, (a, _), more in sides], [1] * len(spans)
        return F.pad(x, (0, 0, *(pad for pair in reversed(pads) for pad in pair))).contiguous(), strides

    def inputs_at(self, index: Tensor) -> Tensor:
        """Return a copy of what the matrices multiply at these output positions: [group, position, input]."""
        if self.function is F.linear:
            return channels_as_columns(torch.atleast_2d(self.x), -1, index)[None]
        x, strides = self._padded()
        places = torch.arange(math.prod(x.shape[:-1]), device=x.device).view(x.shape[:-1])
        sides = zip(self.weight.shape[2:], strides, self._per_side("dilation", 1), strict=True)
        for side, (kernel, stride, dilation) in enumerate(sides, 1):
            places = places.unfold(side, dilation * (kernel - 1) + 1, stride)[..., ::dilation]
        windows = places[torch.unravel_index(index, places.shape[: x.ndim - 1])].flatten(1)
        patches = x.new_empty(len(index), x.shape[-1], windows.shape[1])
        for part, part_windows in zip(patches.split(256), windows.split(256), strict=True):  # which stay in the cache
            part.copy_(x.view(-1, x.shape[-1]).index_select(0, part_windows.flatten()).view(*part_windows.shape, -1).mT)
        return patches.view(len(index), self.layout.groups, -1).transpose(0, 1)


class _Interceptor(TorchFunctionMode):
    def __init__(self, net: nn.Module, handle: Callable[[Product], Tensor]) -> None:
        super().__init__()
        self.names, self.handle = {id(weight): name for name, weight in net.named_parameters()}, handle

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if function in ARGUMENTS:
            given = dict(zip(ARGUMENTS[function], args, strict=False)) | (kwargs or {})
            x, weight, bias = given.pop("input"), given.pop("weight"), given.pop("bias", None)
            product = Product(self.names.get(id(weight), ""), function, x, weight, bias, given)
            is_usual = weight.ndim == 2 if function is F.linear else x.ndim == weight.ndim
            if (
                product.name
                and is_usual
                and x.numel()
                and not (product.layout.transposed and product.layout.groups > 1)
            ):
                return self.handle(product)
        return function(*args, **kwargs or {})


@contextmanager
def intercepting_products(net: nn.Module, handle: Callable[[Product], Tensor]) -> Iterator[None]:
    """Inside the block, `handle(product)` computes each product with one of the network's parameters."""
    with opened_attention(net), _Interceptor(net, handle):
        yield
