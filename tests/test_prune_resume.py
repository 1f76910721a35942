"""Every pruning method agrees across ranks, and a run that is cut anywhere ends as one that is not."""

import gc
import itertools
import json
import signal
from pathlib import Path

import pytest
from helpers import EVERY_TECHNIQUE, TINY, assert_identical, logged, prune, result, run_script, running_until, table

from lib.checkpoint import load_model
from lib.layers import masks_of
from lib.training.step import Stepper
from lib.utils import UserError

CALIBRATION = ("--calibration-images", 64, "--eval-batch-size", 16)
# A command, and the steps before which it is cut, counted over all its stages.
COMMANDS = [
    (("init", "--pruner", "grasp", "--lottery-rounds", 1, "--rewind-epochs", 0.5), (5, 11)),
    (("gradual", "--ema", 0.9), (3,)),
    (("sparse", "--method", "momentum", "--update-every", 2), (5,)),
    (("sparse", "--method", "dsr", "--update-every", 2), (5,)),
    (("sparse", "--method", "deepr"), (3,)),
    (("sparse", "--method", "tied"), (3,)),
    (("admm", "--admm-epochs", 2, "--admm-period", 0.5), (5, 11)),
    (("oneshot", *CALIBRATION), (3,)),
    (("channels", *CALIBRATION), (3,)),
    (("distill", "--lr", 1e-3), (6,)),
    (("distill", "--lr", 1e-3, "--max-params", "40%", "--patience", 1, "--regate-patience", 1), (2, 7, 18)),
    (("compress", "--deepspeed-config", "ds.json", *CALIBRATION), (1, 4)),
]


@pytest.fixture
def start(lenet_run):
    Path("ds.json").write_text(json.dumps({"compression_training": EVERY_TECHNIQUE}))
    return ("--init", str(lenet_run), *TINY, "--epochs", 2)


def assert_same_model(first, second):
    first, second = load_model(first), load_model(second)
    assert_identical(first.state_dict(), second.state_dict())
    assert_identical(masks_of(first.net), masks_of(second.net))


class Cut(BaseException):
    pass


@pytest.mark.parametrize(("command", "cuts"), COMMANDS, ids=[f"{n}-{c[0]}" for n, (c, _) in enumerate(COMMANDS)])
def test_a_run_cut_in_any_stage_resumes_bit_for_bit(command, cuts, start, monkeypatch):
    prune(*command, *start, "--out", "whole")
    calls, step = itertools.count(), Stepper.__call__

    def fragile(*arguments):
        if next(calls) in cuts:
            raise Cut
        return step(*arguments)

    monkeypatch.setattr(Stepper, "__call__", fragile)
    for _ in cuts:
        with pytest.raises(Cut):
            prune(*command, *start, "--save-minutes", 0, "--resume", "--out", "cut")
        gc.collect()  # lets go of the folder's lock, as the end of a process would
    prune(command[0], "--resume", "--out", "cut")
    assert_same_model("whole", "cut")
    assert result("cut")["test_loss"] == result("whole")["test_loss"]


def test_ranks_hold_the_same_masks_and_weights(start):
    commands = [[*command, *start] for command, _ in COMMANDS if "--max-params" not in command]  # its phases are slow
    Path("commands.json").write_text(json.dumps(commands))
    run_script("tests/pruning_ranks.py", processes=2)
    first, second = (json.loads(Path(f"rank-{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    assert len({report["result"] for report in first}) == len(commands)


def test_sparse_training_killed_on_two_processes_resumes_bit_for_bit():
    flags = ("sparse", "--method", "rigl", "--update-every", 3, *TINY, "--epochs", 8, "--log-every", 1)
    run_script("prune.py", *flags, "--out", "whole", processes=2)
    with running_until(logged("cut", "step 7/"), "prune.py", *flags, "--save-minutes", 0, "--out", "cut", processes=2):
        pass
    assert not Path("cut/result.json").exists()
    run_script("prune.py", "sparse", "--resume", processes=2)
    assert_same_model("whole", "cut")
    assert_same_model("whole/stop.pt", "cut/stop.pt")
    assert table("cut/metrics.csv")[-1]["rewired"] == table("whole/metrics.csv")[-1]["rewired"] != "0"


def test_a_signal_deep_inside_a_run_names_the_command_for_the_whole():
    flags = ("admm", *TINY, "--repeats", 2, "--pretrain-epochs", 500, "--log-every", 1, "--out", "cut")
    with running_until(logged("cut/seed-0/pretrain", "step 2/"), "prune.py", *flags) as process:
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
    assert f"prune.py admm --resume --out {Path('cut').resolve()}\n" in Path("output.txt").read_text()
    with pytest.raises(UserError, match="another --max-steps"):
        prune("admm", "--resume", "--out", "cut", "--max-steps", 5)
