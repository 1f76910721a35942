"""Recipes: YAML or JSON files of flag values, such as those in recipes/ and a run's config.yaml."""

import argparse
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..utils import Settings, UserError, migrate_config, migrate_settings, read_document, script_of, suggest, values
from ..utils.validation import as_list, spell_key

NOT_FLAGS = ("environment", "run_format")  # what a config.yaml says of the release that wrote it


def _convert(action: argparse.Action, value: object) -> object:
    """A recipe's value, checked as if it had been typed."""

    def convert_one(item: object) -> object:
        if isinstance(item, list | dict):
            raise ValueError("expected a single value")
        convert: Any = values.switch if action.nargs == 0 else action.type or str
        return convert(str(item).strip())

    if value is None:
        if action.default is not None:
            raise ValueError("the value is missing")
        return None
    if action.nargs not in ("+", "*"):
        return convert_one(value)
    if isinstance(action, values.Target):
        with suppress(argparse.ArgumentTypeError, ValueError):
            return convert_one(value)  # such as a path with a space
    items = value.replace(", ", " ").split() if isinstance(value, str) else as_list(value)
    if not items and action.nargs == "+":
        raise ValueError("the list is empty")
    converted = [convert_one(item) for item in items]
    return action.value_of(converted) if isinstance(action, values.Target) else converted


def read_recipe(path: Path, actions: Mapping[str, argparse.Action], script: str) -> Settings:
    """Return a recipe's values, checked by the script's flags. `actions` has those, by their attribute in Args."""
    document = read_document(path)
    if not isinstance(document, dict):
        raise UserError(f"{path} holds no settings; write one `flag: value` on each line")
    written_by = script_of(path)
    if written_by:
        document = migrate_config({spell_key(key): value for key, value in document.items()}, written_by, actions)
    settings: Settings = {}
    for key, value in sorted(document.items(), key=lambda item: item[0] != "command"):
        dest = spell_key(key).lstrip("_")
        # Neither config.yaml's record of versions, nor its subcommand in a user's copy of that subcommand's file.
        if dest in NOT_FLAGS or (dest == "command" and dest not in actions):
            continue
        if dest not in actions or dest in ("help", "help_all", "config"):
            advice = suggest(key, (name.replace("_", "-") for name in actions if name != dest))
            owner = script_of(path)
            if owner not in (None, script.split()[0]):
                advice = f"; the file is for {owner}"
            raise UserError(f"{path}: {script} has no setting {key!r}{advice}")
        if value is None and "environment" in document:  # a run's config.yaml, in which the flag was unset
            continue
        if dest in settings:
            raise UserError(f"{path}: {key} is given twice")
        try:
            settings[dest] = _convert(actions[dest], value)
        except (argparse.ArgumentTypeError, ValueError) as error:
            raise UserError(f"{path}: {key}: {error}") from None
    return settings


def read_saved_settings(path: Path, actions: Mapping[str, argparse.Action], prog: str, script: str) -> Settings:
    """Return the flags with which the run of a config.yaml goes on, whichever release began it."""
    settings = read_recipe(path, actions, prog)
    config = {spell_key(key): value for key, value in read_document(path).items()}
    rules = migrate_settings(config, script)
    return settings | {name: rule for name, rule in rules.items() if name in actions}
