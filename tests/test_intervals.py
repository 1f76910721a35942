"""How often each kind of 95% interval covers the truth, from 30 examples up."""

import itertools

import numpy as np
import pytest
import torch
from scipy import stats

from lib.classification import map_with_interval
from lib.detection.wider import GroundTruth, average_precision
from lib.tasks import Drop, detector, map_drop
from lib.utils import mean_average_precision, mean_interval, wilson_interval

LEAST = 0.93


def covers(interval, truth):
    return interval[0] - 1e-9 <= truth <= interval[1] + 1e-9


def of_drop(drop):
    return drop.result()["drop_low"], drop.result()["drop_high"]


@pytest.mark.parametrize("count", [30, 47, 100, 1000])
def test_an_accuracy(count):
    """The sum over all outcomes is exact. Wilson's coverage dips just below 93% at a few accuracies."""
    hits = np.arange(count + 1)
    low, high = np.array([wilson_interval(100 * k / count, count) for k in hits]).T / 100
    truths = np.linspace(0.5, 0.9999, 2000)[:, None]
    coverage = (stats.binom.pmf(hits, count, truths) * ((low <= truths) & (truths <= high))).sum(1)
    assert coverage.mean() >= 0.95 - 1e-3
    assert coverage.min() >= 0.92
    assert (coverage >= LEAST).mean() > 0.97


@pytest.mark.parametrize("count", [30, 100, 1000])
@pytest.mark.parametrize(("broken", "fixed"), [(0.1, 0), (1, 0), (2, 0), (3, 0), (4, 0), (2, 2), (6, 3), (10, 8)])
def test_a_paired_drop_of_top1(count, broken, fixed):
    """So many pictures are expected to break and to be fixed. The sum over all outcomes is exact."""
    covered, shares = 0.0, [broken / count, fixed / count, 1 - (broken + fixed) / count]
    for b, c in itertools.product(range(26), range(22 if fixed else 1)):
        if b + c <= count and (chance := stats.multinomial.pmf([b, c, count - b - c], count, shares)) > 1e-5:
            place = torch.arange(count)
            drop = Drop.of_correct_answers(place >= c, (place < c) | (place >= b + c))
            covered += chance * covers(of_drop(drop), 100 * (broken - fixed) / count)
    assert covered >= LEAST


def test_the_paired_interval_is_tangos():
    """The score statistic, with its nuisance parameter found by brute force, is 1.96 at both ends."""
    count, b, c = 200, 9, 3

    def score(drop):
        grid = np.linspace(max(0, -drop) + 1e-9, (1 - drop) / 2 - 1e-9, 200_001)
        fixed = grid[
            (b * np.log(grid + drop) + c * np.log(grid) + (count - b - c) * np.log(1 - 2 * grid - drop)).argmax()
        ]
        return (b - c - count * drop) / np.sqrt(count * (2 * fixed + drop * (1 - drop)))

    place = torch.arange(count)
    low, high = of_drop(Drop.of_correct_answers(place >= c, (place < c) | (place >= b + c)))
    assert [score(low / 100), score(high / 100)] == pytest.approx([1.96, -1.96], abs=2e-3)


SCORES = {
    "normal": (lambda rng, n: rng.normal(3, 1, n), 3),
    "an absolute error": (lambda rng, n: rng.exponential(1, n), 1),
    "a squared error": (lambda rng, n: rng.chisquare(1, n), 1),
    "long-tailed": (lambda rng, n: rng.lognormal(0, 1, n), np.exp(0.5)),
    "nearly always right": (lambda rng, n: 100.0 * (rng.random(n) < 0.97), 97),
}


@pytest.mark.parametrize("count", [30, 200])
@pytest.mark.parametrize("kind", SCORES)
def test_a_mean_score_and_its_drop(kind, count):
    rng, (draw, truth) = np.random.default_rng(0), SCORES[kind]
    samples = [draw(rng, count) for _ in range(1500)]
    assert np.mean([covers(mean_interval(x.mean(), x.std(), count, x.min(), x.max()), truth) for x in samples]) >= LEAST
    largest = 100 if truth == 97 else 0
    assert np.mean([covers(of_drop(Drop.of_losses(torch.tensor(x), largest)), truth) for x in samples]) >= LEAST


def test_no_example_and_nan_prove_nothing():
    for losses in (torch.zeros(0), torch.tensor([0, 0, torch.nan])):
        assert not Drop.of_losses(losses).at_most(0.9) <= 1e9


def tagged_pictures(rng, count, quality, noise):
    labels = rng.random((count, 3)) < [0.5, 0.3, 0.2]
    logits = quality * labels + rng.normal(size=labels.shape)
    return [*map(torch.tensor, (logits, logits + noise * rng.normal(size=labels.shape), labels.astype(float)))]


@pytest.mark.parametrize(("count", "quality", "noise"), [(30, 1.5, 0.5), (30, 4, 0.3), (150, 2, 0.05), (150, 1, 1)])
def test_map_and_its_drop(count, quality, noise):
    rng = np.random.default_rng(0)
    before, after, labels = (x.numpy() for x in tagged_pictures(rng, 200_000, quality, noise))
    truths = [mean_average_precision(logits, labels) for logits in (before, after)]
    samples = [tagged_pictures(rng, count, quality, noise) for _ in range(300)]
    assert np.mean([covers(map_with_interval(x, y, 1.0)[1], truths[0]) for x, _, y in samples]) >= LEAST
    drops = [map_drop(after, before, labels, 1.0) for before, after, labels in samples]
    assert np.mean([covers(of_drop(drop), truths[0] - truths[1]) for drop in drops]) >= LEAST


def face_curves(rng, count, missed, lost):
    """Pictures have one to three faces. The second detector loses whole pictures."""
    truths, before, after = {}, {}, {}
    for key in map(str, range(count)):
        boxes = np.array([[100.0 * n, 0, 50, 50] for n in range(rng.integers(1, 4))])
        truths[key] = GroundTruth(boxes, {"ap": np.ones(len(boxes), bool)})
        found = np.column_stack([boxes, rng.uniform(0.4, 1, len(boxes))])[rng.random(len(boxes)) > missed]
        false = np.array([[900, 0, 50, 50, rng.uniform(0, 0.7)]])[: int(rng.random() < 2 * missed)]
        before[key] = np.vstack([found, false])
        after[key] = false if rng.random() < lost else before[key]
    return [average_precision(predictions, truths)["ap"] for predictions in (before, after)]


@pytest.mark.parametrize(("missed", "lost"), [(0.005, 0.01), (0.03, 0.05), (0.3, 0.1)])
def test_a_detectors_ap_and_its_drop(missed, lost):
    rng = np.random.default_rng(0)
    before, after = (curve.ap for curve in face_curves(rng, 8000, missed, lost))
    samples = [face_curves(rng, 30, missed, lost) for _ in range(120)]
    assert np.mean([covers(curves[0].interval, before) for curves in samples]) >= LEAST
    assert np.mean([covers(of_drop(detector._drop(*curves)), before - after) for curves in samples]) >= LEAST
