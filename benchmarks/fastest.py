"""Searches under --max-drop, each beside its single levers: python benchmarks/fastest.py FOLDER [NAME...]

It runs the named searches, or all, and then prints a table of all that FOLDER holds. A finished one is not run again.
"""

import json
import statistics
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import typer
from common import DATA_DIR, PUBLISHED, benchmark, run_script
from peers import time_files

CALTECH, BEES = (("--dataset", Path(DATA_DIR, name).absolute()) for name in ("caltech", "hymenoptera"))
HUB = {
    "resnet18": "hf:timm/resnet18.a1_in1k",
    "resnet50": "hf:timm/resnet50.a1_in1k",
    "mobilenetv3": "hf:timm/mobilenetv3_large_100.ra_in1k",
    "dinov2": "hf:facebook/dinov2-small",
}
SMALL = ("--init", "hf:timm/mobilenetv3_small_100.lamb_in1k")
SEARCHES: dict[str, tuple[object, ...]] = {
    **{f"caltech-{name}-2": ("--init", source, *CALTECH, "--max-drop", 2) for name, source in HUB.items()},
    "caltech-backbones-2": ("--init", HUB["resnet18"], *CALTECH, "--max-drop", 2, "--backbones", "small"),
    "caltech-mobilenetv3-1": ("--init", HUB["mobilenetv3"], *CALTECH, "--max-drop", 1),
    **{f"bees-small-{bound}": (*SMALL, *BEES, "--max-drop", bound) for bound in (1, 2)},
    "cifar10-resnet20-1": (*PUBLISHED, "--max-drop", 1),
    **{
        f"cifar10-resnet20-2-{algorithm}-{seed}": (
            *PUBLISHED,
            "--max-drop",
            2,
            "--algorithm",
            algorithm,
            "--seed",
            seed,
        )
        for seed in range(3)
        for algorithm in ("ga", "random")
    },
}


def row_of(run: Path) -> dict[str, Any]:
    found = json.loads((run / "measured.json").read_bytes())
    baselines = pd.read_csv(run / "baselines.csv").query("network == 'start'")
    unpruned, best = baselines.query("lever in ('none', 'int8')")["speedup"].max(), baselines["speedup"].idxmax()
    row = {"search": run.name, "bound": found["max_drop"], "file": found["runtime"], "pixels": found["image_size"]}
    row |= {"MACs": found["macs"] / found["start_macs"], "over floats": found["speedup"]}
    row |= {"over unpruned": found["speedup"] / unpruned, "best lever": baselines["lever"][best]}
    row |= {"over that": found["speedup"] / baselines["speedup"][best], "start": found["start_top1"]}
    row |= {"estimated": found["val_drop"], "drop": found["drop"], "error": (found["drop_high"] - found["drop"]) / 1.96}
    whole = found["wall_seconds"]
    misses = [estimate / whole - 1 for spent, estimate in found["estimates"] if spent > whole / 4]
    row |= {"worst eta": max(misses, key=abs, default=None)}
    return row | {"minutes": found["wall_seconds"] / 60, "GB": found["peak_mb"] / 1024}


def compare_algorithms(folder: Path) -> None:
    """The winners of both algorithms, timed again in turns."""
    runs = [folder / f"cifar10-resnet20-2-{algorithm}-{seed}" for algorithm in ("ga", "random") for seed in range(3)]
    if all((run / "measured.json").exists() for run in runs):
        results = [json.loads((run / "result.json").read_bytes()) for run in runs]
        files = [run / found["file"] for run, found in zip(runs, results, strict=True)]
        times = time_files(files, [found["image_size"] for found in results])
        for run, found, ms in zip(runs, results, times, strict=True):
            print(f"{run.name}: {ms:.3f} ms, {found['macs'] / 1e6:.1f}M MACs, a drop of {found['drop']:.2f}")
        ga, random = statistics.geometric_mean(times[:3]), statistics.geometric_mean(times[3:])
        print(f"the genetic search's winners are {random / ga:.2f}x as fast as random search's")


@benchmark
def main(folder: Path, names: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    for name in names or SEARCHES:
        if not (measured := folder / name / "measured.json").exists():
            measured.write_text(json.dumps(run_script("search_ga.py", *SEARCHES[name], keep=folder / name)))
    table = pd.DataFrame([row_of(folder / name) for name in SEARCHES if (folder / name / "measured.json").exists()])
    print(table.round(2).to_string(index=False))
    if len(four := table[table["search"].isin([f"caltech-{name}-2" for name in HUB])]):
        print(
            f"over unpruned, the geometric mean of {len(four)}: {statistics.geometric_mean(four['over unpruned']):.2f}"
        )
    for bound, own in table.groupby("bound"):
        worst = ((own["drop"] - own["bound"]) / own["error"]).max()
        print(f"bound {bound}: {len(own)} searches lose {own['drop'].mean():.2f}; at worst {worst:+.1f} errors from it")
    compare_algorithms(folder)
