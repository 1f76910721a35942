"""A VGG-11 shrunk to a quarter of its parameters by learned gates: python benchmarks/distill_vgg.py FOLDER

Teacher and student see the same Fashion-MNIST images. FOLDER keeps the runs, which resume.
"""

import argparse
from pathlib import Path

from common import run_script

STEPS = ("--batch-size", 64, "--no-test-curve")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=8000)
    parser.add_argument("--teacher-epochs", type=int, default=6)
    args = parser.parse_args()
    folder = args.folder.resolve()
    data = ("--dataset", "fashion-mnist", "--limit-train", args.images, "--val-fraction", 0.02, "--shift", 1)
    flags = ("--model", "vgg11", "--epochs", args.teacher_epochs, "--lr", 0.03, "--nesterov", "--warmup-epochs", 1)
    teacher = run_script("train_cifar.py", *data, *STEPS, *flags, keep=folder / "teacher")
    print(f"teacher: {teacher['top1']:.2f}, {teacher['params']:,} parameters", flush=True)
    options = ("--config", "distill-short", "--init", folder / "teacher")
    student = run_script("prune.py distill", *data, *STEPS, *options, keep=folder / "student")
    print(
        f"student: {student['top1']:.2f}, {student['params'] / teacher['params']:.1%} of the parameters and "
        f"{student['macs'] / teacher['macs']:.1%} of the MACs, after {student['epoch']} epochs"
    )


if __name__ == "__main__":
    main()
