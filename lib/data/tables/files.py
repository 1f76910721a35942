"""Finding a data set's tables, and reading one as text."""

import csv
import io
import json
import os
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pandas as pd

from ...utils import UserError, first_line, format_list, read_text
from ..folders import split_named, subfolders

TABLE_EXTENSIONS = (".csv", ".tsv", ".jsonl")
MAX_MEGABYTES = 512
LIST_SEPARATOR = "|"  # a list in a cell is read as text, with this before each of its entries


def is_table(path: str | Path) -> bool:
    """Return whether the path is a file that is named as a table is."""
    return Path(path).suffix.lower() in TABLE_EXTENSIONS and Path(path).is_file()


def _tables_in(folder: Path) -> list[Path]:
    """Kaggle's sample_submission.csv has made-up labels. A spreadsheet that is open has a file named ~$NAME."""
    names = [name for name in os.listdir(folder) if name.lower().endswith(TABLE_EXTENSIONS)]
    return [folder / name for name in sorted(names) if not re.search(r"^[.~]|submission", name, re.I)]


def find_tables(dataset: Path) -> dict[Path, str | None]:
    """Return the tables of --dataset, each with the split that it is for, if its name or its folder's says so."""
    if dataset.is_file():
        if split_named(dataset.stem) != "train":
            return {dataset: None}
        same_name = re.sub(r"(?i)train(ing)?", "(test(ing)?|val(id(ation)?)?|dev)", re.escape(dataset.name))
        others = [path for path in _tables_in(dataset.parent) if re.fullmatch(same_name, path.name, re.I)]
        return {dataset: "train"} | {path: split_named(path.stem) for path in others}
    tables = {path: split_named(path.stem) for path in _tables_in(dataset)}
    for name, folder in subfolders(dataset).items():
        split = split_named(name)
        if split:
            tables |= dict.fromkeys(_tables_in(folder), split)
    return tables


def _as_text(value: object) -> str:
    if isinstance(value, list):
        return "".join(LIST_SEPARATOR + _as_text(entry) for entry in value) or LIST_SEPARATOR
    return "" if value is None else str(value)


def _read_csv(text: str, path: Path) -> pd.DataFrame:
    text = re.sub(r"\A(sep=.\s*\n|[\s,;]*\n)+", "", text)  # Excel's line that names the separator, and empty rows
    separator = ","
    with suppress(csv.Error):  # a header of one word has none
        separator = csv.Sniffer().sniff(text.partition("\n")[0], ",;\t").delimiter
    # With no header, pandas neither renames a repeated column nor takes a row's surplus cell for its index.
    cells = pd.read_csv(
        io.StringIO(text), sep=separator, header=None, dtype=str, na_filter=False, skipinitialspace=True
    )
    names = [name.strip() or f"Unnamed: {place}" for place, name in enumerate(cells.iloc[0])]
    repeated = [name for name, uses in Counter(names).items() if uses > 1]
    if repeated:
        raise UserError(
            f"{path} has several columns called {format_list(repeated)}; its first line must name each once"
        )
    return cells.iloc[1:].set_axis(names, axis=1)


def read_table(path: Path) -> pd.DataFrame:
    """Read a CSV or JSON Lines file. Every cell is text, without spaces around it, and empty rows are left out."""
    text = read_text(path, MAX_MEGABYTES)
    try:
        if path.suffix.lower() == ".jsonl":
            records = (json.loads(line) for line in text.split("\n") if line.strip())
            table = pd.DataFrame([{name: _as_text(value) for name, value in record.items()} for record in records])
        else:
            table = _read_csv(text, path)
    except UserError:
        raise
    except (ValueError, TypeError, AttributeError) as error:
        shape = "an object on each line" if path.suffix.lower() == ".jsonl" else "the columns' names on its first line"
        raise UserError(f"cannot read {path} ({first_line(error)}); it needs {shape}") from None
    table = pd.DataFrame({name: cells.fillna("").astype(object).str.strip() for name, cells in table.items()})
    table = table.loc[:, (table != "").any()]
    is_header = (table == table.columns).all(axis=1)  # as where two files were joined
    return table[(table != "").any(axis=1) & ~is_header].reset_index(drop=True)
