"""Published networks pruned to a budget, and timed afresh in int8: python benchmarks/int8_budgets.py FOLDER

ResNet-56 is fine-tuned for two epochs, and the detector is not. FOLDER keeps the runs.
"""

from pathlib import Path

from common import RESNET56, RETINAFACE, benchmark, run_script
from detector import DATA as FACES
from peers import time_files

DETECTOR = (640, "openvino-int8", ("--init", RETINAFACE, *FACES))
# Each network's size in pixels, its runtime, its flags, and those of its pruning.
PARTS = {
    "resnet56": (32, "int8", RESNET56, ("--max-latency-ms", "60%", "--epochs", 2, "--no-test-curve")),
    "detector": (*DETECTOR, ("--max-latency-ms", "85%", "--epochs", 0, "--image-size", 640)),
    "detector-by-macs": (*DETECTOR, ("--config", "retinaface-channels", "--max-macs", "80%")),
}


@benchmark
def main(folder: Path, part: str = "") -> None:
    for name in [part] if part else PARTS:
        size, runtime, flags, pruning = PARTS[name]
        run_script("prune.py channels", *flags, *pruning, "--latency-runtime", runtime, keep=folder / name)
        exports = ("--export", "int8", runtime, "--names", "whole", "pruned", "--image-size", size, "--seconds", 0.1)
        found = run_script("profile_model.py", folder / name, *flags, *exports, keep=folder / f"{name}-files")
        rows = [row for row in found["models"] if "file" in row]
        times = time_files([Path(row["file"]) for row in rows], [size] * len(rows))
        start = times[[row["format"] for row in rows].index(runtime)]
        print(f"{name}, by {' '.join(map(str, pruning))}, in {runtime}; {'with' if found['vnni'] else 'no'} VNNI")
        for row, ms in zip(rows, times, strict=True):
            scores = " / ".join(f"{row[key]:.2f}" for key in ("top1", "ap_easy", "ap_medium", "ap_hard") if key in row)
            print(f"{row['model']}, {row['format']}: {scores}; {ms:.3g} ms, {times[0] / ms:.2f}x, {ms / start:.1%}")
