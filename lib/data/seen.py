"""Which pictures a model has learnt from, so that it is never scored on them.

A model's card has its `split`: the settings that split its data, and under `seen` the ids of all pictures that it, the
models before it and its teachers were trained on. Where those cannot be listed, `unlisted` has rules that find them.
"""

import base64
import re
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..utils import UserError, log
from .splits import UNREADABLE

SplitRecord = Mapping[str, Any]  # a card's `split`
FOREIGN = "foreign"  # the `dataset` of a rule for weights from elsewhere, which say nothing of their pictures
# Roboflow's `a_jpg.rf.HASH.jpg`, Windows' `a - Copy (2).jpg` and macOS's `a copy 2.jpg`
COPY_MARK = re.compile(r"((_[A-Za-z]{3,4})?\.rf\.[0-9a-f]+|( - Copy( \(\d+\))?| copy( \d+)?)+)(?=\.\w+$)")
ENOUGH_TO_VALIDATE = 200  # unseen pictures, however many others are seen


def pack_ids(ids: np.ndarray) -> str:
    """Write a set of ids as text: about 4 characters for a file, and 1 bit for an image of a named set."""
    gaps = np.diff(np.unique(ids[ids != UNREADABLE]), prepend=0).astype("<i8")
    return base64.b64encode(zlib.compress(gaps.view(np.uint8).reshape(-1, 8).T.tobytes())).decode()


def unpack_ids(text: str) -> np.ndarray:
    """Undo `pack_ids`."""
    planes = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8).reshape(8, -1)
    return np.ascontiguousarray(planes.T).view("<i8").ravel().cumsum()


def listed_ids(records: Iterable[SplitRecord]) -> np.ndarray:
    """Return the ids that these records list."""
    parts = [np.zeros(0, np.int64)]
    for record in records:
        parts += [unpack_ids(record["seen"])] if "seen" in record else []
        parts += [np.array(rule.get("ids", ()), np.int64) for rule in record.get("unlisted", ())]
    return np.concatenate(parts)


def unlisted_rules(records: Iterable[SplitRecord]) -> list[dict[str, Any]]:
    """Return the rules of these records that have more than a list of ids."""
    return [rule for record in records for rule in record.get("unlisted", ()) if "dataset" in rule]


def is_among(ids: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return which pictures have a copy among the others."""
    return np.isin(ids, others) & (ids != UNREADABLE)


def first_copies(ids: np.ndarray, names: list[str]) -> list[str]:
    """Return for each picture the shortest name that a copy of it has: `a.jpg`, for `a (1).jpg`.

    A name that marks a copy stands for the original's, whatever the file's content.
    """
    names = [COPY_MARK.sub("", name) for name in names]
    _, groups, sizes = np.unique(ids, return_inverse=True, return_counts=True)
    copies = np.flatnonzero((sizes[groups] > 1) & (ids != UNREADABLE)).tolist()
    shortest: dict[int, str] = {}
    for index in sorted(copies, key=lambda index: (len(names[index]), names[index])):
        shortest.setdefault(groups[index], names[index])
    for index in copies:
        names[index] = shortest[groups[index]]
    return names


def unseen_test_pictures(ids: np.ndarray, seen: np.ndarray, may_be_none: bool = False) -> np.ndarray:
    """Return the places of the test pictures that may be scored."""
    places = np.flatnonzero(~is_among(ids, seen))
    if len(ids) and not len(places) and not may_be_none:
        raise UserError(
            f"this run or its starting model may have learnt from all {len(ids)} test pictures, or from copies of "
            "them, or from their patients or clips; test on other pictures"
        )
    if len(places) < len(ids):
        log(f"{len(ids) - len(places)} of the {len(ids)} test pictures have been trained on, and are not scored")
    return places


def unseen_validation_pictures(ids: np.ndarray, seen: np.ndarray) -> np.ndarray | None:
    """Return the places of the validation pictures that may be scored, or None if too few of them are left."""
    places = np.flatnonzero(~is_among(ids, seen))
    if len(places) < min(len(ids) / 2, ENOUGH_TO_VALIDATE):
        log("the starting model has learnt from the validation pictures, so they give no accuracy")
        return None
    if len(places) < len(ids):
        log(f"{len(ids) - len(places)} of the {len(ids)} validation pictures have been trained on, and are left out")
    return places
