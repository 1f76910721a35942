"""Reading Pascal VOC's XML files (Everingham et al. 2010), one for each picture."""

import math
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from ...data import split_named
from ...utils import UserError, log, read_text
from .objects import Object, Scene, faces_of
from .pictures import LabelledPicture, PictureFolder, child, files_in, refuse_missing

CORNERS = ("xmin", "ymin", "xmax", "ymax")


def _number(element: ElementTree.Element, tag: str, path: Path) -> float:
    text = (element.findtext(tag) or "").strip()
    try:
        value = float(text)
        if math.isfinite(value):
            return value
    except ValueError:
        pass
    raise UserError(f"{path}: <{tag}> should be a number, not {text!r}")


def _parse(path: Path) -> ElementTree.Element:
    try:
        root = ElementTree.fromstring(read_text(path, 16).lstrip())
    except ElementTree.ParseError as error:
        raise UserError(f"{path} is not valid XML: {error}") from None
    if root.tag != "annotation":
        raise UserError(f"{path} is not Pascal VOC's <annotation>; export the labels as Pascal VOC, COCO or YOLO")
    return root


def _object(element: ElementTree.Element, path: Path) -> Object:
    left, top, right, bottom = (_number(element, f"bndbox/{tag}", path) for tag in CORNERS)
    is_difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "true")
    return Object((element.findtext("name") or "face").strip(), (left, top, right, bottom), is_difficult=is_difficult)


def image_set(root: Path, splits: Sequence[str]) -> Path | None:
    """Return the list in ImageSets/Main of the first of these splits that has one."""
    sets = child(root, "imagesets")
    main = sets and child(sets, "main")
    lists = [path for path in files_in(main, ".txt", deep=False) if "_" not in path.stem] if main else []
    named = {split_named(path.stem) or path.stem.lower(): path for path in lists}
    set_file = next((named[split] for split in (*splits, "trainval" * ("train" in splits)) if split in named), None)
    if not set_file and named.keys() & {"train", "trainval", "val", "test"}:
        raise UserError(f"{main} has no list for {splits[0]}; add {splits[0]}.txt, or give the list to use")
    return set_file


def read_voc(
    labels: Path, pictures: Path, categories: Sequence[str] | None, listed: Path | None = None
) -> list[LabelledPicture]:
    """Read the XML files under `labels`, for the pictures under `pictures`, or those of them that a list names.

    A picture with no file has no face: LabelImg writes none for it.
    """
    folder, scenes, missing = PictureFolder(pictures), [], []
    for path in files_in(labels, ".xml"):
        root, name = _parse(path), path.relative_to(labels).as_posix()
        found = folder.find(name) or folder.find((root.findtext("filename") or "").strip())
        if not found:
            missing.append(name)
            continue
        width, height = (
            _number(root, tag, path) if (root.findtext(tag) or "").strip() else 0
            for tag in ("size/width", "size/height")
        )
        objects = [_object(element, path) for element in root.findall("object")]
        scenes.append(Scene(found, folder.name_of(found), objects, (width, height)))
    labelled = {scene.path for scene in scenes}
    scenes += [Scene(path, folder.name_of(path)) for path in folder.paths if path not in labelled]
    if listed:
        lines = filter(None, map(str.strip, read_text(listed, 64).splitlines()))
        wanted = {line: folder.find(f"{line}.xml") for line in lines}
        missing, kept = [line for line, path in wanted.items() if not path], set(wanted.values())
        log(f"{listed} names {len(wanted)} of the {len(scenes)} pictures")
        scenes = [scene for scene in scenes if scene.path in kept]
    refuse_missing(missing, listed or labels, pictures)
    return faces_of(scenes, (), categories, labels)
