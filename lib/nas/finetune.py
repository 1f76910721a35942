"""Fitness by fine-tuning, with successive halving (Jamieson and Talwalkar 2016) to spend the epochs well."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from .. import distributed
from ..genes import Genes
from ..layers import recalibrate
from ..models import Model, ModelSpec, Weights, starting_model, to_device
from ..runs import Result, Run
from ..tasks import PictureTask
from ..training import Row, TrainingSetup, training_cost
from ..utils import DivergedError, log, silence
from .candidates import Score
from .fitness import CachedScorer, Fitness
from .resnet import ResNetSpace
from .space import Space, validation_score


@dataclass
class FineTuner:
    """Trains the subnets that a space extracts, on one task's data."""

    space: Space
    task: PictureTask
    training: TrainingSetup

    def start(self, genes: Genes) -> Model:
        """Return a network before its training."""
        return self.space.extract(genes).train()

    def starting_architecture(self) -> Genes | None:
        """Return the genes of the starting weights, unless those are a supernet's."""
        return None

    def finish(self, model: Model) -> None:
        """Make a trained network ready to be scored."""

    def score(self, genes: Genes, epochs: int) -> Score:
        """Train on this rank alone, and keep only the score, so that memory stays flat over many candidates."""
        full = self.training

        def schedule(step: int) -> float:
            return full.schedule(step * full.loop.epochs // max(1, epochs))  # a short training has the same shape

        with distributed.alone(), silence():
            model = to_device(self.start(genes), self.task.device)
            try:
                model = replace(full, schedule=schedule).with_loop(epochs=epochs).fit(model, None, None).model
            except DivergedError:
                lowest = -math.inf if self.task.targets else 0.0  # a score of numbers, such as r2, may be negative
                worst = math.inf if self.task.is_error else lowest
                return Score(worst, math.inf, epochs, is_error=self.task.is_error)
            self.finish(model)
            return validation_score(self.task, model, self.task.held_out_images(), epochs)

    def train(self, genes: Genes, run: Run) -> tuple[Model, Result]:
        """Train on all ranks for all the epochs, in a run that can resume. Returns the model and its result."""
        task = self.task

        def validate(model: Model) -> Row:
            self.finish(model)
            return task.evaluate(model, task.data.val).metrics("val_") if task.data.val else {}

        model = to_device(self.start(genes), task.device, task.start.spec.sync_bn)
        outcome = self.training.fit(model, None, run, evaluate=validate)
        return outcome.model, run.finish(task.result(outcome.model, outcome.row.get(task.val_key)) | outcome.timing)


@dataclass
class RemappingTuner(FineTuner):
    """Trains resnet_nas networks that are remapped from some weights."""

    model: ModelSpec
    weights: Weights
    calibration_images: int

    @cached_property
    def calibration(self) -> list[Tensor]:
        """The batches that give a trained network its BatchNorm statistics."""
        return self.task.data.calibration(self.calibration_images)

    def start(self, genes: Genes) -> Model:
        options = self.model.options | {"arch": self.space.describe(genes)}
        return starting_model(replace(self.model, options=options), self.task.data, self.weights)

    def starting_architecture(self) -> Genes | None:
        assert isinstance(self.space, ResNetSpace)
        return None if self.weights.is_supernet else self.space.supernet_genes()

    def finish(self, model: Model) -> None:
        """A few steps do not bring a remapped network's statistics all the way to the new data."""
        recalibrate(model, self.calibration)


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

    def __call__(self, fitness: CachedScorer, networks: Sequence[Genes]) -> list[Score]:
        scores: dict[Genes, Score] = {}
        ranked = list(networks)
        for count, epochs in self.rungs(len(networks)):
            scores.update(zip(ranked[:count], fitness(ranked[:count], epochs), strict=True))
            ranked.sort(key=lambda genes: scores[genes].sort_key, reverse=True)
        return [scores[genes] for genes in networks]


class FineTuningFitness(Fitness):
    """Scores a candidate after a short training on the target data."""

    def __init__(self, tuner: FineTuner, halving: SuccessiveHalving) -> None:
        super().__init__(tuner.space, tuner.task)
        self.tuner, self.halving = tuner, halving
        self.unit_cost = training_cost(tuner.training.batches, 1)

    def scores(self, networks: Sequence[Genes], effort: int) -> list[Score]:
        return [self.tuner.score(genes, effort) for genes in networks]

    def score_in_rounds(self, scores: CachedScorer, networks: Sequence[Genes]) -> list[Score]:
        return self.halving(scores, networks)

    def cost(self, genes: Genes, effort: int) -> float:
        return effort * self.unit_cost

    def cost_of_generations(self, sizes: Sequence[int]) -> float:
        return self.unit_cost * sum(count * epochs for size in sizes for count, epochs in self.halving.rungs(size))

    def finalist_costs(self) -> Counter[str]:
        return Counter(training=self.halving.epochs * self.unit_cost)

    def make(self, genes: Genes, score: Score, run: Run, name: str) -> tuple[Model, Result]:
        log(f"fine-tuning {name} on the target data")
        return self.tuner.train(genes, run.inner(name))
