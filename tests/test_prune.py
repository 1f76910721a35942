"""prune.py's commands that mask weights, from flags to files."""

import copy
import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, TINY, assert_identical, prune, refused, result, run_here, run_script, sample_data, table

from lib.checkpoint import load_model, save_model
from lib.classification import evaluate
from lib.layers import apply_masks, masks_of
from lib.models import Card, build
from lib.utils import UserError

WEIGHTS = 500 + 25000 + 25000 + 5000  # of lenet5 at 16 pixels
HARSH = ("--epochs", 2, "--ema", 0.9, "--weight-decay", 0.01, "--sparsity", 0.8)
METHODS = [
    *(("init", "--pruner", name, "--prune-rounds", 2) for name in ("random", "magnitude", "snip", "grasp", "synflow")),
    ("init", "--pruner", "magnitude", "--lottery-rounds", 2, "--rewind-epochs", 0.5),
    ("gradual", "--optimizer", "muon"),
    *(("sparse", "--method", name, "--update-every", 2) for name in ("set", "momentum", "rigl", "dsr")),
    ("sparse", "--method", "deepr", "--val-fraction", 0.1),
    ("sparse", "--method", "static", "--optimizer", "adamw", "--lr", 1e-3),
    ("admm", "--admm-epochs", 1, "--pretrain-epochs", 1),
    ("oneshot", "--calibration-images", 64, "--pretrain-epochs", 0),
]


def stored_masks(path):
    """The masks of a model file, once it is clear that all that they leave out is zero."""
    net = load_model(path).net
    masks = masks_of(net)
    assert not any(net.get_parameter(name)[~mask].any() for name, mask in masks.items())
    return masks


def kept(path):
    return sum(int(mask.sum()) for mask in stored_masks(path).values())


@pytest.mark.parametrize("method", METHODS, ids=lambda words: "-".join(map(str, words[:4:2])))
def test_the_stored_mask_has_the_targets_count_and_the_file_is_what_was_measured(method):
    metrics = prune(*method, *TINY, *HARSH)
    assert kept("run") == metrics["mask_kept"] == WEIGHTS // 5
    assert sum(int(row["kept"]) for row in table("run/layers.csv")) == WEIGHTS // 5
    test = sample_data(image_size=16, limit_eval=64).test
    assert evaluate(load_model("run"), test).loss == pytest.approx(metrics["test_loss"], rel=1e-4)


def test_the_best_epochs_weights_are_saved_with_that_epochs_masks(monkeypatch):
    merits = iter([50.0, 40.0, 30.0])
    monkeypatch.setattr("lib.tasks.ClassifierTask.validate", lambda *_: {"val_top1": next(merits)})
    assert prune("sparse", "--method", "set", *TINY, "--epochs", 3)["epoch"] == 1
    assert_identical(stored_masks("run"), stored_masks("run/start.pt"))  # they first move in the second epoch
    assert not torch.equal(stored_masks("run")["fc1.weight"], stored_masks("run/stop.pt")["fc1.weight"])


def test_only_epochs_at_the_final_sparsity_qualify(monkeypatch):
    merits = iter([50.0, 40.0, 30.0])
    monkeypatch.setattr("lib.tasks.ClassifierTask.validate", lambda *_: {"val_top1": next(merits)})
    flags = ("--epochs", 3, "--start-epoch", 1, "--prune-every", 1, "--prunings", 2)
    assert prune("gradual", *TINY, *flags)["epoch"] == 2
    assert kept("run") == WEIGHTS // 10


def test_a_sparse_file_is_small_and_loses_nothing():
    model = build(Card("resnet20", list("0123456789"), 32, [0.5] * 3, [0.25] * 3))
    save_model(model, "dense.pt")
    apply_masks(model.net, {n: torch.rand(w.shape) < 0.1 for n, w in model.net.named_parameters() if w.ndim > 1})
    save_model(copy.deepcopy(model), "sparse.pt")
    assert Path("sparse.pt").stat().st_size < Path("dense.pt").stat().st_size / 4
    assert torch.load("sparse.pt", weights_only=True)["masks"].keys() == masks_of(model.net).keys()
    assert_identical(load_model("sparse.pt").state_dict(), model.state_dict())
    model.net.linear.weight.data += 1  # trained on by the user's own loop
    save_model(model, "stale.pt")
    assert_identical(load_model("stale.pt").state_dict(), model.state_dict())


def test_a_pruned_model_trains_on_and_is_pruned_again(lenet_run):
    run_here("prune.py", "gradual", "--init", lenet_run, *TINY, "--epochs", 0, "--sparsity", 0.5, "--out", "half")
    run_here("train_cifar.py", "--init", "half", *TINY, "--epochs", 1, "--out", "on")
    assert_identical(stored_masks("on"), stored_masks("half"))
    prune("init", "--init", "on", *TINY, "--epochs", 1, "--pruner", "random", "--sparsity", 0.75)
    assert kept("run") == WEIGHTS // 4
    assert not any((mask & ~stored_masks("half")[name]).any() for name, mask in stored_masks("run").items())
    with pytest.raises(UserError, match=r"0\.5 already"):
        prune("gradual", "--init", "half", "--sparsity", 0.3)
    prune("sparse", "--method", "static", "--batchnorm", "--masks-from", "half", *TINY, "--epochs", 1)
    assert_identical(stored_masks("run"), stored_masks("half"))


def test_a_sweep_with_a_score_of_ones_own_resumes_where_it_was():
    Path("mine.py").write_text("def flat(at):\n    return [0 * weight for weight in at.weights]\n")
    flags = ("--pruner", "snip", "mine.py:flat", "--compression", 0.5, 1, "--control", "--pretrain-epochs", 1)
    done = run_here("prune.py", "init", *flags, *TINY, "--epochs", 1, "--out", "run")
    assert "nothing is left of fc1.weight, fc2.weight" in done.stdout
    rows = table("run/sweep.csv")
    assert [row["pruner"] for row in rows] == ["unpruned", "snip", "snip", "flat", "flat"]
    assert [kept(Path("run", row["folder"])) for row in rows] == [round(WEIGHTS / 10**c) for c in (0, 0.5, 1, 0.5, 1)]
    assert rows[0]["post_prune_top1"] == rows[0]["pre_prune_top1"] == rows[4]["pre_prune_top1"]
    shutil.rmtree("run/snip-compression-1")
    written = Path("run/flat-compression-1/model.pt").stat().st_mtime_ns
    again = prune("init", "--resume", "--out", "run")["runs"]
    assert [run["test_loss"] for run in again] == pytest.approx([float(row["test_loss"]) for row in rows], rel=1e-4)
    assert Path("run/flat-compression-1/model.pt").stat().st_mtime_ns == written
    assert "are for `prune.py init`" in refused("prune.py", "admm", "--resume", "--out", "run")


def test_a_sweep_reports_the_compression_that_its_pattern_gives():
    runs = prune("init", "--pruner", "random", "snip", "--pattern", "2:4", *TINY, "--epochs", 0)["runs"]
    assert [(run["folder"], run["compression"]) for run in runs] == [("random-pruned", 0.301), ("snip-pruned", 0.301)]


def test_a_lottery_ticket_is_the_trained_networks_mask_on_the_rewound_weights():
    flags = ("--pruner", "magnitude", "--sparsity", 0.75, "--lottery-rounds", 2, "--rewind-epochs", 0.5)
    prune("init", *TINY, "--epochs", 2, *flags)
    assert [table(f"run/{name}/metrics.csv")[-1]["step"] for name in ("rewind", "round-1", "")] == ["2", "8", "8"]
    assert kept("run/round-2") == WEIGHTS // 2
    trained, masks = load_model("run/round-2").net, stored_masks("run")
    sizes = {name: trained.get_parameter(name).abs() for name in masks}
    assert min(sizes[n][m].min() for n, m in masks.items() if m.any()) >= max(
        sizes[n][~m].max() for n, m in masks.items()
    )
    prune("init", *TINY, "--epochs", 2, "--sparsity", 0, "--out", "dense")  # rewinding splits one training in two
    first_round = load_model("run/round-1").net.fc1.weight
    torch.testing.assert_close(first_round, load_model("dense").net.fc1.weight, rtol=0, atol=0.02)


@pytest.mark.parametrize(("model", "scales"), [("resnet20", 9), ("wrn-10-1", 1), ("resnet18", 5)])
def test_shortcuts_biases_and_batchnorm_can_be_pruned_and_drawn_afresh(model, scales):
    flags = ("--prune-shortcuts", "--prune-biases", "--prune-batchnorm", "--pruner", "random", "--reinitialise")
    metrics = prune("init", "--model", model, *TINY, "--epochs", 0, "--sparsity", 0.5, *flags)
    masks = stored_masks("run")
    assert metrics["mask_params"] == metrics["params"]
    assert sum(name.endswith(("identity.weight", "downsample.weight")) for name in masks) == scales
    assert kept("run") == round(metrics["params"] / 2)


def test_admm_closes_the_gap_and_its_rounds_and_patterns_compose(lenet_run, capsys):
    Path("ratios.yaml").write_text("lenet5:\n  prune_ratios:\n    conv2.weight: 0.5\n    fc1.weight: 0.8\n")
    flags = (*TINY, "--admm-epochs", 6, "--rho", 10, "--lr", 0.05, "--momentum", 0, "--epochs", 1)
    prune("admm", "--init", lenet_run, *flags, "--ratios", "ratios.yaml", "--pattern", "column", "--out", "first")
    gaps = [float(row["admm_residual"]) for row in table("first/admm/metrics.csv")]
    assert gaps[-1] < gaps[0] / 2
    columns = {name: int(mask.flatten(1).any(0).sum()) for name, mask in stored_masks("first").items()}
    assert columns == {"conv2.weight": 250, "fc1.weight": 10}
    prune(
        "admm", "--init", "first", *flags, "--progressive", "--pattern", "bn_filter", "--sparsity", 0.4, "--out", "next"
    )
    masks = stored_masks("next")
    assert torch.equal(masks["fc1.weight"], stored_masks("first")["fc1.weight"])
    assert [int(masks[f"bn{n}.{part}"].sum()) for n in (1, 2) for part in ("weight", "bias")] == [12, 12, 30, 30]
    capsys.readouterr()
    assert prune("admm", "--init", "first", *TINY, "--stage", "verify")["top1"] == result("first")["top1"]
    assert f"total / nonzero: 55,500 / {500 + 12500 + 5000 + 5000:,} = 2.41x" in capsys.readouterr().out


def test_sparse_training_follows_a_schedule_file_and_writes_its_studies():
    Path("schedule.yaml").write_text("lr_schedule:\n- 0: 0.05\n- 1: 0.002\nrewire_period_schedule:\n- 0: 99\n- 1: 1\n")
    flags = ("--schedule-file", "schedule.yaml", "--estimate-speedup", "--save-features", "--linear-sparsity", 0.5)
    metrics = prune("sparse", "--method", "dsr", "--model", "wrn-10-1", *TINY, "--epochs", 2, *flags)
    rows = table("run/metrics.csv")
    assert [float(row["lr"]) for row in rows] == pytest.approx([0.05, 0.002])
    assert int(rows[0]["rewired"]) == 0 < int(rows[1]["rewired"])
    assert len(stored_masks("run")) == 6  # not the stem, the shortcuts or the classifier
    assert metrics["estimated_speedup_ideal"] > metrics["estimated_speedup_channels"] >= 1
    assert torch.load("run/features.pt", weights_only=True)["fc"].shape == (64, 10)


def test_the_tied_control_is_dense_with_few_values():
    metrics = prune("sparse", "--method", "tied", *TINY, "--epochs", 1, "--allocation", "uniform", "--repeats", 2)
    assert (metrics["sparsity"], metrics["tied_values"], metrics["seeds"]) == (0, WEIGHTS // 10, [0, 1])
    assert len(load_model("run/seed-1").net.conv1.weight.unique()) == 50


def test_a_copy_of_a_commands_file_runs_by_itself(monkeypatch):
    shutil.copy(ROOT / "prune_commands" / "sparse.py", "mine.py")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    run_script(Path("mine.py").resolve(), *TINY, "--bench", "train", "--bench-steps", 2)
    assert result("runs/mine/latest")["images"] == 64


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("init", "--sparsity", 90), "write 0.1 for 10%"),
        (("init", "--pruner", "snipp"), "did you mean snip"),
        (("init", "--sparsity", 0.5, "--compression", 1), "leave out --sparsity"),
        (("gradual", "--exclude", "head"), "matches no layer"),
        (("gradual", "--prune-every", 5), "last pruning"),
        (("gradual", "--pattern", "4:2"), "N:M"),
        (("gradual", "--pattern", "2:4", "--sparsity", 0.7), "gives each layer sparsity 0.5"),
        (("gradual", "--prune-shortcuts"), "no identity shortcuts"),
        (("sparse", "--growth", "gradent"), "did you mean gradient"),
        (("sparse", "--momentum", 0), "need the optimiser's momentum"),
        (("sparse", "--pattern", "2:4"), "--method static"),
        (("sparse", "--start-masks", "zeros"), "no zeros"),
        (("admm", "--pattern", "bn_filter"), "BatchNorm scales"),
        (("oneshot", "--prune-biases"), "convolution and linear weights"),
        (("channels", "--max-macs", "10"), "smallest possible"),
        (("channels", "--importance", "bn"), "needs a BatchNorm"),
        (("distill", "--val-fraction", 0), "held-out"),
        (("compress", "--deepspeed-config", "deepspeed/resnet-channels.json"), "matches none of conv1, conv2"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(words, message):
    with pytest.raises(UserError, match=message):
        prune(*words, *TINY)
    assert not Path("run").exists()


def test_a_wrong_or_missing_command_is_explained():
    assert refused("prune.py", "chanels") == "prune.py: error: chanels is no command; did you mean channels?"
    assert "start with one of init" in refused("prune.py", "--local-rank=0", "--sparsity", 0.5)
    assert all(path.stem in run_here("prune.py").stdout for path in ROOT.glob("prune_commands/*.py"))


def test_a_model_of_other_data_is_not_pruned_on_the_sample_by_default(lenet_run):
    content = torch.load(lenet_run / "model.pt")
    content["card"]["classes"] = list("abcdefghij")
    torch.save(content, "other.pt")
    with pytest.raises(UserError, match="give its --dataset"):
        prune("gradual", "--init", "other.pt", *TINY, "--epochs", 0)
    assert prune("gradual", "--init", "other.pt", *TINY, "--epochs", 0, "--dataset", "sample")["sparsity"] > 0.8
