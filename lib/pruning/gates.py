"""Learned channel gates, trained through their threshold by a straight-through estimator (Bengio et al. 2013)."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..models import Model
from ..seeds import generator
from ..step import Batch, Loss, Objective
from .channels import checked_pack
from .masking import Masking
from .surgery import Costs, Group, shape_of

__all__ = ["Gated", "Gates", "MaskSTE"]


class MaskSTE(nn.Module):
    """A logit per channel. A gate is open while its sigmoid is over 0.5, and the highest is never shut."""

    def __init__(self, channels: int, rng: torch.Generator | None = None) -> None:
        super().__init__()
        self.logits = nn.Parameter(0.01 * torch.rand(channels, generator=rng))

    def is_open(self) -> Tensor:
        return (self.logits > 0).scatter(0, self.logits.argmax(0, keepdim=True), True)

    def forward(self) -> Tensor:
        soft = self.logits.sigmoid()
        return self.is_open() + (soft - soft.detach())


class _InputGates(nn.Module):
    """Gates act where a layer reads the channels. After a convolution, BatchNorm and activation that is the same thing,
    and where several layers add into one group, it is what packing can remove."""

    places: Tensor

    def __init__(self, inputs: int, gates: Sequence[MaskSTE], tables: Sequence[Tensor]) -> None:
        super().__init__()
        self.gates = tuple(gates)  # not children: the model owns them
        places, first = torch.zeros(inputs, dtype=torch.long), 1  # into a 1, followed by all the gates
        for table in tables:
            places[table] = first + torch.arange(len(table))[:, None]
            first += len(table)
        self.register_buffer("places", places, persistent=False)

    def forward(self, x: Tensor, convolution: bool) -> Tensor:
        values = [gate() for gate in self.gates]
        factors = torch.cat([values[0].new_ones(1), *values])[self.places].to(x.dtype)
        return x * (factors.view(-1, 1, 1) if convolution else factors)


def _gate_input(layer: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return layer.input_gates(inputs[0], isinstance(layer, nn.Conv2d)), *inputs[1:]


class Gates(Masking):
    """Puts a gate on each channel of the groups. Once the packed network would be within `most` parameters, the gates
    stop moving, or an epoch could shrink it far past its budget."""

    def __init__(self, groups: Sequence[Group], most: int | None = None, seed: int = 0) -> None:
        super().__init__()
        self.groups, self.most, self.seed = groups, most, seed

    def attach(self, model: Any) -> None:
        super().attach(model)
        self.costs, device = Costs(model, self.groups), model.mean.device
        self.gates = [MaskSTE(group.size, generator(self.seed, "gates", group.name)) for group in self.groups]
        model.gates = nn.ModuleList(self.gates).to(device)
        for name in dict.fromkeys(name for group in self.groups for name in group.inputs):
            layer = model.net.get_submodule(name)
            own = [(gate, g.inputs[name]) for gate, g in zip(self.gates, self.groups, strict=True) if name in g.inputs]
            layer.input_gates = _InputGates(shape_of(layer)[1], *zip(*own, strict=True)).to(device)
            layer.register_forward_pre_hook(_gate_input)

    def size(self) -> dict[str, Tensor]:
        """The packed network's `macs` and `params`."""
        return self.costs(torch.stack([gate.is_open().sum() for gate in self.gates]))

    def before_step(self, step: int, optimizer: Optimizer) -> None:
        if self.most is not None:
            self._before = self.size()["params"] <= self.most, [gate.logits.detach().clone() for gate in self.gates]

    @torch.no_grad()
    def after_step(self, step: int, optimizer: Optimizer) -> None:
        super().after_step(step, optimizer)
        if self.most is not None:
            within, before = self._before
            for gate, logits in zip(self.gates, before, strict=True):
                gate.logits.copy_(torch.where(within, logits, gate.logits))

    def figures(self) -> dict[str, float]:
        return {key: int(amount) for key, amount in self.size().items()}

    def without_gates(self, model: Any) -> tuple[Model, list[MaskSTE]]:
        """A copy of a gated model with all its channels, and its gates."""
        model = copy.deepcopy(model)
        gates = list(model.gates)
        del model.gates
        for layer in list(model.net.modules()):
            if hasattr(layer, "input_gates"):
                del layer.input_gates
                for key in [key for key, hook in layer._forward_pre_hooks.items() if hook is _gate_input]:
                    del layer._forward_pre_hooks[key]
        return model, gates

    def packed(self, model: Model) -> Model:
        """A copy of a gated model without its shut channels."""
        model, gates = self.without_gates(model)
        kept = {group.name: gate.is_open() for group, gate in zip(self.groups, gates, strict=True)}
        return checked_pack(model, self.groups, kept)


@dataclass
class Gated:
    """An objective, plus `weight` times the mean share of open gates. A shut gate is pushed no further."""

    objective: Objective
    gates: Gates
    weight: float = 1.0
    passes: int = 1

    def __call__(self, model: nn.Module, batch: Batch, step: int) -> Iterator[Loss]:
        for loss, figures in self.objective(model, batch, step):
            share = torch.stack([gate().abs().mean() for gate in self.gates.gates]).mean()
            yield loss + self.weight * share, figures | {"open_gates": share}
