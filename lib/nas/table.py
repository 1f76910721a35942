"""Searching a table of trained architectures, such as NAS-Bench-Macro (Su et al. 2021), to test the search itself."""

import itertools
import math
import random
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import pandas as pd
from pydantic import AliasChoices, BaseModel, Field

from .. import distributed
from ..genes import Genes, GeneSpace
from ..models import Cost
from ..profiling import Budget
from ..runs import Result, Run
from ..utils import UserError, plots, read_json, write_csv
from ..utils.validation import NonNegative, validate
from .candidates import Candidate, Score, best_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_MEGABYTES = 256


class Entry(NamedTuple):
    """One architecture of a table."""

    cost: Cost
    accuracy: float


def key_of(genes: Genes) -> str:
    """Return the key that a table's file has for these genes."""
    return "".join(map(str, genes))


class Table(GeneSpace):
    """A table of accuracies. A gene is a digit of a key, and some keys may be missing."""

    def __init__(self, entries: dict[Genes, Entry]) -> None:
        self.entries, self.keys = entries, sorted(entries)
        super().__init__({str(place): sorted(set(digits)) for place, digits in enumerate(zip(*self.keys, strict=True))})
        self._neighbours: dict[Genes, list[Genes]] = {}

    def cost(self, genes: Genes) -> Cost:
        return self.entries[genes].cost

    def scores(self, networks: Sequence[Genes]) -> list[Score]:
        """Look networks up: its own, or those of a space of Choices."""
        missing = [key_of(genes) for genes in networks if genes not in self.entries]
        if missing:
            raise UserError(f"the table has no entry {missing[0][:40]}; give the table of this supernet's space")
        return [Score(self.entries[genes].accuracy) for genes in networks]

    def most_expensive(self) -> Cost:
        """Return the highest MACs and the highest parameter count of any entry."""
        return Cost(*map(max, zip(*map(self.cost, self.keys), strict=True)))

    def within(self, budget: Budget) -> "Table":
        """Return the table of the entries that the budget allows."""
        budget.require(Cost(*map(min, zip(*map(self.cost, self.keys), strict=True))))
        affordable = {key: entry for key, entry in self.entries.items() if not budget.excess(entry.cost)}
        if not affordable:
            raise UserError("no entry fits --max-macs and --max-params together; raise one of them")
        return Table(affordable)

    def smallest(self) -> Genes:
        return min(self.keys, key=self.cost)

    def sample(self, rng: random.Random) -> Genes:
        return rng.choice(self.keys)

    def neighbours(self, genes: Genes) -> list[Genes]:
        if genes not in self._neighbours:
            self._neighbours[genes] = [other for other in super().neighbours(genes) if other in self.entries]
        return self._neighbours[genes]

    def mutate(self, genes: Genes, rng: random.Random) -> Genes:
        return rng.choice(self.neighbours(genes) or self.keys)

    def crossover(self, first: Genes, second: Genes, rng: random.Random) -> Genes:
        mixed = super().crossover(first, second, rng)
        return mixed if mixed in self.entries else self.mutate(first, rng)

    def encode(self, genes: Genes) -> list[int]:
        return list(genes)

    def unseen_neighbours(self, seen: Sequence[Genes]) -> Iterable[Genes]:
        return itertools.chain(super().unseen_neighbours(seen), self.keys)


class _Record(BaseModel):
    flops: NonNegative
    params: NonNegative
    mean_acc: NonNegative = Field(validation_alias=AliasChoices("mean_acc", "mean"))


def load_table(path: str) -> Table:
    """Read and check a JSON table."""
    document = read_json(path, MAX_MEGABYTES)
    if not isinstance(document, dict) or not document:
        raise UserError(f"{path} must map strings of digits to their flops, params and mean_acc")
    genes = len(next(iter(document)))
    wrong = [key for key in document if not (key.isascii() and key.isdigit() and len(key) == genes)]
    if wrong:
        raise UserError(f"{path}: the key {wrong[0]!r} must be a string of {genes} digits, as long as the first")
    entries = {}
    for key, record in validate(dict[str, _Record], document, path).items():
        entries[tuple(map(int, key))] = Entry(Cost(math.ceil(record.flops), math.ceil(record.params)), record.mean_acc)
    return Table(entries)


def write_regrets(table: Table, searches: Mapping[int, Sequence[Candidate]], run: Run) -> Result:
    """Write the regret of the search of each seed: how far its best so far is from the table's best accuracy."""
    best = max(entry.accuracy for entry in table.entries.values())
    accuracies = pd.DataFrame({seed: [c.fitness for c in candidates] for seed, candidates in searches.items()})
    regrets = (best - accuracies.cummax()).set_axis(pd.RangeIndex(1, len(accuracies) + 1, name="evaluations"))
    means, winner, repeats = regrets.mean(axis=1), best_of(searches[min(searches)]), len(searches)
    if distributed.is_main():
        rows = [
            {"seed": seed, **c.row(), "arch": key_of(c.genes)}
            for seed, candidates in searches.items()
            for c in candidates
        ]
        write_csv(run.folder / "candidates.csv", rows)
        write_csv(run.folder / "regret.csv", means.reset_index(name="mean_regret"))
        with plots.figure(run.folder / "regret.png") as axes:
            axes.plot(means)
            label_regret_axes(axes)
    return {
        "mean_regret": float(means.iloc[-1]),
        "regret_std": float(regrets.iloc[-1].std()) if repeats > 1 else None,
        "regrets": regrets.iloc[-1].tolist(),
        "best_top1": best,
        "evaluations": len(means),
        "repeats": repeats,
    } | {"arch": key_of(winner.genes), "val_top1": winner.fitness, "macs": winner.macs, "params": winner.params}


def label_regret_axes(axes: "Axes") -> None:
    """Set the scale and labels of a plot of regret against evaluations."""
    axes.set_yscale("symlog", linthresh=0.01)
    axes.yaxis.set_major_formatter("{x:g}")  # the default labels are mathematical text, which `plots.figure` turns off
    axes.set(xlabel="evaluations", ylabel="mean regret (points)", ylim=(0, None))
