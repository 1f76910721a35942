"""Learned channel gates, trained through their threshold by a straight-through estimator (Bengio et al. 2013)."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...layers import kind_of, shape_of
from ...models import Model
from ...training import Batch, Loss, Objective
from ...utils import generator
from ..unstructured.masking import Masking
from .channels import pack_and_verify
from .costs import CostFormula
from .surgery import ChannelGroup


class MaskSTE(nn.Module):
    """A logit per channel. A gate is open while its sigmoid is over 0.5, and the highest is never shut."""

    def __init__(self, channels: int, rng: torch.Generator | None = None) -> None:
        super().__init__()
        self.logits = nn.Parameter(0.01 * torch.rand(channels, generator=rng))

    def is_open(self) -> Tensor:
        """Return which gates are open."""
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

    def forward(self, x: Tensor, axis: int) -> Tensor:
        values = [gate() for gate in self.gates]
        factors = torch.cat([values[0].new_ones(1), *values])[self.places].to(x.dtype)
        return x * factors.view(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def _gate_input(layer: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return layer.input_gates(inputs[0], kind_of(layer).channel_axis), *inputs[1:]


class ChannelGates(Masking):
    """Puts a gate on each channel of the groups. Once the packed network would be within `most` parameters, the gates
    stop moving, or an epoch could shrink it far past its budget."""

    def __init__(self, groups: Sequence[ChannelGroup], max_params: int | None = None, seed: int = 0) -> None:
        super().__init__()
        self.groups, self.max_params, self.seed = groups, max_params, seed

    def attach(self, model: Any) -> None:
        super().attach(model)
        self.costs, device = CostFormula(model, self.groups), model.mean.device
        self.gates = [MaskSTE(group.size, generator(self.seed, "gates", group.name)) for group in self.groups]
        model.gates = nn.ModuleList(self.gates).to(device)
        for name in dict.fromkeys(name for group in self.groups for name in group.inputs):
            layer = model.net.get_submodule(name)
            layer_gates = [
                (gate, g.inputs[name]) for gate, g in zip(self.gates, self.groups, strict=True) if name in g.inputs
            ]
            layer.input_gates = _InputGates(shape_of(layer)[1], *zip(*layer_gates, strict=True)).to(device)
            layer.register_forward_pre_hook(_gate_input)

    def size(self) -> dict[str, Tensor]:
        """Return the `macs` and `params` that the network would have without its shut channels."""
        return self.costs(torch.stack([gate.is_open().sum() for gate in self.gates]))

    def before_step(self, step: int, optimizer: Optimizer) -> None:
        if self.max_params is not None:
            self._within = self.size()["params"] <= self.max_params
            self._logits = [gate.logits.detach().clone() for gate in self.gates]

    @torch.no_grad()
    def after_step(self, step: int, optimizer: Optimizer) -> None:
        super().after_step(step, optimizer)
        if self.max_params is not None:
            for gate, logits in zip(self.gates, self._logits, strict=True):
                gate.logits.copy_(torch.where(self._within, logits, gate.logits))

    def metrics(self) -> dict[str, float]:
        return {key: int(amount) for key, amount in self.size().items()}

    def without_gates(self, model: Any) -> tuple[Model, list[MaskSTE]]:
        """Return a copy of a gated model with all its channels, and its gates."""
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
        """Return a copy of a gated model without its shut channels."""
        model, gates = self.without_gates(model)
        kept = {group.name: gate.is_open() for group, gate in zip(self.groups, gates, strict=True)}
        return pack_and_verify(model, self.groups, kept)


@dataclass
class GatePenalty:
    """An objective, plus `weight` times the mean share of open gates. A shut gate is pushed no further."""

    objective: Objective
    gates: ChannelGates
    weight: float = 1.0
    passes: int = 1

    def __call__(self, model: nn.Module, batch: Batch, step: int) -> Iterator[Loss]:
        for loss, metrics in self.objective(model, batch, step):
            share = torch.stack([gate().abs().mean() for gate in self.gates.gates]).mean()
            yield loss + self.weight * share, metrics | {"open_gates": share}
