"""Remove channels, heads and blocks until a budget holds, refit, and fine-tune with the original as teacher.

    python prune.py channels --init runs/train_cifar/latest --max-macs 50%
    python prune.py channels --init runs/train_cifar/latest --max-latency-ms 50% --latency-runtime int8
    python prune.py channels --init runs/train_cifar/latest --max-macs 70% 50% 30% --repeats 3       # a sweep
    python prune.py channels --init runs/train_cifar/latest --sensitivity
    python prune.py channels --init hf:google/vit-base-patch16-224 --dataset imagenet/ --max-macs 80% --epochs 0

With no budget given, it is --max-macs 50%. A tenth of the training images is held out, on which the refit competes with
the epochs of fine-tuning.
"""

import math
import time
from dataclasses import replace

import torch
from torch import nn

from lib import cli, distributed, pruning
from lib.cli import values
from lib.data import BatchSpec
from lib.models import Model
from lib.profiling import BenchSpec, Budget, BudgetSpec, benchmark, cost_of
from lib.runs import Result, Run, cached_model
from lib.schedulers import ScheduleSpec, build_schedule
from lib.shipping import Shipper, ShippingSpec, ship_pruned
from lib.tasks import TASKS, ClassifierTask, PretrainSpec, StartSpec, Task, pretrain, read_start
from lib.training import (
    Distillation,
    DistillationSpec,
    LoopSpec,
    OptimizerSpec,
    build_optimizer,
    train,
)
from lib.utils import UserError, log

# The choices of --importance. To add one, write a function that returns a score for each channel of each group:
#
#     def l1(inputs):
#         layers = [inputs.model.net.get_submodule(group.name) for group in inputs.groups]
#         scores = [layer.weight.abs().flatten(1).mean(1) for layer in layers]  # one for each output channel
#         return [score / score.mean() for score in scores]  # the lowest of all groups go first
#
# and list it here, as in `{**pruning.IMPORTANCE, "l1": l1}`. A group has `size` channels. Its `name` is the first layer
# that makes them, before any BatchNorm; its `outputs` are all layers that have them, and its `inputs` those that read
# them. `inputs.batches` are images in [0, 1], for `inputs.model` and not its `.net`. Gradients are on.
IMPORTANCE = pruning.IMPORTANCE


def flags() -> cli.Parser:
    """Declare this script's own flags, and add the shared groups."""
    parser = cli.Parser(__file__, __doc__)
    add = cli.flag_adder(parser.add_argument_group("channels"))
    importance = f"how parts are ranked: {', '.join(IMPORTANCE)} or FILE.py:FUNCTION; only error ranks blocks"
    add("--importance", values.model, "error", importance)
    add("--repair", ("refit", "batchnorm", "none"), "refit", "refit the weights, or only the BatchNorm statistics")
    add("--min-density", values.fraction, 0.0, "share of its channels that every layer keeps at least")
    add("--calibration-images", values.positive_int, None, "training images to rank and refit on (default: up to 1024)")
    add("--distill", bool, True, "fine-tune with the unpruned network as the teacher")
    add(
        "--feature-weight", values.non_negative, None, "weight of the last feature map's loss (default: 30; lamb: 1000)"
    )
    add("--sensitivity", bool, False, "only measure the accuracy as each layer alone is pruned")
    add("--scan-ratios", values.fraction, [0.2, 0.4, 0.6, 0.8], "shares that --sensitivity removes", nargs="+")
    parser.add_flags(BudgetSpec, action=values.Target, needs="no --sensitivity")
    parser.add_flags(pruning.PartSpec)
    cli.add_pruning_flags(parser, TASKS)
    parser.add_condition("repeats", "bench", needs="no --sensitivity")
    parser.set_defaults(epochs=2, batch_size=None, weight_decay=1e-4, warmup_epochs=0.05, temperature=10.0)
    return parser


def scan(args: cli.Args, parts: pruning.Parts, examples: pruning.Examples, task: Task, run: Run) -> Result:
    """Prune each part alone by each of --scan-ratios, and measure the accuracy on the held-out images."""
    metric, split = task.val_metric, "validation"

    def measure(model: Model) -> Result:
        return {metric: task.held_out_score(model)} | cost_of(model)._asdict()

    start = measure(parts.model)
    rows = pruning.scan_sensitivity(parts, args.scan_ratios, examples, args.repair, measure, metric)
    distributed.on_main(lambda: pruning.write_sensitivity(rows, metric, start[metric], split, run.folder))
    log(f"the table and the plot are sensitivity.csv and sensitivity.png in {run.folder}")
    return {f"start_{key}": value for key, value in start.items()} | {"split": split, "scan": rows}


def missed_budget(result: Result) -> str | None:
    """Say by how much the finished model is over its latency budget, if it is."""
    if result["latency_ms"] > result.get("max_latency_ms", math.inf):
        return f"the model takes {result['latency_ms']:.3g} ms, over its budget of {result['max_latency_ms']:.3g}"
    return None


@cli.repeatable
def main(args: cli.Args) -> Result:
    """Rank the channels, remove the least important, refit, and fine-tune."""
    device = distributed.start(args.device)
    start = read_start(args.fill(StartSpec), TASKS)
    args.set_defaults(**start.defaults)  # such as the split that its weights were trained on
    args.set_defaults(batch_size=64, val_fraction=0.1 if args.epochs or args.sensitivity else 0.0)
    task = args.once("task", lambda: start.task(args.fill(start.task.Spec), start, device))
    original, batches = task.starting_model(), task.batches(args.fill(BatchSpec))
    chosen, is_repaired = args.chosen("optimizer", "lr"), args.repair != "none"
    args.set_defaults(
        **task.optimizer_defaults(original, batches, args.epochs, chosen, 0.004, keeps_statistics=is_repaired)
    )
    args.set_defaults(feature_weight=1000.0 if args.optimizer == "lamb" else 30.0)
    args.set_defaults(calibration_images=task.calibration_count(original))
    # Any function from a batch's logits and labels to its mean loss will do. Other tasks bring their own.
    criterion = task.criterion(original) or nn.CrossEntropyLoss(label_smoothing=args.label_smoothing)
    objective = task.objective(criterion)  # with --mixup, --l1 and --teacher
    schedule = build_schedule(args.fill(ScheduleSpec), len(batches))
    loop, pretraining = args.fill(LoopSpec, keep_start=task.has_held_out), args.fill(PretrainSpec)

    # Find the parts and check the budget, before any work is done.
    importance, part_spec = pruning.importance_function(args.importance, IMPORTANCE), args.fill(pruning.PartSpec)
    if args.importance == "taylor" and not isinstance(task, ClassifierTask):
        raise UserError("--importance taylor is for classifiers; use error, l2 or bn")
    if args.sensitivity:
        if "blocks" in (args.remove or ()) or not task.has_held_out:
            raise UserError(
                "--sensitivity scans no blocks, and needs held-out images; change --remove or --val-fraction"
            )
        part_spec = replace(part_spec, remove=args.remove or ("channels", "heads"))
    parts = args.once("parts", lambda: pruning.Parts.find(original, part_spec, importance))
    limits = args.fill(BudgetSpec) or BudgetSpec(max_macs=None if args.sensitivity else "50%")
    size_budget = Budget.of(limits, cost_of(original))
    size_budget.require(parts.cost(parts.smallest()))

    makes_model = not args.sensitivity and bool(loop.trains or start.weights or pretraining.epochs(start))
    run = cli.open_run(args, task.data, makes_model=makes_model)
    repair = {"ranking": pruning.RANKING_PASSES, "refit": pruning.REFIT_PASSES * (args.repair == "refit")}
    later = {kind: passes * args.calibration_images for kind, passes in repair.items()}
    original = pretrain(pretraining, task, original, objective, batches, run, **later)

    def rank() -> tuple[pruning.Parts, pruning.Examples]:
        examples = task.examples(args.calibration_images, args.seed)
        return parts.ranked(original, examples, importance, run), examples

    if args.sensitivity:
        return run.finish(scan(args, *rank(), task, run))
    shipper = Shipper(task, original, args.fill(ShippingSpec))

    def prune() -> tuple[Model, Result]:
        began = time.perf_counter()
        ranked, examples = args.once("rankings", rank)
        budget = size_budget.timed(limits, ranked, shipper.stopwatch)
        pruned = ranked.apply(ranked.choose(budget), examples, args.repair)
        metrics: Result = {key: limit for key, limit in budget.result().items() if limit is not None}
        metrics |= {"left_whole": list(parts.left_whole), "left_whole_reasons": parts.left_whole}
        metrics |= {"removed_blocks": list(pruned.card.edits.get("blocks", ()))}
        metrics |= {"prune_seconds": time.perf_counter() - began} | task.measure("start", original)
        return pruned, metrics | (task.measure("pruned", pruned) if args.epochs else {})

    model, metrics = cached_model(run, prune, original)  # a resume reads pruned.pt instead
    distributed.on_main(lambda: pruning.write_widths(original, model, run.folder))

    # Fine-tune. Any torch.optim optimiser of `model.parameters()` will do: `schedule` scales its learning rate.
    # It ignores the optimiser flags that you do not pass to it. `build_optimizer` spares biases and norms from decay.
    if args.distill and args.epochs and not args.teacher:
        objective = Distillation(objective, original, args.fill(DistillationSpec))
        objective.match_features(model, torch.cat(task.data.calibration(32)))
    method = pruning.Masking()  # holds at zero any weights that were pruned earlier
    method.attach(model)
    optimizer = build_optimizer(model, args.fill(OptimizerSpec))
    if args.bench:
        return run.finish(benchmark(args.fill(BenchSpec), model, objective, batches, optimizer, schedule, loop, method))
    best = train(model, objective, batches, optimizer, schedule, loop, run, evaluate=task.validate, method=method)
    result = ship_pruned(shipper, best.model, task.test(best, run.folder) | metrics, run)
    return run.finish(result, failure=missed_budget(result))


if __name__ == "__main__":
    cli.launch(flags(), main)
