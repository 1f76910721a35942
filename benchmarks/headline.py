"""The README's plot, for any Hub model and folder of photos: python benchmarks/headline.py caltech FOLDER

It searches under --max-drop, alone and with --backbones, and times the winners beside the best of each single lever and
the peers' files. FOLDER keeps the runs, as benchmarks/fastest.py names them, and gets headline.png.
"""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd
from common import benchmark, run_script
from peers import prune_by_torch_pruning, quantise_by_nncf, time_files

from lib import distributed
from lib.checkpoint import load_model
from lib.classification import evaluate
from lib.data import Data, DataSpec, load_data
from lib.export import ExportSpec, export_model, has_vnni, open_export
from lib.export.runtimes import OpenVinoModel
from lib.models import Model
from lib.utils import plots

MARKERS = {"the original": "x", "one lever, in int8": "o", "netcarve's winner": "*", "peers, in OpenVINO": "^"}
ORIGINAL, LEVER, WINNER, PEER = MARKERS
PEER_EPOCHS = 2


def plot(table: pd.DataFrame, title: str, path: Path) -> None:
    with plots.figure(path, size=(8, 4.4)) as axes:
        for number, row in enumerate(table.to_dict("records")):
            marker, label = MARKERS[row["series"]], f"{row['series']}: {row['name']}"
            size, layer = (16, 2) if marker == "*" else (7, 3)
            axes.plot(row["ms"], row["top1"], f"C{number % 10}{marker}", markersize=size, zorder=layer, label=label)
        axes.set(xlabel="latency of one picture on one thread (ms)", ylabel="top-1 (%)", xscale="log", title=title)
        for set_formatter in (axes.xaxis.set_major_formatter, axes.xaxis.set_minor_formatter):
            set_formatter("{x:g}")
        axes.margins(0.12)
        axes.grid(alpha=0.3, which="both")
        axes.legend(loc="lower left", fontsize=8, labelspacing=0.8)


def finished(run: Path, *flags: object) -> dict[str, Any]:
    path = run / "result.json"
    return json.loads(path.read_bytes()) if path.exists() else run_script("search_ga.py", *flags, keep=run)


def single_levers(run: Path) -> list[dict[str, Any]]:
    """Each lever's fastest file within the bound, or else its mildest."""
    rows = []
    for _, rows_of_lever in (
        pd.read_csv(run / "files.csv").query("lever not in ('none', 'int8', 'search')").groupby("lever")
    ):
        within = rows_of_lever.query("within == 1")
        rows += (within.nlargest(1, "speedup") if len(within) else rows_of_lever.nsmallest(1, "val_drop")).to_dict(
            "records"
        )
    return rows


def int8_file(model: Model, data: Data, folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    calibration = [*map(model.sized, data.calibration(128))]
    return export_model(model, ["int8"], folder, calibration, calibration, ExportSpec(max_drop=None))[-1].path


def nncf_file(model: Model, data: Data, folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    (floats,) = export_model(model, ["openvino"], folder, data.calibration(3))
    return quantise_by_nncf(floats.path, data.calibration(128))


@benchmark
def main(photos: Path, folder: Path, source: str = "hf:timm/resnet18.a1_in1k", max_drop: float = 2) -> None:
    name, flags = re.split("[/.]", source)[1], ("--init", source, "--dataset", photos, "--max-drop", max_drop)
    alone, rivals = (folder / f"{photos.name}-{suffix}-{max_drop:g}" for suffix in (name, "backbones"))
    found, of_rivals = finished(alone, *flags), finished(rivals, *flags, "--backbones", "small")
    start, device = load_model(alone / "start.pt"), distributed.start("cpu")
    data = load_data(DataSpec(str(photos), **asdict(start.card.view)), device)

    whole = int8_file(start, data, folder / "whole")
    files = [(ORIGINAL, "floats", whole.with_name("model.onnx")), (LEVER, "int8 alone", whole)]
    for row in single_levers(alone):
        lever_flags = (
            "--remove",
            row["lever"],
            "--max-macs",
            row["macs"],
            "--evaluations",
            1,
            "--latency-runtime",
            "pytorch",
        )
        finished(run := folder / row["lever"], "--init", alone / "start.pt", "--dataset", photos, *lever_flags)
        model = load_model(run)
        model.rescales = True
        files.append((LEVER, row["lever"], int8_file(model, data, run / "int8")))
    files += [(WINNER, "--max-drop", alone / found["file"]), (WINNER, "--backbones", rivals / of_rivals["file"])]
    files.append((PEER, "NNCF", nncf_file(start, data, folder / "nncf")))
    pruned = prune_by_torch_pruning(start, data, found["macs"], PEER_EPOCHS)
    files.append((PEER, "Torch-Pruning and NNCF", nncf_file(pruned, data, folder / "torch-pruning")))

    table = pd.DataFrame([file[:2] for file in files], columns=["series", "name"])
    runners = [
        OpenVinoModel(path, start.card) if series == PEER else open_export(str(path), "classifier")
        for series, _, path in files
    ]
    table["top1"] = [evaluate(runner, data.test.viewed(runner.card.view), 16).top1 for runner in runners]
    table["ms"] = time_files([path for *_, path in files], [runner.card.image_size for runner in runners])
    table["against floats"] = table["ms"][0] / table["ms"]
    title = f"{name} on {photos.name}, within {max_drop:g} points; a CPU {'with' if has_vnni() else 'without'} VNNI"
    print(title, table.round(2).to_string(index=False), sep="\n")
    table.to_csv(folder / "headline.csv", index=False)
    plot(table, title, folder / "headline.png")
