"""What defines a `resnet_nas`: a skeleton that is fixed, an architecture that varies, and their cost by formula."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import UserError

__all__ = ["Arch", "Block", "Cost", "Skeleton", "arch_from_json", "arch_to_json", "cost"]

EXPANSION = 4
MOST_STAGES, MOST_BLOCKS, LARGEST_KERNEL, LARGEST_SCALE = 8, 256, 31, 16


class Block(NamedTuple):
    scale: float
    outer: int  # the kernel of the first and the last convolution
    middle: int

    def width(self, planes: int) -> int:
        return max(1, int(planes * self.scale))


Arch = tuple[tuple[Block, ...], ...]  # the active blocks of each stage, so equal networks are equal values


@dataclass(frozen=True)
class Skeleton:
    planes: tuple[int, ...]  # per stage; every stage but the first halves the image
    stem_width: int
    stem_kernel: int = 3
    stem_stride: int = 1
    stem_pool: bool = False

    def widened(self, factor: float) -> "Skeleton":
        planes = tuple(max(1, round(width * factor)) for width in self.planes)
        stem_width = max(1, round(self.stem_width * factor))
        return Skeleton(planes, stem_width, self.stem_kernel, self.stem_stride, self.stem_pool)


class Cost(NamedTuple):
    macs: int
    params: int


def cost(
    arch: Arch, skeleton: Skeleton, channels: int, size: int, classes: int, emb_size: int = 0, head_bias: bool = True
) -> Cost:
    """Multiply-accumulates for one image, and parameters, without building the network."""
    size = -(-size // skeleton.stem_stride)  # an odd kernel with half padding rounds up
    weights = channels * skeleton.stem_width * skeleton.stem_kernel**2
    macs, params, inputs = weights * size**2, weights + 2 * skeleton.stem_width, skeleton.stem_width
    if skeleton.stem_pool:
        size = -(-size // 2)
    for stage, (blocks, planes) in enumerate(zip(arch, skeleton.planes, strict=True)):
        outputs = EXPANSION * planes
        for index, block in enumerate(blocks):
            width = block.width(planes)
            before_stride = inputs * width * block.outer**2
            after_stride = width * width * block.middle**2 + width * outputs * block.outer**2
            params += 2 * (2 * width + outputs)
            macs += before_stride * size**2
            if index == 0:
                after_stride += inputs * outputs
                params += 2 * outputs
                size = -(-size // 2) if stage else size
            macs += after_stride * size**2
            params += before_stride + after_stride
            inputs = outputs
    head = inputs * emb_size + (emb_size or inputs) * classes
    return Cost(macs + head, params + head + emb_size + classes * head_bias)


def arch_to_json(arch: Arch) -> list[Any]:
    return [[len(blocks), [[block.scale, [block.outer, block.middle]] for block in blocks]] for blocks in arch]


def number(value: Any, what: str, most: float) -> float:
    try:
        converted = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        converted = math.nan
    if not 0 < converted <= most:
        shown = "a list" if isinstance(value, list | dict) else repr(value)
        raise ValueError(f"{what} must be a number above 0 and at most {most}, not {shown}")
    return converted


def whole(value: Any, what: str, most: int) -> int:
    if not number(value, what, most).is_integer():
        raise ValueError(f"{what} must be a whole number, not {value}")
    return int(float(value))


def kernel(value: Any) -> int:
    if whole(value, "a kernel", LARGEST_KERNEL) % 2 == 0:
        raise ValueError(f"a kernel must be odd, not {value}")
    return int(float(value))


def _pair(value: Any, form: str) -> list[Any]:
    if not isinstance(value, list) or len(value) != 2:
        raise ValueError(f"expected {form}")
    return value


def _stage(entry: Any) -> tuple[Block, ...]:
    depth, listed = _pair(entry, "[depth, [[scale, [k_outer, k_middle]], ...]]")
    depth = whole(depth, "the depth", MOST_BLOCKS)
    if not isinstance(listed, list) or len(listed) < depth:
        raise ValueError(f"its depth is {depth}, so it needs a list of {depth} blocks")
    blocks = []
    for item in listed[:depth]:  # any further blocks are inactive
        scale, kernels = _pair(item, "a block as [scale, [k_outer, k_middle]]")
        outer, middle = _pair(kernels, "kernels as [k_outer, k_middle]")
        blocks.append(Block(number(scale, "a scale", LARGEST_SCALE), kernel(outer), kernel(middle)))
    return tuple(blocks)


def arch_from_json(document: Any, source: str = "the architecture") -> Arch:
    if not isinstance(document, list) or not 0 < len(document) <= MOST_STAGES:
        raise UserError(f"{source} must be a list of stages, each [depth, [[scale, [k_outer, k_middle]], ...]]")
    stages = []
    for index, entry in enumerate(document, 1):
        try:
            stages.append(_stage(entry))
        except ValueError as error:
            raise UserError(f"{source}, stage {index}: {error}") from None
    return tuple(stages)
