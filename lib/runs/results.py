"""Gathering finished runs, of any script and release, into one table with a row for each."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from ..utils import (
    OUTPUT_FOLDERS,
    Figures,
    JsonObject,
    UserError,
    first_line,
    format_list,
    migrate_record,
    owner_of,
    read_text,
    warn,
)
from .identity import IDENTITY, METHOD_FLAGS, identify
from .inputs import describe_contents, read_record

MAX_MEGABYTES = 256  # of a result.json
MODELS = re.compile(r"(front|model)-\d+")  # the subfolders of a run that has several models
ACCURACIES = [
    "top1",
    "test_loss",
    "map",
    "ap",
    "ap_easy",
    "mean_regret",
]  # equal in two runs of one seed, unlike their times
EXPERIMENT = ["script", "method", "model", "dataset"]
# Runs that differ only in these are repeats of one experiment.
INCIDENTAL = {"seed", "repeats", "environment", "workers", "log-every", "save-minutes", "data-dir", "test-curve"}
INCIDENTAL |= {"eval-batch-size", "thumbnails"}
SHOWN_BY_IDENTITY = {"model", "names", "dataset", *METHOD_FLAGS} - {"pruner"}  # two files may have one name


def _by_number(name: str) -> list[str | float]:
    """A key that sorts seed-2 before seed-10, and 0.5 before 0.95."""
    return [float(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+(?:\.[0-9]+)?)", name))]


def _is_stage(folder: Path) -> bool:
    return migrate_record(read_record(folder), folder)["is_stage"]


def _run_folders(path: Path) -> Iterator[Path]:
    """The runs at and under a path, but not the stages, such as pre-training, that lead to a run's own result."""
    for folder, subfolders, files in os.walk(path):
        if "config.yaml" in files and owner_of(Path(folder)):
            subfolders[:] = [
                name for name in subfolders if name not in OUTPUT_FOLDERS and not _is_stage(Path(folder, name))
            ]
            yield Path(folder)
        subfolders.sort(key=_by_number)


def _read(path: Path, parse: Any) -> JsonObject:
    try:
        content = parse(read_text(path, MAX_MEGABYTES))
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise UserError(f"cannot read {path}: {first_line(error)}") from None
    if not isinstance(content, dict):
        raise UserError(f"cannot read {path}: it is damaged")
    return content


def _only_sums_up(result: Figures) -> bool:
    """So does the folder around a sweep, around repeats, or around several profiled models."""
    return "runs" in result or "seeds" in result or ("models" in result and "exports" not in result)


def _comparable(flag: str, value: object) -> object:
    """A setting as one value, which is equal for all repeats: also if each starts from another seed's model."""
    if isinstance(value, list):
        parts = [_comparable(flag, item) for item in value]
        return parts[0] if len(parts) == 1 else " ".join(map(str, parts))
    if flag == "device":
        return str(value).partition(":")[0]
    return re.sub(r"(?<=[/\\]seed-)\d+(?![^/\\])", "N", value) if isinstance(value, str) else value


def _row_and_settings(folder: Path, result: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    config = _read(folder / "config.yaml", yaml.safe_load)
    if not result.keys() >= {*IDENTITY}:
        result = identify(owner_of(folder) or "", config, folder, result) | result
    row = {"folder": str(folder)} | {key: result[key] for key in IDENTITY}
    row |= {key: value for key, value in result.items() if not isinstance(value, dict | list)}
    row["warnings"] = "; ".join(result.get("warnings", ())) or None
    left_out = INCIDENTAL | SHOWN_BY_IDENTITY
    settings = {flag: _comparable(flag, value) for flag, value in config.items() if flag not in left_out}
    if _is_stage(folder) or (MODELS.fullmatch(folder.name) and owner_of(folder.absolute().parent)):
        settings["part"] = folder.name  # it has the settings of the run around it
    records = (path for parent in (folder, *folder.absolute().parents[:2]) if (path := parent / "data.json").is_file())
    record = next(records, None)
    if record:
        settings["data"] = hashlib.sha256(record.read_bytes()).hexdigest()[:6]
    settings["test-content"] = (result.get("test_content") or "")[:6] or None
    return row, settings | describe_contents(read_record(folder))


def short_names(values: pd.Series) -> pd.Series:
    """Return the values with each absolute path cut to its last parts, as few as keep the paths apart."""
    paths = {value: Path(value).parts for value in values if isinstance(value, str) and os.path.isabs(value)}
    length = 1
    while len({parts[-length:] for parts in paths.values()}) < len(set(paths.values())):
        length += 1
    short = {value: str(Path(*parts[-length:])) for value, parts in paths.items()}
    return pd.Series([short.get(value, value) for value in values], values.index, dtype=object)


def _varying(settings: pd.DataFrame) -> pd.DataFrame:
    return settings.loc[:, settings.nunique(dropna=False) > 1]


def _describe_differences(settings: pd.DataFrame) -> pd.Series:
    """For each run, its values of the settings in which these runs differ: `sparsity=0.9, lr=0.1`."""
    differing = _varying(settings)
    for digest in [name for name in differing if name == "data" or name.endswith("-content")]:
        others = differing.drop(columns=digest)
        if not others.empty and len(others.drop_duplicates()) == len(differing.drop_duplicates()):
            differing = others  # they tell the runs apart with no need for this digest
    shown = {flag: short_names(values) for flag, values in differing.items()}
    words = (
        [f"{flag}={column[run]}" for flag, column in shown.items() if pd.notna(column[run])] for run in settings.index
    )
    return pd.Series([", ".join(run_words) for run_words in words], settings.index, dtype=object)


def read_results(*paths: str | Path) -> pd.DataFrame:
    """Return a row for each finished run at or under these paths, such as each seed and target of a sweep.

    The columns are `folder`, those of IDENTITY, `setting`, the run's figures, and `flag_NAME` for each flag that is
    not the same in all. `setting` names the flags that set a run apart from others of its method, model and data set,
    so rows that agree in those four and `script` are repeats.
    """
    runs: dict[Path, tuple[dict[str, Any], dict[str, Any]]] = {}
    unfinished = []
    for path in (Path(path).expanduser() for path in paths):
        results = {}
        for folder in _run_folders(path.parent if path.name in ("result.json", "model.pt") else path):
            result = _read(folder / "result.json", json.loads) if (folder / "result.json").is_file() else None
            if result is None or "failure" in result:
                unfinished.append(folder)
            elif not _only_sums_up(result):
                results[folder] = result
        if not results:
            cause = "holds no finished run" if path.exists() else "does not exist"
            raise UserError(f"{path} {cause}; give run folders, or a folder that has some")
        runs |= {folder.resolve(): _row_and_settings(folder, result) for folder, result in results.items()}
    if not runs:
        raise UserError("give run folders, or a folder that has some")
    if unfinished:
        warn(f"these runs are unfinished or failed, and have no row: {format_list(dict.fromkeys(unfinished), 10)}")
    table, settings = (pd.DataFrame(list(part), dtype=object) for part in zip(*runs.values(), strict=True))
    settings = settings.where(settings.notna(), None)
    experiments = settings.groupby([table[key] for key in EXPERIMENT], dropna=False)
    table.insert(
        1 + len(IDENTITY),
        "setting",
        pd.concat(_describe_differences(experiment_runs) for _, experiment_runs in experiments),
    )
    figures = [key for key in ACCURACIES if key in table]
    is_repeated = table.duplicated([*IDENTITY, "setting", *figures]) & table[figures].notna().any(axis=1)
    if is_repeated.any():
        repeats = format_list(table["folder"][is_repeated])
        warn(f"these runs only repeat another's settings, seed and result, and have no row: {repeats}")
        table, settings = (part[~is_repeated].reset_index(drop=True) for part in (table, settings))
    flags = _varying(settings).rename(columns=lambda flag: f"flag_{flag}".replace("-", "_"))
    return pd.concat([table, flags], axis=1).convert_dtypes()
