"""The trained model that pruning starts from: a new head is fitted, and a new network is trained for a while."""

from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from .. import distributed
from ..checkpoint import save_model
from ..models import Model
from ..pruning import Masking
from ..runs import Run, reloaded_model
from ..schedulers import ScheduleSpec, build_schedule
from ..training import (
    Batches,
    LoopSpec,
    Objective,
    OptimizerSpec,
    TrainingSetup,
    build_optimizer,
    suitable_optimizer,
    training_cost,
)
from ..utils import UserError, expect, flag, log, same_as_flag, values
from .task import Start, Task

M = TypeVar("M", bound=Model)


@dataclass(frozen=True)
class PretrainSpec:
    """The dense training before pruning."""

    pretrain_epochs: int | None = flag(
        values.natural,
        None,
        "epochs of dense training first; if unset, 0 with starting weights, 10 for a LeNet, else 3",
        common=True,
    )
    pretrain_lr: float | None = flag(
        values.positive, None, "their peak rate, by SGD (default: 0.05; trained weights are fine-tuned)"
    )
    arch: str | None = same_as_flag(None)
    loop: LoopSpec = LoopSpec()  # noqa: RUF009

    def epochs(self, start: Start) -> int:
        """Return how many epochs it takes."""
        if self.pretrain_epochs is not None:
            return self.pretrain_epochs
        return 0 if start.weights else 10 if start.is_lenet else 3


def _train_dense(
    spec: PretrainSpec, task: Task, model: Model, objective: Objective, batches: Batches, run: Run
) -> None:
    epochs, is_trained = spec.epochs(task.start), task.start.is_trained(model)
    name, lr = "sgd", spec.pretrain_lr or 0.05
    if is_trained and not spec.pretrain_lr:
        name, lr = suitable_optimizer(model, len(task.data.train), epochs * len(batches), is_trained, 0.01)
    make_optimizer = partial(build_optimizer, spec=OptimizerSpec(name, lr, nesterov=True))
    schedule = build_schedule(ScheduleSpec(epochs, warmup_epochs=0.5), len(batches))
    training = TrainingSetup(batches, objective, make_optimizer, schedule, spec.loop, task.validate)
    freezes = name == "lamb" and spec.loop.freeze_batchnorm is not False and not spec.arch
    log(f"pre-training for {epochs} epoch(s)")
    training = training.with_loop(
        epochs=epochs, keep_start=is_trained and bool(task.data.val), freeze_batchnorm=freezes
    )
    training.stage(model, Masking(), run)


def pretrain(
    spec: PretrainSpec,
    task: Task,
    model: M,
    objective: Objective,
    batches: Batches,
    run: Run,
    later_epochs: int | None = None,
    **later_costs: float,
) -> M:
    """Return the model with a fitted head and after --pretrain-epochs, and call `validate_by_agreement_with` on it.

    A random head is no guide to pruning, and cannot teach. The result is kept in the subfolder `pretrain`, which all
    targets of a sweep share. The run's progress begins here: it will `expect` the `later_epochs`, by default --epochs,
    and the `later_costs` operations.
    """
    epochs, folder = spec.epochs(task.start), run.shared_folder("pretrain")
    is_done = distributed.on_main((folder / "result.json").exists)
    all_epochs = epochs * (not is_done) + (spec.loop.epochs if later_epochs is None else later_epochs)
    most_epochs = all_epochs if spec.loop.max_steps is None else spec.loop.max_steps / len(batches)
    expect({"training": training_cost(batches, min(all_epochs, most_epochs))} | task.shipping_costs() | later_costs)
    if epochs or model.card.untrained_head:
        if not is_done:
            if model.card.untrained_head:
                task.fit_head(model)
            if epochs:
                _train_dense(spec, task, model, objective, batches, run.shared("pretrain"))
            elif model.card.untrained_head:
                raise UserError("the model's head is new, and must be trained first; give --pretrain-epochs")
            else:
                inner = run.shared("pretrain")
                distributed.on_main(lambda: save_model(model, folder / "model.pt"))
                inner.finish(task.validate(model.eval()))
        model, _ = reloaded_model(folder / "model.pt", model)
    if epochs or task.start.weights:
        task.validate_by_agreement_with(model)
    return model


def models_with_fitted_heads(task: Task, model: M, run: Run) -> tuple[M, M]:
    """Return the model that a search judges its candidates by, and the one that it makes its winner of: start.pt.

    They differ only if the head is new. The first's has then not learnt from the validation pictures.
    """
    paths = run.folder / "held-out.pt", run.folder / "start.pt"
    if not distributed.on_main(lambda: run.resume and paths[1].exists()):
        final_start = task.fit_held_out_and_final_heads(model) if model.card.untrained_head else model
        if model.card.untrained_head:
            raise UserError("the model's head is new, and must be trained first; run train_cifar.py")
        if final_start is not model:
            distributed.on_main(lambda: save_model(model, paths[0]))
        distributed.on_main(lambda: save_model(final_start, paths[1]))
    final_start = reloaded_model(paths[1], model)[0]
    validation_model = reloaded_model(paths[0], model)[0] if distributed.on_main(paths[0].exists) else final_start
    return validation_model, final_start
