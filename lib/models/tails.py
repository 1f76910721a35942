"""Finding the blocks after which a classifier may end, and making the model that ends there.

A block is a module through which everything passes that the logits know of the picture. Each cut must pass a trial.
"""

import copy
import itertools
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..layers import (
    TAIL_HEAD,
    Tail,
    apply_edits,
    edits_outside,
    evaluating,
    forward_hooks,
    is_inside,
    qualified,
    tail_of,
    weights_of,
)
from ..utils import is_hardware_error, tensors_in, true_float32
from .catalogue import HEAD_OPTIONS
from .classifier import Predictor, logits_of
from .counts import MacCounter

TRIED_BATCH = 3


class _Call(NamedTuple):
    """One call of a module."""

    first_input: Tensor | None
    output: Tensor
    node: object  # autograd's node of the output
    used_tensors: int  # how many of the network's tensors had been used when it ended


class _OrderOfUse(TorchFunctionMode):
    """Numbers the parameters and buffers of a network in the order of their first use."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.own = {id(tensor) for tensor in itertools.chain(net.parameters(), net.buffers())}
        self.places: dict[int, int] = {}  # by a tensor's id

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        for tensor in tensors_in((args, kwargs)):
            if id(tensor) in self.own:
                self.places.setdefault(id(tensor), len(self.places))
        return function(*args, **kwargs or {})

    def first_use(self, module: nn.Module) -> float:
        """Return the place of the first of a module's tensors to be used, or infinity."""
        tensors = itertools.chain(module.parameters(), module.buffers())
        return min((self.places.get(id(tensor), math.inf) for tensor in tensors), default=math.inf)


def _is_on_every_path(node: object, logits: Tensor, images: Tensor) -> bool:
    """Whether autograd's graph has no way from the images to the logits around this node."""
    waiting: list[Any] = [logits.grad_fn]
    seen = {None, node}
    while waiting:
        current = waiting.pop()
        if current is images.grad_fn:
            return False
        if current not in seen:
            seen.add(current)
            waiting += [earlier for earlier, _ in current.next_functions]
    return True


def _ends_in_plain_stack(net: nn.Module) -> list[str]:
    """A network such as VGG has no blocks, but one Sequential with most of its convolutions.

    Returns the last layer of each convolution there: usually its activation, or a pooling.
    """
    convolutions = sum(isinstance(module, nn.Conv2d) for module in net.modules())
    for stack_name, stack in net.named_modules():
        layers = [*stack.named_children()] if isinstance(stack, nn.Sequential) else []
        places = [place for place, (_, layer) in enumerate(layers) if isinstance(layer, nn.Conv2d)]
        if 2 * len(places) > convolutions:
            pairs = itertools.pairwise(layers[places[0] :])
            ends = (name for (name, _), (_, following) in pairs if isinstance(following, nn.Conv2d | nn.Flatten))
            return [qualified(stack_name, name) for name in ends]
    return []


@torch.enable_grad()
def _cut_points(model: Predictor, order: _OrderOfUse, layers: Sequence[str]) -> dict[str, _Call]:
    """The modules that run once, and whose map or tokens are on every path. They are in order.

    It tries the named `layers`, and each container of weights.
    """
    calls: dict[str, list[_Call]] = {}

    def note(name: str, _module: nn.Module, inputs: object, outputs: object) -> None:
        for output in tensors_in(outputs)[:1]:
            first_input = next(iter(tensors_in(inputs)), None)
            calls.setdefault(name, []).append(_Call(first_input, output, output.grad_fn, len(order.places)))

    images = model.normalise(model.random_example(TRIED_BATCH).requires_grad_())
    with ExitStack() as hooks, order:
        for name, module in model.net.named_modules():
            if name in layers or (name and next(module.children(), None) is not None and weights_of(module)):
                hooks.enter_context(module.register_forward_hook(partial(note, name)))
        logits = logits_of(model.net(images))
    return {
        name: call
        for name, (call, *later_calls) in calls.items()
        if not later_calls and call.output.ndim in (3, 4) and len(call.output) == TRIED_BATCH
        if _is_on_every_path(call.node, logits, images)
    }


def _outermost(names: Sequence[str]) -> list[str]:
    """Those of these modules that lie inside none of the others."""
    return [name for name in names if not any(other != name and is_inside(name, other) for other in names)]


def _blocks_among(net: nn.Module, cut_points: Sequence[str]) -> list[str]:
    """A stage has several of the innermost modules with more than one weight. A block has one of them, or none."""
    large = [name for name in cut_points if len(weights_of(net.get_submodule(name))) > 1]
    innermost = [name for name in large if not any(other != name and is_inside(other, name) for other in large)]
    small = [name for name in cut_points if sum(is_inside(other, name) for other in innermost) <= 1]
    return _outermost(small)


def _channel_axis(output: Tensor, aspect: float) -> int:
    """A map's height and width are the two neighbouring axes that are shaped most like the picture."""
    if output.ndim == 3:
        return -1
    first, second, third = output.shape[1:]
    return 1 if abs(math.log(third / second / aspect)) <= abs(math.log(second / first / aspect)) else -1


def _has_class_token(calls: Sequence[_Call]) -> bool:
    """Whether the tokens that enter some block begin with one that is the same for every picture."""
    streams = (call.first_input for call in calls if call.first_input is not None and call.first_input.ndim == 3)
    return any(len(tokens) == TRIED_BATCH and torch.allclose(tokens[0, 0], tokens[1, 0]) for tokens in streams)


def _later_modules(first_uses: Mapping[str, float], block: str, used_tensors: int) -> list[str]:
    """The outermost modules of which no tensor has been used when the block ends."""
    later: list[str] = []
    for name, first_use in first_uses.items():
        is_related = is_inside(block, name) or is_inside(name, block)
        if first_use >= used_tensors and not is_related and not any(is_inside(name, outer) for outer in later):
            later.append(name)
    return later


@torch.no_grad()
def _features(model: Predictor, tails: Sequence[Tail], images: Tensor) -> list[Tensor]:
    """What the head in the place of each tail would read, from one pass of the model."""
    blocks = {model.net.get_submodule(tail.after): tail for tail in tails}
    found: dict[str, Tensor] = {}

    def pool(block: nn.Module, _input: object, output: object) -> None:
        found[blocks[block].after] = blocks[block].pooled(tensors_in(output)[0])

    with forward_hooks(blocks, pool), evaluating(model):
        model(images)
    return [found[tail.after] for tail in tails]


def _cut_in_place(model: Predictor, tail: Tail, features: int) -> Predictor:
    card, earlier = model.card, tail_of(model.net)
    modules = _outermost([*(earlier.modules if earlier else ()), *tail.modules])
    edit = tail._replace(modules=[name for name in dict.fromkeys(modules) if name != TAIL_HEAD])._asdict()
    edits = edits_outside(card.edits, [*modules, TAIL_HEAD])
    edits["tail"] = {"": edit | {"features": features, "outputs": len(card.classes)}}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        apply_edits(model.net, {key: edits[key] for key in ("tail", "tokens") if key in edits})
    options = {key: value for key, value in card.options.items() if key not in HEAD_OPTIONS}
    model.card = replace(card, edits=edits, options=options, untrained_head=True)
    model.card = replace(model.card, one_output=False, probabilities=False, logit_layer=None)
    vars(model).pop("heads", None)
    return model


def without_tail(model: Predictor, tail: Tail) -> Predictor:
    """Return a copy of a model that has a new linear head in the place of this tail. The head is not trained yet."""
    (features,) = _features(model, [tail], model.example())
    return _cut_in_place(copy.deepcopy(model), tail, features.shape[1])


@torch.no_grad()
def _passes_trial(model: Predictor, tail: Tail, images: Tensor, wanted: Tensor) -> bool:
    """Whether the cut network's head reads the features that the whole network has there, and it runs in training."""
    shared_tensors = {id(tensor): tensor for tensor in itertools.chain(model.parameters(), model.buffers())}
    try:
        cut = _cut_in_place(copy.deepcopy(model, shared_tensors), tail, wanted.shape[1])
        with evaluating(cut, training_branches=True):
            cut.check_output(cut(images[:2]))
        return bool((cut.eval().features(images) - wanted).norm() <= 1e-3 * wanted.norm())
    except Exception as error:  # a network's own code can fail in any way
        if is_hardware_error(error):
            raise
        return False


@true_float32()
def find_tails(model: Predictor) -> list[Tail]:
    """Return the tails that may be cut off, from the longest to the shortest. Each holds more than the head."""
    order, stack_ends = _OrderOfUse(model.net), _ends_in_plain_stack(model.net)
    with evaluating(model):
        calls = _cut_points(model, order, stack_ends)
    ends = {*stack_ends, *_blocks_among(model.net, [name for name in calls if name not in stack_ends])}
    blocks, has_class_token = [name for name in calls if name in ends], _has_class_token([*calls.values()])
    modules = {name: module for name, module in model.net.named_modules() if name and module.state_dict()}
    first_uses = {name: order.first_use(module) for name, module in modules.items()}
    body = [name for name in weights_of(model.net) if not any(is_inside(name, head) for head in model.heads)]
    tails = []
    for block in blocks:
        output, later = calls[block].output, _later_modules(first_uses, block, calls[block].used_tensors)
        axis = _channel_axis(output, model.card.aspect)
        if any(is_inside(weight, name) for name in later for weight in body):
            tails.append(Tail(block, later, axis, has_class_token and output.ndim == 3))
    images = model.random_example(TRIED_BATCH)
    wanted = _features(model, tails, images)
    return [tail for tail, features in zip(tails, wanted, strict=True) if _passes_trial(model, tail, images, features)]


def costs_without(model: Predictor, tails: Sequence[Tail]) -> list[tuple[int, int]]:
    """Return, for the model without each of these tails, its MACs and the parameters of its new head."""
    blocks, macs = {model.net.get_submodule(tail.after): tail.after for tail in tails}, dict[str, int]()
    counter = MacCounter(model)
    noting = forward_hooks(blocks, lambda block, _, __: macs.update({blocks[block]: counter.macs}))
    with evaluating(model), counter.counting(), noting:
        model(model.example())
    widths, classes = [x.shape[1] for x in _features(model, tails, model.example())], len(model.card.classes)
    return [
        (macs[tail.after] + width * classes, (width + 1) * classes) for tail, width in zip(tails, widths, strict=True)
    ]
