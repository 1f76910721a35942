"""The flag groups that scripts share. A script changes a default with `parser.set_defaults`."""

import argparse
import os
from collections.abc import Callable
from typing import Any

from ..data import INTERPOLATIONS
from ..export import RUNTIMES
from ..runs import OPTIMIZERS
from ..utils import FORMAT_VERSION
from . import values as v
from .help import flag_adder
from .parser import Parser


def shared_group(parser: Parser, title: str) -> Callable[..., None]:
    """Start a group of flags that several scripts have, and return its `add`."""
    return flag_adder(parser.add_argument_group(title), shared=True)


def add_run_flags(parser: Parser) -> None:
    """Add the flags of every script: the recipe, the run folder, the seed and the device."""
    group = parser.add_argument_group("run")
    add = flag_adder(group, shared=True)
    add("--config", str, None, "a YAML or JSON recipe of flag values; flags on the command line win", metavar="FILE")
    add("--out", v.path, None, "the run folder (default: runs/SCRIPT/TIME)")
    group.add_argument("--resume", action="store_true", help="continue the run in --out, or the last one started")
    group.add_argument("--overwrite", action="store_true", help="replace the run that is in --out")
    add("--seed", v.natural, 0, "seed of the initial weights, the data order and the augmentation")
    add("--device", v.device, "auto", "auto, cpu, cuda or cuda:N")
    group.add_argument("--run-format", type=int, default=FORMAT_VERSION, help=argparse.SUPPRESS)  # see Args


def add_data_flags(parser: Parser) -> None:
    """Add the flags that `data_spec` reads."""
    group = parser.add_argument_group("data")
    add = flag_adder(group, shared=True)
    add("--dataset", v.dataset, "sample", f"{', '.join(v.DATASETS)}, an image folder, or FILE.py:FUNCTION")
    add("--image-size", v.pixels, None, "side of the input (default: the model's, the data set's, or 224 for a folder)")
    crop = "share of a picture's shorter side that evaluation keeps (default: the model's; 0.875 for a folder)"
    add("--crop-fraction", v.crop_fraction, None, crop)
    add("--interpolation", INTERPOLATIONS, None, "how pictures are resized (default: as the model's were, or bilinear)")
    add("--test-fraction", v.fraction, 0.15, "share of an image folder to test on, if it has no test/ or val/")
    add("--eval-batch-size", v.positive_int, 128, "images per process in each evaluation batch")
    add_split_flags(group)


def add_split_flags(group: Any) -> None:
    """Add the data flags that classifiers and detectors share to an argparse group."""
    add = flag_adder(group, shared=True)
    add("--data-dir", v.path, os.environ.get("NETCARVE_DATA") or "data", "folder of the named sets; or $NETCARVE_DATA")
    add("--limit-train", v.positive_int, None, "train on a seeded subset of N images")
    add("--limit-eval", v.positive_int, None, "validate and test on seeded subsets of N images")
    add(
        "--val-fraction",
        v.fraction,
        0.0,
        "share of the training images to hold out (default: 0.1 to fine-tune, else 0)",
    )
    add("--split-seed", v.natural, 0, "seed of the splits and subsets; unless it is given, the starting model's")
    add("--workers", v.natural, None, "DataLoader workers per process (default: one for each core, up to 8)")


def add_face_flags(parser: Parser) -> None:
    """Add the flags for a face detector's training and test pictures."""
    add = shared_group(parser, "faces, for a detector")
    formats = "in WIDER's, COCO's, YOLO's or Pascal VOC's format"
    add("--labels", v.path, None, f"labels to train on, {formats} (default: widerface/train in --data-dir)", nargs="+")
    add("--evaluate", v.path, None, "labels, or a folder of pictures, to score the detector on, such as widerface/val")
    add(
        "--categories",
        str,
        None,
        "the categories that are faces, if the labels have several",
        nargs="+",
        metavar="NAME",
    )
    add("--ground-truth", v.path, None, "folder of WIDER's .mat files (default: score against --evaluate's labels)")
    add("--test-scale", ("original", "1600-2150"), "original", "1600-2150 enlarges each test picture to those sides")


def add_init_flags(group: Any) -> None:
    """Add the flags for starting weights and their normalisation to an argparse group."""
    add = flag_adder(group, shared=True)
    add("--init", v.source, None, "starting weights: a file, a run's or a model's folder, or hf:OWNER/NAME")
    add("--mean", v.pixel_mean, None, "mean of each channel, to normalise images in [0, 1]", nargs="+")
    add("--std", v.pixel_std, None, "standard deviation of each channel, to normalise images in [0, 1]", nargs="+")


def add_model_flags(parser: Parser, default: str = "resnet20", arch: bool = True) -> None:
    """Add the flags that `model_spec` reads. `default` is the model that --help names; `arch` adds resnet_nas's."""
    group = parser.add_argument_group("model")
    add = flag_adder(group, shared=True)
    add("--model", v.model, None, f"a built-in or torchvision name, timm:NAME or FILE.py:FUNCTION (default: {default})")
    add_init_flags(group)
    add("--pretrained", bool, False, "start from torchvision's published weights of --model")
    add("--batchnorm", bool, None, "use BatchNorm in LeNet (default: off), or AlexNet, VGG or a CIFAR ResNet (on)")
    add("--shortcut", ("pad", "projection", "none"), None, "shortcut of the CIFAR ResNets (default: pad)")
    add("--dropout", v.fraction, None, "dropout rate inside WideResNet, AlexNet or VGG")
    add("--widths", v.positive_int, None, "channels of fastnet's groups (default: 32 96 128)", nargs="+")
    if not arch:
        return
    add("--arch", v.path, None, "architecture file of a resnet_nas, such as a search's arch.json")
    add("--space", v.space, None, "search space that --arch is from (default: the space.json beside it)")
    add("--width-factor", v.positive, None, "multiply all widths of a resnet_nas by this")


def add_head_flags(parser: Parser) -> None:
    """Add the flags for a classifier's last layer."""
    add = shared_group(parser, "head")
    add("--head", ("linear", "cosine"), None, "kind of last layer (default: linear)")
    add("--cosine-scale", v.positive, None, "multiply a cosine head's outputs by this (default: 16)")
    add("--head-dropout", v.fraction, None, "dropout rate before the last layer (default: 0)")
    add("--emb-size", v.natural, None, "size of a linear embedding before a resnet_nas's head (default: none)")


def add_objective_flags(parser: Parser) -> None:
    """Add the flags that `build_objective` reads: mixup, L1 and distillation."""
    add = shared_group(parser, "objective")
    add("--mixup", v.non_negative, 0.0, "alpha of mixup's Beta distribution; 0 turns mixup off")
    add("--l1", v.non_negative, 0.0, "weight of an L1 penalty on the convolution and linear weights")
    add("--teacher", v.path, None, "model file or run folder to distil from")
    add("--teacher-model", v.model, None, "FILE.py:FUNCTION that builds the teacher, if it is your own network")
    add("--temperature", v.positive, 4.0, "temperature T that softens the teacher's and the student's outputs")
    add("--label-weight", v.non_negative, 1.0, "weight of the loss on the labels, when there is a teacher")
    add("--teacher-weight", v.non_negative, 1.0, "weight of the distillation loss, T^2 * KL")


def add_repeat_flags(parser: Parser) -> None:
    """Add the flags for repeats, throughput benchmarks and test curves."""
    add = shared_group(parser, "measuring")
    add("--test-curve", bool, True, "measure test accuracy after every epoch, and not only at the end")
    add("--repeats", v.positive_int, 1, "run N times, with seeds from --seed up, and report mean and deviation")
    add("--bench", ("train", "infer"), None, "only measure the throughput of training or of inference")
    add("--bench-steps", v.positive_int, 30, "steps that --bench times, after its warm-up")


def add_latency_flags(group: Any) -> None:
    """Add the flags that say how latency is measured to an argparse group."""
    add = flag_adder(group, shared=True)
    add("--latency-batch-size", v.positive_int, 1, "batch size at which latency is measured")
    add("--latency-runtime", tuple(RUNTIMES), "pytorch", "where latency is measured; all but pytorch run on the CPU")


def add_training_flags(parser: Parser) -> None:
    """Add the loop's flags, and those for training on labelled images."""
    add_loop_flags(parser)
    add = shared_group(parser, "augmentation and labels")
    add("--augment", ("none", "standard", "hard"), "standard", "standard crops and flips; hard adds colour and cutout")
    add("--shift", v.natural, 4, "pixels by which a named set's images are shifted; if unset, 0 for a LeNet")
    add("--padding", ("zeros", "reflect"), "zeros", "what fills the border that --shift leaves")
    add("--flip", ("auto", "none", "random", "alternate"), "auto", "mirroring; auto is random, but none for digits")
    add("--early-size", v.pixels, None, "train on images of this smaller size during --early-epochs")
    add("--early-epochs", v.non_negative, 0.0, "epochs to train at --early-size")
    add("--label-smoothing", v.fraction, 0.0, "share of each label that is spread evenly over all classes")


def add_loop_flags(parser: Parser) -> None:
    """Add the flags that `loop_spec`, `optimizer_spec` and `schedule_spec` read."""
    add = shared_group(parser, "training")
    add("--epochs", v.natural, 10, "epochs to train; 0 only evaluates")
    add("--max-steps", v.natural, None, "stop after N steps; the learning-rate schedule still spans --epochs")
    add("--batch-size", v.positive_int, 128, "images per update, over all processes")
    add("--accumulate", v.positive_int, 1, "split each batch into N passes, to save memory")
    add("--clip-grad", v.non_negative, 0.0, "clip the gradient to this norm; 0 turns clipping off")
    add("--ema", v.fraction, 0.0, "decay of a moving average of the weights, which is then the result; 0 turns it off")
    add("--freeze-batchnorm", bool, None, "keep the BatchNorm statistics (default: to fine-tune on few pictures)")
    add("--log-every", v.positive_int, 50, "steps between progress lines")
    add("--save-minutes", v.non_negative, 10.0, "minutes between checkpoints inside an epoch")

    add = shared_group(parser, "optimiser")
    add(
        "--optimizer", OPTIMIZERS, "sgd", "(default: sgd; lamb for trained weights on few pictures, or a transformer's)"
    )
    add("--lr", v.positive, 0.1, "peak learning rate (default: one that suits the optimiser and the starting weights)")
    add("--bias-lr", v.positive, None, "learning rate of biases and BatchNorm (default: --lr)")
    add("--head-lr", v.positive, None, "learning rate of the last linear layer's weight (default: --lr)")
    add("--momentum", v.fraction, 0.9, "momentum of SGD and RMSprop, and Adam's first beta")
    add("--muon-momentum", v.fraction, 0.6, "momentum of the filters under --optimizer muon")
    add("--nesterov", bool, False, "use Nesterov momentum in SGD")
    add("--weight-decay", v.non_negative, 5e-4, "weight decay: decoupled in adamw, an L2 penalty in the others")
    add("--decay-all", bool, False, "apply weight decay to biases, norms and position embeddings too")

    add = shared_group(parser, "learning-rate schedule")
    schedules = ("constant", "step", "multistep", "cosine", "linear", "piecewise")
    add("--schedule", schedules, "cosine", "how the learning rate falls from its peak")
    add("--warmup-epochs", v.non_negative, 0.0, "epochs of linear learning-rate warm-up")
    add("--milestones", v.non_negative, None, "epochs at which a multistep or piecewise rate changes", nargs="+")
    add("--factors", v.non_negative, None, "piecewise schedule: the share of --lr from each milestone on", nargs="+")
    add("--step-epochs", v.positive, 30.0, "epochs between the drops of a step schedule")
    add("--gamma", v.positive, 0.1, "factor of each drop of a step or multistep schedule")
    add("--cycles", v.positive_int, 1, "equal cycles of a cosine schedule, each from the peak rate")

    add = shared_group(parser, "speed")
    add("--precision", ("auto", "fp32", "bf16", "fp16"), "auto", "auto is mixed precision where that is faster")
    add("--loss-scale", v.loss_scale, "dynamic", "loss scale under fp16: dynamic, or a fixed number", metavar="X")
    add("--compile", bool, False, "train through torch.compile")
    add("--sync-bn", bool, False, "compute BatchNorm statistics over all GPUs")
