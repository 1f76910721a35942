"""Adding channels of zeros, up to the widths that ONNX Runtime's fast int8 kernels take."""

import numpy as np
from onnx import NodeProto

from .graph import CLAMPS, HARD_GATES, Graph, operands

DEPTHWISE_MULTIPLE, OUTPUT_MULTIPLE, INPUT_MULTIPLE = 16, 8, 4
CHANNELWISE = (
    *CLAMPS, *HARD_GATES, "Add", "Mul", "LeakyRelu", "Sigmoid", "MaxPool", "AveragePool", "GlobalAveragePool",
)  # fmt: skip


def _kind(graph: Graph, node: NodeProto | None) -> str:
    """`dense` and `depthwise` convolutions, `channelwise` nodes, and any `other`."""
    if node and node.op_type == "Conv" and node.output[0] in graph.layers:
        groups, outputs, inputs, _ = graph.weight(node).shape
        return "dense" if groups == 1 else "depthwise" if outputs == inputs == 1 else "other"
    if node and node.op_type in CHANNELWISE:
        scalars = all(graph.constants[name].size == 1 for name in operands(node) if name in graph.constants)
        return "channelwise" if scalars else "other"
    return "other"


def _tied(graph: Graph, first: str) -> list[str] | None:
    """The values that have the same channels as the first, or None if a node needs their number to stay."""
    values = [first]
    for name in values:
        for node in (graph.maker.get(name), *graph.readers[name]):
            if node is None or (kind := _kind(graph, node)) == "other" or name in graph.outputs:
                return None
            if kind != "dense":
                values += {*operands(node), node.output[0]} - graph.constants.keys() - {*values}
    return values


def with_zeros(values: np.ndarray, axis: int, extra: int) -> np.ndarray:
    """Return the array with so many more entries along an axis."""
    return np.pad(values, [(0, extra * (place == axis)) for place in range(values.ndim)])


def _widen(graph: Graph, layer: NodeProto, place: int, axis: int, extra: int) -> None:
    graph.set_constant(layer, place, with_zeros(graph.constants[layer.input[place]], axis, extra))


def _pad_tied(graph: Graph, values: list[str]) -> None:
    makers = [graph.maker[name] for name in values if name in graph.layers]
    depthwise = [layer for layer in makers if _kind(graph, layer) == "depthwise"]
    readers = [layer for name in values for layer in graph.readers[name] if _kind(graph, layer) == "dense"]
    widths = {len(graph.constants[layer.input[1]]) for layer in makers}
    extra = -min(widths) % (DEPTHWISE_MULTIPLE if depthwise else OUTPUT_MULTIPLE)
    if not extra or len(widths) > 1:  # one of them is broadcast
        return
    for layer in makers:
        for place in range(1, len(layer.input)):
            _widen(graph, layer, place, 0, extra)
    for layer in readers:
        _widen(graph, layer, 1, 1, extra)
    for found in (found for layer in depthwise for found in layer.attribute if found.name == "group"):
        found.i += extra


def pad_channels(graph: Graph) -> None:
    """Pad the graph's convolutions in place. Nothing reads the new channels, so it computes what it did before."""
    done: set[str] = set()
    for name, layer in graph.layers.items():
        if layer.op_type == "Conv" and name not in done and (values := _tied(graph, name)):
            _pad_tied(graph, values)
            done |= {*values}
    graph.index()


def missing_inputs(graph: Graph, layer: NodeProto) -> int:
    """Return how many channels of zeros a layer's input still needs, as a picture's 1 or 3 do."""
    return -graph.weight(layer).shape[2] % INPUT_MULTIPLE if _kind(graph, layer) == "dense" else 0
