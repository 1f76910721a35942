"""Is ResNet-50 faster at half its MACs? python benchmarks/channel_speed.py PICTURES FOLDER

The pretrained network is cut by `--importance l2`, with no repair, which changes no shape. FOLDER keeps the run.
"""

import argparse
import statistics
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from common import run_script

from lib import distributed
from lib.checkpoint import load_model
from lib.models import build, place
from lib.profiling import time_in_turns


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", type=Path)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    flags = (
        "--init",
        "hf:timm/resnet50.a1_in1k",
        "--dataset",
        args.pictures.resolve(),
        "--limit-eval",
        8,
        "--epochs",
        0,
    )
    cut = ("--max-macs", "50%", "--importance", "l2", "--repair", "none", "--calibration-images", 8)
    result, device = run_script("prune.py channels", *flags, *cut, keep=args.folder), distributed.start()
    packed = place(load_model(args.folder), device)
    whole = place(build(replace(packed.card, edits={})), device).eval()
    print(f"{result['macs'] / result['start_macs']:.1%} of the MACs, {result['params']:,} parameters")
    for batch_size in (1, 8):
        images = torch.rand_like(packed.example(batch_size))
        before, after = time_in_turns([partial(whole, images), partial(packed, images)], device, seconds=15)
        low, middle, high = statistics.quantiles(a / b for a, b in zip(before, after, strict=True))
        times = f"{statistics.median(after):.0f} ms against {statistics.median(before):.0f}"
        print(f"batch {batch_size}: {middle:.2f}x as fast (quartiles {low:.2f} to {high:.2f}); {times}")


if __name__ == "__main__":
    main()
