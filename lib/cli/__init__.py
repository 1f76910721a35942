"""The command line that all scripts share. What is imported here needs no PyTorch, so --help is quick."""

from . import values
from .entry import launch
from .flags import (
    add_data_flags,
    add_face_flags,
    add_head_flags,
    add_init_flags,
    add_latency_flags,
    add_loop_flags,
    add_model_flags,
    add_objective_flags,
    add_repeat_flags,
    add_run_flags,
    add_split_flags,
    add_training_flags,
    head_options,
    model_options,
)
from .parser import Args, Parser, find_recipe, pick
from .prune_flags import add_pruning_flags, add_target_flags

__all__ = [
    "Args",
    "Parser",
    "add_data_flags",
    "add_face_flags",
    "add_head_flags",
    "add_init_flags",
    "add_latency_flags",
    "add_loop_flags",
    "add_model_flags",
    "add_objective_flags",
    "add_pruning_flags",
    "add_repeat_flags",
    "add_run_flags",
    "add_split_flags",
    "add_target_flags",
    "add_training_flags",
    "find_recipe",
    "head_options",
    "launch",
    "model_options",
    "pick",
    "values",
]
