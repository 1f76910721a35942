"""Does a run's file hold outside netcarve, and in ncnn? python benchmarks/shipped.py RUN ORIGINAL DATA

RUN is a search or a pruning, ORIGINAL the model file that it began from, and DATA its --dataset, or a detector's
--evaluate. With --python, which should have no torch, predict.py is set beside netcarve's own answers on DATA/val.
"""

import json
import subprocess
from pathlib import Path

import pandas as pd
from common import benchmark, run_script

from lib.checkpoint import load_model


def compare_answers(run: Path, pictures: Path, python: str) -> None:
    file = run / json.loads((run / "result.json").read_bytes())["file"]
    ours = {
        row["path"]: row for row in run_script("train_cifar.py", "--init", file, "--predict", pictures)["predictions"]
    }
    printed = subprocess.run([python, run / "predict.py", pictures], check=True, capture_output=True, text=True).stdout
    theirs = [line.split("\t") for line in printed.splitlines()]
    same = sum(ours[path]["class"] == name for path, name, _ in theirs)
    apart = max(abs(ours[path]["probability"] - float(share)) for path, _, share in theirs)
    print(f"predict.py gives {same} of {len(ours)} answers; probabilities differ by at most {apart:.1g}")


@benchmark
def main(run: Path, original: Path, data: Path, python: str = "", pictures: int = 100) -> None:
    if python:
        compare_answers(run, data / "val", python)
    flags = ("--evaluate" if load_model(run).task == "detector" else "--dataset", data, "--limit-eval", pictures)
    found = run_script("profile_model.py", original, run, "--names", "original", "result", *flags, "--export", "ncnn")
    table = pd.DataFrame(found["models"]).filter(["model", "format", "top1", "ap", "export_error", "latency_ms"])
    print(table.to_string(index=False))
    print(f"{found['cpu']}, {found['threads']} thread(s)", *found["remarks"], sep="\n")
