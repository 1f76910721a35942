"""Run under torchrun by the tests: each rank goes through prune.py's commands, and writes what it then holds."""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

import prune
from lib import distributed
from lib.checkpoint import fingerprint
from lib.layers import masks_of
from lib.tasks import ClassifierTask
from lib.training import loop

report, live, test = [], [], ClassifierTask.test


class WatchedStepper(loop.Stepper):
    def __init__(self, model, *more):
        super().__init__(model, *more)
        live[:] = model.parameters()


def watched_test(evaluator, outcome, folder):
    masks = {name: mask.flatten().nonzero().sum().item() for name, mask in masks_of(outcome.model.net).items()}
    report.append(
        {"live": fingerprint(torch.nn.ParameterList(live)), "result": fingerprint(outcome.model), "masks": masks}
    )
    return test(evaluator, outcome, folder)


loop.Stepper, ClassifierTask.test = WatchedStepper, watched_test
for number, (command, *flags) in enumerate(json.loads(Path("commands.json").read_text())):
    parser, main = prune.load(command)
    main(parser.read([*map(str, flags), "--out", f"run-{number}"]))
Path(f"rank-{distributed.rank()}.json").write_text(json.dumps(report))
distributed.finish()
