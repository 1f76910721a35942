"""Train with the quantisation and pruning of a DeepSpeed config, then clean up. DeepSpeed itself is not needed.

    python prune.py compress --init runs/train_cifar/latest --deepspeed-config ds_config.json
    python prune.py compress --init runs/train_cifar/latest --deepspeed-config deepspeed/w4a8.json

A training flag that is unset takes the config's value. With --epochs 0, everything is applied at once.
"""

import copy
import math

import torch
from torch import nn

from lib import cli, distributed, pruning
from lib.checkpoint import save_model
from lib.cli import values
from lib.data import BatchSpec
from lib.models import Model
from lib.profiling import BenchSpec, benchmark
from lib.runs import Result
from lib.schedulers import ScheduleSpec, build_schedule
from lib.shipping import Shipper, ShippingSpec, ship_pruned
from lib.tasks import PretrainSpec, StartSpec, pretrain, read_start
from lib.training import (
    LoopSpec,
    OptimizerSpec,
    build_optimizer,
    train,
)
from lib.utils import UserError, find_recipe, format_list, log

# The values of the training flags where neither a flag nor the config gives one.
DEFAULTS = {"optimizer": "sgd", "lr": 0.005, "momentum": 0.9, "nesterov": True, "weight_decay": 1e-4, "epochs": 1}
DEFAULTS |= {"schedule": "cosine", "batch_size": 128, "accumulate": 1, "clip_grad": 0.0}
DEFAULTS |= {"precision": "auto", "loss_scale": 0.0}


def flags() -> cli.Parser:
    """Declare this script's own flags, and add the shared groups."""
    parser = cli.Parser(__file__, __doc__)
    add = cli.flag_adder(parser.add_argument_group("compression"))
    config = "DeepSpeed config: yours, or one in recipes/"
    add("--deepspeed-config", values.source, "deepspeed/w8a8.json", config, action=values.Target)
    add("--calibration-images", values.positive_int, 512, "training images that give static activation ranges")
    add("--choose-optimizer", bool, True, None)  # whether it suits the weights, where no flag and no config names one
    cli.add_pruning_flags(parser)
    parser.set_defaults(**dict.fromkeys(DEFAULTS))
    return parser


def with_config(typed: cli.Args, config: pruning.DeepSpeedConfig, device: torch.device) -> cli.Args:
    """Fill the training flags that are unset from the config, or else from DEFAULTS."""
    if typed.ema:
        raise UserError("leave out --ema: an average of quantised weights is not quantised")
    if 0 in (typed.epochs, typed.origin.saved.get("epochs")):
        typed.hold("with 0 epochs the config's schedule is skipped", "epochs")
    if config.ignored:
        log(f"ignored in the config: {format_list(config.ignored, 40)}")
    from_config = {name: value for name, value in config.flags.items() if name in DEFAULTS}
    if device.type != "cuda" and (precision := from_config.pop("precision", None)):
        log(f"the config asks for {precision}, which is for GPUs; give --precision {precision} to have it here")
    args = typed.replace(**DEFAULTS | from_config | typed.only(*DEFAULTS))
    if args.batch_size != args.once("batch size", lambda: args.batch_size) and (args.pretrain_epochs or not args.init):
        raise UserError("these configs share their pre-training, and have different batch sizes; give --batch-size")
    return args


@cli.repeatable
def main(typed: cli.Args) -> Result:
    """Train under the config's techniques, and save the cleaned model."""
    device = distributed.start(typed.device)
    config = pruning.read_deepspeed_config(find_recipe(typed.deepspeed_config))
    start = read_start(typed.fill(StartSpec))
    typed.set_defaults(**start.defaults)  # such as the split that its weights were trained on
    args = with_config(typed, config, device)  # the run records `typed`, since each config of a sweep has its own
    task = args.once("task", lambda: start.task(args.fill(start.task.Spec), start, device))
    model, batches = task.starting_model(), task.batches(args.fill(BatchSpec))
    criterion = nn.CrossEntropyLoss(label_smoothing=args.label_smoothing)  # or any function of (logits, labels)
    objective = task.objective(criterion)  # with --mixup, --l1 and --teacher

    plan = pruning.plan_compression(config.rules, model)  # which technique acts on which layer, and from which step
    if typed.epochs is None:  # one more than the config needs to come into force
        args.epochs = math.ceil(plan.settled / len(batches)) + 1
    if args.choose_optimizer and not (typed.only("optimizer", "lr") or config.flags.keys() & {"optimizer", "lr"}):
        args = args.replace(**task.optimizer_defaults(model, batches, args.epochs, {}, args.lr))
    if 0 < args.epochs * len(batches) < plan.settled:
        raise UserError(
            f"the config is fully in force only from step {plan.settled}, and training has "
            f"{args.epochs * len(batches)}; raise --epochs, or lower schedule_offset or quantization_period"
        )
    groups = distributed.on_main(lambda: pruning.removable_groups(plan, model))
    schedule = (typed.schedule is None and config.rates) or build_schedule(args.fill(ScheduleSpec), len(batches))
    loop, pretraining = args.fill(LoopSpec), args.fill(PretrainSpec)

    run = cli.open_run(typed, task.data, makes_model=bool(loop.trains or start.weights or pretraining.epochs(start)))
    model = pretrain(pretraining, task, model, objective, batches, run)
    original, calibration = copy.deepcopy(model).eval(), task.data.calibration(args.calibration_images, 64)
    method = pruning.Compression(plan, calibration, args.seed, at_once=not args.epochs)
    method.attach(model)
    adam = {key: value for key, value in config.flags.items() if key in ("beta2", "eps")}
    optimizer = build_optimizer(model, args.fill(OptimizerSpec, **adam))
    if args.bench:
        return run.finish(benchmark(args.fill(BenchSpec), model, objective, batches, optimizer, schedule, loop, method))

    def save_cleaned(model: Model) -> None:
        save_model(pruning.clean_compressed(model, groups), run.folder / "model.pt")

    metrics = task.measure("start", original) | plan.bits()
    best = train(
        model,
        objective,
        batches,
        optimizer,
        schedule,
        loop,
        run,
        evaluate=task.validate,
        export=save_cleaned,
        method=method,
    )
    metrics |= task.measure("uncleaned", best.model)
    best.model = pruning.clean_compressed(best.model, groups)
    if groups:
        distributed.on_main(lambda: pruning.write_widths(original, best.model, run.folder))
    if plan.weights or plan.inputs:
        log("quantisation is simulated: model.pt holds floats, on as many levels as the bits allow")
    result, shipper = task.test(best, run.folder) | metrics, Shipper(task, original, args.fill(ShippingSpec))
    return run.finish(ship_pruned(shipper, best.model, result, run))


if __name__ == "__main__":
    cli.launch(flags(), main)
