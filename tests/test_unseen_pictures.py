"""No accuracy is reported, or steers a choice, on pictures that a model has learnt from."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import CPU, SMALL_CLASSIFIER, in_process, make_folder, prune, refused, run_here, sample_data, table
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import binomtest

from lib.checkpoint import load_model
from lib.data import DataSpec, content, load_data
from lib.data.seen import pack_ids, unpack_ids
from lib.utils import UserError, wilson_interval

SMALL = ("--model", "lenet300", "--image-size", 8, "--workers", 0, "--epochs", 1)
FEW = ("--calibration-images", 32, "--limit-eval", 64)


def load(folder, **spec):
    return load_data(DataSpec(str(folder), image_size=8, workers=0, **spec), CPU)


def pixels_of(split):
    return {image.numpy().tobytes() for images, _ in split.batches(64) for image in images}


def test_copies_of_a_picture_fall_on_one_side():
    root = make_folder("photos", {"red": 30, "blue": 30})
    for path in list(root.glob("*/*.png")):
        for name in (f"{path.stem} (1).png", f"Copy of {path.stem}.PNG"):
            shutil.copy(path, path.with_name(name))
    data = load(root, val_fraction=0.2)
    train, val, test = map(pixels_of, (data.train, data.val, data.test))
    assert len(train) + len(val) + len(test) == len(train | val | test) == 60
    assert [len(data.train), len(data.val), len(data.test)] == [3 * len(train), len(val), len(test)]


def test_test_files_that_are_training_files_are_counted_and_not_scored():
    root = make_folder("photos", {"train/red": 8, "train/blue": 8, "test/red": 3, "test/blue": 2})
    for number in range(4):
        shutil.copy(root / f"train/red/{number}.png", root / f"test/red/other-{number}.png")
    found = in_process("train_cifar.py", "--dataset", root, *SMALL, "--out", "model")
    assert (found["test_images"], found["seen_test_images"]) == (5, 4)

    shutil.move(root, "moved")
    again = in_process("train_cifar.py", "--init", "model", "--evaluate", "moved/test")
    assert (again["test_images"], again["seen_test_images"]) == (5, 4)
    assert "learnt from all 16" in refused("train_cifar.py", "--init", "model", "--evaluate", "moved/train")


def test_what_a_start_and_a_teacher_saw_stays_known_to_later_models():
    make_folder("first", {"red": 10, "blue": 10})
    make_folder("second", {"red": 10, "blue": 10})
    in_process("train_cifar.py", "--dataset", "first", *SMALL, "--out", "a")
    in_process("train_cifar.py", "--dataset", "second", *SMALL, "--init", "a", "--out", "tuned")
    in_process("train_cifar.py", "--dataset", "second", *SMALL, "--teacher", "a", "--out", "student")
    for model in ("tuned", "student"):
        found = in_process("train_cifar.py", "--init", model, "--evaluate", "first")
        assert found["seen_test_images"] == len(load("first").train)


def test_compared_models_are_tested_on_what_neither_has_seen():
    make_folder("photos", {"red": 40, "blue": 40})
    for seed in (0, 1):
        split = ("--split-seed", seed, "--test-fraction", 0.5)
        in_process("train_cifar.py", "--dataset", "photos", *SMALL, *split, "--out", f"seed{seed}")
    first, second = (pixels_of(load("photos", split_seed=seed, test_fraction=0.5).test) for seed in (0, 1))
    found = in_process("profile_model.py", "seed0", "seed1", "--dataset", "photos", "--seconds", 0.01, "--workers", 0)
    assert [row["test_images"] for row in found["models"]] == [len(first & second)] * 2


def test_a_start_that_saw_the_whole_training_set_is_validated_by_agreement(sample_model):
    start = ("--init", sample_model, *FEW)
    supernet = in_process("train_supernet.py", "--space", "model", *start, "--epochs", 0, "--out", "supernet")
    assert (supernet["val_top1"], supernet["val_agreement"]) == (None, 100)

    found = in_process("search_ga.py", "--supernet", "supernet", "--population", 2, "--generations", 0)
    assert found["val_top1"] is None
    assert "val_top1" not in table("run/candidates.csv")[0]
    val = sample_data(val_fraction=0.1, limit_eval=64).val
    images = next(val.batches(64))[0]
    answers = [load_model(run)(images).argmax(1) for run in (sample_model, "run")]
    assert found["val_agreement"] == pytest.approx(100 * (answers[0] == answers[1]).float().mean())


def test_the_sensitivity_scan_does_not_read_the_test_set():
    in_process("train_cifar.py", *SMALL_CLASSIFIER, "--val-fraction", 0.05, "--out", "start")
    scan = ("channels", "--init", "start", "--sensitivity", "--scan-ratios", 0.5, "--calibration-images", 32)
    found = prune(*scan)
    val = sample_data(val_fraction=0.05).val
    images, labels = next(val.batches(len(val)))
    assert found["split"] == "validation"
    assert found["start_top1"] == pytest.approx(100 * (load_model("start")(images).argmax(1) == labels).float().mean())
    assert "needs held-out images" in refused("prune.py", *scan, "--val-fraction", 0)


def test_a_detector_is_not_scored_on_its_training_pictures(discs, other_discs):
    training = ("--labels", discs, "--image-size", 64, "--epochs", 1, "--max-steps", 1, "--workers", 0)
    assert "learnt from all 32" in refused("train_retinaface.py", *training, "--evaluate", discs)
    in_process("train_retinaface.py", *training, "--batch-size", 4, "--out", "model")
    shutil.copytree(other_discs, "mixed")
    for number in range(5):
        shutil.copy(discs / f"images/an event/{number}.PNG", "mixed/images/an event")
    found = in_process("train_retinaface.py", "--init", "model", "--evaluate", "mixed")
    assert (found["test_images"], found["seen_test_images"]) == (27, 5)


def test_a_class_of_heic_pictures_is_read():
    root = make_folder("photos", {"train/red": 4, "train/blue": 4, "test/red": 2, "test/blue": 2})
    pillow_heif = pytest.importorskip("pillow_heif")
    for path in root.glob("*/blue/*.png"):
        pillow_heif.from_pillow(Image.open(path)).save(path.with_suffix(".HEIC"))
        path.unlink()
    images, labels = next(load(root).test.batches(8))
    assert images.mean((2, 3)).argmax(1).tolist() == [2, 2, 0, 0]
    assert labels.tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(("broken", "message"), [(4, "4 of"), (2, "most pictures of the class blue")])
def test_more_than_a_stray_unreadable_picture_stops_the_run(broken, message):
    root = make_folder("photos", {"red": 20, "blue": broken + 1})
    for number in range(broken):
        (root / f"blue/{number}.png").write_text("an error page")
    with pytest.raises(UserError, match=message):
        load(root)


def test_a_printed_accuracy_has_its_count_and_interval():
    make_folder("photos", {"train/red": 3, "train/blue": 3, "test/red": 1})
    last = run_here("train_cifar.py", "--dataset", "photos", *SMALL, "--epochs", 9).stdout.splitlines()[-1]
    assert last == "result: top1 100.00 (5.1 to 100.0 on 1)"  # -ln(0.95), the Poisson limit for one hit


@given(st.integers(1, 5000), st.floats(0, 1))
def test_the_interval_is_scipys_wilson_interval(count, share):
    hits = round(share * count)
    wanted = binomtest(hits, count).proportion_ci(method="wilson")
    low, high = wilson_interval(100 * hits / count, count)
    assert low == pytest.approx(100 * wanted.low, abs=0.01) or (1 <= hits <= 3 and low < 100 * wanted.low)
    assert high == pytest.approx(100 * wanted.high, abs=0.01) or (1 <= count - hits <= 3 and high > 100 * wanted.high)


@given(st.sets(st.integers(0, 2**40)))
def test_packed_ids_come_back(ids):
    assert unpack_ids(pack_ids(np.array(list(ids), np.int64))).tolist() == sorted(ids)


def test_a_second_run_reads_only_the_files_that_have_changed(monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(Path("cache").resolve()))
    monkeypatch.setattr(content, "SECONDS_WORTH_CACHING", -1)
    root = make_folder("photos", {"train/red": 5, "train/blue": 5, "test/red": 2})
    load(root)
    read, is_known_format = [], content.is_known_format
    monkeypatch.setattr(content, "is_known_format", lambda file: read.append(file) or is_known_format(file))
    shutil.copy(root / "train/red/0.png", root / "test/red/0.png")
    assert load(root).seen_test_images == 1
    assert len(read) == 1
