"""What a model costs, counted and timed."""

from .counts import count
from .throughput import bench_inference, bench_training

__all__ = ["bench_inference", "bench_training", "count"]
