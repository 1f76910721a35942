"""Cascades of two measured files (Wang et al. 2022). Their answers follow from the stored ones."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import torch

from ..export import RUNTIMES
from ..models import Cascade, Cost, Predictor
from ..shipping import on_main_alone
from ..tasks import ClassifierTask, ScoredTask
from ..utils import UserError
from .answers import Answers, Reference
from .bound import CASCADE_TRIES, Bound, Drops
from .proposals import START, MeasuredFile, Proposal
from .state import SearchState
from .students import student_ladder
from .validation import ClassValidation

THRESHOLD_STEPS = 50  # the share of the pictures that the second network gets is tried in so many steps
# A first network is tried at the sizes whose share of its largest size's MACs lies between these two.
LEAST_FIRST_MAC_SHARE, MOST_FIRST_MAC_SHARE = 0.15, 0.55
MOST_MEASURED_PAIRS = 2


class Threshold(NamedTuple):
    """The sureness below which the second network answers, the share of the pictures that this is, and the drops."""

    value: float
    deferred: float
    drops: Drops


def lowest_threshold(
    reference: Reference, first: Answers, second: Answers, is_variant: bool, bound: Bound
) -> Threshold | None:
    """Return the lowest threshold that holds the bound, if any does.

    They are tested from the safest on, and the first failure ends the test (Angelopoulos et al. 2021).
    """
    # A network is surer of the pictures that it has learnt from, so those would understate the deferred share.
    sureness = first.sureness[reference.is_unseen] if reference.is_unseen.any() else first.sureness
    found, values = None, sureness.quantile(torch.linspace(1, 0, THRESHOLD_STEPS + 1)[1:-1])
    for value in values.unique().flip(0).tolist():
        drops = reference.drops(first.deferring_to(second, value), is_variant)
        if not bound.holds(drops):
            break
        found = Threshold(value, float((sureness < value).float().mean()), drops)
    return found


def require_cascade(task: ScoredTask, runtime: str) -> None:
    """Raise a UserError unless a cascade is possible."""
    if not isinstance(task, ClassifierTask):
        raise UserError("leave out --cascade: it is for classifiers that give each picture one class")
    if RUNTIMES[runtime].library in ("ncnn", "torch.export"):
        raise UserError(f"a cascade needs a branch, which {runtime} lacks; give an ONNX Runtime or OpenVINO runtime")


def _make(search: SearchState, first: MeasuredFile, second: MeasuredFile, threshold: float) -> Cascade:
    models = search.model_of(first), search.model_of(second)
    return Cascade(cast(Predictor, models[0]), cast(Predictor, models[1]), threshold).eval()


def _channels(search: SearchState, file: MeasuredFile) -> int:
    return search.network_of(file.proposal).card.channels


def _cascade_file(
    search: SearchState, first: MeasuredFile, second: MeasuredFile, found: Threshold, bound: Bound
) -> MeasuredFile:
    def describe(file: MeasuredFile) -> str:
        return f"{file.proposal.network} ({file.proposal.description})"

    macs = round(first.cost.macs + found.deferred * second.cost.macs)
    description = f"{describe(first)}, and for {found.deferred:.0%} of the pictures {describe(second)}"
    proposal = Proposal(description, partial(_make, search, first, second, found.value), macs, "cascade")
    return MeasuredFile(
        proposal,
        "cascade",
        first.runtime if first.runtime == search.shipper.int8_runtime else second.runtime,
        1 / (1 / first.speedup + found.deferred / second.speedup),
        Cost(macs, first.cost.params + second.cost.params),
        second.image_size,
        found.drops,
        bound.estimate(found.drops),
        is_within=True,
        parts=(first, second),
    )


def _all_cascades(search: SearchState, only_same_size: bool) -> list[MeasuredFile]:
    """The cascades that would beat the best file, from the fastest on.

    One is exact if its first file was measured on the second's pictures, with the shrinking inside it.
    """
    validation, bound = search.validation, replace(search.bound, tries=CASCADE_TRIES)
    if not isinstance(validation, ClassValidation):
        return []
    files = [file for file in search.files if file.answers is not None]
    pairs = [
        (first, second)
        for first in files
        for second in files
        if first.speedup > max(search.speedup_to_beat, second.speedup)
        and second.is_within
        and not second.proposal.shrinks_from
        and _channels(search, first) == _channels(search, second)
        and (first.image_size == second.image_size or (first.image_size < second.image_size and not only_same_size))
        and not (first.proposal.shrinks_from and first.image_size != second.image_size)
    ]

    def thresholds() -> list[Threshold | None]:
        found = []
        for first, second in pairs:
            assert first.answers
            assert second.answers
            is_variant = first.proposal.is_variant and second.proposal.is_variant
            found.append(lowest_threshold(validation.reference, first.answers, second.answers, is_variant, bound))
        return found

    cascade_files = [
        _cascade_file(search, first, second, found, bound)
        for (first, second), found in zip(pairs, on_main_alone(thresholds), strict=True)
        if found
    ]
    faster = [file for file in cascade_files if file.speedup > search.speedup_to_beat]
    return sorted(faster, key=lambda file: -file.speedup)


def _first_networks(search: SearchState) -> Iterator[Proposal]:
    """Sizes that the other levers have not measured, since they would be over the bound alone."""
    for student in search.students:
        sizes = [proposal for proposal in search.untried if proposal.network == student.source]
        whole = max([proposal.macs for proposal in student_ladder(search, student)])
        for proposal in sizes:
            if LEAST_FIRST_MAC_SHARE <= proposal.macs / whole <= MOST_FIRST_MAC_SHARE and search.may_beat(proposal):
                yield proposal
    wanted = (LEAST_FIRST_MAC_SHARE + MOST_FIRST_MAC_SHARE) / 2 * search.files[0].cost.macs
    variants = [
        proposal for proposal in search.untried if proposal.network == START and proposal.fitted_picture_ids is None
    ]
    nearest = min(variants, key=lambda proposal: abs(proposal.macs - wanted), default=None)
    if nearest and search.may_beat(nearest):
        yield nearest


def cascade_parts(search: SearchState) -> Iterator[Proposal]:
    """Under --cascade, propose fast first networks. The best are then measured again, behind the shrinking."""
    if not search.spec.cascade:
        return
    yield from _first_networks(search)
    for cascade in _all_cascades(search, only_same_size=False)[:MOST_MEASURED_PAIRS]:
        first, second = cascade.parts
        if first.image_size != second.image_size:
            description = f"{first.proposal.description}, shrunk from {second.image_size}"
            yield replace(first.proposal, description=description, shrinks_from=second.image_size)
    search.files += cascades(search)  # so that the slow levers are skipped if they cannot beat a cascade


def cascades(search: SearchState) -> list[MeasuredFile]:
    """Return the cascades of the measured files that hold the bound, and that beat the best single file."""
    return _all_cascades(search, only_same_size=True)


def estimated_cascade(search: SearchState) -> MeasuredFile | None:
    """Return the fastest cascade of the measured files, if one would gain, leaving out the time of its shrinking."""
    return next(iter(_all_cascades(search, only_same_size=False)), None)
