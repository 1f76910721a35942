"""From a data set's name, folder or function to its training, validation and test splits."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .. import distributed
from ..utils import UserError, format_list, generator, is_user_code, log, suggest
from .classes import match_classes, unmatched
from .dataset import IMAGENET_MEAN, IMAGENET_STD, Data, DataSpec
from .folder_splits import FolderSplits, list_test_folder, split_folder, workers_of
from .holdout import hold_out
from .listing import FolderSource
from .named import NAMED, load_named, named_ids
from .own import load_own
from .seen import (
    FOREIGN,
    is_among,
    listed_ids,
    pack_ids,
    unlisted_rules,
    unseen_test_pictures,
    unseen_validation_pictures,
)
from .splits import UNREADABLE, MemorySplit, Source, Split, StreamSplit, Unreadable
from .tables import is_table
from .unlisted import trained_on_by_order, trained_on_in_folders
from .views import CROP_FRACTION, View


def dataset_key(dataset: str) -> str:
    """Return what a model's card calls a data set. All folders are one, since a folder may move or grow."""
    return Path(dataset).name if dataset in NAMED or is_user_code(dataset) else "folder"


def view_of(spec: DataSpec, size: int, crop_fraction: float) -> View:
    """Return the spec's evaluation view. `size` and `crop_fraction` are for what it leaves open."""
    size, crop_fraction = spec.image_size or size, spec.crop_fraction or (1.0 if spec.squash else crop_fraction)
    particulars = bool(spec.squash), spec.aspect or 1.0, spec.border, spec.crop_rounds_down
    return View(size, crop_fraction, spec.interpolation or "bilinear", *particulars)


def _labelling(names: Sequence[str], spec: DataSpec) -> tuple[list[str], list[int]]:
    """The classes to work with, and the label among them of each of the data's own."""
    found = [index for index in match_classes(names, spec.classes or ()) if index is not None]
    if not spec.classes or len(found) < len(names):
        return list(names), list(range(len(names)))
    if spec.keep_absent_classes:
        if len(found) < len(spec.classes):
            log(f"the data has {len(found)} of the model's {len(spec.classes)} classes; the model chooses among all")
        return list(spec.classes), found
    places = {index: place for place, index in enumerate(sorted(found))}
    return [spec.classes[index] for index in places], [places[index] for index in found]


def _streams(sources: Mapping[str, Source], view: View, spec: DataSpec, device: torch.device) -> dict[str, Any]:
    unreadable, only_resizing = Unreadable(), View(view.image_size, squash=True, aspect=view.aspect)
    shared = view.image_size, device, workers_of(spec), unreadable
    return {
        name: StreamSplit(source, *shared, np.arange(len(source)), only_resizing) for name, source in sources.items()
    }


def _load_named(spec: DataSpec, device: torch.device) -> Data:
    named, (names, arrays) = NAMED[spec.dataset], load_named(spec.dataset, Path(spec.data_dir))
    (classes, labels), view = _labelling(names, spec), view_of(spec, arrays["train"][0].shape[1], 1.0)

    def on_device(split: str) -> Split:
        images, targets = arrays[split]
        pixels = torch.from_numpy(np.ascontiguousarray(images)).view(*images.shape[:3], len(named.mean))
        own_labels, ids = torch.from_numpy(np.array(labels)[targets]), named_ids(spec.dataset, split, len(images))
        return MemorySplit(pixels.to(device), own_labels.to(device), view.image_size, view, ids)

    train, test = on_device("train"), on_device("test")
    return Data(
        "memory", train, None, test, classes, len(named.mean), named.mean, named.std, named.flips, Unreadable(), view
    )


def _load_own(spec: DataSpec, device: torch.device) -> Data:
    """The user's transforms have cropped already, so these images are only resized."""
    classes, sources, image = load_own(spec.dataset, spec.data_dir, spec.classes, spec.targets, spec.multilabel)
    height, width, channels = image.shape
    view = view_of(replace(spec, aspect=spec.aspect or width / height), height, 1.0)
    if spec.targets:  # they may be places in the picture, which a crop would move
        view = replace(view, crop_fraction=1.0)
    elif not spec.multilabel:
        classes, labels = _labelling(classes, spec)
        for source in sources.values():
            source.labels = [labels[label] for label in source.labels]
    splits = _streams(sources, view, spec, device)
    mean, std = (IMAGENET_MEAN, IMAGENET_STD) if channels == 3 else ((0.5,), (0.25,))
    train, val, test = splits["train"], splits.get("val"), splits["test"]
    return Data("own", train, val, test, classes, channels, mean, std, True, train.unreadable, view)


def _model_labels(labels: np.ndarray, places: Sequence[int], classes: int, multilabel: bool) -> np.ndarray:
    """A listing's labels among the model's `classes`, which has each of the listing's at one of the `places`."""
    if not multilabel:
        return np.array(places)[labels]
    rows = np.zeros((len(labels), classes), np.uint8)
    rows[:, places] = labels if labels.ndim > 1 else labels[:, None] == np.arange(len(places))
    return rows


def _of_folder(found: FolderSplits, spec: DataSpec, device: torch.device) -> Data:
    names, known = found.classes, list(spec.classes or ())
    if "columns" in found.settings and names == [*map(str, range(len(known)))] and unmatched(names, known):
        log(f"the table's numbers are taken for the model's own classes: {format_list(known, 3)}")
        names = known
    classes, places = _labelling(names or known, spec)
    view = view_of(spec, 224, CROP_FRACTION)
    sources = {
        name: FolderSource(listing, _model_labels(listing.labels, places, len(classes), spec.multilabel), view)
        for name, listing in found.listings.items()
    }
    splits = _streams(sources, view, spec, device)
    train, val, test = splits.get("train", splits["test"]), splits.get("val"), splits["test"]
    data = Data("folder", train, val, test, classes, 3, IMAGENET_MEAN, IMAGENET_STD, True, test.unreadable, view)
    data.is_unlabelled, data.left_out = not found.classes, dict(found.left_out)
    return data


def _limit(split: Split, limit: int | None, seed: int) -> Split:
    if limit is None or limit >= len(split):
        return split
    return split.subset(torch.randperm(len(split), generator=generator(seed, "limit"))[:limit].sort().values)


def _learnt_before(data: Data, spec: DataSpec, training_side: np.ndarray | None) -> tuple[np.ndarray, list[Any]]:
    """The ids of the pictures that the earlier models have learnt from, and those of their rules that fit no data here.

    `training_side` has the training pictures and those that are held out from them; None if the data is only scored.
    """
    ids, open_rules = [listed_ids(spec.earlier)], []
    knows_classes = bool(spec.classes) and not unmatched(data.classes, spec.classes or ())
    for rule in unlisted_rules(spec.earlier):
        found = None
        if rule["dataset"] == FOREIGN:  # a trained head for these very classes has most likely seen these pictures
            fits = knows_classes if spec.classes else rule["outputs"] == len(data.classes)
            found = training_side if fits and training_side is not None else np.zeros(0, np.int64)
        elif rule["dataset"] == "folder" == data.kind:
            may_be_its_own = training_side is not None and len(unmatched(data.classes, spec.classes or ())) < len(
                data.classes
            )
            found = distributed.on_main(partial(trained_on_in_folders, rule, spec, may_be_its_own))
        elif rule["dataset"] == dataset_key(spec.dataset) and training_side is not None:
            found = trained_on_by_order(rule, training_side)
        if found is None:
            open_rules.append(rule)
        else:
            ids.append(found)
    return np.concatenate(ids), open_rules


def _with_their_groups(ids: np.ndarray, splits: Sequence[Split]) -> np.ndarray:
    """These ids, and those of the pictures that share a patient, a clip or an original with one of them."""
    all_ids, groups = (np.concatenate([getattr(split, name) for split in splits]) for name in ("ids", "groups"))
    return np.concatenate([ids, all_ids[is_among(groups, groups[is_among(all_ids, ids)])]])


def _without_repeats(split: Split, spec: DataSpec, purpose: str) -> Split:
    """Keep one copy of each picture, so that each counts once."""
    originals = split.originals
    places = np.union1d(np.unique(originals, return_index=True)[1], np.flatnonzero(originals == UNREADABLE))
    if len(places) == len(split) or not spec.find_groups:
        return split
    log(f"{len(split) - len(places)} {purpose} pictures repeat another, and each picture counts once")
    return split.subset(torch.from_numpy(places))


def _keep_unseen_test(data: Data, spec: DataSpec, seen: np.ndarray) -> None:
    places = unseen_test_pictures(data.test.ids, seen, may_be_none=spec.resumed)
    data.seen_test_images = len(data.test) - len(places)
    if not len(places):
        data.test.metric = None
    elif data.seen_test_images:
        data.test = data.test.subset(torch.from_numpy(places))
    distinct = _without_repeats(data.test, spec, "test")
    if len(distinct) < len(data.test):
        data.left_out["repeated_test_images"] = len(data.test) - len(distinct)
    data.test = _limit(distinct, spec.limit_eval, spec.split_seed)


def _keep_unseen_val(data: Data, spec: DataSpec, val: Split, seen: np.ndarray) -> None:
    """Its copies of training and test pictures go in any case, and so does the rest of their groups."""
    others = np.flatnonzero(~is_among(val.groups, np.concatenate([data.train.groups, data.test.groups])))
    if len(others) < len(val):
        log(f"{len(val) - len(others)} validation pictures belong with training or test pictures, and are left out")
        val = val.subset(torch.from_numpy(others))
    val = _without_repeats(val, spec, "validation")
    if not val:
        return
    unseen = unseen_validation_pictures(val.ids, seen)
    if unseen is None:
        data.seen_val = _limit(val, spec.limit_eval, spec.split_seed)
    else:
        data.val = _limit(val.subset(torch.from_numpy(unseen)), spec.limit_eval, spec.split_seed)


def load_data(spec: DataSpec, device: torch.device) -> Data:
    """Load and split a data set. All ranks must call it. The splits depend on the spec alone.

    No picture that this run or the `earlier` models train on is in the result's `val` or `test`.
    """
    fractions: dict[str, float] = {}
    settings: dict[str, Any] = {}
    if spec.targets and not is_user_code(spec.dataset):
        raise UserError("this task's labels are numbers, not classes; give --dataset FILE.py:FUNCTION")
    if spec.dataset in NAMED:
        if spec.multilabel:
            raise UserError(f"each picture of {spec.dataset} has one class; give --dataset a table of several labels")
        data = _load_named(spec, device)
    elif is_user_code(spec.dataset):
        data = _load_own(spec, device)
    elif Path(spec.dataset).is_dir() or is_table(spec.dataset):
        found = distributed.on_main(lambda: split_folder(spec))
        data, fractions, settings = _of_folder(found, spec, device), found.fractions, found.settings
    else:
        advice = (
            suggest(spec.dataset, NAMED)
            or f"; give a folder, a CSV or JSON Lines file, FILE.py:FUNCTION or one of {', '.join(NAMED)}"
        )
        raise UserError(f"--dataset {spec.dataset} is neither a known name nor a folder{advice}")

    train, val = data.train, data.val
    training_side = np.concatenate([train.ids, val.ids]) if val and "val_fraction" in fractions else train.ids
    before, open_rules = _learnt_before(data, spec, training_side)
    if val is None:
        fractions["val_fraction"] = spec.val_fraction
        if spec.val_fraction:
            kept, held = hold_out(len(train), spec.val_fraction, spec.split_seed)
            train, val = train.subset(kept.sort().values), train.subset(held.sort().values)
    splits = [split for split in (train, val, data.test) if split]
    data.train, data.val = _limit(train, spec.limit_train, spec.split_seed), None
    before, seen = (_with_their_groups(ids, splits) for ids in (before, np.concatenate([before, data.train.ids])))
    _keep_unseen_test(data, spec, seen)
    if val:
        _keep_unseen_val(data, spec, val, before)
    data.split = {"dataset": dataset_key(spec.dataset), "split_rule": spec.split_rule, "split_seed": spec.split_seed}
    data.split |= fractions | settings | {"seen": pack_ids(seen)} | ({"unlisted": open_rules} if open_rules else {})
    return data


def load_test_folder(spec: DataSpec, device: torch.device) -> Data:
    """Load the folder of classes `spec.dataset` as a test set, less what the `earlier` models have learnt from.

    All ranks must call it.
    """
    data = _of_folder(distributed.on_main(lambda: list_test_folder(spec)), spec, device)
    _keep_unseen_test(data, spec, _with_their_groups(_learnt_before(data, spec, None)[0], [data.test]))
    return data
