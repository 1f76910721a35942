"""Reading flags from four places. Later ones win: defaults, a resumed run's settings, a recipe, the command line."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import MISSING, Field, fields, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from ..runs import folder_to_resume
from ..utils import Settings, UserError, find_recipe, flag_name, log, suggest
from ..utils.validation import as_list
from ..utils.values import METAVARS, Target
from .args import Args, Condition, Origin
from .recipes import read_recipe, read_saved_settings

# A resumed run may change these; any other change would make its checkpoint mean something else.
CHANGEABLE = {
    *("epochs", "max_steps", "generations", "evaluations", "lr", "clip_grad", "precision", "loss_scale", "accumulate"),
    *("pretrain_lr", "source_lr", "max_minutes"),
    *("device", "workers", "compile", "data_dir", "eval_batch_size", "log_every", "save_minutes"),
}


def _hyphenate(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def _checked(convert: Callable[[str], object], action: argparse.Action, text: str) -> object:
    """Convert a flag's text. Unlike argparse, this keeps a UserError's message, and suggests the nearest choice."""
    try:
        value = convert(text)
    except ValueError as error:
        if action.choices is None:
            raise argparse.ArgumentTypeError(str(error)) from None
        value = None
    if action.choices is not None and value not in action.choices and text != action.default:
        choices = [*map(str, action.choices)]
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}{suggest(text, choices)}")
    return value


def _check_changes(saved: Settings, given: Settings, folder: Path) -> None:
    differing = [key for key in given if key in saved and given[key] != saved[key]]
    changes = {key: f"{flag_name(key)} {given[key]} (was {saved[key]})" for key in differing}
    refused = [text for key, text in changes.items() if key not in CHANGEABLE]
    if refused:
        raise UserError(f"a resumed run cannot take {', '.join(refused)}; leave that out, or start a new run")
    if "max_steps" in changes and any(folder.glob("*/last.pt")):
        raise UserError("this run cannot resume with another --max-steps: it would outdate its stages; start a new run")
    if changes:
        log(f"resuming with {', '.join(changes.values())}")


def flag_adder(group: Any) -> Callable[..., None]:
    """Return `add(flag, kind, default, help, **options)`, a short form of an argparse group's `add_argument`.

    `kind` is a converter from `cli.values`, a tuple of choices, or `bool` for a switch with a `--no-` form. A flag with
    no `help` is hidden, and one that is not `common` shows only in --help-all. `needs` and `used_with` are a Condition
    under which the flag does something: otherwise the first refuses it, and the second warns of it.
    """

    def add(
        flag: str,
        kind: object,
        default: Any,
        help: str | None,
        *,
        common: bool = True,
        needs: str = "",
        used_with: str = "",
        **options: Any,
    ) -> None:
        how: dict[str, Any] = {"type": kind, "metavar": METAVARS.get(kind)}
        if kind is bool:
            how = {"action": argparse.BooleanOptionalAction}
        elif isinstance(kind, tuple):
            how = {"type": str.lower, "choices": kind}
        line = help.replace("%", "%%") if help else argparse.SUPPRESS
        action = group.add_argument(flag, default=default, help=line, **how | options)
        action.is_common = common
        action.conditions = [Condition(action.dest, needs, True), Condition(action.dest, used_with, False)]

    return add


def flag_fields(spec: Any, declared: bool = True) -> Iterator[tuple[type, Field[Any]]]:
    """Yield each field that declares a flag, or if not `declared` takes any, with its dataclass or one inside it."""
    for part in fields(spec):
        if is_dataclass(part.type):
            yield from flag_fields(part.type, declared)
        elif "flag" in part.metadata and (part.metadata["flag"] or not declared):
            yield spec, part


def _without_placement(words: Sequence[str]) -> list[str]:
    placement = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    placement.add_argument("--out", "--local-rank")
    placement.add_argument("--overwrite", "--resume", action="store_true")
    return placement.parse_known_args(words)[1]


def _pinned(word: str) -> str:
    """A path through a `latest` link names the run that the link leads to now, since it will move on."""
    name, equals, path = word.partition("=") if word.startswith("--") else ("", "", word)
    if "latest" not in Path(path).parts or not os.path.exists(path):
        return word
    real = Path(path).resolve()
    return name + equals + str(real.relative_to(Path.cwd()) if real.is_relative_to(Path.cwd()) else real)


class Parser(argparse.ArgumentParser):
    """argparse with recipes, resumed settings, a short and a long help, and errors of one line."""

    def __init__(self, file: str, description: str | None) -> None:
        self.script, self.script_file = Path(file).stem, os.path.abspath(file)
        self._own_defaults: set[str] = set()
        self.actions: list[argparse.Action] = []
        self.shown: set[str] = set()  # further flags for the short --help, by their attribute in Args
        self.use_of_other_flag: Callable[[str], str | None] = lambda flag: None  # says which other script has a flag
        self._shared: set[str] = set()
        self._conditions: list[Condition] = []
        self._groups: dict[str, Any] = {}
        self._choice_lists: dict[str, Any] = {}  # the choices of each flag that takes several and may be repeated
        layout: Any = partial(argparse.RawDescriptionHelpFormatter, max_help_position=32)
        options: Any = {"formatter_class": layout, "allow_abbrev": False, "add_help": False}
        super().__init__(Path(file).name, "%(prog)s [flags]", description, **options)
        self._record_flags_of(self)
        self.add_argument("-h", "--help", action="help", help="show this script's own flags and the common ones")
        self.add_argument("--help-all", action="store_true", default=argparse.SUPPRESS, help="show every flag")
        self.add_argument("--local-rank", type=int, help=argparse.SUPPRESS)

    def _record_flags_of(self, container: Any) -> object:
        """argparse has no public list of a parser's flags, so each is noted as it is added, in whichever group."""
        add_argument, add_exclusive = container.add_argument, container.add_mutually_exclusive_group

        def record(*names: str, **options: object) -> argparse.Action:
            self.actions.append(action := add_argument(*names, **options))
            if action.type or action.choices:
                action.type = partial(_checked, action.type or str, action)
            if options.get("action") == "extend" and action.choices:
                self._choice_lists |= dict.fromkeys(names, action.choices)
            return action

        container.add_argument = record
        container.add_mutually_exclusive_group = lambda **options: self._record_flags_of(add_exclusive(**options))
        return container

    def add_argument_group(self, *arguments: Any, **options: Any) -> Any:
        return self._record_flags_of(super().add_argument_group(*arguments, **options))

    def add_flags(
        self, *specs: type, without: Collection[str] = (), needs: str = "", used_with: str = "", **options: object
    ) -> None:
        """Add the flags that these dataclasses declare, unless the script has them already. `Args.fill` reads them.

        `needs` and `used_with` are as in `flag_adder`, and hold for all of them beside their own.
        """
        for owner, part in (pair for spec in specs for pair in flag_fields(spec)):
            if part.name in without or any(action.dest == part.name for action in self.actions):
                continue
            title = re.sub(r"(?<=.)(?=[A-Z])", " ", owner.__name__.removesuffix("Spec")).lower()
            if title not in self._groups:
                self._groups[title] = self.add_argument_group(title)
            default = part.default if part.default_factory is MISSING else part.default_factory()
            declared = {"common": False} | part.metadata["flag"] | options
            flag_adder(self._groups[title])(flag_name(part.name), default=default, **declared)
            self._shared.add(part.name)
            self.add_condition(part.name, needs=needs, used_with=used_with)

    def add_condition(self, *names: str, needs: str = "", used_with: str = "") -> None:
        """Say when these flags, by their attribute in Args, do something in this script: see `flag_adder`."""
        for name in names:
            self._conditions += [Condition(name, needs, True), Condition(name, used_with, False)]

    def set_defaults(self, **defaults: object) -> None:
        """Change defaults. They then hold for any model and data: `Args.set_defaults` leaves them alone."""
        self._own_defaults |= defaults.keys()
        super().set_defaults(**defaults)

    def as_subcommand(self, file: str, name: str) -> "Parser":
        """Run as `file name`. The name is a setting, so that no other subcommand takes this one's run or recipe."""

        def same(text: str) -> str:
            if text != name:
                raise UserError(f"these settings are for `{Path(file).name} {text}`")
            return text

        self.prog, self.script = f"{Path(file).name} {name}", Path(file).stem
        self.add_argument("--command", type=same, default=name, help=argparse.SUPPRESS)
        return self

    def on_behalf_of(self, file: str) -> "Parser":
        """Run under the name of the script that has handed its command line over, and in that script's run folders."""
        self.prog, self.script = Path(file).name, Path(file).stem
        return self

    def format_help(self, every_flag: bool = False) -> str:
        """Return --help, or --help-all. Each flag's line ends in its default."""
        lines = {action: action.help for action in self.actions}
        for action, line in lines.items():
            if not (every_flag or action.dest in self.shown or getattr(action, "is_common", True)):
                action.help = argparse.SUPPRESS
            elif (
                argparse.SUPPRESS not in (line, action.default)
                and action.default is not None
                and "(default" not in (line or "")
            ):
                default = ("off", "on")[bool(action.default)] if action.nargs == 0 else action.default
                action.help = f"{line or ''} (default: {' '.join(map(str, as_list(default))).replace('%', '%%')})"
        text = super().format_help()
        for action, line in lines.items():
            action.help = line
        return text

    def error(self, message: str) -> NoReturn:
        raise UserError(message)

    def read(self, argv: Sequence[str] | None = None) -> Args:
        """Return the flags' values, from the command line or from `argv`. Underscores may stand for hyphens."""
        words = [_hyphenate(word) for word in (sys.argv[1:] if argv is None else argv)]
        if sum(word.partition("=")[0] == "--config" for word in words) > 1:
            raise UserError("--config is given twice, and a run reads one recipe; join the two files")
        typed = self._typed(words)
        if typed.get("help_all"):
            print(self.format_help(every_flag=True), end="")
            self.exit()
        actions = {action.dest: action for action in self.actions}
        given = (read_recipe(find_recipe(typed["config"]), actions, self.prog) if typed.get("config") else {}) | typed
        saved: Settings = {}
        if given.get("resume"):
            if given.get("overwrite"):
                raise UserError("--resume keeps a run and --overwrite deletes it; give one of them")
            folder = folder_to_resume(self.script, given.get("out"))
            if folder:
                given["out"] = str(folder)
            if given.get("out") and Path(given["out"], "config.yaml").is_file():
                saved = read_saved_settings(Path(given["out"], "config.yaml"), actions, self.prog, self.script)
                _check_changes(saved, given, Path(given["out"]))
        if "local_rank" in typed:
            os.environ.setdefault("LOCAL_RANK", str(typed["local_rank"]))
        before = vars(self.parse_args([])) | saved
        conditions = [
            condition for action in self.actions for condition in getattr(action, "conditions", ())
        ] + self._conditions
        origin = Origin(
            self.script,
            self.script_file,
            conditions=[condition for condition in conditions if condition.text],
            shared=self._shared,
            targets=[action.dest for action in self.actions if isinstance(action, Target)],
            open=self._shared - self._own_defaults - saved.keys() - given.keys(),
            changed={key for key, value in given.items() if value != before[key]},
            saved=saved,
            typed=[*map(_pinned, _without_placement(words))],
        )
        return Args(**before | given, resumed=bool(saved), origin=origin)

    def _typed(self, argv: list[str]) -> Settings:
        """The flags on the command line, without the defaults of the others."""
        blank = argparse.Namespace(**{action.dest: [] if action.option_strings else () for action in self.actions})
        parsed, unknown = self.parse_known_intermixed_args(self._close_lists(argv), blank)
        if unknown:
            word, names = unknown[0].partition("=")[0], (name for a in self.actions for name in a.option_strings)
            use = self.use_of_other_flag(word)
            if use:
                raise UserError(f"leave out {word}: it is for {use}")
            raise UserError(f"unknown argument {word}{suggest(word, names) or '; see --help-all'}")
        return {key: value for key, value in vars(parsed).items() if value not in ([], ())}

    def _close_lists(self, argv: list[str]) -> list[str]:
        """A list of choices ends before a word that is none of them: `--export onnx pt2 model.pt` names a model."""
        words: list[str] = []
        flag, choices = "", None
        for word in argv:
            parts = [part for part in word.split(",") if part and not word.startswith("-")]
            if choices and parts and (words[-1] == flag or all(part.lower() in choices for part in parts)):
                words[len(words) - (words[-1] == flag) :] = [f"{flag}={part}" for part in parts]
            else:
                flag, choices = word, self._choice_lists.get(word)
                words.append(word)
        return words
