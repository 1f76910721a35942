"""The steps that prune.py's commands share: the sparsity target, pre-training, and timing."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from .. import distributed, pruning
from ..classification import fit_linear_probe
from ..layers import masks_of
from ..models import Model, ModelSpec, loads_own_weights
from ..profiling import Stopwatch
from ..runs import Run, cached_model, cached_rankings
from ..schedulers import ScheduleSpec, build_schedule
from ..training import Evaluator, Objective, OptimizerSpec, TrainingSetup, build_optimizer, suitable_optimizer
from ..utils import UserError, format_list, log, warn
from .args import Args
from .pruning_flags import pretrain_epochs_of
from .recipes import find_recipe
from .specs import loop_spec

MORE_TENSORS = ("prune_biases", "prune_batchnorm", "prune_shortcuts", "only_batchnorm")


def sparsity_target(
    args: Args, model: Model, sparsity: float | None, allocation: str | None = None
) -> tuple[list[str], pruning.SparsityTarget]:
    """Return the names of the tensors to prune, and the target that the flags of `add_target_flags` set for them.

    With no `sparsity`, only the names matter. `allocation` is the default of --allocation.
    """
    pattern, ratios = pruning.Pattern(args.pattern), None
    if pattern.n_of_m:
        reason = f"{pattern.name} fixes every layer's sparsity"
        args.refuse(reason, "linear_sparsity", "ratios", "min_density", "allocation")
        fixed = 1 - pattern.n_of_m[0] / pattern.n_of_m[1]
        if args.changed & {"sparsity", "compression"} and sparsity is not None and abs(sparsity - fixed) > 1e-3:
            raise UserError(f"--pattern {pattern.name} has sparsity {fixed:.4g}; leave out the other sparsity")
    selection = pruning.Selection(args.exclude, args.dense_classifier, **args.only(*MORE_TENSORS))
    if args.ratios:
        args.refuse("--ratios gives each layer's sparsity", "sparsity", "compression", "linear_sparsity", "allocation")
        ratios = pruning.read_ratios(find_recipe(args.ratios), model.net, model.card.name)
        selection = replace(selection, prune_biases=True, prune_batchnorm=True, prune_shortcuts=True)
    elif pattern.name == "filter" and not args.dense_classifier:
        log("the last layer stays dense, since its filters are the classes")
        selection = replace(selection, dense_classifier=True)
    allocation = args.allocation or allocation or ("global" if pattern.name == "weight" else "uniform")
    sparsity = 1.0 if sparsity is None else sparsity  # which no model has passed already
    target = pruning.SparsityTarget(sparsity, allocation, pattern, args.linear_sparsity, ratios, args.min_density)
    tensors = pruning.select_tensors(model.net, selection, model)
    if unselected := [name for name in ratios or () if name not in tensors]:
        log(f"{args.ratios} names {format_list(unselected)}, which this run does not prune")
    return list(pruning.prunable_tensors(tensors, target, masks_of(model.net))), target


def _train_dense(args: Args, model: Any, objective: Objective, batches: Any, evaluator: Evaluator, run: Run) -> Any:
    epochs, is_trained = pretrain_epochs_of(args), bool(args.init or args.pretrained)
    is_trained = is_trained or loads_own_weights(ModelSpec(args.model, seed=args.seed), model)
    spec = OptimizerSpec(lr=args.pretrain_lr or 0.05)
    if is_trained and not args.pretrain_lr:
        spec = suitable_optimizer(model, len(batches.data.train), epochs * len(batches), is_trained, 0.01)
    make_optimizer = partial(build_optimizer, spec=replace(spec, nesterov=True, weight_decay=5e-4))
    schedule = build_schedule(ScheduleSpec(epochs, warmup_epochs=0.5), len(batches))
    dense = TrainingSetup(batches, objective, make_optimizer, schedule, loop_spec(args), evaluator.validate)
    log(f"pre-training for {epochs} epoch(s)")
    keep_start = is_trained and bool(batches.data.val)
    may_freeze = args.freeze_batchnorm is not False and not vars(args).get("arch") and args.run_format > 2
    freeze_batchnorm = may_freeze and spec.optimizer == "lamb"
    dense = dense.with_loop(epochs=epochs, keep_start=keep_start, freeze_batchnorm=freeze_batchnorm)
    return dense.stage(model, pruning.Masking(), run).model


def starts_trained(args: Args, model: Model) -> bool:
    """Return whether pruning starts from trained weights: given, pre-trained, or loaded by a user's function."""
    if args.init or args.pretrained or pretrain_epochs_of(args):
        return True
    return loads_own_weights(ModelSpec(args.model, seed=args.seed), model)


def pretrain(args: Args, model: Any, objective: Objective, batches: Any, evaluator: Evaluator, run: Run) -> Any:
    """Return the trained model that pruning starts from, and have the evaluator `compare_with` it.

    A new head is fitted first, since a random one is no guide to pruning and cannot teach. --pretrain-epochs of dense
    training follow. The result is kept in the subfolder `pretrain`. A sweep makes it once for all its targets.
    """
    model = _pretrained(args, model, objective, batches, evaluator, run)
    if args.init or args.pretrained or pretrain_epochs_of(args):
        evaluator.compare_with(model)
    return model


def _pretrained(args: Args, model: Any, objective: Objective, batches: Any, evaluator: Evaluator, run: Run) -> Any:
    needs_head = model.card.untrained_head and args.run_format > 1
    if not (needs_head or pretrain_epochs_of(args)):
        return model

    def train(inner: Run) -> Any:
        if pretrain_epochs_of(args):
            if needs_head:
                fit_linear_probe(model, batches.data, args.eval_batch_size)
            return _train_dense(args, model, objective, batches, evaluator, inner)

        def with_head() -> tuple[Model, dict[str, Any]]:
            fit_linear_probe(model, batches.data, args.eval_batch_size)
            return model, {}

        fitted, _ = cached_model(inner, with_head, model, args.sync_bn, "model.pt")
        inner.finish(evaluator.validate(fitted))
        return fitted

    if args.sweep_cache is None:
        return train(run.inner("pretrain"))
    return copy.deepcopy(args.once("pretrain", lambda: train(run.sibling("pretrain"))))


def rank_by_error(
    model: Model, groups: Sequence[pruning.ChannelGroup], calibration: Sequence[Tensor], run: Run
) -> list[pruning.Ranking]:
    """Rank the parts by the importance `error`, unless this run or one beside it has. All ranks get rank 0's."""

    def rank() -> list[dict[str, Any]]:
        rankings = pruning.IMPORTANCE["error"](pruning.ImportanceInputs(model.eval(), groups, calibration, None))
        return distributed.on_main(lambda: [*map(vars, rankings)])

    inputs = [group.name for group in groups], calibration
    return [pruning.Ranking(**fields) for fields in cached_rankings(run, model, inputs, rank)]


def stopwatch(args: Args, original: Model) -> Stopwatch:
    """Return a timer of models against the original, at --latency-batch-size in --latency-runtime."""
    is_launch_bound = original.mean.is_cuda and args.latency_runtime == "pytorch" and args.latency_batch_size == 1
    if is_launch_bound and vars(args).get("max_latency_ms"):
        advice = "give the --latency-batch-size or the --latency-runtime that you ship with"
        warn(f"at batch 1 a GPU's latency is mostly kernel launches, which fewer channels do not reduce; {advice}")
    return Stopwatch(original, args.latency_batch_size, args.latency_runtime)
