"""The levers that change the start's own network. Each is a function that proposes models."""

import copy
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch

from ..data import calibration_order
from ..export import costliest_layers, ranking_effort
from ..genes import Genes
from ..models import Model, equivalent_images
from ..nas import PartSpace
from ..profiling import Budget
from ..shipping import on_main_alone
from ..tasks import OutputComparator, PictureTask
from ..utils import batch_length, leading, log, rebatch, silence
from .ladders import bisect_sizes, drop_similar_sizes, log_skipped
from .proposals import START, MeasuredFile, Proposal
from .state import SearchState

KEPT_MAC_SHARES = (0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1)  # of the MACs of the best variant so far
# The speed-up that cuts are given credit for before any is tried, since the first takes minutes.
MAX_EXPECTED_PRUNING_SPEEDUP = 2.0
MIN_INT8_SPEEDUP_RATIO = 1.15  # over the best file, below which int8 is not worth a choice of layers
MOST_DISTILLED = 3
DIVERGENCE_IMAGES = 128  # of the training pictures, on which a choice of float layers or an epoch is judged


def _training_ids(search: SearchState, count: int | None = None) -> np.ndarray | None:
    """The ids of the pictures that calibrate the start's variants, or of all training pictures."""
    if not isinstance(search.task, PictureTask):
        return None
    train = search.task.data.train
    return train.ids[calibration_order(len(train))[:count].numpy()]


def plan_proposal(search: SearchState, plan: Genes) -> Proposal:
    """Propose a network of the start's space. Its int8 file has the float layers of the best variant so far."""
    space, float_layers = search.space, search.fastest_from_start_network().float_layers
    macs = space.cost(plan).macs
    description = f"{macs / space.start_cost().macs:.0%} of the MACs"
    if not isinstance(space, PartSpace):
        return Proposal(description, partial(space.extract, plan), macs, plan=plan, float_layers=float_layers)
    widths, grid = space.split(plan)
    cut = space.grid.tail(grid)
    make = partial(space.extract, plan, refits_head=not (cut or search.validation.fits_head(search.start)))
    fitted_picture_ids = None
    if widths != space.parts.largest():
        fitted_picture_ids = _training_ids(search, sum(map(batch_length, space.first_examples(space.refit_images))))
    if cut:
        description = f"up to {cut.after}, {description}"
    if grid[-1]:
        description = f"{grid[-1]} pixels, {description}"
    proposal = Proposal(description, make, macs, plan=plan, float_layers=float_layers)
    return replace(proposal, fitted_picture_ids=fitted_picture_ids, cuts_tail=cut is not None)


def int8(search: SearchState) -> Iterator[Proposal]:
    """Propose the start with all its layers in integers."""
    if search.shipper.int8_runtime:
        yield replace(search.files[0].proposal, description="all layers", only_int8=True)


@torch.no_grad()
def _most_sensitive_layers(search: SearchState, floats: Sequence[str], share: float) -> list[str]:
    """The layers that must stay in floats to bring int8's divergence from the start down to this share."""
    model, runtime = search.start.eval(), search.shipper.int8_runtime or ""
    exporter = search.measurer.exporter_of(model)
    examples = leading(search.space.examples.calibration, equivalent_images(model, DIVERGENCE_IMAGES))
    batches = list(rebatch(examples, 1 if model.returns_list else 4))
    wanted = [model(batch, raw=True) for batch in batches]

    def divergence(integer_layers: Sequence[str], images: int | None = None) -> float:
        file = exporter.convert(runtime, integer_layers).model
        outputs = (model.raw_of(file(model.sized(batch)), batch) for batch in leading(batches, images))
        return float(torch.stack([*map(model.divergence, outputs, wanted)]).mean().nan_to_num(torch.inf))

    with silence():
        layers = [name for name in exporter.quantiser.layers if name not in floats]
    trials, few_images = ranking_effort(len(layers), search.space.start_cost().macs)
    most = share * divergence(layers)
    return [*floats, *costliest_layers(layers, partial(divergence, images=few_images), divergence, most, trials)[0]]


def float_layers(search: SearchState) -> Iterator[Proposal]:
    """Where int8 is fast and loses too much, propose it with its most sensitive layers in floats."""
    max_drop = search.spec.max_drop
    for file in [file for file in search.files if file.proposal.only_int8 and not file.is_within]:
        points, at_most = file.estimate
        if file.speedup < MIN_INT8_SPEEDUP_RATIO * search.speedup_to_beat or not max_drop:
            log_skipped(search)
        elif points > max_drop / 4:  # otherwise the pictures are too few, and a smaller loss would not help
            share = max(0.05, min(0.5, max_drop / at_most / 2))  # half of the bound is left for the other levers
            choose = partial(on_main_alone, partial(_most_sensitive_layers, search, file.float_layers, share))
            layers = search.record.computed_once("float layers", choose)
            yield replace(file.proposal, description=f"{len(layers)} layers in floats", float_layers=tuple(layers))


def _grid_ladder(search: SearchState, kind: str) -> list[Proposal]:
    space, base = search.space, search.fastest_from_start_network()
    if not isinstance(space, PartSpace) or kind not in space.levers:
        return []
    widths, grid = space.split(base.proposal.plan or ())
    proposals = (plan_proposal(search, space.canonical(widths + smaller)) for smaller in space.grid.ladder(kind, grid))
    return drop_similar_sizes(proposals, base.cost.macs)


def resolution(search: SearchState) -> Iterator[Proposal]:
    """Propose the start at smaller input sizes. Where int8 has used up half of the bound, the largest comes first."""
    is_little_left = search.fastest_from_start_network().estimate.at_most > search.spec.max_drop / 2
    yield from bisect_sizes(search, _grid_ladder(search, "resolution"), largest_first=is_little_left)


def tail(search: SearchState) -> Iterator[Proposal]:
    """Propose the best variant so far without its last blocks, under a new head.

    That can gain accuracy, which a smaller input may then use up.
    """
    base = search.fastest_from_start_network()
    yield from bisect_sizes(search, _grid_ladder(search, "tail"), largest_first=True)
    if search.fastest_from_start_network().estimate.at_most < base.estimate.at_most:
        yield from bisect_sizes(search, _grid_ladder(search, "resolution"), largest_first=True)


def tokens(search: SearchState) -> Iterator[Proposal]:
    """Propose a vision transformer that merges ever more of its tokens."""
    is_smaller = search.fastest_from_start_network().cost.macs < search.files[0].cost.macs
    yield from bisect_sizes(search, _grid_ladder(search, "tokens"), largest_first=is_smaller)


def _plans_by_importance(space: PartSpace, kinds: Sequence[str], base: MeasuredFile) -> list[Genes]:
    """Ever smaller plans, which lose the parts that are ranked lowest."""
    budgets = (Budget(round(share * base.cost.macs)) for share in KEPT_MAC_SHARES)
    return [space.only(kinds).greedy(budget, base.proposal.plan) for budget in budgets]


def _plans_with_fewer_blocks(search: SearchState, space: PartSpace, base: MeasuredFile) -> list[Genes]:
    """In a small network, each block is tried alone with a short refit, since the ranking cannot foresee the refit."""
    plan, choices = base.proposal.plan or (), space.only(["blocks"]).choices

    def without(places: Sequence[int]) -> Genes:
        return space.canonical([0 if place in places else gene for place, gene in enumerate(plan)])

    places = [place for place, values in enumerate(choices) if len(values) > 1 and plan[place]]
    if not places or not space.refits_proxy(without(places)):
        return _plans_by_importance(space, ["blocks"], base)
    held_out = space.examples.held_out
    comparator = OutputComparator(search.start, sum(map(batch_length, held_out)), lambda: held_out)

    def divergence_per_mac(place: int) -> float:
        with silence():
            proxy = space.proxy_subnet(without([place]))
            divergence = comparator(proxy, refits_head=base.proposal.cuts_tail).divergence
        return divergence / max(1, base.cost.macs - space.cost(without([place])).macs)

    rank = partial(on_main_alone, lambda: sorted(places, key=divergence_per_mac))
    order = search.record.computed_once(("order of the blocks", plan), rank)
    return [without(order[:count]) for count in range(1, len(order) + 1)]


def _pruning_proposals(search: SearchState, kinds: Sequence[str]) -> Iterator[Proposal]:
    space, base = search.space, search.fastest_from_start_network()
    if not isinstance(space, PartSpace) or not {*kinds} & {*space.levers}:
        return
    if search.allowed_files() and MAX_EXPECTED_PRUNING_SPEEDUP * base.speedup < search.speedup_to_beat:
        log_skipped(search)
        return
    if not search.has_time_left((space.preparation_costs() + space.extraction_costs()).total()):
        return
    space.prepare()
    plans = (
        _plans_with_fewer_blocks(search, space, base) if "blocks" in kinds else _plans_by_importance(space, kinds, base)
    )
    ladder = drop_similar_sizes((plan_proposal(search, plan) for plan in plans), base.cost.macs)
    affordable = [proposal for proposal in ladder if not search.limits.excess(space.cost(proposal.plan or ()))]
    yield from bisect_sizes(search, affordable, largest_first=True)


def blocks(search: SearchState) -> Iterator[Proposal]:
    """Propose the best variant so far without its least important blocks, and refitted."""
    yield from _pruning_proposals(search, ["blocks"])


def channels(search: SearchState) -> Iterator[Proposal]:
    """Propose the best variant so far without its least important channels and heads, and refitted."""
    yield from _pruning_proposals(search, ["channels", "heads"])


def _distilled(search: SearchState, file: MeasuredFile) -> Model:
    assert search.distiller
    distiller = search.distiller
    if file.proposal.network != START:  # its layers are not the start's, so only the outputs can be matched
        distiller = replace(distiller, spec=replace(distiller.spec, feature_weight=0.0))
    name = f"distilled-{hashlib.sha256(repr(file.proposal).encode()).hexdigest()[:8]}"
    log(f"distilling {file.proposal.description}, in {name}")
    comparator = search.task.comparator(search.start, 4 * DIVERGENCE_IMAGES)
    return distiller(copy.deepcopy(search.model_of(file)), comparator, comparator.examples, search.run.inner(name))


def distillation(search: SearchState) -> Iterator[Proposal]:
    """Under --epochs, propose the faster files that lose least, after they have learnt the start's outputs."""
    tried: set[Proposal] = set()
    while search.distiller and len(tried) < MOST_DISTILLED:
        over = [file for file in search.files if not file.is_within and file.speedup > search.speedup_to_beat]
        over = [file for file in over if file.proposal not in tried and file.lever != search.lever_name]
        over = [file for file in over if not file.proposal.only_int8 and not search.limits.excess(file.cost)]
        if not over:
            if not tried:
                log(f"{search.lever_name}: skipped, since no faster file is over the bound")
            return
        if not search.has_time_left(search.distiller.cost):
            return
        file = min(over, key=lambda file: file.estimate.at_most)
        tried.add(file.proposal)
        yield replace(
            file.proposal,
            description=f"{file.proposal.description}, distilled",
            make=cache(partial(_distilled, search, file)),  # a front or a cascade may ask for the model again
            fitted_picture_ids=_training_ids(search),
        )
