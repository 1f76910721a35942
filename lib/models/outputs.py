"""Finding out what a user's own network returns: logits or probabilities, and one number or one for each class."""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from ..layers import evaluating, forward_hooks, kind_of
from ..utils import log
from .base import MULTILABEL
from .classifier import Predictor, logits_of

TRIED_BATCH = 8


def _logit_layer(outputs: Tensor, layer_outputs: dict[str, Tensor]) -> str | None:
    """The layer whose output becomes the network's through a softmax or a sigmoid, if there is one."""
    for name, logits in reversed(layer_outputs.items()):
        if name and logits.numel() == outputs.numel():
            logits = logits.reshape(outputs.shape)
            if any(torch.allclose(outputs, shares, atol=1e-6) for shares in (logits.softmax(1), logits.sigmoid())):
                return name
    return None


@torch.no_grad()
def note_outputs(model: Predictor) -> None:
    """Run the network once, and record on its card how its outputs become logits."""
    card, outputs = model.card, None
    names = {layer: name for name, layer in model.net.named_modules() if kind_of(layer).inputs}
    layer_outputs: dict[str, Tensor] = {}

    def keep(layer: torch.nn.Module, _: Tensor, output: object) -> None:
        if isinstance(output, Tensor) and output.numel() <= TRIED_BATCH * len(card.classes):
            layer_outputs[names[layer]] = output.clone()

    with (
        forward_hooks(names, keep),
        evaluating(model),
        suppress(RuntimeError, AssertionError, ValueError),  # `check_forward` words a failed pass
    ):
        outputs = logits_of(model.net(model.normalise(model.random_example(TRIED_BATCH))))
    if card.own_task not in (None, MULTILABEL) or not isinstance(outputs, Tensor) or outputs.ndim not in (1, 2):
        return
    if len(outputs) != TRIED_BATCH or not outputs.is_floating_point():
        return
    outputs = outputs.reshape(TRIED_BATCH, -1)
    one_output = outputs.shape[1] == 1 and len(card.classes) == 2 and not card.own_task
    layer = _logit_layer(outputs, layer_outputs)
    is_distribution = outputs.shape[1] > 1 and outputs.min() >= 0 and (outputs.sum(1) - 1).abs().max() < 1e-4
    probabilities = bool(layer or is_distribution)
    model.card = replace(card, one_output=one_output, probabilities=probabilities, logit_layer=layer)
    if probabilities:
        log(f"{card.name} returns probabilities; its model file and exports return their logits")
