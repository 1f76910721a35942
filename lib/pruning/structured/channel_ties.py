"""Which channels can only be removed together, followed through one operation at a time.

Every channel has a number. A tensor's `labels` hold the number of the channel that each of its entries belongs to, with
size 1 along the axes where that does not vary. Adding two tensors ties their channels pairwise. Mixing along an axis
ties all channels on it: a head's in attention, and a whole layer's in a LayerNorm, which so stays whole.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...utils import map_tensors, tensors_in

FIXED = 0  # the number of all that cannot be removed
Labels = Tensor | None  # None: nothing is known, as of the network's input

# These only move entries, so the same call on the labels says where each channel goes.
MOVES = re.compile(
    r"(view|reshape|expand)(_as)?|(un)?(flatten|squeeze)|permute|transpose|t|swap(axes|dims)|move(dim|axis)|__get(item)?__"
    r"|cat|concat(enate)?|stack|chunk|(tensor_)?split(_with_sizes)?|unbind|select|narrow|index_select|gather"
    r"|repeat(_interleave)?|tile|pixel_(un)?shuffle|channel_shuffle"
)
# These mix along their `dim`, which is the argument at this place.
MIXES = dict.fromkeys(
    [
        "softmax",
        "log_softmax",
        "cumsum",
        "flip",
        "sort",
        "mean",
        "sum",
        "prod",
        "amax",
        "amin",
        "max",
        "min",
        "var",
        "std",
        "logsumexp",
    ],
    1,
)
MIXES |= dict.fromkeys(("roll", "norm", "normalize", "linalg_vector_norm", "topk"), 2)
ATTENTION = ("matmul", "__matmul__", "bmm", "scaled_dot_product_attention")


def varying_axes(labels: Tensor) -> list[int]:
    """Return the axes along which the labels differ."""
    return [axis for axis, size in enumerate(labels.shape) if size > 1]


def einsum_letters(equation: str, operands: int) -> tuple[list[str], str] | None:
    """Return the letters of each operand's axes and of the output's, if the equation names each axis once."""
    given, _, made = equation.replace(" ", "").partition("->")
    letters = given.split(",")
    is_plain = all(subscripts.isalpha() and len({*subscripts}) == len(subscripts) for subscripts in (*letters, made))
    return (letters, made) if is_plain and len(letters) == operands else None


def _compact(labels: Tensor) -> Tensor:
    for axis in varying_axes(labels):
        first = labels.narrow(axis, 0, 1)
        labels = first if torch.equal(labels, first.expand_as(labels)) else labels
    return labels.clone()


class ChannelTies:
    """The channels' numbers, the ties between them, and what made the ties that may keep a layer whole."""

    def __init__(self) -> None:
        self.count = FIXED + 1
        self.pairs: list[Tensor] = []
        self.causes: list[tuple[Tensor, str]] = []
        self.cause = ""  # of whatever is mixed or fixed next

    def new(self, *shape: int) -> Tensor:
        """Return labels of new channels."""
        labels = torch.arange(self.count, self.count + torch.Size(shape).numel(), dtype=torch.int32).view(shape)
        self.count += labels.numel()
        return labels

    def tie(self, first: Tensor, second: Tensor) -> None:
        """Tie the channels at the same places, after broadcasting."""
        self.pairs.append(torch.stack(torch.broadcast_tensors(first, second)).flatten(1))

    def blame(self, labels: Tensor) -> None:
        """Note the present cause, for the case that these channels stay whole."""
        self.causes.append((labels.flatten(), self.cause))

    def fix(self, *all_labels: Labels) -> None:
        """Keep these channels."""
        for labels in all_labels:
            if labels is not None:
                self.tie(labels.flatten(), torch.tensor([FIXED], dtype=torch.int32))
                self.blame(labels)

    def mix(self, labels: Tensor, axes: Sequence[int]) -> Tensor:
        """Tie the channels along these axes, and return labels that no longer vary along them."""
        mixed = labels
        for axis in axes if labels.ndim else ():
            mixed = mixed.narrow(axis, 0, 1)
        if mixed.shape != labels.shape:
            self.tie(labels, mixed)
            self.blame(labels)
        return mixed

    def along(self, x: Tensor, labels: Labels, axis: int) -> Tensor:
        """Return a label for each place on an axis of the tensor."""
        if labels is None:
            return torch.full((x.shape[axis],), FIXED, dtype=torch.int32)
        return (
            self.mix(labels, [other for other in range(x.ndim) if other != axis % x.ndim])
            .flatten()
            .expand(x.shape[axis])
        )

    def components(self, apart_from_fixed: bool = False) -> Tensor:
        """Return, for each channel's number, the number of the set that it is tied into. FIXED keeps its number."""
        from scipy.sparse import coo_array, csgraph

        pairs = torch.cat([torch.zeros(2, 1, dtype=torch.int32), *self.pairs], 1)
        first, second = (pairs[:, (pairs != FIXED).all(0)] if apart_from_fixed else pairs).numpy()
        graph = coo_array((torch.ones(len(first), dtype=torch.bool).numpy(), (first, second)), (self.count,) * 2)
        return torch.from_numpy(csgraph.connected_components(graph, directed=False)[1]).long()

    def moved(self, function: Any, args: Any, kwargs: Any, labels: Sequence[Labels]) -> list[Labels]:
        """Return the labels of a move's outputs. `labels` are those of the tensors in its first argument."""
        given = iter(labels)

        def spread(tensor: Tensor) -> Tensor:
            operand_labels = next(given)
            return (
                (torch.tensor(FIXED, dtype=torch.int32) if operand_labels is None else operand_labels)
                .expand(tensor.shape)
                .contiguous()
            )

        rest, options = map_tensors(Tensor.cpu, (args[1:], kwargs))
        parts = [*map(_compact, tensors_in(function(map_tensors(spread, args[0]), *rest, **options)))]
        if function.__name__ == "chunk" and len({part.shape for part in parts}) == 1:  # its parts stay equally wide
            for part in parts[1:]:
                self.tie(parts[0], part)
        return [*parts]

    def combined(self, labels: Tensor, others: Sequence[tuple[Tensor, Labels]]) -> Tensor:
        """Return the labels of an entry-by-entry operation on a tensor with these labels and on `others`."""
        for tensor, theirs in others:
            sizes, axes = (1,) * (labels.ndim - tensor.ndim) + tensor.shape, varying_axes(labels)
            shared = [axis for axis in axes if sizes[axis] > 1]
            if theirs is not None and (axes[0] in shared if axes else theirs.numel() > 1):
                self.tie(labels, theirs)
            else:  # it is the same for all these channels, or for all heads
                labels = self.mix(labels, shared)
                self.fix(theirs if theirs is not None and theirs.numel() > 1 else None)
        return labels

    def attended(self, operands: Sequence[tuple[Tensor, Labels]]) -> Labels:
        """Return the labels of a product of activations, in which only the leading axes stay apart: the heads."""
        mixed = [
            (x[..., :1, :1], None if operand_labels is None else self.mix(operand_labels, (-1, -2)))
            for x, operand_labels in operands
        ]
        known = [(x, operand_labels) for x, operand_labels in mixed if operand_labels is not None]
        if not known:
            return None
        first = max(known, key=lambda pair: (pair[1].ndim, pair[1].numel()))
        return self.combined(first[1], [pair for pair in mixed if pair[0] is not first[0]])

    def contracted(self, given: Sequence[str], made: str, operands: Sequence[tuple[Tensor, Labels]]) -> Labels:
        """Return the labels of an einsum with these letters. It mixes along the axes that its output lacks."""
        aligned: list[tuple[Tensor, Labels]] = []
        for letters, (x, labels) in zip(given, operands, strict=True):
            shape = [x.shape[letters.index(letter)] if letter in letters else 1 for letter in made]
            if labels is not None:
                summed = [axis for axis, letter in enumerate(letters) if letter not in made]
                order = [letters.index(letter) for letter in made if letter in letters]
                sizes = [labels.shape[letters.index(letter)] if letter in letters else 1 for letter in made]
                labels = self.mix(labels, summed).permute(*order, *summed).reshape(sizes)
            aligned.append((torch.empty(shape, device="meta"), labels))
        first = next((pair for pair in aligned if pair[1] is not None), None)
        if first is None or first[1] is None:
            return None
        return self.combined(first[1], [pair for pair in aligned if pair is not first])

    def mixed(self, name: str, args: Any, kwargs: Any, labels: Tensor, output: Tensor) -> Labels:
        """Return the labels after an operation of MIXES, or a normalisation over the last axes."""
        if name in MIXES:
            positional = args[MIXES[name]] if len(args) > MIXES[name] else None
            axes = next((kwargs[key] for key in ("dim", "dims", "axis") if key in kwargs), positional)
            axes = 1 if axes is None and name == "normalize" else axes
        else:
            axes = range(-len(args[1]), 0)
        axes = (
            range(labels.ndim) if axes is None or isinstance(axes, bool) else [axes] if isinstance(axes, int) else axes
        )
        labels = self.mix(labels, axes)
        return labels if output.ndim == labels.ndim else labels.squeeze(tuple(axes))
