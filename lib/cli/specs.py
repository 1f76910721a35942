"""From each group of flags to its own dataclass. A flag that is not named here changes none of them."""

from dataclasses import asdict
from statistics import fmean
from typing import Any

from ..data import BatchSpec, Data, DataSpec, View, dataset_key, unmatched
from ..detection import FaceSpec
from ..models import ModelSpec, Weights, read_weights, refuse_detector
from ..nas import load_arch
from ..schedulers import ScheduleSpec
from ..training import LoopSpec, OptimizerSpec
from ..utils import UserError, is_user_code
from .args import Args

SPLIT_FLAGS = ("data_dir", "limit_train", "limit_eval", "val_fraction", "split_seed", "workers")
SPLIT_SETTINGS = ("split_rule", "split_seed", "test_fraction", "val_fraction")  # that a model's card has
VIEW_FLAGS = ("image_size", "crop_fraction", "interpolation")


def _teacher(args: Args) -> Weights | None:
    return args.once("teacher", lambda: read_weights(args.teacher)) if vars(args).get("teacher") else None


def model_split(args: Args, weights: Weights | None) -> dict[str, Any]:
    """Return how the data of the starting weights, or else of --teacher, were split, if this run has the same data."""
    if args.run_format == 1:
        return {"split_rule": "order"}
    weights = weights if weights and weights.card else _teacher(args)
    split = weights.split if weights else {}
    dataset = "faces" if weights and weights.is_detector else dataset_key(vars(args).get("dataset") or "sample")
    own = {key: split[key] for key in SPLIT_SETTINGS if split.get(key)} if split.get("dataset") == dataset else {}
    return {"split_rule": "name" if args.run_format == 2 else "content"} | own


def data_spec(args: Args, weights: Weights | None = None, keep_absent_classes: bool = True) -> DataSpec:
    """Say which images to load. What no flag says of their view and classes, the starting `weights` do.

    With `keep_absent_classes`, data that has only some of the model's classes is labelled among all of them.
    """
    known = weights.facts if weights else {}
    is_folder = dataset_key(vars(args).get("dataset") or "") == "folder"
    if weights and known.get("view_is_implied") and (args.run_format < 3 or not (is_folder or "classes" in known)):
        known = {key: known[key] for key in known.keys() & {"classes"}}  # it was fine-tuned, on a set of another size
    if args.run_format == 1:  # took only the size, and only in the scripts that start from any model
        has_size = weights and weights.card and "model" in args
        known = {"image_size": known["image_size"]} if has_size else {}
    fields = {key: known[key] for key in (*asdict(View(0)), "classes") if key in known}
    fields |= args.only("dataset", "test_fraction", *VIEW_FLAGS, *SPLIT_FLAGS)
    fields |= {"split_rule": model_split(args, weights)["split_rule"], "resumed": bool(args.saved)}
    earlier = [model.split for model in (weights, _teacher(args)) if model]
    return DataSpec(**fields, earlier=earlier, keep_absent_classes=keep_absent_classes)


def face_spec(args: Args, weights: Weights | None = None) -> FaceSpec:
    """Say which pictures a detector trains on."""
    return FaceSpec(
        **args.only("labels", "categories", *SPLIT_FLAGS),
        split_rule=model_split(args, weights)["split_rule"],
        earlier=[weights.split] if weights and weights.is_detector else [],
    )


def batch_spec(args: Args) -> BatchSpec:
    """Say how training batches are drawn and augmented."""
    augmentation = args.only("augment", "shift", "padding", "flip", "early_size", "early_epochs")
    return BatchSpec(args.batch_size, args.accumulate, args.seed, **augmentation)


def model_options(args: Args) -> dict[str, Any]:
    """Return the options of a built-in network that the flags set."""
    return args.only("batchnorm", "shortcut", "dropout", "widths", "width_factor")


def head_options(args: Args) -> dict[str, Any]:
    """Return the options of the last layer that the flags set."""
    return args.only("head", "cosine_scale", "head_dropout", "emb_size")


def model_spec(args: Args, data: Data, weights: Weights | None, default: str) -> ModelSpec:
    """Say which classifier to build: --model, or that of the starting `weights`, or else `default`."""
    refuse_detector(weights)
    default_data = "dataset" not in (*args.given, *args.saved)
    if weights and weights.card and default_data and data.split and unmatched(data.classes, weights.card["classes"]):
        raise UserError(f"{weights.source} was not trained on the bundled sample; give its --dataset")
    name, options = args.model, model_options(args) | head_options(args)
    if vars(args).get("arch"):
        arch, space = load_arch(args.arch, args.space, weights)
        name, options = name or "resnet_nas", options | space.options(arch)
    elif "arch" in args and args.space:
        raise UserError("--space needs an architecture; give --arch FILE")
    name, mean, std, size = name or (None if weights else default), args.mean, args.std, args.image_size
    if weights and weights.card and not args.saved:
        for key, typed in args.only("mean", "std").items():
            if abs(fmean(typed) - fmean(weights.card[key])) > 1e-3:
                raise UserError(f"leave out --{key}: {weights.source} was trained with its own, {weights.card[key]}")
    if args.saved and args.run_format < 3 and weights and "mean" not in weights.facts:  # it goes on as it began
        mean, std = mean or data.mean, std or data.std
    return ModelSpec(name, options, mean, std, args.seed, image_size=data.size if args.saved else size)


def optimizer_spec(args: Args) -> OptimizerSpec:
    """Say which optimiser `build_optimizer` makes."""
    rates, momenta = args.only("lr", "bias_lr", "head_lr"), args.only("momentum", "muon_momentum", "nesterov")
    return OptimizerSpec(
        **args.only("optimizer"),
        **rates,
        **momenta,
        **args.only("weight_decay", "decay_all"),
        by_shape=args.run_format == 1,
    )


def schedule_spec(args: Args) -> ScheduleSpec:
    """Say which learning-rate schedule `build_schedule` makes."""
    shape = args.only("schedule", "warmup_epochs", "milestones", "factors", "step_epochs", "gamma", "cycles")
    return ScheduleSpec(args.epochs, **shape)


def loop_spec(args: Args) -> LoopSpec:
    """Say how long `train` runs, and how it makes a step."""
    step = args.only("seed", "accumulate", "clip_grad", "precision", "loss_scale", "compile")
    own_network = is_user_code(vars(args).get("model") or "")  # which may leave some parameters out of a step
    step |= {"cpu_bf16": args.run_format > 1}
    length = args.only("epochs", "max_steps")
    return LoopSpec(
        **step, **length, **args.only("ema", "log_every", "save_minutes", "freeze_batchnorm"), find_unused=own_network
    )
