"""Nothing replaces a finished model with a lesser one, or files that it did not write."""

import copy
import errno
from pathlib import Path

import pytest
import torch
from helpers import SMALL_CLASSIFIER, refused, result, run_here
from torch import nn

from lib import api
from lib.runs import Run, read_results
from lib.utils import UserError

IN_PYTORCH = ("--latency-runtime", "pytorch")


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def test_a_run_that_is_cut_short_replaces_no_finished_one_and_is_not_the_latest():
    run_here("train_cifar.py", *SMALL_CLASSIFIER, "--out", "keep")
    trained = Path("keep/model.pt").read_bytes()
    trial = ("train_cifar.py", *SMALL_CLASSIFIER, "--epochs", 2, "--max-steps", 1)
    assert "has cut this run short" in refused(*trial, "--out", "keep", "--overwrite")
    assert Path("keep/model.pt").read_bytes() == trained

    for flags in ((), ("--overwrite",)):  # one trial may replace another
        run_here(*trial, "--out", "trial", *flags)
    run_here(*trial, "--repeats", 2, "--out", "seeds")
    assert result("trial")["cut_short"]
    assert Path("runs/train_cifar/latest").resolve() == Path("keep").resolve()

    run_here("train_cifar.py", "--resume", "--out", "keep", "--max-steps", 999)
    assert "cut_short" not in result("keep")
    assert Path("keep/model.pt").read_bytes() != trained


def test_after_a_failed_write_a_resume_goes_on_with_the_new_search(lenet_run, monkeypatch):
    search = ("search_ga.py", "--init", lenet_run, "--limit-train", 128, "--limit-eval", 64, *IN_PYTORCH)
    search += ("--remove", "channels", "--out", "run")
    run_here(*search, "--max-drop", 40)

    def full_disk(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", full_disk)
        assert "then --resume" in refused(*search, "--max-drop", 50, "--overwrite")
    run_here("search_ga.py", "--resume", "--out", "run")
    assert result("run")["max_drop"] == 50


def test_a_stage_of_any_name_is_no_row_of_a_table():
    run = Run("test", "run", {})
    run.inner("any name").finish({"top1": 1.0})
    run.member("winner").finish({"top1": 2.0})
    run.finish({"top1": 3.0})
    assert sorted(read_results("run")["top1"]) == [2, 3]


@pytest.fixture
def networks():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
    other = copy.deepcopy(net)
    other[2].bias.data += 1
    return net, other, [torch.randn(64, 8)]


def test_an_export_refuses_another_models_files_and_adds_to_its_own(networks):
    net, other, batches = networks
    api.save(net, "out/model.pt")
    api.export(net, batches, "out", "pt2")
    api.export(net, batches, "out", ["onnx"])
    Path("out/notes.txt").write_text("mine")
    before = contents("out")
    with pytest.raises(UserError, match=r"model\.pt, model\.onnx, model\.pt2; .* overwrite=True"):
        api.export(other, batches, "out")
    broken = copy.deepcopy(other)
    broken[2].bias.data[0] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        api.export(broken, batches, "out", overwrite=True)
    assert contents("out") == before

    api.export(other, batches, "out", overwrite=True)
    assert {path.name for path in Path("out").iterdir()} == {"model.onnx", "predict.py", "exports.json", "notes.txt"}
    Path("out/model.onnx").write_text("from elsewhere")
    with pytest.raises(UserError, match="overwrite=True"):
        api.export(other, batches, "out")


def test_a_search_refuses_a_folder_with_a_model_unless_told_to_overwrite(networks):
    net, other, batches = networks
    api.export(other, batches, "out", "pt2")
    for _ in range(2):  # over an export, and then over a search
        before = contents("out")
        with pytest.raises(UserError, match="overwrite=True"):
            api.fastest(net, batches, "out", runtime="pytorch")
        assert contents("out") == before
        api.fastest(net, batches, "out", runtime="pytorch", overwrite=True)
        assert not Path("out/model.pt2").exists()
    with pytest.raises(UserError, match="overwrite=True"):
        api.export(other, batches, "out", "pt2")
    api.export(other, batches, "out", "pt2", overwrite=True)
    assert not {"model.pt", "report.html", "result.json"} & contents("out").keys()


def test_a_search_that_misses_its_bound_keeps_its_own_files_and_those_that_it_would_replace(networks, monkeypatch):
    net, other, batches = networks
    api.save(other, "out/model.pt")
    earlier = Path("out/model.pt").read_bytes()
    monkeypatch.setattr("lib.shipping.searches.verdict_of", lambda result: "missed")
    with pytest.raises(UserError, match="loses more than the bound"):
        api.fastest(net, batches, "out", runtime="pytorch", overwrite=True)
    assert result("out")["verdict"] == "missed"
    assert Path("out/model.pt").read_bytes() != earlier
    assert [path.read_bytes() for path in Path("out").glob("replaced-*/*model.pt")] == [earlier]
