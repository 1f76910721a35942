"""Tasks with one row of outputs for each picture: its class, its labels, or a few numbers."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from .. import distributed
from ..checkpoint import fingerprint
from ..classification import load_predictor
from ..data import (
    BatchSpec,
    Data,
    DataSpec,
    PackedStore,
    Split,
    TrainingBatches,
    View,
    dataset_key,
    load_data,
    match_classes,
    unmatched,
)
from ..export import FileModel
from ..models import MULTILABEL, Model, ModelSpec, Predictor, load_arch, starting_model
from ..profiling import count, describe_cost
from ..runs import Result
from ..training import LOWER_IS_BETTER, Criterion, Distillation, DistillationSpec, Objective, Row, Supervised
from ..utils import (
    UserError,
    describe_score,
    flag,
    format_list,
    generator,
    log,
    mean_interval,
    scored_key,
    true_float32,
    values,
)
from .changes import Answers, Changes, changed_numbers
from .drops import Drop
from .referee import Referee
from .task import Start, Task

HIGHER_IS_BETTER = re.compile(r"(^|_)(score|acc(uracy)?|top\d+|f1|map|m?iou|r2|psnr|ssim)(_|$)", re.I)
# The flags of the terms that `objective` adds to the criterion, which a script with a loss of its own leaves out.
LOSS_TERM_FLAGS = ("mixup", "l1", "teacher", "teacher_model", "label_weight", "teacher_weight")
REFEREE_BATCH = 16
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
    def model_options(self) -> dict[str, Any]:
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
        for key, typed in (("mean", mean), ("std", std)):
            if typed and abs(fmean(typed) - fmean(weights.card[key])) > 1e-3:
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


class Scores(Protocol):
    """A model's figures on one split."""

    @property
    def score(self) -> float: ...
    @property
    def loss(self) -> float: ...
    def metrics(self, prefix: str) -> Row: ...
    def result(self) -> Result: ...


@dataclass(frozen=True)
class MeanScore:
    """The `Scores` of a task that scores each picture by itself."""

    metric: str
    score: float
    interval: tuple[float, float]
    loss: float
    images: int

    def _scores(self, prefix: str = "") -> Row:
        name = prefix + self.metric
        return {name: self.score, f"{name}_low": self.interval[0], f"{name}_high": self.interval[1]}

    def metrics(self, prefix: str) -> Row:
        return self._scores(prefix) | {f"{prefix}loss": self.loss, f"{prefix}images": self.images}

    def result(self) -> Result:
        return self._scores() | {"test_loss": self.loss, "test_images": self.images}


def _are_only_numbers(classes: list[str]) -> bool:
    return classes == [str(number) for number in range(len(classes))]


class PictureTask(Task):
    """A subclass names its `metric` and `targets`, and has a `criterion` and a `score`."""

    Spec = PictureSpec
    defaults: ClassVar[dict[str, Any]] = {
        "val_fraction": 0.1
    }  # so that later pruning and searches have unseen pictures
    metric: ClassVar[str]  # the name of its score in result.json
    targets: ClassVar[Sequence[str]] = ()  # the names of the numbers in a label; none if it is a class
    spec: PictureSpec
    data: Data

    def __init__(self, spec: PictureSpec, start: Start, device: torch.device, **data_settings: Any) -> None:
        """`data_settings` are fields of the DataSpec that are no flags."""
        super().__init__(spec, start, device)
        if not (LOWER_IS_BETTER.search(self.metric) or HIGHER_IS_BETTER.search(self.metric)):
            advice = f"call it {self.metric}_error if its lowest is best, or else {self.metric}_score"
            raise UserError(f"the name of {type(self).__name__}.metric does not say which way is better; {advice}")
        self.data_spec = replace(data_spec_for(spec.data, start), targets=self.targets, **data_settings)
        self.data = load_data(self.data_spec, device)
        self.calibration_batch_size = min(self.calibration_batch_size, spec.eval_batch_size)
        self._tested: dict[str, Scores] = {}  # by fingerprint: with no training, the curve's model is the result
        if self.data.view != View(self.data.size):
            log(f"evaluation view: {self.data.view.describe()}")

    @abstractmethod
    def score(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return a score for each picture of a batch. The `metric` is their mean."""

    def mean_score(self, outputs: Tensor, labels: Tensor) -> float:
        """Return the `metric` of these pictures."""
        return float(self.score(outputs, labels).mean())

    @property
    def test_metric(self) -> str:
        return self.metric

    @property
    def val_metric(self) -> str:
        return self.metric

    @property
    def model_spec(self) -> ModelSpec:
        """What `new_model` builds."""
        return model_spec_for(self.spec, self.start, self.data)

    def new_model(self) -> Predictor:
        return starting_model(self.model_spec, self.data, self.start.weights)

    def batches(self, spec: BatchSpec) -> TrainingBatches:
        return TrainingBatches(self.data, spec)

    def objective(self, criterion: Criterion) -> Objective:
        spec, data = self.spec.objective, self.data
        objective = Supervised(criterion, spec.mixup, spec.l1, self.start.spec.seed)
        if not spec.teacher:
            return objective
        teacher = load_predictor(spec.teacher, spec.teacher_model, self.device).requires_grad_(False)
        card = teacher.card
        if card.untrained_head:
            raise UserError(f"the head of {spec.teacher} was never trained, so it has nothing to teach")
        distillation = Distillation(objective, teacher, self.spec.distillation)
        if unknown := unmatched(data.classes, card.classes):
            if len(data.classes) != len(card.classes) or not any(map(_are_only_numbers, (data.classes, card.classes))):
                raise UserError(f"the teacher does not know the classes {format_list(unknown)}; check --dataset")
        elif data.classes != card.classes:
            distillation.columns = torch.tensor(match_classes(data.classes, card.classes), device=self.device)
        if card.view.shape != data.view.shape:
            distillation.image_shape = card.view.shape
        return distillation

    def seen_by(self, model: Model, split: Split) -> Split:
        """Return the split in the model's own view, if it takes another size than the data have."""
        return split if model.card.image_size == split.size else split.viewed(model.card.view)

    def drops(self, outputs: Tensor, original: Tensor, labels: Tensor, split: Split) -> dict[str, Drop]:
        """Return a Comparison's `measured` and `expected` drops on some pictures of a split, where they are known."""
        return {"measured": self._drop(self.score(original, labels), self.score(outputs, labels), split)}

    def _drop(self, before: Tensor, after: Tensor, split: Split) -> Drop:
        """Scores in whole numbers, such as right or wrong, change seldom. So a sample may have no change at all."""
        losses = after - before if self.is_error else before - after
        is_whole = bool((before == before.round()).all())
        largest = float(before.abs().max()) if is_whole else 0.0
        return Drop.of_losses(losses, largest, split.independent_share)

    def referee(self, original: Model, images: int) -> Referee:
        return PictureReferee(self, original, self.held_out_images().sample(images))

    @torch.no_grad()
    @true_float32()
    def answers(self, model: Model, split: Split) -> tuple[Tensor, Tensor]:
        """Return a model's outputs for a split, and the labels. This rank works alone."""
        batches = self.seen_by(model, split).batches(min(self.spec.eval_batch_size, 2 * REFEREE_BATCH))
        outputs, labels = zip(*((model.eval()(images).float(), labels) for images, labels in batches), strict=True)
        return torch.cat(outputs), torch.cat(labels)

    @property
    def test_size(self) -> int:
        return len(self.data.test)

    def test_answers(self, model: Model) -> Answers:
        test, unreadable = self.data.test, self.data.unreadable.reasons
        outputs, labels = self.answers(model, test)
        places = [place for place in range(len(test)) if not (unreadable and test.name(place) in unreadable)]
        return Answers(outputs, labels, self.data.classes, places if len(places) == len(labels) else ())

    def _test_scores(self, *answers: Answers) -> list[Tensor]:
        return [self.score(own.outputs, own.labels).double() for own in answers]

    def test_drop(self, before: Answers, after: Answers) -> tuple[float, float, Drop]:
        first, second = self._test_scores(before, after)
        return float(first.mean()), float(second.mean()), self._drop(first, second, self.data.test)

    def test_changes(self, before: Answers, after: Answers, thumbnails: bool) -> Changes:
        first, second = self._test_scores(before, after)
        losses = second - first if self.is_error else first - second
        return changed_numbers(before, after, losses, self.data.test, thumbnails)

    @torch.no_grad()
    @true_float32()
    def evaluate(self, model: Model, split: Split) -> Scores:
        """Return the model's figures on a split, in which each picture counts once however many ranks share it."""
        sums, criterion = torch.zeros(4, dtype=torch.float64, device=self.device), self.criterion(model)
        extremes: list[float] = []
        for images, labels in self.seen_by(model, split).batches(self.spec.eval_batch_size, shard=True):
            outputs = model.eval()(images).float()
            scores = self.score(outputs, labels).double()
            if scores.shape != (len(labels),):
                raise UserError(
                    f"{type(self).__name__}.score must return one number for each picture, not {list(scores.shape)}"
                )
            sums += torch.stack(
                [
                    torch.ones_like(scores).sum(),
                    criterion(outputs, labels) * len(labels),
                    scores.sum(),
                    scores.square().sum(),
                ]
            )
            extremes += torch.stack(scores.aminmax()).tolist()
        extremes = [score for share in distributed.gather(extremes) for score in share]
        if not extremes:
            raise UserError("none of the pictures to evaluate on could be read; check the files")
        pictures, *totals = distributed.sum_over_ranks(sums).tolist()
        loss, mean, mean_square = (total / pictures for total in totals)
        if split.metric is None:  # the model has learnt from all of them
            mean = float("nan")
        deviation = max(0.0, mean_square - mean**2) ** 0.5
        interval = mean_interval(mean, deviation, pictures * split.independent_share, min(extremes), max(extremes))
        return MeanScore(self.metric, mean, interval, loss, int(pictures))

    def _test(self, model: Model) -> Scores:
        key = f"{fingerprint(model)} {model.card.untrained_head}"
        if distributed.any_rank(key not in self._tested)[0] or model.card.edits.get("quantisers"):
            self._tested = {key: self.evaluate(model, self.data.test)}
        return self._tested[key]

    def validate(self, model: Model) -> Row:
        metrics = self.evaluate(model, self.data.val).metrics("val_") if self.data.val else {}
        return metrics | (self._test(model).metrics("test_") if self.spec.test_curve else {})

    def test_scores(self, model: Model) -> Result:
        return self._test(model).result()

    def held_out_images(self) -> Split:
        """Return the validation pictures, or raise a UserError if there are none that may guide a choice."""
        if self.data.val is None:
            raise UserError("this needs validation images that the model has not seen; raise --val-fraction")
        return self.data.val

    def held_out_score(self, model: Model) -> float:
        return self.evaluate(model, self.held_out_images()).score

    def result(self, model: Model, val_score: float | None, folder: Path | None = None) -> Result:
        return picture_result(
            model,
            self.data,
            self._test(model),
            {f"val_{self.metric}": None, self.val_key: val_score if self.data.val else None},
        )


class PictureReferee(Referee):
    """It also gives a PictureTask's score, and its drops."""

    def __init__(self, task: PictureTask, original: Model, split: Split) -> None:
        self.task, self.split, self.labels = task, split, list[Tensor]()

        def read() -> list[Tensor]:
            order = torch.randperm(len(split), generator=generator("referee"))
            store = PackedStore(len(split))
            batches = [(store.keep(images), labels) for images, labels in split.views(order.split(REFEREE_BATCH))]
            self.labels += [labels for _, labels in batches]
            return [images for images, _ in batches]

        super().__init__(original, len(split), read)

    def figures(self, outputs: Sequence[Tensor], runner: Model | None) -> dict[str, Any]:
        count = len(outputs)
        ours, theirs, labels = (torch.cat(list(parts)) for parts in (outputs, self.wanted(count), self.labels[:count]))
        return {"score": self.task.mean_score(ours, labels)} | self.task.drops(ours, theirs, labels, self.split)


def picture_result(model: Model, data: Data, test: Scores, validation: Result) -> Result:
    """Log and return the keys that the result.json of every such task has. All ranks must call it, last of all."""
    left_out = {"seen_test_images": data.seen_test_images, "unreadable_images": len(data.unreadable.everywhere())}
    left_out |= data.left_out
    if data.test.independent_share < 1:
        left_out["test_groups"] = len(set(data.test.groups.tolist()))
        log(f"the test pictures are in {left_out['test_groups']} groups, and the interval counts those")
    cost = {} if isinstance(model, FileModel) else count(model, model.example())
    result = test.result() | validation | left_out | cost
    key = scored_key(result) or ""
    log(f"test {key} {describe_score(result, key)}" + (f", {describe_cost(cost)}" if cost else ""))
    return result
