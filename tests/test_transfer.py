"""The transfer search: its two kinds of fitness, its controls, and its rounds on source data."""

import gc
import json
import random
import re
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from helpers import (
    assert_identical,
    logged,
    make_folder,
    open_supernet,
    refused,
    result,
    run_here,
    run_script,
    running_until,
    sample_data,
    table,
)

from lib import nas, transfer
from lib.checkpoint import load_model
from lib.data import BatchSpec
from lib.layers import tail_of
from lib.models import Card, build, cost_of
from lib.models.resnet_choices import RESNET_SPACES
from lib.nas.candidates import Score
from lib.profiling import Budget
from lib.pruning import Examples
from lib.training import LoopSpec, OptimizerSpec, Supervised, TrainingSetup, build_optimizer
from lib.transfer.fitness import SuccessiveHalving

SEARCH = ("--fitness", "finetune", "--dataset", "photos", "--image-size", 16, "--batch-size", 8, "--workers", 0)
SEARCH += ("--population", 2, "--generations", 1, "--epochs", 2, "--halving", 2, "--max-macs", "40%", "--lr", 0.05)


def test_successive_halving_spends_the_epochs_on_the_best():
    spent = []

    def fitness(archs, epochs):
        spent.append((sorted(archs), epochs))
        return [Score(arch - 10 * epochs, 0.0, epochs) for arch in archs]

    scores = SuccessiveHalving(epochs=9)(fitness, [4, 8, 0, 2, 6, 1, 7, 3, 5])
    assert spent == [(list(range(9)), 1), ([6, 7, 8], 3), ([8], 9)]
    assert max(scores, key=lambda score: score.sort_key) == scores[1]
    assert SuccessiveHalving(epochs=9).rungs(2) == [(2, 1), (1, 9)]
    assert SuccessiveHalving(epochs=5, factor=1).rungs(7) == [(7, 5)]


def test_scoring_candidates_leaves_no_tensors_behind(supernet_run):
    (space, task), rng = open_supernet(supernet_run), random.Random(0)
    task.data = sample_data(limit_train=16, limit_eval=16, val_fraction=0.1)
    make_optimizer = partial(build_optimizer, spec=OptimizerSpec())
    training = TrainingSetup(
        task.batches(BatchSpec(16)), Supervised(), make_optimizer, lambda _: 1.0, LoopSpec(epochs=1)
    )
    space = transfer.RemappedSpace(space.supernet, space.ranges, True, ["tail", "resolution"])
    space.draw_calibration_images(task, 16)
    tuner, alive = transfer.FineTuner(task, training), []
    gc.collect()
    gc.disable()  # a reference cycle would hold a network until the collector happened to run
    try:
        for _ in range(4):
            tuner.score(space.extract(space.sample(rng)), 1)
            alive.append(sum(type(item) in (torch.Tensor, torch.nn.Parameter) for item in gc.get_objects()))
    finally:
        gc.enable()
    assert alive[1:] == [alive[1]] * 3


def test_two_rounds_with_source_data_on_two_processes_resume_in_the_middle_of_one(supernet_run):
    make_folder("photos", {"dark": 20, "light": 20}, colours=((60,) * 3, (200,) * 3))
    flags = (*SEARCH, "--supernet", supernet_run, "--rounds", 2, "--limit-train", 128, "--limit-eval", 64)
    flags += ("--source-dataset", "sample", "--source-epochs", 2, "--source-batch-size", 32, "--head", "cosine")
    flags += ("--calibration-images", 32)
    run_script("search_ga.py", *flags, "--out", "whole", processes=2)
    metrics, rows = result("whole"), table("whole/candidates.csv")
    assert len({row["arch"] for row in rows}) == len(rows) == 8
    assert [row["epochs"] for row in rows].count("2") == 4
    assert metrics["macs"] <= 0.4 * metrics["start_macs"]
    assert metrics["arch"] == json.loads(Path("whole/arch.json").read_text())
    winner, source = load_model("whole"), load_model("whole/source-2")
    assert (winner.card.classes, winner.card.image_size, metrics["top1"]) == (["dark", "light"], 16, 100)
    assert (source.card.classes, source.card.image_size) == (sample_data().classes, 28)
    assert source.net.arch == winner.net.arch
    assert source.card.options["head"] == winner.card.options["head"] == "cosine"

    with running_until(logged("cut", "generation 2"), "search_ga.py", *flags, "--out", "cut", processes=2):
        pass
    assert not Path("cut/result.json").exists()
    done = run_script("search_ga.py", "--resume", "--out", "cut", processes=2)
    assert done.stdout.count("after 1 epoch") <= 2
    assert table("cut/candidates.csv") == rows
    assert_identical(load_model("cut").state_dict(), winner.state_dict())


def test_a_search_from_an_ordinary_model_starts_at_its_architecture(supernet_run):
    arch = (space := nas.ResNetSpace(None, RESNET_SPACES["tiny"])).describe(space.sample(random.Random(3)))
    Path("arch.json").write_text(json.dumps(arch))
    small = ("--limit-train", 64, "--limit-eval", 64)
    run_here("train_cifar.py", *small, "--init", supernet_run, "--arch", "arch.json", "--epochs", 0, "--out", "start")
    run_here(
        "search_ga.py", *small, "--init", "start", "--population", 2, "--generations", 0, "--epochs", 1, "--out", "run"
    )
    assert json.loads(table("run/candidates.csv")[0]["arch"]) == arch
    assert result("run")["start_macs"] == result("start")["macs"]


@pytest.mark.parametrize("flags", [("--rounds", 2), ("--repeats", 2)])
def test_a_flag_of_another_kind_of_search_is_refused(supernet_run, flags):
    assert f"leave out {flags[0]}" in refused("search_ga.py", "--supernet", supernet_run, *flags)


def tiny_resnet(arch):
    torch.manual_seed(0)
    model = build(
        Card("resnet_nas", list("abc"), 32, [0.5] * 3, [0.25] * 3, options=RESNET_SPACES["tiny"].options(arch))
    )
    for name, parameter in model.named_parameters():
        if name.endswith("bn3.weight"):
            torch.nn.init.uniform_(parameter, 0.5, 1)
    return model.eval()


def test_a_remapped_network_costs_what_its_formula_says_and_its_genes_survive_their_list():
    choices, rng = RESNET_SPACES["tiny"], random.Random(0)
    space = transfer.RemappedSpace(tiny_resnet(choices.largest()), choices, False, ["tail", "resolution"])
    networks = [space.mutate(space.sample(rng), rng) for _ in range(8)]
    networks += space.baselines(Budget(space.start_cost().macs // 2)).values()
    assert {genes[-2] for genes in networks} == {1, 2, 3}
    for genes in networks:
        assert space.cost(genes) == cost_of(space.build(genes))
        assert space.from_list(json.loads(json.dumps(space.to_list(genes)))) == genes


def test_a_remapped_network_keeps_its_function_where_it_grows_and_is_refitted_where_it_is_cut():
    choices = RESNET_SPACES["tiny"]
    middle = tuple(tuple(block._replace(scale=1.0, middle=3) for block in blocks) for blocks in choices.largest())
    start, images = tiny_resnet(middle), torch.rand(128, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    space = transfer.RemappedSpace(start, choices, False, [])
    space.examples, unseen = Examples([images[:96]]), images[96:]
    with torch.no_grad():
        torch.testing.assert_close(space.extract(space.largest())(unseen), start(unseen), atol=1e-4, rtol=1e-4)
        narrow = space.baselines(Budget(round(0.8 * space.start_cost().macs)))["channels"]
        refitted, only_cut = ((make(narrow)(unseen) - start(unseen)).norm() for make in (space.extract, space.build))
    assert refitted < 0.5 * only_cut


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """An ordinary network that has learnt the bundled sample."""
    folder = tmp_path_factory.mktemp("pretrained") / "run"
    flags = ("--model", "resnet20", "--image-size", 16, "--limit-train", 512, "--limit-eval", 64, "--epochs", 1)
    run_here("train_cifar.py", *flags, "--batch-size", 32, "--out", folder)
    return folder


def test_any_network_is_searched_under_a_head_and_never_ends_behind_its_controls(pretrained):
    make_folder("photos", {"dark": 30, "light": 30}, colours=((100,) * 3, (130,) * 3))
    flags = ("--fitness", "head", "--init", pretrained, "--dataset", "photos", "--workers", 0, "--max-macs", "40%")
    run_here("search_ga.py", *flags, "--evaluations", 6, "--epochs", 1, "--latency-runtime", "pytorch", "--out", "run")
    metrics, controls = result("run"), {row["lever"]: row for row in table("run/baselines.csv")}
    assert {"none", "resolution", "tail", "channels", "blocks"} <= controls.keys()
    assert int(controls.pop("none")["macs"]) == metrics["start_macs"]
    assert all(int(row["macs"]) <= 0.4 * metrics["start_macs"] for row in controls.values())
    assert metrics["val_top1"] >= max(float(row["val_top1"]) for row in controls.values())
    assert metrics["drop"] == pytest.approx(metrics["start_top1"] - metrics["top1"])
    assert load_model("run/start.pt").card.classes == load_model("run").card.classes == ["dark", "light"]
    page = Path("run/report.html").read_text()
    assert all(name in page for name in ("the start", "tail alone", "resolution alone", 'id="drop"'))
    assert f"95% interval of {metrics['top1_low']:.2f} to {metrics['top1_high']:.2f}" in page


def test_a_cross_validated_head_does_not_score_labels_that_it_has_learnt(pretrained):
    make_folder("photos", {"heads": 40, "tails": 40}, colours=((128,) * 3, (128,) * 3))
    flags = ("--fitness", "head", "--init", pretrained, "--dataset", "photos", "--workers", 0, "--remove", "tail")
    run_here("search_ga.py", *flags, "--evaluations", 2, "--epochs", 0, "--latency-runtime", "pytorch", "--out", "run")
    assert tail_of(load_model("run").net)
    assert all(float(row["val_top1"]) < 75 for row in table("run/baselines.csv"))


def test_rounds_of_any_network_never_lower_its_score_and_source_pictures_are_not_tested(pretrained):
    make_folder("photos/train", {"dark": 20, "light": 20}, colours=((100,) * 3, (130,) * 3))
    make_folder("photos/test", {"dark": 8, "light": 8}, colours=((101,) * 3, (131,) * 3))
    make_folder("source/train", {"red": 12, "blue": 12}, colours=((200, 0, 0), (0, 0, 200)))
    make_folder("source/test", {"red": 2, "blue": 2}, colours=((190, 0, 0), (0, 0, 190)))
    for path in sorted(Path("photos/test/dark").iterdir())[:3]:
        shutil.copy(path, f"source/train/red/shared-{path.name}")
    flags = ("--init", pretrained, "--dataset", "photos", "--source-dataset", "source", "--source-image-size", 20)
    flags += ("--source-epochs", 1, "--source-batch-size", 8, "--rounds", 2, "--workers", 0, "--evaluations", 2)
    run_here("search_ga.py", *flags, "--epochs", 0, "--latency-runtime", "pytorch", "--out", "run")
    assert result("run")["test_images"] == 13
    assert sorted(load_model("run/source-2").card.classes) == ["blue", "red"]
    rounds = re.findall(r"scored ([\d.]+), and now scores ([\d.]+)", Path("run/log.txt").read_text())
    first, second = ([*map(float, scores)] for scores in rounds)
    assert second[0] >= max(first)
    assert result("run")["val_top1"] >= max(second) - 0.01


def test_an_architecture_with_a_cut_tail_is_refused_where_only_its_blocks_would_be_built():
    stage = [1, [[1.0, [1, 3]]]]
    Path("arch.json").write_text(json.dumps([stage, stage, {"image_size": 20}]))
    assert "give its run as --init" in refused("train_cifar.py", "--arch", "arch.json")


def test_halving_of_any_factor_means_fine_tuning_and_a_cosine_head_keeps_its_tail(pretrained):
    make_folder("photos", {"dark": 20, "light": 20}, colours=((60,) * 3, (200,) * 3))
    flags = ("--init", pretrained, "--dataset", "photos", "--workers", 0, "--evaluations", 1, "--epochs", 1)
    flags += ("--latency-runtime", "pytorch", "--calibration-images", 16)
    run_here("search_ga.py", *flags, "--halving", 3, "--remove", "resolution", "--out", "halved")
    assert table("halved/candidates.csv")[0]["epochs"] == "1"
    run_here("search_ga.py", *flags, "--head", "cosine", "--out", "cosine")
    assert "tail" not in result("cosine")["arch"]
    assert load_model("cosine").card.options["head"] == "cosine"
