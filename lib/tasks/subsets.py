"""Which pictures judge a search's classifiers, and which of them teach a new head. Each is decoded once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..classification import HeadWeights, cross_fitted_logits, fitted_heads, logits_under
from ..data import Data, PackedStore, Split, is_among, listed_ids
from ..models import Predictor
from ..utils import UserError, generator, log
from .classifier import ClassLabelTask

MOST_PICTURES, MOST_BYTES = 10_000, 6 * 10**8  # of each split that is kept in memory
FEWEST_PER_CLASS = 20  # that a sample of the training pictures keeps
FEWEST_TEST_PICTURES = 60  # with fewer, the search takes none of them
ENOUGH_UNSEEN_PICTURES = 1000  # of unseen pictures. Then those that the start has learnt from add nothing
BATCH_SIZE = 8  # on a CPU, larger batches only take more memory


class PictureSubset(NamedTuple):
    """Some pictures, and what they are used for."""

    split: Split
    judges: bool
    teaches: bool
    is_unseen: bool  # by the start


def _sample(split: Split, data: Data, keeps_rare_classes: bool = False, most: int = MOST_PICTURES) -> Split:
    """As many pictures as may be kept in memory."""
    count = min(most, MOST_BYTES // (data.channels * data.view.shape[0] * data.view.shape[1]))
    if len(split) <= count or not keeps_rare_classes:
        return split.sample(count)
    order = torch.randperm(len(split), generator=generator("sample")).tolist()
    counts, first, rest = np.zeros(len(data.classes), int), list[int](), list[int]()
    for place in order:
        label = split.label(place)
        classes = np.flatnonzero(label) if isinstance(label, list) else [label]
        counts[classes] += 1
        (first if (counts[classes] <= FEWEST_PER_CLASS).any() else rest).append(place)
    return split.subset(torch.tensor(sorted(first + rest[: max(0, count - len(first))])))


def _take_half_of_test(data: Data) -> Split:
    """Remove every second group of each class from the test set, and return those."""
    test = data.test
    _, first_places, group_numbers = np.unique(test.groups, return_index=True, return_inverse=True)
    shuffled = torch.randperm(len(first_places), generator=generator("half of the test")).numpy()
    labels = np.array(
        [np.argmax(label) if isinstance(label, list) else label for label in map(test.label, first_places)]
    )
    by_class = shuffled[labels[shuffled].argsort(kind="stable")]
    is_taken = torch.from_numpy(by_class.argsort()[group_numbers] % 2 == 1)
    data.test = test.subset((~is_taken).nonzero()[:, 0])
    log(
        f"the start has learnt from all pictures but the test set's, so {int(is_taken.sum())} of those choose the "
        f"file, and only the other {len(data.test)} test it. To keep the test set whole, add other pictures in val/"
    )
    return test.subset(is_taken.nonzero()[:, 0])


def parts_for_new_head(task: ClassLabelTask, most: int = MOST_PICTURES) -> list[PictureSubset]:
    """Return the training and the validation pictures, at most so many of each. All of them judge."""
    data = task.data
    if data.is_unlabelled:
        raise UserError("a new head needs labels; give --dataset a folder of pictures for each class")
    seen, val = listed_ids(task.data_spec.earlier), data.val or data.seen_val
    splits = [(_sample(data.train, data, keeps_rare_classes=True, most=most), True)]
    if val:
        splits.append((_sample(val, data, most=most), "val_fraction" in data.split and val.metric != "agreement"))
    return [PictureSubset(split, True, teaches, not is_among(split.ids, seen).any()) for split, teaches in splits]


def _parts_for_trained_head(
    task: ClassLabelTask, start: Predictor, has_students: bool, may_cut_tail: bool
) -> list[PictureSubset]:
    data = task.data
    if data.is_unlabelled:
        task.validate_by_agreement_with(start)
    has_new_heads = has_students or may_cut_tail
    train = (
        [PictureSubset(_sample(data.train, data, keeps_rare_classes=True), False, True, False)] if has_new_heads else []
    )
    if data.is_unlabelled or not data.seen_val:
        return [PictureSubset(_sample(task.held_out_images(), data), True, False, not data.seen_val), *train]
    seen_val = _sample(data.seen_val, data)
    has_own_test = "test_fraction" not in data.split or bool(task.start.weights and task.start.weights.card)
    fewest = FEWEST_TEST_PICTURES if has_students else 2 * ENOUGH_UNSEEN_PICTURES
    if not has_own_test or len(np.unique(data.test.groups)) < fewest:
        return [PictureSubset(seen_val, True, False, False), *train]
    half = _sample(_take_half_of_test(data), data)
    if len(half) < ENOUGH_UNSEEN_PICTURES:
        return [PictureSubset(half, True, False, True), PictureSubset(seen_val, True, True, False), *train]
    return [PictureSubset(half, True, False, True), *train]


def choose_parts(task: ClassLabelTask, start: Predictor, has_students: bool, may_cut_tail: bool) -> list[PictureSubset]:
    """Return the pictures of a search, with those that judge first. All ranks must call it.

    It may take half of the task's test set, which then has only the other half.
    """
    if start.card.untrained_head:
        return parts_for_new_head(task)
    return _parts_for_trained_head(task, start, has_students, may_cut_tail)


@dataclass
class Pictures:
    """The parts' pictures that can be read, in one row. Only the rank that uses them decodes them."""

    parts: Sequence[PictureSubset]
    data: Data
    largest_size: int  # that any model takes

    def _decode(self, size: int) -> tuple[list[list[Tensor]], list[Tensor]]:
        """For each part its batches, and the places of their pictures."""
        batches, places = [], []
        for part in self.parts:
            split = part.split
            if size != split.size:
                split = split.viewed(replace(self.data.view, image_size=size, interpolation="bicubic"))
            store, numbered = PackedStore(len(split)), split.numbered().batches(BATCH_SIZE)
            read = [(store.keep(images.cpu()), numbers.cpu()) for images, numbers in numbered]
            if not read:
                raise UserError("none of the validation pictures could be read; check the files")
            batches.append([images for images, _ in read])
            places.append(torch.cat([numbers for _, numbers in read]))
        return batches, places

    @cached_property
    def _at_start_size(self) -> tuple[list[list[Tensor]], list[Tensor]]:
        return self._decode(self.data.size)

    @cached_property
    def _at_largest_size(self) -> tuple[list[list[Tensor]], list[Tensor]]:
        return self._decode(self.largest_size)

    def batches(self, size: int, only_judging: bool) -> list[Tensor]:
        """Return the pictures in the start's view, or in a larger one if a model of this size needs more detail."""
        has_more_detail = size > self.data.size and self.data.kind == "folder"
        by_part = (self._at_largest_size if has_more_detail else self._at_start_size)[0]
        used = (batches for part, batches in zip(self.parts, by_part, strict=True) if part.judges or not only_judging)
        return [batch for batches in used for batch in batches]

    def _by_part(self) -> list[tuple[PictureSubset, Tensor]]:
        return list(zip(self.parts, self._at_start_size[1], strict=True))

    @cached_property
    def labels(self) -> Tensor:
        """Each picture's label, or the start's answer if the pictures have none."""
        labels = torch.tensor(
            [part.split.label(place) for part, places in self._by_part() for place in places.tolist()]
        )
        return labels.float() if labels.ndim > 1 else labels

    @cached_property
    def ids(self) -> np.ndarray:
        """Each picture's id."""
        return np.concatenate([part.split.ids[places.numpy()] for part, places in self._by_part()])

    @cached_property
    def groups(self) -> np.ndarray:
        """Each picture's group."""
        return np.concatenate([part.split.groups[places.numpy()] for part, places in self._by_part()])

    def where(self, field: str) -> Tensor:
        """Return, for each picture, one of the true or false fields of its PictureSubset."""
        return torch.cat([torch.full((len(places),), getattr(part, field)) for part, places in self._by_part()])

    def fit_heads(self, model: Predictor, features: Tensor) -> HeadWeights:
        """Return the heads that a model learns from the features of the pictures that teach."""
        teaches = self.where("teaches")
        return fitted_heads(model, features[teaches], self.labels[teaches])

    def held_out_logits(self, model: Predictor, features: Tensor, heads: HeadWeights | None = None) -> Tensor:
        """Return each picture's logits under a new head that has not learnt from it.

        `heads` are those of `fit_heads`, if the caller has them. They are used for the pictures that do not teach.
        """
        teaches = self.where("teaches")
        logits = features.new_zeros(len(features), len(model.card.classes))
        groups = self.groups[teaches.numpy()]
        logits[teaches] = cross_fitted_logits(model, features[teaches], self.labels[teaches], groups)
        if not teaches.all():
            logits[~teaches] = logits_under(model, heads or self.fit_heads(model, features), features[~teaches])
        return logits
