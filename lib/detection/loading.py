"""From label files to the training, validation and test pictures."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .. import distributed
from ..data import (
    FOREIGN,
    SplitRecord,
    SplitSpec,
    file_ids,
    first_copies,
    hold_out,
    hold_out_by_name,
    is_among,
    listed_ids,
    pack_ids,
    unlisted_rules,
    unseen_validation_pictures,
)
from ..utils import UserError, flag, format_list, own_warnings, silence, values
from .batches import FaceData
from .labels import LabelledPicture, in_name_order, read_labels
from .scoring import TestSet, load_test_set

WIDER_NAME = re.compile(r"(\d+)_.+_\1_\d+")  # such as 0_Parade_marchingband_0_849
FORMATS = "in WIDER's, COCO's, YOLO's or Pascal VOC's format"


@dataclass(frozen=True)
class FaceSpec(SplitSpec):
    """Which label files to train on, and which pictures to test on."""

    labels: Sequence[str] | None = flag(
        values.path, None, f"labels to train on, {FORMATS} (default: widerface/train in --data-dir)", nargs="+"
    )
    evaluate: str | None = flag(values.path, None, "labels, or a folder of pictures, to test on, such as widerface/val")
    categories: Sequence[str] | None = flag(
        str, None, "the categories that are faces, if the labels have several", nargs="+", metavar="NAME"
    )
    ground_truth: str | None = flag(
        values.path,
        None,
        "folder of WIDER's .mat files (default: --evaluate's labels)",
        needs="--evaluate or --predictions",
    )
    test_scale: str = flag(("original", "1600-2150"), "original", "1600-2150 enlarges each test picture to those sides")


def _ids(pictures: Sequence[LabelledPicture]) -> np.ndarray:
    return np.array([picture.id for picture in pictures], np.int64)


def _read(spec: FaceSpec) -> list[LabelledPicture]:
    """The labelled pictures with their ids, in the order that the split's rule needs."""
    files = (read_labels(file, categories=spec.categories) for file in spec.labels or ())
    pictures = [
        one
        for file_pictures in files
        for one in (file_pictures if spec.split_rule == "order" else in_name_order(file_pictures))
    ]
    ids = file_ids([picture.path for picture in pictures], distributed.cores_per_process())
    return [replace(picture, id=picture_id) for picture, picture_id in zip(pictures, ids.tolist(), strict=True)]


def _split(pictures: Sequence[LabelledPicture], spec: FaceSpec) -> tuple[torch.Tensor, torch.Tensor, float]:
    """The places of the training and the validation pictures, both shuffled, and the fraction that is held out."""
    if spec.split_rule == "order":
        return *hold_out(len(pictures), spec.val_fraction, spec.split_seed), spec.val_fraction
    order, names = hold_out(len(pictures), 0, spec.split_seed)[0], [picture.name for picture in pictures]
    names = first_copies(_ids(pictures), names) if spec.split_rule == "content" else names
    is_held, fraction = hold_out_by_name(names, spec.val_fraction, spec.split_seed, "validation")
    return order[torch.from_numpy(~is_held)[order]], order[torch.from_numpy(is_held)[order]], fraction


def learnt_faces(
    earlier: Sequence[SplitRecord], given: Sequence[LabelledPicture] = ()
) -> tuple[np.ndarray, list[dict[str, Any]]]:
    """Return the ids of the pictures that these detectors have learnt from, and their rules that find none here.

    The `given` training labels stand in for a detector's own, if those are gone. Foreign weights are taken to have
    learnt from those of them that are WIDER FACE's.
    """
    ids, open_rules = [listed_ids(earlier)], []
    for rule in unlisted_rules(earlier):
        settings = {
            key: rule[key]
            for key in ("labels", "categories", "split_rule", "split_seed", "val_fraction")
            if key in rule
        }
        spec, pictures = FaceSpec(**settings), given
        if rule["dataset"] == FOREIGN:
            pictures = [picture for picture in given if WIDER_NAME.fullmatch(picture.path.stem)]
        with suppress(UserError), silence(), own_warnings():
            pictures = _read(spec) or pictures
        if pictures:
            ids.append(_ids(pictures)[_split(pictures, spec)[0].numpy()])
        elif rule["dataset"] != FOREIGN:
            open_rules.append(rule)
    return np.concatenate(ids), open_rules


def load_faces(spec: FaceSpec, size: int, device: torch.device) -> FaceData:
    """Read and split the label files. `size` is the side of the training crops. All ranks must call it."""
    usual = Path(spec.data_dir, "widerface", "train")
    if not spec.labels and not (usual / "label.txt").is_file():
        raise UserError(
            "there are no faces to train on; download WIDER FACE's training images (shuoyang1213.me/WIDERFACE) to "
            f"{usual / 'images'} and InsightFace's RetinaFace labels to {usual / 'label.txt'}, or give --labels FILE"
        )
    if size < 64:
        raise UserError(f"--image-size {size} leaves the coarsest level too few positions; give 64 or more")
    pictures = distributed.on_main(lambda: _read(replace(spec, labels=spec.labels or [str(usual)])))
    if not any(len(picture.faces) for picture in pictures):
        raise UserError(f"there is no face to train on in {format_list(spec.labels or [usual])}")
    kept, held, fraction = _split(pictures, spec)
    before, open_rules = distributed.on_main(lambda: learnt_faces(spec.earlier, pictures))
    train = [pictures[index] for index in sorted(kept[: spec.limit_train].tolist())]
    held = held[torch.from_numpy(~is_among(_ids(pictures)[held.numpy()], _ids(train)))]
    unseen = unseen_validation_pictures(_ids(pictures)[held.numpy()], before)
    chosen = held if unseen is None else held[torch.from_numpy(unseen)]
    val = [pictures[index] for index in sorted(chosen[: spec.limit_eval].tolist())]

    split = {"dataset": "faces", "split_rule": spec.split_rule, "split_seed": spec.split_seed, "val_fraction": fraction}
    split |= {"seen": pack_ids(np.concatenate([before, _ids(train)]))} | (
        {"unlisted": open_rules} if open_rules else {}
    )
    spare = distributed.cores_per_process() - (device.type == "cpu")  # on a CPU, training needs a core too
    data = FaceData(train, val, size, device, min(8, spare) if spec.workers is None else spec.workers, split=split)
    return data if unseen is not None else replace(data, val=[], seen_val=val)


def load_unseen_test_set(spec: FaceSpec, *splits: SplitRecord) -> TestSet:
    """Return the pictures of --evaluate, but for those that one of these splits has seen. All ranks must call it."""
    assert spec.evaluate
    seen = distributed.on_main(lambda: learnt_faces(splits)[0])
    test_set = load_test_set(spec.evaluate, spec.ground_truth, spec.test_scale, None, spec.categories)
    return test_set.unseen(seen, may_be_none=spec.resumed).limited(spec.limit_eval)
