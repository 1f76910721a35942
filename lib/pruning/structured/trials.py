"""How far a change in one place would move the network's outputs, for all places at once.

A layer's own error ranks its weights or channels well, but says little of how layers compare. One backward pass of a
random projection of the outputs gives the first-order effect of every change together, so the cost is linear in depth.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ... import distributed
from ...layers import (
    Product,
    channels_as_columns,
    evaluating,
    forward_hooks,
    intercepting_products,
    kind_of,
    last_layers,
)
from ...models import Model
from ...utils import Progress, batch_length, generator, rebatch, silence, tensors_in
from .moments import activation_bytes, own_share

GRAPH_BYTES = 2**29  # of the activations in a pass that is followed by a backward pass
SURVEYED = 16  # examples that show which channels and positions matter

Effect = Callable[[Tensor], None]  # hears the gradient at a tensor


@dataclass
class Trial:
    """A change, which is only tried: to weights, to what layers read, or the removal of a block."""

    weights: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)  # what is added to each, and to its bias
    unread: dict[str, Tensor] = field(default_factory=dict)  # by layer: the input channels that become zero
    block: str | None = None


class _Backward:
    """Runs the model forwards and backwards on batches, and tells the gradients at the tensors given to `watch`."""

    def __init__(self, model: Model) -> None:
        self.model, self.examples = model, 1
        self.anchor = model.mean.new_zeros((), requires_grad=True)  # so that no weight's gradient is computed

    def watch(self, tensor: Tensor, effect: Effect) -> Tensor:
        watched = tensor + self.anchor
        if watched.requires_grad:  # not so where the network itself turns gradients off
            watched.register_hook(effect)
        return watched

    def run(self, batches: Sequence[Any], handle: Callable[[Product], Tensor], text: str) -> Iterator[None]:
        """Yields after each batch."""
        parts = list(rebatch(batches, max(2, GRAPH_BYTES // activation_bytes(self.model, batches)[1])))
        progress = Progress(len(parts), unit="batch")
        # No gradient passes a selection, so the heads that it reads count as outputs too.
        heads, scores = last_layers(self.model, self.model.example()) if self.model.selects else [], list[Tensor]()
        for number, batch in enumerate(map(own_share, parts)):
            self.examples = batch_length(batch)
            with torch.enable_grad(), evaluating(self.model):
                scores.clear()
                noting = forward_hooks(heads, lambda _, __, y: scores.append(y))
                with intercepting_products(self.model.net, handle), noting:
                    raw = self.model(batch, raw=True)
                probe = self.model.probe(
                    (raw, scores) if scores else raw, generator("probe", number, distributed.rank())
                )
                torch.autograd.grad(probe, self.anchor, allow_unused=True)
            yield
            progress.tick(text)
        progress.close()


def survey(model: Model, batches: Sequence[object]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return, by weight, the mean square gradient in each output channel, and at each position of an example."""
    backward = _Backward(model)
    channels: dict[str, Tensor] = {}
    positions: dict[str, Tensor] = {}

    def note(name: str, axis: int, gradient: Tensor) -> None:
        squares = channels_as_columns(gradient, axis).square()
        channels[name] = channels.get(name, 0) + squares.sum(0)
        if len(squares) % backward.examples == 0:
            each = squares.sum(1).view(backward.examples, -1)
            each = (each / each.sum(1, keepdim=True).clamp_min(1e-30)).sum(0)
            positions[name] = each + positions[name] if len(positions.get(name, ())) == len(each) else each

    with distributed.alone(), silence():
        first = list(rebatch(batches, SURVEYED))[:1]
        deque(backward.run(first, lambda p: backward.watch(p(), partial(note, p.name, p.axis)), ""), 0)
    return channels, positions


def try_out(model: Model, batches: Sequence[object], trials: Sequence[Trial]) -> list[float]:
    """Return how far each trial alone moves the outputs, as a mean square over the examples. All ranks must call it."""
    backward, totals = _Backward(model), model.mean.new_zeros(len(trials))
    moved: dict[int, Any] = defaultdict(float)  # by trial: the projection's change for each example of the batch
    places: dict[str, list[int]] = defaultdict(list)  # the trials at each weight, layer or block
    for number, trial in enumerate(trials):
        for name in filter(None, (*trial.weights, *trial.unread, trial.block)):
            places[name].append(number)

    def add(number: int, terms: Tensor) -> None:
        if len(terms) != backward.examples or terms.ndim == 1:
            terms = terms.reshape(backward.examples if terms.numel() % backward.examples == 0 else 1, -1)
        moved[number] = moved[number] + terms.sum(tuple(range(1, terms.ndim)))

    def of_weights(product: Product, gradient: Tensor) -> None:
        for number in places[product.name]:
            add(number, product(*trials[number].weights[product.name]).mul_(gradient))

    def of_inputs(name: str, axis: int, x: Tensor, gradient: Tensor) -> None:
        for number in places[name]:
            add(number, -(x * gradient).index_select(axis, trials[number].unread[name].to(x.device)))

    def of_block(number: int, change: Tensor, gradient: Tensor) -> None:
        add(number, (change - change.mean(0) * (len(change) > 1)) * gradient)  # a refit would restore its mean

    def at_product(product: Product) -> Tensor:
        return backward.watch(product(), partial(of_weights, product)) if product.name in places else product()

    def at_input(name: str, layer: nn.Module, args: Any) -> object:
        return backward.watch(args[0], partial(of_inputs, name, kind_of(layer).channel_axis, args[0].detach())), *args[
            1:
        ]

    def at_block(number: int, _: nn.Module, args: object, kwargs: object, output: Any) -> object:
        x, y = (tensors_in(nest)[0] for nest in ((args, kwargs), output))
        watched = backward.watch(y, partial(of_block, number, (x - y).detach()))
        return watched if y is output else (watched, *output[1:])

    with ExitStack() as hooks:
        for name in {name for trial in trials for name in trial.unread}:
            hooks.enter_context(model.net.get_submodule(name).register_forward_pre_hook(partial(at_input, name)))
        for number, trial in enumerate(trials):
            if trial.block:
                hooks.enter_context(
                    model.net.get_submodule(trial.block).register_forward_hook(
                        partial(at_block, number), with_kwargs=True
                    )
                )
        for _ in backward.run(batches, at_product, "trying cuts"):
            for number in list(moved):
                totals[number] += moved.pop(number).square().sum()
    return (distributed.sum_over_ranks(totals) / sum(map(batch_length, batches))).tolist()


def scale_losses(losses: Tensor, trials: Mapping[int, float]) -> Tensor:
    """A layer's losses, in the order of removal, in the trials' units. `trials` has the outputs' move after so many
    removals. A power law between it and the summed losses smooths the trials' noise."""
    summed = losses.double().clamp_min(0).cumsum(0)
    if not summed[-1]:
        return summed
    summed = (summed / summed[-1]).clamp_min(1e-30)
    points = [(float(summed[count - 1]), moved) for count, moved in trials.items() if moved > 1e-12]
    x, y = torch.tensor(points or [(1.0, 1e-12)], dtype=torch.float64).log().T
    spread = (x - x.mean()).square().sum()
    power = float((((x - x.mean()) * y).sum() / spread).clamp(1, 4)) if spread > 1e-6 else 1.0
    scale = float((y - power * x).mean().exp())
    return (scale * summed**power).diff(prepend=summed.new_zeros(1))
