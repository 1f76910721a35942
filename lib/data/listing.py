"""Where the pictures of a split lie, in files of their own or inside shards, and reading them."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from .pictures import open_picture
from .splits import UNREADABLE, Label, UnreadableError, ViewSampling
from .views import View

WHOLE_FILE = -1  # as a picture's `size`


@dataclass(frozen=True)
class Listing:
    """Arrays with an entry for each picture. Lists would take four times the memory, and more in each forked worker."""

    paths: np.ndarray  # as bytes: the class folder or the shard, a slash, and the picture's name in it
    name_starts: np.ndarray  # in the path
    labels: np.ndarray  # a class each, or a row of 0 and 1 where a picture may have several labels
    spans: np.ndarray  # the picture's offset and size in its shard
    ids: np.ndarray  # of content.py, once the pictures have been read
    group_names: np.ndarray  # as bytes: the picture's patient or clip, or nothing
    originals: np.ndarray  # a number that its copies share, also the resized and re-encoded ones
    groups: np.ndarray  # a number that all pictures share which must stay on one side of a split

    @staticmethod
    def of(holder: str | Path, names: Sequence[str], labels: ArrayLike, spans: Sequence = ()) -> "Listing":
        """List the pictures of one folder, or with their `spans` those of one shard."""
        prefix = os.fsencode(os.path.join(holder, ""))
        paths = np.array([prefix + os.fsencode(name) for name in names], bytes)
        places = np.array(spans or [(0, WHOLE_FILE)] * len(names), np.int64).reshape(-1, 2)
        labels = labels if np.ndim(labels) > 1 else np.array(labels, np.int64)
        starts, ids = np.full(len(names), len(prefix), np.int16), np.full(len(names), UNREADABLE, np.int64)
        return Listing(paths, starts, np.asarray(labels), places, ids, np.zeros(len(names), "S1"), ids, ids)

    @staticmethod
    def joined(parts: Sequence["Listing"]) -> "Listing":
        """Return these listings, one after the other."""
        columns = (vars(part).values() for part in parts or [Listing.of(os.curdir, [], [])])
        return Listing(*map(np.concatenate, zip(*columns, strict=True)))

    def __len__(self) -> int:
        return len(self.paths)

    def part(self, places: np.ndarray) -> "Listing":
        """Return the pictures at these places."""
        return Listing(*(column[places] for column in vars(self).values()))

    def sorted_part(self, chosen: np.ndarray) -> "Listing":
        """Return the pictures that a mask chooses, in the order of their paths."""
        return self.part(np.flatnonzero(chosen)[self.paths[chosen].argsort(kind="stable")])

    def names(self) -> list[str]:
        """Return each picture's path below its class folder, or in its shard."""
        pairs = zip(self.paths, self.name_starts, strict=True)
        return [os.fsdecode(path[start:]).replace(os.sep, "/") for path, start in pairs]

    def files(self) -> Iterator[bytes]:
        """Yield the path of each picture's own file, or of its shard."""
        for path, start, size in zip(self.paths, self.name_starts.tolist(), self.spans[:, 1].tolist(), strict=True):
            yield bytes(path) if size == WHOLE_FILE else path[: start - 1]

    def content(self, index: int) -> bytes:
        """Return a picture's bytes. Raises UnreadableError."""
        path, (offset, size) = bytes(self.paths[index]), self.spans[index]
        try:
            with open(path if size == WHOLE_FILE else path[: self.name_starts[index] - 1], "rb") as file:
                file.seek(offset)
                return file.read(size)
        except OSError as error:
            raise UnreadableError(os.fsdecode(path), error.strerror) from None


class FolderSource:
    """The pictures of one split of an image folder, with their `labels` in the order of the model's classes."""

    def __init__(self, listing: Listing, labels: np.ndarray, view: View) -> None:
        self.listing, self.labels, self.view = listing, labels, view
        self.paths, self.ids = listing.paths, listing.ids

    def __len__(self) -> int:
        return len(self.labels)

    def label(self, index: int) -> Label:
        return self.labels[index].tolist()

    def label_bytes(self, indices: np.ndarray) -> bytes:
        return self.labels[indices].tobytes()

    def load(self, index: int, draw: ViewSampling | None) -> tuple[Tensor, Label]:
        picture = open_picture(os.fsdecode(self.paths[index]), self.listing.content(index))
        if draw is None or draw.min_area is None:
            return self.view.of_picture(picture), self.label(index)
        return self.view.random_crop(picture, draw.seed, draw.min_area), self.label(index)
