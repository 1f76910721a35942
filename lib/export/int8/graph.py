"""An ONNX graph that is easy to edit, and which of its nodes can run in integers."""

import copy
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

PRODUCTS = ("Gemm", "MatMul")  # in integers, these still return floats
CLAMPS = ("Relu", "Clip")
MOVES = ("MaxPool", "Pad", "Slice", "Resize", "Reshape", "Transpose")  # their first input's values, and no others
# Whatever runs between two layers should be in integers too, or each would convert its input and its output.
BETWEEN = (*CLAMPS, *MOVES, "Add", "Mul", "Concat", "LeakyRelu", "Sigmoid", "AveragePool", "GlobalAveragePool")
HARD_GATES = ("HardSigmoid", "HardSwish")


def attribute(node: NodeProto, name: str, default: object) -> Any:
    """Return the value of a node's attribute."""
    return next((helper.get_attribute_value(found) for found in node.attribute if found.name == name), default)


def operands(node: NodeProto) -> Sequence[str]:
    """Return the inputs that a node computes on, without its weights, shapes and bounds."""
    return node.input if node.op_type in ("Add", "Mul", "Concat") else node.input[:1]


def read_in_branches(graph: Any) -> set[str]:
    """Return the names of all values that the graphs inside a graph's If and Loop nodes use."""
    names = set()
    for branch in (attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
        names |= {name for node in branch.node for name in node.input} | {value.name for value in branch.output}
        names |= read_in_branches(branch)
    return names


class Graph:
    """The nodes of an ONNX file in the order that they run, and its constants as arrays."""

    def __init__(self, content: bytes) -> None:
        self.shell = onnx.load_from_string(content)  # all but the nodes and the constants
        graph = self.shell.graph
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        graph.ClearField("initializer")
        self.outputs = {value.name for value in graph.output} | read_in_branches(graph)  # which keep their names
        inferred = onnx.shape_inference.infer_shapes(self.to_proto(graph.node, self.constants)).graph
        self.ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in inferred.value_info}
        self.nodes = [self._pooling(node) or copy.deepcopy(node) for node in graph.node]
        self.layers = {node.output[0]: node for node in self.nodes if self._is_layer(node)}  # by their outputs
        graph.ClearField("node")
        self.shell = copy.deepcopy(self.shell)  # protobuf would keep the memory of the cleared fields
        self.index()
        for layer in self.layers.values():
            adder = self.only_reader(layer.output[0])
            if adder and (name := self.added_bias(layer)):
                self.set_constant(adder, [*adder.input].index(name), self.constants[name])

    def _pooling(self, node: NodeProto) -> NodeProto | None:
        """ONNX Runtime has an integer kernel for a mean over the pixels only under this other name."""
        axes = self.constants.get(node.input[-1]) if node.op_type == "ReduceMean" else None
        if axes is None or self.ranks.get(node.input[0]) != 4 or {*axes % 4} != {2, 3}:
            return None
        keeps_axes = attribute(node, "keepdims", 1)
        return helper.make_node("GlobalAveragePool", node.input[:1], node.output) if keeps_axes else None

    def _is_layer(self, node: NodeProto) -> bool:
        if node.op_type not in ("Conv", *PRODUCTS) or not all(name in self.constants for name in node.input[1:]):
            return False
        weight = self.constants[node.input[1]]
        is_plain = node.op_type != "Gemm" or (not attribute(node, "transA", 0) and attribute(node, "alpha", 1) == 1)
        return is_plain and weight.dtype == np.float32 and (node.op_type == "Conv" or weight.ndim == 2)

    def index(self) -> None:
        """Note each value's `maker` and `readers`, and which come `before_layers`. Call it after a change of nodes."""
        self.maker = {name: node for node in self.nodes for name in node.output}
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in node.input if node.op_type != "Shape" else ():
                self.readers[name].append(node)
        self.before_layers: set[str] = set()
        for node in reversed(self.nodes):
            if node.output[0] in self.layers or node.output[0] in self.before_layers:
                self.before_layers |= {*node.input}

    def only_reader(self, name: str) -> NodeProto | None:
        """Return the node that reads a value, if nothing else does."""
        return self.readers[name][0] if len(self.readers[name]) == 1 and name not in self.outputs else None

    def added_bias(self, layer: NodeProto) -> str | None:
        """Return the constant that the next node adds to a MatMul's outputs, which have no bias of their own."""
        adder = self.only_reader(layer.output[0]) if layer.op_type == "MatMul" else None
        added = (name for name in adder.input if name in self.constants) if adder and adder.op_type == "Add" else ()
        return next((n for n in added if self.constants[n].shape == self.constants[layer.input[1]].shape[1:]), None)

    def set_constant(self, node: NodeProto, place: int, values: np.ndarray) -> None:
        """Give a node a constant input of its own. The exporter lets nodes share equal ones."""
        node.input[place] = f"{node.output[0]}/{place}"
        self.constants[node.input[place]] = values.astype(np.float32)

    def weight(self, layer: NodeProto) -> np.ndarray:
        """Return a layer's weight as [group, output, input, kernel position]."""
        weight = self.constants[layer.input[1]]
        weight, groups = weight.T if output_axis(layer) else weight, attribute(layer, "group", 1)
        return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)

    def as_stored(self, layer: NodeProto, weight: np.ndarray) -> np.ndarray:
        """Undo the arrangement of `weight`."""
        shape = self.constants[layer.input[1]].shape
        return weight.reshape(shape[::-1]).T if output_axis(layer) else weight.reshape(shape)

    def integer_nodes(self, layers: Collection[str]) -> list[NodeProto]:
        """Return these layers, and the nodes that lead from a convolution's output to one of them.

        So a transformer's stream, which has a few huge channels, is never rounded.
        """
        possible: set[str] = set()  # with all layers in integers
        reached: set[str] = set()
        for node in self.nodes:
            name, given = node.output[0], {*operands(node)} - self.constants.keys()
            is_finite = node.op_type != "Pad" or np.isfinite(self.constants.get(node.input[-1], 0)).all()
            is_between = node.op_type in (*BETWEEN, *HARD_GATES) and given and given <= possible and is_finite
            if is_between or (name in self.layers and node.op_type == "Conv"):
                possible.add(name)
                reached |= {name} if name in layers or (is_between and given & reached) else set()
        needed: set[str] = set()
        nodes = []
        for node in reversed(self.nodes):
            name = node.output[0]
            if name in layers or (name in reached and (name in needed or node.op_type in CLAMPS)):
                needed |= {*operands(node)}
                nodes.append(node)
        return nodes[::-1]

    def to_proto(self, nodes: Sequence[NodeProto], constants: dict[str, np.ndarray]) -> onnx.ModelProto:
        """Return a model of these nodes, with those of the constants that they read."""
        proto, read = copy.deepcopy(self.shell), {name for node in nodes for name in node.input} | self.outputs
        proto.graph.ClearField("node")
        proto.graph.node.extend(nodes)
        proto.graph.initializer.extend(
            numpy_helper.from_array(x, name) for name, x in constants.items() if name in read
        )
        return proto


def output_axis(layer: NodeProto) -> int:
    """Return the axis of a layer's stored weight that its outputs lie along."""
    return int(layer.op_type == "MatMul" or (layer.op_type == "Gemm" and not attribute(layer, "transB", 0)))
