"""Moving weights between architectures of one skeleton, after Net2Net (Chen et al. 2016) and FNA (Fang et al. 2020).

Growing keeps the function. Shrinking keeps the first blocks, the most important channels and the kernels' centres.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import asdict

import torch
from torch import Tensor

from ..utils import Options
from .architecture import EXPANSION, Block, Skeleton, arch_to_json
from .elastic import ResNetNAS, subnet_slice
from .weights import Weights

Tensors = Mapping[str, Tensor]
NORM = ("weight", "bias", "running_mean", "running_var")
INNER = [f"conv{n}.weight" for n in (1, 2, 3)] + [f"bn{n}.{part}" for n in (1, 2, 3) for part in NORM]


def _blocks(tensors: Tensors) -> list[list[str]]:
    """For each stage, the prefixes of its whole bottleneck blocks."""

    def stage(number: int) -> list[str]:
        prefixes = (f"layer{number}.{index}." for index in itertools.count())
        return list(itertools.takewhile(lambda prefix: all(prefix + key in tensors for key in INNER), prefixes))

    return list(itertools.takewhile(bool, map(stage, itertools.count(1))))


def _is_plain(tensors: Tensors, prefix: str) -> bool:
    """Not so ResNeXt, whose middle convolution is grouped."""
    return tensors[f"{prefix}conv2.weight"].shape[:2] == (len(tensors[f"{prefix}conv1.weight"]),) * 2


def elastic_options(weights: Weights) -> Options:
    """Return the `resnet_nas` options of one of its model files, or of a network like ResNet-50; else nothing.

    Shapes do not show strides, so only the 7x7 stem, which always has stride 2 and a max-pool, can be recognised.
    """
    if weights.card and weights.card["name"] == "resnet_nas":
        return weights.card["options"]
    tensors = weights.tensors
    stages, stem = _blocks(tensors), tensors.get("conv1.weight")
    if stem is None or stem.shape[2:] != (7, 7) or not stages or not _is_plain(tensors, stages[0][0]):
        return {}
    planes = tuple(len(tensors[f"{prefixes[0]}conv3.weight"]) // EXPANSION for prefixes in stages)

    def block(prefix: str, planes: int) -> Block:
        outer, middle = (tensors[f"{prefix}conv{n}.weight"] for n in (1, 2))
        return Block(len(middle) / planes, outer.shape[-1], middle.shape[-1])

    arch = tuple(tuple(block(prefix, n) for prefix in prefixes) for prefixes, n in zip(stages, planes, strict=True))
    skeleton = Skeleton(planes, len(stem), 7, 2, stem_pool=True)
    return (weights.card or {}).get("options", {}) | {"arch": arch_to_json(arch), "skeleton": asdict(skeleton)}


def _importance(block: Tensors, layer: int) -> Tensor:
    """Of each channel after convolution 1 or 2: its deviation after the ReLU, which BatchNorm's scale and shift tell,
    times the size of its effect on the next BatchNorm's output. Its mean costs nothing: new statistics absorb that."""
    scale, shift = block[f"bn{layer}.weight"].double().abs() + 1e-12, block[f"bn{layer}.bias"].double()
    active, density = torch.special.ndtr(shift / scale), (-0.5 * (shift / scale) ** 2).exp() / math.sqrt(2 * math.pi)
    mean = shift * active + scale * density
    variance = (shift**2 + scale**2) * active + shift * scale * density - mean**2
    gain = block[f"bn{layer + 1}.weight"].double() ** 2 / (block[f"bn{layer + 1}.running_var"].double() + 1e-5)
    return variance * (gain @ block[f"conv{layer + 1}.weight"].double().square().sum((2, 3)))


def _by_importance(block: Tensors) -> dict[str, Tensor]:
    """The same function, with the most important inner channels first."""
    block = dict(block)
    for layer in (1, 2):
        order = _importance(block, layer).argsort(descending=True, stable=True)
        for key in (f"conv{layer}.weight", *(f"bn{layer}.{part}" for part in NORM)):
            block[key] = block[key][order]
        block[f"conv{layer + 1}.weight"] = block[f"conv{layer + 1}.weight"][:, order]
    return block


def _fitted(old: Tensor, fresh: Tensor) -> Tensor:
    """Old outputs get their old weights and zeros for all that is new. New outputs stay fresh: with zeros on both
    sides a channel would never learn."""
    shared, new = tuple(map(min, old.shape, fresh.shape)), fresh.clone()
    new[: shared[0]] = 0
    subnet_slice(new, shared).copy_(subnet_slice(old, shared))
    return new


def remap(tensors: Tensors, net: ResNetNAS, order: str = "narrowed") -> tuple[dict[str, Tensor], bool]:
    """The weights with their blocks fitted to a fresh `net`, and whether anything was cut, which leaves the BatchNorm
    statistics stale. What no architecture varies is passed on as it is, for the caller to check.

    `order` says in which blocks the channels are first sorted by importance: `narrowed`, `all` (for a new supernet,
    whose subnets take the leading ones) or `none` (from a supernet, which has trained the leading ones).
    """
    net_tensors, result, cut = net.state_dict(), dict(tensors), False
    for olds, news in zip(_blocks(tensors), _blocks(net_tensors), strict=False):
        for prefix in olds[len(news) :]:
            result, cut = {key: tensor for key, tensor in result.items() if not key.startswith(prefix)}, True
        for prefix in news[len(olds) :]:  # a fresh block's last BatchNorm is zero, so it passes its input on
            result |= {key: tensor for key, tensor in net_tensors.items() if key.startswith(prefix)}
        for prefix in olds[: len(news)]:
            old, fresh = ({key: source[prefix + key] for key in INNER} for source in (tensors, net_tensors))
            if not _is_plain(tensors, prefix) or old["bn3.weight"].shape != fresh["bn3.weight"].shape:
                continue  # another skeleton
            if order == "all" or (order == "narrowed" and len(old["bn1.weight"]) > len(fresh["bn1.weight"])):
                old = _by_importance(old)
            cut |= any(was > now for key in INNER for was, now in zip(old[key].shape, fresh[key].shape, strict=True))
            result |= {prefix + key: _fitted(old[key], fresh[key]) for key in INNER}
    return result, cut
