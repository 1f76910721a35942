"""Cutting off a network's tail: the cut itself, its cost, its files, and the searches that use it."""

import json
import pickle
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torchvision
from helpers import ROOT, make_folder, refused, result, run_here, table
from torch import nn

from lib import api
from lib.checkpoint import load_model, save_model
from lib.classification.ridge import RIDGE, VARIANCE_FLOOR, ridge_head
from lib.layers import tail_of
from lib.models import Card, build, cost_of, find_tails, without_tail
from lib.pruning import LEVERS, Plans, PlanSpec

sys.path.insert(0, str(ROOT / "benchmarks"))
import zoo_networks

SMALL = ("--limit-train", 256, "--limit-eval", 64)


def model_of(name, size=32, **options):
    torch.manual_seed(0)
    return build(Card(name, list("abc"), size, [0.5] * 3, [0.25] * 3, options=options)).eval()


def small_vit():
    config = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 64}
    return model_of("transformers:vit", config=config | {"image_size": 32, "patch_size": 8})


def test_a_resnet_may_end_after_each_block_but_the_last_and_then_equals_its_first_layers():
    model = model_of("resnet18")
    tails, net, images = find_tails(model), model.net, torch.rand(2, 3, 32, 32)
    assert [tail.after for tail in tails] == [f"layer{stage}.{block}" for stage in "1234" for block in "01"][:-1]

    cut = without_tail(model, tails[4])
    by_hand = nn.Sequential(net.conv1, net.bn1, net.relu, net.maxpool, net.layer1, net.layer2, net.layer3[0])
    head = cut.net.get_submodule(cut.heads[0])
    torch.testing.assert_close(cut(images), head(by_hand(model.normalise(images)).mean((2, 3))))
    assert cost_of(cut).params == sum(parameter.numel() for parameter in by_hand.parameters()) + 257 * 3
    assert cut.card.untrained_head
    assert tail_of(model.net) is None
    assert type(model.net) is torchvision.models.ResNet


def test_a_plain_stack_may_end_after_each_convolutions_last_layer():
    model, images = model_of("alexnet", 64), torch.rand(2, 3, 64, 64)
    tails = find_tails(model)
    assert [tail.after for tail in tails] == ["features.2", "features.5", "features.7", "features.9", "features"]
    cut = without_tail(model, tails[1])
    by_hand = model.net.features[:6](model.normalise(images)).mean((2, 3))
    torch.testing.assert_close(cut(images), cut.net.get_submodule(cut.heads[0])(by_hand))
    save_model(cut, "cut.pt")
    torch.testing.assert_close(load_model("cut.pt")(images), cut(images))


def test_a_cut_network_can_be_pickled_and_called_by_several_threads():
    model, images = model_of("resnet18"), torch.rand(1, 3, 32, 32)
    cut = without_tail(model, find_tails(model)[1]).requires_grad_(False)
    wanted = cut(images)
    torch.testing.assert_close(pickle.loads(pickle.dumps(cut))(images), wanted)
    with ThreadPoolExecutor(4) as threads:
        torch.testing.assert_close([*threads.map(cut, 200 * [images])], 200 * [wanted])


def test_a_block_that_a_path_goes_around_is_no_end():
    class Bypassed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.third = (nn.Sequential(nn.Conv2d(3, 3, 1), nn.ReLU()) for _ in range(3))
            self.fc = nn.Linear(3, 3)

        def forward(self, x):
            x = self.first(x)
            return self.fc(self.third(x + self.second(x)).mean((2, 3)))

    model = build(Card("net.py:Bypassed", list("abc"), 8, [0.5] * 3, [0.25] * 3), Bypassed())
    assert [tail.after for tail in find_tails(model)] == ["first"]


def test_a_vision_transformers_head_reads_its_class_token_and_the_mean_of_its_patches():
    model, images = small_vit(), torch.rand(2, 3, 32, 32)
    cut = without_tail(model, next(tail for tail in find_tails(model) if tail.after.endswith(".1")))
    tokens = model.net(model.normalise(images), output_hidden_states=True).hidden_states[2]
    tokens = nn.functional.layer_norm(tokens, (32,))
    torch.testing.assert_close(cut.features(images), torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))


@pytest.mark.parametrize("name", ["shufflenet_v2_x0_5", "timm:convnext_atto", "transformers:resnet", "resnet_nas"])
def test_a_cut_network_trains_and_reloads(name):
    row = zoo_networks.check_tail(name, export=name == "resnet_nas")
    assert row["macs"] < 0.9
    assert row["trained"] == 1
    assert max(row["from_reloaded"], row.get("from_exported", 0)) < 1e-4


@pytest.mark.parametrize(
    "make", [lambda: model_of("resnet20", 16), small_vit, lambda: model_of("vgg11")], ids=["resnet", "vit", "vgg"]
)
def test_any_plan_with_a_cut_tail_costs_what_its_formula_says_and_reloads(make):
    plans, rng = Plans(*Plans.find(make(), PlanSpec(remove=LEVERS))), random.Random(0)
    with_tail = [plan for plan in (plans.sample(rng) for _ in range(12)) if plans.grid.tail(plans.split(plan)[1])]
    assert len(with_tail) >= 4
    for plan in with_tail[:5]:
        model = plans.build(plan)
        assert cost_of(model).macs <= plans.cost(plan).macs <= 1.05 * cost_of(model).macs
        save_model(model, "cut.pt")
        images = model.random_example(2)
        torch.testing.assert_close(load_model("cut.pt")(images), model(images))


def test_a_cut_network_can_be_cut_again_and_pruned_through_the_library():
    model = model_of("resnet18")
    once = without_tail(model, find_tails(model)[5])
    twice, images = without_tail(once, find_tails(once)[2]), torch.rand(16, 3, 32, 32)
    assert cost_of(twice) == cost_of(without_tail(model, find_tails(model)[2]))
    save_model(twice, "cut.pt")
    torch.testing.assert_close(load_model("cut.pt")(images), twice(images))

    net = api.load("cut.pt", torchvision.models.resnet18())
    small = api.prune_channels(net, [images, images.flip(3)], max_macs="70%", check_inputs=False)
    api.save(small, "small.pt")
    torch.testing.assert_close(api.load("small.pt", torchvision.models.resnet18())(images), small.eval()(images))


def test_a_ridge_head_gives_rare_labels_about_as_often_as_they_occur():
    torch.manual_seed(0)
    labels = (torch.rand(3300, 20) < 0.05).float()
    features = 0.35 * labels @ torch.randn(20, 200) + torch.randn(3300, 200)
    weight, bias = ridge_head(features[:300], labels[:300], 20)
    given, truth = features[300:] @ weight.T + bias > 0, labels[300:].bool()
    assert given[truth].float().mean() > 0.45  # the recall
    assert truth[given].float().mean() > 0.7  # the precision


def test_the_ridge_head_is_the_solution_of_its_least_squares_problem():
    features = torch.randn(60, 8, generator=torch.Generator().manual_seed(0)) * torch.logspace(-1, 1, 8) + 3
    labels = torch.arange(60) % 3
    weight, bias = ridge_head(features, labels, 3)
    variance = features.var(0, correction=0)
    standardised = (features - features.mean(0)) / (variance + VARIANCE_FLOOR * variance.mean()).sqrt()
    penalty = (RIDGE * standardised.square().sum(1).mean()).sqrt() * torch.eye(8)
    targets = torch.eye(3)[labels] - 1 / 3
    solution = torch.linalg.lstsq(torch.cat([standardised, penalty]), torch.cat([targets, torch.zeros(8, 3)])).solution
    logits, wanted = features @ weight.T + bias, standardised @ solution
    logits = logits - logits.mean(1, keepdim=True)
    torch.testing.assert_close(logits / logits.norm(), wanted / wanted.norm(), atol=1e-4, rtol=0)


@pytest.fixture
def trained():
    make_folder("photos", {"dark": 45, "light": 45}, colours=((60,) * 3, (200,) * 3))
    flags = ("--dataset", "photos", "--image-size", 16, "--workers", 0)
    run_here("train_cifar.py", *flags, "--model", "resnet20", "--epochs", 4, "--batch-size", 13, "--out", "start")
    assert result("start")["top1"] == 100
    return (*flags, "--init", "start", "--latency-runtime", "pytorch")


def test_a_search_by_the_tail_alone_fits_its_head_and_the_winner_learns_other_classes(trained):
    run_here("search_ga.py", *trained, "--remove", "tail", "--max-macs", "50%", "--evaluations", 3, "--out", "run")
    winner = load_model("run")
    assert tail_of(winner.net)
    assert not winner.card.untrained_head
    assert result("run")["macs"] <= 0.5 * result("run")["start_macs"]
    assert result("run")["top1"] == 100
    assert json.loads(Path("run/arch.json").read_text())["tail"] <= 4

    run_here(
        "train_cifar.py",
        *SMALL,
        "--dataset",
        "sample",
        "--init",
        "run",
        "--epochs",
        1,
        "--head",
        "cosine",
        "--out",
        "again",
    )
    again = load_model("again")
    assert tail_of(again.net).after == tail_of(winner.net).after
    assert again(again.example(2)).shape == (2, 10)


def test_the_fastest_search_cuts_off_a_tail_that_the_classes_do_not_need(trained):
    training = ("--model", "resnet20", "--epochs", 8, "--batch-size", 16, "--lr", 0.02, "--val-fraction", 0.3)
    run_here("train_cifar.py", "--dataset", "photos", "--image-size", 16, *training, "--out", "with unseen pictures")
    flags = ("--init", "with unseen pictures", "--remove", "tail", "--max-drop", 30, "--backbones", "none")
    run_here("search_ga.py", *trained, *flags, "--out", "run")
    assert "tail" in {row["lever"] for row in table("run/files.csv")}
    assert (result("run")["lever"], result("run")["top1"]) == ("tail", 100)
    assert tail_of(load_model("run").net)


def test_a_tail_is_not_cut_where_its_head_would_lose_a_class():
    run_here("train_cifar.py", *SMALL, "--model", "resnet20", "--epochs", 0, "--out", "start")
    flags = ("--init", "start", "--limit-train", 8, "--remove", "tail", "--max-macs", "50%")
    assert "no training picture could teach a new head" in refused("search_ga.py", *flags)


def test_a_cut_tail_is_never_shipped_under_a_head_that_could_not_be_fitted(trained):
    flags = ("--remove", "tail", "--max-macs", "50%", "--evaluations", 1, "--calibration-images", 4)
    assert "--calibration-images" in refused("search_ga.py", *trained, *flags)
