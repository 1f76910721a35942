"""Inherited fitness: the validation accuracy of subnets with the supernet's weights and their own BatchNorm statistics.

A layer's output and statistics depend only on the layers before it. So the candidates form a tree, in which those that
begin alike share their beginning, and each batch walks that tree once. Only one path's activations are alive at a time.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data import Split
from ..models import EXPANSION, Arch, Block, Predictor, ResNetNAS, subnet_slice
from ..utils import UserError, true_float32

T = TypeVar("T")
R = TypeVar("R")
MAX_THREADS = 16


class _ConvNormSlice:
    """A slice of a convolution with its BatchNorm, at one place in the tree."""

    def __init__(self, conv: Any, norm: Any, inputs: int, outputs: int, kernel: int) -> None:
        weight = subnet_slice(conv.weight.detach(), (outputs, inputs, kernel, kernel))
        self.weight = weight.contiguous(memory_format=torch.channels_last)
        self.scale, self.shift = norm.weight.detach()[:outputs], norm.bias.detach()[:outputs]
        self.stride, self.padding, self.eps = conv.stride, kernel // 2, norm.eps

    def __call__(self, x: Tensor, statistics: dict["_ConvNormSlice", Tensor] | None) -> Tensor:
        """Normalise by this batch and record its statistics, or, with None, run folded."""
        if statistics is None:
            return F.conv2d(x, self.weight, self.shift, self.stride, self.padding)
        x = F.conv2d(x, self.weight, None, self.stride, self.padding)
        mean, variance = x.new_zeros(x.shape[1]), x.new_zeros(x.shape[1])
        x = F.batch_norm(x, mean, variance, self.scale, self.shift, True, 1.0, self.eps)
        statistics[self] = torch.stack([mean, variance])
        return x

    def fold(self, mean: Tensor, variance: Tensor) -> None:
        gain = self.scale * (variance + self.eps).rsqrt()
        self.weight, self.shift = self.weight * gain.view(-1, 1, 1, 1), self.shift - mean * gain


@dataclass
class _Fork:
    """The ways on through one block: they share its shortcut, and those of equal width its first convolution."""

    shortcut: _ConvNormSlice | None
    first_convs: dict[tuple[int, int], _ConvNormSlice] = field(default_factory=dict)
    branches: dict[Block, tuple[_ConvNormSlice, _ConvNormSlice, _ConvNormSlice, "_Node"]] = field(default_factory=dict)


@dataclass
class _Node:
    forks: dict[nn.Module, _Fork] = field(default_factory=dict)
    finished_arch: Arch | None = None

    def add_block(self, module: Any, block: Block) -> "_Node":
        inputs, width, outputs = module.conv1.in_channels, block.width(module.planes), EXPANSION * module.planes
        if module not in self.forks:
            projection = module.downsample
            self.forks[module] = _Fork(projection and _ConvNormSlice(projection[0], projection[1], inputs, outputs, 1))
        fork = self.forks[module]
        if (width, block.outer) not in fork.first_convs:
            fork.first_convs[width, block.outer] = _ConvNormSlice(module.conv1, module.bn1, inputs, width, block.outer)
        if block not in fork.branches:
            middle = _ConvNormSlice(module.conv2, module.bn2, width, width, block.middle)
            last = _ConvNormSlice(module.conv3, module.bn3, width, outputs, block.outer)
            fork.branches[block] = (fork.first_convs[width, block.outer], middle, last, _Node())
        return fork.branches[block][3]

    def walk(self, x: Tensor, statistics: dict[_ConvNormSlice, Tensor] | None) -> Iterator[tuple[Arch, Tensor]]:
        """Each candidate below this node, with its last feature map."""
        if self.finished_arch is not None:
            yield self.finished_arch, x
        for fork in self.forks.values():
            shortcut = fork.shortcut(x, statistics) if fork.shortcut else x
            for entry in fork.first_convs.values():
                first_output = entry(x, statistics).relu_()
                for first, middle, last, node in fork.branches.values():
                    if first is entry:
                        y = last(middle(first_output, statistics).relu_(), statistics)
                        yield from node.walk(y.add_(shortcut).relu_(), statistics)


class InheritedAccuracy:
    """Scores in percent, as `extract`, `recalibrate` and `evaluate` would give them. The supernet is not changed.

    Each rank scores on its own. A tree holds copies of at most `most_bytes` of weights.
    """

    def __init__(
        self,
        supernet: Predictor,
        calibration: Sequence[Tensor],
        val: Split,
        batch_size: int = 128,
        most_bytes: int = 2 << 30,
    ) -> None:
        assert isinstance(supernet.net, ResNetNAS)
        self.supernet, self.net, self.val, self.batch_size = supernet.eval(), supernet.net, val, batch_size
        self.calibration = calibration
        self.group_size = max(1, most_bytes // sum(weight.nbytes for weight in supernet.parameters()))

    def __call__(self, archs: Sequence[Arch]) -> list[float]:
        ordered, scores = sorted(set(archs)), {}
        for start in range(0, len(ordered), self.group_size):
            scores.update(self._score(ordered[start : start + self.group_size]))
        return [scores[arch] for arch in archs]

    @true_float32()
    def _score(self, archs: list[Arch]) -> dict[Arch, float]:
        net, root = self.net, _Node()
        stem = _ConvNormSlice(
            net.conv1, net.bn1, net.conv1.in_channels, net.conv1.out_channels, net.skeleton.stem_kernel
        )
        for arch in archs:
            node = root
            for modules, blocks in zip(net.stages(), arch, strict=True):
                for index, block in enumerate(blocks):
                    node = node.add_block(modules[index], block)
            node.finished_arch = arch

        def walk(images: Tensor, statistics: dict[_ConvNormSlice, Tensor] | None) -> Iterator[tuple[Arch, Tensor]]:
            return root.walk(net.maxpool(stem(self.supernet.normalise(images), statistics).relu_()), statistics)

        def measure(images: Tensor) -> dict[_ConvNormSlice, Tensor]:
            statistics: dict[_ConvNormSlice, Tensor] = {}
            for _ in walk(images, statistics):
                pass
            return statistics

        def count(batch: tuple[Tensor, Tensor]) -> tuple[int, Tensor]:
            images, labels = batch
            hits = {arch: (net.classify(x).argmax(1) == labels).sum() for arch, x in walk(images, None)}
            return len(labels), torch.stack([hits[arch] for arch in archs])

        measured = self._map_batches(measure, self.calibration)
        for unit in measured[0]:
            unit.fold(*torch.stack([statistics[unit] for statistics in measured]).double().mean(0).float())
        counts = self._map_batches(count, self.val.batches(self.batch_size))
        if not counts:
            raise UserError("none of the validation pictures could be read; check the files")
        images, correct = sum(size for size, _ in counts), torch.stack([hits for _, hits in counts]).sum(0).tolist()
        return {arch: 100 * hits / images for arch, hits in zip(archs, correct, strict=True)}

    def _map_batches(self, function: Callable[[T], R], batches: Iterable[T]) -> list[R]:
        """On the CPU each batch gets one thread to itself. PyTorch's sums depend in their last bits on the number of
        threads that share them, and a score must not depend on how many ranks share the cores."""
        function = torch.inference_mode()(function)
        if self.val.device.type != "cpu":
            return [function(batch) for batch in batches]
        threads, remaining = torch.get_num_threads(), iter(batches)
        results: list[R] = []
        torch.set_num_threads(1)
        try:
            with ThreadPoolExecutor(min(threads, MAX_THREADS)) as pool:
                while chunk := list(itertools.islice(remaining, 4 * min(threads, MAX_THREADS))):
                    results += pool.map(function, chunk)
        finally:
            torch.set_num_threads(threads)
        return results
