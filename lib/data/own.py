"""A user's own data: `file.py:function` returns PyTorch data sets, with transforms of their own."""

import inspect
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from ..utils import UserError, format_list, load_function, log
from .classes import match_classes, unmatched
from .content import file_ids, id_of
from .pictures import to_rgb
from .splits import ViewSampling


def _class_index(label: Any, reference: str) -> int:
    """Refuses the labels of other tasks: floats, vectors and maps."""
    try:
        if (number := np.asarray(label).item()) == int(number) >= 0:
            return int(number)
    except (TypeError, ValueError, OverflowError):
        pass
    found = f"shape {list(label.shape)}" if getattr(label, "ndim", 0) else repr(label)[:40]
    advice = "the scripts train classifiers. For other tasks, call lib.api on your network"
    raise UserError(f"{reference} has a label of {found}, not a class number from 0 up; {advice}")


class OwnSource:
    """One of the user's PyTorch data sets, with its transforms seeded for each image."""

    def __init__(self, dataset: Any, labels: list[int], reference: str, ids: np.ndarray) -> None:
        self.dataset, self.reference, self.ids = dataset, reference, ids
        self.labels = labels  # the model's label for each of this data set's

    def __len__(self) -> int:
        return len(self.dataset)

    def label(self, index: int) -> int:
        return self.load(index, None)[1]

    def label_bytes(self, indices: np.ndarray) -> bytes:
        """Of a few images, since each must be loaded."""
        return repr([self.label(index) for index in indices[:: max(1, len(indices) // 32)].tolist()]).encode()

    def load(self, index: int, draw: ViewSampling | None) -> tuple[Tensor, int]:
        seed = draw.seed if draw else index  # the user's transforms draw from the global generators
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)  # noqa: NPY002
        image, label = self.dataset[index]
        if (label := _class_index(label, self.reference)) >= len(self.labels):
            raise UserError(f"{self.reference} has the label {label}, and only {len(self.labels)} classes")
        if isinstance(image, Image.Image):
            pixels = np.array(image if image.mode == "L" else to_rgb(image))
            return torch.from_numpy(np.atleast_3d(pixels)), self.labels[label]
        image = torch.as_tensor(image)
        image = image if image.dtype == torch.uint8 else image.float()
        return (image[None] if image.ndim == 2 else image).movedim(0, -1), self.labels[label]


def _ids(dataset: Any, bases: list[Any]) -> np.ndarray:
    """By content where the data set shows it before its transforms, and else by place. `bases` are those met so far."""
    from torchvision.datasets import DatasetFolder

    if isinstance(dataset, Subset):
        return _ids(dataset.dataset, bases)[np.asarray(dataset.indices)]
    if isinstance(dataset, ConcatDataset):
        return np.concatenate([_ids(part, bases) for part in dataset.datasets])
    if isinstance(dataset, DatasetFolder) and len(dataset.samples) == len(dataset):
        return file_ids([path for path, _ in dataset.samples])
    images = dataset.tensors[0] if isinstance(dataset, TensorDataset) else getattr(dataset, "data", None)
    if isinstance(images, Tensor | np.ndarray) and images.ndim > 2 and len(images) == len(dataset):
        return np.array([id_of(np.asarray(image).tobytes()) for image in images], np.int64)
    if not any(dataset is base for base in bases):
        bases.append(dataset)
    number = next(number for number, base in enumerate(bases) if base is dataset)
    return id_of(f"{type(dataset).__name__} {number} {len(dataset)}".encode()) + np.arange(len(dataset))


def _class_names(dataset: Any) -> list[str] | None:
    while not hasattr(dataset, "classes") and hasattr(dataset, "dataset"):  # a Subset
        dataset = dataset.dataset
    return [str(name) for name in dataset.classes] if hasattr(dataset, "classes") else None


def _unnamed_classes(dataset: Any, reference: str, known: Sequence[str] | None) -> list[str]:
    labels = dataset.targets if hasattr(dataset, "targets") else (dataset[i][1] for i in range(len(dataset)))
    count = 1 + max(_class_index(label, reference) for label in labels)
    if known and len(known) == count:
        log(f"{reference} has no `classes`, so its labels are taken for the model's own: {format_list(known, 3)}")
        return list(known)
    return [str(label) for label in range(count)]


def _source(dataset: Any, classes: list[str], by_name: bool, reference: str, ids: np.ndarray) -> OwnSource:
    """A test set that lacks a class, such as a smaller ImageFolder, numbers the others differently."""
    names = (_class_names(dataset) if by_name else None) or classes
    if new := unmatched(names, classes):
        raise UserError(f"the training set of {reference} lacks classes that its other sets have: {format_list(new)}")
    return OwnSource(dataset, [label or 0 for label in match_classes(names, classes)], reference, ids)


def load_own(
    reference: str, data_dir: str, known: Sequence[str] | None = None
) -> tuple[list[str], dict[str, OwnSource], Tensor]:
    """Call the user's function. Returns the class names, the sources by split, and one image.

    A data set with no names of its own takes the `known` ones, if it has as many classes.
    """
    function = load_function(reference)
    datasets = function(data_dir=data_dir) if "data_dir" in inspect.signature(function).parameters else function()
    if not isinstance(datasets, tuple | list) or len(datasets) not in (2, 3):
        raise UserError(f"{reference} must return data sets as (train, test) or (train, val, test)")
    if not all(hasattr(d, "__getitem__") and hasattr(d, "__len__") and len(d) for d in datasets):
        raise UserError(f"{reference} must return data sets that are not empty and can be indexed, not loaders")
    names = ("train", "test") if len(datasets) == 2 else ("train", "val", "test")
    named = _class_names(datasets[0])
    classes = named or _unnamed_classes(datasets[0], reference, known)
    bases: list[Any] = []
    sources = {
        name: _source(dataset, classes, bool(named), reference, _ids(dataset, bases))
        for name, dataset in zip(names, datasets, strict=True)
    }
    for name, source in sources.items():
        images = [source.load(index, None)[0] for index in range(min(16, len(source)))]
        for image in images:
            shape = list(image.movedim(-1, 0).shape)
            if image.ndim != 3 or shape[0] not in (1, 3) or shape[1] != shape[2] or image.shape != images[0].shape:
                wanted = "square CHW images of one size, with 1 or 3 channels"
                raise UserError(f"{reference} must give {wanted}; its {name} set gives {shape}")
            if image.is_floating_point() and not (image.min() > -0.1 and image.max() < 1.1):
                raise UserError(f"{reference} must give images in [0, 1]; drop its Normalize and use --mean and --std")
    return classes, sources, images[0]
