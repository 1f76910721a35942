"""Train a network that is sparse from its first step, while its masks move.

    python prune.py sparse --method rigl --sparsity 0.9
    python prune.py sparse --method set --growth gradient --redistribution count     # rules combine freely
    python prune.py sparse --method static --masks-from runs/prune/latest

A rule that is not given is that of --method; docs/sparse.md lists them.
"""

import copy
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from lib import cli, distributed, pruning
from lib.checkpoint import save_model
from lib.cli import values
from lib.data import BatchSpec
from lib.layers import Masks, apply_masks, drop_masks, masks_of
from lib.models import Model, WideResNet, read_weights
from lib.profiling import BenchSpec, benchmark
from lib.runs import Result
from lib.schedulers import ScheduleSpec, build_schedule
from lib.shipping import Shipper, ShippingSpec, ship_pruned
from lib.tasks import ClassifierTask, PretrainSpec, StartSpec, Task, pretrain, read_start
from lib.training import (
    LoopSpec,
    Method,
    OptimizerSpec,
    build_optimizer,
    train,
)
from lib.utils import UserError, find_recipe, format_list, generator, log

RULES = ("prune", "growth", "redistribution", "prune_rate", "rate_decay", "update_every", "reset_momentum")
RULES_OF_DSR = ("threshold", "prune_count")


def flags() -> cli.Parser:
    """Declare this script's own flags, and add the shared groups."""
    parser = cli.Parser(__file__, __doc__)
    add = cli.flag_adder(parser.add_argument_group("sparse training"))
    methods = ("static", *pruning.SPARSE_METHODS, "deepr", "tied")
    add("--method", methods, "momentum", "how the masks move; static never moves them, and tied is a dense control")
    add(
        "--start-masks",
        ("random", "zeros"),
        "random",
        "start from random masks, or from the zeros of --init",
        needs="no --masks-from",
    )
    add("--masks-from", values.path, None, "start from this model's masks, or from its zeros if it has none")
    add("--rescale", bool, True, "divide fresh weights under random masks by the root of their layer's density")
    add("--prune", tuple(pruning.PRUNE), None, "rule that chooses the weights to remove in an update")
    add("--growth", tuple(pruning.GROW), None, "rule that chooses the weights to add in an update")
    add("--redistribution", tuple(pruning.REDISTRIBUTE), None, "rule that shares the new weights among the layers")
    add("--prune-rate", values.fraction, None, "share of the active weights that the first update moves")
    add("--rate-decay", ("cosine", "linear", "none"), None, "how --prune-rate falls in training (default: cosine)")
    add("--update-every", values.positive_int, None, "steps between updates (default: an epoch; rigl and dsr: 100)")
    add("--stop-fraction", values.share, None, "share of training after which the masks stop moving")
    add("--reset-momentum", bool, None, "clear the optimiser's state for newly added weights")
    add("--threshold", values.positive, None, "DSR's first pruning threshold (default: 0.001)")
    add("--prune-count", values.positive_int, None, "weights that DSR aims to move (default: 2% of the active ones)")
    add(
        "--deepr-eta",
        values.non_negative,
        0.01,
        "DeepR's eta: its gradient noise has variance 2 * eta * temperature",
        needs="--method deepr",
    )
    add(
        "--deepr-temperature",
        values.non_negative,
        1e-5,
        "temperature of DeepR's gradient noise",
        needs="--method deepr",
    )
    add("--schedule-file", values.source, None, "YAML file of learning rates, periods and temperatures by epoch")
    add("--estimate-speedup", bool, False, "estimate the speed-up that sparse kernels could give")
    add("--save-features", bool, False, "save and plot each channel's activity for each class")
    add("--sparsity", values.fraction, 0.9, "share of the weights to remove", action=values.Target)
    parser.add_flags(pruning.SparsitySpec)
    cli.add_pruning_flags(parser)
    parser.add_condition(*RULES, needs=f"--method {'|'.join(pruning.SPARSE_METHODS)}")
    parser.add_condition(*RULES_OF_DSR, needs="--prune threshold or --method dsr and no --prune")
    parser.add_condition("ratios", "allocation", "min_density", needs="--start-masks random and no --masks-from")
    parser.add_condition("pattern", needs="no --method deepr")
    parser.set_defaults(allocation="erk", pretrain_epochs=0)
    return parser


def first_masks(args: cli.Args, model: Model) -> tuple[Masks, pruning.SparsityTarget]:
    """Return the masks that training starts with, random or given, and the target that they meet."""
    net, spec = model.net, args.fill(pruning.SparsitySpec)
    if args.method == "dsr" and isinstance(net, WideResNet):
        log("under dsr, a WideResNet's stem, shortcuts and classifier stay dense")
        spec = replace(spec, exclude=[*(args.exclude or ()), "conv1", "*.shortcut", "fc"])
    if not args.masks_from and args.start_masks == "random":
        names, target = pruning.sparsity_target(model, spec, args.sparsity, not args.is_changed("sparsity"))
        if target.allocation == "global":  # of random scores, that is a uniform density
            target = replace(target, allocation="uniform")
        shapes = {name: net.get_parameter(name).shape for name in names}
        noise = {name: torch.rand(shapes[name], generator=generator(args.seed, "mask", name)) for name in names}
        return pruning.choose_masks(noise, target, masks_of(net)), target

    names, target = pruning.sparsity_target(model, replace(spec, linear_sparsity=None, ratios=None), None)
    tensors, masks = net.state_dict(), masks_of(net)
    if args.masks_from:
        source = read_weights(args.masks_from)
        tensors, masks = source.tensors, source.masks
        missing = [n for n in names if n not in tensors or tensors[n].shape != net.get_parameter(n).shape]
        if missing:
            raise UserError(f"{args.masks_from} has no tensors like {format_list(missing)}; check --model")
    masks = {name: masks[name] if name in masks else tensors[name] != 0 for name in names}
    sparsity = 1 - sum(int(mask.sum()) for mask in masks.values()) / sum(mask.numel() for mask in masks.values())
    if not sparsity:
        raise UserError(f"{args.masks_from or 'the starting model'} has no zeros to take masks from; give a pruned one")
    if any(not torch.equal(target.pattern.whole_units(mask), mask) for mask in masks.values()):
        raise UserError(f"the given masks do not have --pattern {args.pattern}; leave it out")
    log(f"the given masks have sparsity {sparsity:.4f}, which takes the place of --sparsity")
    return masks, replace(target, linear_sparsity=args.linear_sparsity)


def build_method(
    args: cli.Args, masks: Masks, target: pruning.SparsityTarget, file: pruning.ScheduleFile, per_epoch: int
) -> Method:
    """Return the method that moves the masks. `per_epoch` is the number of steps in an epoch."""
    if args.method == "tied":
        return pruning.TiedWeights({name: int(mask.sum()) for name, mask in masks.items()}, args.seed)
    given = args.only(*RULES, *RULES_OF_DSR, "stop_fraction")
    rules = replace(pruning.SPARSE_METHODS.get(args.method, pruning.RewiringRules()), **given)
    stop = max(1, round(rules.stop_fraction * (args.epochs * per_epoch)))
    if args.method == "static":
        return pruning.SparseTraining(masks, stop)
    if args.method == "deepr":
        temperature = file.of_step("DeepR_temperature_schedule", per_epoch, args.deepr_temperature)
        return pruning.DeepR(masks, args.deepr_eta, temperature, stop, args.seed)
    by_momentum = rules.redistribution == "momentum" or rules.growth in ("momentum", "neuron", "global")
    if by_momentum and not args.momentum and args.optimizer in ("sgd", "rmsprop"):
        raise UserError("these rules need the optimiser's momentum; give --momentum above 0")
    every = rules.update_every or per_epoch
    if args.epochs and every >= stop and not args.update_every:
        every = max(1, stop // 4)
        log(f"training is short, so the masks move every {every} step(s)")
    period = file.of_step("rewire_period_schedule", per_epoch, every)
    if args.epochs and min(map(period, range(0, stop, per_epoch))) >= stop and not args.resumed:
        raise UserError(f"the masks would never move, since they stop at step {stop}; lower --update-every")
    return pruning.Rewiring(masks, target, rules, period, stop, args.seed)


def study_activations(args: cli.Args, model: Model, task: Task, folder: Path) -> Result:
    """Run the two studies of Dettmers and Zettlemoyer (2019), where the flags ask for them."""
    assert isinstance(task, ClassifierTask)
    if args.save_features:
        activity = pruning.class_activity(model, task.data.test, args.eval_batch_size)
        distributed.on_main(lambda: pruning.write_features(activity, folder))
    if not args.estimate_speedup:
        return {}
    images = task.data.calibration(args.eval_batch_size, args.eval_batch_size)[0]
    gains = distributed.on_main(lambda: pruning.estimate_speedup(model, images, folder))
    log("estimated, not measured, speed-up: {:.2f}x ideal, {:.2f}x by whole channels".format(*gains.values()))
    return gains


@cli.repeatable
def main(args: cli.Args) -> Result:
    """Draw the first masks, and train while the method moves them."""
    device = distributed.start(args.device)
    start = read_start(args.fill(StartSpec))
    args.set_defaults(**start.defaults)  # such as the split that its weights were trained on
    task = args.once("task", lambda: start.task(args.fill(start.task.Spec), start, device))
    model, batches = task.starting_model(needs_accuracy=False), task.batches(args.fill(BatchSpec))
    if args.schedule_file:  # whose rates are SGD's
        args.set_defaults(optimizer="sgd")
    pretraining, chosen = args.fill(PretrainSpec), args.chosen("optimizer", "lr")
    is_trained = bool(pretraining.epochs(start)) or start.is_trained(model)
    args.set_defaults(
        **task.optimizer_defaults(model, batches, args.epochs, chosen, 0.01 if is_trained else 0.05, is_trained)
    )
    criterion = nn.CrossEntropyLoss(label_smoothing=args.label_smoothing)  # or any function of (logits, labels)
    objective = task.objective(criterion)  # with --mixup, --l1 and --teacher
    schedule = build_schedule(args.fill(ScheduleSpec), len(batches))
    loop = args.fill(LoopSpec)
    file = pruning.read_schedule_file(find_recipe(args.schedule_file)) if args.schedule_file else pruning.ScheduleFile()
    if "lr_schedule" in file.changes:
        if args.is_changed("schedule") or args.is_changed("warmup_epochs"):
            raise UserError("leave out --schedule and --warmup-epochs: the schedule file gives the rates")
        shares = {epoch: lr / args.lr for epoch, lr in file.changes["lr_schedule"].items()}
        schedule = pruning.ScheduleFile({"shares": shares}).of_step("shares", len(batches), 1.0)
    masks, target = first_masks(args, model)
    method = build_method(args, masks, target, file, len(batches))

    run = cli.open_run(args, task.data, makes_model=loop.trains or is_trained)
    model = pretrain(pretraining, task, model, objective, batches, run)
    shipper = Shipper(task, copy.deepcopy(model), args.fill(ShippingSpec))
    metrics = task.measure("start", model) if is_trained else {}

    def save_as(name: str) -> None:
        distributed.on_main(lambda: save_model(method.finalise(copy.deepcopy(model)), run.folder / name))

    if isinstance(method, pruning.SparseTraining):
        apply_masks(model.net, masks)
        if args.rescale and not (start.weights or args.masks_from or args.pretrain_epochs):
            pruning.restore_variance(model.net, masks)
        method.at_stop = partial(save_as, "stop.pt")
        if not args.bench:
            save_as("start.pt")
    else:
        drop_masks(model.net)
    method.attach(model)
    optimizer = build_optimizer(model, args.fill(OptimizerSpec))
    if args.bench:
        return run.finish(benchmark(args.fill(BenchSpec), model, objective, batches, optimizer, schedule, loop, method))
    best = train(model, objective, batches, optimizer, schedule, loop, run, evaluate=task.validate, method=method)

    result = task.test(best, run.folder) | metrics | study_activations(args, best.model, task, run.folder)
    if isinstance(method, pruning.TiedWeights):
        result["tied_values"] = sum(method.counts.values())
    return run.finish(ship_pruned(shipper, best.model, result, run))


if __name__ == "__main__":
    cli.launch(flags(), main)
