"""The search for the fastest file within a bound on the drop."""

import math
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import refused, result, run_here, run_script, sample_data, sample_folder, table

from lib.checkpoint import load_model
from lib.data import open_picture
from lib.export import Exporter
from lib.nas import Screening, Workshop
from lib.nas.drop_curve import DropCurve
from lib.profiling import cost_of
from lib.tasks import Comparison, Drop

FEW = ("--limit-train", 256, "--limit-eval", 320, "--evaluations", 6, "--latency-samples", 4)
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


def own_model(path):
    scope = {}
    exec(NETWORK, scope)
    return load_model(path, scope["net"](10, 1))


def hits(run, model):
    """Whether each test picture of a run on the sample is right, in the model's own view."""
    test = sample_data(limit_eval=320).test.viewed(model.card.view)
    images, labels = next(test.batches(320))
    return (run(images).argmax(1) == labels).double()


def test_the_curve_holds_the_bound_where_each_measured_drop_is_mostly_noise():
    """The truth is known. The models share half of their noise, and the original's answers overstate the drop."""
    rng, reached = np.random.default_rng(0), []
    for _ in range(300):
        luck, bias = rng.normal(), rng.uniform(0.9, 2.0)

        def seen(divergence, luck=luck, bias=bias):
            truth, error = 30 * divergence**1.3, 2 * divergence**0.25
            measured = Drop(truth + error * (luck + rng.normal()) / math.sqrt(2), error)
            return Comparison(divergence, measured=measured, expected=Drop(bias * truth, error / 2))

        reached.append(30 * DropCurve([*map(seen, (0.05, 0.1, 0.12, 0.2, 0.3))], 2.0).most_divergence ** 1.3)
    assert 1.5 < np.mean(reached) < 2
    assert np.quantile(reached, 0.95) < 3


def test_pictures_on_which_nothing_changed_do_not_allow_everything():
    unchanged = Drop.of(torch.zeros(80), whole_loss=100)
    curve = DropCurve([Comparison(0.1, measured=unchanged, expected=unchanged)], 1.0)
    assert curve.most_divergence < 0.3
    assert not curve.allows(Comparison(0.01, measured=Drop(9.0, 2.0)))


def test_a_model_whose_answers_change_more_than_is_usual_counts_as_further_off():
    usual = [Comparison(divergence, expected=Drop(20 * divergence**1.3, 0.01)) for divergence in (0.05, 0.1, 0.2)]
    curve = DropCurve(usual, 1.5)
    assert curve.allows(usual[1])
    assert not curve.allows(Comparison(0.1, expected=Drop(2.0, 1.0)))


def test_the_shipped_file_is_the_fastest_within_the_bound_and_loses_what_is_reported(start, monkeypatch):
    def milliseconds(models, batches, *_, **__):
        """The exports' times follow their pixels and their size, and int8 is twice as fast."""
        return [batch.numel() * sizes.get(id(model), 1) for model, batch in zip(models, batches, strict=True)]

    sizes, convert = {}, Exporter.convert

    def noting(exporter, kind, *more):
        converted = convert(exporter, kind, *more)
        sizes[id(converted.model)] = 0.5 if kind == "int8" else 1
        return converted

    monkeypatch.setattr("lib.export.Exporter.convert", noting)
    monkeypatch.setattr("lib.profiling.latency.latencies_ms", milliseconds)
    flags = ("--max-drop", 12, "--remove", "resolution", "--evaluations", 1, "--latency-samples", 1)
    run_here("search_ga.py", *start, *FEW, *flags, "--out", "run")
    found, model = result("run"), own_model("run")
    assert (found["file"], model.card.image_size) == ("model.int8.onnx", found["image_size"])
    assert found["speedup"] == pytest.approx(2 * (28 / found["image_size"]) ** 2)
    assert found["image_size"] < 28
    assert found["speedup"] == max(float(row["speedup"]) for row in table("run/files.csv") if row["within"] == "1")
    assert [row["lever"] for row in table("run/baselines.csv")] == ["none", "int8", "resolution"]
    assert all(
        f"{lever} alone" in Path("run/report.html").read_text(encoding="utf-8") for lever in ("int8", "resolution")
    )

    session, original = onnxruntime.InferenceSession(f"run/{found['file']}"), own_model("run/start.pt")
    file = hits(lambda images: torch.from_numpy(session.run(None, {"images": images.contiguous().numpy()})[0]), model)
    losses = 100 * (hits(original, original) - file)
    assert found["drop"] == pytest.approx(losses.mean().item())
    assert found["drop_high"] - found["drop"] == pytest.approx(1.96 * losses.std().item() / 320**0.5, rel=0.05)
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
    assert "give its model.pt" in refused("train_cifar.py", "--init", f"run/{found['file']}")


def test_a_front_marks_its_winner_and_the_test_set_steers_nothing(start, clock, monkeypatch):
    flags = ("search_ga.py", *start, *FEW, *IN_PYTORCH, "--max-drop", 6, "--front", 3)
    run_here(*flags, "--out", "run")
    found, front = result("run"), table("run/front.csv")
    assert found["speedup"] >= max(float(row["speedup"]) for row in table("run/baselines.csv")) > 1.1
    assert found["val_drop"] <= 6
    assert [float(row["speedup"]) for row in front if row["winner"] == "1"] == [found["speedup"]]
    assert len(front) == 3
    for row in front:
        model = own_model(Path("run", row["file"]))
        assert found["start_top1"] - 100 * hits(model, model).mean().item() == pytest.approx(float(row["drop"]))

    # A search that was stopped as it shipped makes no score and no file again, and chooses without the test set.
    def fail(*_, **__):
        raise AssertionError("finished work was done again")

    Path("run/result.json").unlink()
    monkeypatch.setattr(Screening, "compare", fail)
    monkeypatch.setattr(Workshop, "measure", fail)
    others = [Path("run", row["file"]) for row in front if row["winner"] == "0"]
    written = [path.stat().st_mtime_ns for path in others]
    monkeypatch.setattr("lib.tasks.ClassifierTask.test_drop", lambda *_: (0.0, 0.0, Drop(50.0, 1.0)))
    run_here("search_ga.py", *start[:2], "--resume", "--out", "run")
    assert result("run")["arch"] == found["arch"]
    assert [path.stat().st_mtime_ns for path in others] == written
    assert "larger drop" in result("run")["warnings"][-1]


def test_if_nothing_is_within_the_bound_the_start_is_the_answer(start, clock):
    run_here("search_ga.py", *start, *FEW, *IN_PYTORCH, "--max-drop", 0, "--out", "run")
    found = result("run")
    assert (found["speedup"], found["drop"], found["drop_high"], found["macs"]) == (1, 0, 0, found["start_macs"])
    assert "see files.csv" in refused("search_ga.py", *start, *FEW, *IN_PYTORCH, "--max-drop", 0, "--max-macs", "50%")


def test_with_no_labels_the_winner_is_distilled_from_the_starts_answers(start, clock):
    Path("flat").mkdir()
    for picture in sample_folder("photos", per_class=40).glob("*/*"):
        picture.rename(Path("flat", picture.name))
    flags = ("search_ga.py", *start, "--dataset", "flat", *IN_PYTORCH, "--evaluations", 1)
    flags += ("--remove", "channels", "--width-multiple", 1, "--max-macs", "4%")
    run_here(*flags, "--out", "plain")
    run_here(
        *flags,
        "--epochs",
        6,
        "--optimizer",
        "adam",
        "--lr",
        0.003,
        "--freeze-batchnorm",
        "--augment",
        "none",
        "--out",
        "distilled",
    )
    plain, distilled = result("plain"), result("distilled")
    assert (plain["top1"], plain["arch"]) == (None, distilled["arch"])
    assert distilled["val_divergence"] < plain["val_divergence"]
    assert 0 < plain["drop"] <= 100 - plain["agreement"]


def test_a_new_head_learns_from_all_pictures_and_a_faster_backbone_wins(start, lenet_run, monkeypatch):
    """The start has a head for ten classes, and the folder has other names."""

    def milliseconds(models, *_, **__):
        return [cost_of(model).macs / (1e8 if model.card.name == "lenet5" else 1e5) for model in models]

    monkeypatch.setattr("lib.profiling.latency.latencies_ms", milliseconds)
    for folder in sample_folder("photos", per_class=40, classes=(1, 7, 8)).iterdir():
        folder.rename(folder.with_name(f"my {folder.name}"))
    shutil.copytree(lenet_run, "rival")
    flags = ("--dataset", "photos", *IN_PYTORCH, "--evaluations", 2, "--latency-samples", 3, "--max-drop", 30)
    run_here("search_ga.py", *start[:2], "--init", start[-1], *flags, "--backbones", "rival", "--out", "run")
    found, winner = result("run"), load_model("run")
    assert (found["network"], winner.card.name) == (str(Path("rival").absolute()), "lenet5")
    assert winner.card.classes == sorted(folder.name for folder in Path("photos").iterdir())
    pictures = {path: winner.card.view.of_picture(open_picture(path)) for path in Path("photos").glob("*/*")}
    answers = winner(torch.stack([*pictures.values()]).permute(0, 3, 1, 2)).argmax(1)
    assert (
        np.mean([winner.card.classes[n] == path.parent.name for n, path in zip(answers, pictures, strict=True)]) > 0.7
    )
    # No later run takes the validation pictures for unseen, since the head has learnt from them.
    again = run_here("train_cifar.py", "--init", "run", "--dataset", "photos", "--val-fraction", 0.33, "--epochs", 0)
    assert "has learnt from the validation pictures" in again.stdout
    assert "give --max-drop" in refused("search_ga.py", *start, "--backbones", "small", "--max-macs", "50%")


def test_two_processes_search_a_supernet_of_shared_weights(supernet_run):
    flags = ("--supernet", supernet_run, "--max-drop", 20, "--evaluations", 3, "--calibration-images", 64)
    run_script("search_ga.py", *flags, *IN_PYTORCH, "--latency-samples", 3, "--out", "run", processes=2)
    assert result("run")["val_drop"] <= 20
    assert result("run")["macs"] == cost_of(load_model("run")).macs
    assert len(table("run/candidates.csv")) >= 2
