"""train_cifar.py, run as users run it."""

import runpy
import statistics
from functools import partial
from pathlib import Path

import pytest
import shortcuts
import torch
from helpers import SMALL_CLASSIFIER, TINY, make_folder, refused, result, run_here, run_script, sample_data, table
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lib.checkpoint import load_model
from lib.utils import UserError


def accuracy(model, split):
    images, labels = next(split.batches(len(split)))
    return 100 * (model(images).argmax(1) == labels).sum().item() / len(labels)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    shortcuts.drawn.clear()
    flags = ("--model", "lenet5", "--batchnorm", "--limit-train", 512, "--batch-size", 32, "--lr", 0.02, "--epochs", 3)
    run_here("train_cifar.py", *flags, "--val-fraction", 0.05, "--evaluate-train", "--tta", "--out", "run", cwd=folder)
    return folder / "run"


def test_the_result_is_that_of_the_model_file_at_the_best_validation_epoch(trained):
    model, metrics, data = load_model(trained), result(trained), sample_data(limit_train=512, val_fraction=0.05)
    for key, split in (("top1", data.test), ("val_top1", data.val), ("clean_train_top1", data.train)):
        assert metrics[key] == pytest.approx(accuracy(model, split))
    assert metrics["val_top1"] == max(float(row["val_top1"]) for row in table(trained / "metrics.csv"))
    assert metrics["top5"] > metrics["top1"] > 50
    assert metrics["top1_tta"] == pytest.approx(metrics["top1"], abs=5)
    assert metrics["train_seconds"] * metrics["images_per_second"] == pytest.approx(3 * 512)
    assert metrics["params"] == metrics["trainable_params"] == sum(p.numel() for p in model.parameters())


def test_the_run_folder_has_a_confusion_matrix_and_the_graph(trained):
    rows = table(trained / "confusion.csv")
    assert [row["true class"] for row in rows] == sample_data().classes
    assert sum(int(row[row["true class"]]) for row in rows) == round(10 * result(trained)["top1"])
    assert (trained / "confusion.png").read_bytes().startswith(b"\x89PNG")
    assert any("conv2" in node.name for node in EventAccumulator(str(trained / "tb")).Reload().Graph().node)


def test_no_epochs_only_evaluates_and_a_model_file_needs_no_model(trained):
    run_here("train_cifar.py", "--init", trained / "model.pt", "--epochs", 0, "--out", "run")
    assert (result("run")["top1"], result("run")["train_seconds"]) == (result(trained)["top1"], 0)


def test_a_frozen_backbone_keeps_its_weights_and_statistics_under_a_new_head(trained):
    make_folder("photos", {"red": 10, "blue": 10})
    flags = ("--init", trained, "--dataset", "photos", "--freeze-backbone", "--head-dropout", 0.2, "--epochs", 1)
    run_here("train_cifar.py", *flags, "--out", "run")
    before, after = (load_model(folder).net.state_dict() for folder in (trained, "run"))
    assert [key for key in before if not torch.equal(before[key], after[key])] == ["fc2.weight", "fc2.bias"]
    assert result("run")["trainable_params"] == 2 * 501


OWN = """
from torch import nn

class Net(nn.Module):
    def __init__(self, in_channels, num_classes):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(in_channels, 4, 4, 4), nn.Linear(196, num_classes)

    def forward(self, x):
        return self.fc(self.conv(x).relu().view(len(x), -1))
"""


def test_a_network_of_ones_own_trains_and_is_never_imported_by_its_file():
    Path("my net.py").write_text(OWN)
    run_here("train_cifar.py", *SMALL_CLASSIFIER, "--model", "my net.py:Net", "--out", "run")
    with pytest.raises(UserError, match="give --model again"):
        load_model("run")
    assert "give --model again" in refused("train_cifar.py", "--init", "run")
    model = load_model("run", model=runpy.run_path("my net.py")["Net"](1, 10))
    assert accuracy(model, sample_data(limit_eval=200).test) == pytest.approx(result("run")["top1"])


def test_repeats_give_the_mean_and_deviation_of_their_subfolders():
    run_here("train_cifar.py", *SMALL_CLASSIFIER, "--repeats", 3, "--seed", 4, "--out", "run")
    each = [result(f"run/seed-{seed}")["top1"] for seed in (4, 5, 6)]
    assert result("run")["top1"] == pytest.approx(statistics.mean(each))
    assert result("run")["top1_std"] == pytest.approx(statistics.stdev(each))
    assert len(set(each)) > 1
    assert [float(row["top1"]) for row in table("run/repeats.csv")] == each

    before = result("run")
    assert "epoch 1/1" not in run_here("train_cifar.py", "--resume", "--out", "run").stdout
    assert result("run") == before


@pytest.mark.parametrize(("kind", "processes"), [("train", 2), ("infer", 1)])
def test_bench_counts_the_images_of_all_processes(kind, processes):
    run = partial(run_script, processes=processes) if processes > 1 else run_here
    run("train_cifar.py", *SMALL_CLASSIFIER, "--bench", kind, "--bench-steps", 6, "--out", "run")
    metrics = result("run")
    assert (metrics["images"], metrics["processes"]) == (6 * 128, processes)
    assert 0 < metrics["data_wait_percent"] < 100


def test_the_fast_recipe_learns_in_a_few_steps():
    flags = ("--config", "cifar10-fast90", "--dataset", "sample", "--limit-train", 2000)
    run_here("train_cifar.py", *flags, "--batch-size", 250, "--epochs", 2, "--early-epochs", 1, "--out", "run")
    assert result("run")["top1"] > 70


def test_the_published_resnet20_scores_its_published_accuracy_on_three_processes(real_data):
    flags = ("--dataset", "cifar10", "--data-dir", real_data("cifar-10-batches-bin").parent, "--model", "resnet20")
    flags += ("--init", real_data("weights/resnet20-12fca82f.th"), "--epochs", 0, "--out", "run")
    run_script(
        "train_cifar.py",
        *flags,
        "--mean",
        0.485,
        0.456,
        0.406,
        "--std",
        0.229,
        0.224,
        0.225,
        "--no-test-curve",
        processes=3,
    )
    assert (result("run")["top1"], result("run")["test_images"]) == (91.73, 10_000)


def test_a_batch_of_one_under_batchnorm_gets_advice():
    assert "raise --batch-size" in refused("train_cifar.py", *SMALL_CLASSIFIER, "--batchnorm", "--batch-size", 1)


def test_a_narrow_projection_shortcut_trains_without_crashing_pytorch():
    run_script("train_cifar.py", "--model", "wrn-10-0.25", *TINY, "--epochs", 2, "--out", "run")
    assert result("run")["test_loss"] < 3
