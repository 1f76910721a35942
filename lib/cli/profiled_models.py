"""From profile_model.py's MODEL arguments to models, each with the images to time, score and calibrate it on."""

import math
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import detection
from ..checkpoint import save_model
from ..classification import evaluate
from ..data import FASHION_CLASSES, Data, SplitRecord, calibration_order, load_data, summarise, unmatched
from ..export import any_int8, require
from ..layers import make_copyable
from ..models import (
    AnyModule,
    Card,
    Detector,
    Model,
    ModelSpec,
    Weights,
    load_into,
    own_network,
    read_weights,
    starting_model,
    starting_weights,
    to_device,
    with_implied_input,
)
from ..utils import UserError, first_line, format_list, generator, is_user_code, log, model_file, seed_torch, warn
from .args import Args
from .builders import face_test_set, with_model_defaults
from .specs import data_spec, face_spec, model_spec, model_split
from .trained_models import stand_in_data

DETECTOR = "retinaface"
MAX_INPUT = 2**30
SPARE_IMAGES, SPARE_PICTURES = 512, 100  # that judge int8 with no labels: a classifier's, and a detector's
ENOUGH_LABELLED = 200  # validation images; on fewer, one image is over half of the usual bound
FOR_BUILDING = ("mean", "std", "head", "batchnorm", "shortcut", "widths", "arch", "num_classes", "pretrained")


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


def _is_file(word: str) -> bool:
    return not is_user_code(word) and (os.path.isabs(word) or word.startswith("hf:"))


def _short(word: str) -> str:
    if not os.path.isabs(word):
        return word
    path = Path(word).parent if Path(word).name == "model.pt" else Path(word)
    here = path.is_relative_to(Path.cwd()) and path != Path.cwd()
    return Path(*(path.relative_to(Path.cwd()).parts[-2:] if here else path.parts[-1:])).as_posix()


def _noise(model: Model, args: Args) -> list[Tensor]:
    shape = model.example(args.batch_size).shape
    return [torch.rand(shape, generator=generator(args.seed, "noise")).to(model.mean.device)] * args.batches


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


def _weights_of(word: str, args: Args) -> Weights | None:
    if not _is_file(word):
        return starting_weights(None, True, word) if args.pretrained else None
    if word.lower().endswith((".onnx", ".pt2")):
        raise UserError(f"{word} is an export; give its model.pt, and --export to time both")
    return with_implied_input(read_weights(word), args.model)


def _knows_classes(word: str, weights: Weights | None, data: Data) -> bool:
    """Whether the model can be scored on the data. With as many classes under other names, it is still timed."""
    known = weights.facts.get("classes") if weights else None
    if known and not unmatched(data.classes, known):
        return True
    count = len(known) if known else weights.outputs if weights else None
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


class _Loader:
    """Models are compared on the first one's split, less the pictures that any of them has learnt from."""

    def __init__(self, args: Args, device: torch.device, all_weights: Sequence[Weights | None]) -> None:
        self.args, self.device, self.int8 = args, device, any_int8(args.export or ())
        self.built = False  # whether some model was built from the flags
        self.first = next((weights for weights in all_weights if weights and weights.card), None)
        self.earlier: list[SplitRecord] = [weights.split for weights in all_weights if weights]
        self._data: dict[str, Data] = {}

    def data(self, weights: Weights | None) -> Data:
        """The data set in the model's own view and order of classes."""
        spec = data_spec(with_model_defaults(self.args, self.first), weights)
        spec = replace(spec, split_rule=model_split(self.args, self.first)["split_rule"], earlier=self.earlier)
        if repr(spec) not in self._data:
            self._data[repr(spec)] = load_data(spec, self.device)
        return self._data[repr(spec)]

    def __call__(self, word: str, name: str, weights: Weights | None) -> ProfiledModel:
        args = self.args
        is_detector = weights.is_detector if weights else word.partition("-")[0] == DETECTOR
        if vars(args).get("input_shape"):
            profiled = self.any_network(word, weights)
        else:
            profiled = self.detector(word, weights) if is_detector else self.classifier(word, weights)
        with tempfile.TemporaryDirectory() as folder:
            file = model_file(word)
            if not (weights and weights.card and file.is_file()):
                save_model(profiled.model, file := Path(folder, "model.pt"))
            return replace(profiled, name=name, file_bytes=file.stat().st_size)

    def any_network(self, word: str, weights: Weights | None) -> ProfiledModel:
        """The network as it is, with no normalisation in front of it."""
        args, name = self.args, self.args.model if _is_file(word) else word
        args.refuse(
            "--input-shape runs the network on noise", "dataset", "evaluate", "labels", "image_size", "mean", "std"
        )
        args.refuse("it is for a face detector", "nms")
        if self.int8:
            raise UserError("int8 needs real inputs to calibrate on; give --dataset, or call lib.api.export on yours")
        shape = [int(size) for size in re.findall(r"\d+", " ".join(args.input_shape))]
        if math.prod(shape) * args.batch_size > MAX_INPUT:
            raise UserError(f"a batch of this --input-shape has over {MAX_INPUT:,} numbers; lower it or --batch-size")
        if name and is_user_code(name):
            channels = shape[-3] if len(shape) > 2 else shape[0]
            card = Card(name, [""] * (args.num_classes or 10), shape[-1], [0.0] * channels, [1.0] * channels)
            seed_torch(torch.device("cpu"), args.seed, "weights")
            net, self.built = own_network(name, card), True
            make_copyable(net)
            if weights:
                load_into(net, weights)
        else:
            sized = _Loader(args.replace(image_size=shape[-1], mean=[0.0], std=[1.0]), self.device, [weights])
            is_detector = weights.is_detector if weights else word.partition("-")[0] == DETECTOR
            net, self.built = (
                (sized.detector if is_detector else sized.classifier)(word, weights).model.net,
                sized.built or self.built,
            )
        model = _at_shape(net.to(self.device), shape, Path(name or word).name)
        return ProfiledModel(word, model, 0, _noise(model, args))

    def detector(self, word: str, weights: Weights | None) -> ProfiledModel:
        args, backbone = self.args, None if weights else word.partition("-")[2] or None
        if backbone not in (None, *detection.BACKBONES):
            raise UserError(f"there is no model {word!r}; give {DETECTOR}-mobilenet0.25 or {DETECTOR}-resnet50")
        args.refuse("a detector is scored by --evaluate, and calibrated on --labels", "dataset")
        model = to_device(detection.starting_detector(weights, backbone, args.image_size, seed=args.seed), self.device)
        profiled, size = ProfiledModel(word, model, 0, _noise(model, args)), model.card.image_size
        if self.int8:
            faces = detection.load_faces(face_spec(with_model_defaults(args, weights), weights), size, self.device)
            count, rows = _spare_images(
                len(faces.train), args.calibration_images or 64, args.limit_eval or SPARE_PICTURES
            )
            profiled = replace(profiled, calibration=faces.calibration(count, 4))
            if weights:
                spare = [faces.train[row] for row in rows.tolist()]
                profiled = replace(profiled, held_out_accuracy=_held_out_ap(model, faces.val, spare, args.test_scale))
        if not args.evaluate:
            return profiled
        test = face_test_set(args, *self.earlier)
        batches = test.views(args.batches * args.batch_size, size).to(self.device).split(args.batch_size)
        return replace(profiled, batches=list(batches), real=True, score=test.score)

    def classifier(self, word: str, weights: Weights | None) -> ProfiledModel:
        args = self.args
        args.refuse("it is for a face detector", "nms")
        args.refuse("it is for a face detector; a classifier takes --dataset", "labels", "evaluate", "ground_truth")
        if weights and weights.card:
            name = args.model if is_user_code(weights.card["name"]) else weights.card["name"]
            if not (name and is_user_code(name) == is_user_code(weights.card["name"])):
                raise UserError(
                    f"{word} is your own {weights.card['name']}, which a file may not run; give --model again"
                )
            if self.int8 and not args.dataset and weights.card["classes"] != FASHION_CLASSES:
                raise UserError(f"int8 is calibrated on training images; give the --dataset of {word}")
            own = stand_in_data(args, name, weights)
            model = starting_model(ModelSpec(name, calibration_images=0), own, weights)
        else:
            name = (args.model or weights.hints.get("name")) if weights and _is_file(word) else word
            if name is None:
                raise UserError(f"{word} does not say which network it belongs to; give --model")
            if self.int8 and not args.dataset:
                raise UserError(f"int8 is calibrated on training images; give the --dataset of {word}")
            named = weights and "classes" in weights.facts
            own = self.data(weights) if args.dataset and not named else stand_in_data(args, name, weights)
            self.built = True
            spec = model_spec(args.replace(model=name), own, weights, name)
            if weights and "mean" not in weights.facts and not (args.dataset or args.export):  # it is only timed
                spec = replace(spec, mean=spec.mean or [0.5], std=spec.std or [0.5], image_size=own.size)
            model = starting_model(replace(spec, calibration_images=args.calibration_images or 0), own, weights)
        model = to_device(model, self.device).eval()
        if not args.dataset and not self.int8:
            return ProfiledModel(word, model, 0, _noise(model, args))
        data = self.data(weights)
        scored = _knows_classes(word, weights, data)
        if not (weights or is_user_code(name)):
            log(f"{word} has random weights, so its accuracy is chance")
        batches, labels = _test_batches(data, args.batches, args.batch_size)

        def score(runner: Model) -> dict[str, Any]:
            if not scored:
                return {}
            result = evaluate(runner, data.test, args.eval_batch_size).result()
            return result | {
                "seen_test_images": data.seen_test_images,
                "test_content": summarise(data)["test"]["content"],
            }

        profiled = ProfiledModel(word, model, 0, batches, real=True, score=score)
        if has_accuracy := scored and not model.card.untrained_head:
            profiled = replace(profiled, labels=labels)
        if not self.int8:
            return profiled
        count, rows = _spare_images(len(data.train), args.calibration_images or 512, args.limit_eval or SPARE_IMAGES)
        profiled = replace(profiled, calibration=data.calibration(count))
        if not (weights or is_user_code(name)):
            args.refuse(f"{word} has random weights, and so no accuracy to keep", "max_drop")
            return profiled
        spare = [images for images, _ in data.train.subset(rows).batches(64)]
        val = data.val
        if has_accuracy and val and len(val) >= ENOUGH_LABELLED:
            profiled = replace(
                profiled, held_out_accuracy=lambda runner: evaluate(runner, val, args.eval_batch_size).top1
            )
        return replace(profiled, held_out=spare)


def load_profiled_models(words: Sequence[str], args: Args, device: torch.device) -> list[ProfiledModel]:
    """Load or build each MODEL argument: a model file, a run folder, other weights, or a name."""
    names = args.names or [*map(_short, words)]
    if len(names) != len(words):
        raise UserError(f"--names has {len(names)} names for {len(words)} models; give one each")
    names = [f"{name} #{number}" if names.count(name) > 1 else name for number, name in enumerate(names, 1)]
    if args.dataset:
        args.refuse("--dataset gives the classes", "num_classes")
    require(args.export or ())
    all_weights = [_weights_of(word, args) for word in words]
    loader = _Loader(args, device, all_weights)
    models = [*map(loader, words, names, all_weights)]
    if not loader.built:
        args.refuse("these models bring their own settings", *FOR_BUILDING)
    return models
