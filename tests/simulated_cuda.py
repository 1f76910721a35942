"""Run a script on simulated GPUs: [torchrun ...] tests/simulated_cuda.py SCRIPT FLAGS

All values stay on the CPU, and each storage is tagged with the device that it would be on. What CUDA or NCCL would
refuse raises a DeviceFault. So does a training whose usual step waits for the device: once is allowed under a method or
an optimiser that is not fused. Each rank lists its trainings in reads-RANK.json. PyTorch's own code still sees the CPU,
so this says nothing of DDP's collectives, of backward passes or of kernels.
"""

import io
import json
import os
import pickle
import runpy
import statistics
import sys
from contextlib import contextmanager
from functools import partial, wraps
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

CPU, EITHER = torch.device("cpu"), "either"  # PyTorch made it beside a tensor, which it takes to be on the CPU
TORCH = os.path.dirname(torch.__file__) + os.sep
CROSSES_DEVICES = {"copy_", "_foreach_copy_", "__set__", "set_", "_has_compatible_shallow_copy_type"}
TAKES_A_SHAPE = {"view_as", "expand_as", "reshape_as"}
NEEDS_THE_HOST = {"numpy", "__array__"}
READS = {
    "item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__format__", "__repr__", "__contains__",
    "equal", "allclose", "nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount",
}  # fmt: skip
state = SimpleNamespace(current=torch.device("cuda", 0), reads=0, process=os.getpid(), is_paused=False)


class DeviceFault(BaseException):
    """No `except Exception` of the code under test may hide it."""


def leaves(nest):
    if isinstance(nest, Tensor):
        return [nest]
    if isinstance(nest, (tuple, list, dict)):
        return [leaf for part in (nest.values() if isinstance(nest, dict) else nest) for leaf in leaves(part)]
    return []


def is_plain(tensor):
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided


def tensors(nest):
    return [*filter(is_plain, leaves(nest))]


def place(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "simulated", CPU)


def put(nest, device):
    with torch._C.DisableTorchFunction():
        for tensor in tensors(nest):
            tensor.untyped_storage().simulated = device
    return nest


def is_gpu(device):
    return device not in (CPU, EITHER)


def caller_sees_gpus():
    """PyTorch's own code does not, or it would call the driver. `Module.to` only passes a device on."""
    frame = sys._getframe()
    while frame.f_code.co_filename == __file__:
        frame = frame.f_back
    if frame.f_code.co_name == "corrupts_memory":  # it avoids a fault of the CPU's kernels, which still run here
        return False
    file = frame.f_code.co_filename
    return not file.startswith(TORCH) or file.endswith(os.path.join("modules", "module.py"))


def named(device):
    device = torch.device(device)
    if device.type == "cuda":
        return state.current if device.index is None else device
    return device if caller_sees_gpus() else EITHER


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.place = named(device)


def common_place(name, args, given):
    """Where an operation runs. A scalar of the CPU goes with any tensor, and so do its indices."""
    if name in ("__getitem__", "__setitem__") and (is_gpu(place(args[0])) or place(args[0]) == EITHER):
        is_copy = name == "__setitem__" and not tensors(args[1])
        given = [args[0], *([] if is_copy else tensors(args[2:]))]
    is_written = (name.endswith("_") and not name.endswith("__")) or name.startswith("__i")
    strict = given if name in ("stack", "cat") else given[: is_written or name == "__getitem__"]
    places = {place(x) for x in given if x.ndim or place(x) != CPU or any(x is other for other in strict)}
    if len(known := places - {EITHER}) > 1:
        raise DeviceFault(f"{name} mixes devices: {sorted(map(str, known))}")
    return next(iter(known or places), CPU)


def waits(name, args, kwargs):
    """Whether the host must wait for the device, to learn a value or the size of the result."""
    if name in ("__getitem__", "__setitem__"):
        indices = [x for x in tensors(args[1]) if is_gpu(place(x))]
        fills = name == "__setitem__" and not tensors(args[2])
        return any(not x.ndim or (x.dtype == torch.bool and not fills) for x in indices)
    repeats = name == "repeat_interleave" and tensors(args[-1:]) and "output_size" not in kwargs
    return name in READS or bool(repeats) or (name == "where" and len(args) == 1)


def moved(tensor, target, *args, **kwargs):
    result, source = tensor.to(*args, **kwargs), place(tensor)
    if target in (EITHER, source):
        return put(result, source)
    state.reads += is_gpu(source) and target == CPU
    return put(result.clone() if result is tensor else result, target)


def to(tensor, *args, copy=False, memory_format=torch.preserve_format, **kwargs):
    device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    target = place(args[0]) if tensors(args) else place(tensor) if device is None else named(device)
    return moved(tensor, target, dtype=dtype, copy=copy, memory_format=memory_format)


class SimulatedCuda(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if state.is_paused:
            return function(*args, **kwargs)
        if name == "__deepcopy__":
            return put(function(*args, **kwargs), place(args[0]))
        given = leaves([*args, *kwargs.values()])
        if not all(map(is_plain, given)):  # such as the tracer's
            return function(*args, **kwargs)
        if name == "__get__":
            return self.attribute(function, *args)
        if name in ("_parse_to", "device"):
            return function(*args, **kwargs)
        if os.getpid() != state.process and any(is_gpu(place(x)) for x in given):
            raise DeviceFault(f"{name} uses the GPU in a forked worker")
        if name == "cuda":  # `Module.cuda` passes None, for the current device
            device = next((given for given in (*args[1:2], kwargs.get("device")) if given is not None), "cuda")
            return to(args[0], device)
        if name in ("to", "cpu"):
            return to(args[0], *(args[1:] if name == "to" else [name]), **kwargs)
        if name == "type_as":
            return to(*args)
        if name in CROSSES_DEVICES or name in TAKES_A_SHAPE:
            state.reads += name == "copy_" and place(args[0]) == CPU and is_gpu(place(args[1]))
            result = function(*args, **kwargs)
            return put(result, place(args[0])) if name in TAKES_A_SHAPE else result

        device = common_place(name, args, given)
        if is_gpu(device) and name in (*NEEDS_THE_HOST, "pin_memory"):
            raise DeviceFault(f"{name} of a tensor on {device}")
        if name == "pin_memory":
            return args[0].clone()
        state.reads += is_gpu(device) and waits(name, args, kwargs)
        if name == "tensor" and is_gpu(device):  # of a list of scalars
            state.reads, device = state.reads + 1, CPU
        if name == "register_hook":
            args = args[0], partial(self.on_gradient, args[1], device)
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type != "meta":
            target, kwargs["device"] = named(kwargs["device"]), CPU
            if name == "as_tensor" and isinstance(args[0], Tensor):
                return moved(args[0], target, dtype=kwargs.get("dtype"))
            device = device if target == EITHER and given else target
        drawn_on = getattr(kwargs["generator"], "place", CPU) if kwargs.get("generator") is not None else EITHER
        if drawn_on != device and EITHER not in (drawn_on, device):
            raise DeviceFault(f"{name} on {device} has a generator of {drawn_on}")
        result = function(*args, **kwargs)
        return put(result, device) if device != CPU else result

    def attribute(self, getter, tensor):
        device, name = place(tensor), getter.__self__.__name__
        if is_gpu(device) and name in ("device", "is_cuda", "is_cpu") and caller_sees_gpus():
            return {"device": device, "is_cuda": True, "is_cpu": False}[name]
        return put(getter(tensor), device) if device != CPU else getter(tensor)

    def on_gradient(self, hook, device, gradient):
        with self:
            return hook(put(gradient, device))


def replace(owner, name):
    """Decorate a function that takes the original first."""

    def install(function):
        original = getattr(owner, name)
        setattr(owner, name, wraps(original)(lambda *args, **kwargs: function(original, *args, **kwargs)))

    return install


@contextmanager
def paused():
    before, state.is_paused = state.is_paused, True
    try:
        yield
    finally:
        state.is_paused = before


def simulate_the_driver():
    visible = os.environ.get("SIMULATED_GPUS", "0,1,2,3").format(**os.environ).split(",")

    def set_device(device):
        if torch.device(device).index >= len(visible):
            raise DeviceFault(f"there is no {device}")
        state.current = torch.device(device)

    def synchronize(device=None):
        state.reads += 1

    answers = {
        "is_available": lambda: True,
        "device_count": lambda: len(visible),
        "is_bf16_supported": lambda including_emulation=True: True,
        "get_device_properties": lambda device: SimpleNamespace(uuid=visible[torch.device(device).index]),
        "manual_seed": lambda seed: None,
        "set_device": set_device,
        "synchronize": synchronize,
    }

    def answer(simulated, real, *args, **kwargs):
        return (simulated if caller_sees_gpus() and not state.is_paused else real)(*args, **kwargs)

    for name, simulated in answers.items():
        replace(torch.cuda, name)(partial(answer, simulated))
    torch.Generator = Generator
    for owner in (torch.autocast, torch.amp.GradScaler):
        replace(owner, "__init__")(lambda real, self, device="cpu", *args, **more: real(self, "cpu", *args, **more))
    nn.SyncBatchNorm.forward = nn.BatchNorm2d.forward

    def export(real, *args, **kwargs):
        """A GPU's program would not run where the file ships."""
        weights = [*args[0].parameters(), *args[0].buffers()] if isinstance(args[0], nn.Module) else []
        if any(is_gpu(place(x)) for x in tensors((weights, args[1:]))):
            raise DeviceFault("a model is exported from the GPU")
        with paused():
            return real(*args, **kwargs)

    replace(torch.export, "export")(export)
    replace(torch.onnx, "export")(export)
    replace(torch.jit, "trace")(lambda real, *args, **kwargs: paused()(real)(*args, **kwargs))  # it replays in C++


class HostOnly(pickle.Pickler):
    def persistent_id(self, value):
        if isinstance(value, Tensor) and is_gpu(place(value)):
            raise DeviceFault(f"a tensor is pickled to other ranks, and would arrive on {place(value)}")
        return "tensor" if isinstance(value, Tensor) else None


def simulate_nccl():
    @replace(dist, "init_process_group")
    def _(real, backend, device_id=None, **options):
        if backend != "nccl" or device_id != state.current:
            raise DeviceFault(f"the group of {state.current} has {backend} on {device_id}")
        return real("gloo", **options)

    def collective(real, *args, group=None, **options):
        for tensor in tensors(args) if group is None else ():
            if place(tensor) != state.current or not tensor.is_contiguous():
                raise DeviceFault(f"NCCL's {real.__name__} needs a dense tensor on {state.current}: {place(tensor)}")
        return real(*args, group=group, **options)

    def of_objects(real, *args, **options):
        HostOnly(io.BytesIO()).dump(args)
        return real(*args, **options)

    for name in ("all_reduce", "broadcast", "all_gather", "reduce"):
        replace(dist, name)(collective)
    for name in ("all_gather_object", "broadcast_object_list"):
        replace(dist, name)(of_objects)

    @replace(DistributedDataParallel, "__init__")
    def _(real, self, module, device_ids=None, **options):
        if {*map(place, module.parameters())} != {*(device_ids or ())}:
            raise DeviceFault(f"DDP on {device_ids} has parameters elsewhere")
        with paused():
            real(self, module, **options)

    DistributedDataParallel._passing_sync_batchnorm_handle = lambda self, module: None


def count_reads():
    """Return a list that gets each training, with the reads from the end of each step to the end of the next."""
    from lib.training import Stepper

    trainings = []

    @replace(Stepper, "__call__")
    def _(real, self, *args):
        metrics = real(self, *args)
        if "reads" in vars(self):
            self.reads.append(state.reads)
        else:
            self.reads, parts = [], (self.objective, self.optimizer, self.method)
            is_fused = self.method is None and self.optimizer.defaults.get("fused")
            trainings.append((" ".join(type(part).__name__ for part in parts), int(not is_fused), self.reads))
        state.reads = 0
        return metrics

    return trainings


def main():
    sys.argv = sys.argv[1:]
    sys.path[:1] = str(Path(sys.argv[0]).parent), str(Path(__file__).parents[1])
    trainings = count_reads()
    simulate_the_driver()
    simulate_nccl()
    with SimulatedCuda():
        runpy.run_path(sys.argv[0], run_name="__main__")
    usual = [(name, allowed, statistics.median_low(reads)) for name, allowed, reads in trainings if reads]
    Path(f"reads-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(usual))
    if excess := [f"{name}: {reads} a step" for name, allowed, reads in usual if reads > allowed]:
        raise DeviceFault(f"the host reads from the device more than it may, in {excess}")


if __name__ == "__main__":
    main()
