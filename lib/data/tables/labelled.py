"""Deciding whether a data set's labels are in a table, and listing its pictures by split."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...utils import UserError, format_list, log, silence, warn
from ..copies import joined, pairs_of_equals
from ..folders import GROUP_WORD, each_picture, split_named, subfolders
from ..groups import MASK_FOLDER
from ..listing import Listing
from ..seen import SplitRecord
from .cells import Labels, has_several_labels, labels_of_column, labels_of_marks
from .columns import (
    LABEL_NAME,
    ColumnSpec,
    group_columns,
    is_none,
    is_one_to_one,
    label_columns,
    named_like,
    require_columns,
)
from .files import find_tables, is_table
from .rows import Rows, read_rows

PART_FOLDER = rf"(.*[\W_])?(part|images?|imgs?|batch|shard|chunk|fold|{GROUP_WORD})[\W_]*\d+"


@dataclass(frozen=True)
class TableLabels:
    """What a data set's tables say."""

    classes: list[str]
    listings: dict[str, Listing]
    columns: dict[str, Any]  # the `file`, `label` and `group` columns, which a model remembers
    left_out: dict[str, int]  # the numbers of rows that are not used, by their keys in result.json


def _has_class_folders(root: Path) -> bool:
    """Whether the training pictures lie in several folders that are not just numbered parts."""
    folders = subfolders(root)
    training = [path for name, path in folders.items() if split_named(name) == "train"]
    if training:  # an archive that is unpacked into a folder of its own name gives seg_train/seg_train/
        inner = training[0] / training[0].name
        folders = subfolders(inner if inner.is_dir() else training[0])
    names = [name for name in folders if not re.fullmatch(f"{PART_FOLDER}|{MASK_FOLDER}", name, re.I)]
    return sum(any(each_picture(folders[name])) for name in names) > 1


def _remembered(earlier: Sequence[SplitRecord]) -> Mapping[str, Any]:
    return next((record["columns"] for record in earlier if "columns" in record), {})


def _label_rows(dataset: str, columns: ColumnSpec, earlier: Sequence[SplitRecord]) -> Rows | None:
    """The rows that give the labels, or None if the class folders do."""
    root, remembered = Path(dataset), _remembered(earlier)
    if is_none(columns.label_column) or not (root.is_dir() or is_table(root)):
        return None
    tables = find_tables(root)
    if not tables:
        if columns.label_column or columns.file_column:
            raise UserError(f"{root} has no CSV or JSON Lines file; leave out the flags that name its columns")
        return None
    if root.is_file() or columns.label_column or not _has_class_folders(root):
        return read_rows(tables, columns, remembered)
    rows = _rows_beside_class_folders(root, columns)
    if rows is None:
        return None
    if remembered and {*remembered["label"]} <= {*rows.table}:
        return rows
    if rows.splits.nunique() > 1 and not any(map(split_named, subfolders(root))):
        return rows  # only the table knows which pictures are the test
    paths = rows.paths.dropna().map(Path)
    for depth in (1, 2):  # the class folder holds the picture, or the picture's subfolder
        folders = paths.map(lambda path: path.parts[-1 - depth])  # noqa: B023
        if any(is_one_to_one(folders, cells[paths.index]) for _, cells in rows.table.items()):
            return None
    rivals = named_like(rows.table, LABEL_NAME)
    if rivals:
        raise UserError(
            f"the labels may be the folders of {root}, or in the columns {format_list(rivals)} of {rows.source}; "
            "give --label-column NAME for the table's, or --label-column none for the folders"
        )
    return None


def _rows_beside_class_folders(root: Path, columns: ColumnSpec) -> Rows | None:
    """Any file may lie beside class folders, so one that is no table of pictures is no mistake."""
    with suppress(UserError), silence():
        tables = find_tables(root)
        return read_rows(tables, columns, {}) if tables else None
    return None


def _chosen_columns(rows: Rows, columns: ColumnSpec, remembered: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """The columns of the labels, and those of the groups."""
    table, source = rows.table, rows.source
    if remembered and not columns.label_column and {*remembered["label"], *remembered["group"]} <= {*table}:
        columns = replace(
            columns,
            label_column=remembered["label"],
            group_column=columns.group_column or remembered["group"] or ["none"],
        )
    given = require_columns(table, columns.label_column or (), "--label-column", source)
    groups = [name for name in group_columns(table, columns.group_column, source) if name not in given]
    return given or label_columns(table.drop(columns=groups), source), groups


def is_multilabel(dataset: str, columns: ColumnSpec, earlier: Sequence[SplitRecord]) -> bool:
    """Return whether the data set is a table in which a picture may have several labels."""
    with silence():
        rows = _label_rows(dataset, columns, earlier)
    if rows is None:
        return False
    remembered = _remembered(earlier)
    names, _ = _chosen_columns(rows, columns, remembered)
    if len(names) > 1:
        labels = labels_of_marks(rows.table[names], rows.source)
        return bool((labels.values[~labels.is_empty].sum(1) != 1).any())
    has_several = has_several_labels(rows.table[names[0]])
    if has_several is None and remembered.get("label") != names:
        example = max(rows.table[names[0]].unique()[:100], key=len)
        raise UserError(
            f"a cell of {rows.source} such as {example!r} may be one label or several; "
            "give --task classifier for one, or --task multilabel for several"
        )
    return bool(has_several)


def _group_names(table: pd.DataFrame) -> np.ndarray:
    """A name for each row's group. Rows that share a value in any of the columns are in one group."""
    places, names = np.arange(len(table)), pd.Series("", table.index, dtype=object)
    pairs = [np.zeros((0, 2), np.int64)]
    for _, cells in table.items():
        is_known = ~cells.str.lower().isin(("", "nan", "n/a", "na", "null", "none", "unknown", "-1")).to_numpy()
        pairs.append(pairs_of_equals(pd.factorize(cells[is_known])[0], places[is_known]))
        names = names.where((names != "") | ~is_known, cells)
    smallest = (
        names.sort_values()
        .groupby(pd.Series(joined(len(table), np.concatenate(pairs)), table.index))
        .transform("first")
    )
    return np.array(smallest[table.index].map(os.fsencode).tolist(), bytes)


def _folder_groups(paths: pd.Series, root: str, group_by: str | None) -> pd.DataFrame:
    """With no column of groups: each picture's folder, if --group-by says so or the folder is named like clip7."""
    folders = paths.map(os.path.dirname).str.removeprefix(root)
    if group_by is None:
        folders = folders.str.extract(rf"(?i)^(.*?[/\\](?:{GROUP_WORD})[\W_]*\d[^/\\]*)")[0].fillna("")
    return pd.DataFrame(index=paths.index) if group_by == "none" else folders.to_frame()


def groups_in_table(dataset: str, columns: ColumnSpec) -> dict[bytes, bytes]:
    """Return each picture's group by its path, where class folders have a table of patients or clips beside them."""
    rows = None if is_none(columns.group_column) else _rows_beside_class_folders(Path(dataset), columns)
    if rows is None:
        if columns.group_column and not is_none(columns.group_column):
            raise UserError(f"--group-column needs a table in {dataset} that names its pictures")
        return {}
    names = group_columns(rows.table, columns.group_column, rows.source)
    if not names:
        return {}
    log(f"pictures of the same {' or '.join(names)} in {rows.source} stay on one side of a split")
    paths = rows.paths.dropna()
    return dict(zip(paths.map(os.fsencode), _group_names(rows.table.loc[paths.index, names]), strict=True))


def _labels(rows: Rows, names: list[str], multilabel: bool) -> Labels:
    if len(names) == 1:
        return labels_of_column(rows.table[names[0]], multilabel, f"the column {names[0]} of {rows.source}")
    labels = labels_of_marks(rows.table[names], rows.source)
    if multilabel:
        return labels
    if (labels.values.sum(1) > 1).any():
        raise UserError(f"some pictures of {rows.source} have several labels; give --task multilabel")
    return Labels(labels.classes, labels.values.argmax(1), labels.is_empty | ~labels.values.any(1))


def _usable_rows(rows: Rows, is_empty: np.ndarray) -> tuple[np.ndarray, dict[str, int]]:
    """Which rows have a picture and a label, and how many lack either. Kaggle's test split has no labels."""
    is_labelled_split = pd.Series(~is_empty).groupby(rows.splits).transform("any").to_numpy()
    for split in rows.splits[~is_labelled_split].unique():
        log(f"the {split} pictures have no labels, and are not used")
    is_missing = rows.paths.isna().to_numpy() & is_labelled_split
    is_empty = is_empty & is_labelled_split & ~is_missing
    missing = f"{is_missing.sum()} of the {is_labelled_split.sum()} pictures of {rows.source} are missing"
    if 2 * is_missing.sum() > is_labelled_split.sum():
        raise UserError(f"{missing}: {format_list(rows.names[is_missing], 3)}; add them, or remove their rows")
    if is_missing.any():
        warn(f"{missing}, and are left out: {format_list(rows.names[is_missing], 3)}")
    if is_empty.any():
        listed = format_list(rows.names[is_empty], 3)
        warn(f"{is_empty.sum()} pictures of {rows.source} have an empty label, and are left out: {listed}")
    left_out = {"missing_images": int(is_missing.sum()), "unlabelled_images": int(is_empty.sum())}
    return is_labelled_split & ~is_missing & ~is_empty, left_out


def _one_row_each(listing: Listing, source: str) -> Listing:
    """Sort the pictures by path. A picture in several rows has all their labels, if it may have several."""
    listing = listing.part(listing.paths.argsort(kind="stable"))
    _, firsts, inverse = np.unique(listing.paths, return_index=True, return_inverse=True)
    if listing.labels.ndim > 1:
        return replace(listing.part(firsts), labels=np.maximum.reduceat(listing.labels, firsts))
    differs = listing.labels != listing.labels[firsts][inverse]
    if differs.any():
        listed = format_list(map(os.fsdecode, np.unique(listing.paths[differs])), 3)
        raise UserError(
            f"{source} gives {listed} different labels in different rows; mend it, or give --task multilabel"
        )
    return listing.part(firsts)


def read_labels(
    dataset: str, columns: ColumnSpec, earlier: Sequence[SplitRecord], multilabel: bool, group_by: str | None
) -> TableLabels | None:
    """Return what the data set's tables say, or None if its labels are its class folders."""
    rows = _label_rows(dataset, columns, earlier)
    if rows is None:
        return None
    names, groups = _chosen_columns(rows, columns, _remembered(earlier))
    labels = _labels(rows, names, multilabel)
    is_usable, left_out = _usable_rows(rows, labels.is_empty)
    classes, values, paths = labels.classes, labels.values[is_usable], rows.paths[is_usable]
    if not multilabel:
        present, values = np.unique(values, return_inverse=True)
        classes = [classes[place] for place in present] if classes else []
    if len(classes) < 2 or (
        len(classes) > 20 and 2 * len(classes) > len(paths) and not multilabel and not columns.label_column
    ):
        raise UserError(
            f"{format_list(names)} in {rows.source} has {len(classes)} different labels for {len(paths)} pictures; "
            f"give --label-column, as one of {format_list(rows.table, 30)}"
        )
    if groups:
        log(f"pictures of the same {' or '.join(groups)} stay on one side of a split; --group-column none splits them")
    log(f"the labels are in {format_list(names)} of {rows.source}")
    by_folder = _folder_groups(paths, os.path.dirname(rows.source), group_by)
    listing = replace(
        Listing.of("", paths.tolist(), values),
        name_starts=np.array([len(os.fsencode(os.path.dirname(path))) + 1 for path in paths], np.int16),
        group_names=_group_names(rows.table.loc[is_usable, groups] if groups else by_folder),
    )
    splits = rows.splits[is_usable].to_numpy()
    listings = {
        split: _one_row_each(listing.part(np.flatnonzero(splits == split)), rows.source)
        for split in ("train", "val", "test")
        if split in splits
    }
    return TableLabels(classes, listings, {"file": rows.file_column, "label": names, "group": groups}, left_out)
