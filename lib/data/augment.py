"""Augmentation of a whole NCHW batch at once. Each image has its own row of `noise`, uniform in [0, 1).

The hard augmentation's colour steps follow SimCLR (Chen et al. 2020), and cutout DeVries and Taylor (2017).
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

HARD_MIN_AREA = 0.8
CROP_DRAWS, COLOUR_DRAWS = 4, 10


def _each(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


def _between(noise: Tensor, low: float, high: float) -> Tensor:
    return low + (high - low) * noise


def shift_and_flip(images: Tensor, noise: Tensor, flip: Tensor, shift: int, reflect: bool) -> Tensor:
    """Pad, crop and mirror in one gather, by working out which pixel each output pixel comes from."""
    count, channels, size, _ = images.shape
    offsets = (noise[:, :2] * (2 * shift + 1)).long().clamp_max(2 * shift) - shift
    wanted = offsets[:, :, None] + torch.arange(size, device=images.device)  # [image, row or column, position]
    wanted[:, 1] = torch.where(flip[:, None], wanted[:, 1].flip(1), wanted[:, 1])
    found = (size - 1) - (size - 1 - wanted.abs()).abs()
    rows = (found[:, 0] + size * torch.arange(count, device=images.device)[:, None]) * size
    pixels = (rows[:, :, None] + found[:, 1, None, :]).flatten()
    output = images.permute(0, 2, 3, 1).reshape(-1, channels).index_select(0, pixels).view(count, size, size, channels)
    if shift and not reflect:
        inside = (found == wanted).to(images.dtype)
        output.mul_(inside[:, 0, :, None, None])
        output.view(count, size, -1).mul_(inside[:, 1].repeat_interleave(channels, dim=1)[:, None])
    return output.permute(0, 3, 1, 2)


def resized_crop(images: Tensor, noise: Tensor, min_area: float) -> Tensor:
    """Crop each image to a random area and aspect ratio, and resize it back."""
    area = _between(noise[:, 0], min_area, 1)
    widest = (-area.log()).clamp_max(math.log(4 / 3))  # beyond it the crop would leave the image
    aspect = (widest * _between(noise[:, 1], -1, 1)).exp()
    sides = torch.stack([area * aspect, area / aspect], dim=1).sqrt()
    centre = (1 - sides) * _between(noise[:, 2:4], -1, 1)
    affine = torch.cat([torch.diag_embed(sides), centre[:, :, None]], dim=2)
    grid = F.affine_grid(affine, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def grey(images: Tensor) -> Tensor:
    """Convert to one channel, by ITU-R 601 luma."""
    if images.shape[1] == 1:
        return images
    return 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]


def turn_hue(images: Tensor, turns: Tensor) -> Tensor:
    """Add to HSV's hue, which leaves each pixel's largest and smallest channel values as they are."""
    red, green, blue = images.split(1, dim=1)
    value = images.amax(1, keepdim=True)
    chroma = value - images.amin(1, keepdim=True)
    not_red = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(value == red, green - blue, not_red) / chroma.clamp_min(1e-8) + 6 * _each(turns)
    phase = (sixths + torch.arange(5, 0, -2, device=images.device).view(1, 3, 1, 1)) % 6
    return value - chroma * torch.minimum(phase, 4 - phase).clamp(0, 1)


def jitter(images: Tensor, brightness: Tensor, contrast: Tensor, saturation: Tensor, hue: Tensor) -> Tensor:
    """Change each image's brightness, contrast and saturation by its factors, and turn its hue."""
    images = (images * _each(brightness)).clamp(0, 1)
    images = torch.lerp(grey(images).mean((1, 2, 3), keepdim=True), images, _each(contrast)).clamp(0, 1)
    if images.shape[1] == 1:
        return images
    return turn_hue(torch.lerp(grey(images), images, _each(saturation)).clamp(0, 1), hue)


def blur(images: Tensor, sigma: Tensor) -> Tensor:
    """Apply a Gaussian blur over a tenth of the side, but never beyond three of the largest sigma."""
    count, channels, height, width = images.shape
    radius = min(6, max(1, min(height, width) // 20))
    kernel = (-0.5 * (torch.arange(-radius, radius + 1, device=images.device) / sigma[:, None]) ** 2).softmax(1)
    kernel = kernel.repeat_interleave(channels, dim=0)
    planes = F.pad(images, [radius] * 4, mode="reflect").reshape(1, count * channels, height + 2 * radius, -1)
    planes = F.conv2d(planes, kernel[:, None, :, None], groups=count * channels)
    return F.conv2d(planes, kernel[:, None, None, :], groups=count * channels).reshape(images.shape)


def cutout(images: Tensor, noise: Tensor) -> Tensor:
    """Blacken one square of a third of the side in each image."""
    size = min(images.shape[2:])
    hits = []
    for side, length in enumerate(images.shape[2:]):
        distance = torch.arange(length, device=images.device) - (noise[:, side, None] * (length - size // 3 + 1)).long()
        hits.append((distance >= 0) & (distance < size // 3))
    return images.masked_fill(hits[0][:, None, :, None] & hits[1][:, None, None, :], 0)


def colour_and_cutout(images: Tensor, noise: Tensor) -> Tensor:
    """Apply the `hard` augmentation's colour jitter, grey, blur and cutout."""
    brightness, contrast, saturation = _between(noise[:, 1:4], 0.6, 1.4).unbind(1)
    jittered = jitter(images, brightness, contrast, saturation, _between(noise[:, 4], -0.1, 0.1))
    images = torch.where(_each(noise[:, 0] < 0.8), jittered, images)
    images = torch.where(_each(noise[:, 5] < 0.2), grey(images), images)
    images = torch.where(_each(noise[:, 6] < 0.5), blur(images, _between(noise[:, 7], 0.1, 2)), images)
    return cutout(images, noise[:, 8:]).clamp(0, 1)
