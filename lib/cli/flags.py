"""The flag groups that scripts share. A script changes a default with `parser.set_defaults`."""

import os
from argparse import BooleanOptionalAction as Switch
from argparse import _ArgumentGroup
from typing import Any

from . import values as v
from .parser import Args, Parser

__all__ = [
    "add_data_flags",
    "add_face_flags",
    "add_head_flags",
    "add_init_flags",
    "add_latency_flags",
    "add_loop_flags",
    "add_model_flags",
    "add_objective_flags",
    "add_repeat_flags",
    "add_run_flags",
    "add_split_flags",
    "add_training_flags",
    "head_options",
    "model_options",
]


def add_run_flags(parser: Parser) -> None:
    add = parser.add_argument_group("run").add_argument
    add("--config", metavar="FILE", help="a YAML or JSON recipe of flag values; typed flags win")
    add("--out", type=v.path, metavar="DIR", help="the run folder; unset: runs/SCRIPT/TIME")
    add("--resume", action="store_true", help="continue the run in --out, or the latest, with its saved settings")
    add("--overwrite", action="store_true", help="replace the run in --out")
    add("--seed", type=v.natural, default=0, metavar="N", help="seeds weights, order and augmentation")
    add("--device", type=v.device, default="auto", help="auto, cpu, cuda or cuda:N")


def add_data_flags(parser: Parser) -> None:
    group = parser.add_argument_group("data")
    add = group.add_argument
    add(
        "--dataset",
        type=v.dataset,
        default="sample",
        metavar="NAME|DIR",
        help=f"{', '.join(v.DATASETS)}, an image folder, or FILE.py:FUNCTION",
    )
    add("--image-size", type=v.pixels, metavar="PIXELS", help="unset: the data set's own, or 224 for a folder")
    add("--test-fraction", type=v.fraction, default=0.15, metavar="F", help="test share of a folder with no splits")
    add("--eval-batch-size", type=v.positive_int, default=128, metavar="N", help="per process")
    add_split_flags(group)


def add_split_flags(group: _ArgumentGroup) -> None:
    add = group.add_argument
    data_dir = os.environ.get("NETCARVE_DATA") or "data"
    add(
        "--data-dir", type=v.path, default=data_dir, metavar="DIR", help="where named sets live; $NETCARVE_DATA sets it"
    )
    add("--limit-train", type=v.positive_int, metavar="N", help="use a seeded subset of the training images")
    add("--limit-eval", type=v.positive_int, metavar="N", help="use seeded subsets of the validation and test images")
    add("--val-fraction", type=v.fraction, default=0.0, metavar="F", help="share of the training set kept for choices")
    add("--split-seed", type=v.natural, default=0, metavar="N", help="seeds the splits and subsets; --seed does not")
    add("--workers", type=v.natural, metavar="N", help="loaders per process for folders; unset: one a core, up to 8")


def add_face_flags(parser: Parser) -> None:
    add = parser.add_argument_group("faces, for a detector").add_argument
    labels = "to train on, each beside its images/; unset: widerface/train/label.txt in --data-dir"
    add("--labels", type=v.path, nargs="+", metavar="FILE", help=labels)
    add("--evaluate", type=v.path, metavar="DIR", help="score this folder, such as widerface/val")
    add("--ground-truth", type=v.path, metavar="DIR", help="WIDER's .mat files; unset: score against DIR's label.txt")
    scales = ("original", "1600-2150")
    add(
        "--test-scale",
        type=str.lower,
        choices=scales,
        default="original",
        help="or: short side 1600, long at most 2150",
    )


def add_init_flags(group: _ArgumentGroup) -> None:
    add = group.add_argument
    add("--init", type=v.path_or(), metavar="FILE", help="starting weights: a file, a run folder or hf:OWNER/NAME")
    add("--mean", type=v.finite, nargs="+", metavar="M", help="normalisation, per channel, of images in [0, 1]")
    add("--std", type=v.positive, nargs="+", metavar="S", help="normalisation, per channel, of images in [0, 1]")


def add_model_flags(parser: Parser, default: str = "resnet20") -> None:
    group = parser.add_argument_group("model (an unset option is the model's own, or that of --init)")
    add = group.add_argument
    add("--model", type=v.model, metavar="NAME", help=f"built-in, torchvision's, or FILE.py:FUNCTION; unset: {default}")
    add_init_flags(group)
    add("--pretrained", action=Switch, default=False, help="start from torchvision's published weights")
    add("--batchnorm", action=Switch, help="LeNet, AlexNet, VGG and the CIFAR ResNets")
    add("--shortcut", type=str.lower, choices=("pad", "projection", "none"), help="the CIFAR ResNets; unset: pad")
    add("--dropout", type=v.fraction, metavar="P", help="WideResNet, AlexNet and VGG")
    add("--widths", type=v.positive_int, nargs="+", metavar="N", help="fastnet's groups; unset: 32 96 128")
    add("--arch", type=v.path, metavar="FILE", help="resnet_nas: an architecture, such as a search's arch.json")
    add("--space", type=v.space, metavar="NAME|FILE", help="resnet_nas: its space; unset: space.json beside --arch")
    add("--width-factor", type=v.positive, metavar="F", help="resnet_nas: multiplies the stem's width and the planes")


def add_head_flags(parser: Parser) -> None:
    add = parser.add_argument_group("head").add_argument
    add("--head", type=str.lower, choices=("linear", "cosine"), help="the last layer; unset: linear")
    add("--cosine-scale", type=v.positive, metavar="S", help="multiplies the cosine head's outputs; unset: 16")
    add("--head-dropout", type=v.fraction, metavar="P", help="dropout before the last layer; unset: 0")
    add("--emb-size", type=v.natural, metavar="N", help="resnet_nas: a linear embedding under the head; unset: none")


def add_objective_flags(parser: Parser) -> None:
    add = parser.add_argument_group("objective").add_argument
    add("--mixup", type=v.non_negative, default=0.0, metavar="ALPHA", help="mixup's Beta parameter; 0: none")
    add("--l1", type=v.non_negative, default=0.0, metavar="W", help="L1 penalty on the weights")
    add("--teacher", type=v.path, metavar="FILE", help="distil from this model file or run folder")
    add("--teacher-model", type=v.model, metavar="FILE.py:FUNCTION", help="for a teacher that is your own network")
    add("--temperature", type=v.positive, default=4.0, metavar="T", help="softens the teacher's and student's outputs")
    add("--label-weight", type=v.non_negative, default=1.0, metavar="W", help="with a teacher: of the cross-entropy")
    add("--teacher-weight", type=v.non_negative, default=1.0, metavar="W", help="with a teacher: of T^2 * KL")


def add_repeat_flags(parser: Parser) -> None:
    add = parser.add_argument_group("measuring").add_argument
    add("--test-curve", action=Switch, default=True, help="measure the test set after every epoch, not only at the end")
    add("--repeats", type=v.positive_int, default=1, metavar="N", help="runs, with seeds from --seed up")
    add("--bench", type=str.lower, choices=("train", "infer"), help="only measure throughput")
    add("--bench-steps", type=v.positive_int, default=30, metavar="N", help="timed steps, after the warm-up")


def add_latency_flags(group: _ArgumentGroup) -> None:
    add, runtimes = group.add_argument, ("pytorch", "onnx")
    add("--latency-batch-size", type=v.positive_int, default=1, metavar="N", help="for the measured latency")
    add("--latency-runtime", type=str.lower, choices=runtimes, default="pytorch", help="onnx: ONNX Runtime, on the CPU")


def _that_are_set(args: Args, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def model_options(args: Args) -> dict[str, Any]:
    return _that_are_set(args, "batchnorm", "shortcut", "dropout", "widths", "width_factor")


def head_options(args: Args) -> dict[str, Any]:
    return _that_are_set(args, "head", "cosine_scale", "head_dropout", "emb_size")


def add_training_flags(parser: Parser) -> None:
    """The loop's flags, and those for training on labelled images."""
    add_loop_flags(parser)
    add = parser.add_argument_group("augmentation and labels").add_argument
    add("--augment", type=str.lower, choices=("none", "standard", "hard"), default="standard", help="see docs/data.md")
    add("--shift", type=v.natural, default=4, metavar="PIXELS", help="standard, on small images: pad by this and crop")
    add("--padding", type=str.lower, choices=("zeros", "reflect"), default="zeros", help="what --shift pads with")
    flips = ("auto", "none", "random", "alternate")
    add("--flip", type=str.lower, choices=flips, default="auto", help="auto: random, but none for digits")
    add("--early-size", type=v.pixels, metavar="PIXELS", help="train on smaller images for --early-epochs")
    add("--early-epochs", type=v.non_negative, default=0.0, metavar="E", help="how long --early-size holds")
    add("--label-smoothing", type=v.fraction, default=0.0, metavar="F", help="weight of the uniform target")


def add_loop_flags(parser: Parser) -> None:
    add = parser.add_argument_group("training").add_argument
    add("--epochs", type=v.natural, default=10, metavar="N", help="0 only evaluates")
    add("--max-steps", type=v.natural, metavar="N", help="stop early; the schedule still spans --epochs")
    add("--batch-size", type=v.positive_int, default=128, metavar="N", help="images per update, over all processes")
    add("--accumulate", type=v.positive_int, default=1, metavar="N", help="split each batch in N, to save memory")
    add("--clip-grad", type=v.non_negative, default=0.0, metavar="NORM", help="largest gradient norm; 0: no clipping")
    add("--ema", type=v.fraction, default=0.0, metavar="DECAY", help="keep a moving average of the weights; 0: none")
    add("--log-every", type=v.positive_int, default=50, metavar="STEPS", help="steps between progress lines")
    add("--save-minutes", type=v.non_negative, default=10.0, metavar="M", help="also save this often inside an epoch")

    add = parser.add_argument_group("optimiser").add_argument
    optimizers = ("sgd", "adam", "adamw", "rmsprop", "muon")
    add("--optimizer", type=str.lower, choices=optimizers, default="sgd", help="muon: Muon for filters, SGD elsewhere")
    add("--lr", type=v.positive, default=0.1, help="the peak learning rate")
    add("--bias-lr", type=v.positive, metavar="LR", help="the rate of biases and BatchNorm; unset: --lr")
    add("--head-lr", type=v.positive, metavar="LR", help="the rate of the last linear layer's weight; unset: --lr")
    add("--momentum", type=v.fraction, default=0.9, metavar="F", help="of SGD and RMSprop, and Adam's first beta")
    add("--muon-momentum", type=v.fraction, default=0.6, metavar="F", help="the momentum of Muon's filters")
    add("--nesterov", action=Switch, default=False, help="Nesterov momentum for SGD")
    add("--weight-decay", type=v.non_negative, default=5e-4, metavar="W", help="decoupled for adamw, else L2")
    add("--decay-all", action=Switch, default=False, help="decay biases and BatchNorm too")

    add = parser.add_argument_group("schedule (times are in epochs)").add_argument
    schedules = ("constant", "step", "multistep", "cosine", "linear", "piecewise")
    add("--schedule", type=str.lower, choices=schedules, default="cosine", help="how the rate changes")
    add("--warmup-epochs", type=v.non_negative, default=0.0, metavar="E", help="linear warm-up")
    add("--milestones", type=v.non_negative, nargs="+", metavar="E", help="multistep and piecewise: when it changes")
    add("--factors", type=v.non_negative, nargs="+", metavar="F", help="piecewise: share of --lr from each milestone")
    add("--step-epochs", type=v.positive, default=30.0, metavar="E", help="step: time between drops")
    add("--gamma", type=v.positive, default=0.1, metavar="F", help="step and multistep: the size of a drop")
    add("--cycles", type=v.positive_int, default=1, metavar="N", help="cosine: equal cycles, each from the peak")

    add = parser.add_argument_group("speed").add_argument
    precisions = ("auto", "fp32", "bf16", "fp16")
    add("--precision", type=str.lower, choices=precisions, default="auto", help="auto: mixed on CUDA, fp32 on the CPU")
    add("--loss-scale", type=v.loss_scale, default="dynamic", metavar="S", help="fp16: dynamic, or a fixed scale")
    add("--compile", action=Switch, default=False, help="train through torch.compile")
    add("--sync-bn", action=Switch, default=False, help="BatchNorm statistics over all GPUs")
