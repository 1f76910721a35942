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
from ..utils import UserError, interval_of_share, true_float32, weighted_mean_average_precision

RESAMPLES, MOST_RESAMPLED_CELLS, FEWEST_RESAMPLES = 200, 10**8, 30


def resampled_map(logits: Tensor, labels: Tensor) -> tuple[float, np.ndarray]:
    """Return the mAP in percent, and its values under random weights. Equally many pictures get the same weights."""
    count = max(FEWEST_RESAMPLES, min(RESAMPLES, MOST_RESAMPLED_CELLS // labels.numel()))
    weights = np.random.default_rng(0).exponential(size=(1 + count, len(labels)))
    weights[0] = 1
    values = weighted_mean_average_precision(logits.double().cpu().numpy(), labels.double().cpu().numpy(), weights)
    if logits.isnan().any():
        values[:] = math.nan
    return float(values[0]), values[1:]


def independent_trials(labels: Tensor) -> float:
    """Return the number of trials that an mAP is worth at most. A rare label weighs as much as a common one."""
    positives = labels.sum(0)[labels.any(0)].double()
    return len(positives) ** 2 / float((1 / positives).sum()) if len(positives) else 1.0


def map_with_interval(logits: Tensor, labels: Tensor, independent_share: float) -> tuple[float, tuple[float, float]]:
    """Return the mAP and its 95% interval."""
    score, resampled = resampled_map(logits, labels)
    if math.isnan(score):
        return score, (score, score)
    trials = independent_trials(labels) * independent_share
    return score, interval_of_share(score, resampled.var() / independent_share, trials)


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
