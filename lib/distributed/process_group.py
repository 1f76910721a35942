"""One process or many: starting up, and the few collectives that the rest of the code needs."""

import ctypes
import gc
import inspect
import os
import platform
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..utils import UserError, first_line
from . import peers

T = TypeVar("T")

# Flags and Python objects travel over gloo even beside NCCL, so that agreeing on them never waits for a GPU.
_host_group: Any = None
_patient_group: Any = None  # for waiting on work of another rank's, which can take hours: a download, a candidate
_alone = False


@contextmanager
def alone() -> Iterator[None]:
    """Inside the block this process is a world of one, for work of its own."""
    global _alone
    before, _alone = _alone, True
    try:
        yield
    finally:
        _alone = before


def rank() -> int:
    """Return this process's number, from 0."""
    return dist.get_rank() if dist.is_initialized() and not _alone else 0


def world_size() -> int:
    """Return the number of processes."""
    return dist.get_world_size() if dist.is_initialized() and not _alone else 1


def is_main() -> bool:
    """Return whether this is rank 0, which alone prints and writes."""
    return rank() == 0


def cores_per_process() -> int:
    """Return this process's share of the machine's CPU cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def _too_few_gpus(processes: int, gpus: int) -> UserError:
    return UserError(f"{processes} processes but {gpus} GPU(s); use --nproc_per_node={gpus}, or --device cpu")


def _refuse_shared_gpus(device: torch.device, store: dist.Store, rank: int, world_size: int) -> None:
    store.set(f"gpu/{rank}", f"{platform.node()} {torch.cuda.get_device_properties(device).uuid}")
    held = [name.decode().rpartition(" ") for name in store.multi_get([f"gpu/{other}" for other in range(world_size)])]
    here = [gpu for node, _, gpu in held if node == platform.node()]
    if len({*here}) < len(here):
        raise _too_few_gpus(len(here), len({*here}))


@contextmanager
def _gloo_advice() -> Iterator[None]:
    """gloo listens at the address of the host's name, which can be a loopback one, even where NCCL finds its way."""
    try:
        yield
    except RuntimeError as error:
        advice = "set GLOO_SOCKET_IFNAME on each node to the interface that joins them, such as eth0"
        raise UserError(f"the processes cannot reach each other over gloo ({first_line(error)}); {advice}") from None


def _choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    gpus, processes = torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if not torch.cuda.is_available():
        raise UserError(f"--device {name}: PyTorch finds no GPU here; use --device cpu")
    if processes > gpus > 1:
        raise _too_few_gpus(processes, gpus)
    if ":" in name and processes > 1:
        raise UserError(f"--device {name} would put all processes on one GPU; use --device cuda")
    # A launcher may show each process only its own GPU. `_refuse_shared_gpus` checks that once they have met.
    index = int(name.partition(":")[2] or (os.environ.get("LOCAL_RANK", "0") if gpus > 1 else 0))
    if index >= gpus:
        raise UserError(f"GPU {index} does not exist: this machine has {gpus}, counted from 0")
    return torch.device("cuda", index)


def _keep_freed_memory() -> None:
    """glibc returns each large tensor to the kernel, and pays for its pages again at the next step."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 1 << 30)
        libc.mallopt(trim_threshold, (1 << 31) - 1)


def return_freed_memory() -> None:
    """Give the kernel what glibc has kept. Work in stages of unlike tensors would otherwise add up their peaks."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def start(device_name: str = "auto") -> torch.device:
    """Join the other processes, if a launcher started any, and return this one's device."""
    global _host_group, _patient_group
    device = _choose_device(device_name)
    several = int(os.environ.get("WORLD_SIZE", "1")) > 1
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    else:
        _keep_freed_memory()
        if several and os.environ.get("OMP_NUM_THREADS", "1") == "1":  # torchrun's own default
            torch.set_num_threads(cores_per_process())
    if several and not dist.is_initialized():
        meeting = peers.meet()
        if device.type == "cuda":
            _refuse_shared_gpus(device, **meeting)
            dist.init_process_group("nccl", device_id=device, **meeting)
        with _gloo_advice():
            if device.type == "cuda":
                _host_group = dist.new_group(backend="gloo")
            else:
                dist.init_process_group("gloo", **meeting)
            _patient_group = dist.new_group(backend="gloo", timeout=timedelta(days=1))
    return device


def finish() -> None:
    """Wait for all ranks, and leave the process group."""
    if dist.is_initialized():
        dist.barrier(group=_patient_group)
        dist.destroy_process_group()


def synchronize(device: torch.device) -> None:
    """Wait for the device, as a timer must."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def sum_over_ranks(tensor: Tensor) -> Tensor:
    """Return the sum over all ranks of a tensor on the training device."""
    if world_size() > 1:
        tensor = tensor.clone()
        dist.all_reduce(tensor)
    return tensor


def any_rank(*flags: bool) -> list[bool]:
    """Return, for each flag, whether some rank has it set."""
    if world_size() == 1:
        return list(flags)
    votes = torch.tensor(flags, dtype=torch.int32)
    dist.all_reduce(votes, group=_host_group)
    return votes.bool().tolist()


def gather(value: T) -> list[T]:
    """Return every rank's value, in rank order, on every rank."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value, group=_patient_group)
    return values


def on_main(function: Callable[[], T]) -> T:
    """Run a function on rank 0 while the others wait. All get its result, or its UserError."""
    outcome: list[Any] = [None]
    if is_main():
        try:
            outcome = [function()]
        except UserError as error:
            outcome = [error]
    if world_size() > 1:
        dist.broadcast_object_list(outcome, src=0, group=_patient_group)
    if isinstance(outcome[0], UserError):
        raise outcome[0]
    return outcome[0]


def copy_from_main(tensors: Iterable[Tensor]) -> None:
    """Overwrite tensors with rank 0's. Unlike an average, this leaves rank 0's run the same whenever it is done."""
    if world_size() > 1:
        for tensor in tensors:
            dense = tensor.contiguous()
            dist.broadcast(dense, src=0)
            tensor.copy_(dense)


def broadcast_from_main(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return copies of rank 0's tensors. Each GPU's own result may differ in its last bits."""
    copies = {name: tensor.clone() for name, tensor in tensors.items()}
    copy_from_main(copies.values())
    return copies


def _mean_in_rank_order(_state: object, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """A ring adds each element in an order set by its place in the bucket, and DDP rearranges its buckets after a
    process's first step, so a resumed run would differ in the last bits. Adding in rank order has no such memory."""
    gradients = bucket.buffer()
    parts = [torch.empty_like(gradients) for _ in range(world_size())]
    work = dist.all_gather(parts, gradients, async_op=True)

    def mean(gathered: torch.futures.Future[Any]) -> Tensor:
        gathered.wait()  # raises if a peer has died
        return gradients.copy_(sum(parts[1:], parts[0])).div_(len(parts))

    return work.get_future().then(mean)


def parallel(model: nn.Module, device: torch.device, find_unused: bool) -> nn.Module:
    """Wrap the model in DDP when there are several processes. Buffers are left to `copy_from_main`."""
    if world_size() == 1:
        return model
    known = inspect.signature(DistributedDataParallel).parameters  # newer PyTorch has renamed the switch
    options: Any = {"forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers": False}
    device_ids = [device] if device.type == "cuda" else None
    wrapped = DistributedDataParallel(model, device_ids, find_unused_parameters=find_unused, **options)
    if device.type == "cpu":
        wrapped.register_comm_hook(None, _mean_in_rank_order)
    return wrapped
