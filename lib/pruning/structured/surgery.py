"""Removing channels, heads and blocks from a network, and checking that this changes nothing else."""

import copy
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...layers import (
    BatchNorm,
    Selections,
    apply_edits,
    edits_outside,
    evaluating,
    follow_weights,
    groups_of,
    kind_of,
    masks_of,
    mixes_channels,
    open_attention,
    qualified,
    shape_of,
    tensor_axes,
    tensor_named,
    without_quantisers,
)
from ...models import Model, set_layout
from ...utils import is_hardware_error, map_tensors, tensors_in, true_float32

Kept = Mapping[str, Tensor]  # for each group's name, which of its channels stay
MAX_DOUBLED = 40_000_000  # parameters up to which a network is checked in float64


@dataclass(frozen=True)
class ChannelGroup:
    """A removable part: channels that can only go together, an attention's heads, or one residual block.

    A table has a row for each channel or head, with its places in a layer: several for a head or after a flatten, and
    offset ones after a concatenation. A block has the name of its module, a size of 1, and no tables.
    """

    name: str
    size: int
    outputs: dict[str, Tensor]  # the layers that make the channels, and those that treat each by itself
    inputs: dict[str, Tensor]  # the layers that mix them
    kind: str = "channels"  # or heads, or blocks
    tensors: dict[str, tuple[int, Tensor]] = field(default_factory=dict)  # outside such layers: an axis and a table
    attributes: dict[str, dict[str, int]] = field(default_factory=dict)  # by module: what a channel adds to each
    attention_macs: int = 0  # of the products of activations that go with it
    returns: int = 0  # the length of the tuple that a block returns, if it does
    norms: Sequence[str] = ()  # the LayerNorms over these channels
    reshapes: Sequence[str] = ()  # the modules that reshape them to a width which no attribute holds

    def cuts(self, net: nn.Module, side: str | None = None) -> Iterator[tuple[str, int, Tensor]]:
        """Yield the name, axis and table of each tensor that has these channels, or only of its `inputs`."""
        for own_side in (side,) if side else ("outputs", "inputs"):
            for name, table in getattr(self, own_side).items():
                layer = net.get_submodule(name)
                for attribute, axis in tensor_axes(layer, own_side).items():
                    size, width = getattr(layer, attribute).shape[axis], shape_of(layer)[own_side == "inputs"]
                    if size != width:  # the weight of a grouped, transposed convolution counts its inputs
                        each = size // groups_of(layer)
                        starts = table[:, :: width // groups_of(layer)] * size // width
                        yield qualified(name, attribute), axis, (starts[:, :, None] + torch.arange(each)).flatten(1)
                    else:
                        yield qualified(name, attribute), axis, table
        yield from ((name, *place) for name, place in self.tensors.items() if not side)


def _narrowed(groups: Sequence[ChannelGroup], kept: Kept) -> list[ChannelGroup]:
    return [group for group in groups if group.name in kept and not kept[group.name].all()]


def surviving_entries(
    net: nn.Module, groups: Sequence[ChannelGroup], kept: Kept, side: str | None = None
) -> dict[tuple[str, int], Tensor]:
    """Return which entries stay, by the name and axis of each tensor that loses any."""
    masks: dict[tuple[str, int], Tensor] = {}
    for group in _narrowed(groups, kept):
        for name, axis, table in group.cuts(net, side):
            whole = torch.ones(tensor_named(net, name).shape[axis], dtype=torch.bool)
            masks.setdefault((name, axis), whole)[table[~kept[group.name].cpu()]] = False
    return masks


def _new_widths(net: nn.Module, groups: Sequence[ChannelGroup], kept: Kept) -> dict[str, dict[str, int]]:
    """The new values of the modules' attributes that count channels."""
    lost: dict[str, Counter[str]] = defaultdict(Counter)
    for group in _narrowed(groups, kept):
        gone = int((~kept[group.name]).sum())
        for name, table in group.inputs.items():
            lost[name][kind_of(net.get_submodule(name)).input_width] += gone * table.shape[1]
        for name, table in group.outputs.items():
            layer = net.get_submodule(name)
            kind, outputs = kind_of(layer), shape_of(layer)[0]
            for key in filter(
                None, (kind.output_width, *(() if mixes_channels(layer) else (kind.input_width, kind.groups)))
            ):
                lost[name][key] += gone * table.shape[1] * getattr(layer, key) // outputs
        for name, attributes in group.attributes.items():
            lost[name].update({key: gone * each for key, each in attributes.items()})
    return {
        name: {key: getattr(net.get_submodule(name), key) - n for key, n in lost_counts.items()}
        for name, lost_counts in lost.items()
    }


def _drop_blocks(model: Model, groups: Sequence[ChannelGroup], kept: Kept) -> None:
    blocks = {group.name: group.returns for group in _narrowed(groups, kept) if group.kind == "blocks"}
    if blocks:
        # A block that no longer runs still merges its tokens.
        tokens = {"tokens": model.card.edits["tokens"]} if "tokens" in model.card.edits else {}
        apply_edits(model.net, {"blocks": blocks} | tokens)
        kept_edits = edits_outside(model.card.edits, [*blocks]) | tokens
        model.record(**kept_edits | {"blocks": kept_edits.get("blocks", {}) | blocks})


def _norm_of_some(places: Tensor, norm: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    places = places.to(output.device)
    weight, bias = (None if values is None else values[places] for values in (norm.weight, norm.bias))
    return output.index_copy(-1, places, F.layer_norm(inputs[0][..., places], places.shape, weight, bias, norm.eps))


@torch.no_grad()
def mask_channels(model: Model, groups: Sequence[ChannelGroup], kept: Kept) -> Model:
    """Return a copy in which nothing reads the removed channels and heads, and the removed blocks do not run."""
    model = copy.deepcopy(model)
    for (name, axis), stays in surviving_entries(model.net, groups, kept, "inputs").items():
        weight = tensor_named(model.net, name)
        weight.index_fill_(axis, (~stays).nonzero()[:, 0].to(weight.device), 0)
    entries = surviving_entries(model.net, groups, kept)
    for norm in {norm for group in _narrowed(groups, kept) for norm in group.norms}:
        places = entries[qualified(norm, "weight"), 0].nonzero()[:, 0]
        model.net.get_submodule(norm).register_forward_hook(partial(_norm_of_some, places))
    _drop_blocks(model, groups, kept)
    return model


@torch.no_grad()
def pack_channels(model: Model, groups: Sequence[ChannelGroup], kept: Kept) -> Model:
    """Return a copy without the removed parts. `kept` has a boolean mask for each group's name."""
    model = copy.deepcopy(model)
    net, done = model.net, set()
    if any(group.kind == "heads" for group in _narrowed(groups, kept)) and open_attention(net):
        model.record(open_attention=True)
    entries, new_widths = surviving_entries(net, groups, kept), _new_widths(net, groups, kept)
    widths, shapes = (copy.deepcopy(model.card.edits.get(key, {})) for key in ("widths", "shapes"))
    masks = masks_of(net)
    for (name, axis), stays in entries.items():
        shapes.setdefault(name, {})[axis] = int(stays.sum())
        for tensor in (tensor_named(net, name), *([masks[name]] if name in masks else [])):
            if (id(tensor), axis) not in done:  # two layers may share it
                done.add((id(tensor), axis))
                tensor.data, tensor.grad = tensor.data.index_select(axis, stays.nonzero()[:, 0].to(tensor.device)), None
    for name, changed in new_widths.items():
        vars(net.get_submodule(name)).update(changed)
        widths[name] = widths.get(name, {}) | changed
    model.record(widths=widths, shapes=shapes)
    follow_weights(net)
    reshapes = {name: True for group in _narrowed(groups, kept) for name in group.reshapes}
    if reshapes:
        apply_edits(net, {"free_reshapes": reshapes})
        model.record(free_reshapes=model.card.edits.get("free_reshapes", {}) | reshapes)
    _drop_blocks(model, groups, kept)
    set_layout(model, model.channels_last)
    return model


class SurgeryCheck:
    """Checks that packing keeps the masked network's outputs, and that the result still runs in training.

    It runs on a copy in float64, with random scales and batch statistics: with its own, a network may pass too little
    through some block for a misalignment there to show.
    """

    @torch.no_grad()
    def __init__(self, model: Model) -> None:
        self.model, rng = without_quantisers(model).eval(), torch.Generator().manual_seed(0)
        for norm in (module for module in self.model.modules() if isinstance(module, BatchNorm)):
            norm.running_mean = norm.running_var = None  # in train mode, a SyncBatchNorm would wait for other ranks
        for tensor in self.model.parameters():
            if tensor.squeeze().ndim == 1:
                tensor.copy_(torch.rand(tensor.shape, generator=rng) * 0.5 + 0.25)
            elif not tensor.any():  # such as a head that starts at zero
                tensor.copy_(torch.randn(tensor.shape, generator=rng) * 0.02)
        self.example, self.tolerance = self.model.random_example(3), 1e-3
        if sum(tensor.numel() for tensor in self.model.parameters()) <= MAX_DOUBLED:
            doubled = map_tensors(lambda x: x.double() if x.is_floating_point() else x, self.example)
            if self._outputs(self.model.double(), doubled):
                self.example, self.tolerance = doubled, 1e-7
            else:  # a forward pass that insists on float32
                self.model.float()
        self.trains = bool(self._outputs(self.model, self.example, training_branches=True))

    @staticmethod
    def _outputs(model: Model, example: object, training_branches: bool = False) -> list[Tensor]:
        """None at all, if the pass fails."""
        try:
            with evaluating(model, training_branches):
                for norm in (module for module in model.modules() if isinstance(module, BatchNorm)):
                    norm.training = False
                return [x for x in tensors_in(model(example, raw=True)) if x.is_floating_point() and x.numel()]
        except Exception as error:  # a network's own code can fail in any way
            if is_hardware_error(error):
                raise
            return []

    @torch.no_grad()
    @true_float32()
    def __call__(self, groups: Sequence[ChannelGroup], kept: Kept) -> bool:
        packed, masked = pack_channels(self.model, groups, kept), mask_channels(self.model, groups, kept)
        selections = Selections(self.model.selects)
        with selections.recording():
            found = self._outputs(packed, self.example)
        if not found:
            return False
        with selections.repeating():
            wanted = self._outputs(masked, self.example)
        if [x.shape for x in found] != [x.shape for x in wanted] or (
            self.trains and not self._outputs(packed, self.example, True)
        ):
            return False
        return all((a - b).abs().max() <= self.tolerance * b.abs().max() for a, b in zip(found, wanted, strict=True))
