"""Converters from a flag's text to its value, each with a message that says what it accepts."""

import math
import os
import re
from argparse import ArgumentTypeError
from collections.abc import Callable

from ..usercode import is_user_code

__all__ = [
    "RAMPS",
    "budget",
    "compression",
    "dataset",
    "duration",
    "fraction",
    "model",
    "model_or_file",
    "natural",
    "non_negative",
    "path",
    "path_or",
    "pixels",
    "positive",
    "positive_int",
    "resolve_budget",
    "resolve_duration",
    "share",
    "space",
]


def _number(wanted: str, accepts: Callable[[float], bool]) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and accepts(value)):
            raise ArgumentTypeError(f"{text!r} is not {wanted}")
        return value

    return convert


def _whole(least: int, most: int | None = None) -> Callable[[str], int]:
    wanted = f"a whole number from {least} {f'to {most}' if most else 'up'}"
    check = _number(wanted, lambda value: least <= value <= (most or 2**53 - 1) and value.is_integer())
    return lambda text: int(check(text))


natural = _whole(0)
positive_int = _whole(1)
pixels = _whole(1, 8192)
positive = _number("a number above 0", lambda value: value > 0)
non_negative = _number("a number from 0 up", lambda value: value >= 0)
finite = _number("a number", lambda value: True)
fraction = _number("a fraction from 0 to below 1 (write 0.1 for 10%)", lambda value: 0 <= value < 1)
share = _number("a share from 0 to 1 (write 0.75 for 75%)", lambda value: 0 <= value <= 1)
compression = _number(
    "a compression from 0 to 12 (write 2 for 100 times fewer weights)", lambda value: 0 <= value <= 12
)


def pattern(*more: str) -> Callable[[str], str]:
    names = ("weight", "row", "kernel", "filter", "column", *more)

    def convert(text: str) -> str:
        word = text.lower().replace("-", "_").replace("irregular", "weight")  # the ADMM papers' word
        sizes = re.fullmatch(r"([1-9]\d{0,5})([x:])([1-9]\d{0,5})", word)
        if word not in names and not (sizes and (sizes[2] == "x" or int(sizes[1]) < int(sizes[3]))):
            raise ArgumentTypeError(f"{text!r} is not {', '.join(names)}, a block such as 4x4, or N:M such as 2:4")
        return word

    return convert


def path(text: str) -> str:
    """Absolute, so that saved settings hold from any working directory, and once a `latest` link has moved on."""
    if not text:
        raise ArgumentTypeError("the path is empty")
    absolute = os.path.abspath(os.path.expanduser(text))
    return os.path.realpath(absolute) if "latest" in absolute.split(os.sep) else absolute


def path_or(*names: str) -> Callable[[str], str]:
    """One of the names, or a path, or `file.py:function`. Other text is left for its reader to accept or refuse."""

    def convert(text: str) -> str:
        if text.lower() in names:
            return text.lower()
        return path(text) if is_user_code(text) or os.path.exists(os.path.expanduser(text)) else text

    return convert


RAMPS = ("cubic", "linear", "exponential", "geometric")  # the papers call the last one by both names
DATASETS = ("sample", "mnist", "fashion-mnist", "cifar10", "cifar100")
dataset = path_or(*DATASETS)
space = path_or("tiny", "cifar", "resnet50")


def model(text: str) -> str:
    return path(text) if is_user_code(text) else text.lower()


def model_or_file(text: str) -> str:
    """A name has no slash, and no dot before a letter."""
    if text.startswith("hf:"):
        return text
    return path(text) if os.path.exists(text) or re.search(r"[/\\]|\.[a-zA-Z]", text) else model(text)


def device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", text.lower()):
        raise ArgumentTypeError(f"{text!r} is not auto, cpu, cuda or cuda:N")
    return text.lower()


def loss_scale(text: str) -> float:
    return 0.0 if text.lower() == "dynamic" else non_negative(text)


def resolve_budget(text: str, whole: int) -> int:
    """`4.3M`, `300k`, `1.2G`, `250000`, or `50%` of `whole`."""
    text = text.strip().lower()
    unit = {"k": 1e3, "m": 1e6, "g": 1e9, "%": whole / 100}.get(text[-1:])
    return math.floor(round(positive(text[:-1]) * unit if unit else positive(text), 4))


def budget(text: str) -> str:
    try:
        if resolve_budget(text, 10**9) >= 1:
            return text
    except (ArgumentTypeError, OverflowError):
        pass
    raise ArgumentTypeError(f"{text!r} is not a budget such as 4.3M, 300k or 50%")


def resolve_duration(text: str, whole: float) -> float:
    """Milliseconds, or `70%` of `whole`."""
    text = text.strip().lower()
    return positive(text[:-1]) * whole / 100 if text.endswith("%") else positive(text.removesuffix("ms"))


def duration(text: str) -> str:
    resolve_duration(text, 1)
    return text
