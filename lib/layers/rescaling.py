"""Feeding any network smaller pictures than it is given."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from ..utils import map_tensors, refilled, tensors_in


def _at(maps: Tensor, sides: tuple[int, ...], mode: str) -> Tensor:
    """A mask, which is no floating-point tensor, takes its nearest values."""
    planes = maps.reshape(len(maps), -1, *maps.shape[-2:]).float()
    if maps.is_floating_point():
        planes = F.interpolate(planes, sides, mode=mode, antialias=mode == "bicubic")
    else:
        planes = F.interpolate(planes, sides, mode="nearest-exact")
    return planes.reshape(*maps.shape[:-2], *sides).to(maps.dtype)


def _sides(nest: object) -> tuple[int, ...]:
    return tuple(tensors_in(nest)[0].shape[-2:])


def _resized(nest: object, old: tuple[int, ...], new: tuple[int, ...], mode: str) -> object:
    def resize(tensor: Tensor) -> Tensor:
        return _at(tensor, new, mode) if tensor.ndim > 2 and tensor.shape[-2:] == old else tensor

    return nest if old == new else map_tensors(resize, nest)


class Rescale(NamedTuple):
    """Shrinks the pictures that come first among some inputs, and any masks of their size. Their shape stays."""

    size: int  # of their shorter side, at most
    multiple: int  # of which both sides are one

    def _shrunk(self, sides: tuple[int, ...]) -> tuple[int, ...]:
        if min(sides) <= self.size:
            return sides
        return tuple(round(side * self.size / min(sides) / self.multiple) * self.multiple for side in sides)

    def __call__(self, inputs: object) -> Any:
        return _resized(inputs, _sides(inputs), self._shrunk(_sides(inputs)), "bicubic")

    def undone(self, outputs: object, inputs: object) -> Any:
        """Return the outputs, where each that has the size of the shrunk pictures gets that of the inputs again."""
        return _resized(outputs, self._shrunk(_sides(inputs)), _sides(inputs), "bilinear")


def _forward(net: nn.Module, rescale: Rescale, *args: object, **kwargs: object) -> Any:
    given = sorted(tensors_in((args, kwargs)), key=lambda x: not (x.ndim == 4 and x.is_floating_point()))
    shrunk = dict(zip(map(id, given), rescale(given), strict=True))
    args, kwargs = map_tensors(lambda tensor: shrunk[id(tensor)], (args, kwargs))
    outputs = type(net).forward(net, *args, **kwargs)
    made = tensors_in(outputs)
    restored = rescale.undone(made, given)
    return outputs if all(a is b for a, b in zip(made, restored, strict=True)) else refilled(outputs, restored)


def rescale_inputs(net: nn.Module, rescales: Mapping[str, Mapping[str, int]]) -> None:
    """Make the named modules shrink their inputs. Each has a Rescale's fields."""
    for name, fields in rescales.items():
        module = net.get_submodule(name)
        vars(module)["forward"] = partial(_forward, module, Rescale(**fields))
