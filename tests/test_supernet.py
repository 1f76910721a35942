"""Training a supernet: the three strategies, and train_supernet.py."""

import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    SMALL_SUPERNET,
    open_supernet,
    randomise_norms,
    refused,
    result,
    run_here,
    sample_data,
    subnet_losses,
    table,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lib import nas
from lib.checkpoint import fingerprint, load_model
from lib.classification import evaluate
from lib.layers import recalibrate
from lib.models import Block, ModelSpec, ResNetChoices, starting_model
from lib.models.resnet_choices import RESNET_SPACES
from lib.nas.inherit import InheritedAccuracy
from lib.training import OptimizerSpec, StepSpec, build_optimizer
from lib.training.step import Stepper
from train_supernet import progressive

TINY = RESNET_SPACES["tiny"]


def supernet():
    return randomise_norms(starting_model(ModelSpec("resnet_nas", TINY.options(TINY.largest())), sample_data()))


def space_of(model, choices=TINY):
    return nas.ResNetSpace(model, choices)


def batch():
    return next(sample_data().train.batches(8))


def test_in_a_sandwich_only_the_largest_subnet_sees_the_labels():
    model, (images, labels), asked = supernet(), batch(), []

    def spy(images, arch):
        asked.append(arch)
        return model(images, arch=arch)

    objective = subnet_losses(space_of(model), "sandwich", random_subnets=2)
    true, false = ([loss for loss, _ in objective(spy, (images, y), 3)] for y in (labels, (labels + 1) % 10))
    assert len(true) == objective.passes == 4
    smallest = ((Block(0.5, 1, 3),),) * 3
    assert (asked[0], asked[3]) == (TINY.largest(), smallest)
    assert true[0] != false[0]
    assert true[1:] == false[1:]

    teacher, student = model(images).softmax(1), model(images, arch=smallest).softmax(1)
    torch.testing.assert_close(true[0], F.nll_loss(teacher.log(), labels))
    torch.testing.assert_close(true[3], (teacher * (teacher / student).log()).sum(1).mean())
    true[3].backward()
    assert model.net.layer1[1].conv1.weight.grad is None  # only the teacher runs this block


def test_progressive_opens_scales_one_by_one_and_then_depths(monkeypatch):
    full = RESNET_SPACES["resnet50"]
    monkeypatch.setattr(nas.ResNetSpace, "sample", lambda space, rng: space.sampled_ranges)
    spaces = [progressive(space_of(None, full), None, epoch, opening=(60, 65, 89))[0] for epoch in range(100)]
    assert {space.kernels for space in spaces} == {full.kernels}
    assert [len(space.scales) for space in spaces[59:67]] == [1, 1, 2, 3, 4, 5, 6, 6]
    assert spaces[62].scales == (1.0, 1.25, 1.5)
    assert spaces[65].depths == ((6, 6), (8, 8), (12, 12), (6, 6))
    assert {space.depths[2][0] for space in spaces} == set(range(3, 13))
    assert spaces[88] != spaces[89] == full


def test_a_step_leaves_skipped_blocks_alone_and_decays_unused_slices():
    model, only_smallest = supernet(), ResNetChoices(TINY.skeleton, ((1, 1),) * 3, (0.5,), (3,))
    before = {name: weight.clone() for name, weight in model.net.named_parameters()}
    optimizer = build_optimizer(model, OptimizerSpec(lr=0.5, weight_decay=0.1))
    Stepper(model, subnet_losses(space_of(model, only_smallest), "uniform"), optimizer, lambda step: 1.0, StepSpec())(
        batch(), 0
    )
    assert torch.equal(model.net.layer1[1].conv2.weight, before["layer1.1.conv2.weight"])
    torch.testing.assert_close(model.net.layer1[0].conv2.weight[4:], 0.95 * before["layer1.0.conv2.weight"][4:])
    Stepper(model, subnet_losses(space_of(model), "sandwich"), optimizer, lambda step: 1.0, StepSpec())(
        batch(), 1
    )  # a late first gradient
    assert not torch.equal(model.net.layer1[1].conv2.weight, before["layer1.1.conv2.weight"])


def test_inherited_fitness_is_that_of_each_subnet_on_its_own(supernet_run):
    space, task = open_supernet(supernet_run)
    model, data, rng, before = space.supernet, task.data, random.Random(0), fingerprint(space.supernet)
    calibration, parent = data.calibration(96, batch_size=48), space.sample(rng)
    archs = [space.largest(), space.smallest(), parent, parent, *(space.mutate(parent, rng) for _ in range(5))]
    archs += [space.sample(rng) for _ in range(3)]

    def alone(arch):
        subnet = space.build(arch)
        recalibrate(subnet, calibration)
        return evaluate(subnet, data.val).top1

    expected = [alone(arch) for arch in archs]
    archs = [*map(space.arch_of, archs)]
    assert len(set(expected)) > 3
    assert InheritedAccuracy(model, calibration, data.val)(archs) == expected
    assert InheritedAccuracy(model, calibration, data.val, most_bytes=1)(archs[:3]) == expected[:3]
    assert fingerprint(model) == before


def test_the_result_has_the_figures_of_the_model_file(supernet_run):
    metrics, (space, task) = result(supernet_run), open_supernet(supernet_run)
    model, data = space.supernet, task.data
    assert metrics["top1"] == evaluate(load_model(supernet_run), data.test).top1 > 40
    assert metrics["val_top1"] == evaluate(model, data.val).top1
    smallest = space.build(space.smallest())
    recalibrate(smallest, data.calibration(128))
    assert metrics["smallest_top1"] == evaluate(smallest, data.test).top1
    assert metrics["smallest_params"] == sum(p.numel() for p in smallest.parameters()) < metrics["params"]


def test_the_run_folder_has_its_records(supernet_run):
    rows = table(supernet_run / "metrics.csv")
    assert [row["epoch"] for row in rows] == ["1", "2"]
    assert {"train_loss", "train_distill_loss", "val_top1", "val_smallest_top1", "lr", "seconds"} <= set(rows[0])
    events = EventAccumulator(str(supernet_run / "tb")).Reload().Scalars("val_top1")
    assert [event.value for event in events] == pytest.approx([float(row["val_top1"]) for row in rows])
    log = (supernet_run / "log.txt").read_bytes()
    assert b"epoch 2/2" in log
    assert b"\r" not in log
    assert (supernet_run / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert (supernet_run.parent / "runs/train_supernet/latest").resolve() == supernet_run


def test_a_space_of_ones_own_with_a_cosine_head_trains_progressively():
    Path("space.YML").write_bytes(
        b"\xef\xbb\xbfplanes: [4, 8]\r\n\r\ndepths: [[1, 2], 1]\r\nscales: [5e-1, 1]\r\nkernels: 3"
    )
    flags = ("--space", "space.YML", "--head", "cosine", "--strategy", "progressive", "--epochs", 2, "--out", "run")
    run_here("train_supernet.py", *SMALL_SUPERNET, *flags, "--opening-epochs", 1, 1.2, 1.5)
    model, ranges = load_model("run"), open_supernet("run")[0].ranges
    assert (ranges.depths, ranges.scales) == (((1, 2), (1, 1)), (0.5, 1.0))
    assert model(torch.rand(4, 1, 28, 28)).abs().max() <= 16
    assert result("run")["epoch"] == 2  # the first ends before every subnet is open


def test_a_supernet_needs_validation_data():
    assert "--val-fraction" in refused("train_supernet.py", "--val-fraction", 0)
    assert not Path("runs").exists()
