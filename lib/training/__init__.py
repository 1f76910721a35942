"""The one training loop and its step, what plugs into them (an objective and a method), and the optimisers."""

from .evaluator import Evaluator
from .loop import Batches, LoopSpec, Outcome, choosing_metric, last_epoch, train, validation_score
from .metric_logger import Row
from .optimizers import MANY_IMAGES, OptimizerSpec, build_optimizer, suitable_optimizer
from .setup import TrainingSetup
from .precision import autocast_type, has_native_bf16
from .step import Batch, Loss, M, Method, Objective, Stepper, StepSpec

__all__ = [
    "MANY_IMAGES", "Batch", "Batches", "Evaluator", "LoopSpec", "Loss", "Method", "Objective", "OptimizerSpec", "Outcome",
    "StepSpec", "TrainingSetup", "build_optimizer", "last_epoch", "suitable_optimizer", "train",
]
