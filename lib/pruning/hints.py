"""Fine-tuning that also matches the original's features, as in FitNets (Romero et al. 2015)."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..models import Model
from ..profiling.counts import watching
from ..step import Batch, Loss, Objective

__all__ = ["Hinted", "last_shared_map"]


@torch.no_grad()
def last_shared_map(student: Model, teacher: Model) -> str | None:
    """The last of the network's top-level modules whose feature map has kept all its channels."""

    def shapes(model: Model) -> dict[str, torch.Size]:
        names, seen = {child: name for name, child in model.net.named_children()}, {}

        def note(child: nn.Module, _: Tensor, y: Tensor) -> None:
            if isinstance(y, Tensor) and y.ndim == 4 and y.shape[2] > 1:
                seen[names[child]] = y.shape

        with watching((child for child in names if any(True for _ in child.parameters())), note):
            model.eval()(model.example())
        return seen

    ours, theirs = shapes(student), shapes(teacher)
    return next((name for name in reversed(ours) if ours[name] == theirs.get(name)), None)


@dataclass(frozen=True)
class Hinted:
    """An objective that runs both networks, plus the squared error between two of their modules' outputs, as a share
    of the teacher's variance."""

    objective: Objective
    student: nn.Module
    teacher: nn.Module
    weight: float
    passes: int = 1

    def __call__(self, model: nn.Module, batch: Batch, step: int) -> Iterator[Loss]:
        maps: dict[nn.Module, Tensor] = {}
        with watching((self.student, self.teacher), lambda module, _, y: maps.update({module: y})):
            ((loss, figures),) = self.objective(model, batch, step)
        ours, theirs = maps[self.student].float(), maps[self.teacher].float()
        error = F.mse_loss(ours, theirs) / (theirs.var() + 1e-8)
        yield loss + self.weight * error, figures | {"feature_loss": error}
