"""What the processes of one launch tell each other through the launcher's store: where to meet, and who has failed."""

import atexit
import os
import sys
import threading
import time
import uuid
from contextlib import suppress
from typing import Any

import torch.distributed as dist

POLL_SECONDS, WATCH_SECONDS = 0.05, 1.0
FAILURE = "failure"
_store: Any = None
_leaving = threading.Event()


def _fresh_prefix(store: Any, rank: int, ranks: int) -> str:
    """A restart finds the keys of the attempt before it, and would hang on its dead addresses. torchrun's count of
    restarts can differ between nodes, so each rank leaves a new word, and rank 0 answers it with a new prefix."""
    word = uuid.uuid4().hex
    if rank:
        store.set(f"netcarve/asks/{rank}", word)
        prefix = store.get(f"netcarve/answer/{word}").decode()
        store.set(f"netcarve/{prefix}/heard/{rank}", "")
        return prefix
    waiting, deadline = list(range(1, ranks)), time.monotonic() + store.timeout.total_seconds()
    while waiting := [other for other in waiting if not store.check([f"netcarve/{word}/heard/{other}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"ranks {waiting} have not started")
        for other in waiting:
            store.set(f"netcarve/answer/{store.get(f'netcarve/asks/{other}').decode()}", word)
        time.sleep(POLL_SECONDS)
    return word


def meet() -> dict[str, Any]:
    """Return the arguments of `init_process_group`. From now on this process ends when another one fails."""
    global _store
    store, rank, ranks = next(dist.rendezvous("env://"))
    prefix = f"netcarve/{_fresh_prefix(store, rank, ranks)}"
    _store = dist.PrefixStore(prefix, store.clone())  # a connection of its own, which no wait of the group's blocks
    watcher = threading.Thread(target=_watch, daemon=True)
    watcher.start()
    atexit.register(watcher.join, 2 * WATCH_SECONDS)
    atexit.register(_leaving.set)  # runs first
    return {"store": dist.PrefixStore(f"{prefix}/group", store), "rank": rank, "world_size": ranks}


def _node() -> str:
    return os.environ.get("GROUP_RANK", "0")


def _pass_on(failure: str) -> None:
    """Once on each node, other than the one where it happened."""
    node, rank, message = failure.split("\n", 2)
    if node != _node() and os.environ.get("LOCAL_RANK", "0") == "0":
        print(f"rank {rank} failed: {message}", file=sys.stderr, flush=True)


def _watch() -> None:
    """A collective can wait half an hour for a rank that is gone, and no signal handler runs meanwhile."""
    with suppress(RuntimeError):  # the store has gone with its node
        while not _leaving.wait(WATCH_SECONDS):
            if _store.check([FAILURE]) and not _leaving.is_set():
                _pass_on(_store.get(FAILURE).decode())
                os._exit(1)


def first_to_fail(message: str) -> bool | None:
    """Tell the other ranks of a failure. Returns whether it was the first, which causes the rest; None if alone."""
    if _store is None:
        return None
    _leaving.set()
    this_failure = f"{_node()}\n{os.environ['RANK']}\n{message}".encode(errors="backslashreplace")
    try:
        first = _store.compare_set(FAILURE, b"", this_failure)
    except RuntimeError:
        return True
    if first != this_failure:
        _pass_on(first.decode())
    return first == this_failure
