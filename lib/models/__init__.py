"""The networks, and the Classifier that puts normalisation in front of them."""

from .catalogue import BUILT_IN, build, restore
from .classifier import Card, Classifier, place
from .elastic import ResNetNAS, resnet_nas
from .resnets import WideResNet
from .starting import ModelSpec, reinitialise, starting_model, starting_weights

__all__ = [
    "BUILT_IN",
    "Card",
    "Classifier",
    "ModelSpec",
    "ResNetNAS",
    "WideResNet",
    "build",
    "place",
    "reinitialise",
    "resnet_nas",
    "restore",
    "starting_model",
    "starting_weights",
]
