"""Training a smaller model on the outputs of its original alone."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch

from .. import distributed
from ..layers import BatchNorm, recalibrate, refresh_statistics
from ..models import Model
from ..pruning import Masking
from ..runs import Run
from ..tasks import Referee
from ..training import Distillation, DistillationSpec, M, TrainingSetup, training_cost

UNCHANGED = 1e-4  # a divergence below this


class _Recalibrating(Masking):
    def __init__(self, batch: Any) -> None:
        super().__init__()
        self.batch = batch

    def finalise(self, model: M) -> M:
        recalibrate(model := super().finalise(model), [self.batch])
        return model


@torch.no_grad()
def _with_statistics_of(model: Model, batch: Any) -> Model | None:
    """A copy that computes the same with this batch's BatchNorm statistics, if there is one."""
    if not any(isinstance(module, BatchNorm) for module in model.modules()):
        return None
    refresh_statistics(renewed := copy.deepcopy(model), [batch])
    recalibrate(renewed, [batch])
    return renewed if model.divergence(renewed(batch, raw=True), model.eval()(batch, raw=True)) < UNCHANGED else None


@dataclass(frozen=True)
class Distiller:
    """The model as it was competes with each epoch.

    Frozen BatchNorm layers magnify every step of a thin network, and batch statistics are noise that a frozen teacher
    does not have. So with a `statistics_batch`, teacher and student both normalise by each batch's own statistics,
    whose noise then cancels. The result has those of that batch, under which the teacher is the original.
    """

    training: TrainingSetup
    spec: DistillationSpec
    statistics_batch: Any = None

    @property
    def cost(self) -> int:
        """The work of one training, as `expect` counts it."""
        return training_cost(self.training.batches, self.training.loop.epochs)

    def __call__(self, student: Model, referee: Referee, images: int, run: Run | None) -> Model:
        teacher, method, batch = referee.original, Masking(), self.statistics_batch
        training = self.training.with_loop(keep_start=True)
        renewed = [] if batch is None else [_with_statistics_of(model, batch) for model in (teacher, student)]
        if renewed and renewed[0] and renewed[1]:
            teacher, student, method = renewed[0], renewed[1], _Recalibrating(batch)
            training = training.with_loop(freeze_batchnorm=False)
        objective = Distillation(training.objective, teacher, self.spec)
        objective.match_features(student, referee.batches[0])
        teacher.train(teacher is not referee.original)

        def validate(model: Model) -> dict[str, float]:
            return {"val_divergence": distributed.on_main(lambda: referee(model, images).divergence)}

        training = replace(training, objective=objective, validate=validate)
        return (training.stage(student, method, run) if run else training.fit(student, method, None)).model
