"""Accuracy over a split, with each image counted once however many ranks share the work."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import distributed
from .data import Split
from .errors import UserError

__all__ = ["Accuracy", "evaluate", "figures_on", "recalibrate", "with_tta"]


@dataclass(frozen=True)
class Accuracy:
    images: int
    loss: float
    top1: float
    top5: float
    confusion: Tensor | None = None  # [true class, predicted class]

    def figures(self, prefix: str = "") -> dict[str, float]:
        return {f"{prefix}loss": self.loss, f"{prefix}top1": self.top1, f"{prefix}top5": self.top5}


@contextmanager
def true_float32() -> Iterator[None]:
    """cuDNN otherwise rounds to TF32, and each process picks its own algorithms by timing them."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    before = cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32
    cudnn.benchmark = cudnn.allow_tf32 = matmul.allow_tf32 = False
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32 = before


@torch.no_grad()
@true_float32()
def evaluate(
    model: Callable[[Tensor], Tensor], split: Split, batch_size: int = 128, confusion_classes: int = 0
) -> Accuracy:
    """In float32, of an unwrapped model in eval mode. All ranks must call it."""
    sums = torch.zeros(4 + confusion_classes**2, dtype=torch.float64, device=split.device)
    for images, labels in split.batches(batch_size, shard=True):
        logits = model(images).float()
        guess = logits.argmax(1)
        top5 = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
        sums[0] += len(labels)
        sums[1] += F.cross_entropy(logits, labels, reduction="sum")
        sums[2] += (guess == labels).sum()
        sums[3] += top5.sum()
        if confusion_classes:
            sums.index_add_(0, 4 + labels * confusion_classes + guess, sums.new_ones(len(labels)))
    sums = distributed.total(sums).cpu()
    count, loss, first, first_five = sums[:4].tolist()
    if not count:
        raise UserError("none of the pictures to evaluate on could be read; check the files")
    confusion = sums[4:].long().view(confusion_classes, confusion_classes) if confusion_classes else None
    return Accuracy(int(count), loss / count, 100 * first / count, 100 * first_five / count, confusion)


def figures_on(model: nn.Module, splits: Mapping[str, Split | None], batch_size: int = 128) -> dict[str, float]:
    """Loss and accuracies on each split that there is, under its prefix, such as `val_`."""
    scored = (evaluate(model, split, batch_size).figures(prefix) for prefix, split in splits.items() if split)
    return {key: value for figures in scored for key, value in figures.items()}


def with_tta(model: Callable[[Tensor], Tensor], flips: bool = True) -> Callable[[Tensor], Tensor]:
    """cifar10-airbench's six views: the image (half the weight), two diagonal one-pixel shifts, and their mirrors."""

    def both_ways(images: Tensor) -> Tensor:
        return (model(images) + model(images.flip(3))) / 2 if flips else model(images)

    def averaged(images: Tensor) -> Tensor:
        padded = F.pad(images, (1, 1, 1, 1), mode="reflect")
        return both_ways(images) / 2 + (both_ways(padded[:, :, :-2, :-2]) + both_ways(padded[:, :, 2:, 2:])) / 4

    return averaged


@torch.no_grad()
@true_float32()
def recalibrate(model: nn.Module, batches: Iterable[Tensor]) -> None:
    """Replace the BatchNorm statistics by their plain average over the batches, and leave the model in eval mode."""
    norms = {m: m.momentum for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)}
    model.eval()
    for norm in norms:
        norm.reset_running_stats()
        norm.momentum = None
        norm.train()
    for images in batches:
        model(images)
    for norm, momentum in norms.items():
        norm.momentum = momentum
    model.eval()
