"""Pruning a trained network's weights with no retraining: each layer's share, then a refit that chooses the masks."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from .. import distributed
from ..layers import apply_masks, masks_of, recalibrate
from ..models import Model
from ..utils import Progress, rebatch, true_float32
from .structured.least_squares import QUICK
from .structured.moments import following_norms, input_moments
from .structured.refit import refit
from .structured.repairs import better_of, hold_out_examples
from .structured.surgeon import MEASURED, TRIED
from .structured.trials import Trial, scale_losses, survey, try_out
from .unstructured.allocation import SparsityTarget, choose_masks, cubic

TRIAL_DENSITIES = (2.0, 1.0, 0.4)  # times the target's


def _on_one_scale(
    model: Model,
    squares: Mapping[str, Tensor],
    density: float,
    mask_at: Callable[..., Tensor],
    batches: Sequence[Tensor],
) -> dict[str, Tensor]:
    """From the weights' squares to what each weight's removal would move the outputs, by trials around the density."""
    examples, norms, (_, positions) = list(rebatch(batches, 1)), following_norms(model), survey(model, batches)
    tried = min(TRIED, max(1, len(examples) // 4))
    moments = input_moments(
        model, examples[tried:][:MEASURED] or examples, squares.keys() & positions.keys(), positions
    )
    trials, errors, progress = {}, {}, Progress(len(moments), unit="layer")
    for name in list(moments):
        layer = name.rpartition(".")[0]
        centred = getattr(model.net.get_submodule(layer), "bias", None) is not None or layer in norms
        problem = moments.pop(name).problem(centred).for_its_own_outputs()
        for factor in TRIAL_DENSITIES:
            sparsity = 1 - density * factor / (1 + density * (factor - 1))
            change = problem.solve(None, partial(mask_at, sparsity, name), QUICK)[0] - problem.start
            shift = -(change @ problem.x).flatten()
            trials[name, max(1, round(sparsity * change.numel()))] = Trial(
                {name: (problem.layout.weight(change), shift)}
            )
        errors[name] = problem.layout.weight(problem.layout.matrices(squares[name]) * problem.variance)
        progress.tick(f"thinning {name}")
    progress.close()

    moves: dict[str, dict[int, float]] = defaultdict(dict)
    for (name, count), moved in zip(trials, try_out(model, examples[:tried], list(trials.values())), strict=True):
        moves[name][count] = moved
    scores = {}
    for name, layer_errors in errors.items():
        losses, order = layer_errors.flatten().sort()
        scores[name] = scale_losses(losses, moves[name])[order.argsort()].view(layer_errors.shape)
    # A weight that could not be tried, such as an LSTM's, gets the others' threshold at its own share of `density`.
    known = torch.cat([score.flatten() for score in scores.values()] or [model.mean.new_ones(1).double()])
    for name in squares.keys() - scores.keys():
        ours, theirs = (
            x.sort().values[max(1, round((1 - density) * len(x))) - 1] for x in (squares[name].flatten(), known)
        )
        scores[name] = squares[name] * theirs / ours.clamp_min(1e-30)
    return {name: scores[name] for name in squares}


@torch.no_grad()
@true_float32()
def prune_oneshot(
    original: Model,
    names: Sequence[str],
    target: SparsityTarget,
    batches: Sequence[Tensor],
    held_out: Sequence[Tensor] = (),
    new_statistics: bool = False,
) -> Model:
    """Return a pruned copy. Under global allocation, layers compete by how far they move the network's outputs.

    The refit is kept only if it beats plain magnitude pruning on the `held_out` examples, or with none on some of the
    `batches`. `new_statistics` for BatchNorm compete in the same way.
    """
    if not held_out:
        batches, held_out = hold_out_examples(batches)
    model, previous = copy.deepcopy(original).eval(), masks_of(original.net)
    scores = {name: model.net.get_parameter(name).double().square() for name in names}
    by_magnitude = copy.deepcopy(model)
    apply_masks(by_magnitude.net, distributed.broadcast_from_main(choose_masks(scores, target, previous)))

    def mask_at(sparsity: float, name: str, saliency: Tensor, progress: float) -> Tensor:
        layer_target = replace(target, ratios={name: sparsity}, min_density=0.0)
        return choose_masks({name: saliency}, layer_target, previous, cubic(progress))[name]

    if target.allocation == "global" and target.ratios is None and not target.pattern.n_of_m:
        scores = _on_one_scale(model, scores, 1 - target.sparsity, mask_at, batches)
    first = distributed.broadcast_from_main(choose_masks(scores, target, previous))  # these fix each layer's count

    def chooser(name: str, saliency: Tensor, progress: float) -> Tensor:
        return mask_at(1 - int(first[name].sum()) / first[name].numel(), name, saliency, progress)

    refit(model, original, batches, names, choose=chooser)
    counts = {name: int(mask.sum()) for name, mask in masks_of(model.net).items()}
    not_refitted = [name for name, mask in first.items() if name not in counts or counts[name] > mask.sum()]
    apply_masks(model.net, {name: first[name] for name in not_refitted})
    model.round_weights()
    model = better_of(model, by_magnitude, original, held_out, "the refit")
    if new_statistics:
        renewed = copy.deepcopy(model)
        recalibrate(renewed, batches)
        model = better_of(renewed, model, original, held_out, "--recompute-batchnorm")
    return model
