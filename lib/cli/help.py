"""Declaring a flag in one line, and choosing which flags the short --help shows."""

import argparse
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ..utils.validation import as_list
from .values import METAVARS

# The shared flags that most runs use. --help shows these and a script's own, and --help-all every flag.
COMMON = {"config", "out", "resume", "overwrite", "seed", "device", "dataset", "data_dir", "image_size", "limit_train"}
COMMON |= {"limit_eval"}
COMMON |= {"val_fraction", "model", "init", "epochs", "batch_size", "optimizer", "lr", "weight_decay", "schedule"}
COMMON |= {"repeats"}


def flag_adder(group: Any, shared: bool = False) -> Callable[..., None]:
    """Return `add(flag, kind, default, help, **options)`, a short form of an argparse group's `add_argument`.

    `kind` is a converter from `cli.values`, a tuple of choices, or `bool` for a switch with a `--no-` form. Most
    `shared` flags are left out of the short --help.
    """

    def add(flag: str, kind: Any, default: Any, help: str, **options: Any) -> None:
        how: dict[str, Any] = {"type": kind, "metavar": METAVARS.get(kind)}
        if kind is bool:
            how = {"action": argparse.BooleanOptionalAction}
        elif isinstance(kind, tuple):
            how = {"type": str.lower, "choices": kind}
        action = group.add_argument(flag, default=default, help=help.replace("%", "%%"), **how | options)
        action.shared = shared
        action.advanced = shared and action.dest not in COMMON

    return add


@contextmanager
def help_lines(actions: Iterable[argparse.Action], shown: Callable[[argparse.Action], bool]) -> Iterator[None]:
    """Inside the block, the flags that are not `shown` have no help line, and the others' lines end in the default."""
    lines = {action: action.help for action in actions}
    for action, line in lines.items():
        if not shown(action):
            action.help = argparse.SUPPRESS
        elif line != argparse.SUPPRESS and "(default" not in (line or "") and action.default is not None:
            default = ("off", "on")[bool(action.default)] if action.nargs == 0 else action.default
            text = " ".join(map(str, as_list(default))).replace("%", "%%")
            action.help = line if action.default == argparse.SUPPRESS else f"{line or ''} (default: {text})"
    try:
        yield
    finally:
        for action, line in lines.items():
            action.help = line
