"""Scores for pruning before training. To add one, write a function like these and give it a line in SCORES.

SNIP is by Lee et al. (2019), GraSP by Wang et al. (2020), and SynFlow by Tanaka et al. (2020).
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ... import distributed
from ...data import Split
from ...layers import Masks, apply_masks, masks_of, without_quantisers
from ...models import Model, logits_of
from ...utils import (
    UserError,
    first_line,
    flag,
    generator,
    is_user_code,
    load_function,
    same_as_flag,
    seed_torch,
    suggest,
    true_float32,
    values,
)
from .allocation import RAMPS, SparsityTarget, choose_masks

GRASP_TEMPERATURE = 200


@dataclass
class ScoreInputs:
    """What a score function gets. The model is a copy, which it may change."""

    model: Model
    weights: list[nn.Parameter]
    examples: Split
    batch_size: int = 128

    def losses(self, temperature: float = 1.0) -> Iterator[Tensor]:
        """Yield a loss for each batch. They add up to the mean cross-entropy over the examples."""
        for images, labels in self.examples.batches(self.batch_size):
            yield F.cross_entropy(self.model(images) / temperature, labels, reduction="sum") / len(self.examples)

    def gradient(self, terms: Iterator[Tensor]) -> list[Tensor]:
        """Return the gradient of the terms' sum, for each weight."""
        total = [torch.zeros_like(weight) for weight in self.weights]
        for term in terms:
            torch._foreach_add_(total, torch.autograd.grad(term, self.weights, materialize_grads=True))
        return total


Score = Callable[[ScoreInputs], Sequence[Tensor]]  # a tensor per weight, of its shape; the highest are kept


def _times_weights(inputs: ScoreInputs, terms: Iterator[Tensor]) -> list[Tensor]:
    """Each weight times the gradient of the terms' sum."""
    return [weight * gradient for weight, gradient in zip(inputs.weights, inputs.gradient(terms), strict=True)]


def random(inputs: ScoreInputs) -> list[Tensor]:
    """Score by uniform noise."""
    return [torch.rand(weight.shape).to(weight.device) for weight in inputs.weights]


def magnitude(inputs: ScoreInputs) -> list[Tensor]:
    """Score by |weight|."""
    return [weight.abs() for weight in inputs.weights]


def snip(inputs: ScoreInputs) -> list[Tensor]:
    """Score by |weight * gradient|."""
    return [product.abs() for product in _times_weights(inputs, inputs.losses())]


def grasp(inputs: ScoreInputs) -> list[Tensor]:
    """Score by weight * (Hessian @ gradient)."""
    constant = inputs.gradient(inputs.losses(GRASP_TEMPERATURE))

    def along_the_gradient(loss: Tensor) -> Tensor:
        gradients = torch.autograd.grad(loss, inputs.weights, create_graph=True, materialize_grads=True)
        return torch.stack([(ours * fixed).sum() for ours, fixed in zip(gradients, constant, strict=True)]).sum()

    return _times_weights(inputs, map(along_the_gradient, inputs.losses(GRASP_TEMPERATURE)))


def synflow(inputs: ScoreInputs) -> list[Tensor]:
    """Score by a weight's share in the summed products along all paths, with no data."""
    net = inputs.model.net.double().eval()  # the products of a deep network's weights overflow float32
    for tensor in net.state_dict().values():
        tensor.abs_()
    try:
        flow = logits_of(net(torch.ones_like(inputs.model.example(), dtype=torch.float64))).sum()
    except RuntimeError as error:
        raise UserError(f"synflow runs the network in float64 ({first_line(error)}); take out its casts") from None
    return [product.abs() for product in _times_weights(inputs, iter([flow]))]


SCORES: dict[str, Score] = {"random": random, "magnitude": magnitude, "snip": snip, "grasp": grasp, "synflow": synflow}
ROUNDS = {"synflow": 100}


@dataclass(frozen=True)
class Pruner:
    """A score, by its name or as `file.py:function`, applied in rounds that each score what the last has left."""

    pruner: str = "magnitude"
    prune_rounds: int | None = flag(
        values.positive_int, None, "score and prune N times (default: 100 for synflow, else 1)", common=True
    )
    ramp: str = flag(values.RAMPS, "exponential", "how the sparsity rises from round to round", common=True)
    score_train_mode: bool = flag(bool, False, "compute the scores with batch statistics and dropout", common=True)
    invert: bool = flag(bool, False, "ablation: keep the weights of the lowest scores", common=True)
    shuffle: bool = flag(bool, False, "ablation: shuffle each layer's mask", common=True)
    eval_batch_size: int = same_as_flag(128)
    seed: int = same_as_flag(0)

    def check(self) -> Score:
        """Return the score function, or raise a UserError if there is none of this name."""
        if is_user_code(self.pruner):
            return load_function(self.pruner)
        if self.pruner not in SCORES:
            advice = suggest(self.pruner, SCORES) or f"; give {', '.join(SCORES)} or FILE.py:FUNCTION"
            raise UserError(f"there is no pruner {self.pruner!r}{advice}")
        return SCORES[self.pruner]

    @true_float32()
    def scores(self, model: Model, names: Sequence[str], examples: Split, *key: int | float) -> dict[str, Tensor]:
        """Score the named weights once, on a copy of the model. `key` seeds any random draws."""
        model = without_quantisers(model).train(self.score_train_mode)
        for norm in model.modules() if self.score_train_mode else ():
            if isinstance(norm, nn.SyncBatchNorm):  # it has no second derivative, and all ranks see the same batches
                norm.eval().running_mean = norm.running_var = None
        weights = [model.net.get_parameter(name) for name in names]
        seed_torch(weights[0].device, self.seed, "scores", repr(key))
        found = self.check()(ScoreInputs(model, weights, examples, self.eval_batch_size))
        found = list(found.values() if isinstance(found, Mapping) else found or ())
        if [getattr(score, "shape", None) for score in found] != [weight.shape for weight in weights]:
            raise UserError(f"{self.pruner} must return a tensor for each of the weights, of the same shape")
        return {name: score.detach() for name, score in zip(names, found, strict=True)}

    def __call__(
        self,
        model: Model,
        names: Sequence[str],
        target: SparsityTarget,
        examples: Split,
        span: tuple[float, float] = (0, 1),
    ) -> tuple[Masks, dict[str, Tensor]]:
        """The masks, and the last round's scores. `span` is the stretch of the way to the target to cover."""
        model, rounds = copy.deepcopy(model), self.prune_rounds or ROUNDS.get(self.pruner, 1)
        earlier = masks_of(model.net)
        for left in reversed(range(rounds)):
            progress = span[1] - (span[1] - span[0]) * left / rounds
            scores = self.scores(model, names, examples, progress)
            ranked = {name: -score for name, score in scores.items()} if self.invert else scores
            masks = choose_masks(ranked, target, masks_of(model.net), RAMPS[self.ramp](progress))
            apply_masks(model.net, masks)
        if self.shuffle and span[1] == 1:  # as many at random in each layer, among those that may be kept
            for name, mask in masks.items():
                noise = torch.rand(mask.shape, generator=generator(self.seed, "shuffle", name)).to(mask.device)
                units = target.pattern.sums(mask).bool()
                layer_target = SparsityTarget(pattern=target.pattern, ratios={name: 1 - int(units.sum()) / len(units)})
                masks[name] = choose_masks({name: noise}, layer_target, earlier if span[0] == 0 else None)[name]
        return distributed.broadcast_from_main(masks), scores
