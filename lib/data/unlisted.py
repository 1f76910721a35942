"""Finding the training pictures of a model whose card does not list them, by the rule that it has in their place.

A rule has the settings that split the model's `dataset`. For a folder it may also have its `path`, the number of its
`pictures` outside the test split, and some of the training pictures' `ids`.
"""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..utils import UserError, own_warnings, silence
from .dataset import DataSpec
from .folder_splits import split_folder
from .holdout import hold_out
from .seen import is_among
from .tables import ColumnSpec

SETTINGS = ("split_rule", "split_seed", "test_fraction", "val_fraction")


def trained_on_by_order(rule: Mapping[str, Any], ids: np.ndarray) -> np.ndarray:
    """Return those of a training set's ids that the rule did not hold out for validation."""
    kept, _ = hold_out(len(ids), rule.get("val_fraction", 0), rule.get("split_seed", 0))
    return ids[kept.numpy()]


def _replay(rule: Mapping[str, Any], folder: str, workers: int | None) -> tuple[np.ndarray, bool] | None:
    """The pictures that the rule trains on in a folder, and whether that is sure to be the model's own folder."""
    settings = {key: rule[key] for key in SETTINGS if key in rule}
    try:
        with silence(), own_warnings():
            found = split_folder(
                DataSpec(folder, workers=workers, columns=ColumnSpec(["none"]), find_groups=False, **settings)
            )
    except UserError:  # it is gone, or no data set
        return None
    train = found.listings["train"]
    if rule["split_rule"] != "order":
        return train.ids, bool(is_among(train.ids, np.array(rule.get("ids", ()))).any())
    if len(train) == rule.get("pictures"):
        return train.ids if "val" in found.listings else trained_on_by_order(rule, train.ids), True
    # One more picture changes every picture's place in the order, so any that the rule could choose may be seen.
    chosen_from = [train, *([found.listings["test"]] if "test_fraction" in found.fractions else [])]
    return np.concatenate([listing.ids for listing in chosen_from]), False


def trained_on_in_folders(rule: Mapping[str, Any], spec: DataSpec, may_be_its_own: bool) -> np.ndarray | None:
    """Return the ids of a folder's training pictures, or None if the folder is neither at its path nor `spec`'s.

    With `may_be_its_own`, `spec`'s folder is taken for the model's if nothing else can be.
    """
    at_path = _replay(rule, rule["path"], spec.workers) if os.path.isdir(rule.get("path", "")) else None
    if at_path and (at_path[1] or rule["split_rule"] == "order"):
        return at_path[0]
    given = _replay(rule, spec.dataset, spec.workers)
    if given and (given[1] or (may_be_its_own and rule["split_rule"] == "order")):
        return given[0]
    return None
