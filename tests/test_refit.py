"""Layer-wise refitting, and pruning with no retraining."""

import copy
import itertools

import pytest
import torch
from helpers import CPU, TINY, prune, randomise_norms, sample_data
from torch import nn

from lib import api, pruning
from lib.checkpoint import load_model
from lib.layers import apply_masks, intercepting_products, masks_of
from lib.layers.products import channels_as_columns
from lib.models import AnyModule, Card, Classifier, to_device
from lib.models.classifier import kl_divergence
from lib.pruning import Selection, SparsityTarget
from lib.pruning.structured.channels import remove_channels
from lib.pruning.structured.groups import find_parts
from lib.pruning.structured.moments import Moments, following_norms
from lib.pruning.structured.refit import Refit, refit
from lib.pruning.structured.trials import Trial, scale_losses, try_out


def moments_of(layer, x):
    """Over all positions, with the layer's own outputs as the wanted ones."""
    found = []

    def note(product):
        y, moments = channels_as_columns(output := product(), product.axis), Moments(product.layout, product.weight)
        moments.add_outputs(moments.add_inputs(product, torch.arange(len(y)), torch.ones(len(y))), y)
        found.append(moments)
        return output

    with torch.no_grad(), intercepting_products(layer, note):
        return layer(x), found[0]


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(4, 8, 3, stride=2, padding=1),
        nn.Conv2d(4, 8, (2, 3), dilation=(1, 2), padding="same"),
        nn.Conv2d(4, 8, 3, padding=1, padding_mode="reflect", groups=2),
        nn.Conv2d(4, 8, 3, groups=4, padding=(2, 0)),
        nn.Conv1d(4, 8, 3, stride=2),
        nn.Conv3d(4, 8, (1, 2, 3), padding=1),
        nn.ConvTranspose2d(4, 8, 2, 2),
        nn.ConvTranspose2d(4, 8, 3, 2, padding=1, output_padding=1, dilation=(1, 2)),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_the_moments_are_those_of_what_the_convolution_multiplies(layer):
    y, moments = moments_of(layer, torch.randn(3, 4, *(7, 6, 5)[: layer.weight.ndim - 2]) + 2)
    problem = moments.problem(centred=True)
    matrices, _ = problem.solve()
    torch.testing.assert_close(moments.layout.weight(matrices), layer.weight.data, rtol=0, atol=1e-4)
    torch.testing.assert_close(problem.shift(matrices), layer.bias.data, rtol=0, atol=1e-3)
    weights = problem.start * problem.scale
    variances = (weights @ problem.xx * weights).sum(2) - problem.ridge * weights.square().sum(2)
    torch.testing.assert_close(
        variances.flatten(), y.transpose(0, 1).flatten(1).var(1, correction=0), rtol=1e-3, atol=0
    )


def correlated_problem(inputs=8, outputs=6):
    torch.manual_seed(0)
    layer, x = nn.Linear(inputs, outputs, bias=False), torch.randn(20000, inputs) @ torch.randn(inputs, inputs)
    y, moments = moments_of(layer, x)
    return moments.problem(centred=False), x, y


def test_a_fixed_mask_gets_the_least_squares_weights():
    problem, x, y = correlated_problem()
    mask = torch.rand(6, 8) < 0.5
    weight = problem.solve(mask)[0][0]
    for row, kept in enumerate(mask):
        best = torch.linalg.lstsq(x[:, kept], y[:, row, None]).solution[:, 0]
        torch.testing.assert_close(weight[row, kept].float(), best, rtol=0.02, atol=0.01)
    assert not weight[~mask].any()


def test_the_chosen_mask_is_near_the_best_of_all_and_beats_magnitudes():
    problem, x, y = correlated_problem()

    def error(row, kept):
        return (x[:, kept] @ torch.linalg.lstsq(x[:, kept], y[:, row, None]).solution - y[:, row, None]).square().mean()

    def half_of_each_row(saliency, progress):
        return saliency.argsort(descending=True).argsort() < round(8 - 4 * progress)

    best = sum(min(error(row, list(kept)) for kept in itertools.combinations(range(8), 4)) for row in range(6))
    plain = sum(error(row, kept) for row, kept in enumerate(half_of_each_row(problem.start[0].abs(), 1)))
    ours = (x @ problem.solve(None, half_of_each_row)[0][0].float().T - y).square().mean(0).sum()
    assert best <= ours < best + (plain - best) / 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.scale = nn.Linear(6, 24), nn.Linear(24, 6), nn.Parameter(torch.rand(6) + 0.5)

    def forward(self, x):
        return x + self.scale * self.second(self.first(x))


@pytest.mark.parametrize("memory", [2**31, 2**16])
def test_a_branch_makes_up_for_a_block_that_has_gone_in_one_pass_or_several(memory, monkeypatch):
    """These blocks are linear, so one can do the work of two."""
    monkeypatch.setattr("lib.pruning.structured.refit.MEMORY", memory)
    torch.manual_seed(0)
    original, batches = AnyModule(nn.Sequential(Block(), Block()), torch.randn(4, 6)), list(torch.randn(8, 512, 6))
    parts, kept = (
        find_parts(original, kinds=["blocks"])[0],
        {"0": torch.tensor([False]), "1": torch.tensor([True])},
    )
    errors = [
        (remove_channels(original, parts, kept, batches, way)(batches[0]) - original(batches[0])).norm()
        for way in ("refit", "none")
    ]
    assert errors[0] < 0.15 * errors[1]  # the correction is damped by about a ninth


def test_a_layer_before_a_relu_is_fitted_to_what_passes_it(monkeypatch):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8), nn.ReLU())
    original, batches = AnyModule(net, torch.randn(4, 8)), list(3 * torch.randn(4, 512, 8))
    parts, kept = find_parts(original)[0], {"0": torch.arange(16) < 6}

    def error():
        return (remove_channels(original, parts, kept, batches)(batches[0]) - original(batches[0])).square().mean()

    aware = error()
    monkeypatch.setattr(Refit, "room_below_zero", lambda *_: (torch.ones(()), torch.zeros(())))
    assert aware < 0.98 * error()


@torch.no_grad()
def test_after_a_refit_training_mode_computes_what_eval_mode_does(lenet_run):
    dense, images = to_device(load_model(lenet_run), CPU), torch.cat(sample_data(image_size=16).calibration(128))
    groups, _ = find_parts(dense, kinds=["channels"])
    pruned = remove_channels(dense, groups, {g.name: torch.arange(g.size) % 4 == 0 for g in groups}, [images])
    wanted = pruned(images)
    assert (pruned.train()(images) - wanted).norm() < 0.03 * wanted.norm()


def test_the_number_of_passes_does_not_grow_with_depth():
    def passes(depth):
        net, calls = nn.Sequential(nn.Tanh(), *(Block() for _ in range(depth))), []
        net[0].register_forward_hook(lambda *_: calls.append(1))
        api.prune_channels(net, [torch.randn(64, 6)], "70%")
        return len(calls)

    assert passes(3) == passes(12)


@torch.no_grad()
def test_a_trial_gives_the_first_order_move_of_the_outputs():
    torch.manual_seed(0)
    net, x = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)), torch.randn(4000, 4)
    change, moved = 0.01 * torch.randn(8, 4), copy.deepcopy(net)
    moved[0].weight += change
    (found,) = try_out(AnyModule(net, x), [x], [Trial({"0.weight": (change, torch.zeros(8))})])
    assert found == pytest.approx(float((moved(x) - net(x)).square().mean() / net(x).var()), rel=0.15)


def test_a_later_layer_repairs_an_earlier_one_and_a_batchnorm_takes_up_the_mean():
    torch.manual_seed(0)
    parts = nn.Conv2d(1, 4, 3), nn.Conv2d(4, 3, 1, bias=False), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(12, 2)
    original = to_device(
        randomise_norms(Classifier(nn.Sequential(*parts), Card("linear", ["a", "b"], 4, [0.5], [0.3]))), CPU
    )
    model, batches = copy.deepcopy(original.eval()), list(torch.rand(8, 256, 1, 4, 4))
    assert following_norms(model) == {"1": "2"}
    model.net[0].weight.data *= 2
    model.net[0].bias.data += 1
    refit(model, original, batches, ["1"])
    torch.testing.assert_close(model(batches[0]), original(batches[0]), rtol=0, atol=0.01)


def test_calibration_recovers_a_power_law():
    losses = torch.linspace(0.1, 3, 50)
    truth = 7 * losses.cumsum(0).double() ** 1.5
    found = scale_losses(losses, {count: float(truth[count - 1]) for count in (10, 25, 40)})
    torch.testing.assert_close(found.cumsum(0), truth, rtol=1e-4, atol=0)
    assert scale_losses(torch.zeros(4), {2: 0.0}).tolist() == [0] * 4


def test_oneshot_stays_far_closer_to_the_dense_network_than_magnitude_pruning(lenet_run):
    dense, data = to_device(load_model(lenet_run), CPU), sample_data(image_size=16)
    weights, held_out = pruning.select_tensors(dense.net, Selection()), next(data.test.batches(500))[0]
    ours, plain = (
        pruning.prune_oneshot(dense, list(weights), SparsityTarget(0.9), data.calibration(512, 64)),
        copy.deepcopy(dense),
    )
    apply_masks(
        plain.net,
        pruning.choose_masks({name: weight.detach().abs() for name, weight in weights.items()}, SparsityTarget(0.9)),
    )
    assert kl_divergence(ours(held_out), dense(held_out)) < kl_divergence(plain(held_out), dense(held_out)) / 5


def test_two_of_four_leaves_the_stem_dense(lenet_run):
    prune("oneshot", "--init", lenet_run, *TINY, "--pattern", "2:4", "--recompute-batchnorm")
    net = load_model("run").net
    assert list(masks_of(net)) == ["conv2.weight", "fc2.weight"]
    for name in masks_of(net):
        assert (net.get_parameter(name).movedim(1, -1).reshape(-1, 4).count_nonzero(1) == 2).all()
