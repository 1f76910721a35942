"""The techniques of a DeepSpeed config (Yao et al. 2022), each matched to the layers that it acts on."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from ...layers import BatchNorm, kind_of, own_weights, qualified, quantise, shape_of
from ...models import Model
from ...utils import UserError, format_list, log, warn
from ..structured.moments import following_norms
from ..structured.surgery import ChannelGroup
from ..unstructured.allocation import top_k_mask
from .deepspeed import PRUNING, TechniqueRule

KINDS: dict[str, Any] = {"row_pruning": nn.Linear, "channel_pruning": nn.Conv1d | nn.Conv2d | nn.Conv3d}


@dataclass(frozen=True)
class WeightQuantiser:
    """How one weight is quantised, and how its bits fall during training."""

    offset: int
    symmetric: bool
    groups: int
    stochastic: bool
    in_forward: bool
    change_ratio: float | None
    start_bits: int
    target_bits: int
    period: int

    @property
    def drops(self) -> list[int]:
        """The steps at which a bit goes."""
        count = 0 if self.in_forward else self.start_bits - self.target_bits
        return [self.offset + self.period * 2**index for index in range(count)]

    def bits(self, step: int) -> int:
        return self.target_bits + sum(step < drop for drop in self.drops)

    def unquantised_share(self, step: int) -> float:
        if step < self.offset:
            return 1.0
        if self.change_ratio is None or self.in_forward:
            return 0.0
        return max(0.0, 1 - self.change_ratio * (step - max(d for d in (self.offset, *self.drops) if d <= step)))

    @property
    def settled(self) -> int:
        """The first step with the final bits."""
        return max(self.offset, *self.drops, 0)

    def final(self, weight: Tensor) -> Tensor:
        return quantise(weight, self.target_bits, self.groups, self.symmetric)

    def at(self, step: int, weight: Tensor, rng: torch.Generator) -> Tensor:
        """Return the weight as this step sees it."""
        share = self.unquantised_share(step)
        if share == 1:
            return weight
        noise = torch.rand(weight.shape, generator=rng, device=weight.device) if self.stochastic else None
        return torch.lerp(quantise(weight, self.bits(step), self.groups, self.symmetric, noise), weight, share)


@dataclass
class LayerPruner:
    """Keeps the best of a layer's weights, or with a `group`, of its outputs, in every tensor that belongs to them."""

    weight: str  # its name
    offset: int
    method: str
    dense_ratio: float
    group: ChannelGroup | None = None
    scores: Tensor = field(default_factory=lambda: torch.empty(0))  # flat; set at the offset, and learned under topk

    def start(self, weight: Tensor) -> None:
        sizes = weight.abs().flatten() if self.group is None else weight.abs().flatten(1).sum(1)
        self.scores.copy_(sizes / sizes.mean().clamp_min(1e-30) * 0.1)  # a scale at which Adam's steps can reorder them

    def kept(self) -> Tensor:
        return top_k_mask(self.scores, math.ceil(round(self.dense_ratio * len(self.scores), 6)))

    def spread(self, units: Tensor, net: nn.Module) -> dict[str, Tensor]:
        """For each tensor that it prunes, the units' values in a shape that broadcasts to it."""
        if self.group is None:
            return {self.weight: units.view(net.get_parameter(self.weight).shape)}
        spread = {}
        for dim, tables in enumerate((self.group.outputs, self.group.inputs)):
            for name, table in tables.items():
                for attribute, tensor in net.get_submodule(name).named_parameters(recurse=False):
                    if tensor.ndim > dim:
                        along = units[:, None].expand(table.shape).reshape(-1, *(1,) * (tensor.ndim - dim - 1))
                        spread[f"{name}.{attribute}"] = along
        return spread


def _takes(technique: str, module: nn.Module) -> bool:
    """Weights are those of the table of layers. An input is rounded only where a layer has just the one."""
    if technique in KINDS:
        return isinstance(module, KINDS[technique])
    if technique == "related":
        return isinstance(module, KINDS["channel_pruning"] | nn.Linear | BatchNorm)
    return bool(kind_of(module).inputs if technique == "activation_quantization" else own_weights(module))


def _search(pattern: str, net: nn.Module, technique: str) -> list[str]:
    return [n for n, m in net.named_modules() if _takes(technique, m) and (pattern == "*" or re.search(pattern, n))]


def matches(rule: TechniqueRule, net: nn.Module) -> Iterator[tuple[str, list[str]]]:
    """Yield each layer that the rule is for, with its related ones."""
    where = f"{rule.technique}.{rule.name}"
    for index, pattern in enumerate(rule.modules):
        found = _search(pattern, net, rule.technique)
        if not found:
            layers = format_list(_search("*", net, rule.technique)) or "the layers"
            raise UserError(f"{where}: {pattern!r} matches none of {layers}")
        searched = {other: _search(other, net, "related") for other in rule.related[index]} if rule.related else {}
        absent = [other for other, names in searched.items() if not names]
        if absent:  # DeepSpeed passes over these too
            warn(f"{where}: the related pattern {absent[0]!r} matches no layer")
        related = [names for names in searched.values() if names]
        odd = [len(names) for names in related if len(names) != len(found)]
        if odd:
            raise UserError(f"{where}: {pattern!r} matches {len(found)} layers, but a related pattern matches {odd[0]}")
        yield from ((name, [names[place] for names in related]) for place, name in enumerate(found))


def _group(name: str, related: Sequence[str], model: Model, norm: str | None) -> ChannelGroup:
    """A layer's outputs. Its BatchNorm is masked with it, or the shift would pass and cleaning would change outputs."""
    size = len(model.net.get_parameter(f"{name}.weight"))
    group = ChannelGroup(name, size, {name: torch.arange(size)[:, None]}, {})
    for other in dict.fromkeys([*([norm] if norm else []), *related]):
        module = model.net.get_submodule(other)
        each = isinstance(module, BatchNorm) or getattr(module, "groups", 1) == size == shape_of(module)[0] > 1
        width = shape_of(module)[not each]
        if width % size or other == name:
            raise UserError(f"{other} does not read the {size} channels of {name}; check related_modules")
        (group.outputs if each else group.inputs)[other] = torch.arange(width).view(size, -1)
    return group


@dataclass
class Plan:
    """Which quantisers and pruners act on which of a model's layers."""

    weights: dict[str, WeightQuantiser] = field(default_factory=dict)  # by parameter
    inputs: dict[str, dict[str, Any]] = field(default_factory=dict)  # by layer: InputQuantiser's arguments, `offset`
    pruners: list[LayerPruner] = field(default_factory=list)

    @property
    def settled(self) -> int:
        """The first step at which all is in force."""
        offsets = [*(p.offset for p in self.pruners), *(settings["offset"] for settings in self.inputs.values())]
        return max([*offsets, *(quantiser.settled for quantiser in self.weights.values())], default=0)

    def bits(self) -> dict[str, int]:
        """Return the most bits that any layer's weights and activations have, for result.json."""
        weights = [quantiser.target_bits for quantiser in self.weights.values()]
        kinds = {"weight_bits": weights, "activation_bits": [settings["bits"] for settings in self.inputs.values()]}
        return {key: max(bits) for key, bits in kinds.items() if bits}


def plan_compression(rules: Sequence[TechniqueRule], model: Model) -> Plan:
    """Match a config's rules to the model's layers."""
    made, seen, norms, uneven = Plan(), set(), following_norms(model), []
    for rule in rules:
        for name, related in matches(rule, model.net):
            if (rule.technique, name) in seen:
                raise UserError(f"{rule.technique} matches {name} twice; make its patterns exclude each other")
            seen.add((rule.technique, name))
            weights = {
                qualified(name, key): weight for key, weight in own_weights(model.net.get_submodule(name)).items()
            }
            if rule.technique in KINDS and name in getattr(model, "heads", ()):
                log(f"{rule.technique} leaves {name} whole, since its outputs are the classes")
            elif rule.technique in PRUNING:
                group = _group(name, related, model, norms.get(name)) if rule.technique in KINDS else None
                for key, weight in weights.items():
                    scores = weight.new_zeros(group.size if group else weight.numel())
                    made.pruners.append(LayerPruner(key, **rule.settings, group=group, scores=scores))
            elif rule.technique == "activation_quantization":
                made.inputs[name] = rule.settings
            else:
                for key, weight in weights.items():
                    groups = math.gcd(rule.settings["groups"], weight.numel())
                    uneven += [f"{name} has {groups}"] if groups != rule.settings["groups"] else []
                    made.weights[key] = replace(WeightQuantiser(**rule.settings), groups=groups)
    if uneven:
        log(f"quantize_groups does not divide every weight, so {format_list(uneven)}")
    return made
