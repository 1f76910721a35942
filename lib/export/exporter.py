"""One model in any runtime, from a single trace and a single calibration."""

import io
import tempfile
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch.export import ExportedProgram

from ..models import AnyModule, Cascade, Model
from ..utils import UserError, batch_length, log
from .graphs import metadata, quiet_exporter, to_onnx, to_onnx_by_torchscript, to_program
from .ncnn_files import NcnnModel, write_ncnn
from .runtimes import FILES, RUNTIMES, OnnxModel, OpenVinoModel, ProgramModel, import_openvino, openvino_core

if TYPE_CHECKING:
    from .int8.quantiser import Quantiser


@dataclass(frozen=True)
class Converted:
    """A model in a runtime, and its files, which are not on disk yet."""

    model: Model
    files: dict[str, bytes]


class Exporter:
    """Converts a model for the runtimes. Timing needs no `calibration`, since ranges do not change int8's speed."""

    def __init__(self, model: Model, calibration: Sequence[object] = (), weight_bits: int = 7) -> None:
        self.model, self.calibration, self.weight_bits = model, calibration, weight_bits

    @cached_property
    def program(self) -> ExportedProgram:
        """The trace."""
        return to_program(self.model)

    @cached_property
    def onnx(self) -> bytes:
        """The ONNX file in floats."""
        try:
            return to_onnx(self.model, self.program)
        except UserError:
            if isinstance(self.model, AnyModule) and self.model.selects:  # in others it would only fix an `if`
                with suppress(UserError):
                    return to_onnx_by_torchscript(self.model)
            raise

    @cached_property
    def quantiser(self) -> "Quantiser":
        """The calibrated graph."""
        from .int8.quantiser import Quantiser  # onnx takes a while to import

        floats, card, batches = self.onnx, self.model.card, self.calibration or [self.model.random_example(1)]
        if self.calibration:
            log(f"calibrating int8 on {sum(map(batch_length, batches))} images")
        with quiet_exporter(f"quantise {card.name}"):
            return Quantiser(floats, batches, card, self.weight_bits)

    def convert(self, kind: str, layers: Collection[str] | None = None, min_score: float | None = None) -> Converted:
        """Convert for a runtime. In int8, only these `layers` are in integers, if they are given.

        With `min_score`, a detector's graph ends in that threshold and NMS.
        """
        runtime, card = RUNTIMES[kind], self.model.card
        if runtime.floats and layers is None:
            layers = self.quantiser.layers
        with quiet_exporter(f"convert {card.name} for {kind}"):
            if runtime.library == "torch.export":
                torch.export.save(self.program, buffer := io.BytesIO(), extra_files=metadata(self.model))
                return Converted(ProgramModel(io.BytesIO(buffer.getvalue()), card), {FILES[kind]: buffer.getvalue()})
            if runtime.library == "ncnn":
                return self._for_ncnn(FILES[kind])
            content = self.onnx_for(kind, layers)
            if min_score is not None:
                from .nms import with_nms

                content = with_nms(content, min_score)
            return self.opened(kind, content)

    def onnx_for(self, kind: str, layers: Collection[str] | None = None) -> bytes:
        """Return the ONNX graph that a runtime reads: in floats, or with these `layers` in integers."""
        if layers is None:
            return self.onnx
        return self.quantiser.write(layers, fuses_activations=RUNTIMES[kind].library == "openvino")

    def integer_layers(self, kind: str, float_layers: Collection[str]) -> set[str] | None:
        """Return the `layers` of an int8 runtime in which all others are in floats. Another runtime has None."""
        return self.quantiser.layers.keys() - {*float_layers} if RUNTIMES[kind].floats else None

    def opened(self, kind: str, content: bytes) -> Converted:
        """Return an ONNX graph of this model in ONNX Runtime or in OpenVINO."""
        if RUNTIMES[kind].library == "onnxruntime":
            return Converted(OnnxModel(content, self.model.card), {FILES[kind]: content})
        return self._for_openvino(content, FILES[kind])

    def joined(self, kind: str, first: bytes, second: bytes, threshold: float) -> Converted:
        """Return this model, a Cascade, in a runtime, from the ONNX graphs of its two networks."""
        from .cascade import join_cascade  # onnx takes a while to import

        assert isinstance(self.model, Cascade)
        with quiet_exporter("join the two networks of a cascade"):
            return self.opened(kind, join_cascade(self.model, first, second, threshold))

    def _for_ncnn(self, name: str) -> Converted:
        with tempfile.TemporaryDirectory() as folder:
            write_ncnn(self.model, param := Path(folder, name))
            files = {file.name: file.read_bytes() for file in map(param.with_suffix, (".bin", ".json", ".param"))}
            return Converted(NcnnModel(param, self.model.card), files)

    def _for_openvino(self, onnx_content: bytes, name: str) -> Converted:
        openvino = import_openvino()
        graph = openvino_core().read_model(onnx_content)
        for key, value in metadata(self.model).items():
            graph.set_rt_info(value, ["netcarve", key])
        with tempfile.TemporaryDirectory() as folder:
            openvino.save_model(graph, path := Path(folder, name), compress_to_fp16=False)
            files = {file.name: file.read_bytes() for file in (path.with_suffix(".bin"), path)}
            return Converted(OpenVinoModel(path, self.model.card), files)
