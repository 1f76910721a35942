"""Fitness by fine-tuning, with successive halving (Jamieson and Talwalkar 2016) to spend the epochs well."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from .. import distributed
from ..classification import classifier_result, evaluate, evaluate_splits
from ..data import Data
from ..layers import recalibrate
from ..models import Classifier, ModelSpec, Weights, arch_to_json, starting_model, to_device
from ..runs import Run
from ..training import TrainingSetup
from ..utils import DivergedError, silence
from .candidates import Score
from .front import share_of
from .genetic import GeneticSpec


@dataclass(frozen=True)
class FineTuner:
    """How an architecture, remapped from some weights or taken from a supernet, is trained on one data set."""

    training: TrainingSetup
    model: ModelSpec
    calibration_images: int = 1024
    eval_batch_size: int = 128
    sync_bn: bool = False
    extract: Callable[[Any], Classifier] | None = None  # makes an architecture's network, in place of remapping

    @property
    def data(self) -> Data:
        """The data set that it trains on."""
        return self.training.batches.data

    @cached_property
    def calibration(self) -> list[Tensor]:
        """The batches that give a trained network its BatchNorm statistics."""
        return self.data.calibration(self.calibration_images)

    def _renew_statistics(self, model: Classifier) -> None:
        """A few steps do not bring a remapped network's statistics all the way to the new data. An extracted one
        began with this data's, and those of training suit it better than those of unaugmented images."""
        if not self.extract:
            recalibrate(model, self.calibration)

    def start(self, weights: Weights | None, arch: Any) -> Classifier:
        """Return the remapped network. Its BatchNorm statistics are recomputed after training, so not here."""
        if self.extract:
            return self.extract(arch).train()
        options = self.model.options | {"arch": arch_to_json(arch)}
        return starting_model(replace(self.model, options=options, calibration_images=0), self.data, weights)

    def _validate(self, model: Classifier) -> dict[str, float]:
        self._renew_statistics(model)
        return evaluate_splits(model, {"val_": self.data.val}, self.eval_batch_size)

    def score(self, weights: Weights | None, arch: Any, epochs: int) -> Score:
        """Train on this rank alone, and keep only the score, so that memory stays flat over many candidates."""
        assert self.data.val is not None
        full = self.training

        def schedule(step: int) -> float:
            return full.schedule(step * full.loop.epochs // max(1, epochs))  # a short training has the same shape

        with distributed.alone(), silence():
            model = to_device(self.start(weights, arch), self.data.train.device)
            try:
                model = replace(full, schedule=schedule).with_loop(epochs=epochs).fit(model, None, None).model
            except DivergedError:
                return Score(0.0, math.inf, epochs)
            self._renew_statistics(model)
            accuracy = evaluate(model, self.data.val, self.eval_batch_size)
        return Score(accuracy.top1, math.inf if math.isnan(accuracy.loss) else accuracy.loss, epochs)

    def train(self, weights: Weights | None, arch: Any, run: Run) -> tuple[Classifier, dict[str, float]]:
        """Train on all ranks for all the epochs, in a run that can resume. Returns the model and its result."""
        model = to_device(self.start(weights, arch), self.data.train.device, self.sync_bn)
        outcome = self.training.fit(model, None, run, evaluate=self._validate)
        test = evaluate(outcome.model, self.data.test, self.eval_batch_size)
        result = classifier_result(outcome.model, self.data, test, outcome.row.get(self.data.val_key)) | outcome.timing
        return outcome.model, run.finish(result)


@dataclass(frozen=True)
class SuccessiveHalving:
    """All candidates get a short training, the best 1/`factor` of them one `factor` times as long, and so on up to
    `epochs`. Each training starts afresh with a whole schedule of its own. A factor of 1 gives all the full epochs."""

    epochs: int
    factor: int = 3

    def rungs(self, candidates: int) -> list[tuple[int, int]]:
        """Return how many candidates train for how many epochs. A last survivor gets the full length."""
        lengths = [self.epochs]
        while self.factor > 1 and lengths[0] > 1:
            lengths.insert(0, max(1, round(lengths[0] / self.factor)))
        counts = [math.ceil(candidates / self.factor**rung) for rung in range(len(lengths))]
        return [(n, length) for n, length in zip(counts, lengths, strict=True) if n > 1 or length == self.epochs]

    def __call__(self, fitness: Callable[[Sequence[Any], int], Sequence[Score]], archs: Sequence[Any]) -> list[Score]:
        scores: dict[Any, Score] = {}
        ranked = list(archs)
        for count, epochs in self.rungs(len(archs)):
            scores.update(zip(ranked[:count], fitness(ranked[:count], epochs), strict=True))
            ranked.sort(key=lambda arch: scores[arch].merit, reverse=True)
        return [scores[arch] for arch in archs]

    def trainings(self, spec: GeneticSpec, front: int | None = None) -> int:
        """Return how many trainings a search takes."""
        sizes = (size for number in range(front or 1) for size in share_of(spec, number, front or 1).sizes())
        return sum(count for size in sizes for count, _ in self.rungs(size))
