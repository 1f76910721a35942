"""Runs that are killed or stopped end with the weights of runs that are not."""

import json
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from helpers import (
    SMALL_SUPERNET,
    THIN_SPACE,
    assert_identical,
    last_state,
    logged,
    make_folder,
    result,
    run_here,
    run_script,
    running_until,
    table,
)

from lib.checkpoint import load_model

CLASSIFIER = ("--model", "wrn-10-0.5", "--dropout", 0.2, "--mixup", 0.4, "--ema", 0.9, "--augment", "hard")
CLASSIFIER += ("--optimizer", "adamw", "--lr", 0.01, "--limit-train", 512, "--limit-eval", 100, "--batch-size", 32)
CLASSIFIER += ("--epochs", 2, "--log-every", 1)


def assert_same_end(first, second):
    for part in ("model", "optimizer"):
        states = (last_state(folder)["stepper"][part] for folder in (first, second))
        assert_identical(*(state.get("state", state) for state in states))
    assert_identical(load_model(first).state_dict(), load_model(second).state_dict())
    assert result(first)["top1"] == result(second)["top1"]
    losses = ([float(row["train_loss"]) for row in table(Path(folder, "metrics.csv"))] for folder in (first, second))
    assert next(losses) == pytest.approx(next(losses))


def test_a_supernet_killed_inside_an_epoch_resumes_bit_for_bit():
    Path("space.json").write_text(json.dumps(THIN_SPACE))
    flags = (
        *SMALL_SUPERNET,
        "--space",
        "space.json",
        "--image-size",
        16,
        "--limit-eval",
        64,
        "--epochs",
        3,
        "--log-every",
        1,
    )
    processes = 3  # with two, sums have no order
    run_script("train_supernet.py", *flags, "--out", "whole", processes=processes)
    flags += ("--save-minutes", 0, "--out", "cut")
    with running_until(logged("cut", "step 6/15"), "train_supernet.py", *flags, processes=processes):
        pass
    assert 5 <= last_state("cut")["position"]["step"] < 15
    run_script("train_supernet.py", "--resume", "--out", "cut", processes=processes)
    assert_same_end("whole", "cut")


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    done = run_here("train_cifar.py", *CLASSIFIER, "--resume", "--out", "run", cwd=folder)
    assert "no checkpoint in" in done.stdout
    return folder / "run"


def test_sigterm_saves_and_prints_the_command_that_resumes(whole):
    with running_until(logged("cut", "step 3/32"), "train_cifar.py", *CLASSIFIER, "--out", "cut") as process:
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
    assert f"train_cifar.py --resume --out {Path('cut').resolve()}" in Path("output.txt").read_text()
    assert 3 <= last_state("cut")["position"]["step"] < 32
    run_here("train_cifar.py", "--resume")  # the latest run
    assert_same_end(whole, "cut")


def test_a_run_cut_by_max_steps_goes_on_as_if_it_had_not_been(whole):
    run_here("train_cifar.py", "--config", whole / "config.yaml", "--max-steps", 21, "--out", "cut")
    assert [row["step"] for row in table("cut/metrics.csv")] == ["16", "21"]
    run_here("train_cifar.py", "--resume", "--out", "cut", "--max-steps", 32)
    assert_same_end(whole, "cut")


def test_sigterm_to_every_process_saves_though_loader_workers_are_among_them():
    make_folder("photos", {"a": 200, "b": 200})
    flags = ("--dataset", "photos", "--model", "lenet300", "--image-size", 16, "--batch-size", 4, "--lr", 1e-3)
    flags += ("--workers", 1, "--log-every", 1, "--out", "cut")
    with running_until(logged("cut", "step 3/"), "train_cifar.py", *flags, processes=2, cold=True) as process:
        for member in reversed([process, *psutil.Process(process.pid).children(recursive=True)]):  # as SLURM does
            with suppress(psutil.NoSuchProcess):
                member.terminate()
        process.wait(60)
    assert f"stopping at step {last_state('cut')['position']['step']}\n" in Path("output.txt").read_text()
