"""The table and the plot in the folder above several runs: the targets of a sweep, or the seeds of --repeats."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path

import pandas as pd

from .. import distributed
from ..utils import Figures, log, plots, scored_key, to_table, write_csv
from .means import log_means, plot_means
from .run import Result

HEADLINE_KEYS = ("top1", "ap_easy", "ap", "images_per_second")  # the first that a result has is plotted


def sweep_row(name: str, seed: int, result: Result) -> Figures:
    """Return the row of sweep.csv for the run in the subfolder `name`."""
    row = {"seed": seed, "folder": name} | result
    if result.get("mask_params"):
        return {"compression": round(math.log10(result["mask_params"] / max(1, result["mask_kept"])), 3)} | row
    return row


def _as_runs(rows: list[Figures]) -> pd.DataFrame:
    """The rows with the `method` and `setting` that tell their experiments apart."""
    runs = pd.DataFrame(rows).drop(columns=["script", "model", "dataset"], errors="ignore")
    setting = runs["folder"].str.rpartition("/")[2] if "folder" in runs else runs["compression"].astype(str)
    return runs.assign(method=runs["pruner"] if "pruner" in runs else runs["method"], setting=setting)


def write_sweep(rows: list[Figures], folder: Path) -> None:
    """Write sweep.csv, and sweep.png: accuracy against cost, as the mean and deviation over seeds."""
    write_csv(folder / "sweep.csv", rows)
    plot_means(_as_runs(rows), folder / "sweep.png")


def finish_sweep(rows: list[Figures], folder: Path) -> Result:
    """Print a sweep's means, and return its result."""
    if distributed.is_main():
        log_means(_as_runs(rows))
    log(f"the table and the plot are sweep.csv and sweep.png in {folder}")
    return {key: rows[-1][key] for key in ("model", "dataset") if key in rows[-1]} | {"runs": rows}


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
    key = next(
        (key for key in (scored_key(results[seeds[0]]), *HEADLINE_KEYS, *summary) if f"{key}_std" in summary), None
    )
    if key and distributed.is_main():
        mean, deviation = summary[key], summary[f"{key}_std"]
        with plots.figure(folder / "repeats.png") as axes:
            axes.axhspan(mean - deviation, mean + deviation, alpha=0.15, label="mean ± deviation")
            axes.axhline(mean)
            start = summary.get(f"start_{key}")
            if start is not None:
                axes.axhline(start, color="grey", linestyle=":", label="the original")
            axes.plot(seeds, [results[seed][key] for seed in seeds], "ko")
            axes.set(xlabel="seed", ylabel=key)
            axes.locator_params(axis="x", integer=True)
            axes.legend()
        log(f"{key} over {len(seeds)} seeds: {mean:.2f} +- {deviation:.2f}; see {folder}")
    return summary | {"repeats": len(seeds), "seeds": seeds}
