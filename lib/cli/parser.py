"""Flags from four places. Later ones win: defaults, a resumed run's settings, a recipe, the command line."""

import argparse
import dataclasses
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from ..errors import UserError, suggest
from ..files import read_document, script_of
from ..log import say
from ..resuming import latest

__all__ = ["Args", "Parser", "find_recipe", "pick"]

T = TypeVar("T")

RECIPES = Path(__file__).resolve().parents[2] / "recipes"
# These say where and how a command runs, not what the experiment is, so config.yaml leaves them out.
NOT_SETTINGS = {"config", "out", "resume", "overwrite", "local_rank", "script", "given", "changed", "saved"}
# A resumed run may change these; any other change would make its checkpoint mean something else.
CHANGEABLE = {
    *("epochs", "max_steps", "generations", "evaluations", "lr", "clip_grad", "precision", "loss_scale", "accumulate"),
    *("pretrain_lr", "source_lr"),
    *("device", "workers", "compile", "data_dir", "eval_batch_size", "log_every", "save_minutes"),
}
SWITCH_WORDS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


class Args(argparse.Namespace):
    """The flags' values, the script's name, and which flags the user gave rather than left at their default."""

    script: str
    given: set[str]
    changed: set[str]  # given, and not at their default
    saved: dict[str, Any]  # the settings that a resumed run had

    def refuse(self, reason: str, *names: str) -> None:
        """These flags would do nothing."""
        for name in names:
            if name in self.changed:
                raise UserError(f"leave out {_flag(name)}: {reason}")

    def hold(self, reason: str, *names: str) -> None:
        """A resume may not change these flags after all."""
        for name in names:
            if name in self.saved and self.saved[name] != vars(self)[name]:
                raise UserError(f"this run cannot resume with another {_flag(name)}: {reason}; start a new run")

    def replace(self, **changes: Any) -> "Args":
        return Args(**vars(self) | changes)

    def settings(self) -> dict[str, Any]:
        return {key.replace("_", "-"): value for key, value in vars(self).items() if key not in NOT_SETTINGS}


def pick(kind: type[T], args: Args, **fields: Any) -> T:
    """A dataclass filled from the flags of the same names, and from `fields`."""
    names = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{key: value for key, value in vars(args).items() if key in names} | fields)


def _flag(dest: str) -> str:
    return "--" + dest.replace("_", "-")


def _hyphenate(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


class _Help(argparse.ArgumentDefaultsHelpFormatter, argparse.RawDescriptionHelpFormatter):
    pass


class Parser(argparse.ArgumentParser):
    """argparse with recipes, resumed settings, underscores for hyphens, and errors of one line."""

    def __init__(self, file: str, description: str | None) -> None:
        super().__init__(Path(file).name, "%(prog)s [flags]", description, allow_abbrev=False, formatter_class=_Help)
        self.add_argument("--local-rank", type=int, help=argparse.SUPPRESS)
        self.script = Path(file).stem

    def as_subcommand(self, file: str, name: str) -> "Parser":
        """Run as `file name`. The name is a setting, so that no other subcommand takes this one's run or recipe."""

        def same(text: str) -> str:
            if text != name:
                raise argparse.ArgumentTypeError(f"these settings are for `{Path(file).name} {text}`")
            return text

        self.prog, self.script = f"{Path(file).name} {name}", Path(file).stem
        self.add_argument("--command", type=same, default=name, help=argparse.SUPPRESS)
        return self

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices is not None and value not in action.choices:
            raise argparse.ArgumentError(action, _no_choice(value, action.choices))

    def error(self, message: str) -> NoReturn:
        raise UserError(message)

    def read(self, argv: Sequence[str] | None = None) -> Args:
        typed = self._typed([_hyphenate(word) for word in (sys.argv[1:] if argv is None else argv)])
        given = (self._recipe(find_recipe(typed["config"])) if typed.get("config") else {}) | typed
        saved: dict[str, Any] = {}
        if given.get("resume"):
            if given.get("overwrite"):
                raise UserError("--resume keeps a run and --overwrite deletes it; give one of them")
            if not given.get("out") and latest(self.script).is_dir():
                given["out"] = str(latest(self.script).resolve())
            if given.get("out") and Path(given["out"], "config.yaml").is_file():
                saved = self._recipe(Path(given["out"], "config.yaml"))
                _check_changes(saved, given)
        if "local_rank" in typed:
            os.environ.setdefault("LOCAL_RANK", str(typed["local_rank"]))
        defaults = vars(self.parse_args([]))
        changed = {key for key, value in (saved | given).items() if value != defaults[key]}
        known = {"script": self.script, "given": changed | set(given), "changed": changed, "saved": saved}
        return Args(**defaults | saved | given | known)

    def _typed(self, argv: list[str]) -> dict[str, Any]:
        blank = argparse.Namespace(**{action.dest: [] if action.option_strings else () for action in self._actions})
        parsed, unknown = self.parse_known_intermixed_args(self._closing_lists(argv), blank)
        if unknown:
            word = unknown[0].partition("=")[0]
            raise UserError(f"unknown argument {word}{suggest(word, self._option_string_actions) or '; see --help'}")
        return {key: value for key, value in vars(parsed).items() if value not in ([], ())}

    def _closing_lists(self, argv: list[str]) -> list[str]:
        """A list of choices ends before a word that is none of them: `--export onnx pt2 model.pt` names a model."""
        words: list[str] = []
        flag, choices = "", None
        for word in argv:
            parts = [part for part in word.split(",") if part and not word.startswith("-")]
            if choices and parts and (words[-1] == flag or all(part.lower() in choices for part in parts)):
                words[len(words) - (words[-1] == flag) :] = [f"{flag}={part}" for part in parts]
                continue
            action = self._option_string_actions.get(word)
            flag, choices = word, action.choices if isinstance(action, argparse._ExtendAction) else None
            words.append(word)
        return words

    def _recipe(self, path: Path) -> dict[str, Any]:
        document = read_document(path)
        if not isinstance(document, dict):
            raise UserError(f"{path} holds no settings; write one `flag: value` on each line")
        actions = {action.dest: action for action in self._actions if action.dest not in ("help", "config")}
        settings: dict[str, Any] = {}
        for key, value in sorted(document.items(), key=lambda item: item[0] != "command"):
            dest = key.strip().lstrip("-").replace("-", "_").lower()
            # Neither config.yaml's record of versions, nor its subcommand in a user's copy of that subcommand's file.
            if dest == "environment" or (dest == "command" and dest not in actions):
                continue
            if dest not in actions:
                hint = suggest(key, (name.replace("_", "-") for name in actions))
                if (owner := script_of(path)) not in (None, f"{self.script}.py"):
                    hint = f"; the file is for {owner}"
                raise UserError(f"{path}: {self.prog} has no setting {key!r}{hint}")
            if dest in settings:
                raise UserError(f"{path}: {key} is given twice")
            try:
                settings[dest] = _convert(actions[dest], value)
            except (argparse.ArgumentTypeError, ValueError) as error:
                raise UserError(f"{path}: {key}: {error}") from None
        return settings


def find_recipe(name: str) -> Path:
    """The user's file, or else the shipped recipe of that name, which an installed netcarve keeps in its package."""
    path = Path(name).expanduser()
    if not path.is_file() and not path.is_absolute():
        inside = path.as_posix().removeprefix("recipes/")
        for shipped in (RECIPES / inside, RECIPES / f"{inside}.yaml"):
            if shipped.is_file():
                return shipped
    return path


def _convert(action: argparse.Action, value: Any) -> Any:
    """A recipe's value, checked as if it had been typed."""
    if value is None:
        if action.default is not None:
            raise ValueError("the value is missing")
        return None
    if action.nargs in ("+", "*"):
        items = value.replace(", ", " ").split() if isinstance(value, str) else value
        items = items if isinstance(items, list) else [items]
        if not items and action.nargs == "+":
            raise ValueError("the list is empty")
        return [_convert_one(action, item) for item in items]
    return _convert_one(action, value)


def _convert_one(action: argparse.Action, value: Any) -> Any:
    if isinstance(value, list | dict):
        raise ValueError("expected a single value")
    text = str(value).strip()
    if action.nargs == 0:
        if text.lower() not in SWITCH_WORDS:
            raise ValueError(f"{text!r} is not true or false")
        return SWITCH_WORDS[text.lower()]
    converted = action.type(text) if callable(action.type) else text
    if action.choices is not None and converted not in action.choices:
        raise ValueError(_no_choice(text, action.choices))
    return converted


def _no_choice(text: str, choices: Iterable[str]) -> str:
    return f"{text!r} is not one of {', '.join(choices)}{suggest(text, choices)}"


def _check_changes(saved: dict[str, Any], given: dict[str, Any]) -> None:
    changes = {
        key: f"{_flag(key)} {value} (was {saved[key]})"
        for key, value in given.items()
        if key in saved and value != saved[key]
    }
    refused = [text for key, text in changes.items() if key not in CHANGEABLE]
    if refused:
        raise UserError(f"a resumed run cannot take {', '.join(refused)}; leave that out, or start a new run")
    if changes:
        say(f"resuming with {', '.join(changes.values())}")
