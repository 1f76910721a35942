"""Schedules and optimisers, against PyTorch's and against closed forms."""

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as peers

from lib.schedulers import ScheduleSpec, build_schedule
from lib.training import OptimizerSpec, WhitenedAdam, build_optimizer
from lib.training.muon import Muon, orthogonalise
from lib.training.optimizers import load_optimizer_state
from lib.utils import UserError


@pytest.mark.parametrize(
    ("spec", "peer"),
    [
        ({"schedule": "constant"}, lambda o: peers.ConstantLR(o, 1.0)),
        ({"schedule": "cosine"}, lambda o: peers.CosineAnnealingLR(o, 60)),
        ({"schedule": "cosine", "cycles": 3}, lambda o: peers.CosineAnnealingWarmRestarts(o, 20)),
        ({"schedule": "linear"}, lambda o: peers.LinearLR(o, 1.0, 0.0, 60)),
        ({"schedule": "step", "step_epochs": 2.5, "gamma": 0.2}, lambda o: peers.StepLR(o, 25, 0.2)),
        ({"schedule": "multistep", "milestones": [3, 5]}, lambda o: peers.MultiStepLR(o, [30, 50])),
        (
            {"schedule": "piecewise", "milestones": [1, 4], "factors": [0.5, 0.25]},
            lambda o: peers.MultiStepLR(o, [10, 40], 0.5),
        ),
        (
            {"schedule": "cosine", "warmup_epochs": 1},
            lambda o: peers.SequentialLR(o, [peers.LinearLR(o, 0.1, 1.0, 9), peers.CosineAnnealingLR(o, 50)], [10]),
        ),
        ({"schedule": "constant", "warmup_epochs": 1}, lambda o: peers.LinearLR(o, 0.1, 1.0, 9)),
    ],
)
def test_schedules_equal_pytorchs(spec, peer):
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    ours, theirs = build_schedule(ScheduleSpec(6, **spec), 10), peer(optimizer)
    for step in range(60):
        assert ours(step) == pytest.approx(optimizer.param_groups[0]["lr"])
        optimizer.step()
        theirs.step()


@pytest.mark.parametrize(
    "spec",
    [
        {"schedule": "multistep"},
        {"schedule": "multistep", "milestones": [5, 3]},
        {"schedule": "piecewise", "milestones": [3]},
    ],
)
def test_an_incomplete_schedule_is_refused(spec):
    with pytest.raises(UserError, match="needs"):
        build_schedule(ScheduleSpec(6, **spec), 10)


def test_decay_spares_biases_and_batchnorm_and_each_group_has_its_rate():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Linear(2, 2))
    for parameter in model.parameters():
        parameter.data.fill_(1)
        parameter.grad = torch.ones_like(parameter)
    build_optimizer(model, OptimizerSpec(lr=0.1, bias_lr=0.3, head_lr=0.2, weight_decay=1.0)).step()
    assert [p.mean().item() for p in model.parameters()] == pytest.approx([0.8, 0.7, 0.7, 0.7, 0.6, 0.7])


def test_momentum_saved_in_another_layout_gives_the_same_update():
    torch.manual_seed(0)
    plain, last = nn.Conv2d(3, 4, 3), nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    saving, loading = (build_optimizer(conv, OptimizerSpec()) for conv in (plain, last))
    saving.state[plain.weight]["momentum_buffer"].normal_()
    last.load_state_dict(plain.state_dict())
    load_optimizer_state(loading, saving.state_dict())
    for conv, optimizer in ((plain, saving), (last, loading)):
        conv.weight.grad = torch.zeros_like(conv.weight)
        optimizer.step()
    assert torch.equal(plain.weight, last.weight)


@pytest.mark.parametrize("shape", [(6, 20), (20, 6)])
def test_orthogonalising_applies_the_quintic_to_the_singular_values(shape):
    matrix = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for _ in range(3):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(orthogonalise(matrix), left * values @ right)


def test_muon_steps_from_a_fixed_norm():
    weight = nn.Parameter(torch.randn(4, 3, 3, 3))
    start, weight.grad = weight.detach().clone(), torch.randn_like(weight)
    Muon([weight], lr=0.1).step()
    expected = 2 * start / start.norm() - 0.1 * orthogonalise(weight.grad.flatten(1)).view_as(start)
    torch.testing.assert_close(weight.detach(), expected)


def test_whitened_adam_fits_a_layer_whose_inputs_are_nearly_equal_where_adam_stalls():
    torch.manual_seed(0)
    images = 5 + torch.randn(64, 4, 1, 1) + 0.2 * torch.randn(64, 4, 6, 6)
    teacher = torch.nn.Conv2d(4, 4, 3, groups=2, bias=False)
    teacher.weight.data -= teacher.weight.data.mean((2, 3), keepdim=True)  # edge filters, which see only the 0.2
    wanted, start = teacher(images).detach(), teacher.weight.data.roll(1, 3)

    def error_after(make_optimizer):
        student = torch.nn.Conv2d(4, 4, 3, groups=2, bias=False)
        student.weight.data = start.clone()
        optimizer = make_optimizer(student)
        for _ in range(100):
            optimizer.zero_grad()
            (error := (student(images) - wanted).square().mean() / wanted.var()).backward()
            optimizer.step()
        return error.item()

    whitened = error_after(lambda net: WhitenedAdam(net, 0.1, [images]))
    plain = min(error_after(lambda net, lr=lr: torch.optim.Adam(net.parameters(), lr)) for lr in (1e-3, 3e-3))
    assert whitened < plain / 3
