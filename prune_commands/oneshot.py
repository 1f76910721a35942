"""Prune a trained network's weights with no retraining, by refitting each layer to a few training images.

    python prune.py oneshot --init runs/train_cifar/latest --sparsity 0.7
    python prune.py oneshot --init runs/train_cifar/latest --pattern 2:4

--epochs above 0 fine-tunes the result under its masks.
"""

import time
from dataclasses import replace

from torch import nn

from lib import cli, distributed, pruning
from lib.cli import values
from lib.detection import MultiBoxLoss
from lib.models import Model, starting_weights
from lib.runs import Result, cached_model
from lib.schedulers import build_schedule
from lib.training import build_optimizer, train
from lib.utils import UserError, format_list


def flags() -> cli.Parser:
    """Declare this script's own flags, and add the shared groups."""
    parser = cli.Parser(__file__, __doc__)
    add = cli.flag_adder(parser.add_argument_group("refitting"))
    add("--calibration-images", values.positive_int, None, "training images to refit on (default: up to 1024)")
    add("--recompute-batchnorm", bool, False, "recompute the BatchNorm statistics, and not only correct their means")
    cli.add_target_flags(parser, default=0.7)
    cli.add_face_flags(parser)
    cli.add_pruning_flags(parser, pretrain_epochs=None)
    parser.set_defaults(epochs=0)
    return parser


@cli.repeatable
def main(args: cli.Args) -> Result:
    """Prune and refit each layer, then fine-tune if --epochs is above 0."""
    device = distributed.start(args.device)
    weights = starting_weights(args.init, args.pretrained, args.model)
    args = cli.with_model_defaults(args, weights)  # such as the split that it was trained on
    args = args.with_defaults(val_fraction=0.1 if args.epochs else 0.0)  # on which the refit competes with the epochs
    data = cli.load_dataset(args, weights, device)
    batches, evaluator = cli.training_batches(args, data), cli.build_evaluator(args, data)
    original = cli.load_or_build_model(args, data, weights, device)
    args = cli.with_calibration_default(args, original)
    args = cli.with_optimizer_defaults(args, original, batches, is_trained=True, sgd_lr=0.01, has_true_statistics=True)
    criterion = nn.CrossEntropyLoss(label_smoothing=args.label_smoothing)  # or any function of (logits, labels)
    is_detector = original.task == "detector"
    objective = cli.build_objective(args, data, MultiBoxLoss(original.priors) if is_detector else criterion)
    schedule = build_schedule(cli.schedule_spec(args), len(batches))
    names, target = cli.sparsity_target(args, original, args.sparsity)
    if others := [name for name in names if original.net.get_parameter(name).ndim < 2]:
        raise UserError(f"oneshot prunes convolution and linear weights, not {format_list(others)}; leave those out")

    run, loop = cli.open_run(args, data), replace(cli.loop_spec(args), keep_start=bool(data.val or data.seen_val))
    original = cli.pretrain(args, original, objective, batches, evaluator, run)

    def prune() -> tuple[Model, Result]:
        began, (calibration, held_out) = time.perf_counter(), cli.repair_images(args, data, args.seed)
        pruned = pruning.prune_oneshot(original, names, target, calibration, held_out, args.recompute_batchnorm)
        metrics = {"prune_seconds": time.perf_counter() - began} | evaluator.measure("start", original)
        return pruned, metrics | (evaluator.measure("pruned", pruned) if args.epochs else {})

    model, metrics = cached_model(run, prune, original, args.sync_bn)  # a resume reads pruned.pt instead

    method = pruning.Masking()
    method.attach(model)
    optimizer = build_optimizer(model, cli.optimizer_spec(args))
    if args.bench:
        return run.finish(cli.benchmark(args, model, objective, batches, optimizer, schedule, method))
    best = train(model, objective, batches, optimizer, schedule, loop, run, evaluate=evaluator.validate, method=method)
    result = evaluator.test(best, run.folder) | metrics
    return run.finish(result | pruning.report_savings(best.model, cli.stopwatch(args, original), run.folder))


if __name__ == "__main__":
    cli.launch(flags(), main)
