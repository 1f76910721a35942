"""Reading the MODEL arguments, and giving each to the loader of its kind."""

import math
import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from ...checkpoint import save_model
from ...export import any_int8, require
from ...layers import make_copyable
from ...models import (
    AnyModule,
    Card,
    Model,
    Weights,
    load_into,
    own_network,
    starting_weights,
    with_given_classes,
)
from ...utils import (
    Settings,
    UserError,
    first_line,
    flag_name,
    generator,
    is_export,
    is_user_code,
    model_file,
    seed_torch,
)
from ..task import StartSpec, inherited_split
from .classifiers import ClassifierLoader
from .detectors import DetectorLoader, is_detector
from .settings import ProfiledModel, ProfileSpec, is_file, profiled_on_noise

MAX_INPUT = 2**30


def _short_name(model_argument: str) -> str:
    if not os.path.isabs(model_argument):
        return model_argument
    path = Path(model_argument).parent if Path(model_argument).name == "model.pt" else Path(model_argument)
    here = path.is_relative_to(Path.cwd()) and path != Path.cwd()
    return Path(*(path.relative_to(Path.cwd()).parts[-2:] if here else path.parts[-1:])).as_posix()


def read_model_weights(model_arguments: Sequence[str], spec: StartSpec) -> list[Weights | None]:
    """Return the weights of each MODEL argument: a model file, a run folder or other weights. A name has none."""
    found: list[Weights | None] = []
    for model_argument in model_arguments:
        if is_export(model_argument):
            raise UserError(
                f"{model_argument} is an export; give the checkpoint that it was exported from, with its --model, "
                "or if netcarve exported it, its model.pt. --export then times both"
            )
        if is_file(model_argument):
            found.append(starting_weights(model_argument, False, spec.model))
        else:
            found.append(starting_weights(None, True, model_argument) if spec.pretrained else None)
    classes = spec.class_names
    if not classes:
        return found
    if all(weights is None or weights.card for weights in found):
        raise UserError("leave out --classes: it names the outputs of foreign weights, and no model has any")
    return [with_given_classes(weights, classes) if weights and not weights.card else weights for weights in found]


def shared_split(all_weights: Sequence[Weights | None], dataset: str | None) -> Settings:
    """Return the flags of the first model file's split, on which all the models are compared."""
    return inherited_split(next((weights for weights in all_weights if weights and weights.card), None), dataset)


@torch.no_grad()
def _wrap_for_input_shape(net: nn.Module, shape: list[int], name: str) -> Model:
    """If the network cannot take a batch of this shape, and its first size is 1, that is taken for the batch."""
    errors = []
    for tried_shape in (shape, shape[1:]) if shape[0] == 1 and len(shape) > 1 else (shape,):
        model = AnyModule(net, torch.rand(2, *tried_shape, generator=generator("noise")), name).eval()
        try:
            model.check_output(model(model.example(2)))
            return model
        except (RuntimeError, AssertionError, ValueError, IndexError) as error:
            errors.append(first_line(error))
    raise UserError(
        f"{name} cannot take a batch of {'x'.join(map(str, shape))} ({errors[0]}); --input-shape leaves out the batch"
    )


class _Loaders:
    """One loader for each kind of model."""

    def __init__(self, spec: ProfileSpec, device: torch.device, all_weights: Sequence[Weights | None]) -> None:
        earlier_splits = [weights.split for weights in all_weights if weights]
        self.classifiers = ClassifierLoader(spec, device, earlier_splits)
        self.detectors = DetectorLoader(spec, device, earlier_splits)

    def load(self, model_argument: str, weights: Weights | None) -> ProfiledModel:
        loader = self.detectors if is_detector(model_argument, weights) else self.classifiers
        return loader.load(model_argument, weights)


def _any_network(
    model_argument: str, weights: Weights | None, spec: ProfileSpec, device: torch.device
) -> ProfiledModel:
    """For --input-shape: the network as it is, with no normalisation in front of it."""
    name = spec.start.model if is_file(model_argument) else model_argument
    if any_int8(spec.export or ()):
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
        sized = replace(spec.pictures, data=replace(spec.pictures.data, image_size=shape[-1]), mean=[0.0], std=[1.0])
        net = _Loaders(replace(spec, pictures=sized), device, [weights]).load(model_argument, weights).model.net
    model = _wrap_for_input_shape(net.to(device), shape, Path(name or model_argument).name)
    return profiled_on_noise(model_argument, model, spec)


def _file_bytes(model_argument: str, weights: Weights | None, model: Model) -> int:
    """The size of the model's file, which is written for the purpose if the argument is none."""
    if weights and weights.card and model_file(model_argument).is_file():
        return model_file(model_argument).stat().st_size
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.pt")
        save_model(model, file)
        return file.stat().st_size


def load_profiled_models(
    model_arguments: Sequence[str], all_weights: Sequence[Weights | None], spec: ProfileSpec, device: torch.device
) -> list[ProfiledModel]:
    """Build the model of each MODEL argument, with the weights that `read_model_weights` has found for it."""
    names = spec.names or [*map(_short_name, model_arguments)]
    if len(names) != len(model_arguments):
        raise UserError(f"--names has {len(names)} names for {len(model_arguments)} models; give one each")
    names = [f"{name} #{number}" if names.count(name) > 1 else name for number, name in enumerate(names, 1)]
    require(spec.export or ())
    pictures = spec.pictures
    build_options = pictures.model_options | {"mean": pictures.mean, "std": pictures.std, "arch": pictures.arch}
    if all(weights and weights.card for weights in all_weights) and not spec.input_shape:
        build_options |= {"num_classes": spec.num_classes, "pretrained": spec.start.pretrained or None}
        for name, value in build_options.items():
            if value is not None:
                raise UserError(f"leave out {flag_name(name)}: these models bring their own settings")
    loaders, models = _Loaders(spec, device, all_weights), []
    for model_argument, name, weights in zip(model_arguments, names, all_weights, strict=True):
        profiled = (
            _any_network(model_argument, weights, spec, device)
            if spec.input_shape
            else loaders.load(model_argument, weights)
        )
        models.append(replace(profiled, name=name, file_bytes=_file_bytes(model_argument, weights, profiled.model)))
    return models
