"""From flags to the data, model and objective of either task: a classifier's, or with its weights a face detector's."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import distributed, pruning
from ..classification import Classification, ClassifierEvaluator, Teacher, load_classifier
from ..data import Data, SplitRecord, TrainingBatches, View, load_data, match_classes, unmatched
from ..detection import (
    Detection,
    DetectorEvaluator,
    FaceBatches,
    FaceData,
    TestSet,
    crop_size,
    learnt_faces,
    load_faces,
    load_test_set,
    starting_detector,
)
from ..layers import ChannelScale, apply_edits, fold_weights
from ..models import Model, Weights, refuse_detector, starting_model, to_device
from ..profiling import count
from ..training import Evaluator, Objective, suitable_optimizer
from ..utils import UserError, format_list, log
from .args import Args
from .pruning_flags import DEFAULT_MODEL
from .specs import batch_spec, data_spec, face_spec, model_spec, model_split

DETECTOR_LR = 1e-3
DETECTOR_DEFAULTS = {"pretrain_lr": DETECTOR_LR, "batch_size": 32, "calibration_images": 64}
CALIBRATION_IMAGES = 1024
CALIBRATION_MACS = 9 * 10**12  # of one pass over the calibration images: 512 for ViT-B/16
LENET_PRETRAIN_EPOCHS = 10
DETECTOR_FLAGS = ("labels", "evaluate", "categories", "ground_truth", "test_scale")
CLASSIFIER_FLAGS = (
    *(
        "dataset",
        "test_fraction",
        "crop_fraction",
        "interpolation",
        "model",
        "arch",
        "head",
        "head_lr",
        "mean",
        "std",
        "prune_shortcuts",
        "bench",
    ),
    *("teacher", "temperature", "mixup", "l1", "label_smoothing"),
    *("augment", "flip", "shift", "padding", "early_size", "early_epochs"),
)


def with_model_defaults(args: Args, weights: Weights | None) -> Args:
    """Return the flags with the defaults that the starting model sets.

    Its data are split as they were for its training. A detector has smaller batches. A
    LeNet's images are not shifted, which it bears badly, and it is cheap enough to pre-train for longer.
    """
    defaults = model_split(args, weights)
    if weights and weights.is_detector and "pretrain_lr" in args:
        defaults |= DETECTOR_DEFAULTS
    unnamed = weights.facts.get("name", "") if weights else DEFAULT_MODEL * ("pretrain_lr" in args)
    if (vars(args).get("model") or unnamed).startswith("lenet"):
        needs_training = weights is None and vars(args).get("pretrain_epochs") is None
        defaults |= {"shift": 0} | ({"pretrain_epochs": LENET_PRETRAIN_EPOCHS} if needs_training else {})
    return args.with_defaults(**defaults)


def with_optimizer_defaults(
    args: Args, model: Model, batches: Any, is_trained: bool, sgd_lr: float, has_true_statistics: bool = False
) -> Args:
    """Return the flags with the `suitable_optimizer` and its rate, where those are open. `sgd_lr` is SGD's rate.

    Where LAMB is chosen, BatchNorm statistics that are true of the weights stay as they are. Those of a few photos
    would move the features further than its small steps can follow.
    """
    name = None if args.is_open("optimizer") and args.is_open("lr") else args.optimizer or "sgd"
    sgd_lr = min(sgd_lr, DETECTOR_LR) if model.task == "detector" else sgd_lr
    steps = max(1, args.epochs or 0) * len(batches)
    spec = suitable_optimizer(model, len(batches.data.train), steps, is_trained, sgd_lr, name)
    if has_true_statistics and name is None and spec.optimizer == "lamb":
        args = args.with_defaults(freeze_batchnorm=True)
    return args.with_defaults(optimizer=spec.optimizer, lr=spec.lr)


def load_dataset(args: Args, weights: Weights | None, device: torch.device) -> Any:
    """Return the Data of --dataset or, for a detector's weights, the FaceData of --labels."""
    if weights and weights.is_detector and "labels" in args:
        args.refuse("it is for classifiers; a detector takes --labels and --evaluate", *CLASSIFIER_FLAGS)
        if not args.evaluate:
            raise UserError("a pruned detector is scored by AP; give --evaluate DIR")
        size = args.image_size or crop_size(weights)
        return args.once("data", lambda: load_faces(face_spec(args, weights), size, device))
    refuse_detector(weights)
    args.refuse("it is for a face detector as --init", *DETECTOR_FLAGS)
    return args.once("data", lambda: load_data(data_spec(args, weights), device))


def load_or_build_model(args: Args, data: Data | FaceData, weights: Weights | None, device: torch.device) -> Any:
    """Return the Classifier or Detector that pruning starts from, on the device."""
    model: Model
    if isinstance(data, FaceData):
        model = starting_detector(weights, image_size=args.image_size)
        model.card = replace(model.card, split=data.split)
    else:
        spec = replace(model_spec(args, data, weights, DEFAULT_MODEL), **args.only("calibration_images"))
        model = starting_model(spec, data, weights)
    if args.run_format > 1 and fold_weights(model.net):
        log("weights that are computed, as by weight_norm, become plain weights")
        model.record(folded_weights=True)
    if vars(args).get("prune_shortcuts"):
        apply_edits(model.net, {"scaled_shortcuts": True})
        if not any(isinstance(module, ChannelScale) for module in model.modules()):
            raise UserError(f"{model.card.name} has no identity shortcuts that netcarve knows; drop the flag")
        model.record(scaled_shortcuts=True)
    log_setup(to_device(model, device, args.sync_bn, args.early_size), data)
    return model


def log_setup(model: Model, data: Data | FaceData) -> None:
    """Log the model's name, the size of the data, and where training runs."""
    if isinstance(data, Data) and data.view != View(data.size):
        log(f"evaluation view: {data.view.describe()}")
    log(f"{model.card.name}; {data.describe()}; {distributed.world_size()} process(es) on {model.mean.device.type}")


def training_batches(args: Args, data: Data | FaceData) -> Any:
    """Return the TrainingBatches or FaceBatches. A default --batch-size is cut to the size of a small data set."""
    if isinstance(data, FaceData):
        return FaceBatches(data, batch_spec(args), shrink=True)
    return TrainingBatches(data, batch_spec(args), shrink="batch_size" not in args.changed or not args.epochs)


def with_calibration_default(args: Args, model: Model) -> Args:
    """Return the flags with a value for --calibration-images, which is lower for a large network."""
    affordable = CALIBRATION_MACS // max(1, count(model, model.example())["macs"])
    return args.with_defaults(calibration_images=min(CALIBRATION_IMAGES, max(128, affordable)))


def calibration_batches(args: Args, data: Data | FaceData, seed: int = 0) -> list[Tensor]:
    """Return --calibration-images unaugmented training images, drawn by the seed, in batches."""
    batch_size = 4 if isinstance(data, FaceData) else min(64, args.eval_batch_size)
    return data.calibration(args.calibration_images, batch_size, seed)


def repair_images(args: Args, data: Data | FaceData, seed: int = 0) -> tuple[list[Tensor], list[Tensor]]:
    """Return the `calibration_batches` that a pruned network is repaired on, and others that judge the repair."""
    held_out = pruning.held_out_count(len(data.train))
    count = min(args.calibration_images, len(data.train) - held_out)
    pruning.require_examples(count)
    batch_size = 4 if isinstance(data, FaceData) else min(64, args.eval_batch_size)
    held_out = min(held_out, 16) if isinstance(data, FaceData) else held_out
    return data.calibration(count, batch_size, seed), data.calibration(held_out, batch_size, seed, skip=count)


def face_test_set(args: Args, *splits: SplitRecord) -> TestSet:
    """Return the pictures of --evaluate, with their labels or --ground-truth, but for those that a split has seen."""
    seen = distributed.on_main(lambda: learnt_faces(splits)[0])
    test_set = load_test_set(args.evaluate, args.ground_truth, args.test_scale, None, args.categories)
    return test_set.unseen(seen, may_be_none=bool(args.saved)).limited(args.limit_eval)


def build_evaluator(args: Args, data: Data | FaceData) -> Evaluator:
    """Return what scores models on this data: by top-1 accuracy, or by AP on --evaluate."""
    if isinstance(data, Data):
        return ClassifierEvaluator(data, args.eval_batch_size, args.test_curve)
    test_set = args.once("test set", lambda: face_test_set(args, data.split))
    if not test_set.truths:
        raise UserError("a pruned detector is scored by AP; give --evaluate labels with faces, or give --ground-truth")
    return DetectorEvaluator(data, test_set)


def _are_only_numbers(classes: list[str]) -> bool:
    return classes == [str(number) for number in range(len(classes))]


def load_teacher(args: Args, data: Data, device: torch.device) -> Teacher | None:
    """Return the frozen model of --teacher, if that is given."""
    if not args.teacher:
        args.refuse("it is for --teacher", "teacher_model")
        return None
    model = load_classifier(args.teacher, args.teacher_model, device, flag="--teacher-model").requires_grad_(False)
    card = model.card
    if card.untrained_head:
        raise UserError(f"the head of {args.teacher} was never trained, so it has nothing to teach")
    if not (unknown := unmatched(data.classes, card.classes)):
        columns = match_classes(data.classes, card.classes)
    elif len(data.classes) == len(card.classes) and any(map(_are_only_numbers, (data.classes, card.classes))):
        columns = list(range(len(card.classes)))
    else:
        raise UserError(f"the teacher does not know the classes {format_list(unknown)}; check --dataset")
    size = card.view.shape if card.view.shape != data.view.shape else None
    chosen = None if columns == list(range(len(card.classes))) else torch.tensor(columns, device=device)
    return Teacher(model, args.temperature, args.label_weight, args.teacher_weight, size, chosen)


def build_objective(args: Args, data: Data | FaceData, criterion: Any) -> Objective:
    """Return what training minimises: the `criterion` on the labels, with --mixup, --l1 and --teacher.

    A classifier's is any `criterion(logits, labels)` that returns a scalar. A detector's is a MultiBoxLoss.
    """
    if isinstance(data, FaceData):
        return Detection(criterion, label_weight=args.label_weight, teacher_weight=args.teacher_weight)
    teacher = load_teacher(args, data, data.train.device)
    return Classification(mixup=args.mixup, l1=args.l1, seed=args.seed, teacher=teacher, criterion=criterion)


def with_teacher(args: Args, objective: Any, teacher: Model) -> Objective:
    """Add distillation from `teacher` to an objective of `build_objective`, unless --teacher has given it one."""
    if isinstance(objective, Classification):
        own = Teacher(teacher, args.temperature, args.label_weight, args.teacher_weight)
        return replace(objective, teacher=objective.teacher or own)
    return replace(objective, teacher=teacher)
