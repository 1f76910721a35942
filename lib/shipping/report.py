"""report.html: one file that opens with no network. The page itself is report.html.jinja."""

import base64
import io
import math
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from .. import __version__
from ..runs import Result, Run
from ..tasks import Changes, TestSetEvaluator
from ..utils import Figures, template, warnings_so_far, write_text
from .cuts import Cuts
from .verdict import describe_verdict

SCORE_NAMES = {"top1": "top-1", "map": "mAP", "ap": "AP", "ap_easy": "easy AP"}
LEFT, RIGHT, TOP, BOTTOM = 52, 420, 14, 250  # of the plot's frame, in the SVG's units


class Point(NamedTuple):
    """A file in the plot of accuracy against latency."""

    name: str
    runtime: str
    speedup: float  # over the original
    drop: float | None
    is_estimated: bool = False  # on validation pictures, since it was never tested


class Control(NamedTuple):
    """A row of the table in which a winner stands beside the simple alternatives."""

    name: str
    macs: str
    val_score: float


@dataclass(frozen=True)
class Report:
    """What the page shows."""

    network: str
    result: Result
    test_evaluator: TestSetEvaluator | None
    timing: str  # the conditions beside the CPU and the threads
    points: Sequence[Point]  # the original, the result, and any others
    cuts: Cuts
    changes: Changes
    shipped_network: str = ""  # its name and its input's size
    remarks: Sequence[str] = ()  # under the table of files
    controls: Sequence[Control] = ()
    is_comparison: bool = False


def _as_url(picture: Image.Image) -> str:
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()


def _axis(
    values: Sequence[float], first: int, last: int, most: float = math.inf
) -> tuple[list[float], dict[str, float]]:
    """Where the values lie between two places, and the ticks by their text. No tick is over `most`."""
    from matplotlib.ticker import MaxNLocator

    margin = 0.08 * ((max(values) - min(values)) or abs(values[0]) / 10 or 1)
    ticks = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(
        min(values) - margin * (min(values) != 0), min(most, max(values) + margin)
    )
    ticks = [tick for tick in ticks if tick <= most + 1e-9]

    def place(value: float) -> float:
        return round(first + (last - first) * (value - ticks[0]) / (ticks[-1] - ticks[0]), 1)

    return [*map(place, values)], {f"{round(tick, 9):g}": place(tick) for tick in ticks}


def _plot(rows: Sequence[Figures], interval: Sequence[float], best_score: float) -> Figures | None:
    scored = [row for row in rows if row["score"] is not None]
    if len(scored) < 2:
        return None
    xs, x_ticks = _axis([*(row["ms"] for row in scored), 0], LEFT, RIGHT)
    ys, y_ticks = _axis([*(row["score"] for row in scored), *interval], BOTTOM, TOP, best_score)
    dots = [row | {"x": x, "y": y} for row, x, y in zip(scored, xs, ys, strict=False)]
    frame = {"left": LEFT, "right": RIGHT, "top": TOP, "bottom": BOTTOM}
    return frame | {"dots": dots, "x_ticks": x_ticks, "y_ticks": y_ticks, "interval": ys[-2:]}


def _without_folders(text: str, run: Run) -> str:
    """Cut each absolute path to its last name, since the page is made to be sent."""
    given = (item for value in run.settings.values() for item in (value if isinstance(value, list) else [value]))
    known = {Path(item).parent for item in given if isinstance(item, str) and os.path.isabs(item)}
    known |= {run.home.absolute(), run.home.absolute().parent, Path.cwd(), Path(sys.argv[0]).absolute().parent}
    for folder in sorted(known, key=lambda folder: -len(folder.parts)):  # these may have spaces
        if len(folder.parts) > 1:
            text = re.sub(rf"(?<![\w./]){re.escape(f'{folder}{os.sep}')}", "", text)
    return re.sub(r"(?<![\w.:/])/(?:[^\s/'\"]+/)+", "", text)


def write_report(report: Report, run: Run) -> None:
    """Write report.html into the run's folder."""
    result, test_evaluator = report.result, report.test_evaluator
    metric = test_evaluator.test_metric if test_evaluator else ""
    start_ms = result["latency_ms"] * result["speedup"]
    best_score = 100.0 if metric in (*SCORE_NAMES, "agreement") else math.inf

    def score(drop: float | None) -> float | None:
        if drop is None or test_evaluator is None or "drop" not in result:
            return None
        return min(best_score, result[f"start_{metric}"] + (drop if test_evaluator.is_error else -drop))

    rows = [
        point._asdict()
        | {"name": _without_folders(point.name, run), "number": number}
        | {"ms": start_ms / point.speedup, "score": score(point.drop)}
        for number, point in enumerate(report.points, 1)
    ]
    interval = [limit for key in ("drop_low", "drop_high") if (limit := score(result.get(key))) is not None]
    page = template(Path(__file__).with_name("report.html.jinja")).render(
        **vars(report) | {"network": _without_folders(report.network, run)},
        verdict_text=describe_verdict(result) if "verdict" in result else None,
        file=_without_folders(result["file"], run),
        rows=rows,
        plot=_plot(rows, interval, best_score),
        score_name="100 less the drop" if metric == "agreement" else SCORE_NAMES.get(metric, metric),
        test_score=[result.get(f"{metric}{suffix}") for suffix in ("", "_low", "_high")],
        has_script=(run.folder / result["file"]).with_name("predict.py").is_file() and result["runtime"] != "pytorch",
        warnings=[_without_folders(warning, run) for warning in warnings_so_far()],
        command=_without_folders(run.command, run),
        version=__version__,
        as_url=_as_url,
    )
    write_text(run.folder / "report.html", page)
