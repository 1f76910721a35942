"""Joining the ONNX files of two classifiers into the one file of a cascade."""

import numpy as np
import onnx
from onnx import GraphProto, TensorProto, compose, helper, numpy_helper

from ..models import Cascade
from .graphs import with_metadata


def _graph_of(content: bytes, prefix: str) -> GraphProto:
    """Its input is PREFIXimages, and its output PREFIXlogits."""
    return compose.add_prefix_graph(onnx.load_from_string(content).graph, prefix)


def _logits(name: str, classes: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", classes])


def _second_network(second: GraphProto, classes: int) -> GraphProto:
    """The branch that runs the second network on the unsure rows, and puts its logits in their places."""
    nodes = [
        helper.make_node("GatherND", ["images", "unsure_rows"], ["second/images"]),
        *second.node,
        helper.make_node("ScatterND", ["first/logits", "unsure_rows", "second/logits"], ["merged_logits"]),
    ]
    return helper.make_graph(nodes, "some_are_unsure", [], [_logits("merged_logits", classes)], second.initializer)


def join_cascade(cascade: Cascade, first: bytes, second: bytes, threshold: float) -> bytes:
    """Return the ONNX file of a cascade, from those of its two models. It takes any batch."""
    classes, first_graph = len(cascade.card.classes), _graph_of(first, "first/")
    keep_first = helper.make_node("Identity", ["first/logits"], ["sure_logits"])
    nodes = [
        helper.make_node("Identity", ["images"], ["first/images"]),
        *first_graph.node,
        helper.make_node("Softmax", ["first/logits"], ["probabilities"], axis=1),
        helper.make_node("TopK", ["probabilities", "two"], ["two_best", "their_classes"], axis=1),
        helper.make_node("MatMul", ["two_best", "difference"], ["sureness"]),
        helper.make_node("Less", ["sureness", "threshold"], ["is_unsure"]),
        helper.make_node("NonZero", ["is_unsure"], ["unsure_places"]),
        helper.make_node("Transpose", ["unsure_places"], ["unsure_rows"], perm=[1, 0]),
        helper.make_node("Size", ["unsure_rows"], ["unsure_count"]),
        helper.make_node("Cast", ["unsure_count"], ["any_is_unsure"], to=TensorProto.BOOL),
        helper.make_node(
            "If",
            ["any_is_unsure"],
            ["logits"],
            then_branch=_second_network(_graph_of(second, "second/"), classes),
            else_branch=helper.make_graph([keep_first], "all_are_sure", [], [_logits("sure_logits", classes)]),
        ),
    ]
    constants = [
        numpy_helper.from_array(np.array([2], np.int64), "two"),
        numpy_helper.from_array(np.array([1, -1], np.float32), "difference"),
        numpy_helper.from_array(np.array(threshold, np.float32), "threshold"),
    ]
    shape = "batch", cascade.card.channels, *cascade.card.view.shape
    images = helper.make_tensor_value_info("images", TensorProto.FLOAT, shape)
    graph = helper.make_graph(
        nodes, "cascade", [images], [_logits("logits", classes)], [*first_graph.initializer, *constants]
    )
    original = onnx.load_from_string(second)
    joined = helper.make_model(graph, opset_imports=original.opset_import, ir_version=original.ir_version)
    return with_metadata(joined, cascade).SerializeToString()
