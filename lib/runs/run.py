"""The Run, through which a script writes its checkpoints, metrics and result. Only rank 0's Run writes."""

import json
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from .. import distributed
from ..utils import (
    FailedRunError,
    Figures,
    SavedState,
    UserError,
    atomic,
    end_progress,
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
from .claiming import has_inner_run_cut_short, has_model, is_trial, lock_folder, make_room, new_folder
from .identity import identify
from .inputs import RECORD, DataRecord, refuse_other_data
from .progress import describe_epoch, describe_outcome, plot_curves
from .records import Record, config_text, new_record, resumed_record
from .run_files import REPLACEMENT, note_written, replace_run, start_recording, stop_recording

Result = Figures  # the content of a result.json
OPTIMIZERS = ("sgd", "adam", "adamw", "lamb", "rmsprop", "muon")  # the choices of --optimizer


class Run:
    """A claimed run folder. `out` None makes a new one under runs/SCRIPT. A run with a `parent` lies inside that,
    and it `is_stage` if it is only a step towards the parent's result.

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
        is_stage: bool = False,
        aside: bool = False,
        makes_model: bool = True,
        linked: bool = True,
        script_file: str | Path | None = None,
        data: DataRecord | None = None,
        typed: Sequence[str] | None = None,
    ) -> None:
        self.script, self.resume, self.parent, self.aside = script, resume, parent, aside or not linked
        self.settings, self.makes_model = dict(settings), makes_model and not (aside or settings.get("bench"))
        self._is_stage = is_stage
        self._is_point = False  # of a sweep
        self.is_cut_short = False  # whether --max-steps has stopped its training
        self.own_metrics: Result = {}  # what the loop knows of the result: its optimiser, and a script's own metrics
        self._script_text: bytes = (
            parent._script_text if parent else Path(script_file).read_bytes() if script_file else b""
        )
        self._board: Any = None
        self._curves: Sequence[Mapping[str, float]] = ()
        self._locks: list[filelock.BaseFileLock] = []
        self._record: Record = {}
        try:
            self.folder, self.resume = distributed.on_main(lambda: (self._claim(out, overwrite, data), resume))
        except UserError:
            self._unlock()
            raise
        flags = ["--config", str(self.home / "config.yaml")] if typed is None else typed
        self.command = resuming.command_line(script, self.settings.get("command"), flags)  # that repeats it
        if parent is None:
            resuming.opened(self.home, script, self.settings.get("command"))
            until = f", until it replaces the run in {self.home}" if self.folder != self.home else ""
            log(f"run folder: {self.folder}{until}")

    @property
    def home(self) -> Path:
        """Where the run lies when it has finished."""
        is_replacement = self.folder.name == REPLACEMENT and owner_of(self.folder.parent)
        return self.folder.parent if is_replacement else self.folder

    def _unlock(self) -> None:
        while self._locks:
            self._locks.pop().release()

    def _claim(self, out: str | Path | None, overwrite: bool, data: DataRecord | None) -> Path:
        summary = data.summary() if data else None
        if summary and self.resume and out and owner_of(Path(out)):
            refuse_other_data(Path(out), summary)
        self.folder = new_folder(self.script) if out is None else Path(out)
        self._locks.append(lock_folder(self.home, self.resume))
        self.folder = make_room(
            self.folder,
            f"{self.script}.py",
            self.settings,
            resume=self.resume,
            overwrite=overwrite,
            is_inner=self.parent is not None,
            makes_model=self.makes_model,
        )
        if self.folder != self.home:
            self._locks.append(lock_folder(self.folder, self.resume))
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
        if self.parent is None and not (self.aside or self.settings.get("bench")):
            resuming.point_link(resuming.last_started(self.script), self.home)
        return self.folder

    def _new_record(self) -> Record:
        known_inputs = {}
        if self.parent:
            inputs, settings = self.parent._record["inputs"], self.parent.settings
            known_inputs = {flag: inputs[flag] for flag in inputs if settings[flag] == self.settings.get(flag)}
        record = new_record(self.settings, self._script_text, known_inputs)
        record |= {"makes_model": self.makes_model, "is_stage": self._is_stage}
        return resumed_record(self.folder, record, self.settings) if self.resume and owner_of(self.folder) else record

    def _write_records(self) -> None:
        write_text(self.folder / "config.yaml", config_text(self.script, self.settings))
        write_json(self.folder / RECORD, self._record)
        if self.parent is None and self._script_text:
            with atomic(self.folder / "script.txt") as file:
                file.write(self._script_text)

    def inner(self, name: str, **changes: object) -> "Run":
        """Open a stage of this run in a subfolder, with some settings of its own. A table of results leaves it out."""
        settings = self.settings | changes
        return Run(self.script, self.folder / name, settings, resume=self.resume, parent=self, is_stage=True)

    def member(self, name: str, **changes: object) -> "Run":
        """Open a run in a subfolder whose result counts by itself, such as that of one seed."""
        return Run(self.script, self.folder / name, self.settings | changes, resume=self.resume, parent=self)

    def point(self, name: str, **changes: object) -> "Run":
        """Open the `member` that is one point of a sweep."""
        run = self.member(name, **changes)
        run._is_point = True
        return run

    def shared_folder(self, name: str) -> Path:
        """Return the subfolder of a stage that all points of a sweep share, or else this run's own."""
        return (self.parent if self.parent and self._is_point else self).folder / name

    def shared(self, name: str) -> "Run":
        """Open the run in that subfolder."""
        settings = (self.parent if self.parent and self._is_point else self).settings
        return Run(self.script, self.shared_folder(name), settings, resume=self.resume, parent=self, is_stage=True)

    def fresh_inner(self, name: str, is_stage: bool = False) -> "Run":
        """Open a run in a subfolder that has nothing to resume, in place of any that is there."""
        return Run(self.script, self.folder / name, self.settings, overwrite=True, parent=self, is_stage=is_stage)

    def subfolder(self, name: str) -> Path:
        """Make a subfolder for one of several results that share this run's log."""
        self.member(name).close()
        return self.folder / name

    def finished(self, name: str) -> Figures | None:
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
            config = textwrap.indent(config_text(self.script, self.settings), "    ")  # so that Markdown leaves it be
            self._board.add_text("settings", config)
        return self._board

    def note_optimizer(self, name: str, rates: Sequence[float]) -> None:
        """Record the optimiser that really runs, which a copy of a script may have built without the flags."""
        if self.resume or self.parent or self.settings.get("optimizer") is None:
            return
        if self.settings["optimizer"] != name or (len(rates) == 1 and rates[0] != self.settings.get("lr")):
            self.settings |= {"optimizer": name if name in OPTIMIZERS else None, "lr": rates[0]}
            distributed.on_main(self._write_records)

    def load_state(self, kind: str) -> SavedState | None:
        """Return what `save_state` last wrote, if this run is a resumed one."""
        path = self.folder / "last.pt"
        if not self.resume:
            return None
        if distributed.on_main(path.exists):
            return read_checkpoint(path, kind)
        log(f"no checkpoint in {self.folder} yet; starting from the beginning")
        return None

    def save_state(self, kind: str, state: SavedState) -> None:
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

    def _plot_curves(self, result: Mapping[str, object]) -> None:
        if self._curves:
            plot_curves(self._curves, result, self.folder / "curves.png")
            self._curves = ()

    def finish(self, result: Mapping[str, object], failure: str | None = None) -> Result:
        """Write result.json, with what the run is, its warnings and the script's own metrics. Give up the folder.

        With a `failure`, such as a missed budget, the files stay, take no other run's place, and a UserError follows.
        """
        result = self.own_metrics | dict(result)
        if warnings_so_far():
            result["warnings"] = warnings_so_far()
        if self.is_cut_short or (
            self.settings.get("max-steps") is not None
            and distributed.on_main(lambda: has_inner_run_cut_short(self.folder))
        ):
            result["cut_short"] = True
        self._plot_curves(result)
        if self.folder != self.home:
            failure = distributed.on_main(lambda: self._reason_not_to_replace(result)) or failure
        result |= {"failure": failure} if failure else {}
        if distributed.is_main():
            result = identify(f"{self.script}.py", self.settings, self.folder, result) | result
            write_json(self.folder / "result.json", result)
            if self.parent is None:
                self._conclude(result, is_success=not failure)
        self.close()
        if failure:
            raise FailedRunError(f"{failure}; the files are in {self.folder}")
        return dict(result)

    def _reason_not_to_replace(self, result: Mapping[str, object]) -> str | None:
        if not has_model(self.folder):
            return f"this run has made no model, so the one in {self.home} stays"
        if result.get("cut_short") and not is_trial(self.home):
            advice = f"--resume --out {self.home} with a higher --max-steps finishes it"
            return f"--max-steps has cut this run short, so the model in {self.home} stays ({advice})"
        return None

    def _conclude(self, result: Result, is_success: bool) -> None:
        if "warnings" in result:
            log(f"see the {len(result['warnings'])} warning(s) above; result.json repeats them")
        for label, name in (("report", "report.html"), ("model", "model.pt")):
            if (self.folder / name).exists():
                log(f"{label}: {(self.home if is_success else self.folder) / name}")
        outcome = describe_outcome(result)
        if outcome:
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
        if result.get("cut_short"):
            log(f"--max-steps has cut this run short, so {link} does not lead to it")
        elif not self.aside and ((has_weights and has_model(self.folder)) or not has_model(link)):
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
