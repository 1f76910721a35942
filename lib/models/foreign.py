"""What another tool's checkpoint says: which of its tensors are the weights, their classes, and their view."""

import argparse
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

from torch import Tensor

from ..data import INTERPOLATIONS
from ..utils import CardFields, StandIn, UserError, format_list, log, pickled_code_error
from .from_timm import timm_checkpoint_facts

# The keys that weights lie under. Averaged weights come first, as in timm's own loader.
AVERAGED_KEYS = ("state_dict_ema", "model_ema", "ema_state_dict", "ema_model", "ema")
WEIGHTS_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "net", "network", "weights")
SETTINGS_KEYS = ("args", "hyper_parameters", "hparams", "config", "cfg", "meta", "dataset_meta", "data_config")
CLASS_KEYS = ("class_to_idx", "label2id", "idx_to_class", "id2label", "classes", "class_names", "CLASSES", "labels")
WRAPPER_PREFIX = re.compile(r"^(module\.|_orig_mod\.)+")
AVERAGE_PREFIX = re.compile(r"(^|[._])(ema|averaged?|swa)([._]|$)", re.I)


def _as_mapping(value: object) -> Mapping[Any, object]:
    if isinstance(value, argparse.Namespace | StandIn):
        return vars(value)
    return value if isinstance(value, Mapping) else {}


def _tensors_under(value: object) -> dict[str, Tensor]:
    """The entries of a state_dict. It is empty for any other value."""
    if not isinstance(value, Mapping):
        return {}
    entries = {str(key): entry for key, entry in value.items() if key != "n_averaged"}  # AveragedModel's counter
    return entries if all(isinstance(entry, Tensor) for entry in entries.values()) else {}


def _without_wrappers(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    names = [name.replace("._orig_mod.", ".") for name in tensors]
    # A network may have a child of its own called `module`; a wrapper's prefix is on every key.
    if all(WRAPPER_PREFIX.match(name) for name in names):
        names = [WRAPPER_PREFIX.sub("", name) for name in names]
    return dict(zip(names, tensors.values(), strict=True))


def checkpoint_weights(content: object, source: str) -> dict[str, Tensor]:
    """Return the weights in a file's content: the averaged ones, if it has any."""
    parts = content if isinstance(content, Mapping) else {}
    for key in (*AVERAGED_KEYS, *WEIGHTS_KEYS):
        tensors = _tensors_under(parts.get(key))
        if tensors:
            if key in AVERAGED_KEYS:
                log(f"{source} has averaged weights under `{key}`, and those are used")
            return _without_wrappers(tensors)
    tensors = _tensors_under(content)
    if tensors:
        return _without_wrappers(tensors)
    if isinstance(content, StandIn):
        raise pickled_code_error(source)
    for key in (*AVERAGED_KEYS, *WEIGHTS_KEYS):
        if isinstance(parts.get(key), StandIn):
            raise pickled_code_error(source, f"[{key!r}]")
    raise UserError(f"{source} holds no weights, bare or under `state_dict` or `model`")


def without_prefix(tensors: dict[str, Tensor], names: Collection[str], source: str) -> dict[str, Tensor]:
    """Return the tensors of a network that was saved inside another module, as under Lightning's `model.`.

    `names` are the network's own keys. Vectors outside the prefix, such as a loss's class weights, are left out.
    """
    first = next(iter(names), "")
    prefixes = [key.removesuffix(first) for key in tensors if key == first or key.endswith(f".{first}")]
    matches = {prefix: sum(prefix + name in tensors for name in names) for prefix in prefixes}
    copies = [prefix for prefix, count in matches.items() if count == max(matches.values())]
    if not copies or "" in copies:
        return tensors
    if any(
        tensor.ndim > 1 and not key.startswith(tuple(copies)) and tensor.numel() > 3 for key, tensor in tensors.items()
    ):
        return tensors  # other layers take part in the outputs, so these weights are not this network's alone
    chosen = [prefix for prefix in copies if AVERAGE_PREFIX.search(prefix)] or copies
    if len(chosen) > 1:
        raise UserError(f"{source} holds several such networks, under {format_list(chosen)}; save one of them alone")
    log(f"the weights of {source} are those under `{chosen[0]}`")
    return {key.removeprefix(chosen[0]): tensor for key, tensor in tensors.items() if key.startswith(chosen[0])}


def _settings(content: object, depth: int = 2) -> Iterator[Mapping[Any, object]]:
    """The checkpoint itself, and then the groups of settings inside it."""
    settings = _as_mapping(content)
    yield settings
    for key in SETTINGS_KEYS if depth else ():
        yield from _settings(settings.get(key), depth - 1)


def _class_names(value: object) -> list[str]:
    """The names in a list, or in a mapping to or from their outputs' numbers. It is empty for any other value."""
    if isinstance(value, Mapping):
        numbers = [str(number) for number in range(len(value))]
        for pairs in (zip(value.values(), value, strict=True), value.items()):
            by_number = {str(number): name for number, name in pairs}
            if by_number.keys() == {*numbers}:
                return _class_names([by_number[number] for number in numbers])
    if not isinstance(value, list | tuple) or not all(isinstance(name, str | Integral) for name in value):
        return []
    names = [str(name) for name in value]
    return names if len(set(names)) == len(names) else []


def _numbers(value: object, low: float, high: float) -> list[float]:
    """One or several numbers in a range. It is empty for any other value."""
    value = value.flatten().tolist() if isinstance(value, Tensor) else value
    numbers: list[Any] = list(value) if isinstance(value, Sequence) else [value]
    return numbers if all(isinstance(number, int | float) and low <= number <= high for number in numbers) else []


def _input_settings(settings: Mapping[Any, object]) -> CardFields:
    """What one group of settings says of the input, under the names that timm has for it."""
    found: dict[str, Any] = {}
    mean, std = _numbers(settings.get("mean"), 0, 1), _numbers(settings.get("std"), 1e-3, 2)
    if len(mean) in (1, 3) and len(std) in (1, 3):
        found |= {"mean": mean, "std": std}
    for key in ("image_size", "img_size", "input_size"):
        sides = _numbers(settings.get(key), 1, 8192)
        is_flat_input = key == "input_size" and len(sides) == 1  # such as 784, for a network of linear layers
        if 0 < len(sides) <= 3 and not is_flat_input:
            found["input_size"] = [int(side) for side in (sides * 2)[-2:]]
    share = _numbers(settings.get("crop_pct"), 0.05, 1)
    if share:
        found["crop_pct"] = share[0]
    for key, allowed in (("interpolation", INTERPOLATIONS), ("crop_mode", ("center", "squash", "border"))):
        if isinstance(settings.get(key), str) and settings[key] in allowed:
            found[key] = settings[key]
    return found


def checkpoint_facts(content: object, class_count: int | None) -> CardFields:
    """Return what a checkpoint says beside its weights, as the fields of a card."""
    groups = list(_settings(content))
    stated: dict[str, Any] = {}
    for settings in reversed(groups):
        stated |= _input_settings(settings)
    arguments = _as_mapping(groups[0].get("args"))
    facts = timm_checkpoint_facts(groups[0], arguments, stated)
    lists = [_class_names(settings.get(key)) for settings in groups for key in CLASS_KEYS]
    names = next((names for names in lists if len(names) == class_count), [])
    only_count_the_outputs = names == sorted(names) == [str(number) for number in range(len(names))]
    return facts if only_count_the_outputs else facts | {"classes": names}
