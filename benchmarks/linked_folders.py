"""Image folders of any length, made of links to a few pictures."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

FILES_IN_A_CLASS = 8


def noisy_jpegs(folder: Path, count: int = 16) -> list[Path]:
    """Write JPEGs of 500 by 375 pixels and about 110 kB, which cost as much to decode as ImageNet's."""
    folder.mkdir(parents=True)
    for number in range(count):
        noise = np.random.default_rng(number).integers(0, 256, (94, 125, 3), np.uint8)
        Image.fromarray(noise).resize((500, 375), Image.Resampling.BICUBIC).save(folder / f"{number}.jpg", quality=93)
    return sorted(folder.iterdir())


def linked_folder(root: Path, pictures: Sequence[Path], classes: int, per_class: int) -> Path:
    """Make `train/` of links to a few files for each class, and a `val/` of one. Paths are as long as ImageNet's."""
    contents = itertools.cycle(picture.read_bytes() for picture in pictures)
    for name in (f"n{label:08}" for label in range(classes)):
        for split in ("train", "val"):
            (root / split / name).mkdir(parents=True)
        paths = [root / "train" / name / f"{name}_{number}.JPEG" for number in range(per_class)]
        # Bytes after a JPEG's end make it another file. Classes that share their files would be refused.
        for path in (*paths[:FILES_IN_A_CLASS], root / "val" / name / f"{name}_0.JPEG"):
            path.write_bytes(next(contents) + bytes(path))
        for path, target in zip(paths[FILES_IN_A_CLASS:], itertools.cycle(paths[:FILES_IN_A_CLASS])):
            path.symlink_to(target.absolute())
    return root
