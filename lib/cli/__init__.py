"""The command line that all scripts share: the flags, what each group of them builds, and exit statuses."""

from . import values
from .args import Args
from .builders import (
    build_evaluator, build_objective, calibration_batches, face_test_set, load_dataset, load_or_build_model,
    log_setup, repair_images, training_batches, with_calibration_default, with_model_defaults, with_optimizer_defaults,
    with_teacher,
)
from .entry import launch
from .flags import (
    add_data_flags, add_face_flags, add_head_flags, add_init_flags, add_latency_flags, add_loop_flags, add_model_flags,
    add_objective_flags, add_repeat_flags, add_run_flags, add_split_flags, add_training_flags,
)
from .help import flag_adder
from .parser import Parser
from .profiled_models import ProfiledModel, load_profiled_models
from .pruning_flags import add_pruning_flags, add_target_flags
from .pruning_steps import pretrain, rank_by_error, sparsity_target, starts_trained, stopwatch
from .recipes import find_recipe
from .running import benchmark, open_run
from .specs import (
    batch_spec, data_spec, face_spec, head_options, loop_spec, model_options, model_spec, optimizer_spec, schedule_spec,
)
from .sweeps import SweepPoint, repeatable
from .trained_models import trained_classifier
from .unused_flags import flags_added_by

__all__ = [
    "Args",
    "Parser",
    "ProfiledModel",
    "SweepPoint",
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
    "batch_spec",
    "benchmark",
    "build_evaluator",
    "build_objective",
    "calibration_batches",
    "data_spec",
    "face_spec",
    "face_test_set",
    "find_recipe",
    "flag_adder",
    "flags_added_by",
    "head_options",
    "launch",
    "load_dataset",
    "load_or_build_model",
    "load_profiled_models",
    "log_setup",
    "loop_spec",
    "model_options",
    "model_spec",
    "open_run",
    "optimizer_spec",
    "pretrain",
    "rank_by_error",
    "repair_images",
    "repeatable",
    "schedule_spec",
    "sparsity_target",
    "starts_trained",
    "stopwatch",
    "trained_classifier",
    "training_batches",
    "values",
    "with_calibration_default",
    "with_model_defaults",
    "with_optimizer_defaults",
    "with_teacher",
]
