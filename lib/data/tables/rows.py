"""All the rows of a data set's tables, each with its picture and its split."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

from ...utils import UserError, format_list, log
from ..folders import is_picture, split_named
from .columns import LISTED_COLUMNS, ColumnSpec, file_column, require_columns, split_column
from .files import read_table
from .pictures import PictureFinder


@dataclass(frozen=True)
class Rows:
    """The series and the table share one index."""

    source: str  # the training table's path
    table: pd.DataFrame  # without the columns of the pictures and the splits
    file_column: str
    names: pd.Series  # of the pictures, as the table has them
    paths: pd.Series  # None for a missing picture
    splits: pd.Series


def _rows_of(path: Path, split: str | None, given: Sequence[str], is_typed: bool, finder: PictureFinder) -> Rows | None:
    """None if the table names no pictures. `given` has the column that should name them, if one is known."""
    table, source = read_table(path), str(path)
    if any(is_picture(name) and finder.has(name) for name in table):
        raise UserError(f"{path} starts with a picture; add a first line that names the columns, such as `file,label`")
    known = require_columns(table, given, "--file-column", source) if is_typed else [n for n in given if n in table]
    column = known[0] if known else file_column(table, finder.has, source)
    if column is None:
        return None
    names, by_row = table[column], split_column(table)
    splits = table[by_row].map(cache(split_named)) if by_row else pd.Series([split] * len(table), dtype=object)
    paths = pd.Series([finder.find(*row) if row[0] else None for row in zip(names, splits, strict=True)], dtype=object)
    if split is None and by_row is None:
        splits = paths.map(finder.split_of, na_action="ignore").astype(object)
        splits = splits.where(splits.notna(), "train") if (splits == "train").any() else pd.Series("train", table.index)
    return Rows(source, table.drop(columns=[column, *filter(None, [by_row])]), column, names, paths, splits)


def _no_pictures_error(path: Path) -> UserError:
    table = read_table(path)
    first_row = f", and its first row has {format_list(table.iloc[0], 3)}" if len(table) else ""
    return UserError(
        f"no column of {path} names pictures that lie in {path.parent} or below it; its first line has the columns "
        f"{format_list(table, LISTED_COLUMNS) or 'none'}{first_row}. If it holds no labels, give --label-column none"
    )


def read_rows(tables: Mapping[Path, str | None], columns: ColumnSpec, remembered: Mapping[str, Any]) -> Rows:
    """Read those of the tables that name pictures. `remembered` has the columns of a starting model."""
    given, finder_of = [*filter(None, [columns.file_column or remembered.get("file")])], cache(PictureFinder)
    found = {}
    for path, split in tables.items():
        rows = _rows_of(path, split, given, bool(columns.file_column), finder_of(path.parent))
        if rows:
            found[path] = rows
    if not found:
        raise _no_pictures_error(next(iter(tables)))
    if any(tables[path] == "train" for path in found):
        found = {path: rows for path, rows in found.items() if tables[path]}
    for split in {tables[path] for path in found}:
        rivals = [path for path in found if tables[path] == split]
        if len(rivals) > 1:
            raise UserError(f"{format_list(rivals)} all name pictures; give the one with the labels as --dataset")
    parts = sorted(found, key=lambda path: tables[path] not in (None, "train"))
    first = found[parts[0]]
    skipped = [path for path in tables if path not in found]
    if skipped:
        log(f"these tables are not used: {format_list(skipped)}")

    def joined(field: str) -> Any:
        return pd.concat([getattr(found[path], field) for path in parts], ignore_index=True)

    table = joined("table")[first.table.columns].fillna("")
    return Rows(first.source, table, first.file_column, joined("names"), joined("paths"), joined("splits"))
