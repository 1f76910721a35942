"""Test the genetic algorithm on a table of trained architectures, such as NAS-Bench-Macro (Su et al. 2021).

    python search_ga.py --table nas-bench-macro_cifar10.json --evaluations 50 --repeats 100

Each candidate's accuracy is looked up. The result is the regret: how far a search ends from the table's best.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count

from lib import cli, distributed, nas
from lib.cli import values
from lib.genes import Genes
from lib.nas.table import Table
from lib.profiling import Budget, BudgetSpec
from lib.runs import Result
from lib.utils import Progress, UserError, log


def flags() -> cli.Parser:
    """Declare this script's own flags, and add the shared groups."""
    parser = cli.Parser(__file__, __doc__)
    add = cli.flag_adder(parser.add_argument_group("table"))
    add("--table", values.path, None, "JSON file to look accuracies up in")
    add("--repeats", values.positive_int, 1, "searches to run, with seeds from --seed up")
    add("--data-dir", values.path, None, None)  # every script takes it
    parser.add_flags(BudgetSpec, nas.GeneticSpec, without=["max_latency_ms"])
    cli.add_run_flags(parser)
    return parser


def search_once(table: Table, spec: nas.GeneticSpec, evolve: nas.Evolve) -> list[nas.Candidate]:
    """Run one search, and return its candidates in the order in which they were scored."""
    generations = count()

    def look_up(networks: Sequence[Genes]) -> list[nas.Candidate]:
        generation = next(generations)
        scored = zip(networks, table.scores(networks), strict=True)
        return [nas.Candidate(genes, generation, score, *table.cost(genes)) for genes, score in scored]

    return evolve(nas.Breeder(table, Budget(), spec.seed), look_up, spec)


def main(args: cli.Args, evolve: nas.Evolve | None = None) -> Result:
    """Search once for each seed, and write the regrets. `evolve` is by default that of search_ga.py."""
    distributed.start(args.device)
    if not args.table:
        raise UserError("give --table FILE")
    args.set_defaults(population=20 if args.algorithm == "evolution" else 10, children=1, evaluations=100)
    table = nas.load_table(args.table)
    budget = Budget.of(args.fill(BudgetSpec), table.most_expensive())
    table, spec = table.within(budget), args.fill(nas.GeneticSpec)
    evolve = evolve or cli.load_script("search_ga.py")["evolve"]

    run = cli.open_run(args, makes_model=False)
    seeds = range(args.seed, args.seed + args.repeats)[distributed.rank() :: distributed.world_size()]
    progress, searches = Progress(len(seeds), unit="search"), {}
    for seed in seeds:
        searches[seed] = search_once(table, replace(spec, seed=seed), evolve)
        progress.tick(f"seed {seed}")
    progress.close()
    of_all_ranks = dict(sorted(pair for share in distributed.gather(searches) for pair in share.items()))
    result = nas.write_regrets(table, of_all_ranks, run)
    log(f"mean regret {result['mean_regret']:.3f} points, over {args.repeats} x {result['evaluations']} evaluations")
    return run.finish(result | budget.result())


if __name__ == "__main__":
    cli.launch(flags(), main)
