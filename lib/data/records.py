"""What a run records of its data, so that a resume and a table can tell when they have changed."""

import hashlib
from collections.abc import Mapping
from typing import Any

from ..utils import format_list
from .dataset import Data
from .splits import Split

SPLIT_WORDS = {"train": "training", "val": "validation", "test": "test"}


def _summary(split: Split) -> dict[str, Any]:
    digest = hashlib.sha256(split.ids.tobytes() + split.label_bytes())
    return {"images": len(split), "content": digest.hexdigest()[:16]}


def summarise(data: Data) -> dict[str, Any]:
    """Return the content of a run's data.json: the classes, and for each split a digest of its pictures and labels."""
    splits = {"train": data.train, "val": data.seen_val or data.val, "test": data.test}
    return {"classes": data.classes} | {name: _summary(split) for name, split in splits.items() if split}


def describe_change(before: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """Say how two summaries differ, if they do. What `before` does not have is not compared."""
    if before["classes"] != now["classes"]:
        gone, new = (sorted({*one["classes"]} - {*other["classes"]}) for one, other in ((before, now), (now, before)))
        parts = [f"{word} classes: {format_list(names)}" for word, names in (("missing", gone), ("new", new)) if names]
        return "; ".join(parts) or "the classes have another order"
    for name, word in SPLIT_WORDS.items():
        if name not in before:
            continue
        was, is_now = before[name], now.get(name, {"images": 0})
        if was["images"] != is_now["images"]:
            return f"it had {was['images']} {word} pictures, and now has {is_now['images']}"
        if "content" in was and was["content"] != is_now["content"]:
            return f"some {word} pictures have other labels or content, or another order"
    return None
