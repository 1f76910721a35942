"""A picture keeps its split, and a model remembers it."""

import os
import random
import re
import shutil
import tempfile
from functools import partial
from pathlib import Path

import pytest
import torch
from helpers import CPU, in_process, make_discs, make_folder, picture, refused, result, run_here, sample_folder
from hypothesis import given, settings
from hypothesis import strategies as st

from lib.checkpoint import load_model
from lib.classification import evaluate
from lib.data import DataSpec, load_data
from lib.data.holdout import hold_out_by_name
from lib.detection import FaceSpec, load_faces
from lib.models import ModelSpec, read_weights, starting_model
from lib.utils import UserError, warnings_so_far
from lib.utils.checkpoint_files import read_tensors

train = partial(in_process, "train_cifar.py")
SMALL = ("--model", "lenet300", "--image-size", 12, "--workers", 0, "--lr", 0.01)
FROM = ("--init", "m", "--dataset", "photos", "--epochs", 0, "--workers", 0)


def load(root="photos", **spec):
    return load_data(DataSpec(str(root), **{"image_size": 28, "workers": 0} | spec), CPU)


def paths(split):
    return [Path(os.fsdecode(path)) for path in split.source.paths[split.members]]


def sides(data):
    return {path.name: name for name in ("train", "val", "test") for path in paths(getattr(data, name))}


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    return sorted(sample_folder(tmp_path_factory.mktemp("pool"), 16).glob("*/*"))


@settings(max_examples=15)
@given(st.integers(0, 10**6))
def test_no_change_of_a_folder_moves_a_picture_or_changes_the_name_of_its_answer(pool, sample_model, seed):
    rng = random.Random(seed)
    weights, sides_so_far, answers = read_weights(str(sample_model)), {}, {}
    for _ in range(3):
        # Another case or a leading underscore gives the class folders another order.
        names = rng.sample(sorted({path.parent.name for path in pool}), rng.randint(6, 10))
        spelt = {name: rng.choice([name, name.lower(), f"_{name}"]) for name in names}
        chosen = [path for path in pool if path.parent.name in spelt]
        with tempfile.TemporaryDirectory() as root:
            for path in rng.sample(chosen, len(chosen) - rng.randint(0, 15)):
                Path(root, spelt[path.parent.name]).mkdir(exist_ok=True)
                Path(root, spelt[path.parent.name], path.name).symlink_to(path)
            data = load(root, split_seed=seed, val_fraction=0.2, crop_fraction=1.0, classes=weights.card["classes"])
            assert all(sides_so_far.setdefault(name, side) == side for name, side in sides(data).items())
            model = starting_model(ModelSpec(), data, weights).eval()
            ((images, _),) = data.test.batches(1000)
            said = [model.card.classes[index] for index in model(images).argmax(1)]
            pairs = list(zip(paths(data.test), said, strict=True))
            assert all(answers.setdefault(path.name, name) == name for path, name in pairs)
            right = sum(path.resolve().parent.name == name.replace("/", "_") for path, name in pairs)
            assert evaluate(model, data.test).top1 == pytest.approx(100 * right / len(pairs))


def test_numbered_pictures_are_split_in_nearly_exact_shares_and_others_by_chance():
    for seed in range(5):
        assert abs(hold_out_by_name([f"IMG_{n:04}.jpg" for n in range(200)], 0.15, seed, "test")[0].sum() - 30) <= 2
    words = [f"{n * 7919:x}-photo.jpg" for n in range(4000)]
    assert hold_out_by_name(words, 0.15, 0, "test")[0].mean() == pytest.approx(0.15, abs=0.02)
    held, fraction = hold_out_by_name(["a.png", "b.png", "c.png"], 1e-6, 0, "test")
    assert held.sum() == 1
    assert (hold_out_by_name(["a.png", "b.png", "c.png"], fraction, 0, "test")[0] == held).all()


def test_a_model_remembers_its_split_and_its_training_pictures():
    sample_folder("photos")
    first = train("--dataset", "photos", *SMALL, "--epochs", 2, "--split-seed", 3, "--val-fraction", 0.2, "--out", "m")
    again = train(*FROM)
    assert [again[key] for key in ("top1", "val_top1", "test_images")] == [
        first[k] for k in ("top1", "val_top1", "test_images")
    ]
    assert "warnings" not in first | again

    trained_on = {path.name for path in paths(load(split_seed=3, val_fraction=0.2).train)}
    picture((9, 9, 9)).save("photos/Bag/000 first of all.png")
    shutil.move("photos", "moved")
    again = train(*FROM, "--dataset", "moved")
    assert again["test_images"] - first["test_images"] in (0, 1)
    assert "warnings" not in again
    taught = train("--dataset", "moved", *SMALL, "--epochs", 1, "--teacher", "m")
    assert "warnings" not in taught
    assert load_model("run").card.split["split_seed"] == 3

    assert train("--init", "m", "--evaluate", "moved", "--out", "a")["seen_test_images"] == len(trained_on)
    other_test = {path.name for path in paths(load("moved", split_seed=4).test)}
    assert train(*FROM, "--dataset", "moved", "--split-seed", 4)["test_images"] == len(other_test - trained_on)
    profiled = in_process(
        "profile_model.py", "m", "--dataset", "moved", "--seconds", 0.01, "--workers", 0, "--out", "b"
    )
    assert (profiled["top1"], "warnings" in profiled) == (again["top1"], False)


def test_validation_images_of_a_named_set_that_the_model_has_trained_on_give_no_accuracy(sample_model):
    flags = ("--val-fraction", 0.1, "--epochs", 0, "--limit-eval", 64)
    assert train("--init", sample_model, *flags, "--out", "next")["val_top1"] is None
    assert train("--init", "next", *flags)["val_top1"] is None


def test_a_search_keeps_the_supernets_split_when_the_folder_grows():
    sample_folder("photos")
    few = ("--calibration-images", 16, "--workers", 0)
    in_process("train_supernet.py", "--dataset", "photos", "--image-size", 12, "--epochs", 1, *few, "--out", "m")
    picture((9, 9, 9)).save("photos/Bag/000 first of all.png")
    found = in_process("search_ga.py", "--supernet", "m", "--population", 2, "--generations", 0, *few)
    assert found["test_images"] - result("m")["test_images"] in (0, 1)
    assert found["seen_test_images"] == 0


def as_release_01_wrote_it(run):
    """Take from a run what format 1 lacked."""
    content = read_tensors(f"{run}/model.pt")
    card = {
        key: value
        for key, value in content["card"].items()
        if key not in ("split", "interpolation", "squash", "untrained_head")
    }
    torch.save(content | {"format_version": 1, "card": card}, f"{run}/model.pt")
    Path(run, "config.yaml").write_text(
        re.sub(r"(split-rule|  format): .*\n", "", Path(run, "config.yaml").read_text())
    )
    Path(run, "data.json").unlink()


def test_runs_and_models_of_release_01_keep_their_splits():
    make_folder("photos", {"red": 10, "blue": 10})
    test = load(split_seed=2, split_rule="order").test
    assert [f"{path.parent.name}/{path.stem}" for path in paths(test)] == [
        "blue/5",
        "blue/8",
        "red/0",
        "red/5",
    ]  # as 0.1 chose

    sample_folder("fashion")
    first = train(
        "--dataset", "fashion", *SMALL, "--epochs", 1, "--split-seed", 2, "--split-rule", "order", "--out", "m"
    )
    as_release_01_wrote_it("m")
    again = train(*FROM, "--dataset", "fashion")
    assert (again["test_loss"], again["test_images"]) == (first["test_loss"], 20)
    assert train("--init", "m", "--evaluate", "fashion")["test_images"] == 20
    Path("fashion/Bag").rename("fashion/Purse")
    assert "missing classes: Bag; new classes: Purse" in refused("train_cifar.py", "--resume", "--out", "m")
    Path("fashion/Purse").rename("fashion/Bag")
    for _ in range(2):
        assert train("--resume", "--out", "m")["test_loss"] == first["test_loss"]


def swap_two_pictures():
    first, second = (next(Path("photos", name).iterdir()) for name in ("Bag", "Coat"))
    contents = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents[0])
    first.write_bytes(contents[1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: Path("photos/Bag").rename("photos/Zip bag"), "missing classes: Bag; new classes: Zip bag"),
        (lambda: picture((9, 9, 9)).save("photos/Bag/new.png"), "pictures, and now has"),
        (lambda: next(Path("photos/Bag").iterdir()).unlink(), "pictures, and now has"),
        (lambda: shutil.move(next(Path("photos/Bag").iterdir()), "photos/Coat"), "other labels or content"),
        (swap_two_pictures, "other labels or content"),
    ],
)
def test_a_resume_refuses_data_that_have_changed(change, message):
    sample_folder("photos", 4)
    train("--dataset", "photos", *SMALL, "--epochs", 1, "--out", "m")
    before = {path: path.read_bytes() for path in Path("m").glob("*.*")}
    change()
    assert message in refused("train_cifar.py", "--resume", "--out", "m", "--epochs", 2)
    assert {path: path.read_bytes() for path in before} == before


def test_a_detectors_validation_pictures_stay_when_others_go():
    def held_out():
        return {one.name for one in load_faces(FaceSpec(["discs"], val_fraction=0.25), 64, CPU).val}

    labels, before = make_discs(Path("discs")) / "label.txt", held_out()
    labels.write_text("\n".join(labels.read_text().splitlines()[10:]))
    assert held_out() == before - {f"an event/{number}.PNG" for number in range(5)} != set()


@pytest.mark.parametrize(
    ("train_name", "test_name"),
    [
        ("training", "testing"),
        ("train", "testing"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("Train Set", "Test Set"),
        ("TrainImages", "ValImages"),
        ("train2017", "val2017"),
        ("trainset", "eval"),
    ],
)
def test_splits_are_known_by_their_usual_names(train_name, test_name):
    make_folder(
        "photos", {f"{train_name}/red": 3, f"{train_name}/blue": 3, f"{test_name}/red": 1, f"{test_name}/blue": 1}
    )
    data = load()
    assert (data.classes, len(data.train), len(data.test), warnings_so_far()) == (["blue", "red"], 6, 2, [])


@pytest.mark.parametrize(
    ("folders", "classes", "warning"),
    [
        (["train/red", "train/blue", "test/red", "test/blue", "extra/red"], ["blue", "red"], "are not used: extra/"),
        (["bullet_train/red", "test_tube", "car"], ["bullet_train", "car", "test_tube"], None),
    ],
)
def test_no_folder_is_dropped_or_reinterpreted_unsaid(folders, classes, warning):
    make_folder("photos", dict.fromkeys(folders, 8))
    assert load().classes == classes
    assert [warning in text for text in warnings_so_far()] == ([True] if warning else [])


def test_split_names_with_no_classes_in_them_are_refused():
    make_folder("photos", {"training": 2, "testing": 2})
    with pytest.raises(UserError, match="needs train/ with a folder"):
        load()


def test_runs_inside_the_data_folder_are_no_class():
    sample_folder(".", 4)
    for out in ((), ("--out", "mine"), ()):
        run_here("train_cifar.py", "--dataset", ".", *SMALL, "--epochs", 1, *out)
    assert len(load_model("runs/train_cifar/latest").card.classes) == 10


def test_folders_that_may_be_splits_or_classes_are_refused():
    make_folder("photos", dict.fromkeys(["first/red", "first/blue", "second/red", "second/blue"], 8))
    with pytest.raises(UserError, match="may be first, second, or the folders blue, red"):
        load()
