"""A loaded classification data set, and the settings that load one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..utils import format_list, generator
from .seen import SplitRecord
from .splits import Split, Unreadable
from .views import CROP_FRACTION, View

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class DataSpec:
    """Which data set to load, and how to split it."""

    dataset: str = "sample"
    data_dir: str = "data"
    image_size: int | None = None
    limit_train: int | None = None
    limit_eval: int | None = None
    val_fraction: float = 0.0
    test_fraction: float = 0.15
    split_seed: int = 0  # not the run's seed, or one run's test images would be the next one's training images
    workers: int | None = None
    split_rule: str = "content"  # or `name` or `order`: see holdout.py
    crop_fraction: float | None = None  # None is 0.875 for a folder, and else 1
    interpolation: str | None = None  # None is bilinear
    squash: bool = False
    aspect: float = 1.0
    border: Sequence[int] | None = None
    crop_rounds_down: bool = False
    classes: Sequence[str] | None = None  # a model's. If it has all the data's classes, the labels follow it
    keep_absent_classes: bool = True  # whether those of `classes` that the data lacks stay
    accept_unlabelled: bool = False  # whether a folder may have pictures and no class folders
    earlier: Sequence[SplitRecord] = ()  # the `split` of the starting model's card, and of a teacher's
    resumed: bool = False  # if so, the run goes on even if it has no test picture that may be scored


def calibration_order(count: int, seed: int = 0) -> Tensor:
    """Return the order in which training images are drawn for calibration."""
    return torch.randperm(count, generator=generator("calibration", seed) if seed else generator("calibration"))


@dataclass
class Data:
    """A classification data set: its splits, class names and usual normalisation."""

    kind: str  # memory, folder or own
    train: Split
    val: Split | None  # whose labels may guide a choice
    test: Split
    classes: list[str]
    channels: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    flips: bool  # whether a mirror image has the same label
    unreadable: Unreadable
    view: Any = None  # the evaluation View; None is the usual one of its kind
    split: dict[str, Any] = field(default_factory=dict)  # how it was split and what is `seen`, for a model's card
    seen_val: Split | None = None  # held out, but the starting model has learnt from it: see `label_by_model`
    seen_test_images: int = 0  # that are left out of `test`, since they have been trained on
    is_unlabelled: bool = False  # if so, its labels mean nothing until `label_by_model` has set them

    def __post_init__(self) -> None:
        self.view = self.view or View(self.size, CROP_FRACTION if self.kind == "folder" else 1.0)

    @property
    def size(self) -> int:
        """The side of an image, in pixels."""
        return self.train.size

    @property
    def crop_fraction(self) -> float:
        """The share of a picture's shorter side that the evaluation view keeps."""
        return self.view.crop_fraction

    @property
    def val_key(self) -> str:
        """The key of the validation score in an epoch's row: `val_top1`, or `val_agreement`."""
        return f"val_{self.val.metric}" if self.val else "val_top1"

    def calibration_split(self, images: int, seed: int = 0, skip: int = 0) -> Split:
        """Return a fixed random subset of the training images, which follows that of `skip` images."""
        return self.train.subset(calibration_order(len(self.train), seed)[skip:][:images])

    def calibration(self, images: int, batch_size: int = 128, seed: int = 0, skip: int = 0) -> list[Tensor]:
        """Return fixed, unaugmented training images in batches of nearly equal size, the same on all ranks."""
        pixels = torch.cat([batch for batch, _ in self.calibration_split(images, seed, skip).batches(batch_size)])
        return list(pixels.tensor_split(max(1, round(len(pixels) / batch_size))))

    def balanced(self, per_class: int, seed: int = 0) -> Split:
        """Return `per_class` training images of each class, or all that it has."""
        wanted, chosen = [per_class] * len(self.classes), []
        for index in torch.randperm(len(self.train), generator=generator(seed, "balanced")).tolist():
            if wanted[label := self.train.label(index)]:
                wanted[label] -= 1
                chosen.append(index)
                if not any(wanted):
                    break
        return self.train.subset(torch.tensor(chosen))

    def describe(self) -> str:
        """Write the numbers of images and classes as one line."""
        held_out = len(self.val or self.seen_val or ())
        counts = f"{len(self.train)} training, {held_out} validation and {len(self.test)} test images"
        height, width = self.view.shape
        classes = f"{len(self.classes)} classes ({format_list(self.classes, 3)})"
        return f"{counts} of {self.channels}x{height}x{width}, in {classes}"
