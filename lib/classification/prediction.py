"""Classifying picture files with a model file."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import compress
from pathlib import Path

import torch
from torch import Tensor

from .. import distributed
from ..data import Data, Split, Unreadable, UnreadableError, describe_class, open_picture, to_float
from ..layers import evaluating
from ..models import MULTILABEL, Card, Predictor, own_network, restore, to_device
from ..utils import Figures, UserError, finished_model_file, is_user_code, log, read_checkpoint, true_float32, write_csv
from .evaluation import with_tta

MOST_ANSWERED = 10_000  # validation pictures


def load_predictor(path: str, model: str | None, device: torch.device) -> Predictor:
    """Load a teacher's model file onto the device. A user's own network needs its FILE.py:FUNCTION as `model`."""
    content = read_checkpoint(finished_model_file(path), "model")
    card, is_own = Card(**content["card"]), bool(model and is_user_code(model))
    if content["task"] == "detector":
        raise UserError(f"{path} is a face detector, and a classifier is needed; see train_retinaface.py --detect")
    if is_user_code(card.name) and not is_own:
        raise UserError(f"{path} is your own {card.name}, which a file may not run; give --teacher-model again")
    return to_device(restore(content, own_network(model, card) if model and is_own else None), device)


def answer_rows(card: Card, outputs: Tensor) -> list[Figures]:
    """Return each picture's class or labels with their probabilities or, for a user's own task, its outputs by name."""
    if card.own_task == MULTILABEL:
        columns = [f"probability of {name}" for name in card.classes]
        return [
            {"labels": "|".join(compress(card.classes, logits > 0))}
            | dict(zip(columns, logits.sigmoid().tolist(), strict=True))
            for logits in outputs.cpu()
        ]
    if card.own_task:
        return [dict(zip(card.classes, numbers, strict=True)) for numbers in outputs.tolist()]
    shares, labels = (part.tolist() for part in outputs.softmax(1).max(1))
    return [{"class": card.classes[label], "probability": share} for label, share in zip(labels, shares, strict=True)]


@torch.no_grad()
@true_float32()
def predict(model: Predictor, pictures: Sequence[str], table: Path, batch_size: int, tta: bool = False) -> Figures:
    """Print each picture's class and write the table. All ranks must call it, and they share the pictures."""
    card, unreadable, rows = model.card, Unreadable(), list[Figures]()
    classify = with_tta(model, flips=card.split.get("dataset") != "mnist") if tta else model

    def read(path: str) -> Tensor | None:
        try:
            return card.view.of_picture(open_picture(path))
        except UnreadableError as error:
            unreadable.add({path: error.args[1]})
            return None

    rank, ranks = distributed.rank(), distributed.world_size()
    mine = pictures[len(pictures) * rank // ranks : len(pictures) * (rank + 1) // ranks]
    with ThreadPoolExecutor(min(8, distributed.cores_per_process())) as pool:
        for start in range(0, len(mine), batch_size):
            paths = mine[start : start + batch_size]
            views = [(path, view) for path, view in zip(paths, pool.map(read, paths), strict=True) if view is not None]
            if views:
                images = torch.stack([view for _, view in views]).to(model.mean.device).permute(0, 3, 1, 2)
                answers = answer_rows(card, classify(to_float(images)))
                rows += [{"path": path} | answer for (path, _), answer in zip(views, answers, strict=True)]

    rows, skipped = [row for part in distributed.gather(rows) for row in part], unreadable.everywhere()
    if not rows:
        raise UserError("none of the pictures could be read; check the files")
    for row in rows:
        if card.own_task == MULTILABEL:
            log(f"{row['path']}\t{row['labels']}")
        elif card.own_task:
            log("\t".join([row["path"], *(f"{name} {row[name]:.4g}" for name in card.classes)]))
        else:
            english = describe_class(row["class"])
            row |= {"description": english} if english else {}
            log(f"{row['path']}\t{row['class']}\t{row['probability']:.1%}\t{english}".rstrip())
    distributed.on_main(lambda: write_csv(table, rows))
    return {"predictions": rows, "unreadable_images": len(skipped)}


@torch.no_grad()
@true_float32()
def _with_answers(split: Split, model: Predictor, batch_size: int) -> Split:
    blank = model.answers(model.mean.new_zeros(1, len(model.card.classes)))
    answers = blank.new_zeros(len(split), *blank.shape[1:])
    with evaluating(model):
        for images, places in split.numbered().batches(batch_size, shard=True):
            answers[places] = model.answers(model(images))
    return split.with_answers(distributed.sum_over_ranks(answers))


def label_by_model(data: Data, model: Predictor, batch_size: int = 128) -> None:
    """Where the data can give no accuracy, put the model's answers in place of the labels. All ranks must call it.

    That is so for all of unlabelled data, and for validation pictures that the model has learnt from. Other models are
    then scored by their `agreement` with it.
    """
    if data.is_unlabelled and model.card.untrained_head:
        raise UserError("a new head needs labels; give --dataset a folder of pictures for each class")
    if model.card.untrained_head or data.train.metric == "agreement":
        return
    val = data.seen_val or (data.val if data.is_unlabelled else None)
    if val:
        log("validation is by agreement with the starting model's answers")
        data.val = _with_answers(val.sample(MOST_ANSWERED), model, batch_size)
    if data.is_unlabelled:
        data.train, data.test = (_with_answers(split, model, batch_size) for split in (data.train, data.test))
