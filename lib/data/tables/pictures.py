"""Finding the picture that a table's cell names. A name may lack its folder and its extension."""

import filecmp
import os
import re
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from ...utils import UserError, format_list
from ..folders import each_picture, is_picture, shared_length, split_named
from ..groups import MASK_FOLDER


def _parts(path: str) -> list[str]:
    """A path's folders and its name, from the name backwards. Tables are often written on another system."""
    return re.split(r"[/\\]", unicodedata.normalize("NFC", path).casefold())[::-1]


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if is_picture(name) else name


class PictureFinder:
    """Finds the pictures at any depth below a table's folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        paths = defaultdict(list)
        for path in sorted(each_picture(self.folder)):
            paths[_stem(_parts(path)[0])].append(path)
        return dict(paths)

    def _as_written(self, cell: str) -> str | None:
        """A table in a folder such as annotations/ often has paths from the folder above."""
        relative = cell.replace("\\", "/")
        folders = (self.folder, self.folder.parent) if "/" in relative else (self.folder,)
        paths = (os.path.normpath(os.path.join(folder, relative)) for folder in folders)
        return next((path for path in paths if is_picture(os.path.basename(path)) and os.path.isfile(path)), None)

    def has(self, cell: str) -> bool:
        """Return whether the cell names any picture."""
        return bool(self._as_written(cell)) or _stem(_parts(cell)[0]) in self._by_stem

    def split_of(self, path: str) -> str | None:
        """Return the split that the first folder on the way to a picture is named after, if any."""
        first, *rest = Path(os.path.relpath(path, self.folder)).parts
        return split_named(first) if rest else None

    def find(self, cell: str, split: str | None) -> str | None:
        """Return the path of the picture that a cell of this split's table names, or None if there is none."""
        path = self._as_written(cell)
        if path:
            return path
        wanted = _parts(cell)
        paths = self._by_stem.get(_stem(wanted[0]), [])
        paths = [path for path in paths if not self._is_elsewhere(path, wanted, split)]

        def likeness(path: str) -> tuple[int, bool, bool, bool]:
            parts = _parts(path)
            is_mask = any(re.fullmatch(MASK_FOLDER, folder) for folder in parts[1:3])
            shared_folders = shared_length([parts[1:], wanted[1:]])
            return shared_folders, parts[0] == wanted[0], self.split_of(path) == (split or "train"), not is_mask

        if len(paths) > 1:
            best = max(map(likeness, paths))
            paths = [path for path in paths if likeness(path) == best]
        if not all(filecmp.cmp(paths[0], other, shallow=False) for other in paths[1:]):
            raise UserError(f"the table's {cell} may be {format_list(paths, 3)}; write each picture's folder into it")
        return paths[0] if paths else None

    def _is_elsewhere(self, path: str, wanted: list[str], split: str | None) -> bool:
        """Whether it is only a namesake: a missing train/7.jpg is not test/7.jpg, nor is cat/7.jpg dog/7.jpg."""
        if split and {split, self.split_of(path)} == {"train", "test"}:
            return True
        return len(wanted) > 1 and wanted[1] != _parts(path)[1] and wanted[1] in self._folder_names

    @cached_property
    def _folder_names(self) -> set[str]:
        return {_parts(path)[1] for paths in self._by_stem.values() for path in paths}
