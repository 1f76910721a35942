"""A row for each module of a model, from torch.profiler. All but `total_cpu_ms` leave out what is inside a child."""

import json
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function

from ..models import MacCounter, Model
from ..utils import Figures, atomic, batch_length, cannot_write, examples_of, tensors_in
from .latency import time_ms

Rows = dict[str, dict[str, Any]]
WHOLE = "(model)"  # its own work is the normalisation, a detector's decoding, and the network's own forward
SPAN = "layer: "


@dataclass(frozen=True)
class LayerProfile:
    """A row for each module of a model, and the time and memory of a whole pass."""

    rows: list[Figures]  # MACs are per image; times, memory and calls per batch
    profiled_ms: float  # a pass under the profiler, by the clock
    peak_memory_bytes: int  # the weights, a batch, and the most that a pass holds at once


def _modules(model: Model) -> dict[str, nn.Module]:
    if next(model.net.children(), None) is None:
        return {WHOLE: model, "net": model.net}
    return {WHOLE: model} | {name: module for name, module in model.net.named_modules() if name}


@contextmanager
def _around(model: Model, enter: Callable[[str], object], leave: Callable[[str, Any], object]) -> Iterator[None]:
    """Inside the block, each module's forward pass calls `enter(name)` first and `leave(name, output)` last."""

    def before(name: str, *_: object) -> None:
        enter(name)

    def after(name: str, _module: nn.Module, _inputs: object, output: object) -> None:
        leave(name, output)

    with ExitStack() as hooks:
        for name, module in _modules(model).items():
            hooks.enter_context(module.register_forward_pre_hook(partial(before, name), prepend=True))
            hooks.enter_context(module.register_forward_hook(partial(after, name)))
        yield


def _shape(output: object, batch_size: int) -> str:
    """As it is for a batch, of an output for one image."""
    if isinstance(output, Tensor):
        return "x".join(map(str, (batch_size * len(output), *output.shape[1:]))) if output.ndim else ""
    parts = output.values() if isinstance(output, dict) else output if isinstance(output, list | tuple) else ()
    return " ".join(filter(None, (_shape(part, batch_size) for part in parts)))


def _counted(model: Model, images: Tensor) -> Rows:
    """The modules that run, in that order, and then any others that hold parameters."""
    rows: Rows = {}
    running: list[Figures] = []
    modules, booked = _modules(model), 0

    def row(name: str) -> Figures:
        blank = {"output": "", "params": 0, "nonzero_params": 0, "macs": 0, "calls": 0}
        times = {"self_cpu_ms": 0.0, "total_cpu_ms": 0.0, "cuda_ms": 0.0, "memory_bytes": 0}
        return rows.setdefault(name, {"layer": name, "type": type(modules[name]).__name__} | blank | times)

    def book() -> None:
        nonlocal booked
        if running:
            running[-1]["macs"] += counter.macs - booked
            booked = counter.macs

    def enter(name: str) -> None:
        book()
        running.append(row(name))
        running[-1]["calls"] += 1

    def leave(_name: str, output: object) -> None:
        book()
        running.pop()["output"] = _shape(output, batch_length(images))

    with _around(model, enter, leave), MacCounter(model).counting() as counter:
        model(examples_of(images, slice(1)))
    root = "net" if modules.get("net") is model.net else WHOLE
    for name, parameter in model.net.named_parameters():  # a shared one is listed once
        owner = row(name.rpartition(".")[0] or root)
        owner["params"] += parameter.numel()
        owner["nonzero_params"] += int(parameter.count_nonzero())
    return rows


def _add_events(rows: Rows, events: Sequence[Any], passes: int, on_cuda: bool) -> None:
    for event in events:
        if event.device_type == DeviceType.CPU and event.name.startswith(SPAN):
            row = rows[event.name.removeprefix(SPAN)]
            inner = [child for child in event.cpu_children if child.name.startswith(SPAN)]
            operators = [child for child in event.cpu_children if not child.name.startswith(SPAN)]
            row["total_cpu_ms"] += event.cpu_time_total / 1000 / passes
            row["self_cpu_ms"] += (event.cpu_time_total - sum(child.cpu_time_total for child in inner)) / 1000 / passes
            row["cuda_ms"] += sum(child.device_time_total for child in operators) / 1000 / passes
            kept = (child.device_memory_usage if on_cuda else child.cpu_memory_usage for child in operators)
            row["memory_bytes"] += sum(max(0, size) for size in kept)
    for row in rows.values():
        row["memory_bytes"] //= passes


def _peak(trace: list[Any], on_cuda: bool) -> int:
    events = [event for event in trace if event.get("name") == "[memory]"]
    changes = (event["args"] for event in sorted(events, key=lambda event: event["ts"]))
    return max(accumulate(change["Bytes"] for change in changes if bool(change["Device Type"]) == on_cuda), default=0)


@torch.no_grad()
def profile_layers(model: Model, batches: Sequence[Tensor], trace: Path | None = None) -> LayerProfile:
    """Profile one pass of each batch, in eval mode and after a warm-up. `trace` gets the Chrome trace."""
    device, rows, spans = model.mean.device, _counted(model.eval(), batches[0]), []
    on_cuda = device.type == "cuda"
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler reports its starts and stops on standard error
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_cuda]

    def enter(name: str) -> None:
        spans.append(record_function(SPAN + name).__enter__())

    with _around(model, enter, lambda *_: spans.pop().__exit__(None, None, None)), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of schedules, which this does not use
        for _ in range(2):
            model(batches[0])
        with profile(activities=activities, profile_memory=True) as profiler:
            times = [time_ms(partial(model, images), device) for images in batches]
    with tempfile.TemporaryDirectory() as folder:
        try:
            profiler.export_chrome_trace(str(Path(folder, "trace.json")))
            content = Path(folder, "trace.json").read_bytes()
            events = json.loads(content)["traceEvents"]
        except (OSError, RuntimeError, ValueError) as error:  # the profiler does not notice that its file is cut short
            raise cannot_write(f"the profiler's trace in {tempfile.gettempdir()}", error) from None
    if trace is not None:
        with atomic(trace) as file:
            file.write(content)
    _add_events(rows, profiler.events(), len(batches), on_cuda)
    held = sum(tensor.nbytes for tensor in tensors_in((model.state_dict(), batches[0])))
    return LayerProfile(list(rows.values()), sum(times) / len(times), held + _peak(events, on_cuda))
