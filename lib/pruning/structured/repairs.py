"""Letting a repair compete with no repair, on examples that it has not seen."""

import hashlib
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ... import distributed
from ...data import Split
from ...layers import evaluating
from ...models import Model
from ...utils import UserError, alike_examples, batch_length, derive_seed, log, rebatch, tensors_in, true_float32

FEWEST_EXAMPLES, MOST_HELD_OUT = 4, 64  # the first is for a repair, and again for judging it


@dataclass(frozen=True)
class Examples:
    """Batches that a network is ranked and repaired on, and others that judge the repair."""

    calibration: Sequence[Any]
    held_out: Sequence[Any] = ()  # with none, some of the calibration's examples judge
    labelled: Split | None = None  # the calibration's pictures with their classes, if they have any


def held_out_count(examples: int) -> int:
    """Return how many of these examples judge a repair."""
    return min(MOST_HELD_OUT, max(FEWEST_EXAMPLES, examples // 8))


def require_examples(count: int) -> None:
    """Raise a UserError if so many examples are too few for a repair."""
    if count < FEWEST_EXAMPLES:
        needed = f"at least {FEWEST_EXAMPLES} different examples, and {FEWEST_EXAMPLES} more that judge it"
        raise UserError(f"a repair needs {needed}; give a few hundred, and as many --calibration-images")


def _digest(example: object) -> bytes:
    parts = (tensor.cpu().contiguous().flatten().view(torch.uint8).numpy() for tensor in tensors_in(example))
    return hashlib.sha256(b"".join(part.tobytes() for part in parts)).digest()


def distinct_examples(batches: Sequence[object]) -> list[object]:
    """Return the examples without their copies. Unlike shapes come in batches of their own, so those are shuffled."""
    examples = list({_digest(example): example for example in rebatch(batches, 1)}.values())
    if len(list(alike_examples(examples, len(examples)))) > 1:
        random.Random(derive_seed("shapes")).shuffle(examples)
    return examples


def hold_out_examples(batches: Sequence[object]) -> tuple[list[Any], list[Any]]:
    """Split examples, which are in random order, into batches to repair on and batches to judge on. Copies go."""
    examples = distinct_examples(batches)
    count, size = len(examples) - held_out_count(len(examples)), max(map(batch_length, batches))
    require_examples(count)
    return list(rebatch(examples[:count], size)), list(rebatch(examples[count:], size))


@torch.no_grad()
@true_float32()
def output_changes(models: Sequence[Model], original: Model, held_out: Sequence[object]) -> list[float]:
    """Return each model's mean `divergence` from the original. All ranks must call it, and get rank 0's."""
    totals = torch.zeros(len(models))
    for batch in held_out:
        outputs = []
        for model in (original, *models):
            with evaluating(model):
                outputs.append(model(batch, raw=True))
        totals += batch_length(batch) * torch.stack([original.divergence(raw, outputs[0]) for raw in outputs[1:]]).cpu()
    means = (totals / sum(map(batch_length, held_out))).nan_to_num(torch.inf)
    return distributed.on_main(means.tolist)


def better_of(repaired: Model, unrepaired: Model, original: Model, held_out: Sequence[object], repair: str) -> Model:
    """Return the repaired model, unless the other's outputs are nearer to the original's on the held-out examples."""
    after, before = output_changes([repaired, unrepaired], original, held_out)
    if after <= before:
        return repaired
    log(
        f"{repair} would move the outputs further from the original's ({after:.3g} against {before:.3g}), and is undone"
    )
    return unrepaired
