"""The plots in a run folder. They need no display, and leave matplotlib's global state alone."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .files import atomic

__all__ = ["figure"]


@contextmanager
def figure(path: str | Path, columns: int = 1, size: tuple[float, float] = (6.4, 4.2), rows: int = 1) -> Iterator[Any]:
    """Axes to draw on, saved as a PNG at the end. A `$` in a label stays a `$`."""
    import matplotlib as mpl
    from matplotlib.figure import Figure

    with mpl.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        canvas = Figure(figsize=size, layout="constrained")
        yield canvas.subplots(rows, columns)
        with atomic(path) as file, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables have the names that a font cannot draw
            canvas.savefig(file, format="png", dpi=120)


@contextmanager
def bars(path: str | Path, names: Sequence[str]) -> Iterator[Any]:
    """Axes for horizontal bars at 0, 1, 2, ..., with the first name at the top."""
    with figure(path, size=(7, min(200, 1.4 + 0.17 * len(names)))) as axes:
        yield axes
        axes.set_yticks(range(len(names)), names, fontsize=7)
        axes.set_ylim(len(names), -1)


def regret_axes(axes: Any) -> None:
    axes.set_yscale("symlog", linthresh=0.01)
    axes.yaxis.set_major_formatter("{x:g}")  # the default labels are mathematical text, which `figure` turns off
    axes.set(xlabel="evaluations", ylabel="mean regret (points)", ylim=(0, None))


def curves(history: Sequence[Mapping[str, float]], path: Path) -> None:
    names = list(dict.fromkeys(name for row in history for name in row))
    accuracy = ("_ap", "AP (%)") if "train_box_loss" in names else ("top1", "top-1 accuracy (%)")
    with figure(path, columns=2, size=(10, 4)) as panels:
        for axes, (suffix, label) in zip(panels, (("loss", "loss"), accuracy), strict=True):
            for name in (name for name in names if name.endswith(suffix)):
                rows = [row for row in history if name in row]
                axes.plot([row["epoch"] for row in rows], [row[name] for row in rows], marker=".", label=name)
            axes.set(xlabel="epoch", ylabel=label)
            axes.locator_params(axis="x", integer=True)
            if axes.lines:
                axes.legend()
