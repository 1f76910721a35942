"""What the peers make of a model, and timing files with no code of netcarve's between the clock and the runtime."""

import copy
import logging
import os
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import common  # noqa: F401
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from lib.data import Data
from lib.export.runtimes import openvino_core
from lib.models import Model
from lib.profiling import count, time_in_turns

os.environ["NNCF_CI"] = "1"  # or NNCF reports its use to its makers


def quantise_by_nncf(floats: Path, calibration: Sequence[Tensor], is_transformer: bool = False) -> Path:
    """Quantise an OpenVINO file with NNCF's defaults, and return the new file, which lies beside it."""
    import nncf
    import openvino

    nncf.set_log_level(logging.ERROR)
    images = [image[None].contiguous().numpy() for batch in calibration for image in batch]
    kind = nncf.ModelType.TRANSFORMER if is_transformer else None
    graph = openvino_core().read_model(floats)
    quantised = nncf.quantize(graph, nncf.Dataset(images), subset_size=len(images), model_type=kind)
    openvino.save_model(quantised, path := floats.with_name("nncf.xml"), compress_to_fp16=False)
    return path


def _runner(path: Path) -> Callable[[Any], Any]:
    import onnxruntime

    if path.suffix == ".onnx":
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        return partial(onnxruntime.InferenceSession(path, options).run, None)
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    return openvino_core().compile_model(path, "CPU", settings).create_infer_request().infer


def time_files(paths: Sequence[Path], sizes: Sequence[int], seconds: float = 3) -> list[float]:
    """Return the median milliseconds of ONNX and OpenVINO files for one picture, on one thread, timed in turns."""
    feeds = [{"images": torch.rand(1, 3, size, size).numpy()} for size in sizes]
    works = [partial(_runner(path), feed) for path, feed in zip(paths, feeds, strict=True)]
    return [*map(statistics.median, time_in_turns(works, torch.device("cpu"), seconds * len(works), bursts=True))]


def prune_by_torch_pruning(model: Model, data: Data, macs: float, epochs: int = 6) -> Model:
    """Return a copy with at most so many MACs, pruned by Torch-Pruning's group magnitude, and fine-tuned."""
    import torch_pruning

    model = copy.deepcopy(model).requires_grad_(True)
    heads = [model.net.get_submodule(name) for name in model.heads]  # type: ignore[union-attr]
    importance = torch_pruning.importance.GroupMagnitudeImportance(p=2)
    settings = {"pruning_ratio": 0.9, "iterative_steps": 45, "round_to": 8, "ignored_layers": heads}
    pruner = torch_pruning.pruner.BasePruner(model.net, model.example(), importance, **settings)
    while count(model, model.example())["macs"] > macs and pruner.current_step < settings["iterative_steps"]:
        pruner.step()

    torch.manual_seed(0)
    images, labels = (torch.cat(parts) for parts in zip(*data.train.batches(64), strict=True))
    loader = DataLoader(TensorDataset(images, labels), 16, shuffle=True, drop_last=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(loader))
    for batch, wanted in (pair for _ in range(epochs) for pair in loader):
        optimizer.zero_grad()
        F.cross_entropy(model.train()(batch.flip(3) if torch.rand(()) < 0.5 else batch), wanted).backward()
        optimizer.step()
        schedule.step()
    return model.eval()
