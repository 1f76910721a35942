"""Reading the YAML and JSON files that users write. validation.py then checks their content."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from .errors import UserError, first_line
from .files import not_text, read_bytes

MAX_DEPTH, MAX_VALUES = 32, 1_000_000
RECIPES = Path(__file__).resolve().parents[2] / "recipes"


def _unique(pairs: Iterable[tuple[object, object]]) -> dict[str, Any]:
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

    def fetch_flow_collection_start(self, TokenClass: object) -> None:
        if self.flow_level > MAX_DEPTH:  # the scanner's time grows with the square of the depth
            raise RecursionError
        super().fetch_flow_collection_start(TokenClass)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        return _unique(self.construct_pairs(node, deep=True))


def _within_limits(document: object) -> object:
    """YAML's aliases let a few lines stand for an endless or a vast document."""
    level, values = [document], 0
    for _ in range(MAX_DEPTH + 1):
        nested = [part.values() if isinstance(part, dict) else part for part in level if isinstance(part, dict | list)]
        values = values + sum(map(len, nested))
        if values > MAX_VALUES:
            raise ValueError(f"it stands for over {MAX_VALUES:,} values")
        level = [item for part in nested for item in part]
        if not level:
            return document
    raise RecursionError


def read_document(path: str | Path) -> Any:
    """Read a YAML or JSON file as dicts, lists, None and scalars. Scalars may be text, for `validate`."""
    content = re.sub(rb"(?m)^[ \t]*//.*", b"", read_bytes(path))  # the comment lines that editors allow in JSON
    no_break_space = "\N{NO-BREAK SPACE}".encode()  # as pasted from a web page
    content = re.sub(rb"(?m)(^|:)( |%b)+" % no_break_space, lambda gap: gap[0].replace(no_break_space, b" "), content)
    try:
        try:
            return _within_limits(json.loads(content, object_pairs_hook=_unique))
        except json.JSONDecodeError:
            return _within_limits(yaml.load(content, _TextLoader))
    except UnicodeDecodeError:
        raise not_text(path) from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line}: not valid YAML or JSON: {error.problem}") from None
    except RecursionError:
        raise UserError(f"{path} is nested over {MAX_DEPTH} levels deep") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{path}: {first_line(error)}") from None


def find_recipe(name: str) -> Path:
    """Return the user's file, or else the shipped file of that name in recipes/."""
    path = Path(name).expanduser()
    if not path.is_file() and not path.is_absolute():
        inside = path.as_posix().removeprefix("recipes/")
        for shipped in (RECIPES / inside, RECIPES / f"{inside}.yaml"):
            if shipped.is_file():
                return shipped
    return path
