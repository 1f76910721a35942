"""The detector that a run starts from: fresh, on a pretrained backbone, or from a detector's weights."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn

from ..data import IMAGENET_STD
from ..layers import apply_masks
from ..models import Card, Detector, PriorBox, Weights, build_detector, mismatches
from ..utils import Options, UserError, log, seed_torch
from .augment import MEAN


class Recipe(NamedTuple):
    """What the published weights were trained with."""

    image_size: int
    batch_size: int
    epochs: int


BACKBONES = {"mobilenet0.25": Recipe(640, 32, 250), "resnet50": Recipe(840, 24, 100)}


def _backbone_of(weights: Weights) -> str:
    keys = {key.removeprefix("body.") for key in weights.tensors}
    if "stage1.0.0.weight" not in keys and "layer4.2.conv3.weight" not in keys:
        raise UserError(f"{weights.source} is no RetinaFace, MobileNet-0.25 or ResNet-50; check the file")
    return "mobilenet0.25" if "stage1.0.0.weight" in keys else "resnet50"


def crop_size(weights: Weights) -> int:
    """Return the side of the training crops that a detector's weights were trained on."""
    return weights.card["image_size"] if weights.card else BACKBONES[_backbone_of(weights)].image_size


@torch.no_grad()
def _adapt_stem(body: nn.Module, std: Sequence[float]) -> None:
    """An ImageNet ResNet-50 takes RGB at unit variance, and gets BGR from 0 to 255. The factor goes into its
    BatchNorm's statistics, so that the weights keep a size that suits the learning rate."""
    stem, deviations = body.get_parameter("conv1.weight"), 255 * torch.tensor(std).view(-1, 1, 1)
    stem.copy_((stem * deviations.mean() / deviations).flip(1))
    body.get_buffer("bn1.running_mean").mul_(deviations.mean())
    body.get_buffer("bn1.running_var").mul_(deviations.mean() ** 2)


def starting_detector(
    weights: Weights | None,
    backbone: str | None = None,
    image_size: int | None = None,
    prior_sizes: Sequence[Sequence[int]] | None = None,
    seed: int = 0,
    only_backbone: bool = False,
) -> Detector:
    """Build a detector on the CPU. The weights may be a detector's or a backbone's, and name the backbone."""
    found = _backbone_of(weights) if weights else backbone or "mobilenet0.25"
    if weights and backbone not in (None, found):
        raise UserError(f"{weights.source} has a {found} backbone, not {backbone}; leave out --backbone")
    whole = weights is not None and weights.is_detector and not only_backbone
    if weights and weights.card and whole:
        card = Card(**weights.card)
    else:
        usual = PriorBox()
        options: Options = {"backbone": found, "prior_sizes": [list(sizes) for sizes in usual.sizes]}
        options |= {"strides": list(usual.strides), "variances": list(usual.variances)}
        mean, std = [value / 255 for value in MEAN], [1 / 255] * 3
        card = Card(f"retinaface-{found}", ["face"], BACKBONES[found].image_size, mean, std, options=options)
        card = replace(card, split=dict(weights.split)) if weights and whole else card
    sizes = {"prior_sizes": [list(level) for level in prior_sizes]} if prior_sizes else {}
    seed_torch(torch.device("cpu"), seed, "weights")
    model = build_detector(replace(card, image_size=image_size or card.image_size, options=card.options | sizes))
    if weights is None:
        return model

    part, tensors = model.net, weights.tensors
    if not whole:
        log(f"{weights.source} starts the {found} backbone; the pyramid and the heads are new")
        prefix, part = "body." if weights.is_detector else "", model.net.get_submodule("body")
        inside = (key for key in tensors if key.startswith(prefix) and not key.startswith("fc."))
        tensors = {key.removeprefix(prefix): tensors[key] for key in inside}
    problems = mismatches(part, tensors)
    if problems:
        raise UserError(f"{weights.source} does not fit {card.name} ({problems}); check the file and --prior-sizes")
    part.load_state_dict(part.state_dict() | tensors)
    if whole:
        apply_masks(model.net, weights.masks)
    elif found == "resnet50" and not weights.is_detector:
        _adapt_stem(part, (weights.card or weights.hints).get("std", IMAGENET_STD))
    return model
