"""A loaded classification data set, and the settings that load one."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..utils import JsonObject, flag, format_list, generator, same_as_flag, values
from .seen import SplitRecord
from .splits import PackedStore, Split, Unreadable, to_float
from .tables import ColumnSpec
from .views import CROP_FRACTION, INTERPOLATIONS, View

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
DECODING_BATCH_SIZE = 32  # larger batches in floats would set the peak of memory
DATASET_HELP = f"{', '.join(values.DATASETS)}, an image folder, a table of labels, or FILE.py:FUNCTION"


def _data_dir() -> str:
    return os.environ.get("NETCARVE_DATA") or "data"


@dataclass(frozen=True, kw_only=True)
class SplitSpec:
    """Where the data lie, and how they are split, for any task."""

    data_dir: str = flag(values.path, _data_dir, "folder of the named sets; or $NETCARVE_DATA", common=True)
    limit_train: int | None = flag(values.positive_int, None, "train on a seeded subset of N images", common=True)
    limit_eval: int | None = flag(values.positive_int, None, "validate and test on subsets of N images", common=True)
    val_fraction: float = flag(
        values.fraction, 0.0, "share to hold out (default: 0.1 to fine-tune, else 0)", common=True
    )
    # Not the run's seed, or one run's test images would be the next one's training images.
    split_seed: int = flag(values.natural, 0, "seed of the splits and subsets (default: the starting model's, or 0)")
    workers: int | None = flag(values.natural, None, "DataLoader workers per process (default: one a core, up to 8)")
    split_rule: str = flag(("content", "name", "order"), "content", None)  # see holdout.py
    earlier: Sequence[SplitRecord] = ()  # the `split` of the starting model's card, and of a teacher's
    resumed: bool = same_as_flag(False)  # if so, the run goes on even if it has no test picture that may be scored


@dataclass(frozen=True)
class DataSpec(SplitSpec):
    """Which labelled pictures to load, and the view in which they are evaluated."""

    dataset: str = flag(values.dataset, "sample", DATASET_HELP, common=True)
    image_size: int | None = flag(
        values.image_size, None, "side of the input, or HxW (default: the model's; 224 for a folder)", common=True
    )
    crop_fraction: float | None = flag(
        values.crop_fraction,
        None,
        "share of the shorter side that evaluation keeps (default: the model's; 0.875 for a folder)",
    )
    interpolation: str | None = flag(INTERPOLATIONS, None, "how to resize (default: as the model's, or bilinear)")
    test_fraction: float = flag(values.fraction, 0.15, "share of a folder to test on, if it has no test/ or val/")
    squash: bool | None = flag(
        bool, None, "resize both sides to --image-size, and crop nothing (default: as the model)"
    )
    group_by: str | None = flag(
        ("subfolder", "none"), None, "whether each subfolder of a class stays on one side of a split (default: if many)"
    )
    columns: ColumnSpec = field(default_factory=ColumnSpec)
    find_groups: bool = flag(bool, True, None)  # whether patients, clips and inexact copies are looked for
    aspect: float | None = None  # this and the next two are as in View
    border: Sequence[int] | None = None
    crop_rounds_down: bool = False
    classes: Sequence[str] | None = None  # a model's. If it has all the data's classes, the labels follow it
    keep_absent_classes: bool = True  # whether those of `classes` that the data lacks stay
    accept_unlabelled: bool = False  # whether a folder may have pictures and no class folders
    targets: Sequence[str] = ()  # the names of the numbers that a label consists of, if it is no class
    multilabel: bool = False  # whether a label is a 0 or a 1 for each class

    def __post_init__(self) -> None:
        size: int | str | None = self.image_size
        if isinstance(size, str):  # the flag's HxW
            height, width = map(int, size.split("x"))
            object.__setattr__(self, "image_size", height)
            object.__setattr__(self, "aspect", width / height)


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
    left_out: dict[str, int] = field(default_factory=dict)  # other pictures, counted by their keys in result.json
    is_unlabelled: bool = False  # if so, its labels mean nothing until `label_by_model` has set them

    def __post_init__(self) -> None:
        self.view = self.view or View(self.size, CROP_FRACTION if self.kind == "folder" else 1.0)

    @property
    def size(self) -> int:
        """The side of an image, in pixels."""
        return self.train.size

    def calibration_split(self, images: int, seed: int = 0, skip: int = 0) -> Split:
        """Return a fixed random subset of the training images, which follows that of `skip` images."""
        return self.train.subset(calibration_order(len(self.train), seed)[skip:][:images])

    def calibration(
        self, images: int, batch_size: int = 128, seed: int = 0, skip: int = 0, is_packed: bool = False
    ) -> list[Tensor]:
        """Return fixed, unaugmented training images in batches of nearly equal size, the same on all ranks.

        They are floats, unless they are to stay `packed`.
        """
        split = self.calibration_split(images, seed, skip)
        store = PackedStore(len(split))
        batches = [store.keep(batch) for batch, _ in split.batches(min(batch_size, DECODING_BATCH_SIZE))]
        are_bytes = all(batch.dtype == torch.uint8 for batch in batches)
        pixels = torch.cat(batches if are_bytes else [*map(to_float, batches)])
        batches = [*pixels.tensor_split(max(1, round(len(pixels) / batch_size)))]
        return batches if is_packed else [*map(to_float, batches)]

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

    def summary(self) -> JsonObject:
        """Return the content of a run's data.json: the classes, and a digest of each split's pictures and labels."""
        summary: JsonObject = {"classes": self.classes}
        for name, split in {"train": self.train, "val": self.seen_val or self.val, "test": self.test}.items():
            if split:
                digest = hashlib.sha256(split.ids.tobytes() + split.label_bytes())
                summary[name] = {"images": len(split), "content": digest.hexdigest()[:16]}
        return summary

    def unused_flags(self) -> dict[str, str]:
        """Return the flags that these data leave with nothing to do, each with what it is for."""
        unused = {}
        for name, split in (("test_fraction", "test"), ("val_fraction", "validation")):
            if self.split and name not in self.split:
                unused[name] = f"for data with no {split} split of their own"
        if self.kind == "own":
            unused |= dict.fromkeys(("augment", "crop_fraction"), "for data with no transforms of their own")
        if self.kind != "folder":
            unused |= dict.fromkeys(("group_by", *vars(ColumnSpec())), "for a folder of pictures, or a table")
        if self.kind != "memory":
            unused |= dict.fromkeys(("shift", "padding"), "for the named data sets")
        return unused

    def describe(self) -> str:
        """Write the numbers of images and classes as one line."""
        held_out = len(self.val or self.seen_val or ())
        counts = f"{len(self.train)} training, {held_out} validation and {len(self.test)} test images"
        height, width = self.view.shape
        classes = f"{len(self.classes)} classes ({format_list(self.classes, 3)})"
        return f"{counts} of {self.channels}x{height}x{width}, in {classes}"
