"""Small networks, checkpoints and folders as users have them, made from the bundled sample with plain PyTorch."""

from pathlib import Path
from types import SimpleNamespace

import torch
from helpers import sample_data
from PIL import Image
from torch import nn

NETWORK = """from torch import nn


def build(outputs=3, last=nn.Identity):
    block = lambda inputs, width: [nn.Conv2d(inputs, width, 3, 2, 1), nn.BatchNorm2d(width), nn.ReLU()]
    head = nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(128, outputs), last()
    return nn.Sequential(*block(3, 16), *block(16, 32), *head)


def one_logit():
    return build(1)


def one_probability():
    return build(1, lambda: nn.Sequential(nn.Sigmoid(), nn.Flatten(0)))


def with_softmax():
    return build(3, lambda: nn.Softmax(1))


def with_sigmoids():
    return build(3, nn.Sigmoid)


def oblong():
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 14 * 28, 3))
"""
VIEW = ("--mean", 0.5, "--std", 0.5, "--image-size", 28, "--crop-fraction", 1)
NAMES = ["bag", "coat", "shirt"]
TRAIN, TEST = range(450), range(450, 750)


def three_classes():
    """The pixels and the labels of bags, coats and shirts."""
    split = sample_data().train
    chosen = torch.isin(split.labels, torch.tensor([8, 4, 6])).nonzero()[:750, 0]
    labels = torch.tensor([(8, 4, 6).index(label) for label in split.labels[chosen].tolist()])
    return split.images[chosen, :, :, 0], labels


def write_picture(path, pixels, size=(28, 28), **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.numpy()).resize(size).save(path, **options)


def write_folder(root, names=NAMES, size=(28, 28), indices=(*TRAIN, *TEST)):
    pixels, labels = three_classes()
    for index in indices:
        split = "train" if index in TRAIN else "test"
        write_picture(Path(root, split, names[labels[index]], f"{index}.png"), pixels[index], size)
    return Path(root)


def fitted(net, images, targets, loss, epochs=12):
    adam = torch.optim.Adam(net.parameters(), 3e-3)
    for _ in range(epochs):
        for rows in torch.randperm(len(TRAIN)).split(50):
            adam.zero_grad()
            loss(net(images[rows]), targets[rows]).backward()
            adam.step()
    return net.eval().requires_grad_(False)


def make_user(folder):
    """A user's `net.py`, `photos/`, and weights `bare.pth`, with the network's own answers."""
    (folder / "net.py").write_text(NETWORK)
    exec(NETWORK, nets := {})
    torch.manual_seed(0)
    pixels, labels = three_classes()
    images = pixels[:, None].expand(-1, 3, -1, -1) / 127.5 - 1
    net = fitted(nets["build"](), images, labels, nn.CrossEntropyLoss())
    torch.save(net.state_dict(), folder / "bare.pth")
    top1 = 100 * float((net(images[TEST]).argmax(1) == labels[TEST]).double().mean())

    def flags(function="build"):
        return "--model", f"{folder}/net.py:{function}", *VIEW

    photos = write_folder(folder / "photos")
    made = {"net": net, "nets": nets, "top1": top1, "photos": photos, "bare": folder / "bare.pth", "flags": flags}
    return SimpleNamespace(pixels=pixels, images=images, labels=labels, **made)
