"""The calls that return a smaller network, or one that has learnt from its original."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

from torch import nn

from .. import pruning
from ..data import BatchSpec, ExampleBatches
from ..export import RUNTIMES
from ..models import Model, set_layout, to_device
from ..nas import Distiller
from ..profiling import Budget, BudgetSpec, Stopwatch, TimingSpec
from ..schedulers import ScheduleSpec, build_schedule
from ..tasks import OutputComparator
from ..training import (
    DistillationSpec,
    LoopSpec,
    TrainingSetup,
    Unlabelled,
    WhitenedAdam,
)
from ..utils import UserError, batch_length, leading, log, suggest_or_list, values
from .inputs import as_second_model, model_and_examples
from .networks import Net, copy_in_original_modes, isolated_torch_state

DISTILLATION = DistillationSpec(label_weight=0.0, temperature=1.0, feature_weight=1.0)
BATCH_SIZE, LR, WHITENING_EXAMPLES = 8, 5e-3, 64


def names_as_list(names: str | Collection[str] | None) -> list[str] | None:
    """Return one name or several as a list."""
    return [names] if isinstance(names, str) else list(names) if names else None


def require_known(names: Collection[str] | None, known: Collection[str], message_start: str) -> None:
    """Raise a UserError for the first name that is not known."""
    for name in (name for name in names or () if name not in known):
        raise UserError(f"{message_start} {name!r}{suggest_or_list(name, known)}")


def _network_with_output_change(pruned: Model, model: Model, held_out: Sequence[object], original: Net) -> Net:
    """The pruned model's network, which says how far its outputs moved."""
    change = math.sqrt(pruning.output_changes([pruned], model, held_out)[0])
    examples = sum(map(batch_length, held_out))
    log(f"on {examples} held-out examples, the outputs move by {change:.1%} of their standard deviation")
    net = copy_in_original_modes(pruned, original)
    vars(net)["output_change"] = change
    return net


@isolated_torch_state()
def prune_channels(
    net: Net,
    batches: Iterable[object],
    max_macs: int | str | None = None,
    max_params: int | str | None = None,
    *,
    max_latency_ms: float | str | None = None,
    runtime: str | None = None,
    remove: Collection[str] | None = None,
    importance: str | Callable[..., object] = "error",
    exclude: Sequence[str] | None = None,
    width_multiple: int | None = None,
    max_examples: int = 1024,
    check_inputs: bool = True,
) -> Net:
    """Return a network of the same class with fewer channels, heads and blocks, refitted to the original's outputs.

    A budget is a number, or text such as "300k" or "50%", and MACs are per example. The default is half the MACs.
    `max_latency_ms` is for one example in the `runtime`, by default `onnx`. `importance` is as in `prune.py channels`,
    or such a function.
    `exclude` has names or shell patterns of layers that keep their outputs. The result's `output_change` is the root
    mean square of the outputs' change on held-out examples, as a share of their standard deviation.
    """
    require_known(names_as_list(remove), pruning.PARTS, "cannot remove")
    require_known(names_as_list(runtime), RUNTIMES, "there is no runtime")
    macs, params = (None if size is None else values.budget(str(size)) for size in (max_macs, max_params))
    latency = None if max_latency_ms is None else values.duration(str(max_latency_ms))
    limits = BudgetSpec(macs, params, latency) or BudgetSpec(max_macs="50%")
    rank = pruning.importance_function(importance)
    model, sample = model_and_examples(net, batches, max_examples, check_inputs)
    examples = pruning.Examples(*pruning.hold_out_examples(sample))

    spec = pruning.PartSpec(names_as_list(exclude), names_as_list(remove), width_multiple, 0.0, latency, runtime)
    parts = pruning.Parts.find(model, spec, rank)
    budget = Budget.of(limits, parts.cost(parts.largest()))
    budget.require(parts.cost(parts.smallest()))
    parts = parts.ranked(model, examples, rank)
    if latency:
        budget = budget.timed(limits, parts, Stopwatch(model, TimingSpec(latency_runtime=runtime)))
    return _network_with_output_change(parts.apply(parts.choose(budget), examples), model, examples.held_out, net)


@isolated_torch_state()
def sparsify(
    net: Net,
    batches: Iterable[object],
    sparsity: float = 0.7,
    *,
    pattern: str = "weight",
    exclude: Sequence[str] | None = None,
    max_examples: int = 1024,
    check_inputs: bool = True,
) -> Net:
    """Return a network in which this share of the weights is zero, and the rest is refitted to the original's outputs.

    `pattern` is as in `prune.py oneshot`. An N:M pattern such as "2:4" fixes the sparsity itself. The zeros hold in
    any training loop, and the result has an `output_change`, as that of `prune_channels` has.
    """
    if not 0 <= sparsity < 1:
        raise UserError(f"sparsity is the share of the weights to remove, from 0 to below 1, not {sparsity}")
    spec = pruning.SparsitySpec(names_as_list(exclude), pattern=values.pattern(pattern))
    model, examples = model_and_examples(net, batches, max_examples, check_inputs)
    calibration, held_out = pruning.hold_out_examples(examples)
    names, target = pruning.sparsity_target(model, spec, sparsity)
    return _network_with_output_change(
        pruning.prune_oneshot(model, names, target, calibration, held_out), model, held_out, net
    )


def distiller(
    examples: Sequence[object], epochs: int, lr: float | None = None, batch_size: int = BATCH_SIZE
) -> Distiller:
    """Say how any module learns from its original."""
    if min(epochs, batch_size) < 1 or (lr is not None and not lr > 0):
        raise UserError("epochs, batch_size and lr must be above 0")
    batches = ExampleBatches(examples, BatchSpec(batch_size=batch_size))
    make_optimizer = partial(WhitenedAdam, lr=lr or LR, batches=leading(examples, WHITENING_EXAMPLES))
    schedule = build_schedule(ScheduleSpec(epochs, warmup_epochs=0.05 * epochs), len(batches))
    loop = LoopSpec(epochs=epochs, freeze_batchnorm=True)
    return Distiller(TrainingSetup(batches, Unlabelled(), make_optimizer, schedule, loop), DISTILLATION)


@isolated_torch_state()
def distill(
    small: Net,
    net: nn.Module,
    batches: Iterable[object],
    epochs: int = 5,
    *,
    lr: float | None = None,
    batch_size: int = BATCH_SIZE,
    max_examples: int = 100_000,
    check_inputs: bool = True,
) -> Net:
    """Return a copy of `small` that has learnt to give the outputs of `net`. It needs no labels.

    Each epoch competes with `small` itself on held-out examples. The result has an `output_change`.
    """
    teacher, examples = model_and_examples(net, batches, max_examples, check_inputs)
    student = as_second_model(teacher, small)
    for model in (teacher, student):
        to_device(model, model.mean.device)  # for its faster memory format
    training, held_out = pruning.hold_out_examples(examples)
    comparator = OutputComparator(teacher, sum(map(batch_length, held_out)), lambda: held_out)
    distilled = distiller(training, epochs, lr, batch_size)(student, comparator, comparator.examples, None)
    set_layout(distilled, channels_last=False)
    return _network_with_output_change(distilled, teacher, held_out, small)
