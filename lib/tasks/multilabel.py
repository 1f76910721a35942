"""Multi-label classification: each picture has any number of labels, and the score is the mean average precision."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..classification import independent_trials, logits_of_split, map_with_interval, resampled_map
from ..data import Split
from ..models import Model, softened_losses
from ..utils import mean_average_precision, warn
from .changes import Answers, Changes, changed_labels
from .classifier import ClassLabelTask
from .drops import Drop
from .picture_scores import MeanScore

MAP_POINTS_PER_SOFTENED_POINT = 5  # benchmarks/multilabel_bound.py tries it on networks that know their pictures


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


def expected_map_drop(logits: Tensor, original: Tensor, is_seen: Tensor, independent_share: float) -> Drop:
    """Return the mAP that the logits lose, if each label is drawn from the original's probabilities.

    `is_seen` marks the pictures that the original has learnt from. It ranks those so clearly that a damaged network
    still ranks them alike. So the drop is at least what the `softened_losses` of their positive labels suggest.
    """
    drop = map_drop(logits, original, original.sigmoid(), independent_share)
    is_seen_positive = is_seen[:, None] & (original > 0)
    if not is_seen_positive.any():
        return drop
    ours, theirs = (x[is_seen_positive] for x in (logits, original))
    ours, theirs = (torch.stack([x, torch.zeros_like(x)], 1) for x in (ours, theirs))  # as the logits of two classes
    floor = MAP_POINTS_PER_SOFTENED_POINT * float(softened_losses(ours, theirs).mean())
    return drop._replace(points=max(drop.points, floor))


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
        is_seen = torch.full((len(outputs),), bool(self.data.seen_val), device=outputs.device)
        expected = {"expected": expected_map_drop(outputs, original, is_seen, split.independent_share)}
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
