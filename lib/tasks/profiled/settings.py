"""The flags that say what is profiled, and a model that is ready for profiling."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import detection
from ...data import calibration_order
from ...export import FILES
from ...models import (
    Model,
)
from ...runs import Result
from ...utils import (
    UserError,
    flag,
    generator,
    is_user_code,
    values,
)
from ..picture_specs import PictureSpec
from ..task import StartSpec, TestSetEvaluator

NO_DATA_FLAGS_CONDITION = " and ".join(
    f"no --{name}" for name in ("dataset", "evaluate", "labels", "image-size", "mean", "std")
)
_common_flag = partial(flag, common=True)


@dataclass(frozen=True)
class ProfileSpec:
    """What the models are timed, scored and calibrated on, and what builds those that are only named."""

    names: Sequence[str] | None = _common_flag(str, None, "what the tables call the models", nargs="+", metavar="NAME")
    batch_size: int = _common_flag(values.positive_int, 1, "images in each timed and profiled forward pass")
    batches: int = _common_flag(values.positive_int, 10, "different batches that are profiled and timed")
    input_shape: Sequence[str] | None = _common_flag(
        values.sizes,
        None,
        "shape of one input, such as 3 256 256, to profile and export any network as it is, on noise",
        nargs="+",
        metavar="N",
        needs=NO_DATA_FLAGS_CONDITION,
    )
    num_classes: int | None = _common_flag(
        values.positive_int, None, "classes of a named model (default: 10; torchvision: 1000)", needs="no --dataset"
    )
    export: Sequence[str] | None = _common_flag(
        tuple(FILES),
        None,
        "formats to write and time; an int8 one includes its runtime's file in floats",
        action="extend",
        nargs="+",
    )
    calibration_images: int | None = _common_flag(
        values.positive_int, None, "training images that calibrate int8 (default: 512; a detector: 64)"
    )
    start: StartSpec = field(default_factory=StartSpec)
    pictures: PictureSpec = field(default_factory=PictureSpec)
    faces: detection.FaceSpec = field(default_factory=detection.FaceSpec)


@dataclass(frozen=True)
class ProfiledModel:
    """A model to profile, with the batches that it is timed on and the function that scores it."""

    name: str
    model: Model
    file_bytes: int  # of its model file
    batches: list[Tensor]
    is_on_test_images: bool = False  # otherwise the batches are noise
    labels: list[Tensor] | None = None
    score: Callable[[Any], Result] = lambda model: {}
    calibration: Sequence[Tensor] = ()
    held_out_accuracy: Callable[[Any], float] | None = None  # on validation images that it has not learnt from
    held_out: Sequence[Tensor] = ()  # images that are not the test's or the calibration's
    test_evaluator: TestSetEvaluator | None = None  # if it is scored


def is_file(model_argument: str) -> bool:
    """Return whether a MODEL argument names weights, and not a network."""
    return not is_user_code(model_argument) and (os.path.isabs(model_argument) or model_argument.startswith("hf:"))


def profiled_on_noise(model_argument: str, model: Model, spec: ProfileSpec) -> ProfiledModel:
    """Return a model that is timed on random images, and not scored."""
    noise = torch.rand(model.example(spec.batch_size).shape, generator=generator(spec.start.seed, "noise"))
    return ProfiledModel(model_argument, model, 0, [noise.to(model.mean.device)] * spec.batches)


def split_int8_images(total: int, calibration: int, wanted: int) -> tuple[int, Tensor]:
    """Return how many of the training images calibrate int8, and the places of up to `wanted` others that judge it."""
    if total < 2:
        raise UserError("int8 is judged on images that do not calibrate it; give more training images")
    calibration = min(calibration, max(total // 2, total - wanted))
    return calibration, calibration_order(total)[calibration:][:wanted]
