"""Which of a table's columns name the pictures, their labels, their groups and their splits."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pandas as pd

from ...utils import UserError, flag, format_list, suggest
from ..folders import GROUP_WORD, is_picture, split_named

NONE = "none"
FILE_NAME = r"(file|image|img|picture|photo)?(name|path|file|filename|id|index)?s?"
LABEL_NAME = r"(label|class|classe|category|target|tag|diagnosis|dx|findinglabel|breed|species)s?(name|id|idx|index)?"
GROUP_NAME = rf"({GROUP_WORD})(id|uid|instanceuid|name|number|no)?"
SPLIT_NAME = r"split|subset|set|dataset|partition|usage|phase"
MARKS = {"1": 1, "1.0": 1, "true": 1, "yes": 1, "0": 0, "0.0": 0, "false": 0, "no": 0}  # in a column for one label
CELLS_TRIED, LISTED_COLUMNS = 500, 30


@dataclass(frozen=True)
class ColumnSpec:
    """The columns of a table of labels, where their names leave a doubt."""

    label_column: Sequence[str] | None = flag(
        str, None, "a table's column of labels, or its columns of 0 and 1; none: no table", nargs="+", metavar="NAME"
    )
    file_column: str | None = flag(str, None, "a table's column that names the pictures", metavar="NAME")
    group_column: Sequence[str] | None = flag(
        str, None, "a table's column of patients or clips, which no split divides; or none", nargs="+", metavar="NAME"
    )


def is_none(names: Sequence[str] | None) -> bool:
    """Return whether a flag has the word `none` in place of its columns."""
    return [name.lower() for name in names or ()] == [NONE]


def named_like(table: pd.DataFrame, pattern: str) -> list[str]:
    """Return the columns whose names fit a pattern, whatever their case and punctuation."""
    return [name for name in table if re.fullmatch(pattern, re.sub(r"[\W_]", "", name.lower()))]


def require_columns(table: pd.DataFrame, names: Sequence[str], flag_name: str, source: str) -> list[str]:
    """Return the names, or raise a UserError if the table lacks one."""
    for name in names:
        if name not in table:
            advice = suggest(name, table) or f"; it has {format_list(table, LISTED_COLUMNS)}"
            raise UserError(f"{flag_name}: {source} has no column {name!r} with anything in it{advice}")
    return list(names)


def file_column(table: pd.DataFrame, is_a_picture: Callable[[str], bool], source: str) -> str | None:
    """Return the column that names the pictures, or None if none does."""
    tried = table.iloc[:: 1 + len(table) // CELLS_TRIED]
    found = {name: [*filter(is_a_picture, cells.unique())] for name, cells in tried.items()}
    most = max(map(len, found.values()), default=0)
    names = [name for name, cells in found.items() if cells and len(cells) >= 0.9 * most]
    names = [name for name in names if 2 * tried[name].nunique() > len(tried) or is_picture(found[name][0])]
    # Where the pictures are numbered, a column of row numbers or of patients names some of them by chance.
    names = [name for name in names if is_picture(found[name][0])] or names
    names = [name for name in names if name in named_like(table, FILE_NAME)] or names
    names = [name for name in names if "/" in found[name][0]] or names
    if len({tuple(cell.rpartition("/")[2] for cell in found[name]) for name in names}) > 1:
        raise UserError(f"the pictures of {source} may be named by {format_list(names)}; give --file-column")
    return names[0] if names else None


def split_column(table: pd.DataFrame) -> str | None:
    """Return the column that says `train`, `val` or `test` in each row, if there is one."""
    for name in named_like(table, SPLIT_NAME):
        values = table[name].unique()
        unknown = [repr(value) for value in values if not split_named(value)]
        if not unknown:
            return name
        if len(unknown) < len(values):  # to ignore the column would put the user's test pictures into training
            advice = "write train, val or test in each row, or rename the column"
            raise UserError(f"the column {name} names splits, but also has {format_list(unknown, 3)}; {advice}")
    return None


def group_columns(table: pd.DataFrame, given: Sequence[str] | None, source: str) -> list[str]:
    """Return the columns of patients or clips. One with very few values, such as `group`, holds kinds instead."""
    if given:
        return [] if is_none(given) else require_columns(table, given, "--group-column", source)
    return [name for name in named_like(table, GROUP_NAME) if table[name].nunique() > 3 or re.search(r"(?i)id$", name)]


def is_one_to_one(first: pd.Series, second: pd.Series) -> bool:
    """Return whether two columns say the same in other words."""
    return first.nunique() == second.nunique() == len(pd.concat([first, second], axis=1).drop_duplicates())


def has_only_marks(cells: pd.Series) -> bool:
    """Return whether a column says of each picture only whether it has one label, by 0 and 1 or by -1 and 1."""
    values = {cell.lower() for cell in cells.unique()} - {""}
    return values <= MARKS.keys() or values == {"-1", "1"}


def label_columns(table: pd.DataFrame, source: str) -> list[str]:
    """Return the one column of labels, or a column for each label. The table has no columns of other known kinds."""
    table = table[[name for name in table if not name.startswith("Unnamed: ")]]
    usual = named_like(table, LABEL_NAME)
    if len(table.columns) > 1 and not usual and all(has_only_marks(cells) for _, cells in table.items()):
        return list(table)
    names = usual or list(table)
    if names and all(is_one_to_one(table[names[0]], table[name]) for name in names[1:]):
        return [min(names, key=lambda name: table[name].str.fullmatch(r"[\d.]*").all())]  # words rather than numbers
    if not names:
        raise UserError(f"{source} has no column of labels beside its pictures; add one, or give --label-column")
    raise UserError(
        f"the labels of {source} may be in any of the columns {format_list(table, LISTED_COLUMNS)}; "
        "give --label-column NAME, or several names for columns of 0 and 1"
    )
