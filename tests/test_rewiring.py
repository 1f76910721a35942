"""The methods that hold and move masks, one update at a time."""

import dataclasses
import itertools
import math
from pathlib import Path

import pytest
import torch
from torch import nn

from lib import pruning
from lib.data.splits import MemorySplit
from lib.models import Card, Classifier
from lib.pruning import (
    ADMM,
    GROW,
    PRUNE,
    REDISTRIBUTE,
    SPARSE_METHODS,
    CosineDecay,
    DeepR,
    GradualPruning,
    Projection,
    Rewiring,
    RewiringRules,
    SparsityTarget,
    TiedWeights,
    class_activity,
    estimate_speedup,
)
from lib.pruning.sparse.activity import specialisation
from lib.pruning.unstructured.patterns import Pattern
from lib.utils import UserError


def layers(*rows):
    net = nn.Sequential(*(nn.Linear(len(row), 1, bias=False) for row in rows))
    for layer, row in zip(net, rows, strict=True):
        layer.weight.data = torch.tensor([row], dtype=torch.float32)
    return net


def update(rules, rows, gradients=None, momenta=None, target=None):
    """The weights' masks after one update, and the method and optimiser."""
    net = layers(*rows)
    masks = {name: weight != 0 for name, weight in net.named_parameters()}
    method = Rewiring(
        masks, target or SparsityTarget(), dataclasses.replace(rules, rate_decay="none"), lambda _: 1, stop=9
    )
    method.attach(net)
    optimizer = torch.optim.SGD(net.parameters(), 0.1, 0.9)
    for weight, gradient, momentum in zip(net.parameters(), gradients or rows, momenta or rows, strict=True):
        weight.grad = torch.tensor([gradient]).float()
        optimizer.state[weight]["momentum_buffer"] = torch.tensor([momentum]).float()
    method.before_step(1, optimizer)
    return [mask[0].int().tolist() for mask in method.masks.values()], method, optimizer


def test_rigl_drops_the_smallest_grows_the_steepest_and_starts_them_afresh():
    rules = dataclasses.replace(SPARSE_METHODS["rigl"], prune_rate=0.5)
    masks, method, optimizer = update(rules, [[4, -1, 3, 2, 0, 0, 0]], [[9, 0, 9, 0, -5, 1, 6]], [[1] * 7])
    assert masks == [[1, 0, 1, 0, 1, 0, 1]]
    weight = method.weights["0.weight"]
    assert weight.tolist() == [[4, 0, 3, 0, 0, 0, 0]]
    assert optimizer.state[weight]["momentum_buffer"].tolist() == [[1, 1, 1, 1, 0, 1, 0]]


def test_momentum_shares_regrowth_by_mean_active_momentum():
    rows = [[4, 3, 2, 1, 0, 0, 0, 0]] * 2
    masks, *_ = update(SPARSE_METHODS["momentum"], rows, momenta=[[3, 3, 3, 3, 9, 0, -8, 7], [1, 1, 1, 1, 0, 0, 5, 4]])
    assert masks == [[1, 1, 0, 0, 1, 0, 1, 1], [1, 1, 0, 0, 0, 0, 1, 0]]  # 4 places, shared 3 to 1


def test_a_nearly_dense_layer_prunes_less_and_passes_on_what_it_has_no_room_for():
    rows = [[*range(1, 10), 0], [1, 2, 3, 4, 5, 6, *[0] * 6]]
    masks, method, _ = update(SPARSE_METHODS["momentum"], rows, momenta=[[100] * 10, [1] * 12])
    assert [sum(mask) for mask in masks] == [10, 5]
    assert method.weights["0.weight"].tolist() == [rows[0]]  # at a rate of 0.1 it lost one, and took that back


@pytest.mark.parametrize(("count", "threshold"), [(1, 0.25), (2, 0.5), (3, 1.0)])
def test_dsr_prunes_below_a_threshold_that_it_steers_and_regrows_elsewhere(count, threshold):
    rules = dataclasses.replace(SPARSE_METHODS["dsr"], threshold=0.5, prune_count=count)
    masks, method, _ = update(rules, [[0.1, 1, 1, 1, 0, 0], [-0.2, 0, 0, 0]])
    assert masks == [[0, 1, 1, 1, 1, 1], [0, 0, 0, 0]]  # by surviving count, the first layer gets both
    assert method.metrics()["threshold"] == threshold


def test_the_other_rules():
    by_gradient = {"growth": "gradient", "prune_rate": 0.5}
    steep = [[0, 0, 0, 0, 1, 1]]
    assert update(RewiringRules("sign", **by_gradient), [[1, 2, -3, -4, 0, 0]], steep)[0] == [[0, 1, 0, 1, 1, 1]]
    rows, momenta = [[1, 2, 0, 0], [3, 4, 0, 0]], [[0, 0, 1, 9], [0, 0, 8, 2]]
    assert update(RewiringRules("global", **by_gradient), rows, [[0, 0, 1, 1]] * 2)[0] == [[0, 0, 1, 1], [1, 1, 0, 0]]
    assert update(RewiringRules("global", "global", prune_rate=0.5), rows, momenta=momenta)[0] == [
        [0, 0, 0, 1],
        [1, 1, 1, 0],
    ]


@pytest.mark.parametrize(("pattern", "optimiser"), [("weight", torch.optim.Adam), ("kernel", torch.optim.SGD)])
def test_no_combination_of_rules_lets_the_count_drift(pattern, optimiser):
    for prune, growth, redistribution in itertools.product(PRUNE, GROW, REDISTRIBUTE):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Conv2d(4, 6, 3), nn.Flatten(), nn.Linear(6, 30), nn.Linear(30, 2))
        net.to(memory_format=torch.channels_last)
        target = SparsityTarget(0.5, "erk", Pattern(pattern))
        masks = pruning.choose_masks({n: torch.rand(w.shape) for n, w in net.named_parameters() if w.ndim > 1}, target)
        method = Rewiring(
            masks, target, RewiringRules(prune, growth, redistribution, threshold=0.1), lambda _: 1, stop=9
        )
        method.attach(net)
        optimizer = optimiser(net.parameters(), 0.01, **({"momentum": 0.9} if pattern == "kernel" else {}))
        for step in range(3):
            net(torch.randn(4, 2, 5, 5)).square().mean().backward()
            method.before_step(step, optimizer)
            optimizer.step()
            method.after_step(step, optimizer)
        assert method.progress["rewired"]
        assert sum(int(mask.sum()) for mask in method.masks.values()) == sum(int(m.sum()) for m in masks.values())
        for name, mask in method.masks.items():
            assert torch.equal(target.pattern.whole_units(mask), mask)
            assert not net.get_parameter(name)[~mask].any()


def test_the_prune_rate_decays():
    assert [CosineDecay(0.505, 100)(step) for step in (0, 50, 100, 200)] == pytest.approx([0.505, 0.255, 0.005, 0.005])
    assert RewiringRules(prune_rate=0.4, rate_decay="linear").rate(100)(75) == pytest.approx(0.1)


def test_deepr_replaces_a_flipped_weight_and_its_noise_has_the_stated_variance():
    net = layers([1.0] * 20000 + [0.0] * 20000)
    weight, optimizer = net[0].weight, torch.optim.SGD(net.parameters(), 0.1)
    method = DeepR({"0.weight": weight != 0}, eta=0.01, temperature=lambda _: 2.0, stop=9)
    method.attach(net)
    weight.grad = torch.zeros_like(weight)
    method.before_step(0, optimizer)
    assert weight.grad[0, :20000].var().item() == pytest.approx(2 * 0.01 * 2.0, rel=0.03)
    assert not weight.grad[0, 20000:].any()
    weight.data[0, :100] = -0.5
    method.before_step(1, optimizer)
    mask = method.masks["0.weight"][0]
    assert mask.sum() == 20000
    assert mask[100:20000].all()
    assert mask[20000:].sum() > 90
    assert weight[0].count_nonzero() == 19900


def test_tied_weights_train_as_their_shared_values_would():
    net, x = nn.Linear(7, 3, bias=False), torch.randn(5, 7)
    method = TiedWeights({"weight": 4})
    method.attach(net)
    shared, places, counts = net.weight.detach().unique(return_inverse=True, return_counts=True)
    assert sorted(counts.tolist()) == [5, 5, 5, 6]
    optimizer = torch.optim.SGD([net.weight, shared.requires_grad_()], 0.05, 0.9, weight_decay=0.1)
    for step in range(3):
        optimizer.zero_grad()
        (net(x).square().mean() + (x @ shared[places].T).square().mean()).backward()
        method.before_step(step, optimizer)
        optimizer.step()
        method.after_step(step, optimizer)
    torch.testing.assert_close(net.weight, shared[places])


@pytest.mark.parametrize(
    ("ramp", "formula"),
    [("cubic", lambda i: 0.9 * (1 - (1 - i / 3) ** 3)), ("geometric", lambda i: 1 - 0.1 ** (i / 3))],
)
def test_gradual_pruning_follows_its_formula(ramp, formula):
    net = nn.Linear(100, 10)
    method = GradualPruning(["weight"], SparsityTarget(0.9), [2, 4, 6], ramp)
    method.attach(net)
    for step in range(7):
        method.after_step(step, None)
        assert net.weight.count_nonzero() == round(1000 * (1 - formula((step + 1) // 2)))
        assert method.ready == (step >= 5)


def test_admm_follows_its_equations_and_rescales_the_multiplier():
    net = layers([3, -1, 2, 0.5])
    weight, method = net[0].weight, ADMM(["0.weight"], Projection(SparsityTarget(0.5)), period=1, rho=0.1, growth=2)
    method.attach(net)
    assert method.residual() == pytest.approx(math.sqrt(1.25 / 14.25))
    weight.data[0, 1] = -1.5
    method.after_step(0, None)  # Z = (3, 0, 2, 0) and U = (0, -1.5, 0, 0.5) / 2
    weight.grad = torch.zeros_like(weight)
    method.before_step(1, None)
    torch.testing.assert_close(weight.grad, 0.2 * torch.tensor([[0, -2.25, 0, 0.75]]))
    method.after_step(1, None)
    assert method.z["0.weight"].tolist() == [[3, -2.25, 0, 0]]
    assert not method.u["0.weight"].requires_grad
    assert [pruning.admm_schedule(6)(step) for step in range(7)] == pytest.approx([1, 1, 0.1, 0.1, 0.01, 0.01, 1])
    assert [pruning.admm_schedule(3, gamma=0.5)(step) for step in range(4)] == [1, 0.5, 0.25, 1]


def test_a_schedule_file_is_piecewise_constant():
    text = "\ufefflr_schedule:\r\n- 0: 1e-1\r\n\r\n- 2.5: 0.02\r\nDeepR_temperature_schedule: [{1: 1.0e-05}]\r\n"
    Path("schedule.yaml").write_bytes(text.encode())
    file = pruning.read_schedule_file("schedule.yaml")
    assert [file.of_step("lr_schedule", 10, 9)(step) for step in (0, 24, 25, 99)] == [0.1, 0.1, 0.02, 0.02]
    assert [file.of_step("DeepR_temperature_schedule", 10, 9)(step) for step in (9, 10)] == [9, 1e-5]
    for text, message in {"lr_shedule: []": "did you mean", "rewire_period_schedule: [0: 0]": "from 1 up"}.items():
        Path("schedule.yaml").write_text(text)
        with pytest.raises(UserError, match=message):
            pruning.read_schedule_file("schedule.yaml")


def test_the_estimate_and_the_features_of_a_known_network():
    net = nn.Sequential(nn.Conv2d(3, 2, 1, bias=False), nn.Flatten(), nn.Linear(2, 2))
    net[0].weight.data = torch.tensor([[1.0, 0, 0], [0, -2, 0]]).view(2, 3, 1, 1)
    model = Classifier(net, Card("known", ["a", "b"], 1, [0.0] * 3, [1.0] * 3))
    pixels = torch.tensor([[255, 0, 0], [255, 255, 0]], dtype=torch.uint8).view(2, 1, 1, 3)
    gains = estimate_speedup(model, pixels.permute(0, 3, 1, 2) / 255, Path())
    assert list(gains.values()) == pytest.approx([3 * 2, 1.5 * 2])
    activity = class_activity(model, MemorySplit(pixels, torch.tensor([0, 1]), 1), 1)
    assert activity["2"].tolist() == [[1, 1], [0, 2]]
    assert specialisation(torch.tensor([[1.0, 0], [10, 30], [30, 30]])).tolist() == [0.75, 0.5]


@pytest.mark.parametrize("rules", [SPARSE_METHODS["momentum"], RewiringRules("global", "global", prune_rate=0.5)])
@pytest.mark.parametrize(
    ("target", "kept"),
    [(SparsityTarget(min_density=0.375), [3, 5]), (SparsityTarget(ratios={"0.weight": 0.5}), [4, 4])],
)
def test_floors_and_ratios_hold_while_masks_move(rules, target, kept):
    rows = [[1, 1, 1, 1, 0, 0, 0, 0], [9, 9, 9, 9, 0, 0, 0, 0]]
    assert [sum(mask) for mask in update(rules, rows, momenta=[[0] * 8, [9] * 8], target=target)[0]] == kept
