"""Declaring a flag as a field of the dataclass that it fills. `lib.cli` turns such fields into a script's flags."""

from dataclasses import field
from typing import Any


def flag(kind: object, default: object, help: str | None, **options: object) -> Any:
    """Return a dataclass field that is also a flag of its name. The arguments are those of `cli.flag_adder`'s `add`.

    A `default` that is a function is called each time.
    """
    metadata = {"flag": {"kind": kind, "help": help} | options}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


def same_as_flag(default: object, if_chosen: bool = False) -> Any:
    """Return a dataclass field that takes the value of a flag which is declared elsewhere, if the script has it.

    With `if_chosen`, it does not take the flag's default.
    """
    return field(default=default, metadata={"flag": None, "if_chosen": if_chosen})


def flag_name(dest: str) -> str:
    """Spell a field's name as its flag: `max_macs` is `--max-macs`."""
    return "--" + dest.replace("_", "-")
