"""A model gets the input that it was made for, from its own library's loader and preprocessing, or is refused."""

import json
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import torchvision
from helpers import CPU, in_process, make_folder, refused
from huggingface_hub.errors import LocalEntryNotFoundError
from PIL import Image
from safetensors.torch import save_file

from lib.checkpoint import load_model, save_model
from lib.models import read_weights
from lib.models.from_timm import timm_facts
from lib.tasks import PictureSpec, StartSpec, read_start, trained_classifier
from lib.utils import UserError

transformers = pytest.importorskip("transformers")
SHAPES = ((301, 200), (97, 233), (64, 64))


def photo(shape):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8))


def opened(source):
    """The model as --predict has it."""
    return trained_classifier(PictureSpec(), read_start(StartSpec(init=str(source))), CPU)


def input_of(model, picture):
    return model.normalise(model.card.view.of_picture(picture).permute(2, 0, 1)[None] / 255)


def small_transformers_model(kind):
    settings = {
        "poolformer": {"depths": [1] * 4, "hidden_sizes": [8] * 4},
        "levit": {"depths": [1] * 3, "hidden_sizes": [32] * 3, "num_attention_heads": [1] * 3, "key_dim": [16] * 3},
        "convnext": {"depths": [1] * 4, "hidden_sizes": [8] * 4},
        "vit": {"num_hidden_layers": 1, "hidden_size": 12, "intermediate_size": 8, "num_attention_heads": 2},
    }[kind]
    config = transformers.AutoConfig.for_model(kind, **settings, architectures=[], id2label={0: "red", 1: "blue"})
    return transformers.AutoModelForImageClassification.from_config(config).eval()


@pytest.mark.parametrize(
    ("kind", "processor"), [("poolformer", "PoolFormer"), ("levit", "Levit"), ("convnext", "ConvNext"), ("vit", "ViT")]
)
def test_a_transformers_model_gets_its_processors_pixels(kind, processor):
    (net := small_transformers_model(kind)).save_pretrained("net")
    getattr(transformers, f"{processor}ImageProcessorPil")().save_pretrained("net")
    theirs, model = getattr(transformers, f"{processor}ImageProcessorPil").from_pretrained("net"), opened("net")
    for picture in map(photo, SHAPES):
        wanted = theirs(picture, return_tensors="pt").pixel_values
        torch.testing.assert_close(input_of(model, picture), wanted, atol=1e-5, rtol=0)
    torch.testing.assert_close(model.net(wanted).logits, net(wanted).logits)


def write_timm_model(name, tensors=None, **settings):
    net = timm.create_model(name, num_classes=2).eval()
    Path("net").mkdir()
    save_file(tensors or net.state_dict(), "net/model.safetensors")
    settings = net.pretrained_cfg | settings
    config = {"architecture": name, "num_classes": 2, "label_names": ["red", "blue"], "pretrained_cfg": settings}
    Path("net/config.json").write_text(json.dumps(config))
    return settings


@pytest.mark.parametrize("mode", ["center", "border", "squash"])
@pytest.mark.parametrize("size", [(48, 48), (40, 72)])
def test_timms_crop_modes_and_oblong_inputs_give_timms_pixels(mode, size):
    settings = write_timm_model("test_resnet", input_size=(3, *size), crop_mode=mode, crop_pct=0.9)
    transform, model = timm.data.create_transform(**timm.data.resolve_data_config(settings)), opened("net")
    for picture in map(photo, SHAPES):
        torch.testing.assert_close(input_of(model, picture)[0], transform(picture), atol=1e-5, rtol=0)


def test_weights_under_older_names_load_through_timms_own_filter():
    net = timm.create_model("levit_128s", num_classes=2).eval()
    published = {key: tensor.clone() for key, tensor in net.state_dict().items()}
    indices = {name: buffer for name, buffer in net.named_buffers() if name.endswith("attention_bias_idxs")}
    assert indices.keys() - published.keys()  # the published file has them, and today's network does not store them
    write_timm_model("levit_128s", published | indices)
    image = torch.rand(1, 3, 224, 224)
    torch.testing.assert_close(opened("net").net(image), net(image), atol=1e-4, rtol=1e-4)


def test_label_names_by_index_are_read_in_index_order():
    assert timm_facts({"label_names": {"10": "k"} | dict(zip("9876543210", "jihgfedcba", strict=True))})[
        "classes"
    ] == list("abcdefghijk")


def test_offline_a_missing_preprocessor_is_not_taken_for_no_preprocessor(monkeypatch):
    small_transformers_model("vit").save_pretrained("net")

    def cached(_, name):
        if not Path("net", name).exists():
            raise LocalEntryNotFoundError(name)
        return str(Path("net", name))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", cached)
    with pytest.raises(UserError, match=r"cannot get preprocessor_config\.json"):
        read_weights("hf:some/net")


def test_a_bare_file_gets_the_normalisation_that_its_name_implies_or_is_refused():
    make_folder("photos", {"red": 4, "blue": 4})
    torch.save(torchvision.models.shufflenet_v2_x0_5().state_dict(), "published.pth")
    data = ("--dataset", "photos", "--epochs", 0, "--workers", 0)
    in_process("train_cifar.py", "--init", "published.pth", "--model", "shufflenet_v2_x0_5", *data)
    card, wanted = load_model("run").card, torchvision.models.ShuffleNet_V2_X0_5_Weights.DEFAULT.transforms()
    assert (card.mean, card.std, card.image_size) == (wanted.mean, wanted.std, 224)

    in_process("train_cifar.py", "--model", "lenet300", "--image-size", 8, *data)
    torch.save(load_model("run").net.state_dict(), "own.pth")
    line = refused("train_cifar.py", "--init", "own.pth", "--model", "lenet300", *data)
    assert "give its --mean, --std, --image-size" in line


def test_a_masked_autoencoder_sees_all_its_patches():
    config = transformers.ViTMAEConfig(hidden_size=12, num_hidden_layers=1, num_attention_heads=2, image_size=32)
    transformers.ViTMAEModel(config).save_pretrained("net")
    transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained("net")
    make_folder("photos", {"red": 4, "blue": 4})
    in_process("train_cifar.py", "--init", "net", "--dataset", "photos", "--epochs", 0, "--workers", 0)
    images = torch.rand(1, 3, 32, 32, requires_grad=True)
    load_model("run")(images).square().sum().backward()
    assert images.grad.unfold(2, 16, 16).unfold(3, 16, 16).abs().sum((0, 1, 4, 5)).all()


def test_a_network_that_is_random_in_eval_mode_is_refused():
    Path("mine.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Linear):\n"
        "    def __init__(self): super().__init__(784, 10)\n"
        "    def forward(self, x): return super().forward(nn.functional.dropout(x.flatten(1)))\n"
    )
    assert "other outputs on each pass" in refused("train_cifar.py", "--model", "mine.py:Net")


def test_a_model_file_with_transformers_older_names_opens():
    from safetensors.torch import load_file

    small_transformers_model("vit").save_pretrained("net")  # which writes the names of the published checkpoints
    transformers.ViTImageProcessorPil().save_pretrained("net")
    save_model(model := opened("net"), "model.pt")
    content, older = torch.load("model.pt"), load_file("net/model.safetensors")
    if older.keys() == content["state_dict"].keys():
        pytest.skip("this version of transformers has not renamed ViT's tensors")
    torch.save(content | {"state_dict": older}, "model.pt")
    image = torch.rand(1, 3, 224, 224)
    torch.testing.assert_close(load_model("model.pt")(image), model(image))
