"""What a model costs, counted and timed, and budgets on that."""

from .budget import Budget, BudgetSpec, LatencyLimit
from .comparison import TimedModel, compare, log_batches
from ..models import MacCounter, cost_of, count, describe_cost, weight_uses
from .latency import Stopwatch, TimingSpec, cpu_name, on_threads, time_ms, time_in_turns
from .layers import profile_layers
from .no_faster import NO_FASTER, why_smaller_is_no_faster
from .report import log_comparison, log_layers, plot_comparison, plot_layers
from .throughput import BenchSpec, benchmark
