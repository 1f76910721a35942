"""Do the defaults keep a trained network's accuracy on a few photos? python benchmarks/few_photos.py PHOTOS FOLDER

Each Hub model is fine-tuned with no flag but --epochs 3, beside its new head alone. The first is then halved by
`prune.py channels`, once for each seed.
"""

import statistics
from pathlib import Path

from common import benchmark, run_script

SOURCES = ("timm/resnet18.a1_in1k", "timm/mobilenetv3_large_100.ra_in1k", "timm/deit_small_patch16_224.fb_in1k")


def first_classes(photos: Path, count: int, folder: Path) -> Path:
    for split in ("train", "val"):
        (folder / split).mkdir(parents=True, exist_ok=True)
        for source in sorted((photos / split).iterdir())[:count]:
            if not (folder / split / source.name).exists():
                (folder / split / source.name).symlink_to(source)
    return folder


@benchmark
def main(photos: Path, folder: Path, classes: int = 20, models: int = 3, seeds: int = 5, image_size: int = 0) -> None:
    data = ("--dataset", first_classes(photos, classes, folder / "photos"), "--no-test-curve")
    size = ("--image-size", image_size) if image_size else ()
    for number, source in enumerate(SOURCES[:models]):
        flags = ("--init", f"hf:{source}", "--epochs", 3, *size)
        found = run_script("train_cifar.py", *data, *flags, keep=folder / f"tuned-{number}")
        print(f"{source}: a new head alone {found['start_top1']:.1f}, fine-tuned {found['top1']:.1f}")
    halving = ("--init", folder / "tuned-0", *data)
    runs = [run_script("prune.py channels", *halving, "--seed", n, keep=folder / f"halved-{n}") for n in range(seeds)]
    for key in ("pruned_top1", "top1") if runs else ():
        scores = [run[key] for run in runs]
        print(f"halved, {key}: {statistics.fmean(scores):.2f}, the mean of", *(f"{score:.1f}" for score in scores))
