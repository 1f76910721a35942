"""Learning-rate schedules: functions from the step, counted from 0, to a share of the peak rate. They hold no state.

Cosine cycles are the warm restarts of Loshchilov and Hutter (2017); linear warm-up is that of Goyal et al. (2017).
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .utils import UserError, flag, same_as_flag, values

SCHEDULES = ("constant", "step", "multistep", "cosine", "linear", "piecewise")
Schedule = Callable[[int], float]


@dataclass(frozen=True)
class WarmupCosineSchedule:
    """A linear warm-up, then `cycles` falls of a cosine to zero at `total_steps`."""

    warmup_steps: int
    total_steps: int
    cycles: int = 1

    def __call__(self, step: int) -> float:
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps
        if step >= self.total_steps:
            return 0.0
        span = self.total_steps - self.warmup_steps
        return 0.5 * (1 + math.cos(math.pi * ((step - self.warmup_steps) * self.cycles % span) / span))


@dataclass(frozen=True)
class ScheduleSpec:
    """Which schedule to build. Times are in epochs."""

    epochs: int = same_as_flag(10)
    schedule: str = flag(SCHEDULES, "cosine", "how the learning rate falls from its peak", common=True)
    warmup_epochs: float = flag(values.non_negative, 0.0, "epochs of linear learning-rate warm-up")
    milestones: Sequence[float] | None = flag(
        values.non_negative,
        None,
        "epochs at which the rate changes",
        nargs="+",
        used_with="--schedule multistep|piecewise",
    )
    factors: Sequence[float] | None = flag(
        values.non_negative,
        None,
        "the share of --lr from each milestone on",
        nargs="+",
        used_with="--schedule piecewise",
    )
    step_epochs: float = flag(values.positive, 30.0, "epochs between the rate's drops", used_with="--schedule step")
    gamma: float = flag(
        values.positive, 0.1, "factor of each of the rate's drops", used_with="--schedule step|multistep"
    )
    cycles: int = flag(values.positive_int, 1, "equal cycles, each from the peak rate", used_with="--schedule cosine")


def build_schedule(spec: ScheduleSpec, steps_per_epoch: int) -> Schedule:
    """Return the function from a step to its share of the peak learning rate."""
    total, warmup = spec.epochs * steps_per_epoch, round(spec.warmup_epochs * steps_per_epoch)
    if spec.schedule == "cosine":
        return WarmupCosineSchedule(warmup, total, spec.cycles)

    milestones = [round(epoch * steps_per_epoch) for epoch in spec.milestones or ()]
    factors = [1.0, *(spec.factors or ())]
    if spec.schedule in ("multistep", "piecewise") and (not milestones or milestones != sorted(milestones)):
        raise UserError(f"--schedule {spec.schedule} needs --milestones in rising order, such as --milestones 50 80")
    if spec.schedule == "piecewise" and len(factors) != len(milestones) + 1:
        raise UserError(f"--schedule piecewise needs {len(milestones)} --factors, one for each milestone")
    shapes: dict[str, Schedule] = {
        "constant": lambda step: 1.0,
        "step": lambda step: spec.gamma ** (step // max(1, round(spec.step_epochs * steps_per_epoch))),
        "multistep": lambda step: spec.gamma ** bisect_right(milestones, step),
        "piecewise": lambda step: factors[bisect_right(milestones, step)],
        "linear": lambda step: 1 - max(0, step - warmup) / max(1, total - warmup),
    }
    shape = shapes[spec.schedule]
    return lambda step: shape(step) * min(1.0, (step + 1) / max(1, warmup))
