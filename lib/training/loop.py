"""The one training loop: steps, epochs, the choice of the best epoch, and checkpoints that resume exactly."""

import copy
import math
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Generic, Protocol, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from .. import distributed
from ..checkpoint import save_model
from ..data import BatchSpec
from ..layers import BatchNorm, recalibrate, statistics_lag
from ..models import Model
from ..runs import Run
from ..schedulers import Schedule
from ..utils import Progress, SavedState, UserError, flag, log, operation, values
from .ema import MovingAverage
from .interrupts import StopRequest
from .metric_logger import LoopState, MetricLogger, Row, training_metrics
from .step import Batch, Method, Objective, Stepper, StepSpec

M = TypeVar("M", bound=nn.Module)
LOWER_IS_BETTER = re.compile(r"(^|_)(loss|err(or)?|mae|r?mse|nll|ece|brier|kl|divergence|perplexity)(_|$)", re.I)
# The scripts report these themselves.
USUAL_METRICS = re.compile(r"(val|test|clean_train)(_smallest)?_(loss|top1|top5|m?ap|agreement|images)(_low|_high)?")
USUAL_DISAGREEMENT = 0.1  # the share of pictures that only one of two like models gets right
RECALIBRATION_BATCHES = 16
STEP_PASSES = 4  # forward passes take about as long as a step of training


class Batches(Protocol):
    """Training batches that are a function of the epoch and the position in it."""

    spec: BatchSpec
    batch_size: int  # over all ranks

    def __len__(self) -> int: ...
    def epoch(self, epoch: int, start: int = 0) -> Iterator[Batch]:
        """Yield this rank's share of the epoch's batches, from the `start`-th on."""

    def state_dict(self) -> SavedState: ...
    def load_state_dict(self, state: SavedState) -> None: ...


@dataclass(frozen=True)
class LoopSpec(StepSpec):
    """How long training runs, and how often it logs and saves."""

    epochs: int = flag(values.natural, 10, "epochs to train; 0 only evaluates", common=True)
    max_steps: int | None = flag(values.natural, None, "stop after N steps; the schedule still spans --epochs")
    ema: float = flag(values.fraction, 0.0, "decay of a moving average of the weights, which is then the result")
    freeze_batchnorm: bool | None = flag(
        bool, None, "keep the BatchNorm statistics (default: to fine-tune on few pictures)"
    )
    log_every: int = flag(values.positive_int, 50, "steps between progress lines")
    save_minutes: float = flag(values.non_negative, 10.0, "minutes between checkpoints inside an epoch")
    first_step: int = 0  # for weights that were rewound to that step
    keep_start: bool = False  # whether the starting weights compete with the epochs' on the validation data

    @property
    def trains(self) -> bool:
        """Whether it makes any step."""
        return 0 not in (self.epochs, self.max_steps)


@dataclass
class Outcome(Generic[M]):
    """What `train` returns."""

    model: M  # the chosen epoch's, finalised, in eval mode
    row: Row  # that epoch's figures
    history: list[Row]
    timing: dict[str, float]  # train_seconds and images_per_second, evaluation and saving left out


def training_cost(batches: Batches, epochs: float) -> int:
    """Return the work of training for so many epochs, as `expect` counts it."""
    return round(STEP_PASSES * epochs * len(batches) * batches.batch_size)


def last_epoch(row: Row) -> float:
    """The `score` of a training whose result is its last epoch, whatever the validation data say."""
    return row["step"]


def choosing_metric(row: Row) -> str | None:
    """Return the validation metric that chooses the epoch: netcarve's own, or else the first of the row's."""
    val_keys = sorted(
        (key for key in row if key.startswith("val_")), key=lambda key: bool(USUAL_METRICS.fullmatch(key))
    )
    return next((key for key in ("val_top1", "val_ap", "val_map", "val_agreement", *val_keys) if key in row), None)


def validation_score(row: Row) -> float:
    """Return the value of a row's `choosing_metric`."""
    return row[choosing_metric(row) or "val_top1"]


def beats_start(row: Row, start: Row, score: Callable[[Row], float | None]) -> bool:
    """Return whether an epoch is better than the starting weights, by more than the luck of a small validation set.

    It needs a higher score, and either a loss that is no higher or a lead of two standard errors.
    """
    ours, theirs = score(row), score(start)
    if ours is None or theirs is None:
        return ours is not None
    is_clear = "val_images" in row and ours - theirs > 200 * math.sqrt(USUAL_DISAGREEMENT / row["val_images"])
    return ours > theirs and (is_clear or row.get("val_loss", 0) <= start.get("val_loss", math.inf))


def by_validation(row: Row) -> float | None:
    """The default `score`: the best epoch on validation data, or the last where there is none.

    A metric whose name says that it is a loss or an error is best at its lowest.
    """
    key = choosing_metric(row)
    if key is None:
        return row["step"]
    return -row[key] if LOWER_IS_BETTER.search(key) else row[key]


def train(
    model: M,
    objective: Objective,
    batches: Batches,
    optimizer: Optimizer,
    schedule: Schedule,
    spec: LoopSpec,
    run: Run | None,
    *,
    evaluate: Callable[[M], Row] = lambda model: {},
    export: Callable[[M], None] | None = None,
    method: Method | None = None,
    score: Callable[[Row], float | None] = by_validation,
    until: Callable[[list[Row]], bool] = lambda history: False,
    each_epoch: Callable[[M, Row], None] = lambda model, row: None,
) -> Outcome[M]:
    """Train from the run's last checkpoint, or from the start. With no run, nothing is saved or recorded.

    After each epoch all ranks call `evaluate` on a finalised copy of the model. `score` ranks the epoch's row, or
    returns None if the epoch does not qualify, and each new best copy is saved as model.pt, or given to `export` on
    rank 0. No epoch qualifies before the method is `ready`; if none does, the method must `complete`. `until` can end
    training after any epoch, and rank 0 calls `each_epoch` with every copy and its row.
    """
    stepper = Stepper(model, objective, optimizer, schedule, spec, method)
    average = MovingAverage(model, spec.ema) if spec.ema else None
    parts: dict[str, Any] = {"stepper": stepper, "batches": batches} | ({"average": average} if average else {})
    state = LoopState(spec.first_step)
    saved = run.load_state("training") if run else None
    if saved is not None:
        state = LoopState(**saved["position"])
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        log(f"resuming at step {state.step}")
    del saved
    per_epoch = len(batches)
    end = min(spec.epochs * per_epoch, math.inf if spec.max_steps is None else spec.max_steps)
    if isinstance(model, Model) and end > spec.first_step:
        model.card = replace(model.card, untrained_head=False)
    logger, saved_at = MetricLogger(state, stepper, spec.first_step), time.monotonic()

    def save(evaluated: bool = False) -> None:
        """Weights that may have diverged never take the place of the last good ones."""
        nonlocal saved_at
        if not logger.may_have_diverged(evaluated) and run:
            run.save_state("training", {"position": vars(state)} | {name: p.state_dict() for name, p in parts.items()})
            saved_at = time.monotonic()
        logger.restart_clock()

    def save_best(best: Any) -> None:
        if export:
            export(best)
        elif run:
            save_model(best, run.folder / "model.pt")

    def finalised() -> M:
        result = copy.deepcopy(model)
        if average:
            result.load_state_dict(average.tensors, strict=False)
        result = method.finalise(result) if method else result
        if isinstance(result, Model):
            result.round_weights()  # an average of rounded weights lies between their levels
        return result.eval()

    def set_training_mode() -> M:
        for module in model.train().modules():
            if spec.freeze_batchnorm and isinstance(module, BatchNorm):
                module.eval()
        return model

    def close_epoch() -> None:
        logger.read()
        result = finalised()
        if state.step > spec.first_step and statistics_lag(set_training_mode(), per_epoch):
            recalibrate(result, (images for images, _ in islice(batches.epoch(0), RECALIBRATION_BATCHES)))
        distributed.copy_from_main(result.buffers())  # each rank's BatchNorm has seen other images
        row: Row = {"epoch": math.ceil(state.step / per_epoch), "step": state.step}
        row |= training_metrics(state.sums, batches.batch_size)
        scores = evaluate(result)
        state.own_metrics = [key for key in scores if not USUAL_METRICS.fullmatch(key)]
        row |= scores | {"lr": stepper.peak_rates[0] * schedule(max(0, state.step - 1))}
        row |= method.metrics() if method else {}
        merit, record = score(row) if method is None or method.ready else None, state.best.get("score")
        start: Row = state.history[0] if spec.keep_start and state.history else {"step": -1}
        if start["step"] == spec.first_step and record is not None and not beats_start(row, start, score):
            merit = None
        state.history, state.sums = [*state.history, row], {}
        if logger.may_have_diverged(evaluated=True):
            if state.step >= end or until(state.history):
                raise logger.diverged()
        elif record is None or (merit is not None and merit >= record):
            weights = {name: tensor.cpu() for name, tensor in _tensors(result).items()}
            state.best = {"score": merit, "row": row, "weights": weights}
            distributed.on_main(lambda: save_best(result))
        distributed.on_main(lambda: each_epoch(result, row))
        if run:
            run.record_epoch(state.history, spec.epochs)

    if run and state.step < end:
        log(f"training by {type(optimizer).__name__}, at a peak rate of {stepper.peak_rates[0]:g}, until step {end}")
        run.note_optimizer(type(optimizer).__name__.lower(), stepper.peak_rates)
    if spec.keep_start and state.step == spec.first_step < end and not state.history:
        close_epoch()
    cost, resumed = (training_cost(batches, max(0, steps) / per_epoch) for steps in (end - state.step, state.step))
    with operation("training", cost, resumed), StopRequest(listen=run is not None) as stop:
        progress = Progress(int(end), state.step)
        while state.step < end and not (state.history and until(state.history)):
            set_training_mode()
            logger.restart_clock()
            for batch in batches.epoch(*divmod(state.step, per_epoch)):
                logger.batch_arrived()
                metrics = stepper(batch, state.step)
                if average:
                    average.update(state.step)
                state.step += 1
                logger.add(metrics)
                progress.advance()
                if state.step % spec.log_every == 0:
                    logger.read()
                    so_far = training_metrics(state.sums, batches.batch_size)
                    loss = so_far.get("train_loss", so_far.get("train_teacher_loss", math.nan))
                    progress.report(f"loss {loss:.4f}")
                if state.step == end or state.step % per_epoch == 0:
                    break
                overdue = time.monotonic() - saved_at > 60 * spec.save_minutes
                stopping, overdue = distributed.any_rank(bool(stop.number), overdue)
                if stopping or overdue:
                    save()
                if stopping:
                    log(f"stopping at step {state.step}")
                    stop.exit()
            whole_epoch = state.step % per_epoch == 0
            if whole_epoch:
                close_epoch()
            save(evaluated=whole_epoch)  # if max_steps has cut it short, a resume goes on as if that had not happened
            if distributed.any_rank(bool(stop.number))[0]:
                stop.exit()
    progress.close()
    if state.step == spec.first_step:
        save()
    if method and not method.ready:
        log("training has stopped before the method's schedule has ended, so the rest of it is done at once")
        method.complete()
        if not method.ready:
            raise UserError("training is too short for the method to reach its target; raise --epochs or --max-steps")
        state.history = [row for row in state.history if row["step"] < state.step]
        close_epoch()
    elif state.step % per_epoch or not state.history:
        close_epoch()

    result = finalised()
    for name, tensor in _tensors(result).items():
        tensor.copy_(state.best["weights"][name])
    distributed.on_main(lambda: save_best(result))
    if run:
        run.record_curves(state.history)
        run.is_cut_short = end <= state.step < spec.epochs * per_epoch
        run.own_metrics = {key: state.best["row"][key] for key in state.own_metrics if key in state.best["row"]}
        if run.own_metrics and score is by_validation:
            key = choosing_metric(state.best["row"])
            why = f"the best by {key}" if key else "the last, since no metric's name starts with val_"
            log(f"the result is epoch {state.best['row']['epoch']}: {why}; `score=` chooses otherwise")
        if state.step > spec.first_step:
            run.own_metrics |= {"optimizer": type(optimizer).__name__.lower(), "lr": stepper.peak_rates[0]}
        if state.best["row"]["step"] == spec.first_step < state.step:
            log("no epoch beats the starting weights on the validation pictures, so those are the result")
    speed = (state.step - spec.first_step) * batches.batch_size / state.seconds if state.seconds else 0.0
    timing = {"train_seconds": state.seconds, "images_per_second": speed}
    return Outcome(result, state.best["row"], state.history, timing)


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    """Unlike a state_dict, these include the masks, which may differ from epoch to epoch."""
    return {name: tensor.detach() for name, tensor in (*model.named_parameters(), *model.named_buffers())}
