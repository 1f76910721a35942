"""What a run says: plain lines on standard output and in log.txt. Rank 0 only."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

_file: Path | None = None
_backlog: list[str] = []  # lines said before the run had a folder
_silent = False
_warnings: list[str] = []


def is_shown(always: bool = False) -> bool:
    """Return whether this process speaks now."""
    return os.environ.get("RANK", "0") == "0" and (always or not _silent)


@contextmanager
def silence() -> Iterator[None]:
    """Log nothing inside the block: for work that is repeated many times, and has given its notices once."""
    global _silent
    before, _silent = _silent, True
    try:
        yield
    finally:
        _silent = before


def log_to(path: Path | None) -> None:
    """Append the lines that are logged from now on, and any that are waiting, to this file."""
    global _file
    _file = path
    _record([])


def _record(lines: list[str]) -> None:
    _backlog.extend(lines)
    if _file is not None and _backlog:
        with open(_file, "a", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(f"{line}\n" for line in _backlog)
        _backlog.clear()


def log(line: str, screen: bool = True, always: bool = False) -> None:
    """Print a line on rank 0, and add it to log.txt. With no `screen`, only the latter. `always` beats `silence`."""
    if is_shown(always):
        if screen:
            tqdm.write(line)
            sys.stdout.flush()
        _record([line])


def warn(text: str) -> None:
    """Log something that a reader of the run's figures must know. It is said once, and result.json repeats it."""
    if text not in _warnings:
        _warnings.append(text)
        log(f"warning: {text}", always=True)


def warnings_so_far(forget: bool = False) -> list[str]:
    """Return what `warn` has said. With `forget`, the next run starts with none."""
    said = list(_warnings)
    if forget:
        _warnings.clear()
    return said


@contextmanager
def own_warnings() -> Iterator[None]:
    """Forget the warnings of this block at its end: those of one run in a sweep are not the next run's."""
    before = len(_warnings)
    try:
        yield
    finally:
        del _warnings[before:]


def format_count(count: float) -> str:
    """Write a count in three digits and a unit: 4.09G, 25.6M, 300k."""
    for unit, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= size * 0.9995:
            return f"{count / size:.3g}{unit}"
    return f"{count:.0f}"
