"""Batches of pictures with faces. Order and augmentation depend on the seed and the step alone."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data import (
    BatchSpec,
    Unreadable,
    UnreadableError,
    calibration_order,
    check_epoch_length,
    fit_batch_size,
    open_picture,
    packed,
    read_in_workers,
    refuse_unreadable,
    shuffled,
    to_float,
)
from ..utils import JsonObject, SavedState, UserError, derive_seed
from .augment import coloured, cropped
from .labels import LabelledPicture


@dataclass(frozen=True)
class Faces:
    """All faces of a batch, with no padding: one picture of thousands costs the others nothing."""

    rows: Tensor  # [face, 15]: corners and five points in pixels, then 1, or -1 if it has no points
    owners: Tensor  # each row's picture
    counts: list[int]  # per picture
    whole: "Faces | None" = None  # the batch that this is a part of

    @staticmethod
    def of(pictures: Sequence[Tensor], device: torch.device | str = "cpu") -> "Faces":
        """Join each picture's rows of faces, on the device."""
        counts = [len(faces) for faces in pictures]
        owners = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
        pin = Tensor.pin_memory if torch.device(device).type == "cuda" else Tensor.contiguous  # or the copy would wait
        rows, owners = (pin(tensor).to(device, non_blocking=True) for tensor in (torch.cat(list(pictures)), owners))
        return Faces(rows, owners, counts)

    def __getitem__(self, pictures: slice) -> "Faces":
        first, last, _ = pictures.indices(len(self.counts))
        if last - first == len(self.counts):
            return self
        rows = slice(sum(self.counts[:first]), sum(self.counts[:last]))
        return Faces(self.rows[rows], self.owners[rows] - first, self.counts[pictures], self)


@dataclass
class _Reader:
    """An item is a whole batch. The next readable picture stands in for one that is not."""

    pictures: Sequence[LabelledPicture]
    size: int
    seed: int
    plain: bool

    def __getitem__(self, indices: list[int]) -> tuple[object, dict[str, str]]:
        views, failures = [], {}
        for first in indices:
            for index in ((first + offset) % len(self.pictures) for offset in range(len(self.pictures))):
                picture, seed = self.pictures[index], derive_seed(self.seed, first)
                try:
                    views.append(cropped(open_picture(picture.path), picture.faces, self.size, seed, self.plain))
                    break
                except UnreadableError as error:
                    failures[error.args[0]] = error.args[1]
            else:
                return None, failures
        pixels, faces, colourings = zip(*views, strict=True)
        return (np.stack(pixels), faces, torch.tensor(colourings, dtype=torch.float32)), failures


@dataclass
class FaceData:
    """The training and validation pictures of a detector."""

    train: Sequence[LabelledPicture]
    val: Sequence[LabelledPicture]
    size: int
    device: torch.device
    workers: int = 0
    unreadable: Unreadable = field(default_factory=Unreadable)
    split: dict[str, Any] = field(default_factory=dict)  # how it was split and what is `seen`, for a model's card
    seen_val: Sequence[LabelledPicture] = ()  # held out, but the starting model has learnt from them

    def read(self, batches: list[list[int]], seed: int, plain: bool = False) -> Iterator[tuple[Tensor, Faces]]:
        """Yield the training crops and faces of each batch of indices. `plain` only crops."""
        reader = _Reader(self.train, self.size, seed, plain)
        for views, failures in read_in_workers(reader, batches, self.workers, self.device):
            self.unreadable.add(failures)
            refuse_unreadable(list(self.unreadable.reasons), len(self.train))
            if views is None:
                raise UserError("none of the training pictures could be read; check the files")
            pixels, faces, colourings = views
            pixels = pixels.to(self.device, non_blocking=True).permute(0, 3, 1, 2)
            if not plain:
                pixels = coloured(pixels, colourings.to(self.device, non_blocking=True))
            yield to_float(pixels), Faces.of(faces, self.device)

    def calibration(
        self, images: int, batch_size: int = 8, seed: int = 0, skip: int = 0, is_packed: bool = False
    ) -> list[Tensor]:
        """Return fixed crops of training pictures in batches, the same on all ranks."""
        chosen = calibration_order(len(self.train), seed)[skip:][:images]
        batches = self.read([part.tolist() for part in chosen.split(batch_size)], 0, plain=True)
        return [packed(pixels) if is_packed else pixels for pixels, _ in batches]

    def summary(self) -> JsonObject:
        """Return the size and a digest of each split: the content of a run's data.json."""

        def of(pictures: Sequence[LabelledPicture]) -> JsonObject:
            content = b"".join(repr(picture.id).encode() + picture.faces.tobytes() for picture in pictures)
            return {"images": len(pictures), "content": hashlib.sha256(content).hexdigest()[:16]}

        return {"classes": ["face"], "train": of(self.train), "val": of(self.val or self.seen_val)}

    def unused_flags(self) -> dict[str, str]:
        """Return the flags that these data leave with nothing to do: none."""
        return {}

    def describe(self) -> str:
        """Write the numbers of pictures and faces as one line."""
        faces, held_out = sum(len(picture.faces) for picture in self.train), len(self.val or self.seen_val)
        return f"{len(self.train)} training pictures with {faces} faces, at {self.size} px; {held_out} held out"


class FaceBatches:
    """A detector's training batches. Every batch is full: an epoch's last is filled up from its first."""

    def __init__(self, data: FaceData, spec: BatchSpec) -> None:
        self.data, self.spec, self.batch_size = data, spec, fit_batch_size(spec, len(data.train))

    def __len__(self) -> int:
        return math.ceil(len(self.data.train) / self.batch_size)

    def epoch(self, epoch: int, start: int = 0) -> Iterator[tuple[Tensor, Faces]]:
        mine = shuffled(len(self.data.train), self.batch_size, self.spec.seed, epoch)[start:]
        return self.data.read(mine.tolist(), derive_seed(self.spec.seed, "view", epoch))

    def state_dict(self) -> SavedState:
        return {"steps_per_epoch": len(self)}

    def load_state_dict(self, state: SavedState) -> None:
        check_epoch_length(state["steps_per_epoch"], len(self))
