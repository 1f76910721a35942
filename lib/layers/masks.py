"""Where a pruned network keeps its masks, and how a model file stores them.

A mask is a boolean buffer beside its tensor, such as `weight_kept` beside `weight`. It is not in the `state_dict`, and
the forward pass never reads it: the pruned weights themselves are zero.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..utils import SavedState

Masks = dict[str, Tensor]  # by the parameter's name; True is kept
SUFFIX = "_kept"


def masks_of(net: nn.Module) -> Masks:
    """Return the network's masks, by the names of their parameters."""
    parameters = dict(net.named_parameters())
    buffers = ((name.removesuffix(SUFFIX), buffer) for name, buffer in net.named_buffers() if name.endswith(SUFFIX))
    return {name: buffer for name, buffer in buffers if name in parameters and buffer.dtype == torch.bool}


@torch.no_grad()
def apply_masks(net: nn.Module, masks: Mapping[str, Tensor]) -> None:
    """Zero what the masks leave out, and keep a copy of them in the network."""
    for name, mask in masks.items():
        owner, _, attribute = name.rpartition(".")
        weight = net.get_parameter(name)
        kept = mask.to(weight.device, copy=True, memory_format=torch.contiguous_format)
        weight.masked_fill_(~kept, 0)
        net.get_submodule(owner).register_buffer(attribute + SUFFIX, kept, persistent=False)


def drop_masks(net: nn.Module, names: Iterable[str] | None = None) -> None:
    """Remove all masks, or the named ones. The zeros stay, but training is free to change them."""
    for name in masks_of(net) if names is None else names:
        owner, _, attribute = name.rpartition(".")
        delattr(net.get_submodule(owner), attribute + SUFFIX)


def compact(net: nn.Module) -> SavedState:
    """Return the `state_dict` and `masks` of a model file. A masked tensor is its kept values and a bit per entry."""
    tensors, masks = {name: tensor.cpu().contiguous() for name, tensor in net.state_dict().items()}, {}
    for name, mask in masks_of(net).items():
        kept = mask.cpu()
        if not tensors[name][~kept].any():  # a mask that someone's own training has outdated must lose no weights
            tensors[name] = tensors[name][kept]
            masks[name] = {"shape": list(kept.shape), "bits": torch.from_numpy(np.packbits(kept.numpy()))}
    return {"state_dict": tensors, "masks": masks}


def expand(content: Mapping[str, Any]) -> tuple[dict[str, Tensor], Masks]:
    """Return a model file's tensors at their full shapes, and its masks."""
    tensors, masks = dict(content["state_dict"]), {}
    for name, stored in content.get("masks", {}).items():
        bits = np.unpackbits(stored["bits"].numpy(), count=math.prod(stored["shape"]))
        masks[name] = torch.from_numpy(bits).bool().view(stored["shape"])
        tensors[name] = tensors[name].new_zeros(stored["shape"]).masked_scatter_(masks[name], tensors[name])
    return tensors, masks
