"""netcarve's .pt files: tensors and plain values under a format version, written atomically and opened safely."""

from pathlib import Path
from typing import Any

import torch

from .dict_types import SavedState
from .errors import UserError, cannot_write
from .files import atomic
from .migrations import migrate_checkpoint
from .tensor_files import read_tensors

FORMAT_VERSION = 4
KINDS = {"model": "a model file", "training": "a training run's last.pt", "search": "a search's last.pt"}
KINDS |= {"rankings": "a file of rankings"}
PARTS = {
    "model": ("task", "card", "notes", "state_dict"),
    "training": ("position", "stepper", "batches"),
    "search": ("fingerprint", "scores", "seconds"),
    "rankings": ("rankings",),
}


def write_checkpoint(path: str | Path, kind: str, content: SavedState) -> None:
    """Write a file of one of the KINDS. It replaces the file at `path` only once it is whole."""
    try:
        with atomic(path) as file:
            torch.save({"format": "netcarve", "format_version": FORMAT_VERSION, "kind": kind} | content, file)
    except (OSError, RuntimeError) as error:
        raise cannot_write(path, error) from None


def is_checkpoint(content: object) -> bool:
    """Return whether netcarve wrote this content."""
    return isinstance(content, dict) and isinstance(content.get("format"), str) and content["format"] == "netcarve"


def check_checkpoint(content: Any, kind: str, path: str | Path) -> SavedState:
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
    missing = [key for key in PARTS[kind] if key not in content]
    if missing:
        raise UserError(f"cannot read {path}: it is damaged, and has no {missing[0]}")
    return migrate_checkpoint(content, Path(path))


def read_checkpoint(path: str | Path, kind: str) -> SavedState:
    """Read and check a file of one of the KINDS."""
    return check_checkpoint(read_tensors(path), kind, path)
