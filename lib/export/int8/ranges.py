"""Calibration: the values that each channel of each activation takes, from one pass over some images."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from onnx import ValueInfoProto

from ...models import Card
from ...utils import Progress, batch_length, rebatch, tensors_in
from ..runtimes import OnnxModel
from .graph import PRODUCTS, Graph, operands

FED_NUMBERS = 1 << 17  # at a time: a pass holds every activation of its batch
COVERED = 0.9  # the share of the images whose extremes lie within a range. The others' are clipped


@dataclass
class Seen:
    """An activation's least, greatest and mean values, each as [image, channel]."""

    least: np.ndarray
    greatest: np.ndarray
    mean: np.ndarray

    def range(self, clips: bool) -> tuple[float, float]:
        """Return the interval to round it in, which includes 0. One that `clips` rare values has finer steps."""
        covered = COVERED if clips else 1
        low, high = np.quantile(self.least.min(1), 1 - covered), np.quantile(self.greatest.max(1), covered)
        return min(float(low), 0), max(float(high), 0)

    def sizes(self) -> np.ndarray:
        """Return each channel's greatest magnitude."""
        return np.maximum(-self.least, self.greatest).max(0)

    def divided(self, factors: np.ndarray) -> "Seen":
        """Return what would have been seen with each channel divided by its factor."""
        return Seen(self.least / factors, self.greatest / factors, self.mean / factors)


def calibrate(graph: Graph, batches: Sequence[Any], card: Card) -> dict[str, Seen]:
    """Return what is seen of every value that a node in integers reads or writes."""
    nodes = graph.integer_nodes(graph.layers)
    values = [name for node in nodes for name in operands(node)]
    values += [node.output[0] for node in nodes if node.op_type not in PRODUCTS]
    names = [name for name in dict.fromkeys(values) if name not in graph.constants]
    channels_last = {layer.input[0] for layer in graph.layers.values() if layer.op_type != "Conv"}
    proto = graph.to_proto(graph.nodes, graph.constants)
    proto.graph.ClearField("output")
    proto.graph.output.extend(ValueInfoProto(name=name) for name in names)
    runner = OnnxModel(proto.SerializeToString(), card)

    each = sum(tensor.numel() for tensor in tensors_in(batches[0])) // batch_length(batches[0])
    parts = list(rebatch(batches, 1 if runner.takes_one else max(1, FED_NUMBERS // each)))
    rows, progress = defaultdict(list), Progress(len(parts), unit="batch")
    for part in parts:
        for name, x in zip(names, torch.atleast_2d(tensors_in(runner(part))), strict=True):
            if not x.numel():  # a detector may have no boxes for its second stage
                continue
            x = x.reshape(len(x), -1, x.shape[-1]).mT if name in channels_last else x.reshape(*x.shape[:2], -1)
            rows[name].append(torch.stack([x.amin(2), x.amax(2), x.mean(2)]).cpu().numpy())
        progress.tick("calibrating")
    progress.close()
    return {name: Seen(*_stacked(rows[name])) for name in names}


def _stacked(rows: list[np.ndarray]) -> np.ndarray:
    """A second axis that changes from batch to batch holds no channels, so only its extremes count."""
    if len({row.shape[2] for row in rows}) > 1:
        rows = [np.stack([row[0].min(1), row[1].max(1), row[2].mean(1)])[..., None] for row in rows]
    return np.concatenate(rows, 1)
