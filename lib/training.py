"""A way to train and judge models on one data set, for work that goes through the loop more than once."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from .checkpoint import save_model
from .data import Data
from .evaluation import figures_on
from .loop import LoopSpec, Outcome, train
from .models import Model
from .optim import OptimizerSpec, build_optimizer
from .run import Run
from .schedulers import Schedule, ScheduleSpec, build_schedule
from .step import Method, Objective

__all__ = ["Training"]


@dataclass(frozen=True)
class Training:
    batches: Any  # TrainingBatches, or a detector's FaceBatches
    objective: Objective
    optimizer: OptimizerSpec
    schedule: ScheduleSpec
    loop: LoopSpec
    eval_batch_size: int = 128
    test_curve: bool = True
    rates: Schedule | None = None  # takes the place of `schedule`

    @property
    def data(self) -> Data:
        return self.batches.data

    @property
    def steps(self) -> int:
        return self.loop.epochs * len(self.batches)

    def but(self, **changes: Any) -> "Training":
        """With other values for some fields, its own or those of its parts."""

        def changed(part: Any) -> Any:
            return replace(part, **{key: value for key, value in changes.items() if key in vars(part)})

        specs = {name: changed(getattr(self, name)) for name in ("objective", "optimizer", "schedule", "loop")}
        if "seed" in changes:
            specs["batches"] = type(self.batches)(self.data, changed(self.batches.spec), shrink=True)
        return replace(self, **specs, rates=changes.get("rates", self.rates))

    def shares(self) -> Schedule:
        return self.rates or build_schedule(self.schedule, len(self.batches))

    def validate(self, model: Model) -> dict[str, float]:
        """The test figures are for the curves alone."""
        splits = {"val_": self.data.val, "test_": self.data.test if self.test_curve else None}
        return figures_on(model, splits, self.eval_batch_size)

    def fit(self, model: Model, method: Method, run: Run, **hooks: Callable[..., Any]) -> Outcome[Model]:
        """Train the model in place, under a method that is not attached yet. `hooks` are the loop's."""
        method.attach(model)
        optimizer = build_optimizer(model, self.optimizer)
        given: Any = {"evaluate": self.validate, "export": lambda best: save_model(best, run.folder / "model.pt")}
        parts = self.objective, self.batches, optimizer, self.shares(), self.loop
        return train(model, *parts, run, method=method, **given | hooks)

    def stage(self, model: Model, method: Method, run: Run, **hooks: Callable[..., Any]) -> Outcome[Model]:
        """`fit` in an inner run, which it finishes. Once that is done, a resume only reads its checkpoint."""
        outcome = self.fit(model, method, run, **hooks)
        figures = {key.removeprefix("test_") if "top" in key else key: value for key, value in outcome.row.items()}
        run.finish(figures | outcome.timing)
        return outcome
