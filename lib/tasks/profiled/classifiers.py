"""Classifiers for profiling, and the models of any other task on pictures."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ...data import FASHION_CLASSES, Data, SplitRecord, unmatched
from ...export import any_int8
from ...models import (
    Model,
    ModelSpec,
    Predictor,
    Weights,
    starting_model,
    to_device,
)
from ...runs import Result
from ...utils import (
    Settings,
    UserError,
    format_list,
    generator,
    is_user_code,
    log,
    warn,
)
from ..classifier import check_external_weights, noise_data
from ..picture_specs import data_spec_for, model_spec_for
from ..pictures import PictureTask
from ..table import implied_task, picture_tasks
from ..task import Start
from .settings import ProfiledModel, ProfileSpec, is_file, profiled_on_noise, split_int8_images

CALIBRATION_IMAGES, INT8_CHECK_IMAGES = 512, 512  # the spare ones measure int8's loss with no labels
MIN_LABELLED_VAL_IMAGES = 200  # validation images; on fewer, one image is over half of the usual bound


def _test_batches(data: Data, count: int, size: int) -> tuple[list[Tensor], list[Tensor]]:
    """Seeded test images and their labels. If there are too few, they come again."""
    chosen = data.test.subset(torch.randperm(len(data.test), generator=generator("limit"))[: count * size])
    read = list(chosen.batches(64))
    if not read:
        raise UserError("none of the test pictures could be read; check the files")
    images, labels = (torch.cat(parts) for parts in zip(*read, strict=True))
    batches = (torch.arange(count * size) % len(images)).split(size)
    return [images[rows] for rows in batches], [labels[rows] for rows in batches]


def _knows_classes(model_argument: str, weights: Weights | None, data: Data) -> bool:
    """Whether the model can be scored on the data. With as many classes under other names, it is still timed."""
    known = weights.facts.get("classes") if weights else None
    if known and not unmatched(data.classes, known):
        return True
    count = len(known) if known else weights.class_count if weights else None
    if count not in (None, len(data.classes)):
        raise UserError(f"{model_argument} has {count} classes and the data {len(data.classes)}; check --dataset")
    if known:
        unknown = format_list(unmatched(data.classes, known), 3)
        warn(f"{model_argument} is not scored, since it does not know the classes {unknown}")
    return not known


class ClassifierLoader:
    """All models are scored on the same pictures: those that none of them has learnt from."""

    def __init__(self, spec: ProfileSpec, device: torch.device, earlier_splits: Sequence[SplitRecord]) -> None:
        self.spec, self.device, self.earlier_splits = spec, device, earlier_splits
        self.int8 = any_int8(spec.export or ())
        self._tasks: dict[str, PictureTask] = {}

    def start(self, weights: Weights | None, name: str | None = None) -> Start:
        task = implied_task(self.spec.start, weights)
        task = task if task in picture_tasks() else "classifier"
        return Start(replace(self.spec.start, model=name), task, picture_tasks()[task], weights)

    def task(self, weights: Weights | None) -> PictureTask:
        """Return the model's task, with the data set in its own view and order of classes."""
        pictures, start = self.spec.pictures, self.start(weights)
        if weights and weights.card and weights.card.get("own_task") not in (None, start.task_name):
            raise UserError(
                f"{weights.source} is for the task {weights.task}; add that to TASKS, or leave out --dataset"
            )
        shared: Settings = {"split_rule": pictures.data.split_rule, "earlier": self.earlier_splits}
        key = f"{start.task_name} {replace(data_spec_for(pictures.data, start), **shared)}"
        if key not in self._tasks:
            self._tasks[key] = picture_tasks()[start.task_name](pictures, start, self.device, **shared)
        return self._tasks[key]

    def _model(self, model_argument: str, weights: Weights | None) -> tuple[Model, bool]:
        """Return the model, and whether its weights may have been trained."""
        spec, dataset, data_spec = self.spec, self.spec.start.dataset, self.spec.pictures.data
        if self.int8 and not dataset and not (weights and weights.card and weights.card["classes"] == FASHION_CLASSES):
            raise UserError(f"int8 is calibrated on training images; give the --dataset of {model_argument}")
        if weights and weights.card:
            name = spec.start.model if is_user_code(weights.card["name"]) else weights.card["name"]
            if not (name and is_user_code(name) == is_user_code(weights.card["name"])):
                raise UserError(
                    f"{model_argument} is your own {weights.card['name']}, which a file may not run; give --model again"
                )
            model_spec = ModelSpec(name, calibration_images=0, own_task=weights.card.get("own_task"))
            return starting_model(model_spec, noise_data(data_spec, self.start(weights), name), weights), True
        name = (
            (spec.start.model or weights.hints.get("name")) if weights and is_file(model_argument) else model_argument
        )
        if name is None:
            raise UserError(f"{model_argument} does not say which network it belongs to; give --model")
        start, has_class_names = self.start(weights, name), weights and "classes" in weights.facts
        data = (
            self.task(weights).data
            if dataset and not has_class_names
            else noise_data(data_spec, start, name, spec.num_classes)
        )
        model_spec = replace(
            model_spec_for(spec.pictures, start, data), calibration_images=spec.calibration_images or 0
        )
        if weights and "mean" not in weights.facts and not (dataset or spec.export):  # it is only timed
            model_spec = replace(
                model_spec, mean=model_spec.mean or [0.5], std=model_spec.std or [0.5], image_size=data.size
            )
        return starting_model(model_spec, data, weights), bool(weights or is_user_code(name))

    def _ready_for_int8(
        self, profiled: ProfiledModel, task: PictureTask, is_trained: bool, has_accuracy: bool
    ) -> ProfiledModel:
        spec, data, val = self.spec, task.data, task.data.val
        wanted = spec.calibration_images or CALIBRATION_IMAGES
        count, rows = split_int8_images(len(data.train), wanted, spec.faces.limit_eval or INT8_CHECK_IMAGES)
        profiled = replace(profiled, calibration=data.calibration(count))
        if not is_trained:
            return profiled
        if has_accuracy and val and len(val) >= MIN_LABELLED_VAL_IMAGES:
            profiled = replace(profiled, held_out_accuracy=lambda runner: task.evaluate(runner, val).score)
        return replace(profiled, held_out=[images for images, _ in data.train.subset(rows).batches(64)])

    def load(self, model_argument: str, weights: Weights | None) -> ProfiledModel:
        """Return the model of a MODEL argument."""
        spec = self.spec
        if spec.faces.labels or spec.faces.evaluate:
            raise UserError(
                "leave out --labels and --evaluate: they are for a face detector; a classifier takes --dataset"
            )
        model, is_trained = self._model(model_argument, weights)
        model = to_device(model, self.device).eval()
        if not spec.start.dataset and not self.int8:
            return profiled_on_noise(model_argument, model, spec)
        task = self.task(weights)
        data = task.data
        is_scored = _knows_classes(model_argument, weights, data)
        if is_scored and is_trained and isinstance(model, Predictor) and not task.targets:
            check_external_weights(model, self.start(weights, model.reference), data, data.train, needs_accuracy=False)
        if not is_trained:
            log(f"{model_argument} has random weights, so its accuracy is chance")
        batches, labels = _test_batches(data, spec.batches, spec.batch_size)

        def score(runner: Model) -> Result:
            test = {"seen_test_images": data.seen_test_images, "test_content": data.summary()["test"]["content"]}
            return task.evaluate(runner, data.test).result() | test if is_scored else {}

        has_accuracy = is_scored and not (model.card.untrained_head or task.targets)
        has_labels = has_accuracy and model.task == "classifier"
        profiled = ProfiledModel(model_argument, model, 0, batches, True, labels if has_labels else None, score)
        first_task = next(iter(self._tasks.values()))
        if is_scored and data.test.metric and np.array_equal(data.test.ids, first_task.data.test.ids):
            profiled = replace(profiled, test_evaluator=task)  # its pictures pair up with the first model's
        return self._ready_for_int8(profiled, task, is_trained, has_accuracy) if self.int8 else profiled
