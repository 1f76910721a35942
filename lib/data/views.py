"""The views of a picture: the one that a model is evaluated on, and the random crops that it trains on."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

CROP_FRACTION = 224 / 256
ASPECT = 4 / 3
INTERPOLATIONS = ("bilinear", "bicubic", "nearest", "lanczos", "box", "hamming")  # Pillow's
LONGEST_RESIZE = 16  # times the view's pixels. Of a longer picture, only the part that is kept is resized


def resize(images: Tensor, size: int | tuple[int, int]) -> Tensor:
    """Resize NCHW images to a square, or to a height and a width."""
    shape = (size, size) if isinstance(size, int) else size
    if images.shape[-2:] == shape:
        return images
    return F.interpolate(images, size=shape, mode="bilinear", antialias=images.shape[-1] >= 2 * shape[1])


@dataclass(frozen=True)
class View:
    """An evaluation view: resize the shorter side to `image_size / crop_fraction`, and keep the central square.

    The other fields give the views of timm and transformers that differ from that.
    """

    image_size: int  # the height
    crop_fraction: float = 1.0
    interpolation: str = "bilinear"
    squash: bool = False  # resize both sides to that length, whatever the picture's shape
    aspect: float = 1.0  # the width, as a multiple of the height
    border: Sequence[int] | None = None  # resize the longer side instead, and fill what is left with this RGB colour
    crop_rounds_down: bool = False  # where the crop starts at half a pixel; otherwise it rounds to even

    @property
    def shape(self) -> tuple[int, int]:
        """The height and the width."""
        return self.image_size, round(self.image_size * self.aspect)

    def describe(self) -> str:
        """Write the view as the flags that give it."""
        size = self.image_size if self.aspect == 1 else "x".join(map(str, self.shape))
        flags = f"--image-size {size} --crop-fraction {self.crop_fraction:.4g} --interpolation {self.interpolation}"
        return flags + " --squash" * self.squash + " (with a border)" * bool(self.border)

    def resized(self, height: int, width: int) -> tuple[int, int]:
        """Return the height and the width of such a picture before the crop."""
        if self.aspect == 1 and not self.border:
            side, shorter = round(self.image_size / self.crop_fraction), min(height, width)
            return (side, side) if self.squash else (side * height // shorter, side * width // shorter)
        rows, columns = (math.floor(side / self.crop_fraction) for side in self.shape)
        if self.squash:
            return rows, columns
        shrinking = (max if self.border else min)(height / rows, width / columns)
        return max(1, round(height / shrinking)), max(1, round(width / shrinking))

    def _crop_start(self, resized: int, kept: int) -> int:
        """It is negative where the picture is padded."""
        if resized < kept:
            return -((kept - resized) // 2)
        return (resized - kept) // 2 if self.crop_rounds_down else round((resized - kept) / 2)

    def of_picture(self, picture: Image.Image) -> Tensor:
        """Return the view as HWC uint8 pixels."""
        (height, width), (rows, columns) = self.shape, self.resized(picture.height, picture.width)
        top, left = self._crop_start(rows, height), self._crop_start(columns, width)
        if rows * columns > LONGEST_RESIZE * height * width and min(top, left) >= 0:
            down, across = picture.height / rows, picture.width / columns
            right, bottom = min((left + width) * across, picture.width), min((top + height) * down, picture.height)
            return self._resample(picture, (left * across, top * down, right, bottom))
        view = Image.new("RGB", (width, height), tuple(self.border or (0, 0, 0)))
        view.paste(picture.resize((columns, rows), Image.Resampling[self.interpolation.upper()]), (-left, -top))
        return torch.from_numpy(np.array(view))

    def of_batch(self, images: Tensor) -> Tensor:
        """Return the view of NCHW images in [0, 1]."""
        (height, width), resized = self.shape, self.resized(*images.shape[2:])
        if self.interpolation == "bilinear" or images.shape[2:] == resized:
            images = resize(images, resized)
        elif self.interpolation == "nearest":
            images = F.interpolate(images, resized, mode="nearest-exact")
        else:  # with `antialias`, the cubic is Pillow's. It also stands in for the filters that PyTorch lacks
            images = F.interpolate(images, resized, mode="bicubic", antialias=True).clamp(0, 1)
        top, left = self._crop_start(resized[0], height), self._crop_start(resized[1], width)
        if resized[0] >= height and resized[1] >= width:
            return images[..., top : top + height, left : left + width]
        colour = images.new_tensor(self.border or (0, 0, 0))[: images.shape[1], None, None] / 255
        return F.pad(images - colour, (-left, left + width - resized[1], -top, top + height - resized[0])) + colour

    def rescaled(self, images: Tensor) -> Tensor:
        """Return NCHW images that have been cropped already, at this view's size."""
        if images.shape[2:] == self.shape:
            return images
        return View(self.image_size, 1.0, self.interpolation, squash=True, aspect=self.aspect).of_batch(images)

    def random_crop(self, picture: Image.Image, seed: int, min_area: float) -> Tensor:
        """Return the random resized crop of Szegedy et al. (2015), at this view's size."""
        rng = random.Random(seed)
        usual_aspect = picture.width / picture.height if self.squash else self.aspect  # of what evaluation keeps
        for _ in range(10):
            area = picture.width * picture.height * rng.uniform(min_area, 1)
            aspect = usual_aspect * ASPECT ** rng.uniform(-1, 1)
            width, height = math.sqrt(area * aspect), math.sqrt(area / aspect)
            if width <= picture.width and height <= picture.height:
                break
        else:  # a long picture: the largest crop of an allowed shape
            width, height = min(picture.width, picture.height * ASPECT), min(picture.height, picture.width * ASPECT)
        left, top = rng.uniform(0, picture.width - width), rng.uniform(0, picture.height - height)
        right, bottom = min(left + width, picture.width), min(top + height, picture.height)
        return self._resample(picture, (left, top, right, bottom))

    def _resample(self, picture: Image.Image, box: tuple[float, float, float, float]) -> Tensor:
        method = Image.Resampling[self.interpolation.upper()]
        return torch.from_numpy(np.array(picture.resize(self.shape[::-1], method, box)))


def centre_view(picture: Image.Image, size: int, crop_fraction: float = CROP_FRACTION) -> Tensor:
    """Return HWC uint8 pixels, as torchvision's Resize(size / crop_fraction) and CenterCrop(size) give them."""
    return View(size, crop_fraction).of_picture(picture)
