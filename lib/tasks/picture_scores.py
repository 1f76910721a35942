"""A model's scores on a split of pictures, and their keys in result.json."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from .. import distributed
from ..data import (
    Data,
    Split,
)
from ..export import FileModel
from ..models import Model
from ..profiling import count, describe_cost
from ..runs import Result
from ..training import Row
from ..utils import (
    UserError,
    describe_score,
    log,
    mean_interval,
    scored_key,
)


class Scores(Protocol):
    """A model's figures on one split."""

    @property
    def score(self) -> float: ...
    @property
    def loss(self) -> float: ...
    def metrics(self, prefix: str) -> Row: ...
    def result(self) -> Result: ...


@dataclass(frozen=True)
class MeanScore:
    """The `Scores` of a task that scores each picture by itself."""

    metric: str
    score: float
    interval: tuple[float, float]
    loss: float
    images: int

    def _scores(self, prefix: str = "") -> Row:
        name = prefix + self.metric
        return {name: self.score, f"{name}_low": self.interval[0], f"{name}_high": self.interval[1]}

    def metrics(self, prefix: str) -> Row:
        return self._scores(prefix) | {f"{prefix}loss": self.loss, f"{prefix}images": self.images}

    def result(self) -> Result:
        return self._scores() | {"test_loss": self.loss, "test_images": self.images}


class ScoreTotals:
    """Adds up the scores and losses of this rank's batches."""

    def __init__(self, device: torch.device) -> None:
        self.sums = torch.zeros(4, dtype=torch.float64, device=device)  # pictures, losses, scores, squared scores
        self.extremes: list[float] = []  # each batch's lowest and highest score

    def add(self, scores: Tensor, mean_loss: Tensor) -> None:
        """Add a batch, with one score for each picture."""
        pictures = torch.ones_like(scores).sum()
        self.sums += torch.stack([pictures, mean_loss * len(scores), scores.sum(), scores.square().sum()])
        self.extremes += torch.stack(scores.aminmax()).tolist()

    def mean_over_ranks(self, metric: str, split: Split) -> MeanScore:
        """Return the mean score on the split, with its interval. All ranks must call it."""
        extremes = [score for share in distributed.gather(self.extremes) for score in share]
        if not extremes:
            raise UserError("none of the pictures to evaluate on could be read; check the files")
        pictures, *totals = distributed.sum_over_ranks(self.sums).tolist()
        loss, mean, mean_square = (total / pictures for total in totals)
        if split.metric is None:  # the model has learnt from all of them
            mean = float("nan")
        deviation = max(0.0, mean_square - mean**2) ** 0.5
        interval = mean_interval(mean, deviation, pictures * split.independent_share, min(extremes), max(extremes))
        return MeanScore(metric, mean, interval, loss, int(pictures))


def picture_result(model: Model, data: Data, test: Scores, validation: Result) -> Result:
    """Log and return the keys that the result.json of every such task has. All ranks must call it, last of all."""
    left_out = {"seen_test_images": data.seen_test_images, "unreadable_images": len(data.unreadable.everywhere())}
    left_out |= data.left_out
    if data.test.independent_share < 1:
        left_out["test_groups"] = len(set(data.test.groups.tolist()))
        log(f"the test pictures are in {left_out['test_groups']} groups, and the interval counts those")
    cost = {} if isinstance(model, FileModel) else count(model, model.example())
    result = test.result() | validation | left_out | cost
    key = scored_key(result) or ""
    log(f"test {key} {describe_score(result, key)}" + (f", {describe_cost(cost)}" if cost else ""))
    return result
