"""Supernets of a trained network's widths, heads and blocks, and fronts."""

import json
import random
import runpy
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    assert_identical,
    last_state,
    logged,
    open_supernet,
    refused,
    result,
    run_here,
    run_script,
    running_until,
    sample_folder,
    table,
)

from lib import nas
from lib.checkpoint import load_model
from lib.classification import evaluate
from lib.layers import masks_of
from lib.profiling import Budget, Stopwatch, count
from lib.training import last_epoch, train

SMALL = ("--limit-train", 512, "--limit-eval", 200, "--calibration-images", 128)
NETWORKS = """
import timm
from torch import nn

class Block(nn.Sequential):
    def forward(self, x):
        return (x + super().forward(x)).relu()

def conv(inputs, outputs, stride=1):
    return nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs, momentum=0.05)

def residual(num_classes, in_channels):
    blocks = [Block(*conv(12, 12), nn.ReLU(), *conv(12, 12)) for _ in range(3)]
    return nn.Sequential(*conv(in_channels, 12, 4), nn.ReLU(), *blocks, nn.Flatten(), nn.Linear(12 * 49, num_classes))

def transformer(num_classes, in_channels):
    return timm.models.VisionTransformer(28, 7, in_channels, num_classes, embed_dim=32, depth=2, num_heads=4)
"""


def own(home, name="residual"):
    return "--model", f"{home}/networks.py:{name}"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with a user's networks, the run `original` of one, and its untrained `supernet`."""
    folder = tmp_path_factory.mktemp("parts")
    (folder / "networks.py").write_text(NETWORKS)
    flags = ("--epochs", 3, "--lr", 0.03, "--val-fraction", 0.1, "--shift", 0)
    run_here("train_cifar.py", *own(folder), *flags, "--out", "original", cwd=folder)
    flags = ("--space", "model", "--init", "original", *SMALL, "--epochs", 0)
    run_here("train_supernet.py", *own(folder), *flags, "--out", "supernet", cwd=folder)
    return folder


def opened(home, run=None):
    space, task = open_supernet(run or home / "supernet", own(home)[1])
    space.draw_calibration_images(task, 128)
    return space.supernet, space, task


def search_flags(home, *more):
    more = "--latency-runtime", "pytorch", *more  # an export would take longer than the search
    return "--supernet", home / "supernet", *own(home), "--population", 4, "--children", 4, "--generations", 2, *more


def as_subnet(home, path):
    return load_model(path, runpy.run_path(home / "networks.py")["residual"](10, 1))


@pytest.fixture(scope="module")
def searched(home):
    run_here("search_ga.py", *search_flags(home, "--max-macs", "40%", "--out", home / "searched"), cwd=home)
    return home / "searched"


def test_an_untrained_supernet_is_its_original(home):
    assert_identical(opened(home)[0].state_dict(), as_subnet(home, home / "original").state_dict())


def test_every_move_spends_the_budget_and_costs_what_is_counted(home):
    (_, space, _), rng = opened(home), random.Random(0)
    limit = space.cost(space.largest()).macs * 2 // 5
    moves, starts = space.search_space_and_starts(Budget(limit), None)
    archs = [*starts, *(moves.sample(rng) for _ in range(5))]
    archs += [moves.mutate(rng.choice(archs), rng) for _ in range(20)]
    archs += [moves.crossover(*rng.sample(archs, 2), rng) for _ in range(10)]
    assert len(set(archs)) > 10
    for arch in set(archs):
        cost = count(subnet := space.build(arch), subnet.example())
        assert (cost["macs"], cost["params"]) == space.cost(arch)
        assert 0.8 * limit < cost["macs"] <= limit


def test_the_search_never_ends_further_from_the_original_than_prune_channels(home, searched):
    flags = ("--init", home / "original", *SMALL, "--max-macs", "40%", "--epochs", 0)
    run_here("prune.py", "channels", *own(home), *flags, "--out", "pruned")
    original, _, task = opened(home)
    data = task.data
    images = torch.cat([images for images, _ in data.val.batches(200)])

    temperature = max(1, original.eval()(images).var(1).mean().sqrt().item())

    def divergence(run):
        ours, theirs = ((net.eval()(images) / temperature).log_softmax(1) for net in (as_subnet(home, run), original))
        return F.kl_div(ours, theirs, reduction="batchmean", log_target=True)

    assert result(searched)["val_divergence"] == pytest.approx(divergence(searched).item(), rel=1e-3)
    assert {row["lever"] for row in table(searched / "baselines.csv")} == {"channels", "blocks", "channels blocks"}
    assert divergence(searched) <= divergence("pruned")
    assert evaluate(as_subnet(home, searched), data.test).top1 == result(searched)["top1"] > 60


def test_the_search_reads_no_labels(home):
    _, space, task = opened(home)
    arch, val = space.greedy(Budget(space.cost(space.largest()).macs // 2)), task.data.val
    (before,) = nas.DivergenceFitness(space, task).scores([arch], 200)
    val.labels[:] = (val.labels + 1) % 10
    (after,) = nas.DivergenceFitness(space, task).scores([arch], 200)
    assert after.sort_key == before.sort_key
    assert after.fitness < before.fitness - 30


def test_on_a_folder_with_no_labels_accuracy_is_agreement_with_the_original(lenet_run):
    Path("flat").mkdir()
    for picture in sample_folder("photos").glob("*/*"):
        picture.rename(Path("flat", picture.name))
    Path("flat/broken.JPG").write_text("no picture")
    run_here("train_supernet.py", "--init", lenet_run, "--dataset", "flat", "--epochs", 0, "--out", "supernet")
    run_here("search_ga.py", "--supernet", "supernet", "--max-macs", "5%", "--evaluations", 2, "--out", "run")
    original, data = load_model("supernet"), open_supernet("supernet")[1].data
    images = torch.cat([images for images, _ in data.test.batches(64)])
    agreement = (load_model("run")(images).argmax(1) == original(images).argmax(1)).double().mean().item()
    assert (result("supernet")["agreement"], result("run")["agreement"]) == (100, pytest.approx(100 * agreement))
    assert agreement < 1
    assert all(result(run)["top1"] is None for run in ("supernet", "run"))
    assert "two classes" in refused("train_supernet.py", "--dataset", "flat")


@pytest.mark.parametrize("power", [0.6, 1.8])
def test_a_latency_budget_is_met_and_spent_though_the_formula_is_off(home, monkeypatch, power):
    """The clock is a power of the MACs, which no sum of them can fit."""

    def share(stopwatch, model, *_):
        return (count(model, model.example())["macs"] / result(home / "supernet")["macs"]) ** power

    monkeypatch.setattr(Stopwatch, "share", share)
    monkeypatch.setattr(Stopwatch, "start_ms", lambda _: 10.0)
    run_here("search_ga.py", *search_flags(home, "--max-latency-ms", 6, "--evaluations", 4, "--out", "run"))
    assert 0.54 < share(None, as_subnet(home, "run")) == pytest.approx(result("run")["latency_ms"] / 10)
    assert result("run")["latency_ms"] <= 6


def test_two_processes_and_a_resume_score_the_same_candidates(home, searched):
    flags = search_flags(home, "--max-macs", "40%")
    run_script("search_ga.py", *flags, "--out", "two", processes=2)
    assert table("two/candidates.csv") == table(searched / "candidates.csv")
    run_here("search_ga.py", *flags, "--generations", 1, "--out", "run")
    run_here("search_ga.py", *own(home), "--resume", "--generations", 2, "--out", "run")
    assert table("run/candidates.csv") == table(searched / "candidates.csv")
    assert_identical(as_subnet(home, "run").state_dict(), as_subnet(home, searched).state_dict())


def test_a_front_has_models_of_rising_cost_that_score_what_it_says(home):
    run_here("search_ga.py", *search_flags(home, "--front", 3, "--max-macs", "70%", "--out", "run"))
    rows, data = table("run/front.csv"), opened(home)[2].data
    macs = [int(row["macs"]) for row in rows]
    assert len(rows) == 3
    assert macs[0] * 1.2 < macs[1] < macs[2] / 1.2 < 0.7 * result("run")["start_macs"] / 1.2
    for row in rows:
        model = as_subnet(home, Path("run", row["path"]))
        assert (evaluate(model, data.test).top1, count(model, model.example())["macs"]) == (
            float(row["top1"]),
            int(row["macs"]),
        )
        assert float(row["latency_ms"]) > 0
    run_here("search_ga.py", *search_flags(home, "--front", 2, "--out", "run", "--overwrite"))
    assert sorted(path.name for path in Path("run").glob("front-*")) == ["front-1", "front-2"]


def test_a_front_of_resnet_nas_runs_along_latency_under_such_a_budget(supernet_run):
    flags = ("--supernet", supernet_run, "--population", 6, "--generations", 1, "--calibration-images", 64)
    run_here("search_ga.py", *flags, "--max-latency-ms", "100%", "--latency-samples", 4, "--front", 2, "--out", "run")
    assert all(float(row["latency_ms"]) > 0 for row in table("run/candidates.csv"))
    for row in (rows := table("run/front.csv")):
        assert sum(p.numel() for p in load_model(Path("run", row["path"])).parameters()) == int(row["params"])
    assert len(rows) == 2


def test_an_architecture_file_names_parts_and_its_mistakes_are_explained(home, searched):
    flags = search_flags(home, "--max-macs", "40%", "--evaluations", 1, "--arch", "arch.json")
    Path("arch.json").write_bytes(b"\xef\xbb\xbf" + (searched / "arch.json").read_bytes() + b"\r\n")
    run_here("search_ga.py", *flags, "--out", "run")
    assert result("run")["arch"] == result(searched)["arch"]
    Path("arch.json").write_text(json.dumps({"3.0": 13}))
    assert "3.0 is one of 1, 2" in refused("search_ga.py", *flags)
    Path("arch.json").write_text(json.dumps({"nothing": 1}))
    assert "has no 'nothing'" in refused("search_ga.py", *flags)


def test_training_improves_the_subnets_and_resumes_exactly(home):
    flags = (*own(home), "--init", home / "original", *SMALL, "--limit-train", 1024, "--train-macs", "25%", "15%")
    flags += ("--lr", 0.004, "--shift", 1)
    run_here("train_supernet.py", *flags, "--epochs", 4, "--out", "whole")
    rows = table("whole/metrics.csv")
    assert float(rows[-1]["val_subnets_top1"]) > float(rows[0]["val_subnets_top1"])
    supernet, space, task = opened(home, "whole")
    anchors = [*map(space.extract, space.updates)]
    taken_out = sum(task.comparator(supernet, 1024)(anchor).divergence for anchor in anchors) / 2
    assert taken_out == pytest.approx(float(rows[result("whole")["epoch"]]["val_divergence"]), rel=0.1)
    with running_until(logged("run", "epoch 1/"), "train_supernet.py", *flags, "--epochs", 4, "--out", "run"):
        pass
    run_here("train_supernet.py", *own(home), "--resume", "--out", "run")
    assert_identical(last_state("run")["stepper"]["model"], last_state("whole")["stepper"]["model"])

    search = ("search_ga.py", "--supernet", "run", *own(home), "--latency-runtime", "pytorch")
    run_here(*search, "--max-macs", "15%", "--evaluations", 1, "--out", "small")
    assert result("small")["top1"] == pytest.approx(result("run")["smallest_top1"])
    front = ("--front", 2, "--max-macs", "22%", "--evaluations", 2, "--out", "front")
    run_here(*search, *front)
    assert result("front/front-1")["arch"] == result("small")["arch"]  # the anchor, though 22% / √2 is a little more
    _, space, task = opened(home, "run")
    first, second = sorted(space.updates, key=space.cost)
    between = space.greedy(Budget((space.cost(first).macs + space.cost(second).macs) // 2))
    plain, updated = space.apply(between), space.extract(between)
    assert between not in space.updates
    assert evaluate(updated, task.data.train).loss < evaluate(plain, task.data.train).loss
    shutil.copy(home / "supernet/model.pt", "run/model.pt")
    assert "have changed" in refused("search_ga.py", *own(home), "--resume", "--generations", 20, "--out", "small")


def test_training_keeps_a_sparse_originals_zeros(lenet_run):
    run_here("prune.py", "oneshot", "--init", lenet_run, *SMALL, "--sparsity", 0.6, "--out", "sparse")
    run_here("train_supernet.py", "--init", "sparse", *SMALL, "--epochs", 0, "--out", "untrained")
    assert "no subnets" in refused("train_supernet.py", "--resume", "--epochs", 1, "--out", "untrained")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lib.training.train", lambda *args, **options: train(*args, **options | {"score": last_epoch}))
        run_here(
            "train_supernet.py", "--init", "sparse", *SMALL, "--epochs", 2, "--train-macs", "5%", "--out", "supernet"
        )
    space, task = open_supernet("supernet")
    space.draw_calibration_images(task, 64)
    subnet = space.extract(space.greedy(Budget(60_000)))
    assert space.updates
    assert masks_of(subnet.net)
    assert not any(subnet.net.get_parameter(name)[~mask].any() for name, mask in masks_of(subnet.net).items())


def test_two_processes_train_and_search_a_transformer_on_a_folder(home):
    network, few = own(home, "transformer"), ("--batch-size", 16, "--calibration-images", 32)
    data = ("--dataset", sample_folder("photos"), "--image-size", 28)
    flags = (*network, *data, *few, "--pretrain-epochs", 1, "--epochs", 1, "--strategy", "sandwich")
    run_script("train_supernet.py", *flags, "--out", "supernet", processes=2)
    short = ("--fitness", "finetune", "--population", 2, "--generations", 0, "--epochs", 1, "--max-macs", "50%")
    run_script("search_ga.py", "--supernet", "supernet", *network, *few, *short, "--out", "run", processes=2)
    assert result("run")["macs"] <= result("supernet")["macs"] / 2
    assert any("attn" in name for name in result("run")["arch"])
