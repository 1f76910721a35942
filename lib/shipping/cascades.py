"""Writing a cascade's file, and timing it on the test pictures, since its time depends on them."""

import copy
import statistics
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..data import Split
from ..export import FILES, Exporter, any_int8, write_predict_script
from ..models import Cascade, Model, sureness
from ..profiling import cost_of, on_threads, time_ms
from ..pruning import Examples
from ..runs import Result
from ..tasks import PictureTask
from ..utils import UserError, atomic, operation, rebatch
from .shipper import FileMeasurement, Shipper, delete_exports, int8_calibration, on_main_alone

ALWAYS_DEFER_THRESHOLD = 2.0  # a threshold that no sureness reaches
CALLS_PER_TIMING_ROUND = 16  # calls of the cascade, between which the start is timed
START_CALLS = 3
DECODED_AT_ONCE = 256
CHECK_TOLERANCE = 1e-3  # of the largest logit


class PartFormat(NamedTuple):
    """How one of a cascade's two networks is exported."""

    runtime: str
    float_layers: Collection[str]


class CascadeFiles(NamedTuple):
    """What is run to measure a cascade."""

    whole: Model
    first: Model
    always_deferring: Model  # the cascade that always runs both networks


@torch.no_grad()
def _write(
    cascade: Cascade, formats: Sequence[PartFormat], runtime: str, folder: Path, examples: Examples
) -> CascadeFiles:
    """Quantise each network, join them, and check the file against its two parts."""
    graphs, parts, threshold = [], [], cascade.net.threshold
    for model, (kind, float_layers) in zip((cascade.net.first, cascade.net.second), formats, strict=True):
        exporter = Exporter(model, int8_calibration(examples, model))
        graphs.append(exporter.onnx_for(kind, exporter.integer_layers(kind, float_layers)))
        parts.append(exporter.opened(kind, graphs[-1]).model)
    joined = Exporter(cascade).joined(runtime, graphs[0], graphs[1], threshold)
    always_deferring = Exporter(cascade).joined(runtime, graphs[0], graphs[1], ALWAYS_DEFER_THRESHOLD).model

    images = int8_calibration(examples, cascade.net.first)[0]
    first, second = (part(images) for part in parts)
    is_far_from_threshold = (sureness(first) - threshold).abs() > CHECK_TOLERANCE
    wanted = torch.where((sureness(first) < threshold)[:, None], second, first)
    for found, expected in (
        (joined.model(images)[is_far_from_threshold], wanted[is_far_from_threshold]),
        (always_deferring(images), second),
    ):
        if not torch.allclose(found, expected, atol=CHECK_TOLERANCE * float(second.abs().max())):
            raise UserError(f"{FILES[runtime]} would differ from the cascade's two networks; leave out --cascade")
    for name, content in joined.files.items():
        with atomic(folder / name) as file:
            file.write(content)
    write_predict_script(folder, cascade, [runtime], has_nms=False)
    return CascadeFiles(joined.model, parts[0], always_deferring)


def _decoded_batches(split: Split, batch_size: int) -> Iterator[Tensor]:
    """A split's images. They are decoded in large parts, so that no reader is at work while a batch is being timed."""
    for places in torch.arange(len(split)).split(DECODED_AT_ONCE):
        yield from [images for images, _ in split.subset(places).batches(batch_size)]


@torch.no_grad()
def _time_on_test_pictures(shipper: Shipper, cascade: Cascade, files: CascadeFiles) -> Result:
    """Run the file on each test picture, in turns with the start's file."""
    task, stopwatch = shipper.task, shipper.stopwatch
    assert isinstance(task, PictureTask)
    device = cascade.mean.device if files.whole is cascade else torch.device("cpu")
    run_start = partial(stopwatch.reference, shipper.start.example(stopwatch.batch_size).to(device))
    test = task.in_view_of(cascade, task.data.test)
    times, start_times, is_deferred = list[float](), list[float](), list[Tensor]()
    with on_threads(stopwatch.threads):
        for images in _decoded_batches(test, CALLS_PER_TIMING_ROUND * stopwatch.batch_size):
            images = cascade.normalise(images).contiguous().to(device)
            is_deferred.append(sureness(files.first(images)) < cascade.net.threshold)
            run_start()  # neither file's turn pays for the caches that the other has filled
            start_times += [time_ms(run_start, device) for _ in range(START_CALLS)]
            files.whole(images[: stopwatch.batch_size])
            times += [time_ms(partial(files.whole, batch), device) for batch in rebatch([images], stopwatch.batch_size)]
    start_ms, mean_ms = statistics.fmean(start_times), statistics.fmean(times)
    reference_ms, slowest_ms = shipper.both_ms(cascade, files.always_deferring)
    deferred = float(torch.cat(is_deferred).float().mean())
    first, second = cost_of(cascade.net.first), cost_of(cascade.net.second)
    result: Result = {"speedup": start_ms / mean_ms, "latency_ms": mean_ms, "start_latency_ms": start_ms}
    result |= {"deferred": deferred, "worst_latency_ms": start_ms * slowest_ms / reference_ms}
    macs = round(first.macs + deferred * second.macs)
    return result | {"macs": macs, "effective_macs": macs}


def ship_cascade(
    shipper: Shipper, examples: Examples, formats: Sequence[PartFormat], cascade: Model, folder: Path
) -> FileMeasurement:
    """As `Shipper.ship`, for a Cascade. Its times and its MACs are means over the test pictures."""
    assert isinstance(cascade, Cascade)
    runtime = max((part.runtime for part in formats), key=lambda kind: any_int8([kind]))

    def work() -> FileMeasurement:
        delete_exports(folder)
        with operation("export", 2):
            if runtime == "pytorch":
                always_deferring = copy.deepcopy(cascade)
                always_deferring.net.threshold = ALWAYS_DEFER_THRESHOLD
                files = CascadeFiles(cascade, cascade.net.first, always_deferring)
            else:
                files = _write(cascade, formats, runtime, folder, examples)
        result: Result = {"file": FILES.get(runtime, "model.pt"), "runtime": runtime}
        result |= shipper.machine() | _time_on_test_pictures(shipper, cascade, files)
        test = shipper.compare_on_test_set(files.whole)
        return FileMeasurement(result | {"image_size": cascade.card.image_size} | test.result, test.changes)

    return on_main_alone(work)
