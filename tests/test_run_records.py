"""A run records what it read and wrote. Overwriting, `latest`, resuming and tables follow from that record."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml
from helpers import ROOT, SMALL_CLASSIFIER, in_process, refused, result, run_here, sample_folder

from lib.checkpoint import load_model, save_model
from lib.runs import mean_table, read_results
from lib.training import Stepper

PRUNING = ("--limit-train", 128, "--limit-eval", 64, "--calibration-images", 32, "--epochs", 0)


def train(*flags, script="train_cifar.py", **options):
    return run_here(script, *SMALL_CLASSIFIER, "--limit-train", 128, *flags, **options)


def stop_at_second_step(patch):
    step = Stepper.__call__
    patch.setattr(Stepper, "__call__", lambda *words: step(*words) if words[-1] < 1 else exit(137))


@pytest.mark.parametrize("flags", [("--epochs", 0), ("--bench", "train"), ("--max-steps", 0)])
def test_a_run_with_no_model_of_its_own_replaces_no_trained_one(flags):
    train("--out", "run")
    before = Path("run/model.pt").read_bytes()
    assert "holds a trained model" in train("--out", "run", "--overwrite", *flags, status=2).stderr
    assert Path("run/model.pt").read_bytes() == before


def test_the_old_run_stays_until_the_new_one_has_its_model(sample_model):
    command = ("prune.py", "channels", "--init", sample_model, *PRUNING, "--out", "run")
    run_here(*command)
    Path("run/notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in Path("run").glob("*.*")}
    assert "smallest network" in refused(*command, "--overwrite", "--max-latency-ms", 1e-6)
    assert {path: path.read_bytes() for path in Path("run").glob("*.*")} == before
    run_here(*command, "--overwrite", "--max-macs", "25%")
    assert result("run")["macs"] < 0.26 * result("run")["start_macs"]
    assert Path("run/notes.txt").read_text() == "mine"


def test_a_killed_replacement_leaves_the_old_run_and_resumes():
    train("--out", "run")
    before = Path("run/model.pt").read_bytes()
    with pytest.MonkeyPatch.context() as patch:
        stop_at_second_step(patch)
        train("--out", "run", "--overwrite", "--epochs", 2, status=137)
    assert Path("run/model.pt").read_bytes() == before
    run_here("train_cifar.py", "--resume", "--out", "run")
    assert result("run")["epoch"] == 2


def test_latest_is_the_newest_finished_run_with_a_model():
    train("--out", "good")
    train("--out", "timed", "--bench", "train", "--bench-steps", 1)
    with pytest.MonkeyPatch.context() as patch:
        stop_at_second_step(patch)
        train("--out", "killed", "--epochs", 2, status=137)
    assert Path("runs/train_cifar/latest").resolve() == Path("good").resolve()
    assert "has not finished" in refused("prune.py", "channels", "--init", "killed")
    run_here("train_cifar.py", "--resume")
    assert Path("runs/train_cifar/latest").resolve() == Path("killed").resolve()


def changed_model(path):
    model = load_model(path)
    next(model.parameters()).data.mul_(1.01)
    save_model(model, path)


def test_a_resume_is_refused_once_the_starting_file_has_changed(sample_model):
    shutil.copy(sample_model / "model.pt", "start.pt")
    train("--init", "start.pt", "--out", "run")
    changed_model("start.pt")
    assert "the file of --init has changed" in refused("train_cifar.py", "--resume", "--out", "run", "--epochs", 2)


def test_runs_are_averaged_only_if_all_that_they_read_was_the_same(sample_model):
    shutil.copy(sample_model / "model.pt", "start.pt")
    script = Path(shutil.copy(ROOT / "train_cifar.py", "mine.py")).resolve()

    def seed(number, *flags):
        train("--init", "start.pt", "--seed", number, "--epochs", 2, "--out", f"all/{number}", *flags, script=script)

    seed(0)
    seed(1)
    seed(2, "--lr", 0.5, "--max-steps", 1)
    run_here(script, "--resume", "--out", "all/2", "--lr", 0.02, "--max-steps", 2)
    changed_model("start.pt")
    seed(3)
    script.write_text(script.read_text().replace("label_smoothing=args.label_smoothing", "label_smoothing=0.3"))
    seed(4)
    assert sorted(mean_table(read_results("all"))["runs"]) == [1, 1, 1, 2]
    assert Path("all/4/script.txt").read_text() == script.read_text()


def run_copy_of_channels(old, new, start):
    text = (ROOT / "prune_commands/channels.py").read_text()
    assert text.count(old) == 1
    Path("mine.py").write_text(text.replace(old, new))
    sample_folder("photos", per_class=8)
    flags = ("--init", start, "--dataset", "photos", "--workers", 0, "--calibration-images", 16, "--epochs", 1)
    run_here(Path("mine.py").resolve(), *flags, "--out", "run")
    state = torch.load("run/last.pt")["stepper"]["optimizer"]
    return yaml.safe_load(Path("run/config.yaml").read_text()), state


def test_a_copys_own_defaults_are_what_runs(sample_model):
    own = '    parser.set_defaults(optimizer="adamw", lr=0.001, feature_weight=0.0)\n    return parser\n'
    settings, state = run_copy_of_channels("    return parser\n", own, sample_model)
    assert (settings["optimizer"], settings["lr"], settings["feature-weight"]) == ("adamw", 0.001, 0)
    assert {(group["initial_lr"], group["decoupled_weight_decay"]) for group in state["param_groups"]} == {
        (0.001, True)
    }


def test_the_docs_adamw_line_trains_the_pruned_model_and_is_recorded(sample_model):
    line = "optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)"
    assert f"`{line}`" in (ROOT / "docs/extending.md").read_text()
    old = "optimizer = build_optimizer(model, args.fill(OptimizerSpec))"
    settings, state = run_copy_of_channels(old, line, sample_model)
    assert (
        (settings["optimizer"], settings["lr"]) == (result("run")["optimizer"], result("run")["lr"]) == ("adamw", 1e-4)
    )
    assert state["state"][0]["exp_avg"].shape == next(load_model("run").parameters()).shape
    assert state["state"][0]["exp_avg"].any()


def test_the_requirements_ask_for_an_onnx_runtime_that_knows_opset_20():
    assert "onnxruntime>=1.19" in (ROOT / "requirements.txt").read_text().split()
    in_process("profile_model.py", "lenet300", "--export", "onnx", "--seconds", 0.01, "--batches", 1)
    assert pytest.importorskip("onnx").load("run/model.onnx").opset_import[0].version == 20
