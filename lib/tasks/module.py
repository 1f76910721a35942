"""Any module, which is judged by a user's own score, or else by how far its outputs move from the original's."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch

from ..models import AnyModule, Model
from ..profiling import count
from ..pruning import Examples, distinct_examples, hold_out_examples
from ..runs import Result
from ..utils import Figures, UserError, batch_length, leading, rebatch, true_float32
from .comparator import OutputComparator
from .drops import Drop
from .task import ScoredTask

VALIDATION_SHARE, TEST_SHARE, FEWEST_EXAMPLES = 0.3, 0.15, 16
COMPARISON_BATCH = 8
SCORE_REPEATS = 4  # of the original's score, whose spread is the score's noise
Scoring = Callable[[Any], float]  # of an AnyModule; higher is better


def _repeated_scores(scoring: Scoring, original: AnyModule) -> list[float]:
    """A score that gives the same number twice has no noise to measure, and each call may take minutes."""
    scores = [scoring(original), scoring(original)]
    return scores if scores[0] == scores[1] else scores + [scoring(original) for _ in range(SCORE_REPEATS - 2)]


def _output_drop(
    original: Model, outputs: Sequence[object], wanted: Sequence[object], batches: Sequence[object]
) -> Drop:
    """A point is a squared error of one percent of the outputs' variance."""
    return Drop.of_losses(100 * original.example_errors(outputs, wanted, [*map(batch_length, batches)]))


class ModuleComparator(OutputComparator):
    """It asks for the user's score only when a model is compared on all examples."""

    def __init__(self, task: "ModuleTask", original: Model, batches: Sequence[object]) -> None:
        super().__init__(original, sum(map(batch_length, batches)), lambda: batches)
        self.task = task

    def task_metrics(self, outputs: Sequence[Any], runner: Model | None) -> Figures:
        if not self.task.scoring:
            drop = _output_drop(
                self.original, outputs, self.original_outputs(len(outputs)), self.batches[: len(outputs)]
            )
            return {"score": 100 - drop.points, "measured": drop}
        if runner is None:
            return {}
        score = self.task.scoring(runner)
        return {"score": score, "measured": self.task.score_drop(score)}


class ModuleTask(ScoredTask):
    """The `batches` are split into calibration, validation and, with no score, a test."""

    def __init__(self, original: AnyModule, batches: Sequence[object], scoring: Scoring | None = None) -> None:
        self.original, self.scoring = original, scoring
        self.start_scores = _repeated_scores(scoring, original) if scoring else []
        self._scores: dict[Model, float] = {original: fmean(self.start_scores)} if scoring else {}
        examples = distinct_examples(batches)
        if len(examples) < FEWEST_EXAMPLES:
            raise UserError(f"a search needs at least {FEWEST_EXAMPLES} different examples; give a few hundred")
        test_count = 0 if scoring else math.ceil(TEST_SHARE * len(examples))
        val_end, size = (
            test_count + math.ceil(VALIDATION_SHARE * len(examples)),
            1 if original.returns_list else COMPARISON_BATCH,
        )
        self.test = list(rebatch(examples[:test_count], size))
        self.val = list(rebatch(examples[test_count:val_end], size))
        self.train = list(rebatch(examples[val_end:], COMPARISON_BATCH))

    @property
    def test_metric(self) -> str:
        return "score" if self.scoring else "agreement"

    @property
    def drop_unit(self) -> str:
        return "of your score" if self.scoring else "percent of the outputs' variance, as squared error"

    @property
    def val_metric(self) -> str:
        return self.test_metric

    def score_of(self, model: Model) -> float:
        """Return the user's score of a model that stays as it is. It is asked for once."""
        assert self.scoring
        if model not in self._scores:
            self._scores[model] = self.scoring(model)
        return self._scores[model]

    def score_drop(self, score: float) -> Drop:
        """Return what a model with this score loses. Its error is the noise that the original's score has shown."""
        error = stdev(self.start_scores) * math.sqrt(1 + 1 / SCORE_REPEATS)
        return Drop(self.score_of(self.original) - score, error, examples=SCORE_REPEATS)

    def examples(self, count: int, seed: int = 0, is_packed: bool = False) -> Examples:
        calibration, held_out = hold_out_examples(self.train)
        return Examples(leading(calibration, count), held_out)

    def comparator(self, original: Model, images: int) -> OutputComparator:
        return ModuleComparator(self, original, leading(self.val, images))

    @torch.no_grad()
    @true_float32()
    def test_predictions(self, model: Model) -> object:
        return self.score_of(model) if self.scoring else [model.eval()(batch, raw=True) for batch in self.test]

    def test_drop(self, before: Any, after: Any) -> tuple[float, float, Drop]:
        if self.scoring:
            return before, after, self.score_drop(after)
        drop = _output_drop(self.original, after, before, self.test)
        return 100.0, 100 - drop.points, drop

    def result(self, model: Model, val_score: float | None, folder: Path | None = None) -> Result:
        test_figures = {"test_images": sum(map(batch_length, self.test))} if self.test else {}
        return count(model, model.example()) | test_figures | {self.val_key: val_score}
