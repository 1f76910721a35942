"""Pruning, sparse training and quantisation. Score, allocation, pattern and schedule are parts that combine freely."""

from .compression.deepspeed import DeepSpeedConfig, read_deepspeed_config
from .compression.method import Compression, clean_compressed, removable_groups
from .compression.techniques import plan_compression
from .oneshot import prune_oneshot
from .reports import layer_rows, log_density, report_savings, write_widths
from .sparse.activity import class_activity, estimate_speedup, write_features
from .sparse.rewiring import (
    SPARSE_METHODS, CosineDecay, DeepR, Rewiring, RewiringRules, SparseTraining, restore_variance,
)
from .sparse.rules import GROW, PRUNE, REDISTRIBUTE, SparseLayer
from .sparse.schedule_file import ScheduleFile, read_schedule_file
from .sparse.tied import TiedWeights
from .structured.channels import remove_channels, surviving_outputs
from .structured.costs import CostFormula
from .structured.feature_distillation import (
    FeatureDistillation, feature_error, last_feature_map, last_unpruned_feature_map,
)
from .structured.gate_phases import GatePhases
from .structured.gates import ChannelGates, GatePenalty, MaskSTE
from .structured.groups import PARTS, find_groups, find_parts
from .structured.importance import IMPORTANCE, importance_function
from .structured.ranking import ImportanceInputs, Ranking
from .structured.refit import QuickRefit
from .structured.repairs import held_out_count, hold_out_examples, output_changes, require_examples
from .structured.sensitivity import scan_sensitivity, write_sensitivity
from .structured.surgery import ChannelGroup, mask_channels, pack_channels, surviving_entries
from .structured.widths import WidthChooser
from .unstructured.admm import ADMM, Projection, admm_schedule
from .unstructured.allocation import SparsityTarget, choose_masks, prunable_tensors
from .unstructured.masking import GradualPruning, Masking
from .unstructured.patterns import Pattern
from .unstructured.ratio_file import read_ratios
from .unstructured.scores import SCORES, Pruner, ScoreInputs
from .unstructured.selection import Selection, select_tensors

__all__ = [
    "ADMM", "GROW", "IMPORTANCE", "PARTS", "PRUNE", "REDISTRIBUTE", "SCORES", "SPARSE_METHODS", "ChannelGates",
    "ChannelGroup", "Compression", "CosineDecay", "CostFormula", "DeepR", "DeepSpeedConfig", "FeatureDistillation",
    "GatePenalty", "GatePhases", "GradualPruning", "ImportanceInputs", "MaskSTE", "Masking", "Pattern", "Projection",
    "Pruner", "Ranking", "Rewiring", "RewiringRules", "ScheduleFile", "ScoreInputs", "Selection", "SparseLayer",
    "SparseTraining", "SparsityTarget", "TiedWeights", "WidthChooser", "admm_schedule", "choose_masks",
    "class_activity", "clean_compressed", "estimate_speedup", "find_groups", "find_parts", "importance_function",
    "last_feature_map", "last_unpruned_feature_map", "layer_rows", "log_density", "mask_channels", "pack_channels",
    "plan_compression", "prunable_tensors", "prune_oneshot", "read_deepspeed_config", "read_ratios",
    "read_schedule_file", "removable_groups", "remove_channels", "report_savings", "restore_variance",
    "scan_sensitivity", "select_tensors", "write_features", "write_sensitivity", "write_widths",
]
