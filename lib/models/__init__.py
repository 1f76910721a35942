"""The networks, and the Classifier and Detector that put normalisation in front of them."""

from .base import Card, Model, place
from .catalogue import BUILT_IN, build, restore
from .classifier import Classifier
from .detector import Detector, PriorBox
from .elastic import ResNetNAS, resnet_nas
from .resnets import WideResNet
from .retinaface import RetinaFace
from .starting import ModelSpec, reinitialise, starting_model, starting_weights

__all__ = [
    "BUILT_IN",
    "Card",
    "Classifier",
    "Detector",
    "Model",
    "ModelSpec",
    "PriorBox",
    "ResNetNAS",
    "RetinaFace",
    "WideResNet",
    "build",
    "place",
    "reinitialise",
    "resnet_nas",
    "restore",
    "starting_model",
    "starting_weights",
]
