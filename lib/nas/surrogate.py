"""Guessing which architectures are worth scoring: Gaussian process regression on genes and cost, with the upper
confidence bound of Srinivas et al. (2010)."""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from ..models import Cost

LENGTH_SCALES = (0.25, 0.5, 1.0)  # the share of the genes over which the likeness of two architectures falls to 1/e
NOISES = (0.01, 0.1, 0.5)
COST_WEIGHT = 0.25
UCB_DEVIATIONS = 1.0  # deviations above the mean


def _normal_scores(sort_keys: Sequence[tuple[float, ...]]) -> np.ndarray:
    """Ranks on a normal scale. Raw accuracies have a long tail of failures, which would take up the whole fit."""
    ordered = sorted(sort_keys)
    shares = [
        (bisect_left(ordered, merit) + bisect_right(ordered, merit)) / (2 * len(sort_keys)) for merit in sort_keys
    ]
    return np.array([NormalDist().inv_cdf(share) for share in shares])


def _distances(genes: np.ndarray, scored_count: int) -> np.ndarray:
    """[all, known] in [0, 1]. Half counts genes that differ, and half by how much: choices are often in order."""
    varying = genes[:, np.ptp(genes, axis=0) > 0]
    total = np.zeros((len(genes), scored_count))
    for gene in varying.T:
        gaps = np.abs(gene[:, None] - gene[:scored_count])
        total += (gaps > 0) + gaps / np.ptp(gene)
    return total / (2 * max(1, varying.shape[1]))


def upper_confidence_bounds(
    genes: Sequence[Sequence[int]], costs: Sequence[Cost], sort_keys: Sequence[tuple[float, ...]]
) -> list[float]:
    """Rate how promising each unscored architecture is. The first ones are scored, with these `sort_keys`."""
    scored_count, targets = len(sort_keys), _normal_scores(sort_keys)
    distances, sizes = _distances(np.array(genes), scored_count), np.log1p(np.array(costs, dtype=float))
    sizes = (sizes - sizes.mean(0)) / (sizes.std(0) + 1e-9)
    trend = 1 + COST_WEIGHT * sizes @ sizes[:scored_count].T

    def fit(length_scale: float, noise: float) -> tuple[float, float, np.ndarray]:
        covariance = (
            np.exp(-distances[:scored_count] / length_scale) + trend[:scored_count] + noise * np.eye(scored_count)
        )
        amplitude = max(1e-9, targets @ np.linalg.solve(covariance, targets) / scored_count)
        return scored_count * np.log(amplitude) + np.linalg.slogdet(covariance)[1], amplitude, covariance

    fits = {choice: fit(*choice) for choice in itertools.product(LENGTH_SCALES, NOISES)}
    choice = min(fits, key=lambda choice: round(fits[choice][0], 6))  # the highest marginal likelihood
    _, amplitude, covariance = fits[choice]
    cross_covariance = np.exp(-distances[scored_count:] / choice[0]) + trend[scored_count:]
    weights = np.linalg.solve(covariance, cross_covariance.T).T
    variance = 2 + COST_WEIGHT * (sizes[scored_count:] ** 2).sum(1) - (weights * cross_covariance).sum(1)
    # Rounded, so that the last bits of a library's sums cannot make the ranks choose differently.
    return (weights @ targets + UCB_DEVIATIONS * np.sqrt(amplitude * variance.clip(0))).round(6).tolist()
