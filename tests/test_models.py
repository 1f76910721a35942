"""The catalogue of networks, and their model files."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from helpers import CPU, randomise_norms, sample_data

from lib.checkpoint import load_model, save_model
from lib.layers import recalibrate
from lib.models import Card, ModelSpec, build, starting_model, to_device
from lib.profiling import count
from lib.utils import UserError


def network(name, channels=3, size=32, **options):
    return build(Card(name, list("0123456789"), size, [0.4] * channels, [0.2] * channels, options=options))


@pytest.mark.parametrize(
    ("name", "channels", "size", "published"),
    [
        ("lenet300", 1, 28, 0.267),  # millions, from Han et al. 2015
        ("lenet5", 1, 28, 0.431),
        ("resnet20", 3, 32, 0.27),  # He et al. 2016
        ("resnet32", 3, 32, 0.46),
        ("resnet56", 3, 32, 0.85),
        ("resnet110", 3, 32, 1.7),
        ("wrn-40-2", 3, 32, 2.2),  # Zagoruyko and Komodakis 2016
        ("wrn-28-10", 3, 32, 36.5),
    ],
)
def test_parameter_counts_are_the_published_ones(name, channels, size, published):
    with torch.device("meta"):
        millions = sum(p.numel() for p in network(name, channels, size).parameters()) / 1e6
    assert round(millions, len(str(published).partition(".")[2])) == published


@pytest.mark.parametrize("name", ["vgg11", "vgg13", "vgg16", "vgg19"])
def test_vgg_has_torchvisions_convolutions(name):
    with torch.device("meta"):
        nets = network(name).net, torchvision.models.get_model(name)
    ours, theirs = ({i: p.shape for i, p in enumerate(p for p in net.parameters() if p.ndim == 4)} for net in nets)
    assert ours == theirs


@pytest.mark.parametrize(
    ("name", "size", "options"),
    [
        ("lenet300", 28, {"batchnorm": True}),
        ("lenet5", 28, {"head": "cosine", "cosine_scale": 100.0}),
        ("resnet20", 28, {"batchnorm": False}),
        ("resnet20", 33, {"shortcut": "projection"}),
        ("resnet20", 32, {"shortcut": "none", "head_dropout": 0.2}),
        ("resnet18-cifar", 16, {}),
        ("resnet50-cifar", 8, {}),
        ("wrn-10-0.5", 28, {"dropout": 0.3}),
        ("vgg11", 28, {"batchnorm": False}),
        ("alexnet-bn", 28, {}),
        ("alexnet-bn", 224, {}),
        ("fastnet", 28, {"widths": [16, 24]}),
        ("mobilenet_v2", 32, {}),
        ("squeezenet1_1", 32, {}),
    ],
)
def test_a_model_learns_in_every_layer_and_returns_from_its_file(name, size, options):
    torch.manual_seed(0)
    model, images = to_device(network(name, size=size, **options), CPU), torch.rand(3, 3, size, size)
    F.cross_entropy(model(images), torch.arange(3)).backward()
    assert all(p.grad.any() for p in model.parameters() if p.requires_grad and p.ndim > 1)
    save_model(model, "model.pt")
    assert torch.load("model.pt", weights_only=True)["format_version"] == 4
    loaded = load_model("model.pt")
    assert not loaded.training
    torch.testing.assert_close(loaded(images), model.eval()(images), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("channels", [1, 3])
def test_normalisation_is_inside_and_grey_or_rgb_both_do(channels):
    model, grey = network("lenet5", channels), torch.rand(2, 1, 32, 32)
    expected = model.net((grey.expand(-1, channels, -1, -1) - 0.4) / 0.2)
    for images in (grey, grey.expand(-1, 3, -1, -1)):
        torch.testing.assert_close(model(images), expected)


def test_fastnets_stem_whitens_patches():
    model = starting_model(ModelSpec("fastnet"), sample_data())
    responses = model.net.stem(model.normalise(next(sample_data().test.batches(500))[0])).movedim(1, 0).flatten(1)
    torch.testing.assert_close(torch.cov(responses[:4]), torch.eye(4), rtol=0, atol=0.1)


def test_recalibration_averages_the_batches_statistics():
    model, batches = randomise_norms(network("resnet20")), torch.rand(3, 4, 3, 8, 8)
    recalibrate(model, batches)
    features = torch.stack([model.net.conv1(model.normalise(batch)) for batch in batches])
    torch.testing.assert_close(model.net.bn1.running_mean, features.mean((0, 1, 3, 4)))
    torch.testing.assert_close(model.net.bn1.running_var, features.var((1, 3, 4)).mean(0))
    assert model.net.bn1.momentum == 0.1


def test_zeros_are_counted():
    model = network("lenet5", 1, 28)
    model.net.conv2.weight.data[:10] = 0  # 10 filters of 20x5x5, each at 8x8 places
    counted = count(model, model.example())
    assert (counted["macs"], counted["effective_macs"]) == (2_293_000, 2_293_000 - 5000 * 64)
    assert (counted["prunable_params"], counted["sparsity"]) == (430_500, 5000 / 430_500)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("resnet-20", {}, "did you mean resnet20"),
        ("wrn-20-2", {}, r"6n\+4"),
        ("resnet20", {"dropout": 0.1}, "no option --dropout"),
        ("torchvision:alexnet", {}, "cannot take images of 3x32x32"),
    ],
)
def test_a_wrong_model_is_explained(name, options, message):
    with pytest.raises(UserError, match=message):
        to_device(network(name, **options), CPU)
