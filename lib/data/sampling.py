"""A seeded sample of all of a user's batches, in bounded memory. A loader may be sorted by class."""

import heapq
import random
from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from ..utils import batch_length, derive_seed, log, map_tensors, rebatch

MOST_STREAMED = 100_000  # examples that are read of an iterator with no length, which may be endless


def _some(indices: Sequence[int], count: int) -> list[int]:
    return random.Random(derive_seed("loader")).sample(indices, min(count, len(indices)))


def narrowed_loader(batches: Iterable[object], count: int) -> Iterable[object]:
    """Return a DataLoader or a Dataset that reads only a seeded sample of the examples, and anything else as it is."""
    if isinstance(batches, Dataset) and isinstance(batches, Sized) and not isinstance(batches, IterableDataset):
        return Subset(batches, _some(range(len(batches)), count))  # type: ignore[return-value]
    if type(batches) is not DataLoader or isinstance(batches.dataset, IterableDataset) or not batches.batch_size:
        return batches
    if not isinstance(batches.sampler, Sized):
        return batches
    chosen = _some(sorted(set(batches.sampler)), count)
    readers: dict[str, Any] = {"num_workers": batches.num_workers, "worker_init_fn": batches.worker_init_fn}
    return DataLoader(batches.dataset, batches.batch_size, sampler=chosen, collate_fn=batches.collate_fn, **readers)


def sample_examples(batches: Iterable[object], count: int, is_stream: bool = False) -> list[object]:
    """Return `count` of the batches' examples in random order, in batches no longer than those were."""
    draw: Callable[[], float] = random.Random(derive_seed("examples")).random
    kept: list[tuple[float, int, Any]] = []  # a heap of the examples with the highest draws
    seen = longest = 0
    for batch in batches:
        longest = max(longest, batch_length(batch))
        for example in rebatch([batch], 1):
            key, seen = draw(), seen + 1
            if len(kept) < count:
                heapq.heappush(kept, (key, seen, map_tensors(Tensor.clone, example)))
            elif key > kept[0][0]:
                heapq.heapreplace(kept, (key, seen, map_tensors(Tensor.clone, example)))
        if is_stream and seen >= MOST_STREAMED:
            log(f"`batches` has no length, so only its first {seen:,} examples are sampled")
            break
    return list(rebatch([example for *_, example in sorted(kept)], longest))
