"""Summing up one experiment's runs with several seeds: their table, mean and deviation."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from .. import distributed
from ..utils import log, plots, to_table, write_csv
from .run import Result
from .sweep import finish_sweep, write_sweep

HEADLINE_KEYS = ("top1", "ap_easy", "ap", "images_per_second")  # the first that a result has is plotted


def _mean_and_deviation(results: Iterable[Result]) -> Result:
    """Each number's mean under its own key and, if it is a measurement, its sample deviation under KEY_std."""
    summary: Result = {}
    for key, column in to_table(results).drop(columns=["warnings", "seed"], errors="ignore").items():
        first = column.iloc[0]
        if str(key).endswith(("_low", "_high")):  # of one run's interval, which the mean of several does not have
            continue
        if isinstance(first, float):
            numbers = column.astype(float)
            summary |= {f"{key}": float(numbers.mean(skipna=False)), f"{key}_std": float(numbers.std(skipna=False))}
        elif all(value == first for value in column):
            summary[f"{key}"] = first
        elif isinstance(first, int):
            summary[f"{key}"] = float(column.astype(float).mean(skipna=False))
    return summary


def summarise_repeats(results: Mapping[int, Result], folder: Path) -> Result:
    """Write repeats.csv and repeats.png for the results, by seed, and return their means. Sweeps become one sweep."""
    if all("runs" in result for result in results.values()):
        rows = [row | {"folder": f"seed-{seed}/{row['folder']}"} for seed in results for row in results[seed]["runs"]]
        distributed.on_main(lambda: write_sweep(rows, folder))
        return finish_sweep(rows, folder)
    summary, seeds = _mean_and_deviation(results.values()), list(results)
    distributed.on_main(lambda: write_csv(folder / "repeats.csv", [{"seed": seed} | results[seed] for seed in seeds]))
    key = next((key for key in (*HEADLINE_KEYS, *summary) if f"{key}_std" in summary), None)
    if key and distributed.is_main():
        mean, deviation = summary[key], summary[f"{key}_std"]
        with plots.figure(folder / "repeats.png") as axes:
            axes.axhspan(mean - deviation, mean + deviation, alpha=0.15, label="mean ± deviation")
            axes.axhline(mean)
            axes.plot(seeds, [results[seed][key] for seed in seeds], "ko")
            axes.set(xlabel="seed", ylabel=key)
            axes.locator_params(axis="x", integer=True)
            axes.legend()
        log(f"{key} over {len(seeds)} seeds: {mean:.2f} +- {deviation:.2f}; see {folder}")
    return summary | {"repeats": len(seeds), "seeds": seeds}
