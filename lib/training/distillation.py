"""Learning from a teacher: its outputs (Hinton et al. 2015) and its last feature map (FitNets, Romero et al. 2015)."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data import resize
from ..layers import Selections, channels_as_columns, forward_hooks, last_layers
from ..models import AnyModule, Model
from ..utils import UserError, flag, same_as_flag, tensors_in, values
from .step import Batch, Loss, Objective


@dataclass(frozen=True)
class DistillationSpec:
    """The weights of the losses under a teacher."""

    label_weight: float = flag(values.non_negative, 1.0, "weight of the loss on the labels, when there is a teacher")
    teacher_weight: float = flag(values.non_negative, 1.0, "weight of the loss on the teacher's outputs")
    temperature: float = flag(
        values.positive,
        4.0,
        "temperature T that softens the teacher's and the student's outputs",
        needs="no --task detector",
    )
    feature_weight: float = same_as_flag(0.0)


class FeatureMatch(NamedTuple):
    """The teacher's module whose output one of a student's is to equal."""

    module: nn.Module
    channels: Tensor | None  # those of its channels that the student has, if not all


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _children(model: Model) -> list[str]:
    """The names of the network's children, and of those of a child that holds nearly all of it."""
    modules = dict(model.net.named_children())
    for name, child in list(modules.items()):
        if not isinstance(child, nn.Sequential) and _size(child) > 0.9 * _size(model.net):
            modules |= {f"{name}.{inner}": module for inner, module in child.named_children()}
    return [name for name, module in modules.items() if _size(module)]


def _inner_names(model: Model, images: object) -> list[str]:
    """The `_children`, and the heads, whose outputs no sigmoid or selection has hidden yet."""
    heads = last_layers(model, images)
    return [*_children(model), *(name for name, module in model.net.named_modules() if name and module in heads)]


@torch.no_grad()
def _feature_maps(model: Model, names: Collection[str], images: Tensor) -> dict[str, Tensor]:
    """Return the outputs of those named modules that give maps or tokens, in the order of the pass."""
    modules, maps = {module: name for name, module in model.net.named_modules() if name in names}, {}

    def note(module: nn.Module, _: Tensor, output: Tensor) -> None:
        if isinstance(output, Tensor) and output.ndim in (3, 4) and output.shape[2] > 1:
            maps[modules[module]] = output.clone()

    with forward_hooks(modules, note):
        model.eval()(images)
    return maps


class Unlabelled:
    """The objective of a model that learns from its teacher alone: a pass, and no loss of its own."""

    passes = 1

    def __call__(self, model: nn.Module, batch: Batch, step: int) -> Iterator[Loss]:
        yield tensors_in(model(batch[0], raw=True))[0].new_zeros((), dtype=torch.float32), {}


class Distillation:
    """An objective, plus how far the model's outputs are from those of a teacher in eval mode."""

    def __init__(self, objective: Objective, teacher: Model, spec: DistillationSpec) -> None:
        if not (spec.label_weight or spec.teacher_weight):
            raise UserError("--label-weight and --teacher-weight are both 0, which leaves no loss; raise one")
        self.objective, self.teacher, self.spec = objective, teacher.eval(), spec
        self.passes = objective.passes
        self.columns: Tensor | None = None  # the teacher's output for each of the student's, if they differ
        self.image_shape: tuple[int, int] | None = None  # of the teacher's input, if it is not the student's
        self.matches: dict[nn.Module, FeatureMatch] = {}  # by a student's module

    def match_features(self, student: Model, images: Tensor) -> None:
        """Also match feature maps of a student that was pruned from the teacher: the last, or of any module, all.

        Each channel of a narrowed map follows the teacher's channel that it correlates with best on the images.
        """
        grids = [(model.card.image_size, model.card.edits.get("tokens")) for model in (student, self.teacher)]
        if not self.spec.feature_weight or grids[0] != grids[1] or grids[0][1]:  # merged tokens have no fixed places
            return
        names = _inner_names(student, images) if isinstance(student, AnyModule) else _children(student)
        ours, theirs = (_feature_maps(model, names, images) for model in (student, self.teacher))
        alike = [name for name in ours if name in theirs and ours[name].shape[2:] == theirs[name].shape[2:]]
        alike = [name for name in alike if len(ours[name]) == len(theirs[name])]
        for name in alike if isinstance(student, AnyModule) else alike[-1:]:
            channels = None
            if ours[name].shape != theirs[name].shape:
                columns = (channels_as_columns(maps[name], 1) for maps in (ours, theirs))
                first, second = (F.normalize(column - column.mean(0), dim=0) for column in columns)
                channels = (first.T @ second).argmax(1)
            match = FeatureMatch(self.teacher.net.get_submodule(name), channels)
            self.matches[student.net.get_submodule(name)] = match

    @torch.no_grad()
    def _teach(self, images: Tensor, selections: Selections) -> dict[nn.Module, list[Any]]:
        """Return the outputs of the teacher, and those of each call of its matched modules."""
        taught: dict[nn.Module, list[Any]] = defaultdict(list)
        modules = {match.module for match in self.matches.values()}
        with forward_hooks(modules, lambda module, _, y: taught[module].append(y.clone())), selections.repeating():
            outputs = self.teacher(resize(images, self.image_shape) if self.image_shape else images, raw=True)
        return taught | {self.teacher: [outputs if self.columns is None else outputs[:, self.columns]]}

    def _feature_loss(self, features: Mapping[nn.Module, list[Tensor]], taught: Mapping[nn.Module, Any]) -> Tensor:
        """The mean, over the matches, of the squared error as a share of the teacher's variance."""
        errors = []
        for module, calls in features.items():
            theirs, channels = self.matches[module]
            for found, wanted in zip(calls, taught.get(theirs, ()), strict=False):
                wanted = (wanted if channels is None else wanted[:, channels]).float()
                if wanted.shape == found.shape and wanted.numel() > 1:
                    errors.append(F.mse_loss(found.float(), wanted) / (wanted.var() + 1e-8))
        return torch.stack(errors).mean() if errors else self.teacher.mean.new_zeros(())

    def __call__(self, model: nn.Module, batch: Batch, step: int) -> Iterator[Loss]:
        spec, losses, selections = self.spec, self.objective(model, batch, step), Selections(self.teacher.selects)
        calls: list[tuple[Tensor, Tensor]] = []  # the model's input and output in one pass
        features: dict[nn.Module, list[Tensor]] = defaultdict(list)
        taught_images, taught = None, {}
        for _ in range(self.passes):
            features.clear()
            with (
                forward_hooks([model], lambda _, x, y: calls.append((x, y))),
                forward_hooks(self.matches, lambda module, _, y: features[module].append(y.clone())),
                selections.recording(),
            ):
                loss, metrics = next(losses)
            images, outputs = calls.pop()
            if images is not taught_images:
                taught_images, taught = images, self._teach(images, selections)
            penalty = metrics.get("l1", 0)  # which is no loss on the labels
            loss = spec.label_weight * loss + (1 - spec.label_weight) * penalty
            wanted = taught[self.teacher][0]
            teacher_loss = self.teacher.distillation_loss(outputs, wanted, spec.temperature) / self.passes
            loss, metrics = loss + spec.teacher_weight * teacher_loss, metrics | {"teacher_loss": teacher_loss}
            if self.matches:
                error = self._feature_loss(features, taught) / self.passes
                loss, metrics = loss + spec.feature_weight * error, metrics | {"feature_loss": error}
            yield loss, metrics
