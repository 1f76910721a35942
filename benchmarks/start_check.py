"""Does the check of a foreign start pass published models, and how long does it take? python benchmarks/start_check.py

The Hub's models are tried on `imagenet-small`, as their library describes them. ResNet-18 is also tried as a bare file,
for which the other inputs are tried too.
"""

import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from common import DATA_DIR, MEAN, RESNET20, STD, benchmark
from same_as_library import MODELS

from lib.data import DataSpec
from lib.models import read_weights, to_device
from lib.tasks import ClassifierTask, PictureSpec, StartSpec, read_start
from lib.utils import UserError


def check(name: str, start: StartSpec, dataset: str, **settings: Any) -> None:
    spec = PictureSpec(DataSpec(dataset, data_dir=DATA_DIR), **settings)
    task = ClassifierTask(spec, read_start(start), torch.device("cpu"))
    model, began = to_device(task.new_model(), task.device), time.perf_counter()
    verdict = "has a new head, so there is nothing to check" if model.card.untrained_head else "passes"
    try:
        task.check_start(model, needs_accuracy=True)
    except UserError as error:
        verdict = f"IS REFUSED: {error}"
    print(f"{name} {verdict}, in {time.perf_counter() - began:.1f} s")


@benchmark
def main() -> None:
    imagenet = str(Path(DATA_DIR, "imagenet-small").absolute())
    with tempfile.TemporaryDirectory() as folder:
        torch.save(read_weights(f"hf:{MODELS[0]}").tensors, bare := Path(folder, "resnet18.pth"))
        check("a bare ResNet-18", StartSpec("resnet18", str(bare)), imagenet)
    for model, file in (("resnet20", RESNET20), ("resnet56", RESNET20.with_name("resnet56-4bfd9763.th"))):
        check(model, StartSpec(model, str(file)), "cifar10", mean=MEAN, std=STD)
    for name in MODELS:
        check(name, StartSpec(init=f"hf:{name}"), imagenet)
