"""A run's record of the files that it wrote, so that --overwrite deletes those and nothing else."""

import itertools
import os
from contextlib import suppress
from pathlib import Path

from ..utils import files_by_name, owner_of, write_listeners

WRITTEN = "written.txt"  # a path on each line: a file, or the folder of an inner run
REPLACEMENT = "replacement"  # the subfolder in which a run works until it can take a trained run's place
LOG_START = "--- netcarve's log starts here; --overwrite keeps what is above ---\n"
_recording: dict[Path, set[Path]] = {}  # by the absolute folder of each open run: what its record lists


def written_by_run(folder: Path) -> list[Path]:
    """List what the folder's run wrote, but for its log. A run with no record is known by the names of its files."""
    if not (folder / WRITTEN).is_file():
        return files_by_name(folder, owner_of(folder))
    names = (Path(os.fsdecode(line)) for line in (folder / WRITTEN).read_bytes().splitlines() if line)
    return [folder / name for name in dict.fromkeys(names) if not name.is_absolute() and ".." not in name.parts]


def note_written(path: Path) -> None:
    """Add a path to the record of the innermost open run that it lies in, if there is one."""
    path = Path(os.path.abspath(path))
    folder = next((parent for parent in path.parents if parent in _recording), None)
    if folder is not None and path not in _recording[folder]:
        _recording[folder].add(path)
        with open(folder / WRITTEN, "ab") as file:
            file.write(os.fsencode(path.relative_to(folder)) + b"\n")


write_listeners.append(note_written)


def start_recording(folder: Path) -> None:
    """From now on, record what is written in a run's folder."""
    folder = Path(os.path.abspath(folder))
    earlier = written_by_run(folder) if owner_of(folder) else []
    _recording[folder] = set(earlier) if (folder / WRITTEN).is_file() else set()
    for path in earlier:
        note_written(path)


def stop_recording(folder: Path) -> None:
    """Undo `start_recording`."""
    _recording.pop(Path(os.path.abspath(folder)), None)


def files_of_run(folder: Path) -> list[Path]:
    """List the files of the folder's run and of its inner runs, but for its own log."""
    owner, files = owner_of(folder), []
    for path in [*written_by_run(folder), folder / WRITTEN] if owner else ():
        if path.is_dir() and not path.is_symlink() and owner_of(path) == owner:
            files += [*files_of_run(path), path / "log.txt", path / ".lock"]
        elif path.is_file():
            files.append(path)
    return files


def keep_foreign_log(folder: Path) -> None:
    """Mark the end of a log.txt that is there before any run: a user's notes, or a shell's redirected output."""
    path = folder / "log.txt"
    if path.is_file() and path.stat().st_size:
        with open(path, "a", encoding="utf-8") as file:
            file.write(f"\n{LOG_START}")


def _remove_emptied_folders(path: Path, top: Path) -> None:
    for parent in itertools.takewhile(lambda parent: parent != top, path.parents):
        with suppress(OSError):  # it holds something else
            parent.rmdir()


def delete_run(folder: Path) -> None:
    """Delete a run's files, the folders that this empties, and its part of log.txt."""
    for path in files_of_run(folder):
        path.unlink(missing_ok=True)
        _remove_emptied_folders(path, folder)
    path = folder / "log.txt"
    if path.is_file():
        before, mark, _ = path.read_bytes().rpartition(LOG_START.rstrip().encode())
        os.truncate(path, len(before + mark) + bool(mark))


def replace_run(folder: Path) -> None:
    """Delete the folder's run, and move the finished one in its subfolder REPLACEMENT into its place."""
    new = folder / REPLACEMENT
    delete_run(folder)
    with open(folder / "log.txt", "ab") as log:
        log.write((new / "log.txt").read_bytes())
    (new / "log.txt").unlink()
    (new / ".lock").unlink(missing_ok=True)
    for path in sorted(path for path in new.rglob("*") if not path.is_dir()):
        target = folder / path.relative_to(new)
        target.parent.mkdir(parents=True, exist_ok=True)
        os.replace(path, target)
        _remove_emptied_folders(path, folder)
