"""Make a supernet, whose subnets search_ga.py then scores without training each of them.

torchrun --nproc_per_node=4 train_supernet.py                  # an elastic ResNet, on the bundled images
python train_supernet.py --space model --init hf:timm/resnet18.a1_in1k --dataset photos/ --epochs 0
torchrun --nproc_per_node=4 train_supernet.py --space model --model blocks.py:net --dataset cifar10

--space model is that of the network's Choice modules or, with none, of its size, tokens, widths, heads and blocks.
A supernet trains for 12 epochs at --lr 0.2, or 0.02 from trained weights; a network's parts train for 8 epochs.
"""

import statistics
from dataclasses import replace
from typing import Any

from torch import nn

from lib import cli, distributed, nas, pruning
from lib.cli import values
from lib.data import BatchSpec
from lib.layers import open_choices, recalibrate
from lib.models import Model, Predictor, Weights, elastic_options, load_space, space_of, starting_model
from lib.profiling import Budget, BudgetSpec, cost_of
from lib.runs import Result
from lib.schedulers import ScheduleSpec, build_schedule
from lib.tasks import LOSS_TERM_FLAGS, PictureTask, PretrainSpec, StartSpec, picture_tasks, pretrain, read_start
from lib.training import (
    Distillation,
    DistillationSpec,
    LoopSpec,
    Objective,
    OptimizerSpec,
    Outcome,
    Row,
    build_optimizer,
    train,
)
from lib.utils import UserError, flag_name, log, warn

# The values of the flags that are unset: for a supernet whose subnets share its weights, and for a network's parts.
SHARED_DEFAULTS: dict[str, Any] = {"epochs": 12, "warmup_epochs": 0.5, "clip_grad": 2.0, "shift": 0}
SHARED_DEFAULTS |= {"strategy": "sandwich", "calibration_images": 1024}
PART_DEFAULTS: dict[str, Any] = {"epochs": 8, "batch_size": 64, "weight_decay": 1e-4, "warmup_epochs": 0.05}
PART_DEFAULTS |= {"strategy": "uniform"}
ANCHOR_FLAGS = ("train_macs", "temperature", "feature_weight")
PART_FLAGS = ("remove", "exclude", "width_multiple", "pretrain_epochs", "pretrain_lr", *ANCHOR_FLAGS)
# Of a task's flags, those that a supernet has no use for.
UNUSED_FLAGS = (
    "arch",
    "width_factor",
    *LOSS_TERM_FLAGS,
    "test_curve",
)
COMPARED_IMAGES = 1024  # of the validation split, on which an epoch's subnets are compared with the original


def flags() -> cli.Parser:
    """Declare this script's own flags, and add the shared groups."""
    parser = cli.Parser(__file__, __doc__)
    add = cli.flag_adder(parser.add_argument_group("supernet"))
    spaces = "model, nas-bench-macro, one that you have added, or for resnet_nas tiny, cifar, resnet50 or a file"
    add("--space", values.space, None, f"search space: {spaces} (default: that of --model or --init, or tiny)")
    strategy = "which subnets each step trains (default: sandwich for resnet_nas, else uniform)"
    add("--strategy", ("sandwich", "uniform", "progressive"), None, strategy)
    add(
        "--random-subnets",
        values.natural,
        1,
        "random subnets in a step, beside the largest and smallest",
        used_with="--strategy sandwich",
    )
    opening = (
        "three epochs: widths start to vary, depths start to vary, all train (default: 24, 26 and 36% of --epochs)"
    )
    add("--opening-epochs", values.non_negative, None, opening, nargs="+", used_with="--strategy progressive")
    add(
        "--calibration-images", values.positive_int, None, "training images to calibrate a subnet (default: up to 1024)"
    )

    add = cli.flag_adder(parser.add_argument_group("a trained network's parts"))
    add("--train-macs", values.budget, ["70%", "50%", "35%", "25%"], "MACs of the subnets that train", nargs="+")
    add(
        "--feature-weight", values.non_negative, None, "weight of the last feature map's loss (default: 30; lamb: 1000)"
    )
    parser.add_flags(pruning.PlanSpec)
    cli.add_task_flags(parser, picture_tasks(), without=UNUSED_FLAGS)
    cli.add_training_flags(parser)
    parser.add_flags(PretrainSpec)
    cli.add_run_flags(parser)
    parser.add_condition("strategy", *ANCHOR_FLAGS, used_with="--epochs")
    parser.set_defaults(nesterov=True, temperature=10.0)
    parser.set_defaults(epochs=None, lr=None, warmup_epochs=None, shift=None, val_fraction=None)
    return parser


def network_defaults(args: cli.Args, weights: Weights | None) -> dict[str, str]:
    """Return a --model and a --space that agree."""
    if args.space == "nas-bench-macro":
        if args.model not in (None, args.space):
            raise UserError("--space nas-bench-macro has its own network; for that of --model, give --space model")
        return {"model": args.space}
    is_elastic = args.model == "resnet_nas" or (not args.model and (not weights or elastic_options(weights)))
    if args.space in ("model", *nas.SPACES) or not (args.space or is_elastic):
        if not (args.model or weights):
            raise UserError(f"--space {args.space or 'model'} needs a network; give --init WEIGHTS or --model")
        return {"space": "model"}
    if args.model not in (None, "resnet_nas"):
        raise UserError(
            f"--space {args.space} is for resnet_nas; to search {args.model}, give --space model, or one that you added"
        )
    return {"model": "resnet_nas"}


def build_strategy(
    args: cli.Args, space: nas.Space | nas.TrainedSubnets, objective: Objective, steps_per_epoch: int
) -> nas.Uniform:
    """Return the objective that chooses each step's subnets, from the task's own."""
    if args.strategy == "sandwich":
        return nas.Sandwich(space, objective, args.seed, args.random_subnets)
    if args.strategy == "uniform":
        return nas.Uniform(space, objective, args.seed)
    args.set_defaults(opening_epochs=[share * args.epochs for share in (0.24, 0.26, 0.36)])
    if args.opening_epochs[-1] >= args.epochs > 0:
        log("training ends before --opening-epochs has opened the space, so the small subnets stay untrained")
    opening = tuple(epoch * steps_per_epoch for epoch in args.opening_epochs)
    return nas.Progressive(space, objective, args.seed, opening)


def result_of(task: PictureTask, best: Outcome[Any], largest: Model, smallest: Model | None) -> Result:
    """Test the smallest subnet that was trained, and the largest."""
    small = task.measure("smallest", smallest) if smallest else {}
    small |= {f"smallest_{key}": amount for key, amount in cost_of(smallest)._asdict().items()} if smallest else {}
    return task.test(replace(best, model=largest)) | small


def train_shared_weights(args: cli.Args, task: PictureTask, space: nas.Space, objective: Objective) -> Result:
    """Train a supernet whose subnets use its own weights: an elastic ResNet, a network with Choices, or your own."""
    if unused := [flag_name(name) for name in PART_FLAGS if args.is_changed(name)]:
        raise UserError(f"leave out {unused[0]}: it is for the parts of a network that has no Choice modules")
    args.set_defaults(**SHARED_DEFAULTS, lr=0.02 if task.start.weights else 0.2)
    model, batches = space.supernet, task.batches(args.fill(BatchSpec))
    space.calibrate(task, args.calibration_images)
    if task.data.seen_val and task.start.weights:
        task.compare_with(space.extract(space.largest()))
    val, smallest_key = task.held_out_images(), f"val_smallest_{task.val_metric}"
    strategy = build_strategy(args, space, objective, len(batches))
    optimizer = build_optimizer(model, args.fill(OptimizerSpec))
    schedule = build_schedule(args.fill(ScheduleSpec), len(batches))
    loop = args.fill(LoopSpec, find_unused=space.skips_parameters)

    def validate(supernet: Predictor) -> Row:
        trained = space.on(supernet)
        recalibrate(supernet, space.examples.calibration)  # this is the loop's copy, which is saved with these
        smallest = task.evaluate(trained.extract(space.smallest()), val)
        return task.evaluate(supernet, val).metrics("val_") | {smallest_key: smallest.score}

    def score(row: Row) -> float | None:
        """An epoch can be the result only once every subnet is being trained."""
        all_open = strategy.opening[-1] if isinstance(strategy, nas.Progressive) else 0
        return (
            (row[task.val_key] + row[smallest_key]) * (-1 if task.is_error else 1) if row["step"] > all_open else None
        )

    def save(supernet: Predictor) -> None:
        nas.save_supernet(space.on(supernet), run.folder / "model.pt", task.data_spec)

    run = cli.open_run(args, task.data, makes_model=loop.trains or bool(task.start.weights))
    best = train(model, strategy, batches, optimizer, schedule, loop, run, evaluate=validate, score=score, export=save)
    trained = space.on(best.model)
    return run.finish(result_of(task, best, trained.extract(space.largest()), trained.extract(space.smallest())))


def anchor_plans(args: cli.Args, fitness: nas.Screening) -> list[pruning.Plan]:
    """Return the best of a search's first candidates at each of --train-macs, from the cheapest on."""
    space = fitness.space
    whole, least = space.start_cost(), space.cost(space.smallest()).macs
    limits = [Budget.of(BudgetSpec(text), whole).macs or 0 for text in args.train_macs]
    if min(limits) < least:
        warn(f"no subnet is as small as the least of --train-macs; the smallest, at {least / whole.macs:.1%}, trains")
    plans = {fitness.best_of(space.along(Budget(max(least, limit)), None)[1]) for limit in limits}
    if space.largest() in plans:
        raise UserError("the whole network teaches, and does not train; give --train-macs below 100%")
    return sorted(plans, key=space.cost)


def train_parts(args: cli.Args, task: PictureTask, original: Predictor, objective: Objective) -> Result:
    """Rank a trained network's parts and, for --epochs, train the anchors: its subnets at each of --train-macs."""
    args.set_defaults(**PART_DEFAULTS, shift=4 if task.data.kind == "memory" else 0)
    if args.origin.saved.get("epochs") == 0:
        args.hold("this supernet has no subnets to go on training", "epochs")
    if task.data.is_unlabelled:
        task.compare_with(original)
    batches, pretraining = task.batches(args.fill(BatchSpec)), args.fill(PretrainSpec)
    args.set_defaults(**task.optimizer_defaults(original, batches, args.epochs, args.chosen("optimizer", "lr"), 0.004))
    args.set_defaults(feature_weight=1000.0 if args.optimizer == "lamb" else 30.0)
    args.set_defaults(calibration_images=task.calibration_count(original))
    space = nas.PartSpace(*pruning.Plans.find(original, args.fill(pruning.PlanSpec)), args.calibration_images)
    space.calibrate(task, args.calibration_images)

    run = cli.open_run(
        args, task.data, makes_model=bool(args.epochs or task.start.weights or pretraining.epochs(task.start))
    )
    original = pretrain(pretraining, task, original, objective, batches, run).eval()
    space, val = space.on(original), task.held_out_images()
    space.cache, examples = run, space.examples
    space.prepare()
    fitness = nas.Screening(space, task)
    plans = anchor_plans(args, fitness) if args.epochs else [space.largest()]
    space.release()
    anchors = nas.Anchors(space, plans)
    strategy = build_strategy(args, nas.TrainedSubnets(tuple(plans)), objective, len(batches))
    distillation = Distillation(nas.EachAnchor(strategy), original, args.fill(DistillationSpec))
    for subnet in anchors.subnets.values():
        distillation.match_features(subnet, examples.calibration[0])
    method = pruning.Masking()  # holds at zero any weights that were pruned earlier
    method.attach(anchors)
    optimizer = build_optimizer(anchors, args.fill(OptimizerSpec))
    schedule = build_schedule(args.fill(ScheduleSpec), len(batches))
    loop = args.fill(LoopSpec, find_unused=True, keep_start=True)
    largest, mean_key = task.evaluate(original, val).metrics("val_"), f"val_subnets_{task.val_metric}"

    def validate(trained: nas.Anchors) -> Row:
        if not args.epochs:
            return largest
        found = [fitness.referee(subnet, COMPARED_IMAGES) for subnet in trained.subnets.values()]
        means = {mean_key: statistics.fmean(own.score for own in found)}
        means["val_divergence"] = statistics.fmean(own.divergence for own in found)
        return largest | {f"val_smallest_{task.val_metric}": found[0].score} | means

    def score(row: Row) -> float:
        """The anchors' mean score. The divergence only settles ties."""
        return row.get(mean_key, 0) * (-1 if task.is_error else 1) - 1e-3 * row.get("val_divergence", 0)

    def save(trained: nas.Anchors) -> None:
        space.updates = trained.updates(examples.calibration)
        nas.save_supernet(space, run.folder / "model.pt", task.data_spec)

    best = train(
        anchors,
        distillation,
        batches,
        optimizer,
        schedule,
        loop,
        run,
        evaluate=validate,
        score=score,
        export=save,
        method=method,
    )
    space.updates = best.model.updates(examples.calibration)
    return run.finish(result_of(task, best, original, space.extract(plans[0]) if args.epochs else None))


def elastic_resnet(args: cli.Args, task: PictureTask) -> nas.ResNetSpace:
    """Return the space of a resnet_nas, whose supernet is fresh or grown from the starting weights."""
    weights, spec = task.start.weights, task.model_spec
    choices = space_of(weights, args.space)[0] if weights else load_space(args.space or "tiny")
    spec = replace(spec, options=choices.options(choices.largest()) | spec.options, supernet=True)
    spec = replace(spec, **args.only("calibration_images"))
    return nas.ResNetSpace(task.starting_model(starting_model(spec, task.data, weights), needs_accuracy=False), choices)


def main(args: cli.Args) -> Result:
    """Load the data and the network, and train the kind of supernet that they make."""
    device = distributed.start(args.device)
    start = read_start(args.fill(StartSpec), picture_tasks())
    args.set_defaults(**network_defaults(args, start.weights))
    start = replace(start, spec=args.fill(StartSpec))
    args.set_defaults(**{"val_fraction": 0.1} | start.defaults)  # such as the split that its weights were trained on
    is_model, spec = args.space == "model", args.fill(start.task.Spec, test_curve=False)
    task = picture_tasks()[args.task](spec, start, device, keep_absent_classes=is_model, accept_unlabelled=is_model)
    if not task.data.seen_val:
        task.held_out_images()

    space: nas.Space | None = None
    if args.space in ("model", "nas-bench-macro", *nas.SPACES):
        model = task.starting_model()
        if args.space in nas.SPACES:
            args.set_defaults(strategy="uniform")
            space = nas.own_space(args.space, model)
        elif open_choices(model.net):
            args.set_defaults(strategy="uniform")
            space = nas.ChoiceSpace(model)
    else:
        space = elastic_resnet(args, task)
        model = space.supernet
    # Any function from a batch's logits and labels to its mean loss will do. Other tasks bring their own.
    criterion = task.criterion(model) or nn.CrossEntropyLoss(label_smoothing=args.label_smoothing)
    objective = task.objective(criterion)
    if space is None:
        return train_parts(args, task, model, objective)
    if task.data.is_unlabelled:
        raise UserError("a network of Choices trains on labels; give --dataset a folder of pictures for each class")
    return train_shared_weights(args, task, space, objective)


if __name__ == "__main__":
    cli.launch(flags(), main)
