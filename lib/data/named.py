"""The data sets that have names, read whole as uint8 NHWC arrays."""

import copy
import socket
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from .. import distributed
from ..utils import UserError, first_line, log
from .content import id_of

Arrays = dict[str, tuple[np.ndarray, np.ndarray]]  # images and labels of `train` and `test`
SAMPLE = Path(__file__).with_name("sample") / "fashion.npz"

FASHION_CLASSES = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag"]
FASHION_CLASSES += ["Ankle boot"]
CIFAR10_CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
IDX_FILES = "train-images-idx3-ubyte, train-labels-idx1-ubyte, t10k-images-idx3-ubyte and t10k-labels-idx1-ubyte"


@dataclass(frozen=True)
class Named:
    """Where a named data set comes from, and its normalisation."""

    torchvision_class: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    by_hand: str  # what to put where when there is no network
    flips: bool = True


_FASHION = Named("FashionMNIST", (0.2860,), (0.3530,), f"put {IDX_FILES} in {{}}/FashionMNIST/raw")
NAMED = {
    "sample": _FASHION,
    "mnist": Named("MNIST", (0.1307,), (0.3081,), f"put {IDX_FILES} in {{}}/MNIST/raw", flips=False),
    "fashion-mnist": _FASHION,
    "cifar10": Named(
        "CIFAR10",
        (125.3 / 255, 123.0 / 255, 113.9 / 255),
        (63.0 / 255, 62.1 / 255, 66.7 / 255),
        "unpack cifar-10-python.tar.gz or cifar-10-binary.tar.gz in {}",
    ),
    "cifar100": Named(
        "CIFAR100",
        (0.5071, 0.4865, 0.4409),
        (0.2673, 0.2564, 0.2762),
        "unpack cifar-100-python.tar.gz or cifar-100-binary.tar.gz in {}",
    ),
}


def _cifar_binary(files: list[Path], label_bytes: int) -> tuple[np.ndarray, np.ndarray]:
    """A record is its label bytes (CIFAR-100's fine label is the second), then the red, green and blue planes."""
    record = label_bytes + 3072
    for file in files:
        if not file.is_file() or not file.stat().st_size or file.stat().st_size % record:
            raise UserError(f"{file} is missing or cut short; unpack the CIFAR archive again")
    rows = np.concatenate([np.fromfile(file, np.uint8).reshape(-1, record) for file in files])
    return rows[:, label_bytes:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), rows[:, label_bytes - 1]


def _through_torchvision(name: str, root: Path) -> tuple[list[str], Arrays]:
    from torchvision import datasets

    kind, advice = getattr(datasets, NAMED[name].torchvision_class), NAMED[name].by_hand.format(root)

    def fetch() -> None:
        try:
            kind(str(root), train=False)
            return
        except (RuntimeError, ValueError, AssertionError):
            log(f"downloading {name} to {root}")
        patience = socket.getdefaulttimeout()
        socket.setdefaulttimeout(30)  # a firewall that drops packets would otherwise hang the run
        try:
            kind(str(root), download=True)
        except (OSError, RuntimeError, ValueError, AssertionError) as error:
            raise UserError(f"cannot get {name} ({first_line(error)}); {advice}, or set --data-dir") from None
        finally:
            socket.setdefaulttimeout(patience)

    distributed.on_main(fetch)
    try:
        sets = {split: kind(str(root), train=split == "train") for split in ("train", "test")}
    except (OSError, RuntimeError, ValueError, AssertionError) as error:
        raise UserError(f"cannot read {name} ({first_line(error)}); {advice}") from None
    classes = [str(digit) for digit in range(10)] if name == "mnist" else list(sets["train"].classes)
    return classes, {split: (np.asarray(data.data), np.asarray(data.targets)) for split, data in sets.items()}


@cache
def _sample() -> dict[str, np.ndarray]:
    with np.load(SAMPLE) as file:
        return dict(file)


def load_named(name: str, root: Path) -> tuple[list[str], Arrays]:
    """Return a named set's class names and arrays. A set that is missing under `root` is downloaded."""
    if name == "sample":
        arrays = copy.deepcopy(_sample())
        return FASHION_CLASSES, {s: (arrays[f"{s}_images"], arrays[f"{s}_labels"]) for s in ("train", "test")}
    if name == "cifar10" and (folder := root / "cifar-10-batches-bin").is_dir():
        train = _cifar_binary([folder / f"data_batch_{number}.bin" for number in range(1, 6)], 1)
        return CIFAR10_CLASSES, {"train": train, "test": _cifar_binary([folder / "test_batch.bin"], 1)}
    if name == "cifar100" and (folder := root / "cifar-100-binary").is_dir():
        names = folder / "fine_label_names.txt"
        classes = names.read_text("utf-8-sig").split() if names.is_file() else [str(label) for label in range(100)]
        return classes, {split: _cifar_binary([folder / f"{split}.bin"], 2) for split in ("train", "test")}
    return _through_torchvision(name, root)


def named_ids(name: str, split: str, count: int) -> np.ndarray:
    """Return the ids of a named set's images. Such a set never changes, so an image is known by its place in it."""
    if name != "sample":
        return id_of(f"{name} {split}".encode()) + np.arange(count)
    return id_of(f"fashion-mnist {split}".encode()) + _sample()[f"{split}_places"].astype(np.int64)
