"""Which pictures are held out for validation or testing.

By the rule `name`, a picture's side depends on its name and the seed alone, so adding or removing other pictures never
moves it. By the rule `content`, which new models use, all copies of a picture also go by one name. By the rule `order`,
it depends on its place in a shuffled list, which suits data sets that never change.
"""

import math
import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..utils import UserError, derive_seed, generator

# Multiples of an irrational number spread evenly over [0, 1), so numbered pictures are split in nearly exact shares.
STEPS = {"test": (math.sqrt(5) - 1) / 2, "validation": math.sqrt(2) - 1}
NUMBERED = re.compile(r"(.*?)([0-9]{1,7})(\D*)", re.DOTALL)


def _position(name: str, purpose: str, seed: int) -> float:
    stem = unicodedata.normalize("NFC", name).rpartition(".")[0] or name
    found = NUMBERED.fullmatch(stem)
    before, number, after = found.groups() if found else (stem, "0", "")
    return (derive_seed(seed, purpose, before, after) / 2**63 + int(number) * STEPS[purpose]) % 1


def hold_out_by_name(names: Sequence[str], fraction: float, seed: int, purpose: str) -> tuple[np.ndarray, float]:
    """Return which of the names are held out for the purpose, `test` or `validation`, and the fraction that did it.

    Where `fraction` would hold out nothing of a few pictures, it is raised just enough.
    """
    if not fraction:
        return np.zeros(len(names), bool), 0.0
    positions = np.array([_position(name, purpose, seed) for name in names])
    fraction = max(fraction, math.nextafter(positions.min(), 1))
    held = positions < fraction
    if held.all():
        raise UserError(f"the {purpose} split leaves no training images; add pictures, or lower its fraction")
    return held, fraction


def hold_out(count: int, fraction: float, seed: int) -> tuple[Tensor, Tensor]:
    """Return the indices for training and for validation, by order."""
    order = torch.randperm(count, generator=generator(seed, "validation split"))
    held = max(1, round(fraction * count)) if fraction else 0
    if held >= count:
        raise UserError(f"--val-fraction {fraction} leaves no training images; lower it")
    return order[held:], order[:held]


def hold_out_of_each_class(labels: Sequence[int], fraction: float, seed: int) -> np.ndarray:
    """Return which pictures are held out for testing, by order."""
    by_label: dict[int, list[int]] = {}
    for index in torch.randperm(len(labels), generator=generator(seed, "test split")).tolist():
        by_label.setdefault(labels[index], []).append(index)
    held = np.zeros(len(labels), bool)
    for members in by_label.values():
        held[members[: min(len(members) - 1, max(1, round(fraction * len(members))))]] = True
    return held
