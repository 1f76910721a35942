"""What a smaller model gets otherwise than its original on the test set: by class, and picture by picture."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from ..data import Split, describe_class, open_picture
from ..detection import sure_faces, unmatched_faces, with_boxes

MAX_CLASSES, MAX_PICTURES, MAX_FACE_PICTURES = 10, 48, 12
THUMBNAIL_SIDE, FACE_THUMBNAIL_SIDE = 160, 420


class ChangedPicture(NamedTuple):
    """One picture, with both answers."""

    name: str
    verdict: str  # such as `broken`
    answers: dict[str, str]  # `before`, `after`, and maybe the `label`
    thumbnails: Sequence[Image.Image]  # none, the picture, or the picture before and after


@dataclass(frozen=True)
class Changes:
    """The pictures and classes are the worst few."""

    summary: str = ""
    counts: Mapping[str, int] | None = None  # by their keys in result.json
    classes: Sequence[tuple[str, int, int, int]] = ()  # a name, its pictures, and those right before and after
    pictures: Sequence[ChangedPicture] = ()


class Answers(NamedTuple):
    """A model's outputs for the pictures of a split that could be read."""

    outputs: Tensor
    labels: Tensor
    columns: Sequence[str]  # the outputs' names
    places: Sequence[int]  # of the pictures in the split, if they are known


def _thumbnail(images: Tensor) -> Image.Image:
    pixels = (255 * images[0, :3].clamp(0, 1)).round().byte().permute(1, 2, 0).cpu().numpy()
    picture = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
    picture.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    return picture


def _pictures(
    split: Split,
    places: Sequence[int],
    rows: Sequence[int],
    thumbnails: bool,
    describe: Callable[[int], tuple[str, dict[str, str]]],
) -> Iterator[ChangedPicture]:
    chosen = {row: places[row] for row in rows[:MAX_PICTURES]} if places else {}
    views = split.views([torch.tensor([place]) for place in chosen.values()])
    for row, place in chosen.items():
        name = "/".join(Path(split.name(place)).parts[-2:])
        yield ChangedPicture(name, *describe(row), [_thumbnail(next(views)[0])] if thumbnails else [])


def _plain_name(name: str) -> str:
    return describe_class(name).partition(",")[0] or name


def changed_classes(before: Answers, after: Answers, split: Split, thumbnails: bool) -> Changes:
    """Compare two classifiers. Where the labels are the original's own answers, a change is neither good nor bad."""
    table = pd.DataFrame({"label": np.array(after.columns, object)[after.labels.cpu().numpy()]}, dtype=object)
    for key, answers in (("before", before), ("after", after)):
        guesses = answers.outputs.argmax(1).cpu()
        table[key] = pd.Series(np.array(answers.columns, object)[guesses.numpy()], dtype=object)
        table[f"right_{key}"] = (guesses == answers.labels.cpu()).numpy()
    table["loss"] = table["right_before"].astype(int) - table["right_after"]
    table["order"] = table["loss"].map({1: 0, -1: 1, 0: 2})
    is_labelled = split.metric == "top1"
    changed = table[(table["loss"] != 0) | ((table["before"] != table["after"]) & ~table["right_after"])]
    counts = {"changed_images": len(changed)}
    summary = f"{len(changed):,} of {len(table):,} answers changed"
    if is_labelled:
        broken, fixed = (int((table["loss"] == loss).sum()) for loss in (1, -1))
        counts |= {"broken_images": broken, "fixed_images": fixed}
        summary += f": {broken:,} broke, {fixed:,} were fixed, and {len(changed) - broken - fixed:,} stay wrong"

    by_class = table.groupby("label", sort=False)
    sums = by_class[["right_before", "right_after", "loss"]].sum().assign(pictures=by_class.size())
    worst = sums[sums["loss"] > 0].sort_values(["loss", "pictures"], ascending=[False, True])[:MAX_CLASSES]
    figures = worst[["pictures", "right_before", "right_after"]].itertuples()
    classes = [(_plain_name(name), total, first, second) for name, total, first, second in figures]

    def describe(row: int) -> tuple[str, dict[str, str]]:
        verdict = {1: "broken", -1: "fixed", 0: "still wrong"}[table["loss"][row]] if is_labelled else "changed"
        return verdict, {key: _plain_name(table[key][row]) for key in ["label"] * is_labelled + ["before", "after"]}

    # The verdicts take turns for the room on the page, and are then shown together. The worst classes come first.
    changed = changed.assign(rank=-changed["label"].map(sums["loss"])).sort_values(["rank", "label"])
    shown = changed.loc[changed.groupby("order").cumcount().sort_values(kind="stable").index[:MAX_PICTURES]]
    rows = shown.sort_values(["order", "rank", "label"]).index.tolist()
    return Changes(f"{summary}.", counts, classes, [*_pictures(split, after.places, rows, thumbnails, describe)])


def changed_labels(before: Answers, after: Answers, split: Split, thumbnails: bool) -> Changes:
    """Compare two multi-label models, by the labels that each gives a picture."""
    label_masks = {"label": after.labels > 0, "before": before.outputs > 0, "after": after.outputs > 0}
    mistakes = {key: (label_masks[key] != label_masks["label"]).sum(1) for key in ("before", "after")}
    losses, is_changed = mistakes["after"] - mistakes["before"], (label_masks["before"] != label_masks["after"]).any(1)

    def describe(row: int) -> tuple[str, dict[str, str]]:
        verdict = "worse" if losses[row] > 0 else "better" if losses[row] < 0 else "changed"
        return verdict, {
            key: ", ".join(compress(after.columns, has[row])) or "none" for key, has in label_masks.items()
        }

    rows = [row for row in losses.argsort(descending=True, stable=True).tolist() if is_changed[row]]
    summary = f"{len(rows):,} of {len(losses):,} pictures get other labels."
    pictures = [*_pictures(split, after.places, rows, thumbnails, describe)]
    return Changes(summary, {"changed_images": len(rows)}, pictures=pictures)


def changed_regression_outputs(
    before: Answers, after: Answers, losses: Tensor, split: Split, thumbnails: bool
) -> Changes:
    """Compare two models of a user's own task, which lose so much on each picture."""

    def describe(row: int) -> tuple[str, dict[str, str]]:
        numbers = {"label": after.labels[row], "before": before.outputs[row], "after": after.outputs[row]}
        return "worse", {key: ", ".join(f"{x:.3g}" for x in row.flatten()[:4].tolist()) for key, row in numbers.items()}

    rows = losses.argsort(descending=True)[: int((losses > 0).sum())].tolist()
    summary = f"{len(rows):,} of {len(losses):,} pictures score worse."
    return Changes(summary, pictures=[*_pictures(split, after.places, rows, thumbnails, describe)])


def changed_faces(
    before: Mapping[str, np.ndarray], after: Mapping[str, np.ndarray], paths: Mapping[str, Path], thumbnails: bool
) -> Changes:
    """Compare two detectors' predictions: a face that one is sure of has changed if the other has not found it."""
    lost, new = (
        {key: unmatched_faces(ours[key], theirs[key]) for key in before}
        for ours, theirs in ((before, after), (after, before))
    )
    keys = sorted(
        (key for key in before if len(lost[key]) + len(new[key])), key=lambda key: -len(lost[key]) - len(new[key])
    )

    def picture(key: str) -> ChangedPicture:
        faces = {"before": sure_faces(before[key]), "after": sure_faces(after[key])}
        drawn = [
            with_boxes(open_picture(paths[key]), rows, marked[key], FACE_THUMBNAIL_SIDE)
            for rows, marked in zip(faces.values(), (lost, new), strict=True)
            if thumbnails
        ]
        answers = {stage: f"{len(rows)} face(s)" for stage, rows in faces.items()}
        return ChangedPicture(paths[key].name, f"{len(lost[key])} lost, {len(new[key])} new", answers, drawn)

    total_lost, total_new = (sum(map(len, faces.values())) for faces in (lost, new))
    summary = f"{total_lost:,} faces were lost and {total_new:,} are new, in {len(keys):,} of {len(before):,} pictures."
    counts = {"changed_images": len(keys), "lost_faces": total_lost, "new_faces": total_new}
    return Changes(summary, counts, pictures=[*map(picture, keys[:MAX_FACE_PICTURES])])
