"""The end of every search: its winner's file, its front, its table of baselines, and its report."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from .. import distributed
from ..checkpoint import save_model
from ..export import RUNTIMES
from ..models import Model
from ..runs import Result, Run, files_of_run
from ..utils import Columns, atomic, describe_score, format_count, format_table, log, write_csv, write_json
from .report import Control, Point
from .shipper import FileMeasurement, Shipper
from .verdict import describe_verdict, verdict_of

COLUMNS: Columns = {
    "path": ("front", str),
    "network": ("network", str),
    "lever": ("lever", str),
    "runtime": ("runtime", str),
    "image_size": ("pixels", "{:.0f}".format),
    "macs": ("MACs", format_count),
    "val_top1": ("validation top-1", "{:.2f}".format),
    "speedup": ("speed-up", "{:.2f}x".format),
    "val_drop": ("estimated drop", "{:.2f}".format),
    "test": ("test score", str),
    "mark": ("", str),
}
FRONT_KEYS = ["runtime", "image_size", "macs", "params", "latency_ms", "speedup", "val_drop", "test_images"]
FRONT_KEYS += ["drop", "drop_low", "drop_high"]


@dataclass(frozen=True)
class Finalist:
    """A network that a search has chosen. All ranks call its two functions."""

    arch: object  # the content of its arch.json, by which a resumed search knows it again
    space: object  # that of its space.json, or None
    make: Callable[[str], tuple[Model, Result]]  # its model and its keys of result.json; it may train in this subfolder
    ship: Callable[[Model, Path], FileMeasurement]  # writes the model's file into a folder, and measures that


class Baseline(NamedTuple):
    """A simple alternative to the winner."""

    name: str  # in the report
    row: Result  # of baselines.csv. It has a `speedup` and a `runtime`, unless the lever has no file
    is_winner: bool = False


def _write_finalist(finalist: Finalist, name: str, folder: Path) -> tuple[Model, FileMeasurement]:
    model, result = finalist.make(name)

    def write() -> None:
        save_model(model, folder / "model.pt")
        write_json(folder / "arch.json", finalist.arch, indent=None)
        if finalist.space is not None:
            write_json(folder / "space.json", finalist.space, indent=None)

    distributed.on_main(write)
    measurement = finalist.ship(model, folder)
    return model, measurement._replace(result=result | measurement.result | {"arch": finalist.arch})


def _copy_model_files(source: Path, target: Path) -> None:
    for path in files_of_run(source):
        if path.parent == source and path.name.startswith(("model.", "arch.", "space.", "predict.")):
            with atomic(target / path.name) as copy:
                copy.write(path.read_bytes())


def _front_member(run: Run, number: int, finalist: Finalist, result_if_winner: Result | None) -> Result:
    """Return the result of a member of the front. One that a resumed search has written already is kept."""
    name = f"front-{number}"
    earlier = run.finished(name)
    if not result_if_winner and earlier and json.dumps(earlier.get("arch")) == json.dumps(finalist.arch):
        return earlier
    member = run.fresh_inner(name)
    if result_if_winner:
        distributed.on_main(lambda: _copy_model_files(run.folder, member.folder))
        return member.finish(result_if_winner)
    return member.finish(_write_finalist(finalist, f"tuned-{number}", member.folder)[1].result)


def _write_front(run: Run, shipper: Shipper, front: Sequence[Finalist], winner: Finalist, result: Result) -> None:
    metric = shipper.task.test_metric
    keys = (metric, f"{metric}_low", f"{metric}_high", shipper.task.val_key, *FRONT_KEYS)
    rows, shown = [], []
    for number, finalist in enumerate(front, 1):
        member = _front_member(run, number, finalist, result if finalist is winner else None)
        row = {"path": f"front-{number}/model.pt", "file": f"front-{number}/{member.get('file', 'model.pt')}"}
        rows.append(row | {key: member.get(key) for key in keys} | {"winner": int(finalist is winner)})
        score = describe_score(member, metric) if f"{metric}_low" in member else None
        shown.append(rows[-1] | {"test": score, "mark": "winner" if finalist is winner else ""})
    distributed.on_main(lambda: write_csv(run.folder / "front.csv", rows))
    log(format_table(shown, COLUMNS))


def _write_baselines(run: Run, baselines: Sequence[Baseline], speedup: float) -> list[Point]:
    """Returns the report's points. The winner's own row gets the `speedup` that was timed as it was shipped."""
    rows = [baseline.row | ({"speedup": speedup} if baseline.is_winner else {}) for baseline in baselines]
    distributed.on_main(lambda: write_csv(run.folder / "baselines.csv", rows or pd.DataFrame(columns=["lever"])))
    marks = (
        "winner" if baseline.is_winner else "" if "speedup" in baseline.row else "no file within the bound"
        for baseline in baselines
    )
    if rows:
        log(format_table([row | {"mark": mark} for row, mark in zip(rows, marks, strict=True)], COLUMNS))
    return [
        Point(name, RUNTIMES[row["runtime"]].describe(), row["speedup"], row["val_drop"], is_estimated=True)
        for name, row, is_winner in baselines
        if "speedup" in row and not is_winner and row["lever"] != "none"
    ]


def _controls(baselines: Sequence[Baseline], result: Result, val_key: str) -> list[Control]:
    """The start, the single levers and the winner, if all of them have a validation score."""
    rows = {baseline.name: baseline.row for baseline in baselines} | {"the winner": result}
    has_start = any(baseline.row["lever"] == "none" for baseline in baselines)
    if not has_start or any(row.get(val_key) is None for row in rows.values()):
        return []
    return [Control(name, format_count(row["macs"]), row[val_key]) for name, row in rows.items()]


def ship_search(
    run: Run,
    shipper: Shipper,
    winner: Finalist,
    front: Sequence[Finalist] = (),
    baselines: Sequence[Baseline] | None = None,
    max_drop: float | None = None,
    remarks: Sequence[str] = (),
) -> tuple[Model, Result]:
    """Write all that a search hands over, and return the winner's model and result. All ranks must call it.

    This is where the test set is first read. With `max_drop`, the result gets a `verdict`.
    """
    model, (result, changes) = _write_finalist(winner, "winner", run.folder)
    if max_drop is not None:
        result["max_drop"] = max_drop
        result["verdict"] = verdict_of(result)
    if front:
        _write_front(run, shipper, front, winner, result)
    points = [] if baselines is None else _write_baselines(run, baselines, result["speedup"])
    without_file = [baseline.name for baseline in baselines or () if "speedup" not in baseline.row]
    notes = [f"No file within the bound: {', '.join(without_file)}."] if without_file else []
    controls = _controls(baselines or (), result, shipper.task.val_key)
    shipper.report(run, model, result, changes, points, [*notes, *remarks], controls)
    if max_drop is not None:
        # A miss does not replace an earlier run, so its files stay where they were written.
        action, folder = ("do not ship", run.folder) if result["verdict"] == "missed" else ("ship", run.home)
        log(f"{action} {folder / result['file']}: {result['speedup']:.2f}x as fast as the start's float file")
        for line in (f"verdict: {result['verdict']}. {describe_verdict(result)}", *remarks):
            log(line)
    return model, result
