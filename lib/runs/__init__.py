"""The run folder and its records, and the tables over several runs: repeats, sweeps and gathered results."""

from .cache import cached_model, cached_rankings, reloaded_model
from .claiming import remove_empty_replacement
from .inputs import DataRecord
from .means import mean_table, write_results
from .results import read_results
from .resuming import folder_to_resume
from .run_files import files_of_run
from .run import OPTIMIZERS, Result, Run
from .sweep import finish_sweep, summarise_repeats, sweep_row, write_sweep
