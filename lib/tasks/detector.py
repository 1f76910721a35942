"""Face detection with a trained RetinaFace, which is scored by AP."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import torch

from .. import detection
from ..data import BatchSpec
from ..models import Detector, Model
from ..profiling import count, describe_cost
from ..runs import Result
from ..training import DistillationSpec, Row
from ..utils import Figures, UserError, log, same_as_flag
from .changes import Changes, changed_faces
from .comparator import OutputComparator
from .drops import Drop
from .task import Start, Task, TestSetEvaluator

MAX_COMPARED_VIEWS, COMPARISON_BATCH = 48, 4


@dataclass(frozen=True)
class DetectorSpec:
    """The flags of a DetectorTask."""

    faces: detection.FaceSpec = field(default_factory=detection.FaceSpec)
    distillation: DistillationSpec = field(default_factory=DistillationSpec)
    image_size: int | None = same_as_flag(None)  # of the training crops


def face_spec_for(spec: detection.FaceSpec, start: Start) -> detection.FaceSpec:
    """Return the spec with what a starting detector has learnt from, and the rule that split that."""
    earlier = [start.weights.split] if start.weights and start.weights.is_detector else []
    return replace(spec, earlier=earlier, split_rule=start.split.get("split_rule", spec.split_rule))


def _drop(before: Any, after: Any) -> Drop:
    """Of two precision-recall curves on the same pictures."""
    error = float((before.resampled - after.resampled).std())
    return Drop(before.ap - after.ap, error, before.ap / before.pictures, before.pictures)


class FaceComparator(OutputComparator):
    """The divergence is on the pictures' central squares, and the AP on the whole pictures."""

    def __init__(self, original: Detector, pictures: detection.TestSet, size: int) -> None:
        count = min(MAX_COMPARED_VIEWS, len(pictures.pictures))
        super().__init__(
            original, count, lambda: pictures.views(count, size).to(original.mean.device).split(COMPARISON_BATCH)
        )
        self.pictures, self._curves = pictures, dict[Model, Any]()

    def task_metrics(self, outputs: Sequence[Any], runner: Any) -> Figures:
        if runner is None:
            return {}
        original: Any = self.original
        if original not in self._curves:
            self._curves[original] = self.pictures.curve(self.pictures.predictions(original))
        curve = self.pictures.curve(self.pictures.predictions(runner))
        return {"score": curve.ap, "measured": _drop(self._curves[original], curve)}


class FaceEvaluator(TestSetEvaluator):
    """Compares detectors by their faces in a test set."""

    def __init__(self, test_set: detection.TestSet) -> None:
        self.test_set = test_set

    @property
    def test_metric(self) -> str:
        return self.test_set.metric

    @property
    def drop_unit(self) -> str:
        return "points of easy AP" if self.test_metric == "ap_easy" else "points of AP"

    @property
    def test_size(self) -> int:
        return len(self.test_set.pictures)

    def test_predictions(self, model: Any) -> object:
        return self.test_set.predictions(model)

    def test_drop(self, before: Any, after: Any) -> tuple[float, float, Drop]:
        first, second = self.test_set.curve(before), self.test_set.curve(after)
        return first.ap, second.ap, _drop(first, second)

    def test_changes(self, before: Any, after: Any, thumbnails: bool) -> Changes:
        return changed_faces(before, after, self.test_set.pictures, thumbnails)


class DetectorTask(Task, FaceEvaluator):
    """Its test score is the AP on --evaluate, at WIDER's easy level if that has levels."""

    Spec = DetectorSpec
    max_lr = 1e-3
    defaults: ClassVar = {"pretrain_lr": max_lr, "batch_size": 32, "calibration_images": 64, "feature_weight": 0.0}
    calibration_batch_size, max_repair_check_examples = 4, 16
    data: detection.FaceData
    _start_predictions: Any = None

    def __init__(self, spec: DetectorSpec, start: Start, device: torch.device) -> None:
        super().__init__(spec, start, device)
        if not (start.weights and start.weights.is_detector):
            raise UserError("--task detector starts from a trained one; give it as --init")
        if not spec.faces.evaluate:
            raise UserError("a pruned detector is scored by AP; give --evaluate DIR")
        if isinstance(spec.image_size, str):
            raise UserError("a detector trains on square crops, and runs at any size; give --image-size one number")
        size = spec.image_size or detection.crop_size(start.weights)
        self.data = detection.load_faces(face_spec_for(spec.faces, start), size, device)
        self.test_set = detection.load_unseen_test_set(spec.faces, self.data.split)
        if not self.test_set.truths:
            raise UserError("a pruned detector is scored by AP; give --evaluate labels with faces, or --ground-truth")
        self.held_out = detection.TestSet.of(self.data.val, spec.faces.test_scale)

    def new_model(self) -> Detector:
        model = detection.starting_detector(self.start.weights, image_size=self.spec.image_size)
        model.card = replace(model.card, split=self.data.split)
        return model

    def batches(self, spec: BatchSpec) -> detection.FaceBatches:
        return detection.FaceBatches(self.data, spec)

    def criterion(self, model: Any) -> detection.MultiBoxLoss:
        return detection.MultiBoxLoss(model.priors)

    def objective(self, criterion: detection.MultiBoxLoss) -> detection.Detection:
        return detection.Detection(criterion)

    @property
    def val_metric(self) -> str:
        return self.held_out.metric

    def validate(self, model: Detector) -> Row:
        return self.held_out.validate(model)

    def test_scores(self, model: Detector) -> Result:
        return self.test_set.score(model)

    def held_out_score(self, model: Detector) -> float:
        return self.held_out.score(model)[self.val_metric]

    def calibration_count(self, model: Model) -> int:
        return self.defaults["calibration_images"]  # type: ignore[return-value]

    def comparator(self, original: Detector, images: int) -> FaceComparator:
        """Pictures that it has learnt from serve too: a small detector fits them no better than others."""
        if not self.has_held_out:
            raise UserError("a search needs validation pictures; raise --val-fraction")
        pictures = detection.TestSet.of(self.data.val or self.data.seen_val, self.test_set.test_scale)
        return FaceComparator(original, pictures.limited(images), self.data.size)

    def measure(self, stage: str, model: Any) -> Result:
        if stage == "start":
            self._start_predictions = self.test_set.predictions(model)
        return super().measure(stage, model)

    def validate_by_agreement_with(self, original: Detector) -> None:
        if self.data.seen_val:
            log("validation is by agreement with the starting model's faces")
            self.held_out = detection.TestSet.of(self.data.seen_val, self.test_set.test_scale).answered_by(original)

    def result(self, model: Detector, val_score: float | None, folder: Path | None = None) -> Result:
        result = self.test_set.score(model, folder, self._start_predictions) | count(model, model.example())
        log(f"{detection.describe_scores(result)}; {describe_cost(result)}")
        return result | {"val_ap": None} | {self.val_key: val_score if self.held_out.pictures else None}
