"""The classification objective, with label smoothing (Szegedy et al. 2016), mixup (Zhang et al. 2018) and L1,
and distillation (Hinton et al. 2015)."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data import resize
from ..models import kl_divergence
from ..training import Batch, Loss
from ..utils import UserError, derive_seed


def top1(logits: Tensor, labels: Tensor) -> Tensor:
    """Return a batch's top-1 accuracy in percent."""
    return 100 * (logits.argmax(1) == labels).float().mean()


@dataclass(frozen=True)
class Teacher:
    """A frozen model in eval mode. The loss becomes label_weight * CE + teacher_weight * T^2 * KL."""

    model: nn.Module
    temperature: float = 4.0
    label_weight: float = 1.0
    teacher_weight: float = 1.0
    size: int | tuple[int, int] | None = None  # of its images, if not the student's
    columns: Tensor | None = None  # its output for each of the student's classes, if they differ

    def __post_init__(self) -> None:
        if not (self.label_weight or self.teacher_weight):
            raise UserError("--label-weight and --teacher-weight are both 0, which leaves no loss; raise one")

    def loss(self, images: Tensor, logits: Tensor) -> Tensor:
        """Return T^2 * KL between the teacher's outputs for the images and the student's logits."""
        with torch.no_grad():
            taught = self.model(resize(images, self.size) if self.size else images)
            taught = taught if self.columns is None else taught[:, self.columns]
        return self.temperature**2 * kl_divergence(logits, taught, self.temperature)


@dataclass
class Classification:
    """The objective of a classifier: a loss on the labels, with optional mixup, L1 and distillation."""

    label_smoothing: float = 0.0
    mixup: float = 0.0  # alpha of the Beta distribution
    l1: float = 0.0  # on convolution and linear weights
    seed: int = 0
    teacher: Teacher | None = None
    passes: int = 1
    criterion: Callable[[Tensor, Tensor], Tensor] | None = None  # of logits and labels; None is the cross-entropy

    def __call__(self, model: nn.Module, batch: Batch, step: int) -> Iterator[Loss]:
        images, labels = batch
        targets = [(1.0, labels)]
        if self.mixup:  # a batch is in random order, so an image's neighbour is a random partner
            share = random.Random(derive_seed(self.seed, "mixup", step)).betavariate(self.mixup, self.mixup)
            images = torch.lerp(images.roll(1, 0), images, share)
            targets = [(share, labels), (1 - share, labels.roll(1, 0))]
        logits = model(images).float()
        criterion = self.criterion or partial(F.cross_entropy, label_smoothing=self.label_smoothing)
        losses = [w * criterion(logits, y) for w, y in targets]
        hits = [w * top1(logits, y) for w, y in targets]
        loss = sum(losses[1:], losses[0])
        metrics = {"loss": loss, "top1": sum(hits[1:], hits[0])}
        if self.teacher:
            metrics["teacher_loss"] = self.teacher.loss(images, logits)
            loss = self.teacher.label_weight * loss + self.teacher.teacher_weight * metrics["teacher_loss"]
        if self.l1:
            weights = [p for p in model.parameters() if p.ndim > 1 and p.requires_grad]
            metrics["l1"] = self.l1 * torch.stack([weight.abs().sum() for weight in weights]).sum()
            loss = loss + metrics["l1"]
        yield loss, metrics
