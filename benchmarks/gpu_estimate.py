"""What would limit the ImageNet recipes on A100 GPUs, estimated with none: python benchmarks/gpu_estimate.py

It counts what each recipe's own steps do in bfloat16, on the CPU, and measures what a picture costs a loader.
"""

import contextlib
import io
import runpy
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from common import ROOT, benchmark
from linked_folders import linked_folder, noisy_jpegs
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from lib.data import DataSpec, load_data
from lib.data.augment import HARD_MIN_AREA
from lib.data.splits import ViewSampling
from lib.training import Stepper
from lib.utils import tensors_in

FLOPS, MEMORY_BYTES, NVLINK_BYTES = 312e12, 2039e9, 300e9  # a second: the published peaks of an A100 80GB SXM
NETWORK_BYTES, LAUNCH_SECONDS = 25e9, 10e-6  # assumed: 200 Gbit/s between nodes, and the host's time for an operation
STEPS = 8
# The script, the flags that give a usual step, and whether each rank trains alone. Most of the supernet's epochs draw
# from its whole space.
RECIPES = {
    "imagenet-resnet50": ("train_cifar.py", (), False),
    "supernet-resnet50": ("train_supernet.py", ("--strategy", "uniform"), False),
    "transfer-resnet50": ("search_ga.py", (), True),
}


class Traffic(TorchDispatchMode):
    """Counts the operations that are no views, and the bytes that each reads and writes."""

    def __init__(self) -> None:
        super().__init__()
        self.operations = self.bytes = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view and "empty" not in operation.name():
            self.operations += 1
            self.bytes += sum(tensor.nbytes for tensor in tensors_in((args, result)))
        return result


class CountedEnough(Exception):
    """Ends a run."""


def count_step(recipe: str, pictures: Path, batch_size: int) -> np.ndarray:
    """Return the mean FLOPs, bytes, operations and bytes of gradients of a step, after the first."""
    script, flags, _ = RECIPES[recipe]
    module, step, counts = runpy.run_path(str(ROOT / script)), Stepper.__call__, []

    def counted(stepper: Stepper, *args: Any) -> Any:
        with FlopCounterMode(display=False) as flops, Traffic() as traffic:
            metrics = step(stepper, *args)
        gradients = sum(parameter.nbytes for parameter in stepper.parameters)
        counts.append((flops.get_total_flops(), traffic.bytes, traffic.operations, gradients))
        if len(counts) > STEPS:
            raise CountedEnough
        return metrics

    words = ("--config", recipe, *flags, "--dataset", pictures, "--batch-size", batch_size, "--precision", "bf16")
    words += ("--lr", 1e-4, "--device", "cpu", "--workers", 0, "--out", pictures.with_name(f"{recipe}-{batch_size}"))
    quiet = contextlib.redirect_stdout(io.StringIO())
    with mock.patch.object(Stepper, "__call__", counted), contextlib.suppress(CountedEnough), quiet:
        argv = [*map(str, words)]
        parser, main = module["load"](argv) if "load" in module else (module["flags"](), module["main"])
        main(parser.read(argv))
    return np.mean(counts[1:], 0)


def loading_seconds(pictures: Path, size: int, min_area: float) -> float:
    split = load_data(DataSpec(str(pictures), image_size=size, workers=0), torch.device("cpu")).train
    began = time.process_time()
    for _ in split.read(torch.arange(len(split)).split(32), ViewSampling(0, min_area)):
        pass
    return (time.process_time() - began) / len(split)


@benchmark
def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        pictures = linked_folder(Path(folder, "pictures"), noisy_jpegs(Path(folder, "jpegs")), 10, 64)
        for recipe, (script, _, is_alone) in RECIPES.items():
            args = runpy.run_path(str(ROOT / script))["flags"]().read(["--config", recipe])
            two, four = (count_step(recipe, pictures, batch_size) for batch_size in (2, 4))
            per_image = (four - two) / 2
            fixed = two - 2 * per_image
            loading = loading_seconds(pictures, args.image_size, HARD_MIN_AREA if args.augment == "hard" else 0.08)
            print(
                f"{recipe}: {per_image[0] / 1e9:.1f} GFLOP, {per_image[1] / 1e6:.0f} MB and {1e3 * loading:.1f} ms of "
                f"loading a picture; {two[2]:.0f} operations, {fixed[1] / 1e6:.0f} MB more, and {two[3] / 1e6:.0f} MB "
                "of gradients a step"
            )
            shared = args.batch_size
            for gpus, each in [(1, shared)] if is_alone else [(4, shared // 4), (64, shared // 64), (64, shared // 4)]:
                flops, traffic, operations, gradients = fixed + each * per_image
                seconds = {
                    "arithmetic": flops / FLOPS,
                    "memory": traffic / MEMORY_BYTES,
                    "launches": operations * LAUNCH_SECONDS,
                    "all-reduce": 2 * (gpus - 1) / gpus * gradients / (NVLINK_BYTES if gpus <= 8 else NETWORK_BYTES),
                }
                speed = each / max(seconds.values())
                times = ", ".join(f"{name} {1e3 * value:.1f}" for name, value in seconds.items())
                print(f"  {gpus} x {each}: {times} ms; {gpus * speed:.0f} images/s, {speed * loading:.1f} cores a GPU")
