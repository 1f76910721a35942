"""From a sparsity as users state it to the tensors that are pruned, and the target that they meet."""

from dataclasses import dataclass, replace

from ...layers import ChannelScale, apply_edits, masks_of
from ...models import Model
from ...utils import UserError, find_recipe, flag, format_list, log, values
from .allocation import SparsityTarget, prunable_tensors
from .patterns import Pattern
from .ratio_file import read_ratios
from .selection import Selection, select_tensors

PATTERNS = "weight, row (of a kernel), kernel, filter, column, a block such as 4x4, or N:M such as 2:4"


@dataclass(frozen=True)
class SparsitySpec(Selection):
    """Which weights are pruned, in which pattern, and how the layers share the sparsity."""

    pattern: str = flag(values.pattern, "weight", f"the unit that is removed: {PATTERNS}", common=True)
    allocation: str | None = flag(
        ("global", "uniform", "erk"),
        None,
        "how the layers share the sparsity; if unset, global for single weights and else uniform",
        needs="no --ratios",
        common=True,
    )
    linear_sparsity: float | None = flag(
        values.fraction, None, "a separate sparsity for the linear layers", needs="no --ratios"
    )
    ratios: str | None = flag(values.source, None, "YAML file of each layer's own sparsity; other layers stay dense")
    min_density: float = flag(values.fraction, 0.0, "share of its weights that every layer keeps at least")


def _scale_shortcuts(model: Model) -> None:
    apply_edits(model.net, {"scaled_shortcuts": True})
    if not any(isinstance(module, ChannelScale) for module in model.modules()):
        raise UserError(f"{model.card.name} has no identity shortcuts that netcarve knows; drop --prune-shortcuts")
    model.record(scaled_shortcuts=True)
    model.to(model.mean.device)


def sparsity_target(
    model: Model, spec: SparsitySpec, sparsity: float | None, is_default: bool = True
) -> tuple[list[str], SparsityTarget]:
    """Return the names of the tensors to prune, and their target. With `prune_shortcuts`, the model gets their weights.

    With no `sparsity`, only the names matter. Only one that `is_default` gives way to an N:M pattern or a ratio file.
    """
    pattern, ratios = Pattern(spec.pattern), None
    if pattern.name == "bn_filter":
        raise UserError("the pattern bn_filter is for prune.py admm")
    if pattern.n_of_m:
        fixed = 1 - pattern.n_of_m[0] / pattern.n_of_m[1]
        differs = not is_default and sparsity is not None and abs(sparsity - fixed) > 1e-3
        if differs or spec.linear_sparsity is not None or spec.ratios or spec.min_density:
            raise UserError(f"--pattern {pattern.name} gives each layer sparsity {fixed:.4g}; leave out any other")
    if spec.prune_shortcuts:
        _scale_shortcuts(model)
    if spec.ratios:
        if not is_default:
            raise UserError("leave out --sparsity or --compression: --ratios gives each layer's")
        ratios = read_ratios(find_recipe(spec.ratios), model.net, model.card.name)
        spec = replace(spec, prune_biases=True, prune_batchnorm=True, prune_shortcuts=True)
    elif pattern.name == "filter" and not spec.dense_classifier:
        log("the last layer stays dense, since its filters are the classes")
        spec = replace(spec, dense_classifier=True)
    allocation = spec.allocation or ("global" if pattern.name == "weight" else "uniform")
    sparsity = 1.0 if sparsity is None else sparsity  # which no model has passed already
    target = SparsityTarget(sparsity, allocation, pattern, spec.linear_sparsity, ratios, spec.min_density)
    tensors = select_tensors(model.net, spec, model)
    unselected = [name for name in ratios or () if name not in tensors]
    if unselected:
        log(f"{spec.ratios} names {format_list(unselected)}, which this run does not prune")
    return list(prunable_tensors(tensors, target, masks_of(model.net))), target
