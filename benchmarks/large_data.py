"""A folder as long as ImageNet, and shards against folders: python benchmarks/large_data.py

A light network trains, so that listing and reading are what is measured. The files are in the page cache.
"""

import os
import shutil
import statistics
import tarfile
import tempfile
import time
from io import BytesIO
from pathlib import Path

import numpy as np
from common import DATA_DIR, benchmark, run_script
from linked_folders import linked_folder
from PIL import Image

from lib.data.content import id_of
from lib.data.folders import find_pictures

LIGHT = ("--model", "lenet300", "--image-size", 32, "--batch-size", 64, "--lr", 0.01)
PICTURES_IN_A_SHARD = 1000


def write_shards(folder: Path, shards: Path) -> Path:
    shards.mkdir()
    for split in ("train", "val"):
        pictures = sorted(folder.glob(f"{split}/*/*"))
        for first in range(0, len(pictures), PICTURES_IN_A_SHARD):
            with tarfile.open(shards / f"{split}-{first:08}.tar", "w") as shard:
                for picture in pictures[first : first + PICTURES_IN_A_SHARD]:
                    shard.add(picture, picture.name)
                    member, label = tarfile.TarInfo(f"{picture.stem}.cls"), picture.parent.name[1:].encode()
                    member.size = len(label)
                    shard.addfile(member, BytesIO(label))
    return shards


def first_step(picture: Path, root: Path) -> None:
    """Every file has content of its own: a random crop of one picture, at 32 pixels, under some noise."""
    pixels, rng = np.asarray(Image.open(picture).convert("RGB").resize((128, 128))), np.random.default_rng(0)
    for per_class in (1, 1281):
        for split, count in (("train", per_class), ("val", 1)):
            for name in (f"n{label:08}" for label in range(1000)):
                (folder := root / str(per_class) / split / name).mkdir(parents=True)
                for path in (folder / f"{name}_{number}.JPEG" for number in range(count)):
                    top, left = rng.integers(96, size=2)
                    noise = rng.integers(64, size=(8, 8, 1), dtype=np.uint8).repeat(4, 0).repeat(4, 1)
                    Image.fromarray(pixels[top : top + 32, left : left + 32] // 2 + noise).save(path)
        for run in ("first", "second"):
            found = run_script("train_cifar.py", "--dataset", root / str(per_class), *LIGHT, "--max-steps", 1)
            cost = f"{found['wall_seconds']:.0f} s and {found['peak_mb']:.0f} MB"
            print(f"{1000 * per_class:,} files: the {run} run of one step, with its test, takes {cost}")
    began = time.perf_counter()
    id_of(bytes(10**9))
    print(f"one core digests {1000 / (time.perf_counter() - began):.0f} MB a second")


def shards_against_folders(pictures: list[Path], root: Path, rounds: int) -> None:
    folder = Path(shutil.copytree(linked_folder(root / "links", pictures, 100, 100), root / "folder"))
    sets, flags = (folder, write_shards(folder, root / "shards")), (*LIGHT, "--bench", "train", "--bench-steps", 100)
    speeds = [
        [run_script("train_cifar.py", "--dataset", dataset, *flags)["images_per_second"] for dataset in sets]
        for _ in range(rounds)
    ]
    folders, shards = map(statistics.median, zip(*speeds, strict=True))
    ratios = sorted(second / first for first, second in speeds)
    spread = f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    print(f"images/s: folders {folders:.0f}, shards {shards:.0f}; {spread}")


@benchmark
def main(rounds: int = 5) -> None:
    pictures = [Path(picture).absolute() for picture in find_pictures(Path(DATA_DIR, "imagenet-small", "train"))]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCH_HOME"] = folder  # for the caches of ids and of shards
        if rounds:
            shards_against_folders(pictures, Path(folder), rounds)
        first_step(pictures[0], Path(folder))
