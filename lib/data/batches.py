"""Training batches. Order and augmentation depend on the seed and the step, and not on the number of processes.

Alternating flips are from Keller Jordan's cifar10-airbench.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from .. import distributed
from ..utils import SavedState, UserError, derive_seed, flag, generator, log, same_as_flag, values
from . import augment
from .dataset import Data
from .splits import ViewSampling, to_float
from .views import View

PIXELS_FOR_A_GPU = 2**17  # in a batch. With fewer, launching the kernels takes longer than running them
_augmentation = partial(flag, needs="no --task detector")


@dataclass(frozen=True)
class BatchSpec:
    """The size, order and augmentation of training batches."""

    batch_size: int = flag(values.positive_int, 128, "images per update, over all processes", common=True)
    accumulate: int = same_as_flag(1)
    seed: int = same_as_flag(0)
    augment: str = _augmentation(
        ("none", "standard", "hard"), "standard", "standard crops and flips; hard adds colour and cutout"
    )
    shift: int = _augmentation(
        values.natural,
        4,
        "pixels to shift a named set's images by (default: 4; LeNet: 0)",
        used_with="--augment standard",
    )
    padding: str = _augmentation(
        ("zeros", "reflect"), "zeros", "what fills the border that --shift leaves", used_with="--augment standard"
    )
    flip: str = _augmentation(("auto", "none", "random", "alternate"), "auto", "auto is random, but none for digits")
    early_size: int | None = _augmentation(values.pixels, None, "train at this smaller size during --early-epochs")
    early_epochs: float = _augmentation(values.non_negative, 0.0, "epochs to train at --early-size")


def fit_batch_size(spec: BatchSpec, images: int) -> int:
    """Return the global batch size that suits the number of images and of ranks."""
    size, ranks = spec.batch_size, distributed.world_size()
    if size > images:
        log(f"there are only {images} training images, so the batch is cut to that")
        size = images
    if size < ranks * spec.accumulate:
        raise UserError(f"a batch of {size} cannot be split {ranks * spec.accumulate} ways; raise --batch-size")
    if size % ranks:
        log(f"a batch of {size} does not divide among {ranks} processes; using {size - size % ranks}")
    return size - size % ranks


def shuffled(count: int, batch_size: int, seed: int, epoch: int) -> Tensor:
    """Return this rank's indices for each of an epoch's steps."""
    order = torch.randperm(count, generator=generator(seed, "order", epoch))
    order = torch.cat([order, order[: -count % batch_size]])
    return order.view(len(order) // batch_size, distributed.world_size(), -1)[:, distributed.rank()]


def check_epoch_length(saved: int, now: int) -> None:
    """Refuse to resume a run whose epoch has another number of steps now."""
    if saved != now:
        advice = "resume with the same data, and a number of processes that divides the batch"
        raise UserError(f"an epoch had {saved} steps and now has {now}; {advice}")


class TrainingBatches:
    """A classifier's training batches. Every batch is full: an epoch's last is filled up from its first."""

    def __init__(self, data: Data, spec: BatchSpec) -> None:
        self.data, self.spec = data, spec
        self.batch_size = fit_batch_size(spec, len(data.train))
        each = self.batch_size // distributed.world_size()
        if data.train.device.type == "cuda" and each < self.batch_size and each * data.size**2 < PIXELS_FOR_A_GPU:
            advice = "raise --batch-size and --lr together, or run one seed on each GPU"
            log(f"{each} images of {data.size} px leave a GPU mostly idle, so several will hardly beat one; {advice}")
        self.augment = "none" if data.kind == "own" else spec.augment  # the user's data brings its own
        self.flip = spec.flip
        if spec.flip == "auto":
            self.flip = "random" if data.flips and self.augment != "none" else "none"
        self.shift = spec.shift if self.augment == "standard" and data.kind == "memory" else 0
        if self.shift >= 28:
            raise UserError(f"--shift {spec.shift} moves the picture out of its frame; use a few pixels")
        if bool(spec.early_size) != bool(spec.early_epochs):
            raise UserError("--early-size and --early-epochs go together; give both")

    def __len__(self) -> int:
        return math.ceil(len(self.data.train) / self.batch_size)

    def epoch(self, epoch: int, start: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield this rank's share of the epoch's batches, from the `start`-th on."""
        spec, split, count = self.spec, self.data.train, len(self.data.train)
        mine = shuffled(count, self.batch_size, spec.seed, epoch)[start:]
        draws = augment.CROP_DRAWS + (augment.COLOUR_DRAWS if self.augment == "hard" else 0)
        noise = torch.rand(count, draws, generator=generator(spec.seed, "augment", epoch))[mine].to(split.device)
        flips = self._flips(epoch)[mine].to(split.device)
        min_area = {"standard": 0.08, "hard": augment.HARD_MIN_AREA}.get(self.augment)
        view = split.view or View(split.size)
        view = view if self.augment == "none" else replace(view, crop_fraction=1.0)  # the augmentation has cropped
        views = split.read(mine.unbind(), ViewSampling(derive_seed(spec.seed, "view", epoch), min_area))
        for index, (images, labels) in enumerate(views):
            early = epoch + (start + index) / len(self) < spec.early_epochs
            size = spec.early_size if early and spec.early_size else split.size
            yield replace(view, image_size=size).of_batch(self._augment(images, noise[index], flips[index])), labels

    def _flips(self, epoch: int) -> Tensor:
        count = len(self.data.train)
        if self.flip == "none":
            return torch.zeros(count, dtype=torch.bool)
        alternate = self.flip == "alternate"
        drawn = torch.rand(count, generator=generator(self.spec.seed, "flip", 0 if alternate else epoch)) < 0.5
        return ~drawn if alternate and epoch % 2 else drawn

    def _augment(self, images: Tensor, noise: Tensor, flips: Tensor) -> Tensor:
        if self.shift:
            images = augment.shift_and_flip(images, noise, flips, self.shift, self.spec.padding == "reflect")
        elif self.flip != "none":
            images = torch.where(flips.view(-1, 1, 1, 1), images.flip(3), images)
        images = to_float(images)
        if self.augment == "hard":
            if self.data.kind == "memory":  # a folder's pictures were cropped as they were read
                images = augment.resized_crop(images, noise, augment.HARD_MIN_AREA)
            images = augment.colour_and_cutout(images, noise[:, augment.CROP_DRAWS :])
        return images

    def state_dict(self) -> SavedState:
        """Return what a resume checks and restores. All ranks must call it."""
        return {"steps_per_epoch": len(self), "unreadable": dict(self.data.unreadable.everywhere())}

    def load_state_dict(self, state: SavedState) -> None:
        check_epoch_length(state["steps_per_epoch"], len(self))
        self.data.unreadable.reasons.update(state["unreadable"])
