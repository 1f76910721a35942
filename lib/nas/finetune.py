"""Fitness by fine-tuning, with successive halving (Jamieson and Talwalkar 2016) to spend the epochs well."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from .. import distributed
from ..checkpoint import save_model
from ..data import Data, TrainingBatches
from ..errors import DivergedError
from ..evaluation import evaluate, recalibrate
from ..log import silence
from ..loop import LoopSpec, Outcome, train
from ..models import Classifier, ModelSpec, place, starting_model
from ..models.architecture import Arch, arch_to_json
from ..optim import OptimizerSpec, build_optimizer
from ..results import classifier_result
from ..run import Run
from ..schedulers import ScheduleSpec, build_schedule
from ..step import Objective
from ..weights import Weights
from .candidates import Score

__all__ = ["FineTuning", "SuccessiveHalving"]


@dataclass(frozen=True)
class FineTuning:
    """How an architecture, remapped from some weights, is trained on one data set."""

    batches: TrainingBatches
    model: ModelSpec
    objective: Objective
    optimizer: OptimizerSpec
    schedule: ScheduleSpec
    loop: LoopSpec
    calibration_images: int = 1024
    eval_batch_size: int = 128
    sync_bn: bool = False

    @property
    def data(self) -> Data:
        return self.batches.data

    @cached_property
    def calibration(self) -> list[Tensor]:
        return self.data.calibration(self.calibration_images)

    def start(self, weights: Weights, arch: Arch) -> Classifier:
        """The remapped network. Its BatchNorm statistics are recomputed after training, so not here."""
        options = self.model.options | {"arch": arch_to_json(arch)}
        return starting_model(
            dataclasses.replace(self.model, options=options, calibration_images=0), self.data, weights
        )

    def _fit(self, weights: Weights, arch: Arch, epochs: int, run: Run | None) -> Outcome[Classifier]:
        data, batches = self.data, self.batches
        model = place(self.start(weights, arch), data.train.device, self.sync_bn and run is not None)
        whole = build_schedule(self.schedule, len(batches))

        def schedule(step: int) -> float:
            return whole(step * self.loop.epochs // max(1, epochs))  # a short training has the same shape

        def validate(model: Classifier) -> dict[str, float]:
            if run is None:  # a candidate is scored once, at its end
                return {}
            recalibrate(model, self.calibration)
            return evaluate(model, data.val, self.eval_batch_size).figures("val_") if data.val else {}

        def export(model: Classifier) -> None:
            if run is not None:
                save_model(model, run.folder / "model.pt")

        optimizer, loop = build_optimizer(model, self.optimizer), dataclasses.replace(self.loop, epochs=epochs)
        return train(model, self.objective, batches, optimizer, schedule, loop, run, evaluate=validate, export=export)

    def score(self, weights: Weights, arch: Arch, epochs: int) -> Score:
        """On this rank alone. Nothing is kept but the score, so memory stays flat over any number of candidates."""
        assert self.data.val is not None
        with distributed.alone(), silence():
            try:
                model = self._fit(weights, arch, epochs, None).model
            except DivergedError:
                return Score(0.0, math.inf, epochs)
            # A few steps do not bring the running statistics all the way to the new data.
            recalibrate(model, self.calibration)
            accuracy = evaluate(model, self.data.val, self.eval_batch_size)
        return Score(accuracy.top1, math.inf if math.isnan(accuracy.loss) else accuracy.loss, epochs)

    def train(self, weights: Weights, arch: Arch, run: Run) -> tuple[Classifier, dict[str, float]]:
        """On all ranks, for all the epochs, in a run that can resume. Returns the model and its result."""
        outcome = self._fit(weights, arch, self.loop.epochs, run)
        test = evaluate(outcome.model, self.data.test, self.eval_batch_size)
        result = classifier_result(outcome.model, self.data, test, outcome.row.get("val_top1")) | outcome.timing
        run.finish(result)
        return outcome.model, result


@dataclass(frozen=True)
class SuccessiveHalving:
    """All candidates get a short training, the best 1/`factor` of them one `factor` times as long, and so on up to
    `epochs`. Each training starts afresh with a whole schedule of its own. A factor of 1 gives all the full epochs."""

    epochs: int
    factor: int = 3

    def rungs(self, candidates: int) -> list[tuple[int, int]]:
        """How many candidates train for how many epochs. A last survivor goes straight to the full length."""
        lengths = [self.epochs]
        while self.factor > 1 and lengths[0] > 1:
            lengths.insert(0, max(1, round(lengths[0] / self.factor)))
        counts = [math.ceil(candidates / self.factor**rung) for rung in range(len(lengths))]
        return [(n, length) for n, length in zip(counts, lengths, strict=True) if n > 1 or length == self.epochs]

    def __call__(self, fitness: Callable[[Sequence[Arch], int], Sequence[Score]], archs: Sequence[Arch]) -> list[Score]:
        scores: dict[Arch, Score] = {}
        ranked = list(archs)
        for count, epochs in self.rungs(len(archs)):
            scores.update(zip(ranked[:count], fitness(ranked[:count], epochs), strict=True))
            ranked.sort(key=lambda arch: scores[arch].merit, reverse=True)
        return [scores[arch] for arch in archs]
