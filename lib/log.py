"""What a run says: plain lines on standard output and in log.txt, and a progress bar on a terminal. Rank 0 only."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

__all__ = ["Progress", "say"]

QUIET_SECONDS = 10
_file: Path | None = None
_backlog: list[str] = []  # lines said before the run had a folder
_silent = False


def _speaks(always: bool = False) -> bool:
    return os.environ.get("RANK", "0") == "0" and (always or not _silent)


@contextmanager
def silence() -> Iterator[None]:
    """For work that is repeated many times, and has said its notices once."""
    global _silent
    before, _silent = _silent, True
    try:
        yield
    finally:
        _silent = before


def log_to(path: Path | None) -> None:
    global _file
    _file = path
    _record([])


def _record(lines: list[str]) -> None:
    _backlog.extend(lines)
    if _file is not None and _backlog:
        with open(_file, "a", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(f"{line}\n" for line in _backlog)
        _backlog.clear()


def say(line: str, screen: bool = True, always: bool = False) -> None:
    if _speaks(always):
        if screen:
            tqdm.write(line)
            sys.stdout.flush()
        _record([line])


def amount(count: float) -> str:
    """4.09G, 25.6M, 300k."""
    for unit, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= size * 0.9995:
            return f"{count / size:.3g}{unit}"
    return f"{count:.0f}"


class Progress:
    """A bar with an ETA on a terminal. Elsewhere, and in log.txt, `report` leaves a line with the same ETA."""

    def __init__(self, total: int, done: int = 0, unit: str = "step") -> None:
        self._total, self._first, self._done, self._unit = total, done, done, unit
        self._began = self._reported = time.monotonic()
        self._shown = _speaks() and sys.stderr.isatty()
        self._bar = tqdm(
            total=total, initial=done, unit=unit, leave=False, dynamic_ncols=True, smoothing=0, disable=not self._shown
        )

    def advance(self, count: int = 1) -> None:
        self._done += count
        self._bar.update(count)

    def report(self, text: str) -> None:
        self._reported = time.monotonic()
        pace = (self._reported - self._began) / max(1, self._done - self._first)
        left = tqdm.format_interval(pace * (self._total - self._done))
        self._bar.set_postfix_str(text, refresh=False)
        say(f"{self._unit} {self._done}/{self._total}  {text}  eta {left}", screen=not self._shown)

    def tick(self, text: str) -> None:
        """Advance by one, and report if it has been quiet for a while."""
        self.advance()
        if time.monotonic() - self._reported > QUIET_SECONDS:
            self.report(text)

    def close(self) -> None:
        self._bar.close()
