"""A network's removable parts: groups of channels, attention heads and residual blocks.

Channels that can only go together form a group, as in Fang et al. (2023). Dropping whole blocks follows Wang and Wu
(2023). Each part that the walk proposes must pass a trial surgery.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ... import distributed
from ...layers import is_inside, kind_of, own_weights, without_quantisers
from ...models import Model
from ...utils import UserError, batch_length, format_list, generator, log
from ..unstructured.selection import matching
from .attributes import named_attributes, used_attributes
from .channel_ties import FIXED
from .surgery import ChannelGroup, SurgeryCheck
from .walk import Walk

PARTS = ("channels", "heads", "blocks")
Reasons = dict[str, str]  # by layer: why it stays whole


def _loose_tensors(walk: Walk, sets: Tensor, is_made: Tensor) -> dict[tuple[str, str, int], Tensor]:
    """Parameters outside the table's layers that hold made channels along one axis, with a set for each place on it."""
    found = {}
    for name, labels in walk.tensors.items():
        label_sets = sets[labels.long()]
        label_sets = label_sets * is_made[label_sets]
        for axis in range(label_sets.ndim) if label_sets.any() else ():
            across = label_sets.movedim(axis, 0).reshape(label_sets.shape[axis], -1)
            if len(across) > 1 and ((across == across.amax(1, keepdim=True)) | (across == FIXED)).all():
                found["tensors", name, axis] = across.amax(1)
                break
    return found


def _tied_groups(walk: Walk, examples: int) -> list[ChannelGroup]:
    """Sets of tied channels that lie in the same tensors, equally often, are the channels of one group."""
    sets = walk.ties.components()
    makers = {name: sets[walk.makers[name].long()] for name, _ in walk.net.named_modules() if name in walk.makers}
    is_made = torch.zeros(len(sets), dtype=torch.bool).index_fill(0, torch.cat([sets[:1], *makers.values()]), True)
    members: dict[Any, Tensor] = {key: sets[labels.long()] for key, labels in walk.sides.items()}
    members |= _loose_tensors(walk, sets, is_made)
    signatures = torch.zeros(len(sets), dtype=torch.long)
    for tied_labels, mark in zip(
        members.values(), torch.randint(1, 2**40, (len(members),), generator=generator("marks")), strict=True
    ):
        signatures.index_add_(0, tied_labels, mark.expand(len(tied_labels)))
    signatures[FIXED] = 0
    by_signature: dict[int, list[Any]] = {}
    for key, tied_labels in members.items():
        for signature in signatures[tied_labels].unique().tolist():
            by_signature.setdefault(signature, []).append(key)

    groups, done = [], set()
    for name, tied_labels in makers.items():
        signature, size = int(signatures[tied_labels[0]]), len(tied_labels.unique())

        def holds(labels: Tensor | None, signature: int = signature) -> bool:
            return labels is not None and bool((signatures[sets[labels.long()]] == signature).any())

        is_even = (signatures[tied_labels] == signature).all() and size == (signatures == signature).sum()
        if not signature or size == 1 or not is_even or signature in done:
            continue
        done.add(signature)
        tables: Any = {"outputs": {}, "inputs": {}, "tensors": {}}
        rank = torch.zeros_like(sets).scatter_reduce(
            0, tied_labels, torch.arange(len(tied_labels)), "amin", include_self=False
        )
        for side, member, *axis in by_signature[signature]:
            theirs = members[(side, member, *axis)]
            places = (signatures[theirs] == signature).nonzero()[:, 0]
            table = places[rank[theirs[places]].argsort(stable=True)].view(size, -1)
            tables[side][member] = (*axis, table) if axis else table
        macs = [macs // examples for labels, _, macs in walk.attention if holds(labels)]
        group = ChannelGroup(name, size, **tables, kind="heads" if macs else "channels", attention_macs=sum(macs))
        if group.inputs:
            norms = [norm for norm, labels in walk.normalised.items() if holds(labels)]
            groups.append(replace(group, attributes=used_attributes(walk, holds, group), norms=norms))
    return groups


def _causes(walk: Walk) -> Reasons:
    """For each layer that makes channels, the first operation that mixed or fixed them. An output's is empty."""
    sets, causes = walk.ties.components(apart_from_fixed=True), walk.ties.causes
    first = torch.full((len(sets),), len(causes))
    for number, (labels, _) in reversed(list(enumerate(causes))):
        first[sets[labels.long()]] = number
    first[FIXED] = len(causes)
    texts = [*(cause for _, cause in causes), "they are tied to the input, or to a part of another layer's channels"]
    return {name: texts[first[sets[labels.long()]].min()] for name, labels in walk.makers.items()}


def _failed_trial(walk: Walk, group: ChannelGroup) -> str:
    """The reason that holds if the group fails its trial. The likely cause is code that reshapes its channels."""
    made_labels = walk.makers[group.name]
    name = next((name for labels, name, sizes in walk.sizes if sizes and torch.isin(labels, made_labels).any()), None)
    return "a trial cut failed or changed the outputs" + (
        "" if name is None else f"; {walk.describe(name)} reshapes them"
    )


def _blocks(walk: Walk, groups: Sequence[ChannelGroup], examples: int) -> list[ChannelGroup]:
    def block(name: str, outputs: int) -> ChannelGroup:
        macs = sum(macs // examples for _, module, macs in walk.attention if is_inside(module, name))
        macs -= sum(group.attention_macs for group in groups if is_inside(group.name, name))
        return ChannelGroup(name, 1, {}, {}, "blocks", attention_macs=macs, returns=outputs)

    return [block(name, outputs) for name, outputs in walk.blocks.items() if walk.calls[name] == 1]


def _passing(groups: Sequence[ChannelGroup], check: SurgeryCheck) -> list[ChannelGroup]:
    """Return the groups that can be cut. Try all together, and bisect on failure."""
    trial = {g.name: torch.randperm(g.size, generator=generator("trial", g.name)) < 0.6 * g.size - 0.7 for g in groups}
    if not groups or check(groups, trial):
        return list(groups)
    half = len(groups) // 2
    return _passing(groups[:half], check) + _passing(groups[half:], check) if half else []


def _safe_groups(
    walk: Walk, groups: Sequence[ChannelGroup], named: dict[str, Any], check: SurgeryCheck
) -> list[ChannelGroup]:
    """Return each group in the first of its forms that passes: with the `named` attributes or without, and as a last
    resort for heads, with free reshapes."""

    def with_named(group: ChannelGroup) -> ChannelGroup:
        modules = {*named[group.name], *group.attributes}
        merged = {name: named[group.name].get(name, {}) | group.attributes.get(name, {}) for name in sorted(modules)}
        return replace(group, attributes=merged)

    def with_free_reshapes(group: ChannelGroup) -> ChannelGroup:
        made_labels = walk.makers[group.name]
        modules = [name for labels, name, sizes in walk.sizes if sizes and torch.isin(labels, made_labels).any()]
        return replace(group, reshapes=list(dict.fromkeys(modules)))

    safe = _passing([*map(with_named, groups)], check)
    left = [group for group in groups if group.name not in {safe_group.name for safe_group in safe}]
    safe += _passing([group for group in left if with_named(group).attributes != group.attributes], check)
    left = [
        group for group in left if group.name not in {safe_group.name for safe_group in safe} and group.kind == "heads"
    ]
    return safe + _passing([*map(with_free_reshapes, left)], check)


def _find_parts(
    model: Model, exclude: Sequence[str] | None, kinds: Collection[str]
) -> tuple[list[ChannelGroup], Reasons]:
    model = without_quantisers(model)
    example = model.random_example(2)
    walk = Walk(model.net).run(model, example)
    with suppress(Exception):  # a network may need targets to run in training mode
        walk.run(model, example, training_branches=True)

    weighted = {
        name: module_weights
        for name, module in model.net.named_modules()
        if (module_weights := own_weights(module).values())
    }
    reasons = _causes(walk)
    spared = dict.fromkeys(matching(weighted, exclude), "--exclude names them")
    frozen = [name for name, weights in weighted.items() if not all(weight.requires_grad for weight in weights)]
    spared |= dict.fromkeys(frozen, "they are frozen")
    wanted, tied = [], _tied_groups(walk, batch_length(example))
    for group in tied:
        layers = (group.name, *group.outputs)
        reason = next((spared[name] for name in layers if name in spared), None)
        reason = reason or next((f"the frozen {name} reads them" for name in group.inputs if name in frozen), None)
        reason = reason or (None if group.kind in kinds else f"{group.kind} are not to be removed")
        if group.norms and len(group.inputs) > 1:  # a refit of one reader can make up for the norm's other statistics
            reason = reason or f"`layer_norm` in {walk.describe(group.norms[0])} mixes them"
        wanted += [] if reason else [group]
        reasons |= dict.fromkeys(layers, reason or _failed_trial(walk, group))
    check, named = SurgeryCheck(model), named_attributes(walk, tied)
    parts = [
        safe_group
        for kind in PARTS
        for safe_group in _safe_groups(walk, [g for g in wanted if g.kind == kind], named, check)
    ]
    cut = {name for group in parts for name in (group.name, *group.outputs)}
    if "blocks" in kinds:
        blocks = _blocks(walk, parts, batch_length(example))
        parts += _passing([block for block in blocks if not any(is_inside(name, block.name) for name in spared)], check)

    # A grouped convolution has the channels of the layer before it.
    for name in weighted.keys() - reasons.keys():
        layer = model.net.get_submodule(name)
        if not kind_of(layer).outputs:
            reasons[name] = f"netcarve cannot narrow this {type(layer).__name__}"
        elif ("outputs", name) in walk.sides:
            reasons[name] = "their groups follow channels that stay whole"
        else:
            reasons[name] = "they never run"
    whole = {name: reasons[name] for name in weighted if name not in cut and reasons[name]}
    order = {name: place for place, (name, _) in enumerate(model.net.named_modules())}
    return sorted(parts, key=lambda part: order[part.name]), whole


def find_parts(
    model: Model, exclude: Sequence[str] | None = None, kinds: Collection[str] = PARTS
) -> tuple[list[ChannelGroup], Reasons]:
    """Return the parts of these kinds that are safe to remove, and why each other layer keeps its outputs.

    A frozen or excluded layer keeps its outputs, and its block stays. All ranks must call it, and get rank 0's.
    """
    parts, whole = distributed.on_main(lambda: _find_parts(model, exclude, kinds))
    by_reason: dict[str, list[str]] = {}
    for name, reason in whole.items():
        by_reason.setdefault(reason, []).append(name)
    for reason, names in by_reason.items():
        log(f"the channels out of {format_list(names, 20)} stay whole: {reason}")
    if not parts:
        first = next((f"; those of {names[0]} stay whole, since {reason}" for reason, names in by_reason.items()), "")
        raise UserError(f"{model.card.name} has no {' or '.join(kinds)} that can be removed safely{first}")
    return parts, whole
