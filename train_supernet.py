"""Make a supernet, whose subnets search_ga.py then scores without training each of them.

torchrun --nproc_per_node=4 train_supernet.py                  # an elastic ResNet, on the bundled images
python train_supernet.py --space model --init hf:timm/resnet18.a1_in1k --dataset photos/ --epochs 0
torchrun --nproc_per_node=4 train_supernet.py --space model --model blocks.py:net --dataset cifar10

--space model is that of the network's Choice modules or, with none, of its widths, heads and blocks.
A supernet trains for 12 epochs at --lr 0.2, or 0.02 from trained weights; a network's parts train for 8 epochs.
"""

import statistics
from dataclasses import replace
from typing import Any

from lib import cli, distributed, nas, pruning
from lib.classification import (
    Classification,
    ClassifierEvaluator,
    Teacher,
    classifier_result,
    describe_result,
    evaluate,
    label_by_model,
)
from lib.cli import values
from lib.data import Data, DataSpec, Split, load_data
from lib.layers import open_choices, recalibrate
from lib.models import Classifier, ModelSpec, Weights, elastic_options, starting_model, starting_weights, to_device
from lib.profiling import count
from lib.runs import Result
from lib.schedulers import build_schedule
from lib.training import Outcome, build_optimizer, train
from lib.utils import UserError, log, warn

# The values of the flags that are unset: for a supernet whose subnets share its weights, and for a network's parts.
SHARED_DEFAULTS: dict[str, Any] = {"epochs": 12, "warmup_epochs": 0.5, "clip_grad": 2.0, "shift": 0}
SHARED_DEFAULTS |= {"strategy": "sandwich", "calibration_images": 1024}
PART_DEFAULTS: dict[str, Any] = {"epochs": 8, "batch_size": 64, "weight_decay": 1e-4, "warmup_epochs": 0.05}
PART_DEFAULTS |= {"strategy": "uniform"}
ANCHOR_FLAGS = ("train_macs", "temperature", "feature_weight")
PART_FLAGS = ("remove", "exclude", "width_multiple", "pretrain_epochs", "pretrain_lr", *ANCHOR_FLAGS)
COMPARED_IMAGES = 1024  # of the validation split, on which an epoch's subnets are compared with the original


def flags() -> cli.Parser:
    """Declare this script's own flags, and add the shared groups."""
    parser, number = cli.Parser(__file__, __doc__), values.positive_int
    add = cli.flag_adder(parser.add_argument_group("supernet"))
    spaces = "model, nas-bench-macro, or for resnet_nas tiny, cifar, resnet50 or a file"
    add("--space", values.space, None, f"search space: {spaces} (default: that of --model or --init, or tiny)")
    strategy = "which subnets each step trains (default: sandwich; uniform for --space model)"
    add("--strategy", ("sandwich", "uniform", "progressive"), None, strategy)
    add("--random-subnets", values.natural, 1, "random subnets in a sandwich step, beside the largest and smallest")
    opening = "three epochs of progressive training: widths start to vary, depths start to vary, all subnets train"
    add("--opening-epochs", values.non_negative, None, f"{opening} (default: 24, 26 and 36% of --epochs)", nargs="+")
    add(
        "--calibration-images", number, None, "training images for a subnet's statistics or refit (default: up to 1024)"
    )

    add = cli.flag_adder(parser.add_argument_group("a trained network's parts"))
    add("--remove", pruning.PARTS, None, "the kinds of part that subnets may lack (default: all three)", nargs="+")
    add("--exclude", str, None, "layers to leave whole: names, or patterns like 'fc*'", nargs="+", metavar="NAME")
    add("--width-multiple", number, None, "widths are multiples of N (default: 8; less in layers under 128 wide)")
    add(
        "--train-macs",
        values.budget,
        ["70%", "50%", "35%", "25%"],
        "MACs of the subnets that train in turns",
        nargs="+",
    )
    add("--temperature", values.positive, 10.0, "temperature T that softens the original's and a subnet's outputs")
    add(
        "--feature-weight", values.non_negative, None, "weight of the last feature map's loss (default: 30; lamb: 1000)"
    )
    add("--pretrain-epochs", values.natural, None, "epochs of plain training first (default: 0 with --init, else 3)")
    add("--pretrain-lr", values.positive, None, "peak learning rate of --pretrain-epochs, by SGD (default: 0.05)")
    cli.add_model_flags(parser, "resnet_nas", arch=False)
    cli.add_head_flags(parser)
    cli.add_data_flags(parser)
    cli.add_training_flags(parser)
    cli.add_run_flags(parser)
    parser.set_defaults(nesterov=True, epochs=None, lr=None, warmup_epochs=None, shift=None, val_fraction=None)
    return parser


def with_network(args: cli.Args, weights: Weights | None) -> cli.Args:
    """Return the flags with a --model and a --space that agree."""
    if args.space == "nas-bench-macro":
        if args.model not in (None, args.space):
            raise UserError("--space nas-bench-macro has its own network; for that of --model, give --space model")
        return args.replace(model=args.space)
    is_elastic = args.model == "resnet_nas" or (not args.model and (not weights or elastic_options(weights)))
    if args.space == "model" or not (args.space or is_elastic):
        if not (args.model or weights):
            raise UserError("--space model needs a network; give --init WEIGHTS or --model")
        return args.replace(space="model")
    if args.model not in (None, "resnet_nas"):
        raise UserError(f"--space {args.space} is for resnet_nas; to search {args.model}, give --space model")
    return args.replace(model="resnet_nas")


def build_strategy(args: cli.Args, space: Any, steps_per_epoch: int) -> nas.Sandwich | nas.Uniform:
    """Return the objective that chooses each step's subnets and their losses."""
    if args.opening_epochs and args.strategy != "progressive":
        log(f"--strategy {args.strategy} does not use --opening-epochs")
    if args.strategy == "sandwich":
        return nas.Sandwich(space, args.seed, args.label_smoothing, args.random_subnets)
    args.ignore("it is for --strategy sandwich", "random_subnets")
    if args.strategy == "uniform":
        return nas.Uniform(space, args.seed, args.label_smoothing)
    args.opening_epochs = args.opening_epochs or [share * args.epochs for share in (0.24, 0.26, 0.36)]
    if args.opening_epochs[-1] >= args.epochs > 0:
        log("training ends before --opening-epochs has opened the space, so the small subnets stay untrained")
    opening = tuple(epoch * steps_per_epoch for epoch in args.opening_epochs)
    return nas.Progressive(space, args.seed, args.label_smoothing, opening=opening)


def held_out_images(data: Data) -> Split:
    """Return the validation images, which a search will need."""
    if data.val is None:
        raise UserError("a search needs validation images that the supernet has not seen; raise --val-fraction")
    return data.val


def result_of(
    args: cli.Args, data: Data, best: Outcome[Any], largest: Classifier, smallest: Classifier | None
) -> Result:
    """Test the largest subnet, and the smallest that was trained."""
    small: Result = {}
    if smallest is not None:
        cost, test = count(smallest, smallest.example()), evaluate(smallest, data.test, args.eval_batch_size)
        small = {test.metric: test.top1, "macs": cost["macs"], "params": cost["params"]}
        log(f"smallest subnet: {describe_result(test.result() | cost)}")
    test = evaluate(largest, data.test, args.eval_batch_size)
    result = classifier_result(largest, data, test, best.row.get(data.val_key))
    log(f"largest subnet:  {describe_result(result)}")
    return result | {"epoch": best.row["epoch"]} | {f"smallest_{key}": x for key, x in small.items()} | best.timing


def train_shared_weights(args: cli.Args, model: Classifier, space: Any, data: Data, data_spec: DataSpec) -> Result:
    """Train a supernet whose subnets use its own weights: an elastic ResNet, or a network with Choices."""
    args.refuse("it is for the parts of a network that has no Choice modules", *PART_FLAGS)
    is_trained = bool(args.init or args.pretrained)
    args = args.with_defaults(**SHARED_DEFAULTS, lr=0.02 if is_trained else 0.2)
    batches, calibration = cli.training_batches(args, data), data.calibration(args.calibration_images)
    if data.seen_val and is_trained:
        label_by_model(data, space.extract(model, space.largest(), calibration), args.eval_batch_size)
    val = held_out_images(data)
    objective = build_strategy(args, space, len(batches))
    optimizer = build_optimizer(model, cli.optimizer_spec(args))
    schedule = build_schedule(cli.schedule_spec(args), len(batches))
    skips_blocks = isinstance(space, nas.ChoiceSpace) or any(fewest < most for fewest, most in space.depths)
    loop = replace(cli.loop_spec(args), find_unused=skips_blocks)

    def validate(supernet: Classifier) -> dict[str, float]:
        if isinstance(space, nas.ChoiceSpace):
            space.select(supernet, space.largest())
        recalibrate(supernet, calibration)  # this is the loop's copy, which is saved with these statistics
        subnets = supernet, space.extract(supernet, space.smallest(), calibration)
        largest, smallest = (evaluate(net, val, args.eval_batch_size) for net in subnets)
        return largest.metrics("val_") | {f"val_smallest_{val.metric}": smallest.top1}

    def score(row: dict[str, float]) -> float | None:
        """An epoch can be the result only once every subnet is being trained."""
        all_open = objective.opening[-1] if isinstance(objective, nas.Progressive) else 0
        return row[data.val_key] + row[f"val_smallest_{val.metric}"] if row["step"] > all_open else None

    def save(supernet: Classifier) -> None:
        nas.save_supernet(supernet, run.folder / "model.pt", space, data_spec)

    run = cli.open_run(args, data)
    best = train(model, objective, batches, optimizer, schedule, loop, run, evaluate=validate, score=score, export=save)
    largest, smallest = (space.extract(best.model, arch, calibration) for arch in (space.largest(), space.smallest()))
    return run.finish(result_of(args, data, best, largest, smallest))


def train_parts(args: cli.Args, original: Classifier, data: Data, data_spec: DataSpec) -> Result:
    """Rank a trained network's parts and, for --epochs, train the anchors: its subnets at each of --train-macs."""
    args = args.with_defaults(**PART_DEFAULTS)
    if args.saved and not args.saved["epochs"]:
        args.hold("this supernet has no subnets to go on training", "epochs")
    if not (args.epochs or args.saved):
        args.ignore("--epochs 0 trains no subnet", "strategy", *ANCHOR_FLAGS)
    if data.is_unlabelled:
        label_by_model(data, original, args.eval_batch_size)
    args = args.with_defaults(shift=4 if data.kind == "memory" else 0)
    args, batches = cli.with_calibration_default(args, original), cli.training_batches(args, data)
    args = cli.with_optimizer_defaults(args, original, batches, is_trained=True, sgd_lr=0.004)
    args = args.with_defaults(feature_weight=1000.0 if args.optimizer == "lamb" else 30.0)
    calibration, held_out = cli.repair_images(args, data)
    groups, _ = pruning.find_parts(original, args.exclude, args.remove or pruning.PARTS)

    run, evaluator = cli.open_run(args, data), ClassifierEvaluator(data, args.eval_batch_size, test_curve=False)
    original = cli.pretrain(args, original, Classification(args.label_smoothing), batches, evaluator, run).eval()
    rankings = cli.rank_by_error(original, groups, calibration, run)
    space = nas.PartSpace(original, groups, rankings, args.width_multiple, args.calibration_images)
    space.held_out, val = held_out, held_out_images(data)

    whole, least = (space.cost(arch).macs for arch in (space.largest(), space.smallest()))
    limits = [values.resolve_budget(text, whole) for text in args.train_macs if args.epochs]
    if any(limit < least for limit in limits):
        warn(
            f"no subnet is as small as the least of --train-macs; the smallest, at {least / whole:.1%}, trains instead"
        )
    chosen = {nas.Allocations(space, nas.Budget(max(least, limit))).greedy() for limit in limits}
    archs = sorted(chosen, key=space.cost) or [space.largest()]
    if args.epochs and space.largest() in archs:
        raise UserError("the whole network teaches, and does not train; give --train-macs below 100%")
    anchors = nas.Anchors(original, space, archs, calibration)
    strategy = build_strategy(args, nas.TrainedSubnets(tuple(archs)), len(batches))
    teacher = Teacher(original, args.temperature)
    objective = nas.OriginalTeaches(strategy, anchors, teacher, args.feature_weight, calibration[0])
    (method := pruning.Masking()).attach(anchors)  # holds at zero any weights that were pruned earlier
    optimizer = build_optimizer(anchors, cli.optimizer_spec(args))
    schedule = build_schedule(cli.schedule_spec(args), len(batches))
    loop = replace(cli.loop_spec(args), find_unused=True, keep_start=True)
    largest = evaluate(original, val, args.eval_batch_size).metrics("val_")
    divergence = nas.Divergence(original, val, args.eval_batch_size, COMPARED_IMAGES) if args.epochs else None

    def validate(trained: nas.Anchors) -> dict[str, float]:
        if divergence is None:
            return largest
        scores = [*map(divergence, trained.subnets.values())]
        means = {f"val_subnets_{val.metric}": statistics.fmean(score.fitness for score in scores)}
        means["val_divergence"] = statistics.fmean(-score.quality for score in scores)
        return largest | {f"val_smallest_{val.metric}": scores[0].fitness} | means

    def score(row: dict[str, float]) -> float:
        """The anchors' mean accuracy. The divergence only settles ties."""
        return row.get(f"val_subnets_{val.metric}", 0) - 1e-3 * row.get("val_divergence", 0)

    def save(trained: nas.Anchors) -> None:
        space.updates = trained.updates(calibration)
        nas.save_supernet(original, run.folder / "model.pt", space, data_spec)

    hooks: dict[str, Any] = {"evaluate": validate, "score": score, "export": save, "method": method}
    best = train(anchors, objective, batches, optimizer, schedule, loop, run, **hooks)
    space.updates = best.model.updates(calibration)
    smallest = space.extract(original, archs[0], calibration) if args.epochs else None
    return run.finish(result_of(args, data, best, original, smallest))


def main(args: cli.Args) -> Result:
    """Load the data and the network, and train the kind of supernet that they make."""
    device = distributed.start(args.device)
    weights = starting_weights(args.init, args.pretrained, args.model)
    args = cli.with_model_defaults(with_network(args, weights), weights)  # such as the split that it was trained on
    args = args.with_defaults(val_fraction=0.1)
    data_spec = cli.data_spec(args, weights, keep_absent_classes=args.space == "model")
    data = load_data(replace(data_spec, accept_unlabelled=args.space == "model"), device)
    if not data.seen_val:
        held_out_images(data)

    if args.space in ("model", "nas-bench-macro"):
        model = cli.load_or_build_model(args, data, weights, device)
        if not open_choices(model.net):
            return train_parts(args, model, data, data_spec)
        if data.is_unlabelled:
            raise UserError("a network of Choices trains on labels; give --dataset a folder of pictures for each class")
        args = args.with_defaults(strategy="uniform")
        return train_shared_weights(args, model, nas.ChoiceSpace(model), data, data_spec)
    space = nas.space_of(weights, args.space)[0] if weights else nas.load_space(args.space or "tiny")
    options = space.options(space.largest()) | cli.model_options(args) | cli.head_options(args)
    spec = ModelSpec(
        "resnet_nas", options, args.mean, args.std, args.seed, True, args.calibration_images or 1024, args.image_size
    )
    model = to_device(starting_model(spec, data, weights), device, args.sync_bn)
    cli.log_setup(model, data)
    return train_shared_weights(args, model, space, data, data_spec)


if __name__ == "__main__":
    cli.launch(flags(), main)
