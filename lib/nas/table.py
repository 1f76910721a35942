"""Searching a table of trained architectures, such as NAS-Bench-Macro (Su et al. 2021), to test the search itself."""

import dataclasses
import itertools
import json
import math
import random
import statistics
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .. import distributed, plots
from ..errors import UserError
from ..files import read_text, write_csv
from ..models.architecture import Cost
from ..run import Run
from .candidates import Budget, Candidate, best_of
from .genetic import GeneticSpec, evolve

__all__ = ["Table", "load_table", "search_table"]

MOST_MEGABYTES = 256


class Entry(NamedTuple):
    cost: Cost
    accuracy: float


class Table:
    """Keys are strings of digits, one per gene. Not every combination need be there."""

    def __init__(self, entries: dict[str, Entry]) -> None:
        self.entries, self.keys = entries, sorted(entries)
        self.digits = [sorted(set(column)) for column in zip(*self.keys, strict=True)]
        self._neighbours: dict[str, list[str]] = {}

    def cost(self, key: str) -> Cost:
        return self.entries[key].cost

    def dearest(self) -> Cost:
        return Cost(*map(max, zip(*map(self.cost, self.keys), strict=True)))

    def within(self, budget: Budget) -> "Table":
        budget.require(Cost(*map(min, zip(*map(self.cost, self.keys), strict=True))))
        affordable = {key: entry for key, entry in self.entries.items() if not budget.excess(entry.cost)}
        if not affordable:
            raise UserError("no entry fits --max-macs and --max-params together; raise one of them")
        return Table(affordable)

    def smallest(self) -> str:
        return min(self.keys, key=self.cost)

    def sample(self, rng: random.Random) -> str:
        return rng.choice(self.keys)

    def neighbours(self, arch: str) -> list[str]:
        if arch not in self._neighbours:
            changed = (arch[:at] + digit + arch[at + 1 :] for at, digits in enumerate(self.digits) for digit in digits)
            self._neighbours[arch] = [key for key in changed if key != arch and key in self.entries]
        return self._neighbours[arch]

    def mutate(self, arch: str, rng: random.Random) -> str:
        return rng.choice(self.neighbours(arch) or self.keys)

    def crossover(self, first: str, second: str, rng: random.Random) -> str:
        mixed = "".join(map(rng.choice, zip(first, second, strict=True)))
        return mixed if mixed in self.entries else self.mutate(first, rng)

    def encode(self, arch: str) -> list[int]:
        return list(map(int, arch))

    def beyond(self, seen: Sequence[str]) -> Iterable[str]:
        return itertools.chain(itertools.chain.from_iterable(map(self.neighbours, seen)), self.keys)


def _number(record: Any, *names: str) -> float:
    value = next((record[name] for name in names if name in record), None) if isinstance(record, dict) else None
    try:
        number = math.nan if value is None or isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise ValueError(f"needs a number from 0 up under {' or '.join(names)}")
    return number


def load_table(path: str) -> Table:
    text = read_text(path, MOST_MEGABYTES)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(document, dict) or not document:
        raise UserError(f"{path} must map strings of digits to their flops, params and mean_acc")
    entries, genes = {}, len(next(iter(document)))
    for key, record in document.items():
        try:
            if not (key.isascii() and key.isdigit() and len(key) == genes):
                raise ValueError(f"must be a string of {genes} digits, as long as the first")
            cost = Cost(*(math.ceil(_number(record, name)) for name in ("flops", "params")))
            entries[key] = Entry(cost, _number(record, "mean_acc", "mean"))
        except ValueError as error:
            raise UserError(f"{path}: the entry {key!r} {error}") from None
    return Table(entries)


def search_table(table: Table, spec: GeneticSpec, repeats: int, run: Run) -> dict[str, Any]:
    """One search per seed, shared out among the ranks. Regret is the distance from the table's best accuracy."""

    def look_up(keys: Sequence[str]) -> list[float]:
        return [table.entries[key].accuracy for key in keys]

    def search(seed: int) -> list[Candidate[str]]:
        *_, candidates = evolve(table, look_up, table.cost, Budget(), dataclasses.replace(spec, seed=seed))
        return candidates

    seeds = range(spec.seed, spec.seed + repeats)
    mine = {seed: search(seed) for seed in seeds[distributed.rank() :: distributed.world_size()]}
    searches = dict(sorted(pair for share in distributed.gather(mine) for pair in share.items()))
    best = max(look_up(table.keys))
    curves = [[best - top for top in itertools.accumulate((c.fitness for c in s), max)] for s in searches.values()]
    means = [statistics.fmean(column) for column in zip(*curves, strict=True)]
    if distributed.is_main():
        rows = [{"seed": seed, **c.row(), "arch": c.arch} for seed, candidates in searches.items() for c in candidates]
        write_csv(run.folder / "candidates.csv", rows)
        write_csv(run.folder / "regret.csv", [{"evaluations": n, "mean_regret": m} for n, m in enumerate(means, 1)])
        with plots.figure(run.folder / "regret.png") as axes:
            axes.plot(range(1, len(means) + 1), means)
            plots.regret_axes(axes)
    regrets, winner = [curve[-1] for curve in curves], best_of(searches[spec.seed])
    return {
        "mean_regret": means[-1],
        "regret_std": statistics.stdev(regrets) if repeats > 1 else None,
        "regrets": regrets,
        "best_top1": best,
        "evaluations": len(means),
        "repeats": repeats,
    } | {"arch": winner.arch, "val_top1": winner.fitness, "macs": winner.macs, "params": winner.params}
