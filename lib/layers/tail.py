"""Cutting off a network's tail: it ends after one of its blocks, under a new linear head.

The last blocks of a pretrained network are the most particular to its own task (Yosinski et al. 2014; Zandigohar et al.
2021). The network keeps its own `forward` and its modules' names, and that pass is stopped at the block.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..utils import tensors_in
from .kinds import is_inside

TAIL_HEAD = "tail_head"  # the name of the new head among the network's modules
TAIL_HEAD_LAYER = f"{TAIL_HEAD}.fc"  # and of its linear layer
_PASS_LOCK = threading.RLock()  # a pass changes the classes of some modules, so two threads must take turns


class Tail(NamedTuple):
    """The part of a network that follows one of its blocks."""

    after: str  # the name of that block
    modules: Sequence[str]  # that have tensors, and are used only later
    channel_axis: int = 1  # of the block's output: 1, or -1 for tokens
    has_class_token: bool = False

    def holds(self, name: str) -> bool:
        """Return whether a module or a tensor of this name is in the tail."""
        return any(is_inside(name, module) for module in self.modules)

    def pooled(self, output: Tensor) -> Tensor:
        """Return one row for each picture: the mean over the positions of the block's output, and any class token."""
        if self.channel_axis == 1:
            return output.mean(tuple(range(2, output.ndim)))
        tokens = output.flatten(1, -2)
        # A few tokens of a vision transformer are far longer than the others, and would dominate the mean.
        tokens = F.layer_norm(tokens, (int(tokens.shape[2]),))
        return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1) if self.has_class_token else tokens.mean(1)


class TailHead(nn.Module):
    """Stands in the place of a tail."""

    def __init__(self, tail: Tail, features: int, outputs: int) -> None:
        super().__init__()
        self.tail, self.fc = tail, nn.Linear(features, outputs)

    def forward(self, output: Tensor) -> Tensor:
        return self.fc(self.tail.pooled(output))


class _BlockReachedError(Exception):
    """Ends the network's own pass. Its argument is the output of the last block that is kept."""


def _subclass(base: type, **methods: object) -> type:
    return type(base.__name__, (base,), {"__module__": base.__module__, **methods})


@cache
def _stopping(block_class: type[nn.Module]) -> type:
    def call(block: nn.Module, *args: object, **kwargs: object) -> NoReturn:
        raise _BlockReachedError(tensors_in(block_class.__call__(block, *args, **kwargs))[0])

    return _subclass(block_class, __call__=call)


@cache
def _called_directly(container_class: type) -> type:
    return _subclass(container_class, __call__=lambda container, *args, **kwargs: container.forward(*args, **kwargs))


@contextmanager
def _stopping_after(net: nn.Module, block: str) -> Iterator[None]:
    """While it is open, a pass raises a _BlockReachedError as soon as this block has run.

    A forward hook would be simpler. But the tracer of torch.export loses its place if an exception leaves a module's
    call, so the modules around the block are run without such a call.
    """
    path = block.split(".")
    modules = [net.get_submodule(".".join(path[:depth])) for depth in range(1, len(path) + 1)]
    classes: list[Any] = [type(module) for module in modules]
    try:
        for module, own_class in zip(modules, classes, strict=True):
            module.__class__ = _stopping(own_class) if module is modules[-1] else _called_directly(own_class)
        yield
    finally:
        for module, own_class in zip(modules, classes, strict=True):
            module.__class__ = own_class


@cache
def _ending_early(network_class: type[nn.Module]) -> type:
    """Return a subclass whose pass goes from the last block that is kept to the TailHead."""

    @wraps(network_class.forward)
    def forward(net: nn.Module, *args: object, **kwargs: object) -> Tensor:
        head = net.get_submodule(TAIL_HEAD)
        assert isinstance(head, TailHead)
        with _PASS_LOCK, _stopping_after(net, head.tail.after):
            try:
                network_class.forward(net, *args, **kwargs)
            except _BlockReachedError as reached:
                return head(*reached.args)
        raise RuntimeError(f"the block {head.tail.after} did not run")

    def reduce_for_pickle(net: nn.Module, _protocol: int) -> tuple[object, ...]:
        return _empty_cut_network, (network_class,), net.__getstate__()

    return _subclass(network_class, forward=forward, __reduce_ex__=reduce_for_pickle)


def _empty_cut_network(network_class: type[nn.Module]) -> nn.Module:
    """Pickle cannot find a class of `_ending_early` by its name, so it calls this."""
    return object.__new__(_ending_early(network_class))  # type: ignore[arg-type]


def tail_of(net: nn.Module) -> Tail | None:
    """Return the tail that has been cut off a network, if one has."""
    head = getattr(net, TAIL_HEAD, None)
    return head.tail if isinstance(head, TailHead) else None


def cut_tail(net: nn.Module, tail: Tail, features: int, outputs: int) -> None:
    """Replace a tail by a head with random weights, in place. A network that ends there already stays as it is."""
    earlier = tail_of(net)
    if earlier and earlier.after == tail.after:
        return
    device = next(net.parameters()).device
    for name in (tail.after, *tail.modules):
        net.get_submodule(name)  # it must be there
    for name in tail.modules:
        net.set_submodule(name, nn.Identity())
    net.add_module(TAIL_HEAD, TailHead(tail, features, outputs).to(device).train(net.training))
    if not earlier:
        net.__class__ = _ending_early(net.__class__)  # type: ignore[arg-type]
