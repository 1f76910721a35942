"""Finding the faces in pictures, by the test protocol of the published weights."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from .. import distributed
from ..data.pictures import open_picture
from ..data.splits import Unreadable, UnreadableError, to_float
from ..errors import UserError
from ..evaluation import true_float32
from ..log import Progress
from ..models import Detector

__all__ = ["detect", "suppress"]

T = TypeVar("T")
LEAST_SCORE, NMS_IOU = 0.02, 0.4
SHORT_SIDE, LONG_SIDE = 1600, 2150


def suppress(boxes: Tensor, scores: Tensor, points: Tensor, least_score: float = LEAST_SCORE) -> Tensor:
    """One picture's outputs to its detections, best first: rows of two corners, a score and five points."""
    from torchvision.ops import nms

    likely = (scores > least_score).nonzero()[:, 0]
    inclusive = boxes[likely] + boxes.new_tensor([0, 0, 1, 1])  # the protocol counts both end pixels
    kept = likely[nms(inclusive, scores[likely], NMS_IOU)]
    return torch.cat([boxes[kept], scores[kept, None], points[kept]], 1)


@torch.no_grad()
@true_float32()
def detect(
    model: Detector, picture: Image.Image, test_scale: str = "original", least_score: float = LEAST_SCORE
) -> np.ndarray:
    """As `suppress` gives them, in the picture's own pixels."""
    images = to_float(
        torch.from_numpy(np.array(picture.convert("RGB"))).to(model.mean.device)[None].permute(0, 3, 1, 2)
    )
    factor = 1.0 if test_scale == "original" else min(SHORT_SIDE / min(picture.size), LONG_SIDE / max(picture.size))
    if factor != 1:
        size = [max(1, round(factor * side)) for side in images.shape[2:]]
        images = F.interpolate(images, size, mode="bilinear")
    boxes, scores, points = model(images)
    return suppress(boxes[0] / factor, scores[0], points[0] / factor, least_score).cpu().numpy()


def over_pictures(paths: Sequence[Path], work: Callable[[Image.Image], T], unreadable: Unreadable) -> dict[int, T]:
    """What `work` makes of each readable picture, by its index. The ranks share them, and all get everything."""

    def read(index: int) -> Image.Image | UnreadableError:
        try:
            return open_picture(paths[index])
        except UnreadableError as error:
            return error

    mine, done = range(len(paths))[distributed.rank() :: distributed.world_size()], {}
    progress = Progress(len(mine), unit="picture")
    with ThreadPoolExecutor(1) as pool:  # decodes the next picture meanwhile
        coming = pool.submit(read, mine[0]) if mine else None
        for place, index in enumerate(mine, 1):
            assert coming is not None
            picture, coming = coming.result(), pool.submit(read, mine[place]) if place < len(mine) else None
            if isinstance(picture, UnreadableError):
                unreadable.add({picture.args[0]: picture.args[1]})
            else:
                done[index] = work(picture)
            progress.tick("detecting")
    progress.close()
    unreadable.everywhere()
    found = {index: made for part in distributed.gather(done) for index, made in part.items()}
    if not found:
        raise UserError("none of the pictures could be read; check the files")
    return dict(sorted(found.items()))
