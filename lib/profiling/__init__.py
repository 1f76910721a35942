"""What a model costs, counted and timed."""

from .counts import count
from .latency import Stopwatch, latencies_ms, time_in_turns, time_models
from .layers import LayerProfile, profile_layers
from .throughput import bench_inference, bench_training

__all__ = [
    "LayerProfile",
    "Stopwatch",
    "bench_inference",
    "bench_training",
    "count",
    "latencies_ms",
    "profile_layers",
    "time_in_turns",
    "time_models",
]
