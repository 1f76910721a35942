"""Saving and loading a model file. docs/models.md describes its content."""

import hashlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from .layers import compact, hold_zeros
from .models import Model, restore
from .utils import model_file, read_checkpoint, write_checkpoint


def fingerprint(model: nn.Module) -> str:
    """Return a digest of the weights and buffers, whatever their device and layout, and of a thinned grid."""
    digest = hashlib.sha256()
    if isinstance(model, Model) and (model.rescales or "tokens" in model.card.edits):
        digest.update(repr((model.card.image_size, model.card.edits.get("tokens"))).encode())
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()


def save_model(model: Model, path: str | Path, **notes: object) -> None:
    """Write a model, with all that is needed to rebuild it. `notes` are plain values for later scripts."""
    description = {"task": model.task, "card": asdict(model.card), "notes": notes}
    write_checkpoint(path, "model", description | compact(model.net))


def load_model(path: str | Path, model: nn.Module | None = None) -> Any:
    """Load the Classifier or Detector of a model file or run folder, in eval mode on the CPU.

    It takes NCHW images in [0, 1]. A file never makes this import code, so for a network of your own, pass
    a fresh instance as `model`. Pruned weights stay zero if you train it.
    """
    loaded = restore(read_checkpoint(model_file(path), "model"), model)
    hold_zeros(loaded.net)
    return loaded
