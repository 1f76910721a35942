"""One walk over the operations of a forward pass, which finds tied channels, residual sums and residual blocks.

Its time and memory are those of the pass. It may misread an operation that it does not know, so whatever it finds must
also pass a trial surgery.
"""

import math
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...layers import (
    ARGUMENTS,
    BatchNorm,
    channels_as_columns,
    evaluating,
    groups_of,
    is_inside,
    kind_of,
    mixes_channels,
    opened_attention,
    own_weights,
    shape_of,
    weights_of,
)
from ...utils import tensors_in
from .channel_ties import ATTENTION, MIXES, MOVES, ChannelTies, Labels, einsum_letters, varying_axes

SUMS = ("add", "add_", "__add__", "__iadd__", "__radd__")
UNCHANGED = ("contiguous", "clone", "to", "float", "type_as", "dropout", "dropout2d", "stochastic_depth")
NORMS = ("layer_norm", "rms_norm")
MAX_LABELLED = 2**20  # a larger parameter's entries get no labels of their own, so what it meets stays whole


@dataclass(eq=False)
class _Value:
    """What is known of a tensor, until an operation in place changes it."""

    tensor: Tensor
    labels: Labels = None
    live: bool = False  # whether it depends on the network's input, or a layer has made it
    terms: frozenset["_Value"] = frozenset()  # the values that it would equal if the branches added to them were zero
    maker: "_Made | None" = None  # the last layer that mixed channels, if only one has led here
    branch: tuple[str, Tensor, Tensor] | None = None  # of a residual sum: its layer, with a scale and a shift
    readers: list[tuple[int, str]] = field(default_factory=list)  # the modules that took it as input, and when


@dataclass(frozen=True)
class _Made:
    layer: str
    time: int
    output: Tensor  # [position, channel]


@dataclass(frozen=True)
class Residual:
    """A layer's output, times a `scale` for each channel, is added to the input of the module `shortcut`."""

    shortcut: str
    axis: int  # of that input's channels
    scale: Tensor


class Walk(TorchFunctionMode):
    """Follows the passes that `run` makes. Layers of the table count as one operation each."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net, self.ties = net, ChannelTies()
        self.sides: dict[tuple[str, str], Tensor] = {}  # by ("outputs" or "inputs", layer): a label for each channel
        self.tensors: dict[str, Tensor] = {}  # the labels of parameters and buffers outside such layers
        self.makers: dict[str, Tensor] = {}  # by module: the channels that it makes
        self.sizes: list[tuple[Tensor, str, set[int]]] = []  # channels that a module reshapes, with the sizes it gives
        self.attention: list[tuple[Labels, str, int]] = []  # products of activations: channels, module and MACs
        self.normalised: dict[str, Tensor] = {}  # by LayerNorm: the channels that it could normalise fewer of
        self.parts: dict[str, list[Tensor]] = defaultdict(list)  # by module: the channels of each part that it chunks
        self.blocks: dict[str, int] = {}  # residual blocks, each with the length of the tuple that it returns, or 0
        self.residuals: dict[str, Residual] = {}  # by layer
        self.rectified: dict[str, tuple[Tensor, Tensor]] = {}  # by layer: its scale and shift in the input of a ReLU
        self.norms: dict[str, str] = {}  # by layer: the BatchNorm that takes its output as it is
        self.calls: Counter[str] = Counter()  # of each module, in eval mode
        self._names = {id(tensor): name for name, tensor in (*net.named_buffers(), *net.named_parameters())}
        self._by_weight: dict[tuple[str, int], Tensor] = {}  # layers that share a weight share their channels
        self._values: dict[int, _Value] = {}
        self._running: list[tuple[str, _Value | None]] = []
        self._paused, self._time, self._in_training = 0, 0, False

    @torch.no_grad()
    def run(self, model: nn.Module, example: object, training_branches: bool = False) -> "Walk":
        """Follow a pass of the model, which holds the network."""
        self._values = {id(tensor): _Value(tensor, live=True) for tensor in tensors_in(example)}
        self._running, self._paused, self._in_training = [("", None)], 0, training_branches
        with ExitStack() as hooks, opened_attention(self.net), evaluating(model, training_branches):
            for name, module in self.net.named_modules():
                hooks.enter_context(
                    module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True, prepend=True)
                )
                hooks.enter_context(module.register_forward_hook(partial(self._leave, name)))
            # In training, a classifier drops its auxiliary outputs, so those of the network itself count too.
            hooks.enter_context(self.net.register_forward_hook(lambda _, __, outputs: self._keep_outputs(outputs)))
            with self:
                model(example, raw=True)
        self._values = {}
        return self

    def describe(self, module: str) -> str:
        """Write a module's name and type."""
        return f"{module or 'the network'} ({type(self.net.get_submodule(module)).__name__})"

    def _keep_outputs(self, outputs: object) -> None:
        self._paused, self.ties.cause = self._paused + 1, ""
        self.ties.fix(*(self._value(tensor).labels for tensor in tensors_in(outputs)))

    def _value(self, tensor: Tensor) -> _Value:
        if id(tensor) not in self._values:
            name = self._names.get(id(tensor))
            if name and name not in self.tensors and tensor.is_floating_point() and tensor.ndim:
                owner, _, attribute = name.rpartition(".")
                if attribute in own_weights(self.net.get_submodule(owner)):
                    self.tensors[name] = self.ties.new(len(tensor), *[1] * (tensor.ndim - 1))
                elif tensor.numel() <= MAX_LABELLED:
                    self.tensors[name] = self.ties.new(*tensor.shape)
            self._values[id(tensor)] = _Value(tensor, self.tensors.get(name or ""))
        return self._values[id(tensor)]

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: object) -> None:
        if self._paused:
            self._paused += 1
            return
        self._paused, self._time = 1, self._time + 1
        self.calls[name] += not self._in_training
        value = next((self._value(tensor) for tensor in tensors_in((args, kwargs))), None)
        if value and args and args[0] is value.tensor:
            value.readers.append((self._time, name))
        self._running.append((name, value))
        self._paused = int(bool(kind_of(module).outputs))

    def _leave(self, name: str, module: nn.Module, _: object, output: Any) -> None:
        if self._paused > 1:
            self._paused -= 1
            return
        is_layer, self._paused = self._paused, 1
        source, first = self._running.pop()[1], next(iter(tensors_in(output)), None)
        if is_layer and source and first is not None:
            self._layer(name, module, source, first)
        elif source and first is not None and name and not self._in_training:
            alone = output is first or (
                isinstance(output, tuple) and output[0] is first and len(tensors_in(output)) == 1
            )
            is_innermost = not any(is_inside(block, name) for block in self.blocks)
            if (
                alone
                and source.tensor.shape == first.shape
                and source.live
                and source in self._value(first).terms
                and is_innermost
                and weights_of(module)
            ):
                self.blocks[name] = 0 if output is first else len(output)
        self._paused = 0

    def _side(self, side: str, name: str, layer: nn.Module, size: int) -> Tensor:
        key = side, id(next(layer.parameters(), layer))
        if key not in self._by_weight:
            self._by_weight[key] = self.ties.new(size)
        return self.sides.setdefault((side, name), self._by_weight[key])

    def _layer(self, name: str, layer: nn.Module, source: _Value, output: Tensor) -> None:
        axis, self.ties.cause = kind_of(layer).channel_axis, f"{self.describe(name)} mixes them"
        read, made = (
            self.ties.along(source.tensor, source.labels, axis),
            self._side("outputs", name, layer, shape_of(layer)[0]),
        )
        maker = source.maker
        if output.shape[axis] != len(made) or (mixes_channels(layer) and len(read) != shape_of(layer)[1]):
            self.ties.fix(read, made)  # a subclass with other axes
            self._values[id(output)] = _Value(output, live=True)
            return
        if mixes_channels(layer):
            self.ties.tie(read, self._side("inputs", name, layer, len(read)))
            self.makers[name], maker = made, _Made(name, self._time, channels_as_columns(output, axis).clone())
        else:
            groups = groups_of(layer)
            self.ties.tie(self.ties.mix(read.reshape(groups, -1), [1]), made.view(groups, -1))
        is_as_made = source.maker and isinstance(layer, BatchNorm) and layer.running_mean is not None
        if is_as_made and source.maker and torch.equal(source.maker.output, channels_as_columns(source.tensor, axis)):
            self.norms[source.maker.layer] = name
        shape = [-1 if other == axis % output.ndim else 1 for other in range(output.ndim)]
        self._values[id(output)] = _Value(output, made.view(shape), source.live or maker is not None, maker=maker)

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        if self._paused:
            return function(*args, **kwargs)
        name, operands = getattr(function, "__name__", ""), [self._value(x) for x in tensors_in((args, kwargs))]
        shapes = [operand.tensor.shape for operand in operands]
        self._paused = 1
        try:
            if name in ("relu", "relu_") and not self._in_training:  # now, since it may work in place
                self._note_rectified(operands[0])
            output = function(*args, **kwargs)
        finally:
            self._paused = 0
        outputs, module = tensors_in(output), self._running[-1][0]
        self.ties.cause = f"`{name.strip('_')}` in {self.describe(module)} needs them all"
        if name == "__setitem__":
            self.ties.fix(*(operand.labels for operand in operands))
            self._values[id(args[0])] = _Value(args[0], live=any(operand.live for operand in operands))
        elif function is F.linear and self._uncalled_layer(operands, output):
            pass
        elif name in UNCHANGED and outputs and operands and shapes[0] == outputs[0].shape:
            self._values[id(output)] = operands[0] if output is operands[0].tensor else self._copy(operands[0], output)
        elif outputs and operands and not name.startswith("new_"):
            self._operation(function, args, kwargs, operands, outputs)
        return output

    def _copy(self, value: _Value, tensor: Tensor) -> _Value:
        return _Value(
            tensor, value.labels, value.live, value.terms | {value} if value.terms else value.terms, value.maker
        )

    def _uncalled_layer(self, operands: list[_Value], output: Tensor) -> bool:
        """As in `F.linear(x, self.proj.weight, self.proj.bias)`."""
        owner, _, attribute = self._names.get(id(operands[1].tensor), "").rpartition(".")
        layer = self.net.get_submodule(owner)
        if attribute != "weight" or not isinstance(layer, nn.Linear):
            return False
        self._layer(owner, layer, operands[0], output)
        for bias in operands[2:]:
            if bias.tensor is not layer.bias and bias.labels is not None:
                self.ties.tie(self.makers[owner], bias.labels)
        return True

    def _operation(
        self, function: object, args: object, kwargs: object, operands: list[_Value], outputs: list[Tensor]
    ) -> None:
        name, live = getattr(function, "__name__", ""), [operand for operand in operands if operand.live]
        labels = self._labels(function, args, kwargs, operands, outputs)
        if labels is None:
            self.ties.fix(*(operand.labels for operand in operands))
        terms, branch = frozenset[_Value](), None
        if name in SUMS and len(live) == 2 and live[0].tensor.shape == live[1].tensor.shape:
            terms = frozenset({*live, *live[0].terms, *live[1].terms})
            found = (self._note_residual(a, b, outputs[0]) for a, b in (live, live[::-1]) if not self._in_training)
            branch = next(filter(None, found), None)
        elif name in ("view", "reshape") and operands[0].terms:
            terms = operands[0].terms | {operands[0]}
        elif name in ("relu", "relu_"):
            terms = frozenset(term for term in operands[0].terms if term.tensor.min() >= 0)
        for tensor, tensor_labels in zip(outputs, labels or [None] * len(outputs), strict=True):
            self._values[id(tensor)] = _Value(
                tensor, tensor_labels, bool(live), terms, live[0].maker if len(live) == 1 else None, branch
            )

    def _labels(
        self, function: object, args: Any, kwargs: Any, operands: list[_Value], outputs: list[Tensor]
    ) -> list[Labels] | None:
        """The labels of each output, or None for an operation that netcarve cannot follow."""
        name, ties, module = getattr(function, "__name__", ""), self.ties, self._running[-1][0]
        output, pairs = outputs[0], [(operand.tensor, operand.labels) for operand in operands]
        if name in ATTENTION and all(operand.live and operand.tensor.ndim > 1 for operand in operands[:2]):
            labels, width = ties.attended(pairs), operands[0].tensor.shape[-1]
            macs = output.numel() * width
            if name == ATTENTION[-1]:
                macs = output[..., 0].numel() * operands[1].tensor.shape[-2] * (width + output.shape[-1])
            self.attention.append((labels, module, 0 if self._in_training else macs))
            return [labels]
        if all(labels is None for _, labels in pairs):
            return [None] * len(outputs)
        if name == "einsum" and isinstance(args[0], str) and (letters := einsum_letters(args[0], len(pairs))):
            labels = ties.contracted(*letters, pairs)
            if len(operands) == 2 and all(operand.live for operand in operands):
                sizes = dict(zip("".join(letters[0]), [*pairs[0][0].shape, *pairs[1][0].shape], strict=True))
                self.attention.append((labels, module, 0 if self._in_training else math.prod(sizes.values())))
            return [labels]
        if function is F.layer_norm and self._may_narrow(module, operands):
            self.normalised[module] = channels = ties.along(*pairs[0], -1)
            for scale in pairs[1:]:
                ties.tie(channels, ties.along(*scale, 0))
            return [pairs[0][1]]
        if function is F.linear and pairs[1][1] is not None and pairs[1][0].ndim == 2:
            ties.fix(pairs[0][1])
            rows = ties.along(*pairs[1], 0)
            self.makers[module] = torch.cat([self.makers.get(module, rows[:0]), rows]).unique()
            return [ties.combined(rows.reshape(*[1] * (output.ndim - 1), -1), pairs[2:])]
        if MOVES.fullmatch(name) and args:
            input_labels = [labels for _, labels in pairs[: len(tensors_in(args[0]))]]
            if input_labels and input_labels[0] is not None:
                self.sizes.append((input_labels[0], module, _whole_numbers((args[1:], kwargs))))
                if (
                    name in ("__getitem__", "narrow", "split", "channel_shuffle")
                    and len(varying_axes(input_labels[0])) == 1
                ):
                    ties.blame(input_labels[0])
            moved = ties.moved(function, args, kwargs, input_labels)
            if name == "chunk" and moved[0] is not None:
                self.parts[module].append(moved[0].flatten())
            return moved
        if pairs[0][1] is not None and (name in NORMS or (name in MIXES and len(operands) == 1)):
            return [ties.mixed(name, args, kwargs, pairs[0][1], output)] * len(outputs)
        live = [operand for operand in operands if operand.live] or operands
        main = max(live, key=lambda operand: -1 if operand.labels is None else operand.labels.numel())
        is_product = (
            function in ARGUMENTS or "matmul" in name or name in ("einsum", "mm", "addmm", "bmm", "grid_sample")
        )
        if main.labels is None or is_product or len(outputs) > 1 or max(x.ndim for x, _ in pairs) != output.ndim:
            return None
        labels = main.labels[(None,) * (output.ndim - main.labels.ndim)]
        labels = ties.mix(labels, [axis for axis in varying_axes(labels) if labels.shape[axis] != output.shape[axis]])
        others = [(operand.tensor, operand.labels) for operand in operands if operand is not main]
        if any(
            size not in (1, full)
            for x, _ in others
            for size, full in zip(x.shape[::-1], output.shape[::-1], strict=False)
        ):
            return None
        return [ties.combined(labels, others)]

    def _may_narrow(self, module: str, operands: list[_Value]) -> bool:
        """Whether this is a LayerNorm with a weight, over the channels of its module's own input."""
        norm, (x, *scales) = self.net.get_submodule(module), operands
        if not isinstance(norm, nn.LayerNorm) or self._running[-1][1] != x or x.labels is None:
            return False
        are_vectors = scales and all(scale.labels is not None and scale.tensor.ndim == 1 for scale in scales)
        return bool(are_vectors) and varying_axes(x.labels) == [x.tensor.ndim - 1]

    def _note_residual(self, branch: _Value, shortcut: _Value, total: Tensor) -> tuple[str, Tensor, Tensor] | None:
        """If the branch is a layer's output, scaled and shifted channel by channel. Its tensor may now hold the sum."""
        added = total - shortcut.tensor if total is branch.tensor else branch.tensor
        made = branch.maker
        if not made or not (affine := _scale_and_shift(branch, added)):
            return None
        earlier = [name for time, name in shortcut.readers if time <= made.time]
        if not earlier:
            return None
        self.residuals[made.layer] = Residual(earlier[-1], *affine[:2])
        return made.layer, *affine[1:]

    def _note_rectified(self, value: _Value) -> None:
        if value.branch:
            self.rectified[value.branch[0]] = value.branch[1:]
        elif value.maker and (affine := _scale_and_shift(value, value.tensor)):
            self.rectified[value.maker.layer] = affine[1:]


def _scale_and_shift(value: _Value, tensor: Tensor) -> tuple[int, Tensor, Tensor] | None:
    """If the tensor is its maker's output, scaled and shifted channel by channel: its channel axis, and those two."""
    if not value.maker or value.labels is None or len(axes := varying_axes(value.labels)) != 1:
        return None
    made, ours = value.maker.output, channels_as_columns(tensor, axes[0])
    if ours.shape != made.shape:
        return None
    if torch.equal(ours, made):
        return axes[0], torch.ones_like(made[0]), torch.zeros_like(made[0])
    x, y = made - made.mean(0), ours - ours.mean(0)
    scale = (x * y).sum(0) / x.square().sum(0).clamp_min(1e-30)
    is_affine = len(x) > 2 and (y - scale * x).norm() < 1e-2 * y.norm()
    return (axes[0], scale, ours.mean(0) - scale * made.mean(0)) if is_affine else None


def _whole_numbers(nest: object) -> set[int]:
    parts = nest.values() if isinstance(nest, dict) else nest if isinstance(nest, list | tuple) else ()
    return {nest} if type(nest) is int else {number for part in parts for number in _whole_numbers(part)}
