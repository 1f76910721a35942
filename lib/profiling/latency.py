"""Timing several pieces of work in turns, so that a machine's changing speed touches them all alike."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import distributed

__all__ = ["latencies_ms", "time_in_turns"]

WARMUP, LEAST_TURNS, MOST_TURNS = 2, 5, 200


def time_in_turns(works: Sequence[Callable[[], Any]], device: torch.device, seconds: float = 0.5) -> list[list[float]]:
    """Each work's times in milliseconds, after a warm-up. Turns go on for about `seconds`."""
    for work in [*works] * WARMUP:
        work()
    times: list[list[float]] = [[] for _ in works]
    deadline = time.perf_counter() + seconds
    while len(times[0]) < LEAST_TURNS or (len(times[0]) < MOST_TURNS and time.perf_counter() < deadline):
        for work, own in zip(works, times, strict=True):
            distributed.synchronize(device)
            began = time.perf_counter()
            work()
            distributed.synchronize(device)
            own.append(1000 * (time.perf_counter() - began))
    return times


@torch.no_grad()
def latencies_ms(models: Sequence[nn.Module], images: Tensor, seconds: float = 0.5) -> list[float]:
    """The median forward pass of each model in eval mode. All ranks must call it, and get rank 0's figures."""
    works = [partial(model.eval(), images) for model in models]
    return distributed.on_main(lambda: [statistics.median(own) for own in time_in_turns(works, images.device, seconds)])
