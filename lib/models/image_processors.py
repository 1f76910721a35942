"""The view and the normalisation of a transformers image processor, found by giving it pictures.

Each processor has rules of its own for the numbers in its settings, so what it does is the only guide.
"""

import itertools
from typing import Any

import numpy as np
from PIL import Image

from ..data import CROP_FRACTION, View
from ..utils import CardFields

PROBE_SIZES = ((401, 303), (250, 377), (333, 200))
TOLERANCE = 0.25  # of the mean difference, in levels of 255. PyTorch and Pillow round a resized pixel differently


def _processed(processor: Any, picture: Image.Image) -> np.ndarray:
    """HWC."""
    return np.moveaxis(np.asarray(processor(picture, return_tensors="pt")["pixel_values"][0], np.float64), 0, -1)


def _normalisation(processor: object) -> CardFields:
    pixels = (_processed(processor, Image.new("RGB", (64, 64), colour)) for colour in ("black", "white", "red"))
    black, white, red = (picture[picture.shape[0] // 2, picture.shape[1] // 2] for picture in pixels)
    std = 1 / (white - black)
    return {"mean": (-black * std).round(6).tolist(), "std": std.round(6).tolist(), "bgr": bool(red[0] == black[0])}


def _possible_views(processor: Any, height: int, width: int) -> list[CardFields]:
    sides = {side for side in dict(processor.size or {}).values() if side} | {height}
    shares = {1.0, CROP_FRACTION, getattr(processor, "crop_pct", None) or 1.0}
    lengths = sorted({int(side / share) for side in sides for share in shares if side / share < 4 * height})
    filters = dict.fromkeys([Image.Resampling(int(processor.resample)).name.lower(), "bicubic", "bilinear"])
    shape = {"image_size": height, "aspect": width / height, "crop_rounds_down": True}
    return [
        shape | {"crop_fraction": height / length, "interpolation": interpolation, "squash": squash}
        for length, interpolation, squash in itertools.product(lengths, filters, (False, True))
    ]


def processor_facts(processor: object) -> CardFields:
    """Return the fields of a card that do what the processor does, or none if no view does."""
    rng = np.random.default_rng(0)
    noise = Image.fromarray(rng.integers(0, 256, (60, 80, 3), np.uint8))
    probes = [noise.resize(size, Image.Resampling.BICUBIC) for size in PROBE_SIZES]
    processed = [_processed(processor, probe) for probe in probes]
    if len({pixels.shape for pixels in processed}) > 1 or processed[0].shape[2:] != (3,):
        return {}
    facts = _normalisation(processor)
    wanted = [255 * (pixels * facts["std"] + facts["mean"])[..., :: -1 if facts["bgr"] else 1] for pixels in processed]

    def difference(view: CardFields) -> float:
        pairs = zip(probes, wanted, strict=True)
        return max(np.abs(View(**view).of_picture(probe).numpy() - pixels).mean() for probe, pixels in pairs)

    best = min(_possible_views(processor, *processed[0].shape[:2]), key=difference)
    return facts | best if difference(best) < TOLERANCE else {}
