"""The values of a script's flags, and which of them the user gave."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ..runs import Run
from ..utils import FORMAT_VERSION, UserError, warn

# These say where and how a command runs, not what the experiment is, so config.yaml leaves them out.
NOT_SETTINGS = {"config", "out", "resume", "overwrite", "local_rank", "help_all"}
NOT_FLAGS = {
    "script",
    "script_file",
    "adaptable",
    "given",
    "changed",
    "saved",
    "open_inner",
    "target_flags",
    "sweep_cache",
}
T = TypeVar("T")


def flag_name(dest: str) -> str:
    """Spell an attribute of Args as its flag: `max_macs` is `--max-macs`."""
    return "--" + dest.replace("_", "-")


class Args(argparse.Namespace):
    """The flags' values, as attributes."""

    script: str
    script_file: str
    adaptable: set[str]  # the shared flags whose defaults the script has not set
    given: set[str]  # typed, or in a recipe
    changed: set[str]  # given, and not at their default
    saved: dict[str, Any]  # the settings that a resumed run had
    run_format: int = FORMAT_VERSION  # of the release that began the run, whose splits and views a resume keeps
    open_inner: "Callable[[Args, Any], Run] | None" = None  # opens the subfolder of this seed or target
    target_flags: Sequence[str] = ()  # those of which several values make a sweep
    sweep_cache: dict[str, Any] | None = None  # in a sweep: what `once` has made

    def _is_newly_changed(self, name: str) -> bool:
        """A resumed run's settings were checked when it began, and also hold the defaults that its model set."""
        return name in self.changed and not (name in self.saved and self.saved[name] == vars(self).get(name))

    def refuse(self, reason: str, *names: str) -> None:
        """Raise a UserError if any of these flags was changed, since it would do nothing."""
        for name in names:
            if self._is_newly_changed(name):
                raise UserError(f"leave out {flag_name(name)}: {reason}")

    def ignore(self, reason: str, *names: str) -> None:
        """Warn of those of these flags that were changed, since they do nothing."""
        if unused := [flag_name(name) for name in names if self._is_newly_changed(name)]:
            warn(f"{', '.join(unused)} {'is' if len(unused) == 1 else 'are'} not used: {reason}")

    def hold(self, reason: str, *names: str) -> None:
        """Raise a UserError if a resume changes any of these flags."""
        for name in names:
            if name in self.saved and self.saved[name] != vars(self)[name]:
                raise UserError(f"this run cannot resume with another {flag_name(name)}: {reason}; start a new run")

    def replace(self, **changes: Any) -> "Args":
        """Return a copy with other values."""
        return Args(**vars(self) | changes)

    def is_open(self, name: str) -> bool:
        """Return whether the script has this flag, and neither it, the user nor a resumed run has chosen its value."""
        if name not in self or name in self.given or name in self.saved:
            return False
        return vars(self)[name] is None or name in self.adaptable

    def with_defaults(self, **defaults: Any) -> "Args":
        """Return a copy with these values for those of the flags that are open. They are then open no longer."""
        chosen = {name: value for name, value in defaults.items() if self.is_open(name)}
        return self.replace(**chosen, adaptable=self.adaptable - chosen.keys())

    def only(self, *names: str) -> dict[str, Any]:
        """Return the values of those of the named flags that the script has and that are set, as keyword arguments."""
        return {name: vars(self)[name] for name in names if vars(self).get(name) is not None}

    def once(self, name: str, make: Callable[[], T]) -> T:
        """Return `make()`. All targets of a sweep get what the first of them made under this name, for their seed."""
        if self.sweep_cache is None:
            return make()
        if name not in self.sweep_cache:
            self.sweep_cache[name] = make()
        return self.sweep_cache[name]

    def settings(self) -> dict[str, Any]:
        """Return what config.yaml records."""
        left_out = NOT_SETTINGS | NOT_FLAGS
        return {key.replace("_", "-"): value for key, value in vars(self).items() if key not in left_out}
