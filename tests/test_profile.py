"""profile_model.py's counts, timings and tables."""

import itertools
import json
import time
from pathlib import Path

import pytest
import shortcuts
import torch
import torchvision
from helpers import CPU, in_process, result, run_script, sample_data, table
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from lib.checkpoint import load_model, save_model
from lib.detection import starting_detector
from lib.models import Card, Classifier
from lib.profiling import TimedModel, compare, count, latency, profile_layers
from lib.utils import UserError, generator

QUICK = ("--seconds", 0.01, "--batches", 2)


def wrapped(net, classes=4, size=8):
    return Classifier(net, Card("test", list("abcd"[:classes]), size, [0.5] * 3, [0.5] * 3))


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 6, 3, stride=2, padding=1, bias=False)
        self.block = nn.Sequential(nn.Conv2d(6, 6, 3, padding=1, groups=3), nn.ReLU())
        self.head, self.unused = nn.Linear(6, 4), nn.Linear(2, 2)
        self.mix = nn.Parameter(torch.eye(6))

    def forward(self, x):
        return self.head(self.block(self.block(self.stem(x))).mean((2, 3)) @ self.mix)


def test_each_layer_has_its_closed_form_and_nothing_is_counted_twice():
    profile = profile_layers(wrapped(Twice()), [torch.rand(5, 3, 8, 8)] * 2)
    rows = {row["layer"]: row for row in profile.rows}
    assert {name: (row["params"], row["macs"], row["calls"]) for name, row in rows.items()} == {
        "(model)": (36, 36, 1),
        "stem": (162, 162 * 16, 1),
        "block": (0, 0, 2),
        "block.0": (114, 2 * 108 * 16, 2),
        "block.1": (0, 0, 2),
        "head": (28, 24, 1),
        "unused": (6, 0, 0),
    }
    assert (rows["(model)"]["nonzero_params"], rows["stem"]["output"]) == (6, "5x6x4x4")
    output = 5 * 6 * 16 * 4
    assert [rows[name]["memory_bytes"] for name in ("stem", "block", "block.1")] == [output, 0, 2 * output]
    block = [rows[name]["self_cpu_ms"] for name in ("block", "block.0", "block.1")]
    assert rows["block"]["total_cpu_ms"] == pytest.approx(sum(block))
    assert sum(row["self_cpu_ms"] for row in profile.rows) == pytest.approx(rows["(model)"]["total_cpu_ms"])
    assert 0 < rows["(model)"]["total_cpu_ms"] <= profile.profiled_ms


def test_attention_counts_its_two_products():
    layer = nn.TransformerEncoderLayer(64, 4, 16, batch_first=True)
    model = wrapped(nn.Sequential(nn.Flatten(2), layer, nn.Flatten()))
    macs = 3 * (4 * 64 * 64 + 2 * 64 * 16) + 2 * 3 * 3 * 64  # three tokens of 64
    assert sum(row["macs"] for row in profile_layers(model, [model.example()]).rows) == macs
    assert count(model, model.example())["macs"] == macs


def test_the_peak_is_the_weights_a_batch_and_what_is_alive_at_once():
    profile = profile_layers(
        wrapped(nn.Sequential(nn.Flatten(), nn.Linear(192, 1000), nn.ReLU())), [torch.rand(2, 3, 8, 8)]
    )
    weights, batch, output = 4 * 193 * 1000, 4 * 2 * 192, 4 * 2 * 1000
    assert profile.peak_memory_bytes == weights + batch + (batch + 2 * output)


@pytest.mark.parametrize(("name", "size"), [("resnet50", 224), ("mobilenet_v2", 32)])
def test_a_name_has_the_macs_of_the_flop_counter(name, size, monkeypatch):
    for hook, original in shortcuts.TRACKER_HOOKS.items():
        monkeypatch.setattr(shortcuts.ModuleTracker, hook, original)
    found = in_process("profile_model.py", name, *(("--image-size", size) if size != 224 else ()), *QUICK)
    with FlopCounterMode(display=False) as counter:
        torchvision.models.get_model(name).eval()(torch.rand(1, 3, size, size))
    theirs, rows = counter.get_flop_counts(), table("run/layers.csv")
    root = next(key for key in theirs if key != "Global" and "." not in key)
    for row in rows:
        weighted = row["type"] in ("Conv2d", "Linear")
        assert 2 * int(row["macs"]) == (sum(theirs[f"{root}.{row['layer']}"].values()) if weighted else 0)
    assert sum(int(row["macs"]) for row in rows) == found["macs"] == counter.get_total_flops() // 2
    assert sum(int(row["params"]) for row in rows) == found["params"]
    if name == "resnet50":
        assert (round(found["macs"] / 1e9, 2), found["params"]) == (4.09, 25_557_032)


def test_models_take_turns_and_their_figures_follow_the_clock(monkeypatch):
    now, calls = [0.0], []
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(latency, "MAX_TIMES_A_SECOND", 400)

    class Slow(nn.Module):
        def __init__(self, ms):
            super().__init__()
            self.ms = ms

        def forward(self, x):
            now[0] += (self.ms + 9 * (calls[-1:] != [self.ms])) / 1000  # the first call of a turn finds cold caches
            calls.append(self.ms)

    row = {"model": "a", "format": "pytorch", "macs": 1, "params": 1}
    entries = [TimedModel(Slow(ms), [torch.zeros(4, 1)], row | {"file_bytes": 10 * ms}) for ms in (8, 2)]
    assert compare(entries, seconds=0.5) == []
    metrics = [entries[1].row[key] for key in ("latency_p90_ms", "speedup", "size_ratio", "images_per_second")]
    assert metrics == pytest.approx([2, 4, 0.25, 2000])
    assert sum(a != b for a, b in itertools.pairwise(calls)) > 2 * latency.MIN_TURNS
    assert [len(own) for own in latency.time_in_turns([lambda: Slow(100)(0)], CPU, seconds=1)] == [10]


def test_several_models_are_set_side_by_side_on_real_batches(lenet_run, stored, renders):
    flags = ("--dataset", "sample", "--batch-size", 8, *QUICK, "--out", "run")
    done = run_script(
        "profile_model.py", lenet_run, *flags, stored / "gradual/model.pt", "--names", "=dense", "_$half$", processes=2
    )
    dense, sparse = result("run")["models"]
    assert (dense["top1"], dense["macs"]) == (result(lenet_run)["top1"], result(lenet_run)["macs"])
    assert dense["file_bytes"] == (lenet_run / "model.pt").stat().st_size
    assert f"_$half$ is 50% zeros, and {sparse['zeros_speedup']:.2f}x as fast" in done.stdout
    assert [row["model"] for row in table("run/models.csv")] == ["'=dense", "_$half$"]
    test = sample_data(image_size=16).test
    images, labels = next(test.subset(torch.randperm(len(test), generator=generator("limit"))[:16]).batches(16))
    hits = (load_model(lenet_run)(images).argmax(1) == labels).view(2, 8).sum(1).tolist()
    assert [float(row["top1"]) for row in table("run/model-1/batches.csv")] == [12.5 * count for count in hits]
    events = json.loads(Path("run/model-2/trace.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "layer: conv1" for event in events) == 2
    assert all(Path("run", name).read_bytes().startswith(b"\x89PNG") for name in ("models.png", "model-1/layers.png"))


def test_zeros_that_bring_no_speed_are_named(stored, monkeypatch):
    monkeypatch.setattr(latency, "time_ms", lambda work, device: 1.0)
    assert "the zeros brought no speed" in in_process("profile_model.py", stored / "gradual", *QUICK)["remarks"][0]
    assert not in_process("profile_model.py", stored / "channels", *QUICK)["remarks"]


def test_foreign_weights_and_a_detector_are_profiled(stored, discs):
    torch.save(torchvision.models.shufflenet_v2_x0_5(num_classes=7).state_dict(), "theirs.pth")
    in_process("profile_model.py", "theirs.pth", "--model", "shufflenet_v2_x0_5", "--image-size", 32, *QUICK)
    assert table("run/layers.csv")[0]["output"] == "1x7"
    with pytest.raises(UserError, match="has 7 classes and the data 10"):
        in_process("profile_model.py", "theirs.pth", "--model", "shufflenet_v2_x0_5", "--dataset", "sample")
    found = in_process("profile_model.py", stored / "detector", "--evaluate", discs, "--limit-eval", 8, *QUICK)
    assert found["ap"] > 10
    assert (found["ap"], found["macs"]) == (result(stored / "detector")["ap"], result(stored / "detector")["macs"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((), "give a model file"),
        (("resnet21",), "did you mean resnet"),
        (("missing.pt",), "does not exist"),
        (("model.ONNX",), "is an export"),
        (("resnet20", "--export", "onx"), "did you mean onnx"),
        (("--export", "onnx", "int8", "resnet20"), "give the --dataset of resnet20"),
        (("resnet20", "--names", "a", "b"), "2 names for 1 models"),
        (("--names", "a", "resnet20"), "put the models first"),
        (("resnet20", "--config", "cifar10-vgg16"), "the file is for train_cifar.py"),
        (("--model", "lenet5", "--export", "onnx", "pt2,int8"), "give the --dataset of lenet5"),
        (("retinaface", "--dataset", "sample"), "scored by --evaluate"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(words, message):
    with pytest.raises(UserError, match=message):
        in_process("profile_model.py", *words)
    assert not Path("run").exists()


def test_detectors_are_compared_at_one_size():
    for size in (64, 96):
        save_model(starting_detector(None, "mobilenet0.25", size, seed=0), Path(f"at-{size}.pt"))
    first, second = in_process("profile_model.py", "at-64.pt", "at-96.pt", *QUICK)["models"]
    assert (first["image_size"], first["macs"]) == (second["image_size"], second["macs"])
