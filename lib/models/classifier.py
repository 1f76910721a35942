"""A classifier: a network, the normalisation in front of it, and the card that says how to rebuild and feed it."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.augment import grey
from ..errors import UserError, first_line
from ..log import say
from ..masks import apply_masks, masks_of

__all__ = ["Card", "Classifier", "Head", "place"]


@dataclass(frozen=True)
class Card:
    """Plain values only, since it is stored in the model file."""

    name: str
    classes: list[str]
    image_size: int
    mean: list[float]  # one number per input channel
    std: list[float]
    crop_fraction: float = 1.0  # the share of a picture's shorter side that the evaluation view keeps
    options: dict[str, Any] = field(default_factory=dict)
    edits: dict[str, Any] = field(default_factory=dict)  # `widths`, `quantisers` and `scaled_shortcuts`: see edits.py

    @property
    def channels(self) -> int:
        return len(self.mean)


class Head(nn.Linear):
    """A last layer with dropout before it. With a `cosine_scale` it returns scaled cosines, and has no bias."""

    def __init__(self, features: int, classes: int, bias: bool, dropout: float, cosine_scale: float | None) -> None:
        super().__init__(features, classes, bias=bias and cosine_scale is None)
        self.dropout, self.cosine_scale = dropout, cosine_scale

    def forward(self, input: Tensor) -> Tensor:
        features = F.dropout(input, self.dropout, self.training)
        if self.cosine_scale is None:
            return F.linear(features, self.weight, self.bias)
        return self.cosine_scale * F.linear(F.normalize(features, dim=-1), F.normalize(self.weight, dim=-1))


def head_name(net: nn.Module) -> str:
    """The network's last linear or convolution layer."""
    names = [name for name, module in net.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)]
    if not names:
        raise UserError("the network has no linear or convolution layer to serve as its head")
    return names[-1]


def _row_major(tensor: Tensor) -> Tensor:
    """With one channel, `contiguous` keeps strides that a convolution would take for channels-last."""
    return tensor.flatten().view_as(tensor)


class Classifier(nn.Module):
    """Takes NCHW images in [0, 1], RGB or one-channel whichever it was trained on, and returns logits."""

    mean: Tensor
    std: Tensor

    def __init__(self, net: nn.Module, card: Card) -> None:
        super().__init__()
        self.net, self.card = net, card
        self.register_buffer("mean", torch.tensor(card.mean).view(1, -1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(card.std).view(1, -1, 1, 1), persistent=False)
        self.channels_last = False
        self.frozen = False

    def normalise(self, images: Tensor) -> Tensor:
        if self.card.channels == 1:
            images = grey(images)
        images = (images - self.mean) / self.std  # one channel broadcasts to three
        return images.contiguous(memory_format=torch.channels_last) if self.channels_last else _row_major(images)

    def forward(self, images: Tensor, **options: Any) -> Tensor:
        return self.net(self.normalise(images), **options)

    def example(self, batch_size: int = 1, size: int | None = None) -> Tensor:
        size = size or self.card.image_size
        return self.mean.new_full((batch_size, self.card.channels, size, size), 0.5)

    def record(self, **edits: Any) -> None:
        """Note changes of structure on the card."""
        self.card = replace(self.card, edits=self.card.edits | edits)

    def freeze_backbone(self) -> None:
        """From now on only the head learns, and the BatchNorm statistics stay as they are."""
        self.net.requires_grad_(False)
        self.net.get_submodule(head_name(self.net)).requires_grad_(True)
        self.frozen = True

    def train(self, mode: bool = True) -> "Classifier":
        super().train(mode)
        if self.frozen:
            self.net.eval().get_submodule(head_name(self.net)).train(mode)
        return self


@torch.no_grad()
def probe(model: Classifier, size: int | None = None) -> None:
    """Run the model once, so that one which does not fit its images is refused before training."""
    card, training = model.card, model.training
    try:
        logits = model.eval()(model.example(2, size))
    except (RuntimeError, AssertionError) as error:
        shape = f"{card.channels}x{size or card.image_size}x{size or card.image_size}"
        raise UserError(f"{card.name} cannot take images of {shape} ({first_line(error)}); change the size") from None
    finally:
        model.train(training)
    if not isinstance(logits, Tensor) or logits.shape != (2, len(card.classes)):
        raise UserError(f"{card.name} must return one tensor of logits with {len(card.classes)} columns, one a class")


def place(model: Classifier, device: torch.device, sync_bn: bool = False, other_size: int | None = None) -> Classifier:
    """Move the model to the device, channels-last unless its forward pass cannot take that (`view` cannot).

    It is tried on images of its own size, and of `other_size`.
    """
    model.to(device)
    probe(model)
    if other_size:
        probe(model, other_size)
    if any(isinstance(module, nn.Conv2d) for module in model.modules()):
        try:
            set_layout(model, channels_last=True)
            probe(model)
        except UserError:
            say(f"{model.card.name} cannot run channels-last, which is faster; use flatten or reshape in place of view")
            set_layout(model, channels_last=False)
    if sync_bn and device.type == "cuda":
        masks = masks_of(model.net)
        model.net = nn.SyncBatchNorm.convert_sync_batchnorm(model.net)
        apply_masks(model.net, masks)
    elif sync_bn:
        say("--sync-bn needs CUDA; each process keeps its own batch statistics")
    return model


def set_layout(model: Classifier, channels_last: bool) -> None:
    model.channels_last = channels_last
    for weight in model.net.parameters():
        if weight.ndim == 4:
            weight.data = (
                weight.data.to(memory_format=torch.channels_last) if channels_last else _row_major(weight.data)
            )
