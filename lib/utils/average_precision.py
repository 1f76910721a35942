"""The mean average precision (mAP) of pictures that have any number of labels each."""

import numpy as np


def _average_precision(scores: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """One label's average precision under each row of weights. It is NaN where no picture has the label."""
    order = np.argsort(-scores, kind="stable")
    thresholds = np.flatnonzero(np.diff(scores[order], append=-np.inf))  # pictures of equal score count together
    ranked = weights[:, order]
    hits = (ranked * labels[order]).cumsum(1)[:, thresholds]
    precisions = hits / ranked.cumsum(1)[:, thresholds].clip(min=1e-30)
    with np.errstate(invalid="ignore"):
        return (precisions * np.diff(hits, axis=1, prepend=0)).sum(1) / hits[:, -1]


def weighted_mean_average_precision(scores: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the mAP in percent for each row of `weights`, which has a weight for each picture.

    `scores` and `labels` are [pictures, labels]. A label is 0 or 1, or the probability that the picture has it. Labels
    that no picture has are left out of the mean. It is NaN if a score is, or if no picture has any label.
    """
    present = np.flatnonzero(labels.any(0))
    if not len(present) or not np.isfinite(scores).all():
        return np.full(len(weights), np.nan)
    each = [_average_precision(scores[:, column], labels[:, column], weights) for column in present]
    return 100 * np.mean(each, 0)


def mean_average_precision(scores: np.ndarray, labels: np.ndarray) -> float:
    """Return the `weighted_mean_average_precision` of pictures that count alike."""
    return float(weighted_mean_average_precision(scores, labels, np.ones((1, len(scores))))[0])
