"""Reading a schedule file of dynamic sparse reparameterisation: values that change at given epochs."""

from argparse import ArgumentTypeError
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..cli import values
from ..errors import UserError, suggest
from ..files import read_document

__all__ = ["ScheduleFile", "read_schedule_file"]

KEYS: dict[str, Callable[[str], float]] = {
    "lr_schedule": values.non_negative,
    "rewire_period_schedule": values.positive_int,
    "DeepR_temperature_schedule": values.non_negative,
}


@dataclass(frozen=True)
class ScheduleFile:
    changes: dict[str, dict[float, float]] = field(default_factory=dict)  # by key, then by epoch

    def of_step(self, key: str, steps_per_epoch: int, otherwise: float) -> Callable[[int], float]:
        """Piecewise constant. `otherwise` holds before the first entry, or if the file has none."""
        entries = sorted(self.changes.get(key, {}).items())
        steps, levels = [round(epoch * steps_per_epoch) for epoch, _ in entries], [otherwise, *(v for _, v in entries)]
        return lambda step: levels[bisect_right(steps, step)]


def _changes(entries: Any, convert: Callable[[str], float]) -> dict[float, float]:
    entries = [entries] if isinstance(entries, dict) else entries
    if not entries or not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise ValueError("expected a list of `- epoch: value` lines")
    changes: dict[float, float] = {}
    for text, value in (item for entry in entries for item in entry.items()):
        if (epoch := values.non_negative(text)) in changes:
            raise ValueError(f"epoch {text} is given twice")
        if isinstance(value, list | dict) or value is None:
            raise ValueError(f"epoch {text} needs one number")
        changes[epoch] = convert(str(value))
    return changes


def read_schedule_file(path: str | Path) -> ScheduleFile:
    document, spelt = read_document(path), {key.lower(): key for key in KEYS}
    if not isinstance(document, dict) or not document:
        raise UserError(f"{path} holds no schedule; give any of {', '.join(KEYS)}")
    changes = {}
    for text, entries in document.items():
        key = spelt.get(text.strip().lower().replace("-", "_"))
        if key is None:
            raise UserError(f"{path}: {text} is no schedule{suggest(text, KEYS) or '; give ' + ', '.join(KEYS)}")
        try:
            changes[key] = _changes(entries, KEYS[key])
        except (ValueError, ArgumentTypeError) as error:
            raise UserError(f"{path}: {text}: {error}") from None
    return ScheduleFile(changes)
