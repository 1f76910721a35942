"""A trained model for smaller pictures."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layers import apply_masks, masks_of, weights_of
from ..utils import UserError
from .classifier import Predictor
from .placement import check_forward, set_layout
from .starting import fresh_model

MOST_FIXED_TOKENS = 16


def _on_grid(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Resample the last two axes."""
    maps = F.interpolate(tensor.reshape(1, -1, *tensor.shape[-2:]), shape, mode="bicubic", antialias=True)
    return maps.reshape(*tensor.shape[:-2], *shape)


def _resampled_bias_table(table: Tensor, shape: torch.Size) -> Tensor:
    """A row for each offset within a square window, as in Swin. BEiT has three more at the end, for its class token."""
    from timm.layers import resize_rel_pos_bias_table

    window = (math.isqrt(shape[0]) + 1) // 2 if shape[0] > 4 else 1
    return resize_rel_pos_bias_table(table.cpu(), (window, window), shape).to(table)


def _resampled(name: str, positions: Tensor, shape: torch.Size) -> Tensor:
    """A position embedding in another shape: a map, or a row of some fixed tokens and then a square grid's."""
    if name.endswith("relative_position_bias_table") and positions.ndim == 2:
        return _resampled_bias_table(positions, shape)
    axes = [axis for axis, (old, new) in enumerate(zip(positions.shape, shape, strict=True)) if old != new]
    if len(axes) == 2:
        return _on_grid(positions.movedim(axes, [-2, -1]), (shape[axes[0]], shape[axes[1]])).movedim([-2, -1], axes)
    row = positions.movedim(axes[0], -1)
    counts = row.shape[-1], shape[axes[0]]
    for fixed in range(min(MOST_FIXED_TOKENS + 1, *counts)):
        old, new = (math.isqrt(count - fixed) for count in counts)
        if len(axes) == 1 and counts == (fixed + old**2, fixed + new**2):
            grid = _on_grid(row[..., fixed:].unflatten(-1, (old, old)), (new, new))
            return torch.cat([row[..., :fixed], grid.flatten(-2)], -1).movedim(-1, axes[0])
    raise UserError(f"a tensor of {list(positions.shape)} is no position embedding")


@torch.no_grad()
def resized(model: Predictor, size: int) -> Predictor:
    """Return the model for pictures of another size, or raise a UserError if its network takes none.

    The network is built again, as its file will be, and its position embeddings are resampled. It shares all other
    tensors with the original. Its view is bicubic, which antialiases in Pillow and in PyTorch alike.
    """
    with torch.random.fork_rng(devices=[]):
        fresh = fresh_model(replace(model.card, image_size=size, interpolation="bicubic"), model.reference)
    fresh.to(model.mean.device).eval()
    ours, theirs, weights = (
        fresh.net.state_dict(keep_vars=True),
        model.net.state_dict(keep_vars=True),
        weights_of(model.net),
    )
    if ours.keys() != theirs.keys() or any(ours[name].shape != weight.shape for name, weight in weights.items()):
        raise UserError(f"{model.card.name} has other layers at {size} pixels")
    for name, tensor in ours.items():
        source = theirs[name].detach()
        tensor.data = source if source.shape == tensor.shape else _resampled(name, source, tensor.shape).contiguous()
        tensor.requires_grad_(theirs[name].requires_grad)
    apply_masks(fresh.net, masks_of(model.net))
    set_layout(fresh, model.channels_last)
    check_forward(fresh)
    fresh.rescales = True
    return fresh
