"""How a search scores its candidates and makes its winners, and the way that needs no training: inheritance."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence

from .. import distributed
from ..genes import Genes
from ..models import Model
from ..runs import Result, Run
from ..tasks import Judge, PictureTask
from ..utils import log
from .candidates import Score
from .genetic import GeneticSpec
from .space import Scorer, Space, validation_score

SharedScores = Callable[[Sequence[Genes], int], Sequence[Score]]  # `Fitness.scores`, by all ranks and only once each


class Fitness(ABC):
    """What a Search needs to know of how networks get their weights."""

    task: Judge
    scored_together = 1  # candidates, by each rank between two saves
    unit_cost = 1  # of a score, or of each epoch in it: passes of one image

    @abstractmethod
    def scores(self, networks: Sequence[Genes], effort: int) -> Sequence[Score]:
        """Score networks on this rank alone, with a Score's `effort`: after so many epochs, or on so many images."""

    @abstractmethod
    def make(self, genes: Genes, score: Score, run: Run, name: str) -> tuple[Model, Result]:
        """Return a candidate's model and its result. Any training goes into the run's subfolder `name`."""

    def race(self, scores: SharedScores, networks: Sequence[Genes]) -> Sequence[Score]:
        """Return the scores of one generation."""
        return scores(networks, 0)

    def cost(self, genes: Genes, effort: int) -> float:
        """Return the work of one score, as `expect` counts it."""
        return self.unit_cost

    def round_cost(self, spec: GeneticSpec, front: int | None) -> float:
        """Return the `cost` of all scores in one round of a search."""
        return sum(spec.sizes()) * self.unit_cost

    def finalist_costs(self) -> Counter[str]:
        """Return what to `expect` of each model that is made."""
        return Counter(score=self.unit_cost)

    def of_original(self, model: Model) -> Score | None:
        """Return the score of the model that the search starts from, if it has one. All ranks must call it."""
        if model.card.untrained_head or not isinstance(self.task, PictureTask):
            return None
        return validation_score(self.task, model, self.task.held_out_images())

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
            self.unit_cost = len(self.val)
            log(f"scoring candidates on {len(self.val)} validation images")
            with distributed.alone():
                self._scorer = space.scorer(task, self.val)
        self.space = space

    @distributed.alone()
    def scores(self, networks: Sequence[Genes], effort: int) -> Sequence[Score]:
        return self._scorer(networks)

    def of_original(self, model: Model) -> Score:
        return distributed.on_main(lambda: self.scores([self.space.largest()], 0)[0])

    def make(self, genes: Genes, score: Score, run: Run, name: str) -> tuple[Model, Result]:
        model = self.space.extract(genes)
        return model, self.task.result(model, score.fitness)

    def speed(self, candidates: int, seconds: float) -> Result:
        return {"train_seconds": 0.0} | (
            {"images_per_second": candidates * len(self.val) / seconds} if self.val else {}
        )
