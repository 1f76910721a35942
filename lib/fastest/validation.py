"""Judging a file on the validation pictures: a classifier's by its answers, and any other by an OutputComparator."""

import math
from abc import ABC, abstractmethod
from dataclasses import asdict, replace
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from ..classification import HeadWeights, logits_under
from ..data import is_among, listed_ids, pack_ids
from ..models import Card, Model, Predictor
from ..tasks import (
    ClassifierTask,
    ClassLabelTask,
    Drop,
    ModuleTask,
    Pictures,
    ScoredTask,
    choose_parts,
    expected_map_drop,
    map_drop,
    most_compared_pictures,
)
from ..utils import Progress, Rows, UserError, first_line, is_hardware_error, log, true_float32
from .answers import Answers, Reference
from .bound import Drops
from .proposals import Proposal

INFINITE_DROPS = Drops([Drop(math.inf)])


class ValidationResult(NamedTuple):
    """The fields of a MeasuredFile that come from the validation pictures."""

    drops: Drops
    score: float | None = None
    answers: Answers | None = None
    heads: HeadWeights | None = None


class Validation(ABC):
    """The pictures that judge the files of one search. Only rank 0 calls its methods."""

    count: int  # of the pictures that a file is run on
    has_unseen_pictures = True  # that the start is known not to have learnt from
    start_state: dict[str, object] | None = None  # what `run_start` returned, in this process or before a resume

    def fits_head(self, model: Model) -> bool:
        """Return whether a model's head is fitted here. Its file must then give the features, and not the logits."""
        return False

    def run_start(self) -> dict[str, object]:
        """Run the start, and return the plain values and tensors that become `start_state`."""
        return {}

    def forget_pictures(self) -> None:
        """Free the memory of the decoded pictures, once no more files will be measured."""
        return

    def start_result(self) -> ValidationResult:
        """Return the judgement of the start's own file in floats."""
        return ValidationResult(Drops([Drop(0.0)]))

    @abstractmethod
    def validate_file(self, proposal: Proposal, model: Model, file: Model) -> ValidationResult:
        """Run a model's file on the pictures, and compare it with the start."""


class ComparatorValidation(Validation):
    """For a detector, a task of a user's own, or any module."""

    def __init__(self, task: ScoredTask, start: Model) -> None:
        if start.card.untrained_head:
            raise UserError("the model's head is new, and must be trained first; run train_cifar.py")
        self.task, self.comparator = task, task.comparator(start, most_compared_pictures(start))
        self.count = self.comparator.examples

    def _by_users_score(self, task: ModuleTask, model: Model, file: Model) -> ValidationResult:
        assert task.scoring
        try:
            score = task.scoring(model.through(file))
        except Exception as error:  # it may need outputs of the usual shape, and can fail in any way
            if is_hardware_error(error) or not model.rescales:
                raise
            log(f"`score` fails at {model.card.image_size} pixels ({first_line(error)})", always=True)
            return ValidationResult(INFINITE_DROPS)
        return ValidationResult(Drops([task.score_drop(score)]), score)

    def validate_file(self, proposal: Proposal, model: Model, file: Model) -> ValidationResult:
        if isinstance(self.task, ModuleTask) and self.task.scoring:
            return self._by_users_score(self.task, model, file)
        found = self.comparator(model, file=file)
        return ValidationResult(Drops([found.measured] if found.measured else []), found.score)


class ClassValidation(Validation):
    """For a classifier, with one label a picture or with several. All ranks must make it."""

    def __init__(self, task: ClassLabelTask, start: Predictor, student_sizes: list[int], may_cut_tail: bool) -> None:
        self.task, self.start, self.has_new_head = task, start, start.card.untrained_head
        parts = choose_parts(task, start, bool(student_sizes), may_cut_tail)
        self.pictures = Pictures(parts, task.data, max([task.data.size, *student_sizes]))
        self.count = sum(len(part.split) for part in parts if part.judges)
        self.has_unseen_pictures = any(part.is_unseen for part in parts if part.judges)
        self.independent_share = min(part.split.independent_share for part in parts if part.judges)

    def fits_head(self, model: Model) -> bool:
        return self.has_new_head or model.card.untrained_head

    def forget_pictures(self) -> None:
        self.pictures = replace(self.pictures)

    def card_after_fitting(self, card: Card) -> Card:
        """Return a card that lists the pictures which a head is fitted to. All ranks may call it."""
        head_training_ids = [part.split.ids for part in self.pictures.parts if part.teaches]
        split = card.split | {"seen": pack_ids(np.concatenate([listed_ids([card.split]), *head_training_ids]))}
        has_taught_val = self.has_new_head and "val_fraction" in split
        return replace(card, split=split | {"val_fraction": 0.0} if has_taught_val else split)

    @torch.no_grad()
    @true_float32()
    def _outputs(self, model: Model, file: Model, only_judging: bool) -> Tensor:
        batches = self.pictures.batches(model.card.image_size, only_judging)
        outputs, progress = Rows(sum(map(len, batches))), Progress(len(batches), unit="batch")
        for images in batches:
            outputs.append(file.eval()(model.sized(images.to(model.mean.device))).float().cpu())
            progress.tick(f"running {model.card.name}")
        progress.close()
        return outputs.joined()

    def _logits(self, model: Model, file: Model) -> tuple[Tensor, HeadWeights | None]:
        """The logits for the pictures that judge, and any heads that were fitted. None has learnt from its picture."""
        if not self.fits_head(model):
            return self._outputs(model, file, only_judging=True), None
        assert isinstance(model, Predictor)
        features, judges = self._outputs(model, file, only_judging=False), self.pictures.where("judges")
        heads = self.pictures.fit_heads(model, features)
        if self.has_new_head:
            return self.pictures.held_out_logits(model, features, heads)[judges], heads
        return logits_under(model, heads, features)[judges], heads

    def run_start(self) -> dict[str, object]:
        logits, heads = self._logits(self.start, self.start.as_backbone() if self.has_new_head else self.start)
        if not logits.isfinite().all():
            raise UserError(f"{self.start.card.name} has outputs that are not finite; check its training")
        judges, data, absent = self.pictures.where("judges"), self.task.data, 0
        labels = None if data.is_unlabelled else self.pictures.labels[judges]
        if labels is not None and labels.ndim == 1:
            absent = len({*map(data.train.label, range(len(data.train)))} - {*labels.tolist()})
        reference = Reference(logits, labels, self.pictures.where("is_unseen")[judges], self.independent_share, absent)
        return {"reference": asdict(reference), "heads": heads}

    @cached_property
    def reference(self) -> Reference:
        """The start's answers, and the labels."""
        assert self.start_state
        return Reference(**cast(dict, self.start_state["reference"]))

    def _map_drops(self, logits: Tensor, is_variant: bool, rows: Tensor) -> Drops:
        """As `Reference.drops`, for several labels a picture."""
        reference, share = self.reference, self.independent_share
        measured, expected, unseen_rows = [], [], rows & reference.is_unseen
        if reference.labels is not None and (unseen_rows.any() or not is_variant):
            used = unseen_rows if unseen_rows.any() else rows
            measured = [map_drop(logits[used], reference.logits[used], reference.labels[used], share)]
        if is_variant or reference.labels is None:
            is_seen = ~reference.is_unseen[rows] & is_variant  # another network has not learnt from them
            expected = [expected_map_drop(logits[rows], reference.logits[rows], is_seen, share)]
        return Drops(measured, expected)

    def _score(self, logits: Tensor, rows: Tensor) -> float | None:
        rows = rows & self.reference.is_unseen if not self.task.data.is_unlabelled else rows
        labels = self.pictures.labels[self.pictures.where("judges")]
        return self.task.mean_score(logits[rows], labels[rows]) if rows.any() else None

    def start_result(self) -> ValidationResult:
        logits, is_classifier = self.reference.logits, isinstance(self.task, ClassifierTask)
        score = self._score(logits, torch.ones(len(logits), dtype=torch.bool))
        return ValidationResult(Drops([Drop(0.0)]), score, self.reference.answers_of(logits) if is_classifier else None)

    def validate_file(self, proposal: Proposal, model: Model, file: Model) -> ValidationResult:
        logits, heads = self._logits(model, file)
        rows, is_variant = torch.ones(len(logits), dtype=torch.bool), proposal.is_variant
        if proposal.fitted_picture_ids is not None:
            rows = torch.from_numpy(~is_among(self.pictures.ids[: len(logits)], proposal.fitted_picture_ids))
        if not logits.isfinite().all() or not rows.any():
            return ValidationResult(INFINITE_DROPS)
        if not isinstance(self.task, ClassifierTask):
            return ValidationResult(self._map_drops(logits, is_variant, rows), self._score(logits, rows), heads=heads)
        answers = self.reference.answers_of(logits)
        drops = self.reference.drops(answers, is_variant, rows)
        return ValidationResult(drops, self._score(logits, rows), answers if rows.all() else None, heads)
