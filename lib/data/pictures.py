"""Decoding whatever picture files people have, as 8-bit RGB."""

import io
import warnings
from functools import cache
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from ..utils import first_line
from .splits import UnreadableError, unreadable_advice


@cache
def _register_heif() -> None:
    """pillow-heif is an extra, since its wheels are under the GPL. It is imported only for a file that needs it."""
    try:
        import pillow_heif
    except ImportError:
        return
    pillow_heif.register_heif_opener()


def open_header(file: str | IO[bytes]) -> ImageFile.ImageFile:
    """`Image.open`, with the plug-in for HEIC if that is needed and installed."""
    try:
        return Image.open(file)
    except UnidentifiedImageError:
        _register_heif()
        return Image.open(file)


def is_known_format(file: str | IO[bytes]) -> bool:
    """Return whether a file's header is that of a picture which can be read. It decodes no pixels."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            open_header(file).close()
    except Exception:  # each of Pillow's decoders has its own ways to fail
        return False
    return True


def _to_eight_bits(picture: Image.Image) -> Image.Image:
    """A file of 16-bit or floating-point grey does not say what is white: it is the first usual range that fits."""
    values = np.asarray(picture)
    low, high = values.min(), values.max()
    if not (low >= 0 and high < 2**16):
        raise ValueError(f"its values go from {low} to {high}; scale them to [0, 1], or to 8, 12 or 16 bits")
    if picture.mode == "F" and high <= 1:
        return Image.fromarray((values * 255).round().astype(np.uint8))
    bits = next(bits for bits in (8, 12, 16) if high < 2**bits)
    return Image.fromarray((values // 2 ** (bits - 8)).astype(np.uint8))


def to_rgb(picture: Image.Image) -> Image.Image:
    """Return the picture as 8-bit RGB, with transparent parts on white, or on black if all the rest is white."""
    if picture.mode.startswith(("I", "F")):
        picture = _to_eight_bits(picture)
    if picture.has_transparency_data:
        layer = picture.convert("RGBA")
        picture = Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer)
        if layer.getbbox() and picture.convert("L").getextrema() == (255, 255):
            picture = Image.alpha_composite(Image.new("RGBA", layer.size, "black"), layer)
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def open_picture(path: str | Path, content: bytes | None = None, enough_pixels: int | None = None) -> Image.Image:
    """Read a file, or its `content`, as an upright 8-bit RGB picture on white. Raises UnreadableError.

    A JPEG is read faster at a part of its size, with sides of at least `enough_pixels`.
    """
    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles it if it lies on its side.
        source = open(path, "rb") if content is None else io.BytesIO(content)  # noqa: SIM115
        with source, warnings.catch_warnings(), open_header(source) as file:
            warnings.simplefilter("ignore")  # of odd EXIF data, in pictures that read well
            deep_colour = file.mode in ("RGB", "RGBA") and any(f"{file.mode};16" in str(tile) for tile in file.tile)
            if enough_pixels:
                file.draft(None, (enough_pixels, enough_pixels))
            ImageOps.exif_transpose(file, in_place=True)  # which loads it
            picture = to_rgb(file)
            if deep_colour and np.asarray(picture).max() < 16:  # Pillow has kept only the high bytes
                raise ValueError(
                    "it has 16-bit colour and uses at most 12 bits, so it reads as black; save it in 8 bits"
                )
            return picture
    except UnidentifiedImageError:
        raise UnreadableError(str(path), f"not a picture in a known format; {unreadable_advice([str(path)])}") from None
    except Exception as error:  # each of Pillow's decoders has its own ways to fail
        raise UnreadableError(str(path), first_line(error)) from None
