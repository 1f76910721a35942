"""What a run hands over: report.html, as a browser shows it, and the file with its predict.py."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY, predicted_alone, prune, refused, result, run_here, sample_folder, table
from PIL import Image
from selenium import webdriver

from lib.checkpoint import load_model
from lib.data import MemorySplit
from lib.export import export_model
from lib.profiling import latency
from lib.runs import Run
from lib.shipping.cuts import Cuts
from lib.shipping.report import Point, Report, write_report
from lib.tasks.changes import Answers, changed_classes, changed_faces
from lib.utils import Progress, expect, operation, progress, report_progress

NAMES = ['<b>&"猫', "<img src=x onerror=alert(1)>", "{{ 7 * 7 }}", "قطة"]
QUIET = ("gpu", "quic", "background-networking", "component-update", "sync")


@pytest.fixture
def browser():
    chromium = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    if not (chromium and (driver := shutil.which("chromedriver"))):
        pytest.skip("needs Chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in ("headless", "no-first-run", *(f"disable-{own}" for own in QUIET), *["no-sandbox"] * is_root):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


@pytest.fixture(scope="module")
def pruned(tmp_path_factory):
    """A folder with `photos`, a `start` that has learnt them, and a `run` that has pruned that hard."""
    home = tmp_path_factory.mktemp("report")
    for split, first in (("train", 0), ("val", 40)):
        folders = sample_folder(home / "photos" / split, 40, (0, 2, 4, 6), first).iterdir()
        for folder, name in zip(sorted(folders), NAMES, strict=True):
            folder.rename(folder.with_name(name))
    data = ("--dataset", "photos", "--workers", 0)
    network = ("--model", "lenet300", "--image-size", 16, "--batch-size", 16, "--lr", 0.01, "--augment", "none")
    run_here("train_cifar.py", *data, *network, "--epochs", 4, "--out", "start", cwd=home)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(latency, "USUAL_RUNTIME", "onnx")
        flags = ("--init", "start", *data, "--max-macs", "4%", "--repair", "none", "--epochs", 0, "--out", "run")
        run_here("prune.py", "channels", *flags, cwd=home)
    return home


def answers(home, run):
    run_here("train_cifar.py", "--init", home / run, "--evaluate", home / "photos/val", "--workers", 0, "--out", run)
    return {
        row["path"]: (row["class"], row["true class"], row["probability"]) for row in table(f"{run}/predictions.csv")
    }


def test_the_page_has_the_results_figures_and_keeps_names_as_text(pruned, browser):
    def texts(selector):
        return [element.text for element in browser.find_elements("css selector", selector)]

    found, url = result(pruned / "run"), (pruned / "run/report.html").as_uri()
    browser.get("about:blank")
    browser.get_log("performance")
    browser.set_window_size(1280, 800)
    browser.get(url)
    assert texts("#file, #speedup, #cpu, #drop, #interval") == [
        "model.onnx",
        f"{found['speedup']:.2f}\N{MULTIPLICATION SIGN}",
        found["cpu"],
        f"{found['drop']:.2f}",
        f"{found['drop_low']:.2f} to {found['drop_high']:.2f}",
    ]
    assert "ONNX Runtime" in (header := texts("header")[0])
    assert f"In PyTorch: {found['pytorch_latency_ms']:.3g} ms" in header
    assert "--no-thumbnails" in header

    before, after = answers(pruned, "start"), answers(pruned, "run")
    broken = Counter(true for path, (said, true, _) in after.items() if before[path][0] == true != said)
    fixed = Counter(true for path, (said, true, _) in after.items() if before[path][0] != true == said)
    assert (found["broken_images"], found["fixed_images"]) == (broken.total(), fixed.total())
    assert found["drop"] == pytest.approx(100 * (broken.total() - fixed.total()) / len(after))
    cells = np.reshape(texts("#classes td"), (-1, 4))
    assert {name: int(first) - int(second) for name, _, first, second in cells} == broken - fixed != {}
    for caption in texts("figcaption"):
        _, label, said_before, said_after, name = caption.splitlines()
        path = str(pruned / "photos/val" / name)
        assert (label, said_before, said_after) == (
            f"label {after[path][1]}",
            f"before {before[path][0]}",
            f"after {after[path][0]}",
        )

    widths = browser.execute_script("return [...document.images].map(image => image.naturalWidth)")
    assert widths == [16] * min(48, found["changed_images"])
    assert browser.get_log("browser") == []
    events = (json.loads(entry["message"])["message"] for entry in browser.get_log("performance"))
    asked = {event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"}
    assert {own for own in asked if not own.startswith("data:")} == {url}

    phone = {"width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    assert browser.execute_script("return document.documentElement.scrollWidth") == 360


def test_the_pages_command_repeats_the_run_and_can_leave_the_pictures_out(pruned):
    page = (pruned / "run/report.html").read_text(encoding="utf-8")
    _, *words = shlex.split(page.partition('id="command">')[2].partition("<")[0])
    run_here(*words, "--no-thumbnails", "--out", "again", cwd=pruned)
    assert result(pruned / "again")["drop"] == result(pruned / "run")["drop"]
    again = (pruned / "again/report.html").read_text(encoding="utf-8")
    assert ("<img" in page, "<img" in again, "This page holds" in again) == (True, False, False)
    assert {path.name for path in (pruned / "run").glob("*.png")} == {"widths.png"}


def test_predict_py_gives_netcarves_own_answers(pruned):
    wanted, lines = answers(pruned, "run"), predicted_alone(pruned / "run", pruned / "photos/val")
    assert {path: name for path, name, _ in lines} == {path: row[0] for path, row in wanted.items()}
    assert max(abs(float(share) - float(wanted[path][2])) for path, _, share in lines) < 1e-4


def test_predict_py_takes_and_skips_the_pictures_that_netcarve_does(pruned):
    good = next((pruned / "photos/val").glob("*/*"))
    for name in ("odd/z.PNG", "odd/.ipynb_checkpoints/a.png", "elsewhere/linked.png", "odd/notes.pdf"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(good, name)
    Path("odd/link").symlink_to(Path("elsewhere").resolve())
    Image.fromarray(np.int32([[-500, 600]])).save("odd/signed.tif")
    Image.fromarray(np.float32([[np.nan, 1]])).save("odd/nan.tif")
    Path("odd/cut.png").write_bytes(good.read_bytes()[:60] + bytes(200))
    Path("empty").mkdir()
    done = subprocess.run([sys.executable, pruned / "run/predict.py", "odd", "empty"], capture_output=True, text=True)
    assert [line.split("\t")[0] for line in done.stdout.splitlines()] == ["odd/link/linked.png", "odd/z.PNG"]
    unread = [f"cannot read odd/{name}" for name in ("cut.png", "nan.tif", "signed.tif")]
    assert [line.split(":")[0] for line in done.stderr.splitlines()] == [*unread, "there is no picture in empty"]
    assert done.returncode == 1


def test_an_export_that_has_moved_is_not_scored_on_its_training_pictures(pruned, monkeypatch):
    shutil.copy(pruned / "run/model.onnx", "moved.onnx")
    scoring = ("train_cifar.py", "--workers", 0, "--evaluate")
    assert "may have learnt from all" in refused(*scoring, pruned / "photos/train", "--init", "moved.onnx")

    monkeypatch.setattr("lib.export.graphs.LONGEST_SPLIT", 10)
    export_model(load_model(pruned / "run"), ["onnx"], Path(), [torch.rand(3, 3, 16, 16)])
    assert "put its model.pt beside it" in refused(*scoring, pruned / "photos/val", "--init", "model.onnx")
    shutil.copy(pruned / "run/model.pt", "model.pt")
    assert "may have learnt from all" in refused(*scoring, pruned / "photos/train", "--init", "model.onnx")


def test_a_comparison_starts_from_the_largest_model_and_its_command_outlasts_latest(pruned):
    Path("latest").symlink_to(shutil.copytree(pruned / "run", "small", symlinks=True))
    run_here(
        "profile_model.py", "latest", pruned / "start", "--names", "small", "big", "--seconds", 0.1, "--out", "out"
    )
    found = result("out")
    small, big = (row["latency_ms"] for row in found["models"])
    assert (found["fastest"]["model"], found["fastest"]["speedup"]) == ("small", pytest.approx(big / small))
    assert "profile_model.py small " in Path("out/report.html").read_text(encoding="utf-8")


def test_a_network_that_cannot_be_exported_is_still_pruned(monkeypatch):
    monkeypatch.setattr(latency, "USUAL_RUNTIME", "onnx")
    Path("own.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Linear):\n    def __init__(self):\n        super().__init__(256, 10)\n"
        "    def forward(self, x):\n        return super().forward(x.flatten(1) if x.sum() > 0 else -x.flatten(1))\n"
    )
    found = prune("gradual", "--model", "own.py:Net", *TINY, "--epochs", 1, "--pretrain-epochs", 0, "--sparsity", 0.5)
    assert (found["file"], found["runtime"], "drop" in found) == ("model.pt", "pytorch", False)
    assert "shipped in PyTorch" in found["warnings"][0]
    assert "No loss was measured" in Path("run/report.html").read_text(encoding="utf-8")


def test_a_thousand_classes_and_50000_pictures_fit_into_5_megabytes():
    """Every answer changes, and noise is what JPEG packs worst."""
    noise = torch.randint(256, (1, 160, 160, 3), dtype=torch.uint8).expand(50_000, -1, -1, -1)
    labels, classes = torch.arange(50_000) % 1000, [f"{number} " * 20 for number in range(1000)]
    before, after = (
        Answers(torch.eye(1000, dtype=torch.uint8)[(labels + shift) % 1000], labels, classes, range(50_000))
        for shift in (0, 1)
    )
    changes = changed_classes(before, after, MemorySplit(noise, labels, 160), thumbnails=True)
    found = {"file": "model.pt", "runtime": "pytorch", "speedup": 2, "latency_ms": 1, "cpu": "any", "threads": 1}
    points, run = [Point("a", "PyTorch", 1, None), Point("b", "PyTorch", 2, None)], Run("test", "run", {})
    write_report(Report("net", found, None, "batch 1", points, Cuts([], []), changes), run)
    run.close()
    assert changes.counts["broken_images"] == 50_000
    assert 500_000 < Path("run/report.html").stat().st_size < 5_000_000


def test_a_detectors_pictures_show_the_lost_face_in_red(discs):
    kept, lost, doubtful = [5, 5, 20, 20, 0.9], [40, 30, 20, 20, 0.9], [40, 30, 20, 20, 0.2]
    before, after = (
        {"a": np.array([kept, lost]), "b": np.array([kept])},
        {"a": np.array([kept, doubtful]), "b": np.array([kept])},
    )
    changes = changed_faces(before, after, dict.fromkeys("ab", discs / "images/an event/0.PNG"), thumbnails=True)
    assert changes.counts == {"changed_images": 1, "lost_faces": 1, "new_faces": 0}
    ((*_, (first, second)),) = changes.pictures
    scale = first.width / 80
    on_kept, on_lost = ((round(scale * x), round(scale * y) - 1) for x, y in ((15, 5), (50, 30)))
    assert first.getpixel(on_kept) == second.getpixel(on_kept) == (0, 255, 0)
    assert first.getpixel(on_lost) == (255, 0, 0) != second.getpixel(on_lost)


def test_the_time_left_spans_all_stages_and_all_runs_of_a_sweep(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    sweep = Progress(2, unit="run")
    expect({"score": 10, "file": 4})
    for kind, seconds in (("score", 2), ("file", 30)):
        with operation(kind, 1):
            now[0] += seconds
    report_progress("here")
    sweep.close()
    this_run = 9 * 2 + 3 * 30
    minutes, seconds = divmod(this_run + (32 + this_run), 60)
    assert capsys.readouterr().out == f"here  eta {minutes:02}:{seconds:02}\n"
