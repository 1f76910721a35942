"""WebDataset shards, against the same pictures in folders."""

import io
import json
import random
import tarfile
from pathlib import Path

import pytest
import torch
from helpers import CPU, assert_identical, last_state, make_folder, result, run_here, run_script

from lib.data import DataSpec, load_data
from lib.utils import UserError

CLASSES = ["blue", "red"]
TRAINING = ("--dataset", "shards", "--model", "lenet5", "--image-size", 16, "--batch-size", 6, "--epochs", 2)


def write_shard(path, files, mode="w"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def samples(pictures, label=lambda name: {"cls": b"%d" % CLASSES.index(name)}, extension="png"):
    parts = {f"{p.parent.name}/{p.stem}": {extension: p.read_bytes(), **label(p.parent.name)} for p in pictures}
    return {f"{key}.{ending}": content for key, own in parts.items() for ending, content in own.items()}


@pytest.fixture(autouse=True)
def pictures(monkeypatch):
    """Writes photos/, and the same pictures to shards/ in shards of 1 to 14. Returns the training ones."""
    monkeypatch.setenv("TORCH_HOME", str(Path("cache").resolve()))
    root = make_folder("photos", {"train/blue": 11, "train/red": 9, "val/blue": 3, "val/red": 4})
    train, val = (sorted(root.glob(f"{split}/*/*.png")) for split in ("train", "val"))
    for number, part in enumerate((train[:1], train[1:15], train[15:])):
        write_shard(f"shards/train/{number}.tar", samples(part))
    write_shard("shards/imagenet-validation-0.tar", samples(val))
    Path("shards/classes.txt").write_text("blue\nred\n")
    return train


def load(root="shards", **spec):
    return load_data(DataSpec(root, **{"image_size": 16, "workers": 0} | spec), CPU)


def everything(split):
    return [torch.cat(parts) for parts in zip(*split.batches(4), strict=True)]


def test_shards_read_as_the_same_pictures_in_folders_do():
    shards, folders = load(workers=2), load("photos")
    assert shards.classes == folders.classes
    assert_identical(*([everything(data.train), everything(data.test)] for data in (shards, folders)))


@pytest.mark.parametrize(
    "label",
    [
        lambda name: {"CLS": f"\ufeff{CLASSES.index(name)}\r\n".encode()},
        lambda name: {"cls": name.encode()},
        lambda name: {"json": json.dumps({"label": CLASSES.index(name), "width": 40}).encode()},
    ],
)
def test_labels_and_class_files_read_as_people_save_them(label, pictures):
    write_shard("other/train.TAR", samples(pictures, label, "PNG"))
    write_shard("other/test.tar", samples(sorted(Path("photos/val").glob("*/*")), label))
    Path("other/classes.txt").write_bytes("\ufeffblue \r\nred\r\n\r\n".encode())
    assert load("other").classes == CLASSES
    assert_identical(everything(load("other").train), everything(load("photos").train))


def test_a_picture_keeps_its_split_however_it_is_sharded(pictures):
    write_shard("one/all.tar", samples(pictures))
    for number, picture in enumerate(random.Random(0).sample(pictures, len(pictures))):
        write_shard(f"many/{number}.tar", samples([picture]))
    one, many = (everything(load(root, test_fraction=0.3).test)[0].sum((1, 2, 3)).tolist() for root in ("one", "many"))
    assert sorted(one) == sorted(many) != []


@pytest.mark.parametrize("share", [0, 0.01, 0.3, 0.5])
def test_a_shard_that_breaks_off_is_named_even_if_it_was_whole_before(share):
    load()
    shard = Path("shards/train/1.tar")
    shard.write_bytes(shard.read_bytes()[: int(shard.stat().st_size * share) // 512 * 512])
    with pytest.raises(UserError, match=r"shard shards/train/1\.tar is damaged"):
        load()


def test_a_damaged_header_does_not_pass_for_the_end():
    with tarfile.open("shards/train/1.tar") as archive:
        offset = archive.getmembers()[4].offset
    with open("shards/train/1.tar", "r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 512)
    with pytest.raises(UserError, match=f"1.tar is damaged .*{offset:,}"):
        load()


@pytest.mark.parametrize(
    ("files", "mode", "message"),
    [
        ({"a.png": b"", "a.cls": b"0"}, "w:gz", "is compressed"),
        ({"a.png": b""}, "w", "a has no label"),
        ({"a.cls": b"0"}, "w", "a has 0 pictures"),
        ({"a.png": b"", "a.json": b"{}"}, "w", "a.json has no label"),
        ({"a.png": b"", "a.cls": b"2"}, "w", "label 2, which is none of its 2 classes"),
        ({"a.png": b"", "a.cls": b"-2"}, "w", "label -2"),
    ],
)
def test_a_shard_that_cannot_be_used_is_named_with_the_cause(files, mode, message):
    write_shard("shards/train/bad.tar", files, mode)
    with pytest.raises(UserError, match=f"bad.tar.*{message}"):
        load()


def test_an_unreadable_picture_is_counted_and_left_out():
    write_shard("shards/imagenet-validation-1.tar", {"torn.jpg": b"no picture", "torn.cls": b"0"})
    done = run_here("train_cifar.py", *TRAINING, "--workers", 0, "--out", "run")
    assert "imagenet-validation-1.tar/torn.jpg" in done.stdout
    assert (result("run")["test_images"], result("run")["unreadable_images"]) == (7, 1)


def test_more_ranks_than_shards_count_each_picture_once_and_resume_exactly():
    flags = (*TRAINING, "--eval-batch-size", 2, "--workers", 0)
    run_script("train_cifar.py", *flags, "--out", "whole", processes=2)
    run_script("train_cifar.py", *flags, "--max-steps", 5, "--out", "parts", processes=2)
    run_script("train_cifar.py", "--resume", "--max-steps", 99, "--out", "parts", processes=2)
    assert result("whole")["test_images"] == 7
    assert_identical(*(last_state(name)["stepper"]["model"] for name in ("whole", "parts")))


def test_the_split_in_a_shards_name_holds_at_any_depth(pictures):
    write_shard("hub/data/train-00000-of-00001.tar", samples(pictures))
    write_shard("hub/data/test-00000-of-00001.tar", samples(sorted(Path("photos/val").glob("*/*"))))
    data = load("hub")
    assert (len(data.train), len(data.test)) == (20, 7)


def test_a_null_label_is_no_class(pictures):
    def labelled(name):
        return {"json": json.dumps({"label": name}).encode()}

    write_shard("hub/train-0.tar", samples(pictures[:-2], labelled) | samples(pictures[-2:], lambda _: labelled(None)))
    write_shard("hub/validation-0.tar", samples(sorted(Path("photos/val").glob("*/*")), labelled))
    write_shard("hub/test-0.tar", samples(pictures[:3], lambda _: labelled(None)))
    data = load("hub")
    assert (data.classes, len(data.train), len(data.test)) == (CLASSES, 18, 7)
