"""Giving a new classifier the head of its starting weights, class by class."""

from dataclasses import replace

import torch
from torch import Tensor

from ..data import match_classes, unmatched
from ..layers import qualified
from ..utils import UserError, format_list, log
from .classifier import Predictor
from .weights import Weights


def _check_given_classes(classes: list[str], weights: Weights, count: int) -> None:
    """A slip in --classes would otherwise look like a new task, and cost the trained head."""
    given = weights.hints["classes"]
    if len(given) != count:
        raise UserError(f"--classes has {len(given)} names, and {weights.source} tells {count} classes apart")
    new, absent = unmatched(classes, given), unmatched(given, classes)
    if new and absent:
        raise UserError(
            f"--classes has {format_list(absent)}, where the data have {format_list(new)}; use the same names"
        )


def _old_rows(model: Predictor, weights: Weights, count: int) -> list[int | None]:
    """For each of the model's classes, its row in the weights' head, which has `count`."""
    classes, known = model.card.classes, weights.facts.get("classes")
    if weights.hints.get("classes_are_given"):
        _check_given_classes(classes, weights, count)
    if known and len(known) == count:
        return match_classes(classes, known)
    if count != len(classes):
        return [None] * len(classes)
    if classes != [str(index) for index in range(count)]:
        log(
            f"{weights.source} does not name its classes; they are taken to be {format_list(classes, 3)}, in that order"
        )
    return list(range(count))


def fit_head(model: Predictor, weights: Weights) -> Weights:
    """Return the weights with a head for the model's classes: old rows by name, and the model's own for new names.

    An auxiliary head gets the same. If any row is new, as all of a backbone's are, the model's card says so.
    """
    net_tensors, classes = model.net.state_dict(), model.card.classes
    heads = dict.fromkeys([*model.heads, *model.find_heads(training_branches=True)])
    keys = [key for head in heads for part in ("weight", "bias") if (key := qualified(head, part)) in net_tensors]
    old = weights.tensors.get(keys[0]) if keys else None
    is_backbone = old is None and weights.hints.get("outputs") == 0
    if not is_backbone and (
        old is None
        or old.shape[1:] != net_tensors[keys[0]].shape[1:]
        or len(net_tensors[keys[0]]) != model.card.output_count
    ):
        return weights  # another network, or a user's with outputs of its own, which the caller reports
    count = 0 if old is None else len(old)
    if model.card.one_output:  # its one row serves both classes, or neither
        if count == 1 and _old_rows(model, weights, 2) != [0, 1]:
            log(f"the head (layer {model.heads[0]}) is fitted anew, since it was trained for other classes")
            model.card = replace(model.card, untrained_head=True)
        return weights
    same_kind = model.card.options.get("head", "linear") == weights.facts.get("options", {}).get("head", "linear")
    rows = _old_rows(model, weights, count) if same_kind else [None] * len(classes)
    if rows == list(range(count)):
        return weights

    places, sources = [n for n, row in enumerate(rows) if row is not None], [row for row in rows if row is not None]

    def with_old_rows(fresh: Tensor, old: Tensor | None) -> Tensor:
        return fresh if old is None else fresh.index_copy(0, torch.tensor(places).long(), old[sources].to(fresh.dtype))

    stale = {qualified(head, part) for head in heads for part in ("weight", "bias")}
    tensors = {key: tensor for key, tensor in weights.tensors.items() if key not in stale}
    tensors |= {key: with_old_rows(net_tensors[key], weights.tensors.get(key)) for key in keys}
    masks = {key: mask for key, mask in weights.masks.items() if key not in stale}
    for key in weights.masks.keys() & keys if places else ():
        masks[key] = with_old_rows(torch.ones_like(net_tensors[key], dtype=torch.bool), weights.masks[key])
    new = [name for name, row in zip(classes, rows, strict=True) if row is None]
    if new:
        model.card = replace(model.card, untrained_head=True)
    head = f"the head (layer {model.heads[0]})"
    if not places:
        log(f"{head} is replaced by a new one for {len(classes)} classes; the old one had {count}")
    else:
        log(
            f"{head} keeps {len(places)} of its {count} classes, by name"
            + f", and has new rows for {format_list(new)}" * bool(new)
        )
    return replace(weights, tensors=tensors, masks=masks)
