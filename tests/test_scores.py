"""The scores for pruning before training, each against a computation of another kind."""

import itertools
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from helpers import CPU, sample_data
from torch import nn

from lib import pruning
from lib.data.splits import MemorySplit
from lib.layers import apply_masks
from lib.models import Card, Classifier, build, to_device
from lib.pruning import Pruner, Selection, SparsityTarget

NAMES = ["conv.weight", "fc.weight"]


@pytest.fixture
def tiny():
    torch.manual_seed(0)
    layers = OrderedDict(conv=nn.Conv2d(1, 2, 2, bias=False), act=nn.Tanh(), flat=nn.Flatten(), fc=nn.Linear(8, 3))
    model = to_device(Classifier(nn.Sequential(layers), Card("tiny", list("abc"), 3, [0.5], [0.25])), CPU)
    return model, MemorySplit(torch.randint(256, (7, 3, 3, 1), dtype=torch.uint8), torch.arange(7) % 3, 3)


def flat_problem(model, examples, temperature=1):
    """All prunable weights as one float64 vector, and the loss as a function of it."""
    ((images, labels),) = examples.batches(99)

    def loss(w):
        hidden = F.conv2d((images.double() - 0.5) / 0.25, w[:8].view(2, 1, 2, 2)).tanh().flatten(1)
        return F.cross_entropy((hidden @ w[8:].view(3, 8).T + model.net.fc.bias.double()) / temperature, labels)

    return torch.cat([model.net.get_parameter(name).detach().flatten() for name in NAMES]).double(), loss


def scored(name, model, examples):
    found = Pruner(name, eval_batch_size=3).scores(model, NAMES, examples)
    return torch.cat([score.flatten() for score in found.values()]).double()


def test_snip_is_the_slope_of_the_loss_in_the_mask(tiny):
    w, loss = flat_problem(*tiny)
    slopes = torch.stack([(loss(w * (1 + 1e-6 * e)) - loss(w * (1 - 1e-6 * e))) / 2e-6 for e in torch.eye(32).double()])
    torch.testing.assert_close(scored("snip", *tiny), slopes.abs().detach(), rtol=1e-3, atol=1e-7)
    torch.testing.assert_close(scored("magnitude", *tiny), w.abs())


def test_grasp_is_the_weight_times_the_full_hessian_times_the_gradient(tiny):
    w, loss = flat_problem(*tiny, temperature=200)
    wanted = w * (torch.autograd.functional.hessian(loss, w) @ torch.autograd.functional.jacobian(loss, w))
    torch.testing.assert_close(scored("grasp", *tiny) * 1e6, wanted * 1e6, rtol=1e-3, atol=1e-5)
    assert wanted.min() < 0 < wanted.max()


def test_synflow_sums_the_products_of_all_paths_through_a_weight():
    net = nn.Sequential(nn.Flatten(), nn.Linear(4, 3, bias=False), nn.ReLU(), nn.Linear(3, 2, bias=False))
    model = Classifier(net, Card("chain", list("ab"), 2, [0.3], [0.1]))
    wanted = {"1.weight": torch.zeros(3, 4).double(), "3.weight": torch.zeros(2, 3).double()}
    for i, j, k in itertools.product(range(4), range(3), range(2)):
        product = abs(net[1].weight[j, i].item() * net[3].weight[k, j].item())
        wanted["1.weight"][j, i] += product
        wanted["3.weight"][k, j] += product
    before = net[1].weight.clone()
    torch.testing.assert_close(Pruner("synflow").scores(model, list(wanted), None), wanted)
    assert torch.equal(net[1].weight, before)


def test_synflow_conserves_its_total_and_empties_no_layer_of_a_vgg_where_magnitude_does():
    torch.manual_seed(0)
    model = build(Card("vgg11", list("0123456789"), 32, [0.5] * 3, [0.25] * 3))
    names = list(pruning.select_tensors(model.net, Selection()))
    totals = [float(score.sum()) for score in Pruner("synflow").scores(model, names, None).values()]
    assert totals == pytest.approx([totals[0]] * 9, rel=1e-9)
    # A tenth of the usual rounds keeps the test quick, and only makes it harder.
    masks, _ = Pruner("synflow", prune_rounds=10)(model, names, SparsityTarget(0.999), None)
    assert all(mask.any() for mask in masks.values())
    assert sum(int(mask.sum()) for mask in masks.values()) == round(sum(mask.numel() for mask in masks.values()) / 1000)
    assert not all(mask.any() for mask in Pruner("magnitude")(model, names, SparsityTarget(0.999), None)[0].values())


@pytest.mark.parametrize(("ramp", "kept"), [("exponential", [32, 16, 8]), ("linear", [32, 23, 13])])
def test_each_round_scores_what_the_last_one_left(tiny, monkeypatch, ramp, kept):
    seen = []

    def spy(at):
        seen.append(sum(int(weight.count_nonzero()) for weight in at.weights))
        return [weight.abs() for weight in at.weights]

    monkeypatch.setitem(pruning.SCORES, "spy", spy)
    masks, _ = Pruner("spy", prune_rounds=3, ramp=ramp, invert=True)(tiny[0], NAMES, SparsityTarget(0.875), tiny[1])
    assert seen == kept
    w = flat_problem(*tiny)[0]
    assert torch.equal(torch.cat([mask.flatten() for mask in masks.values()]), w.abs().argsort().argsort() < 4)


def test_random_scores_follow_the_seed_and_shuffling_keeps_each_layers_count(tiny):
    model, examples = tiny
    first, again, other = (
        Pruner("random", seed=seed).scores(model, NAMES, examples)["fc.weight"] for seed in (0, 0, 1)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    plain, shuffled = (
        Pruner(shuffle=shuffle)(model, NAMES, SparsityTarget(0.5), examples)[0] for shuffle in (False, True)
    )
    assert [int(mask.sum()) for mask in plain.values()] == [int(mask.sum()) for mask in shuffled.values()]
    assert not torch.equal(plain["fc.weight"], shuffled["fc.weight"])


def test_shuffling_does_not_bring_back_what_the_model_had_lost(tiny):
    model, examples = tiny
    earlier = Pruner()(model, NAMES, SparsityTarget(0.5), examples)[0]
    apply_masks(model.net, earlier)
    masks = Pruner(shuffle=True)(model, NAMES, SparsityTarget(0.75), examples)[0]
    assert not any((masks[name] & ~earlier[name]).any() for name in NAMES)
    assert sum(int(mask.sum()) for mask in masks.values()) == 8


def test_the_examples_are_ten_of_each_class():
    assert sample_data().balanced(10).labels.bincount().tolist() == [10] * 10
