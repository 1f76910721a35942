"""Fitness by divergence from the original. Candidates race, as in EvoPress (Sieberling et al. 2024): all are scored on
a few pictures, and the best on more. Only finalists get the full refit, and any distillation."""

import copy
import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from .. import distributed
from ..checkpoint import fingerprint
from ..genes import Genes
from ..models import Model
from ..runs import Result, Run
from ..tasks import (
    Comparison,
    OutputComparator,
    PictureTask,
    ScoredTask,
    Task,
    models_with_fitted_heads,
    most_compared_pictures,
)
from ..utils import expect, log, silence
from .candidates import Score
from .distiller import Distiller
from .fitness import CachedScorer, Fitness, InheritedFitness
from .parts import PartSpace
from .space import Scorer, Space

SCORING_MACS = 10**12  # of one pass over the pictures that score a promising candidate: 512 for ResNet-18
MIN_SCORING_IMAGES, MAX_SCORING_IMAGES = 96, 512
FIRST_ROUND_SHARE, MIN_FIRST_ROUND_IMAGES = 0.25, 32  # of those pictures, for every candidate
PROMOTED_SHARE = 1 / 3  # of a generation
BLOCK_CUT_SHARE = 0.8  # of the candidates lose a block, where they can
WARN_BELOW_IMAGES = 200
MODEL_CACHE_BYTES = 2**27  # of refitted models that may yet win


def _score_of(found: Comparison, images: int) -> Score:
    drop = found.expected or found.measured  # on few pictures, the first is less noisy
    return Score(found.score, divergence=found.divergence, images=images, drop=drop.points if drop else None)


class DivergenceFitness(Fitness):
    """Scores a space's subnets against its supernet, and reads no labels to rank them.

    A winner is made of `start`, if that is another model: one whose head has learnt from the validation pictures too.
    """

    space: PartSpace

    def __init__(
        self,
        space: PartSpace,
        task: ScoredTask,
        images: int | None = None,
        start: Model | None = None,
        distiller: Distiller | None = None,
    ) -> None:
        super().__init__(space, task)
        self.start, self.distiller = start or space.supernet, distiller
        affordable = SCORING_MACS // max(1, space.start_cost().macs)
        judged = most_compared_pictures(space.supernet, 2 * affordable)
        self.comparator = task.comparator(space.supernet, max(judged, images or 0))
        self.images = min(
            self.comparator.examples, images or min(MAX_SCORING_IMAGES, max(MIN_SCORING_IMAGES, affordable))
        )
        self.first_round_images = min(self.images, max(MIN_FIRST_ROUND_IMAGES, round(FIRST_ROUND_SHARE * self.images)))
        size = sum(parameter.nbytes for parameter in space.supernet.parameters())
        self.extract = lru_cache(min(8, max(2, MODEL_CACHE_BYTES // size)))(space.extract)
        # A promoted candidate is scored a second time, on more pictures.
        self._proxy = lru_cache(min(8, MODEL_CACHE_BYTES // 4 // size))(space.proxy_subnet)
        self._distilled: dict[str, Model] = {}
        self._final_scores: dict[Genes, Score] = {}
        if self.comparator.examples < WARN_BELOW_IMAGES:
            log(f"{self.comparator.examples} validation images are so few that they may mislead a search; give more")

    @distributed.alone()
    def compare(self, genes: Genes, images: int | None = None) -> Comparison:
        """Compare a subnet's proxy with the original, on this rank alone."""
        with silence():
            return self.comparator(self._proxy(genes), images, refits_head=True)

    def scores(self, networks: Sequence[Genes], effort: int) -> list[Score]:
        return [_score_of(self.compare(genes, effort), effort) for genes in networks]

    def best_of(self, networks: Sequence[Genes]) -> Genes:
        """Return the network whose proxy diverges least on a few pictures. All ranks must call it."""
        if len(networks) == 1:
            return networks[0]
        rank_networks = networks[distributed.rank() :: distributed.world_size()]
        shares = distributed.gather(
            [(self.compare(genes, self.first_round_images).divergence, genes) for genes in rank_networks]
        )
        return min(pair for share in shares for pair in share)[1]

    def score_in_rounds(self, scores: CachedScorer, networks: Sequence[Genes]) -> list[Score]:
        found = dict(zip(networks, scores(networks, self.first_round_images), strict=True))
        ranked = sorted(networks, key=lambda genes: found[genes].sort_key, reverse=True)
        best = ranked[: max(1, round(PROMOTED_SHARE * len(ranked)))]
        found.update(zip(best, scores(best, self.images), strict=True))
        return [found[genes] for genes in networks]

    def cost(self, genes: Genes, effort: int) -> float:
        return effort + self.space.proxy_cost(genes) * (effort == self.first_round_images)

    def cost_of_generations(self, sizes: Sequence[int]) -> float:
        promoted = sum(max(1, round(PROMOTED_SHARE * size)) for size in sizes)
        first_round_cost = self.first_round_images + BLOCK_CUT_SHARE * self.space.proxy_cost(self.space.smallest())
        return sum(sizes) * first_round_cost + promoted * self.images * (self.first_round_images < self.images)

    def finalist_costs(self) -> Counter[str]:
        return self.space.extraction_costs() + Counter(training=self.distiller.cost if self.distiller else 0)

    def original_score(self) -> Score:
        return Score(math.nan, divergence=0.0)

    def final_score(self, genes: Genes) -> Score:
        if genes not in self._final_scores:
            model = self.extract(genes)
            found = distributed.on_main(lambda: self.comparator(model))
            self._final_scores[genes] = _score_of(found, self.comparator.examples)
        return self._final_scores[genes]

    def _distilled_model(self, model: Model, genes: Genes, run: Run, comparator: OutputComparator | None) -> Model:
        """Return a copy of a subnet that has learnt from its original, or with no distiller the subnet itself."""
        if self.distiller is None or genes == self.space.largest():
            return model
        identity = genes, fingerprint((comparator or self.comparator).original)
        name = f"distilled-{hashlib.sha256(repr(identity).encode()).hexdigest()[:8]}"
        if name not in self._distilled:
            log(f"distilling a finalist, in {name}")
            inner = run.inner(name)
            self._distilled[name] = self.distiller(
                copy.deepcopy(model), comparator or self.comparator, self.images, inner
            )
        return self._distilled[name]

    def _final_model(self, genes: Genes, run: Run) -> Model:
        """Return a finalist as it is shipped. All ranks must call it."""
        self.space.forget_moments()
        if self.start is self.space.supernet:
            model, comparator = self.extract(genes), None
        else:
            model, comparator = (
                self.space.with_supernet(self.start).extract(genes),
                self.comparator.with_original(self.start),
            )
        return self._distilled_model(model, genes, run, comparator)

    def make(self, genes: Genes, score: Score, run: Run, name: str) -> tuple[Model, Result]:
        model, score = self._final_model(genes, run), self.final_score(genes)
        if self.distiller:
            found = distributed.on_main(lambda: self.comparator.with_original(self.start)(model))
            is_unseen = self.start is self.space.supernet
            score = _score_of(found if is_unseen else found._replace(score=math.nan), 0)
        return model, self.task.result(model, score.fitness) | {
            "val_divergence": score.divergence,
            "val_drop": score.drop,
        }

    def speed(self, candidates: int, seconds: float) -> Result:
        return {"train_seconds": 0.0, "images_per_second": candidates * self.first_round_images / max(seconds, 1e-9)}


def inherited_fitness(
    space: Space,
    task: Task,
    run: Run,
    images: int | None = None,
    distiller: Distiller | None = None,
    table: Scorer | None = None,
) -> Fitness:
    """Return the fitness that needs no training of the candidates. All ranks must call it.

    A supernet's subnets are scored by their accuracy, and a trained network's by their divergence from it. Such a
    network first gets any new head fitted, and is saved as start.pt.
    """
    if isinstance(space, PartSpace):
        expect({})  # the job's bar begins here
        judged, start = models_with_fitted_heads(task, space.supernet, run)
        space = space.with_supernet(judged)
        space.cache = run
        return DivergenceFitness(space, task, images, start, distiller)
    assert isinstance(task, PictureTask)
    return InheritedFitness(space, task, images, table)
