"""Sparse training, where masks move and their count never does: SET (Mocanu et al. 2018), sparse momentum (Dettmers and
Zettlemoyer 2019), RigL (Evci et al. 2020), DSR (Mostafa and Wang 2019) and DeepR (Bellec et al. 2018).

Masks move just before a step, when its dense gradients are at hand. So a new weight starts at zero and is trained at
once, and none is grown after the last step.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...utils import SavedState, UserError, derive_seed, format_list, suggest_or_list
from ..unstructured.allocation import SparsityTarget, apportion, top_k_mask
from ..unstructured.masking import Masking
from .rules import GROW, PRUNE, REDISTRIBUTE, SparseLayer

OfStep = Callable[[int], float]
NEARLY_DENSE = 0.2


@dataclass(frozen=True)
class CosineDecay:
    """The prune rate at each step: it falls from `rate` to `final` along a cosine."""

    rate: float
    steps: int
    final: float = 0.005

    def __call__(self, step: int) -> float:
        final = min(self.final, self.rate)
        return final + (self.rate - final) * (1 + math.cos(math.pi * min(1, step / max(1, self.steps)))) / 2


@dataclass(frozen=True)
class RewiringRules:
    """The rules and rates by which masks move. The names are keys of PRUNE, GROW and REDISTRIBUTE."""

    prune: str = "magnitude"
    growth: str = "random"
    redistribution: str = "none"
    prune_rate: float = 0.3
    rate_decay: str = "cosine"  # or linear, or none
    update_every: int | None = None  # steps; None is an epoch
    stop_fraction: float = 1.0  # of training
    reset_momentum: bool = False  # of new weights
    threshold: float = 0.001  # DSR's first H
    prune_count: int | None = None  # DSR's K; None is 2% of the active weights

    def __post_init__(self) -> None:
        for flag, table in (("prune", PRUNE), ("growth", GROW), ("redistribution", REDISTRIBUTE)):
            name = getattr(self, flag)
            if name not in table:
                raise UserError(f"there is no --{flag} {name}{suggest_or_list(name, table)}")

    def rate(self, stop: int) -> OfStep:
        """Return the prune rate as a function of the step, for masks that move until step `stop`."""
        if self.rate_decay == "cosine":
            return CosineDecay(self.prune_rate, stop)
        return lambda step: self.prune_rate * (1 - step / stop if self.rate_decay == "linear" else 1)


SPARSE_METHODS = {
    "set": RewiringRules(),
    "momentum": RewiringRules(growth="momentum", redistribution="momentum", prune_rate=0.5),
    "rigl": RewiringRules(growth="gradient", update_every=100, stop_fraction=0.75, reset_momentum=True),
    "dsr": RewiringRules(prune="threshold", redistribution="count", update_every=100),
}


@torch.no_grad()
def restore_variance(net: nn.Module, masks: Mapping[str, Tensor]) -> None:
    """Scale freshly drawn weights, so that each layer's output varies as much as a dense one's would."""
    for name, mask in masks.items():
        if mask.ndim > 1 and mask.any():
            net.get_parameter(name).mul_(math.sqrt(mask.numel() / int(mask.sum())))


class SparseTraining(Masking):
    """Static sparse training. A subclass moves the masks in `update`, until step `stop`."""

    def __init__(self, masks: Mapping[str, Tensor], stop: int, seed: int = 0) -> None:
        super().__init__(masks)
        self.names, self.stop, self.seed = list(masks), stop, seed
        self.at_stop: Callable[[], None] = lambda: None  # called once, when the masks have stopped moving
        self.progress: SavedState = {"stopped": False, "rewired": 0}

    def rng(self, step: int) -> torch.Generator:
        """Return a step's generator, which gives the same draws on all ranks."""
        return torch.Generator(self.weights[self.names[0]].device).manual_seed(derive_seed(self.seed, "rewire", step))

    def update(self, step: int, optimizer: Optimizer) -> None:
        """Move the masks. The step's dense gradients are at hand."""

    @torch.no_grad()
    def before_step(self, step: int, optimizer: Optimizer) -> None:
        if step < self.stop:
            self.update(step, optimizer)

    def after_step(self, step: int, optimizer: Optimizer) -> None:
        super().after_step(step, optimizer)
        if step + 1 >= self.stop and not self.progress["stopped"]:
            self.progress["stopped"] = True
            self.at_stop()

    def metrics(self) -> dict[str, float]:
        return super().metrics() | {"rewired": int(self.progress["rewired"])}

    def state_dict(self) -> SavedState:
        return super().state_dict() | {"progress": self.progress | {"rewired": int(self.progress["rewired"])}}

    def load_state_dict(self, state: SavedState) -> None:
        super().load_state_dict(state)
        self.progress = dict(state["progress"])


class Rewiring(SparseTraining):
    """Sparse training that prunes every `period(step)` steps, shares as many places out, and grows there."""

    def __init__(
        self,
        masks: Mapping[str, Tensor],
        target: SparsityTarget,
        rules: RewiringRules,
        period: OfStep,
        stop: int,
        seed: int = 0,
    ) -> None:
        super().__init__(masks, stop, seed)
        self.rules, self.period, self.rate, self.pattern = rules, period, rules.rate(stop), target.pattern
        self.min_density = target.min_density
        self.progress |= {"updated": 0, "threshold": rules.threshold}
        if self.pattern.n_of_m:
            raise UserError(f"masks that move cannot keep the pattern {self.pattern.name}; use --method static")
        ragged = [name for name, mask in masks.items() if self.pattern.sizes(mask).unique().numel() > 1]
        if ragged:
            raise UserError(f"{self.pattern.name} blocks do not tile {format_list(ragged)}; --exclude them")
        # Places pass only between layers with one budget and one size of unit, or the count would drift.
        pools: dict[tuple[str | bool, int], list[str]] = {}
        for name, mask in masks.items():
            apart = name if target.ratios else target.linear_sparsity is not None and mask.ndim == 2
            pools.setdefault((apart, math.prod(self.pattern.tile(mask.shape))), []).append(name)
        self.pools = list(pools.values())

    def update(self, step: int, optimizer: Optimizer) -> None:
        if step - self.progress["updated"] < self.period(step):
            return
        shared, pruned = (self.pattern, optimizer, self.rng(step), self.rate(step), self.progress["threshold"]), 0
        for names in self.pools:
            layers = [SparseLayer(self.weights[n], self.pattern.sums(self.masks[n]).bool(), *shared) for n in names]
            self._prune(layers)
            for name, layer, grown in zip(names, layers, self._grow(layers), strict=True):
                pruned += int(self.pattern.spread(layer.active & ~layer.survivors, layer.weight.shape).sum())
                new = self.pattern.spread(grown & ~layer.active, layer.weight.shape)
                self.progress["rewired"] += int(new.sum())
                self.set_masks({name: self.pattern.spread(layer.survivors | grown, new.shape)})
                if self.rules.reset_momentum:
                    _forget(optimizer, layer.weight, new)
        self.progress["updated"] = step
        if self.rules.prune == "threshold":
            wanted = self.rules.prune_count or 0.02 * sum(int(self.masks[name].sum()) for name in self.names)
            self.progress["threshold"] *= 0.5 if pruned > 1.1 * wanted else 2 if pruned < 0.9 * wanted else 1

    def _prune(self, layers: Sequence[SparseLayer]) -> None:
        if self.rules.redistribution != "none":  # a nearly dense layer that is due to grow would only get its own back
            shares = [REDISTRIBUTE[self.rules.redistribution](layer) for layer in layers]
            for layer, share in zip(layers, shares, strict=True):
                sparsity = 1 - float(layer.active.float().mean())
                if sparsity < NEARLY_DENSE and share * len(layers) > sum(shares):
                    layer.rate = min(layer.rate, sparsity)
        for layer, survivors in zip(layers, PRUNE[self.rules.prune](layers), strict=True):
            layer.survivors = survivors

    def _grow(self, layers: Sequence[SparseLayer]) -> list[Tensor]:
        total = sum(int(layer.active.sum() - layer.survivors.sum()) for layer in layers)
        scores = [GROW[self.rules.growth](layer).masked_fill(layer.survivors, -math.inf) for layer in layers]
        room = [int((~layer.survivors).sum()) for layer in layers]
        if self.rules.prune == "threshold":  # what was just pruned comes back only if nothing else is free
            scores = [s.masked_fill(x.active & ~x.survivors, -1) for s, x in zip(scores, layers, strict=True)]
            free = [int((~layer.active).sum()) for layer in layers]
            room = free if sum(free) >= total and self.rules.redistribution != "none" else room
        minimum = []  # what brings each layer back to its floor
        for layer in layers:
            floor = min(int(layer.active.sum()), math.ceil(round(self.min_density * len(layer.active), 6)))
            minimum.append(max(0, floor - int(layer.survivors.sum())))
        if self.rules.growth == "global":
            scores = [s.masked_fill(top_k_mask(s, count), math.inf) for s, count in zip(scores, minimum, strict=True)]
            return list(top_k_mask(torch.cat(scores), total).split([len(score) for score in scores]))
        shares = [REDISTRIBUTE[self.rules.redistribution](layer) for layer in layers]
        counts = apportion(total, shares, list(map(max, room, minimum)), minimum)
        return [top_k_mask(score, count) for score, count in zip(scores, counts, strict=True)]

    def metrics(self) -> dict[str, float]:
        if self.rules.prune == "threshold":
            return super().metrics() | {"threshold": self.progress["threshold"]}
        return super().metrics() | {"prune_rate": self.rate(self.progress["updated"])}


def _forget(optimizer: Optimizer, weight: nn.Parameter, where: Tensor) -> None:
    for state in optimizer.state.get(weight, {}).values():
        if isinstance(state, Tensor) and state.shape == weight.shape:
            state.masked_fill_(where, 0)


class DeepR(SparseTraining):
    """At every step, a weight whose sign has flipped goes, and a random one of its layer takes its place. Gradients get
    noise of variance 2 * eta * temperature. Nothing is read from the device."""

    def __init__(self, masks: Mapping[str, Tensor], eta: float, temperature: OfStep, stop: int, seed: int = 0) -> None:
        super().__init__(masks, stop, seed)
        self.eta, self.temperature = eta, temperature
        self.counts = {name: int(mask.sum()) for name, mask in masks.items()}
        self.signs: dict[str, Tensor] = {}  # before the last step; 0 for a new weight, whose first step gives its sign

    def update(self, step: int, optimizer: Optimizer) -> None:
        rng, deviation = self.rng(step), math.sqrt(2 * self.eta * self.temperature(step))
        for name in self.names:
            weight = self.weights[name]
            if name in self.signs:
                flipped = weight * self.signs[name] < 0
                weight.masked_fill_(flipped, 0)
                luck = torch.rand(weight.shape, generator=rng, device=weight.device)
                kept = top_k_mask(luck.add_(self.masks[name] & ~flipped, alpha=2).flatten(), self.counts[name])
                self.masks[name] = kept.view(weight.shape)
                self._factors[name].copy_(self.masks[name])
                self.progress["rewired"] += flipped.sum()
            self.signs[name] = weight.sign()
            if weight.grad is not None:
                noise = torch.randn(weight.shape, generator=rng, device=weight.device)
                weight.grad.addcmul_(noise, self._factors[name], value=deviation)

    def state_dict(self) -> SavedState:
        return super().state_dict() | {"signs": {name: sign.to(torch.int8) for name, sign in self.signs.items()}}

    def load_state_dict(self, state: SavedState) -> None:
        super().load_state_dict(state)
        self.signs = {name: sign.to(self.weights[name]) for name, sign in state["signs"].items()}
