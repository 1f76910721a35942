"""Multi-label classification: each picture has any number of labels, and the score is the mean average precision."""

import math

import torch.nn.functional as F
from torch import Tensor, nn

from ..classification import independent_trials, logits_of_split, map_with_interval, resampled_map
from ..data import Split
from ..models import Model
from ..utils import mean_average_precision, warn
from .changes import Answers, Changes, changed_labels
from .classifier import ClassLabelTask
from .drops import Drop
from .picture_scores import MeanScore


def map_score(model: Model, split: Split, logits: Tensor, labels: Tensor) -> MeanScore:
    """Return the figures of a model's logits for the pictures of a split."""
    score, interval = map_with_interval(logits, labels, split.independent_share)
    if model.card.untrained_head:
        warn("the head has new, random rows until it is trained, so there is no mAP to report before that")
    if model.card.untrained_head or split.metric is None:
        score, interval = math.nan, (math.nan, math.nan)
    loss = float(F.binary_cross_entropy_with_logits(logits, labels))
    return MeanScore("agreement" if split.metric == "agreement" else "map", score, interval, loss, len(labels))


def map_drop(logits: Tensor, original: Tensor, labels: Tensor, independent_share: float) -> Drop:
    """Return the mAP that the logits lose. That no ranking changed proves little: another picture may lose all."""
    (ours, our_resamples), (theirs, their_resamples) = (resampled_map(x, labels) for x in (logits, original))
    if math.isnan(theirs - ours):
        return Drop(math.inf)
    examples = min(len(labels), independent_trials(labels)) * independent_share
    error = math.sqrt((their_resamples - our_resamples).var() / independent_share)
    return Drop(theirs - ours, error, 100 / examples, examples)


class MultiLabelTask(ClassLabelTask):
    """Its loss is each label's binary cross-entropy. A model gives a picture the labels whose logits are positive."""

    metric = "map"

    def criterion(self, model: Model) -> nn.Module:
        return nn.BCEWithLogitsLoss()

    def score(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return the percentage of each picture's labels that are right. The mAP is no mean over the pictures."""
        return 100 * ((outputs > 0) == labels.bool()).float().mean(1)

    def mean_score(self, outputs: Tensor, labels: Tensor) -> float:
        return mean_average_precision(outputs.cpu().numpy(), labels.cpu().numpy())

    def evaluate(self, model: Model, split: Split) -> MeanScore:
        logits, labels, _ = logits_of_split(model, self.in_view_of(model, split), self.spec.eval_batch_size)
        return map_score(model, split, logits, labels)

    def drops(self, outputs: Tensor, original: Tensor, labels: Tensor, split: Split) -> dict[str, Drop]:
        """The expected drop takes the original's probabilities for the labels."""
        expected = {"expected": map_drop(outputs, original, original.sigmoid(), split.independent_share)}
        if split.metric == "agreement":
            return expected
        return expected | {"measured": map_drop(outputs, original, labels, split.independent_share)}

    @property
    def drop_unit(self) -> str:
        return "points of expected mAP" if self.data.is_unlabelled else "points of mAP"

    def test_drop(self, before: Answers, after: Answers) -> tuple[float, float, Drop]:
        first, second = (self.mean_score(answers.outputs, answers.labels) for answers in (before, after))
        labels = before.outputs.sigmoid() if self.data.is_unlabelled else before.labels
        return first, second, map_drop(after.outputs, before.outputs, labels, self.data.test.independent_share)

    def test_changes(self, before: Answers, after: Answers, thumbnails: bool) -> Changes:
        return changed_labels(before, after, self.data.test, thumbnails)
