"""The groups of pictures that must stay on one side of a split: a patient's, a clip's, or a picture's copies."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from ..utils import UserError, format_list, log
from .copies import copy_pairs, joined, pairs_of_equals
from .folders import GROUP_FOLDER, shared_length
from .listing import Listing
from .seen import COPY_MARK

MASK_FOLDER = (
    r"((seg(mentation)?|gt|ground[ _-]?truth)[ _-]?)?masks?|seg|segmentations?|annotations?|labels|gt|ground[ _-]?truth"
)
MANY_SUBFOLDERS = 5  # in the mean class. So many are taken for groups; fewer may as well be kinds of the class


def refuse_masks(listing: Listing) -> None:
    """Raise a UserError if a class has segmentation masks beside its pictures: in a subfolder, or as NAME_mask.png."""
    names = pd.Series(listing.names(), dtype=object)
    suspects = names[[bool(re.search("/|mask", name, re.I)) for name in names]]
    in_folder = suspects.str.match(f"(.*/)?({MASK_FOLDER})/", case=False)
    stems = suspects[~in_folder].str.extract(r"(?i)^(.*)[ _-]mask(?:[ _-]?\d+)?\.\w+$")[0].dropna()
    if len(stems):
        stems = stems[stems.isin(names.str.replace(r"\.\w+$", "", regex=True))]
    is_mask = names.index.isin([*suspects.index[in_folder], *stems.index])
    is_mask &= np.isin(listing.labels, listing.labels[~is_mask])  # a class of nothing else is one of face masks
    if is_mask.any():
        paths = map(os.fsdecode, listing.paths[is_mask])
        places = dict.fromkeys(path if len(stems) else os.path.dirname(path) for path in paths)
        raise UserError(
            f"{format_list(places, 3)} seem to be segmentation masks, and would be taken for pictures of their class; "
            "move them out of the class folders, or rename them if they are pictures"
        )


def _subfolder_names(listing: Listing) -> pd.Series:
    """For each picture that lies in one of several subfolders of its class, that subfolder's name, by its place."""
    nested = np.flatnonzero(np.char.find(listing.paths, os.sep.encode(), listing.name_starts) >= 0)
    folders = pd.Series([os.path.dirname(name) for name in listing.part(nested).names()], nested, dtype=object)

    def below_the_common_folder(of_class: pd.Series) -> pd.Series:
        depth = shared_length([folder.split("/") for folder in of_class.unique()])
        return of_class.map(lambda folder: "".join(folder.split("/")[depth:][:1]))

    names = folders.groupby(listing.labels[nested]).transform(below_the_common_folder)
    return names[names != ""]


def with_subfolder_groups(listing: Listing, group_by: str | None, is_split: bool) -> Listing:
    """Name each picture's subfolder as its group. With no `group_by`, that is done where the subfolders are many.

    A few subfolders are refused if the listing `is_split` by netcarve, since only the user knows what they are.
    """
    names = _subfolder_names(listing) if group_by != "none" else pd.Series(dtype=object)
    if names.empty:
        return listing
    is_many = names.groupby(listing.labels[names.index]).nunique().mean() >= MANY_SUBFOLDERS
    if group_by is None and not (is_many or names.str.match(GROUP_FOLDER, case=False).all()):
        if not is_split:
            return listing
        raise UserError(
            f"the classes have subfolders, such as {format_list(names.unique(), 3)}; give --group-by subfolder if each "
            "is one patient, clip or object and must stay on one side of a split, or --group-by none if they are kinds"
        )
    if is_split:
        log(f"each of the {names.nunique()} subfolders stays on one side of a split; --group-by none splits them too")
    group_names = names.reindex(range(len(listing)), fill_value="").map(os.fsencode)
    return replace(listing, group_names=np.array(group_names.tolist(), bytes))


def _named_as_copies(listing: Listing) -> np.ndarray:
    """Pairs of files whose paths differ only in a COPY_MARK."""
    if not re.search(rb"\.rf\.| [Cc]opy", listing.paths.tobytes()):
        return np.zeros((0, 2), np.int64)
    paths = np.array([COPY_MARK.sub("", os.fsdecode(path)) for path in listing.paths], object)
    return pairs_of_equals(pd.factorize(paths)[0], np.arange(len(listing)))


def with_groups(listings: Mapping[str, Listing], names_are_global: bool, workers: int) -> dict[str, Listing]:
    """Return the splits' listings with their `originals` and `groups`, which are numbered across all of them.

    If `names_are_global`, as patients' ids are, a group name means the same in each split. A subfolder's does not.
    """
    whole = Listing.joined([*listings.values()])
    splits = np.repeat(np.arange(len(listings)), [len(listing) for listing in listings.values()])
    copies = copy_pairs(whole, np.array([name == "train" for name in listings])[splits], workers)
    originals = joined(len(whole), copies)
    named = np.flatnonzero(whole.group_names != b"")
    keys = np.unique(whole.group_names[named], return_inverse=True)[1] * len(listings)
    keys += 0 if names_are_global else splits[named]
    groups = joined(len(whole), np.concatenate([copies, pairs_of_equals(keys, named), _named_as_copies(whole)]))
    copied = len(whole) - len(np.unique(originals))
    if copied:
        log(f"{copied} of the {len(whole)} pictures are copies of others, and stay with them on one side of a split")
    whole = replace(whole, originals=originals, groups=groups)
    return {name: whole.part(np.flatnonzero(splits == number)) for number, name in enumerate(listings)}
