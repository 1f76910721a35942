"""From a proposal's model to its files: converting it, timing it, and judging it."""

from collections.abc import Sequence
from typing import Any

import torch

from ..export import INT8_TOLERANCE, Exporter, harmful_layers
from ..models import Model, Predictor, cost_of, equivalent_images
from ..pruning import Examples
from ..shipping import Shipper, int8_calibration
from ..utils import UserError, log, rebatch, silence, tensors_in
from .answers import Answers
from .bound import Bound
from .proposals import START, Proposal
from .timing import SpeedupTimer
from .validation import Validation, ValidationResult

MAX_INT8_RELATIVE_ERROR = 0.2  # of int8, as a share of the outputs' norm
CHECKED_IMAGES = 8  # or fewer large ones: see `equivalent_images`
Record = dict[str, Any]  # a measured file as plain values and tensors, which last.pt keeps


def as_record(runtime: str, speedup: float, model: Model, validated: ValidationResult) -> Record:
    """Return what is kept of a file."""
    drops, score, answers, heads = validated
    record = {"runtime": runtime, "speedup": speedup, "cost": [*cost_of(model)], "image_size": model.card.image_size}
    return record | {"drops": drops.to_lists(), "score": score, "answers": answers and [*answers], "heads": heads}


def answers_in(record: Record) -> Answers | None:
    """Return a record's Answers, if it has any."""
    return Answers(*record["answers"]) if record["answers"] else None


def _relative_error(outputs: object, wanted: object) -> float:
    """The largest over the outputs, as a share of the output's norm. Lists of detections have no such error."""
    pairs = zip(tensors_in(outputs), tensors_in(wanted), strict=True)
    errors = [
        (x - y).norm() / y.norm().clamp_min(1e-30) for x, y in pairs if x.shape == y.shape and y.is_floating_point()
    ]
    return float(torch.stack(errors).nan_to_num(torch.inf).max()) if errors else 0.0


def _int8_file(exporter: Exporter, runtime: str, floats: Model, float_layers: Sequence[str]) -> tuple[Model, list[str]]:
    """A file in int8, and its layers in floats. A few layers can ruin all outputs, and those are found and added."""
    model = exporter.model
    with silence():
        integer_layers = [name for name in exporter.quantiser.layers if name not in float_layers]
    file = exporter.convert(runtime, integer_layers).model
    if model.selects:
        return file, [*float_layers]
    batch = next(rebatch(exporter.calibration, 1 if model.returns_list else equivalent_images(model, CHECKED_IMAGES)))
    wanted = floats(batch)
    if _relative_error(file(batch), wanted) <= MAX_INT8_RELATIVE_ERROR:
        return file, [*float_layers]

    def error(layers: Sequence[str]) -> float:
        return _relative_error(exporter.convert(runtime, layers).model(batch), wanted)

    harmful = harmful_layers(integer_layers, error)
    file = exporter.convert(runtime, [name for name in integer_layers if name not in harmful]).model
    if not _relative_error(file(batch), wanted) <= INT8_TOLERANCE:
        raise UserError("its outputs are too far from those in floats")
    return file, [*float_layers, *harmful]


class FileMeasurer:
    """Converts, times and judges the models of one search. Only rank 0 may call its methods."""

    def __init__(self, shipper: Shipper, validation: Validation, examples: Examples, bound: Bound) -> None:
        self.shipper, self.validation, self.examples, self.bound = shipper, validation, examples, bound
        self._timer = SpeedupTimer(shipper.stopwatch)
        self._start_exporter: Exporter | None = None

    def exporter_of(self, model: Model) -> Exporter:
        """Return a model's exporter. That of the start is kept while one file after another is made from it."""
        if self._start_exporter and self._start_exporter.model is model:
            return self._start_exporter
        exporter = Exporter(model.eval(), int8_calibration(self.examples, model))
        self._start_exporter = exporter if model is self.shipper.start else None
        return exporter

    def free_memory(self) -> None:
        """Forget all that is kept for further files."""
        self._timer, self._start_exporter = SpeedupTimer(self.shipper.stopwatch), None
        self.validation.forget_pictures()

    def _converted(self, runner: Model, proposal: Proposal) -> tuple[dict[str, Model], list[str]]:
        """The model in floats and, if the search has that, in int8. A runtime that cannot take it is left out."""
        runtime, int8_runtime = self.shipper.stopwatch.runtime, self.shipper.int8_runtime
        if runtime == "pytorch":
            return {runtime: runner.eval()}, []
        exporter, files, float_layers = self.exporter_of(runner), dict[str, Model](), list[str]()
        try:
            files[runtime] = floats = exporter.convert(runtime).model
            if int8_runtime and not proposal.only_floats:
                files[int8_runtime], float_layers = _int8_file(exporter, int8_runtime, floats, proposal.float_layers)
        except UserError as error:
            log(f"{proposal.description} has no file in {int8_runtime if files else runtime}: {error}")
        if proposal.only_int8:
            files.pop(runtime, None)
        return files, float_layers

    @torch.no_grad()
    def measure(self, proposal: Proposal, model: Model, speedup_to_beat: float) -> list[Record]:
        """Return the records of a model's files, from the fastest on.

        A slower file is judged only if the faster is over the bound, and if it would still be the best so far. A
        student's never is, since its head is fitted to each file's own features, which makes up for most of int8's
        error.
        """
        if proposal.shrinks_from:
            assert isinstance(model, Predictor)
            model = model.behind_shrinking(proposal.shrinks_from, "bicubic")
        fits_head = self.validation.fits_head(model)
        runner = model.as_backbone() if isinstance(model, Predictor) and fits_head else model
        files, float_layers = self._converted(runner, proposal)
        speedups = {runtime: self._timer.speedup(model, file) for runtime, file in files.items()}
        records: list[Record] = []
        for runtime in sorted(speedups, key=speedups.__getitem__, reverse=True):
            if records and (speedups[runtime] <= speedup_to_beat or (fits_head and proposal.network != START)):
                break
            validated = self.validation.validate_file(proposal, model, files[runtime])
            record = as_record(runtime, speedups[runtime], model, validated)
            records.append(record | {"float_layers": float_layers if runtime == self.shipper.int8_runtime else []})
            if self.bound.holds(validated.drops):
                self._timer.keep_if_fastest(model, files[runtime], speedups[runtime])
                break
        return records
