"""Image folders of any length, made of links to a few pictures."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image


def noisy_jpegs(folder: Path, count: int = 16) -> list[Path]:
    """Write JPEGs of 500 by 375 pixels and about 110 kB, which cost as much to decode as ImageNet's."""
    folder.mkdir(parents=True)
    for number in range(count):
        noise = np.random.default_rng(number).integers(0, 256, (94, 125, 3), np.uint8)
        Image.fromarray(noise).resize((500, 375), Image.Resampling.BICUBIC).save(folder / f"{number}.jpg", quality=93)
    return sorted(folder.iterdir())


def linked_folder(root: Path, pictures: Sequence[Path], classes: int, per_class: int) -> Path:
    """Make `train/` of links, and a `val/` with one file of each class. The paths are as long as ImageNet's."""
    targets = itertools.cycle(pictures)
    for name in (f"n{label:08}" for label in range(classes)):
        for split in ("train", "val"):
            (root / split / name).mkdir(parents=True)
        for number in range(per_class):
            (root / "train" / name / f"{name}_{number}.JPEG").symlink_to(next(targets))
        # Bytes after a JPEG's end make it another file. A copy of a training picture would not be scored.
        (root / "val" / name / f"{name}_0.JPEG").write_bytes(next(targets).read_bytes() + name.encode())
    return root
