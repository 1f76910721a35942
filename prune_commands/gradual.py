"""Prune by magnitude, a little at a time, during training (Zhu and Gupta 2017).

    python prune.py gradual --sparsity 0.9
    python prune.py gradual --init runs/train_cifar/latest --pattern 2:4 --start-epoch 0

With --epochs 0 it is plain magnitude pruning, all at once.
"""

import copy

from torch import nn

from lib import cli, distributed, pruning
from lib.cli import values
from lib.detection import MultiBoxLoss
from lib.models import starting_weights
from lib.runs import Result
from lib.schedulers import build_schedule
from lib.training import build_optimizer, train
from lib.utils import UserError


def flags() -> cli.Parser:
    """Declare this script's own flags, and add the shared groups."""
    parser = cli.Parser(__file__, __doc__)
    add = cli.flag_adder(parser.add_argument_group("when to prune"))
    add("--prunings", values.positive_int, 20, "how many times to prune")
    add("--start-epoch", values.non_negative, None, "epochs before the first pruning (default: a tenth of --epochs)")
    add("--prune-every", values.positive, None, "epochs between prunings (default: they span 60% of what is left)")
    add("--ramp", values.RAMPS, "cubic", "how the sparsity rises from one pruning to the next")
    cli.add_target_flags(parser)
    cli.add_face_flags(parser)
    cli.add_pruning_flags(parser)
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
    weights = starting_weights(args.init, args.pretrained, args.model)
    args = cli.with_model_defaults(args, weights)  # such as the split that it was trained on
    data = cli.load_dataset(args, weights, device)
    batches, evaluator = cli.training_batches(args, data), cli.build_evaluator(args, data)
    model = cli.load_or_build_model(args, data, weights, device)
    is_trained = cli.starts_trained(args, model)
    args = cli.with_optimizer_defaults(args, model, batches, is_trained, sgd_lr=0.01 if is_trained else 0.05)
    criterion = nn.CrossEntropyLoss(label_smoothing=args.label_smoothing)  # or any function of (logits, labels)
    objective = cli.build_objective(args, data, MultiBoxLoss(model.priors) if model.task == "detector" else criterion)
    schedule = build_schedule(cli.schedule_spec(args), len(batches))
    names, target = cli.sparsity_target(args, model, args.sparsity)
    method = pruning.GradualPruning(names, target, pruning_steps(args, len(batches)), args.ramp)

    run, loop = cli.open_run(args, data), cli.loop_spec(args)
    model = cli.pretrain(args, model, objective, batches, evaluator, run)
    stopwatch = cli.stopwatch(args, copy.deepcopy(model))
    start = evaluator.measure("start", model) if is_trained else {}
    method.attach(model)
    optimizer = build_optimizer(model, cli.optimizer_spec(args))
    if args.bench:
        return run.finish(cli.benchmark(args, model, objective, batches, optimizer, schedule, method))
    best = train(model, objective, batches, optimizer, schedule, loop, run, evaluate=evaluator.validate, method=method)
    result = evaluator.test(best, run.folder) | start
    return run.finish(result | pruning.report_savings(best.model, stopwatch, run.folder))


if __name__ == "__main__":
    cli.launch(flags(), main)
