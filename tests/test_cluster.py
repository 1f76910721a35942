"""Two torchrun agents on loopback stand for two nodes."""

import json
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from helpers import (
    ROOT,
    SMALL_SUPERNET,
    THIN_SPACE,
    TINY,
    assert_identical,
    environment,
    free_port,
    kill_tree,
    last_state,
    logged,
    run_here,
    run_script,
)
from processes import start

from lib.checkpoint import load_model

SUPERNET = (*SMALL_SUPERNET, "--space", "space.json", "--image-size", 16, "--limit-eval", 64, "--epochs", 3)
SUPERNET += ("--log-every", 1, "--save-minutes", 0)


@contextmanager
def nodes(script, *flags, restarts=0):
    """Each agent has one worker, and writes to node-N.txt."""
    launcher = ["--nnodes=2", f"--max-restarts={restarts}", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    agents, env = [], environment()
    try:
        for node in (0, 1):
            output, own = f"node-{node}.txt", [*launcher, f"--rdzv-conf=is_host={1 - node}"]
            agents.append(start([ROOT / script, *flags], env, output, output, own))
        yield agents
    finally:
        for agent in agents:
            kill_tree(agent)


def said():
    return [Path(f"node-{node}.txt").read_text() for node in (0, 1)]


def succeed(agents):
    assert [agent.wait(240) for agent in agents] == [0, 0], "\n".join(said())


def test_two_nodes_train_and_a_killed_worker_changes_nothing():
    Path("space.json").write_text(json.dumps(THIN_SPACE))
    with nodes("train_supernet.py", *SUPERNET, "--out", "whole") as agents:
        succeed(agents)
    Path("runs/train_supernet/last-started").unlink()
    with nodes("train_supernet.py", *SUPERNET, restarts=2) as agents:
        while not logged("runs/train_supernet/last-started", "step 3/12")():
            assert all(agent.poll() is None for agent in agents), "\n".join(said())
            time.sleep(0.01)
        psutil.Process(agents[1].pid).children()[0].kill()
        succeed(agents)
    (folder,) = Path("runs/train_supernet").glob("2*")
    assert "resuming at step" in (folder / "log.txt").read_text()
    assert_identical(load_model(folder).state_dict(), load_model("whole").state_dict())


def test_one_ranks_error_ends_all_though_they_are_busy():
    Path("net.py").write_text(
        "import os, time, torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self):\n"
        "        super().__init__(256, 10)\n"
        "    def forward(self, x):\n"
        "        if self.training:\n"
        "            time.sleep(600) if os.environ['RANK'] == '0' else {}['the missing key']\n"
        "        return super().forward(x.flatten(1))\n"
    )
    with nodes("train_cifar.py", "--model", "net.py:Net", *TINY) as agents:
        assert [agent.wait(120) for agent in agents] == [1, 1]
    assert all("KeyError: 'the missing key'" in text for text in said())
    assert sum("rank 1 failed" in text for text in said()) == 1


def test_a_run_resumes_on_another_number_of_processes():
    flags = ("--model", "lenet300", *TINY, "--epochs", 2, "--lr", 0.02)
    run_here("train_cifar.py", *flags, "--out", "whole")
    run_script("train_cifar.py", *flags, "--max-steps", 3, "--out", "cut", processes=2)
    assert "resuming at step 3" in run_here("train_cifar.py", "--resume", "--max-steps", 8).stdout
    cut, whole = (last_state(folder)["stepper"]["model"] for folder in ("cut", "whole"))
    assert max(float((cut[name] - whole[name]).abs().max()) for name in whole) == pytest.approx(0, abs=1e-5)
