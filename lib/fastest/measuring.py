"""From a proposal's model to its files: converting it, timing it against the start, and judging it."""

from collections.abc import Sequence
from typing import Any

import torch

from ..export import INT8_TOLERANCE, Exporter, harmful_layers
from ..models import Model, Predictor, cost_of
from ..pruning import Examples
from ..shipping import Shipper, int8_calibration
from ..utils import UserError, log, rebatch, silence, tensors_in
from .answers import Answers
from .bound import Bound
from .proposals import START, Proposal
from .validation import Validation, ValidationResult

MAX_INT8_RELATIVE_ERROR = 0.2  # of int8, as a share of the outputs' norm
CHECKED_IMAGES = 8
TIMING_SECONDS, MAX_TIMING_SECONDS = 0.6, 3.0  # between the two, the turns end when the ratio is steady
Record = dict[str, Any]  # a measured file as plain values and tensors, which last.pt keeps


def as_record(runtime: str, speedup: float, model: Model, validated: ValidationResult) -> Record:
    """Return what is kept of a file."""
    drops, score, answers, heads = validated
    record = {"runtime": runtime, "speedup": speedup, "cost": [*cost_of(model)], "image_size": model.card.image_size}
    return record | {"drops": drops.to_lists(), "score": score, "answers": answers and [*answers], "heads": heads}


def answers_in(record: Record) -> Answers | None:
    """Return a record's Answers, if it has any."""
    return Answers(*record["answers"]) if record["answers"] else None


def _relative_error(file: Model, floats: Model, batch: object) -> float:
    """The largest over the outputs, as a share of the output's norm. Lists of detections have no such error."""
    pairs = zip(tensors_in(file(batch)), tensors_in(floats(batch)), strict=True)
    errors = [
        (x - y).norm() / y.norm().clamp_min(1e-30) for x, y in pairs if x.shape == y.shape and y.is_floating_point()
    ]
    return float(torch.stack(errors).nan_to_num(torch.inf).max()) if errors else 0.0


def _int8_file(exporter: Exporter, runtime: str, floats: Model, float_layers: Sequence[str]) -> tuple[Model, list[str]]:
    """A file in int8, and its layers in floats. A few layers can ruin all outputs, and those are found and added."""
    model = exporter.model
    batch = next(rebatch(exporter.calibration, 1 if model.returns_list else CHECKED_IMAGES))

    def error(integer_layers: Sequence[str]) -> float:
        return _relative_error(exporter.convert(runtime, integer_layers).model, floats, batch)

    with silence():
        integer_layers = [name for name in exporter.quantiser.layers if name not in float_layers]
    file = exporter.convert(runtime, integer_layers).model
    if model.selects or _relative_error(file, floats, batch) <= MAX_INT8_RELATIVE_ERROR:
        return file, [*float_layers]
    harmful = harmful_layers(integer_layers, error)
    file = exporter.convert(runtime, [name for name in integer_layers if name not in harmful]).model
    if not _relative_error(file, floats, batch) <= INT8_TOLERANCE:
        raise UserError("its outputs are too far from those in floats")
    return file, [*float_layers, *harmful]


def _converted(
    runner: Model, proposal: Proposal, shipper: Shipper, calibration: Sequence[object]
) -> tuple[dict[str, Model], list[str]]:
    """The model in floats and, if the search has that, in int8. A runtime that cannot take it is left out."""
    runtime, files, float_layers = shipper.stopwatch.runtime, dict[str, Model](), list[str]()
    if runtime == "pytorch":
        return {runtime: runner}, []
    exporter = Exporter(runner, calibration)
    try:
        files[runtime] = exporter.convert(runtime).model
        if shipper.int8_runtime and not proposal.only_floats:
            files[shipper.int8_runtime], float_layers = _int8_file(
                exporter, shipper.int8_runtime, files[runtime], proposal.float_layers
            )
    except UserError as error:
        log(f"{proposal.description} has no file in {shipper.int8_runtime if files else runtime}: {error}")
    if proposal.only_int8:
        files.pop(runtime, None)
    return files, float_layers


@torch.no_grad()
def measure_files(
    proposal: Proposal,
    model: Model,
    shipper: Shipper,
    validation: Validation,
    examples: Examples,
    bound: Bound,
    speedup_to_beat: float,
) -> list[Record]:
    """Return the records of a model's files, from the fastest on. This rank works alone.

    A slower file is judged only if the faster is over the bound, and if it would still be the best so far. A student's
    never is, since its head is fitted to each file's own features, which makes up for most of int8's error.
    """
    if proposal.shrinks_from:
        assert isinstance(model, Predictor)
        model = model.behind_shrinking(proposal.shrinks_from, "bicubic")
    fits_head = validation.fits_head(model)
    runner = model.as_backbone() if isinstance(model, Predictor) and fits_head else model
    files, float_layers = _converted(runner.eval(), proposal, shipper, int8_calibration(examples, model))
    speedups = {}
    for runtime, file in files.items():
        start_ms, ms = shipper.stopwatch.both_ms(model, TIMING_SECONDS, True, file, MAX_TIMING_SECONDS)
        speedups[runtime] = start_ms / ms
    records: list[Record] = []
    for runtime in sorted(speedups, key=speedups.__getitem__, reverse=True):
        if records and (speedups[runtime] <= speedup_to_beat or (fits_head and proposal.network != START)):
            break
        validated = validation.validate_file(proposal, model, files[runtime])
        record = as_record(runtime, speedups[runtime], model, validated)
        records.append(record | {"float_layers": float_layers if runtime == shipper.int8_runtime else []})
        if bound.holds(validated.drops):
            break
    return records
