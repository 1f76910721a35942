"""Reading YOLO's text files, one for each picture, and the YAML file of an Ultralytics data set."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

import numpy as np
from pydantic import BaseModel

from ...utils import UserError, read_document, read_text, warn
from ...utils.validation import Natural, OneOrMore, validate
from .objects import Object, Scene, faces_of
from .pictures import LabelledPicture, PictureFolder, child, files_in, refuse_missing, upright_size

Rows = dict[str, list[float]]  # a label file's numbers, by the place of their line
FIVE_POINTS = {15: 2, 20: 3}  # by the length of a row: the numbers for each keypoint
MIRRORED = [1, 0, 2, 4, 3]  # the `flip_idx` of the eyes, the nose and the mouth's corners
UNREADABLE_SIZE = (1000, 1000)  # so that the faces of a damaged picture still count as missed


class DataFile(BaseModel):
    """Ultralytics' data.yaml."""

    path: str | None = None
    train: OneOrMore[str] | None = None  # folders of pictures, or files that list pictures
    val: OneOrMore[str] | None = None
    test: OneOrMore[str] | None = None
    names: dict[Natural, str | None] | OneOrMore[str | None] | None = None
    kpt_shape: tuple[Natural, Natural] | None = None
    flip_idx: list[Natural] | None = None


def data_file_in(folder: Path) -> Path | None:
    """Return the folder's data.yaml, or its only other YAML file that names classes."""
    others = [*files_in(folder, ".yaml", deep=False), *files_in(folder, ".yml", deep=False)]
    named = [path for path in others if path.name != "config.yaml" and re.search(r"(?m)^names *:", read_text(path))]
    return child(folder, "data.yaml") or (named[0] if len(named) == 1 else None)


def _described_near(labels: Path) -> DataFile:
    """The classes and keypoints, from the nearest file that tells them: a data.yaml, a classes.txt or an obj.names."""
    levels = 2 if "labels" in map(str.lower, labels.parts[-2:]) else 1  # up to the data set's own folder
    for folder in (labels, *labels.absolute().parents[:levels]):
        path = data_file_in(folder)
        if path:
            return _read_data_file(path)
        path = child(folder, "classes.txt", "obj.names", "_darknet.labels")
        if path:
            return DataFile(names=[line.strip() for line in read_text(path).splitlines() if line.strip()] or None)
    return DataFile()


def counterpart(path: Path, old: str, new: str) -> Path | None:
    """Return the folder that has `new` for the last `old` of this path, as labels/val is to images/val."""
    for folder in (path, *path.parents):
        if folder.name.lower() == old:
            other = child(folder.parent, new)
            return other / path.relative_to(folder) if other and (other / path.relative_to(folder)).is_dir() else None
    return None


def has_rows(path: Path) -> bool:
    """Return whether a text file starts with a class's number and a box, and so is no list of names and no note."""
    with suppress(UserError):
        return bool(re.match(r"\s*[\d.]+[ \t,;]+[-\d.]", read_text(path, 64)))
    return False


def _names(described: DataFile) -> dict[int, str]:
    names = described.names if isinstance(described.names, dict) else dict(enumerate(described.names or ()))
    return {number: name or "" for number, name in names.items()}


def _read_data_file(path: Path) -> DataFile:
    described = validate(DataFile, read_document(path), path)
    empty = [number for number, name in _names(described).items() if not name.strip()]
    if empty:
        raise UserError(f"{path}: class {empty[0]} has an empty name; give it one under `names:`")
    return described


def _numbers(line: str, where: str) -> list[float]:
    try:
        if all(map(math.isfinite, values := [float(word) for word in line.split()])):
            return values
    except ValueError:
        pass
    raise UserError(f"{where}: expected the numbers `class x y w h` with spaces between, not {line[:60]!r}")


def _rows(path: Path) -> Rows:
    """A repeated row counts once, as in Ultralytics."""
    places: dict[str, str] = {}
    for number, line in enumerate(read_text(path, 64).splitlines(), 1):
        places.setdefault(line.strip(), f"{path}, line {number}")
    return {where: _numbers(line, where) for line, where in places.items() if line}


def _is_like_a_face(values: list[float]) -> bool:
    """Whether fifteen numbers fit a box and its five landmarks. A polygon's vertices go round, and turn back."""
    centre, size, *points = np.reshape(values[1:], (7, 2))
    labelled = [point for point in points if point.max() > 0]
    is_inside = all((abs(point - centre) <= 0.75 * size).all() for point in labelled)
    return is_inside and (len(labelled) < 5 or (points[1] - points[0]) @ (points[4] - points[3]) >= 0)


def _has_polygons(files: Iterable[Rows], described: DataFile) -> bool:
    """Whether a data set's rows are outlines. Seven vertices have as many numbers as a box with five landmarks."""
    rows = [values for file in files for values in file.values() if len(values) > 6 and len(values) % 2]
    if described.kpt_shape or not rows:
        return False
    return 2 * sum(len(values) == 15 and _is_like_a_face(values) for values in rows) <= len(rows)


def _as_box(polygon: list[float]) -> list[float]:
    vertices = np.reshape(polygon[1:], (-1, 2))
    low, high = vertices.min(0), vertices.max(0)
    return [polygon[0], *((low + high) / 2).tolist(), *(high - low).tolist()]


def _objects(rows: Rows, picture: Path, described: DataFile, has_polygons: bool) -> Iterator[Object]:
    (width, height), names = (rows and upright_size(picture)) or UNREADABLE_SIZE, _names(described)
    count, each = described.kpt_shape or (0, 0)
    lengths = {5: 0, 6: 0} | ({5 + count * each: each} if count else FIVE_POINTS)  # a sixth number is a score
    for where, values in rows.items():
        if has_polygons and len(values) > 6 and len(values) % 2:
            values = _as_box(values)
        if len(values) not in lengths:
            advice = "other than five keypoints need a data.yaml with their kpt_shape"
            raise UserError(f"{where}: {len(values)} numbers are no polygon, and no box with its keypoints; {advice}")
        kind, x, y, across, down = values[:5]
        if max(map(abs, values[1:5])) > 1.5:
            raise UserError(f"{where}: YOLO's `x y w h` are shares of the picture, from 0 to 1, and not pixels")
        if kind != int(kind) or kind < 0 or (names and kind not in names):
            raise UserError(
                f"{where}: {kind:g} is not the number of a class{f' (there are {len(names)})' * bool(names)}"
            )
        step = lengths[len(values)]
        keypoints = [values[start : start + step] for start in range(5, len(values), step)] if step else []
        points = [  # an unlabelled one has visibility 0, or lies at 0 or -1
            (point[0] * width, point[1] * height) if max(point[:2]) > 0 and min(point[2:], default=1) > 0 else None
            for point in keypoints
        ]
        corners = (x - across / 2) * width, (y - down / 2) * height, (x + across / 2) * width, (y + down / 2) * height
        is_face_order = len(points) != 5 or described.flip_idx in (None, MIRRORED)
        yield Object(names.get(int(kind), str(int(kind))), corners, points if is_face_order else ())


def _scenes_in(pictures: Path, described: DataFile, only: set[Path] | None = None) -> list[Scene]:
    """The pictures of a folder, or `only` some. Their labels are beside them, or in the `labels` beside `images`."""
    labels = counterpart(pictures, "images", "labels") or child(pictures, "labels") or pictures
    folder, rows, missing = PictureFolder(pictures), dict[Path, Rows](), []
    for path in files_in(labels, ".txt"):
        name = path.relative_to(labels).as_posix()
        found = folder.find(name)
        if found in rows:
            raise UserError(f"{labels} has two files for {found}; keep one")
        if found and (only is None or found in only):
            rows[found] = _rows(path)
        missing += [name] if not found and has_rows(path) else []
    refuse_missing(missing if only is None else [], labels, pictures)
    if not rows:
        raise UserError(f"no picture in {pictures} has a label file in {labels}")
    has_polygons = _has_polygons(rows.values(), described)
    objects = {path: list(_objects(file_rows, path, described, has_polygons)) for path, file_rows in rows.items()}
    return [
        Scene(path, folder.name_of(path), objects.get(path, [])) for path in folder.paths if not only or path in only
    ]


def _listed_scenes(listing: Path, described: DataFile) -> list[Scene]:
    """The pictures that a text file lists. Darknet's and CVAT's lists start each line with a `data/` of their own."""
    by_root: dict[Path, set[Path]] = {}
    missing = []
    for line in filter(None, map(str.strip, read_text(listing, 64).replace("\\", "/").splitlines())):
        paths = (listing.parent / name for name in (line, line.removeprefix("data/")))
        options = (spelling for path in paths for spelling in (path, path.with_suffix(path.suffix.upper())))
        path = next(filter(Path.is_file, options), None)
        if path:
            root = next((folder for folder in path.parents if folder.name.lower() == "images"), path.parent)
            by_root.setdefault(root, set()).add(path)
        else:
            missing.append(line)
    refuse_missing(missing, listing, listing.parent)
    return [scene for root, paths in by_root.items() for scene in _scenes_in(root, described, paths)]


def _faces(
    sources: Sequence[Path], described: DataFile, categories: Sequence[str] | None, named: Path
) -> list[LabelledPicture]:
    if described.flip_idx not in (None, MIRRORED) and len(described.flip_idx or ()) == 5:
        warn(f"by their flip_idx the keypoints of {named} are not the eyes, nose and mouth in turn, and are not used")
    scenes = [scene for path in sources for scene in (_scenes_in if path.is_dir() else _listed_scenes)(path, described)]
    return faces_of(scenes, _names(described).values(), categories, named)


def read_yolo(source: Path, categories: Sequence[str] | None) -> list[LabelledPicture]:
    """Read the labels of a folder of pictures, or of a file that lists some. A picture with no file has no face."""
    near = (counterpart(source, "images", "labels") or source) if source.is_dir() else source.parent
    return _faces([source], _described_near(near), categories, source)


def _ends_of(entry: str) -> list[str]:
    """The shorter ends of a path, whose first folders are often another machine's. Each keeps the split's name."""
    parts = PurePosixPath(entry.replace("\\", "/")).parts
    last = max((place for place, part in enumerate(parts) if part.lower() != "images"), default=0)
    return [str(PurePosixPath(*parts[first:])) for first in range(last + 1)]


def read_data_file(path: Path, splits: Sequence[str], categories: Sequence[str] | None) -> list[LabelledPicture]:
    """Read the first of these splits that a data.yaml has."""
    described = _read_data_file(path)
    sources: list[Path] = []
    entries = next(filter(None, (getattr(described, split) for split in splits)), None)
    if not entries:
        raise UserError(f"{path} has no `{splits[0]}:`; add it, or give the folder of the pictures")
    for entry in entries:
        options = [path.parent / (described.path or "") / entry, *(path.parent / end for end in _ends_of(entry))]
        found = next((option for option in options if option.exists()), None)
        if found is None:
            raise UserError(f"{path} names {entry}, which is not in {path.parent / (described.path or '')}")
        sources.append(child(found, "images") or found)
    return _faces(sources, described, categories, path)
