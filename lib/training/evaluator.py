"""What pruning needs to know of a task: how its models are scored."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from ..runs import Result
from ..utils import describe_score, log
from .loop import Outcome
from .metric_logger import Row


class Evaluator(ABC):
    """Scores the models of one task on one data set. All ranks must call its methods."""

    metric: str  # the key of test accuracy in result.json, such as top1
    val_metric: str  # the same for `held_out_score`: that, or agreement

    @abstractmethod
    def validate(self, model: Any) -> Row:
        """Return an epoch's metrics. This is the `evaluate` of `train`."""

    @abstractmethod
    def test_scores(self, model: Any) -> Result:
        """Return the `metric` on the test set, its interval as METRIC_low and METRIC_high, and `test_images`."""

    @abstractmethod
    def held_out_score(self, model: Any) -> float:
        """Return the `val_metric` on the validation set."""

    @abstractmethod
    def compare_with(self, original: Any) -> None:
        """If the original has learnt from the validation pictures, validate by agreement with it from now on."""

    @abstractmethod
    def test(self, outcome: Outcome[Any], folder: Path) -> Result:
        """Return the result of a training: test accuracy, size, cost, the chosen epoch and the time taken."""

    def measure(self, stage: str, model: Any) -> Result:
        """Log the test accuracy at a stage of the work, and return it under a key such as `start_top1`."""
        scores = self.test_scores(model)
        log(f"{stage}_{self.metric} {describe_score(scores, self.metric)}")
        return {f"{stage}_{self.metric}": scores[self.metric]}
