"""From scores to masks: how many weights each layer keeps, and which. Counts are exact, whatever the ties.

ERK is the Erdős-Rényi-Kernel rule of Evci et al. (2020), and N:M the pattern of Mishra et al. (2021).
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ...layers import Masks
from ...utils import UserError, format_list, log
from .patterns import Pattern

Scores = Mapping[str, Tensor]
MIN_SHARE = 1e-12


@dataclass(frozen=True)
class SparsityTarget:
    """How sparse the tensors become, in which pattern, and how they share the sparsity."""

    sparsity: float = 0.9
    allocation: str = "global"  # or uniform, or erk
    pattern: Pattern = field(default_factory=Pattern)
    linear_sparsity: float | None = None  # if set, `sparsity` is that of the other layers
    ratios: Mapping[str, float] | None = None  # each tensor's own sparsity, in place of all the above but the pattern
    min_density: float = 0.0  # of any layer

    def pools(self, tensors: Scores) -> list[tuple[list[str], float]]:
        """Return each set of tensors that share a budget, with its sparsity."""
        if self.ratios is not None:
            return [([name], self.ratios.get(name, 0.0)) for name in tensors]
        if self.linear_sparsity is None:
            return [(list(tensors), self.sparsity)]
        linear = [name for name, tensor in tensors.items() if tensor.ndim == 2]
        pools = ([name for name in tensors if name not in linear], self.sparsity), (linear, self.linear_sparsity)
        return [pool for pool in pools if pool[0]]


def top_k_mask(scores: Tensor, count: int) -> Tensor:
    """Return a mask of the `count` highest of some flat scores. Of equal ones, the earlier are kept."""
    if not 0 < count < len(scores):
        return torch.full_like(scores, count > 0, dtype=torch.bool)
    if scores.device.type == "cpu":  # where NumPy's selection is several times as fast
        values = scores.detach().numpy()
        threshold = np.partition(values, -count)[-count]
        kept = values > threshold
        kept[np.flatnonzero(values == threshold)[: count - np.count_nonzero(kept)]] = True
        return torch.from_numpy(kept)
    lowest = scores.sort().values[-count]  # on CUDA, kthvalue has one block of threads, and is far slower
    above, tied = scores > lowest, scores == lowest
    return above | (tied & (tied.cumsum(0) <= count - above.sum()))


def apportion(
    total: int, shares: Sequence[float], maximum: Sequence[int], minimum: Sequence[int] | None = None
) -> list[int]:
    """Split `total` into whole numbers, in proportion to the shares as far as their limits allow."""
    minimum = minimum or [0] * len(maximum)
    # Those with no share take only what the others have no room for.
    shares = [max(share / (max(shares) or 1), MIN_SHARE) for share in shares]

    def amounts(scale: float) -> list[float]:
        return [min(max(scale * s, low), high) for s, low, high in zip(shares, minimum, maximum, strict=True)]

    under, over = 0.0, max(maximum) / MIN_SHARE
    for _ in range(128):
        middle = (under + over) / 2
        under, over = (middle, over) if sum(amounts(middle)) < total else (under, middle)
    exact = amounts(over)
    counts = [math.floor(amount) for amount in exact]
    roomy = sorted((i for i in range(len(maximum)) if counts[i] < maximum[i]), key=lambda i: counts[i] - exact[i])
    for index in roomy[: max(0, total - sum(counts))]:
        counts[index] += 1
    return counts


def _across_layers(units: list[Tensor], sizes: list[Tensor], minimum: list[int], budget: int) -> list[Tensor]:
    if any(minimum):
        units = [u.masked_fill(top_k_mask(u, count), math.inf) for u, count in zip(units, minimum, strict=True)]
    scores = torch.cat(units)
    distinct = {int(extreme) for size in sizes for extreme in size.aminmax()}
    if len(distinct) == 1:
        kept = top_k_mask(scores, budget // distinct.pop())
    else:
        order = scores.argsort(descending=True, stable=True)
        kept = torch.empty_like(scores, dtype=torch.bool)
        kept[order] = torch.cat(sizes)[order].cumsum(0) <= budget
    return list(kept.split([len(part) for part in units]))


def _pool(scores: Scores, live: Masks, sparsity: float, target: SparsityTarget) -> Masks:
    pattern, budget = target.pattern, round((1 - sparsity) * sum(score.numel() for score in scores.values()))
    alive = [pattern.sums(live[name]).bool() for name in scores]
    units = [pattern.means(score.masked_fill(~live[name], 0)) for name, score in scores.items()]
    units = [unit.masked_fill(~keep, -math.inf) for unit, keep in zip(units, alive, strict=True)]
    sizes, maximum = [pattern.sizes(score) for score in scores.values()], [int(keep.sum()) for keep in alive]
    minimum = [min(n, math.ceil(round(target.min_density * len(u), 6))) for u, n in zip(units, maximum, strict=True)]
    each = [score.numel() / len(unit) for score, unit in zip(scores.values(), units, strict=True)]  # weights per unit
    if target.ratios is not None:
        kept = [top_k_mask(units[0], max(minimum[0], round((1 - sparsity) * len(units[0]))))]
    elif sum(count * size for count, size in zip(minimum, each, strict=True)) > budget:
        raise UserError(f"--min-density {target.min_density} keeps more weights than the sparsity allows; lower it")
    elif target.allocation == "global":
        kept = _across_layers(units, sizes, minimum, budget)
    else:
        shares = [sum(score.shape) if target.allocation == "erk" else score.numel() for score in scores.values()]
        high, low = ([round(n * size) for n, size in zip(limit, each, strict=True)] for limit in (maximum, minimum))
        counts = zip(units, apportion(budget, shares, high, low), each, strict=True)
        kept = [top_k_mask(unit, round(count / size)) for unit, count, size in counts]
    return {name: pattern.spread(keep, scores[name].shape) for name, keep in zip(scores, kept, strict=True)}


def _n_of_m(score: Tensor, n: int, m: int, sparsity: float) -> Tensor:
    """On the way to N:M, only the lowest of those that will go are gone."""
    runs = score.movedim(1, -1).reshape(-1, m)
    best = torch.zeros_like(runs, dtype=torch.bool).scatter_(1, runs.argsort(descending=True, stable=True)[:, :n], True)
    kept = top_k_mask(runs.masked_fill(best, math.inf).flatten(), round((1 - sparsity) * score.numel()))
    return kept.view(score.movedim(1, -1).shape).movedim(-1, 1).contiguous()


def choose_masks(
    scores: Scores, target: SparsityTarget, previous: Masks | None = None, ramp: Callable[[float], float] = float
) -> Masks:
    """Return masks that keep the highest scores. What `previous` has pruned stays pruned, and counts.

    `ramp` turns a final sparsity into the one that is due now.
    """
    broken = [name for name, score in scores.items() if not score.isfinite().all()]
    if broken:
        raise UserError(f"the scores of {format_list(broken)} are not finite; check --init, or lower --lr")
    live = {name: torch.ones_like(score, dtype=torch.bool) for name, score in scores.items()}
    live |= {name: mask.to(live[name].device) for name, mask in (previous or {}).items() if name in live}
    masks: Masks = {}
    ratio = target.pattern.n_of_m
    if ratio:
        for name, score in scores.items():
            masks[name] = _n_of_m(score.masked_fill(~live[name], -math.inf), *ratio, ramp(1 - ratio[0] / ratio[1]))
    else:
        for names, sparsity in target.pools(scores):
            masks |= _pool({name: scores[name] for name in names}, live, ramp(sparsity), target)
    return {name: masks[name] & live[name] for name in scores}


def prunable_tensors(
    tensors: Mapping[str, torch.nn.Parameter], target: SparsityTarget, previous: Masks
) -> dict[str, torch.nn.Parameter]:
    """Return the tensors that the target applies to. A target that cannot be met is refused here."""
    fitting = {name: tensor for name, tensor in tensors.items() if target.ratios is None or name in target.ratios}
    ratio = target.pattern.n_of_m
    if ratio:
        odd = [name for name, tensor in fitting.items() if tensor.ndim < 2 or tensor.shape[1] % ratio[1]]
        if odd:
            log(f"left dense, since their input channels are no multiple of {ratio[1]}: {format_list(odd)}")
        fitting = {name: tensor for name, tensor in fitting.items() if name not in odd}
    if not fitting:
        raise UserError("no layer is left to prune; check --pattern, --ratios and --exclude")
    if target.pattern.name == "weight" and target.ratios is None:
        for names, sparsity in target.pools(fitting):
            total = sum(fitting[name].numel() for name in names)
            gone = sum(int((~previous[name]).sum()) for name in names if name in previous)
            if sparsity and total - gone < round((1 - sparsity) * total):
                raise UserError(f"the model's sparsity is {gone / total:.4g} already; ask for more than {sparsity:g}")
    if target.min_density:
        choose_masks({name: tensor.detach().abs() for name, tensor in fitting.items()}, target, previous)
    return fitting


def geometric(progress: float) -> Callable[[float], float]:
    """Each round keeps the same share of what is left."""
    return lambda sparsity: sparsity if progress >= 1 else 1 - (1 - sparsity) ** progress


def linear(progress: float) -> Callable[[float], float]:
    """Each round removes the same number of weights."""
    return lambda sparsity: sparsity * progress


def cubic(progress: float) -> Callable[[float], float]:
    """Zhu and Gupta (2017): fast while there is much to spare."""
    return lambda sparsity: sparsity * (1 - (1 - progress) ** 3)


RAMPS = {"geometric": geometric, "exponential": geometric, "linear": linear, "cubic": cubic}
