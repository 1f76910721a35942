"""netcarve's .pt files: tensors and plain values under a format version, written atomically and opened safely."""

import argparse
import pickle
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .errors import UserError, cannot_write
from .files import atomic
from .migrations import migrate_checkpoint

FORMAT_VERSION = 3
KINDS = {"model": "a model file", "training": "a training run's last.pt", "search": "a search's last.pt"}
KINDS |= {"rankings": "a file of rankings"}
PARTS = {
    "model": ("task", "card", "notes", "state_dict"),
    "training": ("position", "stepper", "batches"),
    "search": ("fingerprint", "scores", "seconds"),
    "rankings": ("rankings",),
}


def write_checkpoint(path: str | Path, kind: str, content: dict[str, Any]) -> None:
    """Write a file of one of the KINDS. It replaces the file at `path` only once it is whole."""
    try:
        with atomic(path) as file:
            torch.save({"format": "netcarve", "format_version": FORMAT_VERSION, "kind": kind} | content, file)
    except (OSError, RuntimeError) as error:
        raise cannot_write(path, error) from None


def _plain_containers() -> list[Any]:
    """What other people's checkpoints often hold beside the weights: their flags, and a NumPy number or two."""
    scalar = np.float64(0).__reduce__()[0]
    names = [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]  # NumPy 1's and 2's
    return [argparse.Namespace, *names, np.dtype, *(type(np.dtype(kind)) for kind in ("f4", "f8", "i4", "i8"))]


def read_tensors(path: str | Path) -> Any:
    """Read any PyTorch or safetensors file, on the CPU. Pickled code is refused, never run."""
    if not Path(path).is_file():
        folder = Path(path).parent
        if any((folder / name).exists() for name in ("sweep.csv", "repeats.csv")) and Path(path).name == "model.pt":
            raise UserError(f"{folder} is a sweep or has --repeats; give the subfolder of one of its runs")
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
        if "legacy .tar format" in str(error):
            mend = f"torch.save(torch.load({Path(path).name!r}, weights_only=False), 'weights.pt')"
            legacy = "is in PyTorch's legacy tar format, which cannot be read without running code"
            raise UserError(f"{path} {legacy}; if you trust the file, convert it: {mend}") from None
        cause = error.strerror if isinstance(error, PermissionError) else "it is damaged, or not a weights file"
        raise UserError(f"cannot read {path}: {cause}") from None


def is_checkpoint(content: Any) -> bool:
    """Return whether netcarve wrote this content."""
    return isinstance(content, dict) and isinstance(content.get("format"), str) and content["format"] == "netcarve"


def check_checkpoint(content: Any, kind: str, path: str | Path) -> dict[str, Any]:
    """Return the content in today's format, if it is a whole file of this kind. Otherwise say what it is."""
    if not is_checkpoint(content):
        raise UserError(f"{path} was not written by netcarve; {KINDS[kind]} is needed")
    if not isinstance(content.get("format_version"), int) or not isinstance(content.get("kind"), str):
        raise UserError(f"cannot read {path}: it is damaged")
    if content["format_version"] > FORMAT_VERSION:
        raise UserError(f"{path} has format {content['format_version']}, newer than {FORMAT_VERSION}; update netcarve")
    if content["kind"] != kind:
        advice = "; use the model.pt beside it" if kind == "model" else ""
        raise UserError(f"{path} is {KINDS.get(content['kind'], 'of an unknown kind')}, not {KINDS[kind]}{advice}")
    if missing := [key for key in PARTS[kind] if key not in content]:
        raise UserError(f"cannot read {path}: it is damaged, and has no {missing[0]}")
    return migrate_checkpoint(content, Path(path))


def read_checkpoint(path: str | Path, kind: str) -> dict[str, Any]:
    """Read and check a file of one of the KINDS."""
    return check_checkpoint(read_tensors(path), kind, path)
