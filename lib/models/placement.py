"""Putting a model on a device, in the memory format that is fastest and right there."""

from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..layers import BatchNorm, apply_masks, evaluating, masks_of
from ..utils import UserError, first_line, generator, is_hardware_error, log, tensors_in
from .base import Model, row_major

W = TypeVar("W", bound=Model)


@torch.no_grad()
def check_forward(model: Model, size: int | None = None) -> None:
    """Run the model once, so that one which does not fit its images is refused before training."""
    card, training, size = model.card, model.training, size or model.trial_size
    try:
        raw = model.eval()(model.example(2, size), raw=True)
    except (RuntimeError, AssertionError) as error:
        if is_hardware_error(error):
            raise
        shape = "x".join(map(str, model.example(1, size).shape[1:]))
        advice = "change the size by --image-size, which also takes HEIGHTxWIDTH"
        raise UserError(f"{card.name} cannot take images of {shape} ({first_line(error)}); {advice}") from None
    finally:
        model.train(training)
    model.check_output(raw)


@torch.no_grad()
def refuse_random_outputs(model: Model) -> None:
    """Raise a UserError if two passes in eval mode differ, since every figure of such a network would be noise."""
    example = model.random_example(2)
    with evaluating(model):
        first, second = ([x.float() for x in tensors_in(model(example, raw=True))] for _ in range(2))
    for ours, again in zip(first, second, strict=True):
        if ours.shape != again.shape or (ours - again).norm() > 1e-3 * ours.norm():
            raise UserError(
                f"{model.card.name} gives other outputs on each pass, even in eval mode; turn off its random "
                "masking or noise there, and give any F.dropout `training=self.training`"
            )


class _PaddedPooling(TorchFunctionMode):
    is_used = False

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if function is F.avg_pool2d:
            self.is_used |= bool(np.any(args[3] if len(args) > 3 else (kwargs or {}).get("padding", 0)))
        return function(*args, **kwargs or {})


@torch.enable_grad()
def _pools_wrongly(model: Model) -> bool:
    """Whether the model needs a gradient that some releases of PyTorch get wrong in channels-last on CUDA.

    It is that of `avg_pool2d` with padding: pytorch/pytorch#188344.
    """
    with _PaddedPooling() as pooling:
        check_forward(model)
    if not pooling.is_used:
        return False
    image = torch.rand(2, 4, 6, 6, generator=generator("pooling")).to(model.mean.device).requires_grad_()
    layouts = image, image.contiguous(memory_format=torch.channels_last)
    right, found = (torch.autograd.grad(F.avg_pool2d(x, 3, 1, 1).square().sum(), image)[0] for x in layouts)
    is_wrong = not torch.allclose(found, right, atol=1e-4)
    if is_wrong:
        log(f"{model.card.name} stays row-major: in channels-last, this PyTorch gets its pooling's gradient wrong")
    return is_wrong


def to_device(model: W, device: torch.device, sync_bn: bool = False, other_size: int | None = None) -> W:
    """Move the model to the device, channels-last unless its forward pass cannot take that (`view` cannot).

    It is tried on images of its own size, and of `other_size`.
    """
    model.to(device)
    check_forward(model)
    refuse_random_outputs(model)
    if other_size:
        check_forward(model, other_size)
    if any(isinstance(module, nn.Conv2d) for module in model.modules()):
        try:
            set_layout(model, channels_last=not (device.type == "cuda" and _pools_wrongly(model)))
            check_forward(model)
        except UserError:
            log(f"{model.card.name} cannot run channels-last, which is faster; use flatten or reshape in place of view")
            set_layout(model, channels_last=False)
    if sync_bn and device.type == "cuda":
        plain, masks = (nn.BatchNorm2d.forward, nn.SyncBatchNorm.forward), masks_of(model.net)
        for norm in (type(module) for module in model.modules() if isinstance(module, BatchNorm)):
            if norm.forward not in plain:
                raise UserError(f"--sync-bn would drop the forward pass of {norm.__name__}; leave the flag out")
        model.net = nn.SyncBatchNorm.convert_sync_batchnorm(model.net)
        apply_masks(model.net, masks)
    elif sync_bn:
        log("--sync-bn needs CUDA; each process keeps its own batch statistics")
    return model


def corrupts_memory(weight: Tensor, stride: tuple[int, ...]) -> bool:
    """Return whether this convolution's gradient is written out of bounds if it is channels-last.

    On the CPU that is so for a strided 1x1 with fewer inputs than a vector register holds (PyTorch 2.14, AVX2).
    """
    register = 8 if torch.backends.cpu.get_cpu_capability() == "AVX2" else 16
    return weight.is_cpu and weight.shape[2:] == (1, 1) and max(stride) > 1 and 1 < weight.shape[1] < register


def set_layout(model: Model, channels_last: bool) -> None:
    """Put the weights in channels-last or in row-major memory format."""
    convolutions = (module for module in model.modules() if isinstance(module, nn.Conv2d))
    channels_last = channels_last and not any(corrupts_memory(conv.weight, conv.stride) for conv in convolutions)
    for module in model.modules():  # a cascade has models inside it
        if isinstance(module, Model):
            module.channels_last = channels_last
    for weight in model.net.parameters():
        if weight.ndim == 4:
            values = weight.data
            weight.data = values.to(memory_format=torch.channels_last) if channels_last else row_major(values)
