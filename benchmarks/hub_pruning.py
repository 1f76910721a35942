"""A Hub model pruned with no labels: python benchmarks/hub_pruning.py hf:timm/resnet18.a1_in1k 70

These are the steps of `prune.py channels --epochs 0` on imagenet-small, with one ranking for all the budgets.
"""

import resource
import time
from pathlib import Path

from common import DATA_DIR, benchmark

from lib import distributed, models, pruning
from lib.classification import evaluate
from lib.data import DataSpec, load_data
from lib.profiling import Budget, Stopwatch, TimingSpec, cost_of
from lib.utils import silence


@benchmark
def main(source: str, percents: list[float], calibration_images: int = 256, limit_eval: int | None = None) -> None:
    device, weights = distributed.start(), models.read_weights(source)
    known = {key: weights.facts[key] for key in ("image_size", "crop_fraction", "interpolation", "squash", "classes")}
    data = load_data(DataSpec(str(Path(DATA_DIR, "imagenet-small")), limit_eval=limit_eval, **known), device)
    model = models.to_device(models.starting_model(models.ModelSpec(), data, weights), device).eval()

    with silence():
        began, examples = time.perf_counter(), pruning.Examples(data.calibration(calibration_images, 64))
        parts = pruning.Parts.find(model, pruning.PartSpec()).ranked(model, examples)
        ranking_seconds = time.perf_counter() - began
        for percent in percents:
            began, budget = time.perf_counter(), Budget(int(percent / 100 * cost_of(model).macs))
            pruned = parts.apply(parts.choose(budget), examples)
            seconds = f"{ranking_seconds:.0f} + {time.perf_counter() - began:.0f} s"
            speed, top1 = (
                1 / Stopwatch(model, TimingSpec(1, "pytorch")).share(pruned, 3),
                evaluate(pruned, data.test, 16).top1,
            )
            print(f"{percent:g}%: top-1 {top1:.2f}, {speed:.2f}x as fast at batch 1; ranking and refit {seconds}")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"unpruned: top-1 {evaluate(model, data.test, 16).top1:.2f} of {len(data.test)}; peak memory {peak:.1f} GB")
