"""What every package needs: errors, the log, files, flags, seeds, plots, and users' FILE.py:FUNCTION."""

from .average_precision import mean_average_precision, weighted_mean_average_precision
from .checkpoint_files import FORMAT_VERSION, check_checkpoint, is_checkpoint, read_checkpoint, write_checkpoint
from .dict_types import CardFields, Edits, Figures, JsonObject, Options, SavedState, Settings
from .documents import find_recipe, read_document
from .errors import (
    DivergedError, FailedRunError, UserError, WriteError, cannot_write, first_line, format_list, is_hardware_error,
    is_out_of_memory, suggest, suggest_or_list,
)
from .files import (
    atomic, is_export, model_file, read_bytes, read_json, read_text, template, write_json, write_listeners,
    write_text,
)
from .flags import flag, flag_name, same_as_flag
from .intervals import (
    EACH_END, describe_accuracy, describe_score, interval_of_share, margin, mean_interval, scored_key, tango_bound,
    wilson_interval,
)
from .logger import format_count, log, log_to, own_warnings, silence, warn, warnings_so_far
from .migrations import (
    OUTPUT_FOLDERS, WRITTEN_BY, files_by_name, migrate_config, migrate_record, migrate_settings, migrate_summary,
)
from .nests import (
    alike_examples, batch_length, examples_of, leading, map_tensors, names_in, rebatch, refilled, tensors_in,
)
from .precision import true_float32
from .progress import Progress, end_progress, expect, operation, report_progress
from .rows import Rows
from .run_headers import finished_model_file, header, owner_of, script_of
from .seeds import derive_seed, generator, seed_torch
from .tables import Columns, format_table, to_latex, to_markdown, to_table, write_csv
from .tensor_files import StandIn, pickled_code_error, read_tensors
from .user_code import is_user_code, load_function
