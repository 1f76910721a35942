"""Run folders lose nothing, and their files are what they claim to be."""

import io
import json
from pathlib import Path

import pytest
import torch
from helpers import table

from lib.runs import Run
from lib.utils import Progress, UserError, write_csv, write_json
from lib.utils.checkpoint_files import read_tensors, write_checkpoint


def test_a_run_is_overwritten_only_when_asked_and_the_users_files_stay():
    Run("test", "run", {}).finish({"top1": 1})
    Path("run/notes.txt").write_text("mine")
    with pytest.raises(UserError, match="already holds a run"):
        Run("test", "run", {})
    assert Path("run/result.json").exists()
    Run("test", "run", {}, overwrite=True).close()
    assert not Path("run/result.json").exists()
    assert Path("run/notes.txt").read_text() == "mine"


def test_a_resume_does_not_start_afresh_over_a_lone_model():
    Path("run").mkdir()
    Path("run/model.pt").write_text("precious")
    with pytest.raises(UserError, match=r"no last\.pt"):
        Run("test", "run", {}, resume=True)


def test_two_runs_never_share_a_folder():
    first, second = Run("test", None, {}), Run("test", None, {})
    assert first.folder.resolve() != second.folder.resolve() == Path("runs/test/last-started").resolve()
    with pytest.raises(UserError, match="another run is writing"):
        Run("test", first.folder, {}, overwrite=True)
    first.close()
    second.close()


def test_a_failed_write_leaves_the_previous_checkpoint_whole(monkeypatch):
    def disk_full(_content, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    write_checkpoint("last.pt", "training", {"step": 1})
    monkeypatch.setattr(torch, "save", disk_full)
    with pytest.raises(UserError, match="free some disk space"):
        write_checkpoint("last.pt", "training", {"step": 2})
    assert read_tensors("last.pt")["step"] == 1
    assert [path.name for path in Path().iterdir()] == ["last.pt"]


def test_json_is_strict_and_text_stays_text_in_tables():
    write_json("result.json", {"loss": [float("nan"), 1.5]})
    assert json.loads(Path("result.json").read_text()) == {"loss": [None, 1.5]}
    write_csv("table.csv", [{"name": "=1+1", "value": -1}, {"name": 'a,"b"\nc'}])
    assert table("table.csv") == [{"name": "'=1+1", "value": "-1"}, {"name": 'a,"b"\nc', "value": ""}]


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_is_a_bar_on_a_terminal_and_lines_elsewhere(monkeypatch, capsys, terminal):
    class Screen(io.StringIO):
        def isatty(self):
            return terminal

    monkeypatch.setattr("sys.stderr", screen := Screen())
    progress = Progress(10)
    progress.advance(5)
    progress.report("loss 1")
    progress.close()
    assert (" so far" in screen.getvalue()) == terminal
    assert ("step 5/10  loss 1  eta " in capsys.readouterr().out) != terminal


@pytest.mark.parametrize("settings", [{"init": "run"}, {"supernet": "run/model.pt"}, {"arch": "run/arch.json"}])
def test_a_run_never_deletes_its_own_input(settings):
    Path("run").mkdir()
    for name in ("model.pt", "arch.json"):
        Path("run", name).write_text("precious")
    with pytest.raises(UserError, match="would be lost"):
        Run("test", "run", settings, overwrite=True)
    assert {Path("run", name).read_text() for name in ("model.pt", "arch.json")} == {"precious"}


def test_a_finished_run_that_goes_on_no_longer_looks_finished():
    Run("test", "run", {}).finish({"top1": 1})
    run = Run("test", "run", {}, resume=True)
    assert Path("run/result.json").exists()
    run.save_state("training", {})
    run.close()
    assert not Path("run/result.json").exists()


def test_overwriting_spares_a_folder_that_is_no_runs_and_what_else_an_inner_folder_holds():
    Path("papers/model-2024").mkdir(parents=True)
    Path("papers/model-2024/result.json").write_text("mine")
    Path("papers/config.yaml").write_text("# test.py: my recipe\n")
    for how in ({}, {"overwrite": True}, {"resume": True}):
        with pytest.raises(UserError, match="is no run folder"):
            Run("test", "papers", {}, **how)

    run = Run("test", "run", {})
    for name in ("seed-0", "seed-1"):
        run.inner(name).finish({})
    run.close()
    Run("other", "run/model-1", {}).finish({})
    Path("run/my-pruned").mkdir()
    Path("run/my-pruned/result.json").write_text("mine")
    Path("run/seed-1/notes.txt").write_text("mine")
    with pytest.raises(UserError, match=r"holds a run of test\.py; choose another"):
        Run("other", "run", {})
    Run("test", "run", {}, overwrite=True).close()
    assert {path.as_posix() for path in Path().glob("*/*/[nr][oe]*")} == {
        "papers/model-2024/result.json",
        "run/seed-1/notes.txt",
        "run/my-pruned/result.json",
        "run/model-1/result.json",
    }
    assert not Path("run/seed-0").exists()
