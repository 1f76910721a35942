"""Running one experiment with several seeds: a subfolder each, and their mean and deviation at the top."""

import statistics
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from . import distributed, plots
from .files import write_csv
from .log import say
from .run import Run

__all__ = ["repeat"]

Result = dict[str, Any]


def _aggregate(results: Sequence[Result]) -> Result:
    """Each number's mean under its own key and, if it is a measurement, its sample deviation under KEY_std."""
    summary: Result = {}
    for key, first in results[0].items():
        values = [result[key] for result in results]
        if isinstance(first, float):
            mean = statistics.fmean(values)
            deviation = (sum((value - mean) ** 2 for value in values) / (len(values) - 1)) ** 0.5  # NaN passes through
            summary |= {key: mean, f"{key}_std": deviation}
        elif values.count(first) == len(values):
            summary[key] = first
        elif isinstance(first, int):
            summary[key] = statistics.fmean(values)
    return summary


def repeat(
    experiment: Callable[[int, Callable[[], Run]], Result], seeds: Sequence[int], open_run: Callable[[], Run]
) -> None:
    """`experiment(seed, open_its_run)` returns a result. A resumed repeat trains only what is unfinished."""
    top = cache(open_run)  # opened by the first experiment, once that has found no mistake

    def one(seed: int) -> Result:
        return experiment(seed, lambda: top().inner(f"seed-{seed}", seed=seed, repeats=1))

    results = [one(seed) for seed in seeds]
    summary, run = _aggregate(results), top()
    key = next(key for key in ("top1", "ap_easy", "ap", "images_per_second") if key in summary)
    if distributed.is_main():
        write_csv(run.folder / "repeats.csv", [{"seed": s} | result for s, result in zip(seeds, results, strict=True)])
        with plots.figure(run.folder / "repeats.png") as axes:
            mean, deviation = summary[key], summary[f"{key}_std"]
            axes.axhspan(mean - deviation, mean + deviation, alpha=0.15, label="mean ± deviation")
            axes.axhline(mean)
            axes.plot(seeds, [result[key] for result in results], "ko")
            axes.set(xlabel="seed", ylabel=key)
            axes.locator_params(axis="x", integer=True)
            axes.legend()
    say(f"{key} over {len(seeds)} seeds: {summary[key]:.2f} +- {summary[f'{key}_std']:.2f}; see {run.folder}")
    run.finish(summary | {"repeats": len(seeds), "seeds": list(seeds)})
