"""The nodes and constants of an int8 graph, as they are added."""

from typing import Any

import numpy as np
from onnx import NodeProto, helper

from .graph import attribute, read_in_branches


class Writer:
    """Each method adds to the graph, and returns the name of the new value."""

    def __init__(self, constants: dict[str, np.ndarray]) -> None:
        self.nodes: list[NodeProto] = []
        self.constants = dict(constants)
        self.steps: dict[str, np.float32] = {}  # between the levels of each rounded value

    def constant(self, values: object, dtype: type = np.float32) -> str:
        """Add a constant."""
        self.constants[name := f"int8/constant{len(self.constants)}"] = np.asarray(values, dtype)
        return name

    def node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        """Add a node."""
        self.nodes.append(helper.make_node(op_type, inputs, [name := f"int8/value{len(self.nodes)}"], **attributes))
        return name

    def rounded(self, name: str, low: float, high: float, times: float = 1) -> str:
        """Round a value to 256 levels from `low` to `high`, and multiply it by `times`."""
        step = np.float32((high - low) / 255 if high - low > 1e-12 else 1)
        scale, zero = self.constant(step), self.constant(round(-low / step), np.uint8)
        if name in self.constants:
            levels = self.constant((self.constants[name] / step + self.constants[zero]).round().clip(0, 255), np.uint8)
        else:
            levels = self.node("QuantizeLinear", name, scale, zero)
        result = self.node("DequantizeLinear", levels, scale if times == 1 else self.constant(step * times), zero)
        self.steps[result] = step * np.float32(times)
        return result

    def padded(self, name: str, channels: int, rank: int) -> str:
        """Add so many channels of zeros to a value of `rank` axes."""
        return self.node("Pad", name, self.constant(channels * (np.arange(2 * rank) == rank + 1), np.int64))

    def hard_gate(self, node: NodeProto, x: str) -> str:
        """Add a HardSigmoid or a HardSwish. ONNX Runtime has neither in integers, but a rounded sum clamps too."""
        slope = 1 / 6 if node.op_type == "HardSwish" else attribute(node, "alpha", 0.2)
        shift = attribute(node, "beta", 0.5) / slope
        shifted = self.node("Add", x, self.rounded(self.constant(shift), min(0, shift), max(0, shift)))
        gate = self.rounded(shifted, 0, 1 / slope, times=slope)
        return self.node("Mul", x, gate) if node.op_type == "HardSwish" else gate


def shorten_names(graph: Any) -> None:
    """Rename a graph's inner values. Their long names are a tenth of a small file."""
    short = {value.name: value.name for value in (*graph.input, *graph.output)} | {"": ""}
    short |= {name: name for name in read_in_branches(graph)}
    for tensor in graph.initializer:
        tensor.name = short.setdefault(tensor.name, f"w{len(short)}")
    for node in graph.node:
        node.ClearField("name")
        for names in (node.input, node.output):
            names[:] = [short.setdefault(name, f"v{len(short)}") for name in names]
