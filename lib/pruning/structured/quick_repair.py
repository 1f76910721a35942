"""A repair that needs no pass, for a search's many candidates: each layer makes up for the inputs that it has lost.

It is the Optimal Brain Surgeon's update, from moments that are measured once. No layer hears of what those before it
have lost, so a full refit does better.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...layers import qualified
from ...models import Model
from ...utils import true_float32
from .moments import following_norms, input_moments
from .surgeon import InputFit
from .surgery import ChannelGroup, Kept, pack_channels, surviving_entries


class QuickRepair:
    """Cuts and repairs a network. All ranks must build it, unless one works alone."""

    @torch.no_grad()
    @true_float32()
    def __init__(self, model: Model, groups: Sequence[ChannelGroup], batches: Sequence[object]) -> None:
        self.groups, self.norms = groups, following_norms(model)
        layers = {qualified(layer, "weight"): layer for group in groups for layer in group.inputs}
        moments = input_moments(model, batches, layers, {}) if layers else {}
        self.fits: dict[str, tuple[str, InputFit]] = {}  # by a weight's name: its layer's, and its fit
        for name in list(moments):
            can_shift = model.net.get_submodule(layers[name]).bias is not None or layers[name] in self.norms
            problem = moments.pop(name).problem(centred=can_shift)
            self.fits[name] = layers[name], InputFit(problem, problem.start.new_ones(problem.start.shape[1]))

    @torch.no_grad()
    @true_float32()
    def __call__(self, model: Model, kept: Kept) -> Model:
        """Return a narrower copy of a model with the same weights, which may take another size."""
        model = copy.deepcopy(model)
        for (name, _), stays in surviving_entries(model.net, self.groups, kept, "inputs").items():
            if name not in self.fits:
                continue
            owner, fit = self.fits[name]
            layer: Any = model.net.get_submodule(owner)
            change, shift = fit.without((~stays).nonzero())
            layer.weight += change
            if layer.bias is not None:
                layer.bias += shift
            elif owner in self.norms:
                mean = model.net.get_submodule(self.norms[owner]).running_mean
                if isinstance(mean, Tensor):
                    mean -= shift
        return pack_channels(model, self.groups, kept).eval()
