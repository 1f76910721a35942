"""A picture with its faces, and finding the picture that a label means."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import ExifTags

from ...data import find_pictures, open_header, open_picture
from ...utils import UserError, format_list

MAX_MEGABYTES = 512  # of a label file
ROW = 15  # two corners, five points, and 1 if it has those points, else -1
NO_POINTS = [-1.0] * 11


@dataclass(frozen=True)
class LabelledPicture:
    """A picture's file and its faces."""

    path: Path
    name: str  # from its images/ folder, with forward slashes
    faces: np.ndarray  # [face, ROW], in pixels
    difficult: tuple[int, ...] = ()  # the faces that scoring ignores
    crowds: np.ndarray = field(default_factory=lambda: np.zeros((0, 4)))  # corners of regions that scoring ignores
    id: int | None = None  # of the file's content, once that has been read


def key_of(name: str) -> str:
    """Return `event/stem`, which is also the name of a picture's prediction file."""
    return str(PurePosixPath(name).with_suffix(""))


def in_name_order(pictures: Iterable[LabelledPicture]) -> list[LabelledPicture]:
    """Sort pictures in one way for all formats, some of which have no order and some no subfolders."""
    return sorted(pictures, key=lambda picture: (PurePosixPath(picture.name).stem, picture.name))


def child(folder: Path, *names: str) -> Path | None:
    """Return the first of these lower-case names that the folder has, in whichever case."""
    entries = {entry.lower(): entry for entry in sorted(os.listdir(folder))} if folder.is_dir() else {}
    return next((folder / entries[name] for name in names if name in entries), None)


def files_in(folder: Path, suffix: str, deep: bool = True) -> list[Path]:
    """List the files with this suffix in either case, but for hidden ones and those in hidden folders."""
    paths = (path for path in folder.glob("**/*" if deep else "*") if path.suffix.lower() == suffix and path.is_file())
    return sorted(path for path in paths if not any(part[0] == "." for part in path.relative_to(folder).parts))


def upright_size(path: Path) -> tuple[int, int] | None:
    """Return a picture's width and height once its EXIF data have turned it, or None if it cannot be read."""
    try:
        with open_header(str(path)) as picture:
            if (
                picture.format == "TIFF"
            ):  # Pillow turns it itself, in some versions as it opens and in others as it loads
                return open_picture(path).size
            is_on_its_side = picture.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return (picture.height, picture.width) if is_on_its_side else picture.size
    except Exception:  # each of Pillow's decoders has its own ways to fail; the picture is named when it is read
        return None


def _parts(name: str) -> tuple[str, ...]:
    return PurePosixPath(os.path.splitext(name.replace("\\", "/"))[0]).parts or ("",)


class PictureFolder:
    """The pictures under a folder."""

    def __init__(self, root: Path) -> None:
        self.root, self.paths = root, [Path(path) for path in find_pictures(root)]
        self._by_key: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        self._by_end: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        for path in self.paths:
            parts = _parts(self.name_of(path))
            self._by_key[parts].append(path)
            for start in range(1, len(parts)):
                self._by_end[parts[start:]].append(path)

    def name_of(self, path: Path) -> str:
        """Return a picture's path from the root."""
        return path.relative_to(self.root).as_posix()

    def find(self, name: str) -> Path | None:
        """Return the picture that a label, or a label's file, of this name is for.

        The suffix may differ, and one of the two may lack the folders that the other starts with.
        """
        parts = _parts(name)
        shorter = (self._by_key.get(parts[start:]) for start in range(1, len(parts)))
        found = self._by_key.get(parts) or self._by_end.get(parts) or next(filter(None, shorter), [])
        found = [path for path in found if name.lower().endswith(path.name.lower())] or found
        if len(found) > 1:
            raise UserError(f"the labels of {name} fit several pictures: {format_list(found, 3)}; rename all but one")
        return found[0] if found else None


def refuse_missing(names: list[str], source: Path, root: Path) -> None:
    """Raise a UserError that names all the pictures which are labelled and not there, if there are any."""
    if names:
        raise UserError(f"{len(names)} of the pictures in {source} are not in {root}: {format_list(names)}")
