"""Reading flags from four places. Later ones win: defaults, a resumed run's settings, a recipe, the command line."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from ..runs import folder_to_resume
from ..utils import UserError, log, suggest
from .args import Args, flag_name
from .help import help_lines
from .recipes import find_recipe, read_recipe
from .values import Target

# A resumed run may change these; any other change would make its checkpoint mean something else.
CHANGEABLE = {
    *("epochs", "max_steps", "generations", "evaluations", "lr", "clip_grad", "precision", "loss_scale", "accumulate"),
    *("pretrain_lr", "source_lr"),
    *("device", "workers", "compile", "data_dir", "eval_batch_size", "log_every", "save_minutes"),
}


def _hyphenate(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def _choice(convert: Callable[[str], Any], action: argparse.Action, text: str) -> Any:
    """Unlike argparse's own check of choices, this suggests the nearest one."""
    try:
        value = convert(text)
    except ValueError:
        value = None
    if value not in (action.choices or ()) and text != action.default:
        choices = [*map(str, action.choices or ())]
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}{suggest(text, choices)}")
    return value


def _check_changes(saved: dict[str, Any], given: dict[str, Any]) -> None:
    differing = [key for key in given if key in saved and given[key] != saved[key]]
    changes = {key: f"{flag_name(key)} {given[key]} (was {saved[key]})" for key in differing}
    refused = [text for key, text in changes.items() if key not in CHANGEABLE]
    if refused:
        raise UserError(f"a resumed run cannot take {', '.join(refused)}; leave that out, or start a new run")
    if changes:
        log(f"resuming with {', '.join(changes.values())}")


class Parser(argparse.ArgumentParser):
    """argparse with recipes, resumed settings, a short and a long help, and errors of one line."""

    def __init__(self, file: str, description: str | None) -> None:
        self.script, self.script_file = Path(file).stem, os.path.abspath(file)
        self._own_defaults: set[str] = set()
        self.actions: list[argparse.Action] = []
        self.checks: list[Callable[[Args], None]] = []  # `read` calls each with the flags
        self.shown: set[str] = set()  # further shared flags for the short --help, by their attribute in Args
        self._choice_lists: dict[str, Any] = {}  # the choices of each flag that takes several and may be repeated
        layout: Any = partial(argparse.RawDescriptionHelpFormatter, max_help_position=32)
        options: Any = {"formatter_class": layout, "allow_abbrev": False, "add_help": False}
        super().__init__(Path(file).name, "%(prog)s [flags]", description, **options)
        self._record_flags_of(self)
        self.add_argument("-h", "--help", action="help", help="show this script's own flags and the common ones")
        self.add_argument("--help-all", action="store_true", default=argparse.SUPPRESS, help="show every flag")
        self.add_argument("--local-rank", type=int, help=argparse.SUPPRESS)

    def _record_flags_of(self, container: Any) -> Any:
        """argparse has no public list of a parser's flags, so each is noted as it is added, in whichever group."""
        add_argument, add_exclusive = container.add_argument, container.add_mutually_exclusive_group

        def record(*names: str, **options: Any) -> argparse.Action:
            self.actions.append(action := add_argument(*names, **options))
            if action.choices is not None:
                action.type = partial(_choice, action.type or str, action)
                self._choice_lists |= dict.fromkeys(names if options.get("action") == "extend" else (), action.choices)
            return action

        container.add_argument = record
        container.add_mutually_exclusive_group = lambda **options: self._record_flags_of(add_exclusive(**options))
        return container

    def add_argument_group(self, *arguments: Any, **options: Any) -> Any:
        return self._record_flags_of(super().add_argument_group(*arguments, **options))

    def set_defaults(self, **defaults: Any) -> None:
        """Change defaults. They then hold for any model and data: `Args.with_defaults` leaves them alone."""
        self._own_defaults |= defaults.keys()
        super().set_defaults(**defaults)

    def as_subcommand(self, file: str, name: str) -> "Parser":
        """Run as `file name`. The name is a setting, so that no other subcommand takes this one's run or recipe."""

        def same(text: str) -> str:
            if text != name:
                raise argparse.ArgumentTypeError(f"these settings are for `{Path(file).name} {text}`")
            return text

        self.prog, self.script = f"{Path(file).name} {name}", Path(file).stem
        self.add_argument("--command", type=same, default=name, help=argparse.SUPPRESS)
        return self

    def format_help(self, every_flag: bool = False) -> str:
        def shown(action: argparse.Action) -> bool:
            return every_flag or action.dest in self.shown or not getattr(action, "advanced", False)

        with help_lines(self.actions, shown):
            return super().format_help()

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
        saved: dict[str, Any] = {}
        if given.get("resume"):
            if given.get("overwrite"):
                raise UserError("--resume keeps a run and --overwrite deletes it; give one of them")
            if folder := folder_to_resume(self.script, given.get("out")):
                given["out"] = str(folder)
            if given.get("out") and Path(given["out"], "config.yaml").is_file():
                saved = read_recipe(Path(given["out"], "config.yaml"), actions, self.prog)
                _check_changes(saved, given)
                saved = ({"run_format": 1} if "run_format" in actions else {}) | saved
        if "local_rank" in typed:
            os.environ.setdefault("LOCAL_RANK", str(typed["local_rank"]))
        defaults = vars(self.parse_args([]))
        changed = {key for key, value in (saved | given).items() if value != defaults[key]}
        known: dict[str, Any] = {
            "script": self.script,
            "given": changed | set(given),
            "changed": changed,
            "saved": saved,
        }
        shared = {action.dest for action in self.actions if getattr(action, "shared", False)}
        known |= {"script_file": self.script_file, "adaptable": shared - self._own_defaults}
        targets = [action.dest for action in self.actions if isinstance(action, Target)]
        args = Args(**defaults | saved | given | known, target_flags=targets)
        for check in self.checks:
            check(args)
        return args

    def _typed(self, argv: list[str]) -> dict[str, Any]:
        """The flags on the command line, without the defaults of the others."""
        blank = argparse.Namespace(**{action.dest: [] if action.option_strings else () for action in self.actions})
        parsed, unknown = self.parse_known_intermixed_args(self._close_lists(argv), blank)
        if unknown:
            word, names = unknown[0].partition("=")[0], (name for a in self.actions for name in a.option_strings)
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
