"""train_retinaface.py, and prune.py on a detector."""

import json
from pathlib import Path

import pytest
import torch
from helpers import assert_identical, logged, prune, refused, result, run_here, run_script, running_until, table
from PIL import Image

from lib.checkpoint import load_model
from lib.detection import detect, score_files, starting_detector
from lib.detection.scoring import load_test_set
from lib.layers import masks_of
from lib.models import read_weights
from lib.utils import UserError

SCRIPT = "train_retinaface.py"


@pytest.fixture(scope="module")
def trained(discs, other_discs):
    flags = (
        "--labels",
        discs,
        "--image-size",
        64,
        "--batch-size",
        8,
        "--epochs",
        30,
        "--optimizer",
        "adam",
        "--lr",
        3e-3,
    )
    run_here(SCRIPT, *flags, "--keep-every", 12, "--evaluate", other_discs, "--out", "run", cwd=discs)
    return discs / "run"


def test_it_learns_and_its_files_tell_the_same(trained, discs, other_discs):
    assert result(trained)["ap"] > 70
    assert {"train_box_loss", "train_class_loss", "train_landmark_loss"} <= table(trained / "metrics.csv")[0].keys()
    assert sorted(path.name for path in (trained / "epochs").iterdir()) == ["epoch-12.pt", "epoch-24.pt"]
    assert Image.open(trained / "batch.png").size == (192, 192)
    assert score_files(trained, None, other_discs)(Path())["ap"] == result(trained)["ap"]
    boxes, scores, points = load_model(trained)(torch.rand(2, 1, 33, 65))
    assert (boxes.shape, scores.shape, points.shape) == ((2, 132, 4), (2, 132), (2, 132, 10))


def test_two_processes_score_alike_and_draw_what_they_detect(trained, discs, other_discs):
    Path("broken.jpg").write_text("no picture")
    same = discs / "images" / "an event" / "3.PNG"
    run_script(
        SCRIPT,
        "--init",
        trained,
        "--evaluate",
        other_discs,
        "--detect",
        same,
        "broken.jpg",
        same,
        "--out",
        "run",
        processes=2,
    )
    assert result("run")["ap"] == pytest.approx(result(trained)["ap"])
    first, second = json.loads(Path("run/detections.json").read_text())
    assert first["drawn"] != second["drawn"]
    assert Image.open(Path("run", first["drawn"])).size == (83, 72)
    left, top, right, bottom = first["faces"][0]["box"]
    assert Image.open(same).getpixel(((left + right) // 2, (top + bottom) // 2)) == (255, 255, 0)


def test_a_killed_training_resumes_bit_for_bit(discs, other_discs):
    flags = (
        "--labels",
        discs,
        discs / "label.txt",
        "--image-size",
        64,
        "--batch-size",
        6,
        "--epochs",
        2,
        "--workers",
        1,
    )
    flags += ("--val-fraction", 0.05, "--log-every", 1)
    run_here(SCRIPT, *flags, "--out", "whole")
    with running_until(logged("cut", "step 3/"), SCRIPT, *flags, "--save-minutes", 0, "--out", "cut"):
        pass
    assert not Path("cut/result.json").exists()
    run_here(SCRIPT, "--resume")
    assert_identical(load_model("whole").state_dict(), load_model("cut").state_dict())


@pytest.mark.parametrize(
    "words",
    [
        ("gradual", "--sparsity", 0.2),
        ("oneshot", "--sparsity", 0.2, "--calibration-images", 8),
        ("channels", "--max-macs", "80%", "--importance", "l2"),
    ],
    ids=lambda words: words[0],
)
def test_a_detector_is_pruned_and_scored_by_ap(words, trained, discs, other_discs):
    data = (
        "--labels",
        discs,
        "--evaluate",
        other_discs,
        "--limit-eval",
        12,
        "--limit-train",
        8,
        "--epochs",
        1,
        "--lr",
        1e-5,
    )
    metrics, model = prune(*words, "--init", trained, *data), load_model("run")
    assert metrics["ap"] > 50
    assert sum(p.numel() for p in model.parameters()) == metrics["params"]
    if words[0] == "channels":
        assert 0.95 * metrics["max_macs"] < metrics["macs"] <= metrics["max_macs"]
    else:
        assert sum(int(mask.sum()) for mask in masks_of(model.net).values()) == round(0.8 * metrics["prunable_params"])


def test_a_search_bounds_a_detectors_drop_in_ap(trained, discs, other_discs):
    flags = (
        "--init",
        trained,
        "--labels",
        discs,
        "--evaluate",
        other_discs,
        "--calibration-images",
        8,
        "--max-drop",
        30,
    )
    few = ("--remove", "channels", "--latency-runtime", "pytorch", "--evaluations", 1, "--latency-samples", 2)
    few += ("--val-fraction", 0.2, "--width-multiple", 16)
    run_here("search_ga.py", *flags, *few, "--out", "run")
    found = result("run")
    assert found["start_ap"] == result(trained)["ap"]
    assert found["drop_low"] <= found["drop"] == pytest.approx(found["start_ap"] - found["ap"])
    assert {row["lever"] for row in table("run/files.csv")} == {"none", "channels", "genetic"}


def test_a_detectors_file_gives_back_its_raw_outputs(trained):
    model, images = load_model(trained), torch.rand(2, 3, 64, 96)
    assert model.divergence(model.raw_of(model(images), images), model(images, raw=True)) < 1e-4


def test_names_alone_are_no_labels_and_any_kind_of_picture_is_searched(trained, discs, other_discs):
    (discs / "names.txt").write_text("# an event/0.PNG\n")
    test, model = load_test_set(discs / "names.txt", None, "original"), load_model(trained)
    assert "ap" not in test.score(model)
    picture = Image.open(test.pictures["an event/0"])
    assert detect(model, picture.convert("RGBA")).tolist() == detect(model, picture).tolist()


def test_the_larger_test_scale_gives_boxes_in_the_pictures_own_pixels():
    def corner_to_corner(images):
        height, width = images.shape[2:]
        seen.append((width, height))
        return torch.tensor([[[0.0, 0, width, height]]]), torch.ones(1, 1), torch.zeros(1, 1, 10)

    seen, corner_to_corner.mean = [], torch.zeros(1)
    for size in ((100, 80), (200, 80)):
        assert detect(corner_to_corner, Image.new("RGB", size), "1600-2150")[0, 2:4].tolist() == pytest.approx(size)
    assert seen == [(2000, 1600), (2150, 860)]


def test_mistakes_are_explained(trained, lenet_run):
    assert "download WIDER FACE" in refused(SCRIPT, "--data-dir", "nowhere")
    assert "would lose the training" in refused(SCRIPT, "--resume", "--out", trained, "--epochs", 0)
    with pytest.raises(UserError, match="is no RetinaFace"):
        starting_detector(read_weights(str(lenet_run)))
    with pytest.raises(UserError, match="gradual, oneshot or channels"):
        prune("admm", "--init", trained)
    with pytest.raises(UserError, match="give --evaluate"):
        prune("oneshot", "--init", trained)


def test_the_published_predictions_score_as_under_the_original_evaluator(real_data):
    wider = real_data("widerface")
    metrics = score_files(wider / "predictions/retinaface_mnet025", wider / "ground_truth", None)(Path())
    found = [metrics[key] for key in ("ap_easy", "ap_medium", "ap_hard", "test_images")]
    assert found == pytest.approx([90.696, 88.158, 73.829, 3226], abs=0.005)


def test_the_published_weights_score_as_under_the_original_code(real_data):
    wider, weights = real_data("widerface"), real_data("weights/mobilenet0.25_Final.pth")
    run_here(
        SCRIPT, "--init", weights, "--evaluate", wider / "val", "--ground-truth", wider / "ground_truth", "--out", "run"
    )
    metrics = [result("run")[f"ap_{level}"] for level in ("easy", "medium", "hard")]
    assert metrics == pytest.approx([97.167, 95.925, 94.224], abs=0.05)


def test_a_backbone_file_is_told_from_a_detectors(real_data):
    backbone = read_weights(str(real_data("weights/mobilenetV1X0.25_pretrain.tar")))
    detector = read_weights(str(real_data("weights/mobilenet0.25_Final.pth")))
    assert torch.equal(starting_detector(backbone).net.body.stage3[1][3].weight, backbone.tensors["stage3.1.3.weight"])
    net = starting_detector(detector, only_backbone=True).net
    assert torch.equal(net.body.stage3[1][3].weight, detector.tensors["body.stage3.1.3.weight"])
    assert not torch.equal(net.fpn.merge1[0].weight, detector.tensors["fpn.merge1.0.weight"])
