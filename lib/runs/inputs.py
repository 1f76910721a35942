"""A run's record of what it read, by content: its script, netcarve's code, its data, and the files of its flags."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from ..utils import JsonObject, UserError, format_list, is_user_code, migrate_summary, model_file, read_checkpoint

RECORD = "run.json"
NOT_FILES = ("data-dir", "detect", "predict")  # flags whose files do not make an experiment another one
SPLIT_WORDS = {"train": "training", "val": "validation", "test": "test"}


class DataRecord(Protocol):
    """What a run needs of its data."""

    def summary(self) -> JsonObject:
        """Return the content of data.json, which a resume must find again."""

    def unused_flags(self) -> dict[str, str]:
        """Return the flags that these data leave with nothing to do, each with what it is for."""


def _digest(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with open(path, "rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()[:16]


@cache
def library_digest() -> str:
    """Return a digest of `lib`, in whose tables users add their own methods."""
    return _digest(sorted(Path(__file__).parents[1].rglob("*.py")))


def _files_named(value: str) -> list[Path]:
    """The files that a flag's value stands for. A data set's folder has none here: data.json has its pictures."""
    if value.startswith("hf:"):
        from huggingface_hub import try_to_load_from_cache

        config = try_to_load_from_cache(value.removeprefix("hf:"), "config.json")
        value = str(Path(config).parent) if isinstance(config, str) else ""
    path = Path(value.rpartition(":")[0] if is_user_code(value) else value)
    if not path.is_absolute():
        return []
    if model_file(path).is_file():
        return [model_file(path)]
    if (path / "config.json").is_file():
        return sorted(file for file in path.iterdir() if file.suffix in (".json", ".safetensors", ".bin"))
    return []


def input_digests(settings: Mapping[str, object]) -> dict[str, str]:
    """Return, by flag, a digest of the content of the files that it names."""
    digests = {}
    for flag, given in settings.items():
        values = [value for value in (given if isinstance(given, list) else [given]) if isinstance(value, str)]
        with suppress(OSError):  # a flag of the user's own may name anything
            if flag not in NOT_FILES and (files := [file for value in values for file in _files_named(value)]):
                digests[flag] = _digest(files)
    return digests


def seedless_digests(settings: Mapping[str, object]) -> dict[str, str]:
    """Return, for each flag that names one seed of a run with --repeats, a digest that all of its seeds share."""
    digests = {}
    for flag, value in settings.items():
        found = re.match(r"(.*)[/\\]seed-\d+(?![^/\\])", value) if isinstance(value, str) else None
        if found and Path(found[1], RECORD).is_file():
            digests[flag] = _digest([Path(found[1], "config.yaml"), Path(found[1], RECORD)])
    return digests


def read_record(folder: Path) -> JsonObject:
    """Return a run's record. One of an earlier format has none."""
    with suppress(FileNotFoundError):
        return json.loads((folder / RECORD).read_bytes())
    return {}


def describe_contents(record: Mapping[str, Any]) -> dict[str, str]:
    """Return what sets a run's experiment apart beside its settings, under names for a table."""
    if not record:
        return {}
    inputs = record["inputs"] | record["seedless_inputs"]
    contents = {f"{flag}-content": digest[:6] for flag, digest in inputs.items()}
    contents |= {"script-content": record["script"][:6], "library-content": record["library"][:6]}
    return contents | ({"before-resume": " then ".join(record["before_resume"])} if record["before_resume"] else {})


def _describe_change(before: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """Say how two summaries of data differ, if they do. What `before` does not have is not compared."""
    if before["classes"] != now["classes"]:
        gone, new = (sorted({*one["classes"]} - {*other["classes"]}) for one, other in ((before, now), (now, before)))
        parts = [f"{word} classes: {format_list(names)}" for word, names in (("missing", gone), ("new", new)) if names]
        return "; ".join(parts) or "the classes have another order"
    for name, word in SPLIT_WORDS.items():
        if name not in before:
            continue
        was, is_now = before[name], now.get(name, {"images": 0})
        if was["images"] != is_now["images"]:
            return f"it had {was['images']} {word} pictures, and now has {is_now['images']}"
        if "content" in was and was["content"] != is_now["content"]:
            return f"some {word} pictures have other labels or content, or another order"
    return None


def refuse_other_data(folder: Path, summary: Mapping[str, object]) -> None:
    """Raise a UserError if the run in this folder began on data with another summary."""
    if (folder / "data.json").is_file():
        before = migrate_summary(json.loads((folder / "data.json").read_bytes()))
    elif (folder / "model.pt").is_file():
        before = {"classes": read_checkpoint(folder / "model.pt", "model")["card"]["classes"]}
    else:
        return
    change = _describe_change(before, summary)
    if change:
        raise UserError(f"the data have changed since this run began ({change}); restore them, or start a new run")
