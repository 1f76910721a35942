"""What the peers make of a model, and timing files with no code of netcarve's between the clock and the runtime."""

import logging
import os
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import common  # noqa: F401
import torch
from torch import Tensor

from lib.export.runtimes import openvino_core
from lib.profiling import time_in_turns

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


def open_file(path: Path) -> Callable[[Any], Any]:
    """Return the function that runs an ONNX or OpenVINO file on one thread."""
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
    works = [partial(open_file(path), feed) for path, feed in zip(paths, feeds, strict=True)]
    return [*map(statistics.median, time_in_turns(works, torch.device("cpu"), seconds * len(works), bursts=True))]
