"""Face detectors for profiling."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ... import detection
from ...data import SplitRecord
from ...export import any_int8
from ...models import (
    Detector,
    Weights,
    to_device,
)
from ...utils import (
    UserError,
)
from ..detector import DetectorTask, FaceEvaluator, face_spec_for
from ..task import Start
from .settings import ProfiledModel, ProfileSpec, profiled_on_noise, split_int8_images

DETECTOR = "retinaface"
CALIBRATION_PICTURES, INT8_CHECK_PICTURES = 64, 100  # the spare ones measure int8's loss with no labels


def is_detector(model_argument: str, weights: Weights | None) -> bool:
    """Return whether a MODEL argument is a face detector."""
    return weights.is_detector if weights else model_argument.partition("-")[0] == DETECTOR


def _held_out_ap(
    model: Detector,
    val: Sequence[detection.LabelledPicture],
    int8_check_pictures: Sequence[detection.LabelledPicture],
    scale: str,
) -> Callable[[Any], float]:
    """The AP on the validation pictures or, with fewer of those, against the model's own faces on the spare ones."""
    if len(val) >= len(int8_check_pictures):
        pictures = detection.TestSet.of(val, scale)
    else:
        pictures = detection.TestSet.of(int8_check_pictures, scale).answered_by(model)
    return lambda runner: float(np.nan_to_num(pictures.score(runner)[pictures.metric]))  # NaN where there is no face


class DetectorLoader:
    """All detectors are timed at the first one's size, and scored on the pictures that none has learnt from."""

    def __init__(self, spec: ProfileSpec, device: torch.device, earlier_splits: Sequence[SplitRecord]) -> None:
        self.spec, self.device, self.earlier_splits = spec, device, earlier_splits
        self.size = spec.pictures.data.image_size

    def _ready_for_int8(self, profiled: ProfiledModel, model: Detector, weights: Weights | None) -> ProfiledModel:
        spec, faces = self.spec, self.spec.faces
        start = Start(spec.start, "detector", DetectorTask, weights)
        data = detection.load_faces(face_spec_for(faces, start), model.card.image_size, self.device)
        wanted = spec.calibration_images or CALIBRATION_PICTURES
        count, rows = split_int8_images(len(data.train), wanted, faces.limit_eval or INT8_CHECK_PICTURES)
        profiled = replace(profiled, calibration=data.calibration(count, DetectorTask.calibration_batch_size))
        if not weights:
            return profiled
        int8_check_pictures = [data.train[row] for row in rows.tolist()]
        return replace(profiled, held_out_accuracy=_held_out_ap(model, data.val, int8_check_pictures, faces.test_scale))

    def load(self, model_argument: str, weights: Weights | None) -> ProfiledModel:
        """Return the detector of a MODEL argument."""
        spec = self.spec
        backbone = None if weights else model_argument.partition("-")[2] or None
        if backbone not in (None, *detection.BACKBONES):
            raise UserError(
                f"there is no model {model_argument!r}; give {DETECTOR}-mobilenet0.25 or {DETECTOR}-resnet50"
            )
        if spec.start.dataset:
            raise UserError("leave out --dataset: a detector is scored by --evaluate, and calibrated on --labels")
        model = to_device(detection.starting_detector(weights, backbone, self.size, seed=spec.start.seed), self.device)
        self.size = size = model.card.image_size
        profiled = profiled_on_noise(model_argument, model, spec)
        if any_int8(spec.export or ()):
            profiled = self._ready_for_int8(profiled, model, weights)
        if not spec.faces.evaluate:
            return profiled
        test = detection.load_unseen_test_set(spec.faces, *self.earlier_splits)
        batches = list(test.views(spec.batches * spec.batch_size, size).to(self.device).split(spec.batch_size))
        evaluator = FaceEvaluator(test) if test.truths and test.is_scored else None
        return replace(profiled, batches=batches, is_on_test_images=True, score=test.score, test_evaluator=evaluator)
