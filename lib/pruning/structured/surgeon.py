"""The importance `error`: how far the outputs move when a part goes and the layers that read it are refitted.

The order within a group is that of the Optimal Brain Surgeon (Hassibi and Stork 1993) on whole channels, as in ZipLM
(Kurtic et al. 2023). Trials on other images then put all parts on one scale.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...layers import qualified, tensor_named
from ...utils import Progress, rebatch, true_float32
from .least_squares import LeastSquares, invert
from .moments import following_norms, input_moments
from .ranking import ImportanceInputs, Ranking
from .surgery import ChannelGroup
from .trials import Trial, scale_losses, survey, try_out

ROUNDS = 16  # per group; in each, several channels go at once
TRIAL_RATIOS = (0.25, 0.6)
MEASURED, TRIED = 512, 256  # examples at most: for the layers' inputs, and for the trials


class InputFit:
    """A layer's weight and the inverse of its x x^T, with each input at unit scale."""

    def __init__(self, problem: LeastSquares, importance: Tensor) -> None:
        self.layout, self.scale, self.mean = problem.layout, problem.scale[0], problem.x[0]
        self.weight, self.inverse = problem.start[0] * self.scale, invert(problem.xx[0])
        self.importance = (importance / importance.mean().clamp_min(1e-30) + 0.1) * importance.mean()  # of each output

    def columns(self, table: Tensor) -> Tensor:
        """Return the weight's columns that read these inputs."""
        return (
            (table[:, :, None] * self.layout.kernel + torch.arange(self.layout.kernel)).flatten().to(self.weight.device)
        )

    def without(self, table: Tensor) -> tuple[Tensor, Tensor]:
        """What turns the weight into the best that reads none of these inputs, and the shift that keeps its mean."""
        rows = self.inverse[gone := self.columns(table)]
        change = torch.linalg.solve(rows[:, gone], self.weight[:, gone].T).T @ rows / self.scale
        return self.layout.weight(-change), (change @ self.mean).flatten()


class _Reader:
    """What is left of a fit's part on one group, as its channels go."""

    def __init__(self, fit: InputFit, table: Tensor) -> None:
        places = fit.columns(table)
        self.columns = len(places) // len(table)  # per channel
        self.weight = fit.weight.index_select(1, places) * fit.importance.sqrt()[:, None]
        self.inverse = fit.inverse.index_select(0, places).index_select(1, places)

    def losses(self) -> Tensor:
        """The squared output error that each channel's removal leaves, once the other weights have been refitted."""
        size = len(self.inverse) // self.columns
        blocks = self.inverse.view(size, self.columns, size, self.columns).diagonal(dim1=0, dim2=2).movedim(2, 0)
        weights = self.weight.reshape(-1, size, self.columns).permute(1, 2, 0)
        return (torch.linalg.solve(blocks, weights) * weights).sum((1, 2))

    def remove(self, channels: Tensor) -> None:
        is_gone = channels.repeat_interleave(self.columns).to(self.weight.device)
        gone, left = is_gone.nonzero()[:, 0], (~is_gone).nonzero()[:, 0]
        rows = self.inverse.index_select(0, gone)
        shift = torch.linalg.solve(rows[:, gone], across := rows.index_select(1, left))
        self.weight = self.weight.index_select(1, left).addmm_(self.weight[:, gone], shift, alpha=-1)
        self.inverse = self.inverse.index_select(0, left).index_select(1, left).addmm_(across.T, shift, alpha=-1)


def _greedy(size: int, readers: Sequence[_Reader]) -> tuple[Tensor, Tensor]:
    left, order, losses = torch.arange(size), [], []
    while len(left):
        lowest = torch.stack([reader.losses() for reader in readers]).sum(0).cpu().sort(stable=True)
        count = math.ceil(size / ROUNDS)
        order.append(left[lowest.indices[:count]])
        losses.append(lowest.values[:count])
        gone = torch.isin(left, order[-1])
        left = left[~gone]
        for reader in readers if len(left) else ():
            reader.remove(gone)
    return torch.cat(order), torch.cat(losses)


def _by_size(net: nn.Module, group: ChannelGroup) -> tuple[Tensor, Tensor]:
    """For channels that no layer which can be refitted reads."""
    cuts = ((tensor_named(net, name).movedim(axis, 0), table) for name, axis, table in group.cuts(net, "inputs"))
    losses, order = (
        torch.stack([weight.flatten(1).square().sum(1).cpu()[table].sum(1) for weight, table in cuts]).sum(0).sort()
    )
    return order, losses


@torch.no_grad()
@true_float32()
def error(inputs: ImportanceInputs) -> list[Ranking]:
    """Rank by how far the network's outputs would move, after the layers that read the channel are refitted."""
    model, net, norms = inputs.model, inputs.model.net, following_norms(inputs.model)
    examples = list(rebatch(inputs.batches, 1))
    tried = min(TRIED, max(1, len(examples) // 4))
    channels, positions = survey(model, examples)
    readers = {qualified(layer, "weight") for group in inputs.groups for layer in group.inputs}
    moments = input_moments(model, examples[tried:][:MEASURED] or examples, readers & channels.keys(), positions)

    fits: dict[str, InputFit] = {}
    last_use = {layer: group.name for group in inputs.groups for layer in group.inputs}
    orders, trials, progress = [], {}, Progress(len(inputs.groups), unit="group")
    for place, group in enumerate(inputs.groups):
        for layer in group.inputs:
            name = qualified(layer, "weight")
            if name in moments:
                centred = net.get_submodule(layer).bias is not None or layer in norms
                fits[layer] = InputFit(moments.pop(name).problem(centred), channels[name])
        fitted = {layer: table for layer, table in group.inputs.items() if layer in fits}
        if group.kind == "blocks":
            orders.append((torch.zeros(1, dtype=torch.long), torch.ones(1)))
            trials[place, 1] = Trial(block=group.name)
            continue
        order, losses = (
            _greedy(group.size, [_Reader(fits[n], table) for n, table in fitted.items()])
            if fitted
            else _by_size(net, group)
        )
        orders.append((order, losses))
        for count in {max(1, int(ratio * group.size)) for ratio in TRIAL_RATIOS}:
            weights = {qualified(n, "weight"): fits[n].without(table[order[:count]]) for n, table in fitted.items()}
            unread = {n: table[order[:count]].flatten() for n, table in group.inputs.items() if n not in fitted}
            trials[place, count] = Trial(weights, unread)
        fits = {layer: fit for layer, fit in fits.items() if last_use[layer] != group.name}
        progress.tick(f"ranking {group.name}")
    progress.close()

    moves: dict[int, dict[int, float]] = defaultdict(dict)
    for (place, count), moved in zip(trials, try_out(model, examples[:tried], list(trials.values())), strict=True):
        moves[place][count] = moved
    return [Ranking(order, scale_losses(losses, moves[place]), True) for place, (order, losses) in enumerate(orders)]
