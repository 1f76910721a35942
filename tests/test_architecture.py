"""resnet_nas, its spaces, its subnets and its cost formula."""

import json
import random
from pathlib import Path

import pytest
import torch
import torchvision
from helpers import randomise_norms, resnet_space
from hypothesis import given, settings
from hypothesis import strategies as st

from lib import nas
from lib.models import Card, ResNetChoices, arch_from_json, build, load_space
from lib.models.architecture import Block, Skeleton
from lib.models.resnet_choices import RESNET_SPACES
from lib.profiling import count
from lib.utils import UserError

ODD = ResNetChoices(Skeleton((5, 7), 9, 5, 2, True), ((1, 3), (2, 3)), (0.3, 1.0, 1.7), (1, 3, 7), (1, 3))
SPACES = [RESNET_SPACES["tiny"], RESNET_SPACES["cifar"], ODD]
RESNET50 = tuple((Block(1.0, 1, 3),) * depth for depth in (3, 4, 6, 3))
HEADS = [{}, {"head": "cosine"}, {"head": "cosine", "emb_size": 12}, {"emb_size": 6}]


def network(space, arch, size=32, classes=10, **options):
    names = [str(label) for label in range(classes)]
    return build(Card("resnet_nas", names, size, [0.5] * 3, [0.25] * 3, options=space.options(arch) | options))


@given(st.sampled_from(SPACES), st.integers(0, 999), st.integers(9, 40), st.sampled_from(HEADS))
def test_cost_formula_equals_a_count_on_the_built_network(choices, seed, size, head):
    space = resnet_space(choices, size, **head)
    genes = space.sample(random.Random(seed))
    model = network(choices, space.arch_of(genes), size, **head)
    counted = count(model, model.example())
    assert space.cost(genes) == (counted["macs"], counted["params"])


@settings(max_examples=15)
@given(st.sampled_from(SPACES), st.integers(0, 999), st.sampled_from(HEADS), st.booleans())
def test_an_extracted_subnet_gives_the_supernets_outputs(choices, seed, head, training):
    torch.manual_seed(seed)
    space = resnet_space(choices, **head)
    supernet, genes, images = (
        randomise_norms(space.supernet),
        space.sample(random.Random(seed)),
        torch.rand(4, 3, 32, 32),
    )
    subnet = space.build(genes)
    expected = space.run(supernet.train(training), images, genes)
    torch.testing.assert_close(subnet.train(training)(images), expected, rtol=0, atol=1e-5)


def test_a_subnet_is_a_copy_of_leading_channels_and_kernel_centres():
    space = resnet_space(RESNET_SPACES["tiny"])
    whole, part = (model.net.layer1[0].conv2.weight for model in (space.supernet, space.build(space.smallest())))
    assert torch.equal(part, whole[:4, :4, 1:4, 1:4])
    part.data.zero_()
    assert whole.count_nonzero() == whole.numel()


def test_resnet50_is_torchvisions_key_for_key():
    peer = randomise_norms(torchvision.models.resnet50()).eval()
    ours = network(RESNET_SPACES["resnet50"], RESNET50, 224, 1000).eval()
    assert list(ours.net.state_dict()) == list(peer.state_dict())
    ours.net.load_state_dict(peer.state_dict())
    images = torch.rand(1, 3, 64, 64)
    torch.testing.assert_close(ours.net(images), peer(images), rtol=1e-4, atol=1e-4)
    published = torchvision.models.ResNet50_Weights.DEFAULT.meta
    macs, params = nas.ResNetSpace(ours, RESNET_SPACES["resnet50"]).start_cost()
    assert (round(macs / 1e9, 3), params) == (published["_ops"], published["num_params"])


def test_the_cosine_head_returns_scaled_cosines():
    head = network(ODD, ODD.largest(), head="cosine", cosine_scale=100.0).net.fc
    features = torch.randn(5, head.in_features)
    torch.testing.assert_close(head(features), 100 * torch.cosine_similarity(features[:, None], head.weight, dim=2))


@given(st.sampled_from([*SPACES, RESNET_SPACES["resnet50"]]), st.integers(0, 999))
def test_breeding_stays_in_the_space_and_survives_json(choices, seed):
    space, rng = nas.ResNetSpace(None, choices), random.Random(seed)
    first, second = space.sample(rng), space.sample(rng)
    mutant = space.mutate(first, rng)
    assert mutant != first
    for genes in (first, mutant, space.crossover(first, second, rng)):
        assert space.arch_of(genes) in choices
        assert space.read(json.loads(json.dumps(space.describe(genes))), "arch.json") == genes


def test_the_genes_of_inactive_blocks_are_ignored():
    assert arch_from_json([[1, [[1, [1, 3]], [0.5, [1, 7]]]]]) == arch_from_json([[1, [[1.0, [1, 3]]]]])


@pytest.mark.parametrize("space", [ODD, *RESNET_SPACES.values()])
def test_a_space_survives_its_file(space):
    Path("space.json").write_text(json.dumps(space.to_json()))
    assert load_space("space.json") == space


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kernels": [4]}, "must be odd"),
        ({"depths": [[3, 1], [1, 1]]}, "least, most"),
        ({"depths": [[1, 2]]}, "one entry a stage"),
        ({"scales": []}, "scales is empty"),
        ({"scale": [1]}, "did you mean scales"),
    ],
)
def test_a_wrong_space_file_is_explained(change, message):
    Path("space.json").write_text(json.dumps(ODD.to_json() | change))
    with pytest.raises(UserError, match=message):
        load_space("space.json")


@pytest.mark.parametrize(
    ("document", "message"),
    [({}, "list of stages"), ([[2, [[1, [1, 3]]]]], "stage 1: its depth is 2"), ([[1, [[0, [1, 3]]]]], "a scale")],
)
def test_a_wrong_architecture_is_explained(document, message):
    with pytest.raises(UserError, match=message):
        arch_from_json(document)
