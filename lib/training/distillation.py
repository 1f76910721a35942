"""Learning from a teacher: its outputs (Hinton et al. 2015) and its last feature map (FitNets, Romero et al. 2015)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data import resize
from ..layers import channels_as_columns, forward_hooks
from ..models import Model
from ..utils import UserError, flag, same_as_flag, values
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


@torch.no_grad()
def _feature_maps(model: Model, images: Tensor) -> dict[str, Tensor]:
    """Return the maps or tokens of the network's children, and of those of a child that holds nearly all of it."""
    modules, maps = dict(model.net.named_children()), {}
    for name, child in list(modules.items()):
        if not isinstance(child, nn.Sequential) and _size(child) > 0.9 * _size(model.net):
            modules |= {f"{name}.{inner}": module for inner, module in child.named_children()}
    names = {module: name for name, module in modules.items() if _size(module)}

    def note(module: nn.Module, _: Tensor, output: Tensor) -> None:
        if isinstance(output, Tensor) and output.ndim in (3, 4) and min(output.shape[1:3]) > 1:
            maps[names[module]] = output.clone()

    with forward_hooks(names, note):
        model.eval()(images)
    return maps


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
        """Also match the last feature map of a student that was pruned from the teacher.

        Each channel of a narrowed map follows the teacher's channel that it correlates with best on the images.
        """
        grids = [(model.card.image_size, model.card.edits.get("tokens")) for model in (student, self.teacher)]
        if not self.spec.feature_weight or grids[0] != grids[1] or grids[0][1]:  # merged tokens have no fixed places
            return
        ours, theirs = _feature_maps(student, images), _feature_maps(self.teacher, images)
        alike = [name for name in ours if name in theirs and ours[name].shape[2:] == theirs[name].shape[2:]]
        if not alike:
            return
        name, channels = alike[-1], None
        if ours[name].shape != theirs[name].shape:
            columns = (channels_as_columns(maps[name], 1) for maps in (ours, theirs))
            first, second = (F.normalize(own - own.mean(0), dim=0) for own in columns)
            channels = (first.T @ second).argmax(1)
        self.matches[student.net.get_submodule(name)] = FeatureMatch(self.teacher.net.get_submodule(name), channels)

    @torch.no_grad()
    def _teach(self, images: Tensor) -> dict[nn.Module, Tensor]:
        """Return the outputs of the teacher, and of its matched modules."""
        taught: dict[nn.Module, Tensor] = {}
        modules = {match.module for match in self.matches.values()}
        with forward_hooks(modules, lambda module, _, output: taught.update({module: output})):
            outputs = self.teacher(resize(images, self.image_shape) if self.image_shape else images, raw=True)
        return taught | {self.teacher: outputs if self.columns is None else outputs[:, self.columns]}

    def __call__(self, model: nn.Module, batch: Batch, step: int) -> Iterator[Loss]:
        spec, losses = self.spec, self.objective(model, batch, step)
        calls: dict[nn.Module, tuple[Tensor, Tensor]] = {}  # each watched module's input and output in one pass
        taught_images, taught = None, {}
        for _ in range(self.passes):
            calls.clear()
            with forward_hooks([model, *self.matches], lambda module, x, y: calls.update({module: (x, y)})):
                loss, metrics = next(losses)
            images, outputs = calls.pop(model)
            if images is not taught_images:
                taught_images, taught = images, self._teach(images)
            penalty = metrics.get("l1", 0)  # which is no loss on the labels
            loss = spec.label_weight * loss + (1 - spec.label_weight) * penalty
            teacher_loss = self.teacher.distillation_loss(outputs, taught[self.teacher], spec.temperature) / self.passes
            loss, metrics = loss + spec.teacher_weight * teacher_loss, metrics | {"teacher_loss": teacher_loss}
            for module, (_, features) in calls.items():
                theirs, channels = self.matches[module]
                wanted = (taught[theirs] if channels is None else taught[theirs][:, channels]).float()
                error = F.mse_loss(features.float(), wanted) / (wanted.var() + 1e-8) / self.passes
                loss, metrics = loss + spec.feature_weight * error, metrics | {"feature_loss": error}
            yield loss, metrics
