"""The flags of a task on pictures, and the data and the model that follow from them and from the start."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean

from ..data import (
    Data,
    DataSpec,
    View,
    dataset_key,
    unmatched,
)
from ..models import MULTILABEL, ModelSpec, load_arch
from ..training import DistillationSpec
from ..utils import (
    Options,
    UserError,
    flag,
    values,
)
from .task import Start

# The flags of the terms that `objective` adds to the criterion, which a script with a loss of its own leaves out.
LOSS_TERM_FLAGS = ("mixup", "l1", "teacher", "teacher_model", "label_weight", "teacher_weight")
VIEW_FLAGS = ("image_size", "aspect", "crop_fraction", "interpolation", "squash")


@dataclass(frozen=True)
class NetworkSpec:
    """The options of the built-in networks."""

    batchnorm: bool | None = flag(
        bool, None, "use BatchNorm in LeNet (default: off), or AlexNet, VGG or a CIFAR ResNet (on)"
    )
    shortcut: str | None = flag(("pad", "projection", "none"), None, "shortcut of the CIFAR ResNets (default: pad)")
    dropout: float | None = flag(values.fraction, None, "dropout rate inside WideResNet, AlexNet or VGG")
    widths: Sequence[int] | None = flag(
        values.positive_int, None, "channels of fastnet's groups (default: 32 96 128)", nargs="+"
    )
    width_factor: float | None = flag(values.positive, None, "multiply all widths of a resnet_nas by this")


@dataclass(frozen=True)
class HeadSpec:
    """The options of the last layer."""

    head: str | None = flag(("linear", "cosine"), None, "kind of last layer (default: linear)")
    cosine_scale: float | None = flag(values.positive, None, "multiply a cosine head's outputs by this (default: 16)")
    head_dropout: float | None = flag(values.fraction, None, "dropout rate before the last layer (default: 0)")
    emb_size: int | None = flag(values.natural, None, "size of a linear embedding before a resnet_nas's head")


@dataclass(frozen=True)
class ObjectiveSpec:
    """What is minimised beside the criterion."""

    label_smoothing: float = flag(
        values.fraction, 0.0, "share of each label that is spread over all classes", needs="--task classifier"
    )
    mixup: float = flag(values.non_negative, 0.0, "alpha of mixup's Beta distribution; 0 turns mixup off")
    l1: float = flag(values.non_negative, 0.0, "weight of an L1 penalty on the convolution and linear weights")
    teacher: str | None = flag(values.path, None, "model file or run folder to distil from")
    teacher_model: str | None = flag(
        values.model, None, "FILE.py:FUNCTION that builds a teacher of your own", needs="--teacher"
    )


@dataclass(frozen=True)
class PictureSpec:
    """The flags of a PictureTask."""

    data: DataSpec = field(default_factory=DataSpec)
    network: NetworkSpec = field(default_factory=NetworkSpec)
    head: HeadSpec = field(default_factory=HeadSpec)
    objective: ObjectiveSpec = field(default_factory=ObjectiveSpec)
    distillation: DistillationSpec = field(default_factory=DistillationSpec)
    mean: Sequence[float] | None = flag(values.pixel_mean, None, "each channel's mean, of images in [0, 1]", nargs="+")
    std: Sequence[float] | None = flag(values.pixel_std, None, "each channel's standard deviation", nargs="+")
    bgr: bool | None = flag(
        bool, None, "the network takes blue first, as OpenCV reads pictures (default: as the model)"
    )
    arch: str | None = flag(values.path, None, "architecture file of a resnet_nas, such as a search's arch.json")
    space: str | None = flag(
        values.space, None, "space that --arch is from (default: the space.json beside it)", needs="--arch"
    )
    eval_batch_size: int = flag(values.positive_int, 128, "images per process in each evaluation batch")
    test_curve: bool = flag(bool, True, "test after every epoch, and not only at the end")

    @property
    def model_options(self) -> Options:
        """The options of the network and its head that are set."""
        return {key: value for key, value in (vars(self.network) | vars(self.head)).items() if value is not None}


def data_spec_for(spec: DataSpec, start: Start) -> DataSpec:
    """Return the spec with the starting weights' classes, and with their view where no flag says otherwise."""
    weights, rule = start.weights, start.spec.view_rule
    known = dict(weights.facts) if weights else {}
    is_folder = dataset_key(spec.dataset) == "folder"
    if known.get("view_is_implied") and (rule != "implied" or not (is_folder or "classes" in known)):
        known = {"classes": known.get("classes")}  # it was fine-tuned, on a set of another size
    if rule in ("size", "none"):
        known = {"image_size": known["image_size"]} if weights and weights.card and rule == "size" else {}
    view = {key: known[key] for key in (*asdict(View(0)), "classes") if key in known}
    if spec.squash and not view.get("squash"):
        view |= {"crop_fraction": 1.0, "border": None}
    view |= {key: getattr(spec, key) for key in VIEW_FLAGS if getattr(spec, key) is not None}
    earlier = [model.split for model in (weights, start.teacher) if model]
    split_rule = start.split.get("split_rule", spec.split_rule)
    return replace(spec, **view, earlier=earlier, split_rule=split_rule, multilabel=start.task_name == MULTILABEL)


def model_spec_for(spec: PictureSpec, start: Start, data: Data) -> ModelSpec:
    """Say which model to build for the data: --model, or that of the starting weights, or else the script's default."""
    weights, name, options, mean, std = start.weights, start.spec.model, spec.model_options, spec.mean, spec.std
    if weights and weights.card and not spec.data.resumed:
        if start.spec.dataset is None and data.split and unmatched(data.classes, weights.card["classes"]):
            raise UserError(f"{weights.source} was not trained on the bundled sample; give its --dataset")
        for key, flag_value in (("mean", mean), ("std", std)):
            if flag_value and abs(fmean(flag_value) - fmean(weights.card[key])) > 1e-3:
                raise UserError(f"leave out --{key}: {weights.source} was trained with its own, {weights.card[key]}")
        if spec.bgr not in (None, weights.card.get("bgr", False)):
            raise UserError(f"leave out --bgr and --no-bgr: {weights.source} knows the order of its colours")
    if spec.arch:
        arch, choices = load_arch(spec.arch, spec.space, weights)
        name, options = name or "resnet_nas", options | choices.options(arch)
    if weights and "mean" not in weights.facts and start.spec.view_rule != "implied":
        mean, std = mean or data.mean, std or data.std
    name = name or (None if weights else start.spec.default_model)
    size = data.size if spec.data.resumed else spec.data.image_size
    own_task = None if start.task_name == "classifier" else start.task_name
    return ModelSpec(name, options, mean, std, start.spec.seed, image_size=size, own_task=own_task, bgr=spec.bgr)
