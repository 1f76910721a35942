"""A user's own data: `file.py:function` returns PyTorch data sets, with transforms of their own."""

import inspect
import os
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from ..utils import UserError, format_list, load_function, log
from .classes import match_classes, unmatched
from .content import file_ids, id_of
from .folders import is_picture
from .pictures import to_rgb
from .splits import ViewSampling

MOST_LOADED = 100_000  # images of a data set that are all loaded before a run, to know them by content


def _seed_transforms(seed: int) -> None:
    """The user's transforms draw from the global generators."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002


def _class_index(label: Any, reference: str) -> int:
    """Refuses the labels of other tasks: floats, vectors and maps."""
    try:
        number = np.asarray(label).item()
        if number == int(number) >= 0:
            return int(number)
    except (TypeError, ValueError, OverflowError):
        pass
    found = f"shape {list(label.shape)}" if getattr(label, "ndim", 0) else repr(label)[:40]
    advice = "for other labels, add a --task, or call lib.api on your network"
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

    def _converted(self, label: Any) -> Any:
        index = _class_index(label, self.reference)
        if index >= len(self.labels):
            raise UserError(f"{self.reference} has the label {index}, and only {len(self.labels)} classes")
        return self.labels[index]

    def load(self, index: int, draw: ViewSampling | None) -> tuple[Tensor, int]:
        _seed_transforms(draw.seed if draw else index)
        image, label = self.dataset[index]
        if isinstance(image, Image.Image):
            pixels = np.array(image if image.mode == "L" else to_rgb(image))
            return torch.from_numpy(np.atleast_3d(pixels)), self._converted(label)
        image = torch.as_tensor(image)
        image = image if image.dtype == torch.uint8 else image.float()
        return (image[None] if image.ndim == 2 else image).movedim(0, -1), self._converted(label)


class _TargetSource(OwnSource):
    """A data set whose label is a number for each of `labels`."""

    def _converted(self, label: Any) -> list[float]:
        numbers = np.asarray(label, np.float32).ravel()
        if len(numbers) != len(self.labels) or not np.isfinite(numbers).all():
            raise UserError(f"{self.reference} has the label {label!r:.40}, not {len(self.labels)} finite number(s)")
        return numbers.tolist()


def _listed_files(dataset: Any) -> list[str] | None:
    """The data set's own list of picture files, alone or each with its label, under whichever name."""
    for value in getattr(dataset, "__dict__", {}).values():
        if isinstance(value, list | tuple | np.ndarray) and len(value) == len(dataset):
            first = value[0][0] if isinstance(value[0], list | tuple) and value[0] else value[0]
            if isinstance(first, str | os.PathLike) and is_picture(Path(first).name) and os.path.isfile(first):
                return [str(entry[0] if isinstance(entry, list | tuple) else entry) for entry in value]
    return None


def _loaded_id(dataset: Any, index: int) -> int:
    """Every image gets the same random draws, so its id does not depend on its place."""
    _seed_transforms(0)
    return id_of(np.asarray(dataset[index][0]).tobytes())


def _base_ids(dataset: Any, number: int) -> np.ndarray:
    """By content: of its files, its array, or its loaded images. By place if those are too many, or never the same."""
    files = _listed_files(dataset)
    if files:
        return file_ids(files)
    images = dataset.tensors[0] if isinstance(dataset, TensorDataset) else getattr(dataset, "data", None)
    if isinstance(images, Tensor | np.ndarray) and images.ndim > 2 and len(images) == len(dataset):
        return np.array([id_of(np.asarray(image).tobytes()) for image in images], np.int64)
    is_repeatable = all(_loaded_id(dataset, n) == _loaded_id(dataset, n) for n in range(min(8, len(dataset))))
    if is_repeatable and len(dataset) <= MOST_LOADED:
        return np.array([_loaded_id(dataset, index) for index in range(len(dataset))], np.int64)
    return id_of(f"{type(dataset).__name__} {number} {len(dataset)}".encode()) + np.arange(len(dataset))


def _ids(dataset: Any, known: dict[int, np.ndarray]) -> np.ndarray:
    """`known` has the ids of the data sets met so far, which several Subsets may share."""
    if isinstance(dataset, Subset):
        return _ids(dataset.dataset, known)[np.asarray(dataset.indices)]
    if isinstance(dataset, ConcatDataset):
        return np.concatenate([_ids(part, known) for part in dataset.datasets])
    if id(dataset) not in known:
        known[id(dataset)] = _base_ids(dataset, len(known))
    return known[id(dataset)]


def _class_names(dataset: Any) -> list[str] | None:
    if hasattr(dataset, "classes"):
        return [str(name) for name in dataset.classes]
    if isinstance(dataset, ConcatDataset):
        first, *others = map(_class_names, dataset.datasets)
        if any(first and names and names != first for names in others):
            raise UserError("the parts of a ConcatDataset have different `classes`; number their labels alike")
        return first
    return _class_names(dataset.dataset) if hasattr(dataset, "dataset") else None


def _unnamed_classes(dataset: Any, reference: str, known: Sequence[str] | None) -> list[str]:
    labels = dataset.targets if hasattr(dataset, "targets") else (dataset[i][1] for i in range(len(dataset)))
    count = 1 + max(_class_index(label, reference) for label in labels)
    if known and len(known) == count:
        log(f"{reference} has no `classes`, so its labels are taken for the model's own: {format_list(known, 3)}")
        return list(known)
    return [str(label) for label in range(count)]


def _source(dataset: Any, classes: list[str], by_name: bool, reference: str, ids: np.ndarray) -> OwnSource:
    """A test set that lacks a class, such as a smaller ImageFolder, numbers the others differently."""
    names = _class_names(dataset) or classes
    if not by_name and len(names) != len(classes):
        raise UserError(f"the sets of {reference} have unlike numbers of classes; give the training set its `classes`")
    names = names if by_name else classes
    new = unmatched(names, classes)
    if new:
        raise UserError(f"the training set of {reference} lacks classes that its other sets have: {format_list(new)}")
    return OwnSource(dataset, [label or 0 for label in match_classes(names, classes)], reference, ids)


def load_own(
    reference: str,
    data_dir: str,
    known: Sequence[str] | None = None,
    targets: Sequence[str] = (),
    multilabel: bool = False,
) -> tuple[list[str], dict[str, OwnSource], Tensor]:
    """Call the user's function. Returns the class names, the sources by split, and one image.

    A data set with no names of its own takes the `known` ones, if it has as many classes. With `targets`, a label
    is a number for each of those names. With `multilabel`, it is a 0 or a 1 for each class.
    """
    function = load_function(reference)
    datasets = function(data_dir=data_dir) if "data_dir" in inspect.signature(function).parameters else function()
    if not isinstance(datasets, tuple | list) or len(datasets) not in (2, 3):
        raise UserError(f"{reference} must return data sets as (train, test) or (train, val, test)")
    if not all(hasattr(d, "__getitem__") and hasattr(d, "__len__") and len(d) for d in datasets):
        raise UserError(f"{reference} must return data sets that are not empty and can be indexed, not loaders")
    names = ("train", "test") if len(datasets) == 2 else ("train", "val", "test")
    named = _class_names(datasets[0])
    if multilabel:
        count = np.size(np.asarray(datasets[0][0][1]))
        targets = named or (known if known and len(known) == count else [str(number) for number in range(count)])
    classes = list(targets) or named or _unnamed_classes(datasets[0], reference, known)
    known_ids: dict[int, np.ndarray] = {}
    sources: dict[str, OwnSource] = {}
    for name, dataset in zip(names, datasets, strict=True):
        ids = _ids(dataset, known_ids)
        if targets:
            sources[name] = _TargetSource(dataset, [*range(len(targets))], reference, ids)
        else:
            sources[name] = _source(dataset, classes, bool(named), reference, ids)
    for name, source in sources.items():
        images = [source.load(index, None)[0] for index in range(min(16, len(source)))]
        for image in images:
            shape = list(image.movedim(-1, 0).shape)
            if image.ndim != 3 or shape[0] not in (1, 3) or image.shape != images[0].shape:
                wanted = "CHW images of one size, with 1 or 3 channels"
                raise UserError(f"{reference} must give {wanted}; its {name} set gives {shape}")
            if image.is_floating_point() and not (image.min() > -0.1 and image.max() < 1.1):
                raise UserError(f"{reference} must give images in [0, 1]; drop its Normalize and use --mean and --std")
    return classes, sources, images[0]
