"""From a folder of pictures or of shards, or a table, to the listings of its training, validation and test pictures."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .. import distributed
from ..utils import UserError, format_list, log, warn
from .content import picture_ids
from .dataset import DataSpec
from .folders import data_folders, list_classes, list_unlabelled, scan, split_folders
from .groups import refuse_masks, with_groups, with_subfolder_groups
from .holdout import hold_out_by_name, hold_out_of_each_class
from .listing import Listing
from .seen import first_copies, is_among, listed_ids
from .shards import find_shards, scan_shards
from .splits import UNREADABLE, refuse_unreadable, unreadable_advice
from .tables import groups_in_table, is_table, read_labels


@dataclass
class FolderSplits:
    """A folder's classes (none if it is unlabelled), the listing of each split, and the fractions held out for them."""

    classes: list[str]
    listings: dict[str, Listing]
    fractions: dict[str, float] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # that a model remembers: a table's `columns`, or `group_by`
    left_out: dict[str, int] = field(default_factory=dict)  # a table's unusable rows, by their keys in result.json
    has_class_folders: bool = False


def workers_of(spec: DataSpec) -> int:
    """Return how many processes read pictures."""
    return min(8, distributed.cores_per_process()) if spec.workers is None else spec.workers


def _refuse_copied_classes(ids: np.ndarray, labels: np.ndarray, classes: list[str]) -> None:
    """A folder such as `all` or `cat - Copy` is no class: most of its pictures have another label too."""
    pairs = pd.DataFrame({"id": ids, "label": labels}).drop_duplicates()
    shared = pairs.duplicated("id", keep=False).groupby(pairs["label"]).mean()
    copied = [classes[label] for label in shared.index[shared > 0.5]]
    if copied:
        raise UserError(f"most pictures of {format_list(copied)} are in another class too; remove the folder of copies")


def _with_ids(listing: Listing, classes: list[str], spec: DataSpec) -> Listing:
    """Also refuses unreadable pictures, if they are more than a stray one, or most of a class."""
    ids = picture_ids(listing, workers_of(spec))
    is_lost = ids == UNREADABLE
    refuse_unreadable([*map(os.fsdecode, listing.paths[is_lost])], len(listing))
    if listing.labels.ndim > 1:
        return replace(listing, ids=ids, originals=ids, groups=ids)
    for label in np.unique(listing.labels[is_lost]) if classes else ():
        in_class = listing.labels == label
        if is_lost[in_class].mean() > 0.5:
            paths = [*map(os.fsdecode, listing.paths[in_class & is_lost])]
            problem = f"most pictures of the class {classes[label]} cannot be read: {format_list(paths, 3)}"
            raise UserError(f"{problem}; {unreadable_advice(paths)}")
    _refuse_copied_classes(ids[~is_lost], listing.labels[~is_lost], classes)
    return replace(listing, ids=ids, originals=ids, groups=ids)


def _table(spec: DataSpec) -> FolderSplits | None:
    table = read_labels(spec.dataset, spec.columns, spec.earlier, spec.multilabel, spec.group_by)
    if table is None:
        return None
    return FolderSplits(table.classes, table.listings, {}, {"columns": table.columns}, table.left_out)


def _scan(spec: DataSpec) -> FolderSplits:
    root, may_be_unlabelled = Path(spec.dataset), spec.accept_unlabelled and spec.classes
    shards = find_shards(root)
    if not shards and (table := _table(spec)):
        return table
    if may_be_unlabelled and (unlabelled := list_unlabelled(root)):
        return FolderSplits([], {"train": unlabelled})
    if not shards:
        return FolderSplits(*scan(root, subfolders_are_explained=spec.group_by is not None), has_class_folders=True)
    if "train" not in shards:
        raise UserError(f"{root} has no training shards; put them in train/, or `train` in their names")
    names, listings = scan_shards(root, {"train": shards["train"]} | shards, workers_of(spec), spec.classes)
    if len(names) == 1 or not (names or may_be_unlabelled):
        raise UserError(
            f"the shards of {root} need at least two classes; they have {format_list(names) or 'no labels'}"
        )
    return FolderSplits(names, listings)


def _group_by(spec: DataSpec, ids: np.ndarray) -> str | None:
    """The flag's value, or else the one under which a starting model has learnt from these very pictures."""
    records = (record for record in spec.earlier if "group_by" in record and is_among(ids, listed_ids([record])).any())
    return spec.group_by or next((record["group_by"] for record in records), None)


def _with_copies_and_groups(found: FolderSplits, spec: DataSpec, is_split: bool) -> FolderSplits:
    """Read each picture, and find those that belong together. If `is_split`, some of `train` will be held out."""
    listings = {split: _with_ids(listing, found.classes, spec) for split, listing in found.listings.items()}
    if not spec.find_groups:
        return replace(found, listings=listings)
    settings, by_path = found.settings, {}
    if found.has_class_folders:
        by_path = groups_in_table(spec.dataset, spec.columns)
        group_by = _group_by(spec, next(iter(listings.values())).ids)
        settings = {"group_by": group_by} if group_by else {}
        for split, listing in listings.items():
            refuse_masks(listing)
            if by_path:
                names = np.array([by_path.get(path, b"") for path in listing.paths.tolist()], bytes)
                listings[split] = replace(listing, group_names=names)
            else:
                listings[split] = with_subfolder_groups(listing, group_by, is_split and split == "train")
    names_are_global = bool(by_path) or not found.has_class_folders
    return replace(found, listings=with_groups(listings, names_are_global, workers_of(spec)), settings=settings)


def _labels_in(listing: Listing) -> set[int]:
    labels = listing.labels
    return set((np.unique(labels) if labels.ndim == 1 else np.flatnonzero(labels.any(0))).tolist())


def split_folder(spec: DataSpec) -> FolderSplits:
    """List the folder `spec.dataset` and hold out the splits that it lacks. The rule `order` leaves `val` to others."""
    found = _scan(spec)
    if "train" not in found.listings:
        raise UserError(f"{spec.dataset} labels no training pictures; to score a model on it, give it to --evaluate")
    is_split = len(found.listings) == 1 or (len(found.listings) == 2 and bool(spec.val_fraction))
    found = _with_copies_and_groups(found, spec, is_split)
    classes, listings, fractions = found.classes, found.listings, found.fractions
    if "test" not in listings and "val" in listings:
        listings["test"] = listings.pop("val")

    def move(held: np.ndarray, split: str) -> None:
        listings["train"], listings[split] = map(listings["train"].sorted_part, (~held, held))

    def by_name(fraction: float, purpose: str) -> tuple[np.ndarray, float]:
        train = listings["train"]
        names = train.names()
        if spec.split_rule == "content":
            for place in np.flatnonzero(train.group_names != b""):
                names[place] = f"{os.fsdecode(train.group_names[place])}.group"  # a name's extension does not count
            names = first_copies(train.groups, names)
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
    bare = sorted({*range(len(classes))} - _labels_in(listings["train"]))
    if bare:
        warn(f"these classes have no pictures left to train on: {format_list(classes[n] for n in bare)}")
    untested = sorted({*range(len(classes))} - _labels_in(listings["test"]))
    if untested:
        warn(f"the accuracy says nothing of classes with no test picture: {format_list(classes[n] for n in untested)}")
    return found


def _scan_test(spec: DataSpec) -> FolderSplits:
    root = Path(spec.dataset)
    if not (root.is_dir() or is_table(root)):
        raise UserError(f"{root} is no folder; give one that has a folder of pictures for each class, or a table")
    shards = find_shards(root)
    if len(shards) > 1:
        raise UserError(f"{root} has the shards of several splits; give it as --dataset, with --epochs 0")
    if shards:
        return FolderSplits(*scan_shards(root, shards, workers_of(spec), spec.classes))
    table = _table(spec)
    if table:
        if len(table.listings) > 1:
            raise UserError(f"{root} has several splits; give the table of one, or --dataset with --epochs 0")
        return table
    splits = split_folders(root)
    if splits:
        raise UserError(f"{root} has splits; give one of them, such as {splits.get('test', [*splits.values()][-1])}")
    folders = data_folders(root)
    listing = list_classes(folders, [*folders], every_class=True)
    return FolderSplits([*folders], {"test": listing}, has_class_folders=True)


def list_test_folder(spec: DataSpec) -> FolderSplits:
    """List every picture of the folder of classes or the table `spec.dataset` as a test picture."""
    found = _scan_test(spec)
    if not found.classes:
        raise UserError(
            f"{spec.dataset} needs a folder of pictures for each class; --predict takes pictures with no class"
        )
    return _with_copies_and_groups(replace(found, listings={"test": found.listings.popitem()[1]}), spec, False)
