"""Which of a network's tensors are pruned."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn

from ...layers import BatchNorm, ChannelScale, kind_of, weights_of
from ...models import Model, head_name, prior_heads
from ...profiling import weight_uses
from ...utils import UserError, flag, format_list, log, suggest

Tensors = dict[str, nn.Parameter]


@dataclass(frozen=True)
class Exclusion:
    """The layers that are not pruned."""

    exclude: Sequence[str] | None = flag(
        str, None, "layers not to prune: names, or patterns like 'fc*'", nargs="+", metavar="NAME", common=True
    )


@dataclass(frozen=True)
class Selection(Exclusion):
    """Which tensors are pruned: the weights that multiply an input, with these changes."""

    dense_classifier: bool = flag(bool, False, "leave the last layer dense")
    prune_biases: bool = flag(bool, False, "prune the biases too")
    prune_batchnorm: bool = flag(bool, False, "prune the BatchNorm scales too")
    prune_shortcuts: bool = flag(
        bool, False, "give identity shortcuts one weight per channel, and prune those too", needs="no --task detector"
    )
    only_batchnorm: bool = False


def matching(names: Iterable[str], patterns: Sequence[str] | None) -> set[str]:
    """Return the names that a shell pattern matches, or that lie inside a module which it matches."""
    lineage = {name: [name.rsplit(".", cut)[0] for cut in range(name.count(".") + 1)] for name in names}
    found: set[str] = set()
    for pattern in patterns or ():
        bare = pattern.removeprefix("module.")
        hits = {name for name, line in lineage.items() if any(fnmatchcase(n, p) for n in line for p in (pattern, bare))}
        if not hits:
            known = list(dict.fromkeys(name.removesuffix(".weight") for name in lineage))
            advice = suggest(pattern, known) or f" of {format_list(known)}"
            raise UserError(f"--exclude {pattern} matches no layer{advice}")
        found |= hits
    return found


def select_tensors(net: nn.Module, spec: Selection, model: Model | None = None) -> Tensors:
    """Return the parameters to prune, by name. Frozen ones are left out.

    With the `model` that the network belongs to, a pass also finds its head, and weights that lie in no known layer.
    """
    found, frozen = {}, []
    weights = {*weights_of(net).values(), *(weight_uses(model, model.example())[0] if model else ())}
    for name, parameter in net.named_parameters():
        owner, _, attribute = name.rpartition(".")
        module = net.get_submodule(owner)
        kind = bool(kind_of(module).weights) or (spec.prune_batchnorm and isinstance(module, BatchNorm))
        kind = kind or (spec.prune_shortcuts and isinstance(module, ChannelScale))
        if parameter in weights or (kind and (attribute == "weight" or (spec.prune_biases and "bias" in attribute))):
            found[name] = parameter
            frozen += [] if parameter.requires_grad else [name]
    if frozen:
        log(f"frozen, so not pruned: {format_list(frozen)}")
    left_out = matching(found, spec.exclude) | set(frozen)
    if spec.only_batchnorm:
        left_out |= {name for name in found if not isinstance(net.get_submodule(name.rpartition(".")[0]), BatchNorm)}
    if spec.dense_classifier:
        heads = prior_heads(net) or getattr(model, "heads", None) or [head_name(net)]
        left_out |= {f"{head}.{part}".lstrip(".") for head in heads for part in ("weight", "bias")}
    if not found.keys() - left_out:
        raise UserError("no layer is left to prune; exclude fewer")
    return {name: parameter for name, parameter in found.items() if name not in left_out}
