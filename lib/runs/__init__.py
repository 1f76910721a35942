"""The run folder and its records, and the tables over several runs: repeats, sweeps and gathered results."""

from .cache import cached_model, cached_rankings
from .means import mean_table, write_results
from .repeats import summarise_repeats
from .results import read_results
from .resuming import folder_to_resume
from .run import OPTIMIZERS, Result, Run, drop_empty_replacement
from .sweep import finish_sweep, sweep_row, write_sweep

__all__ = [
    "Result", "Run", "cached_model", "cached_rankings", "mean_table", "read_results", "write_results", "write_sweep",
]
