"""The error that stands for a user's mistake, and helpers that word it."""

import difflib
from collections.abc import Iterable

__all__ = ["UserError", "some", "suggest"]


class UserError(ValueError):
    """A mistake that the user can mend. A script prints it as one line and exits with status 2."""


class DivergedError(UserError):
    """Training has left the finite numbers."""


def is_out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED")
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and any(w in str(error) for w in words))


def is_the_machines(error: BaseException) -> bool:
    """Whether a forward pass failed for another reason than its network and its images."""
    return is_out_of_memory(error) or any(words in str(error) for words in ("CUDA error", "CUBLAS_", "CUDNN_"))


def suggest(word: str, known: Iterable[str]) -> str:
    """'; did you mean X?' for the nearest known word, or nothing."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean {nearest[0]}?" if nearest else ""


def some(items: Iterable[object], most: int = 5) -> str:
    """The first few items, and how many more there are."""
    names = [str(item) for item in items]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
