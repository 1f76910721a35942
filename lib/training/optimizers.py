"""Building optimisers, fused where PyTorch has a fused kernel, and restoring their state safely."""

import math
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..layers import kind_of
from ..models import Model, Predictor
from ..runs import OPTIMIZERS
from ..utils import SavedState, UserError, flag, values
from .muon import Muon

MANY_IMAGES = 5000
EMBEDDINGS = re.compile(r"(pos(ition)?s?(_?emb[a-z]*|_?enc[a-z]*)?|token|tokens|bias|biases|bias_table)$")


@dataclass(frozen=True)
class OptimizerSpec:
    """Which optimiser to build. Biases, norms and position embeddings get no weight decay unless `decay_all` is set."""

    optimizer: str = flag(
        OPTIMIZERS, "sgd", "(default: sgd; lamb for trained weights on few pictures, or a transformer's)", common=True
    )
    lr: float = flag(values.positive, 0.1, "peak learning rate (default: one that suits the weights)", common=True)
    bias_lr: float | None = flag(values.positive, None, "learning rate of biases and BatchNorm (default: --lr)")
    head_lr: float | None = flag(
        values.positive, None, "rate of the last layer (default: --lr)", needs="no --task detector"
    )
    momentum: float = flag(values.fraction, 0.9, "momentum of SGD and RMSprop, and Adam's first beta")
    muon_momentum: float = flag(values.fraction, 0.6, "momentum of Muon's filters", used_with="--optimizer muon")
    nesterov: bool = flag(bool, False, "use Nesterov momentum in SGD", used_with="--optimizer sgd|muon")
    weight_decay: float = flag(values.non_negative, 5e-4, "decoupled in adamw, and else an L2 penalty", common=True)
    decay_all: bool = flag(bool, False, "apply weight decay to biases, norms and position embeddings too")
    group_by_shape: bool = flag(bool, False, None)  # whether a parameter's group follows from its shape alone
    beta2: float = 0.999
    eps: float = 1e-8


def suitable_optimizer(
    model: Model, images: int, steps: int, is_trained: bool, sgd_lr: float, name: str | None = None
) -> tuple[str, float]:
    """Return an optimiser's name, unless `name` is given, and its rate for so many steps on so many training images.

    SGD would undo what a trained classifier knows if it has few images, or is a transformer. LAMB's step is a share of
    each tensor's size, so one small rate suits any network.
    """
    is_transformer = any(isinstance(module, nn.LayerNorm) for module in model.modules())
    is_fragile = is_trained and isinstance(model, Predictor) and (images < MANY_IMAGES or is_transformer)
    name = name or ("lamb" if is_fragile else "sgd")
    rates = {"adam": 1e-3, "adamw": 1e-3, "rmsprop": 1e-4, "lamb": 5e-3}
    if is_trained:
        rates = {"adam": 1e-4, "adamw": 1e-4, "rmsprop": 1e-5, "lamb": min(2e-3, 5e-5 * math.sqrt(steps))}
    return name, rates.get(name, min(sgd_lr, 1e-3) if is_fragile else sgd_lr)


def _is_offset(model: nn.Module, name: str, parameter: Tensor) -> bool:
    """Whether it is added to the activations or scales them, as a bias, a norm, a token or a position embedding is."""
    owner = model.get_submodule(name.rpartition(".")[0])
    if kind_of(owner).weights or "parametrizations" in name:
        return parameter.ndim < 2
    return (
        parameter.squeeze().ndim < 2 or isinstance(owner, nn.LayerNorm | nn.Embedding) or bool(EMBEDDINGS.search(name))
    )


def _groups(model: nn.Module, spec: OptimizerSpec) -> list[dict[str, Any]]:
    linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
    classifiers = [module for module in model.modules() if isinstance(module, Predictor)]
    if classifiers and not spec.group_by_shape and len(linears) > 1:
        named = (classifier.net.get_submodule(name) for classifier in classifiers for name in classifier.heads)
        linears = [layer for layer in named if isinstance(layer, nn.Linear)]
    else:
        linears = linears[-1:]
    heads = {layer.weight for layer in linears}
    groups: dict[str, dict[str, Any]] = {
        "filters": {"lr": spec.lr},
        "weights": {"lr": spec.lr},
        "head": {"lr": spec.head_lr or spec.lr},
        "biases": {"lr": spec.bias_lr or spec.lr},
    }
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            is_offset = parameter.ndim < 2 or (not spec.group_by_shape and _is_offset(model, name, parameter))
            by_shape = "biases" if is_offset else "filters" if parameter.ndim == 4 else "weights"
            groups["head" if parameter in heads else by_shape].setdefault("params", []).append(parameter)
    for name, group in groups.items():
        group["weight_decay"] = spec.weight_decay if spec.decay_all or name != "biases" else 0.0
        if spec.optimizer == "muon":
            group["muon"] = name == "filters"
            group["momentum"] = spec.muon_momentum if group["muon"] else spec.momentum
            group["weight_decay"] /= group["lr"]  # decay per step, the same in groups whose rates lie far apart
    return [group for group in groups.values() if "params" in group]


def build_optimizer(model: nn.Module, spec: OptimizerSpec) -> Optimizer:
    """Build an optimiser of the trainable parameters of a model that is already on its device."""
    groups = _groups(model, spec)
    if not groups:
        raise UserError("the model has no trainable parameters")
    if spec.optimizer == "muon":
        return Muon(groups, spec.lr)
    if spec.optimizer == "lamb":  # You et al. (2020): a step moves each tensor by the share `lr` of its norm
        from timm.optim import Lamb

        # That scaling leaves the bias correction nothing to do, and a resume then needs no count of steps.
        return Lamb(groups, spec.lr, False, (spec.momentum, spec.beta2), max_grad_norm=None, always_adapt=True)
    if spec.optimizer == "rmsprop":
        return torch.optim.RMSprop(groups, spec.lr, momentum=spec.momentum, foreach=True)
    if spec.optimizer != "sgd":
        adam = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[spec.optimizer]
        return adam(groups, spec.lr, betas=(spec.momentum, spec.beta2), eps=spec.eps, fused=True)
    sgd = torch.optim.SGD(groups, spec.lr, spec.momentum, nesterov=spec.nesterov and spec.momentum > 0, fused=True)
    if spec.momentum:
        # Fused SGD raises if one parameter's first gradient comes later than another's, as in a supernet.
        for group in groups:
            for parameter in group["params"]:
                sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return sgd


def load_optimizer_state(optimizer: Optimizer, saved: SavedState) -> None:
    """Restore momentum and the like. Rates stay as built, since the flags and the step decide them."""
    optimizer.load_state_dict({"state": saved["state"], "param_groups": optimizer.state_dict()["param_groups"]})
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            # Fused kernels walk raw memory: state in another layout than its weight would corrupt it in silence.
            if isinstance(value, Tensor) and value.ndim and value.shape == parameter.shape:
                state[key] = torch.empty_like(parameter).copy_(value)
