"""The one training loop: steps, epochs, the choice of the best epoch, and checkpoints that resume exactly."""

import copy
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from . import distributed
from .ema import MovingAverage
from .interrupts import StopRequest
from .log import Progress, say
from .run import Run
from .schedulers import Schedule
from .step import Batch, Method, Objective, Stepper, StepSpec
from .tally import Position, Row, Tally, training_figures

__all__ = ["Batches", "LoopSpec", "Outcome", "train"]

M = TypeVar("M", bound=nn.Module)


class Batches(Protocol):
    """Training batches that are a function of the epoch and the position in it."""

    batch_size: int  # over all ranks

    def __len__(self) -> int: ...
    def epoch(self, epoch: int, start: int = 0) -> Iterator[Batch]: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


@dataclass(frozen=True)
class LoopSpec(StepSpec):
    epochs: int = 1
    first_step: int = 0  # for weights that were rewound to that step
    max_steps: int | None = None
    ema: float = 0.0
    log_every: int = 50
    save_minutes: float = 10.0


@dataclass
class Outcome(Generic[M]):
    model: M  # the chosen epoch's, finalised, in eval mode
    row: Row  # that epoch's figures
    history: list[Row]
    timing: dict[str, float]  # train_seconds and images_per_second, evaluation and saving left out


def by_validation(row: Row) -> float | None:
    """The best epoch on validation data, or the last where there is none."""
    return row.get("val_top1", row.get("val_ap", row["step"]))


def train(
    model: M,
    objective: Objective,
    batches: Batches,
    optimizer: Optimizer,
    schedule: Schedule,
    spec: LoopSpec,
    run: Run | None,
    *,
    evaluate: Callable[[M], Row],
    export: Callable[[M], None],
    method: Method | None = None,
    score: Callable[[Row], float | None] = by_validation,
    until: Callable[[list[Row]], bool] = lambda history: False,
    each_epoch: Callable[[M, Row], None] = lambda model, row: None,
) -> Outcome[M]:
    """Train from the run's last checkpoint, or from the start. With no run, nothing is saved or recorded.

    After each epoch all ranks call `evaluate` on a finalised copy of the model. `score` ranks the epoch's row, or
    returns None if the epoch does not qualify, and rank 0 calls `export` with each new best copy. Nor does an epoch
    qualify before the method is `ready`; if none does, the last is taken. `until` can end training after any epoch,
    and rank 0 calls `each_epoch` with every copy and its row.
    """
    stepper = Stepper(model, objective, optimizer, schedule, spec, method)
    average = MovingAverage(model, spec.ema) if spec.ema else None
    parts: dict[str, Any] = {"stepper": stepper, "batches": batches} | ({"average": average} if average else {})
    at = Position(spec.first_step)
    if (saved := run.load_state("training") if run else None) is not None:
        at = Position(**saved["position"])
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        say(f"resuming at step {at.step}")
    del saved
    per_epoch = len(batches)
    end = min(spec.epochs * per_epoch, math.inf if spec.max_steps is None else spec.max_steps)
    tally, saved_at = Tally(at, stepper, spec.first_step), time.monotonic()

    def save(evaluated: bool = False) -> None:
        """Weights that may have diverged never take the place of the last good ones."""
        nonlocal saved_at
        if not tally.in_doubt(evaluated) and run:
            run.save_state("training", {"position": vars(at)} | {name: p.state_dict() for name, p in parts.items()})
            saved_at = time.monotonic()
        tally.restart_clock()

    def finalised() -> M:
        result = copy.deepcopy(model)
        if average:
            result.load_state_dict(average.tensors, strict=False)
        return (method.finalise(result) if method else result).eval()

    def close_epoch() -> None:
        tally.read()
        result = finalised()
        distributed.copy_from_main(result.buffers())  # each rank's BatchNorm has seen other images
        row = {"epoch": math.ceil(at.step / per_epoch), "step": at.step} | training_figures(at.sums, batches.batch_size)
        row |= evaluate(result) | {"lr": stepper.peak_rates[0] * schedule(max(0, at.step - 1))}
        row |= method.figures() if method else {}
        merit, record = score(row) if method is None or method.ready else None, at.best.get("score")
        at.history, at.sums = [*at.history, row], {}
        if tally.in_doubt(evaluated=True):
            if at.step >= end or until(at.history):
                raise tally.diverged()
        elif record is None or (merit is not None and merit >= record):
            weights = {name: tensor.cpu() for name, tensor in _tensors(result).items()}
            at.best = {"score": merit, "row": row, "weights": weights}
            distributed.on_main(lambda: export(result))
        distributed.on_main(lambda: each_epoch(result, row))
        if run:
            run.record_epoch(at.history, spec.epochs)

    progress = Progress(int(end), at.step)
    with StopRequest(listen=run is not None) as stop:
        while at.step < end and not (at.history and until(at.history)):
            model.train()
            tally.restart_clock()
            for batch in batches.epoch(*divmod(at.step, per_epoch)):
                tally.batch_arrived()
                figures = stepper(batch, at.step)
                if average:
                    average.update(at.step)
                at.step += 1
                tally.add(figures)
                progress.advance()
                if at.step % spec.log_every == 0:
                    tally.read()
                    so_far = training_figures(at.sums, batches.batch_size)
                    progress.report(f"loss {so_far.get('train_loss', math.nan):.4f}")
                if at.step == end or at.step % per_epoch == 0:
                    break
                overdue = time.monotonic() - saved_at > 60 * spec.save_minutes
                stopping, overdue = distributed.any_rank(bool(stop.number), overdue)
                if stopping or overdue:
                    save()
                if stopping:
                    say(f"stopping at step {at.step}")
                    stop.exit()
            if whole_epoch := at.step % per_epoch == 0:
                close_epoch()
            save(evaluated=whole_epoch)  # if max_steps has cut it short, a resume goes on as if that had not happened
            if distributed.any_rank(bool(stop.number))[0]:
                stop.exit()
    progress.close()
    if at.step == spec.first_step:
        save()
    if at.step % per_epoch or not at.history:
        close_epoch()

    result = finalised()
    for name, tensor in _tensors(result).items():
        tensor.copy_(at.best["weights"][name])
    distributed.on_main(lambda: export(result))
    if run:
        run.record_curves(at.history)
    speed = (at.step - spec.first_step) * batches.batch_size / at.seconds if at.seconds else 0.0
    return Outcome(result, at.best["row"], at.history, {"train_seconds": at.seconds, "images_per_second": speed})


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    """Unlike a state_dict, these include the masks, which may differ from epoch to epoch."""
    return {name: tensor.detach() for name, tensor in (*model.named_parameters(), *model.named_buffers())}
