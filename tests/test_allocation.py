"""From scores to masks."""

import itertools
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils import prune as torch_prune

from lib import pruning
from lib.models.plain import lenet5, vgg
from lib.pruning import Selection, SparsityTarget, choose_masks
from lib.pruning.unstructured.allocation import apportion
from lib.pruning.unstructured.patterns import Pattern
from lib.pruning.unstructured.ratio_file import read_ratios
from lib.utils import UserError

SHAPES = {"a": (6, 4, 3, 3), "b": (8, 8, 1, 1), "c": (10, 20)}
TOTAL = sum(map(math.prod, SHAPES.values()))


def scores(levels=10**6, seed=0):
    rng = torch.Generator().manual_seed(seed)
    drawn = {name: torch.randint(levels, shape, generator=rng).float() for name, shape in SHAPES.items()}
    return drawn | {"a": drawn["a"].contiguous(memory_format=torch.channels_last)}


def kept(masks):
    return [int(mask.sum()) for mask in masks.values()]


@given(st.floats(0, 0.999), st.sampled_from(["global", "uniform", "erk"]), st.sampled_from([1, 3, 10**6]))
def test_the_count_is_exact_with_equal_scores_too_and_the_highest_stay(sparsity, allocation, levels):
    drawn = scores(levels)
    masks = choose_masks(drawn, SparsityTarget(sparsity, allocation))
    assert sum(kept(masks)) == round((1 - sparsity) * TOTAL)
    for name, mask in masks.items():
        if mask.any() and not mask.all():
            assert drawn[name][mask].min() >= drawn[name][~mask].max()


def test_global_magnitude_is_that_of_pytorch():
    net = lenet5(1, 10, 16)
    weights = pruning.select_tensors(net, Selection())
    masks = choose_masks({name: weight.detach().abs() for name, weight in weights.items()}, SparsityTarget(0.8))
    layers = [net.get_submodule(name.removesuffix(".weight")) for name in weights]
    torch_prune.global_unstructured([(layer, "weight") for layer in layers], torch_prune.L1Unstructured, amount=0.8)
    assert all(torch.equal(mask, layer.weight_mask.bool()) for mask, layer in zip(masks.values(), layers, strict=True))


def test_erk_makes_small_layers_dense_and_shares_the_rest_by_the_sum_of_the_dimensions():
    drawn = {"small": torch.rand(10, 10), "wide": torch.rand(100, 300), "conv": torch.rand(64, 30, 3, 3)}
    rest = round(0.2 * (100 + 30000 + 17280)) - 100
    assert kept(choose_masks(drawn, SparsityTarget(0.8, "erk"))) == [
        100,
        round(rest * 400 / 500),
        round(rest * 100 / 500),
    ]


@given(st.lists(st.tuples(st.floats(0, 1e3), st.integers(0, 10**7)), min_size=1, max_size=6), st.floats(0, 1))
def test_apportioning_adds_up_within_the_limits(parts, share):
    shares, most = zip(*parts, strict=True)
    counts = apportion(total := round(share * sum(most)), shares, most)
    assert sum(counts) == total
    assert all(0 <= count <= limit for count, limit in zip(counts, most, strict=True))


@pytest.mark.parametrize("allocation", ["global", "uniform", "erk"])
def test_what_was_pruned_ranks_last_whatever_its_score(allocation):
    first = choose_masks(scores() | {"b": -torch.ones(SHAPES["b"])}, SparsityTarget(0.5))
    second = choose_masks({name: -score for name, score in scores().items()}, SparsityTarget(0.75, allocation), first)
    assert sum(kept(second)) == TOTAL // 4
    assert not any((second[name] & ~first[name]).any() for name in first)


def test_a_floor_keeps_a_layer_alive_and_linear_layers_can_have_their_own_target():
    drawn = scores() | {"b": -torch.ones(SHAPES["b"])}
    assert kept(choose_masks(drawn, SparsityTarget(0.75)))[1] == 0
    floored = kept(choose_masks(drawn, SparsityTarget(0.75, min_density=0.125)))
    assert (floored[1], sum(floored)) == (8, TOTAL // 4)
    with pytest.raises(UserError, match="min-density"):
        choose_masks(drawn, SparsityTarget(0.75, min_density=0.3))
    apart = kept(choose_masks(scores(), SparsityTarget(0.5, linear_sparsity=0.9)))
    assert (apart[0] + apart[1], apart[2]) == (140, 20)


@pytest.mark.parametrize(
    ("pattern", "unit"),
    [
        ("row", lambda o, i, y, x: (o, i, y)),
        ("kernel", lambda o, i, y, x: (o, i)),
        ("filter", lambda o, i, y, x: o),
        ("column", lambda o, i, y, x: (i, y, x)),
        ("3x4", lambda o, i, y, x: (o // 3, (9 * i + 3 * y + x) // 4)),
    ],
)
def test_a_pattern_keeps_the_units_of_highest_mean(pattern, unit):
    score, members = scores()["a"], {}
    for place in itertools.product(*map(range, score.shape)):
        members.setdefault(unit(*place), []).append(place)
    best = sorted(members.values(), key=lambda places: -sum(score[place] for place in places))[: len(members) // 2]
    for allocation in ("global", "uniform"):
        mask = choose_masks({"a": score}, SparsityTarget(0.5, allocation, Pattern(pattern)))["a"]
        assert set(map(tuple, mask.nonzero().tolist())) == {place for places in best for place in places}


def test_units_of_several_sizes_stay_within_a_global_budget():
    masks = choose_masks(scores(), SparsityTarget(0.6, "global", Pattern("5x7")))  # ragged at the edges
    assert 0.4 * TOTAL - 35 < sum(kept(masks)) <= 0.4 * TOTAL


def test_n_of_m_runs_along_the_input_channels():
    drawn = scores()
    for name, mask in choose_masks(drawn, SparsityTarget(pattern=Pattern("2:4"))).items():
        runs, stays = (tensor.movedim(1, -1).reshape(-1, 4) for tensor in (drawn[name], mask))
        assert torch.equal(runs[stays].view(-1, 2).sort().values, runs.sort().values[:, 2:])


def test_layers_are_chosen_by_kind_name_and_pattern():
    net = lenet5(1, 10, 16, batchnorm=True)
    assert list(pruning.select_tensors(net, Selection(["conv*"], dense_classifier=True))) == ["fc1.weight"]
    chosen = pruning.select_tensors(
        net, Selection(["*2", "fc1.bias", "conv1"], prune_biases=True, prune_batchnorm=True)
    )
    assert list(chosen) == ["bn1.weight", "bn1.bias", "fc1.weight"]
    assert list(pruning.select_tensors(vgg(11, 1, 10), Selection(["features"]))) == ["classifier.1.weight"]
    with pytest.raises(UserError, match="cnv1 matches no layer; did you mean conv1"):
        pruning.select_tensors(net, Selection(["cnv1"]))


@pytest.mark.parametrize(
    "text",
    [
        "conv2.weight: 0.5\nfc1.weight: 1e-1\nbn3.weight: .25\n",
        "\ufeffvgg11:\r\n  prune_ratios:\r\n\r\n    features.4: 0.5\r\n    FC1: 0.1\r\n    bn3: 0.25\r\n"
        "x:\r\n  prune_ratios: {}",
        '{"prune_ratios": {"module.features.4.weight": 0.5, "classifier.1.weight": 0.1, "features.9": 0.25}}',
    ],
)
def test_a_ratio_file_names_layers_in_any_way(text):
    Path("ratios.yaml").write_bytes(text.encode())
    wanted = {"features.4.weight": 0.5, "classifier.1.weight": 0.1, "features.9.weight": 0.25}
    assert read_ratios("ratios.yaml", vgg(11, 1, 10), "vgg11") == wanted


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("conv1: 90", "write 0.1 for 10%"),
        ("conv3: 0.5", "only 2 layer"),
        ("conv1.wieght: 0.5", "did you mean conv1.weight"),
        ("conv1: 0.5\nconv1.weight: 0.6", "twice"),
        ("conv1:", "conv1: expected a single value"),
        ("", "holds no ratios"),
    ],
)
def test_a_wrong_ratio_file_is_explained(text, message):
    Path("ratios.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        read_ratios("ratios.yaml", lenet5(1, 10, 16), "lenet5")
