"""Train with the quantisation and pruning of a DeepSpeed config, then clean up. DeepSpeed itself is not needed.

    python prune.py compress --init runs/train_cifar/latest --deepspeed-config ds_config.json
    python prune.py compress --init runs/train_cifar/latest --deepspeed-config deepspeed/w4a8.json

A training flag that is unset takes the config's value. With --epochs 0, everything is applied at once.
"""

import copy
import math
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from lib import cli, distributed, pruning
from lib.checkpoint import save_model
from lib.cli import values
from lib.models import Model, starting_weights
from lib.runs import Result
from lib.schedulers import build_schedule
from lib.training import build_optimizer, suitable_optimizer, train
from lib.utils import UserError, format_list, log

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
    cli.add_pruning_flags(parser, pretrain_epochs=None, exclude=False)
    parser.set_defaults(**dict.fromkeys(DEFAULTS))
    return parser


def with_config(typed: cli.Args, config: pruning.DeepSpeedConfig, device: torch.device) -> cli.Args:
    """Fill the training flags that are unset from the config, or else from DEFAULTS."""
    typed.refuse("an average of quantised weights is not quantised", "ema")
    if 0 in (typed.epochs, typed.saved.get("epochs")):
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
    config = pruning.read_deepspeed_config(cli.find_recipe(typed.deepspeed_config))
    weights = starting_weights(typed.init, typed.pretrained, typed.model)
    typed = cli.with_model_defaults(typed, weights)  # such as the split that it was trained on
    args = with_config(typed, config, device)
    data = cli.load_dataset(args, weights, device)
    batches, evaluator = cli.training_batches(args, data), cli.build_evaluator(args, data)
    model = cli.load_or_build_model(args, data, weights, device)
    objective = cli.build_objective(args, data, nn.CrossEntropyLoss(label_smoothing=args.label_smoothing))

    plan = pruning.plan_compression(config.rules, model)  # which technique acts on which layer, and from which step
    if typed.epochs is None:  # one more than the config needs to come into force
        args.epochs = math.ceil(plan.settled / len(batches)) + 1
    if not (typed.only("optimizer", "lr") or config.flags.keys() & {"optimizer", "lr"}) and args.run_format > 2:
        suitable = suitable_optimizer(model, len(data.train), max(1, args.epochs) * len(batches), True, args.lr)
        args = args.replace(optimizer=suitable.optimizer, lr=suitable.lr)
    if 0 < args.epochs * len(batches) < plan.settled:
        raise UserError(
            f"the config is fully in force only from step {plan.settled}, and training has "
            f"{args.epochs * len(batches)}; raise --epochs, or lower schedule_offset or quantization_period"
        )
    groups = distributed.on_main(lambda: pruning.removable_groups(plan, model))
    schedule = (typed.schedule is None and config.rates) or build_schedule(cli.schedule_spec(args), len(batches))

    run, loop = cli.open_run(typed, data), cli.loop_spec(args)
    model = cli.pretrain(args, model, objective, batches, evaluator, run)
    original = copy.deepcopy(model).eval()
    method = pruning.Compression(plan, cli.calibration_batches(args, data), args.seed, at_once=not args.epochs)
    method.attach(model)
    adam = {key: value for key, value in config.flags.items() if key in ("beta2", "eps")}
    optimizer = build_optimizer(model, replace(cli.optimizer_spec(args), **adam))
    if args.bench:
        return run.finish(cli.benchmark(args, model, objective, batches, optimizer, schedule, method))

    def save_cleaned(model: Model) -> None:
        save_model(pruning.clean_compressed(model, groups), run.folder / "model.pt")

    metrics = evaluator.measure("start", original) | plan.bits()
    hooks: Any = {"evaluate": evaluator.validate, "export": save_cleaned, "method": method}
    best = train(model, objective, batches, optimizer, schedule, loop, run, **hooks)
    metrics |= evaluator.measure("uncleaned", best.model)
    best.model = pruning.clean_compressed(best.model, groups)
    if groups:
        distributed.on_main(lambda: pruning.write_widths(original, best.model, run.folder))
    if plan.weights or plan.inputs:
        log("quantisation is simulated: model.pt holds floats, on as many levels as the bits allow")
    result = evaluator.test(best, run.folder) | metrics
    return run.finish(result | pruning.report_savings(best.model, cli.stopwatch(args, original), run.folder))


if __name__ == "__main__":
    cli.launch(flags(), main)
