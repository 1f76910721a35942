"""Keeping a call from replacing the files of another model, and from leaving them beside its own."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from ..checkpoint import fingerprint
from ..export import FILES
from ..layers import expand
from ..models import Model
from ..runs import files_of_run
from ..utils import FailedRunError, UserError, format_list, log, owner_of, read_checkpoint, write_json

EXPORTS_RECORD_FILE = (
    "exports.json"  # the model that `export` has written into a folder, and a digest of each of its files
)
MODEL_FILES = ("model.pt", "report.html", *FILES.values())
MODEL_FILES += ("model.bin", "model.int8.bin", "model.ncnn.bin", "model.ncnn.json", "model.onnx.data")


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def model_files_in(folder: Path) -> list[Path]:
    """List the folder's files that have the names of a model's."""
    return [folder / name for name in MODEL_FILES if (folder / name).is_file()]


def _holds_weights_of(path: Path, model: Model) -> bool:
    with suppress(UserError):
        stored, state = expand(read_checkpoint(path, "model"))[0], model.net.state_dict()
        return stored.keys() == state.keys() and all(
            torch.equal(stored[name].to(tensor.dtype), tensor.cpu()) for name, tensor in state.items()
        )
    return False


def files_of_other_models(folder: Path, model: Model) -> list[Path]:
    """List the `model_files_in` a folder, but for this model's model.pt and those that `export` has written of it."""
    digests = {}
    with suppress(OSError, ValueError, LookupError, TypeError):
        digests = json.loads((folder / EXPORTS_RECORD_FILE).read_bytes())[fingerprint(model)]
    files = [path for path in model_files_in(folder) if digests.get(path.name) != _digest(path)]
    if folder / "model.pt" in files and _holds_weights_of(folder / "model.pt", model):
        return [path for path in files if path.name not in ("model.pt", "report.html")]
    if folder / "model.pt" in files and owner_of(folder):  # the records of its run would describe a model that is gone
        files += [path for path in files_of_run(folder) if path not in files]
    return files


def record_exports(folder: Path, model: Model) -> None:
    """Note that the folder's exports are of this model."""
    exports = [path for path in model_files_in(folder) if path.name not in ("model.pt", "report.html")]
    if exports:
        write_json(folder / EXPORTS_RECORD_FILE, {fingerprint(model): {path.name: _digest(path) for path in exports}})


def refuse_unless_overwrite(folder: Path, files: Sequence[Path], overwrite: bool) -> None:
    """Raise a UserError if there are files to be lost, unless the caller has allowed that."""
    if files and not overwrite:
        names = format_list((path.relative_to(folder) for path in files), 4)
        raise UserError(f"{folder} already holds {names}; give another folder, or overwrite=True to delete them")


@contextmanager
def replacing(folder: Path, files: Sequence[Path]) -> Iterator[None]:
    """Move some of a folder's files aside. They are deleted if the block ends well, and put back if it does not."""
    if not files:
        yield
        return
    aside = Path(tempfile.mkdtemp(prefix="replaced-", dir=folder))
    for number, path in enumerate(files):
        path.rename(aside / f"{number}-{path.name}")
    try:
        yield
    except FailedRunError:  # its files stay, and they have the names of those that were moved
        log(f"the folder's earlier files are kept in {aside}")
        raise
    except BaseException:
        for number, path in enumerate(files):
            (aside / f"{number}-{path.name}").replace(path)
        aside.rmdir()
        raise
    shutil.rmtree(aside)
