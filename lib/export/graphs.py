"""A model as a graph: a torch.export program, or ONNX. Both take any batch size, and a detector's any picture size."""

import ast
import copy
import io
import json
import logging
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout, suppress
from dataclasses import asdict
from typing import Any

import torch
import torch.nn.functional as F
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from torch.overrides import TorchFunctionMode

from .. import __version__
from ..layers import drop_masks
from ..models import MULTILABEL, AnyModule, Model, set_layout
from ..utils import JsonObject, UserError, batch_length, first_line, is_out_of_memory, map_tensors, tensors_in

LONGEST_SPLIT = 400_000  # characters, or about 100,000 pictures: a longer list would swell a small file
OPSET = 20  # the first with Gelu, which ONNX Runtime would otherwise run as five nodes
TRACED_BATCH, TRACED_PICTURE = 2, (160, 224)  # the tracer takes a size of 1 for a constant, and equal sizes for one
OUTPUTS = {"classifier": ["logits"], MULTILABEL: ["logits"], "detector": ["boxes", "scores", "landmarks"]}


@contextmanager
def quiet_exporter(what: str) -> Iterator[None]:
    """Hide an exporter's long reports, and turn its failure into one line: "cannot WHAT"."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    except Exception as error:  # each stage of each exporter has errors of its own
        if isinstance(error, UserError | OSError) or is_out_of_memory(error):
            raise
        cause = first_line(error.__cause__ or error)[:200]
        raise UserError(f"cannot {what} ({cause}); the forward pass must be one fixed graph of usual layers") from error
    finally:
        logging.disable(level)


def metadata(model: Model) -> dict[str, str]:
    """Return what a program needs to feed the graph and to read its outputs. Each value is JSON."""
    card = model.card
    facts: JsonObject = {"task": model.task, "model": card.name, "netcarve": __version__}
    if model.task != "module":
        facts |= {"classes": card.classes, "channels": card.channels} | asdict(card.view)
        if len(json.dumps(card.split)) <= LONGEST_SPLIT:
            facts["split"] = card.split
    elif rescale := card.edits.get("rescale", {}).get(""):
        facts["rescale"] = rescale
    return {key: json.dumps(value) for key, value in facts.items()}


class _AttentionOnFourAxes(TorchFunctionMode):
    """The ONNX exporter takes no other."""

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if function is F.scaled_dot_product_attention and tensors_in((args, kwargs))[0].ndim == 3:
            args, kwargs = map_tensors(lambda tensor: tensor[None], (args, kwargs or {}))
            return function(*args, **kwargs)[0]
        return function(*args, **kwargs or {})


def for_tracing(model: Model) -> Model:
    """Return a copy on the CPU, in eval mode, with no masks. It takes its inputs at its own size."""
    model = copy.deepcopy(model).cpu().eval().requires_grad_(False)
    drop_masks(model.net)
    set_layout(model, channels_last=False)
    if isinstance(model, AnyModule):
        model.first_batch, model.other_shapes = model.example(TRACED_BATCH), model.shapes()
        model.rescale = None
    return model


def _free_axes(model: AnyModule) -> list[list[int]]:
    """For each input, the axes beside the first whose sizes differ among the model's examples."""
    columns = zip(*map(tensors_in, (model.first_batch, *model.other_shapes)), strict=True)
    return [
        [axis for axis in range(1, column[0].ndim) if len({x.shape[axis] for x in column}) > 1] for column in columns
    ]


def takes_any_batch(program: ExportedProgram) -> bool:
    """Return whether the first size of a program's input is free."""
    inputs = (node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs)
    return not is_concrete_int(next(inputs).meta["val"].shape[0])


def _module_program(model: AnyModule) -> ExportedProgram:
    """`len(x)` fixes the batch size in the usual tracer, but not in the strict one. If that fails, the size is 1."""

    def trace(examples: int, strict: bool = False) -> ExportedProgram:
        example, axes = model.example(examples), iter(_free_axes(model))
        free = map_tensors(lambda x: dict.fromkeys([0] * (x.ndim > 0 and examples > 1) + next(axes), Dim.AUTO), example)
        with nullcontext() if strict else _AttentionOnFourAxes():
            return torch.export.export(model, (example,), dynamic_shapes=(free,), strict=strict)

    if model.returns_list or batch_length(model.example(TRACED_BATCH)) == 1:
        return trace(1)
    program = trace(TRACED_BATCH)
    if takes_any_batch(program):
        return program
    with suppress(Exception):  # the strict tracer understands less of Python
        program = trace(TRACED_BATCH, strict=True)
        if takes_any_batch(program):
            return program
    return trace(1)


def to_program(model: Model) -> ExportedProgram:
    """Trace a copy of the model by torch.export, on the CPU and in eval mode."""
    model = for_tracing(model)
    with quiet_exporter(f"trace {model.card.name}"):
        if isinstance(model, AnyModule):
            return _module_program(model)
        size = TRACED_PICTURE if model.task == "detector" else model.card.view.shape
        example = torch.rand(TRACED_BATCH, model.card.channels, *size)
        free = dict.fromkeys((0, 2, 3) if model.task == "detector" else (0,), Dim.DYNAMIC)
        with _AttentionOnFourAxes():
            return torch.export.export(model, (example,), dynamic_shapes=(free,))


def _numbered(word: str, count: int) -> list[str]:
    return [word] if count == 1 else [f"{word}{number}" for number in range(count)]


def _hardswish_out_of_place(program: ExportedProgram) -> None:
    """Edit the program, so that a hardswish does not work in place if its input is new and has no other reader.

    The program's results stay the same, and a MobileNetV3 is exported to ONNX 1.6 times as fast.
    """
    aten = torch.ops.aten
    makes_new_tensor = (aten.conv2d.default, aten.batch_norm.default, aten.linear.default)
    for node in program.graph.find_nodes(op="call_function", target=aten.hardswish_.default):
        source = node.all_input_nodes[0]
        if source.target in makes_new_tensor and len(source.users) == 1:
            node.target = aten.hardswish.default
    program.graph_module.recompile()


def to_onnx(model: Model, program: ExportedProgram) -> bytes:
    """Return the content of an ONNX file of the model's `program`, with the weights inside."""
    names: Any = {"input_names": ["images"], "output_names": OUTPUTS.get(model.task, ["output"])}
    if model.task == "module":
        ends = program.graph_signature
        names = {
            "input_names": _numbered("input", len(ends.user_inputs)),
            "output_names": _numbered("output", len(ends.user_outputs)),
        }
    with quiet_exporter(f"export {model.card.name} to ONNX"):
        _hardswish_out_of_place(program)
        exported: Any = torch.onnx.export(program, opset_version=OPSET, dynamo=True, verbose=False, **names)
        _drop_idle_masks(exported.model)
        proto = exported.model_proto
        _name_layers(proto.graph)
        return with_metadata(proto, model).SerializeToString()


def to_onnx_by_torchscript(model: AnyModule) -> bytes:
    """Return an ONNX file for one example, by the older exporter. That takes sizes which depend on the data, as those
    of torchvision's detectors do."""
    import onnx

    traced: Any = for_tracing(model)
    example, axes, buffer = traced.example(1), _free_axes(traced), io.BytesIO()
    inputs = _numbered("input", len(axes))
    outputs = _numbered("output", len(tensors_in(traced(example))))
    free = {name: free_axes for name, free_axes in zip(inputs, axes, strict=True) if free_axes}
    with quiet_exporter(f"export {model.card.name} to ONNX"):
        names: Any = {"input_names": inputs, "output_names": outputs, "dynamic_axes": free}
        torch.onnx.export(traced, (example,), buffer, opset_version=OPSET, dynamo=False, **names)  # type: ignore[arg-type]
        proto = onnx.load_from_string(buffer.getvalue())
        for value in proto.graph.output:
            value.type.tensor_type.ClearField("shape")
        return with_metadata(proto, model).SerializeToString()


def _drop_idle_masks(model: Any) -> None:
    """While it is traced, transformers gives attention a mask that hides nothing. That, and the guard against rows
    which are all hidden, keep a runtime from fusing the attention."""
    from onnxscript import optimizer, rewriter

    def masked(op: Any, scores: Any, is_seen: Any, shape: Any, hidden: Any) -> Any:
        weights = op.Softmax(op.Add(scores, op.Where(op.Expand(is_seen, shape), 0.0, hidden)), axis=-1)
        return op.Where(op.IsNaN(weights), 0.0, weights)

    def plain(op: Any, scores: Any, **_: object) -> Any:
        return op.Softmax(scores, axis=-1)

    def hides_nothing(_context: object, is_seen: Any, **_: object) -> bool:
        return is_seen.const_value is not None and bool(is_seen.const_value.numpy().all())

    if rewriter.pattern.RewriteRule(masked, plain, hides_nothing, remove_nodes=False).apply_to_model(model):
        optimizer.remove_unused_nodes(model)


def _name_layers(graph: Any) -> None:
    """Call each convolution and matrix product after the module that it comes from."""
    times: Counter[str] = Counter()
    for node in (node for node in graph.node if node.op_type in ("Conv", "Gemm", "MatMul")):
        notes = {note.key: note.value for note in node.metadata_props}
        modules = ast.literal_eval(notes.get("pkg.torch.onnx.name_scopes", "[]"))[:-1]
        # Where a BatchNorm is folded in, the notes name that. A transposed weight has lost its name.
        weight = node.input[1]
        name = weight.removesuffix(".weight") if weight.endswith(".weight") else modules[-1] if modules else node.name
        name = name.removeprefix("net.") or "net"
        times[name] += 1
        node.name = name if times[name] == 1 else f"{name}#{times[name]}"


def with_metadata(proto: Any, model: Model) -> Any:
    """Put netcarve's metadata in place of the exporter's, whose stack traces outweigh a small model."""
    graph = proto.graph
    for part in (proto, graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    graph.ClearField("value_info")
    for value in (*graph.input, *graph.output):
        words: tuple[str, ...] = (
            ("batch", "channels", "height", "width") if value.name == "images" else ("batch", "priors")
        )
        words = (
            words[:1] if model.task == "module" and value in graph.input else () if model.task == "module" else words
        )
        for dimension, word in zip(value.type.tensor_type.shape.dim, words, strict=False):
            if dimension.HasField("dim_param"):
                dimension.dim_param = word
    for key, value in metadata(model).items():
        proto.metadata_props.add(key=key, value=value)
    return proto
