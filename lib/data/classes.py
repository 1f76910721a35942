"""Matching a data set's classes with a model's, by name."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cache

IMAGENET_FIRST, IMAGENET_CLASSES = "n01440764", 1000


@cache
def imagenet_classes() -> dict[str, str]:
    """Return ImageNet-1k's WordNet ids in order, each with its English names, such as `tench, Tinca tinca`."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo("imagenet-1k")
    return {wordnet_id: info.label_name_to_description(wordnet_id) for wordnet_id in info.label_names()}


def describe_class(name: str) -> str:
    """Return the English names of an ImageNet WordNet id, and an empty string for any other class."""
    return imagenet_classes().get(name, "") if re.fullmatch(r"n\d{8}", name) else ""


def _plain(name: str) -> str:
    """A folder cannot be called `T-shirt/top`, and people differ in case and spacing. `A+` is not `A-`."""
    return re.sub(r"(?![-+#]+$)[\W_]", "", unicodedata.normalize("NFC", name).casefold())


def _by_spelling(known: Sequence[str], aliases: bool) -> dict[str, int]:
    """The spellings that stand for exactly one of the known classes."""
    pairs = set()
    for index, name in enumerate(known):
        english = describe_class(name) if aliases else ""
        spellings = (name, english, *english.split(","), name + english, name + english.partition(",")[0])
        pairs |= {(_plain(spelling), index) for spelling in spellings}
    uses = Counter(spelling for spelling, _ in pairs)
    return {spelling: index for spelling, index in pairs if spelling and uses[spelling] == 1}


def match_classes(names: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """Return each name's index among the `known` classes, or None for a new one.

    Case, spaces and punctuation are ignored. ImageNet's WordNet ids also answer to their English names, or to their
    numbers from 0 to 999, but only if that matches every one of the names.
    """
    if list(names) == list(known):
        return list(range(len(known)))
    exact = {name: index for index, name in enumerate(known)}

    def matched(aliases: bool) -> list[int | None]:
        spellings = _by_spelling(known, aliases)
        found = [exact.get(name, spellings.get(_plain(name))) for name in names]
        uses = Counter(found)  # two names, such as C and C++, must not become one class
        return [index if name in exact or uses[index] == 1 else None for name, index in zip(names, found, strict=True)]

    found = matched(aliases=False)
    if None in found and IMAGENET_FIRST in exact:
        if sorted(int(name) if name.isdecimal() else -1 for name in names) == list(range(IMAGENET_CLASSES)):
            return [int(name) for name in names] if len(known) == IMAGENET_CLASSES else found
        if None not in (by_alias := matched(aliases=True)):
            return by_alias
    return found


def unmatched(names: Sequence[str], known: Sequence[str]) -> list[str]:
    """Return the names that are not among the `known` classes."""
    return [name for name, index in zip(names, match_classes(names, known), strict=True) if index is None]
