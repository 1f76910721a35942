"""The one training loop: steps, epochs, the choice of the best epoch, and checkpoints that resume exactly."""

import copy
import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from . import distributed
from .ema import MovingAverage
from .errors import UserError
from .interrupts import StopRequest
from .log import Progress, say
from .run import Run
from .schedulers import Schedule
from .step import Batch, Method, Objective, Stepper, StepSpec

__all__ = ["Batches", "LoopSpec", "Outcome", "train"]

M = TypeVar("M", bound=nn.Module)
Row = dict[str, float]
MOST_SKIPPED_IN_A_ROW = 50  # dynamic loss scaling alone can skip about 16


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


@dataclass
class _Position:
    """All that the loop itself must remember. Random state is not part of it: every draw is seeded by the step."""

    step: int = 0
    seconds: float = 0.0
    history: list[Row] = field(default_factory=list)
    best: dict[str, Any] = field(default_factory=dict)
    sums: Row = field(default_factory=dict)  # over the present epoch
    skipped_in_a_row: int = 0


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
    at = _Position(spec.first_step)
    if (saved := run.load_state("training") if run else None) is not None:
        at = _Position(**saved["position"])
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        say(f"resuming at step {at.step}")
    del saved
    per_epoch = len(batches)
    end = min(spec.epochs * per_epoch, math.inf if spec.max_steps is None else spec.max_steps)
    tally = _Tally(at, stepper.device)

    def save() -> None:
        tally.read()
        if run:
            run.save_state("training", {"position": vars(at)} | {name: p.state_dict() for name, p in parts.items()})

    def finalised() -> M:
        result = copy.deepcopy(model)
        if average:
            result.load_state_dict(average.tensors, strict=False)
        return (method.finalise(result) if method else result).eval()

    def close_epoch() -> None:
        tally.read()
        result = finalised()
        distributed.copy_from_main(result.buffers())  # each rank's BatchNorm has seen other images
        row = {"epoch": math.ceil(at.step / per_epoch), "step": at.step} | _training_figures(at.sums, batches)
        row |= evaluate(result) | {"lr": stepper.peak_rates[0] * schedule(max(0, at.step - 1))}
        row |= method.figures() if method else {}
        merit, record = score(row) if method is None or method.ready else None, at.best.get("score")
        if record is None or (merit is not None and merit >= record):
            weights = {name: tensor.cpu() for name, tensor in _tensors(result).items()}
            at.best = {"score": merit, "row": row, "weights": weights}
            distributed.on_main(lambda: export(result))
        distributed.on_main(lambda: each_epoch(result, row))
        at.history, at.sums = [*at.history, row], {}
        if run:
            run.record_epoch(at.history, spec.epochs)

    progress = Progress(int(end), at.step)
    saved_at = time.monotonic()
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
                    progress.report(f"loss {_training_figures(at.sums, batches).get('train_loss', math.nan):.4f}")
                if at.step == end or at.step % per_epoch == 0:
                    break
                overdue = time.monotonic() - saved_at > 60 * spec.save_minutes
                stopping, overdue = distributed.any_rank(bool(stop.number), overdue)
                if stopping or overdue:
                    save()
                    saved_at = time.monotonic()
                    tally.restart_clock()
                if stopping and run:
                    run.stop(f"step {at.step}", stop.number)
            if at.step % per_epoch:
                save()  # cut short by max_steps: a resume goes on as if this had not happened
                break
            close_epoch()
            save()
            saved_at = time.monotonic()
            if distributed.any_rank(bool(stop.number))[0] and at.step < end and run:
                run.stop(f"step {at.step}", stop.number)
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


class _Tally:
    """Collects each step's scalars on the device, and adds them to the position only when they are read."""

    def __init__(self, position: _Position, device: torch.device) -> None:
        self.position, self.device = position, device
        self.pending: list[Mapping[str, Tensor]] = []
        self.restart_clock()

    def restart_clock(self) -> None:
        self.began = self.step_ended = time.perf_counter()
        self.waited = 0.0

    def batch_arrived(self) -> None:
        self.waited += time.perf_counter() - self.step_ended

    def add(self, figures: Mapping[str, Tensor]) -> None:
        self.pending.append(figures)
        self.step_ended = time.perf_counter()

    def read(self) -> None:
        if not self.pending:
            return
        at, names = self.position, list(self.pending[0])
        table = torch.stack([torch.stack([figures[name] for figures in self.pending]) for name in names], dim=1)
        for values in (distributed.total(table) / distributed.world_size()).tolist():
            figures = dict(zip(names, values, strict=True))
            skipped = figures.pop("skipped")
            at.skipped_in_a_row = at.skipped_in_a_row + 1 if skipped else 0
            self._count({"skipped": 1} if skipped else figures | {"updates": 1})
        seconds = time.perf_counter() - self.began
        self._count({"seconds": seconds, "waited": self.waited})
        at.seconds += seconds
        self.pending = []
        self.restart_clock()
        if at.skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW:
            raise UserError(
                f"training diverged: the last {at.skipped_in_a_row} gradients were not finite; "
                "lower --lr, or add --warmup-epochs or --clip-grad"
            )

    def _count(self, figures: Row) -> None:
        for name, value in figures.items():
            self.position.sums[name] = self.position.sums.get(name, 0) + value


def _training_figures(sums: Row, batches: Batches) -> Row:
    if not sums:
        return {}
    terms = dict(sums)
    updates, skipped, seconds, waited = (terms.pop(name, 0) for name in ("updates", "skipped", "seconds", "waited"))
    return {f"train_{name}": total / updates for name, total in terms.items()} | {
        "skipped_steps": skipped,
        "seconds": seconds,
        "images_per_second": (updates + skipped) * batches.batch_size / seconds,
        "data_wait_percent": 100 * waited / seconds,
    }
