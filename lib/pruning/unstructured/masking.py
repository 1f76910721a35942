"""`Masking`, the method that holds pruned weights at zero, and gradual magnitude pruning (Zhu and Gupta 2017)."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ... import distributed
from ...layers import Masks, apply_masks, masks_of, release_zeros
from ...training import M, Method
from ...utils import SavedState
from .allocation import RAMPS, SparsityTarget, choose_masks


def net_of(model: nn.Module) -> nn.Module:
    """Return the network behind a model's normalisation, whose names the masks use."""
    return getattr(model, "net", model)


class Masking(Method):
    """Zeroes the masked weights after every step. Gradients and momentum stay dense, for methods that grow by them.

    The masks that the model has already hold too, wherever no new one is given.
    """

    def __init__(self, masks: Mapping[str, Tensor] | None = None) -> None:
        self.masks: Masks = dict(masks or {})
        self.weights: dict[str, nn.Parameter] = {}
        self._factors: dict[str, Tensor] = {}  # the masks in their weights' own type and layout

    def attach(self, model: nn.Module) -> None:
        self.net = net_of(model)
        release_zeros(self.net)
        self.set_masks(masks_of(self.net) | self.masks)

    @torch.no_grad()
    def set_masks(self, masks: Mapping[str, Tensor]) -> None:
        """Replace or add masks, and zero what they leave out. All ranks must call it, and get rank 0's."""
        for name, mask in masks.items():
            self.weights[name] = self.net.get_parameter(name)
            self._factors[name] = torch.empty_like(self.weights[name]).copy_(mask)
        distributed.copy_from_main(self._factors[name] for name in masks)
        self.masks |= {name: self._factors[name].bool().contiguous() for name in masks}
        self._zero()

    @torch.no_grad()
    def _zero(self) -> None:
        if self.weights:
            torch._foreach_mul_(list(self.weights.values()), list(self._factors.values()))

    def after_step(self, step: int, optimizer: Optimizer) -> None:
        self._zero()

    def finalise(self, model: M) -> M:
        apply_masks(net_of(model), self.masks)
        return model

    def metrics(self) -> dict[str, float]:
        total = sum(mask.numel() for mask in self.masks.values())
        return {"mask_sparsity": 1 - sum(int(mask.sum()) for mask in self.masks.values()) / total} if total else {}

    def state_dict(self) -> SavedState:
        return {"masks": self.masks}

    def load_state_dict(self, state: SavedState) -> None:
        # The weights come from the same checkpoint, so the new masks zero nothing.
        self.set_masks(state["masks"])


class GradualPruning(Masking):
    """Prunes the named tensors by magnitude before each of the `steps`, a little further along the ramp each time."""

    def __init__(self, names: Sequence[str], target: SparsityTarget, steps: Sequence[int], ramp: str = "cubic") -> None:
        super().__init__()
        self.names, self.target, self.steps, self.ramp = names, target, steps, RAMPS[ramp]
        self.done = 0

    def attach(self, model: nn.Module) -> None:
        super().attach(model)
        dense = [name for name in self.names if name not in self.masks]
        self.set_masks({name: torch.ones_like(self.net.get_parameter(name)) for name in dense})
        self._catch_up(0)

    def _catch_up(self, step: int) -> None:
        due = sum(when <= step for when in self.steps)  # a skipped step only puts its pruning off
        if due > self.done:
            scores = {name: self.weights[name].detach().abs() for name in self.names}
            self.set_masks(choose_masks(scores, self.target, self.masks, self.ramp(due / len(self.steps))))
            self.done = due
        self.ready = self.done == len(self.steps)

    def after_step(self, step: int, optimizer: Optimizer) -> None:
        super().after_step(step, optimizer)
        self._catch_up(step + 1)

    def complete(self) -> None:
        self._catch_up(max(self.steps))

    def state_dict(self) -> SavedState:
        return super().state_dict() | {"done": self.done}

    def load_state_dict(self, state: SavedState) -> None:
        super().load_state_dict(state)
        self.done, self.ready = state["done"], state["done"] == len(self.steps)
