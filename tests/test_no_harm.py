"""No step leaves a model worse than doing nothing, and no run ends as a success short of its target."""

import json
from pathlib import Path

import pytest
import torch
from helpers import (
    CPU,
    SMALL_CLASSIFIER,
    assert_identical,
    in_process,
    prune,
    refused,
    result,
    run_here,
    sample_data,
    sample_folder,
    table,
)
from sklearn.linear_model import LogisticRegression

from lib.checkpoint import load_model
from lib.classification import evaluate, probe
from lib.export import ExportSpec, export_model
from lib.export.int8 import float_layers
from lib.export.int8.writer import Writer
from lib.profiling import latency
from lib.pruning.structured import channels
from lib.pruning.structured.channels import remove_channels
from lib.pruning.structured.groups import find_parts
from lib.utils import UserError

FEW = ("--calibration-images", 64, "--limit-eval", 200)


def test_the_default_fine_tuning_keeps_a_trained_models_accuracy(sample_model):
    found = in_process("train_cifar.py", "--init", sample_model, "--epochs", 1, "--limit-train", 512)
    assert found["start_top1"] == result(sample_model)["top1"]
    assert found["top1"] > found["start_top1"] - 1


@pytest.mark.parametrize(
    ("flags", "are_kept"), [((), True), (("--no-freeze-batchnorm",), False), (("--lr", 0.01), False)]
)
def test_the_default_fine_tuning_on_few_images_keeps_the_batchnorm_statistics(flags, are_kept, lenet_run):
    in_process("train_cifar.py", "--init", lenet_run, "--epochs", 1, "--limit-train", 256, "--val-fraction", 0, *flags)
    before, after = (load_model(folder).net for folder in (lenet_run, "run"))
    assert not torch.equal(before.conv1.weight, after.conv1.weight)
    assert all(map(torch.equal, before.buffers(), after.buffers())) == are_kept


def test_a_new_head_is_fitted_first_and_competes_with_the_epochs(lenet_run):
    sample_folder("photos", per_class=40, classes=(0, 1, 7))
    for number, folder in enumerate(list(Path("photos").iterdir())):
        folder.rename(f"photos/kind {number}")
    ruinous = ("--optimizer", "sgd", "--lr", 30, "--workers", 0)
    found = in_process("train_cifar.py", "--init", lenet_run, "--dataset", "photos", "--epochs", 1, *ruinous)
    assert (found["epoch"], found["top1"]) == (0, found["start_top1"])
    assert found["top1"] > 85


def test_the_probe_is_scikit_learns_logistic_regression():
    rng = torch.Generator().manual_seed(0)
    labels = torch.arange(90) % 3
    features = 5 * (torch.randn(90, 4, generator=rng) + torch.eye(4)[labels]) + 2
    weight, bias = probe._logistic_regression(features, labels, 3, has_bias=True)
    scale = (features - features.mean(0)).square().sum(1).mean().item()
    theirs = LogisticRegression(C=1 / probe.RIDGE / scale, tol=1e-8).fit(features.numpy(), labels.numpy())
    wanted = torch.from_numpy(theirs.predict_proba(features.numpy())).float()
    torch.testing.assert_close((features @ weight.T + bias).softmax(1), wanted, atol=5e-3, rtol=0)


@pytest.mark.parametrize("command", ["channels", "oneshot"])
def test_the_refit_competes_with_fine_tuning_by_default(command, sample_model):
    ruinous = ("--optimizer", "sgd", "--lr", 3, "--clip-grad", 5, "--epochs", 1, "--limit-train", 256)
    found = prune(command, "--init", sample_model, *FEW, *ruinous)
    assert float(table("run/metrics.csv")[-1]["test_top1"]) < found["pruned_top1"] - 5
    assert (found["epoch"], found["top1"]) == (0, found["pruned_top1"])


def test_a_repair_that_harms_is_undone(lenet_run, monkeypatch):
    model, batches = load_model(lenet_run), sample_data(image_size=16).calibration(32)
    groups, _ = find_parts(model, None, ["channels"])
    kept = {group.name: torch.arange(group.size) > 0 for group in groups}
    monkeypatch.setattr(channels, "refit", lambda net, *_: next(net.parameters()).data.neg_())
    repaired, plain = (remove_channels(model, groups, kept, batches, how) for how in ("refit", "none"))
    assert_identical(repaired.state_dict(), plain.state_dict())


def test_few_calibration_images_are_refused_or_do_no_harm(lenet_run):
    start = ("--init", lenet_run, "--sparsity", 0.5)
    assert "a repair needs at least" in refused("prune.py", "oneshot", *start, "--calibration-images", 2)
    by_magnitude = prune("gradual", *start, "--epochs", 0)["top1"]
    assert prune("oneshot", *start, "--calibration-images", 4, "--recompute-batchnorm")["top1"] > by_magnitude - 2


def test_gradual_pruning_that_is_cut_short_ends_at_its_target():
    found = prune("gradual", *SMALL_CLASSIFIER, "--epochs", 4, "--max-steps", 3, "--sparsity", 0.8)
    assert found["sparsity"] == pytest.approx(0.8, abs=1e-4)


def test_a_missed_latency_budget_is_an_error_that_keeps_the_files(sample_model, monkeypatch):
    def milliseconds(model):
        is_finished = Path("run/model.pt").exists()
        return 1e6 if is_finished else sum(weight.numel() for weight in model.parameters())

    monkeypatch.setattr(latency, "latencies_ms", lambda models, *_, **__: [*map(milliseconds, models)])
    flags = ("--init", sample_model, *FEW, "--max-latency-ms", "50%", "--epochs", 0, "--out", "run")
    done = run_here("prune.py", "channels", *flags, status=2)
    assert "over its budget" in done.stderr
    assert f"from {result('run')['start_top1']:.2f} at the start" in done.stdout.splitlines()[-1]
    assert load_model("run").card.edits["widths"]
    assert not Path("runs/prune/latest").exists()


@pytest.mark.parametrize(("spread", "is_steady"), [(0.3, True), (30, False)])
def test_a_budgets_ratio_is_timed_until_it_is_steady_or_refused(spread, is_steady, monkeypatch):
    """The clock is made up: the second work takes half the first's time, under log-normal noise."""
    monkeypatch.setattr(latency, "STEADY", 0.03)
    clock, rng = [0.0], torch.Generator().manual_seed(0)
    monkeypatch.setattr(latency.time, "perf_counter", lambda: clock[0])

    def work(seconds):
        clock[0] += seconds * (1 + spread) ** float(torch.randn((), generator=rng))

    works = [lambda: work(0.02), lambda: work(0.01)]
    if not is_steady:
        with pytest.raises(UserError, match="timings are unsteady"):
            latency.time_in_turns(works, CPU, steady=True)
        return
    first, second = map(torch.tensor, latency.time_in_turns(works, CPU, steady=True))
    assert len(first) > 200
    assert (second / first).median() == pytest.approx(0.5, rel=0.04)


def test_an_int8_file_that_loses_over_a_point_is_mended_by_default(sample_model, monkeypatch):
    """Ranges that are far too wide stand for a network with outliers."""
    rounded = Writer.rounded
    monkeypatch.setattr(Writer, "rounded", lambda own, name, low, high: rounded(own, name, 400 * low, 400 * high))
    monkeypatch.setattr(float_layers, "HARMFUL_ERROR", 10)
    model, data = load_model(sample_model), sample_data()
    calibration, before = data.calibration(1024), evaluate(model, data.test).top1
    losses = {}
    for name, spec in (("unbounded", ExportSpec(max_drop=None, int8_tolerance=10)), ("default", ExportSpec())):
        _, int8 = export_model(model, ["int8"], Path(), calibration, calibration, spec)
        losses[name] = before - evaluate(int8.model, data.test).top1
    assert losses["unbounded"] > 3
    assert losses["default"] < 1.5


def test_int8_is_judged_on_pictures_that_do_not_calibrate_it(sample_model):
    flags = ("--dataset", "sample", "--export", "int8", "--seconds", 0.01, "--batches", 1, *FEW)
    done = run_here("profile_model.py", sample_model, *flags, "--out", "run")
    assert "of the 1 allowed" in done.stdout
    assert 0 <= json.loads(Path("run/result.json").read_text())["exports"]["int8"]["held_out_drop"] <= 1
