"""What a run starts from, and what the scripts need to know of a kind of model."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from .. import distributed
from ..data import BatchSpec, ColumnSpec, dataset_key
from ..layers import fold_weights
from ..models import Model, Weights, loads_own_weights, to_device
from ..profiling import cost_of
from ..pruning import Examples, held_out_count, require_examples
from ..runs import DataRecord, Result
from ..training import LOWER_IS_BETTER, Batches, Objective, Outcome, Row, suitable_optimizer
from ..utils import Settings, UserError, describe_score, flag, format_list, log, read_text, same_as_flag, values
from .changes import Changes
from .comparator import OutputComparator
from .drops import Drop

SPLIT_SETTINGS = ("split_rule", "split_seed", "test_fraction", "val_fraction")  # that a model's card has
CALIBRATION_IMAGES = 1024
CALIBRATION_MACS = 9 * 10**12  # of one pass over the calibration images: 512 for ViT-B/16
MODEL_HELP = "a built-in or torchvision name, timm:NAME or FILE.py:FUNCTION (default: that of --init, or a small one)"


@dataclass(frozen=True)
class StartSpec:
    """Which network and weights a run starts from."""

    model: str | None = flag(values.model, None, MODEL_HELP, common=True, needs="no --task detector")
    init: str | None = flag(
        values.source, None, "starting weights: a file, a run's or a model's folder, or hf:OWNER/NAME", common=True
    )
    pretrained: bool = flag(bool, False, "start from torchvision's published weights of --model")
    classes: Sequence[str] | None = flag(
        values.class_name_or_file,
        None,
        "the classes of foreign weights, in the order of their outputs; or a text file with one on each line",
        nargs="+",
    )
    check_start: bool = flag(bool, True, "try foreign weights on labelled pictures, and refuse a wrong order or view")
    sync_bn: bool = flag(bool, False, "compute BatchNorm statistics over all GPUs")
    fold_weights: bool = flag(bool, True, None)  # whether computed weights, as weight_norm's, become plain ones
    # What the weights say of their view counts: also if their network's name only implies it, or only their size.
    view_rule: str = flag(("implied", "stated", "size", "none"), "implied", None)
    task: str | None = same_as_flag(None)
    teacher: str | None = same_as_flag(None)
    dataset: str | None = same_as_flag(None, if_chosen=True)
    early_size: int | None = same_as_flag(None)
    seed: int = same_as_flag(0)
    pretrain_epochs: int | None = same_as_flag(None)
    columns: ColumnSpec = field(default_factory=ColumnSpec)
    default_model: str = "lenet5"

    @property
    def class_names(self) -> list[str] | None:
        """The names that --classes gives, or that its file has."""
        names = list(self.classes or ())
        if len(names) == 1:
            if not Path(names[0]).is_file():
                raise UserError(f"--classes {names[0]} is no file; give a text file, or the names with spaces between")
            names = [line.strip() for line in read_text(names[0], 16).splitlines() if line.strip()]
        twice = [name for name, uses in Counter(names).items() if uses > 1]
        if twice:
            raise UserError(f"--classes has {format_list(twice, 3)} twice; give each output its own name")
        return names or None


def inherited_split(weights: Weights | None, dataset: str | None) -> Settings:
    """Return the flags that split the data of these weights, if `dataset` is the same data."""
    split = weights.split if weights else {}
    key = "faces" if weights and weights.is_detector else dataset_key(dataset or "sample")
    return {name: split[name] for name in SPLIT_SETTINGS if split.get(name)} if split.get("dataset") == key else {}


@dataclass(frozen=True)
class Start:
    """The starting weights and the teacher's, and their task."""

    spec: StartSpec
    task_name: str
    task: type["Task"]
    weights: Weights | None
    teacher: Weights | None = None

    @property
    def is_lenet(self) -> bool:
        """Whether the network is a LeNet, which bears shifted images badly, and is cheap to train."""
        fallback_name = self.weights.facts.get("name", "") if self.weights else self.spec.default_model
        return (self.spec.model or fallback_name).startswith("lenet")

    @property
    def split(self) -> Settings:
        """The `inherited_split` of the starting weights, or else of the teacher."""
        return inherited_split(self.weights if self.weights and self.weights.card else self.teacher, self.spec.dataset)

    @property
    def defaults(self) -> Settings:
        """The flags' defaults that follow from the start: its task and that task's, and how its data were split."""
        return {"task": self.task_name} | self.task.defaults | self.split | ({"shift": 0} if self.is_lenet else {})

    def is_trained(self, model: Model) -> bool:
        """Return whether the starting model has trained weights: given ones, or those that a user's function loads."""
        return self.weights is not None or loads_own_weights(self.spec.model, model)


class TaskData(DataRecord, Protocol):
    """What the data of every task have."""

    @property
    def train(self) -> Sized: ...
    @property
    def val(self) -> Sized | None: ...
    @property
    def seen_val(self) -> Sized | None: ...
    def calibration(
        self, images: int, batch_size: int = ..., seed: int = ..., skip: int = ..., is_packed: bool = ...
    ) -> list[Tensor]: ...
    def describe(self) -> str: ...


class TestSetEvaluator(ABC):
    """Compares a model, or its file, with its original on the test set. This rank works alone."""

    @property
    @abstractmethod
    def test_metric(self) -> str:
        """The key of the test score in result.json, such as top1."""

    @property
    def drop_unit(self) -> str:
        """What a drop is counted in, as words that follow the number."""
        return f"of {self.test_metric}"

    @property
    def is_error(self) -> bool:
        """Whether its score is best at its lowest, as a name with `error` or `mae` says."""
        return bool(LOWER_IS_BETTER.search(self.test_metric))

    @property
    def test_size(self) -> int:
        """The number of test pictures, if that is known."""
        return 0

    def shipping_costs(self) -> Counter[str]:
        """Return what to `expect` of exporting a result and comparing it with its original."""
        return Counter(export=1, test=2 * self.test_size)

    @abstractmethod
    def test_predictions(self, model: Model) -> object:
        """Return what a model, or its file, makes of the test set."""

    @abstractmethod
    def test_drop(self, before: Any, after: Any) -> tuple[float, float, Drop]:
        """Return the `test_metric` of two models' `test_predictions`, and what the second loses."""

    def test_drop_over_classes(self, before: Any, after: Any) -> Drop | None:
        """Return what the second model loses in the mean over the classes, if the test pictures have classes."""
        return None

    def test_changes(self, before: Any, after: Any, thumbnails: bool) -> Changes:
        """Return where two models' `test_predictions` differ."""
        return Changes()


class ScoredTask(TestSetEvaluator):
    """What a search of a trained network needs of its task: examples to repair on, and scores."""

    @property
    @abstractmethod
    def val_metric(self) -> str:
        """The name of the validation score: the same, or `agreement` after `validate_by_agreement_with`."""

    @abstractmethod
    def examples(self, count: int, seed: int = 0, is_packed: bool = False) -> Examples:
        """Return up to `count` unaugmented training images to repair a network on, and others that judge the repair.

        With `is_packed`, the former are in uint8 where that loses nothing.
        """

    @abstractmethod
    def result(self, model: Any, val_score: float | None, folder: Path | None = None) -> Result:
        """Log and return the keys of a finished model's result.json. A `folder` gets any files of its test."""

    @abstractmethod
    def comparator(self, original: Any, images: int) -> OutputComparator:
        """Return what compares smaller models with this original, on at most so many validation pictures."""

    @property
    def val_key(self) -> str:
        """The key of the validation score in an epoch's row."""
        return f"val_{self.val_metric}"

    def calibration_count(self, model: Model) -> int:
        """Return the default of --calibration-images, which is lower for a large network."""
        return min(CALIBRATION_IMAGES, max(128, CALIBRATION_MACS // max(1, cost_of(model).macs)))


class Task(ScoredTask):
    """How one kind of model loads its data, what it minimises, and how it is scored. All ranks must call its methods.

    A task is made from its `Spec`, which has its flags, from a Start and from a device. That loads its `data`.
    """

    Spec: ClassVar[type[Any]]
    defaults: ClassVar[Settings] = {}  # of other flags
    max_lr: ClassVar[float] = math.inf  # of SGD, by default
    calibration_batch_size = 64
    max_repair_check_examples = 64  # examples that judge a repair
    data: TaskData

    def __init__(self, spec: Any, start: Start, device: torch.device) -> None:
        self.spec, self.start, self.device = spec, start, device

    @abstractmethod
    def new_model(self) -> Model:
        """Return a model for the data on the CPU, with the starting weights if there are any."""

    @abstractmethod
    def batches(self, spec: BatchSpec) -> Batches:
        """Return the training batches."""

    @abstractmethod
    def criterion(self, model: Model) -> Any:
        """Return its loss on the labels. A classifier has None, since each script names that loss itself."""

    @abstractmethod
    def objective(self, criterion: Any) -> Objective:
        """Return what training minimises: the criterion, with any terms that the task's flags add."""

    @abstractmethod
    def validate(self, model: Any) -> Row:
        """Return an epoch's metrics, with val_METRIC among them. This is the `evaluate` of `train`."""

    @abstractmethod
    def test_scores(self, model: Any) -> Result:
        """Return the `test_metric`, its interval as METRIC_low and METRIC_high, and `test_images`."""

    @abstractmethod
    def held_out_score(self, model: Any) -> float:
        """Return the `val_metric` on the validation set."""

    def validate_by_agreement_with(self, original: Any) -> None:
        """If the original has learnt from the validation pictures, validate by agreement with it from now on."""

    def fit_head(self, model: Any) -> None:
        """Fit a new head to the backbone's features with no training, if the task has a way."""

    def fit_held_out_and_final_heads(self, model: Any) -> Model:
        """`fit_head`, and return the model, or else a copy whose head has learnt from the validation pictures too."""
        self.fit_head(model)
        return model

    @property
    def has_held_out(self) -> bool:
        """Whether it has pictures that may guide a choice, by their labels or by agreement."""
        return bool(self.data.val or self.data.seen_val)

    def check_start(self, model: Any, needs_accuracy: bool) -> None:
        """Try foreign starting weights against the labels, and raise a UserError if they are read or fed wrongly."""

    def starting_model(self, model: Model | None = None, needs_accuracy: bool = True) -> Any:
        """Return the `new_model`, or this one, on the device.

        A run `needs_accuracy` if it is to keep that of its start. A start near chance is then refused.
        """
        spec, model = self.start.spec, model or self.new_model()
        if spec.fold_weights and fold_weights(model.net):
            log("weights that are computed, as by weight_norm, become plain weights")
            model.record(folded_weights=True)
        to_device(model, self.device, spec.sync_bn, spec.early_size)
        log(f"{model.card.name}; {self.data.describe()}; {distributed.world_size()} process(es) on {self.device.type}")
        self.check_start(model, needs_accuracy and not spec.pretrain_epochs)
        return model

    def optimizer_defaults(
        self,
        model: Model,
        batches: Batches,
        epochs: int,
        chosen: Mapping[str, Any],
        sgd_lr: float,
        is_trained: bool = True,
        keeps_statistics: bool = False,
    ) -> Settings:
        """Return the `suitable_optimizer` and its rate, as flags. `chosen` has those of the two that are set already.

        With `keeps_statistics`, the choice of LAMB also freezes BatchNorm. The statistics of a few photos would move
        the features further than its small steps can follow.
        """
        steps, name = max(1, epochs) * len(batches), chosen.get("optimizer", "sgd") if chosen else None
        name, lr = suitable_optimizer(model, len(self.data.train), steps, is_trained, min(sgd_lr, self.max_lr), name)
        freezes = keeps_statistics and not chosen and name == "lamb"
        return {"optimizer": name, "lr": lr} | ({"freeze_batchnorm": True} if freezes else {})

    def examples(self, count: int, seed: int = 0, is_packed: bool = False) -> Examples:
        total, size = len(self.data.train), self.calibration_batch_size
        count = min(count, total - held_out_count(total))
        require_examples(count)
        held_out = self.data.calibration(
            min(held_out_count(total), self.max_repair_check_examples), size, seed, skip=count
        )
        return Examples(self.data.calibration(count, size, seed, is_packed=is_packed), held_out)

    def measure(self, stage: str, model: Model) -> Result:
        """Log the test score at a stage of the work, and return it under a key such as `start_top1`."""
        scores, metric = self.test_scores(model), self.test_metric
        log(f"{stage}_{metric} {describe_score(scores, metric)}")
        return {f"{stage}_{metric}": scores[metric]}

    def test(self, outcome: Outcome[Any], folder: Path | None = None) -> Result:
        """Return the `result` of a training, with its chosen epoch and its time."""
        result = self.result(outcome.model, outcome.row.get(self.val_key), folder)
        return result | {"epoch": outcome.row["epoch"]} | outcome.timing
