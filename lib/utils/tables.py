"""Tables as CSV files, as text for the screen, and in Markdown and LaTeX."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .files import write_text

Rows = Iterable[Mapping[str, Any]]
Columns = dict[str, tuple[str, Callable[[Any], str]]]  # by key: the heading, and how a value is written
# pandas' own escaping lets <, > and | print as other signs, and a [ or * be read as an option of the row before.
LATEX_TEXT = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}", "`": r"\`{}", "±": r"$\pm$"}
)


def to_table(rows: Rows | pd.DataFrame) -> pd.DataFrame:
    """Make a DataFrame with a column for every key. Whole numbers stay whole in a column that has gaps."""
    return rows if isinstance(rows, pd.DataFrame) else pd.DataFrame(list(rows), dtype=object)


def _not_a_formula(value: object) -> object:
    """Spreadsheets run a cell that starts like a formula; an apostrophe keeps it text."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value


def write_csv(path: str | Path, rows: Rows | pd.DataFrame) -> None:
    """Write a DataFrame, or a dict for each row, as a CSV file in which text stays text."""
    table, escape = to_table(rows), np.frompyfunc(_not_a_formula, 1, 1)
    cells = pd.DataFrame(escape(table.to_numpy(object)), dtype=object)
    write_text(path, cells.to_csv(header=[*map(_not_a_formula, table.columns)], index=False, lineterminator="\n"))


def format_table(rows: Rows, columns: Columns) -> str:
    """Lay rows out as text. Columns written by `str` are set left, and empty or all-zero columns are left out."""
    table, shown = to_table(rows), {}
    for key, (heading, write) in columns.items():
        if key in table and table[key].dropna().any():
            cells = table[key].map(write, na_action="ignore").fillna("")
            width = max(len(heading), *map(len, cells))
            align = str.ljust if write is str else str.rjust
            shown[f"{align(heading, width)} "] = [f"{align(cell, width)} " for cell in cells]
    return "\n".join(line.rstrip() for line in pd.DataFrame(shown).to_string(index=False).splitlines())


def _lines(table: pd.DataFrame, escape: Callable[[str], str]) -> list[list[str]]:
    """The heading and the rows, escaped, and padded so that the columns line up in the source too."""
    rows = [[escape(" ".join(str(cell).split())) for cell in row] for row in (table.columns, *table.to_numpy())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [[cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in rows]


def to_markdown(table: pd.DataFrame) -> str:
    """Write a table in GitHub's Markdown. No cell can become markup."""
    heading, *rows = _lines(table, partial(re.sub, r"[][\\`*_<>|&~$]", r"\\\g<0>"))
    return "".join(f"| {' | '.join(row)} |\n" for row in (heading, ["-" * len(cell) for cell in heading], *rows))


def to_latex(table: pd.DataFrame) -> str:
    """Write a table as a `tabular` that needs no package. No cell can become a command."""
    lines = _lines(table, lambda text: re.sub(r"(?<=-)(?=-)", "{}", text.translate(LATEX_TEXT)))  # -- is a dash
    heading, *rows = (" & ".join(line) + r" \\" for line in lines)
    begin = rf"\begin{{tabular}}{{{'l' * len(table.columns)}}}"
    return "\n".join((begin, r"\hline", heading, r"\hline", *rows, r"\hline", r"\end{tabular}", ""))
