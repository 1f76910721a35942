"""Pruning, sparse training and quantisation. Score, allocation, pattern and schedule are parts that combine freely."""

from .admm import ADMM, Projection, admm_schedule
from .allocation import Target, choose, that_fit
from .channels import remove_channels, scan_sensitivity
from .compression import Compression, clean, removable
from .deepspeed import DeepSpeedConfig, read_deepspeed_config
from .gates import Gated, Gates, MaskSTE
from .groups import find_groups
from .hints import Hinted, last_shared_map
from .importance import IMPORTANCE, Evidence, Ranking
from .masking import Gradual, Masking
from .oneshot import prune_oneshot
from .patterns import Pattern
from .ratios import read_ratios
from .rewiring import METHODS, CosineDecay, DeepR, Rewiring, Rules, SparseTraining, restore_variance
from .schedule_file import ScheduleFile, read_schedule_file
from .scores import SCORES, Pruner, Scoring
from .selection import Selection, select
from .shrinking import Shrinking
from .surgery import Costs, Group, masked, pack
from .techniques import plan
from .tied import Tied
from .widths import Widths

__all__ = [
    "ADMM",
    "IMPORTANCE",
    "METHODS",
    "SCORES",
    "Compression",
    "CosineDecay",
    "Costs",
    "DeepR",
    "DeepSpeedConfig",
    "Evidence",
    "Gated",
    "Gates",
    "Gradual",
    "Group",
    "Hinted",
    "MaskSTE",
    "Masking",
    "Pattern",
    "Projection",
    "Pruner",
    "Ranking",
    "Rewiring",
    "Rules",
    "ScheduleFile",
    "Scoring",
    "Selection",
    "Shrinking",
    "SparseTraining",
    "Target",
    "Tied",
    "Widths",
    "admm_schedule",
    "choose",
    "clean",
    "find_groups",
    "last_shared_map",
    "masked",
    "pack",
    "plan",
    "prune_oneshot",
    "read_deepspeed_config",
    "read_ratios",
    "read_schedule_file",
    "removable",
    "remove_channels",
    "restore_variance",
    "scan_sensitivity",
    "select",
    "that_fit",
]
