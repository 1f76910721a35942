"""A split is a set of labelled images, held on the device or streamed through DataLoader workers."""

import copy
import dataclasses
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from .. import distributed
from ..utils import UserError, derive_seed, format_list, generator, log
from .views import View
from .workers import read_in_workers

UNREADABLE = -1  # in place of a picture's id
STRAY_PICTURES, STRAY_SHARE = 3, 0.01  # so many of a split's pictures may be unreadable, or this share if that is more
Label = Any  # the number of a class, or a list of floats: one for each label or target


def unreadable_advice(names: Sequence[str]) -> str:
    """Say what to do about these pictures, which cannot be read."""
    if any(name.lower().endswith((".heic", ".heif", ".hif")) for name in names) and not find_spec("pillow_heif"):
        return "HEIC pictures need the extra `heic`; run: pip install pillow-heif"
    return "mend or remove it" if len(names) == 1 else "mend or remove them"


def refuse_unreadable(names: Sequence[str], total: int) -> None:
    """Raise a UserError if more than a stray one of `total` pictures cannot be read: a figure would leave them out."""
    if len(names) > max(STRAY_PICTURES, STRAY_SHARE * total):
        raise UserError(
            f"{len(names)} of {total} pictures cannot be read: {format_list(names, 3)}; {unreadable_advice(names)}"
        )


def to_float(images: Tensor) -> Tensor:
    """Convert uint8 images to floats in [0, 1]."""
    return images.float().div_(255) if images.dtype == torch.uint8 else images


def packed(images: Tensor) -> Tensor:
    """Return images in [0, 1] as uint8, in a quarter of the memory, if that loses nothing. A Model takes both."""
    levels = (images * 255).round().to(torch.uint8)
    return levels if torch.equal(to_float(levels), images) else images


class PackedStore:
    """Keeps `packed` batches of up to `count` images in one block of memory.

    Batches that are kept one by one lie between freed float tensors, and the gaps take several times their own size.
    """

    def __init__(self, count: int) -> None:
        self.count, self.used = count, 0
        self.block: Tensor | None = None

    def keep(self, images: Tensor) -> Tensor:
        """Return the packed batch, as a part of the block if it is in uint8."""
        images = packed(images)
        if images.dtype != torch.uint8:
            return images
        if self.block is None:
            layout = torch.contiguous_format if images.is_contiguous() else torch.channels_last
            shape = self.count, *images.shape[1:]
            self.block = torch.empty(shape, dtype=torch.uint8, device=images.device, memory_format=layout)
        self.used += len(images)
        return self.block[self.used - len(images) : self.used].copy_(images)


@dataclass(frozen=True)
class ViewSampling:
    """How a streamed split draws training views. Each image's view depends on the seed and its index alone."""

    seed: int
    min_area: float | None  # of the random resized crop; None keeps the evaluation view


class Split(ABC):
    """A set of labelled images of one size: the training, validation or test images."""

    device: torch.device
    size: int
    view: View | None = None  # of the images that `read` yields; None only resizes them
    ids: np.ndarray  # a number for each image, which its exact copies share
    metric: str | None = "top1"  # `agreement` if its labels are a model's answers; None if it may not be scored

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def subset(self, indices: Tensor) -> "Split":
        """Return the split of the images at these indices."""

    @abstractmethod
    def label(self, index: int) -> Label:
        """Return one image's label."""

    @abstractmethod
    def label_bytes(self) -> bytes:
        """Return the data set's own labels, to be digested."""

    @abstractmethod
    def with_answers(self, answers: Tensor) -> "Split":
        """Return the same images, with a model's answers in place of their labels."""

    @abstractmethod
    def read(self, batches: Sequence[Tensor], draw: ViewSampling | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield, for each tensor of indices, NCHW images (uint8, or floats in [0, 1]) and labels on the device."""

    def name(self, index: int) -> str:
        """Return an image's path, or its number if it has none."""
        return str(index)

    @property
    def originals(self) -> np.ndarray:
        """A number for each image, which its resized and re-encoded copies share too."""
        return self.ids

    @property
    def groups(self) -> np.ndarray:
        """A number for each image, which the other images of its patient or clip share too."""
        return self.ids

    @property
    def independent_share(self) -> float:
        """The share of its images that count in an interval. A group counts once, and unequal groups count for less.

        This is Kish's effective sample size, for images that are fully correlated within a group.
        """
        sizes = np.unique(self.groups[self.groups != UNREADABLE], return_counts=True)[1]
        return float(sizes.sum() / np.square(sizes).sum()) if len(sizes) else 1.0

    def viewed(self, view: View) -> "Split":
        """Return the same pictures in another evaluation view."""
        split = copy.copy(self)
        split.size, split.view = view.image_size, view
        return split

    def numbered(self) -> "Split":
        """Return the same images with their places as their labels, so that a batch tells which could be read."""
        return self.with_answers(torch.arange(len(self)))

    def sample(self, images: int | None) -> "Split":
        """Return a fixed random subset of so many images, or the split itself if it has no more."""
        if images is None or images >= len(self):
            return self
        return self.subset(torch.randperm(len(self), generator=generator("sample"))[:images].sort().values)

    def batches(self, batch_size: int, shard: bool = False) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield unaugmented images in [0, 1] and their labels, in order.

        With `shard`, the ranks take whole batches in turn, so an image is in the same batch however many there are.
        """
        batches = list(torch.arange(len(self)).split(batch_size))
        if shard:
            batches = batches[distributed.rank() :: distributed.world_size()]
        return self.views(batches)

    def views(self, batches: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the evaluation views of the given batches of indices."""
        for images, labels in self.read(batches):
            yield (self.view or View(self.size)).of_batch(to_float(images)), labels


class MemorySplit(Split):
    """uint8 NHWC images on the training device. A batch is then one indexing, and comes out channels-last."""

    def __init__(
        self, images: Tensor, labels: Tensor, size: int, view: View | None = None, ids: np.ndarray | None = None
    ) -> None:
        self.images, self.labels, self.size, self.view, self.device = images, labels, size, view, images.device
        self.own_labels = labels
        self.ids = np.arange(len(labels)) if ids is None else ids

    def __len__(self) -> int:
        return len(self.labels)

    def subset(self, indices: Tensor) -> "MemorySplit":
        part, rows = copy.copy(self), indices.to(self.device)
        part.images, part.labels, part.own_labels = self.images[rows], self.labels[rows], self.own_labels[rows]
        part.ids = self.ids[indices.cpu().numpy()]
        return part

    def label(self, index: int) -> int:
        return int(self.labels[index])

    def label_bytes(self) -> bytes:
        return self.own_labels.cpu().numpy().tobytes()

    def with_answers(self, answers: Tensor) -> "MemorySplit":
        answered = copy.copy(self)
        answered.labels, answered.metric = answers.to(self.device), "agreement"
        return answered

    def read(self, batches: Sequence[Tensor], draw: ViewSampling | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        if batches:
            for indices in torch.cat(list(batches)).to(self.device).split([len(batch) for batch in batches]):
                yield self.images.index_select(0, indices).permute(0, 3, 1, 2), self.labels[indices]


class UnreadableError(Exception):
    """Its arguments are the picture's name and the reason."""


class Source(Protocol):
    """Images that are read one at a time."""

    ids: np.ndarray

    def __len__(self) -> int: ...

    def label(self, index: int) -> Label: ...

    def label_bytes(self, indices: np.ndarray) -> bytes: ...

    def load(self, index: int, draw: ViewSampling | None) -> tuple[Tensor, Label]:
        """An HWC image and its label. Here the draw's seed is this image's own."""


class Unreadable:
    """The pictures that could not be read. Each is named once."""

    def __init__(self) -> None:
        self.reasons: dict[str, str] = {}

    def add(self, reasons: dict[str, str]) -> None:
        """Record why each of these pictures could not be read."""
        for name, reason in reasons.items():
            if name not in self.reasons:
                self.reasons[name] = reason
                log(f"skipping unreadable picture {name}: {reason}", always=True)

    def everywhere(self) -> dict[str, str]:
        """Return the unreadable pictures of all ranks, with the reasons. All ranks must call it."""
        for reasons in distributed.gather(self.reasons):
            self.add(reasons)
        return self.reasons


@dataclass
class _BatchReader:
    """The data set that a worker sees: an item is a whole batch, and what could not be read for it."""

    source: Source
    members: np.ndarray  # the split's indices into the source
    draw: ViewSampling | None
    answers: np.ndarray | None

    def __getitem__(self, positions: np.ndarray) -> tuple[object, object, dict[str, str]]:
        failures: dict[str, str] = {}
        examples = [example for position in positions if (example := self._example(int(position), failures))]
        if not examples or (self.draw and len(examples) < len(positions)):
            return None, None, failures
        labels = torch.tensor([label for _, label in examples])
        return torch.stack([image for image, _ in examples]), labels.float() if labels.ndim > 1 else labels, failures

    def _example(self, position: int, failures: dict[str, str]) -> tuple[Tensor, Label] | None:
        # In training the next readable picture stands in, so that every rank keeps a full batch.
        for offset in range(len(self.members) if self.draw else 1):
            index = int(self.members[(position + offset) % len(self.members)])
            draw = self.draw and ViewSampling(derive_seed(self.draw.seed, index), self.draw.min_area)
            try:
                image, label = self.source.load(index, draw)
                return image, label if self.answers is None else self.answers[index].tolist()
            except UnreadableError as error:
                failures[error.args[0]] = error.args[1]
        return None


@dataclass
class StreamSplit(Split):
    """The `members` of a source, read by DataLoader workers."""

    source: Source
    size: int
    device: torch.device
    workers: int
    unreadable: Unreadable
    members: np.ndarray
    view: View | None = None
    metric: str | None = "top1"
    answers: np.ndarray | None = None  # by the source's index: labels in place of its own

    def __post_init__(self) -> None:
        self.ids = self.source.ids[self.members]

    def __len__(self) -> int:
        return len(self.members)

    def subset(self, indices: Tensor) -> "StreamSplit":
        return dataclasses.replace(self, members=self.members[indices.numpy()])

    def viewed(self, view: View) -> "StreamSplit":
        source: Any = copy.copy(self.source)
        if hasattr(source, "view"):  # it decodes the pictures, and so can resize each of them once
            source.view = view
        resizing = View(view.image_size, 1.0, view.interpolation, squash=True, aspect=view.aspect)
        return dataclasses.replace(self, source=source, size=view.image_size, view=resizing)

    def name(self, index: int) -> str:
        paths = getattr(self.source, "paths", None)
        return str(index) if paths is None else os.fsdecode(paths[self.members[index]])

    @property
    def originals(self) -> np.ndarray:
        listing = getattr(self.source, "listing", None)
        return self.ids if listing is None else listing.originals[self.members]

    @property
    def groups(self) -> np.ndarray:
        listing = getattr(self.source, "listing", None)
        return self.ids if listing is None else listing.groups[self.members]

    def label(self, index: int) -> Label:
        member = int(self.members[index])
        return self.source.label(member) if self.answers is None else self.answers[member].tolist()

    def label_bytes(self) -> bytes:
        return self.source.label_bytes(self.members)

    def with_answers(self, answers: Tensor) -> "StreamSplit":
        by_source = np.zeros((len(self.source), *answers.shape[1:]), np.int64)
        by_source[self.members] = answers.cpu().numpy()
        return dataclasses.replace(self, answers=by_source, metric="agreement")

    def read(self, batches: Sequence[Tensor], draw: ViewSampling | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        reader = _BatchReader(self.source, self.members, draw, self.answers)
        positions, lost = [batch.numpy() for batch in batches], dict[str, str]()
        for images, labels, failures in read_in_workers(reader, positions, self.workers, self.device):
            self.unreadable.add(failures)
            lost |= failures
            refuse_unreadable(list(lost), len(self))
            if images is not None:
                images = images.to(self.device, non_blocking=True)
                yield images.permute(0, 3, 1, 2), labels.to(self.device, non_blocking=True)
            elif draw:
                raise UserError("none of the training pictures could be read; check the files")
