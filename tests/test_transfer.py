"""Search by fine-tuning, and its rounds on source data."""

import gc
import json
import random
from functools import partial
from pathlib import Path

import pytest
import torch
from helpers import (
    assert_identical,
    logged,
    make_folder,
    open_supernet,
    refused,
    result,
    run_here,
    run_script,
    running_until,
    sample_data,
    table,
)

from lib import nas
from lib.checkpoint import load_model
from lib.data import BatchSpec
from lib.models import ModelSpec
from lib.models.resnet_choices import RESNET_SPACES
from lib.nas.candidates import Score
from lib.training import LoopSpec, OptimizerSpec, Supervised, TrainingSetup, build_optimizer

SEARCH = ("--fitness", "finetune", "--dataset", "photos", "--image-size", 16, "--batch-size", 8, "--workers", 0)
SEARCH += ("--population", 4, "--generations", 1, "--epochs", 2, "--halving", 2, "--max-macs", "40%", "--lr", 0.05)


def test_successive_halving_spends_the_epochs_on_the_best():
    spent = []

    def fitness(archs, epochs):
        spent.append((sorted(archs), epochs))
        return [Score(arch - 10 * epochs, 0.0, epochs) for arch in archs]

    scores = nas.SuccessiveHalving(epochs=9)(fitness, [4, 8, 0, 2, 6, 1, 7, 3, 5])
    assert spent == [(list(range(9)), 1), ([6, 7, 8], 3), ([8], 9)]
    assert max(scores, key=lambda score: score.sort_key) == scores[1]
    assert nas.SuccessiveHalving(epochs=9).rungs(2) == [(2, 1), (1, 9)]
    assert nas.SuccessiveHalving(epochs=5, factor=1).rungs(7) == [(7, 5)]


def test_scoring_candidates_leaves_no_tensors_behind(supernet_run):
    (space, task), rng = open_supernet(supernet_run), random.Random(0)
    task.data = sample_data(limit_train=16, limit_eval=16, val_fraction=0.1)
    make_optimizer = partial(build_optimizer, spec=OptimizerSpec())
    training = TrainingSetup(
        task.batches(BatchSpec(16)), Supervised(), make_optimizer, lambda _: 1.0, LoopSpec(epochs=1)
    )
    tuning, alive = nas.RemappingTuner(space, task, training, ModelSpec("resnet_nas"), task.start.weights, 16), []
    gc.collect()
    gc.disable()  # a reference cycle would hold a network until the collector happened to run
    try:
        for _ in range(4):
            tuning.score(space.sample(rng), 1)
            alive.append(sum(type(item) in (torch.Tensor, torch.nn.Parameter) for item in gc.get_objects()))
    finally:
        gc.enable()
    assert alive[1:] == [alive[1]] * 3


def test_two_rounds_with_source_data_on_two_processes_resume_in_the_middle_of_one(supernet_run):
    make_folder("photos", {"dark": 20, "light": 20}, colours=((60,) * 3, (200,) * 3))
    flags = (*SEARCH, "--supernet", supernet_run, "--rounds", 2, "--limit-train", 128, "--limit-eval", 64)
    flags += ("--source-dataset", "sample", "--source-epochs", 2, "--source-batch-size", 32, "--head", "cosine")
    run_script("search_ga.py", *flags, "--out", "whole", processes=2)
    metrics, rows = result("whole"), table("whole/candidates.csv")
    assert len({row["arch"] for row in rows}) == len(rows) == 16
    assert [row["epochs"] for row in rows].count("2") == 8
    assert metrics["macs"] <= 0.4 * metrics["start_macs"]
    assert metrics["arch"] == json.loads(Path("whole/arch.json").read_text())
    winner, source = load_model("whole"), load_model("whole/source-2")
    assert (winner.card.classes, winner.card.image_size, metrics["top1"]) == (["dark", "light"], 16, 100)
    assert (source.card.classes, source.card.image_size) == (sample_data().classes, 28)
    assert source.net.arch == winner.net.arch

    with running_until(logged("cut", "generation 2"), "search_ga.py", *flags, "--out", "cut", processes=2):
        pass
    assert not Path("cut/result.json").exists()
    done = run_script("search_ga.py", "--resume", "--out", "cut", processes=2)
    assert done.stdout.count("after 1 epoch") <= 2
    assert table("cut/candidates.csv") == rows
    assert_identical(load_model("cut").state_dict(), winner.state_dict())


def test_a_search_from_an_ordinary_model_starts_at_its_architecture(supernet_run):
    arch = (space := nas.ResNetSpace(None, RESNET_SPACES["tiny"])).describe(space.sample(random.Random(3)))
    Path("arch.json").write_text(json.dumps(arch))
    small = ("--limit-train", 64, "--limit-eval", 64)
    run_here("train_cifar.py", *small, "--init", supernet_run, "--arch", "arch.json", "--epochs", 0, "--out", "start")
    run_here(
        "search_ga.py", *small, "--init", "start", "--population", 2, "--generations", 0, "--epochs", 1, "--out", "run"
    )
    assert json.loads(table("run/candidates.csv")[0]["arch"]) == arch
    assert result("run")["start_macs"] == result("start")["macs"]


@pytest.mark.parametrize("flags", [("--rounds", 2), ("--repeats", 2)])
def test_a_flag_of_another_kind_of_search_is_refused(supernet_run, flags):
    assert f"leave out {flags[0]}" in refused("search_ga.py", "--supernet", supernet_run, *flags)
