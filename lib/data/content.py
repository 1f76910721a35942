"""A picture's id, which is a digest of its file's content. Renaming or copying a file keeps its id.

A large folder is read once. Its ids are then cached under each file's path, size and times.
"""

import hashlib
import io
import os
import time
import zipfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..utils import Progress, atomic
from .listing import Listing
from .pictures import is_known_format
from .splits import UNREADABLE, UnreadableError
from .workers import read_in_workers

ID_BYTES = 5  # among 1.28 million training pictures, another picture finds its id by chance once in a million
FILES_AT_A_TIME = 1024
SECONDS_WORTH_CACHING = 0.5


def id_of(content: bytes) -> int:
    """Return the id of these bytes."""
    return int.from_bytes(hashlib.sha256(content).digest()[:ID_BYTES], "big")


@dataclass
class _IdReader:
    """The data set that a worker sees: an item is the ids of some of the listing's pictures."""

    listing: Listing

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        ids = np.full(len(indices), UNREADABLE, np.int64)
        for place, index in enumerate(indices):
            with suppress(UnreadableError):
                content = self.listing.content(index)
                if is_known_format(io.BytesIO(content)):
                    ids[place] = id_of(content)
        return ids


def _cache_keys(listing: Listing) -> np.ndarray:
    """A number for each picture that changes whenever its file does."""
    keys = np.zeros(len(listing), np.int64)
    for index, file in enumerate(listing.files()):
        with suppress(OSError):
            status = os.stat(file)
            keys[index] = hash(
                (zlib.crc32(file), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            )
    return keys + listing.spans[:, 0]  # a shard's pictures differ by their offsets


def cache_file(listing: Listing, kind: str) -> Path:
    """Return where one kind of fact about a listing's pictures is cached."""
    folder = os.path.commonpath([os.path.abspath(bytes(listing.paths[place])) for place in (0, -1)])
    return Path(torch.hub.get_dir(), "netcarve-pictures", f"{id_of(os.fsencode(folder)):x}-{kind}.npz")


def read_cache(file: Path) -> dict[str, np.ndarray]:
    """Return a cache's arrays, or none if it is missing or damaged."""
    with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), np.load(file) as arrays:
        return dict(arrays)
    return {}


def write_cache(file: Path, began: float, **arrays: Any) -> None:
    """Keep arrays whose making `began` long enough ago, by `time.perf_counter`."""
    if time.perf_counter() - began > SECONDS_WORTH_CACHING:
        with suppress(OSError):  # a read-only home
            file.parent.mkdir(parents=True, exist_ok=True)
            with atomic(file) as content:
                np.savez(content, **arrays)


def fill_in_workers(values: np.ndarray, places: np.ndarray, reader: object, workers: int, purpose: str) -> None:
    """Set `values[places]` to `reader[places]`, a part at a time."""
    parts = [places[first : first + FILES_AT_A_TIME] for first in range(0, len(places), FILES_AT_A_TIME)]
    batches = read_in_workers(reader, parts, workers if len(parts) > 1 else 0, torch.device("cpu"))
    progress = Progress(len(parts), unit="batch")
    for part, found in zip(parts, batches, strict=True):
        values[part] = found.numpy()
        progress.tick(purpose)
    progress.close()


def fill_from_cache(values: np.ndarray, keys: np.ndarray, cache: dict[str, np.ndarray]) -> np.ndarray:
    """Set those `values` whose keys a cache has, and return the places of the others."""
    if not cache:
        return np.arange(len(keys))
    order = cache["keys"].argsort()
    places = order[np.searchsorted(cache["keys"], keys, sorter=order).clip(max=len(order) - 1)]
    is_known = cache["keys"][places] == keys
    values[is_known] = cache["values"][places[is_known]]
    return np.flatnonzero(~is_known)


def picture_ids(listing: Listing, workers: int = 0) -> np.ndarray:
    """Return the id of each picture, or UNREADABLE for a file that is in no known format."""
    ids = np.full(len(listing), UNREADABLE, np.int64)
    if not listing:
        return ids
    file, keys = cache_file(listing, "ids"), _cache_keys(listing)
    fill_from_cache(ids, keys, read_cache(file))
    began = time.perf_counter()
    fill_in_workers(ids, np.flatnonzero(ids == UNREADABLE), _IdReader(listing), workers, "reading each picture once")
    write_cache(file, began, keys=keys, values=ids)
    return ids


def file_ids(paths: Sequence[str | Path], workers: int = 0) -> np.ndarray:
    """Return the `picture_ids` of these files."""
    return picture_ids(Listing.of("", [str(path) for path in paths], [0] * len(paths)), workers)
