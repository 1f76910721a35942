"""Writing a model's exports. A file is written only once it has been run and compared with PyTorch."""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..models import AnyModule, Model, apply_nms, cost_of
from ..utils import Figures, UserError, atomic, batch_length, generator, log, map_tensors, rebatch, tensors_in, warn
from .exporter import Exporter
from .graphs import quiet_exporter
from .int8.float_layers import costliest_layers, harmful_layers, ranking_effort
from .predict_script import write_predict_script
from .runtimes import FILES, RUNTIMES, any_int8, require

TOLERANCE = 1e-4  # of the largest difference, as a share of the largest output
INT8_TOLERANCE = 0.5  # of the differences' norm, as a share of the outputs': past it, the file is of no use
NUDGE = 1e-5
CHECKED_BATCH, CHECKED_PICTURE = 3, (227, 301)  # not the traced ones
FEWEST_HELD_OUT, HELD_OUT_SHARE = 4, 0.2  # of the calibration's examples, where nothing else can judge int8


@dataclass(frozen=True)
class ExportSpec:
    """How to export, where the usual way will not do."""

    weight_bits: int = 7  # of int8. 8 needs a processor with VNNI, or one that is no x86
    max_drop: float | None = 1.0  # the most points that int8 may lose; None is for a network that was never trained
    held_out_accuracy: Callable[[Any], float] | None = None  # on labelled images that the model has not learnt from
    min_score: float | None = None  # if it is given, a detector's files end in this threshold and NMS
    held_out: Sequence[Any] = ()  # batches that do not calibrate, for `Model.points_lost`
    float_layers: Collection[str] | None = None  # of int8, if they have been chosen already
    int8_tolerance: float = INT8_TOLERANCE  # it may be higher for a file whose accuracy has been measured already


@dataclass(frozen=True)
class Export:
    """An exported file that has been checked."""

    kind: str  # a key of FILES
    path: Path
    model: Model  # the file in its runtime
    error: float  # against PyTorch, as TOLERANCE measures it
    before_nms: Model | None = None  # the same graph without its threshold and NMS, if it has them
    facts: Figures = field(default_factory=dict)  # `file_bytes`, and int8's `float_layers` and `held_out_drop`


def _outputs(runner: Model, batches: Sequence[object]) -> list[Tensor]:
    return [output.float() for batch in batches for output in tensors_in(runner(batch))]


def _paired_outputs(runner: Model, batches: Sequence[object], model: Model, wanted: Sequence[Tensor]) -> list[Tensor]:
    """A file's outputs, in the order of the model's `wanted` ones."""
    found, each = _outputs(runner, batches), len(wanted) // len(batches)
    parts = (slice(first, first + each) for first in range(0, len(wanted), each))
    return [output for part in parts for output in model.paired(found[part], wanted[part])]


def _error(found: Sequence[Tensor], wanted: Sequence[Tensor], norm: float = torch.inf) -> float:
    """The worst output's. It is NaN if any is."""
    if [tensor.shape for tensor in found] != [tensor.shape for tensor in wanted]:
        return torch.inf
    sizes = [
        ((a - b).norm(norm), b.norm(norm).clamp_min(1e-30)) for a, b in zip(found, wanted, strict=True) if b.numel()
    ]
    return float(torch.stack([difference / scale for difference, scale in sizes]).max()) if sizes else 0.0


def _tolerance(model: Model, images: Sequence[object], wanted: Sequence[Tensor]) -> float:
    """A last bit can move a rounded activation to the next level, or give a merging token another partner, and that
    spreads. Such a model is held to a few times what a nudge of its weights does in PyTorch itself."""
    if not (model.card.edits.get("quantisers") or model.card.edits.get("tokens")):
        return TOLERANCE

    def moved(nudge: float) -> float:
        nudged, draws = copy.deepcopy(model), generator("nudge")
        for weight in nudged.parameters():
            weight.mul_(1 + nudge * torch.randn(weight.shape, generator=draws))
        return _error(_outputs(nudged, images), wanted)

    return max(TOLERANCE, 4 * moved(NUDGE), 4 * moved(-NUDGE))  # one of the two crosses a level that is near


def _first(batches: Sequence[object], count: int, model: Model) -> list[Any]:
    """So many images on the CPU, in batches that the model's files take. If there are too few, they come again."""
    examples = [*islice(cycle(rebatch(batches[:count], 1)), count)]
    return map_tensors(Tensor.cpu, list(rebatch(examples, 1 if model.returns_list else count)))


def _with_held_out(calibration: Sequence[object], spec: ExportSpec) -> tuple[Sequence[Any], ExportSpec]:
    """If the spec has nothing to judge int8 on, some of the calibration's examples move there."""
    if spec.max_drop is None or spec.held_out or spec.held_out_accuracy:
        return calibration, spec
    examples, size = list(rebatch(calibration, 1)), max(map(batch_length, calibration))
    count = max(FEWEST_HELD_OUT, round(HELD_OUT_SHARE * len(examples)))
    if len(examples) <= count:
        raise UserError(f"int8 needs examples to calibrate on, and {count} more that judge it; give a few hundred")
    return list(rebatch(examples[count:], size)), replace(spec, held_out=list(rebatch(examples[:count], size)))


def _drop_from(model: Model, floats: Model, spec: ExportSpec) -> Callable[[Model], float]:
    """The points that a file loses against the model's file in `floats`: the worst of the spec's measures."""
    batches = map_tensors(Tensor.cpu, list(rebatch(spec.held_out, 1) if model.returns_list else spec.held_out))
    wanted = [floats(batch) for batch in batches]
    accuracy = spec.held_out_accuracy(floats) if spec.held_out_accuracy else None

    def drop(runner: Model) -> float:
        drops = [model.points_lost([runner(batch) for batch in batches], wanted)] if batches else []
        if spec.held_out_accuracy and accuracy is not None:
            drops.append(accuracy - spec.held_out_accuracy(runner))
        return round(float(torch.tensor(drops, dtype=torch.float64).nan_to_num(torch.inf).max()), 9)

    return drop


def _choose_float_layers(
    exporter: Exporter, kind: str, max_drop: float | None, drop_of: Callable[[Model], float] | None
) -> dict[str, Any]:
    """Return the `float_layers` of an int8 file, and under a bound its `held_out_drop`."""
    layers = [*exporter.quantiser.layers]
    trials, count = ranking_effort(len(layers), cost_of(exporter.model).macs)
    images = _first(exporter.calibration, count, exporter.model)
    wanted = _outputs(exporter.model, images)

    def error(integer: Sequence[str]) -> float:
        return _error(_paired_outputs(exporter.convert(kind, integer).model, images, exporter.model, wanted), wanted, 2)

    def drop(integer: Sequence[str]) -> float:
        assert drop_of
        lost = drop_of(exporter.convert(kind, integer).model)
        if lost > (max_drop or 0):
            log(f"with {len(layers) - len(integer)} of {len(layers)} layers in floats, int8 loses {lost:.2f} points")
        return lost

    floats, facts = harmful_layers(layers, error) if layers else [], {}
    if max_drop is not None:
        more, lost = costliest_layers([name for name in layers if name not in floats], error, drop, max_drop, trials)
        if lost > max_drop:
            raise UserError(f"{FILES[kind]} loses {lost:.2f} points even with every layer in floats; raise --max-drop")
        log(f"{FILES[kind]} loses {lost:.2f} points on held-out images, of the {max_drop:g} allowed")
        floats, facts = floats + more, {"held_out_drop": lost}
    if len(floats) == len(layers):
        warn(f"no layer of {FILES[kind]} is in int8, so it will be no smaller and no faster")
    if floats:
        log(f"{FILES[kind]} keeps {len(floats)} of {len(layers)} layers in floats: {', '.join(floats)}")
    return facts | {"float_layers": floats}


def _check_nms(found: Sequence[Tensor], before_nms: Sequence[Tensor], min_score: float, name: str) -> None:
    pictures = zip(*before_nms, strict=True)
    faces = torch.cat([apply_nms(boxes, scores, points, min_score) for boxes, scores, points in pictures])
    by_picture = found[3].argsort(stable=True)
    if found[1].shape != faces[:, 4].shape or not torch.allclose(found[1][by_picture], faces[:, 4], atol=TOLERANCE):
        raise UserError(f"the NMS of {name} would find other faces than netcarve's; export without --nms")


@torch.no_grad()
def write_exports(
    model: Model,
    kinds: Collection[str],
    folder: Path,
    batches: Sequence[Tensor],
    calibration: Sequence[Tensor] = (),
    spec: ExportSpec | None = None,
) -> Iterator[Export]:
    """Check each of the `kinds` of file on three images of `batches`, write it with predict.py, and yield it.

    An int8 kind needs `calibration`, and adds its library's file in floats.
    """
    require(kinds)
    if any_int8(kinds) and not calibration:
        raise UserError("int8 needs images to calibrate on")
    model, card, spec = copy.deepcopy(model).cpu().eval(), model.card, spec or ExportSpec()
    if any_int8(kinds):
        calibration, spec = _with_held_out(calibration, spec)
    images = _first(batches, CHECKED_BATCH, model)
    if model.task == "detector":
        images = [F.interpolate(images[0], CHECKED_PICTURE, mode="bilinear")]
    elif isinstance(model, AnyModule):
        images += model.shapes()
    wanted = _outputs(model, images)
    if not all(output.isfinite().all() for output in wanted):
        raise UserError(f"{card.name} has outputs that are not finite, so it cannot be exported; check its training")
    if not any(output.any() for output in wanted):
        warn(f"all outputs of {card.name} are zero, so comparing its exports with them proves little")
    tolerance, exporter = _tolerance(model, images, wanted), Exporter(model, calibration, spec.weight_bits)
    drop_of, written = None, list[str]()

    for kind in (kind for kind in FILES if kind in {*kinds, *(RUNTIMES[asked].floats for asked in kinds)}):
        is_int8, facts, layers = any_int8([kind]), {}, None
        if is_int8:
            if spec.float_layers is None:
                facts = _choose_float_layers(exporter, kind, spec.max_drop, drop_of)
            else:
                facts = {"float_layers": [name for name in exporter.quantiser.layers if name in spec.float_layers]}
            layers = exporter.quantiser.layers.keys() - {*facts["float_layers"]}
        converted, before_nms = exporter.convert(kind, layers), None
        with quiet_exporter(f"run the {kind} export of {card.name}"):
            found = _paired_outputs(converted.model, images, model, wanted)
            error = _error(found, wanted)
        judged, limit = (_error(found, wanted, 2), spec.int8_tolerance) if is_int8 else (error, tolerance)
        if not judged <= limit:
            advice = "lower --max-drop" if is_int8 else "check the forward pass for random or Python-side work"
            raise UserError(f"{FILES[kind]} would differ from PyTorch by {judged:.2g} of the outputs' scale; {advice}")
        if any_int8(kinds) and spec.max_drop is not None and drop_of is None:
            drop_of = _drop_from(model, converted.model, spec)  # the first file is in floats
        if spec.min_score is not None:
            converted, before_nms = exporter.convert(kind, layers, spec.min_score), converted.model
            with quiet_exporter(f"run the NMS of {card.name}"):
                _check_nms(_outputs(converted.model, images), found, spec.min_score, FILES[kind])
        for name, content in converted.files.items():
            with atomic(folder / name) as file:
                file.write(content)
        write_predict_script(folder, model, written := [*written, kind], spec.min_score is not None)
        rounds = " (it magnifies last bits)" if not is_int8 and error > TOLERANCE else ""
        log(f"{folder / FILES[kind]} differs from PyTorch by {error:.1e} of the outputs' scale{rounds}")
        facts["file_bytes"] = sum(map(len, converted.files.values()))
        yield Export(kind, folder / FILES[kind], converted.model, error, before_nms, facts)


def export_model(
    model: Model,
    kinds: Collection[str],
    folder: Path,
    batches: Sequence[Tensor],
    calibration: Sequence[Tensor] = (),
    spec: ExportSpec | None = None,
) -> list[Export]:
    """Return all of `write_exports`."""
    return [*write_exports(model, kinds, folder, batches, calibration, spec)]
