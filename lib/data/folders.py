"""Finding the splits, classes and pictures of an image folder."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, takewhile
from pathlib import Path

from ..utils import UserError, format_list, log, owner_of, suggest, warn
from .classes import match_classes
from .listing import Listing
from .pictures import is_known_format

PICTURE_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".pnm"),
    *(".avif", ".heic", ".heif", ".hif", ".jp2", ".tga", ".jxl"),  # Pillow reads JPEG XL only with a plug-in
)
SPLIT_WORDS = {"train": "train(ing)?|trn", "val": "val(id(ation)?)?|dev|eval(uation)?", "test": "test(ing)?|tst"}
GROUP_WORD = "patient|subject|person|participant|lesion|case|study|clip|video|sequence|session|group"
GROUP_FOLDER = rf"({GROUP_WORD})[\W_]*\d"  # how a name such as patient_07 starts


def _hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def is_picture(name: str) -> bool:
    """Return whether a file of this name is taken for a picture."""
    return name.lower().endswith(PICTURE_EXTENSIONS) and not _hidden(name)


def _is_picture_file(folder: str, name: str) -> bool:
    """A download may have no extension, or one such as `.jpg?w=500`. Its header then tells."""
    if is_picture(name) or _hidden(name) or re.search(r"\.[A-Za-z]\w{0,4}$", name):
        return is_picture(name)
    return is_known_format(os.path.join(folder, name))


def _holds_only_runs(folder: Path) -> bool:
    """Whether it is a run folder, or like runs/ has some below it and no other pictures."""
    if owner_of(folder):
        return True
    for parent, _, files in os.walk(folder):
        if "config.yaml" in files and owner_of(Path(parent)):
            return not any(each_picture(folder))
        if any(map(is_picture, files)):
            break
    return False


def subfolders(folder: Path) -> dict[str, Path]:
    """Return them by name, in composed Unicode: macOS spells an accent as two characters, other systems as one."""
    paths = [Path(entry.path) for entry in os.scandir(folder) if entry.is_dir() and not _hidden(entry.name)]
    named = {unicodedata.normalize("NFC", path.name): path for path in paths}
    if len(named) < len(paths):
        raise UserError(f"{folder} has folders whose names differ only in how an accent is stored; merge them")
    return dict(sorted(named.items()))


def data_folders(folder: Path) -> dict[str, Path]:
    """Return the subfolders that may be splits or classes. What else looks like data is named."""
    loose = sorted(filter(is_picture, os.listdir(folder)))
    if loose:
        warn(f"the pictures directly in {folder} belong to no class, and are not used: {format_list(loose, 3)}")
    found = subfolders(folder)
    for name in [name for name, path in found.items() if _holds_only_runs(path)]:
        log(f"{found.pop(name)} holds netcarve's runs, so it is not taken for data")
    return found


def each_picture(folder: str | Path) -> Iterator[str]:
    """Yield the picture files at any depth. Hidden files and folders, and run folders, are left out."""
    visited = set[str]()
    for parent, folders, files in os.walk(folder, followlinks=True):
        is_run = visited and "config.yaml" in files and owner_of(Path(parent))
        if is_run or os.path.realpath(parent) in visited:  # or a link that leads back
            folders.clear()
            continue
        visited.add(os.path.realpath(parent))
        folders[:] = sorted(name for name in folders if not _hidden(name))
        yield from (os.path.join(parent, name) for name in files if _is_picture_file(parent, name))


def find_pictures(folder: str | Path) -> list[str]:
    """Return all of `each_picture`, sorted."""
    return sorted(each_picture(folder))


def shared_length(paths: Sequence[Sequence[str]]) -> int:
    """Return how many leading parts all of these paths have in common."""
    return sum(1 for _ in takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False)))


def split_named(name: str) -> str | None:
    """Return the split that a name such as `training`, `seg_test`, `ValSet` or `train2017` stands for, if any."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    pattern = r"(?<![a-z])({})(set|data|dataset|image|img)?s?(?![a-z])"
    return next((split for split, word in SPLIT_WORDS.items() if re.search(pattern.format(word), words)), None)


def split_folders(root: Path) -> dict[str, Path]:
    """Return the folders `train`, `val` and `test` that the root has. It has none if its folders are classes."""
    inside = data_folders(root)
    named = {path: split for name, path in inside.items() if (split := split_named(name))}
    # A name alone proves little: `train`, `bullet_train` and `test_tube` are classes of ImageNet and its like.
    nested = {path: split for path, split in named.items() if subfolders(path)}
    is_plain = any(path.name.lower() in ("train", "val", "valid", "validation", "test") for path in nested)
    if not (is_plain or len(set(nested.values())) > 1 or (named and len(named) == len(inside))):
        return {}
    if "train" not in nested.values():
        raise UserError(f"{root} needs train/ with a folder of pictures for each class")
    folders: dict[str, Path] = {}
    for path, split in named.items():
        if folders.setdefault(split, path) != path:
            raise UserError(f"{root} has both {folders[split].name}/ and {path.name}/; keep one")
    unused = [f"{name}/" for name, path in inside.items() if path not in named]
    if unused:
        warn(
            f"these folders of {root} are no training, validation or test split, and are not used: {', '.join(unused)}"
        )
    # An archive that is unpacked into a folder of its own name gives seg_train/seg_train/.
    return {split: path / path.name if [*subfolders(path)] == [path.name] else path for split, path in folders.items()}


def _refuse_unnamed_splits(root: Path, folders: Mapping[str, Path]) -> None:
    """Folders that all have some of the same subfolders may as well be splits, whose subfolders are the classes."""
    inner = [set(subfolders(path)) for path in islice(folders.values(), 8)]
    names = sorted(set.intersection(*inner)) if len(inner) > 1 else []
    if len(names) > 1 and not all(re.match(GROUP_FOLDER, name, re.I) for name in names):
        raise UserError(
            f"the classes of {root} may be {format_list(folders, 3)}, or the folders {format_list(names, 3)} in each "
            "of them; put the class folders into train/, and any others into val/ or test/, or give --group-by"
        )


def list_classes(folders: Mapping[str, Path], classes: Sequence[str], every_class: bool) -> Listing:
    """List the pictures of class folders, with their labels. With `every_class`, no folder may be empty."""
    parts = []
    for path, label in zip(folders.values(), match_classes([*folders], classes), strict=True):
        pictures = find_pictures(path)
        if not pictures and (others := [name for name in os.listdir(path) if not _hidden(name)]):
            raise UserError(f"the class folder {path} holds no pictures of a known kind, only {format_list(others, 3)}")
        if every_class and not pictures:
            raise UserError(f"the class folder {path} holds no pictures; fill it or remove it")
        if label is not None:
            names = [picture[len(str(path)) + 1 :] for picture in pictures]
            parts.append(Listing.of(path, names, [label] * len(names)))
        elif pictures:
            advice = suggest(path.name, classes) or "; rename or remove it"
            raise UserError(f"{path} is not among the training set's classes{advice}")
    return Listing.joined(parts)


def scan(root: Path, subfolders_are_explained: bool = False) -> tuple[list[str], dict[str, Listing]]:
    """Return an image folder's class names, and its listings: `train`, and perhaps `val` and `test`."""
    named = split_folders(root)
    splits = {split: data_folders(path) for split, path in (named or {"train": root}).items()}
    if not named and not subfolders_are_explained:
        _refuse_unnamed_splits(root, splits["train"])
    classes = list(splits["train"])
    if len(classes) < 2:
        found = format_list(classes) or "none"
        raise UserError(f"{root} needs a folder for each of at least two classes; it has {found}")
    spelt = Counter(name.casefold() for name in classes if len(name) > 1)  # `a` and `A` may be two letters to read
    twice = [name for name in classes if spelt[name.casefold()] > 1]
    if twice:
        raise UserError(f"the classes {format_list(twice)} of {root} differ only in case; merge or rename them")
    listings = {split: list_classes(folders, classes, split == "train") for split, folders in splits.items()}
    for split in [split for split, listing in listings.items() if not listing]:
        warn(f"the {split} folder of {root} has no pictures in class folders, and is not used")
        del listings[split]
    return classes, listings


def list_unlabelled(root: Path) -> Listing | None:
    """List the pictures of a folder whose subfolders have none. Any other folder gives None."""
    if not any(map(is_picture, os.listdir(root))):
        return None
    pictures = [Path(path) for path in find_pictures(root)]
    is_flat = all(path.parent == root for path in pictures)
    return Listing.of(root, [path.name for path in pictures], [0] * len(pictures)) if is_flat else None


def list_pictures(paths: Sequence[str]) -> list[str]:
    """Return the files as given, and the pictures in the folders."""
    pictures = []
    for path in paths:
        found = find_pictures(path) if Path(path).is_dir() else [path]
        if not found or not Path(path).exists():
            raise UserError(f"there is no picture at {path}; check the path")
        pictures += found
    return pictures
