"""Fitting a new head to the features of a trained backbone, by logistic regression.

A random head's gradients would distort the features, so this comes before any fine-tuning (Kumar et al. 2022).
"""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import distributed
from ..data import Data, Split, listed_ids, pack_ids
from ..layers import apply_masks, evaluating, forward_hooks, masks_of
from ..models import Predictor
from ..training import rough_precision
from ..utils import Progress, log, true_float32

MOST_IMAGES, MOST_PER_CLASS = 10_000, 20  # the head is fitted to the larger of these two numbers of pictures
MIRRORED_BELOW = 2000  # pictures, whose mirror images then count too
RIDGE = 0.002  # against the summed loss, for features whose mean square norm is 1
ITERATIONS = 200


@torch.no_grad()
@true_float32()
def _features(model: Predictor, data: Data, split: Split, batch_size: int) -> tuple[list[Tensor], Tensor]:
    """For each head, what it reads of each picture, and the labels. A map is averaged over its positions."""
    split = split.sample(max(MOST_IMAGES, MOST_PER_CLASS * len(data.classes)))
    heads = [model.net.get_submodule(name) for name in model.heads]
    seen: dict[nn.Module, list[Tensor]] = {head: [] for head in heads}
    labels: list[Tensor] = []

    def note(head: nn.Module, x: Tensor, _: Tensor) -> None:
        x = x.movedim(-1, 1) if isinstance(head, nn.Linear) else x
        seen[head].append(x.float().reshape(*x.shape[:2], -1).mean(2).cpu())

    progress = Progress(-(-len(split) // (batch_size * distributed.world_size())), unit="batch")
    with forward_hooks(heads, note), evaluating(model), rough_precision(model):
        for images, own_labels in split.batches(batch_size, shard=True):
            for view in (images, images.flip(3)) if data.flips and len(data.train) < MIRRORED_BELOW else (images,):
                model(view)
                labels.append(own_labels.cpu())
            progress.tick("reading features")
    progress.close()

    def of_all_ranks(parts: list[Tensor]) -> Tensor:
        return torch.cat([part for share in distributed.gather(parts) for part in share]).to(model.mean.device)

    return [of_all_ranks(seen[head]) for head in heads], of_all_ranks(labels)


@torch.enable_grad()
def _logistic_regression(features: Tensor, labels: Tensor, classes: int, has_bias: bool) -> tuple[Tensor, Tensor]:
    """The labels are classes, or a row of 0 and 1 for each picture."""
    criterion: Any = F.binary_cross_entropy_with_logits if labels.ndim > 1 else F.cross_entropy
    mean = features.mean(0) * has_bias
    scale = (features - mean).square().sum(1).mean().sqrt().clamp_min(1e-12)
    features = (features - mean) / scale
    weight, bias = features.new_zeros(classes, features.shape[1]), features.new_zeros(classes)
    optimizer = torch.optim.LBFGS(
        [weight.requires_grad_(), bias.requires_grad_()],
        max_iter=ITERATIONS,
        history_size=10,
        line_search_fn="strong_wolfe",
    )

    def loss() -> Tensor:
        optimizer.zero_grad()
        total = criterion(F.linear(features, weight, bias * has_bias), labels, reduction="sum")
        total = total + RIDGE / 2 * (weight.square().sum() + bias.square().sum())
        total.backward()
        return total

    optimizer.step(loss)
    return weight.detach() / scale, bias.detach() - weight.detach() @ mean / scale


@true_float32()
def _fit(model: Predictor, features: list[Tensor], labels: Tensor) -> None:
    labels = labels[:, None].float() if model.card.one_output else labels
    for head, own in zip(map(model.net.get_submodule, model.heads), features, strict=True):
        weight, bias = head.get_parameter("weight"), getattr(head, "bias", None)
        fitted, shift = _logistic_regression(own, labels, len(weight), bias is not None)
        with torch.no_grad():
            weight.copy_(fitted.view(*fitted.shape, *[1] * (weight.ndim - 2)) / weight.shape[2:].numel())
            if bias is not None:
                bias.copy_(shift)
        distributed.copy_from_main(parameter.data for parameter in head.parameters())
    apply_masks(model.net, masks_of(model.net))
    model.round_weights()
    model.card = replace(model.card, untrained_head=False)


def fit_linear_probe(model: Predictor, data: Data, batch_size: int = 128) -> tuple[list[Tensor], Tensor]:
    """Fit the model's head to the training pictures, in place, and return their features. All ranks must call it."""
    log("fitting the new head to the backbone's features")
    _fit(model, *(seen := _features(model, data, data.train, batch_size)))
    return seen


def fit_linear_probes(model: Predictor, data: Data, batch_size: int = 128) -> Predictor:
    """`fit_linear_probe`, and return a copy whose head has also learnt from the pictures that were held out.

    The model itself is returned if there are pictures enough, or if the data came with their own validation split.
    """
    features, labels = fit_linear_probe(model, data, batch_size)
    if data.val is None or "val_fraction" not in data.split or len(data.train) >= MOST_IMAGES:
        return model
    more_features, more_labels = _features(model, data, data.val, batch_size)
    whole = copy.deepcopy(model)
    _fit(
        whole, [torch.cat(pair) for pair in zip(features, more_features, strict=True)], torch.cat([labels, more_labels])
    )
    seen = pack_ids(np.concatenate([listed_ids([model.card.split]), data.val.ids]))
    whole.card = replace(whole.card, split=model.card.split | {"seen": seen, "val_fraction": 0.0})
    return whole
