"""Refitting a pruned network, layer by layer, to the outputs that the original's layers give (He et al. 2017).

One pass does it all: when it reaches a layer, that layer is fitted to the pruned network's own activations, and the
pass goes on with the new weights. So each layer also repairs what those before it have lost, and the cost is linear in
depth. A layer that ends a residual branch is fitted to the original's sum, and so also repairs the shortcut.
A layer before a ReLU is fitted to what passes it, after Zhang et al. (2016).
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from ... import distributed
from ...layers import (
    Product,
    Selections,
    apply_masks,
    channels_as_columns,
    evaluating,
    intercepting_products,
    masks_of,
    qualified,
    refresh_statistics,
    unmerged,
)
from ...models import Model
from ...profiling import weight_uses
from ...utils import Progress, batch_length, format_list, log, operation, rebatch, true_float32
from .least_squares import QUICK, THOROUGH
from .moments import MAX_INPUTS, Moments, activation_bytes, own_share, sample_positions, samples_per_example
from .trials import survey
from .walk import Walk

Chooser = Callable[[str, Tensor, float], Tensor]  # a weight's name, its scores and the progress, to its mask
MEMORY = 2_300_000_000  # bytes for a pass's activations and wanted outputs. More images go in several passes
LIVE_TENSORS = 4  # of the largest activation, at once
STATISTICS_IMAGES = 128
REFIT_PASSES = 10  # over its examples take about as long as a refit
RELU_RELAXATION = (1.8, 1.8, 1.0)  # step size of each iteration of the ReLU-aware fit; above 1 converges sooner


@dataclass
class _Wanted:
    """What the original had at some positions of one call of a layer, as [position, channel]."""

    index: Tensor
    weights: Tensor
    outputs: Tensor
    shortcut: Tensor | None

    def of(self, channels: Tensor | slice) -> "_Wanted":
        shortcut = None if self.shortcut is None else self.shortcut[:, channels]
        return _Wanted(self.index, self.weights, self.outputs[:, channels], shortcut)


def _rows(model: Model, outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """By weight: the places among the original's outputs of those that it still has."""
    parameters = dict(model.net.named_parameters())
    return {n if n in parameters else qualified(n, "weight"): stays.nonzero()[:, 0] for n, stays in outputs.items()}


class Refit:
    """Fits the named layers or weights of a model to those of its original. All its state is by the name of a weight.

    `outputs` says which of the original's outputs a narrowed weight still has. A weight that two layers share, or that
    is transformed before its use, stays as it is.
    """

    def __init__(
        self,
        model: Model,
        original: Model,
        names: Iterable[str],
        outputs: Mapping[str, Tensor],
        choose: Chooser | None,
        batches: Sequence[object],
    ) -> None:
        self.model, self.original, self.choose = model, original, choose
        parameters = dict(model.net.named_parameters())
        owners = Counter(id(weight) for module in model.net.modules() for weight in module.parameters(recurse=False))
        named = (name if name in parameters else qualified(name, "weight") for name in names)
        self.names = {name for name in named if name in parameters and owners[id(parameters[name])] == 1}
        self.rows = _rows(model, outputs)
        self.inputs = {name: parameters[name][0].numel() for name in self.names}
        large = sorted(name for name, inputs in self.inputs.items() if inputs > MAX_INPUTS)
        if large:
            log(f"not refitted, since each output has over {MAX_INPUTS:,} inputs: {format_list(large)}")
            self.names -= {*large}
        walk = Walk(original.net).run(original, next(rebatch(batches, 4)))
        self.residuals = {qualified(layer, "weight"): residual for layer, residual in walk.residuals.items()}
        self.rectified = {qualified(layer, "weight"): affine for layer, affine in walk.rectified.items()}
        self.norms = {qualified(layer, "weight"): norm for layer, norm in walk.norms.items()}
        self.masks, self.positions = masks_of(model.net), survey(original, batches)[1]
        examples = sum(map(batch_length, batches))
        self.samples = {name: samples_per_example(n, examples) for name, n in self.inputs.items()}
        self.moments: dict[str, Moments] = {}
        self.shifts: dict[str, Tensor] = {}  # that the following BatchNorm has taken up
        self.wanted: dict[str, deque[_Wanted]] = defaultdict(deque)
        self.shortcuts: dict[str, Tensor] = {}
        self.selections = Selections(original.selects)

    def examples_in_a_pass(self, batches: Sequence[object], memory: int) -> int:
        """As many as fit into so many bytes."""
        uses = weight_uses(self.model, self.model.example())[0]
        weights = {name: self.model.net.get_parameter(name) for name in self.names}
        each = LIVE_TENSORS * activation_bytes(self.original, batches)[0]  # bytes for an example
        for name, weight in weights.items():
            positions = min(uses.get(weight, 0), math.ceil(self.samples[name]))
            each += positions * len(weight) * (4 if name in self.residuals else 2)
        # The moments of a large network take their share of the memory.
        moments_bytes = 4 * sum(self.inputs[name] ** 2 + 2 * weight.numel() for name, weight in weights.items())
        return max(1, (memory - min(moments_bytes, memory // 3)) // each)

    def run(self, model: Model, batch: object, handle: Callable[[Product], Tensor]) -> None:
        """A pass, in which `shortcuts` holds the input of each residual sum until its branch has ended."""
        modules = dict(model.net.named_modules())
        with ExitStack() as hooks, intercepting_products(model.net, handle), evaluating(model):
            for name, residual in self.residuals.items():
                if name in self.names and residual.shortcut in modules:
                    keep = partial(lambda name, _, args: self.shortcuts.update({name: args[0]}), name)
                    hooks.enter_context(modules[residual.shortcut].register_forward_pre_hook(keep, prepend=True))
            with self.selections.recording() if model is self.original else self.selections.repeating():
                model(batch, raw=True)
        self.shortcuts.clear()

    def shortcut(self, name: str, index: Tensor) -> Tensor | None:
        """Return what was added to this layer's output in the last pass, with a column for each channel."""
        x = self.shortcuts.pop(name, None)
        return None if x is None else channels_as_columns(x, self.residuals[name].axis, index)

    def record(self, examples: int, number: int, product: Product) -> Tensor:
        """In the original's pass."""
        output, name = product(), product.name
        if name in self.names:
            positions = output.numel() // output.shape[product.axis]
            wanted = self.samples[name]
            index, weights = sample_positions(name, positions, examples, wanted, self.positions.get(name), number)
            index = index.to(output.device)
            found = channels_as_columns(output, product.axis, index), self.shortcut(name, index)
            halved: Any = (x if x is None else x.bfloat16() for x in found)
            self.wanted[name].append(_Wanted(index, weights, *halved).of(self.rows.get(name, slice(None))))
        return output

    def target(self, name: str, wanted: _Wanted) -> Tensor:
        """The original's outputs, plus what makes up for the shortcut's error, unless a scale is too small."""
        outputs, shortcut = wanted.outputs.float(), self.shortcut(name, wanted.index)
        if shortcut is None or wanted.shortcut is None or shortcut.shape != outputs.shape:
            return outputs
        error, scale = wanted.shortcut - shortcut, self.residuals[name].scale[self.rows.get(name, slice(None))]
        damping = error.square().mean(0) / (9 * outputs.square().mean(0) + 1e-20)
        return outputs + error * scale / (scale.square() + damping + 1e-30)

    def room_below_zero(self, name: str, wanted: _Wanted) -> tuple[Tensor, Tensor]:
        """Each output's scale in the input of its ReLU, and how far below zero that input was in the original."""
        scale, shift = (vector[self.rows.get(name, slice(None))] for vector in self.rectified[name])
        before_relu = wanted.outputs * scale + shift + (0 if wanted.shortcut is None else wanted.shortcut)
        return scale, -before_relu * (scale.abs() > 1e-8)

    def fit(self, is_last: bool, progress: Progress, product: Product) -> Tensor:
        """In the pruned network's pass."""
        if not self.wanted[name := product.name]:
            return product()
        wanted = self.wanted[name].popleft()
        moments = self.moments.pop(name, None) or Moments(product.layout, product.weight)
        bias, target = product.bias, self.target(name, wanted)
        is_free = isinstance(bias, nn.Parameter) and name.replace("weight", "bias") not in self.masks
        target = target if bias is None or is_free else target - bias
        samples = moments.add_inputs(product, wanted.index, wanted.weights)
        moments.add_outputs(samples, target)
        if not is_last or self.wanted[name]:
            self.moments[name] = moments
        mean = self.model.net.get_submodule(self.norms[name]).running_mean if name in self.norms else None
        problem = moments.problem(centred=is_free or mean is not None)
        choose = self.choose and partial(self.choose, name)
        matrices, mask = problem.solve(self.masks.get(name), choose, THOROUGH if is_last else QUICK)
        if name in self.rectified:
            # An error costs nothing as long as the ReLU still gives 0, so there the wanted outputs move towards it.
            scale, room = self.room_below_zero(name, wanted)
            given = torch.zeros_like(room)
            for step_size in RELU_RELAXATION:
                error = moments.outputs(samples, matrices, problem.shift(matrices)) - target
                step = step_size * (torch.where(room > 0, torch.minimum(error * scale, room) / scale, 0) - given)
                moments.add_outputs(samples, step)
                matrices, given = moments.aim(problem).improved(matrices, mask), given + step
        product.weight.copy_(product.layout.weight(matrices))
        if bias is not None and is_free:
            bias.copy_(problem.shift(matrices))
        elif isinstance(mean, Tensor):  # its BatchNorm then sees the mean that the original's did
            shift = problem.shift(matrices).to(mean)
            mean.add_(self.shifts.get(name, 0) - shift)
            self.shifts[name] = shift
        if mask is not None and is_last:
            apply_masks(self.model.net, {name: mask})
        progress.tick(f"refitting {name}")
        return product()

    def fit_all(self, batches: Sequence[object], memory: int) -> None:
        """In each pass the original runs on some examples, and then the model, whose layers are fitted in turn."""
        size = self.examples_in_a_pass(batches, memory) * distributed.world_size()
        passes = sum(1 for _ in rebatch(batches, size))
        progress = Progress(passes * len(self.names), unit="fit")
        for number, batch in enumerate(map(own_share, rebatch(batches, size))):
            for moments in self.moments.values():  # those were measured behind layers that had been fitted to less
                moments.fade(number / (number + 1))
            self.run(self.original, batch, partial(self.record, batch_length(batch), number))
            self.run(self.model, batch, partial(self.fit, number == passes - 1, progress))
            self.wanted.clear()
            if passes > 1:
                distributed.return_freed_memory()
        progress.close()


@torch.no_grad()
@true_float32()
def refit(
    model: Model,
    original: Model,
    batches: Sequence[Tensor],
    names: Iterable[str],
    outputs: Mapping[str, Tensor] | None = None,
    choose: Chooser | None = None,
    memory: int | None = None,
) -> None:
    """`Refit` a model in place on all the batches, and leave it in eval mode. All ranks must call it."""
    with operation("refit", REFIT_PASSES * sum(map(batch_length, batches))), unmerged(model, original):
        Refit(model.eval(), original, names, outputs or {}, choose, batches).fit_all(batches, memory or MEMORY)
    refresh_statistics(model, islice(rebatch(batches, 32), STATISTICS_IMAGES // 32))
    apply_masks(model.net, masks_of(model.net))
