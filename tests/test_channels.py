"""Removing channels: the surgery on many networks, the rankings, the budgets, and learned gates."""

import copy
import itertools
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    CPU,
    TINY,
    assert_identical,
    prune,
    randomise_norms,
    result,
    run_here,
    run_script,
    sample_data,
    table,
)
from torch import nn

from lib.checkpoint import load_model, save_model
from lib.layers import recalibrate
from lib.models import Card, Classifier, build, to_device
from lib.models.resnet_choices import RESNET_SPACES
from lib.profiling import count
from lib.pruning import IMPORTANCE, ChannelGates, ImportanceInputs, Ranking
from lib.pruning.structured.channels import remove_channels
from lib.pruning.structured.costs import CostFormula
from lib.pruning.structured.gate_phases import stalled
from lib.pruning.structured.gates import MaskSTE
from lib.pruning.structured.groups import find_parts
from lib.pruning.structured.surgery import mask_channels, pack_channels
from lib.pruning.structured.widths import WidthChooser
from lib.training import Distillation, DistillationSpec, Supervised
from lib.training.distillation import FeatureMatch
from lib.utils.user_code import load_function

OWN = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, num_classes=10, in_channels=1):
        super().__init__()
        self.stem, self.left, self.right = nn.Conv2d(in_channels, 12, 3), nn.Conv2d(12, 6, 3), nn.Conv2d(12, 10, 3)
        self.bn, self.rolled = nn.BatchNorm2d(16), nn.Conv2d(16, 8, 1)
        self.normed, self.norm = nn.Conv2d(8, 8, 1), nn.GroupNorm(2, 8)
        self.last, self.pool, self.fc = nn.Conv2d(8, 6, 1), nn.AdaptiveAvgPool2d(2), nn.Linear(24, num_classes)

    def forward(self, x):
        x = self.stem(x).sigmoid()
        x = self.rolled(self.bn(torch.cat([self.left(x), self.right(x)], 1)).relu()).roll(1, 1)
        return self.fc(self.pool(self.last(self.norm(self.normed(x))).tanh()).flatten(1))
"""
TINY_SPACE = RESNET_SPACES["tiny"]


def network(name, options=None):
    torch.manual_seed(0)
    Path("own.py").write_text(OWN)
    own = load_function(name)(10, 3) if ":" in name else None
    model = to_device(
        randomise_norms(build(Card(name, list("0123456789"), 32, [0.5] * 3, [0.3] * 3, 1, options or {}), own)), CPU
    )
    recalibrate(model, [torch.rand(8, 3, 32, 32)])  # or little of the input would reach a deep network's end
    return model


def find_groups(model, exclude=None):
    groups, left_whole = find_parts(model, exclude, ["channels"])
    return groups, list(left_whole)


def some_of(groups, share=0.6):
    return {group.name: torch.randperm(group.size) < share * group.size for group in groups}


@pytest.mark.parametrize(
    ("name", "options", "groups", "whole"),
    [
        ("vgg11", {}, 8, []),
        ("lenet5", {}, 3, []),
        ("resnet20", {}, 9, ["conv1", *(f"layer{n}.{block}.conv2" for n in (1, 2, 3) for block in range(3))]),
        ("resnet20", {"shortcut": "projection"}, 12, []),
        ("wrn-16-2", {}, 10, []),
        ("resnet_nas", TINY_SPACE.options(TINY_SPACE.largest()), 18, []),
        ("resnet50", {}, 37, []),
        ("mobilenet_v2", {}, 25, []),
        ("densenet121", {}, 120, []),
        ("own.py:Net", {}, 5, ["rolled"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@torch.no_grad()
def test_the_packed_network_equals_the_masked_one_costs_what_the_formula_says_and_reloads(name, options, groups, whole):
    model, images = network(name, options), torch.rand(4, 3, 32, 32)
    found, left_whole = find_groups(model)
    assert (len(found), left_whole) == (groups, whole)
    kept = some_of(found)
    wanted, packed = mask_channels(model, found, kept)(images), pack_channels(model, found, kept)
    assert (packed(images) - wanted).abs().max() < 1e-4 * wanted.abs().max()
    assert (wanted - model(images)).abs().max() > 1e-2 * wanted.abs().max() < (wanted[0] - wanted[1]).abs().max()
    formula = CostFormula(model, found)(torch.stack([stays.sum() for stays in kept.values()]))
    assert {key: int(value) for key, value in formula.items()}.items() <= count(packed, packed.example()).items()
    save_model(packed, "packed.pt")
    reloaded = load_model("packed.pt", load_function(name)(10, 3) if ":" in name else None)
    assert (reloaded(images) - wanted).abs().max() < 1e-4 * wanted.abs().max()


def two_layers(weight):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(1, 6, 2), nn.BatchNorm2d(6), nn.ReLU(), nn.Flatten(), nn.Linear(24, 10))
    model = randomise_norms(Classifier(net, Card("two", list("0123456789"), 3, [0.3], [0.3]))).eval()
    net[4].weight.data *= weight
    labelled = sample_data(image_size=3).train
    return ImportanceInputs(model, find_groups(model)[0], [images for images, _ in labelled.batches(3000)], labelled)


@torch.no_grad()
def test_the_error_ranking_is_that_of_greedy_least_squares(monkeypatch):
    monkeypatch.setattr("lib.pruning.structured.surgeon.MEASURED", 6000)
    at = two_layers(torch.tensor([1, 3, 9, 1 / 3, 27, 1 / 9]).repeat_interleave(4))
    x = at.model.net[:4](at.model.normalise(torch.cat(at.batches))).double()
    x, left, order = (x - x.mean(0)).view(-1, 6, 4), list(range(6)), []
    y = x.flatten(1) @ at.model.net[4].weight.double().T

    def error(channel):
        rest = x[:, [other for other in left if other != channel]].flatten(1)
        return (rest @ torch.linalg.lstsq(rest, y, driver="gelsd").solution - y).square().sum()

    while len(left) > 1:
        order.append(min(left, key=error))
        left.remove(order[-1])
    assert IMPORTANCE["error"](at)[0].order.tolist() == order + left


def test_the_other_rankings():
    at = two_layers(1)
    conv, norm, fc = (at.model.net[index] for index in (0, 1, 4))
    squares = conv.weight.square().sum((1, 2, 3)) + fc.weight.view(10, 6, 4).square().sum((0, 2))
    assert torch.equal(IMPORTANCE["l2"](at)[0].order, squares.argsort())
    assert torch.equal(IMPORTANCE["bn"](at)[0].order, norm.weight.abs().argsort())
    slopes = torch.zeros(6)
    for images, labels in at.labelled.batches(3000):
        gate = torch.ones(6, 1, 1, requires_grad=True)
        logits = at.model.net[3:](at.model.net[:3](at.model.normalise(images)) * gate)
        slopes += torch.autograd.grad(F.cross_entropy(logits, labels, reduction="sum"), gate)[0].flatten().square()
    torch.testing.assert_close(IMPORTANCE["taylor"](at)[0].losses.float(), slopes.sort().values, rtol=1e-3, atol=0)


def test_widths_fill_their_budgets_in_multiples():
    model = network("resnet20")
    groups, _ = find_groups(model, exclude=["layer3.2"])
    costs, whole = CostFormula(model, groups), count(model, model.example())
    rankings = [Ranking.of(torch.rand(group.size)) for group in groups]
    for key, share in itertools.product(("macs", "params"), (0.4, 0.5, 0.9)):
        widths = WidthChooser(groups, costs).within(rankings, {key: (limit := int(share * whole[key]))})
        assert 0.95 * limit <= costs(widths)[key] <= limit
    both = WidthChooser(groups, costs, 4, 0.25).within(
        rankings, {"macs": whole["macs"] // 2, "params": whole["params"] // 2}
    )
    assert all(width % 4 == 0 and width >= group.size / 4 for width, group in zip(both, groups, strict=True))
    assert all(amount <= whole[key] / 2 for key, amount in costs(both).items())


def test_a_users_network_is_pruned_trained_on_and_pruned_again_by_another_process():
    Path("own.py").write_text(OWN)
    flags = ("--model", "own.py:Net", *TINY, "--epochs", 1)
    done = run_here("prune.py", "channels", *flags, "--max-macs", "60%", "--out", "first")
    assert "the channels out of rolled stay whole: `roll` in the network (Net)" in done.stdout
    run_script(
        "train_cifar.py", *flags, "--init", "first", "--teacher", "first/pretrain", "--teacher-model", "own.py:Net"
    )
    assert float(table("runs/train_cifar/latest/metrics.csv")[-1]["train_teacher_loss"]) > 0
    again = prune("channels", *flags, "--init", "runs/train_cifar/latest", "--max-params", "80%", "--importance", "l2")
    first = result("first")
    assert first["macs"] == again["start_macs"] <= 0.6 * first["start_macs"]
    assert (
        sum(p.numel() for p in load_model("run", load_function("own.py:Net")()).parameters()) <= 0.8 * first["params"]
    )


def test_refitting_keeps_more_than_new_statistics_do_and_a_scan_covers_each_group(lenet_run, renders):
    flags = ("channels", "--init", lenet_run, "--calibration-images", 256, "--epochs", 0, "--no-test-curve")
    losses = [prune(*flags, "--max-macs", "15%", "--repair", way)["test_loss"] for way in ("refit", "batchnorm")]
    assert losses[0] < 0.8 * losses[1]
    assert [row["channels"] for row in table("run/widths.csv")][-1] == "10"
    scan = prune(*flags, "--limit-eval", 200, "--sensitivity", "--scan-ratios", 0.1, 0.99)["scan"]
    assert [(row["layer"], row["channels"]) for row in scan[:4]] == [
        ("conv1", 18),
        ("conv1", 1),
        ("conv2", 45),
        ("conv2", 1),
    ]
    assert all(mild["agreement"] > harsh["agreement"] for mild, harsh in zip(scan[::2], scan[1::2], strict=True))
    assert Path("run/sensitivity.png").exists()


def test_a_latency_budget_ends_in_a_narrower_network(lenet_run, monkeypatch):
    monkeypatch.setattr(
        "lib.profiling.latency.latencies_ms",
        lambda models, *_, **__: [count(m, m.example())["macs"] for m in models],
    )
    metrics = prune("channels", "--init", lenet_run, *TINY, "--epochs", 0, "--max-latency-ms", "70%")
    assert 0.6 * metrics["start_macs"] < metrics["macs"] <= metrics["max_latency_ms"]


def on_rows(net):
    """A classifier that takes rows of numbers as they are."""
    model = Classifier(net, Card("rows", [], 0, [0.0], [1.0]))
    model.normalise = lambda rows: rows
    return model


def test_the_teachers_loss_is_hintons():
    teacher, student, batch = nn.Linear(3, 4), nn.Linear(3, 4), (torch.randn(5, 3), torch.tensor([0, 1, 2, 3, 0]))
    ((loss, _),) = Distillation(Supervised(), on_rows(teacher), DistillationSpec(10, 2, 4))(student, batch, 0)
    p, q = ((net(batch[0]) / 4).softmax(1) for net in (teacher, student))
    wanted = 10 * F.cross_entropy(student(batch[0]), batch[1]) + 2 * 16 * (p * (p / q).log()).sum() / 5
    torch.testing.assert_close(loss, wanted)
    loss.backward()
    assert teacher.weight.grad is None


def test_a_gate_is_binary_passes_gradients_and_a_shut_one_is_pushed_no_further():
    gate = MaskSTE(3)
    gate.logits.data = torch.tensor([-1.0, 0.0, 2.0])
    assert gate().tolist() == [0, 0, 1]
    gate().abs().sum().backward()
    assert gate.logits.grad.tolist() == pytest.approx([0, 0, 0.10499], abs=1e-5)
    gate.logits.data -= 9
    assert gate().tolist() == [0, 0, 1]


@pytest.mark.parametrize("name", ["wrn-10-1", "own.py:Net"])
def test_packing_a_gated_network_keeps_its_outputs_and_leaves_no_trace_of_the_gates(name):
    model, images = network(name), torch.rand(2, 3, 32, 32)
    keys, gates = list(model.state_dict()), ChannelGates(find_groups(model)[0])
    gates.attach(model)
    for gate in gates.gates:
        gate.logits.data.normal_()
    gates.gates[0].logits.data -= 99
    packed = gates.packed(copy.deepcopy(model))
    torch.testing.assert_close(packed(images), model(images), rtol=1e-4, atol=1e-5)
    assert list(packed.state_dict()) == keys
    assert gates.metrics().items() <= count(packed, packed.example()).items()


def test_gates_stop_at_the_budget_and_the_rate_then_falls(lenet_run):
    flags = ("distill", "--init", lenet_run, *TINY, "--epochs", 3, "--patience", 1, "--max-params", "50%")
    metrics = prune(*flags, "--gate-weight", 100, "--regate-patience", 0)
    assert 0.8 * metrics["max_params"] < metrics["params"] <= metrics["max_params"]
    kinds = [row["kind"] for row in table("run/phases.csv")]
    assert kinds == ["gates"] * (len(kinds) - 2) + ["fine-tuning"] * 2
    rates = [float(table(f"run/phase-{len(kinds) - back}/metrics.csv")[0]["lr"]) for back in (1, 0)]
    assert rates == pytest.approx([3e-4, 3e-5])
    assert prune(*flags, "--gate-weight", 0, "--max-steps", 1)["params"] <= metrics["max_params"]  # by force
    assert [stalled(2)([{"val_top1": top1} for top1 in (1, 3, 3, 2)[:n]]) for n in (2, 3, 4)] == [False, False, True]


def test_with_no_budget_each_size_keeps_its_best(lenet_run):
    prune("distill", "--init", lenet_run, *TINY, "--epochs", 3, "--gate-weight", 100)
    rows = table("run/sizes/sizes.csv")
    sizes = [sum(p.numel() for p in load_model(Path("run/sizes", row["file"])).parameters()) for row in rows]
    assert sizes == [int(row["params"]) for row in table("run/metrics.csv")] == sorted(set(sizes), reverse=True)
    assert_identical(load_model("run").state_dict(), load_model(Path("run/sizes", rows[-1]["file"])).state_dict())


def test_shortcuts_can_be_scaled_after_their_channels_were_removed():
    flags = ("--model", "resnet20", "--shortcut", "projection", *TINY, "--epochs", 0, "--pretrain-epochs", 0)
    prune("channels", *flags, "--importance", "l2", "--repair", "none", "--max-macs", "20%", "--out", "cut")
    prune("init", "--init", "cut", *TINY, "--epochs", 0, "--prune-shortcuts", "--pruner", "random", "--sparsity", 0.1)
    net = load_model("run").net
    assert len(net.layer3[1].identity.weight) == net.linear.in_features < 64


def test_frozen_layers_keep_their_channels_and_a_cast_to_float32_is_no_obstacle():
    model = network("lenet5")
    model.net.conv1.requires_grad_(False).register_forward_pre_hook(lambda _, inputs: inputs[0].float())
    groups, _ = find_groups(model)
    assert [group.name for group in groups] == ["conv2", "fc1"]
    packed = remove_channels(model, groups, some_of(groups), [torch.rand(16, 3, 32, 32)])
    assert torch.equal(packed.net.conv1.weight, model.net.conv1.weight)


def test_a_narrowed_feature_map_follows_the_channels_that_it_has_kept():
    teacher = network("resnet20", {"shortcut": "projection"})
    groups = [group for group in find_groups(teacher)[0] if group.name.startswith("layer3") and group.size == 64]
    kept = some_of(last := [max(groups, key=lambda group: len(group.outputs))])
    student, objective = (
        pack_channels(teacher, last, kept),
        Distillation(Supervised(), teacher, DistillationSpec(feature_weight=1)),
    )
    objective.match_features(student, torch.rand(16, 3, 32, 32))
    module, channels = objective.matches[student.net.layer3]
    assert module is teacher.net.layer3
    assert (channels == kept[last[0].name].nonzero()[:, 0]).float().mean() > 0.7


def test_the_feature_loss_of_a_worked_example_and_its_gradient():
    teacher, student = (nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 2)) for _ in range(2))
    teacher[0].weight.data.fill_(2), student[0].weight.data.fill_(3)
    # The teacher's features are 0, 2, 4, of variance 4, and the student's 0, 3, 6: a mean squared error of 5/3.
    batch = torch.tensor([[0.0], [1.0], [2.0]]), torch.zeros(3, dtype=torch.long)
    silent = Supervised(lambda logits, _: 0 * logits.sum())
    objective = Distillation(silent, on_rows(teacher), DistillationSpec(teacher_weight=0, feature_weight=12))
    objective.matches[student[0]] = FeatureMatch(teacher[0], None)
    ((loss, metrics),) = objective(student, batch, 0)
    loss.backward()
    assert [metrics["feature_loss"].item(), loss.item(), student[0].weight.grad.item()] == pytest.approx(
        [5 / 12, 5, 10]
    )
    assert teacher[0].weight.grad is None
