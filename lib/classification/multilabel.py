"""Scoring pictures that have any number of labels: mAP, and how sure a figure or a difference of it is.

The doubt is measured by the Bayesian bootstrap (Rubin 1981), which weighs the pictures at random.
"""

import math

import numpy as np
import torch
from torch import Tensor

from .. import distributed
from ..data import Split
from ..models import Model
from ..utils import UserError, true_float32, weighted_mean_average_precision, wilson_interval

RESAMPLES, MOST_RESAMPLED_CELLS, FEWEST_RESAMPLES = 200, 10**8, 30


def resampled_map(logits: Tensor, labels: Tensor) -> tuple[float, np.ndarray]:
    """Return the mAP in percent, and its values under random weights. Equally many pictures get the same weights."""
    count = max(FEWEST_RESAMPLES, min(RESAMPLES, MOST_RESAMPLED_CELLS // labels.numel()))
    weights = np.random.default_rng(0).exponential(size=(1 + count, len(labels)))
    weights[0] = 1
    values = weighted_mean_average_precision(logits.double().cpu().numpy(), labels.double().cpu().numpy(), weights)
    return float(values[0]), values[1:]


def map_with_interval(logits: Tensor, labels: Tensor, independent_share: float) -> tuple[float, tuple[float, float]]:
    """Return the mAP and its 95% interval.

    That is Wilson's, for as many trials as would give a share the mAP's variance. A perfect ranking has no variance,
    so the trials are never more than the labels that the pictures have.
    """
    score, resampled = resampled_map(logits, labels)
    if math.isnan(score):
        return score, (score, score)
    positives = labels.sum(0)[labels.any(0)].double()
    trials = len(positives) ** 2 / float((1 / positives).sum())
    if resampled.var() > 1e-9:
        trials = min(trials, score * (100 - score) / resampled.var())
    return score, wilson_interval(score, max(1.0, trials * independent_share))


@torch.no_grad()
@true_float32()
def logits_of_split(model: Model, split: Split, batch_size: int) -> tuple[Tensor, Tensor, list[int]]:
    """Return the logits, the labels and the places of the pictures that can be read. All ranks must call it."""
    batches = split.numbered().batches(batch_size, shard=True)
    mine = [(model.eval()(images).float().cpu(), places.cpu()) for images, places in batches]
    parts = [part for share in distributed.gather(mine) for part in share]
    if not parts:
        raise UserError("none of the pictures to evaluate on could be read; check the files")
    logits, places = (torch.cat(column) for column in zip(*parts, strict=True))
    order = places.argsort()
    labels = torch.tensor([split.label(place) for place in places[order].tolist()])
    return logits[order], labels.float() if labels.ndim > 1 else labels, places[order].tolist()
