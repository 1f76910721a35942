"""Merging a vision transformer's most similar tokens (Bolya et al. 2023).

It is done between the blocks, by the stream's own cosine, so it suits any plain ViT. A merged token counts in attention
for all the patches that it stands for. Only operations with fixed shapes are used, which every runtime has.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..utils import map_tensors, tensors_in

ATTRIBUTE = "_netcarve_tokens"
SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax)


def _rows(tokens: Tensor, places: Tensor) -> Tensor:
    return tokens.gather(1, places[..., None].expand(-1, -1, tokens.shape[2]))


class TokenMerge(NamedTuple):
    """How many tokens a block keeps of those that reach it."""

    percent: int  # from 50 to 100
    fixed: int = 0  # class and register tokens, which come first and always stay
    axis: int = 1  # of the tokens. The other of the first two is the batch
    is_pooled: bool = False  # whether the layers after the last block read all tokens, and not only the fixed ones

    def merged(self, tokens: int) -> int:
        """Return how many of so many tokens go."""
        return (tokens - self.fixed) * (100 - self.percent) // 100

    def macs(self, tokens: int, width: int) -> int:
        """Return the MACs of merging one picture's tokens."""
        count, sources = self.merged(tokens), (tokens - self.fixed) // 2
        return (tokens - self.fixed - sources) * (sources + count) * width if count else 0

    def __call__(self, stream: Tensor, sizes: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Each second token finds its most similar partner among the others, and the closest pairs are averaged.

        `sizes` [batch, token, 1] are the patches that each token stands for, before and after. None is one each.
        """
        count = self.merged(stream.shape[self.axis])
        if not count:
            return stream, sizes
        x = stream.movedim(self.axis, 1)
        sizes = torch.ones_like(x[..., :1]) if sizes is None else sizes
        fixed, targets, sources = slice(self.fixed), slice(self.fixed, None, 2), slice(self.fixed + 1, None, 2)
        directions = F.normalize(x.detach(), dim=2)
        closeness, partners = (directions[:, sources] @ directions[:, targets].mT).max(2)
        order = closeness.topk(closeness.shape[1]).indices
        going, staying = order[:, :count], order[:, count:]
        places = torch.arange(x[:, targets].shape[1], device=x.device)
        joins = (partners.gather(1, going)[:, None] == places[:, None]).to(x.dtype)  # [batch, target, going source]
        joins = joins * _rows(sizes[:, sources], going).mT
        grown = sizes[:, targets] + joins.sum(2, keepdim=True)
        averages = (x[:, targets] * sizes[:, targets] + joins @ _rows(x[:, sources], going)) / grown

        def in_a_row(before: Tensor, merged: Tensor) -> Tensor:
            parts = [before[:, fixed]] if self.fixed else []
            parts += [_rows(before[:, sources], staying.sort().values)] if staying.shape[1] else []
            return torch.cat([*parts, merged], 1)

        return in_a_row(x, averages).movedim(1, self.axis), in_a_row(sizes, grown)


class _ProportionalAttention(TorchFunctionMode):
    """Adds the logarithm of each key's size to the logits of attention, in the three usual ways to compute that."""

    def __init__(self, sizes: Tensor) -> None:
        super().__init__()
        self.bias = sizes[..., 0].log()

    def _for(self, keys: Tensor) -> Tensor:
        return self.bias.to(keys.dtype)[(slice(None), *[None] * (keys.ndim - 2))]

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs, (batch, tokens) = dict(kwargs or {}), self.bias.shape
        if function is F.scaled_dot_product_attention:
            given = dict(zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), args, strict=False))
            args, kwargs = (), given | kwargs
            if kwargs.get("attn_mask") is None and (kwargs["key"].shape[0], kwargs["key"].shape[-2]) == (batch, tokens):
                kwargs["attn_mask"] = self._for(kwargs["key"])
        elif function is F.multi_head_attention_forward and kwargs.get("key_padding_mask") is None:
            kwargs["key_padding_mask"] = self.bias.to(args[0].dtype)
        elif function in SOFTMAXES and args[0].ndim > 2 and args[0].shape[-2:] == (tokens, tokens):
            args = (args[0] + self._for(args[0]), *args[1:]) if args[0].shape[0] == batch else args
        return function(*args, **kwargs)


@dataclass
class _Pass:
    """What the blocks of one network hand on beside the stream."""

    sizes: Tensor | None = None
    tokens: int = 0  # before the first merge


class _Place(NamedTuple):
    merge: TokenMerge
    shared: _Pass
    is_first: bool
    is_last: bool


def _merge_input(block: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Such a block takes no other tensor, but for the mask that transformers adds in a trace, which hides nothing."""
    place = vars(block)[ATTRIBUTE]
    if place is None:
        return args, kwargs
    others, kwargs = map_tensors(lambda _: None, (args[1:], kwargs))
    if place.is_first:
        place.shared.tokens = args[0].shape[place.merge.axis]
    stream, place.shared.sizes = place.merge(args[0], None if place.is_first else place.shared.sizes)
    return (stream, *others), kwargs


def _repeated(stream: Tensor, sizes: Tensor, tokens: int, axis: int) -> Tensor:
    """Repeat each token as often as its size says. Any pooling then weighs it by the patches that it stands for."""
    ends = sizes[..., 0].float().cumsum(1)
    places = (ends[:, None] < torch.arange(tokens, device=ends.device)[:, None] + 0.5).sum(2)
    return _rows(stream.movedim(axis, 1), places).movedim(1, axis)


def _forward(block: nn.Module, *args: object, **kwargs: object) -> Any:
    place = vars(block)[ATTRIBUTE]
    if place is None or (sizes := place.shared.sizes) is None:
        return type(block).forward(block, *args, **kwargs)
    place.shared.sizes = None if place.is_last else sizes
    with _ProportionalAttention(sizes):
        output = type(block).forward(block, *args, **kwargs)
    if not (place.is_last and place.merge.is_pooled):
        return output
    merged = tensors_in(output)[0]
    stream = _repeated(merged, sizes, place.shared.tokens, place.merge.axis)
    return map_tensors(lambda tensor: stream if tensor is merged else tensor, output)


def merge_tokens(net: nn.Module, merges: Mapping[str, Mapping[str, Any]]) -> None:
    """Make the named blocks, which run in this order, merge their input's tokens. Each has a TokenMerge's fields."""
    shared = _Pass()
    for number, (name, fields) in enumerate(merges.items(), 1):
        block = net.get_submodule(name)
        if ATTRIBUTE not in vars(block):
            block.register_forward_pre_hook(_merge_input, with_kwargs=True)
            vars(block)["forward"] = partial(_forward, block)
        vars(block)[ATTRIBUTE] = _Place(TokenMerge(**fields), shared, number == 1, number == len(merges))


@contextmanager
def unmerged(*nets: nn.Module) -> Iterator[None]:
    """Inside the block all tokens stay, so that a place in one network's stream is the same place in another's."""
    places = {block: vars(block)[ATTRIBUTE] for net in nets for block in net.modules() if ATTRIBUTE in vars(block)}
    try:
        for block in places:
            vars(block)[ATTRIBUTE] = None
        yield
    finally:
        for block, place in places.items():
            vars(block)[ATTRIBUTE] = place
