"""The modules' attributes that count a group's channels, such as `num_heads` and `num_features`.

A network's own library reads them, to reshape, to build a new head or to export, so they must follow a cut.
"""

import re
from collections.abc import Callable, Sequence

from torch import Tensor

from ...layers import is_inside, kind_of
from .surgery import ChannelGroup
from .walk import Walk

Attributes = dict[str, dict[str, int]]  # by module and attribute: what one of the group's channels adds to it
NOT_A_COUNT = re.compile(r"head_?(dim|size|width)|dim_?head|per_head|window|kernel|class|ima?ge?_|patch|stride")
WIDTH = re.compile(r"chan|chs|dim|feat|width|hidden|planes|filters|intermediate|^c\d?$")
OF_INPUT, OF_OUTPUT = re.compile(r"(^|_)in(put)?_|_in$"), re.compile(r"(^|_)out(put)?_|_out$|^num_features$")


def _counts(walk: Walk, module: str) -> dict[str, int]:
    attributes = vars(walk.net.get_submodule(module)).items()
    return {
        key: n for key, n in attributes if type(n) is int and (key.startswith("all_") or not NOT_A_COUNT.search(key))
    }


def used_attributes(walk: Walk, holds: Callable[[Tensor], bool], group: ChannelGroup) -> Attributes:
    """Return those whose values a module gives when it reshapes the group's channels, or gets when it chunks them."""
    places = {1, *(table.shape[1] for table in (*group.outputs.values(), *group.inputs.values()))}
    chunks = [(labels, name, {len(labels)}) for name, parts in walk.parts.items() for labels in parts]
    found: Attributes = {}
    for labels, name, sizes in (*walk.sizes, *chunks):
        for key, value in _counts(walk, name).items() if holds(labels) else ():
            counts_heads = group.kind == "heads" and (key.endswith("heads") or key.startswith("all_head"))
            if (value in sizes or counts_heads) and value / group.size in places:
                found.setdefault(name, {})[key] = value // group.size
    return found


def named_attributes(walk: Walk, groups: Sequence[ChannelGroup]) -> dict[str, Attributes]:
    """Return, by group, those that are named as widths, and equal a width of the layers nearest to their module."""
    owners: dict[tuple[str, str], dict[str, int]] = {side: {} for side in walk.sides}  # in the order of the pass
    for group in groups:
        for side in ("outputs", "inputs"):
            for layer, table in getattr(group, side).items():
                owners[side, layer][group.name] = table.shape[1]
    found: dict[str, Attributes] = {group.name: {} for group in groups}
    for name, module in walk.net.named_modules():
        for key, value in _counts(walk, name).items() if not kind_of(module).outputs else ():
            sides = [side for side in owners if WIDTH.search(key) and len(walk.sides[side]) == value]
            sides = [side for side in sides if not name or is_inside(side[1], name)]
            depth = min((layer.count(".") for _, layer in sides), default=0)
            nearest = [side for side in sides if side[1].count(".") == depth]
            if OF_INPUT.search(key):
                nearest = [side for side in nearest if side[0] == "inputs"][:1]
            elif OF_OUTPUT.search(key):
                nearest = [side for side in nearest if side[1] == nearest[-1][1]]
                nearest = [side for side in nearest if side[0] == "outputs" and "out" in key] or nearest
            if nearest and all(owners[side] == owners[nearest[0]] for side in nearest):
                for owner, each in owners[nearest[0]].items():
                    found[owner].setdefault(name, {})[key] = each
    return found
