"""Untidy folders and everyday slips give the right figure or a refusal, and never a wrong figure."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from helpers import CPU, in_process, make_folder, picture, refused
from PIL import Image
from torch import nn

from lib import api
from lib.data import DataSpec, load_data, match_classes, open_picture
from lib.detection.labels import read_labels
from lib.runs import read_results
from lib.utils import UserError

SMALL = ("--model", "lenet300", "--image-size", 8, "--workers", 0, "--epochs", 1)
OWN = """
import glob, torch
from PIL import Image
from torch.utils.data import ConcatDataset, random_split
from torchvision.datasets import ImageFolder
from torchvision.transforms import Resize

class ByPaths:
    def __init__(self):
        self.files = sorted(glob.glob("photos/*/*.png"))
    def __len__(self):
        return len(self.files)
    def __getitem__(self, index):
        return Image.open(self.files[index]).resize((8, 8)), int("red" in self.files[index])

class Opaque:
    def __len__(self):
        return len(ByPaths())
    def __getitem__(self, index):
        return ByPaths()[index]

def by_paths():
    return random_split(ByPaths(), [0.5, 0.5], torch.Generator().manual_seed(0))

def opaque():
    return random_split(Opaque(), [0.5, 0.5], torch.Generator().manual_seed(0))

def joined():
    return ConcatDataset([ImageFolder("photos", Resize((8, 8)))]), ImageFolder("only-red", Resize((8, 8)))
"""


def load(dataset, **spec):
    return load_data(DataSpec(str(dataset), image_size=8, workers=0, **spec), CPU)


def pixels_of(split):
    return {image.numpy().tobytes() for images, _ in split.batches(64) for image in images}


@pytest.mark.parametrize("function", ["by_paths", "opaque"])
def test_a_users_data_set_that_has_grown_is_not_scored_on_its_training_pictures(function):
    make_folder("photos", {"red": 20, "blue": 20})
    Path("own.py").write_text(OWN)
    before = load(f"own.py:{function}")
    trained_on = pixels_of(before.train)
    picture((30, 30, 220), 99).save("photos/blue/00.png")
    after = load(f"own.py:{function}", earlier=[before.split])
    assert after.seen_test_images > 3
    assert not pixels_of(after.test) & trained_on


def test_a_joined_data_set_has_its_parts_classes():
    make_folder("photos", {"red": 4, "blue": 4})
    make_folder("only-red", {"red": 3})
    Path("own.py").write_text(OWN)
    data = load("own.py:joined")
    assert [data.classes[data.test.label(index)] for index in range(3)] == ["red"] * 3


@pytest.mark.parametrize("names", [("{}_jpg.rf.3fa1.jpg", "{}_jpg.rf.b07c.jpg"), ("{} - Copy (2).bmp", "{} copy.jpg")])
def test_files_that_are_named_as_copies_fall_on_their_originals_side(names):
    root = make_folder("photos", {"red": 20, "blue": 20})
    for path in list(root.glob("*/*.png")):
        for name in names:
            Image.open(path).save(path.with_name(name.format(path.stem)))
    data = load(root)
    trained, tested = (
        {re.search(r"(red|blue)/\d+", split.name(place))[0] for place in range(len(split))}
        for split in (data.train, data.test)
    )
    assert len(trained) + len(tested) == len(trained | tested) == 40
    assert len(data.train) == 3 * len(trained)


@pytest.mark.parametrize(
    ("copy", "message"), [("all", "in another class too"), ("Red", "only in case"), ("red - Copy", "another class")]
)
def test_a_stray_copy_of_a_class_is_refused(copy, message):
    root = make_folder("photos", {"red": 5, "blue": 5})
    shutil.copytree(root / "red", root / copy)
    with pytest.raises(UserError, match=message):
        load(root)


def test_batches_of_classes_are_not_taken_for_classes():
    make_folder("photos", {"day1/red": 3, "day1/blue": 3, "day1/green": 3, "day2/red": 3, "day2/blue": 3})
    with pytest.raises(UserError, match="may be day1, day2"):
        load("photos")


def test_pictures_with_no_extension_are_read_and_notes_are_not():
    root = make_folder("photos", {"train/red": 3, "train/blue": 3, "val/red": 2, "val/blue": 2})
    (root / "val/red/0.png").rename(root / "val/red/download")
    (root / "val/red/1.png").rename(root / "val/red/1.png?w=500")
    (root / "val/red/README").write_text("notes")
    assert len(load(root).test) == 4


def test_a_white_drawing_on_nothing_is_not_lost():
    drawing = Image.new("RGBA", (4, 4), (0, 0, 0, 0))
    drawing.putpixel((1, 1), (255, 255, 255, 255))
    drawing.save("icon.png")
    assert [open_picture("icon.png").getpixel(place) for place in ((0, 0), (1, 1))] == [(0, 0, 0), (255, 255, 255)]


def test_a_sign_belongs_to_a_classs_name():
    assert match_classes(["A-", "b +", "T shirt"], ["A+", "B+", "t-shirt"]) == [None, 1, 2]


def test_scores_on_other_pictures_are_not_averaged():
    make_folder("photos", {"red": 10, "blue": 10})
    make_folder("new", {"red": 4, "blue": 4})
    in_process("train_cifar.py", "--dataset", "photos", *SMALL, "--out", "model")
    for number in (0, 1):
        in_process("train_cifar.py", "--init", "model", "--evaluate", "new", "--workers", 0, "--out", f"runs/{number}")
        Path(f"new/red/{number}.png").unlink()
    assert read_results("runs")["setting"].nunique() == 2


def test_boxes_that_lie_beyond_their_pictures_are_refused(discs):
    shutil.copytree(discs, "halved")
    for path in Path("halved").rglob("*.PNG"):
        Image.open(path).reduce(2).save(path)
    with pytest.raises(UserError, match="far beyond their pictures"):
        read_labels("halved")


def test_a_repeated_yolo_row_is_one_face():
    make_folder(".", {"images": 1})
    Path("labels").mkdir()
    Path("labels/0.txt").write_text("0 0.5 0.5 0.4 0.4\n0 0.5 0.5 0.4 0.4\n")
    assert len(read_labels("images")[0].faces) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--mean", 123), "divide by 255"),
        (("--std", 58), "divide by 255"),
        (("--mean", 0.9), "trained with its own"),
        (("--config", "a", "--config", "b"), "given twice"),
    ],
)
def test_flags_that_would_give_a_wrong_figure_are_refused(flags, message, lenet_run):
    assert message in refused("train_cifar.py", "--init", lenet_run, "--epochs", 0, *flags)


def test_a_loss_of_nothing_is_refused(lenet_run):
    assert "no loss" in refused("train_cifar.py", "--teacher", lenet_run, "--label-weight", 0, "--teacher-weight", 0)


def small_network():
    net = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8, momentum=None), nn.ReLU(), nn.Conv2d(8, 2, 3))
    net(torch.randn(16, 1, 8, 8))
    return net


def test_the_library_counts_a_repeated_example_once():
    with pytest.raises(UserError, match="different examples"):
        api.prune_channels(small_network(), [torch.randn(2, 1, 8, 8)] * 64)


def test_the_library_names_a_batch_that_the_network_cannot_take():
    with pytest.raises(UserError, match=r"fails on a batch of \[32\]"):
        api.prune_channels(small_network(), [(torch.arange(32), torch.randn(32, 1, 8, 8))])
