"""Reading a user's inputs, in whatever form they come. A trial shows what an item is: a batch, a list or an example."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from ..data import narrowed_loader, sample_examples
from ..layers import carried_edits, fold_weights, input_spread, release_zeros
from ..models import AnyModule, refuse_random_outputs
from ..utils import Edits, UserError, first_line, is_hardware_error, leading, map_tensors, rebatch, tensors_in
from .networks import plain_copy, unfreeze

# The deviation of the inputs over that of the training inputs, or its inverse, from which they are refused.
MAX_STD_RATIO_UNIT_RANGE, MAX_STD_RATIO_ANY_RANGE = 1.6, 2.0
CHECKED_EXAMPLES = 64
MOST_BYTES = 2**31  # of the examples that are kept
REBATCH_SIZE = 8  # examples in a batch, where they came one at a time


def _as_batch(item: object) -> list[object]:
    return [item]


def _as_example(item: object) -> list[object]:
    parts = tuple(filter(tensors_in, item)) if isinstance(item, list | tuple) else item
    return [map_tensors(lambda tensor: tensor[None], parts)]


def _as_list(item: Any) -> list[object]:
    """A list of pictures, alone or as the first argument."""
    pictures = item[0] if isinstance(item[0], list | tuple) else item
    if isinstance(pictures, Tensor) or len({picture.ndim for picture in pictures}) != 1:
        raise TypeError("no list of pictures")
    return [picture[None] for picture in pictures]


class InputFormat(NamedTuple):
    """One way to understand the items of `batches`."""

    split: Callable[[Any], list[Any]]  # an item into batches of the network's inputs
    takes_list: bool = False  # whether the network wants each batch as a list


INPUT_FORMATS = (
    InputFormat(_as_batch),
    InputFormat(_as_list, takes_list=True),
    InputFormat(_as_list),
    InputFormat(_as_example),
)


def _items(batches: Any, count: int) -> Iterable[object]:
    """A tensor, a dict, or a pair of pictures and their labels, is one item."""
    if isinstance(batches, list | tuple) and all(isinstance(part, Tensor) for part in batches):
        is_pair = len(batches) == 2 and len({(part.ndim, part.dtype) for part in batches}) == 2
        return [batches] if is_pair else batches
    if not (hasattr(batches, "__iter__") or hasattr(batches, "__getitem__")):
        raise UserError(f"`batches` is a {type(batches).__name__}; give a list, a DataLoader or a Dataset")
    return [batches] if isinstance(batches, Tensor | Mapping) else narrowed_loader(batches, count)


def _working_copy(net: nn.Module) -> tuple[nn.Module, Edits]:
    """A copy in float32, and the edits that it has."""
    net = plain_copy(net).float()
    release_zeros(net)
    edits = carried_edits(net) | ({"folded_weights": True} if fold_weights(net) else {})
    unfreeze(net)
    return net, edits


@torch.no_grad()
def as_model(net: nn.Module, item: object, is_example: bool = False) -> tuple[AnyModule, InputFormat]:
    """Return a copy of the network as a Model, in float32 and in eval mode, and the first InputFormat that fits."""
    if not tensors_in(item):
        raise UserError(f"`batches` has a {type(item).__name__} with no tensor; give inputs as the network takes them")
    (net, edits), errors = _working_copy(net), []
    for input_format in reversed(INPUT_FORMATS) if is_example else INPUT_FORMATS:
        try:
            model = AnyModule(net, input_format.split(item)[0], takes_list=input_format.takes_list).eval()
            outputs = model(model.example(2))
        except Exception as error:  # a network's own code can fail in any way
            if is_hardware_error(error):
                raise
            errors.append(first_line(error))
            continue
        model.check_output(outputs)
        model.record(**edits)
        return model, input_format
    shapes = ", ".join(f"{list(x.shape)} of {str(x.dtype).removeprefix('torch.')}" for x in tensors_in(item)[:4])
    advice = "give batches as its forward takes them, with any labels last"
    raise UserError(f"the network fails on a batch of {shapes} ({errors[0]}); {advice}")


def _checked(batches: Iterable[object]) -> Iterator[object]:
    for batch in batches:
        if any((x.isnan() | x.isposinf()).any() for x in tensors_in(batch) if x.is_floating_point()):
            raise UserError("`batches` has an input that is NaN or infinite; leave it out, or mend its preprocessing")
        yield batch


def _refuse_other_normalisation(model: AnyModule, batches: list[Any]) -> None:
    """Pictures of low contrast also vary less. So less is enough for a refusal where all values lie in [-1, 1]."""
    std_ratio = input_spread(model, batches)
    values = [x for x in tensors_in(batches) if x.is_floating_point() and x.numel()]
    low, high = min((float(x.min()) for x in values), default=0), max((float(x.max()) for x in values), default=0)
    limit = MAX_STD_RATIO_UNIT_RANGE if low >= -1.001 and high <= 1.001 else MAX_STD_RATIO_ANY_RANGE
    if not 1 / limit < std_ratio < limit:
        raise UserError(
            f"the inputs, from {low:.3g} to {high:.3g}, vary {std_ratio:.2g} times as much as those that the network's "
            "first BatchNorm was trained on; normalise them as in training, or if they are, give check_inputs=False"
        )


def model_and_examples(
    net: nn.Module, batches: object, max_examples: int, check_inputs: bool = True
) -> tuple[AnyModule, list[Any]]:
    """Return the network `as_model`, and a sample of all the examples, in random order."""
    source = _items(batches, max_examples)
    stream = iter(source)
    first = next(stream, None)
    if first is None:
        raise UserError("`batches` is empty; give at least one batch of the network's inputs")
    model, input_format = as_model(net, first, is_example=isinstance(batches, Dataset))
    single_examples = (
        model.batch_of(inputs) for item in itertools.chain([first], stream) for inputs in input_format.split(item)
    )
    count = min(max_examples, MOST_BYTES // sum(x.nbytes for x in tensors_in(model.example())))
    examples = sample_examples(_checked(single_examples), max(1, count), is_stream=not isinstance(source, Sized))
    if input_format.split is not _as_batch:
        examples = list(rebatch(examples, REBATCH_SIZE))
    model.get_to_know(examples)
    refuse_random_outputs(model)
    if check_inputs:
        _refuse_other_normalisation(model, leading(examples, CHECKED_EXAMPLES))
    return model, examples


@torch.no_grad()
def as_second_model(model: AnyModule, net: nn.Module) -> AnyModule:
    """Return a copy of another network as a Model. It must take the model's inputs, and give outputs like its own."""
    net, edits = _working_copy(net)
    other = model.with_network(net.to(model.mean.device), edits).eval()
    try:
        ours, theirs = ([x.shape for x in tensors_in(network(model.example()))] for network in (other, model))
    except (RuntimeError, AssertionError, TypeError, ValueError) as error:
        raise UserError(f"the smaller network fails on the original's inputs ({first_line(error)})") from error
    if len(ours) != len(theirs) or (ours != theirs and not model.selects):
        shapes = (", ".join(str(list(shape)) for shape in side) for side in (ours, theirs))
        raise UserError("the two networks' outputs must have the same shapes, and they have {} and {}".format(*shapes))
    return other
