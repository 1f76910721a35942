"""The parts of a DeepSpeed config that netcarve reads, with DeepSpeed's defaults. An alias is the file's key."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Generic, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationInfo, model_validator

from ...utils.validation import (
    Document,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    PositiveInt,
    Share,
    Switch,
    as_list,
    number,
    one_of,
    validate,
    whole_number,
)

Shared = TypeVar("Shared")
Params = TypeVar("Params")


def _regular_expression(pattern: str) -> str:
    try:
        re.compile("" if pattern == "*" else pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} is no regular expression ({error})") from None
    return pattern


def _means(word: str, other: str) -> BeforeValidator:
    """True for the one word, and False for the other."""
    return BeforeValidator(lambda value: one_of(word, other).func(value) == word)  # type: ignore[call-arg]


def _if_enabled(content: object) -> object:
    """What is switched off is not read."""
    switch = (content.get("shared_parameters") or content) if isinstance(content, dict) else content
    return content if validate(_Switched, switch or {}).enabled else None


def _for_transformers(content: object, field: ValidationInfo) -> None:
    if _if_enabled(content):
        raise ValueError(f"{field.field_name} is for transformers, and netcarve does not have it; disable it")


Patterns = Annotated[list[Annotated[str, AfterValidator(_regular_expression)]], BeforeValidator(as_list)]
Bits = Annotated[int, whole_number(1, 32)]
IfEnabled = Annotated[Params | None, BeforeValidator(_if_enabled)]


class Section(BaseModel, extra="allow"):
    """A mapping in the config. A key whose value is null or "auto" counts as left out."""

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, content: object) -> object:
        return {k: v for k, v in content.items() if v not in (None, "auto")} if isinstance(content, dict) else content

    def unknown_keys(self, where: str = "") -> Iterator[str]:
        """Yield the path of each key, at any depth, that netcarve has no use for."""
        yield from (where + key for key in self.model_extra or ())
        for name, value in self:
            parts = {f"{name}.{key}": part for key, part in value.items()} if isinstance(value, dict) else {name: value}
            for path, part in parts.items():
                yield from part.unknown_keys(f"{where}{path}.") if isinstance(part, Section) else ()


class _Switched(Section):
    enabled: Switch = False


class _Precision(_Switched):
    loss_scale: NonNegative | None = None


class _Mixed(_Switched):
    quantize_change_ratio: Share = 0.001


class _SharedPruning(_Switched):
    offset: Natural = Field(1000, alias="schedule_offset")
    method: Annotated[str, one_of("l1", "topk")] = "l1"  # snip_momentum belongs to Intel Neural Compressor


class _SharedActivations(_Switched):
    offset: Natural = Field(1000, alias="schedule_offset")
    symmetric: Annotated[bool, _means("symmetric", "asymmetric")] = Field(True, alias="quantization_type")
    static: Annotated[bool, _means("static", "dynamic")] = Field(False, alias="range_calibration")


class _SharedWeights(_Switched):
    offset: Natural = Field(0, alias="schedule_offset")
    symmetric: Annotated[bool, _means("symmetric", "asymmetric")] = Field(True, alias="quantization_type")
    groups: PositiveInt = Field(1, alias="quantize_groups")
    stochastic: Annotated[bool, _means("stochastic", "nearest")] = Field(False, alias="rounding")
    in_forward: Switch = Field(False, alias="quantize_weight_in_forward")
    fp16_mixed_quantize: IfEnabled[_Mixed] = None


class _PruningParams(Section):
    dense_ratio: Annotated[float, number("a share above 0 and up to 1 (the share that stays)", gt=0, le=1)]


class _ActivationParams(Section):
    bits: Bits


class _WeightParams(Section):
    target_bits: Bits
    start_bits: Bits | None = None
    period: Natural = Field(1, alias="quantization_period")

    def model_post_init(self, _context: object) -> None:
        self.start_bits = self.start_bits or self.target_bits
        if self.start_bits < self.target_bits:
            raise ValueError("start_bits is below target_bits")


class _Group(Section, Generic[Params]):
    params: Params
    modules: Patterns = Field(["*"])
    related_modules: list[Patterns] = Field([])

    def model_post_init(self, _context: object) -> None:
        if self.related_modules and len(self.related_modules) != len(self.modules):
            raise ValueError("related_modules needs one list for each of `modules`")


class _Technique(Section, Generic[Shared, Params]):
    shared_parameters: Shared
    different_groups: dict[str, _Group[Params]] = Field(min_length=1)


class _Techniques(Section, Document):
    weight_quantization: IfEnabled[_Technique[_SharedWeights, _WeightParams]] = None
    activation_quantization: IfEnabled[_Technique[_SharedActivations, _ActivationParams]] = None
    sparse_pruning: IfEnabled[_Technique[_SharedPruning, _PruningParams]] = None
    row_pruning: IfEnabled[_Technique[_SharedPruning, _PruningParams]] = None
    channel_pruning: IfEnabled[_Technique[_SharedPruning, _PruningParams]] = None
    head_pruning: Annotated[None, BeforeValidator(_for_transformers)] = None
    layer_reduction: Annotated[None, BeforeValidator(_for_transformers)] = None


class _SGD(Section):
    lr: Positive | None = None
    weight_decay: NonNegative = 0.0
    momentum: Fraction = 0.0
    nesterov: Switch = False


class _Adam(Section):
    lr: Positive | None = None
    weight_decay: NonNegative = 0.0
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    eps: Positive = 1e-8
    adam_w_mode: Switch = True


class _Warmup(Section):
    warmup_num_steps: Natural = 1000
    warmup_type: Annotated[str, one_of("log", "linear")] = "log"


class _WarmupLR(_Warmup):
    warmup_min_lr: NonNegative = 0.0
    warmup_max_lr: Positive | None = None


class _WarmupDecayLR(_WarmupLR):
    total_num_steps: PositiveInt


class _WarmupCosineLR(_Warmup):
    total_num_steps: PositiveInt
    warmup_min_ratio: Share = 0.0
    cos_min_ratio: Share = 1e-4


class _Typed(Section):
    type: str = ""
    params: Any = Field(default={})  # checked by OPTIMIZERS or SCHEDULERS, once the type is known


class ConfigFile(Section):
    """A whole config."""

    compression_training: _Techniques = _Techniques()
    optimizer: _Typed = _Typed()
    scheduler: _Typed = _Typed()
    bf16: IfEnabled[_Precision] = None
    fp16: IfEnabled[_Precision] = None
    batch_size: PositiveInt | None = Field(None, alias="train_batch_size")
    accumulate: PositiveInt | None = Field(None, alias="gradient_accumulation_steps")
    clip_grad: NonNegative | None = Field(None, alias="gradient_clipping")


OPTIMIZERS = {"adam": _Adam, "adamw": _Adam, "sgd": _SGD, "rmsprop": _SGD}
SCHEDULERS = {"warmuplr": _WarmupLR, "warmupdecaylr": _WarmupDecayLR, "warmupcosinelr": _WarmupCosineLR}
