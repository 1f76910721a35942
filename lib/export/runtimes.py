"""The table of runtimes, and exported files as models, so that the same code scores and times them on the CPU."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..data import grey
from ..models import Card, Model
from ..utils import UserError, batch_length, map_tensors, rebatch, tensors_in
from .graphs import takes_any_batch


@dataclass(frozen=True)
class Runtime:
    """A way to run a model: a library, in floats or in int8."""

    library: str
    file: str | None  # of its export
    floats: str | None = None  # if it is int8: the runtime of the same library in floats
    marker: str = "o"  # in plots

    def describe(self) -> str:
        """Write it as people call it."""
        names = {"torch": "PyTorch", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
        return names.get(self.library, self.library) + ", int8" * bool(self.floats)


RUNTIMES = {
    "pytorch": Runtime("torch", None),
    "onnx": Runtime("onnxruntime", "model.onnx", marker="s"),
    "int8": Runtime("onnxruntime", "model.int8.onnx", floats="onnx", marker="^"),
    "openvino": Runtime("openvino", "model.xml", marker="P"),
    "openvino-int8": Runtime("openvino", "model.int8.xml", floats="openvino", marker="v"),
    "ncnn": Runtime("ncnn", "model.ncnn.param", marker="X"),
    "pt2": Runtime("torch.export", "model.pt2", marker="D"),
}
FILES = {name: runtime.file for name, runtime in RUNTIMES.items() if runtime.file}


def any_int8(runtimes: Collection[str]) -> bool:
    """Return whether one of these runtimes is int8."""
    return any(RUNTIMES[name].floats for name in runtimes)


def require(runtimes: Collection[str]) -> None:
    """Raise a UserError if one of these runtimes is not installed."""
    if any(RUNTIMES[name].library == "openvino" for name in runtimes):
        import_openvino()
    if "ncnn" in runtimes and not (find_spec("ncnn") and find_spec("pnnx")):
        raise UserError("this runtime needs the extra `ncnn`; run: pip install ncnn pnnx")


def import_openvino() -> Any:
    """Return the `openvino` package."""
    try:
        import openvino
    except ImportError:
        raise UserError("this runtime needs the extra `openvino`; run: pip install -U openvino") from None
    return openvino


@cache
def openvino_core() -> Any:
    """Return the process's one `Core`.

    Each that runs a model installs a signal stack. Freed out of order, they leave one behind that is unmapped, and the
    next signal crashes Python.
    """
    core = import_openvino().Core()
    core.set_property({"ENABLE_MMAP": False})  # so that a file may be moved
    return core


def as_traced(images: Any, card: Card) -> Any:
    """Move a batch to the CPU. Images get the number of channels that a graph was traced with."""
    if card.classes and images.shape[1] != card.channels:
        images = grey(images) if card.channels == 1 else images.expand(-1, card.channels, -1, -1)
    return map_tensors(lambda tensor: tensor.cpu().contiguous(), images)


def channel_block() -> int:
    """Return how many channels the runtimes' convolutions take at once on this processor. Fewer are no faster."""
    return 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8


def has_vnni() -> bool:
    """Return whether the processor has AVX-512 VNNI, x86's instructions for int8."""
    return torch.cpu._is_vnni_supported()


def onnx_feed(inputs: Sequence[Any], batch: Any, card: Card) -> dict[str, Any]:
    """Return a batch as the arrays of a graph's named inputs."""
    return {value.name: x.numpy() for value, x in zip(inputs, tensors_in(as_traced(batch, card)), strict=True)}


def as_outputs(arrays: Sequence[object], batch: object) -> Any:
    """Return a runtime's arrays as a tensor, or several, on the batch's device."""
    tensors = tuple(torch.from_numpy(array).to(tensors_in(batch)[0].device) for array in arrays)
    return tensors[0] if len(tensors) == 1 else tensors


class FileModel(Model):
    """A file in its runtime. One that `takes_one` example at a time is run for each."""

    takes_one = False

    def run(self, batch: Any) -> Any:
        """Return the outputs for a batch that the file can take."""
        raise NotImplementedError

    def forward(self, images: Tensor) -> Any:
        if not self.takes_one or batch_length(images) == 1:
            return self.run(images)
        columns = zip(*(tensors_in(self.run(example)) for example in rebatch([images], 1)), strict=True)
        outputs = tuple(torch.cat(torch.atleast_1d(column)) for column in columns)
        return outputs[0] if len(outputs) == 1 else outputs


class OnnxModel(FileModel):
    """An ONNX file in ONNX Runtime, with as many threads as PyTorch has at the time of a call."""

    def __init__(self, file: str | Path | bytes, card: Card) -> None:
        super().__init__(nn.Identity(), card)
        self.content = file if isinstance(file, bytes) else Path(file).read_bytes()
        self._open()
        self.takes_one = self.session.get_inputs()[0].shape[:1] == [1]

    def _open(self) -> None:
        import onnxruntime

        self.threads = torch.get_num_threads()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self.threads, 3
        options.add_session_config_entry("session.force_spinning_stop", "1")  # or its idle threads slow the next model
        self.session = onnxruntime.InferenceSession(self.content, options, providers=["CPUExecutionProvider"])

    def run(self, images: Tensor) -> Any:
        if self.threads != torch.get_num_threads():
            self._open()
        outputs = self.session.run(None, onnx_feed(self.session.get_inputs(), images, self.card))
        return as_outputs(outputs, images)


class OpenVinoModel(FileModel):
    """An .xml file and the .bin beside it in OpenVINO, with as many threads as PyTorch has at the time of a call."""

    def __init__(self, file: str | Path, card: Card) -> None:
        super().__init__(nn.Identity(), card)
        self.graph = openvino_core().read_model(file)
        self._compile()
        self.takes_one = self.graph.inputs[0].partial_shape[0].is_static

    def _compile(self) -> None:
        self.threads = torch.get_num_threads()
        # Left to itself, it computes in bfloat16 where the processor has that.
        options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": self.threads}
        self.request = openvino_core().compile_model(self.graph, "CPU", options).create_infer_request()

    def run(self, images: Tensor) -> Any:
        if self.threads != torch.get_num_threads():
            self._compile()
        inputs = [tensor.numpy() for tensor in tensors_in(as_traced(images, self.card))]
        return as_outputs(self.request.infer(inputs, share_inputs=True).to_tuple(), images)


class ProgramModel(FileModel):
    """A torch.export program. Such a file can hold code, so open only your own."""

    def __init__(self, file: Any, card: Card) -> None:
        super().__init__(nn.Identity(), card)
        program = torch.export.load(file)
        self.call = program.module().__call__  # not a child: it refuses `eval()`
        self.takes_one = not takes_any_batch(program)

    def run(self, images: Tensor) -> Any:
        device = tensors_in(images)[0].device
        return map_tensors(lambda output: output.to(device), self.call(as_traced(images, self.card)))
