"""Reading anyone's PyTorch or safetensors file. Nothing in a file is ever imported or run.

A checkpoint often names classes beside its weights, such as a `Path` among its settings. PyTorch's `weights_only`
loader is given an inert stand-in for each of them.
"""

import argparse
import pickle
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .errors import UserError, format_list

MODEL_FILES = ("config.json", "*.ckpt", "*.pth", "*.pth.tar", "*.pt", "*.safetensors")
NUMPY_KINDS = ("?", "f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u4", "u8", "U", "S", "O")


class StandIn:
    """What is read in place of an object of an unknown class. It keeps the object's attributes, as plain values."""

    def __init__(self, *_arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


class _DictStandIn:
    """For a subclass of dict. PyTorch's loader fills only dicts of the plain types."""

    def __new__(cls, *_arguments: object) -> Any:
        return OrderedDict()


class _AttributeStandIn:
    """For `getattr`, by which a file names a method, a nested class or a member of an enum."""

    def __new__(cls, *_arguments: object) -> Any:
        return StandIn


class _ListStandIn:
    def __new__(cls, *_arguments: object) -> Any:
        return []


def _plain_classes() -> list[Any]:
    """The classes that are read as they are: a script's flags, and NumPy's numbers and strings."""
    scalar = np.float64(0).__reduce__()[0]
    names = [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]  # NumPy 1's and 2's
    return [argparse.Namespace, *names, np.dtype, *(type(np.dtype(kind)) for kind in NUMPY_KINDS)]


def _load_with_stand_ins(path: str | Path) -> object:
    """A file does not say which of its classes are containers. The loader's error does, and the file is read again."""
    with torch.serialization.safe_globals(_plain_classes()), open(path, "rb") as file:
        unknown = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(file) else []
        stand_ins: dict[str, type] = {
            name: type(f"StandIn{number}", (StandIn,), {}) for number, name in enumerate(unknown)
        }
        stand_ins["builtins.getattr"] = _AttributeStandIn
        while True:
            file.seek(0)
            try:
                with torch.serialization.safe_globals([StandIn, *((kind, name) for name, kind in stand_ins.items())]):
                    return torch.load(file, map_location="cpu", weights_only=True)
            except pickle.UnpicklingError as error:
                container = next((name for name, kind in stand_ins.items() if repr(kind) in str(error)), None)
                if container is None or not issubclass(stand_ins[container], StandIn):
                    raise
                stand_ins[container] = _DictStandIn if "SETITEM" in str(error) else _ListStandIn


def _why_missing(path: Path) -> str:
    folder = path.parent
    if path.name == "model.pt" and folder.is_dir():
        if any((folder / name).exists() for name in ("sweep.csv", "repeats.csv")):
            return f"{folder} is a sweep or has --repeats; give the subfolder of one of its runs"
        if not (folder / "config.yaml").exists():
            files = [file for depth in ("", "*/", "*/*/") for name in MODEL_FILES for file in folder.glob(depth + name)]
            models = {file.parent if file.with_name("config.json").exists() else file for file in files}
            if models:
                listed = format_list(sorted(model.relative_to(folder) for model in models))
                return f"{folder} is a folder of checkpoints; give the path of one of them: {listed}"
    return f"{path} does not exist or is not a file; check the path"


def _is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def pickled_code_error(path: str | Path, network: str = "") -> UserError:
    """Return the refusal of a file that needs its own code. `network` is the key of the network in it, as `['net']`."""
    mend = f"torch.save(torch.load({Path(path).name!r}, weights_only=False){network}.state_dict(), 'weights.pt')"
    return UserError(
        f"{path} holds pickled code, which is never run; if you trust the file, save its weights alone: {mend}"
    )


def read_tensors(path: str | Path) -> Any:
    """Read any PyTorch or safetensors file, on the CPU. An object of an unknown class becomes a StandIn."""
    path = Path(path)
    if not path.is_file():
        raise UserError(_why_missing(path))
    try:
        with open(path, "rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"  # the header follows its 8-byte length
        if is_safetensors:
            from safetensors.torch import load_file

            return load_file(path)
        if not _is_torchscript(path):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return _load_with_stand_ins(path)
    except Exception as error:  # a damaged file can raise nearly anything from the unpickler
        if isinstance(error, pickle.UnpicklingError) and any(word in str(error) for word in ("GLOBAL", "StandIn")):
            raise pickled_code_error(path) from None
        if "legacy .tar format" in str(error):
            mend = f"torch.save(torch.load({path.name!r}, weights_only=False), 'weights.pt')"
            legacy = "is in PyTorch's legacy tar format, which cannot be read without running code"
            raise UserError(f"{path} {legacy}; if you trust the file, convert it: {mend}") from None
        cause = error.strerror if isinstance(error, PermissionError) else "it is damaged, or not a weights file"
        raise UserError(f"cannot read {path}: {cause}") from None
    mend = f"torch.save(torch.jit.load({path.name!r}).state_dict(), 'weights.pt')"
    raise UserError(
        f"{path} is a TorchScript program, which is never run; if you trust the file, save its weights alone, "
        f"and give them with the --model that they belong to: {mend}"
    )
