"""Reading RetinaFace's label.txt, and WIDER FACE's own wider_face_*_bbx_gt.txt."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from ...data import find_pictures
from ...utils import UserError, read_text
from .pictures import MAX_MEGABYTES, ROW, LabelledPicture, refuse_missing

LARGEST_COORDINATE = 1e7
Lines = list[tuple[int, str]]


class _MalformedError(Exception):
    """Its arguments are the line's number and what is wrong."""


def _numbers(number: int, line: str) -> list[float]:
    values = []
    for word in line.split():
        try:
            values.append(float(word))
        except ValueError:
            values.append(math.nan)
        if not abs(values[-1]) < LARGEST_COORDINATE:
            raise _MalformedError(number, f"{word[:40]!r} is not a number of pixels")
    return values


def _face(number: int, values: Sequence[float]) -> list[float]:
    rest = list(values[4:])
    if len(rest) in (15, 16):  # x, y and a flag for each point, and perhaps a score
        points = [value for index, value in enumerate(rest[:15]) if index % 3 < 2]
    elif len(rest) in (10, 11):
        points = rest[:10]
    elif len(values) in (4, 5):
        points = [-1] * 10
    else:
        raise _MalformedError(number, f"a face is `x y w h`, or that and 5 landmarks, not {len(values)} numbers")
    x, y, width, height = values[:4]
    return [x, y, x + width, y + height, *points, 1 if points[0] >= 0 else -1]


def _retinaface(lines: Lines) -> Iterator[tuple[str, list[list[float]]]]:
    starts = [index for index, (_, line) in enumerate(lines) if line.startswith("#")]
    for start, end in zip(starts, [*starts[1:], len(lines)], strict=True):
        name = lines[start][1][1:].strip()
        if not name:
            raise _MalformedError(lines[start][0], "the picture's name is missing after #")
        yield name, [_face(number, _numbers(number, line)) for number, line in lines[start + 1 : end]]


def _wider(lines: Lines) -> Iterator[tuple[str, list[list[float]]]]:
    """A name, a count, and rows of a box and six attributes. A count of 0 is followed by one row of zeros."""
    index = 0
    while index < len(lines):
        (number, name), count = lines[index], lines[index + 1][1] if index + 1 < len(lines) else ""
        if not re.fullmatch(r"[0-9]{1,7}", count) or re.fullmatch(r"[-\d.\s]+", name):
            raise _MalformedError(number, "expected `# picture`, or a picture's name with its count on the next line")
        rows, index = lines[index + 2 : index + 2 + int(count)], index + 2 + int(count)
        if len(rows) < int(count):
            raise _MalformedError(number, f"{name} should have {count} faces, and the file ends after {len(rows)}")
        if not rows and index < len(lines) and not lines[index][1].strip("0 \t"):
            index += 1
        values = [(number, _numbers(number, line)) for number, line in rows]
        yield name, [_face(number, row[:4] if len(row) == 10 else row) for number, row in values]


def _images_folder(path: Path) -> Path:
    """Beside the file, or where WIDER FACE's archives put it."""
    split = re.fullmatch(r"wider_face_(\w+)_bbx_gt", path.stem.lower())
    unpacked = [folder / f"WIDER_{split[1]}" / "images" for folder in (path.parent, path.parent.parent) if split]
    return next((folder for folder in (path.parent / "images", *unpacked) if folder.is_dir()), path.parent / "images")


def read_wider(path: Path, need_pictures: bool = True) -> list[LabelledPicture]:
    """Read a label file of either kind, in its own order."""
    numbered = enumerate(re.split(r"\r\n?|\n", read_text(path, MAX_MEGABYTES)), 1)
    lines = [(number, line.strip()) for number, line in numbered if line.strip()]
    if not lines:
        raise UserError(f"{path} names no pictures; each starts with a line such as `# event/picture.jpg`")
    folder, pictures = _images_folder(path), []
    try:
        for name, faces in (_retinaface if lines[0][1].startswith("#") else _wider)(lines):
            name = str(PurePosixPath(name.replace("\\", "/")))
            pictures.append(LabelledPicture(folder / name, name, np.array(faces, np.float32).reshape(-1, ROW)))
    except _MalformedError as error:
        raise UserError(f"{path}, line {error.args[0]}: {error.args[1]}") from None
    if need_pictures and not all(os.path.isfile(picture.path) for picture in pictures):
        in_any_case = {found.lower(): Path(found) for found in find_pictures(folder)}  # .JPG for .jpg, as on Windows
        pictures = [
            one if os.path.isfile(one.path) else replace(one, path=in_any_case.get(str(one.path).lower(), one.path))
            for one in pictures
        ]
        refuse_missing([picture.name for picture in pictures if not os.path.isfile(picture.path)], path, folder)
    return pictures
