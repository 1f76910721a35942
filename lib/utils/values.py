"""Converters from a flag's text to its value, each with a message that says what it accepts."""

import math
import os
import re
from argparse import Action
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

from .errors import UserError
from .user_code import is_user_code
from .validation import (
    Fraction,
    Natural,
    NonNegative,
    Positive,
    PositiveInt,
    Share,
    Switch,
    number,
    validate,
    whole_number,
)


def converter(kind: object) -> Callable[[str], Any]:
    """Make a converter from a type of validation.py, so that flags and files are checked alike."""
    return partial(validate, kind)


natural, positive_int = converter(Natural), converter(PositiveInt)
positive, non_negative = converter(Positive), converter(NonNegative)
fraction, share, switch = converter(Fraction), converter(Share), converter(Switch)
pixels = converter(Annotated[int, whole_number(1, 8192)])
crop_fraction = converter(Annotated[float, number("a share from 0.05 to 1", ge=0.05, le=1)])
pixel_mean = converter(Annotated[float, number("a mean of pixels in [0, 1]; divide by 255", ge=0, le=1)])
pixel_std = converter(Annotated[float, number("a deviation of pixels in [0, 1]; divide by 255", gt=0, le=2)])
compression = converter(Annotated[float, number("a compression from 0 to 12 (2 is 100x fewer weights)", ge=0, le=12)])


def pattern(text: str) -> str:
    """Check the name of a pattern of zeros."""
    names = ("weight", "row", "kernel", "filter", "column", "bn_filter")
    word = text.lower().replace("-", "_").replace("irregular", "weight")  # the ADMM papers' word
    sizes = re.fullmatch(r"([1-9]\d{0,5})([x:])([1-9]\d{0,5})", word)
    if word not in names and not (sizes and (sizes[2] == "x" or int(sizes[1]) < int(sizes[3]))):
        raise UserError(f"{text!r} is not {', '.join(names)}, a block such as 4x4, or N:M such as 2:4")
    return word


def path(text: str) -> str:
    """Make a path absolute, so that saved settings hold from any directory, and once a `latest` link has moved on."""
    if not text:
        raise UserError("the path is empty")
    absolute = os.path.abspath(os.path.expanduser(text))
    return os.path.realpath(absolute) if "latest" in absolute.split(os.sep) else absolute


def path_or(*names: str) -> Callable[[str], str]:
    """Return a converter of one of the names, a path, or FILE.py:FUNCTION. Other text is left for its reader."""

    def convert(text: str) -> str:
        if text.lower() in names:
            return text.lower()
        return path(text) if is_user_code(text) or os.path.exists(os.path.expanduser(text)) else text

    return convert


RAMPS = ("cubic", "linear", "exponential", "geometric")  # the papers call the last one by both names
DATASETS = ("sample", "mnist", "fashion-mnist", "cifar10", "cifar100")
source, dataset = path_or(), path_or(*DATASETS)
space = path_or("tiny", "cifar", "resnet50", "model", "nas-bench-macro")


def model(text: str) -> str:
    """Convert a model's name, or FILE.py:FUNCTION."""
    return path(text) if is_user_code(text) else text.lower()


def model_or_file(text: str) -> str:
    """Convert a path, hf:OWNER/NAME, or a model's name, which has no slash and no dot before a letter."""
    if text.startswith(("hf:", "timm:")):
        return text
    return path(text) if os.path.exists(text) or re.search(r"[/\\]|\.[a-zA-Z]", text) else model(text)


def sizes(text: str) -> str:
    """Check a size, or several such as 3x224x224 or 3,224,224."""
    if not re.fullmatch(r"[1-9]\d{0,6}([x,][1-9]\d{0,6})*,?", text.lower()):
        raise UserError(f"{text!r} is not a size, or several such as 3x224x224")
    return text.lower()


def image_size(text: str) -> int | str:
    """Convert the side of a square, or check a height and a width, as in 32x64."""
    height, cross, width = text.lower().replace("\N{MULTIPLICATION SIGN}", "x").partition("x")
    return f"{pixels(height)}x{pixels(width)}" if cross else pixels(text)


def class_name_or_file(text: str) -> str:
    """Make the path of a text file absolute, and leave a class's name as it is."""
    return path(text) if os.path.splitext(text)[1] and os.path.isfile(os.path.expanduser(text)) else text


def device(text: str) -> str:
    """Check the name of a device."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", text.lower()):
        raise UserError(f"{text!r} is not auto, cpu, cuda or cuda:N")
    return text.lower()


def loss_scale(text: str) -> float:
    """Convert a fixed loss scale, or `dynamic`, which is 0."""
    return 0.0 if text.lower() == "dynamic" else non_negative(text)


def resolve_budget(text: str, whole: int) -> int:
    """Return the number that `4.3M`, `300k`, `1.2G` or `250000` stands for, or `50%` of `whole`."""
    text = text.strip().lower()
    unit = {"k": 1e3, "m": 1e6, "g": 1e9, "%": whole / 100}.get(text[-1:])
    return math.floor(round(positive(text[:-1]) * unit if unit else positive(text), 4))


def budget(text: str) -> str:
    """Check a budget's text. `resolve_budget` gives its number once the model is known."""
    with suppress(UserError, OverflowError):
        if resolve_budget(text, 10**9) >= 1:
            return text
    raise UserError(f"{text!r} is not a budget such as 4.3M, 300k or 50%")


def resolve_duration(text: str, whole: float) -> float:
    """Return a number of milliseconds, or `70%` of `whole`."""
    text = text.strip().lower()
    return positive(text[:-1]) * whole / 100 if text.endswith("%") else positive(text.removesuffix("ms"))


def duration(text: str) -> str:
    """Check a duration's text. `resolve_duration` gives its number once the model is timed."""
    resolve_duration(text, 1)
    return text


class Target(Action):
    """The `action` of a flag that takes one value, or several that `repeatable` then gives to a script one by one."""

    def __init__(self, option_strings: list[str], dest: str, **options: Any) -> None:
        super().__init__(option_strings, dest, nargs="+", **options)
        self.help = f"{self.help}; several make a sweep"

    @staticmethod
    def value_of(given: list[Any]) -> Any:
        """Return the one value, or the list of the different ones."""
        distinct = list(dict.fromkeys(given))
        return distinct if len(distinct) > 1 else distinct[0]

    def __call__(self, parser: object, namespace: Any, given: Any, option_string: str | None = None) -> None:
        setattr(namespace, self.dest, self.value_of(given))


# What stands for a flag's value in --help.
METAVARS: dict[Any, str] = {natural: "N", positive_int: "N", pixels: "PIXELS", path: "PATH", duration: "MS"}
METAVARS |= {image_size: "PIXELS", class_name_or_file: "NAME"}
METAVARS |= {budget: "BUDGET", dataset: "NAME|DIR", space: "NAME|FILE", source: "FILE", model: "NAME"}
METAVARS |= dict.fromkeys((positive, non_negative, pixel_mean, pixel_std, compression), "X")
METAVARS |= dict.fromkeys((fraction, share, crop_fraction), "F")
