"""Prune by magnitude, a little at a time, during training (Zhu and Gupta 2017).

    python prune.py gradual --sparsity 0.9
    python prune.py gradual --init runs/train_cifar/latest --pattern 2:4 --start-epoch 0

With --epochs 0 it is plain magnitude pruning, all at once.
"""

import copy

from torch import nn

from lib import cli, distributed, pruning
from lib.cli import values
from lib.data import BatchSpec
from lib.profiling import BenchSpec, benchmark
from lib.runs import Result
from lib.schedulers import ScheduleSpec, build_schedule
from lib.shipping import Shipper, ShippingSpec, ship_pruned
from lib.tasks import TASKS, PretrainSpec, StartSpec, pretrain, read_start
from lib.training import (
    LoopSpec,
    OptimizerSpec,
    build_optimizer,
    train,
)
from lib.utils import UserError


def flags() -> cli.Parser:
    """Declare this script's own flags, and add the shared groups."""
    parser = cli.Parser(__file__, __doc__)
    add = cli.flag_adder(parser.add_argument_group("when to prune"))
    add("--prunings", values.positive_int, 20, "how many times to prune")
    add("--start-epoch", values.non_negative, None, "epochs before the first pruning (default: a tenth of --epochs)")
    add("--prune-every", values.positive, None, "epochs between prunings (default: they span 60% of what is left)")
    add("--ramp", values.RAMPS, "cubic", "how the sparsity rises from one pruning to the next")
    add("--sparsity", values.fraction, 0.9, "share of the weights to remove", action=values.Target)
    parser.add_flags(pruning.SparsitySpec)
    cli.add_pruning_flags(parser, TASKS)
    parser.set_defaults(pretrain_epochs=0)
    return parser


def pruning_steps(args: cli.Args, per_epoch: int) -> list[int]:
    """Return the steps before which the network is pruned."""
    start = args.epochs / 10 if args.start_epoch is None else args.start_epoch
    every = args.prune_every or 0.6 * max(0, args.epochs - start) / max(1, args.prunings - 1)
    steps = [round((start + every * index) * per_epoch) for index in range(args.prunings)]
    if steps[-1] > args.epochs * per_epoch:
        raise UserError(
            f"the last pruning would come after {steps[-1] / per_epoch:.3g} epochs, and training has {args.epochs}; "
            "lower --start-epoch, --prune-every or --prunings"
        )
    return steps


@cli.repeatable
def main(args: cli.Args) -> Result:
    """Train, and prune a little at each of the pruning steps."""
    device = distributed.start(args.device)
    start = read_start(args.fill(StartSpec), TASKS)
    args.set_defaults(**start.defaults)  # such as the split that its weights were trained on
    task = args.once("task", lambda: start.task(args.fill(start.task.Spec), start, device))
    model, batches = task.starting_model(), task.batches(args.fill(BatchSpec))
    pretraining, chosen = args.fill(PretrainSpec), args.chosen("optimizer", "lr")
    is_trained = bool(pretraining.epochs(start)) or start.is_trained(model)
    args.set_defaults(
        **task.optimizer_defaults(model, batches, args.epochs, chosen, 0.01 if is_trained else 0.05, is_trained)
    )
    # Any function from a batch's logits and labels to its mean loss will do. Other tasks bring their own.
    criterion = task.criterion(model) or nn.CrossEntropyLoss(label_smoothing=args.label_smoothing)
    objective = task.objective(criterion)  # with --mixup, --l1 and --teacher
    schedule = build_schedule(args.fill(ScheduleSpec), len(batches))
    loop = args.fill(LoopSpec)
    sparsity_spec = args.fill(pruning.SparsitySpec)
    names, target = pruning.sparsity_target(model, sparsity_spec, args.sparsity, not args.is_changed("sparsity"))
    method = pruning.GradualPruning(names, target, pruning_steps(args, len(batches)), args.ramp)

    run = cli.open_run(args, task.data, makes_model=loop.trains or is_trained)
    model = pretrain(pretraining, task, model, objective, batches, run)
    shipper = Shipper(task, copy.deepcopy(model), args.fill(ShippingSpec))
    metrics = task.measure("start", model) if is_trained else {}
    method.attach(model)
    optimizer = build_optimizer(model, args.fill(OptimizerSpec))
    if args.bench:
        return run.finish(benchmark(args.fill(BenchSpec), model, objective, batches, optimizer, schedule, loop, method))
    best = train(model, objective, batches, optimizer, schedule, loop, run, evaluate=task.validate, method=method)
    result = task.test(best, run.folder) | metrics
    return run.finish(ship_pruned(shipper, best.model, result, run))


if __name__ == "__main__":
    cli.launch(flags(), main)
