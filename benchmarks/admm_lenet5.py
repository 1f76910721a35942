"""LeNet-5 on MNIST by ADMM, as in the code of Zhang et al. (2018): python benchmarks/admm_lenet5.py FOLDER

With --short it takes two short progressive rounds instead. FOLDER keeps the runs, which resume.
"""

from pathlib import Path

import pandas as pd
from common import benchmark, run_script

SPARSITIES = (0.93, 0.9805)
DATA = ("--dataset", "mnist", "--val-fraction", 0.1, "--shift", 2, "--no-test-curve")


def in_full(folder: Path) -> None:
    """The stages differ in dropout and weight decay, so each is a command of its own."""
    data = ("--dataset", "mnist", "--limit-train", 55000, "--augment", "none", "--mean", 0, "--std", 1)
    adam = ("--optimizer", "adam", "--lr", 1e-3, "--schedule", "constant", "--batch-size", 50, "--weight-decay", 5e-5)
    flags = ("--model", "lenet5", "--head-dropout", 0.5, "--epochs", 19, "--max-steps", 20000, "--no-test-curve")
    print(f"dense: {run_script('train_cifar.py', *data, *adam, *flags, keep=folder / 'dense')['top1']:.2f}")
    for stage, start, dropout, decay, steps in (("admm", "dense", 0, 5e-5, 150000), ("retrain", "admm", 0.5, 0, 20000)):
        stage_flags = ("--stage", stage, "--head-dropout", dropout, "--weight-decay", decay, "--max-steps", steps)
        result = run_script(
            "prune.py admm", "--config", "admm-lenet5", "--init", folder / start, *stage_flags, keep=folder / stage
        )
        residual = f"; |W - Z| / |W|: {result['admm_residual']:.3f}" if stage == "admm" else ""
        print(f"after the stage {stage}: {result['top1']:.2f}{residual}")
    print(f"{result['mask_params'] / result['mask_kept']:.1f}x fewer weights; {result['projected_top1']:.2f} projected")


def in_short_rounds(folder: Path) -> None:
    start = folder / "dense"
    flags = ("--model", "lenet5", "--epochs", 8, "--lr", 0.05, "--nesterov", "--warmup-epochs", 0.5)
    print(f"dense: {run_script('train_cifar.py', *DATA, *flags, keep=start)['top1']:.2f}")
    for sparsity in SPARSITIES:
        pruned = start.with_name(f"sparsity-{sparsity}")
        options = ("--config", "admm-lenet5-short", "--init", start, "--sparsity", sparsity)
        result, start = run_script("prune.py admm", *DATA, *options, keep=pruned), pruned
        residuals = pd.read_csv(pruned / "admm" / "metrics.csv")["admm_residual"].round(3).tolist()
        print(
            f"{1 / (1 - result['sparsity']):.1f}x: {result['projected_top1']:.2f} projected, {result['top1']:.2f} "
            f"retrained; |W - Z| / |W| by epoch: {residuals}"
        )


@benchmark
def main(folder: Path, short: bool = False) -> None:
    (in_short_rounds if short else in_full)(folder)
