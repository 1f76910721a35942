"""From a search's models to files: converting them, timing them against the start's float file, and shipping one."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from .. import distributed
from ..checkpoint import fingerprint, save_model
from ..export import FILES, RUNTIMES, Exporter, ExportSpec, costliest_layers, export_model, require
from ..genes import Genes
from ..models import Model
from ..profiling import Stopwatch, TimingSpec
from ..runs import Result, files_of_run
from ..tasks import Comparison, Judge, Referee
from ..utils import UserError, leading, log, rebatch, silence, warn, write_json
from .space import Space

T = TypeVar("T")
TIMING_SECONDS = 1.5
INT8_IMAGES, TRIAL_IMAGES = 128, 16  # that calibrate int8, and that rank its layers


def _on_main(work: Callable[[], T]) -> T:
    distributed.return_freed_memory()
    return distributed.on_main(distributed.alone()(work))


def write_subnet(space: Space, model: Model, genes: Genes, folder: Path) -> None:
    """Write model.pt, arch.json and space.json. All ranks must call it."""

    def write() -> None:
        save_model(model, folder / "model.pt")
        write_json(folder / "arch.json", space.describe(genes), indent=None)
        write_json(folder / "space.json", space.to_json(), indent=None)

    distributed.on_main(write)


class Workshop:
    """Makes files for one runtime and, if that is int8, in floats too. All ranks must call it, and rank 0 works.

    `start` is the task's model that speed-ups and drops are against. Its head may be replaced before the first file.
    """

    def __init__(self, task: Judge, start: Model, timing: TimingSpec) -> None:
        require([runtime := timing.latency_runtime])
        self.task, self.start, self._exporters = task, start, dict[str, Exporter]()
        self.floats, self.int8 = RUNTIMES[runtime].floats or runtime, runtime if RUNTIMES[runtime].floats else None
        try:
            self.stopwatch = Stopwatch(start, replace(timing, latency_runtime=self.floats))
        except UserError as error:
            raise UserError(f"{error}; or give --latency-runtime pytorch") from error

    @cached_property
    def _start_answers(self) -> Any:
        return self.task.test_answers(self.start)

    @staticmethod
    def _calibration(space: Space, model: Model) -> list[Any]:
        batches = list(rebatch(leading(space.examples.calibration, 2 * INT8_IMAGES), 16))
        return [model.sized(batch) for batch in leading(batches, INT8_IMAGES - 8)]

    def _speedup(self, model: Model, file: Model) -> float:
        before, after = self._both_ms(model, file)
        return before / after

    def _both_ms(self, model: Model, file: Model) -> list[float]:
        try:
            return self.stopwatch.both_ms(model, TIMING_SECONDS, steady=True, file=file)
        except UserError:
            warn("timings are unsteady, so the speed-ups are rough; stop other work on this machine")
            return self.stopwatch.both_ms(model, TIMING_SECONDS, file=file)

    def _exporter(self, space: Space, model: Model) -> Exporter:
        """The last one is kept, since a whole network is converted twice."""
        if (key := fingerprint(model)) not in self._exporters:
            self._exporters.clear()
            self._exporters[key] = Exporter(model, self._calibration(space, model))
        return self._exporters[key]

    def float_layers(
        self, space: Space, referee: Referee, images: int, most_divergence: float, least_speedup: float
    ) -> list[str]:
        """Return the layers of a supernet that must stay in floats to keep int8's divergence on so many images."""
        model = space.supernet

        def choose() -> list[str]:
            exporter, runtime = self._exporter(space, model), self.int8 or ""

            def divergence(layers: Sequence[str], count: int = images) -> float:
                return referee(model, count, file=exporter.convert(runtime, layers).model).divergence

            floats = exporter.convert(self.floats).model
            if self._speedup(model, exporter.convert(runtime).model) < least_speedup * self._speedup(model, floats):
                return []  # with fewer layers it would gain even less
            with silence():
                layers = [*exporter.quantiser.layers]
                return costliest_layers(layers, lambda own: divergence(own, TRIAL_IMAGES), divergence, most_divergence)[
                    0
                ]

        return _on_main(choose)

    def measure(
        self,
        space: Space,
        model: Model,
        referee: Referee,
        runtimes: Sequence[str],
        float_layers: Collection[str],
        is_enough: Callable[[float, Comparison | None], bool],
    ) -> list[tuple[str, float, Comparison]]:
        """Return the runtime, the speed-up and the comparison of a model's files, from the fastest on.

        It stops once a file `is_enough`. That is first asked by speed-up alone, for all files but the fastest.
        """

        def work() -> list[tuple[str, float, Comparison]]:
            exporter, files = self._exporter(space, model), {}
            for runtime in runtimes:
                with silence():
                    layers = exporter.quantiser.layers.keys() - {*float_layers} if runtime == self.int8 else None
                files[runtime] = model if runtime == "pytorch" else exporter.convert(runtime, layers).model
            speedups = {runtime: self._speedup(model, file) for runtime, file in files.items()}
            found: list[tuple[str, float, Comparison]] = []
            for runtime in sorted(files, key=speedups.__getitem__, reverse=True):
                if found and is_enough(speedups[runtime], None):
                    break
                found.append((runtime, speedups[runtime], referee(model, file=files[runtime])))
                if is_enough(*found[-1][1:]):
                    break
            self._exporters.clear()
            return found

        return _on_main(work)

    def ship(self, space: Space, task: Judge, model: Model, folder: Path, runtime: str, spec: ExportSpec) -> Result:
        """Write a model's checked file, time it, and return its keys of result.json, with its drop on the test set."""
        metric = self.task.test_metric

        def work() -> Result:
            for path in files_of_run(folder):  # a resumed search may have another winner now
                if (
                    path.parent == folder
                    and path.stem in {Path(name).stem for name in FILES.values()}
                    and path.suffix != ".pt"
                ):
                    path.unlink()
            file, result = model, dict[str, Any](file="model.pt", runtime=runtime)
            if runtime in FILES:
                batches, own = (
                    self._calibration(space, model),
                    replace(spec, held_out=[*map(model.sized, spec.held_out)]),
                )
                export = export_model(model, [runtime], folder, batches, batches, own)[-1]
                file, result = export.model, result | export.facts | {"file": export.path.name}
            start_ms, ms = self._both_ms(model, file)
            result |= {"speedup": start_ms / ms, "latency_ms": ms, "start_latency_ms": start_ms}
            log("testing the file")
            before, after, drop = task.test_drop(self._start_answers, task.test_answers(model.through(file)))
            if math.isfinite(before):
                result |= {f"start_{metric}": before, f"file_{metric}": after} | drop.result()
            return result | {"image_size": model.card.image_size}

        return _on_main(work)
