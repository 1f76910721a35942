"""The figures that every classifier's result.json has."""

from typing import Any

from .data import Data
from .evaluation import Accuracy
from .log import amount
from .models import Model
from .profiling import count

__all__ = ["classifier_result", "summary"]


def classifier_result(model: Model, data: Data, test: Accuracy, val_top1: float | None) -> dict[str, Any]:
    """All ranks must call it, after their last use of the data."""
    accuracy = {"top1": test.top1, "top5": test.top5, "test_loss": test.loss, "val_top1": val_top1}
    images = {"test_images": test.images, "unreadable_images": len(data.unreadable.everywhere())}
    return accuracy | images | count(model, model.example())


def summary(result: dict[str, Any]) -> str:
    return f"{result['top1']:.2f}% test top-1, {amount(result['macs'])} MACs, {amount(result['params'])} parameters"
