"""The report of several models and exports that were timed in turns."""

from collections.abc import Sequence
from pathlib import Path

from ..export import RUNTIMES
from ..profiling import TimedModel
from ..runs import Result, Run
from ..tasks import Changes, ProfiledModel
from .cuts import cuts_between
from .report import Point, Report, write_report
from .shipper import compare_test_answers

Group = tuple[ProfiledModel, Sequence[TimedModel]]  # a model, and its rows: PyTorch's and those of its exports


def report_comparison(groups: Sequence[Group], machine: Result, thumbnails: bool, run: Run) -> Result:
    """Compare the fastest entry with the original, and return what it gains and loses.

    The original is the first of the models with most MACs. If it has been exported in floats to the fastest entry's
    runtime, that export is the baseline. `machine` has `cpu` and `threads`.
    """
    original, original_entries = max(groups, key=lambda group: group[1][0].row["macs"])
    entries = [entry for _, group in groups for entry in group]
    other_entries = [entry for entry in entries if entry is not original_entries[0]]
    fastest = min(other_entries, key=lambda entry: entry.row["latency_ms"])
    winner, winner_entries = next(group for group in groups if any(entry is fastest for entry in group[1]))
    runtime = fastest.row["format"]
    float_runtime = RUNTIMES[runtime].floats or runtime
    in_floats = (entry for entry in original_entries if entry.row["format"] == float_runtime and entry is not fastest)
    baseline = next(in_floats, original_entries[0])
    start_ms, ms = baseline.row["latency_ms"], fastest.row["latency_ms"]

    file = Path(fastest.row["file"]).relative_to(run.folder).as_posix() if "file" in fastest.row else winner.name
    result: Result = {
        "model": winner.name,
        "file": file,
        "runtime": runtime,
        "speedup": start_ms / ms,
        "latency_ms": ms,
        "start_latency_ms": start_ms,
        "pytorch_latency_ms": winner_entries[0].row["latency_ms"],
        "start_pytorch_latency_ms": original_entries[0].row["latency_ms"],
    }
    evaluator, changes = original.test_evaluator, Changes()
    if evaluator and winner.test_evaluator:
        before = evaluator.test_predictions(original.model)
        after = winner.test_evaluator.test_predictions(fastest.scored or fastest.model)
        figures, changes = compare_test_answers(winner.test_evaluator, before, after, thumbnails)
        result |= figures | {"test_images": fastest.row["test_images"]}

    def point(entry: TimedModel) -> Point:
        row, drop = entry.row, None
        if evaluator and "drop" in result and row.get(evaluator.test_metric) is not None:
            start_score, score = baseline.row[evaluator.test_metric], row[evaluator.test_metric]
            drop = score - start_score if evaluator.is_error else start_score - score
        return Point(row["model"], RUNTIMES[row["format"]].describe(), start_ms / row["latency_ms"], drop)

    others = [entry for entry in entries if entry is not baseline and entry is not fastest]
    points = [point(entry) for entry in (baseline, fastest, *others)]
    timing = f"batch {fastest.row['batch_size']}" + ("; PyTorch on a GPU" if original.model.mean.is_cuda else "")
    cuts = cuts_between(original.model, winner.model, fastest.row | result)
    report = Report(original.name, result | machine, evaluator, timing, points, cuts, changes, is_comparison=True)
    write_report(report, run)
    return result
