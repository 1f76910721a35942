"""Search for the best network for a new task, by fine-tuning each candidate from pretrained weights.

    python search_ga.py --config transfer-short --dataset photos/
    python search_ga.py --fitness finetune --supernet DIR --dataset photos/
    torchrun --nproc_per_node=4 search_ga.py --config transfer-resnet50 --dataset photos/ --source-dataset imagenet/

Each round searches on the target data. Its winner trains on any --source-dataset, and starts the next round.
"""

from dataclasses import asdict, replace

from lib import cli, distributed, nas
from lib.cli import values
from lib.genes import Genes
from lib.models import ModelSpec, Weights, space_of, starting_model, to_device
from lib.runs import Result, Run
from lib.tasks import HeadSpec, PictureTask
from lib.utils import UserError, flag_name, log

SOURCE_FLAGS = ("source_dataset", "source_image_size", "source_batch_size", "source_epochs", "source_lr")
REMAPPING_FLAGS = ("space", "rounds", "source_dataset", *vars(HeadSpec()))  # only a resnet_nas has a use for them


def flags() -> cli.Parser:
    """Declare this script's own flags, and add the shared groups."""
    parser, count = cli.Parser(__file__, __doc__), values.positive_int
    add = cli.flag_adder(parser.add_argument_group("fine-tuning and transfer"))
    add("--fitness", ("finetune",), "finetune", "how a candidate gets weights")
    add("--space", values.space, None, "search space (default: the one that the starting weights are from)")
    first = "architecture file to start from, with its mutants (default: that of --init, or random)"
    add("--arch", values.path, None, first, used_with="--algorithm ga|evolution")
    halving = "the best 1/N of the candidates train N times as long; 1 trains all in full"
    add("--halving", count, 3, halving, common=False)
    add("--rounds", count, 1, "searches to run, each from the winner of the one before")
    add("--source-dataset", values.dataset, None, "data set that each round's winner is trained on")
    size = "image size of the source data (default: its own, or 224)"
    add("--source-image-size", values.pixels, None, size, common=False)
    add("--source-batch-size", count, 256, "images per update on the source data, over all processes", common=False)
    add("--source-epochs", count, 10, "epochs on the source data in each round", common=False)
    add("--source-lr", values.positive, 0.01, "peak learning rate on the source data", common=False)
    cli.add_search_flags(parser, has_head_flags=True)
    return parser


def remapping_tuners(args: cli.Args, task: PictureTask) -> tuple[nas.RemappingTuner, nas.RemappingTuner | None]:
    """Say how networks are remapped from a resnet_nas's weights, and trained on the target and on any source data."""
    weights = task.start.weights
    assert weights
    if args.model not in (None, "resnet_nas") or args.space in ("model", "nas-bench-macro"):
        raise UserError("only a resnet_nas is remapped; leave out --model and --space, or run train_supernet.py first")
    args.set_defaults(calibration_images=1024)
    choices, architecture = space_of(weights, args.space)

    def model_spec(of_task: PictureTask, head: dict[str, object]) -> ModelSpec:
        spec = replace(of_task.model_spec, model="resnet_nas", options=choices.options(architecture) | head)
        return replace(spec, supernet=bool(args.supernet), calibration_images=0)

    target_spec = model_spec(task, task.spec.model_options)
    start_model = to_device(starting_model(target_spec, task.data, weights), task.device)
    task.check_start(start_model, needs_accuracy=False)
    space, images = nas.ResNetSpace(start_model, choices), args.calibration_images
    target = nas.RemappingTuner(space, task, cli.training_setup(args, task, start_model), target_spec, weights, images)
    if not args.source_dataset:
        return target, None
    source_flags = {flag.removeprefix("source_"): vars(args)[flag] for flag in SOURCE_FLAGS}
    source_args = args.replace(**source_flags, val_fraction=0.0)
    source_task = type(task)(source_args.fill(task.Spec), replace(task.start, weights=None), task.device)
    training = cli.training_setup(source_args, source_task, start_model)
    return target, nas.RemappingTuner(space, source_task, training, model_spec(source_task, {}), weights, images)


def load_tuners(args: cli.Args) -> tuple[nas.FineTuner, nas.RemappingTuner | None]:
    """Load the weights and the data, and say how candidates train on the target data and on any source data."""
    device = distributed.start(args.device)
    args.set_defaults(epochs=5, lr=0.01, generations=4)
    if not args.epochs:
        raise UserError("fitness by fine-tuning needs --epochs above 0")
    args.hold("it would outdate the scores", "generations", "evaluations")
    start = cli.read_search_start(args)
    assert start.weights
    if start.weights.is_detector:
        raise UserError("--fitness finetune is not for a detector; --epochs distils its winner")
    is_remapped = nas.space_name(start.weights) in (None, "resnet_nas")
    task = cli.load_search_task(args, start, device, for_new_task=is_remapped)
    assert isinstance(task, PictureTask)
    if is_remapped:
        return remapping_tuners(args, task)
    for flag in filter(args.is_changed, REMAPPING_FLAGS):
        raise UserError(f"leave out {flag_name(flag)}: it is for resnet_nas")
    space = cli.open_space(args, task)
    return nas.FineTuner(space, task, cli.training_setup(args, task, space.supernet)), None


def train_on_source(source: nas.RemappingTuner, genes: Genes, number: int, run: Run) -> Weights:
    """Train the winner of a round on the source data, and return its weights."""
    log(f"training the winner of round {number} on the source data")
    model, _ = source.train(genes, run.inner(f"source-{number}"))
    tensors = {name: tensor.cpu() for name, tensor in model.net.state_dict().items()}
    return Weights(f"the winner of round {number}", tensors, asdict(model.card))


def main(args: cli.Args, evolve: nas.Evolve | None = None) -> Result:
    """Search for --rounds, and fine-tune and ship the last winner. `evolve` is by default that of search_ga.py."""
    evolve = evolve or cli.load_script("search_ga.py")["evolve"]
    target, source = load_tuners(args)
    task, space = target.task, target.space
    start = cli.first_architecture(args, space) or target.starting_architecture()
    budget, shipper = cli.search_budget(args, task, space)
    task.held_out_images()
    spec = args.fill(nas.GeneticSpec)

    run = cli.open_run(args, task.data)
    fitness = nas.FineTuningFitness(target, nas.SuccessiveHalving(args.epochs, args.halving))
    scoreboard = nas.Scoreboard(fitness, run)
    nas.announce_search_work(fitness, spec, args.front, args.rounds)
    budgets = nas.front_budgets(budget, args.front or 1, scoreboard)
    for number in range(1, args.rounds + 1):
        finalists = nas.search_budgets(evolve, scoreboard, budgets, spec, start)
        start = finalists.winner.genes
        if source and isinstance(target, nas.RemappingTuner):
            target.weights = source.weights = train_on_source(source, start, number, run)
    return run.finish(nas.ship_winners(scoreboard, finalists, budget, spec, shipper, args.front))


if __name__ == "__main__":
    cli.launch(flags(), main)
