"""Choosing the winner among the measured files, and what the search writes about them."""

import math
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from .. import distributed
from ..export import ExportSpec
from ..layers import TAIL_HEAD_LAYER
from ..models import Model, Predictor
from ..profiling import NO_FASTER
from ..runs import Result
from ..shipping import Baseline, Finalist, PartFormat, ship_cascade, ship_search
from ..utils import UserError, expect, plots, warn, write_csv
from .cascades import estimated_cascade
from .proposals import START, MeasuredFile
from .state import SearchState

VALIDATED_INT8_TOLERANCE = 1.0  # the file's accuracy has been measured, so its check only has to catch a broken one


def _winner(search: SearchState) -> MeasuredFile:
    """A file that is hardly faster than the start is not worth any loss."""
    allowed, start = search.allowed_files(), search.files[0]
    if not allowed:
        bound = f"{search.spec.max_drop:g} points"
        raise UserError(f"no file within the budget loses at most {bound}; see files.csv, and raise one of the two")
    return start if start in allowed and allowed[0].speedup < NO_FASTER else allowed[0]


def _row(file: MeasuredFile) -> Result:
    row = {
        "network": file.proposal.network,
        "lever": file.lever,
        "runtime": file.runtime,
        "image_size": file.image_size,
    }
    drop = {"val_drop": file.estimate.points, "val_drop_high": file.estimate.at_most}
    return row | file.cost._asdict() | {"speedup": file.speedup} | drop


def _plot(rows: Sequence[Result], max_drop: float, path: Path) -> None:
    def label(row: Result) -> str:
        return Path(row["network"]).name if row["network"] != START else row["lever"].replace("none", "the start")

    with plots.figure(path) as axes:
        for name in dict.fromkeys(map(label, rows)):
            same = [row for row in rows if label(row) == name]
            speedups, drops = ([row[key] for row in same] for key in ("speedup", "val_drop"))
            margins = [max(0.0, row["val_drop_high"] - row["val_drop"]) for row in same]
            axes.errorbar(speedups, drops, [[0] * len(same), margins], fmt="o", label=name)
        for row in rows:
            if row["winner"]:
                axes.plot(row["speedup"], row["val_drop"], "r*", markersize=16, zorder=1, label="winner")
        axes.axhline(max_drop, color="grey", linestyle="--", label="the bound")
        axes.set(xlabel="measured speed-up over the start's float file", ylabel="estimated drop, and its most (points)")
        axes.invert_yaxis()
        axes.legend()


def _write_table_and_plot(search: SearchState, winner: MeasuredFile | None, speedup: float = math.nan) -> None:
    """`speedup` is the winner's, as it was timed when it was shipped."""
    rows: list[Result] = []
    for file in search.files:
        marks = {"model": file.proposal.description, "within": int(file.is_within), "winner": int(file is winner)}
        rows.append(_row(file) | marks | ({"speedup": speedup} if file is winner else {}))
    plotted = [row for row in rows if math.isfinite(row["val_drop"])]
    distributed.on_main(lambda: write_csv(search.run.folder / "files.csv", rows))
    distributed.on_main(lambda: _plot(plotted, search.spec.max_drop, search.run.folder / "pareto.png"))


def _baselines(search: SearchState, winner: MeasuredFile) -> list[Baseline]:
    """The fastest file within the bound of each lever and network that was tried."""
    tried: dict[tuple[str, str], list[MeasuredFile]] = {}
    for file in search.files:
        if not file.proposal.shrinks_from:
            tried.setdefault((file.lever, file.proposal.network), []).append(file)
    baselines = []
    for (lever, network), files in tried.items():
        name = lever.replace("_", " ") if network in (START, lever) else Path(network).name
        best = max((file for file in files if file.is_within), key=lambda file: file.speedup, default=None)
        best = winner if winner in files else best
        row = _row(best) if best else {"network": network, "lever": lever}
        baselines.append(Baseline(name, row, best is winner))
    return baselines


def _front(search: SearchState, winner: MeasuredFile, count: int) -> list[MeasuredFile]:
    """The winner, and the files that lie furthest apart in speed. Those on the Pareto front are preferred."""

    def usable() -> list[MeasuredFile]:
        return [file for file in search.files if math.isfinite(file.estimate.points) and not file.proposal.shrinks_from]

    while len(usable()) < count and search.untried and search.has_time_left():
        proposal = list(search.untried)[len(search.untried) // 2]
        search.lever_name = search.untried[proposal]
        search.measure(proposal)
    chosen, left = [winner], [file for file in usable() if file is not winner]

    def merit(file: MeasuredFile) -> tuple[bool, bool, float]:
        faster = [other for other in usable() if other.speedup > file.speedup]
        is_on_pareto_front = all(file.estimate.points < other.estimate.points for other in faster)
        gap = min(abs(math.log(file.speedup / other.speedup)) for other in chosen)
        return is_on_pareto_front, file is not search.files[0], gap

    while left and len(chosen) < count:
        chosen.append(max(left, key=merit))
        left.remove(chosen[-1])
    if len(chosen) < count:
        reason = "the time was used up" if search.is_out_of_time else "the network has no more"
        warn(f"the front has {len(chosen)} models, not {count}: {reason}")
    return sorted(chosen, key=lambda file: -file.speedup)


def _float_layers(search: SearchState, file: MeasuredFile) -> list[str]:
    """A head that was fitted to the file's features was never in integers."""
    model = search.network_of(file.proposal)
    if not (file.heads and isinstance(model, Predictor)):
        return [*file.float_layers]
    return [*file.float_layers, *([TAIL_HEAD_LAYER] if file.proposal.cuts_tail else model.heads)]


def _make(search: SearchState, file: MeasuredFile, _name: str) -> tuple[Model, Result]:
    model, task = search.model_of(file), search.task
    result = task.result(model, file.score if task.val_metric == task.test_metric else None)
    row = _row(file)
    return model, result | {key: row[key] for key in ("network", "lever", "val_drop", "val_drop_high")}


def _finalist(search: SearchState, file: MeasuredFile) -> Finalist:
    space, plan, make = search.space, file.proposal.plan, partial(_make, search, file)
    if file.parts:
        formats = [PartFormat(part.runtime, _float_layers(search, part)) for part in file.parts]
        ship = partial(ship_cascade, search.shipper, space.examples, formats)
        return Finalist({"cascade": file.proposal.description}, None, make, ship)
    spec = ExportSpec(max_drop=None, float_layers=_float_layers(search, file), int8_tolerance=VALIDATED_INT8_TOLERANCE)
    ship = partial(search.shipper.ship, examples=space.examples, spec=spec, runtime=file.runtime)
    if plan is None:
        return Finalist({"network": file.proposal.network, "image_size": file.image_size}, None, make, ship)
    return Finalist(space.describe(plan), space.to_json(), make, ship)


def ship_fastest(search: SearchState, front: int | None = None) -> tuple[Model, Result]:
    """Ship the fastest file within the bound, and finish the run. All ranks must call it.

    If the test set shows that the bound was missed, the files stay and a UserError follows.
    """
    _write_table_and_plot(search, None)
    winner = _winner(search)
    members = _front(search, winner, front) if front else [winner]
    search.measurer.free_memory()
    distributed.return_freed_memory()
    finalists = {file: _finalist(search, file) for file in members}
    seconds = time.monotonic() - search.began
    cascade, remarks = None if search.spec.cascade else estimated_cascade(search), []
    cascade_gain = cascade.speedup / winner.speedup if cascade else None  # the winner is timed anew as it ships
    if cascade_gain:
        remarks.append(f"With --cascade, two networks in one file would be about {cascade_gain:.1f}x as fast as this.")
    elif not search.spec.cascade and search.files[0].answers:
        remarks.append("No cascade of the measured files would be faster. --cascade tries further ones.")
    expect({kind: len(members) * cost for kind, cost in search.task.shipping_costs().items()})
    model, result = ship_search(
        search.run,
        search.shipper,
        finalists[winner],
        [*finalists.values()] if front else (),
        _baselines(search, winner),
        search.spec.max_drop,
        remarks,
    )
    _write_table_and_plot(search, winner, result["speedup"])
    result |= {
        "confidence": search.spec.confidence,
        "cascade_speedup": cascade_gain and cascade_gain * result["speedup"],
    }
    result |= {"val_images": search.validation.count, "start_macs": search.files[0].cost.macs}
    result |= {"candidates": len(search.files), "search_seconds": seconds, "train_seconds": 0.0}
    result |= search.limits.result() | ({"out_of_time": True} if search.is_out_of_time else {})
    missed = "the test pictures show that the file loses more than the bound allows"
    return model, search.run.finish(result, missed if result["verdict"] == "missed" else None)
