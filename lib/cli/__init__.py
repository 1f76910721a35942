"""The command line that all scripts share: flags, recipes, sweeps and exit statuses."""

from ..utils import values
from .args import Args
from .entry import launch, open_run
from .groups import add_pruning_flags, add_run_flags, add_task_flags, add_training_flags
from .parser import Parser, flag_adder
from .sweeps import RepeatSpec, SweepPoint, repeatable
