"""Pruning by the alternating direction method of multipliers (Zhang et al. 2018), in rounds too (Ye et al. 2019)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...layers import Masks
from ...schedulers import Schedule
from ...utils import SavedState
from .allocation import SparsityTarget, choose_masks
from .masking import Masking


@dataclass(frozen=True)
class Projection:
    """Projects onto the nearest tensors that meet the target and keep the zeros of `previous`."""

    target: SparsityTarget
    previous: Masks = field(default_factory=dict)

    def masks(self, tensors: Mapping[str, Tensor]) -> Masks:
        """Return the masks of the projection."""
        # Within a layer, a unit's mean square ranks as its L2 norm does.
        squares = {name: tensor.detach().double().square() for name, tensor in tensors.items()}
        return choose_masks(squares, self.target, self.previous)

    def __call__(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensors[name].detach() * mask for name, mask in self.masks(tensors).items()}


def admm_schedule(period: int, gamma: float = 0.1) -> Schedule:
    """The rate starts again each period, and is multiplied by `gamma` at each of its thirds."""
    return lambda step: gamma ** (3 * (step % period) // period)


class ADMM(Masking):
    """Adds the gradient of (rho / 2) * |W - Z + U|^2, and moves Z and U every `period` steps."""

    def __init__(self, names: Sequence[str], project: Projection, period: int, rho: float, growth: float = 1.0) -> None:
        super().__init__(project.previous)
        self.names, self.project, self.period, self.rho, self.growth = names, project, period, rho, growth
        self.updates = 0

    def attach(self, model: nn.Module) -> None:
        super().attach(model)
        self.w = {name: self.net.get_parameter(name) for name in self.names}
        self.z, self.u = self.project(self.w), {name: torch.zeros_like(weight) for name, weight in self.w.items()}

    @torch.no_grad()
    def before_step(self, step: int, optimizer: Optimizer) -> None:
        for name, weight in self.w.items():
            if weight.grad is not None:
                weight.grad.add_(weight - self.z[name] + self.u[name], alpha=self.rho)

    @torch.no_grad()
    def after_step(self, step: int, optimizer: Optimizer) -> None:
        super().after_step(step, optimizer)
        if (step + 1) // self.period > self.updates:
            self.z = self.project({name: weight + self.u[name] for name, weight in self.w.items()})
            # U is the multiplier divided by rho, so it shrinks as rho grows.
            self.u = {name: (self.u[name] + weight - self.z[name]) / self.growth for name, weight in self.w.items()}
            self.rho, self.updates = self.rho * self.growth, (step + 1) // self.period

    @torch.no_grad()
    def residual(self) -> float:
        """Return |W - Z| / |W|, over all the layers."""
        gap = nn.utils.get_total_norm([weight - self.z[name] for name, weight in self.w.items()])
        return float(gap / nn.utils.get_total_norm(self.w.values()))

    def metrics(self) -> dict[str, float]:
        return {"admm_residual": self.residual(), "rho": self.rho}

    def state_dict(self) -> SavedState:
        return super().state_dict() | {"z": self.z, "u": self.u, "rho": self.rho, "updates": self.updates}

    def load_state_dict(self, state: SavedState) -> None:
        super().load_state_dict(state)
        self.z, self.u = ({n: torch.empty_like(w).copy_(state[key][n]) for n, w in self.w.items()} for key in "zu")
        self.rho, self.updates = state["rho"], state["updates"]
