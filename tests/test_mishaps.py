"""The real scripts meet a full disk, divergence, too little memory and bad input."""

import shutil
import signal
from pathlib import Path

import pytest
import torch
from helpers import (
    ROOT,
    TINY,
    Trap,
    last_state,
    logged,
    make_folder,
    refused,
    result,
    run_script,
    running_until,
    table,
)

from lib.utils.checkpoint_files import FORMAT_VERSION, write_checkpoint

SMALL = ("--model", "lenet300", *TINY, "--lr", 0.02)
OWN = """
import os, torch
class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(256, 10)
        self.calls = 0
    def forward(self, x):
        self.calls += self.training
        y = super().forward(x.flatten(1))
        return {}
"""


@pytest.fixture
def trained(stored):
    shutil.copytree(stored / "classifier", "run")
    return {name: Path("run", name).read_bytes() for name in ("last.pt", "model.pt")}


def test_a_write_that_fails_midway_leaves_the_checkpoint_whole(trained):
    most = (len(trained["last.pt"]) + len(trained["model.pt"])) // 2
    resume = (ROOT / "train_cifar.py", "--resume", "--out", "run", "--epochs", 2)
    done = run_script("tests/with_file_limit.py", most, *resume, status=2)
    assert done.stderr.count("\n") == 1, done.stderr
    assert "free some disk space" in done.stderr
    assert Path("run/last.pt").read_bytes() == trained["last.pt"]
    assert not list(Path("run").glob(".*.partial"))


@pytest.mark.parametrize("flags", [(), ("--max-steps", 5, "--save-minutes", 0)])
def test_divergence_stops_with_advice_and_keeps_the_last_good_checkpoint(trained, flags):
    line = refused("train_cifar.py", "--resume", "--out", "run", "--epochs", 4, "--lr", 1e30, *flags)
    assert "diverged" in line
    assert "lower --lr" in line
    assert {name: Path("run", name).read_bytes() for name in trained} == trained


def test_one_ranks_non_finite_loss_skips_the_step_on_all():
    Path("net.py").write_text(
        OWN.format("y * torch.nan if (os.environ['RANK'], self.calls, self.training) == ('1', 2, True) else y")
    )
    run_script("train_cifar.py", "--model", "net.py:Net", *TINY, "--epochs", 1, "--out", "run", processes=2)
    assert table("run/metrics.csv")[0]["skipped_steps"] == "1"
    assert result("run")["test_loss"] < 10


def test_too_little_memory_gets_advice():
    Path("net.py").write_text(OWN.format("y + torch.empty(1 << 50).sum() if self.training else y"))
    assert "out of memory; raise --accumulate" in refused("train_cifar.py", "--model", "net.py:Net", *TINY)


def test_a_second_run_is_kept_out_and_ctrl_c_saves():
    flags = (*SMALL, "--epochs", 100_000, "--log-every", 1, "--out", "run")
    with running_until(logged("run", "step 2/"), "train_cifar.py", *flags) as process:
        assert "another run is writing" in refused("train_cifar.py", *flags, "--overwrite")
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 128 + signal.SIGINT
    assert f"--resume --out {Path('run').resolve()}" in Path("output.txt").read_text()
    assert last_state("run")["position"]["step"] == Path("run/log.txt").read_text().count("\nstep ")
    assert "--batch-size 16 (was 32)" in refused("train_cifar.py", "--resume", "--batch-size", 16)


def test_a_search_that_is_stopped_prints_the_command_that_resumes(stored):
    flags = (
        "--supernet",
        stored / "supernet",
        "--fitness",
        "finetune",
        "--epochs",
        100_000,
        "--halving",
        1,
        "--out",
        "run",
    )
    with running_until(logged("run", "run folder"), "search_ga.py", *flags) as process:
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
    assert f"search_ga.py --resume --out {Path('run').resolve()}" in Path("output.txt").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("train_supernet.py", "--init", "missing.pt"), "missing.pt does not exist"),
        (("train_retinaface.py", "--init", "cut.pt", "--detect", "photos"), "damaged"),
        (("profile_model.py", "run/last.pt"), "use the model.pt beside it"),
        (("search_ga.py", "--supernet", "newer.pt"), "update netcarve"),
        (("prune.py", "channels", "--init", "code.pt"), "pickled code"),
        (("train_cifar.py", "--optimizer", "adma"), "did you mean adam?"),
        (("train_cifar.py", "--config", "recipe.yaml"), "did you mean batch-size?"),
        (("prune.py", "gradual", "--sparsity", 90), "write 0.1 for 10%"),
        (("train_cifar.py", "--image-size", 100_000), "from 1 to 8192"),
        (("train_cifar.py", "--dataset", "photos"), "holds no pictures"),
        (("train_cifar.py", "--arch", "run/result.json"), "must be a list of stages"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_one_line_and_leaves_nothing(words, message, trained):
    Path("cut.pt").write_bytes(trained["model.pt"][:5000])
    write_checkpoint("newer.pt", "model", {"format_version": FORMAT_VERSION + 1})
    torch.save({"state_dict": Trap()}, "code.pt")
    Path("recipe.yaml").write_text("batchsize: 3")
    make_folder("photos", {"a": 2, "b": 0})
    assert message in refused(*words)
    assert not Path("runs").exists()
    assert not Path("sprung").exists()
