"""Finding the pictures that are resized or re-encoded copies of each other, in time proportional to their number.

Each picture is shrunk to a grey thumbnail. The thumbnails are sorted by a random-hyperplane hash (Charikar 2002), and
only neighbours in that order are correlated. A match is then confirmed at a larger size, in colour.

Only pictures with the same label are compared: a flawed part can look just like a sound one.
"""

import io
import time
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ..utils import generator, log
from .content import cache_file, fill_from_cache, fill_in_workers, id_of, read_cache, write_cache
from .listing import Listing
from .pictures import open_header, open_picture
from .splits import UNREADABLE, UnreadableError

THUMBNAIL_SIDE, LEAST_CORRELATION = 16, 0.99  # of a match that is worth confirming
ORDERS, HASH_BITS, NEIGHBOURS = 8, 32, 128  # in each of the orders, every run of so many thumbnails is correlated
THUMBNAILS_AT_A_TIME = 256 * NEIGHBOURS
CONFIRMING_SIDE = 48
MOST_MEAN_DIFFERENCE, MOST_LOCAL_DIFFERENCE = 0.08, 0.35  # of two copies, in standard deviations of their pixels
# So many "copies" of one size, which make up this share of a class, are more likely photos from a fixed camera.
FEWEST_LOOKALIKES, LOOKALIKE_SHARE, FEWEST_ORIGINALS = 9, 1 / 3, 10
DIFFERENT, RESIZED, SAME_SIZE = range(3)


def joined(count: int, pairs: np.ndarray) -> np.ndarray:
    """Return a number for each of so many things, which is shared by those that `pairs` connect."""
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(pairs), bool), (pairs[:, 0], pairs[:, 1])), shape=(count, count))
    return csgraph.connected_components(graph, directed=False)[1].astype(np.int64)


def pairs_of_equals(keys: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Return pairs of the `places` that connect all whose keys are equal. There is a key for each place."""
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.stack([places, places[firsts[inverse]]], 1)


@dataclass
class _ThumbnailReader:
    """An item is the thumbnails of some of the listing's pictures. That of an unreadable picture is black."""

    listing: Listing

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        thumbnails = np.zeros((len(indices), THUMBNAIL_SIDE**2), np.uint8)
        for place, index in enumerate(indices):
            with suppress(UnreadableError):
                grey = open_picture("", self.listing.content(index), 4 * THUMBNAIL_SIDE).convert("L")
                thumbnail = grey.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR)
                thumbnails[place] = np.asarray(thumbnail).ravel()
        return thumbnails


def _thumbnails(listing: Listing, workers: int) -> Tensor:
    thumbnails, file = np.zeros((len(listing), THUMBNAIL_SIDE**2), np.uint8), cache_file(listing, "thumbnails")
    missing = fill_from_cache(thumbnails, listing.ids, read_cache(file))
    began = time.perf_counter()
    fill_in_workers(thumbnails, missing, _ThumbnailReader(listing), workers, "shrinking each picture, to find copies")
    write_cache(file, began, keys=listing.ids, values=thumbnails)
    return torch.from_numpy(thumbnails)


def _unit_vectors(thumbnails: Tensor) -> Tensor:
    """The product of two of them is their correlation. A thumbnail of one colour correlates with none."""
    pixels = thumbnails.float()
    return F.normalize(pixels - pixels.mean(-1, keepdim=True), dim=-1)


def _hashes(thumbnails: Tensor) -> Tensor:
    """[pictures, ORDERS]. The hyperplanes pass through the mean thumbnail, since all pictures of a set are alike."""
    planes = torch.randn(THUMBNAIL_SIDE**2, ORDERS * HASH_BITS, generator=generator("copies"))
    centre = _unit_vectors(thumbnails[:: 1 + len(thumbnails) // THUMBNAILS_AT_A_TIME]).mean(0)
    signs = (((_unit_vectors(part) - centre) @ planes > 0).numpy() for part in thumbnails.split(THUMBNAILS_AT_A_TIME))
    return torch.from_numpy(np.concatenate([np.packbits(part, axis=1).view(">u4").astype(np.int64) for part in signs]))


def _likely_pairs(thumbnails: Tensor, labels: Tensor) -> np.ndarray:
    """Pair each picture with the earlier one of its label that it correlates with best, if that is well enough."""
    count = len(thumbnails)
    best, partners = torch.full((count,), LEAST_CORRELATION), torch.full((count,), -1)
    for number, hashes in enumerate(_hashes(thumbnails).unbind(1)):
        order = (labels << HASH_BITS | hashes).argsort(stable=True)
        shift = number * NEIGHBOURS // ORDERS  # so that the runs end elsewhere in each order
        order = torch.cat([order[:1].repeat(shift), order, order[-1:].repeat(-(count + shift) % NEIGHBOURS)])
        for part in order.split(THUMBNAILS_AT_A_TIME):
            runs = part.view(-1, NEIGHBOURS)
            vectors, run_labels = _unit_vectors(thumbnails[runs]), labels[runs]
            may_pair = (runs[:, :, None] > runs[:, None]) & (run_labels[:, :, None] == run_labels[:, None])
            correlations, columns = (vectors @ vectors.mT).mul_(may_pair).max(2)
            is_better = correlations > best[runs]
            best[runs[is_better]] = correlations[is_better]
            partners[runs[is_better]] = runs.gather(1, columns)[is_better]
    paired = (partners >= 0).nonzero()[:, 0]
    return torch.stack([paired, partners[paired]], 1).numpy()


def _compare(first: bytes, second: bytes) -> int:
    """Both are shrunk to half the smaller one's size or less, where little is left of an encoder's noise."""
    pictures = [open_picture("", content, 4 * CONFIRMING_SIDE) for content in (first, second)]
    side = min(CONFIRMING_SIDE, max(THUMBNAIL_SIDE, min(*pictures[0].size, *pictures[1].size) // 2))
    ours, theirs = (np.asarray(x.resize((side, side), Image.Resampling.BILINEAR), np.float32) for x in pictures)
    differences = np.sqrt(np.square(ours - theirs).mean(2)) / max(1.0, float(np.sqrt(ours.var((0, 1)).mean())))
    if differences.mean() > MOST_MEAN_DIFFERENCE or differences.max() > MOST_LOCAL_DIFFERENCE:
        return DIFFERENT
    return SAME_SIZE if open_header(io.BytesIO(first)).size == open_header(io.BytesIO(second)).size else RESIZED


@dataclass
class _PairReader:
    """An item is what `_compare` finds of some of the pairs."""

    listing: Listing
    pairs: np.ndarray

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        findings = np.full(len(indices), DIFFERENT)
        for place, pair in enumerate(self.pairs[indices]):
            with suppress(UnreadableError):
                findings[place] = _compare(*map(self.listing.content, pair))
        return findings


def _confirmed_pairs(listing: Listing, labels: np.ndarray, workers: int) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of copies, and whether each pair has one size."""
    file, key = cache_file(listing, "copies"), id_of(listing.ids.tobytes() + labels.tobytes())
    cache = read_cache(file)
    if cache.get("key") == key:
        return cache["pairs"], cache["same_size"]
    began = time.perf_counter()
    pairs = _likely_pairs(_thumbnails(listing, workers), torch.from_numpy(labels))
    findings = np.full(len(pairs), DIFFERENT)
    fill_in_workers(findings, np.arange(len(pairs)), _PairReader(listing, pairs), workers, "confirming copies")
    pairs, same_size = pairs[findings != DIFFERENT], findings[findings != DIFFERENT] == SAME_SIZE
    write_cache(file, began, key=key, pairs=pairs, same_size=same_size)
    return pairs, same_size


def _are_lookalikes(pairs: np.ndarray, labels: np.ndarray, is_training: np.ndarray) -> np.ndarray:
    """Which pictures these pairs join into so large a part of a class that it could no longer be split or scored."""
    sets = joined(len(labels), pairs)
    sizes, class_sizes = np.bincount(sets)[sets], np.bincount(labels)[labels]
    originals = np.bincount(labels, 1 / sizes)[labels]
    fills_training = np.bincount(sets, is_training)[sets] > LOOKALIKE_SHARE * np.bincount(labels, is_training)[labels]
    fills_class = (sizes > LOOKALIKE_SHARE * class_sizes) & (originals < FEWEST_ORIGINALS)
    return (sizes >= FEWEST_LOOKALIKES) & (fills_training | fills_class)


def copy_pairs(listing: Listing, is_training: np.ndarray, workers: int) -> np.ndarray:
    """Return pairs of places that connect each picture with its copies, whether exact or not."""
    readable = np.flatnonzero(listing.ids != UNREADABLE)
    exact = pairs_of_equals(listing.ids[readable], readable)
    distinct = exact[exact[:, 0] == exact[:, 1], 0]
    if len(distinct) < 2:
        return exact
    labels = np.unique(listing.labels[distinct], axis=0 if listing.labels.ndim > 1 else None, return_inverse=True)[1]
    pairs, same_size = _confirmed_pairs(listing.part(distinct), labels.ravel(), workers)
    is_lookalike = _are_lookalikes(pairs[same_size], labels.ravel(), is_training[distinct])
    if is_lookalike.any():
        log(f"{is_lookalike.sum()} pictures look alike, as from a fixed camera; so many are not taken for copies")
    return np.concatenate([exact, distinct[pairs[~is_lookalike[pairs].any(1)]]])
