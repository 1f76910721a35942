"""Exports agree with PyTorch, and run with nothing of netcarve's."""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import in_process, predicted_alone, result, run_script, sample_data
from PIL import Image
from torch import nn

from lib.checkpoint import load_model
from lib.classification import evaluate
from lib.export import export_model, exporter
from lib.export.runtimes import import_openvino
from lib.layers.quantisers import without_quantisers
from lib.models import Card, Classifier
from lib.tasks import classifier
from lib.utils import UserError

DETECTOR_TRACES = {}
QUICK = ("--seconds", 0.01, "--batches", 1)


def run_onnx(path, images):
    return [torch.from_numpy(y) for y in onnxruntime.InferenceSession(path).run(None, {"images": images.numpy()})]


@torch.no_grad()
def assert_agrees(found, model, images, tolerance=1e-4):
    wanted = model(images)
    for ours, theirs in zip(found, [wanted] if torch.is_tensor(wanted) else wanted, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * float(theirs.abs().max()))


# The other runs' models are like `init`'s, with masks, or like `channels`', with fewer channels.
@pytest.mark.parametrize("name", ["cosine", "search", "init", "channels", "compress"])
def test_each_kind_of_classifier_agrees_at_other_batch_sizes(name, stored):
    model = load_model(stored / name)
    images = torch.rand(model.example(7).shape, generator=torch.Generator().manual_seed(0))
    export_model(model, ["onnx"], Path(), [images])
    assert_agrees(run_onnx("model.onnx", images[:1]), model, images[:1], 0.02 if name == "compress" else 1e-4)
    with torch.no_grad():
        (found,), wanted = run_onnx("model.onnx", images), model(images)
        errors = (found - wanted).abs().amax(1) / wanted.abs().max()
        # Now and then a last bit moves a rounded activation to the next level.
        assert (errors.median() if name == "compress" else errors.max()) < 1e-4
        if name == "compress":
            assert (without_quantisers(model)(images) - found).abs().max() > 1e-3 * wanted.abs().max()


@pytest.fixture
def one_trace(monkeypatch):
    """The tests of the stored detector share its trace, which takes most of their time."""

    def once(convert, *arguments):
        if convert not in DETECTOR_TRACES:
            DETECTOR_TRACES[convert] = convert(*arguments)
        return DETECTOR_TRACES[convert]

    for name in ("to_program", "to_onnx"):
        monkeypatch.setattr(exporter, name, partial(once, getattr(exporter, name)))


def test_a_pruned_detector_takes_any_picture_size(stored, discs, one_trace):
    flags = ("--labels", discs, "--calibration-images", 8, "--export", "int8", "pt2", *QUICK)
    assert [*in_process("profile_model.py", stored / "detector", *flags)["exports"]] == ["onnx", "int8", "pt2"]
    model, program = load_model(stored / "detector"), torch.export.load("run/model.pt2").module()
    for shape in ((1, 3, 97, 45), (5, 3, 33, 131)):
        images = torch.rand(shape, generator=torch.Generator().manual_seed(0))
        assert_agrees(run_onnx("run/model.onnx", images), model, images)
        assert_agrees(program(images), model, images)
        assert_agrees(run_onnx("run/model.int8.onnx", images)[:1], lambda x: model(x)[0], images, 0.1)


def test_with_nms_the_runtimes_alone_find_the_faces_that_detect_finds(stored, discs, one_trace):
    model, path = load_model(stored / "detector"), discs / "images/an event/0.PNG"
    image = torch.from_numpy(np.array(Image.open(path).convert("RGB"))).permute(2, 0, 1)[None] / 255
    with torch.no_grad():
        least = round(float(model(image)[1].topk(30).values[0, -2:].mean()), 8)  # the detector is barely trained
    in_process(
        "profile_model.py", stored / "detector", "--export", "onnx", "openvino", "--nms", "--min-score", least, *QUICK
    )
    in_process(
        "train_retinaface.py", "--init", stored / "detector", "--detect", path, "--min-score", least, "--out", "found"
    )
    (found,) = json.loads(Path("found/detections.json").read_text())
    wanted = np.array([[*face["box"], face["score"], *np.ravel(face["landmarks"])] for face in found["faces"]])
    assert 1 < len(wanted) < 29

    batch = torch.cat([image.flip(3), image])
    in_openvino = import_openvino().compile_model("run/model.xml", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    for outputs in (run_onnx("run/model.onnx", batch), in_openvino(batch.numpy()).to_tuple()):
        boxes, scores, landmarks, pictures = map(np.asarray, outputs)
        np.testing.assert_allclose(np.column_stack([boxes, scores, landmarks])[pictures == 1], wanted, atol=0.01)


class MaskedAttention(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.register_buffer("mask", mask)

    def forward(self, images):
        rows = images[:, :1]
        mask = self.mask.expand(images.shape[0], 1, 8, 8)
        return nn.functional.scaled_dot_product_attention(rows, rows, rows, mask).flatten(1)


@pytest.mark.parametrize("hides", [False, True])
def test_an_attentions_mask_is_dropped_only_if_it_hides_nothing(hides):
    mask = torch.ones(8, 8, dtype=torch.bool).tril(0 if hides else 8)
    model = Classifier(MaskedAttention(mask), Card("attention", [*map(str, range(64))], 8, [0.0], [1.0])).eval()
    (export,) = export_model(model, ["onnx"], Path(), [images := torch.rand(3, 1, 8, 8)])
    assert ("Where" in {node.op_type for node in onnx.load(export.path).graph.node}) == hides
    torch.testing.assert_close(export.model(images), model(images))


class InPlaceHardswish(nn.Module):
    """The first result is dropped, and the second changes a view. Only the third could be computed out of place."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(6, 6)
        self.activation = nn.Hardswish(inplace=True)

    def forward(self, images):
        x = self.first(4 * images.flatten(1))
        self.activation(x)
        x = self.second(x)
        self.activation(x[:, :3])
        return self.activation(self.third(x))


def test_a_hardswish_in_place_keeps_its_effect_on_other_readers():
    model = Classifier(InPlaceHardswish(), Card("hardswish", [*"abcdef"], 2, [0.0], [1.0])).eval()
    images = torch.rand(5, 1, 2, 2)
    assert_agrees(run_onnx(exporter.Exporter(model).onnx, images), model, images)


def test_a_signal_is_handled_after_openvino_models_have_come_and_gone(sample_model):
    export_model(model := load_model(sample_model), ["openvino"], Path(), [model.example(4)])
    Path("signalled.py").write_text(
        "import signal\n"
        "from lib.export.runtimes import OpenVinoModel\n"
        "from lib.models import Card\n"
        "first, second = (OpenVinoModel('model.xml', Card('any', [], 28, [0.0], [1.0])) for _ in range(2))\n"
        "del first, second\n"
        "signal.signal(signal.SIGTERM, lambda *_: print('handled'))\n"
        "signal.raise_signal(signal.SIGTERM)\n"
    )
    assert run_script(Path("signalled.py").resolve()).stdout == "handled\n"


def test_all_runtimes_come_from_one_trace_and_a_bound_never_sees_the_test_set(lenet_run, monkeypatch):
    traces, scored, trace = [], [], torch.export.export
    monkeypatch.setattr(torch.export, "export", lambda *given, **named: traces.append(1) or trace(*given, **named))
    monkeypatch.setattr(classifier, "evaluate", lambda *given: scored.append(len(given[1])) or evaluate(*given))
    flags = ("--export", "pt2", "int8", "openvino-int8", "--max-drop", 0.5, "--calibration-images", 64)
    exports = in_process("profile_model.py", lenet_run, *flags, *QUICK)["exports"]
    assert [*exports] == ["onnx", "int8", "openvino", "openvino-int8", "pt2"]
    assert len(traces) == 1
    assert scored.count(len(sample_data().test)) == 1 + len(exports)  # once for each row
    assert max(exports[kind]["held_out_drop"] for kind in ("int8", "openvino-int8")) <= 0.5
    assert (
        exports["openvino"]["top1"] == exports["onnx"]["top1"] == pytest.approx(exports["openvino-int8"]["top1"], abs=1)
    )
    assert exports["openvino"]["file_bytes"] == sum(Path(f"run/model.{end}").stat().st_size for end in ("xml", "bin"))
    graph = import_openvino().Core().read_model("run/model.int8.xml")
    assert json.loads(graph.get_rt_info(["netcarve", "classes"]).astype(str)) == sample_data().classes


def test_a_model_that_cannot_be_exported_is_named_and_the_others_go_on():
    Path("own.py").write_text(
        "from torch import nn\n"
        "class Plain(nn.Linear):\n    def __init__(self):\n        super().__init__(4, 2)\n"
        "class Branching(Plain):\n    def forward(self, x):\n        return super().forward(x if x.sum() > 0 else -x)\n"
    )
    flags = ("--input-shape", 4, "--export", "onnx", "--names", "odd", "plain", *QUICK)
    found = in_process("profile_model.py", "own.py:Branching", "own.py:Plain", *flags)
    rows = [(row["model"], row["format"]) for row in found["models"]]
    assert rows == [("odd", "pytorch"), ("plain", "pytorch"), ("plain", "onnx")]
    assert found["remarks"][-1].startswith("odd is not exported: cannot trace")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--export", "openvino"), "needs the extra `openvino`"),
        (("--export", "onnx", "--nms"), "for a face detector"),
        (("--export", "onnx", "--max-drop", 2), "leave out --max-drop"),
    ],
)
def test_flags_that_cannot_work_are_refused_before_any_work(flags, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.raises(UserError, match=message):
        in_process("profile_model.py", "lenet5", *flags)
    assert not Path("run").exists()


def test_int8_keeps_the_accuracy_and_predict_py_needs_only_the_file(lenet_run):
    done = run_script("profile_model.py", "--export", "int8", "pt2", lenet_run, *QUICK, "--out", "run")
    assert not done.stderr
    found, exports = result("run"), result("run")["exports"]
    assert (
        found["top1"]
        == exports["onnx"]["top1"]
        == exports["pt2"]["top1"]
        == pytest.approx(exports["int8"]["top1"], abs=1)
    )
    assert exports["int8"]["file_bytes"] < 0.35 * exports["onnx"]["file_bytes"]
    assert {path.name for path in Path("run").glob("model.*")} == {"model.onnx", "model.int8.onnx", "model.pt2"}
    graph = onnx.load("run/model.onnx").graph  # the exporter's own notes on a node hold paths of this machine
    assert [list(node.metadata_props) for node in graph.node] == [[]] * len(graph.node) != []
    assert exports["onnx"]["file_bytes"] < 4 * found["params"] + 4000
    facts = onnxruntime.InferenceSession("run/model.int8.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(facts["classes"]) == sample_data().classes

    Image.fromarray(sample_data().test.images[0, :, :, 0].numpy()).resize((40, 56)).save("picture.png")
    ((_, name, probability),) = predicted_alone("run", "picture.png", "--file", "run/model.onnx")
    said = in_process("train_cifar.py", "--init", lenet_run, "--predict", "picture.png", "--out", "said")
    (wanted,) = said["predictions"]
    assert (name, float(probability)) == (wanted["class"], pytest.approx(wanted["probability"], abs=1e-4))


class Drifting(nn.Linear):
    calls = 0

    def forward(self, x):
        Drifting.calls += 1
        return super().forward(x.flatten(1)) + Drifting.calls


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1)) * (1 if x.sum() > 0 else 2)


@pytest.mark.parametrize(("net", "message"), [(Drifting, "would differ from PyTorch"), (Branching, "cannot trace")])
def test_an_export_that_is_wrong_is_not_written(net, message):
    model = Classifier(net(4, 2), Card("own.py:net", ["a", "b"], 2, [0.0], [1.0]))
    with pytest.raises(UserError, match=message):
        export_model(model, ["onnx"], Path(), [torch.rand(1, 1, 2, 2)])
    assert not list(Path().iterdir())
