"""Pruning a trained network's weights with no retraining: each layer's share, then a refit that chooses the masks."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from .. import distributed
from ..evaluation import true_float32
from ..log import Progress
from ..masks import apply_masks, masks_of
from ..models import Model
from ..profiling.counts import layers_of, positions
from .allocation import Target, choose, cubic
from .moments import Moments, as_rows, at_layer, following_norms, my_share
from .refit import QUICK, refit, solve
from .trials import Judge, calibrate

__all__ = ["prune_oneshot"]

TRIAL_DENSITIES = (2.0, 1.0, 0.4)  # times the target's


@torch.no_grad()
@true_float32()
def prune_oneshot(original: Model, names: Sequence[str], target: Target, batches: Sequence[Tensor]) -> Model:
    """A pruned copy. Under global allocation, layers compete by how far their weights move the network's outputs."""
    model, previous = copy.deepcopy(original).eval(), masks_of(original.net)
    layers = {name: layers_of(model.net)[name.removesuffix(".weight")] for name in names}
    norms = following_norms(model)
    scores, running = (
        {name: layer.weight.double().square() for name, layer in layers.items()},
        positions(model, model.example())[0],
    )

    def mask_at(sparsity: float, name: str, saliency: Tensor, progress: float) -> Tensor:
        own = replace(target, ratios={name: sparsity}, min_density=0.0)
        return choose({name: saliency}, own, previous, cubic(progress))[name]

    if target.allocation == "global" and target.ratios is None and not target.pattern.n_of_m:
        judge, progress = Judge(model, batches), Progress(len(names), unit="trial")
        for name, layer in ((name, layer) for name, layer in layers.items() if layer in running):
            owner, moments, trials = name.removesuffix(".weight"), Moments(layer), {}
            for _, images in my_share(batches[::2]):
                moments.add(*at_layer(model, layer, images))
            moments.close(centred=layer.bias is not None or owner in norms)
            for factor in TRIAL_DENSITIES:
                sparsity = 1 - (1 - target.sparsity) * factor / (1 + (1 - target.sparsity) * (factor - 1))
                weight, _ = solve(moments, None, partial(mask_at, sparsity, name), QUICK)
                shift = (as_rows(layer) - weight).double() @ moments.x * moments.centred
                change = {owner: (weight.reshape(layer.weight.shape).float(), shift)}
                trials[max(1, round(sparsity * weight.numel()))] = judge(change)
            variances = moments.xx.diagonal(dim1=1, dim2=2)[:, None]
            losses, order = (as_rows(layer, scores[name]) * variances).flatten().sort()
            scores[name] = calibrate(losses, trials)[order.argsort()].view(layer.weight.shape)
            progress.tick(owner)
        progress.close()
    first = distributed.as_on_main(choose(scores, target, previous))  # these fix each layer's count

    def chooser(name: str, saliency: Tensor, progress: float) -> Tensor:
        return mask_at(1 - int(first[name].sum()) / first[name].numel(), name, saliency, progress)

    refit(model, original, batches, [name.removesuffix(".weight") for name in names], choose=chooser)
    apply_masks(model.net, {name: first[name] for name, layer in layers.items() if layer not in running})
    return model
