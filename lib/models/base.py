"""What every model is: a network, the normalisation in front of it, and a card that says how to rebuild and feed it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data import View, grey, to_float
from ..layers import round_weights
from ..utils import Edits, Options, generator, tensors_in

MULTILABEL = "multilabel"  # the task in which a picture has any number of labels


@dataclass(frozen=True)
class Card:
    """How to rebuild and feed a model. It has plain values only, since it is stored in the model file."""

    name: str
    classes: list[str]
    image_size: int
    mean: list[float]  # one number per input channel
    std: list[float]
    crop_fraction: float = 1.0  # the share of a picture's shorter side that the evaluation view keeps
    options: Options = field(default_factory=dict)
    edits: Edits = field(default_factory=dict)  # such as `widths`, `tokens` and `quantisers`: see edits.py
    interpolation: str = "bilinear"
    squash: bool = False  # whether the evaluation view makes a picture square before it crops
    split: dict[str, Any] = field(default_factory=dict, repr=False)  # how its data were split: see data/seen.py
    untrained_head: bool = False  # whether its head has new, random rows. The first training clears it
    aspect: float = 1.0  # this and the next two belong to the evaluation view: see data/views.py
    border: list[int] | None = None
    crop_rounds_down: bool = False
    bgr: bool = False  # whether the network takes blue first. The model still takes RGB
    own_task: str | None = None  # the name of its task in TASKS, unless it is a classifier or a detector
    one_output: bool = False  # whether the network tells two classes apart by one number, which is the second's
    probabilities: bool = False  # whether the network ends in a softmax or a sigmoid. The model still returns logits
    logit_layer: str | None = None  # the layer whose output goes into that softmax or sigmoid, if there is one

    @property
    def output_count(self) -> int:
        """The number of the network's outputs."""
        return 1 if self.one_output else len(self.classes)

    @property
    def view(self) -> View:
        """The view of a picture that the model is evaluated on."""
        return View(**{part.name: getattr(self, part.name) for part in fields(View)})

    @property
    def channels(self) -> int:
        """The number of input channels."""
        return len(self.mean)


def row_major(tensor: Tensor) -> Tensor:
    """Lay a tensor out row by row. With one channel, `contiguous` keeps strides that pass for channels-last."""
    if torch.compiler.is_exporting() or torch.jit.is_tracing():  # a graph would keep the two reshapes
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.flatten().view_as(tensor)


def _spread(outputs: Tensor) -> Tensor:
    """Their variance. A single number, such as one box's score, has none, and its square serves."""
    return (outputs.var(correction=0) if outputs.numel() > 1 else outputs.square().sum()).clamp_min(1e-20)


class Model(nn.Module):
    """A network behind its normalisation. It takes NCHW images in [0, 1], RGB or of one channel.

    `model(images, raw=True)` is the network's own output as one tensor, which is what pruning compares.
    """

    task = "module"  # or the name of its task, such as classifier or detector
    rescales = False  # whether it brings images of another size to its own, so that it can share its original's
    selects = False  # whether its pass keeps some rows by their scores, as top-k and NMS do
    returns_list = False  # whether its output is a list with an entry for each example. Its files then take one
    inner_shape: tuple[int, int] | None = None  # the height and width to which its graph shrinks its input, if it does
    mean: Tensor
    std: Tensor

    def __init__(self, net: nn.Module, card: Card) -> None:
        super().__init__()
        self.net, self.card = net, card
        self.register_buffer("mean", torch.tensor(card.mean).view(1, -1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(card.std).view(1, -1, 1, 1), persistent=False)
        self.channels_last = False
        self.trial_size = card.image_size  # the size at which its structure is tried out

    def sized(self, images: Any) -> Any:
        """Return a batch in floats, at the size that the network and its exports take."""
        images = to_float(images)
        return self.card.view.rescaled(images) if self.rescales else images

    def normalise(self, images: Tensor) -> Tensor:
        """Turn images in [0, 1] into the network's input."""
        images = self.sized(images)
        if self.inner_shape:
            images = F.interpolate(images, self.inner_shape, mode="bilinear")
        if self.card.channels == 1:
            images = grey(images)
        if self.card.bgr:
            images = images.flip(1)
        return self.laid_out((images - self.mean) / self.std)  # one channel broadcasts to three

    def laid_out(self, images: Tensor) -> Tensor:
        """Return the images in the memory format of the weights."""
        return images.contiguous(memory_format=torch.channels_last) if self.channels_last else row_major(images)

    def example(self, batch_size: int = 1, size: int | None = None) -> Tensor:
        """Return a batch of grey images, of the model's own size by default."""
        size = size or self.card.image_size
        return self.mean.new_full((batch_size, self.card.channels, size, round(size * self.card.aspect)), 0.5)

    def random_example(self, batch_size: int) -> Any:
        """Return a fixed batch of noise, on which the model's structure is tried out."""
        example = self.example(batch_size, self.trial_size)
        return torch.rand(example.shape, generator=generator("trial")).to(example)

    def quantities(self, raw: object) -> list[Tensor]:
        """Return raw outputs as tensors that have one unit each. A change of each counts against its own spread."""
        return tensors_in(raw)

    def probe(self, raw: Any, rng: torch.Generator) -> Tensor:
        """Return a random projection of raw outputs. The mean square of its change is how far the outputs moved."""
        outputs = [output for output in self.quantities(raw) if output.requires_grad and output.numel()]
        scales = [
            1 / (x.detach().std() * math.sqrt(x.numel() / len(x))).clamp_min(1e-12).nan_to_num(1)
            for x in map(torch.atleast_1d, outputs)
        ]
        noises = (torch.randn(output.shape, generator=rng).to(output) for output in outputs)
        return torch.stack(
            [(x * noise).sum() * scale for x, noise, scale in zip(outputs, noises, scales, strict=True)]
        ).sum()

    def record(self, **edits: object) -> None:
        """Note changes of structure on the card."""
        self.card = replace(self.card, edits=self.card.edits | edits)

    def round_weights(self) -> None:
        """Quantise again those weights that the card lists as quantised, after work that has made them floats."""
        round_weights(self.net, self.card.edits.get("rounded_weights", {}))

    def check_output(self, raw: object) -> None:
        """Refuse a network whose output, for two images, is not what the task needs."""

    def raw_of(self, outputs: object, images: Any) -> Any:
        """Return the raw outputs from which the model, or its export, has made these for the images."""
        return outputs

    def through(self, file: "Model") -> "Model":
        """Return what a task scores in the place of this model's export."""
        return file

    def paired(self, raw: object, wanted: object) -> Any:
        """Return raw outputs in the order of another model's."""
        return raw

    def points_lost(self, outputs: Sequence[Any], wanted: Sequence[Any]) -> float:
        """Return what another model's outputs lose against this one's, `wanted`, with no labels. Both are by batch."""
        errors = [self.divergence(ours, theirs) for ours, theirs in zip(outputs, wanted, strict=True)]
        return 100 * float(torch.stack(errors).mean())

    def example_errors(self, outputs: Sequence[object], wanted: Sequence[object], lengths: Sequence[int]) -> Tensor:
        """Return each example's squared error, as a share of the outputs' variance. The arguments are by batch.

        A batch gives only one error if any of its outputs does not have the examples on its first axis.
        """
        originals = [self.quantities(raw) for raw in wanted]
        spreads = [_spread(torch.cat([x.float().flatten() for x in column])) for column in zip(*originals, strict=True)]
        errors = []
        for raw, original_raw, original, length in zip(outputs, wanted, originals, lengths, strict=True):
            compared = zip(self.quantities(self.paired(raw, original_raw)), original, spreads, strict=True)
            squares = [
                (ours - theirs).float().square() / spread if ours.shape == theirs.shape else torch.ones_like(theirs)
                for ours, theirs, spread in compared
                if theirs.is_floating_point() and theirs.numel()
            ]
            rows = length if all(x.shape[:1] == (length,) for x in squares) else 1
            means = [x.reshape(rows, -1).mean(1).cpu() for x in squares]
            errors.append(torch.stack(means).mean(0) if means else torch.zeros(rows))
        return torch.cat(errors)

    def distillation_loss(self, raw: Tensor, wanted: Tensor, temperature: float) -> Tensor:
        """Return what a student with these raw outputs minimises, where this model's are `wanted`."""
        return self.divergence(raw, wanted)

    def own_temperature(self, outputs: Sequence[Any]) -> float:
        """Return the temperature at which all of these batches of outputs, and not a few, count in the loss."""
        return 1.0

    def divergence(self, raw: Tensor, wanted: Tensor) -> Tensor:
        """Return how far raw outputs are from another model's: the squared error, as a share of their variance."""
        pairs = zip(self.quantities(self.paired(raw, wanted)), self.quantities(wanted), strict=True)
        errors = [
            F.mse_loss(ours.float(), theirs.float()) / _spread(theirs.float())
            if ours.shape == theirs.shape
            else self.mean.new_ones(())  # such as a detector's list of boxes, which has another length
            for ours, theirs in pairs
            if theirs.is_floating_point() and theirs.numel()
        ]
        return torch.stack(errors).mean() if errors else self.mean.new_zeros(())
