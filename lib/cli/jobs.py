"""Running a command's flow on the job that its starting weights call for: a classifier's or a face detector's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .. import detection, distributed
from ..data import BatchSpec
from ..errors import UserError
from ..log import amount, say
from ..loop import LoopSpec, Outcome
from ..models import Model, place, starting_weights
from ..optim import OptimizerSpec
from ..profiling import count
from ..repeats import repeat
from ..run import Run
from ..schedulers import ScheduleSpec
from ..training import Training
from ..weights import Weights
from . import assemble
from .job import Job, Result
from .parser import Args, pick

__all__ = ["run_job"]

# In place of the flags' defaults.
FOR_DETECTORS = {"lr": 1e-3, "pretrain_lr": 1e-3, "batch_size": 32, "calibration_images": 64}
FOR_CLASSIFIERS = (
    *("dataset", "test_fraction", "model", "arch", "head", "head_lr", "mean", "std", "prune_shortcuts", "bench"),
    *("teacher", "temperature", "mixup", "l1", "label_smoothing"),
    *("augment", "flip", "shift", "padding", "early_size", "early_epochs"),
)


@dataclass(frozen=True)
class _FaceTraining(Training):
    test_scale: str = "original"

    def validate(self, model: Any) -> dict[str, float]:
        pictures = self.batches.data.val
        return {"val_ap": detection.TestSet.of(pictures, self.test_scale).score(model)["ap"]} if pictures else {}


class DetectorJob(Job):
    def _build(self, weights: Weights | None) -> tuple[Model, Training]:
        args = self.args
        args.refuse("it is for classifiers; a detector takes --labels and --evaluate", *FOR_CLASSIFIERS)
        if args.evaluate:
            self.test = detection.load_test_set(args.evaluate, args.ground_truth, args.test_scale, args.limit_eval)
        if not args.evaluate or not self.test.truths:
            raise UserError(
                "a pruned detector is scored by AP; give --evaluate DIR, with a label.txt or --ground-truth"
            )
        self.metric = "ap_easy" if args.ground_truth else "ap"
        model = place(detection.starting_detector(weights, image_size=args.image_size), self.device, args.sync_bn)
        self.data = detection.load_faces(pick(detection.FaceSpec, args), model.card.image_size, self.device)
        batches = detection.FaceBatches(self.data, pick(BatchSpec, args), shrink=True)
        objective = pick(detection.Detection, args, loss=detection.MultiBoxLoss(model.priors))
        specs = pick(OptimizerSpec, args), pick(ScheduleSpec, args), pick(LoopSpec, args)
        return model, _FaceTraining(batches, objective, *specs, test_scale=args.test_scale)

    def accuracy(self, model: Any, held_out: bool = False) -> float:
        if held_out and self.data.val:
            return self.training.validate(model)["val_ap"]
        return self.test.score(model)[self.metric]

    def _test(self, outcome: Outcome[Any]) -> Result:
        result = self.test.score(outcome.model, self.run.folder) | count(outcome.model, outcome.model.example())
        say(f"{detection.summary(result)}; {amount(result['macs'])} MACs, {amount(result['params'])} parameters")
        return result | {"val_ap": outcome.row.get("val_ap")}

    def learn_from_start(self) -> None:
        self.training = self.training.but(teacher=self.start)

    def calibration(self) -> list[Tensor]:
        return self.data.calibration(self.args.calibration_images, 4)


def run_job(args: Args, flow: Callable[[Job], Result], fill: Callable[[Args, bool], Args] | None = None) -> None:
    """Once, or once for each of --repeats. `fill(args, on_cuda)` gives values to flags that are unset."""
    device, kind = distributed.start(args.device), Job
    weights = starting_weights(args.init, args.pretrained, args.model)
    if weights and weights.is_detector:
        if "labels" not in args:
            raise UserError(f"{weights.source} is a face detector; prune it with gradual, oneshot or channels")
        kind, settled = DetectorJob, args.given | args.saved.keys()
        vars(args).update(
            {name: value for name, value in FOR_DETECTORS.items() if name in args and name not in settled}
        )
    open_run = assemble.run_opener(args)
    args = fill(args, device.type == "cuda") if fill else args

    def one(seed: int, opener: Callable[[], Run]) -> Result:
        return flow(kind(args.replace(seed=seed), device, opener, weights))

    if args.repeats > 1:
        repeat(one, range(args.seed, args.seed + args.repeats), open_run)
    else:
        one(args.seed, open_run)
