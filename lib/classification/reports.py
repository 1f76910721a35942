"""What a classifier's run folder shows beside its metrics: the confusion matrix, and the graph in TensorBoard."""

import copy
import io
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from itertools import compress

import pandas as pd
from torch import Tensor

from .. import distributed
from ..data import Data
from ..models import Card, Predictor
from ..runs import Run
from ..utils import first_line, log, plots, write_csv
from .evaluation import Accuracy
from .prediction import answer_rows

MAX_CLASSES, MAX_NAMED, MAX_NUMBERED = 2000, 40, 16


def confusion_size(classes: Sequence[str]) -> int:
    """Return the side of the confusion matrix, or 0 if there are too many classes for one."""
    return len(classes) if len(classes) <= MAX_CLASSES else 0


def write_answers(accuracy: Accuracy, data: Data, run: Run) -> None:
    """Write predictions.csv, if the accuracy on the test images has kept their answers."""
    if accuracy.answers and distributed.is_main():
        rows = [
            {"path": data.test.name(place), "class": data.classes[guess], "probability": probability}
            | {"true class": data.classes[data.test.label(place)]}
            for place, guess, probability in accuracy.answers
        ]
        write_csv(run.folder / "predictions.csv", rows)


def write_label_answers(card: Card, logits: Tensor, data: Data, places: Sequence[int], run: Run) -> None:
    """Write predictions.csv of a multi-label model, for the test images at these places."""
    if distributed.is_main():
        rows = [
            {"path": data.test.name(place), "true labels": "|".join(compress(data.classes, data.test.label(place)))}
            | answer
            for place, answer in zip(places, answer_rows(card, logits), strict=True)
        ]
        write_csv(run.folder / "predictions.csv", rows)


def write_confusion(accuracy: Accuracy, classes: Sequence[str], run: Run) -> None:
    """Write confusion.csv and confusion.png."""
    if accuracy.confusion is None or not distributed.is_main():
        return
    counts = accuracy.confusion.tolist()
    table = pd.DataFrame(counts, columns=pd.Index(list(classes), dtype=object))
    table.insert(0, "true class", pd.Series(classes, dtype=object), allow_duplicates=True)
    write_csv(run.folder / "confusion.csv", table)
    shares = (100 * accuracy.confusion / accuracy.confusion.sum(1, keepdim=True).clamp_min(1)).numpy()
    with plots.figure(run.folder / "confusion.png", size=(7.5, 6.5)) as axes:
        axes.figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=100), label="% of the true class")
        axes.set(xlabel="predicted", ylabel="true")
        if len(classes) <= MAX_NAMED:
            names = [name if len(name) <= 24 else f"{name[:23]}…" for name in classes]
            names = [name.encode("utf-8", "replace").decode() for name in names]
            axes.set_xticks(range(len(names)), names, rotation=45, ha="right")
            axes.set_yticks(range(len(names)), names)
        if len(classes) <= MAX_NUMBERED:
            for true, row in enumerate(counts):
                for guess, count in enumerate(row):
                    colour = "white" if shares[true, guess] > 50 else "black"
                    axes.text(guess, true, count or "", ha="center", va="center", color=colour, fontsize=8)


def write_graph(model: Predictor, run: Run) -> None:
    """Send the model's graph to TensorBoard, if it can be traced."""
    if distributed.is_main():
        try:
            with warnings.catch_warnings(), redirect_stdout(io.StringIO()):
                warnings.simplefilter("ignore")  # the tracer warns of every Python condition
                run.board.add_graph(copy.deepcopy(model).eval(), model.example(2))
        except Exception as error:  # a network that cannot be traced can still be trained
            log(f"TensorBoard gets no graph of this model: {first_line(error)}")
