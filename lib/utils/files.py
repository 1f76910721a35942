"""Reading users' files, and writing files so that a crash cannot leave half of one."""

import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO, Any

import jinja2

from .errors import UserError, first_line

write_listeners: list[Callable[[Path], None]] = []  # each hears of every file that `atomic` is about to write


def read_bytes(path: str | Path, max_megabytes: int = 1) -> bytes:
    """Return the content of a file that a user has named."""
    try:
        with open(path, "rb") as file:
            content = file.read((max_megabytes << 20) + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}; check the path") from None
    if len(content) > max_megabytes << 20:
        raise UserError(f"{path} is over {max_megabytes} MB, too large for its kind of file; check the path")
    return content


def not_text(path: str | Path) -> UserError:
    """Return the error for a file that cannot be decoded."""
    return UserError(f"{path} is not UTF-8 text; save it as UTF-8, or unpack it if it is compressed")


def read_text(path: str | Path, max_megabytes: int = 1) -> str:
    """Return the text of a UTF-8 file, without its byte-order mark."""
    try:
        return read_bytes(path, max_megabytes).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise not_text(path) from None


def read_json(path: str | Path, max_megabytes: int) -> Any:
    """Return the content of a JSON file, which may be too large for `read_document`."""
    try:
        return json.loads(read_bytes(path, max_megabytes))
    except UnicodeDecodeError:
        raise not_text(path) from None
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {first_line(error)}") from None


@contextmanager
def atomic(path: str | Path) -> Iterator[IO[bytes]]:
    """Open a binary file that replaces `path` only once it is whole and on disk."""
    partial = Path(path).with_name(f".{Path(path).name}.partial")
    for listener in write_listeners:
        listener(Path(path))
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: str | Path, text: str) -> None:
    """Write a UTF-8 file atomically."""
    with atomic(path) as file:
        file.write(text.encode("utf-8", "backslashreplace"))


@cache
def template(path: Path) -> jinja2.Template:
    """Return one of netcarve's Jinja templates. In an HTML one, no value can become markup."""
    options: Any = {"trim_blocks": True, "lstrip_blocks": True, "keep_trailing_newline": True}
    jinja = jinja2.Environment(autoescape=".html" in path.suffixes, undefined=jinja2.StrictUndefined, **options)
    return jinja.from_string(read_text(path))


def _finite(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: str | Path, content: object, indent: int | None = 2) -> None:
    """Write strict JSON atomically: NaN and infinity become null."""
    write_text(path, json.dumps(_finite(content), indent=indent, allow_nan=False) + "\n")


def is_export(path: str | None) -> bool:
    """Return whether the path is named as an export is."""
    return Path(path or "").suffix.lower() in (".onnx", ".xml", ".param", ".pt2")


def model_file(path: str | Path) -> Path:
    """Return the path, or its model.pt if it is a run folder."""
    return Path(path, "model.pt") if Path(path).is_dir() else Path(path)
