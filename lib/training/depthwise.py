"""Quick gradients of depthwise convolutions on the CPU.

oneDNN has fast kernels for their forward pass. But its gradient of a kernel over 3x3, and in bfloat16 of a strided
one's input, takes 5 to 300 times as long. Both are convolutions themselves, so the forward kernel computes them here.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight
from torch.overrides import TorchFunctionMode

from ..layers import ARGUMENTS

DTYPES = (torch.float32, torch.bfloat16)
CACHED_NUMBERS = 2**19  # of the input, at a time


def _input_gradient(x: Tensor, gradient: Tensor, weight: Tensor, stride: int) -> Tensor:
    padding = weight.shape[2] // 2
    if gradient.dtype != torch.bfloat16:
        settings = [stride] * 2, [padding] * 2, [1, 1], False, [0, 0], len(weight), [True, False, False]
        return torch.ops.aten.convolution_backward(gradient, x, weight, None, *settings)[0]
    if stride > 1:
        spread = torch.zeros_like(x)
        spread[:, :, ::stride, ::stride] = gradient
        gradient = spread
    return F.conv2d(gradient, weight.flip(2, 3), padding=padding, groups=len(weight))


def _weight_gradient(x: Tensor, gradient: Tensor, kernel: int, stride: int) -> Tensor:
    """Each channel of each image is convolved with its own output's gradient."""
    total, images = torch.zeros(x.shape[1], 1, kernel, kernel), max(1, CACHED_NUMBERS // x[0].numel())
    for maps, filters in zip(x.split(images), gradient.split(images), strict=True):
        maps = maps.permute(2, 3, 0, 1).flatten(2)[None].permute(0, 3, 1, 2)
        sums = F.conv2d(maps, filters.flatten(0, 1)[:, None], None, 1, kernel // 2, stride, maps.shape[1])
        total += sums[0, :, :kernel, :kernel].unflatten(0, (-1, len(total), 1)).sum(0, dtype=torch.float32)
    return total


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: int) -> Tensor:
        ctx.save_for_backward(x, weight := weight.to(x.dtype))
        ctx.stride = stride
        return F.conv2d(x, weight, None, stride, weight.shape[2] // 2, groups=len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        (x, weight), stride = ctx.saved_tensors, ctx.stride
        kernel = weight.shape[2]
        if kernel > 3:
            of_weight = _weight_gradient(x, gradient, kernel, stride)
        else:
            of_weight = conv2d_weight(x, weight.shape, gradient, stride, kernel // 2, groups=len(weight))
        return _input_gradient(x, gradient, weight, stride), of_weight, None


class _QuickGradients(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> object:
        if function is F.conv2d and len(args) == len(ARGUMENTS[function]) and isinstance(args[3], tuple):
            x, weight, bias, stride, padding, dilation, groups = args
            kernel = weight.shape[2]
            is_depthwise = groups > 1 and x.ndim == 4 and weight.shape == (groups, 1, kernel, kernel)
            is_usual = kernel % 2 and (padding, dilation, stride[0]) == ((kernel // 2,) * 2, (1, 1), stride[-1])
            dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
            is_slow = dtype in DTYPES and (kernel > 3 or (stride[0] > 1 and dtype == torch.bfloat16))
            if is_depthwise and is_usual and is_slow and x.is_contiguous(memory_format=torch.channels_last):
                output = _Depthwise.apply(x.to(dtype), weight, stride[0])
                return output if bias is None else output + bias.to(output)[:, None, None]
        return function(*args, **kwargs or {})


def quick_depthwise_gradients(model: nn.Module) -> AbstractContextManager[Any]:
    """Return the context for a model's forward passes. It does nothing where it cannot help."""
    convolutions = (module for module in model.modules() if isinstance(module, nn.Conv2d) and module.weight.is_cpu)
    return _QuickGradients() if any(conv.groups == conv.in_channels > 1 for conv in convolutions) else nullcontext()
