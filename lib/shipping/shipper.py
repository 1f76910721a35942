"""Writing a finished model's file, and measuring that file against the original."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from .. import distributed
from ..export import FILES, RUNTIMES, ExportSpec, any_int8, export_model
from ..models import Model
from ..profiling import Stopwatch, TimingSpec, cpu_name
from ..pruning import Examples
from ..runs import Result, Run, files_of_run
from ..tasks import Changes, Judge
from ..utils import UserError, flag, leading, log, operation, rebatch, warn
from .cuts import cuts_between
from .report import Point, Report, write_report

T = TypeVar("T")
TIMING_SECONDS, INT8_IMAGES = 1.5, 128


@dataclass(frozen=True)
class ShippingSpec:
    """Where a result is timed, and what its report shows."""

    timing: TimingSpec = field(default_factory=TimingSpec)
    thumbnails: bool = flag(bool, True, "put the test pictures whose answers changed into report.html")


class Shipment(NamedTuple):
    """What was measured of a file."""

    result: Result  # its keys of result.json
    changes: Changes


def on_main_alone(work: Callable[[], T]) -> T:
    """Let rank 0 do heavy work with no collective, while the others wait."""
    distributed.return_freed_memory()
    return distributed.on_main(distributed.alone()(work))


def int8_calibration(examples: Examples, model: Model) -> list[Any]:
    """Return the batches that a model's file is calibrated and checked on."""
    batches = list(rebatch(leading(examples.calibration, 2 * INT8_IMAGES), 16))
    return [model.sized(batch) for batch in leading(batches, INT8_IMAGES - 8)]


def _delete_exports(folder: Path) -> None:
    """A resumed run may have another result now."""
    stems = {Path(name).stem for name in FILES.values()}
    for path in files_of_run(folder):
        if path.parent == folder and path.stem in stems and path.suffix != ".pt":
            path.unlink()


class Shipper:
    """Measures files against `start`, the task's original. All ranks must call it, and rank 0 works."""

    def __init__(self, task: Judge, start: Model, spec: ShippingSpec) -> None:
        self.task, self.start, self.spec, self.stopwatch = task, start, spec, Stopwatch(start, spec.timing)

    @cached_property
    def _start_answers(self) -> Any:
        return self.task.test_answers(self.start)

    def both_ms(self, model: Model, file: Model | None = None, stopwatch: Stopwatch | None = None) -> list[float]:
        """Return the start's latency, and that of a model or of this `file` of it."""
        stopwatch = stopwatch or self.stopwatch
        try:
            return stopwatch.both_ms(model, TIMING_SECONDS, steady=True, file=file)
        except UserError:
            warn("timings are unsteady, so the speed-ups are rough; stop other work on this machine")
            return stopwatch.both_ms(model, TIMING_SECONDS, file=file)

    def _write(
        self, model: Model, folder: Path, runtime: str, examples: Examples, spec: ExportSpec
    ) -> tuple[Model, Result]:
        """If the runtime was nobody's choice, a model that cannot be exported is shipped as it is."""
        _delete_exports(folder)
        if runtime in FILES:
            batches, held_out = int8_calibration(examples, model), [*map(model.sized, examples.held_out)]
            try:
                export = export_model(model, [runtime], folder, batches, batches, replace(spec, held_out=held_out))[-1]
                return export.model, {"file": export.path.name, "runtime": runtime} | export.facts
            except UserError as error:
                if self.spec.timing.latency_runtime:
                    raise
                warn(f"the result is timed and shipped in PyTorch: {error}")
        return model, {"file": "model.pt", "runtime": "pytorch"}

    def _times(self, model: Model, file: Model) -> Result:
        in_pytorch = Stopwatch(self.start, replace(self.spec.timing, latency_runtime="pytorch"))
        start_ms, ms = self.both_ms(model, file, in_pytorch if file is model else None)
        theirs = (start_ms, ms) if file is model else in_pytorch.both_ms(model)
        result: Result = {"speedup": start_ms / ms, "latency_ms": ms, "start_latency_ms": start_ms}
        result |= {"pytorch_latency_ms": theirs[1], "start_pytorch_latency_ms": theirs[0]}
        return result | {"cpu": cpu_name(), "threads": self.stopwatch.threads}

    def ship(
        self,
        model: Model,
        folder: Path,
        examples: Examples,
        spec: ExportSpec,
        runtime: str | None = None,
        task: Judge | None = None,
        has_accuracy: bool = True,
    ) -> Shipment:
        """Write a model's checked file, and time it. If the start `has_accuracy`, compare them on the test set.

        The `task` is the model's, if it is another than the start's.
        """
        own_task, metric = task or self.task, self.task.test_metric

        def work() -> Shipment:
            with operation("export", 1):
                file, result = self._write(model, folder, runtime or self.stopwatch.runtime, examples, spec)
                result |= self._times(model, file) | {"image_size": model.card.image_size}
            if not has_accuracy:
                return Shipment(result, Changes())
            log("testing the file")
            # A file in floats has just been checked, and the task may know the model's answers already.
            tested = model.through(file) if any_int8([result["runtime"]]) else model
            with operation("test", own_task.shipping_costs()["test"]):
                answers = self._start_answers, own_task.test_answers(tested)
            before, after, drop = own_task.test_drop(*answers)
            if math.isfinite(before):
                result |= {f"start_{metric}": before, f"file_{metric}": after} | drop.result()
            changes = own_task.test_changes(*answers, self.spec.thumbnails)
            return Shipment(result | dict(changes.counts or {}), changes)

        return on_main_alone(work)

    def report(self, run: Run, model: Model, result: Result, changes: Changes, levers: Sequence[Point] = ()) -> None:
        """Write report.html for the run's result, which has the keys of a Shipment's.

        The result's own `val_drop` is shown with the levers, since estimates are comparable only with each other.
        """
        runtime = result["runtime"]
        start_runtime = self.stopwatch.runtime if runtime != "pytorch" else runtime
        original = Point("the original", RUNTIMES[start_runtime].describe(), 1.0, 0.0 if "drop" in result else None)
        shipped = Point(result["file"], RUNTIMES[runtime].describe(), result["speedup"], result.get("drop"))
        if levers and result.get("val_drop") is not None:
            estimate = shipped._replace(name="the same, as estimated", drop=result["val_drop"], is_estimated=True)
            is_a_lever = any((own.speedup, own.drop) == (estimate.speedup, estimate.drop) for own in levers)
            levers = levers if is_a_lever else [estimate, *levers]
        timing = f"batch {self.stopwatch.batch_size}" + "; PyTorch on a GPU" * model.mean.is_cuda

        def write() -> None:
            cuts = cuts_between(self.start, model, result)
            page = Report(self.start.card.name, result, self.task, timing, [original, shipped, *levers], cuts, changes)
            write_report(page, run)

        distributed.on_main(write)
