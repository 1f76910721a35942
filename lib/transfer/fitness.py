"""The two ways to score a network for a new task: by a cross-validated head, or by fine-tuning it."""

import copy
import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from .. import distributed
from ..genes import Genes
from ..models import Model, Predictor
from ..nas import NO_LEVER, CachedScorer, Fitness, PartSpace, Score, Space
from ..profiling import Budget
from ..runs import Result, Run
from ..tasks import ClassLabelTask, Pictures, models_with_fitted_heads, parts_for_new_head
from ..training import Row, by_validation, rough_precision, training_cost
from ..utils import expect, log, rebatch, silence, true_float32
from .tuning import FineTuner

HEAD_FITNESS_IMAGES = 2000  # of the training pictures, and at most as many of the validation pictures
BATCH_SIZE = 32


def _start_network(space: Space) -> Model:
    genes = space.start_genes()
    return copy.deepcopy(space.supernet) if genes is None or isinstance(space, PartSpace) else space.extract(genes)


class TransferFitness(Fitness):
    """Its controls include the start, which is saved as start.pt. All ranks must make it."""

    def __init__(self, space: Space, tuner: FineTuner, run: Run) -> None:
        expect({})  # the job's bar begins here
        self.tuner, start = tuner, _start_network(space)
        self.has_new_head = start.card.untrained_head
        if isinstance(tuner.task, ClassLabelTask) or not self.has_new_head:
            held_out_start, start = models_with_fitted_heads(tuner.task, start, run)
            if isinstance(space, PartSpace):  # its parts are ranked by what they do to the new head's outputs
                space = space.with_supernet(held_out_start)
        else:
            log("the start's new head cannot be fitted in this task, so the start is trained")
            start = tuner.train(space.build(space.start_genes() or space.largest()), run, "start").model
        if isinstance(space, PartSpace):
            space.cache = run
        super().__init__(space, tuner.task)
        self.start = start

    @abstractmethod
    def score_network(self, genes: Genes, effort: int) -> Score:
        """Score one network on this rank alone."""

    def scores(self, networks: Sequence[Genes], effort: int) -> list[Score]:
        with distributed.alone(), silence():
            return [self.score_network(genes, effort) for genes in networks]

    def controls(self, budget: Budget) -> dict[str, Genes]:
        start = self.space.start_genes()
        return ({} if start is None else {NO_LEVER: start}) | self.space.baselines(budget)

    def finalist_costs(self) -> Counter[str]:
        return Counter(training=training_cost(self.tuner.training.batches, self.tuner.epochs))

    def _trained(
        self, network: Model, run: Run, name: str, score: Callable[[Row], float | None]
    ) -> tuple[Model, Result]:
        """Fit a finalist's head, and fine-tune it. The result has the timing, and the kept epoch's validation score.

        If no epoch beats the fitted head, the model's head has learnt from the validation pictures too.
        """
        task = self.tuner.task
        untrained = task.fit_held_out_and_final_heads(network) if self.tuner.fits_heads else network
        if not self.tuner.epochs:
            return untrained, {"train_seconds": 0.0}
        log(f"fine-tuning {name} on the target data")
        is_copy, outcome = untrained is not network, self.tuner.train(network, run, name, score)
        model = untrained if is_copy and not outcome.row["step"] else outcome.model
        return model, outcome.timing | {"epoch": outcome.row["epoch"], task.val_key: outcome.row[task.val_key]}


class HeadFitness(TransferFitness):
    """Scores a network by five-fold cross-validation of a linear head, which costs one pass over the pictures."""

    def __init__(self, space: Space, tuner: FineTuner, run: Run, images: int | None = None) -> None:
        assert isinstance(tuner.task, ClassLabelTask)
        train, *val = parts_for_new_head(tuner.task, images or HEAD_FITNESS_IMAGES)
        super().__init__(space, tuner, run)
        # A start that has a head for these classes may have learnt from the training pictures.
        train = train._replace(is_unseen=train.is_unseen and self.has_new_head)
        parts = [train, *(part._replace(is_unseen=True) for part in val)]
        self.pictures = Pictures(parts, tuner.task.data, tuner.task.data.size)
        self.unit_cost = sum(len(part.split) for part in parts)
        # The winner's proxy may be shipped, and making it again would mean measuring its layers' inputs again.
        self._best_proxy: dict[tuple[Space, Genes], Model] = {}
        self._best_score: Score | None = None
        judging = sum(len(part.split) for part in parts if part.is_unseen)
        log(f"each candidate is scored under a cross-validated head, on {judging} pictures")

    @torch.no_grad()
    @true_float32()
    @distributed.alone()
    def score_model(self, model: Model) -> Score:
        """Score a model on this rank alone. Its own head does not matter."""
        assert isinstance(model, Predictor)
        task, pictures, device = self.tuner.task, self.pictures, model.mean.device
        batches = rebatch(pictures.batches(task.data.size, only_judging=False), BATCH_SIZE)
        with rough_precision(self.start):
            features = torch.cat([model.eval().features(images.to(device)).float().cpu() for images in batches])
        if not features.isfinite().all():
            return Score(0.0, math.inf)
        rows = pictures.where("is_unseen")
        logits = pictures.held_out_logits(model, features)[rows]
        loss = (task.criterion(model) or F.cross_entropy)(logits, pictures.labels[rows])
        return Score(task.mean_score(logits, pictures.labels[rows]), float(loss))

    def score_network(self, genes: Genes, effort: int) -> Score:
        proxy = self.space.proxy_subnet(genes)
        score = self.score_model(proxy)
        if self._best_score is None or score.sort_key > self._best_score.sort_key:
            self._best_score, self._best_proxy = score, {(self.space, genes): proxy}
        return score

    def best_network(self, genes: Genes, score: Score) -> tuple[Model, Score]:
        """Return a finalist after the full refit, unless its proxy has the better score. All ranks must call it."""
        space = self.space
        if not isinstance(space, PartSpace) or space.split(genes)[0] == space.parts.largest():
            return space.extract(genes), score
        refitted = space.extract(genes)
        refitted_score = distributed.on_main(lambda: self.score_model(refitted))
        log(f"the full refit scores {refitted_score.describe()}, and the quick repair {score.describe()}")
        if refitted_score.sort_key >= score.sort_key:
            return refitted, refitted_score
        with distributed.alone():
            repaired = self._best_proxy.pop((space, genes), None) or space.proxy_subnet(genes)
        space.forget_moments()
        distributed.copy_from_main(repaired.state_dict().values())
        return repaired, score

    def make(self, genes: Genes, score: Score, run: Run, name: str) -> tuple[Model, Result]:
        network, score = self.best_network(genes, score)
        model, training = self._trained(network, run, name, self.tuner.last_epoch_by_loss)
        return model, training | self.task.result(model, score.fitness)


@dataclass(frozen=True)
class SuccessiveHalving:
    """Successive halving (Jamieson and Talwalkar 2016). A factor of 1 gives all candidates the full epochs.

    All candidates get a short training, the best 1/`factor` of them one `factor` times as long, and so on up to
    `epochs`. Each training starts afresh with a whole schedule of its own.
    """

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


class FineTuningFitness(TransferFitness):
    """Scores a network on the validation pictures, after a short training on the target data."""

    def __init__(self, space: Space, tuner: FineTuner, run: Run, halving: int) -> None:
        super().__init__(space, tuner, run)
        self.halving = SuccessiveHalving(tuner.epochs, halving)
        self.unit_cost = training_cost(tuner.training.batches, 1)

    def score_network(self, genes: Genes, effort: int) -> Score:
        return self.tuner.score(self.space.extract(genes), effort)

    def score_in_rounds(self, scores: CachedScorer, networks: Sequence[Genes]) -> list[Score]:
        return self.halving(scores, networks)

    def cost(self, genes: Genes, effort: int) -> float:
        return effort * self.unit_cost

    def cost_of_generations(self, sizes: Sequence[int]) -> float:
        return self.unit_cost * sum(count * epochs for size in sizes for count, epochs in self.halving.rungs(size))

    def make(self, genes: Genes, score: Score, run: Run, name: str) -> tuple[Model, Result]:
        model, training = self._trained(self.space.extract(genes), run, name, by_validation)
        return model, training | self.task.result(model, training[self.task.val_key])
