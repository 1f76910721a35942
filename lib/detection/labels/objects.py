"""What COCO, YOLO and Pascal VOC share: objects of several categories, some of which are faces."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...utils import UserError, format_list, log, suggest, suggest_or_list, warn
from .pictures import NO_POINTS, ROW, LabelledPicture, upright_size

SWAP_SIDES = [0, 1, 2, 3, 6, 7, 4, 5, 8, 9, 12, 13, 10, 11, 14]  # of a row: the eyes, and the corners of the mouth


class Object(NamedTuple):
    """One labelled thing, in pixels."""

    category: str
    corners: tuple[float, float, float, float]
    keypoints: Sequence[tuple[float, float] | None] = ()  # None for one that is not labelled
    is_difficult: bool = False
    is_crowd: bool = False


@dataclass
class Scene:
    """One picture and its objects."""

    path: Path
    name: str
    objects: list[Object] = field(default_factory=list)
    size: tuple[float, float] = (0, 0)  # the width and height that the labels say it has, if they do


def _chosen_categories(
    scenes: Sequence[Scene], declared: Collection[str], wanted: Sequence[str] | None, source: Path
) -> set[str]:
    used = Counter(thing.category for scene in scenes for thing in scene.objects)
    known = list(dict.fromkeys([*declared, *used]))
    if wanted:
        chosen = {name for name in known if name.casefold() in map(str.casefold, wanted)}
        for name in wanted:
            if name.casefold() not in map(str.casefold, known):
                problem = f"{source} has no category {name!r}{suggest_or_list(name, known)}"
                if not chosen or suggest(name, {*known} - chosen):  # a misspelt name would lose faces
                    raise UserError(problem)
                warn(problem)
        return chosen
    if len(used) > 1 or (used and "face" in map(str.casefold, known) and "face" not in map(str.casefold, used)):
        counts = format_list((f"{name} ({used[name]})" for name in known), 20)
        raise UserError(f"{source} has several categories: {counts}; say which are faces with --categories NAME...")
    return set(used)


def _row(face: Object) -> list[float]:
    """Rounding gives back the whole pixels that YOLO's shares of six digits stood for."""
    points = [round(value, 3) for point in face.keypoints if point for value in point]
    has_points = len(face.keypoints) == 5 and len(points) == 10
    return [*(round(value, 2) for value in face.corners), *([*points, 1.0] if has_points else NO_POINTS)]


def _check_size(scene: Scene) -> None:
    if all(scene.size) and (size := upright_size(scene.path)) not in (None, scene.size):
        assert size is not None
        cause = "were they drawn before its EXIF data turned it" if size[::-1] == scene.size else "was it resized"
        sizes = "{}x{}, and its labels are for {:g}x{:g}".format(*size, *scene.size)
        raise UserError(f"{scene.path} is {sizes}; {cause}?")


def _put_left_first(pictures: Sequence[LabelledPicture], source: Path) -> None:
    """Some tools call left the person's own left, which is on the right of the picture."""
    marked = np.concatenate([picture.faces[picture.faces[:, 14] > 0] for picture in pictures])
    if len(marked) and ((marked[:, 4] > marked[:, 6]) & (marked[:, 10] > marked[:, 12])).mean() > 0.8:
        warn(f"{source} has the eye and the mouth's corner on the picture's right first; each pair is swapped")
        for picture in pictures:
            picture.faces[:] = picture.faces[:, SWAP_SIDES]


def faces_of(
    scenes: Sequence[Scene], declared: Collection[str], categories: Sequence[str] | None, source: Path
) -> list[LabelledPicture]:
    """Keep the objects of the `categories`, or of the only one, as faces. `declared` are those that `source` lists."""
    if not scenes:
        raise UserError(f"{source} names no pictures")
    twice = [path for path, count in Counter(scene.path for scene in scenes).items() if count > 1]
    if twice:
        raise UserError(f"{source} labels these pictures twice: {format_list(twice, 3)}")
    chosen, pictures, unused_keypoints = _chosen_categories(scenes, declared, categories, source), [], 0
    for scene in scenes:
        _check_size(scene)
        faces = [thing for thing in scene.objects if thing.category in chosen and not thing.is_crowd]
        crowds = [thing.corners for thing in scene.objects if thing.category in chosen and thing.is_crowd]
        rows = np.array([*map(_row, faces)], np.float32).reshape(-1, ROW)
        unused_keypoints += sum(any(face.keypoints) and row[14] < 0 for face, row in zip(faces, rows, strict=True))
        difficult = tuple(index for index, face in enumerate(faces) if face.is_difficult)
        pictures.append(LabelledPicture(scene.path, scene.name, rows, difficult, np.reshape(crowds, (-1, 4))))
    if unused_keypoints:
        warn(f"{unused_keypoints} faces of {source} have not exactly five labelled keypoints, and count as boxes alone")
    _put_left_first(pictures, source)
    counts = [len(picture.faces) for picture in pictures]
    found = f"{sum(counts)} faces ({format_list(sorted(chosen)) or 'no category'})"
    log(f"{source}: {found} in {len(pictures)} pictures, of which {counts.count(0)} have none")
    return pictures
