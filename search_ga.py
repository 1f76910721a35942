"""Search a supernet for its most accurate subnet within a budget, by a genetic algorithm.

    python search_ga.py --max-macs 50%
    torchrun --nproc_per_node=4 search_ga.py --supernet runs/train_supernet/latest --max-params 300k

The data flags default to what the supernet was trained with, so that fitness is measured on its validation split.
"""

import os
from typing import Any

from lib import cli
from lib.cli import values
from lib.errors import UserError
from lib.log import amount, say
from lib.usercode import is_user_code

LATEST_SUPERNET = "runs/train_supernet/latest"


def flags() -> cli.Parser:
    parser = cli.Parser(__file__, __doc__)
    add = parser.add_argument_group("search").add_argument
    add("--supernet", type=values.path, default=LATEST_SUPERNET, metavar="FILE", help="a model.pt, or its run folder")
    add("--max-macs", type=values.budget, metavar="BUDGET", help="such as 4.3M, or 50%% of the largest subnet's")
    add("--max-params", type=values.budget, metavar="BUDGET", help="such as 300k, or 50%% of the largest subnet's")
    add("--population", type=values.positive_int, default=32, metavar="N", help="survivors, and children a generation")
    add("--generations", type=values.natural, default=4, metavar="N", help="of children, after the first population")
    add("--crossover", type=values.fraction, default=0.5, metavar="F", help="share of children with two parents")
    add("--arch", type=values.path, metavar="FILE", help="start from this architecture and its mutants; unset: random")
    add("--calibration-images", type=values.positive_int, default=1024, metavar="N", help="for BatchNorm statistics")
    cli.add_data_flags(parser)
    cli.add_run_flags(parser)
    parser.set_defaults(dataset=None, val_fraction=None, test_fraction=None)
    return parser


def data_fields(args: cli.Args, split: dict[str, Any]) -> dict[str, Any]:
    """The supernet's data settings, with those changes by the user that leave its validation images unseen."""
    for key in ("val_fraction", "test_fraction", "image_size"):
        if getattr(args, key) not in (None, split[key]):
            raise UserError(f"the supernet was trained with --{key.replace('_', '-')} {split[key]}; leave the flag out")
    if args.dataset is None and is_user_code(split["dataset"]):
        raise UserError(f"a model file may not run code; give the supernet's data again: --dataset {split['dataset']}")
    if args.dataset not in (None, split["dataset"]):
        say(f"the supernet was trained on {split['dataset']}; fitness is fair only on images that it has not seen")
    fields = split | {key: getattr(args, key) for key in ("dataset", "limit_train", "limit_eval") if getattr(args, key)}
    if "data_dir" in args.given or not os.path.isdir(split["data_dir"]):
        fields["data_dir"] = args.data_dir
    args.data_dir = fields["data_dir"]
    return fields


def main(args: cli.Args) -> None:
    # Imported here so that --help and a mistyped flag need not wait for PyTorch.
    from lib import distributed, nas
    from lib.checkpoint import fingerprint, model_file, save_model
    from lib.data import DataSpec, load_data
    from lib.evaluation import evaluate, recalibrate
    from lib.files import read_document, write_json
    from lib.models import place
    from lib.results import classifier_result, summary
    from lib.run import Run

    device = distributed.start(args.device)
    if "supernet" not in args.given and not model_file(args.supernet).exists():
        raise UserError(f"there is no supernet in {LATEST_SUPERNET}; run train_supernet.py first, or give --supernet")
    supernet, space, split = nas.load_supernet(args.supernet)

    cost = nas.cost_formula(supernet)
    largest = cost(space.largest())
    budget = nas.Budget(
        macs=args.max_macs and values.resolve_budget(args.max_macs, largest.macs),
        params=args.max_params and values.resolve_budget(args.max_params, largest.params),
    )
    budget.require(cost(space.smallest()))
    start = nas.arch_from_json(read_document(args.arch), args.arch) if args.arch else None
    if start is not None and start not in space:
        raise UserError(f"{args.arch} is not in the supernet's space; check its depths, scales and kernels")

    data = load_data(cli.pick(DataSpec, args, **data_fields(args, split)), device)
    if data.val is None or data.classes != supernet.card.classes:
        raise UserError("inherited fitness needs validation images of the supernet's own classes; check --dataset")
    calibration = data.calibration(args.calibration_images)
    inherited = nas.InheritedFitness(place(supernet, device), calibration, data.val, args.eval_batch_size)

    run = Run(args.script, args.out, args.settings(), resume=args.resume, overwrite=args.overwrite)
    say(f"searching {args.supernet} on {len(data.val)} validation images")
    expected = args.population * (args.generations + 1)
    fitness = nas.RecordedFitness(inherited, run, fingerprint(supernet), expected, chunk=min(64, inherited.group_size))
    history: list[dict[str, float]] = []
    for candidates in nas.evolve(space, fitness, cost, budget, cli.pick(nas.GeneticSpec, args), start):
        winner = max(candidates, key=lambda candidate: candidate.merit)
        progress = {"generation": len(history), "candidates": len(candidates), "seconds": fitness.seconds}
        history.append(progress | {"val_top1": winner.fitness, "macs": winner.macs, "params": winner.params})
        run.record(history, len(candidates))
        distributed.on_main(lambda: nas.write_candidates(candidates, run.folder))  # noqa: B023
        fitness.progress.report(
            f"generation {len(history) - 1}  best {winner.fitness:.2f}% at {amount(winner.macs)} MACs"
        )
    fitness.progress.close()
    if len(candidates) < expected:
        say(f"stopped early: all {len(candidates)} architectures within the budget have been scored")

    model = nas.extract(supernet, winner.arch)
    recalibrate(model, calibration)
    result = classifier_result(model, data, evaluate(model, data.test, args.eval_batch_size), winner.fitness)
    result |= {
        "arch": nas.arch_to_json(winner.arch),
        "max_macs": budget.macs,
        "max_params": budget.params,
        "supernet_macs": largest.macs,
        "candidates": len(candidates),
        "search_seconds": fitness.seconds,
        "train_seconds": 0.0,
        "images_per_second": len(candidates) * len(data.val) / fitness.seconds,
    }

    def write_winner() -> None:
        save_model(model, run.folder / "model.pt")
        write_json(run.folder / "arch.json", result["arch"], indent=None)
        write_json(run.folder / "space.json", space.to_json(), indent=None)
        nas.plot_pareto(candidates, winner, run.folder / "pareto.png")

    distributed.on_main(write_winner)
    say(f"winner: {summary(result)}; {winner.macs / largest.macs:.0%} of the largest subnet's MACs")
    say(f"architecture: {result['arch']}")
    say(f"model.pt, arch.json, candidates.csv and pareto.png are in {run.folder}")
    run.finish(result)


if __name__ == "__main__":
    cli.launch(flags(), main)
