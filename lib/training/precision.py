"""What --precision means on a device."""

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from ..layers import evaluating
from ..models import Model
from ..utils import UserError, batch_length, examples_of, rebatch

MACS_FOR_BF16 = 1e9  # in one process's forward pass. Below that, the casts can cost a CPU more than they save
PARAMETERS_FOR_BF16 = 10**7


def has_native_bf16() -> bool:
    """Return whether the CPU multiplies in bfloat16: AVX-512 BF16, which those with AMX have too."""
    return torch.cpu._is_avx512_bf16_supported()


@torch.enable_grad()  # without it, the fused paths of attention hide their products from the counter
def is_worth_bf16(model: nn.Module, images: Tensor) -> bool:
    """Return whether this CPU trains the model faster in bfloat16, on batches like this one."""
    if not has_native_bf16() or not isinstance(model, Model) or model.selects:
        return False
    with evaluating(model), FlopCounterMode(display=False) as counter:
        model(next(rebatch([examples_of(images, slice(1))] * 2, 2)), raw=True)
    flops_per_image = counter.get_total_flops() / 2
    return batch_length(images) * flops_per_image / 2 >= MACS_FOR_BF16


def rough_precision(model: Model) -> torch.autocast:
    """Return the context for passes whose last digits do not matter: bfloat16, where a CPU is far faster in that."""
    is_large = sum(parameter.numel() for parameter in model.parameters()) >= PARAMETERS_FOR_BF16
    is_faster = model.mean.is_cpu and is_large and has_native_bf16()
    return torch.autocast("cpu", torch.bfloat16, enabled=is_faster and not model.selects)


def gpu_precision() -> str:
    """Return what `auto` is on this GPU."""
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def autocast_type(precision: str, device: torch.device) -> torch.dtype | None:
    """Return the type of mixed precision that --precision means on this device, or None for float32.

    On the CPU only a training step makes more of `auto`.
    """
    if precision == "auto" and device.type == "cuda":
        precision = gpu_precision()
    if precision == "bf16" and device.type == "cuda" and not torch.cuda.is_bf16_supported():
        raise UserError("this GPU has no bf16; use --precision fp16")
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
