"""What the test set says of a bound on the drop: that it held, that it was missed, or that it cannot tell."""

import math

from ..runs import Result

# The keys of result.json that the bound is on, and the words that follow their figures.
BOUNDED_KEY_PHRASES = {"drop": "", "drop_over_classes": " in the mean over the classes"}


def _bounded_keys(result: Result) -> list[str]:
    return [key for key in BOUNDED_KEY_PHRASES if key in result]


def _is_start_itself(result: Result) -> bool:
    """Whether the file is the start itself."""
    return result["speedup"] == 1 and result["drop_low"] == result["drop_high"] == 0


def verdict_of(result: Result) -> str:
    """Return `held`, `unconfirmed` or `missed`, from the 95% intervals of a result that has `max_drop`."""
    keys, max_drop = _bounded_keys(result), result["max_drop"]
    if any(result[f"{key}_low"] > max_drop for key in keys):
        return "missed"
    has_test = keys and ("test_images" in result or _is_start_itself(result))
    return "held" if has_test and all(result[f"{key}_high"] <= max_drop for key in keys) else "unconfirmed"


def pictures_to_confirm(result: Result, key: str) -> int | None:
    """Return about how many test pictures would bring an interval within the bound, if its drop stayed as it is."""
    allowed_extra_drop = result["max_drop"] - result[key]
    if allowed_extra_drop <= 0:
        return None
    needed = math.ceil(result["test_images"] * ((result[f"{key}_high"] - result[key]) / allowed_extra_drop) ** 2)
    return max(result["test_images"] + 1, round(needed, 2 - len(str(needed))))  # two digits, since it is an estimate


def describe_verdict(result: Result) -> str:
    """Write the result's verdict in a few sentences."""
    bound = f"the bound of {result['max_drop']:g}"
    if "drop" not in result:
        return f"No test picture can confirm {bound}."
    if _is_start_itself(result):
        return f"Nothing within {bound} is faster than the start, so the answer is the start itself."
    if "test_images" not in result:
        loss = f"It loses {result['drop']:.3g} of your score."
        if result["verdict"] == "missed":
            return f"The file has missed {bound}. {loss}"
        return f"No test confirms {bound}. {loss} That score has steered the search, so try the file on other pictures."

    def loss_in(key: str) -> str:
        interval = f"95% interval {result[f'{key}_low']:.2f} to {result[f'{key}_high']:.2f}"
        loss = f"{result[key]:.2f}{BOUNDED_KEY_PHRASES[key]}"
        return f"On {result['test_images']:,} test pictures it loses {loss} ({interval})."

    def first_key_over_bound(end: str) -> str:
        return next(key for key in _bounded_keys(result) if result[f"{key}_{end}"] > result["max_drop"])

    if result["verdict"] == "held":
        return f"The test confirms {bound}. {loss_in('drop')}"
    if result["verdict"] == "missed":
        cause = "The validation pictures may be unlike the test pictures."
        return f"The file has missed {bound}. {loss_in(first_key_over_bound('low'))} {cause}"
    needed = pictures_to_confirm(result, first_key_over_bound("high"))
    advice = f"About {needed:,} test pictures would confirm it." if needed else "More pictures may show a miss."
    return f"The test cannot confirm {bound}. {loss_in(first_key_over_bound('high'))} {advice}"
