"""Reading whole batches in DataLoader workers that outlive a request to stop, so that the run can save first."""

import os
import signal
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader


def _end_at_sigterm_from(parent: int) -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
        pass
    os._exit(0)


def _shelter(_worker: int) -> None:
    """torchrun and a terminal signal a whole process group, and SLURM every process of a job. A worker still ends when
    its parent ends, or tells it to."""
    if hasattr(os, "setpgrp"):
        os.setpgrp()
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_end_at_sigterm_from, args=(os.getppid(),), daemon=True).start()


def read_in_workers(reader: Any, batches: Sequence[object], workers: int, device: torch.device) -> DataLoader[Any]:
    """Return a DataLoader of `reader[batch]` for each batch of indices, in order."""
    return DataLoader(
        reader,
        batch_size=None,
        sampler=batches,
        num_workers=min(workers, len(batches)),
        pin_memory=device.type == "cuda",
        worker_init_fn=_shelter,
        generator=torch.Generator(),  # or starting a loader would draw from the global one
    )
