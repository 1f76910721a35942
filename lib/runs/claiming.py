"""Finding room for a run: a new folder, or one whose content the flags allow it to continue or to replace."""

import json
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import filelock

from ..utils import UserError, files_by_name, format_list, log_to, owner_of
from .inputs import RECORD, read_record
from .records import read_settings
from .run_files import REPLACEMENT, WRITTEN, delete_run, files_of_run, keep_foreign_log

LINGERING_SECONDS = 8  # a killed run's loader workers hold its lock until they notice


def new_folder(script: str) -> Path:
    """Make runs/SCRIPT/TIME."""
    stamp, attempt = time.strftime("%Y%m%d-%H%M%S"), 1
    while True:
        folder = Path("runs", script, stamp if attempt == 1 else f"{stamp}-{attempt}")
        try:
            folder.mkdir(parents=True)
            return folder
        except OSError as error:
            if not folder.is_dir():
                raise UserError(f"cannot write to {folder}: {error.strerror}; choose another --out") from None
        attempt += 1


def lock_folder(folder: Path, resume: bool) -> filelock.BaseFileLock:
    """Make the folder, and keep other runs out of it until the lock is released."""
    lock = filelock.FileLock(folder / ".lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(NotImplementedError):  # some cluster file systems have no locks
            lock.acquire(timeout=LINGERING_SECONDS if resume else 0)
    except filelock.Timeout:
        raise UserError(f"another run is writing to {folder}; wait for it, or choose another --out") from None
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}; choose another --out") from None
    return lock


def has_model(folder: Path) -> bool:
    """Return whether the folder's run, or a run inside it, has written a model.pt."""
    return any(path.name == "model.pt" for path in files_of_run(folder))


def has_made_model(folder: Path) -> bool:
    """Return whether the folder's run, or a run inside it, has weights that it trained or changed itself."""
    has_file = any(path.name in ("model.pt", "last.pt", "pruned.pt") for path in files_of_run(folder))
    return has_file and read_record(folder).get("makes_model", True)


def has_inner_run_cut_short(folder: Path) -> bool:
    """Return whether --max-steps has stopped the training of a run inside this one."""
    results = (path for path in files_of_run(folder) if path.name == "result.json" and path.parent != folder)
    return any(json.loads(path.read_bytes()).get("cut_short") for path in results)


def is_trial(folder: Path) -> bool:
    """Return whether the folder's run has --max-steps, and has not trained to the end of its schedule."""
    result = folder / "result.json"
    if result.is_file():
        return bool(json.loads(result.read_bytes()).get("cut_short"))
    return read_settings(folder).get("max-steps") is not None


def remove_empty_replacement(home: Path) -> None:
    """Remove a run that was to replace the one in `home`, if it has no model yet. --resume then finds the old run."""
    folder = home / REPLACEMENT
    if owner_of(folder) and not has_made_model(folder):
        log_to(None)
        delete_run(folder)
        for name in ("log.txt", ".lock"):
            (folder / name).unlink(missing_ok=True)
        with suppress(OSError):  # it holds a file of the user's
            folder.rmdir()


def _refuse_to_lose_inputs(folder: Path, settings: Mapping[str, object]) -> None:
    """Refuse if any setting is the path of a file of the folder's run, or of a folder in it that has some."""
    doomed = {path.resolve() for path in files_of_run(folder)}
    for key, given in settings.items():
        for value in given if isinstance(given, list) else [given]:
            if key != "data-dir" and isinstance(value, str) and os.path.isabs(value):
                source = Path(value).resolve()
                if source.is_relative_to(folder.resolve()) and any(path.is_relative_to(source) for path in doomed):
                    raise UserError(f"--out holds this run's own --{key}, which would be lost; choose another --out")


def make_room(
    folder: Path,
    script: str,
    settings: Mapping[str, object],
    *,
    resume: bool,
    overwrite: bool,
    is_inner: bool,
    makes_model: bool,
) -> Path:
    """Return the folder that the run works in, or refuse. A run that replaces a trained one works in a subfolder."""
    owner = owner_of(folder)
    held = [path.relative_to(folder).parts[0] for path in files_by_name(folder, owner or script, is_new=not owner)]
    can_resume = resume and "last.pt" in held
    if owner not in (None, script) and not can_resume:
        raise UserError(f"{folder} already holds a run of {owner}; choose another --out")
    if not resume:
        _refuse_to_lose_inputs(folder, settings)
    elif "model.pt" in held and not can_resume and not is_inner and ("result.json" in held or not owner):
        raise UserError(f"{folder} holds a model.pt but no last.pt to resume from; choose another --out")
    if owner is None:
        held += [name for name in (RECORD, "script.txt", WRITTEN) if (folder / name).exists()]
        if held and not is_inner and not can_resume:
            lost = format_list(dict.fromkeys(held), 3)
            raise UserError(f"{folder} is no run folder, and {lost} would be lost; give another --out")
        keep_foreign_log(folder)
    elif overwrite and not is_inner and has_made_model(folder):
        if not makes_model:
            raise UserError(f"{folder} holds a trained model, and this run trains none; choose another --out")
        folder = folder / REPLACEMENT
        folder.mkdir(exist_ok=True)
        delete_run(folder)
    elif overwrite:
        delete_run(folder)
    elif not resume:
        raise UserError(f"{folder} already holds a run; add --resume or --overwrite, or choose another --out")
    return folder
