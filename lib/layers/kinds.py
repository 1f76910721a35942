"""The table of layers: each module type's weights, cost and channel axes. Counts, masks and surgery all read it."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

Layer = nn.Conv2d | nn.Linear  # the two that the activity reports know
BatchNorm = nn.modules.batchnorm._BatchNorm


@dataclass(frozen=True)
class LayerKind:
    """What netcarve knows of a module type. To add one: `LAYERS[MyLayer] = LayerKind(...)`.

    A layer with `outputs` can be narrowed. If it has `inputs` too, each of its outputs reads all input channels. If
    not, or if it has several groups, a channel or a group of channels passes through it on its own.
    """

    weights: str = ""  # a regular expression for the names of the parameters that multiply the input
    uses: Callable[[Any, Tensor, Any], int] | None = None  # MACs per weight, from the layer, its input and its output
    channel_axis: int = 1  # of its input and its output
    outputs: Mapping[str, int] = field(default_factory=dict)  # for each tensor, the axis that counts output channels
    inputs: Mapping[str, int] = field(default_factory=dict)  # the same for input channels
    output_width: str = ""  # the attribute that holds the number of output channels
    input_width: str = ""
    groups: str = ""  # the attribute that holds the number of groups


def _each_output(layer: Any, _: Tensor, output: Tensor) -> int:
    return output.numel() // len(layer.weight)


def _each_input(layer: Any, x: Tensor, _: Tensor) -> int:
    return x.numel() // len(layer.weight)


def _each_step(layer: Any, x: Any, _: object) -> int:
    return x.data.numel() // layer.input_size  # a PackedSequence has `data` too


_WIDTHS = ("out_channels", "in_channels", "groups")
_CONV = LayerKind("weight", _each_output, 1, {"weight": 0, "bias": 0}, {"weight": 1}, *_WIDTHS)
_TRANSPOSED = LayerKind("weight", _each_input, 1, {"weight": 1, "bias": 0}, {"weight": 0}, *_WIDTHS)
_NORM = LayerKind(
    outputs=dict.fromkeys(("weight", "bias", "running_mean", "running_var"), 0), output_width="num_features"
)

LAYERS: dict[type, LayerKind] = {
    nn.Linear: LayerKind(
        "weight", _each_output, -1, {"weight": 0, "bias": 0}, {"weight": 1}, "out_features", "in_features"
    ),
    **dict.fromkeys((nn.Conv1d, nn.Conv2d, nn.Conv3d), _CONV),
    **dict.fromkeys((nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d), _TRANSPOSED),
    **dict.fromkeys((BatchNorm, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d), _NORM),
    nn.GroupNorm: LayerKind(outputs={"weight": 0, "bias": 0}, output_width="num_channels", groups="num_groups"),
    nn.PReLU: LayerKind(outputs={"weight": 0}, output_width="num_parameters"),
    nn.MultiheadAttention: LayerKind(r"(in|q|k|v)_proj_weight"),
    **dict.fromkeys((nn.RNNBase, nn.RNNCellBase), LayerKind(r"weight_(ih|hh|hr).*", _each_step)),
}


def kind_of(module: nn.Module) -> LayerKind:
    """Return the table's entry for the module's type or its nearest base, or else an empty one."""
    if isinstance(module, nn.PReLU) and module.num_parameters == 1:  # one slope for any number of channels
        return LayerKind()
    return next((LAYERS[base] for base in type(module).__mro__ if base in LAYERS), LayerKind())


def own_weights(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return the module's own parameters that multiply its input."""
    pattern = kind_of(module).weights
    return {name: weight for name, weight in module.named_parameters(recurse=False) if re.fullmatch(pattern, name)}


def weights_of(net: nn.Module) -> dict[str, nn.Parameter]:
    """Return the weights of all layers in the table, by name. A shared one is listed once."""
    found = {id(weight) for module in net.modules() for weight in own_weights(module).values()}
    return {name: weight for name, weight in net.named_parameters() if id(weight) in found}


def groups_of(layer: nn.Module) -> int:
    """Return how many groups of channels pass through a layer apart from each other: 1 if it mixes them all."""
    kind = kind_of(layer)
    return getattr(layer, kind.groups) if kind.groups else 1 if kind.inputs else getattr(layer, kind.output_width)


def mixes_channels(layer: nn.Module) -> bool:
    """Return whether the layer makes new channels out of all those that it reads."""
    return bool(kind_of(layer).inputs) and groups_of(layer) == 1


def layers_of(net: nn.Module) -> dict[str, Layer]:
    """Return the Conv2d and linear layers, by name."""
    return {name: module for name, module in net.named_modules() if isinstance(module, Layer)}


def shape_of(layer: nn.Module) -> tuple[int, int]:
    """Return a layer's number of outputs, and of inputs to each output."""
    kind = kind_of(layer)
    return getattr(layer, kind.output_width), getattr(layer, kind.input_width) // groups_of(layer) if kind.inputs else 0


def tensor_axes(layer: nn.Module, side: str) -> dict[str, int]:
    """Return the layer's tensors that follow its `outputs` or its `inputs`, each with its axis."""
    kind = kind_of(layer)
    axes = getattr(kind, side) if mixes_channels(layer) or not kind.inputs else dict.fromkeys(kind.outputs, 0)
    return {name: axis for name, axis in axes.items() if getattr(layer, name, None) is not None}


def tensor_named(net: nn.Module, name: str) -> Tensor:
    """Return a parameter or a buffer."""
    owner, _, attribute = name.rpartition(".")
    return getattr(net.get_submodule(owner), attribute)


def qualified(owner: str, attribute: str) -> str:
    """Return the name of a module's tensor. The network itself has an empty name."""
    return f"{owner}.{attribute}" if owner else attribute


def is_inside(name: str, module: str) -> bool:
    """Return whether the name is the module's, or that of something in it."""
    return f"{name}.".startswith(f"{module}.")


@contextmanager
def evaluating(model: nn.Module, training_branches: bool = False) -> Iterator[None]:
    """Inside the block the model is in eval mode, and draws no numbers from the CPU's generator.

    With `training_branches` it runs what it would in training, such as an auxiliary head, but keeps its statistics.
    """
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        for module in modes if training_branches else ():
            module.training = not hasattr(module, "running_mean")
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextmanager
def forward_hooks(modules: Iterable[nn.Module], hook: Callable[[Any, Any, Tensor], object]) -> Iterator[None]:
    """Inside the block, each of the modules' forward passes calls `hook(module, input, output)`."""
    handles = [module.register_forward_hook(lambda m, x, y: hook(m, next(iter(x), None), y)) for module in modules]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


@torch.enable_grad()
def last_layers(model: nn.Module, batch: object) -> list[nn.Module]:
    """Return the trainable layers whose outputs no other layer reads, such as a detector's heads."""
    made: dict[Any, nn.Module] = {}  # by autograd's node of an output
    layers = [module for module in model.modules() if kind_of(module).inputs]
    layers = [layer for layer in layers if all(weight.requires_grad for weight in own_weights(layer).values())]
    with forward_hooks(layers, lambda layer, _, y: made.update({y.grad_fn: layer})), evaluating(model):
        model(batch, raw=True)
    made.pop(None, None)
    read, nodes = set[Any]([None]), [earlier for node in made for earlier, _ in node.next_functions]
    while nodes:
        node = nodes.pop()
        if node not in read:
            read.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
    inner = {layer for node, layer in made.items() if node in read}
    return [layer for layer in dict.fromkeys(made.values()) if layer not in inner]
