"""Taking a model away: to ONNX Runtime, OpenVINO or torch.export, each file run and compared before it counts."""

from .checked import Export, ExportSpec, export_model, write_exports
from .exporter import Exporter
from .graphs import to_onnx, to_program
from .runtimes import (
    FILES, RUNTIMES, OnnxModel, OpenVinoModel, ProgramModel, any_int8, as_traced, channel_block, has_vnni, require,
)
