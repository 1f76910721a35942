"""Pictures that belong together stay on one side of a split, and each counts once."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import CPU, in_process, make_folder, picture, refused, sample_data
from own_models import TEST, three_classes, write_picture
from PIL import Image

from lib.data import DataSpec, load_data
from lib.data.copies import copy_pairs, joined
from lib.data.folder_splits import list_test_folder

MEMORISING = ("--model", "lenet300", "--image-size", 28, "--epochs", 12, "--augment", "none", "--batch-size", 32)
MEMORISING += ("--workers", 0, "--no-test-curve")


def loaded(folder, **spec):
    return load_data(DataSpec(str(folder), workers=0, **spec), CPU)


def sides(data, key):
    """For each split, the keys of its pictures' paths."""
    splits = filter(None, (data.train, data.val, data.test))
    return [{key(Path(split.name(place))) for place in range(len(split))} for split in splits]


def assert_apart(sets):
    assert all(sets)
    assert len(set.union(*sets)) == sum(map(len, sets))


def write_clips(root, name="clip{}", count=120):
    """The class says nothing about the picture, and a clip's frames differ too much to be copies."""
    pixels, _ = three_classes()
    for index in range(count):
        for frame in range(3):
            path = Path(root, "ab"[index % 2], name.format(index), f"{frame}.png")
            write_picture(path, (pixels[index] * (1 - frame / 10)).byte())


@pytest.mark.parametrize("name", ["clip{}", "frames/{}", "{}x/left"])
def test_a_clips_frames_stay_together_so_random_labels_score_about_chance(name):
    write_clips("clips", name)
    assert_apart(sides(loaded("clips", val_fraction=0.2), lambda path: path.parent))
    if name == "clip{}":
        found = in_process("train_cifar.py", "--dataset", "clips", *MEMORISING)
        assert found["top1_low"] < 50 < found["top1_high"]
        assert found["test_images"] == 3 * found["test_groups"]
        assert in_process("train_cifar.py", "--dataset", "clips", *MEMORISING, "--group-by", "none")["top1_low"] > 55


def test_a_few_subfolders_need_the_users_word_which_a_model_remembers():
    make_folder("pets", {"cat/tabby/red": 12, "cat/black/red": 12, "dog/pug/blue": 12, "dog/collie/blue": 12})
    assert "give --group-by subfolder if" in refused("train_cifar.py", "--dataset", "pets")
    assert_apart(sides(loaded("pets", group_by="subfolder"), lambda path: path.parent))
    small = ("--model", "lenet300", "--image-size", 8, "--epochs", 1)
    first = in_process("train_cifar.py", "--dataset", "pets", "--group-by", "none", *small, "--out", "model")
    again = in_process("train_cifar.py", "--dataset", "pets", "--init", "model", "--epochs", 0)
    assert again["test_images"] == first["test_images"]


def test_resized_and_reencoded_copies_stay_together_and_count_once():
    pixels, _ = three_classes()
    for index in range(100):
        for copy, side in enumerate((28, 40, 56, 112)):
            write_picture(
                f"copies/{'ab'[index % 2]}/{(index * 4 + copy) * 7919 % 1009}.jpg", pixels[index], (side, side)
            )
    original = {str((index * 4 + copy) * 7919 % 1009): index for index in range(100) for copy in range(4)}
    data = loaded("copies", val_fraction=0.2)
    assert_apart(originals := sides(data, lambda path: original[path.stem]))
    assert len(data.test) == len(originals[2]) == data.left_out["repeated_test_images"] / 3
    found = in_process("train_cifar.py", "--dataset", "copies", *MEMORISING, "--test-fraction", 0.4)
    assert found["top1_low"] < 50 < found["top1_high"]


def test_a_test_picture_that_is_copied_200_times_counts_once(user):
    shutil.copytree(user.photos / "test", "test")
    for copy in range(200):
        name = ("bag", "coat", "shirt")[user.labels[TEST[0]]]
        write_picture(f"test/{name}/copy{copy}.png", user.pixels[TEST[0]], (28 + copy % 2 * copy,) * 2)
    found = in_process("train_cifar.py", "--init", user.bare, *user.flags(), "--evaluate", "test")
    assert (found["test_images"], found["repeated_test_images"]) == (len(TEST), 200)
    assert found["top1"] == pytest.approx(user.top1)


def test_copies_of_training_pictures_in_the_users_own_test_folder_are_never_scored(user):
    shutil.copytree(user.photos, "photos")
    for path in sorted(Path("photos/train/bag").iterdir())[:20]:
        Image.open(path).resize((64, 64)).save(f"photos/test/bag/again-{path.stem}.jpg")
    trained = in_process("train_cifar.py", "--dataset", "photos", *MEMORISING, "--epochs", 1, "--out", "model")
    evaluated = in_process("train_cifar.py", "--init", "model", "--evaluate", "photos/test")
    for found in (trained, evaluated):
        assert (found["test_images"], found["seen_test_images"]) == (len(TEST), 20)


def test_photos_from_a_fixed_camera_are_no_copies_and_a_small_flaw_tells_two_apart():
    rng, belt = np.random.default_rng(0), np.asarray(picture((128,) * 3, size=(6, 6)).resize((96, 96)), int) * 4 - 384
    for name in ("sound", "flawed"):
        Path("parts", name).mkdir(parents=True)
        for number in range(40):
            pixels = belt + rng.integers(-2, 3, belt.shape)
            pixels[2 * number :][:5, 40:45] += 100 * (name == "flawed")
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(f"parts/{name}/{number}.png")
    data = loaded("parts")
    assert (len(data.train) + len(data.test), data.test.independent_share) == (80, 1)
    assert {data.test.label(place) for place in range(len(data.test))} == {0, 1}


def test_the_sorted_search_finds_the_copies_among_thousands_and_joins_few_others():
    images = sample_data().train.images[:3000, :, :, 0]
    for index, pixels in enumerate(images):
        write_picture(f"all/one/{index}.png", pixels)
    for index, pixels in enumerate(images[:200]):
        write_picture(f"all/one/{index}.jpg", pixels, (40 + index,) * 2)
    listing = list_test_folder(DataSpec("all", workers=0, find_groups=False)).listings["test"]
    originals = joined(len(listing), copy_pairs(listing, np.zeros(len(listing), bool), 0))
    by_name = dict(zip(listing.names(), originals, strict=True))
    assert sum(by_name[f"{index}.jpg"] == by_name[f"{index}.png"] for index in range(200)) >= 198
    assert len(set(originals)) > 0.99 * len(images)


@pytest.mark.parametrize("mask", ["masks/{}.png", "Ground Truth/{}.png", "{}_mask.png"])
def test_masks_beside_the_pictures_are_refused_by_name(mask):
    make_folder("scans", {"red": 8, "blue": 8})
    for number in range(8):
        write_picture(Path("scans/red", mask.format(number)), torch.full((4, 4), number).byte())
    assert f"scans/red/{mask.format(0).partition('/')[0]}" in refused("train_cifar.py", "--dataset", "scans")


def test_a_model_that_learnt_from_divided_clips_is_not_scored_on_their_other_frames():
    """It is trained as release 0.3 did, which split every picture by its own name."""
    write_clips("clips", count=40)
    old = ("--dataset", "clips", *MEMORISING, "--epochs", 1, "--no-find-groups")
    before = in_process("train_cifar.py", *old, "--limit-train", 20, "--out", "old")
    learnt = sides(loaded("clips", find_groups=False, limit_train=20), lambda path: path.parent)[0]
    in_process("train_cifar.py", "--init", "old", "--evaluate", "clips")
    scored = {Path(line.partition(",")[0]).parent for line in Path("run/predictions.csv").read_text().splitlines()[1:]}
    assert len(scored) == 40 - len(learnt)
    assert not {path.name for path in scored} & {path.name for path in learnt}

    config = Path("old/config.yaml")
    settings = [line for line in config.read_text().splitlines() if not line.startswith("find-groups")]
    config.write_text("\n".join(settings).replace("format: 4", "format: 3"))
    assert (
        in_process("train_cifar.py", "--resume", "--out", "old", "--epochs", 2)["test_images"] == before["test_images"]
    )
