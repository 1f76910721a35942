"""The command line that all scripts share. Nothing here imports torch, so --help and typing errors answer at once."""

from . import values
from .entry import launch
from .flags import (
    add_data_flags,
    add_head_flags,
    add_init_flags,
    add_model_flags,
    add_run_flags,
    add_training_flags,
    head_options,
    model_options,
)
from .parser import Args, Parser, pick

__all__ = [
    "Args",
    "Parser",
    "add_data_flags",
    "add_head_flags",
    "add_init_flags",
    "add_model_flags",
    "add_run_flags",
    "add_training_flags",
    "head_options",
    "launch",
    "model_options",
    "pick",
    "values",
]
