"""Matching priors to faces, and RetinaFace's form of SSD's MultiBox loss. Neither reads from the device."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import distributed
from ..models import RAW_PARTS, PriorBox
from ..training import Batch, Loss
from .batches import Faces

VALID_IOU, POSITIVE_IOU = 0.2, 0.35
MAX_PAIRS = 2**21  # of a face and a prior, at a time
LOW_HALF = 2**31 - 1


def _iou(boxes: Tensor, priors: Tensor) -> Tensor:
    """[box, prior]. A box with no area overlaps nothing."""
    (x, y, width, height), (left, top, right, bottom) = priors.T.contiguous(), boxes.T[:, :, None]
    shared = (torch.minimum(right, x + width / 2) - torch.maximum(left, x - width / 2)).clamp_min_(0)
    shared *= (torch.minimum(bottom, y + height / 2) - torch.maximum(top, y - height / 2)).clamp_min_(0)
    return shared / ((right - left).clamp_min(0) * (bottom - top).clamp_min(0) + width * height - shared)


@torch.no_grad()
def match(faces: Faces, priors: Tensor) -> Tensor:
    """Match priors to faces. Returns [picture, prior]: the row of the face that the prior is to find, or -1.

    A prior takes its best face, if they overlap enough. A face whose best prior overlaps at all well claims that one,
    and the last claim holds.
    """
    shape, device = (len(faces.counts), len(priors)), priors.device
    # The bits of a float that is not negative sort as it does, so one maximum finds the overlap and its first face.
    best = torch.zeros(shape, dtype=torch.long, device=device)
    claims = torch.full(shape, -1, device=device)
    for rows in torch.arange(len(faces.rows), device=device).split(max(1, MAX_PAIRS // len(priors))):
        iou, owners = _iou(faces.rows[rows, :4].float(), priors), faces.owners[rows]
        keys = iou.view(torch.int32).long() << 32 | (LOW_HALF - rows)[:, None]
        best.scatter_reduce_(0, owners[:, None].expand_as(keys), keys, "amax")
        highest, prior = iou.max(1)
        claims.view(-1).scatter_reduce_(0, owners * shape[1] + prior, rows.masked_fill(highest < VALID_IOU, -1), "amax")
    enough = (best >> 32).int().view(torch.float32) >= POSITIVE_IOU
    return torch.where((claims < 0) & enough, LOW_HALF - (best & LOW_HALF), claims)


@dataclass(frozen=True)
class MultiBoxLoss:
    """The box, class and landmark losses of SSD and RetinaFace, with hard negative mining."""

    priors: PriorBox
    negatives_per_positive: int = 7

    def __call__(self, raw: Tensor, faces: Faces, height: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
        """The box, class and landmark losses. They are per positive of the whole batch, over all ranks."""
        (boxes, logits, points), priors = raw.float().split(RAW_PARTS, -1), self.priors(height, width, raw.device)
        matched = match(faces, priors)
        found = F.pad(faces.rows, (0, 0, 0, 1))[matched]  # -1 takes the row of zeros
        positive, marked = matched >= 0, found[..., 14] > 0
        wanted_boxes, wanted_points = self.priors.encode(found[..., :4], found[..., 4:14], priors)
        box = (F.smooth_l1_loss(boxes, wanted_boxes, reduction="none").sum(-1) * positive).sum()
        landmark = (F.smooth_l1_loss(points, wanted_points, reduction="none").sum(-1) * marked).sum()

        margin = logits[..., 1] - logits[..., 0]
        errors = F.softplus(torch.where(positive, -margin, margin))  # the cross-entropy of two classes
        quota = self.negatives_per_positive * positive.sum(1, keepdim=True).clamp_min(1)
        hardest = errors.masked_fill(positive, 0).sort(descending=True).values
        ranks = torch.arange(len(priors), device=raw.device)
        classes = (errors * positive).sum() + (hardest * (ranks < quota.clamp_max(len(priors) - 1))).sum()

        whole = faces.whole or faces  # under --accumulate, this part is then weighted by its share of the pictures
        everywhere = matched if whole is faces else match(whole, priors)
        counts = torch.stack([(everywhere >= 0).sum(), (F.pad(whole.rows[:, 14], (0, 1))[everywhere] > 0).sum()])
        share = len(faces.counts) / len(whole.counts) / distributed.world_size()
        counts = distributed.sum_over_ranks(counts).clamp_min(1) * share
        return box / counts[0], classes / counts[0], landmark / counts[1]


@dataclass(frozen=True)
class Detection:
    """The objective: 2 * box + class + landmark."""

    loss: MultiBoxLoss
    passes: int = 1

    def __call__(self, model: nn.Module, batch: Batch, step: int) -> Iterator[Loss]:
        images, faces = batch
        box, classes, landmark = self.loss(model(images, raw=True), faces, *images.shape[2:])
        total = 2 * box + classes + landmark
        yield total, {"loss": total, "box_loss": box, "class_loss": classes, "landmark_loss": landmark}
