"""How a search scores its candidates and makes its winners, and the way that needs no training: inheritance."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache

import torch

from .. import distributed
from ..data import Split
from ..genes import Genes
from ..models import Model
from ..runs import Result, Run
from ..tasks import PictureTask
from ..utils import UserError, log, true_float32
from .candidates import Score
from .genetic import GeneticSpec
from .space import Scorer, Space

SharedScores = Callable[[Sequence[Genes], int], Sequence[Score]]  # `Fitness.scores`, by all ranks and only once each


class Divergence:
    """Scores models by how far their outputs are from the original's. That needs no labels, is far less noisy than
    accuracy, and stays honest on images that the original was trained on."""

    @torch.no_grad()
    @true_float32()
    def __init__(self, task: PictureTask, original: Model, val: Split) -> None:
        self.task, self.original = task, original.eval()
        self.batches = [(images, labels, original(images)) for images, labels in val.batches(task.spec.eval_batch_size)]
        if not self.batches:
            raise UserError("none of the validation pictures could be read; check the files")
        self.temperature = original.own_temperature(torch.cat([outputs for *_, outputs in self.batches]))

    @torch.no_grad()
    @true_float32()
    def __call__(self, model: Model) -> Score:
        sums = model.mean.new_zeros(2)
        for images, labels, wanted in self.batches:
            outputs = model.eval()(images)
            loss = self.original.distillation_loss(outputs, wanted, self.temperature) / self.temperature**2
            sums += torch.stack([self.task.score(outputs, labels).sum(), loss * len(labels)])
        count = sum(len(labels) for _, labels, _ in self.batches)
        score, divergence = (total / count for total in sums.tolist())
        return Score(score, divergence=divergence if math.isfinite(divergence) else math.inf)


class Fitness(ABC):
    """What a Search needs to know of how networks get their weights."""

    task: PictureTask
    scored_together = 1  # candidates, by each rank between two saves

    @abstractmethod
    def scores(self, networks: Sequence[Genes], epochs: int) -> Sequence[Score]:
        """Score networks on this rank alone, after so many epochs of training."""

    @abstractmethod
    def make(self, genes: Genes, score: Score, run: Run, name: str) -> tuple[Model, Result]:
        """Return a candidate's model and its result. Any training goes into the run's subfolder `name`."""

    def race(self, scores: SharedScores, networks: Sequence[Genes]) -> Sequence[Score]:
        """Return the scores of one generation."""
        return scores(networks, 0)

    def evaluations(self, spec: GeneticSpec, front: int | None) -> int:
        """Return how many scores one round of a search takes."""
        return sum(spec.sizes())

    def judge(self, genes: Genes) -> Score | None:
        """Return a score that is too slow for all candidates, if there is one. All ranks must call it."""
        return None

    def after_round(self, winner: Genes, run: Run, number: int) -> None:  # noqa: B027
        """Prepare the next round of a search, which starts from this winner."""

    def speed(self, candidates: int, seconds: float) -> Result:
        """Return its keys of result.json, for a search that has scored so many candidates."""
        return {}


class Inheritance(Fitness):
    """Scores a candidate with the weights that its supernet gives it, on so many validation images, or by a `table`."""

    def __init__(self, space: Space, task: PictureTask, images: int | None = None, table: Scorer | None = None) -> None:
        self.task, self.scored_together = task, space.scored_together
        self.val = None if table else task.held_out_images().sample(images)
        if table:
            table([space.largest(), space.smallest()])  # refuses the table of another space
            self._scorer = table
        else:
            assert self.val
            log(f"scoring candidates on {len(self.val)} validation images")
            with distributed.alone():
                self._scorer = space.scorer(task, self.val)
        self._extract, self._judge = cache(space.extract), space.judge(task)

    @distributed.alone()
    def scores(self, networks: Sequence[Genes], epochs: int) -> Sequence[Score]:
        return self._scorer(networks)

    def judge(self, genes: Genes) -> Score | None:
        return self._judge(self._extract(genes)) if self._judge else None

    def make(self, genes: Genes, score: Score, run: Run, name: str) -> tuple[Model, Result]:
        model, score = self._extract(genes), self.judge(genes) or score
        divergence = {} if score.divergence is None else {"val_divergence": score.divergence}
        return model, self.task.result(model, score.fitness) | divergence

    def speed(self, candidates: int, seconds: float) -> Result:
        return {"train_seconds": 0.0} | (
            {"images_per_second": candidates * len(self.val) / seconds} if self.val else {}
        )
