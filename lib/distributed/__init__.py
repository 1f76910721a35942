"""One process or many: starting up, the few collectives that netcarve needs, and noticing a failed rank."""

from .process_group import (
    alone, any_rank, broadcast_from_main, copy_from_main, cores_per_process, finish, gather, is_main, on_main, parallel,
    rank, return_freed_memory, start, sum_over_ranks, synchronize, world_size,
)
