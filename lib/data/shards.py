"""Finding the splits and classes of a folder of WebDataset shards."""

import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..utils import UserError, format_list, log, read_text, warn
from .folders import each_picture, split_named
from .listing import Listing
from .tar_index import NO_LABEL, Sample, read_indexes

EXTENSIONS = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.zst", ".tar.bz2")  # the compressed ones, to be refused
CLASS_FILE = "classes.txt"
MOST_NUMBERED_CLASSES = 100_000
MAX_DEPTH = 8  # of the folders around a shard, which also ends a link that leads back


def _shards_under(root: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(root, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        if len(Path(parent).relative_to(root).parts) == MAX_DEPTH:
            folders.clear()
        yield from (
            Path(parent, name) for name in sorted(files) if name.lower().endswith(EXTENSIONS) and name[0] != "."
        )


def _split_of(shard: Path, root: Path) -> str | None:
    """The split in the shard's name, or else in that of the nearest folder around it."""
    return next(filter(None, map(split_named, reversed(shard.relative_to(root).parts))), None)


def find_shards(root: Path) -> dict[str, list[Path]]:
    """Return the shards of each split. An image folder has none, even if its archives still lie in it."""
    if root.is_file() or any(Path(picture).parent != root for picture in each_picture(root)):
        return {}
    named = {shard: _split_of(shard, root) for shard in _shards_under(root)}
    if named and not any(named.values()):
        return {"train": [*named]}
    unused = [str(shard.relative_to(root)) for shard, split in named.items() if not split]
    if unused:
        warn(f"these shards of {root} are named after no split, and are not used: {format_list(unused, 3)}")
    splits = dict.fromkeys(filter(None, named.values()))
    return {split: [shard for shard in named if named[shard] == split] for split in splits}


def _class_names(root: Path, labels: Collection[str], known: Sequence[str] | None) -> list[str]:
    """From the class file, or else from the labels that are written in the shards."""
    for file in (root / CLASS_FILE, *[root.absolute().parent / CLASS_FILE] * bool(split_named(root.name))):
        if file.is_file():
            names = [line.strip() for line in read_text(file, 16).splitlines() if line.strip()]
            twice = [name for name, uses in Counter(names).items() if uses > 1]
            if twice:
                raise UserError(f"{file} has these classes twice: {format_list(twice, 3)}; give each its own name")
            return names
    numbers = [int(label) for label in labels if label.isdecimal()]
    if not numbers:
        return sorted(label for label in labels if not label.startswith("-"))
    count = max(numbers) + 1
    if count > MOST_NUMBERED_CLASSES:
        raise UserError(f"{root} has the label {count - 1}; number the classes from 0, or name them in {CLASS_FILE}")
    if known and len(known) == count and not all(name.isdecimal() for name in known):
        log(f"{root} has no {CLASS_FILE}, so its labels are taken for the model's own: {format_list(known, 3)}")
        return list(known)
    return [str(number) for number in range(count)]


def _listing(shard: Path, samples: Sequence[Sample], labels: Sequence[int]) -> Listing:
    return Listing.of(shard, [sample[0] for sample in samples], labels, [sample[1:3] for sample in samples])


def scan_shards(
    root: Path, splits: Mapping[str, Sequence[Path]], workers: int, known: Sequence[str] | None
) -> tuple[list[str], dict[str, Listing]]:
    """Return the class names, and the listing of each split. The first split's labels give the classes.

    Numbers that no class file names stand for the `known` classes, if there are as many of those. Samples
    with no label are left out, and so is a split that has no others. If no sample has one, there are no classes.
    """
    written: dict[str, int] = {}  # each label, numbered as it comes
    found_in: dict[str, Path] = {}
    listings: dict[str, Listing] = {}
    classes = None
    for split, shards in splits.items():
        indexes = list(read_indexes(shards, workers))
        labels = {label for samples in indexes for *_, label in samples}
        if not labels:
            raise UserError(f"the {split} shards of {root} hold no samples; fill them or remove them")
        if labels == {NO_LABEL} and not listings:
            parts = [
                _listing(shard, samples, [0] * len(samples)) for shard, samples in zip(shards, indexes, strict=True)
            ]
            return [], {split: Listing.joined(parts)}
        parts = []
        for samples, shard in zip(indexes, shards, strict=True):
            samples = [sample for sample in samples if sample[-1] != NO_LABEL]
            found_in |= {label: shard for *_, label in samples if label not in found_in}
            parts.append(_listing(shard, samples, [written.setdefault(label, len(written)) for *_, label in samples]))
        unlabelled = sum(map(len, indexes)) - sum(map(len, parts))
        if unlabelled:
            log(f"{unlabelled} samples of the {split} shards have no label, and are left out")
        if labels != {NO_LABEL}:
            listings[split] = Listing.joined(parts)
            classes = classes or _class_names(root, written, known)
    classes = classes or []
    by_name, numbers = {name: number for number, name in enumerate(classes)}, []
    for label in written:
        numbers.append(int(label) if label.isdecimal() else by_name.get(label, len(classes)))
        if numbers[-1] >= len(classes):
            known_classes = f"its {len(classes)} classes, which are counted from 0"
            raise UserError(f"the shard {found_in[label]} has the label {label[:40]}, which is none of {known_classes}")
    return classes, {
        split: replace(listing, labels=np.array(numbers)[listing.labels]) for split, listing in listings.items()
    }
