"""The report of several models and exports that were timed in turns."""

from collections.abc import Sequence
from pathlib import Path

from ..export import RUNTIMES
from ..profiling import TimedModel
from ..runs import Result, Run
from ..tasks import Changes, ProfiledModel
from .cuts import cuts_between
from .report import Point, Report, write_report

Group = tuple[ProfiledModel, Sequence[TimedModel]]  # a model, and its rows: PyTorch's and those of its exports


def report_comparison(groups: Sequence[Group], machine: Result, thumbnails: bool, run: Run) -> Result:
    """Set the fastest entry against the original, and return what it gains and loses.

    That is the first of the models with most MACs. It counts in floats in the same runtime, if it has been exported so.
    `machine` has `cpu` and `threads`.
    """
    first, originals = max(groups, key=lambda group: group[1][0].row["macs"])
    entries = [(owner, entry) for owner, own in groups for entry in own]
    others = [(owner, entry) for owner, entry in entries if entry is not originals[0]]
    owner, fastest = min(others, key=lambda pair: pair[1].row["latency_ms"])
    runtime = fastest.row["format"]
    alike = (
        own for own in originals if own.row["format"] == (RUNTIMES[runtime].floats or runtime) and own is not fastest
    )
    original = next(alike, originals[0])
    start_ms, changes = original.row["latency_ms"], Changes()

    file = Path(fastest.row["file"]).relative_to(run.folder).as_posix() if "file" in fastest.row else owner.name
    result: Result = {
        "model": owner.name,
        "file": file,
        "runtime": runtime,
        "speedup": start_ms / fastest.row["latency_ms"],
    }
    result |= {"latency_ms": fastest.row["latency_ms"], "start_latency_ms": start_ms}
    in_pytorch = next(entry for own, entry in entries if own is owner)
    result |= {
        "pytorch_latency_ms": in_pytorch.row["latency_ms"],
        "start_pytorch_latency_ms": originals[0].row["latency_ms"],
    }
    if first.examiner and owner.examiner:
        answers = first.examiner.test_answers(first.model), owner.examiner.test_answers(fastest.scored or fastest.model)
        before, after, drop = owner.examiner.test_drop(*answers)
        changes, metric = owner.examiner.test_changes(*answers, thumbnails), first.examiner.test_metric
        result |= {f"start_{metric}": before, f"file_{metric}": after, "test_images": fastest.row["test_images"]}
        result |= drop.result() | dict(changes.counts or {})

    def point(entry: TimedModel) -> Point:
        row, drop = entry.row, None
        if first.examiner and "drop" in result and row.get(metric) is not None:
            drop = (original.row[metric] - row[metric]) * (-1 if first.examiner.is_error else 1)
        return Point(row["model"], RUNTIMES[row["format"]].describe(), start_ms / row["latency_ms"], drop)

    points = [
        *map(point, [original, fastest, *(own for _, own in entries if own is not original and own is not fastest)])
    ]
    timing = f"batch {fastest.row['batch_size']}" + "; PyTorch on a GPU" * first.model.mean.is_cuda
    cuts = cuts_between(first.model, owner.model, fastest.row | result)
    write_report(
        Report(first.name, result | machine, first.examiner, timing, points, cuts, changes, is_comparison=True), run
    )
    return result
