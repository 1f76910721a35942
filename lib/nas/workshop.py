"""From a search's models to files: converting them, and timing them against the start's float file."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from .. import distributed
from ..checkpoint import fingerprint, save_model
from ..export import RUNTIMES, Exporter, costliest_layers, ranking_effort, require
from ..genes import Genes
from ..models import Model
from ..shipping import Shipper, ShippingSpec, int8_calibration, on_main_alone
from ..tasks import Comparison, Judge, Referee
from ..utils import UserError, silence, write_json
from .space import Space


def write_subnet(space: Space, model: Model, genes: Genes, folder: Path) -> None:
    """Write model.pt, arch.json and space.json. All ranks must call it."""

    def write() -> None:
        save_model(model, folder / "model.pt")
        write_json(folder / "arch.json", space.describe(genes), indent=None)
        write_json(folder / "space.json", space.to_json(), indent=None)

    distributed.on_main(write)


class Workshop(Shipper):
    """Makes files for one runtime and, if that is int8, in floats too. Speed-ups are over the start's file in floats.

    The start's head may be replaced before the first file.
    """

    def __init__(self, task: Judge, start: Model, spec: ShippingSpec) -> None:
        floats = (runtime := spec.timing.latency_runtime) and RUNTIMES[runtime].floats
        require([runtime] if runtime else [])
        try:
            super().__init__(task, start, replace(spec, timing=replace(spec.timing, latency_runtime=floats or runtime)))
        except UserError as error:
            raise UserError(f"{error}; or give --latency-runtime pytorch") from error
        self.floats, self.int8, self._exporters = self.stopwatch.runtime, floats and runtime, dict[str, Exporter]()

    def speedup(self, model: Model, file: Model | None = None) -> float:
        """Return the speed-up of a model's `file`, by default of that in floats."""
        before, after = self.both_ms(model, file)
        return before / after

    def _exporter(self, space: Space, model: Model) -> Exporter:
        """The last one is kept, since a whole network is converted twice."""
        if (key := fingerprint(model)) not in self._exporters:
            self._exporters.clear()
            self._exporters[key] = Exporter(model, int8_calibration(space.examples, model))
        return self._exporters[key]

    def float_layers(self, space: Space, referee: Referee, images: int, most_divergence: float) -> list[str]:
        """Return the layers of a supernet that must stay in floats to keep int8's divergence on so many images."""
        model = space.supernet

        def choose() -> list[str]:
            exporter, runtime = self._exporter(space, model), self.int8 or ""

            def divergence(layers: Sequence[str], count: int = images) -> float:
                with silence():
                    return referee(model, count, file=exporter.convert(runtime, layers).model).divergence

            layers = [*exporter.quantiser.layers]
            trials, few = ranking_effort(len(layers), space.start_cost().macs)
            return costliest_layers(layers, partial(divergence, count=few), divergence, most_divergence, trials)[0]

        return on_main_alone(choose)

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
            speedups = {runtime: self.speedup(model, file) for runtime, file in files.items()}
            found: list[tuple[str, float, Comparison]] = []
            for runtime in sorted(files, key=speedups.__getitem__, reverse=True):
                if found and is_enough(speedups[runtime], None):
                    break
                found.append((runtime, speedups[runtime], referee(model, file=files[runtime])))
                if is_enough(*found[-1][1:]):
                    break
            self._exporters.clear()
            return found

        return on_main_alone(work)
