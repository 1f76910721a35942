"""Model files timed in turns, at batch 1: python benchmarks/compare_latency.py FIRST SECOND ... --size 640"""

import argparse

import common  # noqa: F401
import torch

from lib import distributed
from lib.checkpoint import load_model
from lib.models import place
from lib.profiling import latencies_ms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--size", type=int, help="unset: the first model's")
    args, device = parser.parse_args(), distributed.start()
    models = [place(load_model(path), device) for path in args.models]
    times = latencies_ms(models, torch.rand_like(models[0].example(1, args.size)), seconds=10)
    for path, time in zip(args.models, times, strict=True):
        print(f"{path}: {time:.1f} ms, {times[0] / time:.2f}x as fast as the first")


if __name__ == "__main__":
    main()
