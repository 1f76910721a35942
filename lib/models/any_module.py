"""Any nn.Module with example inputs, as a Model that can be pruned, profiled and exported."""

import inspect
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

import torch
from torch import nn

from ..layers import carried_edits
from ..utils import UserError, batch_length, map_tensors, tensors_in
from .base import Card, Model

LABEL_KEYS = ("label", "labels")
SWITCH_TYPES = (bool, int, float, str, type(None))  # a DataLoader never makes these of a batch's labels


class AnyModule(Model):
    """Its batches are the tensors among the network's inputs: one, or a tuple. It returns the outputs' tensors.

    `inputs` is a tensor, a tuple of arguments, or a dict of keyword arguments. Whatever in it is no tensor is given to
    the network in every pass.
    """

    def __init__(self, net: nn.Module, inputs: Any, name: str | None = None) -> None:
        super().__init__(net, Card(name or type(net).__name__, [], 0, [0.0], [1.0], edits=carried_edits(net)))
        self.to(next(net.parameters(), self.mean).device)
        self.template = map_tensors(lambda tensor: tensor[:0] if tensor.ndim else tensor, self._arguments(inputs))
        self.first_batch = self.batch_of(inputs)

    def _arguments(self, inputs: Any) -> Any:
        """The inputs without a DataLoader's labels. A tuple's tensors fill only the required parameters."""
        parameters = inspect.signature(self.net.forward).parameters.values()
        named = [own for own in parameters if own.kind not in (own.VAR_POSITIONAL, own.VAR_KEYWORD)]
        required = [own.name for own in named if own.default is own.empty]
        if isinstance(inputs, Mapping):
            return {key: value for key, value in inputs.items() if key in required or key not in LABEL_KEYS}
        if not isinstance(inputs, list | tuple):
            return (inputs,)
        takes_any_number = not named and any(own.kind is own.VAR_POSITIONAL for own in parameters)
        count = len(inputs) if takes_any_number else max(1, len(required))
        switches = takewhile(lambda value: isinstance(value, SWITCH_TYPES), inputs[count : len(named)])
        return (*inputs[:count], *switches)

    def batch_of(self, inputs: Any) -> Any:
        """Return the network's inputs as a batch of this model, on its device."""
        tensors = tuple(
            tensor.detach().to(self.mean.device, copy=True) for tensor in tensors_in(self._arguments(inputs))
        )
        if not tensors or len(tensors) != len(tensors_in(self.template)):
            raise UserError("each batch must be a tensor, or a tuple or dict with as many tensors as the first has")
        return tensors[0] if len(tensors) == 1 else tensors

    def sized(self, images: Any) -> Any:
        return images

    def forward(self, batch: Any, raw: bool = True) -> Any:
        given = iter(tensors_in(batch))
        inputs = map_tensors(lambda _: next(given), self.template)
        outputs = tensors_in(self.net(**inputs) if isinstance(inputs, dict) else self.net(*inputs))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def example(self, batch_size: int = 1, size: int | None = None) -> Any:
        """Return so many of the first batch's examples, if it consists of examples."""
        length = batch_length(self.first_batch)
        if any(tensor.shape[:1] != (length,) for tensor in tensors_in(self.first_batch)):
            return self.first_batch
        return map_tensors(lambda tensor: tensor[torch.arange(batch_size) % length], self.first_batch)

    def random_example(self, batch_size: int) -> Any:
        return self.example(batch_size)

    def check_output(self, raw: Any) -> None:
        if not any(tensor.is_floating_point() for tensor in tensors_in(raw)):
            raise UserError(f"{self.card.name} must return floating-point tensors, alone or in tuples, lists or dicts")
