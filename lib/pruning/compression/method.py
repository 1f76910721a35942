"""Training under a DeepSpeed config's quantisation and pruning, and cleaning up afterwards.

The network holds the quantised and masked weights, and the method their float masters. For the optimiser's step the
masters take their place, which is the straight-through estimator with no change to any forward pass.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ... import distributed
from ...layers import Masks, apply_edits, apply_masks, drop_masks, masks_of
from ...models import Model
from ...training import M, Method
from ...utils import SavedState, derive_seed, format_list, log
from ..structured.surgery import ChannelGroup, SurgeryCheck, pack_channels
from ..unstructured.masking import net_of
from .techniques import LayerPruner, Plan

SCORE_RATE = 1e-3  # of Adam on topk's scores


class Compression(Method):
    """The method that trains under a plan's quantisers and pruners.

    `batches` give static activation ranges their first values. With `at_once`, all is in force from the start.
    """

    def __init__(self, plan: Plan, batches: Sequence[Tensor], seed: int = 0, at_once: bool = False) -> None:
        self.plan, self.batches, self.seed, self.ahead = plan, batches, seed, plan.settled if at_once else 0
        self.step, self.started = 0, [False] * len(plan.pruners)
        learned = [pruner.scores for pruner in plan.pruners if pruner.method == "topk"]
        self.adam = torch.optim.Adam(learned, SCORE_RATE) if learned else None

    @torch.no_grad()
    def attach(self, model: Any) -> None:
        self.net, self.fixed = model.net, masks_of(model.net)
        new = {
            name: {k: v for k, v in settings.items() if k != "offset"} for name, settings in self.plan.inputs.items()
        }
        apply_edits(model.net, {"quantisers": new})
        model.record(quantisers=model.card.edits.get("quantisers", {}) | new)
        earlier = model.card.edits.get("rounded_weights")
        if earlier:  # this method rounds those of its plan itself
            model.record(rounded_weights={name: earlier[name] for name in earlier if name not in self.plan.weights})
        self.quantisers: dict[str, Any] = {name: self.net.get_submodule(name).input_quantiser for name in new}
        for quantiser in self.quantisers.values():
            quantiser.active, quantiser.tracking = False, True
        for images in self.batches if any(quantiser.static for quantiser in self.quantisers.values()) else ():
            model.eval()(images)
        names = *self.plan.weights, *self._prunable(), *self.fixed
        self.weights = {name: self.net.get_parameter(name) for name in names}
        self.masters = {name: weight.detach().clone() for name, weight in self.weights.items()}
        self.masks = self._masks()
        self._install()

    def _running(self) -> list[LayerPruner]:
        return [pruner for pruner, started in zip(self.plan.pruners, self.started, strict=True) if started]

    def _masks(self) -> Masks:
        masks = dict(self.fixed)
        for pruner in self._running():
            for name, kept in pruner.spread(pruner.kept(), self.net).items():
                masks[name] = (masks[name] & kept if name in masks else kept).expand(self.masters[name].shape)
        return masks

    def _install(self) -> None:
        """Give the network the weights that the coming step sees."""
        step, starting = self.step + self.ahead, False
        for index, pruner in enumerate(self.plan.pruners):
            if step >= pruner.offset and not self.started[index]:
                pruner.start(self.masters[pruner.weight])
                self.started[index] = starting = True
        if starting or self.adam:
            self.masks = self._masks()
        device = next(self.net.parameters()).device
        rng = torch.Generator(device).manual_seed(derive_seed(self.seed, "rounding", step))
        for name, weight in self.weights.items():
            quantiser = self.plan.weights.get(name)
            weight.copy_(quantiser.at(step, self.masters[name], rng) if quantiser else self.masters[name])
            if name in self.masks:
                weight.mul_(self.masks[name])
        for name, quantiser in self.quantisers.items():
            quantiser.active = step >= self.plan.inputs[name]["offset"]
        distributed.copy_from_main(q.running_range for q in self.quantisers.values() if q.static)
        self.ready = step >= self.plan.settled

    @torch.enable_grad()
    def _mask_gradients(self, pruner: LayerPruner) -> Tensor:
        """The loss's gradient in each unit's mask."""
        units = torch.ones_like(pruner.scores, requires_grad=True)
        effect = 0 * units.sum()
        for name, spread in pruner.spread(units, self.net).items():
            gradient = self.weights[name].grad
            if gradient is not None:
                effect = effect + (spread * self.masters[name] * gradient).sum()
        return torch.autograd.grad(effect, units)[0]

    @torch.no_grad()
    def before_step(self, step: int, optimizer: Optimizer) -> None:
        for pruner in self._running():
            if pruner.method == "topk":
                pruner.scores.grad = self._mask_gradients(pruner)
        if self.adam:
            self.adam.step()
        for name, weight in self.weights.items():
            weight.copy_(self.masters[name])
            if name in self.masks and weight.grad is not None:
                weight.grad.mul_(self.masks[name])

    @torch.no_grad()
    def after_step(self, step: int, optimizer: Optimizer) -> None:
        for name, weight in self.weights.items():
            self.masters[name].copy_(weight)
        self.step = step + 1
        self._install()

    @torch.no_grad()
    def complete(self) -> None:
        self.ahead = self.plan.settled
        self._install()

    @torch.no_grad()
    def finalise(self, model: M) -> M:
        """Round to the nearest level of the target bits, whatever stage training has reached."""
        net: Any = net_of(model)
        for name, master in self.masters.items():
            quantised = self.plan.weights[name].final(master) if name in self.plan.weights else master
            net.get_parameter(name).copy_(quantised)
        every = {name: torch.ones_like(self.masters[name], dtype=torch.bool) for name in self._prunable()}
        apply_masks(net, every | self.masks)
        for name in self.quantisers:
            quantiser = net.get_submodule(name).input_quantiser
            quantiser.active, quantiser.tracking = True, False
        if self.plan.weights and isinstance(model, Model):
            roundings = {
                name: {"bits": rounding.target_bits, "groups": rounding.groups, "symmetric": rounding.symmetric}
                for name, rounding in self.plan.weights.items()
            }
            model.record(rounded_weights=model.card.edits.get("rounded_weights", {}) | roundings)
        return model

    def _prunable(self) -> list[str]:
        return [name for pruner in self.plan.pruners for name in pruner.spread(pruner.scores, self.net)]

    def metrics(self) -> dict[str, float]:
        bits = [quantiser.bits(self.step + self.ahead) for quantiser in self.plan.weights.values()]
        return {"weight_bits": sum(bits) / len(bits)} if bits else {}

    def state_dict(self) -> SavedState:
        state = {"masters": self.masters, "scores": [pruner.scores for pruner in self.plan.pruners]}
        return state | {"step": self.step, "started": self.started, "adam": self.adam and self.adam.state_dict()}

    @torch.no_grad()
    def load_state_dict(self, state: SavedState) -> None:
        for name, master in self.masters.items():
            master.copy_(state["masters"][name])
        for pruner, scores in zip(self.plan.pruners, state["scores"], strict=True):
            pruner.scores.copy_(scores)
        if self.adam:
            self.adam.load_state_dict(state["adam"])
        self.step, self.started = state["step"], list(state["started"])
        self.masks = self._masks()
        self._install()


def removable_groups(plan: Plan, model: Model) -> list[ChannelGroup]:
    """Return the pruned outputs that cleaning can remove: those with related layers, that pass a trial."""
    groups = [pruner.group for pruner in plan.pruners if pruner.group]
    check = SurgeryCheck(model) if groups else None
    safe = [g for g in groups if check and g.inputs and check([g], {g.name: torch.arange(g.size) % 3 == 0})]
    unsafe = [group.name for group in groups if not any(group is other for other in safe)]
    if unsafe:
        log(f"masked but not removed, since related_modules lacks a layer that reads them: {format_list(unsafe)}")
    return safe


def clean_compressed(model: Model, groups: Sequence[ChannelGroup]) -> Model:
    """Return a finalised model without its masked channels, and without masks that mask nothing."""
    masks = masks_of(model.net)

    def is_read(name: str, table: Tensor) -> Tensor:
        return masks[f"{name}.weight"].transpose(0, 1).flatten(1).any(1).cpu()[table].any(1)

    # By what reads a channel: a filter with no weights left still passes on its BatchNorm's shift.
    kept = {group.name: torch.stack([is_read(*item) for item in group.inputs.items()]).any(0) for group in groups}
    for stays in kept.values():
        stays[0] |= ~stays.any()
    cleaned = pack_channels(model, groups, kept)
    drop_masks(cleaned.net, [name for name, mask in masks_of(cleaned.net).items() if mask.all()])
    return cleaned
