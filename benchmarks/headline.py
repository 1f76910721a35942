"""The README's plot, for any Hub model and folder of photos: python benchmarks/headline.py PHOTOS FOLDER

It searches under --max-drop, with and without --cascade. Both winners are then scored and timed on the test pictures,
in turns with the original and with its int8 files. FOLDER keeps the runs, and gets headline.png.
"""

import json
import re
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from common import benchmark, run_script
from matplotlib.ticker import LogLocator
from peers import open_file, quantise_by_nncf

from lib import distributed
from lib.checkpoint import load_model
from lib.data import DataSpec, Split, View, load_data
from lib.export import ExportSpec, export_model
from lib.profiling import cpu_name
from lib.utils import plots

TURN = 50  # pictures that each file gets before the next file's turn


class Entry(NamedTuple):
    """A file in the plot."""

    name: str
    marker: str
    path: Path
    view: View


def plot(table: pd.DataFrame, title: str, path: Path) -> None:
    with plots.figure(path, size=(8, 4.4)) as axes:
        for number, row in enumerate(table.to_dict("records")):
            size = 16 if row["marker"] == "*" else 8
            axes.plot(row["ms"], row["top1"], f"C{number}{row['marker']}", markersize=size, label=row["name"])
            axes.errorbar(row["ms"], row["top1"], row["standard error"], color=f"C{number}", alpha=0.4)
        axes.set(xlabel="latency of one picture on one thread (ms)", ylabel="top-1 (%)", xscale="log", title=title)
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
        axes.margins(0.12, 0.9)
        axes.grid(alpha=0.3, which="both")
        axes.legend(loc="lower left", fontsize=8, labelspacing=0.8)


def finished(run: Path, *flags: object) -> dict[str, Any]:
    path = run / "result.json"
    return json.loads(path.read_bytes()) if path.exists() else run_script("search_ga.py", *flags, keep=run)


def measure(entries: Sequence[Entry], test: Split) -> pd.DataFrame:
    """Run each file on each test picture, with only the runtime between the clock's readings."""
    runners, rows = [open_file(entry.path) for entry in entries], []
    for batches in zip(*(test.viewed(entry.view).batches(TURN) for entry in entries), strict=True):
        for entry, run, (images, labels) in zip(entries, runners, batches, strict=True):
            feeds = [{"images": image[None].contiguous().numpy()} for image in images]
            run(feeds[0])  # fills the caches
            for feed, label in zip(feeds, labels.tolist(), strict=True):
                began = time.perf_counter()
                outputs = run(feed)
                ms = 1000 * (time.perf_counter() - began)
                is_right = np.argmax(outputs[0]) == label
                rows.append({"name": entry.name, "marker": entry.marker, "ms": ms, "top1": 100.0 * is_right})
    by_file = pd.DataFrame(rows).groupby(["name", "marker"], sort=False)
    table = by_file.mean().assign(**{"standard error": by_file["top1"].sem()}).reset_index()
    return table.assign(speedup=table["ms"][0] / table["ms"])


@benchmark
def main(photos: Path, folder: Path, source: str = "hf:timm/resnet18.a1_in1k", max_drop: float = 1) -> None:
    name, flags = re.split("[/.]", source)[1], ("--init", source, "--dataset", photos, "--max-drop", max_drop)
    single, cascade = folder / name, folder / f"{name}-cascade"
    results = finished(single, *flags), finished(cascade, *flags, "--cascade")
    start = load_model(single / "start.pt")
    data = load_data(
        DataSpec(str(photos), **asdict(start.card.view), earlier=[start.card.split]), distributed.start("cpu")
    )

    original, calibration = folder / f"{name}-original", data.calibration(128)
    original.mkdir(exist_ok=True)
    export_model(start, ["int8", "openvino"], original, calibration, calibration, ExportSpec(max_drop=None))
    entries = [
        Entry("the original, in floats", "x", original / "model.onnx", start.card.view),
        Entry("int8 alone", "o", original / "model.int8.onnx", start.card.view),
        Entry("int8 by NNCF, in OpenVINO", "^", quantise_by_nncf(original / "model.xml", calibration), start.card.view),
    ]
    for label, run, result in zip(("netcarve", "netcarve --cascade"), (single, cascade), results, strict=True):
        entries.append(Entry(label, "*", run / result["file"], load_model(run).card.view))

    table = measure(entries, data.test)
    title = f"{name} on {photos.name}, with --max-drop {max_drop:g}; {cpu_name()}"
    print(title, table.round(2).to_string(index=False), sep="\n")
    plot(table, title, folder / "headline.png")
