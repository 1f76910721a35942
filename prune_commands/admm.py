"""Pull a trained network towards a sparse one by ADMM, then prune and retrain it (Zhang et al. 2018).

    python prune.py admm --init runs/train_cifar/latest --sparsity 0.95
    python prune.py admm --init runs/prune/latest --progressive --ratios ratios.yaml     # a further round
    python prune.py admm --init runs/prune/latest --stage verify

--epochs, --lr and the schedule's flags are those of the retraining.
"""

import copy
from dataclasses import replace
from functools import partial

from torch import nn

from lib import cli, distributed, pruning
from lib.cli import values
from lib.data import BatchSpec
from lib.layers import BatchNorm, apply_masks, drop_masks, masks_of
from lib.models import Model
from lib.profiling import BenchSpec, benchmark
from lib.runs import Result
from lib.schedulers import ScheduleSpec, build_schedule
from lib.shipping import Shipper, ShippingSpec, ship_pruned
from lib.tasks import PretrainSpec, StartSpec, pretrain, read_start
from lib.training import (
    LoopSpec,
    Method,
    OptimizerSpec,
    TrainingSetup,
    build_optimizer,
    last_epoch,
)
from lib.utils import UserError, log


def flags() -> cli.Parser:
    """Declare this script's own flags, and add the shared groups."""
    parser = cli.Parser(__file__, __doc__)
    add = cli.flag_adder(parser.add_argument_group("ADMM"))
    add("--stage", ("both", "admm", "retrain", "verify"), "both", "stage to run; verify only reports and evaluates")
    add("--progressive", bool, False, "keep the zeros of the starting weights")
    add("--admm-epochs", values.positive_int, 8, "epochs of the ADMM stage")
    add("--admm-period", values.positive, 1.0, "epochs between updates of ADMM's Z and U")
    add("--admm-lr", values.positive, None, "learning rate at the start of each ADMM period (default: --lr)")
    add("--admm-gamma", values.positive, 0.1, "factor on that rate at each third of a period; 1 keeps it constant")
    add("--rho", values.positive, 0.01, "weight of ADMM's penalty")
    add("--rho-growth", values.positive, 1.3, "factor by which --rho grows in each period; 1 keeps it constant")
    sparsity = "share of the weights to remove (default: 0.9, but none under --stage verify)"
    add("--sparsity", values.fraction, None, sparsity, action=values.Target)
    parser.add_flags(pruning.SparsitySpec)
    cli.add_pruning_flags(parser)
    parser.set_defaults(epochs=5)
    return parser


def target_of(args: cli.Args, model: Model, sparsity: float | None) -> tuple[list[str], pruning.SparsityTarget]:
    """Return the tensors to prune and their target. The pattern `bn_filter` prunes BatchNorm scales, one by one."""
    spec = args.fill(pruning.SparsitySpec)
    if spec.pattern == "bn_filter":
        if not any(isinstance(module, BatchNorm) for module in model.modules()):
            raise UserError(f"bn_filter prunes BatchNorm scales, and {model.card.name} has none; change --pattern")
        spec = replace(spec, pattern="weight", allocation=spec.allocation or "uniform")
        spec = replace(spec, prune_batchnorm=True, only_batchnorm=True, prune_biases=False)
    return pruning.sparsity_target(model, spec, sparsity, is_default=args.sparsity is None)


@cli.repeatable
def main(args: cli.Args) -> Result:
    """Pull the weights towards their projection, project them, and retrain under the mask."""
    device = distributed.start(args.device)
    start = read_start(args.fill(StartSpec))
    args.set_defaults(**start.defaults)  # such as the split that its weights were trained on
    task = args.once("task", lambda: start.task(args.fill(start.task.Spec), start, device))
    model, batches = task.starting_model(), task.batches(args.fill(BatchSpec))
    args.set_defaults(**task.optimizer_defaults(model, batches, args.epochs, args.chosen("optimizer", "lr"), 0.02))
    criterion = nn.CrossEntropyLoss(label_smoothing=args.label_smoothing)  # or any function of (logits, labels)
    objective = task.objective(criterion)  # with --mixup, --l1 and --teacher
    make_optimizer = partial(build_optimizer, spec=args.fill(OptimizerSpec))  # from a model to its optimiser
    schedule = build_schedule(args.fill(ScheduleSpec), len(batches))
    training = TrainingSetup(batches, objective, make_optimizer, schedule, args.fill(LoopSpec), task.validate)

    if args.progressive:
        tensors = pruning.select_tensors(model.net, pruning.Selection())
        zeros = {name: weight != 0 for name, weight in tensors.items() if not weight.all()}
        apply_masks(model.net, zeros | masks_of(model.net))
    elif args.stage != "verify" and masks_of(model.net):
        log("the starting model's pruned weights may grow back; --progressive keeps them at zero")
        drop_masks(model.net)
    no_target = args.stage == "verify" and args.sparsity is None and not args.ratios and ":" not in args.pattern
    names, target = target_of(args, model, None if no_target else 0.9 if args.sparsity is None else args.sparsity)
    if args.stage == "both":
        args.hold("it would outdate the stages that are done", "max_steps")

    pretraining = args.fill(PretrainSpec)
    has_weights = bool(training.loop.trains or start.weights or pretraining.epochs(start))
    run = cli.open_run(args, task.data, makes_model=has_weights and args.stage != "verify")
    epochs = args.admm_epochs * (args.stage in ("both", "admm")) + args.epochs * (args.stage not in ("admm", "verify"))
    model = pretrain(pretraining, task, model, objective, batches, run, epochs)
    shipper, metrics = Shipper(task, copy.deepcopy(model), args.fill(ShippingSpec)), task.measure("start", model)
    project = pruning.Projection(target, masks_of(model.net))

    def throughput(setup: TrainingSetup, method: Method) -> Result:
        method.attach(model)
        optimizer = setup.make_optimizer(model)
        return benchmark(args.fill(BenchSpec), model, objective, batches, optimizer, setup.schedule, setup.loop, method)

    if args.stage in ("both", "admm"):
        period = max(1, round(args.admm_period * len(batches)))
        method = pruning.ADMM(names, project, period, args.rho, args.rho_growth)
        admm_optimizer = partial(build_optimizer, spec=args.fill(OptimizerSpec, lr=args.admm_lr or args.lr))
        admm = replace(training, make_optimizer=admm_optimizer, schedule=pruning.admm_schedule(period, args.admm_gamma))
        admm = admm.with_loop(epochs=args.admm_epochs)
        if args.bench:
            return run.finish(throughput(admm, method))
        if args.stage == "admm":  # an earlier epoch than the last may be more accurate, but is further from Z
            best = admm.fit(model, method, run, score=last_epoch)
        else:
            best = admm.stage(model, method, run.inner("admm"), score=last_epoch)
        model, metrics["admm_residual"] = best.model, best.row["admm_residual"]
        log("|W - Z| / |W| by epoch: " + " ".join(f"{row['admm_residual']:.3f}" for row in best.history))

    if args.stage != "admm":
        if not no_target:
            masks = distributed.broadcast_from_main(project.masks({n: model.net.get_parameter(n) for n in names}))
            if args.pattern == "bn_filter":  # the shift goes with the scale, so that the channel is zero
                masks |= {name.removesuffix("weight") + "bias": mask for name, mask in masks.items()}
            apply_masks(model.net, masks)
        if args.bench:
            return run.finish(throughput(training, pruning.Masking()))
        if args.stage == "verify":
            training = training.with_loop(epochs=0)
        else:
            metrics |= task.measure("projected", model)
        best = training.with_loop(keep_start=bool(task.data.val)).fit(model, pruning.Masking(), run)
        pruning.log_density(pruning.layer_rows(best.model))
    result = task.test(best, run.folder) | metrics
    return run.finish(ship_pruned(shipper, best.model, result, run))


if __name__ == "__main__":
    cli.launch(flags(), main)
