"""Choosing each group's width, so that a budget holds and little of it goes unused."""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .costs import CostFormula
from .ranking import Ranking
from .surgery import ChannelGroup

Limits = Mapping[str, float]  # of `macs`, `params` and `time`
# Under a latency budget: the share of a block's tried loss that counts, since later blocks make up for much of it.
REPAIRED_BLOCK = 0.4


def usual_multiple(size: int, kernel_block: int = 1) -> int:
    """Return 8, or the larger block of channels that a runtime's kernels work in. A thin layer has less to spare."""
    if kernel_block > 1:
        return next((multiple for multiple in (16, 8, 4, 2) if multiple <= min(kernel_block, size / 4)), 1)
    return next((multiple for multiple in (8, 4, 2) if size >= 16 * multiple), 1)


def _step(group: ChannelGroup, multiple: int | None, kernel_block: int) -> int:
    """In heads, or in whole groups of a grouped convolution, where a `channel` is one of those."""
    each = min((table.shape[1] for table in (*group.outputs.values(), *group.inputs.values())), default=1)
    multiple = multiple or usual_multiple(group.size * each, kernel_block)
    return 1 if group.kind != "channels" else multiple // math.gcd(multiple, each)


class WidthChooser:
    """Chooses each group's width: its own, or a multiple of `multiple` below it. A block's is 1, or 0 if it goes."""

    def __init__(
        self,
        groups: Sequence[ChannelGroup],
        costs: CostFormula,
        multiple: int | None = None,
        min_density: float = 0.0,
        kernel_block: int = 1,
    ) -> None:
        self.groups, self.costs, self.kernel_block = groups, costs, kernel_block
        self.full = torch.tensor([group.size for group in groups], dtype=torch.long)
        self.step = torch.tensor([_step(group, multiple, kernel_block) for group in groups], dtype=torch.long)
        self.is_block = torch.tensor([group.kind == "blocks" for group in groups], dtype=torch.bool)
        fewest_steps = (self.full.double() * min_density / self.step).ceil().long().maximum((~self.is_block).long())
        self.narrowest = torch.minimum(fewest_steps * self.step, self.full)
        self.time = {"macs": 1.0}  # the limit `time` is on the sum of the cost formula's totals with these weights

    def _excess(self, widths: Tensor, stepped: Tensor, limits: Limits) -> tuple[Tensor, Tensor]:
        """Each cost as a share of its limit: at these widths, and [group, limit] where one group is `stepped`."""
        costs = self.costs.totals(torch.cat([widths[None], widths + torch.diag(stepped - widths)]))
        costs["time"] = torch.stack([weight * costs[key] for key, weight in self.time.items()]).sum(0)
        shares = torch.stack([costs[key] / limit for key, limit in limits.items()], -1).cpu()
        return shares[0], shares[1:]

    def _pricing(self, rankings: Sequence[Ranking], bias: Tensor | None) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        """The function that prices, for each group, a step from a wide to a narrow width with this saving."""
        summed = [F.pad(ranking.losses.double().cumsum(0), (1, 0)) for ranking in rankings]
        table = nn.utils.rnn.pad_sequence(summed, batch_first=True)

        def lost(widths: Tensor) -> Tensor:
            return table.gather(1, (self.full - widths)[:, None])[:, 0]

        def in_blocks(losses: Tensor) -> Tensor:
            return losses.new_zeros(len(losses) + 1).index_add(0, self.costs.blocks, losses * ~self.is_block)[:-1]

        table[self.is_block, 1] *= REPAIRED_BLOCK if self.time.get("layers") else 1
        # A block costs no less than all but the last of its channels do, and what they have cost is paid already.
        table[:, 1] = torch.where(
            self.is_block, table[:, 1].maximum(1.01 * in_blocks(lost(self.narrowest))), table[:, 1]
        )

        def prices(wide: Tensor, narrow: Tensor, saving: Tensor) -> Tensor:
            losses = (lost(narrow) - lost(wide) - in_blocks(lost(wide))) * (1 if bias is None else bias)
            return losses / (saving.clamp_min(1e-30) if rankings[0].per_saving else (wide - narrow).clamp_min(1))

        return prices

    def _steps_down(self, widths: Tensor, limits: Limits) -> tuple[Tensor, Tensor, Tensor]:
        """Each group's next width, [group, limit]: the share that this step saves, and the limits exceeded."""
        narrow = torch.maximum((widths - 1) // self.step * self.step, self.narrowest)
        now, after = self._excess(widths, narrow, limits)
        return narrow, now - after, now > 1

    def next_prices(self, rankings: Sequence[Ranking], limits: Limits, widths: Tensor) -> Tensor:
        """Return the price of each group's next step down from these widths, or NaN where none would save anything."""
        narrow, savings, _ = self._steps_down(widths, limits)
        return self._pricing(rankings, None)(widths, narrow, savings.sum(1)).where(savings.sum(1) > 0, torch.nan)

    def path(
        self, rankings: Sequence[Ranking], limits: Limits, start: Tensor | None = None, bias: Tensor | None = None
    ) -> list[Tensor]:
        """Return the widths after each cheapest step from the full ones, until the limits hold or none is left.

        A search may `start` from other widths, and multiply each group's prices by a `bias`.
        """
        path, prices = [self.full if start is None else start], self._pricing(rankings, bias)
        while True:
            widths = path[-1]
            narrow, savings, over = self._steps_down(widths, limits)
            useful = ((saving := savings[:, over].sum(1)) > 1e-12).nonzero()[:, 0]
            if not useful.numel():
                return path
            cheapest = useful[prices(widths, narrow, saving)[useful].argmin()]
            path.append(torch.where(torch.arange(len(widths)) == cheapest, narrow, widths))

    def within(
        self, rankings: Sequence[Ranking], limits: Limits, start: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        """Return widths within the limits: the path's last, with the most valuable steps that fit taken back."""
        widths, prices = self.path(rankings, limits, start, bias)[-1], self._pricing(rankings, bias)
        while True:
            wide = torch.minimum(widths + self.step, self.full)
            now, excess = self._excess(widths, wide, limits)
            added = (excess - now).sum(1)
            fits = (excess <= 1).all(1) & (added > 1e-12)
            if not fits.any():
                return widths
            dearest = prices(wide, widths, added).masked_fill(~fits, -torch.inf).argmax()
            widths = torch.where(torch.arange(len(widths)) == dearest, wide, widths)

    def kept(self, rankings: Sequence[Ranking], widths: Tensor) -> dict[str, Tensor]:
        """Return, by group name, the mask of the channels that stay at these widths."""
        places = (ranking.order.argsort() for ranking in rankings)
        groups = zip(self.groups, places, widths.tolist(), strict=True)
        return {group.name: rank >= group.size - width for group, rank, width in groups}
