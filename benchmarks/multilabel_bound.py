"""The bound for several labels a picture, judged on training pictures: python benchmarks/multilabel_bound.py

Small networks learn a few pictures by heart, and are then damaged in several ways. Each damaged network's upper limit
of its drop in mAP comes from those training pictures. It is compared with the true drop on new pictures, with and
without the floor from softened outputs.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import pandas as pd
import torch
import torch.nn.functional as F
from common import DATA_DIR, benchmark
from torch import Tensor, nn

from lib.data.named import load_named
from lib.fastest.bound import Bound, Drops
from lib.tasks import expected_map_drop, map_drop

# Each is a named data set, and how many of its pictures lie side by side in one picture.
COLLAGES = (("fashion-mnist", 1), ("fashion-mnist", 3), ("mnist", 2), ("cifar10", 1))
SEEN_PICTURES, NEW_PICTURES, EPOCHS, BATCH_SIZE = 700, 2500, 40, 50
BOUND = Bound(max_drop=1.0, confidence=0.9)


def collages(name: str, side_by_side: int) -> tuple[Tensor, Tensor]:
    """Return random collages, and for each one the classes that it shows."""
    pixels, classes = load_named(name, Path(DATA_DIR))[1]["train"]
    chosen = torch.randperm(len(classes))[: side_by_side * (SEEN_PICTURES + NEW_PICTURES)].numpy()
    pictures = torch.tensor(pixels[chosen]).reshape(len(chosen), *pixels.shape[1:3], -1).permute(0, 3, 1, 2) / 255
    labels = F.one_hot(torch.tensor(classes[chosen]).long().view(side_by_side, -1)).amax(0).float()
    return torch.cat(pictures.chunk(side_by_side), 3), labels


def trained_network(pictures: Tensor, labels: Tensor) -> nn.Module:
    def unit(inputs: int, outputs: int, stride: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU())

    body = unit(pictures.shape[1], 16, 2), unit(16, 32, 2), unit(32, 64, 1), unit(64, 64, 2)
    net = nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, labels.shape[1]))
    batches = [rows for _ in range(EPOCHS) for rows in torch.randperm(len(labels)).split(BATCH_SIZE)]
    optimizer = torch.optim.AdamW(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, len(batches))
    for rows in batches:
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(net(pictures[rows]), labels[rows]).backward()
        optimizer.step()
        schedule.step()
    return net.eval().requires_grad_(False)


def with_noise(share: float, weight: Tensor) -> Tensor:
    return weight + share * weight.std() * torch.randn_like(weight)


def without_smallest(share: float, weight: Tensor) -> Tensor:
    return weight * (weight.abs() > weight.abs().quantile(share))


def with_changed_weights(net: nn.Module, change: Callable[[Tensor], Tensor]) -> nn.Module:
    changed = copy.deepcopy(net)
    for layer in changed.modules():
        if isinstance(layer, nn.Conv2d):
            layer.weight.copy_(change(layer.weight))
    return changed


def damaged_networks(net: nn.Module) -> Iterator[nn.Module]:
    for share in (0.02, 0.05, 0.1, 0.2):
        yield with_changed_weights(net, partial(with_noise, share))
    for share in (0.1, 0.2, 0.35, 0.5):
        yield with_changed_weights(net, partial(without_smallest, share))
    for scale in (0.95, 0.9):
        yield nn.Sequential(nn.Upsample(scale_factor=scale, mode="bilinear"), net)


@benchmark
def main(seed: int = 0) -> None:
    torch.manual_seed(seed)
    rows = []
    for name, side_by_side in COLLAGES:
        (seen, new), (seen_labels, new_labels) = (
            x.split([SEEN_PICTURES, NEW_PICTURES]) for x in collages(name, side_by_side)
        )
        net = trained_network(seen, seen_labels)
        for damaged in damaged_networks(net):
            row = {"true drop": map_drop(damaged(new), net(new), new_labels, 1.0).points}
            for column, is_seen in (("with the floor", True), ("without the floor", False)):
                drop = expected_map_drop(damaged(seen), net(seen), torch.full((len(seen),), is_seen), 1.0)
                row[column] = BOUND.estimate(Drops(expected=[drop])).at_most
            rows.append(row)
    table = pd.DataFrame(rows)
    print(table.round(2).to_string(index=False))
    for column in table.columns[1:]:
        accepted = table["true drop"][table[column] <= BOUND.max_drop]
        print(
            f"{column}: the true drop is over the limit for {(table['true drop'] > table[column]).sum()} of "
            f"{len(table)}. A bound of {BOUND.max_drop:g} accepts {len(accepted)}, of which "
            f"{(accepted > BOUND.max_drop).sum()} are over it, and the worst loses {accepted.max():.1f}"
        )
