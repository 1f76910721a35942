"""RetinaFace's augmentation. A worker crops, resizes and mirrors a picture, and the device colours the whole batch."""

import random
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ..data import turn_hue

CROP_SHARES, CROP_TRIES = (0.3, 0.45, 0.6, 0.8, 1.0), 250
MEAN = (123, 117, 104)  # RGB
FILTERS = [Image.Resampling[name] for name in ("BILINEAR", "BICUBIC", "BOX", "NEAREST", "LANCZOS")]
# After a mirror: the box's sides, the eyes, and the corners of the mouth have changed places.
MIRROR_ORDER = [2, 1, 0, 3, 6, 7, 4, 5, 8, 9, 12, 13, 10, 11, 14]


def _with_area(faces: np.ndarray) -> np.ndarray:
    return faces[(faces[:, 2:4] > faces[:, :2]).all(1)]


def _crop(size: tuple[int, int], faces: np.ndarray, rng: random.Random) -> tuple[int, int, int]:
    """The left, top and side of a square that holds a whole face, or else of one that holds the whole picture."""
    for _ in range(CROP_TRIES if len(faces) else 1):
        side = max(1, int(min(size) * rng.choice(CROP_SHARES)))
        corner = np.array([rng.randint(0, length - side) for length in size])
        if not len(faces) or ((faces[:, :2] >= corner) & (faces[:, 2:4] <= corner + side)).all(1).any():
            return int(corner[0]), int(corner[1]), side
    return 0, 0, max(size)


class Colouring(NamedTuple):
    """How one view's colours change, in this order, between the columns `left` and `right` and above `bottom`."""

    left: int
    right: int
    bottom: int
    brightness: float = 0
    contrast_before: float = 1
    saturation: float = 1
    hue: float = 0
    contrast_after: float = 1


def _draw_colours(rng: random.Random) -> tuple[float, ...]:
    has_brightness, has_contrast, has_saturation, has_hue, contrast_first = (rng.random() < 0.5 for _ in range(5))
    contrast = rng.uniform(0.5, 1.5) if has_contrast else 1
    brightness = rng.uniform(-32, 32) if has_brightness else 0
    saturation = rng.uniform(0.5, 1.5) if has_saturation else 1
    hue = rng.uniform(-0.1, 0.1) if has_hue else 0
    return brightness, contrast if contrast_first else 1, saturation, hue, 1 if contrast_first else contrast


def coloured(pixels: Tensor, colourings: Tensor) -> Tensor:
    """Change the colours of NCHW uint8 views, each by its row of Colouring. Their padding stays as it is."""
    left, right, bottom, brightness, before, saturation, hue, after = colourings.T[..., None, None, None]
    images = pixels.to(torch.float32, memory_format=torch.contiguous_format)
    images = images.add_(brightness).clamp_(0, 255).mul_(before).clamp_(0, 255)
    value = images.amax(1, keepdim=True)  # HSV's saturation is the distance from the largest channel
    images = turn_hue(torch.lerp(value, images, saturation).clamp_(0, 255), hue).mul_(after).clamp_(0, 255)
    places = torch.arange(pixels.shape[-1], device=pixels.device)
    return torch.where((places >= left) & (places < right) & (places[:, None] < bottom), images.round_().byte(), pixels)


def mirrored(faces: np.ndarray, width: float) -> np.ndarray:
    """Return the faces of a picture of this width after a left-right flip."""
    faces = faces[:, MIRROR_ORDER]
    faces[:, 0:14:2] = width - faces[:, 0:14:2]
    return faces


def cropped(
    picture: Image.Image, faces: np.ndarray, size: int, seed: int, plain: bool = False
) -> tuple[np.ndarray, np.ndarray, Colouring]:
    """Return HWC uint8 pixels, the faces whose centres are in them, and the colouring to come. `plain` only crops."""
    rng, faces = random.Random(seed), _with_area(faces)
    left, top, side = _crop(picture.size, faces, rng)
    width, height = min(side, picture.width - left), min(side, picture.height - top)
    faces = faces - np.array([left, top] * 7 + [0], np.float32)
    centres = (faces[:, :2] + faces[:, 2:4]) / 2
    faces = faces[((centres > 0) & (centres < (width, height))).all(1)]
    faces[:, :14] = faces[:, :14].clip(0, [width, height] * 7) * (size / side)

    shown = [max(1, round(length * size / side)) for length in (width, height)]
    box, resample = (left, top, left + width, top + height), FILTERS[0] if plain else rng.choice(FILTERS)
    view = picture.resize((shown[0], shown[1]), resample, box)
    colouring = Colouring(0, *view.size, *(() if plain else _draw_colours(rng)))
    if view.size != (size, size):
        view, part = Image.new("RGB", (size, size), MEAN), view
        view.paste(part)
    if not plain and rng.random() < 0.5:
        view, faces = ImageOps.mirror(view), mirrored(faces, size)
        colouring = colouring._replace(left=size - colouring.right, right=size)
    return np.array(view), np.ascontiguousarray(_with_area(faces)), colouring
