"""What each of prune.py's commands starts and ends with: the data, model and training that its flags ask for."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .. import checkpoint, distributed, pruning
from ..data import BatchSpec, DataSpec, TrainingBatches, load_data
from ..errors import UserError, some
from ..evaluation import evaluate
from ..log import amount, say
from ..loop import LoopSpec, Outcome
from ..masks import masks_of
from ..models import Model, place, restore
from ..models.edits import redo
from ..objectives import Classification, Teacher
from ..optim import OptimizerSpec, build_optimizer
from ..profiling import Stopwatch, count
from ..pruning import density
from ..results import classifier_result, summary
from ..run import Run
from ..schedulers import ScheduleSpec
from ..step import Method
from ..training import Training
from ..usercode import is_user_code
from ..weights import Weights
from . import assemble
from .parser import Args, pick
from .prune_flags import DEFAULT_MODEL

__all__ = ["Job"]

Result = dict[str, Any]


class Job:
    """One seed's work. The run folder opens when `run` is first used, so check the flags before that."""

    metric = "top1"  # the result's key for accuracy

    def __init__(self, args: Args, device: torch.device, open_run: Callable[[], Run], weights: Weights | None) -> None:
        self.args, self.device, self._open_run = args, device, open_run
        self.data: Any
        self.model, self.training = self._build(weights)
        self.start = copy.deepcopy(self.model).eval()
        self.pretrain_epochs = (0 if weights else 3) if args.pretrain_epochs is None else args.pretrain_epochs
        if self.pretrain_epochs:
            args.hold("it would outdate the stages that are done", "max_steps")
        self.training.shares()  # refuses a schedule that lacks its flags

    def _build(self, weights: Weights | None) -> tuple[Model, Training]:
        args, device = self.args, self.device
        args.refuse("it is for a face detector as --init", "labels", "evaluate", "ground_truth", "test_scale")
        size = args.image_size or (weights.card["image_size"] if weights and weights.card else None)
        self.data = load_data(pick(DataSpec, args, image_size=size), device)
        model = assemble.model(args, self.data, weights, DEFAULT_MODEL)
        if vars(args).get("prune_shortcuts"):
            before = len(list(model.parameters()))
            redo(model.net, {"scaled_shortcuts": True})
            if len(list(model.parameters())) == before and not model.card.edits.get("scaled_shortcuts"):
                raise UserError(f"{model.card.name} has no identity shortcuts that netcarve knows; drop the flag")
            model.record(scaled_shortcuts=True)
        shrink = "batch_size" not in args.changed or not args.epochs
        return place(model, device, args.sync_bn, other_size=args.early_size), Training(
            TrainingBatches(self.data, pick(BatchSpec, args), shrink),
            pick(Classification, args, teacher=assemble.teacher(args, self.data, device)),
            pick(OptimizerSpec, args),
            pick(ScheduleSpec, args),
            pick(LoopSpec, args, find_unused=is_user_code(model.card.name)),
            args.eval_batch_size,
            args.test_curve,
        )

    def accuracy(self, model: Model, held_out: bool = False) -> float:
        """On the test set, or with `held_out` on the validation set if there is one."""
        return evaluate(model.eval(), (held_out and self.data.val) or self.data.test, self.args.eval_batch_size).top1

    def _test(self, outcome: Outcome[Model]) -> Result:
        """The result's figures that depend on the task."""
        test = evaluate(outcome.model, self.data.test, self.args.eval_batch_size)
        result = classifier_result(outcome.model, self.data, test, outcome.row.get("val_top1"))
        say(summary(result))
        return result

    @cached_property
    def run(self) -> Run:
        run, processes = self._open_run(), distributed.world_size()
        say(f"{self.model.card.name}; {self.data.describe()}; {processes} process(es) on {self.device.type}")
        return run

    @cached_property
    def stopwatch(self) -> Stopwatch:
        """Against the starting model, so not before `pretrain`."""
        return Stopwatch(self.start, self.args.latency_batch_size, self.args.latency_runtime)

    def branch(self, name: str, **settings: Any) -> "Job":
        """The same job as it stands, with a copy of the model, in an inner run."""
        other = copy.copy(self)
        other.model, other.run = copy.deepcopy(self.model), self.run.inner(name, **settings)
        return other

    def target(
        self, sparsity: float | None, allocation: str | None = None, **changes: Any
    ) -> tuple[list[str], pruning.Target]:
        """The names of the tensors to prune, and how far. With no sparsity, any will do. `changes` override flags."""
        args, net = self.args.replace(**changes), self.model.net
        pattern, ratios = pruning.Pattern(args.pattern), None
        if pattern.n_of_m:
            reason = f"{pattern.name} fixes every layer's sparsity"
            args.refuse(reason, "linear_sparsity", "ratios", "min_density", "allocation")
            fixed = 1 - pattern.n_of_m[0] / pattern.n_of_m[1]
            if args.changed & {"sparsity", "compression"} and sparsity is not None and abs(sparsity - fixed) > 1e-3:
                raise UserError(f"--pattern {pattern.name} has sparsity {fixed:.4g}; leave out the other sparsity")
        selection = pick(pruning.Selection, args)
        if args.ratios:
            args.refuse(
                "--ratios gives each layer's sparsity", "sparsity", "compression", "linear_sparsity", "allocation"
            )
            ratios = pruning.read_ratios(args.ratios, net, self.model.card.name)
            selection = replace(selection, prune_biases=True, prune_batchnorm=True, prune_shortcuts=True)
        elif pattern.name == "filter" and not args.dense_classifier:
            say("the last layer stays dense, since its filters are the classes")
            selection = replace(selection, dense_classifier=True)
        allocation = args.allocation or allocation or ("global" if pattern.name == "weight" else "uniform")
        sparsity = 1.0 if sparsity is None else sparsity  # which no model has passed already
        target = pruning.Target(sparsity, allocation, pattern, args.linear_sparsity, ratios, args.min_density)
        tensors = pruning.select(net, selection)
        if unselected := [name for name in ratios or () if name not in tensors]:
            say(f"{args.ratios} names {some(unselected)}, which this run does not prune")
        return list(pruning.that_fit(tensors, target, masks_of(net))), target

    def pretrain(self) -> None:
        """Train the starting model first, if that is asked for. It is then also what the result is compared with."""
        if epochs := self.pretrain_epochs:
            sgd = OptimizerSpec(lr=self.args.pretrain_lr, nesterov=True, weight_decay=5e-4)
            dense = replace(self.training, optimizer=sgd, schedule=ScheduleSpec(epochs, warmup_epochs=0.5), rates=None)
            run = self.run.inner("pretrain")
            say(f"pre-training for {epochs} epoch(s)")
            self.model = dense.but(epochs=epochs).stage(self.model, pruning.Masking(), run).model
            self.start = copy.deepcopy(self.model)

    def learn_from_start(self) -> None:
        """Make the starting model the teacher, unless --teacher gives one."""
        if not self.args.teacher:
            self.training = self.training.but(teacher=pick(Teacher, self.args, model=self.start))

    def calibration(self) -> list[Tensor]:
        return self.data.calibration(self.args.calibration_images, min(64, self.args.eval_batch_size))

    def before_and_after(self, pruned: Model) -> Result:
        """Test accuracies, of the start and, if fine-tuning is to follow, of the network as it was pruned."""
        figures = {f"start_{self.metric}": self.accuracy(self.start)}
        figures |= {f"pruned_{self.metric}": self.accuracy(pruned)} if self.args.epochs else {}
        say(", ".join(f"{name} {value:.2f}" for name, value in figures.items()))
        return figures

    def kept(self, make: Callable[[], tuple[Model, Result]]) -> Result:
        """Replace the model by what `make` returns, and keep both in pruned.pt, so that a resume need not repeat it."""
        path = self.run.folder / "pruned.pt"
        if not distributed.on_main(lambda: self.run.resume and path.exists()):
            model, figures = make()
            distributed.on_main(lambda: checkpoint.save_model(model, path, figures=figures))
        content = checkpoint.read(path, "model")  # also on the first pass: all ranks then hold rank 0's network
        sync_bn = self.args.sync_bn and self.device.type == "cuda"
        self.model = place(restore(content, copy.deepcopy(self.model.net).cpu()), self.device, sync_bn)
        return content["notes"]["figures"]

    def bench(self, method: Method) -> Result:
        """For --bench: time steps under the method, or inference of what it starts from."""
        training = self.training
        method.attach(self.model)
        parts = training.objective, training.batches, build_optimizer(self.model, training.optimizer), training.shares()
        return assemble.bench(self.args, self.run, self.model, *parts, training.loop, method)

    def train(self, method: Method, **hooks: Any) -> Outcome[Model]:
        outcome = self.training.fit(self.model, method, self.run, **hooks)
        if not method.ready:
            say("warning: training ended before the method had finished, so model.pt falls short of its target")
        return outcome

    def finish(
        self, outcome: Outcome[Model], more: Result | None = None, scores: Mapping[str, Tensor] | None = None
    ) -> Result:
        """Test and time the result, and write its reports. `more` goes into result.json."""
        model, run, rows = outcome.model, self.run, density.layer_rows(outcome.model, scores)
        result = self._test(outcome) | density.mask_counts(rows)
        start = count(self.start, self.start.example())
        before, after = self.stopwatch.both_ms(model)
        result |= {"start_params": start["params"], "start_macs": start["macs"], "start_latency_ms": before}
        result |= {"latency_ms": after, "epoch": outcome.row["epoch"]} | outcome.timing | (more or {})
        if distributed.is_main():
            density.write_density(rows, run.folder)
        if result["mask_params"]:
            without = f"{amount(result['effective_macs'])} MACs without the zeros"
            say(f"sparsity {result['sparsity']:.4f}; {without}, in theory: dense kernels do not skip them")
        say(f"measured latency {after:.3g} ms at batch {self.args.latency_batch_size}, against {before:.3g} ms before")
        say(f"model: {run.folder / 'model.pt'}")
        run.finish(result)
        return result
