"""Scoring a detector during and after training."""

from pathlib import Path
from typing import Any

from ..models import Detector
from ..profiling import count, describe_cost
from ..runs import Result
from ..training import Evaluator, Outcome
from ..utils import log
from .batches import FaceData
from .scoring import TestSet, describe_scores


class DetectorEvaluator(Evaluator):
    """Scores detectors by AP: on `test_set`, by WIDER's easy level if it has levels, and on the held-out pictures."""

    def __init__(self, data: FaceData, test_set: TestSet) -> None:
        self.data, self.test_set, self.held_out = data, test_set, TestSet.of(data.val, test_set.test_scale)
        self.metric, self.val_metric = test_set.metric, "ap"

    def validate(self, model: Detector) -> dict[str, float]:
        return self.held_out.validate(model)

    def test_scores(self, model: Detector) -> Result:
        return self.test_set.score(model)

    def held_out_score(self, model: Detector) -> float:
        return self.held_out.score(model)[self.val_metric]

    def compare_with(self, original: Detector) -> None:
        if self.data.seen_val:
            log("validation is by agreement with the starting model's faces")
            self.held_out = TestSet.of(self.data.seen_val, self.test_set.test_scale).answered_by(original)
            self.val_metric = "agreement"

    def test(self, outcome: Outcome[Any], folder: Path) -> Result:
        result = self.test_set.score(outcome.model, folder) | count(outcome.model, outcome.model.example())
        log(f"{describe_scores(result)}; {describe_cost(result)}")
        key = f"val_{self.val_metric}"
        result |= {"val_ap": None} | {key: outcome.row.get(key) if self.held_out.pictures else None}
        return result | {"epoch": outcome.row["epoch"]} | outcome.timing
