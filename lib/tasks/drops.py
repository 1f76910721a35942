"""What a model loses against another on the same examples, and how sure that figure is."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..utils import EACH_END, margin, tango_bound


class Drop(NamedTuple):
    """The points that a model loses against another. With the defaults, the figure is exact."""

    points: float
    error: float = 0.0  # the standard error
    jump: float = 0.0  # by how much one more extreme example would move the points
    examples: float = math.inf  # independent ones
    flips: tuple[float, float] | None = None  # if each answer is right or wrong: the examples broken, and those fixed

    @staticmethod
    def of_losses(
        losses: Tensor, largest: float = 0.0, independent_share: float = 1.0, weights: Tensor | None = None
    ) -> "Drop":
        """Take the mean of each example's loss. An example that was not drawn may lose the `largest`.

        `independent_share` is that of the examples' split. A loss that is NaN, or no loss at all, gives infinity.
        """
        losses = losses.double().cpu()
        if not len(losses) or not losses.isfinite().all():
            return Drop(math.inf)
        shares = torch.ones_like(losses) if weights is None else weights.double().cpu()
        shares = shares / shares.sum()
        mean = float(shares @ losses)
        examples = independent_share / float(shares.square().sum())  # Kish's effective sample size
        error = math.sqrt(float((shares * (losses - mean)).square().sum()) / independent_share)
        largest = max(largest, float((losses - mean).abs().max()), abs(mean) if len(losses) == 1 else 0.0)
        return Drop(mean, error, largest / examples, examples)

    @staticmethod
    def of_correct_answers(before: Tensor, after: Tensor, independent_share: float = 1.0) -> "Drop":
        """Compare two models' accuracy, from whether each answer is right."""
        before, after = before.bool(), after.bool()
        drop = Drop.of_losses(100 * (before.double() - after.double()), 100, independent_share)
        broken, fixed = (independent_share * int(flips.sum()) for flips in (before & ~after, after & ~before))
        return drop._replace(flips=(broken, fixed)) if len(before) else drop

    @staticmethod
    def over_classes(
        losses: Tensor, labels: Tensor, largest: float = 100.0, independent_share: float = 1.0, absent: int = 0
    ) -> "Drop":
        """Take the mean over the classes of each one's mean loss. So many further classes are `absent` here."""
        _, classes, counts = labels.cpu().unique(return_inverse=True, return_counts=True)
        drop = Drop.of_losses(losses, largest, independent_share, weights=1 / counts[classes])
        with_absent = (float((1 / counts).sum()) + absent) / max(1, len(counts) + absent) ** 2
        return drop._replace(jump=max(drop.jump, largest * with_absent / independent_share))

    def at_most(self, confidence: float) -> float:
        """Return the points that the true drop is below, with this confidence."""
        if self.flips:
            return tango_bound(*self.flips, self.examples, confidence)
        return self.points + margin(self.error, self.jump, self.examples, confidence)

    def at_least(self, confidence: float) -> float:
        """Return the points that the true drop is above, with this confidence."""
        gain = self._replace(points=-self.points, flips=self.flips and (self.flips[1], self.flips[0]))
        return 0.0 - gain.at_most(confidence)

    def result(self, key: str = "drop") -> dict[str, float]:
        """Return its keys of result.json, with a 95% interval."""
        return {key: self.points, f"{key}_low": self.at_least(EACH_END), f"{key}_high": self.at_most(EACH_END)}
