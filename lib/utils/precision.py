"""Computing in full float32, whatever the program has set."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch


def _precision_owners() -> list[Any]:
    """All that have an `fp32_precision`. Setting a parent's sets its children's, so the parents come first."""
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    return [
        backends,
        cudnn,
        mkldnn,
        backends.cuda.matmul,
        cudnn.conv,
        cudnn.rnn,
        mkldnn.matmul,
        mkldnn.conv,
        mkldnn.rnn,
    ]


@contextmanager
def true_float32() -> Iterator[None]:
    """Turn off rounding to TF32 or bfloat16, and cuDNN's choice of algorithms by timing, which differs between runs.

    PyTorch has an older and a newer set of switches. It refuses to read the older where the two disagree, and its
    exporter does read them, so both are set and both are restored.
    """
    cudnn, owners = torch.backends.cudnn, _precision_owners()
    benchmark, precisions = cudnn.benchmark, [owner.fp32_precision for owner in owners]
    allow_tf32, matmul_precision = True, "highest"  # PyTorch's defaults
    with suppress(RuntimeError):
        allow_tf32 = cudnn.allow_tf32
    with suppress(RuntimeError):
        matmul_precision = torch.get_float32_matmul_precision()
    for owner in owners:
        owner.fp32_precision = "none"
    cudnn.benchmark = cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.allow_tf32 = benchmark, allow_tf32
        torch.set_float32_matmul_precision(matmul_precision)
        for owner, precision in zip(owners, precisions, strict=True):
            if owner.fp32_precision != precision:
                owner.fp32_precision = precision
