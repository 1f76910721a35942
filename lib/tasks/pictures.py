"""Tasks with one row of outputs for each picture: its class, its labels, or a few numbers."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from .. import distributed
from ..checkpoint import fingerprint
from ..classification import load_predictor
from ..data import (
    BatchSpec,
    Data,
    PackedStore,
    Split,
    TrainingBatches,
    View,
    load_data,
    match_classes,
    unmatched,
)
from ..models import Model, ModelSpec, Predictor, starting_model
from ..runs import Result
from ..training import LOWER_IS_BETTER, Criterion, Distillation, Objective, Row, Supervised
from ..utils import (
    Figures,
    Rows,
    Settings,
    UserError,
    format_list,
    generator,
    log,
    true_float32,
)
from .changes import Answers, Changes, changed_regression_outputs
from .comparator import OutputComparator
from .drops import Drop
from .picture_scores import Scores, ScoreTotals, picture_result
from .picture_specs import PictureSpec, data_spec_for, model_spec_for
from .task import Start, Task

HIGHER_IS_BETTER = re.compile(r"(^|_)(score|acc(uracy)?|top\d+|f1|map|m?iou|r2|psnr|ssim)(_|$)", re.I)
COMPARISON_BATCH = 16


def _are_only_numbers(classes: list[str]) -> bool:
    return classes == [str(number) for number in range(len(classes))]


class PictureTask(Task):
    """A subclass names its `metric` and `targets`, and has a `criterion` and a `score`."""

    Spec = PictureSpec
    # A part is held out, so that later pruning and searches have unseen pictures.
    defaults: ClassVar[Settings] = {"val_fraction": 0.1}
    metric: ClassVar[str]  # the name of its score in result.json
    targets: ClassVar[Sequence[str]] = ()  # the names of the numbers in a label; none if it is a class
    spec: PictureSpec
    data: Data

    def __init__(self, spec: PictureSpec, start: Start, device: torch.device, **data_settings: Any) -> None:
        """`data_settings` are fields of the DataSpec that are no flags."""
        super().__init__(spec, start, device)
        if not (LOWER_IS_BETTER.search(self.metric) or HIGHER_IS_BETTER.search(self.metric)):
            advice = f"call it {self.metric}_error if its lowest is best, or else {self.metric}_score"
            raise UserError(f"the name of {type(self).__name__}.metric does not say which way is better; {advice}")
        self.data_spec = replace(data_spec_for(spec.data, start), targets=self.targets, **data_settings)
        self.data = load_data(self.data_spec, device)
        self.calibration_batch_size = min(self.calibration_batch_size, spec.eval_batch_size)
        self._tested: dict[str, Scores] = {}  # by fingerprint: with no training, the curve's model is the result
        if self.data.view != View(self.data.size):
            log(f"evaluation view: {self.data.view.describe()}")

    @abstractmethod
    def score(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return a score for each picture of a batch. The `metric` is their mean."""

    def mean_score(self, outputs: Tensor, labels: Tensor) -> float:
        """Return the `metric` of these pictures."""
        return float(self.score(outputs, labels).mean())

    @property
    def test_metric(self) -> str:
        return self.metric

    @property
    def val_metric(self) -> str:
        return self.metric

    @property
    def model_spec(self) -> ModelSpec:
        """What `new_model` builds."""
        return model_spec_for(self.spec, self.start, self.data)

    def new_model(self) -> Predictor:
        return starting_model(self.model_spec, self.data, self.start.weights)

    def batches(self, spec: BatchSpec) -> TrainingBatches:
        return TrainingBatches(self.data, spec)

    def objective(self, criterion: Criterion) -> Objective:
        spec, data = self.spec.objective, self.data
        objective = Supervised(criterion, spec.mixup, spec.l1, self.start.spec.seed)
        if not spec.teacher:
            return objective
        teacher = load_predictor(spec.teacher, spec.teacher_model, self.device).requires_grad_(False)
        card = teacher.card
        if card.untrained_head:
            raise UserError(f"the head of {spec.teacher} was never trained, so it has nothing to teach")
        distillation = Distillation(objective, teacher, self.spec.distillation)
        unknown = unmatched(data.classes, card.classes)
        if unknown:
            if len(data.classes) != len(card.classes) or not any(map(_are_only_numbers, (data.classes, card.classes))):
                raise UserError(f"the teacher does not know the classes {format_list(unknown)}; check --dataset")
        elif data.classes != card.classes:
            distillation.columns = torch.tensor(match_classes(data.classes, card.classes), device=self.device)
        if card.view.shape != data.view.shape:
            distillation.image_shape = card.view.shape
        return distillation

    def in_view_of(self, model: Model, split: Split) -> Split:
        """Return the split in the model's own view, if it takes another size than the data have."""
        return split if model.card.image_size == split.size else split.viewed(model.card.view)

    def drops(self, outputs: Tensor, original: Tensor, labels: Tensor, split: Split) -> dict[str, Drop]:
        """Return a Comparison's `measured` and `expected` drops on some pictures of a split, where they are known."""
        return {"measured": self._drop(self.score(original, labels), self.score(outputs, labels), split)}

    def _drop(self, before: Tensor, after: Tensor, split: Split) -> Drop:
        """Scores in whole numbers, such as right or wrong, change seldom. So a sample may have no change at all."""
        losses = after - before if self.is_error else before - after
        has_integer_scores = bool((before == before.round()).all())
        largest = float(before.abs().max()) if has_integer_scores else 0.0
        return Drop.of_losses(losses, largest, split.independent_share)

    def comparator(self, original: Model, images: int) -> OutputComparator:
        return PictureComparator(self, original, self.held_out_images().sample(images))

    @torch.no_grad()
    @true_float32()
    def answers(self, model: Model, split: Split) -> tuple[Tensor, Tensor]:
        """Return a model's outputs for a split, and the labels. This rank works alone."""
        batches = self.in_view_of(model, split).batches(min(self.spec.eval_batch_size, 2 * COMPARISON_BATCH))
        outputs, labels = Rows(len(split)), Rows(len(split))
        for images, batch_labels in batches:
            outputs.append(model.eval()(images).float())
            labels.append(batch_labels)
        return outputs.joined(), labels.joined()

    @property
    def test_size(self) -> int:
        return len(self.data.test)

    def test_predictions(self, model: Model) -> Answers:
        test, unreadable = self.data.test, self.data.unreadable.reasons
        outputs, labels = self.answers(model, test)
        places = [place for place in range(len(test)) if not (unreadable and test.name(place) in unreadable)]
        return Answers(outputs, labels, self.data.classes, places if len(places) == len(labels) else ())

    def _test_scores(self, *answers: Answers) -> list[Tensor]:
        return [self.score(model_answers.outputs, model_answers.labels).double() for model_answers in answers]

    def test_drop(self, before: Answers, after: Answers) -> tuple[float, float, Drop]:
        first, second = self._test_scores(before, after)
        return float(first.mean()), float(second.mean()), self._drop(first, second, self.data.test)

    def test_changes(self, before: Answers, after: Answers, thumbnails: bool) -> Changes:
        first, second = self._test_scores(before, after)
        losses = second - first if self.is_error else first - second
        return changed_regression_outputs(before, after, losses, self.data.test, thumbnails)

    @torch.no_grad()
    @true_float32()
    def evaluate(self, model: Model, split: Split) -> Scores:
        """Return the model's figures on a split, in which each picture counts once however many ranks share it."""
        batches, criterion = (
            self.in_view_of(model, split).batches(self.spec.eval_batch_size, shard=True),
            self.criterion(model),
        )
        totals = ScoreTotals(self.device)
        for images, labels in batches:
            outputs = model.eval()(images).float()
            scores = self.score(outputs, labels).double()
            if scores.shape != (len(labels),):
                message = f"{type(self).__name__}.score must return one number for each picture"
                raise UserError(f"{message}, not {list(scores.shape)}")
            totals.add(scores, criterion(outputs, labels))
        return totals.mean_over_ranks(self.metric, split)

    def _test(self, model: Model) -> Scores:
        key = f"{fingerprint(model)} {model.card.untrained_head}"
        if distributed.any_rank(key not in self._tested)[0] or model.card.edits.get("quantisers"):
            self._tested = {key: self.evaluate(model, self.data.test)}
        return self._tested[key]

    def validate(self, model: Model) -> Row:
        metrics = self.evaluate(model, self.data.val).metrics("val_") if self.data.val else {}
        return metrics | (self._test(model).metrics("test_") if self.spec.test_curve else {})

    def test_scores(self, model: Model) -> Result:
        return self._test(model).result()

    def held_out_images(self) -> Split:
        """Return the validation pictures, or raise a UserError if there are none that may guide a choice."""
        if self.data.val is None:
            raise UserError("this needs validation images that the model has not seen; raise --val-fraction")
        return self.data.val

    def held_out_score(self, model: Model) -> float:
        return self.evaluate(model, self.held_out_images()).score

    def result(self, model: Model, val_score: float | None, folder: Path | None = None) -> Result:
        return picture_result(
            model,
            self.data,
            self._test(model),
            {f"val_{self.metric}": None, self.val_key: val_score if self.data.val else None},
        )


class PictureComparator(OutputComparator):
    """It also gives a PictureTask's score, and its drops."""

    def __init__(self, task: PictureTask, original: Model, split: Split) -> None:
        self.task, self.split, self.labels = task, split, list[Tensor]()

        def read() -> list[Tensor]:
            order = torch.randperm(len(split), generator=generator("comparator"))
            store = PackedStore(len(split))
            batches = [(store.keep(images), labels) for images, labels in split.views(order.split(COMPARISON_BATCH))]
            self.labels += [labels for _, labels in batches]
            return [images for images, _ in batches]

        super().__init__(original, len(split), read)

    def task_metrics(self, outputs: Sequence[Tensor], runner: Model | None) -> Figures:
        count = len(outputs)
        ours, theirs, labels = (
            torch.cat(list(parts)) for parts in (outputs, self.original_outputs(count), self.labels[:count])
        )
        return {"score": self.task.mean_score(ours, labels)} | self.task.drops(ours, theirs, labels, self.split)
