"""From profile_model.py's MODEL arguments to models, each with the images to time, score and calibrate it on."""

import math
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import detection
from ..checkpoint import save_model
from ..data import FASHION_CLASSES, Data, SplitRecord, calibration_order, unmatched
from ..export import FILES, any_int8, require
from ..layers import make_copyable
from ..models import (
    AnyModule,
    Card,
    Detector,
    Model,
    ModelSpec,
    Predictor,
    Weights,
    load_into,
    own_network,
    starting_model,
    starting_weights,
    to_device,
    with_given_classes,
)
from ..utils import (
    UserError,
    first_line,
    flag,
    flag_name,
    format_list,
    generator,
    is_export,
    is_user_code,
    log,
    model_file,
    seed_torch,
    values,
    warn,
)
from .classifier import check_foreign_start, stand_in_data
from .detector import FaceExaminer, face_spec_for
from .pictures import PictureSpec, PictureTask, data_spec_for, model_spec_for
from .table import implied_task, picture_tasks
from .task import Examiner, Start, StartSpec, inherited_split

DETECTOR = "retinaface"
MAX_INPUT = 2**30
ON_NOISE = " and ".join(f"no --{name}" for name in ("dataset", "evaluate", "labels", "image-size", "mean", "std"))
SPARE_IMAGES, SPARE_PICTURES = 512, 100  # that judge int8 with no labels: a classifier's, and a detector's
ENOUGH_LABELLED = 200  # validation images; on fewer, one image is over half of the usual bound
_own_flag = partial(flag, common=True)


@dataclass(frozen=True)
class ProfileSpec:
    """What the models are timed, scored and calibrated on, and what builds those that are only named."""

    names: Sequence[str] | None = _own_flag(str, None, "what the tables call the models", nargs="+", metavar="NAME")
    batch_size: int = _own_flag(values.positive_int, 1, "images in each timed and profiled forward pass")
    batches: int = _own_flag(values.positive_int, 10, "different batches that are profiled and timed")
    input_shape: Sequence[str] | None = _own_flag(
        values.sizes,
        None,
        "shape of one input, such as 3 256 256, to profile and export any network as it is, on noise",
        nargs="+",
        metavar="N",
        needs=ON_NOISE,
    )
    num_classes: int | None = _own_flag(
        values.positive_int, None, "classes of a named model (default: 10; torchvision: 1000)", needs="no --dataset"
    )
    export: Sequence[str] | None = _own_flag(
        tuple(FILES),
        None,
        "formats to write and time; an int8 one includes its runtime's file in floats",
        action="extend",
        nargs="+",
    )
    calibration_images: int | None = _own_flag(
        values.positive_int, None, "training images that calibrate int8 (default: 512; a detector: 64)"
    )
    start: StartSpec = field(default_factory=StartSpec)
    pictures: PictureSpec = field(default_factory=PictureSpec)
    faces: detection.FaceSpec = field(default_factory=detection.FaceSpec)


@dataclass(frozen=True)
class ProfiledModel:
    """A model to profile, with the batches that it is timed on and the function that scores it."""

    name: str
    model: Model
    file_bytes: int  # of its model file
    batches: list[Tensor]
    real: bool = False  # whether the batches are test images, or noise
    labels: list[Tensor] | None = None
    score: Callable[[Any], dict[str, Any]] = lambda model: {}
    calibration: Sequence[Tensor] = ()
    held_out_accuracy: Callable[[Any], float] | None = None  # on validation images that it has not learnt from
    held_out: Sequence[Tensor] = ()  # images that are not the test's or the calibration's
    examiner: Examiner | None = None  # if it is scored


def _is_file(word: str) -> bool:
    return not is_user_code(word) and (os.path.isabs(word) or word.startswith("hf:"))


def _short(word: str) -> str:
    if not os.path.isabs(word):
        return word
    path = Path(word).parent if Path(word).name == "model.pt" else Path(word)
    here = path.is_relative_to(Path.cwd()) and path != Path.cwd()
    return Path(*(path.relative_to(Path.cwd()).parts[-2:] if here else path.parts[-1:])).as_posix()


def _noise(model: Model, spec: ProfileSpec) -> list[Tensor]:
    shape = model.example(spec.batch_size).shape
    return [torch.rand(shape, generator=generator(spec.start.seed, "noise")).to(model.mean.device)] * spec.batches


def _test_batches(data: Data, count: int, size: int) -> tuple[list[Tensor], list[Tensor]]:
    """Seeded test images and their labels. If there are too few, they come again."""
    chosen = data.test.subset(torch.randperm(len(data.test), generator=generator("limit"))[: count * size])
    if not (read := list(chosen.batches(64))):
        raise UserError("none of the test pictures could be read; check the files")
    images, labels = (torch.cat(parts) for parts in zip(*read, strict=True))
    batches = (torch.arange(count * size) % len(images)).split(size)
    return [images[rows] for rows in batches], [labels[rows] for rows in batches]


def _spare_images(total: int, calibration: int, wanted: int) -> tuple[int, Tensor]:
    """How many of the training images calibrate int8, and the places of up to `wanted` others that judge it."""
    if total < 2:
        raise UserError("int8 is judged on images that do not calibrate it; give more training images")
    calibration = min(calibration, max(total // 2, total - wanted))
    return calibration, calibration_order(total)[calibration:][:wanted]


def _held_out_ap(
    model: Detector, val: Sequence[detection.LabelledPicture], spare: Sequence[detection.LabelledPicture], scale: str
) -> Callable[[Any], float]:
    """The AP on the validation pictures or, with fewer of those, against the model's own faces on the spare ones."""
    if len(val) >= len(spare):
        pictures = detection.TestSet.of(val, scale)
    else:
        pictures = detection.TestSet.of(spare, scale).answered_by(model)
    return lambda runner: float(np.nan_to_num(pictures.score(runner)[pictures.metric]))  # NaN where there is no face


def read_models(words: Sequence[str], spec: StartSpec) -> list[Weights | None]:
    """Return the weights of each MODEL argument: a model file, a run folder or other weights. A name has none."""
    found: list[Weights | None] = []
    for word in words:
        if is_export(word):
            raise UserError(
                f"{word} is an export; give the checkpoint that it was exported from, with its --model, or if netcarve "
                "exported it, its model.pt. --export then times both"
            )
        if _is_file(word):
            found.append(starting_weights(word, False, spec.model))
        else:
            found.append(starting_weights(None, True, word) if spec.pretrained else None)
    if not (classes := spec.class_names):
        return found
    if all(weights is None or weights.card for weights in found):
        raise UserError("leave out --classes: it names the outputs of foreign weights, and no model has any")
    return [with_given_classes(weights, classes) if weights and not weights.card else weights for weights in found]


def shared_split(all_weights: Sequence[Weights | None], dataset: str | None) -> dict[str, Any]:
    """Return the flags of the first model file's split, on which all the models are compared."""
    return inherited_split(next((weights for weights in all_weights if weights and weights.card), None), dataset)


def _knows_classes(word: str, weights: Weights | None, data: Data) -> bool:
    """Whether the model can be scored on the data. With as many classes under other names, it is still timed."""
    known = weights.facts.get("classes") if weights else None
    if known and not unmatched(data.classes, known):
        return True
    count = len(known) if known else weights.class_count if weights else None
    if count not in (None, len(data.classes)):
        raise UserError(f"{word} has {count} classes and the data {len(data.classes)}; check --dataset")
    if known:
        warn(
            f"{word} is not scored, since it does not know the classes {format_list(unmatched(data.classes, known), 3)}"
        )
    return not known


@torch.no_grad()
def _at_shape(net: nn.Module, shape: list[int], name: str) -> Model:
    """If the network cannot take a batch of this shape, and its first size is 1, that is taken for the batch."""
    errors = []
    for own in (shape, shape[1:]) if shape[0] == 1 and len(shape) > 1 else (shape,):
        model = AnyModule(net, torch.rand(2, *own, generator=generator("noise")), name).eval()
        try:
            model.check_output(model(model.example(2)))
            return model
        except (RuntimeError, AssertionError, ValueError, IndexError) as error:
            errors.append(first_line(error))
    raise UserError(
        f"{name} cannot take a batch of {'x'.join(map(str, shape))} ({errors[0]}); --input-shape leaves out the batch"
    )


def _is_detector(word: str, weights: Weights | None) -> bool:
    return weights.is_detector if weights else word.partition("-")[0] == DETECTOR


class _Loader:
    """Models are scored on the same pictures: those that none of them has learnt from."""

    def __init__(self, spec: ProfileSpec, device: torch.device, all_weights: Sequence[Weights | None]) -> None:
        self.spec, self.device, self.int8 = spec, device, any_int8(spec.export or ())
        self.earlier: list[SplitRecord] = [weights.split for weights in all_weights if weights]
        self._tasks: dict[str, PictureTask] = {}
        self._detector_size = spec.pictures.data.image_size  # a detector takes any, so all get the first one's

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
        shared: dict[str, Any] = {"split_rule": pictures.data.split_rule, "earlier": self.earlier}
        key = f"{start.task_name} {replace(data_spec_for(pictures.data, start), **shared)}"
        if key not in self._tasks:
            self._tasks[key] = picture_tasks()[start.task_name](pictures, start, self.device, **shared)
        return self._tasks[key]

    def __call__(self, word: str, name: str, weights: Weights | None) -> ProfiledModel:
        profiled = self.any_network(word, weights) if self.spec.input_shape else self.of_its_task(word, weights)
        with tempfile.TemporaryDirectory() as folder:
            file = model_file(word)
            if not (weights and weights.card and file.is_file()):
                file = Path(folder, "model.pt")
                save_model(profiled.model, file)
            return replace(profiled, name=name, file_bytes=file.stat().st_size)

    def of_its_task(self, word: str, weights: Weights | None) -> ProfiledModel:
        return self.detector(word, weights) if _is_detector(word, weights) else self.classifier(word, weights)

    def any_network(self, word: str, weights: Weights | None) -> ProfiledModel:
        """Return the network as it is, with no normalisation in front of it."""
        spec, name = self.spec, self.spec.start.model if _is_file(word) else word
        if self.int8:
            raise UserError("int8 needs real inputs to calibrate on; give --dataset, or call lib.api.export on yours")
        shape = [int(size) for size in re.findall(r"\d+", " ".join(spec.input_shape or ()))]
        if math.prod(shape) * spec.batch_size > MAX_INPUT:
            raise UserError(f"a batch of this --input-shape has over {MAX_INPUT:,} numbers; lower it or --batch-size")
        if name and is_user_code(name):
            channels = shape[-3] if len(shape) > 2 else shape[0]
            card = Card(name, [""] * (spec.num_classes or 10), shape[-1], [0.0] * channels, [1.0] * channels)
            seed_torch(torch.device("cpu"), spec.start.seed, "weights")
            net = own_network(name, card)
            make_copyable(net)
            if weights:
                load_into(net, weights)
        else:
            sized = replace(
                spec.pictures, data=replace(spec.pictures.data, image_size=shape[-1]), mean=[0.0], std=[1.0]
            )
            net = _Loader(replace(spec, pictures=sized), self.device, [weights]).of_its_task(word, weights).model.net
        model = _at_shape(net.to(self.device), shape, Path(name or word).name)
        return ProfiledModel(word, model, 0, _noise(model, spec))

    def detector(self, word: str, weights: Weights | None) -> ProfiledModel:
        spec, faces, backbone = self.spec, self.spec.faces, None if weights else word.partition("-")[2] or None
        if backbone not in (None, *detection.BACKBONES):
            raise UserError(f"there is no model {word!r}; give {DETECTOR}-mobilenet0.25 or {DETECTOR}-resnet50")
        if spec.start.dataset:
            raise UserError("leave out --dataset: a detector is scored by --evaluate, and calibrated on --labels")
        model = detection.starting_detector(weights, backbone, self._detector_size, seed=spec.start.seed)
        model, self._detector_size = to_device(model, self.device), model.card.image_size
        profiled, size = ProfiledModel(word, model, 0, _noise(model, spec)), model.card.image_size
        if self.int8:
            data = detection.load_faces(face_spec_for(faces, self.start(weights)), size, self.device)
            count, rows = _spare_images(
                len(data.train), spec.calibration_images or 64, faces.limit_eval or SPARE_PICTURES
            )
            profiled = replace(profiled, calibration=data.calibration(count, 4))
            if weights:
                spare = [data.train[row] for row in rows.tolist()]
                profiled = replace(profiled, held_out_accuracy=_held_out_ap(model, data.val, spare, faces.test_scale))
        if not faces.evaluate:
            return profiled
        test = detection.load_unseen_test_set(faces, *self.earlier)
        batches = test.views(spec.batches * spec.batch_size, size).to(self.device).split(spec.batch_size)
        examiner = FaceExaminer(test) if test.truths and test.is_scored else None
        return replace(profiled, batches=list(batches), real=True, score=test.score, examiner=examiner)

    def _classifier_model(self, word: str, weights: Weights | None) -> tuple[Model, bool]:
        """Return the model, and whether its weights may have been trained."""
        spec, dataset, data_spec = self.spec, self.spec.start.dataset, self.spec.pictures.data
        if self.int8 and not dataset and not (weights and weights.card and weights.card["classes"] == FASHION_CLASSES):
            raise UserError(f"int8 is calibrated on training images; give the --dataset of {word}")
        if weights and weights.card:
            name = spec.start.model if is_user_code(weights.card["name"]) else weights.card["name"]
            if not (name and is_user_code(name) == is_user_code(weights.card["name"])):
                raise UserError(
                    f"{word} is your own {weights.card['name']}, which a file may not run; give --model again"
                )
            model_spec = ModelSpec(name, calibration_images=0, own_task=weights.card.get("own_task"))
            return starting_model(model_spec, stand_in_data(data_spec, self.start(weights), name), weights), True
        name = (spec.start.model or weights.hints.get("name")) if weights and _is_file(word) else word
        if name is None:
            raise UserError(f"{word} does not say which network it belongs to; give --model")
        start, is_named = self.start(weights, name), weights and "classes" in weights.facts
        data = (
            self.task(weights).data
            if dataset and not is_named
            else stand_in_data(data_spec, start, name, spec.num_classes)
        )
        model_spec = replace(
            model_spec_for(spec.pictures, start, data), calibration_images=spec.calibration_images or 0
        )
        if weights and "mean" not in weights.facts and not (dataset or spec.export):  # it is only timed
            model_spec = replace(
                model_spec, mean=model_spec.mean or [0.5], std=model_spec.std or [0.5], image_size=data.size
            )
        return starting_model(model_spec, data, weights), bool(weights or is_user_code(name))

    def classifier(self, word: str, weights: Weights | None) -> ProfiledModel:
        spec = self.spec
        if spec.faces.labels or spec.faces.evaluate:
            raise UserError(
                "leave out --labels and --evaluate: they are for a face detector; a classifier takes --dataset"
            )
        model, is_trained = self._classifier_model(word, weights)
        model = to_device(model, self.device).eval()
        if not spec.start.dataset and not self.int8:
            return ProfiledModel(word, model, 0, _noise(model, spec))
        task = self.task(weights)
        data = task.data
        is_scored = _knows_classes(word, weights, data)
        if is_scored and is_trained and isinstance(model, Predictor) and not task.targets:
            check_foreign_start(model, self.start(weights, model.reference), data, data.train, needs_accuracy=False)
        if not is_trained:
            log(f"{word} has random weights, so its accuracy is chance")
        batches, labels = _test_batches(data, spec.batches, spec.batch_size)

        def score(runner: Model) -> dict[str, Any]:
            test = {"seen_test_images": data.seen_test_images, "test_content": data.summary()["test"]["content"]}
            return task.evaluate(runner, data.test).result() | test if is_scored else {}

        has_accuracy = is_scored and not (model.card.untrained_head or task.targets)
        profiled = ProfiledModel(
            word, model, 0, batches, True, labels if has_accuracy and model.task == "classifier" else None, score
        )
        if (
            is_scored
            and data.test.metric
            and np.array_equal(data.test.ids, next(iter(self._tasks.values())).data.test.ids)
        ):
            profiled = replace(profiled, examiner=task)  # its pictures pair up with the first model's
        if not self.int8:
            return profiled
        count, rows = _spare_images(
            len(data.train), spec.calibration_images or 512, spec.faces.limit_eval or SPARE_IMAGES
        )
        profiled, val = replace(profiled, calibration=data.calibration(count)), data.val
        if not is_trained:
            return profiled
        if has_accuracy and val and len(val) >= ENOUGH_LABELLED:
            profiled = replace(profiled, held_out_accuracy=lambda runner: task.evaluate(runner, val).score)
        return replace(profiled, held_out=[images for images, _ in data.train.subset(rows).batches(64)])


def load_profiled_models(
    words: Sequence[str], all_weights: Sequence[Weights | None], spec: ProfileSpec, device: torch.device
) -> list[ProfiledModel]:
    """Build the model of each MODEL argument, with the weights that `read_models` has found for it."""
    names = spec.names or [*map(_short, words)]
    if len(names) != len(words):
        raise UserError(f"--names has {len(names)} names for {len(words)} models; give one each")
    names = [f"{name} #{number}" if names.count(name) > 1 else name for number, name in enumerate(names, 1)]
    require(spec.export or ())
    pictures = spec.pictures
    building = pictures.model_options | {"mean": pictures.mean, "std": pictures.std, "arch": pictures.arch}
    if all(weights and weights.card for weights in all_weights) and not spec.input_shape:
        for name, value in (
            building | {"num_classes": spec.num_classes, "pretrained": spec.start.pretrained or None}
        ).items():
            if value is not None:
                raise UserError(f"leave out {flag_name(name)}: these models bring their own settings")
    return [*map(_Loader(spec, device, all_weights), words, names, all_weights)]
