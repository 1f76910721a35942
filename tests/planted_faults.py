"""Run on simulated GPUs by the tests: trainings with a fault each, as people make them. It writes what was caught."""

import json
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F

from lib import distributed
from lib.data import BatchSpec, DataSpec, TrainingBatches, load_data
from lib.models import ModelSpec, starting_model, to_device
from lib.training import OptimizerSpec, Stepper, StepSpec, Supervised, build_optimizer

FAULTS = {
    "none": lambda images, labels: images.mean() * torch.tensor(2.0),
    "class weights": lambda images, labels: F.cross_entropy(images[:, 0, 0, :10], labels, torch.ones(10)),
    "generator": lambda images, labels: images.clone().normal_(generator=torch.Generator()),
    "numpy": lambda images, labels: labels.numpy(),
    "collective": lambda images, labels: distributed.sum_over_ranks(torch.tensor(len(labels))),
    "pickle": lambda images, labels: distributed.gather({"labels": labels}),
    "other GPU": lambda images, labels: dist.all_reduce(labels.to("cuda:3")),
    "read": lambda images, labels: labels.max().item(),
}


class Planted(Supervised):
    def __call__(self, model, batch, step):
        FAULTS[fault](*batch)
        return super().__call__(model, batch, step)


device, caught = distributed.start(), {}
data = load_data(DataSpec(limit_train=32), device)
for fault in FAULTS:
    model = to_device(starting_model(ModelSpec("lenet300"), data), device)
    stepper = Stepper(model, Planted(), build_optimizer(model, OptimizerSpec()), lambda _: 1.0, StepSpec())
    try:
        for step, batch in enumerate(TrainingBatches(data, BatchSpec(8)).epoch(0)):
            stepper(batch, step)
    except BaseException as error:
        caught[fault] = f"{type(error).__name__}: {error}"
if distributed.is_main():
    Path("caught.json").write_text(json.dumps(caught))
distributed.finish()
