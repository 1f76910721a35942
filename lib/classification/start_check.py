"""Trying foreign weights against the labels before any work: their order of classes, their view, and their accuracy.

Nothing is ever mended here. Swapped folders look just like a wrong order, so only the user can say which it is.
"""

import math
import shlex
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data import CROP_FRACTION, IMAGENET_MEAN, IMAGENET_STD, PackedStore, Split, View, to_float
from ..models import Card, Predictor, cost_of, predictor_of
from ..utils import UserError, generator, log, mean_average_precision, true_float32

FEWEST_PICTURES, MOST_PICTURES = 192, 2000
AFFORDABLE_MACS, AFFORDABLE_PIXELS = 6 * 10**11, 2 * 10**7  # of a pass over the pictures: 330 for a ResNet-18
PICTURES_A_CLASS, PICTURES_A_CLASS_FOR_AN_ORDER, POOL = 4, 10, 8
BATCH = 32
CLEAR_LEAD = 2.58  # standard errors: one chance in 200
LEAST_VIEW_GAIN = 3.0  # points. Another view is often a little better than the one that a network was trained on
# Of the way from chance to a perfect score: what another order must reach, and what counts as near chance.
LEAST_SKILL_OF_AN_ORDER, NEAR_CHANCE = 0.3, 0.1
NORMALISATIONS = ((IMAGENET_MEAN, IMAGENET_STD), ((0.5,), (0.5,)), ((0.0,), (1.0,)), ((0.0,), (1 / 255,)))


def _marks(labels: Tensor, classes: int) -> Tensor:
    """A row of 0 and 1 for each picture."""
    return labels.float() if labels.ndim > 1 else F.one_hot(labels, classes).float()


def _scores(logits: Tensor, labels: Tensor) -> Tensor:
    """For each picture: 100 if its class is right, or the percentage of its labels that are."""
    if labels.ndim > 1:
        return 100 * ((logits > 0) == labels.bool()).float().mean(1)
    return 100.0 * (logits.argmax(1) == labels)


def _is_clear(gains: Tensor) -> bool:
    """Whether these changes of the pictures' scores are a gain that is no luck. For classes it is McNemar's test."""
    return bool(gains.sum() > CLEAR_LEAD * gains.square().sum().sqrt())


def _is_better_input(gains: Tensor) -> bool:
    return bool(gains.mean() >= LEAST_VIEW_GAIN) and _is_clear(gains)


def _sample(split: Split, count: int, each: int = PICTURES_A_CLASS) -> Split:
    """So many pictures, from as many classes as can have `each` of them."""
    pool = torch.randperm(len(split), generator=generator("start check"))[: POOL * count]
    if np.ndim(split.label(0)):
        return split.subset(pool[:count])
    labels = pd.Series([split.label(place) for place in pool.tolist()])
    turns = pd.DataFrame({"turn": labels.groupby(labels).cumcount() // each, "class": pd.factorize(labels)[0]})
    return split.subset(pool[turns.sort_values(["turn", "class"]).index[:count].tolist()].sort().values)


class _Pictures:
    """A sample of labelled pictures, which is decoded once for each view."""

    def __init__(self, split: Split, view: View) -> None:
        self.usual_view = view
        store = PackedStore(len(split))
        places, images = zip(*((place, store.keep(x)) for x, place in split.numbered().batches(BATCH)), strict=True)
        self.readable = split.subset(torch.cat(places).cpu())
        labels = torch.tensor([self.readable.label(place) for place in range(len(self.readable))])
        self.labels, self._images = labels, {repr(view): [image for batch in images for image in batch]}

    def logits(self, model: Predictor, rows: Tensor | None = None) -> Tensor:
        """The model's outputs for all of the pictures, or for these, in the view of its card."""
        view = model.card.view
        if repr(view) not in self._images:
            store, batches = PackedStore(len(self.readable)), self.readable.viewed(view).batches(BATCH)
            self._images[repr(view)] = [image for images, _ in batches for image in store.keep(images)]
        images, rows = self._images[repr(view)], torch.arange(len(self.labels)) if rows is None else rows
        batches_of_rows = (torch.stack([to_float(images[row]) for row in part.tolist()]) for part in rows.split(BATCH))
        return torch.cat([model(batch).float().cpu() for batch in batches_of_rows])


def _assigned_outputs(logits: Tensor, labels: Tensor, movable: Tensor) -> Tensor:
    """For each class, the output that fits it best. Only the `movable` classes change places, among themselves."""
    from scipy.optimize import linear_sum_assignment

    marks, outputs = _marks(labels, logits.shape[1])[:, movable], torch.arange(logits.shape[1])
    shares = (logits.sigmoid() if labels.ndim > 1 else logits.softmax(1))[:, movable]
    if labels.ndim > 1:  # a common label's output is high on most pictures, so correlations are compared
        marks, shares = (F.normalize(x - x.mean(0), dim=0) for x in (marks, shares))
    fits = (marks.T @ shares).nan_to_num() + 1e-6 * torch.eye(len(movable))
    outputs[movable] = movable[linear_sum_assignment(fits.numpy(), maximize=True)[1]]
    return outputs


def _skill(logits: Tensor, labels: Tensor) -> tuple[float, float, float]:
    """The mean accuracy over the classes or the mAP, what chance gives, and the standard error at chance: as shares."""
    counts = _marks(labels, logits.shape[1]).sum(0)
    present = counts > 0
    if labels.ndim > 1:
        score = mean_average_precision(logits.numpy(), labels.numpy()) / 100
        chance = float(counts[present].mean() / len(labels))
    else:
        hits = torch.zeros(len(counts)).index_add(0, labels, (logits.argmax(1) == labels).float())
        score, chance = float((hits / counts)[present].mean()), 1 / logits.shape[1]
    variance = chance * (1 - chance) * float((1 / counts[present]).mean()) / max(1, int(present.sum()))
    return score, chance, math.sqrt(variance)


def _is_misordered(logits: Tensor, labels: Tensor, movable: Tensor) -> bool:
    """An order that is fitted to a few pictures flatters them, so each half is scored under the other half's."""
    by_class = labels.argsort(stable=True) if labels.ndim == 1 else torch.arange(len(labels))
    halves, reordered = (by_class[::2], by_class[1::2]), logits.clone()
    for fitted, scored in (halves, halves[::-1]):
        reordered[scored] = logits[scored][:, _assigned_outputs(logits[fitted], labels[fitted], movable)]
    score, chance, _ = _skill(reordered, labels)
    gains = _scores(reordered, labels) - _scores(logits, labels)
    return _is_clear(gains) and score >= chance + LEAST_SKILL_OF_AN_ORDER * (1 - chance)


def _other_inputs(card: Card, may_crop: bool) -> list[Card]:
    """The cards that differ in one of the usual ways: in the crop, the normalisation, or the order of the colours."""
    crops = ((True, 1.0), (False, 1.0), (False, CROP_FRACTION)) if may_crop and not card.border else ()
    cards = [replace(card, squash=squash, crop_fraction=share) for squash, share in crops]
    for normalisation in NORMALISATIONS:
        mean, std = (list(x) if len(x) == card.channels else [sum(x) / len(x)] * card.channels for x in normalisation)
        cards.append(replace(card, mean=mean, std=std))
    cards += [replace(card, bgr=not card.bgr)] if card.channels == 3 else []
    return [other for other in cards if other != card]


def _with_card(model: Predictor, card: Card) -> Predictor:
    other = predictor_of(model.net, card).to(model.mean.device)
    other.channels_last = model.channels_last
    return other.eval()


def _input_flags(card: Card, given: Card) -> list[str]:
    """The flags that turn the `given` card's input into this one's."""
    words = []
    if card.squash != given.squash:
        words.append("--squash" if card.squash else "--no-squash")
    if card.crop_fraction != given.crop_fraction:
        words += ["--crop-fraction", f"{card.crop_fraction:g}"]
    if (card.mean, card.std) != (given.mean, given.std):
        for name, numbers in (("--mean", card.mean), ("--std", card.std)):
            words += [name, *(f"{number:.6g}" for number in (numbers if len(set(numbers)) > 1 else numbers[:1]))]
    if card.bgr != given.bgr:
        words.append("--bgr" if card.bgr else "--no-bgr")
    return words


class _Reading:
    """The weights under one input, with their outputs in the given order, or in another if that is clearly better."""

    def __init__(self, model: Predictor, pictures: _Pictures, movable: Tensor) -> None:
        self.model, self.pictures, self.movable = model, pictures, movable
        self.logits, labels = pictures.logits(model), pictures.labels
        self.is_reordered = len(labels) > 1 and _is_misordered(self.logits, labels, movable)
        self.outputs = torch.arange(self.logits.shape[1])  # for each class
        if self.is_reordered:
            self.outputs = _assigned_outputs(self.logits, labels, movable)
        self.scores = _scores(self.logits[:, self.outputs], labels)

    def _may_gain(self, model: Predictor) -> bool:
        """The pictures that are wrong come first. After them the gain can only shrink, so most inputs fail early."""
        gains = 100 - self.scores  # at best
        for rows in self.scores.argsort(stable=True).split(BATCH):
            if not _is_better_input(gains):
                return False
            logits = self.pictures.logits(model, rows)[:, self.outputs]
            gains[rows] = _scores(logits, self.pictures.labels[rows]) - self.scores[rows]
        return _is_better_input(gains)

    def with_best_input(self, may_crop: bool) -> "_Reading":
        """Change one thing about the input at a time, for as long as that is clearly better."""
        models = [_with_card(self.model, card) for card in _other_inputs(self.model.card, may_crop)]
        score, chance, _ = _skill(self.logits[:, self.outputs], self.pictures.labels)
        if score > chance + LEAST_SKILL_OF_AN_ORDER * (1 - chance):  # below that, a wrong input may hide a wrong order
            models = [*filter(self._may_gain, models)]
        others = [_Reading(model, self.pictures, self.movable) for model in models]
        better = [other for other in others if _is_better_input(other.scores - self.scores)]
        return max(better, key=lambda other: float(other.scores.mean())).with_best_input(may_crop) if better else self


def _right_order(model: Predictor, split: Split, pictures: _Pictures, movable: Tensor) -> Tensor:
    """Each class needs several pictures to find its output, so a data set of many classes is sampled again."""
    count = PICTURES_A_CLASS_FOR_AN_ORDER * len(movable)
    if len(pictures.labels) < min(count, len(split)):
        pictures = _Pictures(_sample(split, count, PICTURES_A_CLASS_FOR_AN_ORDER), pictures.usual_view)
    return _assigned_outputs(pictures.logits(model), pictures.labels, movable)


@torch.no_grad()
@true_float32()
def check_against_labels(
    model: Predictor, split: Split, source: str, *, tries_inputs: bool, may_crop: bool, needs_accuracy: bool
) -> None:
    """Raise a UserError if another order of the classes or another input is clearly better. This rank works alone.

    With `needs_accuracy`, also if the model is near chance. `may_crop` is for pictures that are still uncropped.
    """
    card, model = model.card, _with_card(model, model.card)
    affordable = min(AFFORDABLE_MACS // max(1, cost_of(model).macs), AFFORDABLE_PIXELS // math.prod(card.view.shape))
    count = min(MOST_PICTURES, max(FEWEST_PICTURES, affordable))
    pictures = _Pictures(_sample(split, count), card.view)
    labels, pool = pictures.labels, split.sample(POOL * count)
    pool_labels = torch.tensor([pool.label(place) for place in range(len(pool))])
    movable = _marks(torch.cat([labels, pool_labels]), len(card.classes)).any(0).nonzero()[:, 0]
    given = _Reading(model, pictures, movable)
    logits, reading = given.logits, given.with_best_input(may_crop) if tries_inputs else given

    right = "labels" if labels.ndim > 1 else "pictures"
    found = f"on {len(labels)} pictures, {source} gets {_scores(logits, labels).mean():.1f}% of the {right} right"
    if reading is not given or reading.is_reordered:
        order_flags = []
        if reading.is_reordered:
            outputs = _right_order(reading.model, split, pictures, movable)
            order_flags = ["--classes", *(card.classes[place] for place in outputs.argsort().tolist())]
        flags = shlex.join([*_input_flags(reading.model.card, card), *order_flags])
        swapped = " (if that order is not the network's, the folders or labels are swapped)" if order_flags else ""
        raise UserError(
            f"{found}, and {reading.scores.mean():.1f}% with `{flags}`; give these flags{swapped}, "
            "or --no-check-start to go on as it is"
        )
    score, chance, error = _skill(logits, labels)
    margin = max(min(NEAR_CHANCE * (1 - chance), 2 * chance), min(2 * error, (1 - chance) / 2))
    if needs_accuracy and not score >= chance + margin:
        raise UserError(
            f"{found}, which is near chance, so it has no accuracy to keep; check --dataset, --model, --classes, "
            "--image-size, --mean and --std, or train it by train_cifar.py, or give --no-check-start"
        )
    log(f"{found}; no other order of the classes{' and no other usual input' * tries_inputs} is clearly better")
