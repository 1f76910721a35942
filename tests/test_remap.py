"""Remapping weights between architectures."""

import json
import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torchvision
from helpers import SMALL_SUPERNET, assert_identical, randomise_norms, result, run_here, sample_data
from hypothesis import given
from hypothesis import strategies as st
from torchvision.models.resnet import Bottleneck

from lib import nas
from lib.checkpoint import load_model, save_model
from lib.layers import recalibrate
from lib.models import (
    ModelSpec,
    ResNetChoices,
    Weights,
    arch_to_json,
    read_weights,
    space_of,
    starting_model,
)
from lib.models.architecture import Block, Skeleton
from lib.models.resnet_choices import RESNET_SPACES
from lib.models.starting import _with_implied_input
from lib.utils import UserError

SPACE = ResNetChoices(Skeleton((6, 8), 5, stem_stride=2), ((1, 3), (1, 2)), (0.5, 1.0, 1.5), (1, 3, 7), (1, 3))
TINY = RESNET_SPACES["tiny"]


def smallest(choices):
    space = nas.ResNetSpace(None, choices)
    return space.arch_of(space.smallest())


def sample(choices, seed):
    space = nas.ResNetSpace(None, choices)
    return space.arch_of(space.sample(random.Random(seed)))


def network(arch, source=None, space=SPACE, **spec):
    if isinstance(source, torch.nn.Module):
        save_model(source, "source.pt")
        source = read_weights("source.pt")
    return starting_model(ModelSpec("resnet_nas", space.options(arch), **spec), sample_data(), source).eval()


def images():
    return next(sample_data().test.batches(8))[0]


def assert_same_outputs(actual, expected):
    assert (actual - expected).abs().max() <= 1e-4 * expected.abs().max()


@given(st.integers(0, 999), st.booleans())
def test_growing_keeps_the_function(seed, supernet):
    small = randomise_norms(network(sample(SPACE, seed), seed=seed))
    assert_same_outputs(network(SPACE.largest(), small, supernet=supernet)(images()), small(images()))


def test_every_new_weight_learns():
    grown = network(SPACE.largest(), randomise_norms(network(smallest(SPACE)))).train()
    before, optimizer = [p.clone() for p in grown.parameters()], torch.optim.SGD(grown.parameters(), 0.1)
    for pictures, labels in list(sample_data().test.batches(32))[:4]:
        optimizer.zero_grad()
        F.cross_entropy(grown(pictures), labels).backward()
        optimizer.step()
    # At most a third of a grown tensor is old. A channel may happen to stay below its ReLU.
    assert min((now != was).float().mean() for now, was in zip(grown.parameters(), before, strict=True)) > 0.75


def test_shrinking_keeps_the_channels_that_matter_and_recomputes_batchnorm():
    wide, narrow = (((Block(scale, 1, 3),),) * 2 for scale in (1.0, 0.5))
    source = randomise_norms(network(wide))
    for (block,) in source.net.stages():
        half = block.planes // 2
        block.bn1.bias.data[:half] = -50  # these never pass the ReLU
        block.conv3.weight.data[:, ::2] = 0  # and nothing reads these
    recalibrate(source, sample_data().calibration(256))
    source.net.layer2[0].bn3.running_mean += 1
    shrunk = network(narrow, source, calibration_images=256)
    source.net.layer2[0].bn3.running_mean -= 1
    assert_same_outputs(shrunk(images()), source(images()))


def test_a_supernet_gives_the_slices_that_it_trained(supernet_run):
    arch = sample(TINY, 1)
    space = nas.ResNetSpace(load_model(supernet_run), TINY)
    subnet = space.build(space.genes_of(arch))
    assert_identical(list(network(arch, read_weights(str(supernet_run)), TINY).parameters()), list(subnet.parameters()))


def test_a_torchvision_bottleneck_resnet_is_recognised_and_grown():
    peer = randomise_norms(torchvision.models.ResNet(Bottleneck, [1, 2, 1, 1], num_classes=10)).eval()
    weights, pictures = _with_implied_input(Weights("peer", peer.state_dict()), None), torch.rand(2, 3, 40, 40)
    space, arch = space_of(weights)
    assert (space, arch) == (RESNET_SPACES["resnet50"], tuple((Block(1.0, 1, 3),) * n for n in (1, 2, 1, 1)))
    grown = network(tuple((Block(1.25, 1, 5),) * n for n in (2, 2, 3, 1)), weights, space)
    for model in (starting_model(ModelSpec("resnet_nas"), sample_data(), weights).eval(), grown):
        assert_same_outputs(model.net(pictures), peer(pictures))


def test_weights_of_another_kind_or_skeleton_are_refused():
    with pytest.raises(UserError, match="cannot be remapped"):
        space_of(Weights("resnet18", torchvision.models.resnet18().state_dict()))
    with pytest.raises(UserError, match="does not fit resnet_nas"):
        network(smallest(TINY), network(SPACE.largest()), TINY)


def test_the_scripts_grow_a_model_without_changing_its_accuracy(supernet_run):
    Path("small.json").write_text(json.dumps(arch_to_json(smallest(TINY))))
    evaluation = ("--limit-train", 256, "--limit-eval", 200, "--epochs", 0)
    run_here("train_cifar.py", *evaluation, "--init", supernet_run, "--arch", "small.json", "--out", "small")
    run_here("train_supernet.py", *SMALL_SUPERNET, "--epochs", 0, "--init", "small", "--out", "grown")
    assert result("small")["macs"] == result(supernet_run)["smallest_macs"] < result("grown")["macs"]
    assert result("grown")["top1"] == pytest.approx(result("small")["top1"], abs=5)  # each has its own statistics
    assert result("grown")["top1"] > 40
