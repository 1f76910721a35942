"""Why a smaller model, or an int8 file, is no faster than what it came from."""

import cpuinfo

from ..export import RUNTIMES, channel_block
from ..layers import kind_of, shape_of
from ..models import Model, count

NO_FASTER = 1.05  # a speed-up below this


def _ragged_layers(model: Model) -> int:
    layers = (layer for layer in model.net.modules() if kind_of(layer).inputs)
    return sum(shape_of(layer)[0] % channel_block() > 0 for layer in layers)


def why_smaller_is_no_faster(start: Model, model: Model, runtime: str) -> str:
    """Return the likely reason, and what to try."""
    macs = count(model, model.example())["macs"] / max(1, count(start, start.example())["macs"])
    if macs * NO_FASTER > 1:
        return f"it has {macs:.0%} of the MACs, and dense kernels do not skip zeros; `prune.py channels` removes MACs"
    budget = f"--max-latency-ms with --latency-runtime {runtime}"
    ragged = _ragged_layers(model) - _ragged_layers(start)
    if ragged > 0:
        blocks = f"kernels work in blocks of {channel_block()} channels"
        return f"{blocks}, which {ragged} more of its layers do not fill; try --width-multiple, or {budget}"
    return f"it has {macs:.0%} of the MACs, but the time goes to calling layers and moving activations; try {budget}"


def _lacks_int8_instructions() -> bool:
    """Only x86 is judged: it has them as AVX-512 VNNI, as AVX-VNNI, or as AMX."""
    flags = cpuinfo.get_cpu_info().get("flags", ())
    return "sse2" in flags and not any("vnni" in flag or "amx_int8" in flag for flag in flags)


def why_int8_is_no_faster(runtime: str, float_layers: int) -> str:
    """Return the likely reasons, and what to try."""
    reasons = ["in small or depthwise layers, rounding costs as much as integer products save"]
    reasons += [f"{float_layers} layer(s) are in floats, with a conversion on each side"] * bool(float_layers)
    reasons += ["this x86 processor has no VNNI instructions"] * _lacks_int8_instructions()
    other = "int8" if RUNTIMES[runtime].library == "openvino" else "openvino-int8"
    return f"{'; '.join(reasons)}; try --export {other}, or a larger --batch-size"
