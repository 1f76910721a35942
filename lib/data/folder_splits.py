"""From a folder of pictures or of shards to the listings of its training, validation and test pictures."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from .. import distributed
from ..utils import UserError, format_list, log, warn
from .content import picture_ids
from .dataset import DataSpec
from .folders import data_folders, list_classes, list_unlabelled, scan, split_folders
from .holdout import hold_out_by_name, hold_out_of_each_class
from .listing import Listing
from .seen import first_copies
from .shards import find_shards, scan_shards
from .splits import UNREADABLE, refuse_unreadable


@dataclass
class FolderSplits:
    """A folder's classes (none if it is unlabelled), the listing of each split, and the fractions held out for them."""

    classes: list[str]
    listings: dict[str, Listing]
    fractions: dict[str, float]


def workers_of(spec: DataSpec) -> int:
    """Return how many processes read pictures."""
    return min(8, distributed.cores_per_process()) if spec.workers is None else spec.workers


def _refuse_copied_classes(ids: np.ndarray, labels: np.ndarray, classes: list[str]) -> None:
    """A folder such as `all` or `cat - Copy` is no class: most of its pictures have another label too."""
    pairs = pd.DataFrame({"id": ids, "label": labels}).drop_duplicates()
    shared = pairs.duplicated("id", keep=False).groupby(pairs["label"]).mean()
    if copied := [classes[label] for label in shared.index[shared > 0.5]]:
        raise UserError(f"most pictures of {format_list(copied)} are in another class too; remove the folder of copies")


def _with_ids(listing: Listing, classes: list[str], spec: DataSpec) -> Listing:
    """Also refuses unreadable pictures, if they are more than a stray one, or most of a class."""
    ids = picture_ids(listing, workers_of(spec))
    is_lost = ids == UNREADABLE
    refuse_unreadable([*map(os.fsdecode, listing.paths[is_lost])], len(listing))
    for label in np.unique(listing.labels[is_lost]) if classes else ():
        in_class = listing.labels == label
        if is_lost[in_class].mean() > 0.5:
            paths = format_list(map(os.fsdecode, listing.paths[in_class & is_lost]), 3)
            raise UserError(f"most pictures of the class {classes[label]} cannot be read: {paths}; mend or remove them")
    _refuse_copied_classes(ids[~is_lost], listing.labels[~is_lost], classes)
    return replace(listing, ids=ids)


def _scan(spec: DataSpec) -> tuple[list[str], dict[str, Listing]]:
    root, may_be_unlabelled = Path(spec.dataset), spec.accept_unlabelled and spec.classes
    if may_be_unlabelled and (unlabelled := list_unlabelled(root)):
        return [], {"train": unlabelled}
    if not (shards := find_shards(root)):
        return scan(root)
    if "train" not in shards:
        raise UserError(f"{root} has no training shards; put them in train/, or `train` in their names")
    names, listings = scan_shards(root, {"train": shards["train"]} | shards, workers_of(spec), spec.classes)
    if len(names) == 1 or not (names or may_be_unlabelled):
        raise UserError(
            f"the shards of {root} need at least two classes; they have {format_list(names) or 'no labels'}"
        )
    return names, listings


def split_folder(spec: DataSpec) -> FolderSplits:
    """List the folder `spec.dataset` and hold out the splits that it lacks. The rule `order` leaves `val` to others."""
    (classes, listings), fractions = _scan(spec), {}
    listings = {split: _with_ids(listing, classes, spec) for split, listing in listings.items()}
    if "test" not in listings and "val" in listings:
        listings["test"] = listings.pop("val")

    def move(held: np.ndarray, split: str) -> None:
        listings["train"], listings[split] = map(listings["train"].sorted_part, (~held, held))

    def by_name(fraction: float, purpose: str) -> tuple[np.ndarray, float]:
        names = listings["train"].names()
        if spec.split_rule == "content":
            names = first_copies(listings["train"].ids, names)
        return hold_out_by_name(names, fraction, spec.split_seed, purpose)

    if "test" not in listings:
        if spec.split_rule == "order":
            labels, fractions["test_fraction"] = listings["train"].labels.tolist(), spec.test_fraction
            held = hold_out_of_each_class(labels, spec.test_fraction, spec.split_seed)
        else:
            held, fractions["test_fraction"] = by_name(spec.test_fraction, "test")
        if not held.any() or not spec.test_fraction:
            advice = "add pictures or val/, or raise --test-fraction"
            raise UserError(f"{spec.dataset} leaves no pictures to test on; {advice}")
        move(held, "test")
        log(f"{spec.dataset} has no test split, so {held.sum()} of its {len(held)} pictures are held out for testing")
    if "val" not in listings and spec.val_fraction and spec.split_rule != "order":
        held, fractions["val_fraction"] = by_name(spec.val_fraction, "validation")
        move(held, "val")
    if bare := sorted({*range(len(classes))} - {*listings["train"].labels.tolist()}):
        warn(f"these classes have no pictures left to train on: {format_list(classes[n] for n in bare)}")
    if untested := sorted({*range(len(classes))} - {*listings["test"].labels.tolist()}):
        warn(f"the accuracy says nothing of classes with no test picture: {format_list(classes[n] for n in untested)}")
    return FolderSplits(classes, listings, fractions)


def list_test_folder(spec: DataSpec) -> FolderSplits:
    """List every picture of the folder of classes `spec.dataset` as a test picture."""
    root = Path(spec.dataset)
    if not root.is_dir():
        raise UserError(f"{root} is no folder; give one that has a folder of pictures for each class")
    if len(shards := find_shards(root)) > 1:
        raise UserError(f"{root} has the shards of several splits; give it as --dataset, with --epochs 0")
    if shards:
        classes, listings = scan_shards(root, shards, workers_of(spec), spec.classes)
        listing = listings.popitem()[1]
    elif splits := split_folders(root):
        raise UserError(f"{root} has splits; give one of them, such as {splits.get('test', [*splits.values()][-1])}")
    else:
        folders = data_folders(root)
        classes, listing = [*folders], list_classes(folders, [*folders], every_class=True)
    if not classes:
        raise UserError(f"{root} needs a folder of pictures for each class; --predict takes pictures with no class")
    return FolderSplits(classes, {"test": _with_ids(listing, classes, spec)}, {})
