"""Giving a user's `score` something that is called as their network is, be it a model or a file."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..layers import weights_of
from ..models import AnyModule, signature_of
from ..tasks import ModuleTask
from ..utils import EACH_END, UserError, generator, is_hardware_error, rebatch, refilled, tensors_in


class NetworkInterfaceAdapter(nn.Module):
    """Takes the arguments that the model's network takes, and returns what that returns."""

    def __init__(self, model: AnyModule, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.dtype = model, dtype

    def _tensors(self, args: Any, kwargs: Any) -> list[Tensor]:
        bound, template = signature_of(self.model.net).bind(*args, **kwargs), self.model.template
        if isinstance(template, dict):
            return tensors_in([(bound.arguments | kwargs).get(key) for key in template])
        return tensors_in((bound.args, bound.kwargs))

    def _batches(self, args: object, kwargs: object) -> list[Any]:
        model, tensors = self.model, self._tensors(args, kwargs)
        tensors = [x.to(model.mean.device, torch.float32 if x.is_floating_point() else x.dtype) for x in tensors]
        if isinstance(model.first_batch, Tensor) and tensors and tensors[0].ndim < model.first_batch.ndim:
            return [picture[None] for picture in tensors]
        if not len(tensors) == len(tensors_in((args, kwargs))) == len(tensors_in(model.template)):
            raise UserError("`score` gives the network other tensors than `batches` has; give both the same arguments")
        batch = tensors[0] if len(tensors) == 1 else tuple(tensors)
        return list(rebatch([batch], 1)) if model.returns_list else [batch]

    def forward(self, *args: object, **kwargs: object) -> Any:
        model = self.model
        rows = [tensors_in(model(batch)) for batch in self._batches(args, kwargs)]
        rows = [[x.to(self.dtype) if x.is_floating_point() else x for x in row] for row in rows]
        if model.returns_list:
            return [refilled(model.output_template, row)[0] for row in rows]
        columns = zip(*rows, strict=True)
        return refilled(
            model.output_template, [torch.cat(column) if len(column) > 1 else column[0] for column in columns]
        )


def scoring(score: Callable[[Any], float], net: nn.Module) -> Callable[[AnyModule], float]:
    """Return the user's `score` as a function of a model that was made of this network."""
    dtype = next((parameter.dtype for parameter in net.parameters() if parameter.is_floating_point()), torch.float32)

    @torch.no_grad()
    def score_of(model: AnyModule) -> float:
        returned = score(NetworkInterfaceAdapter(model.eval(), dtype))
        try:
            points = float(returned)
        except (TypeError, ValueError, RuntimeError):
            raise UserError(f"`score` must return one number, not a {type(returned).__name__}") from None
        if not math.isfinite(points):
            raise UserError(f"`score` has returned {points}; return its worst value where a network finds nothing")
        return points

    return score_of


@torch.no_grad()
def refuse_inverted_score(task: ModuleTask) -> None:
    """Raise a UserError if the user's score rises when the network is destroyed, as an error rate does."""
    assert task.scoring
    shuffled_model, draws = copy.deepcopy(task.original), generator("destroyed")
    for weight in weights_of(shuffled_model.net).values():
        order = torch.randperm(weight.numel(), generator=draws).to(weight.device)
        weight.copy_(weight.flatten()[order].view(weight.shape))
    try:
        score = task.scoring(shuffled_model)
    except Exception as error:  # a score may need a network that finds something, and can fail in any way
        if is_hardware_error(error):
            raise
        return
    if task.score_drop(score).at_most(EACH_END) < 0:
        raise UserError(
            f"`score` rose from {task.score_of(task.original):.3g} to {score:.3g} as the network's weights were "
            "shuffled; higher must be better, so return the negative of an error or a loss"
        )
