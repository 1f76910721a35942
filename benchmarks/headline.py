"""The README's plot, for any Hub model and folder of photos: python benchmarks/headline.py hymenoptera FOLDER

It fits a new head, prunes to shares of the int8 file's latency, and times all files beside the peers'. FOLDER keeps the
runs, and gets headline.png.
"""

from dataclasses import asdict
from pathlib import Path

import pandas as pd
from common import benchmark, run_script
from peers import prune_by_torch_pruning, quantise_by_nncf, time_files

from lib import distributed
from lib.checkpoint import load_model
from lib.classification import evaluate
from lib.data import DataSpec, load_data
from lib.export import export_model, has_vnni
from lib.export.runtimes import OpenVinoModel
from lib.models import Model
from lib.utils import plots

SHARES = ("70%", "48%")  # of the unpruned int8 file's latency in ONNX Runtime
SERIES = {  # and how each is drawn
    "original in floats, ONNX Runtime": "kx",
    "int8 alone, ONNX Runtime": "C0s",
    "int8 alone, OpenVINO": "C0o",
    "netcarve: pruned and int8, ONNX Runtime": "C2s--",
    "netcarve: pruned and int8, OpenVINO": "C2o-",
    "NNCF, OpenVINO": "C1^",
    "Torch-Pruning and NNCF, OpenVINO": "C3v-",
}
ORIGINAL, INT8_ONNX, INT8_OPENVINO, OURS_ONNX, OURS_OPENVINO, NNCF, PEERS = SERIES


def plot(table: pd.DataFrame, title: str, path: Path) -> None:
    with plots.figure(path, size=(7.5, 4.2)) as axes:
        for series, style in SERIES.items():
            points = table[table["series"] == series]
            axes.plot(points["ms"], points["top1"], style, markersize=8, label=series)
        axes.set(xlabel="latency of one picture on one thread (ms)", ylabel="top-1 (%)", xscale="log", title=title)
        for set_formatter in (axes.xaxis.set_major_formatter, axes.xaxis.set_minor_formatter):
            set_formatter("{x:g}")
        axes.grid(alpha=0.3, which="both")
        axes.legend(loc="lower right")


@benchmark
def main(photos: Path, folder: Path, source: str = "hf:timm/resnet50.a1_in1k", image_size: int = 128) -> None:
    fitted, flags = folder / "fitted", ("--dataset", photos, "--no-test-curve")
    head = ("--config", "frozen-backbone", "--init", source, "--image-size", image_size, "--epochs", 3)
    run_script("train_cifar.py", *flags, *head, keep=fitted)
    flags += ("--init", fitted, "--latency-runtime", "int8")  # type: ignore[assignment]
    pruned = {
        share: run_script("prune.py channels", *flags, "--max-latency-ms", share, keep=folder / share[:-1])
        for share in SHARES
    }

    model = load_model(fitted)
    data = load_data(DataSpec(str(photos), **asdict(model.card.view)), distributed.start("cpu"))
    calibration = data.calibration(128)
    files: list[tuple[str, str, Path, Model]] = []

    def add_nncf(series: str, name: str, floats: Path) -> None:
        path = quantise_by_nncf(floats, calibration)
        files.append((series, name, path, OpenVinoModel(path, model.card)))

    def add_ours(name: str, run: Path, series: dict[str, str]) -> None:
        exports = export_model(load_model(run), ["int8", "openvino-int8"], run, calibration, calibration)
        files.extend((series[file.kind], name, file.path, file.model) for file in exports if file.kind in series)

    add_ours("whole", fitted, {"onnx": ORIGINAL, "int8": INT8_ONNX, "openvino-int8": INT8_OPENVINO})
    add_nncf(NNCF, "whole", fitted / "model.xml")
    for share, result in pruned.items():
        add_ours(f"budget {share}", folder / share[:-1], {"int8": OURS_ONNX, "openvino-int8": OURS_OPENVINO})
        (own := folder / f"peers-{share[:-1]}").mkdir(exist_ok=True)
        (theirs,) = export_model(prune_by_torch_pruning(model, data, result["macs"]), ["openvino"], own, calibration)
        add_nncf(PEERS, f"the MACs of {share}", theirs.path)

    table = pd.DataFrame([file[:2] for file in files], columns=["series", "network"])
    table["top1"] = [evaluate(runner, data.test, 16).top1 for *_, runner in files]
    table["ms"] = time_files([path for _, _, path, _ in files], image_size)
    table["against floats"] = table["ms"][0] / table["ms"]
    title = f"{source.removeprefix('hf:')} on {photos.name}; a CPU {'with' if has_vnni() else 'without'} VNNI"
    print(title, table.round(2).to_string(index=False), sep="\n")
    plot(table, title, folder / "headline.png")
