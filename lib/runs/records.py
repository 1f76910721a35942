"""What a run records of itself: its settings in config.yaml, and in run.json what it has read."""

import hashlib
import platform
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
import yaml

from .. import __version__, distributed
from ..utils import FORMAT_VERSION, Settings, UserError, header
from .inputs import input_digests, library_digest, read_record, seedless_digests
from .resuming import ROOT
from .run_files import files_of_run

Record = dict[str, Any]  # the content of a run.json
# A resumed run that trains on with other values of these is another experiment than a run that had them throughout.
RESULT_CHANGING = ("epochs", "lr", "pretrain-lr", "source-lr", "clip-grad", "precision", "loss-scale", "accumulate")


@cache
def _commit() -> str | None:
    if (ROOT / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            describe = ["git", "-C", str(ROOT), "describe", "--always", "--dirty", "--abbrev=12"]
            return subprocess.run(describe, capture_output=True, text=True, timeout=10, check=True).stdout.strip()
    return None


def config_text(script: str, settings: Mapping[str, object]) -> str:
    """Return the content of config.yaml: the settings, and the versions that they ran under."""
    environment = {"netcarve": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    environment |= {"format": FORMAT_VERSION, "commit": _commit(), "processes": distributed.world_size()}  # type: ignore[dict-item]
    content = {**settings, "environment": environment}
    return header(f"{script}.py") + yaml.safe_dump(content, sort_keys=False, allow_unicode=True)


def read_settings(folder: Path) -> Settings:
    """Return the settings in a run's config.yaml."""
    return yaml.safe_load((folder / "config.yaml").read_bytes()) or {}


def new_record(settings: Mapping[str, object], script_text: bytes, known_inputs: Mapping[str, str]) -> Record:
    """Return the digests of a run's code and of its flags' files. Those in `known_inputs` are not read again."""
    inputs = input_digests({flag: value for flag, value in settings.items() if flag not in known_inputs})
    return {
        "script": hashlib.sha256(script_text).hexdigest()[:16],
        "library": library_digest(),
        "inputs": inputs | dict(known_inputs),
        "seedless_inputs": seedless_digests(settings),
        "before_resume": [],
    }


def resumed_record(folder: Path, record: Record, settings: Mapping[str, object]) -> Record:
    """Return the record with what this resume changes. It is refused if a file that the run has read has changed."""
    before = read_record(folder) or record
    for flag, digest in before["inputs"].items():
        if record["inputs"].get(flag) != digest:
            raise UserError(f"the file of --{flag} has changed since this run began; restore it, or start a new run")
    saved = read_settings(folder)
    changes = [f"{flag}={saved[flag]}" for flag in RESULT_CHANGING if saved.get(flag) not in (None, settings.get(flag))]
    if before["script"] != record["script"]:
        is_edited = before["library"] == record["library"]  # and not upgraded
        if is_edited and any(folder.glob("*/result.json")):
            raise UserError("the script has changed since some of these runs ended; restore it from script.txt")
        changes.append(f"script={before['script'][:6]}")
    has_trained = any(path.name == "last.pt" for path in files_of_run(folder))
    history = [*before["before_resume"], " ".join(changes)] if changes and has_trained else before["before_resume"]
    return record | {"before_resume": history}
