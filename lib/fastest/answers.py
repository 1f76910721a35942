"""A classifier's answers for the validation pictures, and its drops against the start's."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..models import at_usual_confidence, softened_losses, sureness
from ..tasks import Drop
from .bound import Drops

FEWEST_TO_CALIBRATE = 100  # labelled pictures, on which the start's temperature is fitted
FEWEST_IN_CLASS = 5  # with no labels, the start's rarer answers count as one class


class Answers(NamedTuple):
    """What a file says of each validation picture."""

    classes: Tensor
    sureness: Tensor
    softened: Tensor  # its `softened_losses`
    largest_loss: float  # the most expected points that a picture could lose, at the largest change of logits seen

    def deferring_to(self, second: "Answers", threshold: float) -> "Answers":
        """Return the answers of the cascade in which the second file answers where this one is unsure."""
        is_unsure = self.sureness < threshold
        classes = torch.where(is_unsure, second.classes, self.classes)
        softened = torch.where(is_unsure, second.softened, self.softened)
        return Answers(classes, self.sureness, softened, max(self.largest_loss, second.largest_loss))


@dataclass(frozen=True)
class Reference:
    """What every file is compared with: the start's logits for the validation pictures, and any labels."""

    logits: Tensor
    labels: Tensor | None
    is_unseen: Tensor  # for each picture, whether it is known that the start has not learnt from it
    independent_share: float = 1.0  # as in Split
    absent_classes: int = 0  # that the training pictures have, and these lack

    @cached_property
    def probabilities(self) -> Tensor:
        """The start's, at the temperature that fits the unseen pictures' labels best (Guo et al. 2017)."""
        temperature = min(1.0, at_usual_confidence(self.logits))
        if self.labels is not None and self.is_unseen.sum() >= FEWEST_TO_CALIBRATE:
            logits, labels = self.logits[self.is_unseen], self.labels[self.is_unseen]
            tried = (temperature * 2 ** (step / 4) for step in range(-12, 25))
            temperature = min(tried, key=lambda value: float(F.cross_entropy(logits / value, labels)))
        return (self.logits / temperature).softmax(1)

    @cached_property
    def classes(self) -> Tensor:
        """Each picture's class, for the mean over the classes: its label, or else the start's answer."""
        if self.labels is not None:
            return self.labels
        answers = self.logits.argmax(1)
        return answers.where(answers.bincount()[answers] >= FEWEST_IN_CLASS, -1)

    def answers_of(self, logits: Tensor) -> Answers:
        """Return what has to be kept of a file's logits."""
        top_two = self.logits.topk(2).indices
        start_margins, margins = (x.gather(1, top_two).diff(dim=1).neg()[:, 0] for x in (self.logits, logits))
        could_change = start_margins <= (start_margins - margins).abs().max()
        losses = 100 * self.probabilities.gather(1, top_two).diff(dim=1).neg()[:, 0]
        largest_loss = float((losses * could_change).max())
        return Answers(logits.argmax(1), sureness(logits), softened_losses(logits, self.logits), largest_loss)

    def _measured(self, answers: Answers, rows: Tensor) -> list[Drop]:
        assert self.labels is not None
        before, after = ((classes == self.labels)[rows] for classes in (self.logits.argmax(1), answers.classes))
        losses = 100 * (before.float() - after.float())
        over_classes = Drop.over_classes(losses, self.labels[rows], 100, self.independent_share, self.absent_classes)
        return [Drop.of_correct_answers(before, after, self.independent_share), over_classes]

    def _expected(self, answers: Answers, rows: Tensor) -> list[Drop]:
        kept = self.probabilities.gather(1, answers.classes[:, None])[:, 0]
        losses, classes = 100 * (self.probabilities.amax(1) - kept)[rows], self.classes[rows]
        largest, share = answers.largest_loss, self.independent_share
        return [
            Drop.of_losses(losses, largest, share),
            Drop.over_classes(losses, classes, largest, share, self.absent_classes),
        ]

    def _with_softened(self, drops: list[Drop], answers: Answers, seen_rows: Tensor) -> list[Drop]:
        softened = answers.softened[seen_rows]
        floors = float(softened.mean()), Drop.over_classes(softened, self.classes[seen_rows]).points
        return [drop._replace(points=max(drop.points, floor)) for drop, floor in zip(drops, floors, strict=True)]

    def drops(self, answers: Answers, is_variant: bool, rows: Tensor | None = None) -> Drops:
        """Return a file's drops, on all pictures or on these `rows`. A variant is a file of the start's own network.

        On its training pictures the start is nearly always right. That overstates what another network loses, which is
        safe, and understates what a variant loses, which `softened_losses` makes up for. The expected drop is of use
        only for a variant: another network differs on the hard pictures without being worse.
        """
        rows = torch.ones_like(self.is_unseen) if rows is None else rows
        unseen_rows, seen_rows = rows & self.is_unseen, rows & ~self.is_unseen
        measured, expected = [], []
        if self.labels is not None and (unseen_rows.any() or not is_variant):
            measured = self._measured(answers, unseen_rows if unseen_rows.any() else rows)
        if is_variant or self.labels is None:
            expected = self._expected(answers, rows)
        if is_variant and seen_rows.any():
            expected = self._with_softened(expected, answers, seen_rows)
        return Drops(measured, expected)
