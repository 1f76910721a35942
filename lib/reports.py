"""What a classifier's run folder shows beside the figures: the confusion matrix, and the graph in TensorBoard."""

import copy
import io
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout

from . import distributed, plots
from .errors import first_line
from .evaluation import Accuracy
from .files import write_table
from .log import say
from .models import Classifier
from .run import Run

__all__ = ["confusion_size", "write_confusion", "write_graph"]

MOST_CLASSES, MOST_NAMED, MOST_NUMBERED = 2000, 40, 16


def confusion_size(classes: Sequence[str]) -> int:
    """0 where there are too many classes for a matrix to be worth its memory."""
    return len(classes) if len(classes) <= MOST_CLASSES else 0


def write_confusion(accuracy: Accuracy, classes: Sequence[str], run: Run) -> None:
    if accuracy.confusion is None or not distributed.is_main():
        return
    counts = accuracy.confusion.tolist()
    rows = [[name, *row] for name, row in zip(classes, counts, strict=True)]
    write_table(run.folder / "confusion.csv", ["true class", *classes], rows)
    shares = (100 * accuracy.confusion / accuracy.confusion.sum(1, keepdim=True).clamp_min(1)).numpy()
    with plots.figure(run.folder / "confusion.png", size=(7.5, 6.5)) as axes:
        axes.figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=100), label="% of the true class")
        axes.set(xlabel="predicted", ylabel="true")
        if len(classes) <= MOST_NAMED:
            names = [name if len(name) <= 24 else f"{name[:23]}…" for name in classes]
            names = [name.encode("utf-8", "replace").decode() for name in names]
            axes.set_xticks(range(len(names)), names, rotation=45, ha="right")
            axes.set_yticks(range(len(names)), names)
        if len(classes) <= MOST_NUMBERED:
            for true, row in enumerate(counts):
                for guess, count in enumerate(row):
                    colour = "white" if shares[true, guess] > 50 else "black"
                    axes.text(guess, true, count or "", ha="center", va="center", color=colour, fontsize=8)


def write_graph(model: Classifier, run: Run) -> None:
    if distributed.is_main():
        try:
            with warnings.catch_warnings(), redirect_stdout(io.StringIO()):
                warnings.simplefilter("ignore")  # the tracer warns of every Python condition
                run.board.add_graph(copy.deepcopy(model).eval(), model.example(2))
        except Exception as error:  # a network that cannot be traced can still be trained
            say(f"TensorBoard gets no graph of this model: {first_line(error)}")
