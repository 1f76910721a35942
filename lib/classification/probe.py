"""Fitting a new head to the features of a trained backbone, by logistic regression, or after a cut tail by ridge.py.

A random head's gradients would distort the features, so this comes before any fine-tuning (Kumar et al. 2022).
"""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .. import distributed
from ..data import Data, Split, listed_ids, pack_ids
from ..layers import apply_masks, evaluating, masks_of, tail_of
from ..models import Predictor
from ..training import rough_precision
from ..utils import Progress, generator, log, true_float32
from .ridge import ridge_head

MOST_IMAGES, MOST_PER_CLASS = 10_000, 20  # the head is fitted to the larger of these two numbers of pictures
MIRRORED_BELOW = 2000  # pictures, whose mirror images then count too
RIDGE = 0.002  # against the summed loss, for features whose mean square norm is 1
ITERATIONS = 200
TOLERANCE_PER_CLASS = 1e-4  # the fit ends when a step lowers the summed loss by less
FOLDS = 5
HeadWeights = list[list[Tensor]]  # for each of a model's heads: its weight [output, feature], and its bias


@torch.no_grad()
@true_float32()
def _features(model: Predictor, data: Data, split: Split, batch_size: int) -> tuple[Tensor, Tensor]:
    """What the heads read of each picture, and the labels."""
    split = split.sample(max(MOST_IMAGES, MOST_PER_CLASS * len(data.classes)))
    # A ridge head is calibrated by leaving each picture out, which its mirror image would defeat.
    is_mirrored = data.flips and len(data.train) < MIRRORED_BELOW and not tail_of(model.net)
    backbone, features, labels = model.as_backbone(), list[Tensor](), list[Tensor]()
    progress = Progress(-(-len(split) // (batch_size * distributed.world_size())), unit="batch")
    with evaluating(model), rough_precision(model):
        for images, batch_labels in split.batches(batch_size, shard=True):
            for view in (images, images.flip(3)) if is_mirrored else (images,):
                features.append(backbone(view).float().cpu())
                labels.append(batch_labels.cpu())
            progress.tick("reading features")
    progress.close()

    def of_all_ranks(parts: list[Tensor]) -> Tensor:
        return torch.cat([part for share in distributed.gather(parts) for part in share]).to(model.mean.device)

    return of_all_ranks(features), of_all_ranks(labels)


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
        tolerance_change=TOLERANCE_PER_CLASS * classes,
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


def _features_by_head(model: Predictor, features: Tensor) -> tuple[Tensor, ...]:
    return features.split([model.net.get_submodule(name).get_parameter("weight").shape[1] for name in model.heads], 1)


@true_float32()
def fitted_heads(model: Predictor, features: Tensor, labels: Tensor) -> HeadWeights:
    """Return the weight and the bias that each of the model's heads learns from these `Predictor.features`."""
    labels = labels[:, None].float() if model.card.one_output else labels
    fitted = []
    for name, inputs in zip(model.heads, _features_by_head(model, features), strict=True):
        has_bias = getattr(model.net.get_submodule(name), "bias", None) is not None
        if has_bias and tail_of(model.net):
            fitted.append(list(ridge_head(inputs, labels, model.card.output_count)))
        else:
            fitted.append(list(_logistic_regression(inputs, labels, model.card.output_count, has_bias)))
    return fitted


@true_float32()
def logits_under(model: Predictor, heads: HeadWeights, features: Tensor) -> Tensor:
    """Return the logits that the model would give under these heads."""
    inputs = _features_by_head(model, features)
    logits = torch.stack([F.linear(x, weight, bias) for x, (weight, bias) in zip(inputs, heads, strict=True)]).mean(0)
    return torch.cat([torch.zeros_like(logits), logits], 1) if model.card.one_output else logits


def cross_fitted_logits(model: Predictor, features: Tensor, labels: Tensor, groups: np.ndarray) -> Tensor:
    """Return each picture's logits under heads that have learnt neither from it, nor from the rest of its group."""
    _, first_places, group_numbers = np.unique(groups, return_index=True, return_inverse=True)
    shuffled = torch.randperm(len(first_places), generator=generator("folds"))
    classes = (labels if labels.ndim == 1 else labels.argmax(1)).cpu()[first_places]
    by_class = shuffled[classes[shuffled].argsort(stable=True)]  # so each fold gets its share of every class
    folds = (by_class.argsort() % FOLDS)[group_numbers].to(features.device)
    logits = features.new_zeros(len(features), len(model.card.classes))
    for fold in range(min(FOLDS, len(first_places)) if len(first_places) > 1 else 0):
        is_held_out = folds == fold
        heads = fitted_heads(model, features[~is_held_out], labels[~is_held_out])
        logits[is_held_out] = logits_under(model, heads, features[is_held_out])
    return logits


@torch.no_grad()
def set_heads(model: Predictor, heads: HeadWeights) -> None:
    """Give the model these heads, in place. All ranks must call it, and get rank 0's."""
    for name, (fitted, shift) in zip(model.heads, heads, strict=True):
        head = model.net.get_submodule(name)
        weight, bias = head.get_parameter("weight"), getattr(head, "bias", None)
        weight.copy_(fitted.view(*fitted.shape, *[1] * (weight.ndim - 2)) / weight.shape[2:].numel())
        if bias is not None:
            bias.copy_(shift)
        distributed.copy_from_main(parameter.data for parameter in head.parameters())
    apply_masks(model.net, masks_of(model.net))
    model.round_weights()
    model.card = replace(model.card, untrained_head=False)


def fit_linear_probe(model: Predictor, data: Data, batch_size: int = 128) -> tuple[Tensor, Tensor]:
    """Fit the model's head to the training pictures, in place, and return their features. All ranks must call it."""
    log("fitting the new head to the backbone's features")
    features, labels = _features(model, data, data.train, batch_size)
    set_heads(model, fitted_heads(model, features, labels))
    return features, labels


def fit_linear_probes(model: Predictor, data: Data, batch_size: int = 128) -> Predictor:
    """`fit_linear_probe`, and return a copy whose head has also learnt from the pictures that were held out.

    The model itself is returned if there are pictures enough, or if the data came with their own validation split.
    """
    features, labels = fit_linear_probe(model, data, batch_size)
    if data.val is None or "val_fraction" not in data.split or len(data.train) >= MOST_IMAGES:
        return model
    more_features, more_labels = _features(model, data, data.val, batch_size)
    whole = copy.deepcopy(model)
    set_heads(whole, fitted_heads(whole, torch.cat([features, more_features]), torch.cat([labels, more_labels])))
    seen = pack_ids(np.concatenate([listed_ids([model.card.split]), data.val.ids]))
    whole.card = replace(whole.card, split=model.card.split | {"seen": seen, "val_fraction": 0.0})
    return whole
