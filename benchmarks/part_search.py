"""What does a search within a budget gain, with no training? python benchmarks/part_search.py FOLDER MODEL PICTURES

It is at half the MACs, and reads no labels. The pictures are a folder for the model's own classes, such as
imagenet-small. FOLDER keeps the runs, which resume.
"""

import re
from pathlib import Path

import pandas as pd
from common import benchmark, run_script


@benchmark
def main(folder: Path, model: str, pictures: Path, max_macs: str = "50%", epochs: int = 0) -> None:
    run = folder / "-".join(re.findall(r"\w+", f"{model} {max_macs} {epochs}"))
    flags = ("--init", model, "--dataset", pictures, "--max-macs", max_macs, *("--epochs", epochs) * bool(epochs))
    found = run_script("search_ga.py", *flags, keep=run)
    print(pd.read_csv(run / "baselines.csv").to_string(index=False))
    print(f"the winner: divergence {found['val_divergence']:.4f}, {found['image_size']} pixels", end=", ")
    print(
        f"{found['macs'] / found['start_macs']:.1%} of the MACs, {found['speedup']:.2f}x as fast in {found['runtime']}"
    )
    print(f"top-1 {found['start_top1']:.1f} to {found['file_top1']:.1f}", end=": ")
    print(f"a drop of {found['drop']:.2f} ({found['drop_low']:.1f} to {found['drop_high']:.1f})")
    print(f"{found['wall_seconds'] / 60:.1f} minutes, {found['peak_mb'] / 1024:.1f} GB")
