"""Find the fastest file that loses at most --max-drop points.

    python search_ga.py --init hf:timm/resnet18.a1_in1k --dataset photos/ --max-drop 1
    python search_ga.py --init best.ckpt --model resnet18 --dataset scans/labels.csv --max-drop 1 --cascade
    python search_ga.py --init detector.pt --labels faces/train --evaluate faces/val --max-drop 1

A lever is a function that proposes models. Each becomes a file, which is timed, and judged on validation pictures.
The fastest file within the bound is then tested once. The training flags are for --epochs of distillation.
"""

import time

from lib import cli, fastest, nas
from lib.cli import values
from lib.profiling import Budget, BudgetSpec
from lib.runs import Result
from lib.shipping import Shipper, ShippingSpec
from lib.tasks import Task

# They are tried in this order, the cheapest first. Each one skips what cannot beat the best file so far.
LEVERS: list[fastest.Lever] = [
    fastest.int8,
    fastest.students,
    fastest.float_layers,
    fastest.resolution,
    fastest.tail,
    fastest.tokens,
    fastest.cascade_parts,  # under --cascade
    fastest.blocks,
    fastest.channels,
    fastest.genetic,  # under --evaluations, or for a supernet of shared weights
    fastest.distillation,  # under --epochs
]


def flags() -> cli.Parser:
    """Declare this script's own flags, and add the shared groups."""
    parser = cli.Parser(__file__, __doc__)
    parser.add_flags(fastest.FastestSpec)
    add = cli.flag_adder(parser.add_argument_group("genetic lever"))
    add("--fitness-images", values.positive_int, None, "validation images that score a candidate", common=False)
    add("--fitness", ("inherit",), None, None)
    cli.add_search_flags(parser, trains_with="--epochs")
    parser.set_defaults(eval_batch_size=64)  # the test would otherwise set the peak of memory
    return parser


def load_search_state(args: cli.Args, evolve: nas.Evolve) -> tuple[fastest.SearchState, Task]:
    """Load the start, its data and any students, and export the start. A mistake shows before the run begins."""
    began = time.monotonic()
    args.set_defaults(latency_runtime="int8", latency_samples=8)
    if args.supernet:
        args.set_defaults(backbones=["none"])
    spec = args.fill(fastest.FastestSpec)
    task, space = cli.open_search(args, may_be_empty=not args.is_changed("remove"))
    start, limits = space.supernet, Budget.of(args.fill(BudgetSpec), space.start_cost())
    students = fastest.load_students(spec.backbones, task, start)
    if not students:
        args.set_defaults(backbones=["none"])  # so that a resume, which may be online, uses the same pictures
        limits.require(space.cost(space.smallest()))
    if spec.cascade:
        fastest.require_cascade(task, args.latency_runtime)
    shipper = Shipper.for_search(task, start, args.fill(ShippingSpec))
    least_speedup = 0.0
    if args.max_latency_ms:
        start_ms = shipper.stopwatch.start_ms()
        least_speedup = start_ms / values.resolve_duration(args.max_latency_ms, start_ms)
    distiller = cli.finalists_distiller(args, task, start)
    genetic = fastest.GeneticSettings(evolve, args.fill(nas.GeneticSpec), args.latency_samples, args.fitness_images)
    state = fastest.SearchState(task, space, shipper, spec, limits, least_speedup, students, distiller, genetic, began)
    return state, task


def main(args: cli.Args, evolve: nas.Evolve | None = None) -> Result:
    """Measure what each lever proposes, and ship the best file. `evolve` is by default that of search_ga.py."""
    search, task = load_search_state(args, evolve or cli.load_script("search_ga.py")["evolve"])
    run = cli.open_run(args, task.data)
    earlier_result = cli.finished_search(args, run)
    if earlier_result:
        return run.finish(earlier_result, earlier_result.get("failure"))

    search.begin(run)
    for lever in LEVERS:
        for proposal in search.proposals_of(lever):
            search.measure(proposal)
    if args.cascade:  # the later levers may have given a cascade a faster part
        search.files += fastest.cascades(search)
    _, result = fastest.ship_fastest(search, args.front)
    return result


if __name__ == "__main__":
    cli.launch(flags(), main)
