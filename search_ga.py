"""Search for the most accurate architecture within a budget, by a genetic algorithm.

    python search_ga.py --max-macs 50%                      # the latest supernet, on its own validation split
    python search_ga.py --max-latency-ms 70% --front 4      # four models, from that budget down
    python search_ga.py --init hf:timm/resnet50.a1_in1k --dataset photos/ --max-macs 60%      # by fine-tuning
    python search_ga.py --table nas-bench-macro_cifar10.json --evaluations 50 --repeats 100

Under torchrun the ranks score different candidates. The training flags are for fine-tuning alone.
"""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from lib import cli, distributed, nas
from lib.cli import values
from lib.data import BatchSpec
from lib.models import Model, ModelSpec, space_of, starting_model, to_device
from lib.profiling import Budget, BudgetSpec, Stopwatch, TimingSpec
from lib.runs import Result
from lib.schedulers import ScheduleSpec, build_schedule
from lib.tasks import LOSS_TERM_FLAGS, HeadSpec, PictureTask, Start, StartSpec, picture_tasks, read_start
from lib.training import LoopSpec, OptimizerSpec, TrainingSetup, build_optimizer
from lib.utils import UserError, flag_name, is_user_code, log, read_document

LATEST_SUPERNET = "runs/train_supernet/latest"
FINE_TUNING, SUPERNET = "--fitness finetune", "--supernet or no --table"  # conditions of flags
SOURCE_FLAGS = ("source_dataset", "source_image_size", "source_batch_size", "source_epochs", "source_lr")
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
    "temperature",
)


def flags() -> cli.Parser:
    """Declare this script's own flags, and add the shared groups."""
    parser, count = cli.Parser(__file__, __doc__), values.positive_int
    add = cli.flag_adder(parser.add_argument_group("search"))
    add(
        "--supernet",
        values.path,
        None,
        f"a supernet's model file or run (default: {LATEST_SUPERNET})",
        needs="no --init",
    )
    add("--front", count, None, "save N models along the front of accuracy against the budget's cost", needs=SUPERNET)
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
        "how a candidate gets weights (default: inherit; --init: finetune)",
        needs="no --table",
    )
    add("--calibration-images", count, None, "training images for a candidate's statistics or refit (default: 1024)")
    add(
        "--fitness-images",
        count,
        None,
        "validation images that score a candidate (default: all; by divergence, 512)",
        common=False,
        needs="no --table and no --fitness finetune",
    )
    add("--latency-samples", count, 16, "networks that are timed before the search", needs="--max-latency-ms")
    add("--table", values.path, None, "JSON file to look accuracies up in, alone or for a --supernet of Choices")
    add(
        "--repeats",
        count,
        1,
        "searches to run on a table, with seeds from --seed up",
        needs="--table and no --supernet",
    )
    parser.add_flags(BudgetSpec, nas.GeneticSpec)
    parser.add_flags(TimingSpec, needs="--max-latency-ms or --front")

    add = cli.flag_adder(parser.add_argument_group("fine-tuning and transfer"))
    add("--space", values.space, None, "search space (default: the one that the starting weights are from)")
    add("--halving", count, 3, "the best 1/N of the candidates train N times as long; 1 trains all in full")
    add("--rounds", count, 1, "searches to run, each from the winner of the one before")
    add("--source-dataset", values.dataset, None, "data set that each round's winner is trained on")
    add("--source-image-size", values.pixels, None, "image size of the source data (default: its own, or 224)")
    add("--source-batch-size", count, 256, "images per update on the source data, over all processes")
    add("--source-epochs", count, 10, "epochs on the source data in each round")
    add("--source-lr", values.positive, 0.01, "peak learning rate on the source data")
    parser.add_flags(HeadSpec, used_with=FINE_TUNING)
    cli.add_task_flags(parser, picture_tasks(), without=UNUSED_FLAGS)
    cli.add_training_flags(parser, used_with=FINE_TUNING)
    cli.add_run_flags(parser)
    parser.add_condition("init", "space", "epochs", "lr", "rounds", "source_dataset", needs=FINE_TUNING)
    parser.add_condition("halving", "label_smoothing", *SOURCE_FLAGS, used_with=FINE_TUNING)
    parser.add_condition("model", "dataset", "max_latency_ms", "generations", needs=SUPERNET)
    parser.set_defaults(dataset=None, val_fraction=None, epochs=5, lr=0.01, batch_size=32, warmup_epochs=0.5)
    parser.set_defaults(fold_weights=False)
    return parser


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


def load_task(args: cli.Args, start: Start, is_remapped: bool, device: torch.device) -> PictureTask:
    """Load the supernet's data. A resnet_nas that is remapped and fine-tuned may also be searched on other data."""
    assert start.weights
    split = start.weights.notes.get("split")
    settings: dict[str, object] = {"keep_absent_classes": False}
    if split and (not is_remapped or args.dataset in (None, split["dataset"])):
        take_supernets_split(args, split, may_resize=is_remapped)
        settings = {key: vars(args)[key] or split[key] for key in ("limit_train", "limit_eval")}
        settings["accept_unlabelled"] = split.get("accept_unlabelled", False)
        start = replace(start, spec=replace(start.spec, dataset=args.dataset, view_rule="implied"))
    args.set_defaults(**{"dataset": "sample", "val_fraction": 0.2} | start.defaults)
    return picture_tasks()[args.task](args.fill(start.task.Spec), start, device, **settings)


def fine_tuning(args: cli.Args, task: PictureTask, model: Model) -> TrainingSetup:
    """Say how a candidate is trained on a task's data."""
    batches = task.batches(args.fill(BatchSpec))
    criterion = task.criterion(model) or nn.CrossEntropyLoss(label_smoothing=args.label_smoothing)
    make_optimizer = partial(build_optimizer, spec=args.fill(OptimizerSpec))
    schedule = build_schedule(args.fill(ScheduleSpec), len(batches))
    return TrainingSetup(batches, task.objective(criterion), make_optimizer, schedule, args.fill(LoopSpec))


def supernet_space(args: cli.Args, task: PictureTask, name: str) -> nas.Space:
    """Return the space of a supernet, with the images that its subnets are calibrated on."""
    weights = task.start.weights
    assert weights
    if task.data.classes != weights.facts["classes"]:
        advice = "use --fitness finetune" if name == "resnet_nas" else "run train_supernet.py on it"
        raise UserError(f"this search needs the supernet's classes; check --dataset, or {advice}")
    for flag in ("space", "rounds", "source_dataset", *vars(task.spec.head)):
        if args.fitness == "finetune" and args.is_changed(flag):
            raise UserError(f"leave out {flag_name(flag)}: it is for resnet_nas")
    supernet = starting_model(replace(task.model_spec, options={}), task.data, weights)
    space = nas.SPACES[name].from_note(to_device(supernet, task.device).eval(), weights.notes[name])
    defaults = space.defaults()
    if name == "parts" and not args.fill(BudgetSpec):
        args.set_defaults(max_macs="70%" if args.front else "50%")
    unwanted = ["children"] * bool(args.chosen("population")) + ["generations"] * bool(args.evaluations)
    unwanted += ["generations", "fitness_images"] * (args.fitness == "finetune")
    args.set_defaults(**{flag: value for flag, value in defaults.items() if flag not in unwanted})
    space.calibrate(task, args.calibration_images)
    return space


def remapping(args: cli.Args, task: PictureTask) -> tuple[nas.ResNetSpace, nas.Remapping, nas.Remapping | None]:
    """Return the space of a resnet_nas's weights, and how its networks train on the target and source data."""
    weights = task.start.weights
    assert weights
    if args.model or args.space in ("model", "nas-bench-macro"):
        raise UserError(
            "this network needs a supernet first; run train_supernet.py --space model, with --epochs 0 or more"
        )
    args.set_defaults(calibration_images=1024)
    choices, origin = space_of(weights, args.space)

    def model_spec(own: PictureTask, head: dict[str, object]) -> ModelSpec:
        spec = replace(own.model_spec, model="resnet_nas", options=choices.options(origin) | head)
        return replace(spec, supernet=bool(args.supernet), calibration_images=0)

    spec = model_spec(task, task.spec.model_options)
    whole = to_device(starting_model(spec, task.data, weights), task.device)
    space = nas.ResNetSpace(whole, choices)
    target = nas.Remapping(space, task, fine_tuning(args, task, whole), spec, weights, args.calibration_images)
    if not args.source_dataset:
        return space, target, None
    own = args.replace(**{flag.removeprefix("source_"): vars(args)[flag] for flag in SOURCE_FLAGS}, val_fraction=0.0)
    source = type(task)(own.fill(task.Spec), replace(task.start, weights=None), task.device)
    training = fine_tuning(own, source, whole)
    return (
        space,
        target,
        nas.Remapping(space, source, training, model_spec(source, {}), weights, args.calibration_images),
    )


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


def main(args: cli.Args) -> Result:
    """Open the space, say how its candidates are scored, and search it within the budget."""
    device = distributed.start(args.device)
    if args.table and not args.supernet:
        return search_on_table(args)
    if args.init:
        args.set_defaults(fitness="finetune")
    elif not args.supernet:
        args.set_defaults(supernet=values.path(LATEST_SUPERNET))
        if not os.path.exists(f"{args.supernet}/model.pt"):
            raise UserError(f"{LATEST_SUPERNET} has no supernet; run train_supernet.py first, or give --supernet")
    fine_tunes = args.fitness == "finetune"
    if fine_tunes:
        args.hold("it would outdate the scores", "epochs", "max_steps", "lr", "clip_grad", "generations", "evaluations")
        if not args.epochs:
            raise UserError("fitness by fine-tuning needs --epochs above 0")

    start = read_start(args.fill(StartSpec, init=args.init or args.supernet), picture_tasks())
    assert start.weights
    name = nas.space_name(start.weights)
    is_remapped = fine_tunes and name in (None, "resnet_nas")
    if not (name or is_remapped):
        raise UserError(
            f"{start.weights.source} is not a supernet; make one of it by train_supernet.py --space model --init"
        )
    task = load_task(args, start, is_remapped, device)
    space: nas.Space
    target: nas.FineTuner | None
    first = None  # the genes that the search starts from
    if is_remapped:
        space, target, source = remapping(args, task)
        first = None if start.weights.is_supernet else space.own_genes()
    else:
        space, source = supernet_space(args, task, name or ""), None
        target = nas.FineTuner(space, task, fine_tuning(args, task, space.supernet)) if fine_tunes else None
    first = space.read(read_document(args.arch), args.arch) if args.arch else first
    task.compare_with(space.supernet)
    task.held_out_images()

    limits, spec = args.fill(BudgetSpec), args.fill(nas.GeneticSpec)
    if args.front and args.front > sum(spec.sizes()):
        raise UserError(f"--front {args.front} needs at least as many candidates; raise --evaluations")
    if args.table and name != "choices":
        raise UserError("a --table goes with a supernet of Choice modules, whose options are its keys' digits")
    budget = Budget.of(limits, space.start_cost())
    space.fit_to(budget)
    budget.require(space.cost(space.smallest()))
    stopwatch = Stopwatch(space.supernet, args.fill(TimingSpec)) if args.max_latency_ms or args.front else None
    if stopwatch:
        budget = budget.timed(limits, space, stopwatch, args.latency_samples, Path(args.out) if args.resumed else None)
    fitness: nas.Fitness
    if target:
        fitness = nas.FineTuning(target, nas.SuccessiveHalving(args.epochs, args.halving), source)
    else:
        fitness = nas.Inheritance(space, task, args.fitness_images, args.table and nas.load_table(args.table).scores)

    run = cli.open_run(args, task.data)
    result = nas.Search(run, space, fitness, budget, spec, args.front, args.rounds)(first, stopwatch)
    return run.finish(result | ({} if space.supernet.card.untrained_head else task.measure("start", space.supernet)))


if __name__ == "__main__":
    cli.launch(flags(), main)
