"""The objective of pictures with a label each: a criterion, with mixup (Zhang et al. 2018) and an L1 penalty."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..utils import derive_seed
from .step import Batch, Loss

Criterion = Callable[[Tensor, Tensor], Tensor]  # from a batch's outputs and labels to its mean loss


@dataclass
class Supervised:
    """Minimises the criterion. Where the labels are classes, it also logs the top-1 accuracy."""

    criterion: Criterion = F.cross_entropy
    mixup: float = 0.0  # alpha of the Beta distribution
    l1: float = 0.0  # on convolution and linear weights
    seed: int = 0
    passes: int = 1

    def __call__(self, model: nn.Module, batch: Batch, step: int) -> Iterator[Loss]:
        images, labels = batch
        targets = [(1.0, labels)]  # each with its share
        if self.mixup:  # a batch is in random order, so an image's neighbour is a random partner
            share = random.Random(derive_seed(self.seed, "mixup", step)).betavariate(self.mixup, self.mixup)
            images = torch.lerp(images.roll(1, 0), images, share)
            targets = [(share, labels), (1 - share, labels.roll(1, 0))]
        outputs = model(images).float()
        loss = torch.stack([share * self.criterion(outputs, target) for share, target in targets]).sum()
        metrics = {"loss": loss}
        if not labels.is_floating_point():
            hits = [share * (outputs.argmax(1) == target).float().mean() for share, target in targets]
            metrics["top1"] = 100 * torch.stack(hits).sum()
        if self.l1:
            weights = [weight for weight in model.parameters() if weight.ndim > 1 and weight.requires_grad]
            metrics["l1"] = self.l1 * torch.stack([weight.abs().sum() for weight in weights]).sum()
            loss = loss + metrics["l1"]
        yield loss, metrics
