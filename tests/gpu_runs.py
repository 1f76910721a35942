"""Run under torchrun by the tests: each command line of runs.json, on the GPUs, in one process group."""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import tiny_runs

from lib import distributed
from lib.classification import probe

probe.ITERATIONS = 3  # each further one does the same work
runs = json.loads(Path("runs.json").read_text())
for name in runs:
    tiny_runs.run(name, Path(__file__).resolve().parents[1], runs, "cuda")
    distributed.gather(name)  # the next run may read what rank 0 is still writing
distributed.finish()
