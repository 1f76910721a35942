"""How the run of this process is taken up again: by a command that the user types, or by torchrun's restart."""

import hashlib
import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..utils import UserError, atomic, owner_of
from .run_files import REPLACEMENT

ROOT = Path(__file__).resolve().parents[2]
folder: Path | None = None  # of the run that is open
command: str | None = None  # that resumes it


def latest(script: str) -> Path:
    """Return the path of the link to the script's newest finished run. One with no model never follows one with."""
    return Path("runs", script, "latest")


def last_started(script: str) -> Path:
    """Return the path of the link to the run that a plain --resume continues."""
    return Path("runs", script, "last-started")


def point_link(link: Path, home: Path) -> None:
    """Make one of those links lead to a folder. A read-only directory, or a system without links, goes without."""
    with suppress(OSError):
        link.parent.mkdir(parents=True, exist_ok=True)
        target = home.resolve()
        fresh = link.with_name(f".{link.name}-{os.getpid()}")
        fresh.symlink_to(target.name if target.parent == link.parent.resolve() else target)
        try:
            os.replace(fresh, link)
        finally:
            fresh.unlink(missing_ok=True)


def folder_to_resume(script: str, out: str | None) -> Path | None:
    """Return where the run lies that --resume continues. One that is to replace another is still in a subfolder."""
    links = (link.resolve() for link in (last_started(script), latest(script)) if link.is_dir())
    home = Path(out) if out else next(links, None)
    if not (home and owner_of(home) and (home / REPLACEMENT).is_dir()):
        return home
    if not owner_of(home / REPLACEMENT):
        raise UserError(f"the run that was to replace the one in {home} has saved no settings; give its command again")
    return home / REPLACEMENT


def _note() -> Path | None:
    """A file for this command line, in the folder that torchrun keeps for all attempts of one launch."""
    attempt = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent
    if not attempt.name.startswith("attempt_"):
        return None
    return attempt.with_name(f"netcarve-{hashlib.sha256(repr(sys.argv).encode()).hexdigest()[:16]}")


def earlier_attempt() -> str | None:
    """Return the run folder that this command had opened before torchrun restarted it."""
    note = _note()
    return os.fsdecode(note.read_bytes()) if note and note.exists() else None


def command_line(script: str, subcommand: str | None, flags: Sequence[str]) -> str:
    """Return the command that starts the script with these flags, as this process was started."""
    processes, here = (int(os.environ.get(name, "1")) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    words = [sys.argv[0]]
    if __package__ != "lib.runs":  # installed
        words = ["-m", "netcarve", script if Path(sys.argv[0]).parent == ROOT else sys.argv[0]]
    launcher = "python" if processes == 1 else f"torchrun --nproc_per_node={here}"
    launcher += " [your flags for the nodes]" if processes > here else ""
    return f"{launcher} {shlex.join([*words, *filter(None, [subcommand]), *flags])}"


def opened(home: Path, script: str, subcommand: str | None) -> None:
    """Note the command that resumes this run, for the user and for torchrun's restart."""
    global folder, command
    folder, command = home, command_line(script, subcommand, ["--resume", "--out", str(home)])
    note = _note()
    if note and os.environ.get("LOCAL_RANK", "0") == "0":
        with suppress(OSError), atomic(note) as file:  # without it, a restart begins a new run
            file.write(os.fsencode(folder.absolute()))


def closed() -> None:
    """Note that no run is left to resume."""
    global folder, command
    folder = command = None
