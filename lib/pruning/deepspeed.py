"""Reading a DeepSpeed config: its `compression_training` section, and the training settings that netcarve has too."""

import math
import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..cli import values
from ..cli.parser import SWITCH_WORDS
from ..errors import UserError, suggest
from ..files import read_document
from ..schedulers import Schedule

__all__ = ["DeepSpeedConfig", "Rule", "read_deepspeed_config"]

PRUNING = ("sparse_pruning", "row_pruning", "channel_pruning")
TECHNIQUES = ("weight_quantization", "activation_quantization", *PRUNING)
FOR_TRANSFORMERS = ("head_pruning", "layer_reduction")
REQUIRED: Any = object()


@dataclass(frozen=True)
class Rule:
    """One of a technique's `different_groups`, with its own and the shared settings."""

    technique: str
    name: str
    modules: list[str]
    related: list[list[str]]
    settings: dict[str, Any]


@dataclass
class DeepSpeedConfig:
    rules: list[Rule] = field(default_factory=list)
    flags: dict[str, Any] = field(default_factory=dict)  # by netcarve's names
    rates: Schedule | None = None  # shares of flags["lr"]
    ignored: list[str] = field(default_factory=list)


class _Section:
    """A mapping that converts what is read from it, says where a mistake is, and knows what was never read."""

    def __init__(self, content: Any, where: str) -> None:
        if not isinstance(content, dict):
            raise ValueError(f"{where or 'the file'} must be a mapping in braces")
        self.content, self.where, self.children = content, where, list[_Section]()
        self.read: set[str] = set()

    def path(self, key: str) -> str:
        return f"{self.where}.{key}" if self.where else key

    def get(self, key: str, convert: Callable[[Any], Any], default: Any = REQUIRED) -> Any:
        value = self.content.get(key)
        if value is None or (value == "auto" and default is not REQUIRED):
            if default is REQUIRED:
                near = suggest(key, self.content.keys() - self.read - {key}).replace(
                    "did you mean", "is it misspelt as"
                )
                raise ValueError(f"{self.path(key)} is missing{near}")
            return default
        self.read.add(key)
        try:
            return convert(value)
        except (ValueError, ArgumentTypeError) as error:
            raise ValueError(f"{self.path(key)}: {error}") from None

    def section(self, key: str) -> "_Section":
        self.read.add(key)
        self.children.append(_Section(self.content.get(key) or {}, self.path(key)))
        return self.children[-1]

    def enabled(self) -> bool:
        """What is switched off is not being ignored."""
        if not (on := self.get("enabled", _switch, False)):
            self.read |= self.content.keys()
        return on

    def unread(self) -> Iterator[str]:
        yield from (self.path(key) for key in self.content if key not in self.read)
        for child in self.children:
            yield from child.unread()


def _text(convert: Callable[[str], Any]) -> Callable[[Any], Any]:
    def single(value: Any) -> Any:
        if isinstance(value, list | dict):
            raise ValueError("expected a single value")
        return convert(str(value).strip())

    return single


def _one_of(*words: str) -> Callable[[Any], str]:
    def convert(text: str) -> str:
        if text.lower() not in words:
            raise ValueError(f"{text!r} is not one of {', '.join(words)}")
        return text.lower()

    return _text(convert)


def _switch(value: Any) -> bool:
    return SWITCH_WORDS[_one_of(*SWITCH_WORDS)(value)]


def _bits(value: Any) -> int:
    if (bits := _count(value)) > 32:
        raise ValueError(f"{bits} bits are more than a float has")
    return bits


def _patterns(value: Any) -> list[str]:
    patterns = [value] if isinstance(value, str) else value
    if not isinstance(patterns, list) or not all(isinstance(pattern, str) for pattern in patterns):
        raise ValueError("expected a list of regular expressions")
    for pattern in patterns:
        try:
            re.compile("" if pattern == "*" else pattern)
        except re.error as error:
            raise ValueError(f"{pattern!r} is no regular expression ({error})") from None
    return patterns


def _related(value: Any) -> list[list[str]]:
    if not isinstance(value, list):
        raise ValueError("expected a list of patterns for each of `modules`")
    return [_patterns(entry) for entry in value]


def _betas(value: Any) -> list[float]:
    if not isinstance(value, list) or len(value) != 2:
        raise ValueError("expected two numbers")
    return [_text(values.fraction)(beta) for beta in value]


_count, _step, _amount = _text(values.positive_int), _text(values.natural), _text(values.non_negative)
_share, _positive, _kind = _text(values.share), _text(values.positive), _one_of("symmetric", "asymmetric")


def _shared(technique: str, shared: _Section) -> dict[str, Any]:
    settings = {"offset": shared.get("schedule_offset", _step, 0 if technique == "weight_quantization" else 1000)}
    if technique in PRUNING:
        method = shared.get("method", _one_of("l1", "topk", "snip_momentum"), "l1")
        if method == "snip_momentum":
            raise ValueError(f"{technique}: snip_momentum belongs to Intel Neural Compressor; use l1 or topk")
        return settings | {"method": method}
    settings["symmetric"] = shared.get("quantization_type", _kind, "symmetric") == "symmetric"
    if technique == "activation_quantization":
        return settings | {
            "static": shared.get("range_calibration", _one_of("dynamic", "static"), "dynamic") == "static"
        }
    mixed = shared.section("fp16_mixed_quantize")
    return settings | {
        "groups": shared.get("quantize_groups", _count, 1),
        "stochastic": shared.get("rounding", _one_of("nearest", "stochastic"), "nearest") == "stochastic",
        "in_forward": shared.get("quantize_weight_in_forward", _switch, False),
        "change_ratio": mixed.get("quantize_change_ratio", _share, 0.001) if mixed.enabled() else None,
    }


def _own(technique: str, params: _Section) -> dict[str, Any]:
    if technique in PRUNING:
        if not (ratio := params.get("dense_ratio", _share)):
            raise ValueError(f"{params.path('dense_ratio')} is the share that stays, so it must be above 0")
        return {"dense_ratio": ratio}
    if technique == "activation_quantization":
        return {"bits": params.get("bits", _bits)}
    target = params.get("target_bits", _bits)
    if (start := params.get("start_bits", _bits, target)) < target:
        raise ValueError(f"{params.where}: start_bits is below target_bits")
    return {"start_bits": start, "target_bits": target, "period": params.get("quantization_period", _count, 1)}


def _rules(compression: _Section) -> Iterator[Rule]:
    for key in compression.content:
        if key not in (*TECHNIQUES, *FOR_TRANSFORMERS):
            raise ValueError(f"{key} is no technique{suggest(key, TECHNIQUES) or '; give ' + ', '.join(TECHNIQUES)}")
        section = compression.section(key)
        shared = section if key == "layer_reduction" else section.section("shared_parameters")
        if not shared.enabled():
            section.read |= section.content.keys()
            continue
        if key in FOR_TRANSFORMERS:
            raise ValueError(f"{key} is for transformers, and netcarve does not have it; set its `enabled` to false")
        settings, groups = _shared(key, shared), section.section("different_groups")
        if not groups.content:
            raise ValueError(f"{groups.where} is missing or empty; it says which layers {key} is for")
        for name in groups.content:
            group = groups.section(name)
            modules, related = group.get("modules", _patterns, ["*"]), group.get("related_modules", _related, [])
            if related and len(related) != len(modules):
                raise ValueError(f"{group.path('related_modules')} needs one list for each of `modules`")
            yield Rule(key, name, modules, related, settings | _own(key, group.section("params")))


def _optimizer(section: _Section) -> dict[str, Any]:
    if not section.content:
        return {}
    kind, params = section.get("type", _one_of("adam", "adamw", "sgd", "rmsprop")), section.section("params")
    flags = {"lr": params.get("lr", _positive, None), "weight_decay": params.get("weight_decay", _amount, 0.0)}
    if kind in ("sgd", "rmsprop"):
        flags |= {"momentum": params.get("momentum", _text(values.fraction), 0.0)}
        return flags | {"optimizer": kind, "nesterov": params.get("nesterov", _switch, False)}
    decoupled = kind == "adamw" or params.get("adam_w_mode", _switch, True)  # DeepSpeed's Adam is AdamW unless told
    flags["momentum"], flags["beta2"] = params.get("betas", _betas, (0.9, 0.999))
    return flags | {"optimizer": "adamw" if decoupled else "adam", "eps": params.get("eps", _positive, 1e-8)}


def _scheduler(section: _Section, config: DeepSpeedConfig) -> None:
    kind = section.get("type", _text(str), "") if section.content else ""
    if kind.lower() not in ("warmuplr", "warmupdecaylr", "warmupcosinelr"):
        section.read = set(section.content)
        config.ignored += [f"scheduler {kind}"] if section.content else []
        return
    params, kind = section.section("params"), kind.lower()
    warmup = max(2, params.get("warmup_num_steps", _step, 1000))
    logarithmic = params.get("warmup_type", _one_of("log", "linear"), "log") == "log"
    total = math.inf if kind == "warmuplr" else params.get("total_num_steps", _count)
    if kind == "warmupcosinelr":
        first, last = params.get("warmup_min_ratio", _share, 0.0), params.get("cos_min_ratio", _share, 1e-4)
    else:
        config.flags["lr"] = params.get("warmup_max_lr", _positive, config.flags.get("lr") or 0.001)
        first = last = params.get("warmup_min_lr", _amount, 0.0) / config.flags["lr"]

    def share(step: int) -> float:
        if step < warmup:
            return first + (1 - first) * (math.log(step + 1, warmup) if logarithmic else step / warmup)
        gone = min(1, (step - warmup) / max(1, total - warmup))
        return last + (1 - last) * ((1 + math.cos(math.pi * gone)) / 2 if kind == "warmupcosinelr" else 1 - gone)

    config.rates = share


def read_deepspeed_config(path: str | Path) -> DeepSpeedConfig:
    document = read_document(path)
    try:
        top = _Section(document, "")
        config = DeepSpeedConfig(
            list(_rules(top.section("compression_training"))), _optimizer(top.section("optimizer"))
        )
        if not config.rules:
            raise ValueError("no technique under compression_training is enabled")
        _scheduler(top.section("scheduler"), config)
        config.flags["batch_size"] = top.get("train_batch_size", _count, None)
        config.flags["accumulate"] = top.get("gradient_accumulation_steps", _count, None)
        config.flags["clip_grad"] = top.get("gradient_clipping", _amount, None)
        for precision in ("bf16", "fp16"):
            if (section := top.section(precision)).enabled():
                config.flags |= {"precision": precision, "loss_scale": section.get("loss_scale", _amount, None)}
    except ValueError as error:
        raise UserError(f"{path}: {error}") from None
    config.flags = {name: value for name, value in config.flags.items() if value is not None}
    config.ignored += top.unread()
    return config
