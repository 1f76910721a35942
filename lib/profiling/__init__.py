"""What a model costs, counted and timed."""

from .counts import count
from .latency import latencies_ms, time_in_turns
from .throughput import bench_inference, bench_training

__all__ = ["bench_inference", "bench_training", "count", "latencies_ms", "time_in_turns"]
