"""Named data sets, their splits, and users' own."""

import urllib.error
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import CPU, assert_identical, sample_data

from lib.data import BatchSpec, DataSpec, TrainingBatches, load_data
from lib.utils import Rows, UserError


def pictures(split):
    return {image.numpy().tobytes() for image in split.images}


def test_the_sample_is_balanced():
    data = sample_data()
    assert data.train.labels.bincount().tolist() == [600] * 10
    assert data.test.labels.bincount().tolist() == [100] * 10


def test_the_sample_is_real_fashion_mnist(real_data):
    full, data = sample_data(dataset="fashion-mnist", data_dir=real_data("FashionMNIST").parent), sample_data()
    assert pictures(data.train) < pictures(full.train)
    assert pictures(data.test) < pictures(full.test)
    assert data.classes == full.classes


@pytest.mark.parametrize(
    ("name", "folder", "count"),
    [
        ("mnist", "MNIST", 60_000),
        ("fashion-mnist", "FashionMNIST", 60_000),
        ("cifar10", "cifar-10-batches-bin", 50_000),
    ],
)
def test_named_sets_have_their_published_statistics(real_data, name, folder, count):
    data = load_data(DataSpec(name, data_dir=real_data(folder).parent), CPU)
    assert (len(data.train), len(data.test), data.flips) == (count, 10_000, name != "mnist")
    std, mean = torch.std_mean(data.train.images[::7] / 255, (0, 1, 2))
    assert [*mean.tolist(), *std.tolist()] == pytest.approx([*data.mean, *data.std], abs=0.005)


def test_validation_images_are_held_out_and_limits_do_not_move_them():
    data, limited = sample_data(val_fraction=0.1), sample_data(val_fraction=0.1, limit_train=100, limit_eval=50)
    assert (len(data.train), len(data.val), len(limited.train), len(limited.val)) == (5400, 600, 100, 50)
    assert not pictures(data.train) & pictures(data.val)
    assert pictures(limited.val) < pictures(data.val) != pictures(sample_data(val_fraction=0.1, split_seed=1).val)


def test_cifar100_is_read_from_its_binary_layout():
    planes = np.random.default_rng(0).integers(0, 256, (3, 3, 32, 32), np.uint8)
    Path("cifar-100-binary").mkdir()
    for split in ("train", "test"):
        records = (bytes([7, fine]) + image.tobytes() for fine, image in zip((99, 0, 42), planes, strict=True))
        Path(f"cifar-100-binary/{split}.bin").write_bytes(b"".join(records))
    data = load_data(DataSpec("cifar100", data_dir="."), CPU)
    assert_identical(next(data.test.batches(3)), (torch.from_numpy(planes) / 255, torch.tensor([99, 0, 42])))
    assert len(data.classes) == 100

    Path("cifar-100-binary/test.bin").write_bytes(bytes(3000))
    with pytest.raises(UserError, match=r"test\.bin is missing or cut short"):
        load_data(DataSpec("cifar100", data_dir="."), CPU)


@pytest.mark.parametrize(
    ("name", "advice"), [("mnist", "in here/MNIST/raw"), ("cifar10", "cifar-10-binary.tar.gz in here")]
)
def test_with_no_network_it_says_what_to_put_where(monkeypatch, name, advice):
    def offline(*_, **__):
        raise urllib.error.URLError("no network")

    monkeypatch.setattr("urllib.request.urlopen", offline)
    with pytest.raises(UserError, match=advice):
        load_data(DataSpec(name, data_dir="here"), CPU)


def test_a_mistyped_name_gets_the_nearest():
    with pytest.raises(UserError, match="did you mean cifar10"):
        load_data(DataSpec("cifar-10"), CPU)


OWN = """
import torch
from torchvision import datasets, transforms as T

def fake(transform):
    return datasets.FakeData(12, (3, 8, 8), 3, transform)

def good():
    return fake(T.Compose([T.ToTensor(), lambda image: image * torch.rand(1)])), fake(None)

def normalised():
    return fake(T.Compose([T.ToTensor(), T.Normalize(0.5, 0.2)])), fake(None)

def loaders():
    return [torch.utils.data.DataLoader(fake(None))] * 2
"""


def test_own_transforms_are_seeded_by_the_epoch():
    Path("mine.py").write_text(OWN)
    data = load_data(DataSpec("mine.py:good", workers=0), CPU)
    batches = TrainingBatches(data, BatchSpec(12))
    (first, _), (again, _), (later, _) = (next(batches.epoch(epoch)) for epoch in (0, 0, 1))
    assert (data.classes, first.shape) == (["0", "1", "2"], (12, 3, 8, 8))
    assert torch.equal(first, again)
    assert abs(first.sum() - later.sum()) > 1


@pytest.mark.parametrize(
    ("name", "message"),
    [("normalised", "drop its Normalize"), ("loaders", "not loaders"), ("goood", "did you mean good")],
)
def test_wrong_data_of_ones_own_is_explained(name, message):
    Path("mine.py").write_text(OWN)
    with pytest.raises(UserError, match=message):
        load_data(DataSpec(f"mine.py:{name}"), CPU)


def test_a_batch_above_the_number_of_images_is_cut_to_that():
    ((images, _),) = TrainingBatches(sample_data(limit_train=40), BatchSpec(6001)).epoch(0)
    assert len(images) == 40


def test_rows_of_unequal_batches_join_as_in_torch_cat_though_some_are_missing():
    batches, rows = torch.arange(42.0).view(7, 3, 2).split(3), Rows(most=9)
    for batch in batches:
        rows.append(batch)
    assert rows.joined().equal(torch.cat(batches))
