"""Taking a model away: to ONNX Runtime, OpenVINO, ncnn or torch.export, each file run and compared before it counts."""

from .checked import INT8_TOLERANCE, ExportSpec, export_model, write_exports
from .exporter import Exporter
from .int8.float_layers import costliest_layers, harmful_layers, ranking_effort
from .opening import open_export
from .predict_script import write_predict_script
from .runtimes import (
    FILES, RUNTIMES, FileModel, any_int8, as_traced, channel_block, has_vnni, require,
)
