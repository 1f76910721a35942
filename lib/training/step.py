"""One optimiser update, and the two things that plug into it: an objective and a method."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .. import distributed
from ..layers import FloatWeights
from ..models import Model
from ..schedulers import Schedule
from ..utils import (
    SavedState,
    UserError,
    batch_length,
    examples_of,
    flag,
    log,
    map_tensors,
    same_as_flag,
    seed_torch,
    values,
)
from .depthwise import quick_depthwise_gradients
from .optimizers import load_optimizer_state
from .precision import autocast_type, gpu_precision, is_worth_bf16

M = TypeVar("M", bound=nn.Module)
Batch = tuple[Tensor, Any]  # images in [0, 1], and targets that can be sliced like them
Loss = tuple[Tensor, dict[str, Tensor]]  # what to minimise, and scalars to log
STATISTICS = ("running_mean", "running_var", "running_range")  # the buffers that a forward pass writes


class Objective(Protocol):
    """What is minimised. Each step it yields `passes` losses, one forward pass each; their gradients add up."""

    @property
    def passes(self) -> int:
        """The number of losses that a step yields."""

    def __call__(self, model: nn.Module, batch: Batch, step: int) -> Iterator[Loss]: ...


class Method:
    """How the weights are constrained. A subclass overrides the hooks that it needs."""

    ready = True  # whether the weights have their final sparsity, size or bits, so that an epoch can be the result

    def attach(self, model: nn.Module) -> None:
        """Prepare the model. The script calls this before it builds the optimiser, so it may add parameters."""

    def before_step(self, step: int, optimizer: Optimizer) -> None:
        """Act before the update. The gradients are finite, unscaled, clipped and the same on all ranks."""

    def after_step(self, step: int, optimizer: Optimizer) -> None:
        """Act after the weights have changed."""

    def complete(self) -> None:
        """Become `ready` at once, since training has stopped early. No step and no checkpoint follows."""

    def finalise(self, model: M) -> M:
        """Turn a copy of the model into what is evaluated and saved."""
        return model

    def metrics(self) -> dict[str, float]:
        """Return columns of its own for an epoch's row."""
        return {}

    def state_dict(self) -> SavedState:
        """Return what it needs to resume."""
        return {}

    def load_state_dict(self, state: SavedState) -> None:
        """Restore that state. The tensors arrive on the CPU."""


@dataclass(frozen=True)
class StepSpec:
    """How one update is made."""

    seed: int = same_as_flag(0)
    accumulate: int = flag(values.positive_int, 1, "split each batch into N passes, to save memory")
    clip_grad: float = flag(values.non_negative, 0.0, "clip the gradient to this norm; 0 turns clipping off")
    precision: str = flag(("auto", "fp32", "bf16", "fp16"), "auto", "auto is mixed precision where that is faster")
    loss_scale: float = flag(
        values.loss_scale, 0.0, "a fixed loss scale (default: dynamic)", metavar="X", used_with="--precision auto|fp16"
    )
    compile: bool = flag(bool, False, "train through torch.compile")
    find_unused: bool = False  # whether a step may leave some parameters without a gradient


class Stepper:
    """Makes updates. With a fused optimiser and no method it never reads from the device; otherwise once a step."""

    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        optimizer: Optimizer,
        schedule: Schedule,
        spec: StepSpec,
        method: Method | None = None,
    ) -> None:
        self.model, self.objective, self.optimizer, self.schedule = model, objective, optimizer, schedule
        self.spec, self.method = spec, method
        self.device = next(model.parameters()).device
        self.parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if {*self.parameters}.isdisjoint(model.parameters()):
            raise UserError("the optimiser has none of the parameters of the model that trains; build it for that one")
        self.peak_rates = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
        # Code from elsewhere may leave parameters out of a step, such as a backbone's mask token.
        is_foreign = any(isinstance(module, Model) and ":" in module.card.name for module in model.modules())
        self.parallel = distributed.parallel(model, self.device, spec.find_unused or is_foreign)
        self.forward: Any = torch.compile(self.parallel) if spec.compile else self.parallel
        self.auto: dict[str, str] = {}  # what --precision auto has meant in this training, by the type of device
        self._use(spec.precision)
        self.kernels = nullcontext() if spec.compile else quick_depthwise_gradients(model)
        self.statistics = [buffer for name, buffer in model.named_buffers() if name.endswith(STATISTICS)]
        roundings = model.card.edits.get("rounded_weights", {}) if isinstance(model, Model) else {}
        self.float_weights = FloatWeights(model.net if isinstance(model, Model) else model, roundings)

    def _use(self, precision: str) -> None:
        self.dtype = autocast_type(precision, self.device)
        scale, is_half = self.spec.loss_scale or 2.0**16, self.dtype == torch.float16
        self.scaler = torch.amp.GradScaler(self.device.type, init_scale=scale, enabled=is_half)

    def _choose_precision(self, images: Tensor) -> str:
        if self.device.type == "cuda":
            return gpu_precision()
        part = examples_of(images, slice(max(1, batch_length(images) // self.spec.accumulate)))
        return "bf16" if distributed.on_main(lambda: is_worth_bf16(self.model, part)) else "fp32"

    def __call__(self, batch: Batch, step: int) -> dict[str, Tensor]:
        """Update the weights. Returns the objective's scalars, and `skipped`: 1 if the gradients were not finite."""
        if self.spec.precision == "auto" and self.device.type not in self.auto:
            self.auto[self.device.type] = self._choose_precision(batch[0])
            if self.device.type == "cpu" and self.auto["cpu"] == "bf16":
                log("training in bfloat16, which is faster on this CPU; --precision fp32 keeps float32")
                self._use("bf16")
        seed_torch(self.device, self.spec.seed, "step", step, distributed.rank())
        share = self.schedule(step)
        for group, peak in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
            group["lr"] = peak * share
        statistics = self._flat_statistics()
        metrics = self._backward(batch, step)

        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None], foreach=True)
        skipped = ~norm.isfinite()  # the gradients are shared by now, so all ranks agree
        if self.spec.clip_grad:
            nn.utils.clip_grads_with_norm_(self.parameters, self.spec.clip_grad, norm, foreach=True)
        self.float_weights.before_step()
        if self.method is None and self.optimizer.defaults.get("fused"):
            self.optimizer.found_inf = skipped.float()  # type: ignore[attr-defined]  # the kernel skips by itself
            self.optimizer.step()
        elif not skipped.item():
            method = self.method or Method()
            method.before_step(step, self.optimizer)
            self.optimizer.step()
            method.after_step(step, self.optimizer)
        self.float_weights.after_step()
        self.scaler.update(float(self.spec.loss_scale) or None)
        self.optimizer.zero_grad()

        if self.statistics:  # a skipped step's forward pass has already written to them
            kept = torch.where(skipped, statistics, self._flat_statistics())
            torch._foreach_copy_(self.statistics, kept.split([len(buffer) for buffer in self.statistics]))
        return metrics | {"skipped": skipped.float()}

    def _flat_statistics(self) -> Tensor:
        return torch.cat(self.statistics) if self.statistics else torch.empty(0)

    def _backward(self, batch: Batch, step: int) -> dict[str, Tensor]:
        images, targets = batch
        parts, count = self.spec.accumulate, batch_length(images)
        metrics: dict[str, Tensor] = {}
        for part in range(parts):
            rows = slice(count * part // parts, count * (part + 1) // parts)
            weight = (rows.stop - rows.start) / count
            losses = self.objective(
                self.forward, (map_tensors(itemgetter(rows), images) if parts > 1 else images, targets[rows]), step
            )
            for index in range(self.objective.passes):
                last = part == parts - 1 and index == self.objective.passes - 1
                wait = isinstance(self.parallel, DistributedDataParallel) and not last
                with self.parallel.no_sync() if wait else nullcontext():  # type: ignore[operator]
                    with torch.autocast(self.device.type, self.dtype, enabled=self.dtype is not None), self.kernels:
                        loss, scalars = next(losses)
                    # A loss that is not finite can have finite gradients. Its factor, then NaN, spoils them.
                    self.scaler.scale(loss * (weight + 0 * loss.detach())).backward()
                for name, value in scalars.items():
                    metrics[name] = value.detach().float() * weight + metrics.get(name, 0)
        return metrics

    def state_dict(self) -> SavedState:
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
            "auto": self.auto,
            "float_weights": self.float_weights.floats,
            "method": self.method.state_dict() if self.method else {},
        }

    def load_state_dict(self, state: SavedState) -> None:
        shapes = [{name: t.shape for name, t in side.items()} for side in (self.model.state_dict(), state["model"])]
        if shapes[0] != shapes[1]:
            raise UserError("last.pt is of another network; resume with the --init and --model files as they were")
        self.model.load_state_dict(state["model"])
        load_optimizer_state(self.optimizer, state["optimizer"])
        for name, floats in self.float_weights.floats.items():
            floats.copy_(state["float_weights"][name])
        self.auto = dict(state["auto"])
        if self.spec.precision == "auto":
            self._use(self.auto.get(self.device.type, "auto"))
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        if self.method:
            self.method.load_state_dict(state["method"])
