"""A model with one row of outputs for each picture, such as a classifier, and its last layer."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..layers import evaluating, forward_hooks, kind_of, shape_of
from ..utils import UserError, mean_average_precision, tensors_in
from .base import MULTILABEL, Card, Model

TEMPERATURE = 3.0  # a network is sure of its training images, so their plain KL divergence rests on very few of them
POINTS_PER_NAT = 20  # of top-1, for the KL divergence at the usual confidence
LEAST_CONFIDENCE = 0.8  # label smoothing and binary losses leave a network far less sure than it is right


def kl_divergence(logits: Tensor, taught: Tensor, temperature: float = 1.0) -> Tensor:
    """Return KL(teacher || student) per image, from the student's `logits` and the teacher's, `taught`."""
    student, teacher = ((x.float() / temperature).log_softmax(1) for x in (logits, taught))
    return F.kl_div(student, teacher, reduction="batchmean", log_target=True)


def at_usual_confidence(logits: Tensor) -> float:
    """Return the temperature at which the likeliest class has a mean probability of LEAST_CONFIDENCE."""
    low, high = 1e-4, 1e4
    for _ in range(20):
        middle = math.sqrt(low * high)
        is_surer = (logits.float() / middle).softmax(1).amax(1).mean() > LEAST_CONFIDENCE
        low, high = (middle, high) if is_surer else (low, middle)
    return low


def expected_losses(logits: Tensor, original: Tensor) -> Tensor:
    """Return the points of top-1 that each picture loses, if its class is drawn from the original's probabilities."""
    probabilities = (original.float() / min(1.0, at_usual_confidence(original))).softmax(1)
    kept = probabilities.gather(1, logits.argmax(1, keepdim=True))[:, 0] * ~logits.isnan().any(1)
    return 100 * (probabilities.amax(1) - kept)


def softened_losses(logits: Tensor, original: Tensor) -> Tensor:
    """Return the points of top-1 that pictures like each of these would lose, where the original has learnt from these.

    A network is too sure of its training pictures, so its answers there hardly change. Its softened outputs do.
    """
    temperature = at_usual_confidence(original)
    ours, theirs = ((x.float() / temperature).log_softmax(1) for x in (logits, original))
    return POINTS_PER_NAT * F.kl_div(ours, theirs, reduction="none", log_target=True).sum(1)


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
    """Return the name of the network's last linear or convolution layer: a guess at its head, with no pass."""
    names = [name for name, module in net.named_modules() if kind_of(module).inputs]
    if not names:
        raise UserError("the network has no linear or convolution layer to serve as its head")
    return names[-1]


def logits_of(output: object) -> Any:
    """Return the logits of a network that returns them alone, under `logits`, or first among its outputs."""
    if isinstance(output, Mapping) and "logits" in output:
        return output["logits"]
    return getattr(output, "logits", next(iter(tensors_in(output)), output))


class Predictor(Model):
    """A model that returns a number for each name in its card's `classes`."""

    frozen = False
    reference: str | None = None  # the --model that it was built from, which its file does not keep
    returns_features = False  # see `as_backbone`

    def __init__(self, net: nn.Module, card: Card) -> None:
        super().__init__(net, card)
        self.task = card.own_task or "classifier"

    def forward(
        self, images: Tensor, raw: bool = True, run: Callable[[Tensor], object] | None = None, **options: object
    ) -> Tensor:
        """`run` takes the place of the network, as a subnet does that shares its weights."""
        if self.returns_features:
            return self.features(images)
        card, logits = self.card, list[Tensor]()
        layers = [self.net.get_submodule(card.logit_layer)] if card.logit_layer else []
        with forward_hooks(layers, lambda _, __, output: logits.append(output)) if layers else nullcontext():
            outputs = logits_of((run or self.net)(self.normalise(images), **options))
        if logits:  # a sure network's probabilities have been rounded to 0 and 1, and its logits have not
            outputs = logits[-1]
        if card.probabilities or card.one_output:
            outputs = outputs.reshape(images.shape[0], -1)
        if card.probabilities and not logits:
            is_softmax = not card.one_output and card.own_task != MULTILABEL
            outputs = outputs.clamp_min(1e-30).log() if is_softmax else outputs.logit(eps=1e-6)
        return torch.cat([torch.zeros_like(outputs), outputs], 1) if card.one_output else outputs

    def features(self, images: Tensor) -> Tensor:
        """Return what the heads read of each picture, side by side. A map is averaged over its positions."""
        heads = [self.net.get_submodule(name) for name in self.heads]
        inputs: dict[nn.Module, Tensor] = {}
        with forward_hooks(heads, lambda head, x, _: inputs.update({head: x})):
            self.net(self.normalise(images))
        maps = [inputs[head].movedim(-1, 1) if isinstance(head, nn.Linear) else inputs[head] for head in heads]
        rows = [x.flatten(2).mean(2) if x.ndim > 2 else x for x in maps]
        return torch.cat(rows, 1) if len(rows) > 1 else rows[0]

    def as_backbone(self) -> "Predictor":
        """Return a model whose pass, and whose export, gives the `features`. It shares the network."""
        backbone = copy.copy(self)
        backbone.heads, backbone.returns_features = self.heads, True
        return backbone

    def behind_shrinking(self, image_size: int, interpolation: str) -> "Predictor":
        """Return a model that takes larger pictures, and shrinks them inside its graph. It shares the network.

        The shrinking is bilinear with no antialiasing, which takes a third of the time of the usual one.
        """
        model = copy.copy(self)
        model.rescales = True
        model.card = replace(self.card, image_size=image_size, interpolation=interpolation)
        model.inner_shape = self.card.view.shape if image_size != self.card.image_size else None
        return model

    @torch.enable_grad()
    def find_heads(self, training_branches: bool = False) -> list[str]:
        """Return the layers that make the logits: those that are met first on the way back from them.

        With `training_branches`, also those that make the auxiliary logits of training.
        """
        names = {layer: name for name, layer in self.net.named_modules() if kind_of(layer).inputs}
        made: dict[Any, nn.Module] = {}  # by autograd's node of its output
        output = None
        with (
            forward_hooks(names, lambda layer, _, y: made.update({y.grad_fn: layer})),
            evaluating(self, training_branches),
            suppress(RuntimeError, AssertionError, ValueError),  # `check_forward` words a failed pass
        ):
            output = self.net(self.normalise(self.example(2).requires_grad_()))
        nodes: list[Any] = [tensor.grad_fn for tensor in tensors_in(output if training_branches else logits_of(output))]
        seen, found = set[Any]([None]), set()
        while nodes:
            node = nodes.pop()
            if node not in seen:
                seen.add(node)
                found |= {made[node]} if node in made else set()
                nodes += [] if node in made else [earlier for earlier, _ in node.next_functions]
        heads = [layer for layer in names if layer in found and shape_of(layer)[0] == self.card.output_count]
        return [names[layer] for layer in heads]

    @cached_property
    def heads(self) -> list[str]:
        """The layers that make the logits. If a pass shows none, the network's last layer."""
        return self.find_heads() or [head_name(self.net)]

    def check_output(self, raw: object) -> None:
        name, classes = self.card.name, len(self.card.classes)
        if not isinstance(raw, Tensor) or raw.shape != (2, classes):
            raise UserError(f"{name} must return logits with {classes} columns, one a class")

    def answers(self, logits: Tensor) -> Tensor:
        """Return what a batch's outputs say, in the form of the batch's labels."""
        return logits.argmax(1)

    def freeze_backbone(self) -> None:
        """From now on only the head learns, and the BatchNorm statistics stay as they are."""
        self.net.requires_grad_(False)
        for name in self.heads:
            self.net.get_submodule(name).requires_grad_(True)
        self.frozen = True

    def train(self, mode: bool = True) -> "Predictor":
        super().train(mode)
        if self.frozen:
            self.net.eval()
            for name in self.heads:
                self.net.get_submodule(name).train(mode)
        return self


class Classifier(Predictor):
    """A model that returns logits."""

    def distillation_loss(self, raw: Tensor, wanted: Tensor, temperature: float) -> Tensor:
        return temperature**2 * kl_divergence(raw, wanted, temperature)

    def own_temperature(self, outputs: Sequence[Tensor]) -> float:
        return max(1.0, float(torch.cat(list(outputs)).var(1).mean().sqrt()))

    def divergence(self, raw: Tensor, wanted: Tensor) -> Tensor:
        return kl_divergence(raw, wanted, TEMPERATURE)

    def points_lost(self, outputs: Sequence[Tensor], wanted: Sequence[Tensor]) -> float:
        return float(expected_losses(torch.cat(list(outputs)), torch.cat(list(wanted))).mean())

    def probe(self, raw: Tensor, rng: torch.Generator) -> Tensor:
        """Its covariance is the Fisher matrix, so small changes are weighed as by `divergence`."""
        log_shares = (raw / TEMPERATURE).log_softmax(1)
        return (log_shares * (log_shares.detach() / 2).exp() * torch.randn(raw.shape, generator=rng).to(raw)).sum()


class MultiLabelClassifier(Predictor):
    """A model that returns a logit for each label. A picture has the labels whose logits are positive."""

    def answers(self, logits: Tensor) -> Tensor:
        return (logits > 0).float()

    def distillation_loss(self, raw: Tensor, wanted: Tensor, temperature: float) -> Tensor:
        """Each label is a choice between two classes, and their divergences are added."""
        ours, theirs = (torch.stack([torch.zeros_like(x), x], -1).flatten(0, 1) for x in (raw, wanted))
        return temperature**2 * raw.shape[1] * kl_divergence(ours, theirs, temperature)

    def own_temperature(self, outputs: Sequence[Tensor]) -> float:
        return max(1.0, float(torch.cat(list(outputs)).square().mean().sqrt()) / 2)

    def divergence(self, raw: Tensor, wanted: Tensor) -> Tensor:
        return self.distillation_loss(raw, wanted, TEMPERATURE) / TEMPERATURE**2

    def points_lost(self, outputs: Sequence[Tensor], wanted: Sequence[Tensor]) -> float:
        """The points of mAP that are lost, if the labels are drawn from this model's probabilities."""
        ours, theirs = (torch.cat(list(logits)).float().cpu().numpy() for logits in (outputs, wanted))
        labels = torch.from_numpy(theirs).sigmoid().numpy()
        return float(mean_average_precision(theirs, labels) - mean_average_precision(ours, labels))

    def probe(self, raw: Tensor, rng: torch.Generator) -> Tensor:
        """Its covariance is the Fisher matrix, so small changes are weighed as by `divergence`."""
        shares = (raw.detach() / TEMPERATURE).sigmoid()
        return (
            raw / TEMPERATURE * (shares * (1 - shares)).sqrt() * torch.randn(raw.shape, generator=rng).to(raw)
        ).sum()


def predictor_of(net: nn.Module, card: Card) -> Predictor:
    """Return the network as the kind of model that its card's task has."""
    if card.own_task == MULTILABEL:
        return MultiLabelClassifier(net, card)
    return Predictor(net, card) if card.own_task else Classifier(net, card)
