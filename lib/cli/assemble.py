"""From the shared flags to the things that they describe. Unlike the rest of `cli`, this needs PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from .. import nas
from ..data import Data, TrainingBatches
from ..errors import UserError, some
from ..log import say
from ..models import Classifier, Model, ModelSpec, starting_model
from ..objectives import Teacher
from ..predict import load_predictor
from ..profiling import bench_inference, bench_training
from ..run import Run
from ..schedulers import Schedule
from ..step import Method, Objective, StepSpec
from ..weights import Weights
from .flags import head_options, model_options
from .parser import Args, pick

__all__ = ["bench", "model", "run_opener", "teacher"]


def run_opener(args: Args, aside: bool = False) -> Callable[[], Run]:
    return partial(
        Run, args.script, args.out, args.settings(), resume=args.resume, overwrite=args.overwrite, aside=aside
    )


def model(args: Args, data: Data, weights: Weights | None, default: str) -> Classifier:
    """On the CPU."""
    if (
        weights
        and weights.card
        and weights.card["classes"] != data.classes
        and "dataset" not in (*args.given, *args.saved)
    ):
        raise UserError(f"{weights.source} was not trained on the bundled sample; give its --dataset")
    name, options = args.model, model_options(args) | head_options(args)
    if args.arch:
        arch, space = nas.load_arch(args.arch, args.space, weights)
        name, options = name or "resnet_nas", options | space.options(arch)
    elif args.space:
        raise UserError("--space needs an architecture; give --arch FILE")
    spec = pick(ModelSpec, args, model=name or (None if weights else default), options=options)
    return starting_model(spec, data, weights)


def teacher(args: Args, data: Data, device: torch.device) -> Teacher | None:
    if not args.teacher:
        args.refuse("it is for --teacher", "teacher_model")
        return None
    taught = load_predictor(args.teacher, args.teacher_model, device, flag="--teacher-model").requires_grad_(False)
    classes, size = taught.card.classes, taught.card.image_size
    if len(classes) != len(data.classes):
        raise UserError(f"the teacher has {len(classes)} classes and the data {len(data.classes)}; check --dataset")
    if classes != data.classes:
        say(f"the teacher was trained on other class names: {some(classes, 3)}")
    return pick(Teacher, args, model=taught, size=size if size != data.size else None)


def bench(
    args: Args,
    run: Run,
    model: Model,
    objective: Objective,
    batches: TrainingBatches,
    optimizer: Optimizer,
    schedule: Schedule,
    spec: StepSpec,
    method: Method | None = None,
) -> dict[str, Any]:
    """Measure what --bench asks for, and finish the run with it."""
    if args.bench == "train":
        result = bench_training(model, objective, batches, optimizer, schedule, spec, args.bench_steps, method)
    else:
        test, size = batches.data.test, batches.batch_size
        result = bench_inference(model, test, size, args.precision, args.compile, args.bench_steps)
    say(f"{result['images_per_second']:.0f} images/s; waiting for data: {result['data_wait_percent']:.1f}%")
    run.finish(result)
    return result
