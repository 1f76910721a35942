"""The README's table and picture: python benchmarks/headline.py FOLDER

It prunes the published ResNet-20, and times both networks and their exports in turns. FOLDER keeps the runs, and gets
headline.png.
"""

import argparse
from pathlib import Path

from common import PUBLISHED, run_script

from lib.log import amount
from lib.profiling.report import plot_comparison


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.resolve()
    run_script("prune.py channels", "--config", "resnet20-headline", *PUBLISHED, keep=folder / "pruned")
    both = (folder / "pruned", *PUBLISHED, "--names", "published", "pruned", "--export", "int8", "--seconds", 4)
    many = run_script("profile_model.py", *both, "--batch-size", 64)["models"]
    one = run_script("profile_model.py", *both, "--batch-size", 1, "--limit-eval", 10)["models"]
    plot_comparison(many, folder / "headline.png")

    baseline = [row["format"] for row in many].index("onnx")
    print("| ResNet-20 | format | top-1 | size | batch 1 | batch 64 |\n|---|---|---|---|---|---|")
    for at, row in enumerate(many):
        size = f"{amount(row['file_bytes'])}B ({row['file_bytes'] / many[baseline]['file_bytes']:.2f}×)"  # noqa: RUF001
        times = [(rows[at]["latency_ms"], rows[baseline]["latency_ms"]) for rows in (one, many)]
        speeds = " | ".join(f"{own:.3g} ms ({theirs / own:.2f}×)" for own, theirs in times)  # noqa: RUF001
        print(f"| {row['model']} | {row['format']} | {row['top1']:.2f} | {size} | {speeds} |")


if __name__ == "__main__":
    main()
