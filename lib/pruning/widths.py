"""Choosing each group's width, so that a budget holds and little of it goes unused."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from ..errors import UserError
from ..log import amount
from .importance import Ranking
from .surgery import Costs, Group

__all__ = ["Widths"]

Limits = Mapping[str, int]  # of `macs` and `params`
WORDS = {"macs": "MACs", "params": "parameters"}


def usual_multiple(size: int) -> int:
    """Kernels work in blocks of 8 or 16 channels, but a narrow layer has too few to spare for that."""
    return next((multiple for multiple in (8, 4, 2) if size >= 16 * multiple), 1)


class Widths:
    """The widths that each group may have: its own, and the multiples below it."""

    def __init__(
        self, groups: Sequence[Group], costs: Costs, multiple: int | None = None, min_density: float = 0.0
    ) -> None:
        self.groups, self.costs = groups, costs
        self.full = torch.tensor([group.size for group in groups])
        self.step = torch.tensor([multiple or usual_multiple(group.size) for group in groups])
        floor = (self.full.double() * min_density / self.step).ceil().long().clamp_min(1) * self.step
        self.least = torch.minimum(floor, self.full)

    def _excess(self, widths: Tensor, limits: Limits) -> Tensor:
        """[..., limit]: each cost as a share of its limit."""
        costs = self.costs(widths)
        return torch.stack([costs[key] / limit for key, limit in limits.items()], -1).cpu()

    def require(self, limits: Limits) -> None:
        for key, limit in limits.items():
            if (least := float(self.costs(self.least)[key])) > limit:
                raise UserError(f"the narrowest network has {amount(least)} {WORDS[key]}; raise --max-{key}")

    def _prices(self, rankings: Sequence[Ranking], wide: Tensor, narrow: Tensor, saving: Tensor) -> Tensor:
        """Of going from one width to the other, in each group."""
        ends = zip(rankings, (self.full - wide).tolist(), (self.full - narrow).tolist(), strict=True)
        losses = torch.stack([ranking.losses[first:last].sum() for ranking, first, last in ends])
        return losses / (saving.clamp_min(1e-30) if rankings[0].per_saving else (wide - narrow).clamp_min(1))

    def path(self, rankings: Sequence[Ranking], limits: Limits) -> list[Tensor]:
        """From the full widths, the cheapest step each time, until the limits hold or no step is left."""
        path = [self.full]
        while (over := (excess := self._excess(widths := path[-1], limits)) > 1).any() and (widths > self.least).any():
            narrow = torch.maximum((widths - 1) // self.step * self.step, self.least)
            steps = widths + torch.diag(narrow - widths)
            prices = self._prices(rankings, widths, narrow, (excess - self._excess(steps, limits))[:, over].sum(1))
            path.append(steps[prices.masked_fill(narrow == widths, torch.inf).argmin()])
        return path

    def within(self, rankings: Sequence[Ranking], limits: Limits) -> Tensor:
        """The last step may have gone well past the limits, so the dearest steps that fit are taken back."""
        self.require(limits)
        widths = self.path(rankings, limits)[-1]
        while True:
            wide = torch.minimum(widths + self.step, self.full)
            steps = widths + torch.diag(wide - widths)
            excess = self._excess(steps, limits)
            fits = (excess <= 1).all(1) & (wide > widths)
            if not fits.any():
                return widths
            prices = self._prices(rankings, wide, widths, (excess - self._excess(widths, limits)).sum(1))
            widths = steps[prices.masked_fill(~fits, -torch.inf).argmax()]

    def fast_enough(
        self, rankings: Sequence[Ranking], limits: Limits, milliseconds: Callable[[Tensor], float], most: float
    ) -> Tensor:
        """The widest network on the path that is measured within `most` milliseconds, twice, and meets the limits."""
        self.require(limits)
        path = [w for w in self.path(rankings, {"macs": 1}) if not limits or (self._excess(w, limits) <= 1).all()]
        if (fastest := milliseconds(path[-1])) > most:
            raise UserError(f"the narrowest network takes {fastest:.3g} ms here; raise --max-latency-ms")
        slow, fast = -1, len(path) - 1
        while fast - slow > 1:
            middle = (slow + fast) // 2
            slow, fast = (slow, middle) if all(milliseconds(path[middle]) <= most for _ in range(2)) else (middle, fast)
        return path[fast]

    def kept(self, rankings: Sequence[Ranking], widths: Tensor) -> dict[str, Tensor]:
        places = (ranking.order.argsort() for ranking in rankings)
        return {g.name: at >= g.size - width for g, at, width in zip(self.groups, places, widths.tolist(), strict=True)}
