"""Running a script's main function several times: for each target of a sweep, and for each seed of --repeats."""

import itertools
import re
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any, NamedTuple

from .. import distributed
from ..runs import Result, Run, finish_sweep, summarise_repeats, sweep_row, write_sweep
from ..utils import UserError, log, own_warnings, silence
from .args import Args, flag_name
from .running import open_run

STEP_FLAGS = ("lr", "pretrain_lr", "clip_grad", "precision", "loss_scale", "accumulate")
Experiment = Callable[[Args], Result]


class SweepPoint(NamedTuple):
    """One run of a sweep."""

    flags: dict[str, Any]  # its own values, by their attribute in Args
    columns: dict[str, Any]  # what its row of sweep.csv starts with


Points = dict[str, SweepPoint]  # by the name of their subfolder


def each_target(args: Args) -> Points:
    """Return every combination of the values of the `Target` flags that were given several."""
    swept = {name: vars(args)[name] for name in args.target_flags if isinstance(vars(args)[name], list)}
    points: Points = {}
    for values in itertools.product(*swept.values()):
        flags = dict(zip(swept, values, strict=True))
        words = [f"{flag_name(name)[2:]}={Path(str(value)).name}" for name, value in flags.items()]
        name = re.sub(r"[^\w=%.,+-]", "_", ",".join(words))
        if name.lower() in map(str.lower, points):
            raise UserError(f"two of the targets would share the folder {name}; rename one")
        points[name] = SweepPoint(flags, {"target": name})
    return points


class _CheckedError(Exception):
    """Ends an experiment where it would open its run folder, by when it has checked its flags."""


def _check_and_open(experiment: Experiment, args: Args, points: Points) -> Run:
    """Find a mistake in any of the points before the first is trained, and then open the sweep's own run."""
    args.refuse("a sweep is not timed; give one target", "bench")
    args.hold("it would outdate the runs that are done", "epochs", "max_steps")
    checked: list[tuple[Args, Any]] = []

    def stop(own: Args, data: Any) -> Run:
        checked.append((own, data))
        raise _CheckedError

    for point in points.values():
        with silence() if checked else nullcontext(), suppress(_CheckedError):
            experiment(args.replace(**point.flags, open_inner=stop))
    first, data = checked[0]  # its flags have the defaults that the model sets
    as_given = {name: vars(args)[name] for point in points.values() for name in point.flags}
    return open_run(first.replace(**as_given, open_inner=args.open_inner), data)


def _sweep(experiment: Experiment, points: Points, args: Args) -> Result:
    """Run each point that is not done in a subfolder. They share what they make through `args.once`."""
    args = args.replace(sweep_cache={})
    run, rows = _check_and_open(experiment, args, points), []

    def open_inner(name: str, own: Args, _data: Any) -> Run:
        return run.inner(name, **own.replace(repeats=1).settings())

    for name, point in points.items():
        log(name)
        with own_warnings():
            result = run.finished(name) or experiment(args.replace(**point.flags, open_inner=partial(open_inner, name)))
        rows.append(point.columns | sweep_row(name, args.seed, result))
        distributed.on_main(lambda: write_sweep(rows, run.folder))
    return run.finish(finish_sweep(rows, run.folder))


def _repeat(experiment: Experiment, args: Args) -> Result:
    """Run each seed in a subfolder, and sum the results up in the folder above."""
    outer: list[Run] = []  # opened for the first seed, once that has found no mistake

    def open_inner(own: Args, data: Any) -> Run:
        if not outer:
            outer.append(open_run(own.replace(open_inner=None), data))
        return outer[0].inner(f"seed-{own.seed}", seed=own.seed, repeats=1)

    seeds = range(args.seed, args.seed + args.repeats)
    results = {seed: experiment(args.replace(seed=seed, open_inner=open_inner)) for seed in seeds}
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
