"""Tensors inside tuples, lists and dicts, and batches that are one tensor or a tuple of them."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def tensors_in(nest: object) -> list[Tensor]:
    """Return the tensors in any nest of tuples, lists, dicts and dataclasses, in order."""
    if isinstance(nest, Tensor):
        return [nest]
    if dataclasses.is_dataclass(nest) and not isinstance(nest, Mapping):
        nest = vars(nest)
    parts = nest.values() if isinstance(nest, Mapping) else nest if isinstance(nest, list | tuple) else ()
    return [tensor for part in parts for tensor in tensors_in(part)]


def map_tensors(function: Callable[[Tensor], object], nest: object) -> Any:
    """Return the same nest of tuples, lists and dicts, with `function` of each tensor."""
    if isinstance(nest, Tensor):
        return function(nest)
    if isinstance(nest, Mapping):
        return {key: map_tensors(function, part) for key, part in nest.items()}
    if isinstance(nest, list | tuple):
        parts = [map_tensors(function, part) for part in nest]
        return nest._make(parts) if hasattr(nest, "_make") else type(nest)(parts)
    return nest


def batch_length(batch: object) -> int:
    """Return the number of examples in a batch. One whose tensors have no common first side counts as one."""
    lengths = {len(tensor) if tensor.ndim else 0 for tensor in tensors_in(batch)}
    return max(1, lengths.pop()) if len(lengths) == 1 else 1


def examples_of(batch: object, rows: slice) -> Any:
    """Return some of a batch's examples, or all if it has only one."""
    return map_tensors(lambda tensor: tensor[rows], batch) if batch_length(batch) > 1 else batch


def alike_examples(batches: Sequence[object], size: int) -> Iterator[list[object]]:
    """Yield the batches' examples in lists of nearly equal length, at most `size`. Those in a list have one shape."""
    alike: dict[Any, list[Any]] = {}
    for number, batch in enumerate(batches):
        tensors, length = tensors_in(batch), batch_length(batch)
        joinable = all(tensor.shape[:1] == (length,) for tensor in tensors)
        each = (examples_of(batch, slice(row, row + 1)) for row in range(length))
        alike.setdefault(tuple(tensor.shape[1:] for tensor in tensors) if joinable else number, []).extend(each)
    for examples in alike.values():
        parts = -(-len(examples) // size)
        for part in range(parts):
            yield examples[len(examples) * part // parts : len(examples) * (part + 1) // parts]


def rebatch(batches: Sequence[object], size: int) -> Iterator[Any]:
    """Yield the same examples in batches of nearly equal length, at most `size`. Only like shapes are joined."""
    for chosen in alike_examples(batches, size):
        columns = zip(*map(tensors_in, chosen), strict=True)
        joined = [torch.cat(column) if len(column) > 1 else column[0] for column in columns]
        yield joined[0] if isinstance(chosen[0], Tensor) else tuple(joined)


def leading(batches: Sequence[object], examples: float | None) -> list[object]:
    """Return the fewest first batches that hold so many examples, or all."""
    totals = itertools.accumulate(map(batch_length, batches), initial=0)
    return [batch for batch, before in zip(batches, totals, strict=False) if examples is None or before < examples]


def refilled(nest: object, tensors: Sequence[Tensor]) -> Any:
    """Return a copy of any nest, of its own classes, with these in the places of its tensors."""
    return copy.deepcopy(nest, {id(old): new for old, new in zip(tensors_in(nest), tensors, strict=True)})


def names_in(nest: object, name: str) -> list[str]:
    """Return a name for each of a nest's tensors, such as `output.boxes` or `output[1]`."""
    if isinstance(nest, Tensor):
        return [name]
    if dataclasses.is_dataclass(nest) and not isinstance(nest, Mapping):
        nest = vars(nest)
    if isinstance(nest, Mapping):
        return [inner_name for key, part in nest.items() for inner_name in names_in(part, f"{name}.{key}")]
    parts = enumerate(nest) if isinstance(nest, list | tuple) else ()
    return [inner_name for place, part in parts for inner_name in names_in(part, f"{name}[{place}]")]
