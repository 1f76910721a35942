"""Writing a finished model's file, and measuring that file against the original."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from .. import distributed
from ..export import FILES, RUNTIMES, ExportSpec, any_int8, export_model, require
from ..models import Model, equivalent_images
from ..profiling import Stopwatch, TimingSpec, cpu_name
from ..pruning import Examples
from ..runs import Result, Run, files_of_run
from ..tasks import Changes, Drop, ScoredTask, TestSetEvaluator
from ..utils import UserError, flag, leading, log, operation, rebatch, warn
from .cuts import cuts_between, describe_model
from .report import Control, Point, Report, write_report

T = TypeVar("T")
TIMING_SECONDS = 1.5
INT8_IMAGES, FEWEST_INT8_IMAGES = 128, 32  # that calibrate a file. The second is for large pictures


@dataclass(frozen=True)
class ShippingSpec:
    """Where a result is timed, and what its report shows."""

    timing: TimingSpec = field(default_factory=TimingSpec)
    thumbnails: bool = flag(bool, True, "put the test pictures whose answers changed into report.html")


class FileMeasurement(NamedTuple):
    """What was measured of a file."""

    result: Result  # its keys of result.json
    changes: Changes


def on_main_alone(work: Callable[[], T]) -> T:
    """Let rank 0 do heavy work with no collective, while the others wait."""
    distributed.return_freed_memory()
    return distributed.on_main(distributed.alone()(work))


def int8_calibration(examples: Examples, model: Model) -> list[Any]:
    """Return the batches that a model's file is calibrated and checked on."""
    images = max(FEWEST_INT8_IMAGES, equivalent_images(model, INT8_IMAGES))
    batches = list(rebatch(leading(examples.calibration, 2 * INT8_IMAGES), 16))
    return [model.sized(batch) for batch in leading(batches, images - 8)]


def delete_exports(folder: Path) -> None:
    """Delete the exports that the folder's run has written, since a resumed run may have another result now."""
    stems = {Path(name).stem for name in FILES.values()}
    for path in files_of_run(folder):
        if path.parent == folder and path.stem in stems and path.suffix != ".pt":
            path.unlink()


def compare_test_answers(
    evaluator: TestSetEvaluator, before: object, after: object, thumbnails: bool
) -> FileMeasurement:
    """Return the scores, the drops and the changed pictures between two models' `test_predictions`."""
    metric = evaluator.test_metric
    start_score, score, drop = evaluator.test_drop(before, after)
    result: Result = {}
    if math.isfinite(start_score):
        drop = Drop(0.0) if after is before else drop
        result |= {f"start_{metric}": start_score, f"file_{metric}": score} | drop.result()
        over_classes = evaluator.test_drop_over_classes(before, after)
        result |= {} if over_classes is None else over_classes.result("drop_over_classes")
    changes = evaluator.test_changes(before, after, thumbnails)
    return FileMeasurement(result | dict(changes.counts or {}), changes)


class Shipper:
    """Measures files against `start`, the task's original. All ranks must call it, and rank 0 works."""

    def __init__(self, task: ScoredTask, start: Model, spec: ShippingSpec) -> None:
        self.task, self.start, self.spec, self.stopwatch = task, start, spec, Stopwatch(start, spec.timing)
        self.int8_runtime: str | None = (
            None  # the runtime of a search whose files are in int8, and whose start is in floats
        )

    @staticmethod
    def for_search(task: ScoredTask, start: Model, spec: ShippingSpec) -> "Shipper":
        """Return a shipper whose speed-ups are over the start's file in floats, also if the runtime is int8."""
        runtime = spec.timing.latency_runtime
        require([runtime] if runtime else [])
        floats = RUNTIMES[runtime].floats if runtime else None
        timing = replace(spec.timing, latency_runtime=floats or runtime)
        try:
            shipper = Shipper(task, start, replace(spec, timing=timing))
        except UserError as error:
            raise UserError(f"{error}; or give --latency-runtime pytorch") from error
        shipper.int8_runtime = runtime if floats else None
        return shipper

    @cached_property
    def _start_answers(self) -> object:
        return self.task.test_predictions(self.start)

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
        delete_exports(folder)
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
        """Return the keys of result.json that time a model and its file against the start."""
        in_pytorch = Stopwatch(self.start, replace(self.spec.timing, latency_runtime="pytorch"))
        start_ms, ms = self.both_ms(model, file, in_pytorch if file is model else None)
        pytorch_ms = (start_ms, ms) if file is model else in_pytorch.both_ms(model)
        result: Result = {"speedup": start_ms / ms, "latency_ms": ms, "start_latency_ms": start_ms}
        result |= {"pytorch_latency_ms": pytorch_ms[1], "start_pytorch_latency_ms": pytorch_ms[0]}
        return result | self.machine()

    def machine(self) -> Result:
        """Return the keys of result.json that say where the times were taken."""
        return {"cpu": cpu_name(), "threads": self.stopwatch.threads}

    def compare_on_test_set(self, model: Model) -> FileMeasurement:
        """Compare a model, or its file, with the start on the test set. Only rank 0 may call it."""
        log("testing the file")
        with operation("test", self.task.shipping_costs()["test"]):
            before = self._start_answers
            after = before if model is self.start else self.task.test_predictions(model)
        return compare_test_answers(self.task, before, after, self.spec.thumbnails)

    def ship(
        self,
        model: Model,
        folder: Path,
        examples: Examples,
        spec: ExportSpec,
        runtime: str | None = None,
        has_accuracy: bool = True,
    ) -> FileMeasurement:
        """Write a model's checked file, and time it. If the start `has_accuracy`, compare them on the test set."""

        def work() -> FileMeasurement:
            with operation("export", 1):
                file, result = self._write(model, folder, runtime or self.stopwatch.runtime, examples, spec)
                result |= self._times(model, file) | {"image_size": model.card.image_size}
            is_int8 = any_int8([result["runtime"]])
            if model is self.start and not is_int8:  # it is the very file that it was timed against
                result |= {"speedup": 1.0, "latency_ms": result["start_latency_ms"]}
            if not has_accuracy:
                return FileMeasurement(result, Changes())
            # A file in floats has just been checked, and the task may know the model's answers already.
            test = self.compare_on_test_set(model.through(file) if is_int8 else model)
            return FileMeasurement(result | test.result, test.changes)

        return on_main_alone(work)

    def report(
        self,
        run: Run,
        model: Model,
        result: Result,
        changes: Changes,
        levers: Sequence[Point] = (),
        remarks: Sequence[str] = (),
        controls: Sequence[Control] = (),
    ) -> None:
        """Write report.html for the run's result, which has the keys of a FileMeasurement's."""
        runtime = result["runtime"]
        start_runtime = self.stopwatch.runtime if runtime != "pytorch" else runtime
        original = Point("the original", RUNTIMES[start_runtime].describe(), 1.0, 0.0 if "drop" in result else None)
        shipped = Point(result["file"], RUNTIMES[runtime].describe(), result["speedup"], result.get("drop"))
        timing = f"batch {self.stopwatch.batch_size}" + "; PyTorch on a GPU" * model.mean.is_cuda

        def write() -> None:
            points, cuts = [original, shipped, *levers], cuts_between(self.start, model, result)
            page = Report(self.start.card.name, result, self.task, timing, points, cuts, changes, describe_model(model))
            write_report(replace(page, remarks=remarks, controls=controls), run)

        distributed.on_main(write)
