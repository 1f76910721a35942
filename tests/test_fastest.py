"""The search for the fastest file within a bound on the drop."""

import importlib
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import (
    ROOT,
    block_with,
    predicted_alone,
    refused,
    result,
    run_here,
    run_script,
    sample_data,
    sample_folder,
    table,
)

from lib.checkpoint import load_model
from lib.data import open_picture
from lib.export import Exporter
from lib.fastest import ship_fastest
from lib.fastest.timing import SpeedupTimer
from lib.models import sureness
from lib.profiling import Stopwatch, TimingSpec, cost_of
from lib.tasks import Drop

FEW = ("--limit-train", 256, "--limit-eval", 320)
IN_PYTORCH = ("--latency-runtime", "pytorch")
NETWORK = """
from torch import nn

def net(num_classes, in_channels, width=24):
    def unit(inputs, stride):
        return nn.Conv2d(inputs, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU()

    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, num_classes)
    return nn.Sequential(*unit(in_channels, 2), *unit(width, 2), *unit(width, 2), *head)
"""


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """The flags of a trained network of a user's own, which has not seen a fifth of the sample."""
    home = tmp_path_factory.mktemp("fastest")
    (home / "own.py").write_text(NETWORK)
    model = ("--model", f"{home}/own.py:net")
    run_here(
        "train_cifar.py", *model, "--epochs", 4, "--shift", 0, "--val-fraction", 0.2, "--out", home / "start", cwd=home
    )
    return (*model, "--init", home / "start")


@pytest.fixture
def clock(monkeypatch):
    """A model takes as long as its MACs say."""
    monkeypatch.setattr(
        "lib.profiling.latency.latencies_ms", lambda models, *_, **__: [0.01 + cost_of(m).macs / 1e6 for m in models]
    )


def test_a_change_of_load_between_two_timings_does_not_put_the_slower_file_first(lenet_run, monkeypatch):
    start, faster, slower = (load_model(lenet_run) for _ in range(3))
    busy, quiet = {start: 9.0, faster: 6.0, slower: 6.6}, {start: 9.0, faster: 4.5, slower: 4.95}
    loads = iter([busy, quiet])
    monkeypatch.setattr("lib.profiling.latency.latencies_ms", lambda models, *_: [*map(next(loads).get, models)])
    timer = SpeedupTimer(Stopwatch(start, TimingSpec(latency_runtime="pytorch")))
    first_speedup = timer.speedup(faster, faster)
    timer.keep_if_fastest(faster, faster, first_speedup)
    assert (first_speedup, timer.speedup(slower, slower)) == pytest.approx((1.5, 1.5 / 1.1))


def own_model(path):
    scope = {}
    exec(NETWORK, scope)
    return load_model(path, scope["net"](10, 1))


def hits(run, model):
    """Whether each test picture of a run on the sample is right, in the model's own view."""
    test = sample_data(limit_eval=320).test.viewed(model.card.view)
    images, labels = next(test.batches(320))
    return (run(images).argmax(1) == labels).double()


def test_the_shipped_file_is_the_fastest_within_the_bound_and_loses_what_is_reported(start, monkeypatch):
    def milliseconds(models, batches, *_, **__):
        """The exports' times follow their pixels and their size, and int8 is twice as fast."""
        return [batch.numel() * getattr(model, "share", 1) for model, batch in zip(models, batches, strict=True)]

    convert = Exporter.convert

    def noting(exporter, kind, *more):
        converted = convert(exporter, kind, *more)
        converted.model.share = 0.5 if kind == "int8" else 1
        return converted

    monkeypatch.setattr("lib.export.Exporter.convert", noting)
    monkeypatch.setattr("lib.profiling.latency.latencies_ms", milliseconds)
    flags = ("--max-drop", 15, "--remove", "resolution")
    run_here("search_ga.py", *start, *FEW, *flags, "--out", "run")
    found, model = result("run"), own_model("run")
    assert (found["file"], model.card.image_size) == ("model.int8.onnx", found["image_size"])
    assert found["speedup"] == pytest.approx(2 * (28 / found["image_size"]) ** 2)
    assert found["image_size"] < 28
    assert found["speedup"] == max(float(row["speedup"]) for row in table("run/files.csv") if row["within"] == "1")
    assert [row["lever"] for row in table("run/baselines.csv")] == ["none", "int8", "resolution"]
    page = Path("run/report.html").read_text(encoding="utf-8")
    assert ("<bdi>int8</bdi>" in page, "<bdi>resolution</bdi>" in page) == (True, False)  # the winner has one row

    session, original = onnxruntime.InferenceSession(f"run/{found['file']}"), own_model("run/start.pt")
    file = hits(lambda images: torch.from_numpy(session.run(None, {"images": images.contiguous().numpy()})[0]), model)
    losses = 100 * (hits(original, original) - file)
    assert found["drop"] == pytest.approx(losses.mean().item())
    assert found["drop_high"] - found["drop_low"] == pytest.approx(2 * 1.96 * losses.std().item() / 320**0.5, rel=0.15)
    assert found["top1"] == pytest.approx(100 * hits(model, model).mean().item())

    # The file itself is scored and predicts, as the runtime alone does.
    paths = sorted(sample_folder("photos", per_class=3).glob("*/*"))
    views = torch.stack([model.card.view.of_picture(open_picture(path))[..., :1] for path in paths])
    logits = session.run(None, {"images": (views.permute(0, 3, 1, 2) / 255).contiguous().numpy()})[0]
    wanted = {str(path.absolute()): model.card.classes[n] for path, n in zip(paths, logits.argmax(1), strict=True)}
    for mode in ("predict", "evaluate"):
        run_here("train_cifar.py", "--init", f"run/{found['file']}", f"--{mode}", "photos", "--out", mode)
        assert {row["path"]: row["class"] for row in table(f"{mode}/predictions.csv")} == wanted
    rows = table("evaluate/predictions.csv")
    assert result("evaluate")["top1"] == pytest.approx(
        100 * np.mean([row["class"] == row["true class"] for row in rows])
    )
    assert "its model.pt" in refused("train_cifar.py", "--init", f"run/{found['file']}")


def test_a_front_marks_its_winner_and_the_test_set_steers_nothing(start, clock, monkeypatch):
    run_here("search_ga.py", *start, *FEW, *IN_PYTORCH, "--max-drop", 8, "--front", 3, "--out", "run")
    found, front = result("run"), table("run/front.csv")
    assert found["speedup"] >= max(float(row["speedup"] or 0) for row in table("run/baselines.csv")) > 1.1
    assert found["val_drop"] < found["val_drop_high"] <= 8
    assert [float(row["speedup"]) for row in front if row["winner"] == "1"] == [found["speedup"]]
    assert len(front) == 3
    for row in front:
        model = own_model(Path("run", row["file"]))
        assert found["start_top1"] - 100 * hits(model, model).mean().item() == pytest.approx(float(row["drop"]))

    # A search that was stopped as it shipped measures no file again, and chooses without the test set.
    def fail(*_, **__):
        raise AssertionError("finished work was done again")

    Path("run/result.json").unlink()
    monkeypatch.setattr("lib.fastest.measuring.FileMeasurer.measure", fail)
    others = [Path("run", row["file"]) for row in front if row["winner"] == "0"]
    written = [path.stat().st_mtime_ns for path in others]
    monkeypatch.setattr("lib.tasks.ClassifierTask.test_drop", lambda *_: (90.0, 40.0, Drop(50.0, 1.0)))
    for _ in range(2):  # a miss stays one when its run is resumed
        assert "loses more than the bound" in refused("search_ga.py", *start[:2], "--resume", "--out", "run")
    assert (result("run")["arch"], result("run")["verdict"]) == (found["arch"], "missed")
    assert [path.stat().st_mtime_ns for path in others] == written
    assert "Do not ship" in Path("run/report.html").read_text(encoding="utf-8")


def test_a_miss_under_overwrite_names_its_own_files_and_not_the_earlier_runs(start, clock, monkeypatch):
    flags = ("search_ga.py", *start, *FEW, *IN_PYTORCH, "--max-drop", 20, "--remove", "resolution", "--out", "run")
    run_here(*flags)
    earlier_result = result("run")
    monkeypatch.setattr("lib.tasks.ClassifierTask.test_drop", lambda *_: (90.0, 40.0, Drop(50.0, 1.0)))
    assert "loses more than the bound" in refused(*flags, "--overwrite")
    (replacement,) = (path.parent for path in Path("run").glob("*/report.html"))
    printed = (replacement / "log.txt").read_text(encoding="utf-8")
    named = re.findall(r"(?:do not ship|report:) (\S+?):?(?:\s|$)", printed)
    assert [Path(path).parent.resolve() for path in named] == 2 * [replacement.resolve()]
    assert result("run") == earlier_result


def test_if_nothing_is_within_the_bound_the_start_is_the_answer(start, clock):
    run_here("search_ga.py", *start, *FEW, *IN_PYTORCH, "--max-drop", 0, "--out", "run")
    found = result("run")
    assert (found["speedup"], found["drop"], found["drop_high"], found["macs"]) == (1, 0, 0, found["start_macs"])
    assert found["verdict"] == "held"
    credited = {row["lever"]: row["speedup"] for row in table("run/baselines.csv")}
    assert credited == {"none": "1.0", "resolution": "", "tail": "", "channels": ""}
    assert "see files.csv" in refused("search_ga.py", *start, *FEW, *IN_PYTORCH, "--max-drop", 0, "--max-macs", "50%")


def test_when_the_minutes_are_used_up_the_best_file_so_far_is_the_answer_and_a_resume_goes_on(start, clock):
    run_here("search_ga.py", *start, *FEW, *IN_PYTORCH, "--max-drop", 30, "--max-minutes", 1e-6, "--out", "run")
    assert (result("run")["speedup"], result("run")["out_of_time"]) == (1, True)
    run_here("search_ga.py", *start[:2], "--resume", "--max-minutes", 99, "--out", "run")
    assert result("run")["speedup"] > 1.5
    assert "out_of_time" not in result("run")


def test_a_distillation_that_would_not_end_within_the_minutes_is_not_begun(start, clock):
    flags = ("search_ga.py", *start, *FEW, *IN_PYTORCH, "--max-drop", 0.5, "--remove", "resolution")
    run_here(*flags, "--epochs", 10**6, "--max-minutes", 5, "--out", "run")
    assert result("run")["out_of_time"]
    assert {row["lever"] for row in table("run/files.csv")} == {"none", "resolution"}


def test_the_tail_is_not_cut_where_only_the_starts_training_pictures_could_judge_it(clock):
    photos = ("--dataset", sample_folder("photos", per_class=12), "--image-size", 28)
    run_here("train_cifar.py", "--model", "resnet20", *photos, "--epochs", 1, "--val-fraction", 0, "--out", "all seen")
    flags = ("--init", "all seen", "--no-check-start", "--backbones", "none", "--remove", "tail", "--max-drop", 50)
    done = run_here("search_ga.py", *flags, *photos, *IN_PYTORCH)
    assert "tail: skipped, since the start may have learnt" in done.stdout
    assert [row["lever"] for row in table("runs/search_ga/latest/files.csv")] == ["none"]


def test_distillation_and_genetic_rounds_run_only_when_asked_for(start, clock, monkeypatch):
    def ship_after_remaking_the_distilled(search, front):
        """A front or a cascade asks for the models of files that are not the best."""
        for file in search.files:
            if file.lever == "distillation":
                assert file.proposal.make() is file.proposal.make()
        return ship_fastest(search, front)

    monkeypatch.setattr("lib.fastest.ship_fastest", ship_after_remaking_the_distilled)
    flags = ("search_ga.py", *start, *FEW, *IN_PYTORCH, "--max-drop", 6, "--remove", "channels", "--width-multiple", 2)
    done = run_here(*flags, "--out", "plain")
    assert "genetic: skipped; --evaluations turns it on" in done.stdout
    run_here(*flags, "--evaluations", 6, "--latency-samples", 4, "--epochs", 1, "--out", "all")
    levers = [{row["lever"] for row in table(f"{run}/files.csv")} for run in ("plain", "all")]
    assert levers == [{"none", "channels"}, {"none", "channels", "genetic", "distillation"}]
    assert result("all")["speedup"] >= result("plain")["speedup"]


def test_with_no_labels_the_winner_is_distilled_from_the_starts_answers(start, clock):
    Path("flat").mkdir()
    for picture in sample_folder("photos", per_class=40).glob("*/*"):
        picture.rename(Path("flat", picture.name))
    flags = ("search_ga.py", *start, "--dataset", "flat", *IN_PYTORCH, "--evaluations", 1)
    flags += ("--remove", "channels", "--width-multiple", 1, "--max-macs", "12%")
    run_here(*flags, "--out", "plain")
    training = ("--epochs", 20, "--optimizer", "adam", "--lr", 0.003, "--freeze-batchnorm", "--augment", "none")
    run_here(*flags, *training, "--out", "distilled")
    plain, distilled = result("plain"), result("distilled")
    assert (plain["top1"], plain["arch"]) == (None, distilled["arch"])
    assert distilled["val_divergence"] < plain["val_divergence"]
    assert 0 < plain["drop"] <= 100 - plain["agreement"]


@pytest.fixture
def lenet_is_fast(monkeypatch):
    def milliseconds(models, *_, **__):
        return [cost_of(model).macs / (1e8 if model.card.name == "lenet5" else 1e5) for model in models]

    monkeypatch.setattr("lib.profiling.latency.latencies_ms", milliseconds)


def renamed(folder):
    for path in folder.iterdir():
        path.rename(path.with_name(f"my {path.name}"))


def test_a_new_head_learns_from_all_pictures_and_a_faster_student_wins(start, lenet_run, lenet_is_fast):
    """The start has a head for ten classes, and the folder has other names."""
    renamed(sample_folder("photos", per_class=40, classes=(1, 7, 8)))
    shutil.copytree(lenet_run, "rival")
    flags = ("--dataset", "photos", *IN_PYTORCH, "--max-drop", 30, "--workers", 0)
    done = run_here("search_ga.py", *start, *flags, "--backbones", "rival", "--out", "run")
    found, winner = result("run"), load_model("run")
    assert (found["network"], winner.card.name) == (str(Path("rival").absolute()), "lenet5")
    assert found["val_images"] + found["test_images"] == 120
    assert "channels: skipped, since it cannot beat" in done.stdout
    assert f"It is <bdi>lenet5 at {found['image_size']} pixels" in Path("run/report.html").read_text(encoding="utf-8")
    assert winner.card.classes == sorted(folder.name for folder in Path("photos").iterdir())
    pictures = {path: winner.card.view.of_picture(open_picture(path)) for path in Path("photos").glob("*/*")}
    answers = winner(torch.stack([*pictures.values()]).permute(0, 3, 1, 2)).argmax(1)
    right = [winner.card.classes[n] == path.parent.name for n, path in zip(answers, pictures, strict=True)]
    assert np.mean(right) > 0.7
    # No later run takes the validation pictures for unseen, since the head has learnt from them.
    again = run_here("train_cifar.py", "--init", "run", "--dataset", "photos", "--val-fraction", 0.33, "--epochs", 0)
    assert "has learnt from the validation pictures" in again.stdout


def test_heads_that_memorise_random_labels_are_judged_at_chance(start, clock):
    """Each picture judges only heads that have not learnt from it."""
    for number, path in enumerate(sorted(sample_folder("all", per_class=5).glob("*/*"))):
        Path("photos", f"random {number % 2}").mkdir(parents=True, exist_ok=True)
        path.rename(Path("photos", f"random {number % 2}", path.name))
    flags = ("--dataset", "photos", *IN_PYTORCH, "--max-drop", 0, "--remove", "resolution", "--workers", 0)
    run_here("search_ga.py", *start, *flags, "--out", "run")
    assert result("run")["val_top1"] < 72


def test_a_start_that_has_learnt_from_train_is_judged_on_half_of_the_test(lenet_run, lenet_is_fast):
    for split, first in (("train", 0), ("test", 30)):
        sample_folder(f"photos/{split}", per_class=30, classes=(1, 7, 8), first=first)
        renamed(Path("photos", split))
    flags = ("--dataset", "photos", "--workers", 0, "--image-size", 16)
    run_here("train_cifar.py", *flags, "--model", "lenet300", "--epochs", 8, "--val-fraction", 0, "--out", "tuned")
    search = ("search_ga.py", "--init", "tuned", *flags, *IN_PYTORCH, "--max-drop", 40, "--backbones", lenet_run)
    done = run_here(*search, "--out", "run")
    assert "45 of those choose the file, and only the other 45 test it" in done.stdout
    assert (result("run")["test_images"], result("run")["lever"]) == (45, "students")

    for split in ("train", "test"):  # the start still answers with this class, which no picture could teach a student
        shutil.rmtree(f"photos/{split}/my Bag")
    done = run_here(*search, "--out", "fewer")
    assert "does not compete, since no training picture could teach it my Bag" in done.stdout
    assert (result("fewer")["test_images"], result("fewer")["network"]) == (60, "start")


def test_with_no_network_the_search_goes_on_without_the_small_backbones(start, clock, monkeypatch):
    students = importlib.import_module("lib.fastest.students")
    monkeypatch.setattr(students, "SMALL_BACKBONES", ("hf:nobody/nothing",))
    monkeypatch.setattr(students, "FEWEST_MACS", 0)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    flags = ("search_ga.py", *start, *FEW, *IN_PYTORCH, "--max-drop", 0, "--remove", "resolution")
    assert "going on without the student hf:nobody/nothing" in run_here(*flags).stdout
    assert re.search(r"backbones:\s+- none", Path("runs/search_ga/latest/config.yaml").read_text())  # for a resume
    assert "check the name and the network" in refused(*flags, "--backbones", "hf:nobody/nothing")
    assert "going on without" not in run_here(*flags, "--backbones", "none").stdout


@pytest.mark.parametrize("runtime", ["int8", "openvino"])
def test_a_cascade_is_one_file_that_takes_batches_and_holds_the_bound(start, runtime, monkeypatch):
    pytest.importorskip("openvino" if runtime == "openvino" else "onnxruntime")

    def milliseconds(models, batches, *_, **__):
        """A file's time follows the pixels that its network sees."""
        shapes = [
            getattr(model, "inner", None) or batch.shape[2:] for model, batch in zip(models, batches, strict=True)
        ]
        return [shape[0] ** 4 for shape in shapes]

    convert = Exporter.convert

    def noting(exporter, *arguments):
        converted = convert(exporter, *arguments)
        converted.model.inner = exporter.model.inner_shape
        return converted

    monkeypatch.setattr("lib.export.Exporter.convert", noting)
    monkeypatch.setattr("lib.profiling.latency.latencies_ms", milliseconds)
    flags = ("search_ga.py", *start, *FEW, "--max-drop", 5, "--remove", "resolution", "--latency-runtime", runtime)
    run_here(*flags, "--cascade", "--out", "run")
    found, model = result("run"), own_model("run")
    assert (found["lever"], found["val_drop_high"] <= 5) == ("cascade", True)
    assert found["worst_latency_ms"] > 0
    images, labels = next(sample_data(limit_eval=320).test.viewed(model.card.view).batches(320))
    with torch.no_grad():
        first, second = model.net.first(images), model.net.second(images)
        is_unsure = sureness(first) < model.net.threshold
        torch.testing.assert_close(model(images), torch.where(is_unsure[:, None], second, first), atol=1e-4, rtol=0)
    assert 0 < found["deferred"] == pytest.approx(is_unsure.float().mean().item(), abs=0.05)
    assert found["deferred"] < 0.9
    assert "cannot be trained or cut" in refused("train_cifar.py", *start[:2], "--init", "run")
    if runtime == "int8":
        session = onnxruntime.InferenceSession(f"run/{found['file']}")
        batch, singly = (
            np.concatenate([session.run(None, {"images": part.contiguous().numpy()})[0] for part in images.split(size)])
            for size in (320, 1)
        )
        assert batch == pytest.approx(singly, abs=1e-4)
        assert found["file_top1"] == pytest.approx(100 * (batch.argmax(1) == labels.numpy()).mean())
    assert len(predicted_alone("run", sample_folder("photos", per_class=1))) == 10


def test_without_the_flag_the_result_says_what_a_cascade_would_gain(start, clock):
    flags = ("search_ga.py", *start, *FEW, "--max-drop", 5, "--remove", "resolution")
    done = run_here(*flags, *IN_PYTORCH, "--out", "run")
    assert result("run")["cascade_speedup"] > result("run")["speedup"]
    assert "With --cascade, two networks in one file would be about" in done.stdout
    assert "needs a branch" in refused(*flags, "--cascade", "--latency-runtime", "pt2")


def test_the_docs_lever_is_added_to_a_copy_of_the_script(start, clock):
    example, script = block_with("docs/extending.md", "LEVERS"), (ROOT / "search_commands/fastest.py").read_text()
    assert len(example.splitlines()) < 25
    Path("mine.py").write_text(script.replace("\ndef flags", f"{example}\n\ndef flags"))
    run_here(Path("mine.py").absolute(), *start, *FEW, *IN_PYTORCH, "--max-drop", 60, "--remove", "channels")
    (row,) = (row for row in table("runs/mine/latest/files.csv") if row["lever"] == "half_width")
    assert int(row["macs"]) < 0.4 * result("runs/mine/latest")["start_macs"]


def test_a_search_that_release_0_3_left_unfinished_keeps_its_settings_and_ends():
    zipfile.ZipFile(ROOT / "tests/stored/unfinished-searches.zip").extractall()
    done = run_here("search_ga.py", "--resume", "--out", "bounded")
    assert (result("bounded")["max_drop"], result("bounded")["verdict"] != "missed") == (20, True)
    assert re.search(r"backbones:\s+- none", Path("bounded/config.yaml").read_text())
    assert "resuming with" in done.stdout


def test_two_processes_search_a_supernet_of_shared_weights(supernet_run):
    flags = ("--supernet", supernet_run, "--max-drop", 20, "--evaluations", 3, "--calibration-images", 64)
    run_script("search_ga.py", *flags, *IN_PYTORCH, "--latency-samples", 3, "--out", "run", processes=2)
    assert result("run")["val_drop"] <= 20
    assert result("run")["macs"] == cost_of(load_model("run")).macs
    assert len(table("run/candidates.csv")) >= 2
