"""Prune a trained network's weights with no retraining, by refitting each layer to a few training images.

    python prune.py oneshot --init runs/train_cifar/latest --sparsity 0.7
    python prune.py oneshot --init runs/train_cifar/latest --pattern 2:4

--epochs above 0 fine-tunes the result under its masks.
"""

import time

from torch import nn

from lib import cli, distributed, pruning
from lib.cli import values
from lib.data import BatchSpec
from lib.models import Model
from lib.profiling import BenchSpec, benchmark
from lib.runs import Result, cached_model
from lib.schedulers import ScheduleSpec, build_schedule
from lib.shipping import Shipper, ShippingSpec, ship_pruned
from lib.tasks import TASKS, PretrainSpec, StartSpec, pretrain, read_start
from lib.training import (
    LoopSpec,
    OptimizerSpec,
    build_optimizer,
    train,
)
from lib.utils import UserError, format_list


def flags() -> cli.Parser:
    """Declare this script's own flags, and add the shared groups."""
    parser = cli.Parser(__file__, __doc__)
    add = cli.flag_adder(parser.add_argument_group("refitting"))
    add("--calibration-images", values.positive_int, None, "training images to refit on (default: up to 1024)")
    add("--recompute-batchnorm", bool, False, "recompute the BatchNorm statistics, and not only correct their means")
    add("--sparsity", values.fraction, 0.7, "share of the weights to remove", action=values.Target)
    parser.add_flags(pruning.SparsitySpec)
    cli.add_pruning_flags(parser, TASKS)
    parser.set_defaults(epochs=0)
    return parser


@cli.repeatable
def main(args: cli.Args) -> Result:
    """Prune and refit each layer, then fine-tune if --epochs is above 0."""
    device = distributed.start(args.device)
    start = read_start(args.fill(StartSpec), TASKS)
    args.set_defaults(**start.defaults)  # such as the split that its weights were trained on
    args.set_defaults(val_fraction=0.1 if args.epochs else 0.0)  # on which the refit competes with the epochs
    task = args.once("task", lambda: start.task(args.fill(start.task.Spec), start, device))
    original, batches = task.starting_model(), task.batches(args.fill(BatchSpec))
    chosen = args.chosen("optimizer", "lr")
    args.set_defaults(**task.optimizer_defaults(original, batches, args.epochs, chosen, 0.01, keeps_statistics=True))
    args.set_defaults(calibration_images=task.calibration_count(original))
    # Any function from a batch's logits and labels to its mean loss will do. Other tasks bring their own.
    criterion = task.criterion(original) or nn.CrossEntropyLoss(label_smoothing=args.label_smoothing)
    objective = task.objective(criterion)  # with --mixup, --l1 and --teacher
    schedule = build_schedule(args.fill(ScheduleSpec), len(batches))
    loop, pretraining = args.fill(LoopSpec, keep_start=task.has_held_out), args.fill(PretrainSpec)
    sparsity_spec = args.fill(pruning.SparsitySpec)
    names, target = pruning.sparsity_target(original, sparsity_spec, args.sparsity, not args.is_changed("sparsity"))
    others = [name for name in names if original.net.get_parameter(name).ndim < 2]
    if others:
        raise UserError(f"oneshot prunes convolution and linear weights, not {format_list(others)}; leave those out")

    run = cli.open_run(args, task.data, makes_model=bool(loop.trains or start.weights or pretraining.epochs(start)))
    refit = pruning.REFIT_PASSES * args.calibration_images
    original = pretrain(pretraining, task, original, objective, batches, run, refit=refit)

    def prune() -> tuple[Model, Result]:
        began, examples = time.perf_counter(), task.examples(args.calibration_images, args.seed)
        pruned = pruning.prune_oneshot(
            original, names, target, examples.calibration, examples.held_out, args.recompute_batchnorm
        )
        metrics = {"prune_seconds": time.perf_counter() - began} | task.measure("start", original)
        return pruned, metrics | (task.measure("pruned", pruned) if args.epochs else {})

    model, metrics = cached_model(run, prune, original)  # a resume reads pruned.pt instead

    method = pruning.Masking()
    method.attach(model)
    optimizer = build_optimizer(model, args.fill(OptimizerSpec))
    if args.bench:
        return run.finish(benchmark(args.fill(BenchSpec), model, objective, batches, optimizer, schedule, loop, method))
    best = train(model, objective, batches, optimizer, schedule, loop, run, evaluate=task.validate, method=method)
    result, shipper = task.test(best, run.folder) | metrics, Shipper(task, original, args.fill(ShippingSpec))
    return run.finish(ship_pruned(shipper, best.model, result, run))


if __name__ == "__main__":
    cli.launch(flags(), main)
