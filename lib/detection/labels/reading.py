"""Telling which format a path's labels are in, and reading them."""

import itertools
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ...data import each_picture, is_picture, split_named
from ...utils import UserError, format_list, log, read_text, warn
from . import coco, voc, wider, yolo
from .pictures import MAX_MEGABYTES, LabelledPicture, child, files_in, upright_size

Reader = Callable[[Sequence[str] | None], list[LabelledPicture]]  # from the categories that are faces
SPLITS = {"train": ("train",), "val": ("val", "test")}  # what a data set's own splits may stand in for, best first
PICTURES_CHECKED = 200  # for boxes that lie outside them


def _wider(path: Path, need_pictures: bool, categories: Sequence[str] | None) -> list[LabelledPicture]:
    if categories:
        warn(f"--categories is not used for {path}: all that it has are faces")
    return wider.read_wider(path, need_pictures)


def _voc_folders(folder: Path) -> tuple[Path, Path]:
    """The folders of the XML files and of the pictures, given one of them or the one above."""
    for images, labels in itertools.product(("images", "jpegimages"), ("annotations", "labels")):
        if folder.parent.name.lower() == images and (other_folder := yolo.counterpart(folder, images, labels)):
            return other_folder, folder  # a split's own, such as images/val
        if folder.parent.name.lower() == labels and (other_folder := yolo.counterpart(folder, labels, images)):
            return folder, other_folder
    is_inner = folder.name.lower() in ("annotations", "jpegimages", "images", "labels")
    root = folder.parent if is_inner else folder
    pictures = child(root, "jpegimages", "images") or root
    elsewhere = folder if files_in(folder, ".xml", deep=False) else pictures
    return child(root, "annotations", "labels") or elsewhere, pictures


def _file_reader(path: Path, splits: Sequence[str], need_pictures: bool) -> Reader:
    suffix = path.suffix.lower()
    if suffix == ".json":
        return partial(coco.read_coco, path, need_pictures=need_pictures)
    if suffix in (".yaml", ".yml"):
        return partial(yolo.read_data_file, path, splits)
    if suffix == ".xml":
        raise UserError(f"{path} is one XML file, and Pascal VOC has one for each picture; give their folder")
    if path.parent.parent.name.lower() == "imagesets":
        return partial(voc.read_voc, *_voc_folders(path.parents[2]), listed=path)
    lines = [line.strip() for line in read_text(path, MAX_MEGABYTES).splitlines() if line.strip()]
    if lines and all(is_picture(Path(line).name) and not line.startswith("#") for line in lines):
        return partial(yolo.read_yolo, path)
    return partial(_wider, path, need_pictures)


def _of_split(paths: Sequence[Path], splits: Sequence[str]) -> Path | None:
    """The one of these files or folders that is named for the split."""
    for split in splits:
        named = [path for path in paths if split_named(path.stem) == split]
        if len(named) == 1:
            return named[0]
    return None


def _split_folder(folder: Path, splits: Sequence[str]) -> Path | None:
    """The split's own folder, in a data set that has one for training and one for validation or testing."""
    for parent in filter(None, (child(folder, "images", "jpegimages"), folder)):
        inside = sorted(path for path in parent.iterdir() if path.is_dir())
        if _of_split(inside, SPLITS["train"]) and _of_split(inside, SPLITS["val"]):
            return _of_split(inside, splits)
    return None


def _folder_reader(folder: Path, splits: Sequence[str], need_pictures: bool) -> Reader | None:
    named = child(folder, "label.txt") or yolo.data_file_in(folder)
    if named:
        return _file_reader(named, splits, need_pictures)
    places = filter(None, (folder, child(folder, "annotations")))
    jsons = [path for place in places for path in files_in(place, ".json", deep=False) if coco.is_coco(path)]
    if len(jsons) > 1 and (split_json := _of_split(jsons, splits)):
        jsons = [split_json]
    inner = None if jsons else _split_folder(folder, splits)
    if inner and (reader := _folder_reader(inner, splits, need_pictures)):
        log(f"of the splits in {folder}, {inner.relative_to(folder)} is taken")
        return reader
    readers = {path: _file_reader(path, splits, need_pictures) for path in jsons}
    labels, pictures = _voc_folders(folder)
    if any(each_picture(pictures)) and files_in(labels, ".xml"):
        readers[labels] = partial(voc.read_voc, labels, pictures, listed=voc.image_set(labels.parent, splits))
    pictures = yolo.counterpart(folder, "labels", "images") or child(folder, "images") or folder
    labels = yolo.counterpart(pictures, "images", "labels") or child(pictures, "labels") or pictures
    if any(map(yolo.has_rows, files_in(labels, ".txt"))):
        readers[labels / "*.txt"] = partial(yolo.read_yolo, pictures)
    if folder in readers or folder / "*.txt" in readers:  # the user has named these labels, and not the folder above
        readers = {path: reader for path, reader in readers.items() if path.is_relative_to(folder)}
    if inner and readers:
        raise UserError(f"{folder} has splits, and {inner} has no labels of its own; put them in subfolders alike")
    if len(readers) > 1:
        raise UserError(f"{folder} has several sets of labels: {format_list(readers)}; give the one to use")
    return next(iter(readers.values()), None)


def find_labels(path: str | Path, split: str = "train", need_pictures: bool = True) -> Reader | None:
    """Return what reads the labels of a file or a folder, or None for a folder that has none.

    Of a data set with splits of its own it reads `split`, which is `train` or `val`.
    """
    path = Path(os.path.normpath(path))
    return (_folder_reader if path.is_dir() else _file_reader)(path, SPLITS[split], need_pictures)


def _refuse_boxes_outside(pictures: Sequence[LabelledPicture], path: str | Path) -> None:
    """Some faces are cut by a picture's edge. If many lie far beyond it, the labels are for other pictures."""
    before, after = [np.zeros((0, 2))], [np.zeros((0, 2))]  # how far each box is over the first and the last edges
    for picture in pictures[:: max(1, len(pictures) // PICTURES_CHECKED)]:
        if len(picture.faces) and (size := upright_size(picture.path)):
            first, last = picture.faces[:, :2], picture.faces[:, 2:4]
            sides = (last - first).clip(1)
            before.append((-first - 1) / sides)  # as a share of its own side, with a pixel for rounding
            after.append((last - size - 1) / sides)
    over_first, over_last = (np.concatenate(shares).max(1) for shares in (before, after))
    # A corner that is read as a centre moves each box up and left by half its size.
    if (over_first > 0.05).sum() > max(2, len(over_first) / 50) and over_last.max() <= -0.5 and over_first.max() <= 0.5:
        cause = "x and y seem to be each box's top-left corner, and YOLO's are its centre"
        raise UserError(f"{path}: boxes reach over their pictures' left and top edges, and never the others; {cause}")
    beyond = int((np.maximum(over_first, over_last) > 0.25).sum())
    if beyond > max(2, len(over_first) / 4):
        causes = "were the pictures resized, or are corners given in place of `x y w h`?"
        raise UserError(f"{path}: {beyond} of {len(over_first)} boxes reach far beyond their pictures; {causes}")


def read_labels(
    path: str | Path, need_pictures: bool = True, split: str = "train", categories: Sequence[str] | None = None
) -> list[LabelledPicture]:
    """Read labels of any format. Boxes with no area stay, for scoring. All missing pictures are reported at once."""
    reader = find_labels(path, split, need_pictures)
    if not reader:
        formats = "a label.txt, a COCO .json, YOLO's .txt files or Pascal VOC's .xml files"
        raise UserError(f"{path} has no labels: expected {formats}")
    pictures = reader(categories)
    sides = np.concatenate([picture.faces[:, 2:4] - picture.faces[:, :2] for picture in pictures]).max(1, initial=0)
    if sides.any() and np.median(sides[sides > 0]) <= 1.001:
        cause = "its faces are at most a pixel wide, as if they were shares of the picture, like YOLO's"
        raise UserError(f"{path}: {cause}; write each as `x y w h` in pixels")
    _refuse_boxes_outside(pictures, path)
    return pictures
