"""Rounding a float graph. Its nodes stay, with QuantizeLinear and DequantizeLinear around them, and a runtime fuses
each such group into an integer kernel. Which groups it can fuse decides where they go."""

import copy
from collections.abc import Collection, Sequence

import numpy as np
from onnx import NodeProto, helper

from ...models import Card
from .graph import CLAMPS, HARD_GATES, MOVES, PRODUCTS, Graph, attribute, operands, output_axis
from .padding import missing_inputs, pad_channels, with_zeros
from .ranges import calibrate
from .smoothing import absorb_normalisation, smooth
from .writer import Writer, shorten_names

ACTIVATIONS = (*CLAMPS, *HARD_GATES, "LeakyRelu", "Sigmoid")
SWISH = ("Sigmoid", "Mul")
# By the nodes that read a value: the interval outside which they no longer tell its values apart.
MATTERS = {("HardSwish",): (-3, np.inf), SWISH: (-8, np.inf), ("Sigmoid",): (-8, 8)}


def round_kernels(weight: np.ndarray) -> np.ndarray:
    """Round so that the errors of each kernel, the last axis, add up to at most a half (SQuant, Guo et al. 2022).

    Neighbouring pixels are alike, so it is mostly that sum which reaches the output.
    """
    rounded = weight.round()
    if weight.shape[-1] == 1:
        return rounded
    excess = (rounded - weight).sum(-1, keepdims=True).round()
    place = ((weight - rounded) * np.sign(excess)).argsort(-1).argsort(-1)  # 0 for the one that adds most to the excess
    return rounded - np.sign(excess) * (place < np.abs(excess))


class Quantiser:
    """Calibrates a float ONNX file once, and then writes it in int8 as often as is needed.

    Without VNNI, x86 adds two 8-bit products in 16 bits, which saturate unless `weight_bits` is 7.
    """

    def __init__(self, floats: bytes, calibration: Sequence[object], card: Card, weight_bits: int = 7) -> None:
        self.graph, self.top_level = Graph(floats), 64 if weight_bits == 7 else 127
        self.layers = {layer.name: output for output, layer in self.graph.layers.items()}
        absorb_normalisation(self.graph)
        self.seen = calibrate(self.graph, calibration, card)
        smooth(self.graph, self.seen)
        pad_channels(self.graph)

    def write(self, layers: Collection[str], fuses_activations: bool = False) -> bytes:
        """Return an ONNX file with these of the `layers` in integers.

        OpenVINO `fuses_activations` of any kind into the layer before them, and ONNX Runtime only those that clamp.
        """
        graph, writer = self.graph, Writer(self.graph.constants)
        integer = {node.output[0] for node in graph.integer_nodes({self.layers[name] for name in layers})}
        unrounded = {name for name in integer if self._is_unrounded(name, integer, fuses_activations)}
        renamed: dict[str, str] = {}
        rounded: dict[str, str] = {}

        def round_once(name: str) -> str:
            if name not in rounded:
                value = renamed.get(name, name)
                rounded[name] = value if value in writer.steps else writer.rounded(value, *self._range(name))
            return rounded[name]

        for original in graph.nodes:
            node, name = copy.deepcopy(original), original.output[0]
            node.input[:] = [renamed.get(given, given) for given in node.input]
            if name not in integer:
                writer.nodes.append(node)
                continue
            missing = 0 if fuses_activations else missing_inputs(graph, original)
            for place, given in enumerate(operands(original)):
                if missing:
                    padded = writer.padded(node.input[0], missing, graph.constants[node.input[1]].ndim)
                    node.input[0] = writer.rounded(padded, *self._range(given))
                elif name in graph.layers or given not in unrounded:
                    node.input[place] = round_once(given)
            if name in graph.layers:
                renamed[name] = self._layer(writer, original, node.input[0], missing)
            elif node.op_type in HARD_GATES and not fuses_activations:
                renamed[name] = writer.hard_gate(node, node.input[0])
            else:
                renamed[name] = node.output[0] = f"{name}/unrounded"
                writer.nodes.append(node)
            if name not in unrounded:
                renamed[name] = round_once(name)
            if name in graph.outputs:
                writer.nodes.append(helper.make_node("Identity", [renamed[name]], [name]))
        proto = graph.to_proto(writer.nodes, writer.constants)
        shorten_names(proto.graph)
        return proto.SerializeToString()

    def _is_unrounded(self, name: str, integer: Collection[str], fuses_activations: bool) -> bool:
        """Whether an integer node's output stays in floats, or inside a kernel that goes on to the next node."""
        made_by, readers = self.graph.maker[name].op_type, self.graph.readers[name]
        read_by = tuple(reader.op_type for reader in readers if reader.output[0] in integer)
        if made_by in PRODUCTS:
            return True
        if not fuses_activations:
            return len(read_by) == 1 and read_by[0] in CLAMPS and self.graph.only_reader(name) is not None
        is_activated = read_by == SWISH or (len(read_by) == 1 and read_by[0] in ACTIVATIONS)
        return is_activated or not read_by or made_by in ("Sigmoid", "HardSigmoid")

    def _range(self, name: str) -> tuple[float, float]:
        graph = self.graph
        if name in graph.constants:
            return min(0, float(graph.constants[name].min())), max(0, float(graph.constants[name].max()))
        maker = graph.maker.get(name)
        if maker and maker.op_type in MOVES and maker.op_type != "Pad" and maker.input[0] in self.seen:
            return self._range(maker.input[0])  # so that the runtime moves the integers as they are
        low, high = self.seen[name].range(clips=name in graph.before_layers)
        least, greatest = MATTERS.get(tuple(node.op_type for node in graph.readers[name]), (low, high))
        return max(low, least), min(high, greatest)

    def _layer(self, writer: Writer, layer: NodeProto, x: str, more_inputs: int) -> str:
        """Add the layer, on the rounded input `x`, with a scale for each output channel of its weight."""
        graph, weight = self.graph, self.graph.weight(layer)
        groups, outputs, inputs, _ = weight.shape
        bias = graph.constants[layer.input[2]] * attribute(layer, "beta", 1) if len(layer.input) > 2 else 0
        # The bias is counted in steps of the input times steps of the weight, and must fit in 32 bits.
        finest = np.maximum(np.abs(bias) / writer.steps[x] / 2**30, 1e-12).ravel()
        steps = np.maximum(np.abs(weight).max((2, 3)).ravel() / self.top_level, finest).astype(np.float32)
        step = steps.reshape(groups, outputs, 1, 1)
        levels = round_kernels(weight / step).clip(-self.top_level, self.top_level)
        stored = writer.constant(with_zeros(graph.as_stored(layer, levels), 1, more_inputs), np.int8)
        scales, zeros = writer.constant(steps), writer.constant(0 * steps, np.int8)
        given = [x, writer.node("DequantizeLinear", stored, scales, zeros, axis=output_axis(layer))]

        # Bias correction (Nagel et al. 2019): take out what the rounded weights add to the mean output.
        means = self.seen[layer.input[0]].mean.mean(0)
        means = np.pad(means, (0, groups * inputs - len(means))).reshape(groups, inputs)
        drift = np.einsum("goi,gi->go", (levels * step - weight).sum(-1), means).ravel()
        if layer.op_type != "MatMul":
            counted = writer.constant(((bias - drift) / (writer.steps[x] * steps)).round().ravel(), np.int32)
            given.append(writer.node("DequantizeLinear", counted, writer.constant(writer.steps[x] * steps), axis=0))
        elif name := graph.added_bias(layer):
            writer.constants[name] = graph.constants[name] - drift.astype(np.float32)
        kept = {found.name: helper.get_attribute_value(found) for found in layer.attribute if found.name != "beta"}
        return writer.node(layer.op_type, *given, **kept)
