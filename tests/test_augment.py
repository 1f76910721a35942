"""Batch augmentation against torchvision's per-image functions, and the order of training batches."""

import dataclasses

import pytest
import torch
import torchvision.transforms.functional as TF
from helpers import assert_identical, sample_data
from hypothesis import given
from hypothesis import strategies as st

from lib.classification import with_tta
from lib.data import BatchSpec, TrainingBatches, augment
from lib.data.splits import MemorySplit


def draws(seed, *shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


@given(st.integers(0, 99), st.integers(1, 4), st.booleans(), st.sampled_from([1, 3]))
def test_shift_and_flip_is_pad_crop_and_flip(seed, shift, reflect, channels):
    images, noise = (draws(seed, 5, channels, 9, 9) * 255).byte(), draws(seed + 1, 5, 3)
    flips = noise[:, 2] < 0.5
    outputs = augment.shift_and_flip(images, noise, flips, shift, reflect)
    for image, (top, left), flip, output in zip(images, noise[:, :2] * (2 * shift + 1), flips, outputs, strict=True):
        crop = TF.crop(
            TF.pad(image, shift, padding_mode="reflect" if reflect else "constant"), int(top), int(left), 9, 9
        )
        assert torch.equal(output, TF.hflip(crop) if flip else crop)


@given(st.integers(0, 99))
def test_colour_jitter_is_torchvisions(seed):
    images, factors, turns = draws(seed, 4, 3, 8, 8), 0.6 + 0.8 * draws(seed + 1, 3, 4), draws(seed + 2, 4) / 5 - 0.1
    for index, output in enumerate(augment.jitter(images, *factors, turns)):
        brightness, contrast, saturation = factors[:, index].tolist()
        expected = TF.adjust_saturation(
            TF.adjust_contrast(TF.adjust_brightness(images[index], brightness), contrast), saturation
        )
        torch.testing.assert_close(output, TF.adjust_hue(expected, turns[index].item()), rtol=0, atol=2e-4)


def test_blur_is_torchvisions():
    images, sigmas = draws(0, 3, 3, 40, 40), [0.1, 0.9, 2.0]
    expected = [TF.gaussian_blur(image, 5, sigma) for image, sigma in zip(images, sigmas, strict=True)]
    torch.testing.assert_close(augment.blur(images, torch.tensor(sigmas)), torch.stack(expected))


def test_cutout_blanks_a_whole_square_of_a_third_of_the_side():
    blanked = augment.cutout(torch.ones(200, 1, 30, 30), draws(0, 200, 2)) == 0
    assert blanked.sum((1, 2, 3)).tolist() == [100] * 200
    assert blanked.any(0).float().mean() > 0.95


def test_resized_crops_cover_80_to_100_percent():
    ramps = torch.stack(torch.meshgrid(torch.linspace(0, 1, 64), torch.linspace(0, 1, 64), indexing="ij"))
    crops = augment.resized_crop(ramps.expand(300, 2, 64, 64), draws(0, 300, 4), 0.8)
    areas = (crops.amax((2, 3)) - crops.amin((2, 3))).prod(1)
    assert 0.79 < areas.min() < 0.82
    assert 0.98 < areas.max() <= 1


def numbered(count):
    """Copies of one image, each labelled with its index."""
    image = (draws(0, 1, 28, 28, 1) * 255).byte()
    return dataclasses.replace(sample_data(), train=MemorySplit(image.repeat(count, 1, 1, 1), torch.arange(count), 28))


def whole_epoch(batches, epoch, start=0):
    return [torch.cat(parts) for parts in zip(*batches.epoch(epoch, start), strict=True)]


@pytest.mark.parametrize("kind", ["standard", "hard"])
def test_an_epoch_shows_every_image_with_draws_of_its_own_and_can_start_anywhere(kind):
    batches = TrainingBatches(numbered(50), BatchSpec(16, augment=kind))
    images, labels = whole_epoch(batches, 0)
    assert sorted(labels[:50].tolist()) == list(range(50))
    assert len(labels) == 64
    assert len(images[:16].unique(dim=0)) > 12
    assert 0 <= images.min() < images.max() <= 1
    assert_identical(whole_epoch(batches, 0, start=2), [images[32:], labels[32:]])
    assert not torch.equal(whole_epoch(batches, 1)[1], labels)


def test_alternating_flips_mirror_each_image_from_one_epoch_to_the_next():
    batches = TrainingBatches(numbered(32), BatchSpec(16, shift=0, flip="alternate"))
    first, second = (images[labels.argsort()] for images, labels in (whole_epoch(batches, e) for e in (0, 1)))
    assert torch.equal(first.flip(3), second)
    assert len(first.unique(dim=0)) == 2


def test_digits_are_not_mirrored():
    batches = TrainingBatches(dataclasses.replace(numbered(32), flips=False), BatchSpec(16, shift=0))
    assert len(whole_epoch(batches, 0)[0].unique(dim=0)) == 1


def test_early_epochs_use_the_early_size():
    batches = TrainingBatches(numbered(32), BatchSpec(16, early_size=20, early_epochs=1.5))
    assert [images.shape[-1] for epoch in (0, 1) for images, _ in batches.epoch(epoch)] == [20, 20, 20, 28]


def test_a_batch_larger_than_the_data_is_cut():
    assert TrainingBatches(numbered(32), BatchSpec(64)).batch_size == 32


def test_test_time_augmentation_weighs_six_views():
    spot = torch.zeros(1, 1, 9, 9)
    spot[0, 0, 4, 2] = 1
    mean = with_tta(lambda images: images)(spot)[0, 0]
    weights = {tuple(place): mean[tuple(place)].item() for place in mean.nonzero().tolist()}
    assert weights == {(4, 2): 1 / 4, (4, 6): 1 / 4, (5, 3): 1 / 8, (5, 5): 1 / 8, (3, 1): 1 / 8, (3, 7): 1 / 8}
