"""A face detector, its priors, and the coding of boxes and landmarks against them, as in SSD (Liu et al. 2016)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .base import Card, Model

RAW_PARTS = (4, 2, 10)  # of a raw output's last dimension: box, class logits, landmarks
MIN_SCORE, NMS_IOU = 0.02, 0.4  # of the published test protocol
LARGEST_LOG_SIZE = 10.0  # keeps an untrained network's boxes finite


@dataclass(frozen=True)
class PriorBox:
    """Square priors, in pixels. Their coding is a ratio along each axis, so it is the same in normalised units."""

    sizes: tuple[tuple[int, ...], ...] = ((16, 32), (64, 128), (256, 512))
    strides: tuple[int, ...] = (8, 16, 32)
    variances: tuple[float, ...] = (0.1, 0.2)

    @staticmethod
    def of(sizes: Sequence[Sequence[int]], strides: Sequence[int], variances: Sequence[float]) -> "PriorBox":
        """Make one from lists, as files have them."""
        return PriorBox(tuple(map(tuple, sizes)), tuple(strides), tuple(variances))

    def __call__(self, height: int, width: int, device: torch.device | str = "cpu") -> Tensor:
        """Rows of centre x, centre y, width and height: by level, then row, column and size. Do not change them."""
        if torch.compiler.is_exporting():  # the sizes are symbols
            return self.compute(height, width, torch.device(device))
        return _cached(self, height, width, torch.device(device))

    def compute(self, height: int, width: int, device: torch.device) -> Tensor:
        """Make the priors of a picture of this size, with no cache."""
        levels = []
        for sizes, stride in zip(self.sizes, self.strides, strict=True):
            ys, xs = ((torch.arange((n + stride - 1) // stride, device=device) + 0.5) * stride for n in (height, width))
            y, x, size = torch.meshgrid(ys, xs, ys.new_tensor(sizes), indexing="ij")
            levels.append(torch.stack([x, y, size, size]).view(4, -1))
        return torch.cat(levels, 1).T

    def encode(self, corners: Tensor, points: Tensor, priors: Tensor) -> tuple[Tensor, Tensor]:
        """Convert corners [..., 4] and points [..., 10] in pixels to the offsets that the network should give."""
        centre, size = priors[:, :2], priors[:, 2:]
        shift = ((corners[..., :2] + corners[..., 2:]) / 2 - centre) / (self.variances[0] * size)
        growth = ((corners[..., 2:] - corners[..., :2]) / size).clamp_min(1e-6).log() / self.variances[1]
        return torch.cat([shift, growth], -1), (points - centre.repeat(1, 5)) / (self.variances[0] * size.repeat(1, 5))

    def decode(self, boxes: Tensor, points: Tensor, priors: Tensor) -> tuple[Tensor, Tensor]:
        """Convert the network's offsets to corners and points in pixels."""
        centre, size = priors.T.split(2)  # with the priors along the last axis, where runtimes are fast
        shift, growth = boxes.mT.split(2, -2)
        step = self.variances[0] * size
        middle, half = centre + shift * step, size / 2 * (growth * self.variances[1]).clamp_max(LARGEST_LOG_SIZE).exp()
        corners = torch.cat([middle - half, middle + half], -2)
        points = (centre + points.mT.unflatten(-2, (5, 2)) * step).flatten(-3, -2)
        return corners.mT.contiguous(), points.mT.contiguous()


@lru_cache(maxsize=16)
def _cached(priors: PriorBox, height: int, width: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # or training could not use what an inference had left here
        return priors.compute(height, width, device)


def decode_faces(priors: PriorBox, outputs: Sequence[Tensor], sides: Sequence[int]) -> tuple[Tensor, ...]:
    """Convert the network's outputs for a picture of this height and width to boxes, scores and landmarks."""
    boxes, logits, points = outputs
    corners, points = priors.decode(boxes, points, priors(sides[0], sides[1], boxes.device))
    return corners, (logits[..., 1] - logits[..., 0]).sigmoid(), points


def apply_nms(boxes: Tensor, scores: Tensor, points: Tensor, least_score: float = MIN_SCORE) -> Tensor:
    """Turn one picture's outputs into its detections, best first: rows of two corners, a score and five points."""
    from torchvision.ops import nms

    likely = (scores > least_score).nonzero()[:, 0]
    inclusive = boxes[likely] + boxes.new_tensor([0, 0, 1, 1])  # the protocol counts both end pixels
    kept = likely[nms(inclusive, scores[likely], NMS_IOU)]
    return torch.cat([boxes[kept], scores[kept, None], points[kept]], 1)


class Detector(Model):
    """For pictures of any size, returns each prior's box [N, P, 4] as corners in pixels, its score [N, P] and its
    landmarks [N, P, 10], before NMS."""

    task = "detector"

    def __init__(self, net: nn.Module, card: Card) -> None:
        super().__init__(net, card)
        options, self.trial_size = card.options, 96
        self.priors = PriorBox.of(options["prior_sizes"], options["strides"], options["variances"])

    def normalise(self, images: Tensor) -> Tensor:
        return self.laid_out(super().normalise(images).flip(1))  # the published weights take BGR

    def forward(self, images: Tensor, raw: bool = False) -> Any:
        boxes, logits, points = self.net(self.normalise(images))
        if raw:
            return torch.cat([boxes, logits, points], -1)
        return decode_faces(self.priors, (boxes.float(), logits.float(), points.float()), images.shape[2:])

    def raw_of(self, outputs: Any, images: Tensor) -> Tensor:
        corners, scores, points = outputs
        boxes, points = self.priors.encode(
            corners, points, self.priors(images.shape[2], images.shape[3], scores.device)
        )
        logits = torch.stack([torch.zeros_like(scores), scores.logit(1e-7)], -1)
        return torch.cat([boxes, logits, points], -1)

    def probe(self, raw: Tensor, rng: torch.Generator) -> Tensor:
        """Small changes are weighed as by `divergence`."""
        boxes, logits, points = raw.split(RAW_PARTS, -1)
        shares = logits.detach().softmax(-1)
        likely = shares[..., 1:]
        weighed = torch.cat(
            [boxes * (2 * likely).sqrt(), logits.log_softmax(-1) * shares.sqrt(), points * likely.sqrt()], -1
        )
        return (
            weighed * torch.randn(raw.shape, generator=rng).to(raw) / likely.sum(1, keepdim=True).clamp_min(1).sqrt()
        ).sum()

    def divergence(self, raw: Tensor, wanted: Tensor) -> Tensor:
        """The scores' KL divergence, and the offsets' error where a face is likely, per likely face."""
        boxes, logits, points = raw.float().split(RAW_PARTS, -1)
        their_boxes, their_logits, their_points = wanted.float().split(RAW_PARTS, -1)
        theirs = their_logits.log_softmax(-1)
        likely = theirs[..., 1:].exp()
        total = F.kl_div(logits.log_softmax(-1), theirs, reduction="sum", log_target=True)
        for weight, ours, other in ((2, boxes, their_boxes), (1, points, their_points)):
            total = total + weight * (likely * F.smooth_l1_loss(ours, other, reduction="none")).sum()
        return total / likely.sum().clamp_min(1)
