"""Scoring a classifier during and after training, and the keys that its result.json has."""

from pathlib import Path
from typing import Any

from .. import distributed
from ..checkpoint import fingerprint
from ..data import Data
from ..models import Classifier, Model
from ..profiling import count, describe_cost
from ..runs import Result
from ..training import Evaluator, Outcome
from ..utils import describe_score, log
from .evaluation import Accuracy, evaluate, evaluate_splits
from .prediction import label_by_model


def classifier_result(model: Model, data: Data, test: Accuracy, val_score: float | None) -> dict[str, Any]:
    """Return the keys that every classifier's result.json has. All ranks must call it, last of all."""
    validation = {"val_top1": None} | {data.val_key: val_score if data.val else None}
    left_out = {"seen_test_images": data.seen_test_images, "unreadable_images": len(data.unreadable.everywhere())}
    return test.result() | validation | left_out | count(model, model.example())


def describe_result(result: dict[str, Any]) -> str:
    """Write a classifier's test accuracy and cost as one line."""
    key = "agreement" if "agreement" in result else "top1"
    return f"test {key} {describe_score(result, key)}, {describe_cost(result)}"


class ClassifierEvaluator(Evaluator):
    """Scores classifiers by top-1 accuracy. With `test_curve`, each epoch is also tested, for the curves alone."""

    metric = val_metric = "top1"

    def __init__(self, data: Data, batch_size: int = 128, test_curve: bool = True) -> None:
        self.data, self.batch_size = data, batch_size
        self.test_curve = test_curve
        self._tested: dict[str, Accuracy] = {}  # by fingerprint: with no training, the curve's model is the result

    def _test(self, model: Model) -> Accuracy:
        key = f"{fingerprint(model)} {model.card.untrained_head}"
        if not distributed.any_rank(key not in self._tested)[0] and not model.card.edits.get("quantisers"):
            return self._tested[key]
        self._tested = {key: evaluate(model.eval(), self.data.test, self.batch_size)}
        return self._tested[key]

    def validate(self, model: Model) -> dict[str, float]:
        metrics = evaluate_splits(model, {"val_": self.data.val}, self.batch_size)
        return metrics | (self._test(model).metrics("test_") if self.test_curve else {})

    def test_scores(self, model: Model) -> Result:
        return self._test(model).result()

    def held_out_score(self, model: Model) -> float:
        assert self.data.val
        return evaluate(model.eval(), self.data.val, self.batch_size).top1

    def compare_with(self, original: Classifier) -> None:
        label_by_model(self.data, original, self.batch_size)
        self.val_metric = self.data.val_key.removeprefix("val_")

    def test(self, outcome: Outcome[Any], folder: Path) -> Result:
        accuracy = self._test(outcome.model)
        result = classifier_result(outcome.model, self.data, accuracy, outcome.row.get(self.data.val_key))
        log(describe_result(result))
        return result | {"epoch": outcome.row["epoch"]} | outcome.timing
