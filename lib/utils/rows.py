"""Collecting the outputs of many batches."""

from torch import Tensor


class Rows:
    """Joins the rows of many batches in one block of memory, which has room for `most` of them.

    A list of small tensors would lie between the freed batches, and each one would keep a batch's memory from reuse.
    """

    def __init__(self, most: int) -> None:
        self._most, self._count = most, 0
        self._block: Tensor | None = None

    def append(self, rows: Tensor) -> None:
        """Copy a batch's rows to the end."""
        if self._block is None:
            self._block = rows.new_empty(self._most, *rows.shape[1:])
        self._block[self._count : self._count + len(rows)] = rows
        self._count += len(rows)

    def joined(self) -> Tensor:
        """Return all the rows so far."""
        assert self._block is not None
        return self._block[: self._count]
