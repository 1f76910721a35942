"""Any nn.Module with example inputs, as a Model that can be pruned, searched, profiled and exported."""

import copy
import inspect
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from ..layers import BatchNorm, Rescale, Selections, carried_edits, evaluating, paired_rows
from ..utils import Edits, UserError, batch_length, map_tensors, rebatch, tensors_in
from .base import Card, Model

LABEL_KEYS = ("label", "labels")
SWITCH_TYPES = (bool, int, float, str, type(None))  # a DataLoader never makes these of a batch's labels
FIRST_BATCH = 4  # examples
MOST_JOINS, FEWEST_VALUES = 3, 32  # in an output, and of each of its channels: otherwise they may be chance


def signature_of(net: nn.Module) -> inspect.Signature:
    """Return the signature of the network's own `forward`, without `self`."""
    return inspect.signature(type(net).forward.__get__(net))


def arguments_of(net: nn.Module, inputs: object) -> object:
    """Return a loader's item without its labels, as a tuple or a dict. A tuple fills only the required parameters."""
    parameters = signature_of(net).parameters.values()
    named = [
        parameter for parameter in parameters if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    required = [parameter.name for parameter in named if parameter.default is parameter.empty]
    if isinstance(inputs, Mapping):
        takes_any_key = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        keys = [key for key in inputs if key in required or key not in LABEL_KEYS]
        known = {key: inputs[key] for key in keys if takes_any_key or key in [parameter.name for parameter in named]}
        if tensors_in(known) and {*required} <= known.keys():
            return known
        inputs = [inputs[key] for key in keys if tensors_in(inputs[key])]
    if not isinstance(inputs, list | tuple):
        return (inputs,)
    takes_any_number = not named and any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
    count = len(inputs) if takes_any_number else max(1, len(required))
    switches = takewhile(lambda value: isinstance(value, SWITCH_TYPES), inputs[count : len(named)])
    return (*inputs[:count], *switches)


class AnyModule(Model):
    """Its batches are the tensors among the network's inputs: one, or a tuple. It returns the outputs' tensors.

    `inputs` is a tensor, a tuple of arguments, or a dict of keyword arguments. Whatever in it is no tensor is given to
    the network in every pass. A network that `takes_list` is given the first tensor as a list of its examples.
    """

    def __init__(self, net: nn.Module, inputs: object, name: str | None = None, takes_list: bool = False) -> None:
        super().__init__(net, Card(name or type(net).__name__, [], 0, [0.0], [1.0], edits=carried_edits(net)))
        self.to(next(net.parameters(), self.mean).device)
        self.template = map_tensors(lambda tensor: tensor[:0] if tensor.ndim else tensor, arguments_of(net, inputs))
        self.first_batch, self.takes_list = self.batch_of(inputs), takes_list
        self.output_template: Any = None  # the network's own output for one example
        self.other_shapes: list[Any] = []  # an example of each shape that is unlike the first batch's
        self.joins: dict[int, tuple[int, list[int]]] = {}  # by output: an axis, and where its quantities meet
        self.rescale: Rescale | None = None
        self._files: list[Model] = []  # one that runs in the network's place, and is no child

    def _apply(self, fn: object, recurse: bool = True) -> "AnyModule":
        """Its examples are no buffers, and must still follow it to another device."""
        super()._apply(fn, recurse)
        if "first_batch" in vars(self):
            examples = self.first_batch, self.other_shapes
            self.first_batch, self.other_shapes = map_tensors(lambda x: x.to(self.mean.device), examples)
        return self

    def batch_of(self, inputs: object) -> Any:
        """Return the network's inputs as a batch of this model, on its device and in float32."""
        arguments = arguments_of(self.net, inputs)
        if isinstance(arguments, dict) and isinstance(self.template, dict):
            arguments = [arguments.get(key) for key in self.template]
        tensors = tuple(
            x.detach().to(self.mean.device, torch.float32 if x.is_floating_point() else x.dtype, copy=True)
            for x in tensors_in(arguments)
        )
        if not tensors or len(tensors) != len(tensors_in(self.template)):
            raise UserError("each batch must be a tensor, or a tuple or dict with as many tensors as the first has")
        return tensors[0] if len(tensors) == 1 else tensors

    @torch.no_grad()
    def get_to_know(self, batches: Sequence[object], most_shapes: int = 8) -> None:
        """Learn from real batches which shapes the inputs have, and what kind of outputs the network gives."""
        by_shape = {_shapes(batch): batch for batch in reversed(batches)}
        usual = Counter(_shapes(batch) for batch in batches for _ in range(batch_length(batch))).most_common(1)[0][0]
        self.first_batch = next(rebatch([batch for batch in batches if _shapes(batch) == usual], FIRST_BATCH))
        others = [next(rebatch([batch], 1)) for shapes, batch in sorted(by_shape.items()) if shapes != usual]
        self.other_shapes = others[:: max(1, len(others) // most_shapes)]
        pictures = tensors_in(self.first_batch)[0]
        if pictures.ndim == 4 and pictures.is_floating_point():
            self.card = replace(self.card, image_size=min(pictures.shape[2:]))
        selections = Selections()
        with evaluating(self), selections.recording():
            outputs = [self.call(self.example(count)) for count in (1, 2)]
        self.selects, self.output_template = selections.has_selected, outputs[0]
        self.returns_list = [isinstance(output, list | tuple) and len(output) for output in outputs] == [1, 2]
        if not self.returns_list:
            self.joins = {place: join for place, x in enumerate(tensors_in(outputs[1])) if (join := _join_in(x))}

    def resized(self, size: int, multiple: int) -> "AnyModule":
        """Return the model that shrinks its pictures' shorter side to this size. It shares the network."""
        model = copy.copy(self)
        model.rescale, model.rescales = Rescale(size, multiple), True
        model.card = replace(self.card, image_size=size)
        model.record(rescale={"": model.rescale._asdict()})
        return model

    def with_network(self, net: nn.Module, edits: Edits) -> "AnyModule":
        """Return the model of another network, which has these edits and takes the same inputs."""
        model = copy.deepcopy(self, {id(self.net): net})
        model.card = replace(self.card, name=type(net).__name__, edits=edits)
        return model

    def through(self, file: Model) -> "AnyModule":
        model = copy.copy(self)
        model._files = [] if file is self else [file]
        return model

    def sized(self, images: object) -> Any:
        return self.rescale(images) if self.rescale else images

    def raw_of(self, outputs: object, images: Any) -> Any:
        if not self.rescale:
            return outputs
        return self.rescale.undone(outputs, images)

    def call(self, batch: object) -> Any:
        """Return the network's own output for a batch."""
        tensors: list[Any] = tensors_in(batch)
        given = iter([list(tensors[0].unbind()), *tensors[1:]] if self.takes_list else tensors)
        inputs = map_tensors(lambda _: next(given), self.template)
        return self.net(**inputs) if isinstance(inputs, dict) else self.net(*inputs)

    def forward(self, batch: object, raw: bool = True) -> Any:
        outputs = tensors_in((self._files[0] if self._files else self.call)(self.sized(batch)))
        return self.raw_of(outputs[0] if len(outputs) == 1 else tuple(outputs), batch)

    def train(self, mode: bool = True) -> "AnyModule":
        """Only BatchNorm trains as such. In training mode a network may need targets, or give other outputs."""
        super().train(False)
        self.training = mode
        for norm in (module for module in self.modules() if isinstance(module, BatchNorm)):
            norm.train(mode)
        return self

    def example(self, batch_size: int = 1, size: int | None = None) -> Any:
        """Return so many of the first batch's examples, if it consists of examples."""
        length = batch_length(self.first_batch)
        if any(tensor.shape[:1] != (length,) for tensor in tensors_in(self.first_batch)):
            return self.sized(self.first_batch)
        return self.sized(map_tensors(lambda tensor: tensor[torch.arange(batch_size) % length], self.first_batch))

    def shapes(self) -> list[Any]:
        """Return the `other_shapes` at the model's own size."""
        return [*map(self.sized, self.other_shapes)]

    def random_example(self, batch_size: int) -> Any:
        return self.example(batch_size)

    def check_output(self, raw: object) -> None:
        if not any(tensor.is_floating_point() for tensor in tensors_in(raw)):
            raise UserError(f"{self.card.name} must return floating-point tensors, alone or in tuples, lists or dicts")

    def quantities(self, raw: object) -> list[Tensor]:
        """A detector often joins boxes and probabilities in one tensor, in which the boxes alone would count."""
        found: list[Tensor] = []
        for place, output in enumerate(tensors_in(raw)):
            axis, cuts = self.joins.get(place, (0, []))
            found += output.tensor_split(cuts, axis) if cuts else [output]
        return found

    def paired(self, raw: object, wanted: object) -> Any:
        """If it selects, each example's tensors are a table of detections, whose rows have no fixed order."""
        ours, theirs = tensors_in(raw), tensors_in(wanted)
        if not self.selects or len(ours) != len(theirs):
            return raw
        if self.returns_list:
            width = len(tensors_in(self.output_template))
            for first in range(0, len(ours), width):
                table = slice(first, first + width)
                if all(len({x.shape[:1] for x in side[table]} - {()}) == 1 for side in (ours, theirs)):
                    ours[table] = paired_rows(ours[table], theirs[table])
        elif theirs[0].ndim == 3:
            places = [place for place, x in enumerate(theirs) if x.shape[:2] == theirs[0].shape[:2]]
            tables = zip(
                *(zip(*(side[place] for place in places), strict=True) for side in (ours, theirs)), strict=True
            )
            for place, rows in zip(places, zip(*(paired_rows(*pair) for pair in tables), strict=True), strict=True):
                ours[place] = torch.stack(rows)
        return ours


def _shapes(batch: object) -> tuple[torch.Size, ...]:
    return tuple(tensor.shape[1:] for tensor in tensors_in(batch))


def _join_in(output: Tensor) -> tuple[int, list[int]] | None:
    """The axis of a map or a table along which probabilities alternate with other numbers, and where they do."""
    for axis in (1, -1) if output.ndim > 2 and output.is_floating_point() and output.numel() else ():
        rows = output.movedim(axis, 0).flatten(1)
        is_probability = (rows.amin(1) >= 0) & (rows.amax(1) <= 1) & (rows.median(1).values > 0)
        cuts = (is_probability.diff().nonzero()[:, 0] + 1).tolist()
        if 0 < len(cuts) <= MOST_JOINS and rows.shape[1] >= FEWEST_VALUES:
            return axis, cuts
    return None
