"""netcarve's own files: tensors and plain values under a format version, written atomically and opened safely."""

import argparse
import hashlib
import pickle
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from .errors import UserError, first_line
from .files import atomic
from .masks import compact

if TYPE_CHECKING:
    from .models import Model

__all__ = ["fingerprint", "load_model", "model_file", "save_model"]

FORMAT_VERSION = 1
KINDS = {"model": "a model file", "training": "a training run's last.pt", "search": "a search's last.pt"}
PARTS = {
    "model": ("task", "card", "notes", "state_dict"),
    "training": ("position", "stepper", "batches"),
    "search": ("fingerprint", "scores", "seconds"),
}


def write(path: str | Path, kind: str, content: dict[str, Any]) -> None:
    try:
        with atomic(path) as file:
            torch.save({"format": "netcarve", "format_version": FORMAT_VERSION, "kind": kind} | content, file)
    except (OSError, RuntimeError) as error:
        raise UserError(f"cannot write {path} ({first_line(error)}); free some disk space, then --resume") from None


def _plain_containers() -> list[Any]:
    """What other people's checkpoints often hold beside the weights: their flags, and a NumPy number or two."""
    scalar = np.float64(0).__reduce__()[0]
    names = [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]  # NumPy 1's and 2's
    return [argparse.Namespace, *names, np.dtype, *(type(np.dtype(kind)) for kind in ("f4", "f8", "i4", "i8"))]


def read_tensors(path: str | Path) -> Any:
    """Any PyTorch or safetensors file, on the CPU. Pickled code is refused, never run."""
    if not Path(path).is_file():
        raise UserError(f"{path} does not exist or is not a file; check the path")
    try:
        with open(path, "rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if file.read(9)[8:] == b"{":  # a safetensors header follows its 8-byte length
                from safetensors.torch import load_file

                return load_file(path)
            file.seek(0)
            with torch.serialization.safe_globals(_plain_containers()):
                return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file can raise nearly anything from the unpickler
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise UserError(f"{path} holds pickled code, which is never run; save a state_dict instead") from None
        cause = error.strerror if isinstance(error, PermissionError) else "it is damaged, or not a weights file"
        raise UserError(f"cannot read {path}: {cause}") from None


def is_ours(content: Any) -> bool:
    return isinstance(content, dict) and isinstance(content.get("format"), str) and content["format"] == "netcarve"


def check(content: Any, kind: str, path: str | Path) -> dict[str, Any]:
    if not is_ours(content):
        raise UserError(f"{path} was not written by netcarve; {KINDS[kind]} is needed")
    if not isinstance(content.get("format_version"), int) or not isinstance(content.get("kind"), str):
        raise UserError(f"cannot read {path}: it is damaged")
    if content["format_version"] > FORMAT_VERSION:
        raise UserError(f"{path} has format {content['format_version']}, newer than {FORMAT_VERSION}; update netcarve")
    if content["kind"] != kind:
        mend = "; use the model.pt beside it" if kind == "model" else ""
        raise UserError(f"{path} is {KINDS.get(content['kind'], 'of an unknown kind')}, not {KINDS[kind]}{mend}")
    if missing := [key for key in PARTS[kind] if key not in content]:
        raise UserError(f"cannot read {path}: it is damaged, and has no {missing[0]}")
    return content


def read(path: str | Path, kind: str) -> dict[str, Any]:
    return check(read_tensors(path), kind, path)


def model_file(path: str | Path) -> Path:
    """A run folder stands for its model.pt."""
    return Path(path, "model.pt") if Path(path).is_dir() else Path(path)


def fingerprint(model: nn.Module) -> str:
    """A digest of the weights and buffers, whatever their device and layout."""
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()


def save_model(model: "Model", path: str | Path, **notes: Any) -> None:
    """Write a model, with all that is needed to rebuild it. `notes` are plain values for later scripts."""
    write(path, "model", {"task": model.task, "card": asdict(model.card), "notes": notes} | compact(model.net))


def load_model(path: str | Path, model: nn.Module | None = None) -> Any:
    """The Classifier or Detector in a model file or run folder, in eval mode on the CPU.

    It takes NCHW images in [0, 1]. A file never makes this import code, so for a network of your own, pass
    a fresh instance as `model`.
    """
    from .models import restore  # here, since the models import this module

    return restore(read(model_file(path), "model"), model)
