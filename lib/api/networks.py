"""From a user's network to a copy that netcarve can work on, and back."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .. import distributed
from ..layers import apply_edits, carried_edits, carry_edits, hold_zeros
from ..models import Model
from ..utils import Edits, UserError, end_progress, seed_torch, true_float32

Net = TypeVar("Net", bound=nn.Module)
CHANGES_OF_STRUCTURE = {"widths", "blocks", "tokens", "rescale"}


@contextmanager
def isolated_torch_state() -> Iterator[None]:
    """Set netcarve's own modes and random state, and give the caller's back afterwards."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda" if gpus else "cpu", enabled=False),
        torch.random.fork_rng(devices=gpus),
        true_float32(),
        distributed.alone(),
    ):
        seed_torch(torch.device("cuda" if gpus else "cpu"), "library")
        try:
            yield
        finally:
            end_progress()


def _unwrapped(module: nn.Module) -> nn.Module:
    inner = module.module if isinstance(module, DistributedDataParallel) else module._modules.get("_orig_mod")
    return module if inner is None else _unwrapped(inner)


def plain_copy(net: Net) -> Net:
    """Return a copy without the wrappers of torch.compile and DDP."""
    if not isinstance(net, nn.Module) or any(isinstance(module, torch.jit.ScriptModule) for module in net.modules()):
        raise UserError(f"a {type(net).__name__} cannot be changed; give the nn.Module that it was made of")
    # deepcopy refuses a weight that autograd has computed, such as the one that the older weight_norm keeps.
    kept = (value for module in net.modules() for value in vars(module).values())
    copies: dict[int, Any] = {id(x): x.detach().clone() for x in kept if isinstance(x, Tensor) and not x.is_leaf}
    for module in reversed(list(net.modules())):
        if _unwrapped(module) is not module:
            copies[id(module)] = copy.deepcopy(_unwrapped(module), copies)
    return copy.deepcopy(net, copies)


def unfreeze(net: nn.Module) -> None:
    """Let a network be pruned that is mostly frozen, for inference or as a backbone. Constants stay frozen.

    Training leaves no layer with only round weights, so those were set by hand, as YOLO's box decoder's are.
    """
    frozen = sum(parameter.numel() for parameter in net.parameters() if not parameter.requires_grad)
    if 2 * frozen < sum(parameter.numel() for parameter in net.parameters()):
        return
    for module in net.modules():
        parameters = [parameter for parameter in module.parameters(recurse=False) if parameter.is_floating_point()]
        if not any(weight.ndim > 1 and weight.any() and not (256 * weight).frac().any() for weight in parameters):
            for parameter in parameters:
                parameter.requires_grad_(True)


def _refuse_to_save(*_: object, **__: object) -> None:
    raise UserError("a config cannot describe this smaller network, so from_pretrained would fail; use api.save")


def attach_edits_and_masks(net: nn.Module, edits: Edits) -> None:
    """Make a network carry its edits and hold its zeros. Where its library cannot save it, it refuses to try."""
    carry_edits(net, edits)
    hold_zeros(net)
    for module in net.modules():
        if hasattr(module, "save_pretrained") and CHANGES_OF_STRUCTURE & carried_edits(module).keys():
            vars(module)["save_pretrained"] = _refuse_to_save


def copy_in_original_modes(model: Model, original: Net) -> Net:
    """Return a copy of the model's network, in the original's modes and precision, and as frozen as that."""
    net = copy.deepcopy(model.net)
    apply_edits(net, {"rescale": model.card.edits.get("rescale", {})})
    theirs = dict(_named_unwrapped_modules(original))
    for name, module in net.named_modules():
        module.training = theirs.get(name, original).training
        for key, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            before = getattr(theirs.get(name), key, None)
            if isinstance(before, Tensor):
                tensor.data = tensor.data.to(before.dtype)
            if isinstance(tensor, nn.Parameter):
                tensor.requires_grad_(not isinstance(before, nn.Parameter) or before.requires_grad)
    attach_edits_and_masks(net, model.card.edits)
    return cast(Net, net)


def _named_unwrapped_modules(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The modules, by the names that they have in a `plain_copy`."""
    module = _unwrapped(module)
    yield name, module
    for key, child in module.named_children():
        yield from _named_unwrapped_modules(child, f"{name}.{key}" if name else key)
