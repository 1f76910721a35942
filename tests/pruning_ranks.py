"""Run under torchrun by the tests: each rank goes through prune.py's commands, and writes what it then holds."""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

import prune
from lib import distributed
from lib.checkpoint import fingerprint
from lib.cli.job import Job
from lib.masks import masks_of

report, finish = [], Job.finish


def spy(job, outcome, *more):
    masks = {name: mask.flatten().nonzero().sum().item() for name, mask in masks_of(outcome.model.net).items()}
    live = fingerprint(torch.nn.ParameterList(job.model.parameters()))
    report.append({"live": live, "result": fingerprint(outcome.model), "masks": masks})
    return finish(job, outcome, *more)


Job.finish = spy
for number, (command, *flags) in enumerate(json.loads(Path("commands.json").read_text())):
    parser, main = prune.load(command)
    main(parser.read([*map(str, flags), "--out", f"run-{number}"]))
Path(f"rank-{distributed.rank()}.json").write_text(json.dumps(report))
distributed.finish()
