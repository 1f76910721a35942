"""LeNet-5 on MNIST through two progressive rounds of ADMM: python benchmarks/admm_lenet5.py FOLDER

FOLDER keeps the runs, so that the benchmark can be stopped and started again.
"""

import argparse
import csv
from pathlib import Path

from common import run_script

SPARSITIES = (0.93, 0.9805)
DATA = ("--dataset", "mnist", "--val-fraction", 0.1, "--shift", 2, "--no-test-curve")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dense-epochs", type=int, default=8)
    args = parser.parse_args()
    start = args.folder.resolve() / "dense"
    flags = ("--model", "lenet5", "--epochs", args.dense_epochs, "--lr", 0.05, "--nesterov", "--warmup-epochs", 0.5)
    print(f"dense: {run_script('train_cifar.py', *DATA, *flags, keep=start)['top1']:.2f}", flush=True)
    for sparsity in SPARSITIES:
        folder = start.with_name(f"sparsity-{sparsity}")
        options = ("--config", "admm-lenet5-short", "--init", start, "--sparsity", sparsity)
        result, start = run_script("prune.py admm", *DATA, *options, keep=folder), folder
        rows = csv.DictReader((folder / "admm" / "metrics.csv").read_text().splitlines())
        print(
            f"{1 / (1 - result['sparsity']):.1f}x: {result['projected_top1']:.2f} projected, {result['top1']:.2f} "
            f"retrained; |W - Z| / |W| by epoch: {' '.join(format(float(r['admm_residual']), '.3f') for r in rows)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
