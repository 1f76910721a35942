"""Run under torchrun by the tests: each rank trains, and writes what it then holds to rank-N.json."""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from helpers import subnet_losses

from lib import distributed, nas
from lib.checkpoint import fingerprint
from lib.classification import evaluate
from lib.data import BatchSpec, DataSpec, TrainingBatches, load_data
from lib.models import ModelSpec, starting_model, to_device
from lib.models.resnet_choices import RESNET_SPACES
from lib.runs import Run
from lib.training import LoopSpec, OptimizerSpec, Supervised, build_optimizer, train

device, choices, report = distributed.start(), RESNET_SPACES["tiny"], {}
data = load_data(DataSpec(limit_train=96, limit_eval=101), device)


def fit(name, objective, spec):
    model = to_device(starting_model(spec, data), device, sync_bn="--sync-bn" in sys.argv)
    start, run = fingerprint(torch.nn.ParameterList(model.parameters())), Run("ranks", name, {})
    batches, optimizer = TrainingBatches(data, BatchSpec(24)), build_optimizer(model, OptimizerSpec(lr=0.02))
    loop = LoopSpec(epochs=1, find_unused=spec.model == "resnet_nas")
    outcome = train(model, objective, batches, optimizer, lambda _: 1.0, loop, run, evaluate=lambda _: {}, export=id)
    run.close()
    live = fingerprint(torch.nn.ParameterList(model.parameters()))
    report[name] = {"start": start, "live": live, "result": fingerprint(outcome.model)}
    report[name]["skipped"] = outcome.row["skipped_steps"]
    return outcome.model


class PoisonedOnTheLastRank(Supervised):
    def __call__(self, model, batch, step):
        poisoned = step == 1 and distributed.rank() == distributed.world_size() - 1
        return super().__call__(model, (batch[0] * (torch.nan if poisoned else 1), batch[1]), step)


supernet = ModelSpec("resnet_nas", choices.options(choices.largest()))
space = nas.ResNetSpace(starting_model(supernet, data), choices)
fit("sandwich", subnet_losses(space, "sandwich"), supernet)
fit("uniform", subnet_losses(space, "uniform"), supernet)
fit("progressive", subnet_losses(space, "progressive", opening=(0, 1, 2)), supernet)
fit("poisoned", PoisonedOnTheLastRank(), ModelSpec("lenet5", {"batchnorm": True}))
plain = fit("plain", Supervised(), ModelSpec("lenet300"))
report["last_layer"] = plain.net.fc3.weight.flatten().tolist()

fixed = starting_model(ModelSpec("lenet300"), data).to(device).eval()
report["confusions"] = [evaluate(fixed, data.test, size, 10).confusion.tolist() for size in (7, 101)]  # 101: idle ranks
Path(f"rank-{distributed.rank()}.json").write_text(json.dumps(report))
distributed.finish()
