"""A run's last line: its result beside its start."""

from collections.abc import Mapping
from typing import Any

from ..utils import describe_score, format_count

ACCURACIES = ("top1", "agreement", "ap", "ap_easy")  # the first that a result has is its own


def _accuracy(result: Mapping[str, Any]) -> str | None:
    key = next((key for key in ACCURACIES if result.get(key) is not None and f"{key}_low" in result), None)
    if key is None or "seeds" in result:
        return None
    text = f"{key} {describe_score(result, key)}"
    start = result.get(f"start_{key}")
    return text if start is None else f"{text}, from {start:.2f} at the start"


def describe_outcome(result: Mapping[str, Any]) -> str:
    """Write a result's accuracy, cost and latency, each beside the starting model's. It is empty if there are none."""
    parts = list(filter(None, [_accuracy(result)]))
    for key, unit, write in (("macs", "MACs", format_count), ("latency_ms", "ms", "{:.3g}".format)):
        if result.get(key) is not None and result.get(f"start_{key}") is not None:
            parts.append(f"{write(result[key])} {unit}, from {write(result[f'start_{key}'])}")
    return "; ".join(parts)
