"""Search for the most accurate architecture within a budget, by a genetic algorithm.

    python search_ga.py --max-macs 50%                      # the latest supernet, on its own validation split
    python search_ga.py --max-latency-ms 70% --front 4      # four models, from that budget down
    python search_ga.py --init hf:timm/resnet50.a1_in1k --dataset photos/ --max-macs 60%      # by fine-tuning
    python search_ga.py --table nas-bench-macro_cifar10.json --evaluations 50 --repeats 100

Under torchrun the ranks score different candidates. The training flags are for fine-tuning alone.
"""

import os
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lib import cli, distributed, nas
from lib.checkpoint import fingerprint
from lib.classification import Classification, classifier_result, evaluate, label_by_model
from lib.cli import values
from lib.data import Data, DataSpec, SplitRecord, TrainingBatches, load_data
from lib.models import Classifier, Cost, ModelSpec, starting_weights, to_device
from lib.profiling import Stopwatch
from lib.runs import Result
from lib.schedulers import build_schedule
from lib.training import TrainingSetup, build_optimizer
from lib.utils import UserError, is_user_code, log, read_document

LATEST_SUPERNET = "runs/train_supernet/latest"
BUDGETS = ("max_macs", "max_params", "max_latency_ms")
SOURCE_FLAGS = ("source_dataset", "source_image_size", "source_batch_size", "source_epochs", "source_lr")
FEW_IMAGES, CALIBRATION_IMAGES = 200, 1024
JUDGED_IMAGES = 2048  # of the validation split, on which a winner must beat the greedy allocation


def flags() -> cli.Parser:
    """Declare this script's own flags, and add the shared groups."""
    parser, count = cli.Parser(__file__, __doc__), values.positive_int
    group = parser.add_argument_group("search")
    add = cli.flag_adder(group)
    add("--supernet", values.path, None, f"model file or run folder of a supernet (default: {LATEST_SUPERNET})")
    add("--model", values.model, None, "FILE.py:FUNCTION that builds the supernet, if it is your own network")
    add("--front", count, None, "save N models along the front of accuracy against the budget's cost")
    add("--max-macs", values.budget, None, "budget of MACs per image: such as 4.3M, or 50% of the starting model's")
    add("--max-params", values.budget, None, "budget of parameters: such as 300k, or 50% of the starting model's")
    add("--max-latency-ms", values.duration, None, "budget of measured latency: milliseconds, or a share such as 70%")
    cli.add_latency_flags(group)
    add("--latency-samples", count, 16, "architectures that are timed before a search under a latency budget")
    add("--population", count, None, "size of the population (default: 32; parts 8; a table 10, or 20 for evolution)")
    add("--generations", values.natural, None, "generations after the first population (default: 4; parts 14)")
    add("--children", count, None, "candidates scored in each generation (default: --population; parts 4; a table 1)")
    add("--evaluations", count, None, "candidates to score in all, in place of --generations (default on a table: 100)")
    add("--algorithm", ("ga", "evolution", "random"), "ga", "the genetic algorithm, or one of its two controls")
    add("--surrogate", bool, True, "score only the children that a Gaussian process finds most promising")
    add("--crossover", values.fraction, 0.5, "share of the children that have two parents")
    add("--arch", values.path, None, "architecture file to start from, with its mutants (default: --init's, or random)")
    add("--fitness", ("inherit", "finetune"), None, "how a candidate gets weights (default: inherit; --init: finetune)")
    add("--calibration-images", count, None, "training images for a candidate's statistics or refit (default: 1024)")
    add = cli.flag_adder(group, shared=True)  # for --help-all alone
    add("--fitness-images", count, None, "validation images that score a candidate (default: all; by divergence, 512)")

    add = cli.flag_adder(parser.add_argument_group("search on a table"))
    add("--table", values.path, None, "JSON file to look accuracies up in, alone or for a --supernet of Choices")
    add("--repeats", count, 1, "searches to run on the table, with seeds from --seed up")

    group = parser.add_argument_group("fine-tuning and transfer")
    cli.add_init_flags(group)
    add = cli.flag_adder(group)
    add("--space", values.space, None, "search space (default: the one that the starting weights are from)")
    add("--halving", count, 3, "the best 1/N of the candidates train N times as long; 1 trains all in full")
    add("--rounds", count, 1, "searches to run, each from the winner of the one before")
    add("--source-dataset", values.dataset, None, "data set that each round's winner is trained on")
    add("--source-image-size", values.pixels, None, "image size of the source data (default: its own, or 224)")
    add("--source-batch-size", count, 256, "images per update on the source data, over all processes")
    add("--source-epochs", count, 10, "epochs on the source data in each round")
    add("--source-lr", values.positive, 0.01, "peak learning rate on the source data")
    cli.add_head_flags(parser)
    cli.add_data_flags(parser)
    cli.add_training_flags(parser)
    cli.add_run_flags(parser)
    parser.set_defaults(dataset=None, val_fraction=None, epochs=5, lr=0.01, batch_size=32, warmup_epochs=0.5)
    return parser


def genetic_spec(args: cli.Args, **defaults: Any) -> nas.GeneticSpec:
    """Say how the search breeds, and for how long. `defaults` are for the flags that are unset."""
    sizes = defaults | args.only("population", "generations", "children", "evaluations")
    spec = nas.GeneticSpec(**sizes, **args.only("crossover", "algorithm", "surrogate", "seed"))
    if spec.evaluations:
        args.ignore("--evaluations sets the search's length", "generations")
    if args.front and args.front > sum(spec.sizes()):
        raise UserError(f"--front {args.front} needs at least as many candidates; raise --evaluations")
    return spec


def size_budget(args: cli.Args, whole: Cost) -> nas.Budget:
    """Return the budget of MACs and parameters. A percentage is of `whole`."""
    limits = ((args.max_macs, whole.macs), (args.max_params, whole.params))
    macs, params = (text and values.resolve_budget(text, amount) for text, amount in limits)
    return nas.Budget(macs, params)


def search_budget(args: cli.Args, start: Classifier, space: Any, arch: Any) -> tuple[nas.Budget, Stopwatch | None]:
    """Return the whole budget, and the timer if it or the front needs one. Percentages are of the cost of `arch`."""
    cost = space.cost_formula(start)
    budget = size_budget(args, cost(arch))
    if isinstance(space, nas.ChoiceSpace):
        space.fit_smallest_to(budget)
    budget.require(cost(space.smallest()))
    stopwatch = cli.stopwatch(args, start) if args.max_latency_ms or args.front else None
    if stopwatch and args.max_latency_ms:
        limit, resumed = partial(values.resolve_duration, args.max_latency_ms), Path(args.out) if args.saved else None
        budget = replace(
            budget, latency=nas.LatencyBudget(start, space, stopwatch, limit, args.latency_samples, resumed)
        )
    return budget, stopwatch


def first_arch(args: cli.Args, space: nas.SearchSpace[Any]) -> Any:
    """Read --arch, if it is given."""
    return space.read(read_document(args.arch), args.arch) if args.arch else None


def supernet_data(
    args: cli.Args, split: dict[str, Any], classes: list[str], learnt: SplitRecord, device: torch.device
) -> Data:
    """Load the data as the supernet had it split, with only those changes that leave its validation images unseen."""
    for key in ("val_fraction", "test_fraction", "split_seed", "image_size"):
        if key in args.given and getattr(args, key) not in (None, split[key]):
            raise UserError(f"the supernet was trained with --{key.replace('_', '-')} {split[key]}; leave the flag out")
    if args.dataset is None and is_user_code(split["dataset"]):
        raise UserError(f"a model file may not run code; give the supernet's data again: --dataset {split['dataset']}")
    if "data_dir" not in args.given and os.path.isdir(split["data_dir"]):
        args.data_dir = split["data_dir"]
    args.test_fraction, args.split_seed = split["test_fraction"], split["split_seed"]  # for config.yaml
    changes = args.only("dataset", "data_dir", "limit_train", "limit_eval", "workers", "crop_fraction", "interpolation")
    return load_data(DataSpec(**split | changes, classes=classes, earlier=[learnt], resumed=bool(args.saved)), device)


def open_supernet(args: cli.Args, device: torch.device) -> tuple[cli.Args, Classifier, Any, Data]:
    """Return the flags with the defaults of the supernet's space, the supernet, its space, and its data."""
    supernet, space, split = nas.load_supernet(args.supernet or args.init, args.model, device)
    data = supernet_data(args, split, supernet.card.classes, supernet.card.split, device)
    if data.classes != supernet.card.classes:
        advice = "use --fitness finetune" if isinstance(space, nas.Space) else "run train_supernet.py on it"
        raise UserError(f"this search needs the supernet's classes; check --dataset, or {advice}")
    supernet.card = replace(supernet.card, **asdict(data.view), split=data.split)
    label_by_model(data, supernet, args.eval_batch_size)
    if data.val is None:
        raise UserError("this data has no validation images for a search; check --dataset")
    if isinstance(space, nas.PartSpace):
        usual = {} if any(vars(args)[key] for key in BUDGETS) else {"max_macs": "70%" if args.front else "50%"}
        sizes = {} if args.given & {"population"} else {"population": 8, "children": 4}
        if args.fitness != "finetune":
            sizes["fitness_images"] = 512
            if not args.evaluations:
                sizes["generations"] = 14
        args = args.with_defaults(**usual, **sizes, calibration_images=space.calibration_images)
    return args.with_defaults(calibration_images=CALIBRATION_IMAGES), supernet, space, data


def calibration_for(args: cli.Args, space: nas.SearchSpace[Any], data: Data) -> list[torch.Tensor]:
    """Return the images that a subnet is refitted on. A space of parts gets others, which judge the refit."""
    if not isinstance(space, nas.PartSpace):
        return data.calibration(args.calibration_images)
    calibration, space.held_out = cli.repair_images(args, data)
    return calibration


def start_score(args: cli.Args, start: Classifier, data: Data) -> Result:
    """Return the starting model's test accuracy, under a key such as `start_top1`, if it has a trained head."""
    if start.card.untrained_head:
        return {}
    accuracy = evaluate(start.eval(), data.test, args.eval_batch_size)
    return {f"start_{accuracy.metric}": accuracy.top1}


def search_by_inheritance(args: cli.Args, device: torch.device) -> Result:
    """Score each candidate with the weights that the supernet gives it, or by its entry in --table."""
    args, supernet, space, data = open_supernet(args, device)
    spec, cost, start = genetic_spec(args), space.cost_formula(supernet), first_arch(args, space)
    assert data.val
    is_parts, val, scored = isinstance(space, nas.PartSpace), data.val, data.val.sample(args.fitness_images)
    calibration = calibration_for(args, space, data)
    budget, stopwatch = search_budget(args, supernet, space, space.largest())
    if args.table:
        if not isinstance(space, nas.ChoiceSpace):
            raise UserError("a --table goes with a supernet of Choice modules, whose options are its keys' digits")
        fitness: Any = nas.load_table(args.table).fitness_of
        fitness([space.largest(), space.smallest()])  # refuses the table of another space
    else:
        log(f"searching {args.supernet} on {len(scored)} validation images")
        if is_parts and len(val) < FEW_IMAGES:
            log("so few images may mislead it; train_supernet.py --val-fraction holds out more")
        fitness = nas.inherited_fitness(space, supernet, calibration, scored, args.eval_batch_size)

    run, chunk = cli.open_run(args, data), 64 if isinstance(space, nas.Space) else 1
    record = nas.SearchRecord(
        run, nas.digest(supernet, space), sum(spec.sizes()), chunk, budget, args.front, stopwatch, data.val_key
    )
    extract, judge = cache(lambda arch: space.extract(supernet, arch, calibration)), None
    if is_parts:
        divergence = nas.Divergence(supernet, val, args.eval_batch_size, JUDGED_IMAGES)
        judge = cache(lambda arch: divergence(extract(arch)))
    record.search(space, record.shared(fitness), cost, spec, start, judge)

    def make(arch: Any, _: str) -> tuple[Classifier, Result]:
        score, model = judge(arch) if judge else record.known[arch, 0], extract(arch)
        result = classifier_result(model, data, evaluate(model, data.test, args.eval_batch_size), score.fitness)
        return model, result | ({"val_divergence": score.divergence} if is_parts else {})

    model, result = winner = make(record.winner.arch, "winner")
    record.save_front(space, make, winner)
    speed = {} if args.table else {"images_per_second": len(record.candidates) * len(scored) / record.seconds}
    return record.finish(
        model, space, cost(space.largest()), result | start_score(args, supernet, data) | {"train_seconds": 0.0} | speed
    )


def fine_tuner(args: cli.Args, data: Data, options: dict[str, Any], shrink_batch: bool) -> nas.FineTuner:
    """Say how an architecture is trained on this data. `options` are those of its resnet_nas."""
    model = ModelSpec(
        "resnet_nas", options, args.mean, args.std, args.seed, supernet=bool(args.supernet), image_size=args.image_size
    )
    batches = TrainingBatches(data, cli.batch_spec(args), shrink_batch)
    objective = Classification(criterion=nn.CrossEntropyLoss(label_smoothing=args.label_smoothing))
    make_optimizer = partial(build_optimizer, spec=cli.optimizer_spec(args))
    schedule = build_schedule(cli.schedule_spec(args), len(batches))
    training = TrainingSetup(batches, objective, make_optimizer, schedule, cli.loop_spec(args))
    return nas.FineTuner(training, model, args.calibration_images, args.eval_batch_size, args.sync_bn)


def search_by_fine_tuning(args: cli.Args, device: torch.device) -> Result:
    """Score each candidate after it has been remapped from the starting weights and briefly trained."""
    args.hold("it would outdate the scores", "epochs", "max_steps", "lr", "clip_grad", "generations", "evaluations")
    args.refuse("fine-tuned candidates are scored on all validation images; see --limit-eval", "fitness_images")
    if not args.epochs:
        raise UserError("fitness by fine-tuning needs --val-fraction and --epochs above 0")
    weights = starting_weights(args.init or args.supernet, False, None)
    assert weights
    if weights.notes.keys() & {"choices", "parts"}:
        return search_subnets_by_fine_tuning(args, device)
    if args.model or args.space in ("model", "nas-bench-macro"):
        raise UserError(
            "this network needs a supernet first; run train_supernet.py --space model, with --epochs 0 or more"
        )
    space, origin = nas.space_of(weights, args.space)
    start = first_arch(args, space) or (origin if origin in space and not weights.is_supernet else None)

    split = weights.notes.get("split")
    if split and args.dataset in (None, split["dataset"]):
        data = supernet_data(args, split | args.only("image_size"), weights.facts["classes"], weights.split, device)
    else:
        args = cli.with_model_defaults(args, weights)  # such as the split that it was trained on
        val_fraction = 0.2 if args.val_fraction is None else args.val_fraction
        data_spec = cli.data_spec(args, weights, keep_absent_classes=False)
        data = load_data(replace(data_spec, val_fraction=val_fraction), device)
    args = args.with_defaults(calibration_images=CALIBRATION_IMAGES)
    options, source = space.options(origin), None
    target = fine_tuner(args, data, options | cli.head_options(args), "batch_size" not in args.given)
    if args.source_dataset:
        own = {flag.removeprefix("source_"): vars(args)[flag] for flag in SOURCE_FLAGS}
        source_args = args.replace(**own, val_fraction=0.0)
        source_data = load_data(cli.data_spec(source_args), device)
        source = fine_tuner(source_args, source_data, options, "source_batch_size" not in args.given)
    whole = to_device(target.start(weights, origin), device)
    label_by_model(data, whole, args.eval_batch_size)
    if data.val is None:
        raise UserError(
            "fitness by fine-tuning needs validation images that the start has not seen; raise --val-fraction"
        )
    cost, (budget, stopwatch) = nas.cost_formula(whole), search_budget(args, whole, space, origin)

    spec, halving = genetic_spec(args), nas.SuccessiveHalving(args.epochs, args.halving)
    run, trainings = cli.open_run(args, data), args.rounds * halving.trainings(spec, args.front)
    record = nas.SearchRecord(run, fingerprint(whole), trainings, 1, budget, args.front, stopwatch, data.val_key)
    log(f"searching from {weights.source}; {data.describe()}")
    rounds = record, start, args.rounds, source
    model, result = nas.transfer_search(weights, space, cost, budget, spec, halving, target, *rounds)
    return record.finish(model, space, cost(origin), result | start_score(args, whole, data))


def search_subnets_by_fine_tuning(args: cli.Args, device: torch.device) -> Result:
    """Score each subnet of a supernet of --space model after it has been taken out and briefly trained."""
    args.refuse("it is for resnet_nas", "space", "rounds", "source_dataset", "head", "head_dropout", "emb_size")
    args, supernet, space, data = open_supernet(args.replace(fitness="finetune"), device)
    calibration, cost = calibration_for(args, space, data), space.cost_formula(supernet)
    target = fine_tuner(args, data, {}, "batch_size" not in args.given)
    training = target.training.with_loop(find_unused=bool(args.model))
    target = replace(target, training=training, extract=lambda arch: space.extract(supernet, arch, calibration))
    (budget, stopwatch), start = search_budget(args, supernet, space, space.largest()), first_arch(args, space)

    spec, halving = genetic_spec(args), nas.SuccessiveHalving(args.epochs, args.halving)
    run, trainings = cli.open_run(args, data), halving.trainings(spec, args.front)
    record = nas.SearchRecord(
        run, nas.digest(supernet, space), trainings, 1, budget, args.front, stopwatch, data.val_key
    )
    model, result = nas.transfer_search(None, space, cost, budget, spec, halving, target, record, start)
    return record.finish(model, space, cost(space.largest()), result | start_score(args, supernet, data))


def search_on_table(args: cli.Args) -> Result:
    """Look each candidate's accuracy up, and report how far the search ends from the table's best."""
    args.refuse("a table needs no network", "init", "model", "fitness", "arch", "dataset", "rounds", "front")
    args.refuse("a table has no latencies", "max_latency_ms")
    args.refuse("a search on a table runs for --evaluations", "generations")
    table = nas.load_table(args.table)
    budget = size_budget(args, table.most_expensive())
    table = table.within(budget)
    spec = genetic_spec(args, population=20 if args.algorithm == "evolution" else 10, children=1, evaluations=100)
    run = cli.open_run(args, makes_model=False)
    result = nas.search_table(table, spec, args.repeats, run)
    log(f"mean regret {result['mean_regret']:.3f} points, over {args.repeats} x {result['evaluations']} evaluations")
    return run.finish(result | budget.limits())


def main(args: cli.Args) -> Result:
    """Run the kind of search that the flags ask for."""
    device = distributed.start(args.device)
    if not args.max_latency_ms:
        timing = () if args.front else ("latency_runtime", "latency_batch_size")
        args.refuse("it is for --max-latency-ms", "latency_samples", *timing)
    if args.table and not args.supernet:
        return search_on_table(args)
    args.refuse("it is for --table alone", "repeats")
    if args.table:
        args.refuse("--table is the fitness", "fitness", "fitness_images")
    if args.init:
        args.refuse("--init gives the starting weights", "supernet")
    elif not args.supernet:
        args.supernet = values.path(LATEST_SUPERNET)
        if not os.path.exists(f"{args.supernet}/model.pt"):
            raise UserError(f"{LATEST_SUPERNET} has no supernet; run train_supernet.py first, or give --supernet")
    if args.fitness == "finetune" or (args.init and not args.fitness):
        return search_by_fine_tuning(args, device)
    args.refuse("it is for --fitness finetune", "init", "space", "epochs", "lr", "rounds", "source_dataset")
    training = cli.flags_added_by(cli.add_head_flags, cli.add_training_flags)
    args.ignore("it is for --fitness finetune", "halving", *SOURCE_FLAGS, *training)
    return search_by_inheritance(args, device)


if __name__ == "__main__":
    cli.launch(flags(), main)
