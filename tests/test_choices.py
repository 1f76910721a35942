"""Supernets of Choice modules: a user's own, and NAS-Bench-Macro's."""

import itertools
import json
from pathlib import Path

import pytest
import torch
from helpers import (
    CPU,
    SMALL_SUPERNET,
    last_state,
    open_supernet,
    refused,
    result,
    run_here,
    run_script,
    sample_data,
    table,
)
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from lib import nas
from lib.checkpoint import load_model
from lib.classification import evaluate
from lib.data import DataSpec, load_data
from lib.models import ModelSpec, starting_model
from lib.utils import UserError

BLOCKS = """
from torch import nn
from lib.layers import Choice

def block(kernel):
    return nn.Sequential(nn.Conv2d(8, 8, kernel, padding=kernel // 2), nn.BatchNorm2d(8), nn.ReLU())

def net(num_classes, in_channels):
    shared = block(3)
    nested = nn.Sequential(block(1), Choice(block(5), nn.Identity()))
    choices = [Choice(block(5), block(1), nn.Identity()), Choice([nn.Identity(), nested, shared])]
    choices.append(Choice(shared, block(1)))
    return nn.Sequential(nn.Conv2d(in_channels, 8, 4, 4), *choices, nn.Flatten(), nn.Linear(8 * 49, num_classes))

def two_heads(num_classes, in_channels):
    pooled = nn.Sequential(block(3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, num_classes))
    dense = nn.Sequential(nn.Flatten(), nn.Linear(8 * 49, num_classes))
    return nn.Sequential(nn.Conv2d(in_channels, 8, 4, 4), Choice(nn.ReLU(), nn.GELU()), Choice(pooled, dense))

def misshapen(num_classes, in_channels):
    options = Choice(nn.Conv2d(in_channels, 8, 3), nn.Conv2d(in_channels, 8, 5))
    return nn.Sequential(options, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, num_classes))
"""
TRAIN = ("--model", "blocks.py:net", "--space", "model", *SMALL_SUPERNET, "--epochs", 2, "--lr", 0.05)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("choices")
    (folder / "blocks.py").write_text(BLOCKS)
    run_here("train_supernet.py", *TRAIN, "--out", "supernet", cwd=folder)
    return folder


def search_flags(home):
    return "--supernet", home / "supernet", "--model", f"{home}/blocks.py:net", "--calibration-images", 64


def counted(model):
    with FlopCounterMode(display=False) as counter:
        model(model.example())
    return counter.get_total_flops() // 2, sum(parameter.numel() for parameter in model.parameters())


def every_arch(space):
    return {space.canonical(genes) for genes in itertools.product(*space.choices)}


def test_every_subnet_costs_what_the_flop_counter_says_and_gives_the_supernets_outputs(home):
    space, _ = open_supernet(home / "supernet", f"{home}/blocks.py:net")
    supernet, cost, images, archs = space.supernet, space.cost, torch.rand(3, 1, 28, 28), every_arch(space)
    assert len(archs) == 3 * 4 * 2  # the inner Choice counts only where it runs
    for arch in archs:
        subnet = space.build(arch)
        assert tuple(cost(arch)) == counted(subnet)
        torch.testing.assert_close(subnet(images), space.run(supernet.eval(), images, arch))
    assert (cost(space.smallest()), cost(space.largest())) == (min(map(cost, archs)), max(map(cost, archs)))


def test_a_long_search_finds_what_brute_force_does_and_its_winner_goes_on_through_the_scripts(home):
    run_here("search_ga.py", *search_flags(home), "--max-macs", "50%", "--population", 8, "--out", "run")
    space, task = open_supernet(home / "supernet", f"{home}/blocks.py:net")
    data, cost = task.data, space.cost
    space.draw_calibration_images(task, 64)
    within = [arch for arch in every_arch(space) if cost(arch).macs <= cost(space.largest()).macs / 2]
    best = max(evaluate(space.extract(arch), data.val).top1 for arch in within)
    assert (result("run")["val_top1"], result("run")["candidates"]) == (best, len(within))

    own = ("--model", f"{home}/blocks.py:net", "--init", "run", "--limit-train", 256, "--limit-eval", 200)
    run_here("train_cifar.py", *own, "--epochs", 0, "--out", "again")
    assert [result("again")[key] for key in ("top1", "params")] == [result("run")[key] for key in ("top1", "params")]
    run_here("prune.py", "channels", *own, "--epochs", 0, "--max-macs", "80%", "--out", "pruned")
    assert result("pruned")["macs"] <= 0.8 * result("run")["macs"]


def test_a_table_or_fine_tuning_can_be_the_fitness(home):
    keys = ["".join(map(str, genes)) for genes in itertools.product(range(3), range(3), range(2), range(2))]
    entries = {key: {"flops": 1, "params": 1, "mean_acc": 90 if key == "1110" else 50} for key in keys}
    Path("table.json").write_text(json.dumps(entries))
    run_here("search_ga.py", *search_flags(home), "--table", "table.json", "--out", "table")
    assert list(result("table")["arch"].values()) == [1, 1, 1, 0]

    short = ("--population", 3, "--generations", 0, "--epochs", 1, "--max-steps", 2)
    run_here("search_ga.py", "--init", *search_flags(home)[1:], *short, "--front", 2, "--out", "tuned")
    before = result("tuned")["top1"]
    run_here("search_ga.py", "--model", f"{home}/blocks.py:net", "--resume", "--out", "tuned")
    assert result("tuned")["top1"] == before
    assert {row["epochs"] for row in table("tuned/candidates.csv")} == {"1"}
    assert len(table("tuned/front.csv")) == 2


def test_a_budget_of_parameters_is_met_where_the_fewest_macs_have_the_most_parameters(home):
    own = ("--model", f"{home}/blocks.py:two_heads")
    run_here("train_supernet.py", *TRAIN, *own, "--epochs", 1, "--out", "supernet")
    space, _ = open_supernet("supernet", own[1])
    costs = sorted(counted(space.build(arch)) for arch in every_arch(space))
    fewest, flags = min(params for _, params in costs), ("--supernet", "supernet", *own, "--calibration-images", 64)
    assert costs[0][1] > 2 * fewest
    run_here("search_ga.py", *flags, "--max-params", fewest, "--out", "run")
    assert result("run")["params"] == fewest
    assert f"smallest possible is {fewest} " in refused("search_ga.py", *flags, "--max-params", fewest - 1)


def test_a_front_spends_its_evaluations_resumes_and_names_the_models_that_gain_nothing(home):
    keys = ["".join(map(str, genes)) for genes in itertools.product(range(3), range(3), range(2), range(2))]
    Path("table.json").write_text(json.dumps({key: {"flops": 1, "params": 1, "mean_acc": 50} for key in keys}))
    flags = (*search_flags(home), "--table", "table.json", "--front", 5, "--max-macs", "40%")
    run_here("search_ga.py", *flags, "--evaluations", 5, "--out", "run")
    run_here("search_ga.py", *flags, "--evaluations", 10, "--resume", "--out", "run")
    assert (result("run")["candidates"], len(table("run/front.csv"))) == (10, 5)
    assert "as well as front-2, front-3, front-4, front-5" in " ".join(result("run")["warnings"])
    assert "raise --evaluations" in refused("search_ga.py", *flags, "--evaluations", 4)


def test_a_search_names_the_flags_that_it_does_not_use(home):
    unused = {"--generations": 9, "--crossover": 0.9, "--optimizer": "adamw"}
    flags = ("--algorithm", "random", "--evaluations", 2, *itertools.chain(*unused.items()))
    run_here("search_ga.py", *search_flags(home), *flags, "--out", "run")
    assert all(flag in " ".join(result("run")["warnings"]) for flag in unused)


def test_two_processes_train_every_option(home):
    flags = (*TRAIN, "--strategy", "sandwich", "--epochs", 6, "--weight-decay", 0, "--out", Path("run").absolute())
    run_script("train_supernet.py", *flags, processes=2, cwd=home)
    trained = last_state("run")["stepper"]["model"]
    shifts = [tensor for name, tensor in trained.items() if "options" in name and name.endswith(".1.bias")]
    assert len(shifts) == 7
    assert all(shift.any() for shift in shifts)  # they began at zero


def test_mistakes_in_a_network_of_choices_are_explained(home):
    assert "must give one shape" in refused("train_supernet.py", "--model", f"{home}/blocks.py:misshapen")
    assert "--model" in refused("search_ga.py", "--supernet", home / "supernet")
    assert "no Choice modules" in refused("train_supernet.py", "--model", f"{home}/blocks.py:net", "--remove", "blocks")
    with pytest.raises(UserError, match="at least one option"):
        nas.Choice([])
    assert isinstance(nas.Choice(nn.ModuleList([nn.ReLU(), nn.Tanh()])).options["1"], nn.Tanh)


def test_nas_bench_macro_costs_what_its_table_says(real_data):
    entries = json.loads(real_data("nas_bench/nas-bench-macro_cifar10.json").read_text())
    data = load_data(DataSpec("cifar10", data_dir=str(real_data()), limit_train=64, limit_eval=8), CPU)
    supernet = starting_model(ModelSpec("nas-bench-macro"), data)
    cost = nas.ChoiceSpace(supernet).cost
    assert len(entries) == 6561
    assert all(tuple(cost(tuple(map(int, key)))) == (row["flops"], row["params"]) for key, row in entries.items())


def test_a_winner_of_nas_bench_macro_loads_with_no_code():
    small = ("--limit-train", 64, "--limit-eval", 16, "--batch-size", 16, "--calibration-images", 16)
    run_here("train_supernet.py", "--space", "nas-bench-macro", *small, "--image-size", 16, "--epochs", 1, "--out", "s")
    run_here("search_ga.py", "--supernet", "s", "--evaluations", 2, "--max-macs", "40%", "--out", "run")
    winner = load_model("run")
    assert counted(winner) == (result("run")["macs"], result("run")["params"])
    assert evaluate(winner, sample_data(image_size=16, limit_eval=16).test).top1 == result("run")["top1"]
