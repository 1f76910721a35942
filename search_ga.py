"""Search for the fastest file that keeps an accuracy, or for the most accurate network within a budget.

    python search_ga.py --init hf:timm/resnet18.a1_in1k --dataset photos/ --max-drop 1
    python search_ga.py --init runs/train_cifar/latest --dataset photos/ --max-drop 2 --backbones small --front 4
    python search_ga.py --init hf:google/vit-base-patch16-224 --dataset pictures/ --max-macs 50%
    python search_ga.py --max-macs 50%                      # the latest supernet, on its own validation split
    python search_ga.py --config transfer-short --dataset photos/                                 # by fine-tuning
    python search_ga.py --table nas-bench-macro_cifar10.json --evaluations 50 --repeats 100

With --init and no budget, it is --max-drop 1. Under torchrun the ranks score different candidates. The training flags
are for --epochs of distillation, and for fitness by fine-tuning.
"""

import math
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lib import cli, distributed, nas, pruning
from lib.cli import values
from lib.data import BatchSpec
from lib.export import channel_block
from lib.models import Model, ModelSpec, Weights, elastic_options, space_of, starting_model, to_device
from lib.profiling import Budget, BudgetSpec, Stopwatch, TimingSpec
from lib.runs import Result, Run
from lib.schedulers import ScheduleSpec, build_schedule
from lib.shipping import ShippingSpec
from lib.tasks import LOSS_TERM_FLAGS, TASKS, HeadSpec, PictureTask, Start, StartSpec, Task, fitted_starts, read_start
from lib.training import DistillationSpec, LoopSpec, OptimizerSpec, TrainingSetup, build_optimizer
from lib.utils import UserError, expect, flag_name, is_user_code, log, read_document

LATEST_SUPERNET = "runs/train_supernet/latest"
FINE_TUNING, SUPERNET = "--fitness finetune", "--supernet or no --table"  # conditions of flags
TRAINING = f"{FINE_TUNING} or --epochs"
SOURCE_FLAGS = ("source_dataset", "source_image_size", "source_batch_size", "source_epochs", "source_lr")
REMAPPING_FLAGS = ("space", "rounds", "source_dataset", *vars(HeadSpec()))
# Of a task's flags, those that a search has no use for.
UNUSED_FLAGS = (
    "pretrained",
    "batchnorm",
    "shortcut",
    "dropout",
    "widths",
    "width_factor",
    "test_curve",
    *LOSS_TERM_FLAGS,
)


def flags() -> cli.Parser:
    """Declare this script's own flags, and add the shared groups."""
    parser, count = cli.Parser(__file__, __doc__), values.positive_int
    add = cli.flag_adder(parser.add_argument_group("search"))
    add(
        "--max-drop",
        values.non_negative,
        None,
        "find the fastest file that loses at most so many points of top-1, or of AP",
        needs="no --table and no --fitness finetune and no --arch",
        metavar="POINTS",
    )
    add(
        "--backbones",
        values.source,
        None,
        "other pretrained networks that compete under --max-drop; `small` is a list of three MobileNets",
        nargs="+",
        metavar="MODEL",
    )
    add(
        "--supernet",
        values.path,
        None,
        f"a supernet's model file or run (default: {LATEST_SUPERNET})",
        needs="no --init",
    )
    add("--front", count, None, "save N models along the front of accuracy against cost", needs=SUPERNET)
    add(
        "--arch",
        values.path,
        None,
        "architecture file to start from, with its mutants (default: --init's, or random)",
        needs=SUPERNET,
        used_with="--algorithm ga|evolution",
    )
    add(
        "--fitness",
        ("inherit", "finetune"),
        None,
        "how a candidate gets weights (default: inherit; finetune for a resnet_nas as --init)",
        needs="no --table",
    )
    add(
        "--calibration-images",
        count,
        None,
        "training images for a candidate's statistics or refit (default: up to 1024)",
    )
    add(
        "--fitness-images",
        count,
        None,
        "validation images that score a candidate (default: all; by divergence, up to 512)",
        common=False,
        needs="no --table and no --fitness finetune",
    )
    timed = "networks that are timed for the formula of latency (default: 16; under --max-drop, 8)"
    add("--latency-samples", count, None, timed, common=False, needs="--max-latency-ms or --max-drop")
    add("--table", values.path, None, "JSON file to look accuracies up in, alone or for a --supernet of Choices")
    add(
        "--repeats",
        count,
        1,
        "searches to run on a table, with seeds from --seed up",
        needs="--table and no --supernet",
    )
    parser.add_flags(BudgetSpec, nas.GeneticSpec)
    parser.add_flags(pruning.PlanSpec, needs=SUPERNET)
    parser.add_flags(ShippingSpec)
    parser.add_condition(*vars(TimingSpec()), "thumbnails", needs=SUPERNET)

    add = cli.flag_adder(parser.add_argument_group("fine-tuning and transfer"))
    add("--space", values.space, None, "search space (default: the one that the starting weights are from)")
    add(
        "--halving",
        count,
        3,
        "the best 1/N of the candidates train N times as long; 1 trains all in full",
        common=False,
    )
    add("--rounds", count, 1, "searches to run, each from the winner of the one before")
    add("--source-dataset", values.dataset, None, "data set that each round's winner is trained on")
    add(
        "--source-image-size",
        values.pixels,
        None,
        "image size of the source data (default: its own, or 224)",
        common=False,
    )
    add("--source-batch-size", count, 256, "images per update on the source data, over all processes", common=False)
    add("--source-epochs", count, 10, "epochs on the source data in each round", common=False)
    add("--source-lr", values.positive, 0.01, "peak learning rate on the source data", common=False)
    parser.add_flags(HeadSpec, used_with=FINE_TUNING)
    cli.add_task_flags(parser, TASKS, without=UNUSED_FLAGS)
    cli.add_training_flags(parser, used_with=TRAINING)
    cli.add_run_flags(parser)
    parser.add_condition("space", "rounds", "source_dataset", needs=FINE_TUNING)
    parser.add_condition("lr", needs=TRAINING)
    parser.add_condition("halving", "label_smoothing", *SOURCE_FLAGS, used_with=FINE_TUNING)
    parser.add_condition("temperature", used_with="--epochs and no --fitness finetune")
    parser.add_condition("model", "dataset", "max_latency_ms", "generations", "epochs", needs=SUPERNET)
    parser.add_condition("init", needs="no --table")
    parser.set_defaults(dataset=None, val_fraction=None, epochs=None, lr=None, batch_size=32, warmup_epochs=0.5)
    parser.set_defaults(temperature=2.0)
    return parser


def wants_fine_tuning(args: cli.Args, weights: Weights) -> bool:
    """Return whether --init is searched by fine-tuning: a resnet_nas, or a supernet of shared weights."""
    if args.max_drop is not None or args.backbones or args.is_changed("remove"):
        return False
    is_asked = any(map(args.is_changed, (*REMAPPING_FLAGS, "halving")))
    is_named = (args.model or weights.facts.get("name") or "resnet_nas") == "resnet_nas"
    return bool((is_named or is_asked) and elastic_options(weights)) or nas.space_name(weights) not in (None, "parts")


def take_supernets_split(args: cli.Args, split: dict[str, object], may_resize: bool) -> None:
    """Set the flags that load the data as the supernet had it split, so that its validation images stay unseen."""
    for key in ("val_fraction", "test_fraction", "split_seed", "split_rule", *(() if may_resize else ("image_size",))):
        if not args.resumed and args.chosen(key) and vars(args)[key] != split[key]:
            raise UserError(f"the supernet was trained with {flag_name(key)} {split[key]}; leave the flag out")
        setattr(args, key, split[key])
    if args.dataset is None and is_user_code(str(split["dataset"])):
        raise UserError(f"a model file may not run code; give the supernet's data again: --dataset {split['dataset']}")
    args.set_defaults(dataset=split["dataset"], image_size=split["image_size"])
    if os.path.isdir(str(split["data_dir"])):
        args.set_defaults(data_dir=split["data_dir"])


def load_task(args: cli.Args, start: Start, kind: str, device: torch.device) -> Task:
    """Load the data for a `kind` of space. A supernet's are its own, unless it is remapped and fine-tuned."""
    assert start.weights
    split, is_remapped = start.weights.notes.get("split"), kind == "remapped"
    settings: dict[str, Any] = {
        "keep_absent_classes": kind in ("network", "parts"),
        "accept_unlabelled": kind == "network",
    }
    if split and (not is_remapped or args.dataset in (None, split["dataset"])):
        take_supernets_split(args, split, may_resize=is_remapped)
        settings |= {key: vars(args)[key] or split[key] for key in ("limit_train", "limit_eval")}
        settings["accept_unlabelled"] = split.get("accept_unlabelled", False)
        start = replace(start, spec=replace(start.spec, dataset=args.dataset, view_rule="implied"))
    args.set_defaults(**{"val_fraction": 1 / 3 if kind == "network" else 0.2} | start.defaults)
    if not issubclass(start.task, PictureTask):
        return start.task(args.fill(start.task.Spec), start, device)
    args.set_defaults(dataset="sample")
    return start.task(args.fill(start.task.Spec), start, device, **settings)


def training(args: cli.Args, task: Task, model: Model) -> TrainingSetup:
    """Say how a candidate is trained on a task's data."""
    batches = task.batches(args.fill(BatchSpec))
    criterion = task.criterion(model) or nn.CrossEntropyLoss(label_smoothing=args.label_smoothing)
    make_optimizer = partial(build_optimizer, spec=args.fill(OptimizerSpec))
    schedule = build_schedule(args.fill(ScheduleSpec), len(batches))
    return TrainingSetup(batches, task.objective(criterion), make_optimizer, schedule, args.fill(LoopSpec))


def distiller(args: cli.Args, task: Task, model: Model) -> nas.Distiller | None:
    """Say how a finalist learns from its original for --epochs. It reads no labels."""
    if not args.epochs:
        return None
    chosen, batches = args.chosen("optimizer", "lr"), task.batches(args.fill(BatchSpec))
    args.set_defaults(**task.optimizer_defaults(model, batches, args.epochs, chosen, 0.004, keeps_statistics=True))
    feature_weight = task.defaults.get("feature_weight", 1000.0 if args.optimizer == "lamb" else 30.0)
    spec = args.fill(DistillationSpec, label_weight=0.0, feature_weight=feature_weight)
    return nas.Distiller(training(args, task, model), spec)


def network_space(args: cli.Args, task: Task) -> nas.Space:
    """Return the space of a trained network's plans. Its parts are ranked once they are needed."""
    model = task.starting_model().eval()
    spec = args.fill(pruning.PlanSpec, kernel_block=channel_block())
    space = nas.PartSpace.of_network(model, spec, task, args.calibration_images)
    args.set_defaults(**space.defaults_beside(args.chosen("population", "evaluations")))
    return space


def supernet_space(args: cli.Args, task: PictureTask, name: str) -> nas.Space:
    """Return the space of a supernet, with the images that its subnets are calibrated on."""
    weights = task.start.weights
    assert weights
    if task.data.classes != weights.facts["classes"]:
        advice = "use --fitness finetune" if name == "resnet_nas" else "run train_supernet.py on it"
        raise UserError(f"this search needs the supernet's classes; check --dataset, or {advice}")
    for flag in ("exclude", "width_multiple", *["remove"] * (name != "parts")):
        if args.is_changed(flag):
            raise UserError(f"leave out {flag_name(flag)}: the supernet's genes were settled by train_supernet.py")
    supernet = starting_model(replace(task.model_spec, options={}), task.data, weights)
    space = nas.SPACES[name].from_note(to_device(supernet, task.device).eval(), weights.notes[name])
    space = space.limited_to(args.remove) if isinstance(space, nas.PartSpace) else space
    args.set_defaults(**space.defaults_beside(args.chosen("population", "evaluations")))
    space.calibrate(task, args.calibration_images)
    return space


def remapping(args: cli.Args, task: PictureTask) -> tuple[nas.ResNetSpace, nas.Remapping, nas.Remapping | None]:
    """Return the space of a resnet_nas's weights, and how its networks train on the target and source data."""
    weights = task.start.weights
    assert weights
    if args.model not in (None, "resnet_nas") or args.space in ("model", "nas-bench-macro"):
        raise UserError("only a resnet_nas is remapped; leave out --model and --space, or run train_supernet.py first")
    args.set_defaults(calibration_images=1024)
    choices, origin = space_of(weights, args.space)

    def model_spec(own: PictureTask, head: dict[str, object]) -> ModelSpec:
        spec = replace(own.model_spec, model="resnet_nas", options=choices.options(origin) | head)
        return replace(spec, supernet=bool(args.supernet), calibration_images=0)

    spec = model_spec(task, task.spec.model_options)
    whole = to_device(starting_model(spec, task.data, weights), task.device)
    task.check_start(whole, needs_accuracy=False)
    space = nas.ResNetSpace(whole, choices)
    target = nas.Remapping(space, task, training(args, task, whole), spec, weights, args.calibration_images)
    if not args.source_dataset:
        return space, target, None
    own = args.replace(**{flag.removeprefix("source_"): vars(args)[flag] for flag in SOURCE_FLAGS}, val_fraction=0.0)
    source = type(task)(own.fill(task.Spec), replace(task.start, weights=None), task.device)
    how = training(own, source, whole), model_spec(source, {}), weights, args.calibration_images
    return space, target, nas.Remapping(space, source, *how)


def search_on_table(args: cli.Args) -> Result:
    """Look each candidate's accuracy up, and report how far the search ends from the table's best."""
    args.set_defaults(population=20 if args.algorithm == "evolution" else 10, children=1, evaluations=100)
    table = nas.load_table(args.table)
    budget = Budget.of(args.fill(BudgetSpec), table.most_expensive())
    table = table.within(budget)
    run = cli.open_run(args, makes_model=False)
    result = nas.search_table(table, args.fill(nas.GeneticSpec), args.repeats, run)
    log(f"mean regret {result['mean_regret']:.3f} points, over {args.repeats} x {result['evaluations']} evaluations")
    return run.finish(result | budget.result())


def screening(args: cli.Args, task: Task, space: nas.Space, distils: nas.Distiller | None, run: Run) -> nas.Screening:
    """Fit any new head, write start.pt, and return the fitness that compares candidates with it."""
    expect({})  # the job's bar begins here, and its time left is known once the search does
    judged, start = fitted_starts(task, space.supernet, run)
    space = space.on(judged)
    space.cache = run
    return nas.Screening(space, task, args.fitness_images, start, distils)


def finished(args: cli.Args, run: Run) -> Result | None:
    """Return the result of a resumed search that has nothing left to do."""
    return None if args.is_changed("generations") or args.is_changed("evaluations") else run.finished("")


def search_within_drop(args: cli.Args, task: Task, space: nas.Space) -> Result:
    """Let the start and any backbones contend for the fastest file within --max-drop."""
    args.set_defaults(latency_runtime="int8", latency_samples=8)
    limits, spec = Budget.of(args.fill(BudgetSpec), space.start_cost()), args.fill(nas.GeneticSpec)
    limits.require(space.cost(space.smallest()))
    distils, rivals = distiller(args, task, space.supernet), []
    for source in nas.backbone_sources(args.backbones):
        start = read_start(args.fill(StartSpec, init=source, model=None, classes=None), TASKS)
        rival = load_task(args, start, "backbone", task.device)
        nas.require_same_pictures(rival, task)
        own = args.replace(exclude=None)  # the start's layers are not a backbone's
        rivals.append((source, rival, network_space(own, rival)))
    workshop = nas.Workshop(task, space.supernet, args.fill(ShippingSpec))
    start_ms = workshop.stopwatch.start_ms() if args.max_latency_ms else 1.0
    max_share = values.resolve_duration(args.max_latency_ms, start_ms) / start_ms if args.max_latency_ms else math.inf

    run = cli.open_run(args, task.data)
    if result := finished(args, run):
        return run.finish(result)
    contender = partial(
        nas.Contender, workshop=workshop, spec=spec, max_drop=args.max_drop, samples=args.latency_samples
    )
    fitness = screening(args, task, space, distils, run)
    workshop.start, contenders = fitness.start, [contender(fitness, run=run)]
    for number, (source, rival, rival_space) in enumerate(rivals, 1):
        inner = run.inner(f"backbone-{number}")
        theirs = screening(args, rival, rival_space, distiller(args, rival, rival_space.supernet), inner)
        measure = partial(nas.handicap, rival, theirs.space.supernet, task, fitness.space.supernet)
        handicap = contenders[0].board.recorded(source, measure)
        log(f"{source} may be taken to lose {max(0, handicap):.2f} points against the start")
        inner.close()
        if handicap < args.max_drop:
            contenders.append(contender(theirs, run=inner, name=source, handicap=handicap))
    return run.finish(nas.Fastest(run, contenders, args.max_drop, limits, max_share)(args.front))


def search_within_budget(
    args: cli.Args, task: Task, space: nas.Space, tuners: tuple[nas.FineTuner, nas.Remapping | None] | None
) -> Result:
    """Say how the space's candidates are scored, and search it for the best that the budget allows."""
    weights, is_of_parts = task.start.weights, isinstance(space, nas.PartSpace)
    first = space.read(read_document(args.arch), args.arch) if args.arch else None  # the genes that it starts from
    if first is None and isinstance(space, nas.ResNetSpace) and tuners and weights and not weights.is_supernet:
        first = space.own_genes()
    if is_of_parts and not args.fill(BudgetSpec):
        args.set_defaults(max_macs="70%" if args.front else "50%")
    limits, spec = args.fill(BudgetSpec), args.fill(nas.GeneticSpec)
    if args.front and args.front > sum(spec.sizes()):
        raise UserError(f"--front {args.front} needs at least as many candidates; raise --evaluations")
    if args.table and not isinstance(space, nas.ChoiceSpace):
        raise UserError("a --table goes with a supernet of Choice modules, whose options are its keys' digits")
    budget = Budget.of(limits, space.start_cost())
    space.fit_to(budget)
    budget.require(space.cost(space.smallest()))
    args.set_defaults(latency_samples=16)
    workshop = nas.Workshop(task, space.supernet, shipping := args.fill(ShippingSpec))
    if args.max_latency_ms:
        stopwatch = Stopwatch(space.supernet, shipping.timing) if workshop.int8 else workshop.stopwatch
        budget = budget.timed(limits, space, stopwatch, args.latency_samples, Path(args.out) if args.resumed else None)

    fitness: nas.Fitness
    if is_of_parts and not tuners:
        distils, run = distiller(args, task, space.supernet), cli.open_run(args, task.data)
        if result := finished(args, run):
            return run.finish(result)
        fitness = screening(args, task, space, distils, run)
        workshop.start = fitness.start
        return run.finish(nas.Search(run, fitness.space, fitness, budget, spec, workshop, args.front)(first))

    assert isinstance(task, PictureTask)
    task.compare_with(space.supernet)
    task.held_out_images()
    if tuners:
        fitness = nas.FineTuning(tuners[0], nas.SuccessiveHalving(args.epochs, args.halving), tuners[1])
    else:
        fitness = nas.Inheritance(space, task, args.fitness_images, args.table and nas.load_table(args.table).scores)
    run = cli.open_run(args, task.data)
    return run.finish(nas.Search(run, space, fitness, budget, spec, workshop, args.front, args.rounds)(first))


def kind_of_space(args: cli.Args, weights: Weights) -> str:
    """Return `network`, `remapped` or the name of a supernet's space, and set the defaults that go with it."""
    if args.init and wants_fine_tuning(args, weights):
        args.set_defaults(fitness="finetune")
    kind = nas.space_name(weights) or "network"
    if args.fitness == "finetune":
        args.set_defaults(epochs=5, lr=0.01, generations=4)
        if not args.epochs:
            raise UserError("fitness by fine-tuning needs --epochs above 0")
        if kind in ("network", "resnet_nas") and not weights.is_detector:
            return "remapped"
    if kind == "network" and not args.init:
        raise UserError(f"{weights.source} is not a supernet; give it as --init")
    for flag in filter(args.is_changed, REMAPPING_FLAGS if args.fitness == "finetune" or kind == "network" else ()):
        raise UserError(f"leave out {flag_name(flag)}: it is for resnet_nas, under {FINE_TUNING}")
    if kind == "network" and args.fitness == "finetune":
        raise UserError(f"{FINE_TUNING} is not for a detector; --epochs distils its winner")
    if (kind == "network" or args.backbones) and not args.fill(BudgetSpec) and not args.arch:
        args.set_defaults(max_drop=1.0)
    if kind in ("network", "parts"):
        args.set_defaults(remove=list(pruning.LEVERS))
    elif args.epochs and args.max_drop is None and args.fitness != "finetune":
        raise UserError(f"leave out --epochs: it is for runs with {FINE_TUNING} or --max-drop")
    return kind


def main(args: cli.Args) -> Result:
    """Open the space of the starting weights, and search it within a bound on the drop or within a budget."""
    device = distributed.start(args.device)
    if args.table and not args.supernet:
        return search_on_table(args)
    if not (args.init or args.supernet):
        args.set_defaults(supernet=values.path(LATEST_SUPERNET))
        if not os.path.exists(f"{args.supernet}/model.pt"):
            raise UserError(f"{LATEST_SUPERNET} has no supernet; give --init MODEL, or run train_supernet.py first")
    start = read_start(args.fill(StartSpec, init=args.init or args.supernet), TASKS)
    assert start.weights
    kind = kind_of_space(args, start.weights)
    if args.backbones and args.max_drop is None:
        raise UserError("--backbones compete for the fastest file within a bound; give --max-drop")
    if args.epochs or args.origin.saved.get("epochs"):
        held = ("generations", "evaluations") if args.fitness == "finetune" else ()
        args.hold("it would outdate the scores", "epochs", "max_steps", "lr", "clip_grad", *held)
    task = load_task(args, start, kind, device)
    if kind == "remapped":
        assert isinstance(task, PictureTask)
        space: nas.Space
        space, target, source = remapping(args, task)
        return search_within_budget(args, task, space, (target, source))
    space = (
        supernet_space(args, task, kind)
        if isinstance(task, PictureTask) and kind != "network"
        else network_space(args, task)
    )
    if args.max_drop is not None:
        return search_within_drop(args, task, space)
    if args.fitness == "finetune":
        assert isinstance(task, PictureTask)
        return search_within_budget(
            args, task, space, (nas.FineTuner(space, task, training(args, task, space.supernet)), None)
        )
    return search_within_budget(args, task, space, None)


if __name__ == "__main__":
    cli.launch(flags(), main)
