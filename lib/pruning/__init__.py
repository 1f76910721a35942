"""Pruning, sparse training and quantisation. Score, allocation, pattern and schedule are parts that combine freely."""

from .admm import ADMM, Projection, admm_schedule
from .allocation import Target, choose, that_fit
from .masking import Gradual, Masking
from .patterns import Pattern
from .ratios import read_ratios
from .rewiring import METHODS, CosineDecay, DeepR, Rewiring, Rules, SparseTraining, restore_variance
from .schedule_file import ScheduleFile, read_schedule_file
from .scores import SCORES, Pruner, Scoring
from .selection import Selection, select
from .tied import Tied

__all__ = [
    "ADMM",
    "METHODS",
    "SCORES",
    "CosineDecay",
    "DeepR",
    "Gradual",
    "Masking",
    "Pattern",
    "Projection",
    "Pruner",
    "Rewiring",
    "Rules",
    "ScheduleFile",
    "Scoring",
    "Selection",
    "SparseTraining",
    "Target",
    "Tied",
    "admm_schedule",
    "choose",
    "read_ratios",
    "read_schedule_file",
    "restore_variance",
    "select",
    "that_fit",
]
