"""Other pretrained networks that compete with the start, each under a head for the same classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import distributed
from ..models import Model
from ..tasks import ClassifierTask, Drop, Task
from ..utils import UserError

# Of --backbones small. timm publishes them under the Apache licence.
SMALL_BACKBONES = (
    "hf:timm/mobilenetv3_large_100.ra_in1k",
    "hf:timm/mobilenetv4_conv_small.e2400_r224_in1k",
    "hf:timm/mobilenetv3_small_100.lamb_in1k",
)
MOST_IMAGES = 4096  # that compare a backbone with the start
DOUBT = 1.0  # standard errors that are added to a backbone's drop, since the best of several is flattered


def backbone_sources(names: Sequence[str] | None) -> list[str]:
    """Return the weights that --backbones names."""
    return list(dict.fromkeys(own for name in names or () for own in (SMALL_BACKBONES if name == "small" else [name])))


def require_same_pictures(task: Task, start: Task) -> None:
    """Raise a UserError unless a backbone and the start have the same labelled pictures that neither has seen."""
    if not (isinstance(task, ClassifierTask) and isinstance(start, ClassifierTask)) or start.data.is_unlabelled:
        raise UserError("--backbones is for classifiers, and needs a folder of pictures for each class")
    for own in (start, task):
        if own.data.val is None:
            source = own.start.weights and own.start.weights.source
            raise UserError(
                f"--backbones are compared on pictures that {source} has not learnt from; add some, in val/"
            )
    pairs = (task.held_out_images(), start.held_out_images()), (task.data.test, start.data.test)
    if not all(np.array_equal(ours.ids, theirs.ids) for ours, theirs in pairs):
        raise UserError(
            "a backbone and the start have learnt from different held-out pictures; give new val/ and test/"
        )


def handicap(task: Any, model: Model, start_task: Any, start: Model) -> float:
    """Return the points that a backbone may be taken to lose against the start. All ranks must call it."""

    @distributed.alone()
    def measure() -> float:
        pairs = (start_task, start), (task, model)
        before, after = (own.score(*own.answers(net, own.held_out_images().sample(MOST_IMAGES))) for own, net in pairs)
        drop = Drop.of_hits(before, after)
        return drop.points + DOUBT * drop.error

    return distributed.on_main(measure)
