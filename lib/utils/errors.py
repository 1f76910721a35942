"""The error that stands for a user's mistake, and helpers that word it."""

import difflib
from collections.abc import Collection, Iterable


class UserError(ValueError):
    """A mistake that the user can mend. A script prints it as one line and exits with status 2."""


class DivergedError(UserError):
    """Training has left the finite numbers."""


class FailedRunError(UserError):
    """A run has ended and written its files, but has not reached its goal."""


class WriteError(UserError):
    """A file could not be written. The run can be resumed once there is room."""


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether the error is a failed allocation, on the CPU or a GPU."""
    words = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED")
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and any(w in str(error) for w in words))


def is_hardware_error(error: BaseException) -> bool:
    """Return whether a forward pass failed because of the machine, and not of its network or its images."""
    return is_out_of_memory(error) or any(words in str(error) for words in ("CUDA error", "CUBLAS_", "CUDNN_"))


def suggest(word: str, known: Iterable[str], question: str = "did you mean") -> str:
    """Return '; did you mean X?' for the nearest known word, or an empty string."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f"; {question} {nearest[0]}?" if nearest else ""


def suggest_or_list(word: str, known: Collection[str]) -> str:
    """Return '; did you mean X?' for the nearest known word, or else '; give A, B, C'."""
    return suggest(word, known) or f"; give {', '.join(known)}"


def format_list(items: Iterable[object], limit: int = 5) -> str:
    """Join the first `limit` items with commas, and say how many more there are."""
    names = [str(item) for item in items]
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, or else its type's name."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def cannot_write(what: object, error: BaseException) -> WriteError:
    """Return the error for a write that has failed. PyTorch raises its own error on top of the system's."""
    cause = next((e.strerror for e in (error, error.__context__) if isinstance(e, OSError)), None) or first_line(error)
    return WriteError(f"cannot write {what} ({cause}); free some disk space or raise `ulimit -f`, then --resume")
