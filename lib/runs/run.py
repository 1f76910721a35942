"""The run folder: claiming it, and writing its records. Every rank holds a Run, and only rank 0's writes."""

import hashlib
import json
import os
import platform
import shutil
import subprocess
import textwrap
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import filelock
import torch
import yaml

from .. import __version__, distributed
from ..utils import (
    FORMAT_VERSION,
    UserError,
    atomic,
    end_progress,
    files_by_name,
    format_list,
    header,
    log,
    log_to,
    owner_of,
    read_checkpoint,
    warnings_so_far,
    write_checkpoint,
    write_csv,
    write_json,
    write_text,
)
from . import resuming
from .identity import identify
from .inputs import RECORD, DataRecord, input_digests, library_digest, read_record, refuse_other_data, seedless_digests
from .progress import describe_epoch, describe_outcome, plot_curves
from .resuming import ROOT
from .run_files import (
    REPLACEMENT,
    WRITTEN,
    delete_run,
    files_of_run,
    keep_foreign_log,
    note_written,
    replace_run,
    start_recording,
    stop_recording,
)

Result = dict[str, Any]  # the content of a result.json
# A resumed run that trains on with other values of these is another experiment than a run that had them throughout.
RESULT_CHANGING = ("epochs", "lr", "pretrain-lr", "source-lr", "clip-grad", "precision", "loss-scale", "accumulate")
OPTIMIZERS = ("sgd", "adam", "adamw", "lamb", "rmsprop", "muon")  # the choices of --optimizer
LINGERING_SECONDS = 8  # a killed run's loader workers hold its lock until they notice


@cache
def _commit() -> str | None:
    if (ROOT / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            describe = ["git", "-C", str(ROOT), "describe", "--always", "--dirty", "--abbrev=12"]
            return subprocess.run(describe, capture_output=True, text=True, timeout=10, check=True).stdout.strip()
    return None


def _environment() -> dict[str, Any]:
    versions = {"netcarve": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    return versions | {"format": FORMAT_VERSION, "commit": _commit(), "processes": distributed.world_size()}


def _new_folder(script: str) -> Path:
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


def _has_model(folder: Path) -> bool:
    return any(path.name == "model.pt" for path in files_of_run(folder))


def _holds_own_model(folder: Path) -> bool:
    """Whether the folder's run, or one inside it, has a model that it made."""
    has_file = any(path.name in ("model.pt", "last.pt", "pruned.pt") for path in files_of_run(folder))
    return has_file and read_record(folder).get("makes_model", True)


def drop_empty_replacement() -> None:
    """After a mistake, remove a run that was to replace another and has no model yet. --resume then finds the old."""
    folder = resuming.folder and resuming.folder / REPLACEMENT
    if folder and distributed.is_main() and owner_of(folder) and not _holds_own_model(folder):
        log_to(None)
        shutil.rmtree(folder, ignore_errors=True)


class Run:
    """A claimed run folder. `out` None makes a new one under runs/SCRIPT. A run with a `parent` lies inside that.

    A run that `makes_model` trains or changes one, and only such a run may replace one that did. An `aside`, such as a
    prediction, moves no link, and nor does a run that is not `linked`. `script_file` is the file that runs. A resume is
    refused if the `data` have changed. `typed` are the flags that repeat the run, if its config.yaml is not needed.
    """

    def __init__(
        self,
        script: str,
        out: str | Path | None,
        settings: Mapping[str, Any],
        *,
        resume: bool = False,
        overwrite: bool = False,
        parent: "Run | None" = None,
        aside: bool = False,
        makes_model: bool = True,
        linked: bool = True,
        script_file: str | Path | None = None,
        data: DataRecord | None = None,
        typed: Sequence[str] | None = None,
    ) -> None:
        self.script, self.resume, self.parent, self.aside = script, resume, parent, aside or not linked
        self.settings, self.makes_model = dict(settings), makes_model and not (aside or settings.get("bench"))
        self._is_point = False  # of a sweep
        self.own_metrics: Result = {}  # what the loop knows of the result: its optimiser, and a script's own metrics
        self._script_text: bytes = (
            parent._script_text if parent else Path(script_file).read_bytes() if script_file else b""
        )
        self._board: Any = None
        self._curves: Sequence[Mapping[str, float]] = ()
        self._locks: list[filelock.BaseFileLock] = []
        self._record: dict[str, Any] = {}
        try:
            self.folder, self.resume = distributed.on_main(lambda: (self._claim(out, overwrite, data), resume))
        except UserError:
            self._unlock()
            raise
        flags = ["--config", str(self.home / "config.yaml")] if typed is None else typed
        self.command = resuming.command_line(script, self.settings.get("command"), flags)  # that repeats it
        if parent is None:
            resuming.opened(self.home, script, self.settings.get("command"))

    @property
    def home(self) -> Path:
        """Where the run lies when it has finished."""
        is_replacement = self.folder.name == REPLACEMENT and owner_of(self.folder.parent)
        return self.folder.parent if is_replacement else self.folder

    @property
    def _config(self) -> str:
        content = self.settings | {"environment": _environment()}
        return header(f"{self.script}.py") + yaml.safe_dump(content, sort_keys=False, allow_unicode=True)

    def _lock(self, folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._locks.append(filelock.FileLock(folder / ".lock"))
            with suppress(NotImplementedError):  # some cluster file systems have no locks
                self._locks[-1].acquire(timeout=LINGERING_SECONDS if self.resume else 0)
        except filelock.Timeout:
            raise UserError(f"another run is writing to {folder}; wait for it, or choose another --out") from None
        except OSError as error:
            raise UserError(f"cannot write to {folder}: {error.strerror}; choose another --out") from None

    def _unlock(self) -> None:
        while self._locks:
            self._locks.pop().release()

    def _claim(self, out: str | Path | None, overwrite: bool, data: DataRecord | None) -> Path:
        summary = data.summary() if data else None
        if summary and self.resume and out and owner_of(Path(out)):
            refuse_other_data(Path(out), summary)
        self.folder = _new_folder(self.script) if out is None else Path(out)
        self._lock(self.home)
        self._make_room(overwrite)
        if self.folder != self.home:
            self._lock(self.folder)
        self._record = self._new_record()
        if self.parent:
            note_written(self.folder)
        start_recording(self.folder)
        # A finished run keeps the settings that made its result, until it trains on.
        if not (self.resume and (self.folder / "result.json").exists()):
            self._write_records()
        if summary:
            write_json(self.folder / "data.json", summary)
        log_to(self.folder / "log.txt")
        if self.parent is None:
            log(
                f"run folder: {self.folder}"
                + f", until it replaces the run in {self.home}" * (self.folder != self.home)
            )
            if not (self.aside or self.settings.get("bench")):
                resuming.point_link(resuming.last_started(self.script), self.home)
        return self.folder

    def _new_record(self) -> dict[str, Any]:
        """A resume is refused if a file that the run has read has changed."""
        inherited = self.parent._record["inputs"] if self.parent else {}
        same = {flag for flag in inherited if self.parent and self.parent.settings[flag] == self.settings.get(flag)}
        inputs = input_digests({flag: value for flag, value in self.settings.items() if flag not in same})
        inputs |= {flag: inherited[flag] for flag in same}
        record: dict[str, Any] = {
            "script": hashlib.sha256(self._script_text).hexdigest()[:16],
            "library": library_digest(),
        }
        record |= {"inputs": inputs, "seedless_inputs": seedless_digests(self.settings), "before_resume": []}
        record |= {"makes_model": self.makes_model}
        if not (self.resume and owner_of(self.folder)):
            return record
        before = read_record(self.folder) or record
        if changed := [f"--{flag}" for flag, digest in before["inputs"].items() if inputs.get(flag) != digest]:
            raise UserError(
                f"the file of {changed[0]} has changed since this run began; restore it, or start a new run"
            )
        settings = yaml.safe_load((self.folder / "config.yaml").read_bytes())
        changes = [
            f"{flag}={settings[flag]}"
            for flag in RESULT_CHANGING
            if settings.get(flag) not in (None, self.settings.get(flag))
        ]
        if before["script"] != record["script"]:
            is_edited = before["library"] == record["library"]  # and not upgraded
            if is_edited and any(self.folder.glob("*/result.json")):
                raise UserError("the script has changed since some of these runs ended; restore it from script.txt")
            changes.append(f"script={before['script'][:6]}")
        has_trained = any(path.name == "last.pt" for path in files_of_run(self.folder))
        return record | {"before_resume": before["before_resume"] + [" ".join(changes)] * bool(changes and has_trained)}

    def _write_records(self) -> None:
        write_text(self.folder / "config.yaml", self._config)
        write_json(self.folder / RECORD, self._record)
        if self.parent is None and self._script_text:
            with atomic(self.folder / "script.txt") as file:
                file.write(self._script_text)

    def _make_room(self, overwrite: bool) -> None:
        folder, script = self.folder, f"{self.script}.py"
        owner = owner_of(folder)
        held = [path.relative_to(folder).parts[0] for path in files_by_name(folder, owner or script, is_new=not owner)]
        if owner not in (None, script) and not (self.resume and "last.pt" in held):
            raise UserError(f"{folder} already holds a run of {owner}; choose another --out")
        if not self.resume:
            self._spare_inputs(folder)
        elif "model.pt" in held and "last.pt" not in held and not self.parent and ("result.json" in held or not owner):
            raise UserError(f"{folder} holds a model.pt but no last.pt to resume from; choose another --out")
        if owner is None:
            held += [name for name in (RECORD, "script.txt", WRITTEN) if (folder / name).exists()]
            if held and self.parent is None and not (self.resume and "last.pt" in held):
                lost = format_list(dict.fromkeys(held), 3)
                raise UserError(f"{folder} is no run folder, and {lost} would be lost; give another --out")
            keep_foreign_log(folder)
        elif overwrite and self.parent is None and _holds_own_model(folder):
            if not self.makes_model:
                raise UserError(f"{folder} holds a trained model, and this run trains none; choose another --out")
            self.folder = folder / REPLACEMENT
            self.folder.mkdir(exist_ok=True)
            delete_run(self.folder)
        elif overwrite:
            delete_run(folder)
        elif not self.resume:
            raise UserError(f"{folder} already holds a run; add --resume or --overwrite, or choose another --out")

    def _spare_inputs(self, folder: Path) -> None:
        """Refuse if any setting is the path of a file of the folder's run, or of a folder in it that has some."""
        doomed, here = {path.resolve() for path in files_of_run(folder)}, folder.resolve()
        for key, given in self.settings.items():
            for value in given if isinstance(given, list) else [given]:
                if key != "data-dir" and isinstance(value, str) and os.path.isabs(value):
                    source = Path(value).resolve()
                    if source.is_relative_to(here) and any(path.is_relative_to(source) for path in doomed):
                        raise UserError(
                            f"--out holds this run's own --{key}, which would be lost; choose another --out"
                        )

    def inner(self, name: str, **changes: Any) -> "Run":
        """Open a run in a subfolder, with some settings of its own."""
        return Run(self.script, self.folder / name, self.settings | changes, resume=self.resume, parent=self)

    def point(self, name: str, **changes: Any) -> "Run":
        """Open the `inner` run of one point of a sweep."""
        run = self.inner(name, **changes)
        run._is_point = True
        return run

    def shared_folder(self, name: str) -> Path:
        """Return the subfolder of a stage that all points of a sweep share, or else this run's own."""
        return (self.parent if self.parent and self._is_point else self).folder / name

    def shared(self, name: str) -> "Run":
        """Open the run in that subfolder."""
        settings = (self.parent if self.parent and self._is_point else self).settings
        return Run(self.script, self.shared_folder(name), settings, resume=self.resume, parent=self)

    def fresh_inner(self, name: str) -> "Run":
        """Open a run in a subfolder that has nothing to resume, in place of any that is there."""
        return Run(self.script, self.folder / name, self.settings, overwrite=True, parent=self)

    def subfolder(self, name: str) -> Path:
        """Make a subfolder for one of several results that share this run's log."""
        self.inner(name).close()
        return self.folder / name

    def finished(self, name: str) -> dict[str, Any] | None:
        """Return the result of an inner run, if this one is resumed and that one is done."""
        path = self.folder / name / "result.json"
        return distributed.on_main(lambda: json.loads(path.read_text()) if self.resume and path.exists() else None)

    @property
    def board(self) -> Any:
        """Rank 0's TensorBoard writer."""
        if self._board is None:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(self.folder / "tb"))
            for events in (self.folder / "tb").glob("events.out.tfevents.*"):
                note_written(events)
            self._board.add_text("settings", textwrap.indent(self._config, "    "))  # indented, Markdown leaves it be
        return self._board

    def note_optimizer(self, name: str, rates: Sequence[float]) -> None:
        """Record the optimiser that really runs, which a copy of a script may have built without the flags."""
        if self.resume or self.parent or self.settings.get("optimizer") is None:
            return
        if self.settings["optimizer"] != name or (len(rates) == 1 and rates[0] != self.settings.get("lr")):
            self.settings |= {"optimizer": name if name in OPTIMIZERS else None, "lr": rates[0]}
            distributed.on_main(self._write_records)

    def load_state(self, kind: str) -> dict[str, Any] | None:
        """Return what `save_state` last wrote, if this run is a resumed one."""
        path = self.folder / "last.pt"
        if not self.resume:
            return None
        if distributed.on_main(path.exists):
            return read_checkpoint(path, kind)
        log(f"no checkpoint in {self.folder} yet; starting from the beginning")
        return None

    def save_state(self, kind: str, state: dict[str, Any]) -> None:
        """Write last.pt. All ranks must call it."""

        def write() -> None:
            write_checkpoint(self.folder / "last.pt", kind, state)
            if (self.folder / "result.json").exists():  # a finished run that goes on has outdated it
                self._write_records()
                (self.folder / "result.json").unlink()

        distributed.on_main(write)

    def record(self, history: Sequence[Mapping[str, float]], position: int) -> None:
        """Rewrite metrics.csv, and send its last row to TensorBoard."""
        if distributed.is_main():
            write_csv(self.folder / "metrics.csv", history)
            for name, value in history[-1].items():
                self.board.add_scalar(name, value, position)
            self.board.flush()

    def record_epoch(self, history: Sequence[Mapping[str, float]], epochs: int) -> None:
        """Record the history's last row, and log it as one line."""
        self.record(history, int(history[-1]["step"]))
        log(describe_epoch(history[-1], epochs))

    def record_curves(self, history: Sequence[Mapping[str, float]]) -> None:
        """Write metrics.csv. curves.png follows at the end, when the original's score is known."""
        if distributed.is_main():
            write_csv(self.folder / "metrics.csv", history)
            self._curves = history if history[-1]["step"] else ()

    def _plot_curves(self, result: Mapping[str, Any]) -> None:
        if self._curves:
            plot_curves(self._curves, result, self.folder / "curves.png")
            self._curves = ()

    def finish(self, result: Mapping[str, Any], failure: str | None = None) -> Result:
        """Write result.json, with what the run is, its warnings and the script's own metrics. Give up the folder.

        With a `failure`, such as a missed budget, the files stay, take no other run's place, and a UserError follows.
        """
        result = self.own_metrics | dict(result) | ({"warnings": said} if (said := warnings_so_far()) else {})
        self._plot_curves(result)
        if self.folder != self.home and not distributed.on_main(lambda: _has_model(self.folder)):
            failure = f"this run has made no model, so the one in {self.home} stays"
        result |= {"failure": failure} if failure else {}
        if distributed.is_main():
            result = identify(f"{self.script}.py", self.settings, self.folder, result) | result
            write_json(self.folder / "result.json", result)
            if self.parent is None:
                self._conclude(result, is_success=not failure)
        self.close()
        if failure:
            raise UserError(f"{failure}; the files are in {self.folder}")
        return dict(result)

    def _conclude(self, result: Result, is_success: bool) -> None:
        if "warnings" in result:
            log(f"see the {len(result['warnings'])} warning(s) above; result.json repeats them")
        if (self.folder / "model.pt").exists():
            log(f"model: {(self.home if is_success else self.folder) / 'model.pt'}")
        if outcome := describe_outcome(result):
            log(f"result: {outcome}")
        if not is_success:
            return
        if self.folder != self.home:
            self._stop_writing()
            self._locks.pop().release()
            self.folder = self.folder.parent
            replace_run(self.folder)
        link = resuming.latest(self.script)
        has_weights = self.makes_model or self.settings.get("init") or self.settings.get("pretrained")
        if not self.aside and ((has_weights and _has_model(self.folder)) or not _has_model(link)):
            resuming.point_link(link, self.folder)

    def _stop_writing(self) -> None:
        if self._board is not None:
            self._board.close()
            self._board = None
        stop_recording(self.folder)
        log_to(self.parent.folder / "log.txt" if self.parent and distributed.is_main() else None)

    def close(self) -> None:
        """Give up the folder, with no result."""
        self._plot_curves({})
        self._stop_writing()
        self._unlock()
        if self.parent is None:
            resuming.closed()
            end_progress()
            warnings_so_far(forget=True)
