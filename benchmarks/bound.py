"""How often the chosen file is truly over the bound: python benchmarks/bound.py RUN... [--draws 400]

Each RUN is a finished search of a classifier under --max-drop. Its last.pt has the answers of every file that it has
measured, and runs on the same pictures are pooled. Those pictures stand for the whole world here, so each file's true
drop is known. Every draw takes 300 or 1,500 of them, with replacement, and chooses the fastest file within the bound.
"""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import torch
from common import benchmark
from torch import Tensor

from lib.fastest.answers import Answers, Reference
from lib.fastest.bound import CASCADE_TRIES, TRIES, Bound
from lib.fastest.cascades import lowest_threshold

COUNTS, BOUNDS = (300, 1500), (0.5, 1.0, 2.0, 4.0)
CASCADE_BOUND = 1.0


class Stored(NamedTuple):
    """A measured file."""

    speedup: float
    answers: Answers
    is_variant: bool


def rows_of(answers: Answers, rows: Tensor) -> Answers:
    return Answers(answers.classes[rows], answers.sureness[rows], answers.softened[rows], answers.largest_loss)


def read_runs(runs: list[Path]) -> list[tuple[str, Reference, list[Stored]]]:
    """For each set of pictures: the name of its first run, the start's answers, and the files. The start is first."""
    pools: dict[str, tuple[str, Reference, dict[tuple, Stored]]] = {}
    for run in runs:
        records = torch.load(run / "last.pt", weights_only=True)["records"]
        reference = Reference(**records.pop(repr("start"))["reference"])
        start = {(): Stored(1.0, reference.answers_of(reference.logits), True)}
        key = hashlib.sha256(reference.logits.argmax(1).numpy().tobytes()).hexdigest()
        files = pools.setdefault(key, (run.name, reference, start))[2]
        for proposal, measured in records.items():
            for record in measured if proposal.startswith("Proposal") else ():
                if record["answers"]:
                    is_variant = bool(record["drops"][1])
                    files[proposal, record["runtime"]] = Stored(
                        record["speedup"], Answers(*record["answers"]), is_variant
                    )
    return [(name, reference, [*files.values()]) for name, reference, files in pools.values()]


def true_drop(world: Reference, answers: Answers) -> float:
    """In top-1, on the pictures that the start has not learnt from."""
    assert world.labels is not None
    before, after = (classes == world.labels for classes in (world.logits.argmax(1), answers.classes))
    return 100 * float((before.float() - after.float())[world.is_unseen].mean())


def fastest_cascade(
    reference: Reference, rows: Tensor, files: list[Stored], within: list[Stored], bound: Bound
) -> Stored:
    """The fastest of the files within the bound, and of the cascades that end in one."""
    best = single = max(within, key=lambda file: file.speedup)
    for first in (file for file in files if file.speedup > single.speedup):
        for second in within:
            first_answers, second_answers = rows_of(first.answers, rows), rows_of(second.answers, rows)
            is_variant = first.is_variant and second.is_variant
            found = lowest_threshold(reference, first_answers, second_answers, is_variant, bound)
            speedup = 1 / (1 / first.speedup + found.deferred / second.speedup) if found else 0.0
            if found and speedup > best.speedup:
                best = Stored(speedup, first.answers.deferring_to(second.answers, found.value), False)
    return best


def simulate(world: Reference, files: list[Stored], count: int, draws: int, tries: list[int]) -> list[dict]:
    """One row for each draw, bound and number of tries."""
    generator, unseen, choices = torch.Generator().manual_seed(0), world.is_unseen.nonzero()[:, 0], []
    assert world.labels is not None
    for draw in range(draws):
        rows = unseen[torch.randint(len(unseen), (count,), generator=generator)]
        absent = len(world.labels.unique()) - len(world.labels[rows].unique())
        reference = Reference(world.logits[rows], world.labels[rows], world.is_unseen[rows], 1.0, absent)
        drops = [reference.drops(rows_of(file.answers, rows), file.is_variant) for file in files[1:]]
        for bound in (Bound(max_drop, 0.9, number) for max_drop in BOUNDS for number in tries):
            within = [files[0], *(file for file, found in zip(files[1:], drops, strict=True) if bound.holds(found))]
            chosen = {"one network": max(within, key=lambda file: file.speedup)}
            if (bound.max_drop, bound.tries) == (CASCADE_BOUND, TRIES) and draw % 4 == 0:  # since it takes longer
                chosen["cascade"] = fastest_cascade(reference, rows, files, within, replace(bound, tries=CASCADE_TRIES))
            for kind, file in chosen.items():
                row = {"kind": kind, "tries": bound.tries, "pictures": count, "bound": bound.max_drop}
                choices.append(row | {"over": true_drop(world, file.answers) > bound.max_drop, "speedup": file.speedup})
    return choices


@benchmark
def main(runs: list[Path], draws: int = 400, other_tries: int = 1) -> None:
    for name, world, files in read_runs(runs):
        tries = sorted({other_tries, TRIES})
        choices = pd.DataFrame([row for count in COUNTS for row in simulate(world, files, count, draws, tries)])
        table = choices.pivot_table(["over", "speedup"], ["kind", "tries", "pictures"], "bound")
        print(
            f"{name}: {len(files)} files, {int(world.is_unseen.sum())} pictures", table.round(3).to_string(), sep="\n"
        )
