"""The work that the stages of a search for the fastest file usually take, from which its time left is estimated."""

from collections import Counter
from collections.abc import Iterable

from .contender import GRID_LEVERS, ROUND_SHARES, Contender

Costs = Counter[str]  # by the kind of operation, as `expect` counts them
LEVER_SCORES, GRID_FILES, OTHER_FILES = 5, 2.5, 1.3  # that a lever takes on average
LAST_ROUND_CHANCE, CUT_CHANCE = 0.7, 0.6  # that the search needs it, and that a round's best loses parts


def total(stages: Iterable[Costs]) -> Costs:
    """Return the costs of all these stages."""
    return sum(stages, Counter())


def _times(factor: float, costs: Costs) -> Costs:
    return Counter({kind: round(factor * cost) for kind, cost in costs.items()})


def of_beginning(contender: Contender) -> Costs:
    """Return the costs of `Contender.begin`."""
    return Counter(file=2 * contender.file_cost)


def of_lever(contender: Contender, lever: str) -> Costs:
    """Return the costs of `Contender.pull`."""
    scores, file = Counter(score=LEVER_SCORES * contender.fitness.rough_images), Counter(file=contender.file_cost)
    if lever in GRID_LEVERS:
        return scores + _times(GRID_FILES, file)
    return scores + _times(OTHER_FILES, file + contender.space.extraction_costs())


def of_rounds(contender: Contender, first: int = 0) -> Costs:
    """Return the costs of `Contender.breed`, from this round on."""
    fitness, space, rounds = contender.fitness, contender.space, []
    finalist = fitness.finalist_costs() - _times(1 - CUT_CHANCE, space.extraction_costs())
    for number, share in list(enumerate(ROUND_SHARES))[first:]:
        costs = Counter(score=round(share * fitness.round_cost(contender.spec, None)), file=contender.file_cost)
        rounds.append(_times(LAST_ROUND_CHANCE if first < number == len(ROUND_SHARES) - 1 else 1, costs + finalist))
    return total(rounds) + space.preparation_costs() + Counter(file=contender.timing_cost * (not first))


def of_shipping(contender: Contender, files: int) -> Costs:
    """Return the costs of writing and testing so many files. Each beside the winner must first be found."""
    found = _times(files - 1, contender.fitness.finalist_costs() + Counter(file=contender.file_cost))
    return Counter(file=files * 2 * contender.file_cost) + found + _times(0.5, contender.fitness.finalist_costs())
