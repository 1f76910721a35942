"""Reading the text files that people type, and writing files so that a crash cannot leave half of one."""

import codecs
import csv
import io
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import yaml

from .errors import UserError, first_line

__all__ = ["atomic", "read_document", "write_csv", "write_json"]

MOST_DEPTH, MOST_VALUES = 32, 1_000_000


def read_text(path: str | Path, most_megabytes: int = 1) -> str:
    """The text of a UTF-8 or UTF-16 file, without its byte-order mark."""
    try:
        with open(path, "rb") as file:
            raw = file.read((most_megabytes << 20) + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}; check the path") from None
    if len(raw) > most_megabytes << 20:
        raise UserError(f"{path} is over {most_megabytes} MB, too large for its kind of file; check the path")
    if raw.startswith(b"\x1f\x8b"):
        raise UserError(f"{path} is compressed; unpack it with gunzip")
    try:
        return raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def script_of(settings: Path) -> str | None:
    """The script that a recipe or a config.yaml names in its first line, as in `# prune.py channels: ...`."""
    with suppress(UserError):
        if found := re.match(r"# (.+?\.py)\b[ \w]*:", read_text(settings)):
            return found[1]
    return None


def _unique(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if not isinstance(key, str):
            raise ValueError("a key must be a plain word")
        if key in mapping:
            raise ValueError(f"{key} is given twice")
        mapping[key] = value
    return mapping


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text: YAML's own guesses read 1e-3 as a word, 010 as eight and a folder `no` as false."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [rule for rule in rules if rule[0].endswith(":null")]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def fetch_flow_collection_start(self, TokenClass: Any) -> None:
        if self.flow_level > MOST_DEPTH:  # the scanner's time grows with the square of the depth
            raise RecursionError
        super().fetch_flow_collection_start(TokenClass)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        return _unique(self.construct_pairs(node, deep=True))


def _within_limits(document: Any) -> Any:
    """YAML's aliases let a few lines stand for an endless or a vast document."""
    level, values = [document], 0
    for _ in range(MOST_DEPTH + 1):
        nested = [part.values() if isinstance(part, dict) else part for part in level if isinstance(part, dict | list)]
        if (values := values + sum(map(len, nested))) > MOST_VALUES:
            raise ValueError(f"it stands for over {MOST_VALUES:,} values")
        if not (level := [item for part in nested for item in part]):
            return document
    raise RecursionError


def read_document(path: str | Path) -> Any:
    """A YAML or JSON file as dicts, lists, None and scalars. The caller converts the scalars, which may be text."""
    text = re.sub(r"(?m)^[ \t]*//.*", "", read_text(path))  # the comment lines that editors allow in JSON
    text = re.sub(r"(?m)(^|:)[ \xa0]+", lambda gap: gap[0].replace("\xa0", " "), text)  # as pasted from a web page
    try:
        try:
            return _within_limits(json.loads(text, object_pairs_hook=_unique))
        except json.JSONDecodeError:
            return _within_limits(yaml.load(text, _TextLoader))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line}: not valid YAML or JSON: {error.problem}") from None
    except RecursionError:
        raise UserError(f"{path} is nested over {MOST_DEPTH} levels deep") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{path}: {first_line(error)}") from None


@contextmanager
def atomic(path: str | Path) -> Iterator[IO[bytes]]:
    """A binary file that replaces `path` only once it is whole and on disk."""
    partial = Path(path).with_name(f".{Path(path).name}.partial")
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: str | Path, text: str) -> None:
    with atomic(path) as file:
        file.write(text.encode("utf-8", "backslashreplace"))


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: str | Path, content: Any, indent: int | None = 2) -> None:
    """Strict JSON: NaN and infinity become null."""
    write_text(path, json.dumps(_finite(content), indent=indent, allow_nan=False) + "\n")


def _cell(value: Any) -> Any:
    """Spreadsheets run a cell that starts like a formula; an apostrophe keeps it text."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value


def write_table(path: str | Path, columns: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_cell, row) for row in (columns, *rows))
    write_text(path, text.getvalue())


def write_csv(path: str | Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """One column for every key that any row has."""
    rows = list(rows)
    columns = list(dict.fromkeys(key for row in rows for key in row))
    write_table(path, columns, ([row.get(column, "") for column in columns] for row in rows))
