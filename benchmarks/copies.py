"""Finding resized and re-encoded copies: how many are found, how many other pictures are joined, and the time.

python benchmarks/copies.py
"""

import os
import random
import tempfile
import time
from pathlib import Path

import numpy as np
from common import DATA_DIR, benchmark, fashion_folder
from PIL import Image

from lib.data import DataSpec, find_pictures, open_picture
from lib.data.copies import copy_pairs, joined
from lib.data.folder_splits import split_folder
from lib.data.listing import Listing


def originals_of(folder: Path) -> tuple[dict[str, int], float]:
    """Return a number for each picture's path, which its copies share, and the seconds that finding them took."""
    listing = Listing.joined([*split_folder(DataSpec(str(folder), find_groups=False)).listings.values()])
    began = time.perf_counter()
    originals = joined(len(listing), copy_pairs(listing, np.ones(len(listing), bool), os.cpu_count() or 1))
    return dict(zip(map(os.fsdecode, listing.paths), originals.tolist(), strict=True)), time.perf_counter() - began


def linked(folder: Path, root: Path) -> Path:
    for path in map(Path, find_pictures(folder)):
        (link := root / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path.absolute())
    return root


def errors(name: str, folder: Path, scales: tuple[float, float]) -> None:
    originals, _ = originals_of(folder)
    taken = len(originals) - len(set(originals.values()))
    rng, paths = random.Random(0), random.Random(0).sample(sorted(originals), 500)
    for path in paths:
        picture, scale = open_picture(path), rng.uniform(*scales)
        sides = round(scale * picture.width), round(scale * picture.height)
        method = rng.choice([Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS])
        picture.resize(sides, method).save(f"{path}.jpg", quality=rng.randint(50, 95))
    with_copies, _ = originals_of(folder)
    found = sum(with_copies[path] == with_copies[f"{path}.jpg"] for path in paths)
    print(f"{name}: {taken} of {len(originals)} pictures are taken for copies; {found} of 500 new copies are found")


@benchmark
def main(counts: str = "10000 30000 100000") -> None:
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        os.environ["TORCH_HOME"] = name  # for the caches
        errors("caltech", linked(Path(DATA_DIR, "caltech"), root / "caltech"), (0.4, 1.5))
        errors("Fashion-MNIST", fashion_folder(root / "fashion", 60000, 10000), (1, 4))
        for count in map(int, counts.split()):
            folder = fashion_folder(root / str(count), min(count, 50000), 0)
            for path in find_pictures(folder)[: max(0, count - 50000)]:  # further pictures: the same, on their heads
                Image.open(path).transpose(Image.Transpose.FLIP_TOP_BOTTOM).save(f"{path}.png")
            seconds = originals_of(folder)[1]
            print(f"{count:,} pictures: {seconds:.1f} s, or {1000 * seconds / count:.2f} ms each")
