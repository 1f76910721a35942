"""Several targets and seeds in one command of prune.py."""

import shutil
from pathlib import Path

import pytest
import yaml
from helpers import TINY, assert_identical, prune, refused, result, run_here, run_script, table

from lib.checkpoint import load_model

QUICK = (*TINY, "--epochs", 1, "--pretrain-epochs", 1)
FEW = ("--calibration-images", 32)
COUNTED = """
def l1(inputs):
    with open("calls.txt", "a") as file:
        file.write("x")
    return [inputs.model.net.get_submodule(g.name).weight.abs().flatten(1).mean(1) for g in inputs.groups]
"""


@pytest.mark.parametrize(
    ("command", "flag", "targets", "more"),
    [
        ("init", "--sparsity", (0.5, 0.8), ()),
        ("gradual", "--sparsity", (0.5, 0.8), ()),
        ("sparse", "--sparsity", (0.5, 0.8), ("--update-every", 2)),
        ("admm", "--sparsity", (0.5, 0.8), ("--admm-epochs", 1)),
        ("oneshot", "--sparsity", (0.5, 0.8), FEW),
        ("channels", "--max-macs", ("70%", "50%"), FEW),
        ("distill", "--max-params", ("70%", "50%"), ("--gate-rounds", 1)),
        ("compress", "--deepspeed-config", ("deepspeed/w8a8.json", "deepspeed/w4a8.json"), (*FEW, "--epochs", 0)),
    ],
)
def test_the_last_run_of_a_sweep_is_the_run_of_its_target_alone(command, flag, targets, more):
    flags = (command, *QUICK, "--model", "lenet300", "--image-size", 8, *more)
    runs = prune(*flags, flag, *targets, "--out", "sweep")["runs"]
    alone = prune(*flags, flag, targets[1], "--out", "alone")
    assert [row["folder"] for row in table("sweep/sweep.csv")] == [run["folder"] for run in runs]
    assert len(runs) == 2
    assert runs[0]["test_loss"] != runs[1]["test_loss"] == alone["test_loss"]
    assert_identical(load_model(Path("sweep", runs[1]["folder"])).state_dict(), load_model("alone").state_dict())
    assert [*Path("sweep").rglob("pretrain")] == [Path("sweep/pretrain")]


def test_a_stopped_sweep_of_two_seeds_resumes_where_it_was_and_ranks_once_for_each_seed():
    Path("mine.py").write_text(COUNTED)
    flags = ("--max-macs", "70%", "50%", "--repeats", 2, "--importance", "mine.py:l1", "--repair", "none")
    whole = prune("channels", *QUICK, *FEW, *flags)
    folders = [f"seed-{seed}/max-macs={share}" for seed in (0, 1) for share in ("70%", "50%")]
    assert [row["folder"] for row in table("run/sweep.csv")] == folders
    assert [(run["seed"], run["macs"] <= 0.5 * run["start_macs"]) for run in whole["runs"]] == [
        (0, False), (0, True), (1, False), (1, True)
    ]  # fmt: skip
    assert Path("calls.txt").read_text() == "xx"
    assert yaml.safe_load(Path("run", folders[3], "config.yaml").read_text())["max-macs"] == "50%"
    assert "epoch 1/1" in Path("run", folders[0], "log.txt").read_text()

    shutil.rmtree(Path("run", folders[3]))
    done = {path: path.stat().st_mtime_ns for folder in folders[:3] for path in Path("run", folder).iterdir()}
    again = prune("channels", "--resume", "--out", "run")
    assert [run["test_loss"] for run in again["runs"]] == [run["test_loss"] for run in whole["runs"]]
    assert done == {path: path.stat().st_mtime_ns for path in done}
    assert "another --epochs" in refused("prune.py", "channels", "--resume", "--out", "run", "--epochs", 2)
    prune("channels", *TINY, *FEW, "--epochs", 0, "--pretrain-epochs", 0)  # --overwrite takes the inner runs too
    assert not [*Path("run").glob("seed-*")]


def test_a_mistake_in_the_last_target_is_refused_before_any_work():
    assert "--max-macs" in refused("prune.py", "channels", *QUICK, "--max-macs", "50%", "10", "--out", "run")
    assert "not timed" in refused("prune.py", "gradual", "--sparsity", 0.5, 0.6, "--bench", "train", "--out", "run")
    assert not Path("run").exists()


def test_a_run_of_a_sweep_has_only_its_own_warnings():
    flags = ("--pruner", "magnitude", "--compression", 4, 0.1, "--epochs", 0)
    collapsed, whole = prune("init", *TINY, *flags)["runs"]
    assert "nothing is left" in collapsed["warnings"][0]
    assert "warnings" not in whole


@pytest.mark.parametrize("written", ["[0.5, 8e-1]", "0.5 0.8", "0.5, 0.8", "[0.5, 0.8, 0.50]"])
def test_a_recipe_lists_targets_as_people_write_them(written):
    import prune as script

    Path("recipe.yaml").write_text(f"sparsity: {written}\n")
    parser, _ = script.load("gradual")
    assert parser.read(["--config", "recipe.yaml"]).sparsity == [0.5, 0.8]
    assert parser.read(["--config", "recipe.yaml", "--sparsity", "0.7"]).sparsity == 0.7


def test_two_ranks_sweep():
    run_script("prune.py", "gradual", *QUICK, "--sparsity", 0.5, 0.8, "--out", "run", processes=2)
    assert [run["mask_sparsity"] for run in result("run")["runs"]] == pytest.approx([0.5, 0.8], abs=1e-3)
    assert "sparsity=0.8" in run_here("profile_model.py", "--results", "run").stdout
