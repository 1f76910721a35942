"""The mean and deviation of each experiment in a table of runs, as text and as a plot with error bars."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..utils import format_count, format_table, log, plots, to_latex, to_markdown, write_csv, write_text
from .results import EXPERIMENT, short_names

GROUP = [*EXPERIMENT, "setting"]  # rows that agree in these are repeats
# The figures of the tables, by their key in result.json: the heading, and how a value is written.
FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "top1": ("top-1 (%)", "{:.2f}".format),
    "agreement": ("agreement (%)", "{:.2f}".format),
    "ap": ("AP", "{:.2f}".format),
    "ap_easy": ("easy AP", "{:.2f}".format),
    "ap_medium": ("medium AP", "{:.2f}".format),
    "ap_hard": ("hard AP", "{:.2f}".format),
    "mean_regret": ("regret", "{:.3f}".format),
    "sparsity": ("sparsity", "{:.4f}".format),
    "params": ("params", format_count),
    "macs": ("MACs", format_count),
    "effective_macs": ("nonzero MACs", format_count),
    "latency_ms": ("latency (ms)", "{:.3f}".format),
}
SPEED = {"images_per_second": ("images/s", "{:.0f}".format)}  # for runs that have none of those, such as --bench
PLOTTED = ("top1", "agreement", "ap", "ap_hard", "mean_regret")
COSTS = {"compression": "compression: -log10 of the density", "effective_macs": "MACs, without zero weights"}


def with_compression(runs: pd.DataFrame) -> pd.DataFrame:
    """Add the column `compression`, where runs have masks."""
    if "mask_params" not in runs or "compression" in runs:
        return runs
    total, kept = (runs[key].astype(float) for key in ("mask_params", "mask_kept"))
    return runs.assign(compression=np.log10(total.where(total > 0) / kept.clip(lower=1)).round(3))


def _own_scores(runs: pd.DataFrame) -> list[str]:
    """Return the test scores of users' own tasks, which are known by their intervals."""
    return [
        key
        for key in runs
        if f"{key}_low" in runs and key not in FIGURES and not key.startswith(("val_", "test_", "drop"))
    ]


def _figures(means: pd.DataFrame) -> dict[str, tuple[str, Callable[[float], str]]]:
    """Return FIGURES, after the scores of users' own tasks in a `mean_table`."""
    known = {*FIGURES, *SPEED, *COSTS, *GROUP, "runs"}
    return {key: (key, "{:.3g}".format) for key in means if key not in known and not key.endswith("_std")} | FIGURES


def mean_table(runs: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each experiment of `read_results`: its number of `runs`, and each figure's mean and KEY_std.

    The deviation is the sample's, so one run has none. A figure that any of the runs lacks has no mean.
    """
    runs = with_compression(runs)
    keys = [key for key in (*_own_scores(runs), *(FIGURES | SPEED | COSTS)) if key in runs]
    figures = runs[keys].apply(pd.to_numeric, errors="coerce").astype(float)
    groups = figures.groupby([runs[key].astype(object).fillna("") for key in GROUP if key in runs], sort=False)
    is_whole = groups.count().eq(groups.size(), axis=0)
    means, deviations = groups.mean().where(is_whole), groups.std().where(is_whole).add_suffix("_std")
    return pd.concat([groups.size().rename("runs"), means, deviations], axis=1).dropna(axis=1, how="all").reset_index()


def _names(means: pd.DataFrame) -> pd.DataFrame:
    """The columns that say what each row is. The script shows only where it alone tells two rows apart."""
    names = means[[key for key in GROUP if key in means and means[key].any()]].apply(short_names)
    others = names.drop(columns="script", errors="ignore")
    return names if others.empty or others.duplicated().any() else others


def _as_text(means: pd.DataFrame) -> pd.DataFrame:
    table = _names(means).assign(runs=means["runs"])
    if "sparsity" not in means or not means["sparsity"].round(4).any():  # all are dense
        means = means.drop(columns=["sparsity", "effective_macs"], errors="ignore")
    for key, (heading, write) in (_figures(means) if FIGURES.keys() & {*means} else SPEED).items():
        if key in means:
            mean = means[key].map(write, na_action="ignore").fillna("").astype(str)
            deviation = means.get(f"{key}_std", means[key] * np.nan)
            shown = deviation.notna() & ((key in PLOTTED) | (deviation > 0))
            table[heading] = mean.where(~shown, mean + " ± " + deviation.fillna(0).map(write))
    return table


def log_means(runs: pd.DataFrame) -> None:
    """Print the table of means and deviations."""
    table = _as_text(mean_table(runs)).astype(str)
    log(format_table(table, {heading: (heading, str) for heading in table}))


def _labels(names: pd.DataFrame) -> pd.Series:
    """What sets each row apart from the others, or its first name."""
    differing = names.loc[:, names.nunique() > 1]
    shown = names.iloc[:, :1] if differing.empty else differing
    return pd.Series([" " + ", ".join(filter(None, row)) for row in shown.to_numpy()], names.index)  # legends drop a _


def _originals(runs: pd.DataFrame, key: str) -> dict[str, float]:
    """By its label, the mean score of each network that runs have started from."""
    runs = runs.assign(start=pd.to_numeric(runs.get(f"start_{key}", np.nan), errors="coerce")).dropna(subset="start")
    names = runs.reindex(columns=["model", "dataset"]).astype(object).fillna("").apply(short_names)
    labels = "the original" + (_labels(names) if len(names.drop_duplicates()) > 1 else pd.Series("", runs.index))
    return runs.groupby(labels, sort=False)["start"].mean().to_dict()


def _plot_figure(axes: Any, means: pd.DataFrame, key: str, originals: dict[str, float]) -> None:
    """Against the cost, with a line for each method, if the experiments differ in cost; else side by side."""
    means = means.dropna(subset=key).assign(error=means.get(f"{key}_std", 0.0)).fillna({"error": 0.0})
    names, label = _names(means), (FIGURES | SPEED).get(key, [key])[0]
    cost = next(
        (cost for cost in COSTS if cost in means and means[cost].notna().all() and means[cost].nunique() > 1), ""
    )
    draw_line = axes.axhline if cost else axes.axvline
    for (name, score), style in zip(originals.items(), itertools.cycle(("--", "-.", ":"))):
        draw_line(score, color="black", linewidth=1, linestyle=style, label=name[:60])
    if not cost:
        axes.errorbar(means[key], range(len(means)), xerr=means["error"], fmt="o", capsize=3)
        axes.set_yticks(range(len(means)), [text[:60] for text in _labels(names)], fontsize=7)
        axes.set(xlabel=label, ylim=(len(means), -1))
        if originals:
            axes.legend(fontsize=8)
        return
    for name, line in means.sort_values(cost).groupby(
        _labels(names.drop(columns="setting", errors="ignore")), sort=False
    ):
        if name.endswith(" unpruned"):
            axes.axhline(line[key].mean(), color="grey", linestyle=":", label=name)
        else:
            style = "o-" if line[cost].is_unique else "o"
            axes.errorbar(line[cost], line[key], line["error"], fmt=style, capsize=3, label=name[:60])
    axes.set(xlabel=COSTS[cost], ylabel=label)
    axes.legend(fontsize=8)


def plot_means(runs: pd.DataFrame, path: Path) -> None:
    """Plot each kind of accuracy, or else the speed, with a bar of one deviation to each side."""
    means = mean_table(runs)
    costs = [key for key in ("latency_ms", *SPEED, "macs") if key in means]
    keys = [key for key in (*PLOTTED, *_own_scores(runs)) if key in means] or costs[:1]
    with plots.figure(path, max(1, len(keys)), (6.4 * max(1, len(keys)), 4.2)) as panels:
        for axes, key in zip(np.atleast_1d(panels), keys, strict=False):
            _plot_figure(axes, means, key, _originals(runs, key))


def write_results(runs: pd.DataFrame, folder: Path) -> None:
    """Write the runs of `read_results` as results.csv, and their means as results.md, results.tex and results.png."""
    table = _as_text(mean_table(runs))
    write_csv(folder / "results.csv", runs)
    write_text(folder / "results.md", to_markdown(table))
    write_text(folder / "results.tex", to_latex(table))
    plot_means(runs, folder / "results.png")
    log_means(runs)
