"""The values of a script's flags, and the dataclasses that they fill."""

import argparse
import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, NamedTuple, TypeVar

from ..runs import Run
from ..utils import Settings, UserError, flag_name, warn
from ..utils.validation import as_list

# These say where and how a command runs, not what the experiment is, so config.yaml leaves them out.
NOT_SETTINGS = {"config", "out", "resume", "resumed", "overwrite", "local_rank", "help_all", "origin"}
T = TypeVar("T")


class Condition(NamedTuple):
    """When a flag does something, such as `--schedule step|multistep` or `--nms and no --results`."""

    dest: str
    text: str
    is_strict: bool  # whether the flag is refused otherwise, and not only named in a warning


@dataclass
class Origin:
    """Where the values of an Args have come from, and what a sweep adds to them."""

    script: str
    script_file: str
    conditions: list[Condition]
    shared: set[str]  # the flags that dataclasses have declared
    targets: list[str]  # the flags of which several values make a sweep
    open: set[str]  # the shared flags whose values neither the user, a resumed run nor the script has chosen
    changed: set[str]  # the flags that were typed or in a recipe, with another value than they had without that
    saved: Settings  # the settings that a resumed run had
    typed: list[str]  # the command line, but for where the run goes
    open_inner: Callable[..., Run] | None = None  # opens the subfolder of this seed or target
    made: dict[str, Any] = field(default_factory=dict)  # by `once`


class Args(argparse.Namespace):
    """The flags' values, as attributes."""

    origin: Origin
    resumed: bool  # whether they are those of a run that has begun

    def fill(self, spec: type[T], **others: object) -> T:
        """Return a dataclass whose `flag` fields have the flags' values, as have those of the dataclasses inside it."""
        given = {}
        for part in fields(spec):  # type: ignore[arg-type]
            if isinstance(part.type, type) and is_dataclass(part.type):
                given[part.name] = self.fill(part.type)
            elif part.metadata.get("if_chosen"):
                given |= self.chosen(part.name)
            elif "flag" in part.metadata and (part.metadata["flag"] is None or part.name in self.origin.shared):
                given |= self.only(part.name)
        return spec(**given | others)

    def only(self, *names: str) -> Settings:
        """Return the values of those of the named flags that the script has and that are set, as keyword arguments."""
        return {name: vars(self)[name] for name in names if vars(self).get(name) is not None}

    def chosen(self, *names: str) -> Settings:
        """Return the values of those of the named flags that the user, a resumed run or the script has chosen."""
        return self.only(*(name for name in names if name not in self.origin.open))

    def is_changed(self, name: str) -> bool:
        """Return whether the user has given this flag another value than its default."""
        return name in self.origin.changed

    def set_defaults(self, **defaults: object) -> None:
        """Set those of these flags that the script has, and that nobody has `chosen`. They count as chosen then."""
        for name, value in defaults.items():
            if name in self and not self.chosen(name):
                setattr(self, name, value)
                self.origin.open = self.origin.open - {name}

    def replace(self, **changes: object) -> "Args":
        """Return a copy with other values."""
        return Args(**vars(self) | changes | {"origin": copy.copy(self.origin)})

    def hold(self, reason: str, *names: str) -> None:
        """Raise a UserError if a resume changes any of these flags."""
        for name in names:
            if self.origin.saved and self.is_changed(name):
                raise UserError(f"this run cannot resume with another {flag_name(name)}: {reason}; start a new run")

    def once(self, name: str, make: Callable[[], T]) -> T:
        """Return `make()`. All targets of a sweep get what the first of them made under this name, for their seed."""
        if name not in self.origin.made:
            self.origin.made[name] = make()
        return self.origin.made[name]

    def _is_met(self, term: str) -> bool:
        if term.startswith("no "):
            return not self._is_met(term.removeprefix("no "))
        flag, _, wanted = term.partition(" ")
        value = vars(self).get(name := flag.removeprefix("--").replace("-", "_"))
        if isinstance(value, float) and name not in self.origin.shared and not wanted:
            return True  # a script's own limit holds even if it is 0
        return any(str(item) in wanted.split("|") for item in as_list(value)) if wanted else bool(value)

    def check_unused(self, reasons: Mapping[str, str] | None = None) -> None:
        """Refuse, or warn of, each changed flag whose condition does not hold, or that has one of these `reasons`."""
        unused = {name: reason for name, reason in (reasons or {}).items() if self.is_changed(name)}
        for name, text, is_strict in self.origin.conditions:
            holds = any(all(map(self._is_met, option.split(" and "))) for option in text.split(" or "))
            if self.is_changed(name) and not holds:
                if is_strict:
                    raise UserError(f"leave out {flag_name(name)}: it is for runs with {text}")
                unused[name] = f"for runs with {text}"
        for reason in dict.fromkeys(unused.values()):
            flags = sorted(flag_name(name) for name in unused if unused[name] == reason)
            warn(f"{', '.join(flags)} {'is not used: it is' if len(flags) == 1 else 'are not used: they are'} {reason}")

    def settings(self) -> Settings:
        """Return what config.yaml records."""
        return {key.replace("_", "-"): value for key, value in vars(self).items() if key not in NOT_SETTINGS}
