"""Accuracy over a split, with each image counted once however many ranks share the work."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import distributed
from ..data import Split
from ..models import Model
from ..utils import Figures, UserError, true_float32, warn, wilson_interval


@dataclass(frozen=True)
class Accuracy:
    """The mean loss, and top-1 and top-5 accuracy in percent, over a number of images."""

    images: int
    loss: float
    top1: float
    top5: float
    confusion: Tensor | None = None  # [true class, predicted class]
    metric: str = "top1"  # or `agreement`, where the labels are another model's answers
    independent_share: float = 1.0  # as in Split
    answers: Sequence[tuple[int, int, float]] = ()  # of each image: its place, its likeliest class, and how likely

    @property
    def score(self) -> float:
        """The top-1 accuracy, or the agreement."""
        return self.top1

    def metrics(self, prefix: str = "") -> dict[str, float]:
        """Return the loss, the accuracies and the count, under keys that start with `prefix`."""
        top5 = {f"{prefix}top5": self.top5} if self.metric == "top1" else {}
        scores = self._scores(prefix) if self.independent_share < 1 else {prefix + self.metric: self.top1}
        return {f"{prefix}loss": self.loss, **scores, **top5, f"{prefix}images": self.images}

    def _scores(self, prefix: str = "") -> dict[str, float]:
        name, count = prefix + self.metric, self.images * self.independent_share
        low, high = (math.nan, math.nan) if math.isnan(self.top1) else wilson_interval(self.top1, count)
        return {name: self.top1, f"{name}_low": low, f"{name}_high": high}

    def result(self) -> Figures:
        """Return its keys of result.json, as a test's."""
        scores = {"top1": None, "top5": self.top5 if self.metric == "top1" else None}
        return scores | self._scores() | {"test_loss": self.loss, "test_images": self.images}


@torch.no_grad()
@true_float32()
def evaluate(
    model: Callable[[Tensor], Tensor],
    split: Split,
    batch_size: int = 128,
    confusion_classes: int = 0,
    keeps_answers: bool = False,
) -> Accuracy:
    """Measure the accuracy of an unwrapped model in eval mode, in float32. All ranks must call it.

    A model whose head is still partly random has no accuracy: it is NaN, with a warning.
    """
    sums = torch.zeros(4 + confusion_classes**2, dtype=torch.float64, device=split.device)
    numbered = split.numbered() if keeps_answers else split
    answers: list[Any] = []
    for images, labels in numbered.batches(batch_size, shard=True):
        logits = model(images).float()
        guess = logits.argmax(1)
        if keeps_answers:
            answers += zip(places := labels.tolist(), guess.tolist(), logits.softmax(1).amax(1).tolist(), strict=True)
            labels = labels.new_tensor([*map(split.label, places)])
        top5 = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
        sums[0] += len(labels)
        sums[1] += F.cross_entropy(logits, labels, reduction="sum")
        has_answer = ~logits.isnan().any(1)  # the argmax of NaN would be the first class
        sums[2] += ((guess == labels) & has_answer).sum()
        sums[3] += (top5.any(1) & has_answer).sum()
        if confusion_classes:
            sums.index_add_(0, 4 + labels * confusion_classes + guess, sums.new_ones(len(labels)))
    sums = distributed.sum_over_ranks(sums).cpu()
    answers = sorted(answer for share in distributed.gather(answers) for answer in share) if keeps_answers else []
    count, loss, first, first_five = sums[:4].tolist()
    if not count:
        raise UserError("none of the pictures to evaluate on could be read; check the files")
    if split.metric is None:
        return Accuracy(int(count), loss / count, math.nan, math.nan, answers=answers)
    if isinstance(model, Model) and model.card.untrained_head:
        warn("the head has new, random rows until it is trained, so there is no accuracy to report before that")
        return Accuracy(int(count), loss / count, math.nan, math.nan)
    confusion = sums[4:].long().view(confusion_classes, confusion_classes) if confusion_classes else None
    top1, top5 = 100 * first / count, 100 * first_five / count
    return Accuracy(int(count), loss / count, top1, top5, confusion, split.metric, split.independent_share, answers)


def with_tta(model: Callable[[Tensor], Tensor], flips: bool = True) -> Callable[[Tensor], Tensor]:
    """Average a model over cifar10-airbench's views: the image (half the weight), two shifts, and their mirrors."""

    def both_ways(images: Tensor) -> Tensor:
        return (model(images) + model(images.flip(3))) / 2 if flips else model(images)

    def averaged(images: Tensor) -> Tensor:
        padded = F.pad(images, (1, 1, 1, 1), mode="reflect")
        return both_ways(images) / 2 + (both_ways(padded[:, :, :-2, :-2]) + both_ways(padded[:, :, 2:, 2:])) / 4

    return model if isinstance(model, Model) and model.card.untrained_head else averaged
