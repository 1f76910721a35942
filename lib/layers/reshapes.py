"""Narrower attention, in modules that reshape their heads to the width of their input."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

RESHAPES = (Tensor.reshape, Tensor.view, torch.reshape)


class _FreeLastSize(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if function in RESHAPES and len(args) > 1 and not isinstance(args[1], torch.dtype):
            sizes = args[1] if isinstance(args[1], tuple | list) else args[1:]
            if not any(type(size) is int and size < 0 for size in sizes) and math.prod(sizes) != args[0].numel():
                args = args[0], (*sizes[:-1], -1)
        return function(*args, **kwargs or {})


def _forward(module: nn.Module, *args: object, **kwargs: object) -> Any:
    with _FreeLastSize():
        return type(module).forward(module, *args, **kwargs)


def free_reshapes(net: nn.Module, names: Iterable[str]) -> None:
    """In the named modules, a reshape that would fail gets the last size that makes it fit."""
    for module in map(net.get_submodule, names):
        vars(module)["forward"] = partial(_forward, module)
