"""Networks as tuples of whole numbers: one gene for each named place, and the moves of a search among them."""

import copy
import random
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from .models import Cost
from .utils import JsonObject, UserError, format_list, suggest
from .utils.validation import validate

Genes = tuple[int, ...]
S = TypeVar("S", bound="GeneSpace")


def admitted(choices: Sequence[object], share: float) -> tuple[Any, ...]:
    """Return the last of the choices, and this share of those before it."""
    return tuple(choices[-1 - int((len(choices) - 1) * share + 1e-9) :])


class GeneSpace:
    """All that the genetic search sees. `choices` has each gene's values, from the cheapest to the most expensive."""

    min_proposals = 128  # children, of which the surrogate chooses a generation

    def __init__(self, choices: Mapping[str, Iterable[int]]) -> None:
        self.names, self.choices = list(choices), [tuple(values) for values in choices.values()]

    def cost(self, genes: Genes) -> Cost:
        """Return the MACs and parameters of a network."""
        raise NotImplementedError

    def canonical(self, genes: Sequence[int]) -> Genes:
        """Return one spelling for all genes that differ only in parts that do not run."""
        return tuple(genes)

    def largest(self) -> Genes:
        """Return the most expensive network."""
        return self.canonical([values[-1] for values in self.choices])

    def smallest(self) -> Genes:
        """Return the cheapest network."""
        return self.canonical([values[0] for values in self.choices])

    def sample(self, rng: random.Random) -> Genes:
        """Draw a network at random."""
        return self.canonical([rng.choice(values) for values in self.choices])

    def restricted_to_largest(self: S, widths: float, depths: float) -> S:
        """Return the part of the space next to the largest network that has these shares of the other choices."""
        space = copy.copy(self)
        space.choices = [admitted(values, (widths + depths) / 2) for values in self.choices]
        return space

    def neighbours(self, genes: Genes) -> list[Genes]:
        """Return the networks that differ in one gene."""
        changed = ((*genes[:i], value, *genes[i + 1 :]) for i, values in enumerate(self.choices) for value in values)
        return [other for other in dict.fromkeys(map(self.canonical, changed)) if other != genes]

    def mutate(self, genes: Genes, rng: random.Random) -> Genes:
        """Return a random neighbour."""
        return rng.choice(self.neighbours(genes) or [genes])

    def crossover(self, first: Genes, second: Genes, rng: random.Random) -> Genes:
        """Return a child with genes of both parents."""
        return self.canonical([rng.choice(pair) for pair in zip(first, second, strict=True)])

    def encode(self, genes: Genes) -> list[int]:
        """Return the numbers by which the surrogate compares networks. A zero stands for a block that is absent."""
        return [values.index(gene) for gene, values in zip(genes, self.choices, strict=True)]

    def unseen_neighbours(self, seen: Sequence[Genes]) -> Iterable[Genes]:
        """Return networks among which there is an affordable one that has not been seen, if any is left."""
        return (neighbour for genes in seen for neighbour in self.neighbours(genes))

    def to_list(self, genes: Genes) -> list[object]:
        """Return a network as a search's records hold it."""
        return list(genes)

    def from_list(self, listed: list[Any]) -> Genes:
        """Undo `to_list`."""
        return tuple(listed)

    def describe(self, genes: Genes) -> Any:
        """Return the content of a network's arch.json."""
        return dict(zip(self.names, genes, strict=True))

    def read(self, document: object, source: str) -> Genes:
        """Convert the content of the arch.json `source`. A gene that it leaves out has its most expensive value."""
        given, choices = validate(dict[str, int], document, source), dict(zip(self.names, self.choices, strict=True))
        for name, value in given.items():
            if name not in choices:
                raise UserError(f"{source}: the space has no {name!r}{suggest(name, choices)}")
            if value not in choices[name]:
                raise UserError(f"{source}: {name} is one of {format_list(choices[name], 20)}, not {value}")
        return self.canonical([given.get(name, values[-1]) for name, values in choices.items()])

    def to_json(self) -> JsonObject:
        """Return the content of space.json."""
        return {"genes": dict(zip(self.names, map(list, self.choices), strict=True))}
