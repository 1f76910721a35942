"""Sparse training of LeNet-300-100 on MNIST, beside the published figures: python benchmarks/sparse_mnist.py FOLDER

FOLDER keeps the runs, so that the benchmark can be stopped and started again.
"""

import argparse
from pathlib import Path

from common import run_script

# At 90% sparsity after 100 epochs, from the result files of Dettmers and Zettlemoyer's repository.
PUBLISHED = {"dense": 98.69, "momentum": 98.67, "dsr": 98.44, "set": 98.39, "rigl": None, "deepr": 98.19}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    for name, published in PUBLISHED.items():
        method = ("--method", "static", "--sparsity", 0) if name == "dense" else ("--method", name)
        flags = ("--config", "sparse-mnist-short", "--repeats", args.seeds, *method)
        result = run_script("prune.py sparse", *flags, keep=args.folder / name)
        print(
            f"{name}: {result['top1']:.2f} +- {result.get('top1_std', 0):.2f} over {args.seeds} seeds, at sparsity "
            f"{result['mask_sparsity']:.4f}; published: {published or 'none'}",
            flush=True,
        )


if __name__ == "__main__":
    main()
