"""Prune before training, or find lottery tickets (Frankle and Carbin 2019).

python prune.py init --pruner synflow --compression 2
python prune.py init --pruner random snip grasp --sparsity 0.9 0.99 --control       # a sweep
python prune.py init --pruner magnitude --sparsity 0.95 --lottery-rounds 5 --rewind-epochs 1
"""

import copy
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn

from lib import cli, distributed, pruning
from lib.cli import values
from lib.layers import apply_masks, masks_of
from lib.models import Model, reinitialise, starting_weights
from lib.runs import Result, Run
from lib.schedulers import build_schedule
from lib.training import TrainingSetup, build_optimizer, last_epoch
from lib.utils import UserError, log


def flags() -> cli.Parser:
    """Declare this script's own flags, and add the shared groups."""
    parser = cli.Parser(__file__, __doc__)
    add = cli.flag_adder(parser.add_argument_group("scores"))
    add("--pruner", values.model, ["snip"], f"the score: {', '.join(pruning.SCORES)} or FILE.py:FUNCTION", nargs="+")
    add("--compression", values.compression, None, "keep 10^-X of the weights; replaces --sparsity", nargs="+")
    add("--control", bool, False, "add an unpruned run to the sweep")
    add("--prune-rounds", values.positive_int, None, "score and prune N times (default: 100 for synflow, else 1)")
    add("--ramp", values.RAMPS, "exponential", "how the sparsity rises from round to round")
    add("--examples-per-class", values.positive_int, 10, "training images of each class that snip and grasp score on")
    add("--score-train-mode", bool, False, "compute the scores with batch statistics and dropout")
    add("--reinitialise", bool, False, "ablation: draw new random weights under the mask")
    add("--shuffle", bool, False, "ablation: shuffle each layer's mask")
    add("--invert", bool, False, "ablation: keep the weights of the lowest scores")
    add("--lottery-rounds", values.natural, 0, "train, prune and rewind N times before the last training")
    add("--rewind-epochs", values.non_negative, 0.0, "epoch of the first training that lottery rounds rewind to")
    cli.add_target_flags(parser, nargs="+", default=[0.9], help="share of the weights to remove; several make a sweep")
    cli.add_pruning_flags(parser)
    return parser


class Plan(NamedTuple):
    """What the flags mean for one model."""

    pruner: pruning.Pruner
    names: list[str]  # of the tensors to prune
    target: pruning.SparsityTarget


def sweep_points(args: cli.Args) -> dict[str, cli.SweepPoint]:
    """Return each pair of a pruner and a target, by the name of its subfolder in a sweep."""

    def point(name: str, pruner: str, flag: str, value: float) -> cli.SweepPoint:
        own = {"pruner": [pruner], "control": False, "compression": None, flag: [value]}
        return cli.SweepPoint(own, {"pruner": name})

    if args.compression:
        args.refuse("--compression says the same", "sparsity")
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


def make_plan(args: cli.Args, model: Model) -> Plan:
    """Check the pruner and the target against the model and the other flags."""
    options = args.only("prune_rounds", "ramp", "score_train_mode", "invert", "shuffle", "eval_batch_size", "seed")
    pruner = pruning.Pruner(args.pruner[0], **options)
    pruner.check()
    if args.lottery_rounds:
        args.hold("it would outdate the rounds that are done", "epochs", "max_steps")
        if args.rewind_epochs >= args.epochs:
            raise UserError("lottery rounds need --epochs above --rewind-epochs")
    else:
        args.refuse("it is for --lottery-rounds", "rewind_epochs")
    if args.shuffle and ":" in args.pattern:
        raise UserError(f"--shuffle would break the pattern {args.pattern}; leave one out")
    sparsity = 1 - 10 ** -args.compression[0] if args.compression else args.sparsity[0]
    if not sparsity:
        args = args.replace(pattern="weight", ratios=None, linear_sparsity=None)
    return Plan(pruner, *cli.sparsity_target(args, model, sparsity))


def rewind(args: cli.Args, model: Model, training: TrainingSetup, run: Run) -> tuple[Model, TrainingSetup]:
    """Train for --rewind-epochs. Returns that model, and a training that goes on from that step."""
    step = round(args.rewind_epochs * len(training.batches))
    if step := step if args.max_steps is None else min(step, args.max_steps):
        early = training.with_loop(max_steps=step, ema=0.0)
        model = early.stage(model, pruning.Masking(), run.inner("rewind"), score=last_epoch).model
    return model, training.with_loop(first_step=step)


def prune(
    args: cli.Args, model: Model, plan: Plan, training: TrainingSetup, run: Run
) -> tuple[Model, TrainingSetup, dict[str, Tensor]]:
    """Mask the model, at once or after lottery rounds. Returns it, the training that is left, and the last scores."""
    examples, rounds = training.batches.data.balanced(args.examples_per_class, args.seed), args.lottery_rounds
    if rounds and plan.target.sparsity:
        model, training = rewind(args, model, training, run)
        masks = masks_of(model.net)
        for done in range(rounds):
            log(f"lottery round {done + 1}/{rounds}")
            trained = training.stage(copy.deepcopy(model), pruning.Masking(masks), run.inner(f"round-{done + 1}")).model
            span = done / rounds, (done + 1) / rounds  # this round's stretch of the way to the target
            masks, scores = plan.pruner(trained, plan.names, plan.target, examples, span)
    else:
        masks, scores = plan.pruner(model, plan.names, plan.target, examples)
    if args.reinitialise:
        reinitialise(model, args.seed, args.model)
    apply_masks(model.net, masks)
    return model, training, scores


@partial(cli.repeatable, points_of=sweep_points)
def main(args: cli.Args) -> Result:
    """Prune the model by one pruner to one target, and train what is left."""
    device = distributed.start(args.device)
    weights = starting_weights(args.init, args.pretrained, args.model)
    args = cli.with_model_defaults(args, weights)  # such as the split that it was trained on
    data = cli.load_dataset(args, weights, device)
    batches, evaluator = cli.training_batches(args, data), cli.build_evaluator(args, data)
    model = cli.load_or_build_model(args, data, weights, device)
    is_trained = cli.starts_trained(args, model)
    args = cli.with_optimizer_defaults(args, model, batches, is_trained, sgd_lr=0.01 if is_trained else 0.05)
    objective = cli.build_objective(args, data, nn.CrossEntropyLoss(label_smoothing=args.label_smoothing))
    make_optimizer = partial(build_optimizer, spec=cli.optimizer_spec(args))  # from a model to its optimiser
    schedule = build_schedule(cli.schedule_spec(args), len(batches))
    training = TrainingSetup(batches, objective, make_optimizer, schedule, cli.loop_spec(args), evaluator.validate)
    plan = make_plan(args, model)

    run, metrics = cli.open_run(args, data), dict(args.once("init", lambda: evaluator.measure("init", model)))
    model = cli.pretrain(args, model, objective, batches, evaluator, run)
    metrics["pre_prune_top1"] = evaluator.test_scores(model)["top1"] if is_trained else metrics["init_top1"]
    metrics |= {"start_top1": metrics["pre_prune_top1"]} if is_trained else {}
    pruned, training, scores = prune(args, copy.deepcopy(model), plan, training, run)
    method = pruning.Masking()
    if args.bench:
        method.attach(pruned)
        return run.finish(cli.benchmark(args, pruned, objective, batches, make_optimizer(pruned), schedule, method))
    metrics |= evaluator.measure("post_prune", pruned)
    best = training.fit(pruned, method, run)
    result = metrics | evaluator.test(best, run.folder)
    return run.finish(result | pruning.report_savings(best.model, cli.stopwatch(args, model), run.folder, scores))


if __name__ == "__main__":
    cli.launch(flags(), main)
