"""The search of `search_ga.py --max-drop`, for any module."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic

import pandas as pd

from .. import nas, pruning
from ..export import RUNTIMES, channel_block
from ..models import AnyModule, Model
from ..profiling import Budget, TimingSpec
from ..runs import Result, Run, files_of_run
from ..shipping import ShippingSpec
from ..tasks import ModuleTask
from ..utils import UserError, expect, first_line, is_hardware_error, log, owner_of
from .folders import model_files_in, replacing, require_overwrite
from .inputs import prepare
from .networks import Net, apart_from_the_caller, like_the_original
from .scoring import refuse_inverted_score, scoring
from .shrinking import distiller, listed, require_known

POPULATION, CHILDREN = 8, 4
MOST_MISSES = 2  # sizes in a row that are over the bound, since a score is noisy


@dataclass(frozen=True)
class Found(Generic[Net]):
    """What `fastest` returns."""

    model: Net  # takes the original's inputs, and is in floats
    file: Path  # takes pictures of the `image_size`
    speedup: float  # of the file, over the original's file in floats
    drop: float  # of the file
    image_size: int | None  # the shorter side of the file's pictures, if they are smaller than the original's
    candidates: pd.DataFrame  # every file that was measured
    result: Result  # all of result.json


def _sizes_by_score(task: ModuleTask, max_drop: float) -> dict[Model, float]:
    """Where the outputs' shape follows the input's, only the score can compare sizes. Returns the smallest model within
    the bound, and the smallest that leaves half of it to the other levers, each with its drop."""
    drops, misses = dict[Model, float](), 0
    for size, model in sorted(pruning.smaller_models(task.original).items(), reverse=True):
        try:
            drops[model] = task.score_of(task.original) - task.score_of(model)
        except Exception as error:  # it may need outputs of the usual shape, and can fail in any way
            if is_hardware_error(error):
                raise
            log(f"`score` fails at {size} pixels ({first_line(error)}), so no smaller size is tried")
            break
        log(f"at {size} pixels, the score falls by {drops[model]:.3g}")
        if (misses := (misses + 1) * (drops[model] > max_drop)) == MOST_MISSES:
            break
    within = ([model for model, drop in drops.items() if drop <= bound] for bound in (max_drop, max_drop / 2))
    return {models[-1]: drops[models[-1]] for models in within if models}


@apart_from_the_caller()
def fastest(
    net: Net,
    batches: Iterable[Any],
    folder: str | Path,
    max_drop: float = 1.0,
    *,
    score: Callable[[Any], float] | None = None,
    runtime: str = "int8",
    remove: Collection[str] | None = None,
    exclude: Sequence[str] | None = None,
    evaluations: int = 40,
    epochs: int = 0,
    max_examples: int = 1024,
    overwrite: bool = False,
    check_inputs: bool = True,
) -> Found[Net]:
    """Find the fastest file that loses at most `max_drop`, over resolution, tokens, channels, heads, blocks and int8.

    `score(network)` returns a number, of which higher is better, and `max_drop` is in its units. With no score, a
    point is a squared error of one percent of the outputs' variance. With `epochs`, finalists are distilled.
    """
    require_known(levers := listed(remove) or list(pruning.LEVERS), pruning.LEVERS, "cannot remove")
    require_known([runtime], RUNTIMES, "there is no runtime")
    if not 0 <= max_drop < math.inf or evaluations < 1:
        raise UserError(f"max_drop must be 0 or more, and evaluations 1 or more; they are {max_drop} and {evaluations}")
    folder = Path(folder)
    own_run = files_of_run(folder) if owner_of(folder) == "fastest.py" else []
    others = [path for path in model_files_in(folder) if path not in own_run]
    require_overwrite(folder, [*others, *own_run], overwrite)
    model, examples = prepare(net, batches, max_examples, check_inputs)
    task = ModuleTask(model, examples, score and scoring(score, net))
    del examples
    if score:
        refuse_inverted_score(task)
    if score and 0 <= (start := task.score_of(model)) <= max_drop > 0:
        raise UserError(f"the network scores {start:.3g}, so max_drop={max_drop:g} allows anything; use the same units")
    distils = distiller(task.train, epochs) if epochs else None
    workshop = nas.Workshop(task, model, ShippingSpec(TimingSpec(latency_runtime=runtime)))
    plan_spec = pruning.PlanSpec(listed(exclude), levers, kernel_block=channel_block())
    genetic_spec = nas.GeneticSpec(POPULATION, children=CHILDREN, evaluations=evaluations)

    def contender(space: nas.PartSpace, run: Run, **rival: Any) -> nas.Contender:
        fitness = nas.Screening(space, task, distiller=distils)
        return nas.Contender(fitness, workshop, run, genetic_spec, max_drop, **rival)

    settings = {"model": model.card.name, "max-drop": max_drop, "latency-runtime": runtime, "remove": levers}
    settings |= {"evaluations": evaluations, "epochs": epochs}
    with replacing(folder, others), closing(Run("fastest", folder, settings, overwrite=True, linked=False)) as run:
        given = {"runtime": runtime, "remove": remove, "exclude": exclude, "evaluations": evaluations, "epochs": epochs}
        arguments = ["score=score"] * bool(score) + [f"{key}={value!r}" for key, value in given.items() if value]
        run.command = f"api.fastest(net, batches, {str(folder)!r}, {max_drop!r}, {', '.join(arguments)})"
        expect({})
        space = nas.PartSpace.of_network(model, plan_spec, task, may_be_empty=True)
        contenders = [contender(space, run)]
        by_score = score and "resolution" in levers and "resolution" not in space.levers
        for smaller, drop in _sizes_by_score(task, max_drop).items() if by_score else ():
            (inner := run.inner(f"size-{smaller.card.image_size}")).close()
            name = f"start at {smaller.card.image_size} pixels"
            contenders.append(contender(space.at_size(smaller), inner, name=name, handicap=drop))
        search = nas.Fastest(run, contenders, max_drop, Budget())
        result = run.finish(search())
    winner = search.winning_model
    assert isinstance(winner, AnyModule)
    size, candidates = winner.rescale and winner.rescale.size, pd.read_csv(run.home / "files.csv")
    return Found(
        like_the_original(winner, net),
        run.home / result["file"],
        result["speedup"],
        result["drop"],
        size,
        candidates,
        result,
    )
