"""Prune before training, or find lottery tickets (Frankle and Carbin 2019).

python prune.py init --pruner synflow --compression 2
python prune.py init --pruner random snip grasp --sparsity 0.9 0.99 --control       # a sweep
python prune.py init --pruner magnitude --sparsity 0.95 --lottery-rounds 5 --rewind-epochs 1
"""

import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn

from lib import cli, distributed, pruning
from lib.cli import values
from lib.data import BatchSpec
from lib.layers import apply_masks, masks_of
from lib.models import Model, reinitialise
from lib.profiling import BenchSpec, benchmark
from lib.runs import Result, Run
from lib.schedulers import ScheduleSpec, build_schedule
from lib.shipping import Shipper, ShippingSpec, ship_pruned
from lib.tasks import ClassifierTask, PretrainSpec, StartSpec, Task, pretrain, read_start
from lib.training import (
    LoopSpec,
    OptimizerSpec,
    TrainingSetup,
    build_optimizer,
    last_epoch,
)
from lib.utils import UserError, log


def flags() -> cli.Parser:
    """Declare this script's own flags, and add the shared groups."""
    parser = cli.Parser(__file__, __doc__)
    add = cli.flag_adder(parser.add_argument_group("scores"))
    add("--pruner", values.model, ["snip"], f"the score: {', '.join(pruning.SCORES)} or FILE.py:FUNCTION", nargs="+")
    add("--sparsity", values.fraction, [0.9], "share of the weights to remove; several make a sweep", nargs="+")
    add("--compression", values.compression, None, "keep 10^-X of the weights; replaces --sparsity", nargs="+")
    add("--control", bool, False, "add an unpruned run to the sweep")
    add("--examples-per-class", values.positive_int, 10, "training images of each class that snip and grasp score on")
    add("--reinitialise", bool, False, "ablation: draw new random weights under the mask")
    add("--lottery-rounds", values.natural, 0, "train, prune and rewind N times before the last training")
    add("--rewind-epochs", values.non_negative, 0.0, "epoch that lottery rounds rewind to", needs="--lottery-rounds")
    parser.add_flags(pruning.Pruner, pruning.SparsitySpec)
    cli.add_pruning_flags(parser)
    parser.set_defaults(pretrain_epochs=0)
    return parser


class Target(NamedTuple):
    """What the flags mean for one model."""

    pruner: pruning.Pruner
    names: list[str]  # of the tensors to prune
    target: pruning.SparsityTarget


def sweep_points(args: cli.Args) -> dict[str, cli.SweepPoint]:
    """Return each pair of a pruner and a target, by the name of its subfolder in a sweep."""

    def point(name: str, pruner: str, flag: str, value: float) -> cli.SweepPoint:
        point_flags = {"pruner": [pruner], "control": False, "compression": None, flag: [value]}
        return cli.SweepPoint(point_flags, {"pruner": name})

    if args.compression and args.is_changed("sparsity"):
        raise UserError("leave out --sparsity: --compression says the same")
    flag = "compression" if args.compression else "sparsity"
    points = {"unpruned-sparsity-0": point("unpruned", "magnitude", "sparsity", 0.0)} if args.control else {}
    names = {pruner: Path(pruner).name.rpartition(":")[2] for pruner in args.pruner}
    if len({*names.values(), "unpruned"}) <= len(names):
        raise UserError("two of the pruners have the same name; rename one of the functions")
    for pruner, name in names.items():
        if args.ratios or ":" in args.pattern:  # these fix the sparsity
            points[f"{name}-pruned"] = point(name, pruner, flag, vars(args)[flag][0])
            continue
        points |= {f"{name}-{flag}-{value:.12g}": point(name, pruner, flag, value) for value in vars(args)[flag]}
    return points


def target_of(args: cli.Args, model: Model) -> Target:
    """Check the pruner and the sparsity against the model and the other flags."""
    pruner, spec = args.fill(pruning.Pruner, pruner=args.pruner[0]), args.fill(pruning.SparsitySpec)
    pruner.check()
    if args.lottery_rounds:
        args.hold("it would outdate the rounds that are done", "epochs", "max_steps")
        if args.rewind_epochs >= args.epochs:
            raise UserError("lottery rounds need --epochs above --rewind-epochs")
    if args.shuffle and ":" in args.pattern:
        raise UserError(f"--shuffle would break the pattern {args.pattern}; leave one out")
    sparsity = 1 - 10 ** -args.compression[0] if args.compression else args.sparsity[0]
    if not sparsity:  # the control
        spec = replace(spec, pattern="weight", ratios=None, linear_sparsity=None)
    is_default = not (args.is_changed("sparsity") or args.is_changed("compression"))
    return Target(pruner, *pruning.sparsity_target(model, spec, sparsity, is_default))


def rewind(args: cli.Args, model: Model, training: TrainingSetup, run: Run) -> tuple[Model, TrainingSetup]:
    """Train for --rewind-epochs. Returns that model, and a training that goes on from that step."""
    step = round(args.rewind_epochs * len(training.batches))
    step = step if args.max_steps is None else min(step, args.max_steps)
    if step:
        early = training.with_loop(max_steps=step, ema=0.0)
        model = early.stage(model, pruning.Masking(), run.inner("rewind"), score=last_epoch).model
    return model, training.with_loop(first_step=step)


def prune(
    args: cli.Args, model: Model, task: Task, goal: Target, training: TrainingSetup, run: Run
) -> tuple[Model, TrainingSetup, dict[str, Tensor]]:
    """Mask the model, at once or after lottery rounds. Returns it, the training that is left, and the last scores."""
    assert isinstance(task, ClassifierTask)
    examples, rounds = task.data.balanced(args.examples_per_class, args.seed), args.lottery_rounds
    if rounds and goal.target.sparsity:
        model, training = rewind(args, model, training, run)
        masks = masks_of(model.net)
        for done in range(rounds):
            log(f"lottery round {done + 1}/{rounds}")
            trained = training.stage(copy.deepcopy(model), pruning.Masking(masks), run.inner(f"round-{done + 1}")).model
            span = done / rounds, (done + 1) / rounds  # this round's stretch of the way to the target
            masks, scores = goal.pruner(trained, goal.names, goal.target, examples, span)
    else:
        masks, scores = goal.pruner(model, goal.names, goal.target, examples)
    if args.reinitialise:
        reinitialise(model, args.seed, args.model)
    apply_masks(model.net, masks)
    return model, training, scores


@partial(cli.repeatable, points_of=sweep_points)
def main(args: cli.Args) -> Result:
    """Prune the model by one pruner to one target, and train what is left."""
    device = distributed.start(args.device)
    start = read_start(args.fill(StartSpec))
    args.set_defaults(**start.defaults)  # such as the split that its weights were trained on
    task = args.once("task", lambda: start.task(args.fill(start.task.Spec), start, device))
    model, batches = task.starting_model(needs_accuracy=False), task.batches(args.fill(BatchSpec))
    pretraining, chosen = args.fill(PretrainSpec), args.chosen("optimizer", "lr")
    is_trained = bool(pretraining.epochs(start)) or start.is_trained(model)
    args.set_defaults(
        **task.optimizer_defaults(model, batches, args.epochs, chosen, 0.01 if is_trained else 0.05, is_trained)
    )
    criterion = nn.CrossEntropyLoss(label_smoothing=args.label_smoothing)  # or any function of (logits, labels)
    objective = task.objective(criterion)  # with --mixup, --l1 and --teacher
    make_optimizer = partial(build_optimizer, spec=args.fill(OptimizerSpec))  # from a model to its optimiser
    schedule = build_schedule(args.fill(ScheduleSpec), len(batches))
    training = TrainingSetup(batches, objective, make_optimizer, schedule, args.fill(LoopSpec), task.validate)
    goal = target_of(args, model)

    run = cli.open_run(args, task.data, makes_model=training.loop.trains or is_trained)
    metrics = dict(args.once("init", lambda: task.measure("init", model)))
    model = pretrain(pretraining, task, model, objective, batches, run, args.epochs * (1 + (args.lottery_rounds or 0)))
    metrics["pre_prune_top1"] = task.test_scores(model)["top1"] if is_trained else metrics["init_top1"]
    metrics |= {"start_top1": metrics["pre_prune_top1"]} if is_trained else {}
    pruned, training, scores = prune(args, copy.deepcopy(model), task, goal, training, run)
    method = pruning.Masking()
    if args.bench:
        method.attach(pruned)
        bench, optimizer = args.fill(BenchSpec), make_optimizer(pruned)
        return run.finish(benchmark(bench, pruned, objective, batches, optimizer, schedule, training.loop, method))
    metrics |= task.measure("post_prune", pruned)
    best = training.fit(pruned, method, run)
    result, shipper = metrics | task.test(best, run.folder), Shipper(task, model, args.fill(ShippingSpec))
    return run.finish(ship_pruned(shipper, best.model, result, run, scores))


if __name__ == "__main__":
    cli.launch(flags(), main)
