"""Running a script's main function several times: for each target of a sweep, and for each seed of --repeats."""

import itertools
import re
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial, wraps
from pathlib import Path
from typing import NamedTuple

from .. import distributed
from ..runs import DataRecord, Result, Run, finish_sweep, summarise_repeats, sweep_row, write_sweep
from ..utils import Figures, Progress, Settings, UserError, flag, flag_name, log, own_warnings, silence, values
from .args import Args
from .entry import open_run

STEP_FLAGS = ("lr", "pretrain_lr", "clip_grad", "precision", "loss_scale", "accumulate")
Experiment = Callable[[Args], Result]


@dataclass(frozen=True)
class RepeatSpec:
    """How many seeds an experiment runs with."""

    repeats: int = flag(
        values.positive_int, 1, "run N times, with seeds from --seed up, and report the mean", common=True
    )


class SweepPoint(NamedTuple):
    """One run of a sweep."""

    flags: Settings  # its own values, by their attribute in Args
    columns: Figures  # what its row of sweep.csv starts with


Points = dict[str, SweepPoint]  # by the name of their subfolder


def each_target(args: Args) -> Points:
    """Return every combination of the values of the `Target` flags that were given several."""
    swept = {name: vars(args)[name] for name in args.origin.targets if isinstance(vars(args)[name], list)}
    points: Points = {}
    for combination in itertools.product(*swept.values()):
        flags = dict(zip(swept, combination, strict=True))
        words = [f"{flag_name(name)[2:]}={Path(str(value)).name}" for name, value in flags.items()]
        name = re.sub(r"[^\w=%.,+-]", "_", ",".join(words))
        if name.lower() in map(str.lower, points):
            raise UserError(f"two of the targets would share the folder {name}; rename one")
        points[name] = SweepPoint(flags, {"target": name})
    return points


class _CheckedError(Exception):
    """Ends an experiment where it would open its run folder, by when it has checked its flags."""


def _inner(args: Args, open_inner: Callable[..., Run] | None, **flags: object) -> Args:
    """Return a copy of the flags, for which `open_run` calls `open_inner`."""
    inner_args = args.replace(**flags)
    inner_args.origin.open_inner = open_inner
    return inner_args


def _check_and_open(experiment: Experiment, args: Args, points: Points) -> Run:
    """Find a mistake in any of the points before the first is trained, and then open the sweep's own run."""
    if args.bench:
        raise UserError("leave out --bench: a sweep is not timed; give one target")
    args.hold("it would outdate the runs that are done", "epochs", "max_steps")
    checked: list[tuple[Args, DataRecord | None, bool]] = []

    def stop(inner_args: Args, data: DataRecord | None, makes_model: bool) -> Run:
        checked.append((inner_args, data, makes_model))
        raise _CheckedError

    for point in points.values():
        with silence() if checked else nullcontext(), suppress(_CheckedError):
            experiment(_inner(args, stop, **point.flags))
    first, data, makes_model = checked[0]  # its flags have the defaults that the model sets
    as_given = {name: vars(args)[name] for point in points.values() for name in point.flags}
    return open_run(_inner(first, args.origin.open_inner, **as_given), data, makes_model=makes_model)


def _sweep(experiment: Experiment, points: Points, args: Args) -> Result:
    """Run each point that is not done in a subfolder. They share what they make through `args.once`."""
    run, rows = _check_and_open(experiment, args, points), []

    def open_point(name: str, point_args: Args, *_: object) -> Run:
        return run.point(name, **point_args.replace(repeats=1).settings())

    finished = {name: result for name in points if (result := run.finished(name))}
    progress = Progress(len(points), len(finished), "run")
    for name, point in points.items():
        log(name)
        result = finished.get(name)
        if not result:
            with own_warnings():
                result = experiment(_inner(args, partial(open_point, name), **point.flags))
            progress.advance()
        rows.append(point.columns | sweep_row(name, args.seed, result))
        distributed.on_main(lambda: write_sweep(rows, run.folder))
    return run.finish(finish_sweep(rows, run.folder))


def _repeat(experiment: Experiment, args: Args) -> Result:
    """Run each seed in a subfolder, and sum the results up in the folder above."""
    outer: list[Run] = []  # opened for the first seed, once that has found no mistake

    def open_seed(seed_args: Args, data: DataRecord | None, makes_model: bool) -> Run:
        if not outer:
            outer.append(open_run(_inner(seed_args, None), data, makes_model=makes_model))
        return outer[0].member(f"seed-{seed_args.seed}", seed=seed_args.seed, repeats=1)

    results, progress = {}, Progress(args.repeats, unit="seed")
    for seed in range(args.seed, args.seed + args.repeats):
        seed_args = _inner(args, open_seed, seed=seed)
        seed_args.origin.made = {}
        results[seed] = experiment(seed_args)
        progress.advance()
    return outer[0].finish(summarise_repeats(results, outer[0].folder))


def repeatable(experiment: Experiment, points_of: Callable[[Args], Points] = each_target) -> Experiment:
    """Decorate a function from flags to a result, so that it runs once for each target and each seed of --repeats.

    It then sees one target and one seed at a time, and its `open_run` gives a subfolder. Before `open_run` it should
    only load and check, since a sweep also calls it up to there.
    """

    @wraps(experiment)
    def repeated(args: Args) -> Result:
        points = points_of(args)
        if len(points) > 1 or args.repeats > 1:
            args.hold("the means would mix runs with either value", *STEP_FLAGS)
        one_seed = partial(_sweep, experiment, points) if len(points) > 1 else experiment
        return one_seed(args) if args.repeats == 1 else _repeat(one_seed, args)

    return repeated
