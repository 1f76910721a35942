"""A set of pictures to score a detector on, with the truth about them."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import distributed
from ..checkpoint import fingerprint
from ..data import Unreadable, centre_view, file_ids, find_pictures, refuse_unreadable, to_float, unseen_test_pictures
from ..models import Detector
from ..utils import Figures, UserError, describe_score, format_list, generator, log, plots, silence
from . import wider
from .inference import detect, map_pictures
from .labels import LabelledPicture, find_labels, in_name_order, key_of, read_labels

# Of a model's own faces as the truth, the sure ones count, and the others above this score are ignored.
DOUBTFUL_SCORE = 0.1


@dataclass(frozen=True)
class TestSet:
    """Pictures to score a detector on, with their ground truth."""

    pictures: dict[str, Path]  # by `event/stem`
    truths: dict[str, wider.GroundTruth]  # empty where there are no labels, as for WIDER's test set
    test_scale: str = "original"
    unreadable: Unreadable = field(default_factory=Unreadable)
    seen_images: int = 0  # that are left out, since they have been trained on
    is_scored: bool = True  # not so if all have been
    content: str | None = None  # a digest of its pictures and their truth, by which a table tells test sets apart
    _known: dict[str | None, dict[str, np.ndarray]] = field(default_factory=dict, init=False, compare=False)

    @staticmethod
    def of(pictures: Sequence[LabelledPicture], test_scale: str) -> "TestSet":
        """Make a test set from labelled pictures."""
        paths, truths = [picture.path for picture in pictures], map(wider.truth_of, pictures)
        keys = [str(number) for number in range(len(pictures))]
        return TestSet(dict(zip(keys, paths, strict=True)), dict(zip(keys, truths, strict=True)), test_scale)

    def views(self, count: int, size: int) -> Tensor:
        """Return a batch of the pictures' central squares. If there are too few, they come again."""
        paths = list(self.pictures.values())[:count]
        read = list(map_pictures(paths, lambda picture: centre_view(picture, size, 1.0), self.unreadable).values())
        return to_float(torch.stack([read[index % len(read)] for index in range(count)]).permute(0, 3, 1, 2))

    def _only(self, places: Iterable[int]) -> "TestSet":
        keys = list(self.pictures)
        pictures = {keys[place]: self.pictures[keys[place]] for place in places}
        return replace(self, pictures=pictures, truths={key: self.truths[key] for key in pictures if self.truths})

    def limited(self, limit: int | None) -> "TestSet":
        """Return a seeded subset of so many pictures."""
        return self._only(sorted(torch.randperm(len(self.pictures), generator=generator("limit"))[:limit].tolist()))

    def unseen(self, seen: np.ndarray, may_be_none: bool = False) -> "TestSet":
        """Return the set without the pictures that have these ids. All ranks must call it."""
        if not self.truths:
            return self
        ids = distributed.on_main(lambda: file_ids(list(self.pictures.values()), distributed.cores_per_process()))
        places = unseen_test_pictures(ids, seen, may_be_none)
        left = self._only(places) if len(places) else replace(self, is_scored=False)
        content = hashlib.sha256(ids.tobytes() + b"".join(self.truths[key].boxes.tobytes() for key in self.pictures))
        return replace(left, seen_images=len(ids) - len(places), content=content.hexdigest()[:16])

    def answered_by(self, model: Detector) -> "TestSet":
        """Return the same pictures with a model's faces as their truth. An AP on them is an `agreement` with it."""
        truths = {}
        for key, rows in self.predictions(model).items():
            rows = rows[rows[:, 4] > DOUBTFUL_SCORE]
            truths[key] = wider.GroundTruth(rows[:, :4], {"agreement": rows[:, 4] > wider.SURE_SCORE})
        return replace(self, truths=truths)

    def predictions(self, model: Detector) -> dict[str, np.ndarray]:
        """Return a model's faces. The first model's and the last's are remembered: an original's and its result's."""
        key = fingerprint(model) if isinstance(model, Detector) else None  # a file has no weights to know it by
        if not distributed.any_rank(key is None or key not in self._known)[0]:
            return self._known[key]
        found = map_pictures(
            list(self.pictures.values()),
            lambda picture: wider.as_prediction(detect(model.eval(), picture, self.test_scale)),
            self.unreadable,
        )
        refuse_unreadable(list(self.unreadable.reasons), len(self.pictures))
        predictions = {name: found[index] for index, name in enumerate(self.pictures) if index in found}
        if key:
            if len(self._known) > 1:
                self._known.popitem()
            self._known[key] = predictions
        return predictions

    @property
    def metric(self) -> str:
        """The key of its AP, or of the easiest of its levels."""
        return next(iter(next(iter(self.truths.values())).counted)) if self.truths else "ap"

    def curve(self, predictions: wider.Predictions) -> wider.Curve:
        """Return the curve of its `metric`."""
        return _curves(predictions, self.truths)[self.metric]

    def validate(self, model: Detector) -> dict[str, float]:
        """Return an epoch's `val_ap` or `val_agreement` on these pictures, or nothing if there are none."""
        scores = self.score(model) if self.pictures else {}
        return {
            f"val_{key.removeprefix('test_')}": x
            for key, x in scores.items()
            if key.startswith((self.metric, "test_images"))
        }

    def score(self, model: Detector, folder: Path | None = None, original: wider.Predictions | None = None) -> Figures:
        """Return the APs. A `folder` gets the prediction files, and the curves beside those of any `original`.

        All ranks must call it.
        """
        predictions = self.predictions(model)
        if folder is not None:
            distributed.on_main(lambda: wider.write_predictions(predictions, folder / "predictions"))
        metrics = (
            _metrics(predictions, self.truths, folder, original) if self.truths else {"test_images": len(predictions)}
        )
        if not self.is_scored:
            metrics |= {key: math.nan for key in metrics if key != "test_images"}
        left_out = {"seen_test_images": self.seen_images, "unreadable_images": len(self.unreadable.reasons)}
        return metrics | {"test_scale": self.test_scale, "test_content": self.content} | left_out


def _curves(predictions: wider.Predictions, truths: dict[str, wider.GroundTruth]) -> dict[str, wider.Curve]:
    return wider.average_precision(predictions, truths, faceless="ap_easy" not in next(iter(truths.values())).counted)


def _metrics(
    predictions: wider.Predictions,
    truths: dict[str, wider.GroundTruth],
    folder: Path | None,
    original: wider.Predictions | None = None,
) -> Figures:
    curves = _curves(predictions, truths)
    if folder is not None and distributed.is_main():
        with plots.figure(folder / "precision-recall.png") as axes:
            for key, curve in curves.items():
                axes.plot(curve.recall, curve.precision, label=f"{key} {curve.ap:.2f}")
            for number, (key, curve) in enumerate(_curves(original, truths).items() if original else ()):
                axes.plot(curve.recall, curve.precision, f"C{number}:", label=f"the original's {key} {curve.ap:.2f}")
            axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02), title=f"{len(truths)} pictures")
            axes.legend()
    metrics: Figures = {}
    for key, curve in curves.items():
        metrics |= {key: curve.ap, f"{key}_low": curve.interval[0], f"{key}_high": curve.interval[1]}
    return metrics | {"test_images": len(truths)}


def describe_scores(metrics: Figures) -> str:
    """Write a detector's APs as one line."""
    scores = [f"{key} {describe_score(metrics, key)}" for key in metrics if f"{key}_low" in metrics]
    return ", ".join(scores) or f"no labels to score {metrics['test_images']} pictures against"


def _by_key(named: Sequence[tuple[str, object]], where: object) -> dict[str, Any]:
    twice = [key for key, count in Counter(key_of(name) for name, _ in named).items() if count > 1]
    if twice:
        raise UserError(f"{where} has several pictures called {format_list(twice)}; each needs its own prediction file")
    outside = [name for name, _ in named if Path(name).is_absolute() or ".." in Path(name).parts]
    if outside:
        raise UserError(f"{where} names pictures outside its images folder: {format_list(outside)}")
    return {key_of(name): value for name, value in named}


def load_test_set(
    folder: str,
    ground_truth: str | None,
    test_scale: str,
    limit: int | None = None,
    categories: Sequence[str] | None = None,
) -> TestSet:
    """Load the pictures of `folder` with WIDER's ground truth, or else with the folder's or the file's own labels."""
    root, truths = Path(folder, "images") if Path(folder, "images").is_dir() else Path(folder), {}
    if Path(folder).is_file() or (not ground_truth and root.is_dir() and silence()(find_labels)(folder, "val")):
        read = in_name_order(read_labels(folder, split="val", categories=categories))
        labelled = _by_key([(picture.name, picture) for picture in read], folder)
        pictures = {key: picture.path for key, picture in labelled.items()}
        if any(len(picture.faces) for picture in labelled.values()):  # a test set's file has names alone
            truths = {key: wider.truth_of(picture) for key, picture in labelled.items()}
    else:
        paths = [Path(path) for path in find_pictures(str(root))] if root.is_dir() else []
        pictures = _by_key([(path.relative_to(root).as_posix(), path) for path in paths], folder)
    if not pictures:
        raise UserError(f"there are no pictures in {folder}; give a folder such as widerface/val")
    if ground_truth:
        truths = wider.read_ground_truth(ground_truth)
        unknown = [key for key in pictures if key not in truths]
        if unknown:
            raise UserError(f"{ground_truth} does not know {format_list(unknown, 3)}; leave it out to use the labels")
    return TestSet(pictures, truths, test_scale).limited(limit)


def score_files(
    predictions: str, ground_truth: str | None, labels: str | None, categories: Sequence[str] | None = None
) -> Callable[[Path], dict[str, Any]]:
    """Read prediction files and their truth. Returns a function that scores them, and plots into a folder."""
    found = wider.read_predictions(predictions)
    if ground_truth:
        truths = wider.read_ground_truth(ground_truth)
    elif labels:
        pictures = read_labels(labels, need_pictures=False, split="val", categories=categories)
        truths = _by_key([(picture.name, wider.truth_of(picture)) for picture in pictures], labels)
    else:
        raise UserError("--predictions needs the truth; give --ground-truth DIR, or --evaluate DIR for its labels")
    if not truths.keys() & found.keys():
        raise UserError(f"none of the files in {predictions} is for a known picture, such as {format_list(found, 2)}")
    events = {key.rpartition("/")[0] for key in found}
    truths = {key: truth for key, truth in truths.items() if key.rpartition("/")[0] in events}
    if not any(len(truth.boxes) for truth in truths.values()):
        raise UserError(f"{ground_truth or labels} has no faces in these pictures, so there is nothing to score")
    missing = [key for key in truths if key not in found]
    if missing:
        log(f"{len(missing)} picture(s) have no file, and count as having no detections: {format_list(missing, 3)}")
    return lambda folder: _metrics(found, truths, folder)
