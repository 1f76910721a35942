"""Holding a pruned network's zeros in a training loop that knows nothing of masks."""

import weakref
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from .masks import SUFFIX, masks_of

_gradient_hooks = WeakIdKeyDictionary()  # by parameter, the handle of its hook


def _masked_gradient(owner: "weakref.ref[nn.Module]", mask_name: str, gradient: Tensor) -> Tensor:
    mask = getattr(owner(), mask_name, None)
    return gradient if mask is None else gradient * mask


def _mask_gradients(net: nn.Module) -> None:
    for name in masks_of(net):
        owner, _, attribute = name.rpartition(".")
        weight = net.get_parameter(name)
        if weight.requires_grad and weight not in _gradient_hooks:
            hook = partial(_masked_gradient, weakref.ref(net.get_submodule(owner)), attribute + SUFFIX)
            _gradient_hooks[weight] = weight.register_hook(unserializable_hook(hook))


def _before_forward(module: nn.Module, _inputs: object) -> None:
    """A copy of a network has lost its gradient hooks, and some optimisers move a weight that has no gradient."""
    if torch.is_grad_enabled() and not (torch.jit.is_tracing() or torch.compiler.is_compiling()):
        _mask_gradients(module)
        for name, mask in masks_of(module).items():
            module.get_parameter(name).data.masked_fill_(~mask, 0)


def release_zeros(net: nn.Module) -> None:
    """Undo `hold_zeros`. The masks stay."""
    for module in net.modules():
        for key in [key for key, hook in module._forward_pre_hooks.items() if hook is _before_forward]:
            del module._forward_pre_hooks[key]
    for weight in net.parameters():
        if weight in _gradient_hooks:
            _gradient_hooks.pop(weight).remove()


def hold_zeros(net: nn.Module) -> None:
    """From now on the masked weights get no gradient, and are zero in every training pass."""
    release_zeros(net)
    owners = {name.rpartition(".")[0] for name in masks_of(net)}
    for name in {"", *owners} if owners else ():  # a parent may use a layer's weight without calling the layer
        net.get_submodule(name).register_forward_pre_hook(_before_forward)
    _mask_gradients(net)
