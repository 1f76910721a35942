"""The WIDER FACE protocol (Yang et al. 2016): its prediction files, its ground truth, and average precision."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import numpy as np

from ..utils import UserError, first_line, interval_of_share, read_text, write_text
from .labels import LabelledPicture, key_of

Predictions = Mapping[str, np.ndarray]  # by `event/stem`: rows of x, y, w, h and score
LEVELS = ("easy", "medium", "hard")
THRESHOLDS, HIT_IOU = 1000, 0.5
SURE_SCORE = 0.6
RESAMPLINGS, MOST_RESAMPLED = 200, 500  # for the bootstrap, which draws more pictures than that in groups


@dataclass(frozen=True)
class GroundTruth:
    """One picture's faces."""

    boxes: np.ndarray  # x, y, w, h
    counted: dict[str, np.ndarray]  # for each result key, which of the faces count; the others are ignored
    crowds: np.ndarray = field(default_factory=lambda: np.zeros((0, 4)))  # corners; what is found inside is ignored


@dataclass(frozen=True)
class Curve:
    """A precision-recall curve, and its average precision in percent."""

    ap: float
    recall: np.ndarray
    precision: np.ndarray
    interval: tuple[float, float]  # of 95%, by a bootstrap over the pictures
    resampled: np.ndarray  # the bootstrap's APs. Its draws are the same for all predictions on the same pictures
    pictures: float  # the number of equally full pictures that would weigh as evenly as these do


def as_prediction(detections: np.ndarray) -> np.ndarray:
    """Convert rows of `detect` to WIDER's whole-pixel x, y, w, h and score."""
    corners = np.trunc(detections[:, :4].astype(np.float64))
    return np.column_stack([corners[:, :2], corners[:, 2:] - corners[:, :2], detections[:, 4]])


def write_predictions(predictions: Predictions, folder: Path) -> None:
    """Write EVENT/STEM.txt for each picture, in WIDER's format."""
    for key, rows in predictions.items():
        lines = [PurePosixPath(key).name, str(len(rows))]
        lines += [f"{x:.0f} {y:.0f} {w:.0f} {h:.0f} {score!r}" for x, y, w, h, score in (rows + 0.0).tolist()]
        (folder / key).parent.mkdir(parents=True, exist_ok=True)
        write_text(folder / f"{key}.txt", "\n".join(lines) + "\n")


def _read_prediction(path: Path) -> np.ndarray:
    lines = [(number, line) for number, line in enumerate(read_text(path, 64).splitlines(), 1) if line.strip()]
    if len(lines) < 2 or lines[1][1].strip() != str(len(lines) - 2):
        raise UserError(f"{path} should have a name, a count, and so many rows of `x y w h score`; is it cut short?")
    rows = np.zeros((len(lines) - 2, 5))
    for index, (number, line) in enumerate(lines[2:]):
        try:
            x, y, width, height, score = map(float, line.split())
        except ValueError:
            raise UserError(f"{path}, line {number}: expected the five numbers `x y w h score`") from None
        rows[index] = x, y, width, height, score
    if not np.isfinite(rows).all():
        raise UserError(f"{path}, line {lines[2 + np.isfinite(rows).all(1).argmin()][0]}: a number is not finite")
    return rows


def read_predictions(folder: str | Path) -> dict[str, np.ndarray]:
    """Read a folder of prediction files, or a run folder's, by `event/stem`."""
    folder = Path(folder, "predictions") if Path(folder, "predictions").is_dir() else Path(folder)
    paths = sorted(path for path in folder.rglob("[!.]*") if path.suffix.lower() == ".txt")
    if not paths:
        raise UserError(f"there are no prediction files in {folder}; they are EVENT/STEM.txt")
    return {key_of(path.relative_to(folder).as_posix()): _read_prediction(path) for path in paths}


def read_ground_truth(folder: str | Path) -> dict[str, GroundTruth]:
    """Read WIDER's .mat files of the validation set, by `event/stem`."""
    from scipy.io import loadmat

    def column(name: str, key: str) -> list[np.ndarray]:
        path = Path(folder, f"wider_{name}_val.mat")
        try:
            return list(loadmat(str(path))[key][:, 0])
        except Exception as error:  # SciPy's reader has many ways to fail on a wrong file
            cause = first_line(error) if path.is_file() else "it does not exist"
            raise UserError(f"cannot read {path}: {cause}; give the ground_truth folder of WIDER's tools") from None

    events, stems, boxes = (column("face", key) for key in ("event_list", "file_list", "face_bbx_list"))
    chosen, truths = {level: column(level, "gt_list") for level in LEVELS}, {}
    for e, event in enumerate(events):
        for i, stem in enumerate(stems[e][:, 0]):
            faces = boxes[e][i, 0].astype(np.float64).reshape(-1, 4)
            numbers = np.arange(1, len(faces) + 1)
            counted = {f"ap_{level}": np.isin(numbers, chosen[level][e][i, 0]) for level in LEVELS}
            truths[f"{event[0]}/{stem[0]}"] = GroundTruth(faces, counted)
    return truths


def truth_of(picture: LabelledPicture) -> GroundTruth:
    """Return a label file's ground truth, in which every face counts that has an area and is not marked difficult."""
    corner, size = picture.faces[:, :2], picture.faces[:, 2:4] - picture.faces[:, :2]
    counted = (size > 0).all(1) & ~np.isin(np.arange(len(size)), picture.difficult)
    return GroundTruth(np.column_stack([corner, size]).astype(np.float64), {"ap": counted}, picture.crowds)


def _in_a_crowd(rows: np.ndarray, crowds: np.ndarray) -> np.ndarray:
    """Whether half of each prediction lies in one of the regions, which is COCO's rule."""
    start, size = rows[:, None, :2], rows[:, None, 2:4]
    shared = (np.minimum(start + size, crowds[:, 2:]) - np.maximum(start, crowds[:, :2])).clip(0).prod(2)
    return (shared >= HIT_IOU * size.prod(2).clip(1)).any(1)


def _nearest(rows: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Each prediction's face of highest overlap, or -1 if that is too little. Both end pixels count."""
    (x, y, w, h), (fx, fy, fw, fh) = rows[:, :4].T[:, :, None], boxes.T
    shared = (np.minimum(x + w, fx + fw) - np.maximum(x, fx) + 1).clip(0)
    shared *= (np.minimum(y + h, fy + fh) - np.maximum(y, fy) + 1).clip(0)
    iou = shared / np.maximum((w + 1) * (h + 1) + (fw + 1) * (fh + 1) - shared, 1e-9)
    return np.where(iou.max(1) >= HIT_IOU, iou.argmax(1), -1)


def sure_faces(rows: np.ndarray) -> np.ndarray:
    """Return the predictions that `--detect` would report."""
    return rows[rows[:, 4] > SURE_SCORE]


def unmatched_faces(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the `sure_faces` that are not among the sure ones of other predictions."""
    ours, theirs = sure_faces(rows), sure_faces(others)
    return ours[_nearest(ours, theirs[:, :4]) < 0] if len(ours) and len(theirs) else ours


def _curve(scores: Mapping[int, np.ndarray], hits: Mapping[int, np.ndarray], faces: Sequence[int]) -> Curve:
    """All three are by the picture's number."""
    thresholds, groups = 1 - np.arange(1, THRESHOLDS + 1) / THRESHOLDS, min(len(faces), MOST_RESAMPLED)
    draws = np.random.default_rng(0).multinomial(groups, np.full(groups, 1 / groups), RESAMPLINGS)
    weights = np.vstack([np.ones(groups), draws])  # the pictures as they are, and then each resampling

    def at_least(parts: Mapping[int, np.ndarray]) -> np.ndarray:
        counts = np.zeros((groups, THRESHOLDS))
        for number, part in parts.items():
            counts[number % groups] += len(part) - np.searchsorted(np.sort(part), thresholds)
        return weights @ counts

    found, total = at_least(hits), weights @ np.bincount(np.arange(len(faces)) % groups, faces)
    recall, precision = found / total.clip(1)[:, None], found / at_least(scores).clip(1)
    envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
    aps = 100 * (np.diff(recall, prepend=0) * envelope).sum(1)
    ap, pictures = min(100.0, float(aps[0])), max(1.0, np.sum(faces) ** 2 / max(1, np.square(faces).sum()))
    interval = interval_of_share(ap, float(aps[1:].var()), pictures)
    return Curve(ap, recall[0], envelope[0], interval, aps[1:], float(pictures))


def average_precision(
    predictions: Predictions, truths: Mapping[str, GroundTruth], faceless: bool = False
) -> dict[str, Curve]:
    """Return the curve of each level, over the pictures of `truths`. One with no predictions has found nothing.

    WIDER's protocol skips pictures with no faces; with `faceless`, what is found in them is false.
    """
    every = np.concatenate([np.zeros(0), *(predictions[key][:, 4] for key in truths if key in predictions)])
    lowest, highest = (every.min(), every.max()) if len(every) else (0, 1)
    keys = list(next(iter(truths.values())).counted)
    scores: dict[str, dict[int, np.ndarray]] = {key: {} for key in keys}
    hits: dict[str, dict[int, np.ndarray]] = {key: {} for key in keys}
    for number, (name, truth) in enumerate(truths.items()):
        rows = predictions.get(name, np.zeros((0, 5)))
        if not len(rows) or not (len(truth.boxes) or faceless):
            continue
        rows = rows[np.argsort(-rows[:, 4], kind="stable")]
        score = (rows[:, 4] - lowest) / (highest - lowest) if highest > lowest else np.ones(len(rows))
        nearest = _nearest(rows, truth.boxes) if len(truth.boxes) else np.full(len(rows), -1)
        first = np.zeros(len(rows), bool)
        first[np.unique(nearest, return_index=True)[1]] = True
        is_false = (nearest < 0) & ~_in_a_crowd(rows, truth.crowds)
        for key, counted in truth.counted.items():
            on_counted = np.append(counted, False)[nearest]
            scores[key][number] = score[on_counted | is_false]
            hits[key][number] = score[on_counted & first]
    return {k: _curve(scores[k], hits[k], [truth.counted[k].sum() for truth in truths.values()]) for k in keys}
