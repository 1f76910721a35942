"""ncnn's files agree with PyTorch, and run by predict.py."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import in_process, predicted_alone, sample_folder
from PIL import Image
from torch import nn

from lib import api
from lib.checkpoint import load_model
from lib.utils import UserError

QUICK = ("--export", "ncnn", "--seconds", 0.01, "--batches", 1)


def test_a_classifier_is_scored_and_predicts_alike(lenet_run):
    found = in_process("profile_model.py", lenet_run, "--dataset", "sample", "--limit-eval", 100, *QUICK)
    assert found["exports"]["ncnn"]["top1"] == found["top1"]
    assert (found["fastest"]["file"], found["fastest"]["drop"]) == ("model.ncnn.param", 0)
    photos = sample_folder("photos", per_class=1).absolute()
    alone = predicted_alone("run", photos)
    for source, out in ((lenet_run, "model"), ("run/model.ncnn.param", "file")):
        rows = in_process("train_cifar.py", "--init", source, "--predict", photos, "--out", out)["predictions"]
        wanted = [[row["path"], row["class"], pytest.approx(row["probability"], abs=1e-4)] for row in rows]
        assert [[path, name, float(share)] for path, name, share in alone] == sorted(wanted, key=lambda row: row[0])


def test_a_detector_finds_the_same_faces_at_any_size(stored, discs):
    model, path = load_model(stored / "detector"), discs / "images/an event/3.PNG"
    image = torch.from_numpy(np.array(Image.open(path).convert("RGB"))).permute(2, 0, 1)[None] / 255
    with torch.no_grad():
        least = float(model(image)[1].topk(30).values[0, -2:].mean())  # the detector is barely trained
    found = in_process("profile_model.py", stored / "detector", "--evaluate", discs, "--limit-eval", 4, *QUICK)
    assert found["exports"]["ncnn"]["ap"] == pytest.approx(found["ap"], abs=0.01)
    script = Path("run/predict.py")
    script.write_text(script.read_text().replace("min_score=0.6", f"min_score={least}"))
    in_process(
        "train_retinaface.py", "--init", stored / "detector", "--detect", path, "--min-score", least, "--out", "found"
    )
    ((_, alone),), (detected,) = predicted_alone("run", path), json.loads(Path("found/detections.json").read_text())
    ours, theirs = (
        [[*face["box"], face["score"], *np.ravel(face["landmarks"])] for face in faces]
        for faces in (json.loads(alone), detected["faces"])
    )
    assert 1 < len(theirs) < 29
    np.testing.assert_allclose(ours, theirs, atol=0.01)


class Sorting(nn.Conv2d):
    def forward(self, images):
        return super().forward(images).sort(1).values


def test_a_lacking_operation_is_named_and_a_users_own_script_stays():
    batches = [torch.randn(8, 3, 8, 8)]
    with pytest.raises(UserError, match=r"ncnn cannot take Sorting: it has no operation .*sort"):
        api.export(Sorting(3, 4, 1), batches, "out", ["ncnn"])
    assert not [*Path("out").iterdir()]

    api.export(net := nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()), batches, "out", ["ncnn"])
    np.save("input.npy", batches[0][:1])
    predicted_alone("out", "input.npy", "--out", "outputs.npz")
    np.testing.assert_allclose(np.load("outputs.npz")["arr_0"], net(batches[0][:1]).detach(), atol=1e-5)
    Path("out/predict.py").write_text("mine")
    api.export(net, batches, "out", ["pt2"])
    assert Path("out/predict.py").read_text() == "mine"
