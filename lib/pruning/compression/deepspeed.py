"""Reading a DeepSpeed config: its `compression_training` section, and the training settings that netcarve has too."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from ...schedulers import Schedule
from ...utils import Settings, UserError, read_document
from ...utils.validation import one_of, spell_key, validate
from .deepspeed_schema import OPTIMIZERS, SCHEDULERS, ConfigFile

PRUNING = ("sparse_pruning", "row_pruning", "channel_pruning")


@dataclass(frozen=True)
class TechniqueRule:
    """One of a technique's `different_groups`, with its own and the shared settings."""

    technique: str
    name: str
    modules: list[str]
    related: list[list[str]]
    settings: dict[str, Any]


@dataclass
class DeepSpeedConfig:
    """What netcarve takes from a DeepSpeed config."""

    rules: list[TechniqueRule] = field(default_factory=list)
    flags: Settings = field(default_factory=dict)  # by netcarve's names
    rates: Schedule | None = None  # shares of flags["lr"]
    ignored: list[str] = field(default_factory=list)


def _known(section: Any) -> dict[str, Any]:
    return {name: value for name, value in section if name in type(section).model_fields and name != "enabled"}


def _rules(name: str, technique: Any) -> Iterator[TechniqueRule]:
    shared = _known(technique.shared_parameters)
    if name == "weight_quantization":
        mixed = shared.pop("fp16_mixed_quantize")
        shared["change_ratio"] = mixed and mixed.quantize_change_ratio
    for key, group in technique.different_groups.items():
        yield TechniqueRule(name, key, group.modules, group.related_modules, shared | _known(group.params))


def _optimizer_flags(kind: str, params: object) -> Settings:
    flags = _known(params) | {"optimizer": kind}
    if "betas" in flags:  # DeepSpeed's Adam is AdamW unless it is told otherwise
        flags |= dict(zip(("momentum", "beta2"), flags.pop("betas"), strict=True))
        flags["optimizer"] = "adamw" if flags.pop("adam_w_mode") else kind
    return flags


def _schedule(params: Any, peak: float) -> Schedule:
    warmup, total = max(2, params.warmup_num_steps), _known(params).get("total_num_steps", math.inf)
    cosine = "cos_min_ratio" in _known(params)
    first, last = (params.warmup_min_ratio, params.cos_min_ratio) if cosine else (params.warmup_min_lr / peak,) * 2

    def share(step: int) -> float:
        if step < warmup:
            return first + (1 - first) * (math.log(step + 1, warmup) if params.warmup_type == "log" else step / warmup)
        progress = min(1, (step - warmup) / max(1, total - warmup))
        return last + (1 - last) * ((1 + math.cos(math.pi * progress)) / 2 if cosine else 1 - progress)

    return share


def read_deepspeed_config(path: str | Path) -> DeepSpeedConfig:
    """Read and check a DeepSpeed config file."""
    file, config = validate(ConfigFile, document := read_document(path), path), DeepSpeedConfig()
    for name in map(spell_key, document.get("compression_training") or ()):  # in its order
        config.rules += _rules(name, technique) if (technique := getattr(file.compression_training, name, None)) else ()
    if not config.rules:
        raise UserError(f"{path}: no technique under compression_training is enabled")
    flags = {"batch_size": file.batch_size, "accumulate": file.accumulate, "clip_grad": file.clip_grad}
    optimizer = file.optimizer
    if optimizer.model_fields_set:
        kind = validate(Annotated[str, one_of(*OPTIMIZERS)], optimizer.type, path, "optimizer.type")
        optimizer.params = validate(OPTIMIZERS[kind], optimizer.params, path, "optimizer.params")
        flags |= _optimizer_flags(kind, optimizer.params)
    kind = (scheduler := file.scheduler).type.strip().lower()
    if kind in SCHEDULERS:
        scheduler.params = validate(SCHEDULERS[kind], scheduler.params, path, "scheduler.params")
        if kind != "warmupcosinelr":
            flags["lr"] = scheduler.params.warmup_max_lr or flags.get("lr") or 0.001
        config.rates = _schedule(scheduler.params, flags.get("lr") or 1.0)
    elif scheduler.model_fields_set:
        config.ignored.append(f"scheduler {scheduler.type}")
    precision = file.fp16 or file.bf16
    if precision:
        flags |= {"precision": "fp16" if file.fp16 else "bf16", "loss_scale": precision.loss_scale}
    config.flags = {name: value for name, value in flags.items() if value is not None}
    config.ignored += file.unknown_keys()
    return config
