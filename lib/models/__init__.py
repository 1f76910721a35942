"""The networks, their starting weights, and the Classifier and Detector that put normalisation in front of them."""

from .any_module import AnyModule
from .architecture import (
    EXPANSION, MAX_STAGES, Arch, Block, Cost, Depth, Kernel, Scale, Skeleton, arch_from_json, arch_to_json, cost,
)
from .base import Card, Model
from .placement import refuse_random_outputs, set_layout, to_device
from .catalogue import BUILT_IN, PROVIDERS, build, build_detector, load_into, mismatches, restore, torchvision_name
from .classifier import Classifier, head_name, kl_divergence, logits_of
from .detector import MIN_SCORE, NMS_IOU, RAW_PARTS, Detector, PriorBox, apply_nms
from .elastic import ResNetNAS, resnet_nas, subnet_slice
from .from_timm import TIMM
from .remap import elastic_options
from .resnets import WideResNet
from .retinaface import RetinaFace, prior_heads
from .starting import (
    ModelSpec, loads_own_weights, own_network, refuse_detector, reinitialise, starting_model, starting_weights,
    with_implied_input,
)
from .weights import Weights, read_weights

__all__ = [
    "BUILT_IN", "PROVIDERS", "AnyModule", "Arch", "Card", "Classifier", "Cost", "Detector", "Model", "ModelSpec",
    "PriorBox", "ResNetNAS", "RetinaFace", "Weights", "WideResNet", "build", "elastic_options", "loads_own_weights",
    "read_weights",    "reinitialise", "resnet_nas", "restore", "starting_model", "starting_weights", "to_device",
]
