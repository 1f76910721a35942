"""Statistics of what goes into and comes out of layers, over a sample of the positions in the calibration images."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ... import distributed
from ...layers import Product, WeightLayout, evaluating, forward_hooks, intercepting_products, own_weights
from ...models import Model
from ...utils import Progress, batch_length, examples_of, generator, rebatch, tensors_in
from .least_squares import LeastSquares
from .walk import Walk

MIN_SAMPLES, MAX_SAMPLES, SAMPLES_PER_INPUT = 2**14, 2**15, 16  # positions for each layer, over all images
MAX_INPUTS = 10_000  # to one output of a layer that is fitted. Its memory is the square of that, and its time the cube
PASS_BYTES = 2**27  # of the largest activation in a pass
BLOCK = 768  # columns of x^T x at a time. It is symmetric, so only the blocks on one side are computed


def own_share(batch: object) -> object:
    """Return this rank's examples of a batch."""
    shared = batch_length(batch) >= distributed.world_size()
    return examples_of(batch, slice(distributed.rank(), None, distributed.world_size())) if shared else batch


def sample_positions(
    name: str, positions: int, examples: int, wanted: float, importance: Tensor | None, *key: int
) -> tuple[Tensor, Tensor]:
    """Draw about `wanted` of each example's positions. Returns their index among all `positions`, and their weights.

    Half of the weight follows the `importance` of each position in an example, such as a class token's.
    """
    each = positions // examples if positions % examples == 0 else positions
    count = min(each, math.ceil(wanted * each * examples / positions))
    shares = torch.full((each,), 1 / each)
    if importance is not None and len(importance) == each and importance.sum() > 0:
        shares = (shares + importance.cpu() / importance.sum().cpu()) / 2
    rng = generator("positions", name, *key)
    chosen = torch.multinomial(shares.expand(positions // each, -1), count, generator=rng)
    # A likely position is drawn at most once, so it makes up for that by its weight.
    weights = count * shares[chosen] / (count * shares[chosen]).clamp_max(1) if count < each else each * shares[chosen]
    return (chosen + each * torch.arange(len(chosen))[:, None]).flatten(), weights.flatten()


def samples_per_example(inputs: int, examples: int) -> float:
    """Return how many positions of each example a layer with so many inputs to an output is fitted on."""
    return min(MAX_SAMPLES, max(MIN_SAMPLES, SAMPLES_PER_INPUT * inputs)) / examples


class Samples(NamedTuple):
    """A layer's inputs [group, position, input], centred, and times the `roots` of their positions' weights."""

    x: Tensor
    roots: Tensor


class Moments:
    """Weighted sums of a layer's unfolded inputs x, of x x^T and, if wanted outputs are given, of y and y x^T."""

    def __init__(self, layout: WeightLayout, weight: Tensor) -> None:
        self.layout, self.start = layout, layout.matrices(weight.detach()).clone()  # the weights before any fit
        groups, outputs, inputs = self.start.shape
        zeros = partial(torch.zeros, device=weight.device)
        self.sums = {
            "weight": zeros(()),
            "square": zeros(()),
            "x": zeros(groups, inputs, 1),
            "y": zeros(groups, outputs, 1),
        }
        self.sums |= {"xx": zeros(groups, inputs, inputs), "yx": zeros(groups, outputs, inputs)}
        self.centre = zeros(groups, 1, inputs)  # sums about a first mean keep their precision in float32
        self.is_empty = True

    def add_inputs(self, product: Product, index: Tensor, weights: Tensor) -> Samples:
        """Add the product's inputs at these positions, and return them. All ranks must call it."""
        x, roots = product.inputs_at(index.to(self.start.device)), weights.to(self.start).sqrt()[:, None]
        if self.is_empty:
            self.centre = distributed.sum_over_ranks(x.mean(1, keepdim=True)) / distributed.world_size()
        x, self.is_empty = x.sub_(self.centre).mul_(roots), False
        self.sums["x"] += x.mT @ roots
        for first in range(0, x.shape[2], BLOCK):
            self.sums["xx"][:, first : first + BLOCK, first:] += x[..., first : first + BLOCK].mT @ x[..., first:]
        self.sums["weight"] += roots.square().sum()
        self.sums["square"] += roots.pow(4).sum()
        return Samples(x, roots)

    def add_outputs(self, samples: Samples, wanted: Tensor) -> None:
        """Add to the outputs that are wanted for these inputs, as [position, channel]."""
        y = (wanted * samples.roots).reshape(len(wanted), len(self.start), -1).permute(1, 2, 0)
        self.sums["y"] += y @ samples.roots
        self.sums["yx"] += y @ samples.x

    def outputs(self, samples: Samples, matrices: Tensor, shift: Tensor) -> Tensor:
        """Return what these weights and this bias make of the inputs, as [position, channel]."""
        return (samples.x @ matrices.mT / samples.roots + self.centre @ matrices.mT).transpose(0, 1).flatten(1) + shift

    def fade(self, factor: float) -> None:
        """Let what has been added so far count for less."""
        for name, total in self.sums.items():
            total.mul_(factor**2 if name == "square" else factor)

    def _means(self, *names: str) -> list[Tensor]:
        weight, *totals = (distributed.sum_over_ranks(self.sums[name].clone()) for name in ("weight", *names))
        return [total.div_(weight) for total in totals]

    def problem(self, centred: bool) -> LeastSquares:
        """Return the fit of all ranks' sums. `centred` says that the layer can shift its outputs."""
        x, xx, square = self._means("x", "xx", "square")
        xx, mean = xx.triu().add_(xx.triu(1).mT).baddbmm_(x, x.mT, alpha=-1), x + self.centre.mT
        xx = xx if centred else xx.baddbmm_(mean, mean.mT)
        samples = float(distributed.sum_over_ranks(self.sums["weight"].clone()) / square)  # in effect, by their weights
        return self.aim(LeastSquares(self.layout, self.start, mean if centred else None, xx, samples))

    def aim(self, problem: LeastSquares) -> LeastSquares:
        """Give the problem the wanted outputs as they are now."""
        x, y, yx = self._means("x", "y", "yx")
        problem.aim(y, yx.baddbmm_(y, -x.mT if problem.centred else self.centre))
        return problem


@torch.no_grad()
def activation_bytes(model: Model, batches: Sequence[object]) -> tuple[int, int]:
    """Return the bytes, for one example, of the largest output of a module and of the outputs of all innermost ones."""
    sizes = [1]
    largest = max(batches, key=lambda batch: sum(x.numel() for x in tensors_in(batch)) / batch_length(batch))
    innermost = (module for module in model.modules() if next(module.children(), None) is None or own_weights(module))
    with (
        forward_hooks(innermost, lambda _, __, y: sizes.append(sum(x.nbytes for x in tensors_in(y)))),
        evaluating(model),
    ):
        model(examples_of(largest, slice(1)), raw=True)
    return max(sizes), sum(sizes)


@torch.no_grad()
def input_moments(
    model: Model, batches: Sequence[object], names: Collection[str], importance: Mapping[str, Tensor]
) -> dict[str, Moments]:
    """Return the moments of the inputs of the named weights, from one pass. `importance` is that of their positions."""
    moments: dict[str, Moments] = {}
    examples = sum(map(batch_length, batches))

    def note(product: Product) -> Tensor:
        output, name = product(), product.name
        if name in names and product.layout.matrices(product.weight).shape[2] <= MAX_INPUTS:
            if name not in moments:
                moments[name] = Moments(product.layout, product.weight)
            wanted = MIN_SAMPLES / examples
            positions = output.numel() // output.shape[product.axis]
            moments[name].add_inputs(
                product, *sample_positions(name, positions, batch_length(batch), wanted, importance.get(name), number)
            )
        return output

    parts = list(rebatch(batches, max(1, PASS_BYTES // activation_bytes(model, batches)[0])))
    progress = Progress(len(parts), unit="batch")
    for number, batch in enumerate(map(own_share, parts)):  # noqa: B007
        with intercepting_products(model.net, note), evaluating(model):
            model(batch, raw=True)
        progress.tick("measuring the layers' inputs")
    progress.close()
    return moments


@torch.no_grad()
def following_norms(model: Model) -> dict[str, str]:
    """Return, by layer name, the name of the BatchNorm that takes the layer's output as it is."""
    return Walk(model.net).run(model, model.random_example(2)).norms
