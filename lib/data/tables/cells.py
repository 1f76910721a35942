"""From a table's cells to labels: one class for each picture, or any number of labels."""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np
import pandas as pd

from ...utils import UserError, format_list
from .columns import MARKS, has_only_marks
from .files import LIST_SEPARATOR

SEPARATORS = (LIST_SEPARATOR, ";", ",", " ")
EMPTY = ("", "nan", "n/a", "#n/a", "null", "<na>", "?", "-")
NUMBER = r"-?\d+(\.\d*)?"
MOST_LABEL_CELLS = 2**31  # pictures times labels


class Labels(NamedTuple):
    """The labels of a table's rows."""

    classes: list[str]
    values: np.ndarray  # a class for each row, or a row of 0 and 1
    is_empty: np.ndarray


def _cleaned(cells: pd.Series) -> pd.Series:
    """An empty label is "", a list as Python prints it is separated as a JSON list is, and 1.0 is 1."""
    is_list = cells.str.fullmatch(r"\[.*\]")
    entries = cells.str[1:-1].str.replace(r"""(^|,)\s*['"]|['"]\s*(?=,|$)|,""", LIST_SEPARATOR, regex=True)
    cells = cells.mask(is_list, LIST_SEPARATOR + entries).mask(cells.str.lower().isin(EMPTY), "")
    if not cells.str.fullmatch(f"{NUMBER}|NA|").all():
        return cells
    cells = cells.replace("NA", "").str.replace(r"\.0*$", "", regex=True)
    return cells if {*cells.unique()} - {""} == {"-1", "1"} else cells.replace("-1", "")  # the Hub's "no label"


def _entries(cell: str, separator: str) -> list[str]:
    entries = [entry.strip() for entry in cell.split(separator)] if separator else [cell]
    return [entry for entry in entries if entry not in ("", LIST_SEPARATOR)]


def separator_of(cells: pd.Series) -> str:
    """Return what may separate several labels in a cell of this column, or "" if nothing does."""
    text = "\n".join({*_cleaned(cells).unique()} - {LIST_SEPARATOR})  # an empty list says nothing
    return next((separator for separator in SEPARATORS if separator in text), "")


def has_several_labels(cells: pd.Series) -> bool | None:
    """Return whether some cells hold several labels, or None if only the user can know: `hot dog` is one label."""
    separator, values = separator_of(cells), {*_cleaned(cells).unique()} - {""}
    several = [entries for value in values if len(entries := _entries(value, separator)) > 1]
    if not several or separator == LIST_SEPARATOR:
        return bool(several) or LIST_SEPARATOR in values
    if any(all(entry in values or entry.isdecimal() for entry in entries) for entries in several):
        return None if separator == "," and all(re.fullmatch(r"\d+(,\d+)?", value) for value in values) else True
    words = {entry for value in values for entry in _entries(value, separator)}
    return None if len(values) > len(words) or separator == ";" else False


def _sorted_classes(names: set[str], what: str) -> list[str]:
    """Numbers are in their own order, since they are most likely the places of a network's outputs."""
    if all(re.fullmatch(NUMBER, name) for name in names):
        fractions = sorted(name for name in names if "." in name)
        if fractions:
            raise UserError(f"{what} has numbers such as {fractions[0]}, which are no classes; check --label-column")
        return sorted(names, key=lambda name: (int(name), name))
    spellings = Counter(name.casefold() for name in names if len(name) > 1)
    twice = sorted(name for name in names if spellings[name.casefold()] > 1)
    if twice:
        raise UserError(f"{what} has the labels {format_list(twice)}, which differ only in case; spell them alike")
    return sorted(names)


def _zeros(rows: int, labels: int, what: str) -> np.ndarray:
    if rows * labels > MOST_LABEL_CELLS:
        raise UserError(f"{what} has {labels:,} labels for {rows:,} pictures, which is too many; check --label-column")
    return np.zeros((rows, labels), np.uint8)


def labels_of_column(cells: pd.Series, multilabel: bool, what: str) -> Labels:
    """Read one column of labels. `what` names it in a refusal."""
    separator = separator_of(cells)
    codes, values = pd.factorize(_cleaned(cells))
    if not multilabel and not (separator == LIST_SEPARATOR and has_several_labels(cells) is False):
        separator = ""
    entries = [_entries(value, separator) for value in values]
    classes = _sorted_classes({entry for row in entries for entry in row}, what)
    places = {name: place for place, name in enumerate(classes)}
    is_empty = np.array([not value for value in values])[codes]
    if not multilabel:
        return Labels(classes, np.array([places[row[0]] if row else 0 for row in entries])[codes], is_empty)
    labels = _zeros(len(cells), len(classes), what)[: len(values)]
    for number, row in enumerate(entries):
        labels[number, [places[entry] for entry in row]] = 1
    return Labels(classes, labels[codes], is_empty)


def labels_of_marks(table: pd.DataFrame, what: str) -> Labels:
    """Read a column of 0 and 1 for each label. A row with an empty cell has no known labels."""
    others = [name for name, cells in table.items() if not has_only_marks(cells)]
    if others:
        raise UserError(f"the columns {format_list(others)} of {what} have more than 0 and 1; check --label-column")
    labels = _zeros(len(table), len(table.columns), what)
    for place, (_, cells) in enumerate(table.items()):
        labels[:, place] = cells.str.lower().map(MARKS) == 1
    return Labels(list(table), labels, (table == "").any(axis=1).to_numpy())
