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
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lib import cli, distributed, pruning
from lib.cli import values
from lib.detection import MultiBoxLoss
from lib.export import channel_block
from lib.models import Model, starting_weights
from lib.profiling import count
from lib.runs import Result, Run, cached_model
from lib.schedulers import build_schedule
from lib.training import Evaluator, Objective, build_optimizer, train
from lib.utils import UserError, log

BUDGETS = ("max_macs", "max_params", "max_latency_ms")
LATENCY_MARGIN = 0.96  # the share of a latency budget that is spent, so that the last timing is within it too
Groups = list[pruning.ChannelGroup]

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
    parser, number = cli.Parser(__file__, __doc__), values.positive_int
    add = cli.flag_adder(parser.add_argument_group("channels"))
    budget = partial(add, action=values.Target)
    budget("--max-macs", values.budget, None, "budget of MACs per image: such as 20M, or 50% of the starting model's")
    budget("--max-params", values.budget, None, "budget of parameters: such as 300k, or 50% of the starting model's")
    budget("--max-latency-ms", values.duration, None, "budget of measured latency: milliseconds, or a share: 70%")
    add("--remove", pruning.PARTS, None, "the kinds of part to remove (default: all three)", nargs="+")
    importance = f"how parts are ranked: {', '.join(IMPORTANCE)} or FILE.py:FUNCTION; only error ranks blocks"
    add("--importance", values.model, "error", importance)
    add("--repair", ("refit", "batchnorm", "none"), "refit", "refit the weights, or only the BatchNorm statistics")
    add("--width-multiple", number, None, "round widths to a multiple of N (default: 8; less in layers under 128 wide)")
    add("--min-density", values.fraction, 0.0, "share of its channels that every layer keeps at least")
    add(
        "--calibration-images", number, None, "training images to rank and refit on (default: 1024; fewer past 9G MACs)"
    )
    add("--distill", bool, True, "fine-tune with the unpruned network as the teacher")
    add(
        "--feature-weight", values.non_negative, None, "weight of the last feature map's loss (default: 30; lamb: 1000)"
    )
    add("--sensitivity", bool, False, "only measure the accuracy as each layer alone is pruned")
    add("--scan-ratios", values.fraction, [0.2, 0.4, 0.6, 0.8], "shares that --sensitivity removes", nargs="+")
    cli.add_face_flags(parser)
    cli.add_pruning_flags(parser, pretrain_epochs=None)
    parser.set_defaults(epochs=2, batch_size=None, weight_decay=1e-4, warmup_epochs=0.05, temperature=10.0)
    return parser


def size_limits(args: cli.Args, model: Model) -> dict[str, int]:
    """Return the most `macs` and `params` that the pruned model may have."""
    whole = count(model, model.example())
    texts = {"macs": args.max_macs if args.changed & {*BUDGETS} else "50%", "params": args.max_params}
    return {key: max(1, values.resolve_budget(text, whole[key])) for key, text in texts.items() if text}


def removable_parts(args: cli.Args, model: Model) -> tuple[Groups, dict[str, str]]:
    """Return the groups of channels, the heads and the blocks that may go, and why each other layer stays whole."""
    kinds = args.remove or (["channels"] if args.run_format == 1 else pruning.PARTS)
    if args.importance != "error" or args.sensitivity:
        if "blocks" in (args.remove or ()):
            raise UserError("only --importance error ranks blocks, and --sensitivity scans none; change --remove")
        kinds = [kind for kind in kinds if kind != "blocks"]
    return pruning.find_parts(model, args.exclude, kinds)


def rank_parts(
    args: cli.Args, model: Model, data: Any, groups: Groups, calibration: list[Tensor], run: Run
) -> list[pruning.Ranking]:
    """Rank each group's channels by --importance. All ranks get rank 0's rankings."""
    if IMPORTANCE.get(args.importance) is pruning.IMPORTANCE["error"]:  # which is slow, so its rankings are kept
        return cli.rank_by_error(model, groups, calibration, run)
    labelled = data.calibration_split(args.calibration_images) if model.task == "classifier" else None
    inputs = pruning.ImportanceInputs(model.eval(), groups, calibration, labelled)
    rankings = pruning.importance_function(args.importance, IMPORTANCE)(inputs)
    return distributed.on_main(lambda: rankings)


def scan(args: cli.Args, model: Model, data: Any, groups: Groups, evaluator: Evaluator, run: Run) -> Result:
    """Prune each group alone by each of --scan-ratios, and measure the accuracy on the held-out images."""
    (calibration, held_out), metric = cli.repair_images(args, data, args.seed), evaluator.val_metric

    def measure(model: Model) -> Result:
        cost = count(model, model.example())
        return {metric: evaluator.held_out_score(model), "macs": cost["macs"], "params": cost["params"]}

    def score(group: pruning.ChannelGroup, kept: Mapping[str, Tensor]) -> Result:
        return measure(pruning.remove_channels(model, [group], kept, calibration, args.repair, held_out))

    start, split = measure(model.eval()), "validation"
    rankings = rank_parts(args, model, data, groups, calibration, run)
    rows = pruning.scan_sensitivity(groups, rankings, args.scan_ratios, score, metric)
    distributed.on_main(lambda: pruning.write_sensitivity(rows, metric, start[metric], split, run.folder))
    log(f"the table and the plot are sensitivity.csv and sensitivity.png in {run.folder}")
    return {f"start_{key}": value for key, value in start.items()} | {"split": split, "scan": rows}


def with_distillation(args: cli.Args, objective: Objective, pruned: Model, original: Model, data: Any) -> Objective:
    """Add two losses: on the original's outputs, and on its last feature map."""
    objective = cli.with_teacher(args, objective, original.eval())
    match_features = args.epochs and args.feature_weight and not args.teacher and pruned.task == "classifier"
    if found := match_features and pruning.last_feature_map(pruned, original, torch.cat(data.calibration(32))):
        modules = pruned.net.get_submodule(found[0]), original.net.get_submodule(found[0])
        return pruning.FeatureDistillation(objective, *modules, args.feature_weight, channels=found[1])
    return objective


def missed_budget(result: Result) -> str | None:
    """Say by how much the finished model is over its latency budget, if it is."""
    if result["latency_ms"] > result.get("max_latency_ms", math.inf):
        return f"the model takes {result['latency_ms']:.3g} ms, over its budget of {result['max_latency_ms']:.3g}"
    return None


@cli.repeatable
def main(args: cli.Args) -> Result:
    """Rank the channels, remove the least important, refit, and fine-tune."""
    device = distributed.start(args.device)
    weights = starting_weights(args.init, args.pretrained, args.model)
    args = cli.with_model_defaults(args, weights)  # such as the split that it was trained on
    args = args.with_defaults(batch_size=64, val_fraction=0.1 if args.epochs or args.sensitivity else 0.0)
    data = cli.load_dataset(args, weights, device)
    batches, evaluator = cli.training_batches(args, data), cli.build_evaluator(args, data)
    original = cli.load_or_build_model(args, data, weights, device)
    args = cli.with_calibration_default(args, original)
    is_repaired = args.repair != "none"
    args = cli.with_optimizer_defaults(args, original, batches, True, sgd_lr=0.004, has_true_statistics=is_repaired)
    args = args.with_defaults(feature_weight=1000.0 if args.optimizer == "lamb" else 30.0)
    # Any function of (logits, labels) to the batch's mean loss will do. Pre-training uses it too.
    criterion = nn.CrossEntropyLoss(label_smoothing=args.label_smoothing)
    is_detector = original.task == "detector"
    objective = cli.build_objective(args, data, MultiBoxLoss(original.priors) if is_detector else criterion)
    schedule = build_schedule(cli.schedule_spec(args), len(batches))

    # Check the budget and the flags before any work is done.
    importance = pruning.importance_function(args.importance, IMPORTANCE)
    groups, left_whole = args.once("parts", lambda: removable_parts(args, original))
    works_in_blocks = args.max_latency_ms and args.latency_runtime not in ("pytorch", "pt2")
    multiple = args.width_multiple or (channel_block() if works_in_blocks else None)
    chooser = pruning.WidthChooser(groups, pruning.CostFormula(original, groups), multiple, args.min_density)
    has_held_out = bool(data.val or data.seen_val)
    if args.sensitivity:
        args.refuse("--sensitivity only scans", *BUDGETS, "repeats", "bench")
        if not has_held_out:
            raise UserError("--sensitivity guides a choice, so it needs held-out images; raise --val-fraction")
    else:
        chooser.require(limits := size_limits(args, original))
    if args.importance == "taylor" and is_detector:
        raise UserError("--importance taylor is for classifiers; use error, l2 or bn")
    if args.importance == "bn":  # it refuses a group that has no BatchNorm
        importance(pruning.ImportanceInputs(original, groups, [], None))

    run, loop = cli.open_run(args, data), replace(cli.loop_spec(args), keep_start=has_held_out)
    original = cli.pretrain(args, original, objective, batches, evaluator, run)
    if args.sensitivity:
        return run.finish(scan(args, original, data, groups, evaluator, run))
    stopwatch = cli.stopwatch(args, original)

    def prune() -> tuple[Model, Result]:
        began, (calibration, held_out) = time.perf_counter(), cli.repair_images(args, data, args.seed)
        rankings = args.once("rankings", lambda: rank_parts(args, original, data, groups, calibration, run))
        metrics: Result = {f"max_{key}": limit for key, limit in limits.items()}
        metrics |= {"left_whole": list(left_whole), "left_whole_reasons": left_whole}
        if args.max_latency_ms:
            metrics["start_latency_ms"] = start_ms = stopwatch.start_ms()
            metrics["max_latency_ms"] = max_ms = values.resolve_duration(args.max_latency_ms, start_ms)

            def latency_ms(widths: Tensor) -> float:
                if widths.equal(chooser.full):
                    return start_ms
                candidate = pruning.pack_channels(original, groups, chooser.kept(rankings, widths))
                return start_ms * stopwatch.share(candidate, seconds=1.5, steady=True)

            widths = chooser.within_latency(rankings, limits, latency_ms, LATENCY_MARGIN * max_ms)
        else:
            widths = chooser.within(rankings, limits)
        kept = chooser.kept(rankings, widths)
        pruned = pruning.remove_channels(original, groups, kept, calibration, args.repair, held_out)
        metrics |= {"removed_blocks": list(pruned.card.edits.get("blocks", ()))}
        metrics |= {"prune_seconds": time.perf_counter() - began} | evaluator.measure("start", original)
        return pruned, metrics | (evaluator.measure("pruned", pruned) if args.epochs else {})

    model, metrics = cached_model(run, prune, original, args.sync_bn)  # a resume reads pruned.pt instead
    distributed.on_main(lambda: pruning.write_widths(original, model, run.folder))

    # Fine-tune. Any torch.optim optimiser of `model.parameters()` will do: `schedule` scales its learning rate.
    # It ignores the optimiser flags that you do not pass to it. `build_optimizer` spares biases and norms from decay.
    if args.distill:
        objective = with_distillation(args, objective, model, original, data)
    method = pruning.Masking()  # holds at zero any weights that were pruned earlier
    method.attach(model)
    optimizer = build_optimizer(model, cli.optimizer_spec(args))
    if args.bench:
        return run.finish(cli.benchmark(args, model, objective, batches, optimizer, schedule, method))
    best = train(model, objective, batches, optimizer, schedule, loop, run, evaluate=evaluator.validate, method=method)
    result = evaluator.test(best, run.folder) | metrics
    result |= pruning.report_savings(best.model, stopwatch, run.folder, start_ms=metrics.get("start_latency_ms"))
    return run.finish(result, failure=missed_budget(result))


if __name__ == "__main__":
    cli.launch(flags(), main)
