"""What must hold whatever the number of processes, under real torchrun."""

import json
from pathlib import Path

import pytest
import torch
from helpers import ROOT, SMALL_CLASSIFIER, environment, free_port, result, run_script, sample_data
from processes import start

from lib.models import ModelSpec, starting_model


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """By the number of processes, what each rank of tests/ranks.py reported."""
    found = {}
    for count in (1, 2, 3):
        folder = tmp_path_factory.mktemp("ranks")
        run_script("tests/ranks.py", processes=count, cwd=folder)
        found[count] = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(count)]
    return found


@pytest.mark.parametrize("name", ["sandwich", "uniform", "progressive", "poisoned"])
@pytest.mark.parametrize("count", [2, 3])
def test_ranks_hold_identical_weights_after_training(reports, name, count):
    first, *others = (report[name] for report in reports[count])
    assert others == [first] * (count - 1)
    assert first["live"] != first["start"]
    assert first["skipped"] == (name == "poisoned")


@pytest.mark.parametrize("count", [2, 3])
def test_a_global_batch_means_the_same_on_any_number_of_processes(reports, count):
    assert reports[count][0]["last_layer"] == pytest.approx(reports[1][0]["last_layer"], abs=1e-6)


def test_evaluation_counts_each_image_once(reports):
    data, expected = sample_data(limit_eval=101), torch.zeros(10, 10, dtype=torch.long)
    model = starting_model(ModelSpec("lenet300"), data)
    for image, label in data.test.batches(1):
        expected[label, model(image).argmax()] += 1
    assert expected.sum() == 101
    for ranks in reports.values():
        for report in ranks:
            assert report["confusions"] == [expected.tolist()] * 2


def test_the_old_launcher_works_and_one_rank_speaks():
    words = [ROOT / "train_cifar.py", *SMALL_CLASSIFIER, "--batch_size=65", "--sync-bn", "--out", "run"]
    ranks = ["--nproc_per_node=2", f"--master_port={free_port()}"]
    process = start(words, environment(), "out.txt", "err.txt", ranks, launcher="torch.distributed.launch")
    assert process.wait(300) == 0, Path("err.txt").read_text()
    for notice in ("using 64", "--sync-bn needs CUDA", "epoch 1/1"):
        assert Path("out.txt").read_text().count(notice) == 1
    assert result("run")["test_images"] == 200


def test_a_mistake_under_torchrun_is_said_once():
    done = run_script("train_cifar.py", "--init", "missing.pt", processes=2, status=1)
    assert done.stderr.count("train_cifar.py: error: missing.pt does not exist") == 1
