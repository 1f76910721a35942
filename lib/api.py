"""netcarve as a library: prune, profile, export, save and load any nn.Module, with no labels, flags or run folder.

`batches` is a list or a DataLoader of the network's inputs: tensors, tuples of arguments, or dicts of keyword
arguments. No call changes the network that it is given, or depends on the caller's autograd, autocast and precision
settings.
"""

import copy
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

import pandas as pd
import torch
from torch import Tensor, nn

from . import distributed, pruning
from .checkpoint import save_model
from .data import narrowed_loader, sample_examples
from .export import FILES, RUNTIMES, ExportSpec, any_int8, export_model
from .layers import carried_edits, carry_edits, fold_weights, hold_zeros, input_spread, release_zeros
from .models import AnyModule, Card, Model, refuse_random_outputs, restore
from .profiling import Budget, BudgetSpec, Stopwatch, TimingSpec, profile_layers
from .utils import (
    UserError,
    batch_length,
    first_line,
    log,
    model_file,
    read_checkpoint,
    seed_torch,
    suggest_or_list,
    tensors_in,
    true_float32,
    values,
    warn,
)

__all__ = ["export", "load", "profile", "prune_channels", "save", "sparsify"]

Net = TypeVar("Net", bound=nn.Module)
# Of real inputs over those of training. A missing normalisation gives about 1/4, and pixels from 0 to 255 over 50.
USUAL_SPREAD = 2.5


def _copy(net: Net) -> Net:
    """deepcopy refuses a weight that autograd has computed, such as the one that the older weight_norm keeps."""
    kept = (value for module in net.modules() for value in vars(module).values())
    return copy.deepcopy(net, {id(x): x.detach().clone() for x in kept if isinstance(x, Tensor) and not x.is_leaf})


@contextmanager
def _apart_from_the_caller() -> Iterator[None]:
    """Set netcarve's own modes and random state, and give the caller's back afterwards."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda" if gpus else "cpu", enabled=False),
        torch.random.fork_rng(devices=gpus),
        true_float32(),
        distributed.alone(),
    ):
        seed_torch(torch.device("cuda" if gpus else "cpu"), "library")
        yield


def _thaw(net: nn.Module) -> None:
    """Let a network be pruned that is mostly frozen, for inference or as a backbone. Constants stay frozen.

    Training leaves no layer with only round weights, so those were set by hand, as YOLO's box decoder's are.
    """
    frozen = sum(parameter.numel() for parameter in net.parameters() if not parameter.requires_grad)
    if 2 * frozen < sum(parameter.numel() for parameter in net.parameters()):
        return
    for module in net.modules():
        own = [parameter for parameter in module.parameters(recurse=False) if parameter.is_floating_point()]
        if not any(weight.ndim > 1 and weight.any() and not (256 * weight).frac().any() for weight in own):
            for parameter in own:
                parameter.requires_grad_(True)


def _as_model(net: nn.Module, inputs: Any) -> AnyModule:
    """A copy of the network as a Model in eval mode. `inputs` are a batch of its own."""
    model = AnyModule(_copy(net), inputs).eval()
    release_zeros(model.net)
    if fold_weights(model.net):
        model.record(folded_weights=True)
    _thaw(model.net)
    try:
        with torch.no_grad():
            model.check_output(model(model.example(2)))
    except RuntimeError as error:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors_in(model.first_batch))
        advice = "give batches as its forward takes them, with any labels last"
        raise UserError(f"the network fails on a batch of {shapes} ({first_line(error)}); {advice}") from error
    refuse_random_outputs(model)
    return model


def _prepare(net: nn.Module, batches: Iterable[Any], max_examples: int) -> tuple[AnyModule, list[Any]]:
    """The network `_as_model`, and a sample of all the examples, in random order."""
    source = [batches] if isinstance(batches, Tensor | Mapping) else narrowed_loader(batches, max_examples)
    stream = iter(source)
    first = next(stream, None)
    if first is None:
        raise UserError("`batches` is empty; give at least one batch of the network's inputs")
    model = _as_model(net, first)
    own_batches = map(model.batch_of, itertools.chain([first], stream))
    examples = sample_examples(own_batches, max_examples, is_stream=not isinstance(source, Sized))
    if not 1 / USUAL_SPREAD < (spread := input_spread(model, examples[0])) < USUAL_SPREAD:
        advice = "if they are not normalised as in training, the result will be poor"
        warn(f"by its first BatchNorm, the inputs vary {spread:.2g} times as much as the network is used to; {advice}")
    return model, examples


def _patterns(exclude: Sequence[str] | None) -> Sequence[str] | None:
    return [exclude] if isinstance(exclude, str) else exclude


def _result(pruned: Model, model: Model, held_out: Sequence[Any], original: Net) -> Net:
    """The pruned model's network, in the original's modes and as frozen as that. It says how far its outputs moved."""
    change = math.sqrt(pruning.output_changes([pruned], model, held_out)[0])
    examples = sum(map(batch_length, held_out))
    log(f"on {examples} held-out examples, the outputs move by {change:.1%} of their standard deviation")
    net = pruned.net
    modes = {name: module.training for name, module in original.named_modules()}
    for name, module in net.named_modules():
        module.training = modes.get(name, original.training)
    frozen = {name for name, parameter in original.named_parameters() if not parameter.requires_grad}
    for name, parameter in net.named_parameters():
        parameter.requires_grad_(name not in frozen)
    carry_edits(net, pruned.card.edits)
    hold_zeros(net)
    vars(net)["output_change"] = change
    return cast(Net, net)


@_apart_from_the_caller()
def prune_channels(
    net: Net,
    batches: Iterable[Any],
    max_macs: int | str | None = None,
    max_params: int | str | None = None,
    *,
    max_latency_ms: float | str | None = None,
    runtime: str = "pytorch",
    remove: Collection[str] | None = None,
    importance: str | Callable[..., Any] = "error",
    exclude: Sequence[str] | None = None,
    width_multiple: int | None = None,
    max_examples: int = 1024,
) -> Net:
    """Return a network of the same class with fewer channels, heads and blocks, refitted to the original's outputs.

    A budget is a number, or text such as "300k" or "50%", and MACs are per example. The default is half the MACs.
    `max_latency_ms` is for one example in the `runtime`. `importance` is as in `prune.py channels`, or such a function.
    `exclude` has names or shell patterns of layers that keep their outputs. The result's `output_change` is the root
    mean square of the outputs' change on held-out examples, as a share of their standard deviation.
    """
    kinds = [remove] if isinstance(remove, str) else remove and list(remove)
    if unknown := [kind for kind in kinds or () if kind not in pruning.PARTS]:
        raise UserError(f"cannot remove {unknown[0]!r}{suggest_or_list(unknown[0], pruning.PARTS)}")
    if runtime not in RUNTIMES:
        raise UserError(f"there is no runtime {runtime!r}{suggest_or_list(runtime, RUNTIMES)}")
    macs, params = (None if size is None else values.budget(str(size)) for size in (max_macs, max_params))
    latency = None if max_latency_ms is None else values.duration(str(max_latency_ms))
    limits = BudgetSpec(macs, params, latency) or BudgetSpec(max_macs="50%")
    rank = pruning.importance_function(importance)
    model, sample = _prepare(net, batches, max_examples)
    examples = pruning.Examples(*pruning.hold_out_examples(sample))

    spec = pruning.PartSpec(_patterns(exclude), list(kinds or ()), width_multiple, 0.0, latency, runtime)
    parts = pruning.Parts.find(model, spec, rank)
    budget = Budget.of(limits, parts.cost(parts.largest()))
    budget.require(parts.cost(parts.smallest()))
    parts = parts.ranked(model, examples, rank)
    if latency:
        budget = budget.timed(limits, parts, Stopwatch(model, TimingSpec(latency_runtime=runtime)))
    return _result(parts.apply(parts.choose(budget), examples), model, examples.held_out, net)


@_apart_from_the_caller()
def sparsify(
    net: Net,
    batches: Iterable[Any],
    sparsity: float = 0.7,
    *,
    pattern: str = "weight",
    exclude: Sequence[str] | None = None,
    max_examples: int = 1024,
) -> Net:
    """Return a network in which this share of the weights is zero, and the rest is refitted to the original's outputs.

    `pattern` is as in `prune.py oneshot`. An N:M pattern such as "2:4" fixes the sparsity itself. The zeros hold in
    any training loop, and the result has an `output_change`, as that of `prune_channels` has.
    """
    if not 0 <= sparsity < 1:
        raise UserError(f"sparsity is the share of the weights to remove, from 0 to below 1, not {sparsity}")
    spec = pruning.SparsitySpec(_patterns(exclude), pattern=values.pattern(pattern))
    model, examples = _prepare(net, batches, max_examples)
    calibration, held_out = pruning.hold_out_examples(examples)
    names, target = pruning.sparsity_target(model, spec, sparsity)
    return _result(pruning.prune_oneshot(model, names, target, calibration, held_out), model, held_out, net)


@_apart_from_the_caller()
def profile(net: nn.Module, batch: Any) -> pd.DataFrame:
    """Return a row for each layer: its parameters, its MACs per example, and its time and memory for the batch."""
    model = _as_model(net, batch)
    return pd.DataFrame(profile_layers(model, [model.first_batch] * 3).rows)


@_apart_from_the_caller()
def export(
    net: nn.Module,
    batches: Iterable[Any],
    folder: str | Path,
    formats: Collection[str] = ("onnx",),
    *,
    max_examples: int = 640,
    max_drop: float = 1.0,
) -> dict[str, Path]:
    """Write the network in formats of `lib.export.FILES`, and return the files. Each is run and checked first.

    int8 keeps layers in floats until its squared error on held-out examples is at most `max_drop` percent of the
    outputs' variance.
    """
    formats = [formats] if isinstance(formats, str) else formats
    if unknown := [kind for kind in formats if kind not in FILES]:
        raise UserError(f"there is no format {unknown[0]!r}{suggest_or_list(unknown[0], FILES)}")
    model, examples = _prepare(net, batches, max_examples if any_int8(formats) else 3)
    Path(folder).mkdir(parents=True, exist_ok=True)
    exports = export_model(model, formats, Path(folder), examples, examples, ExportSpec(max_drop=max_drop))
    return {file.kind: file.path for file in exports}


def save(net: nn.Module, path: str | Path) -> None:
    """Write the network's weights, masks and changes of structure. The file holds no code."""
    model = Model(net, Card(type(net).__name__, [], 0, [0.0], [1.0], edits=carried_edits(net)))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    save_model(model, path)


@_apart_from_the_caller()
def load(path: str | Path, net: Net) -> Net:
    """Return the network of a model file, in eval mode. `net` is a fresh instance of it, as it was before pruning."""
    model = restore(read_checkpoint(model_file(path), "model"), _copy(net))
    if model.card.classes:
        log(f"this network takes images normalised by {model.card.mean} and {model.card.std}; load_model adds that")
    carry_edits(model.net, model.card.edits)
    hold_zeros(model.net)
    return model.net
