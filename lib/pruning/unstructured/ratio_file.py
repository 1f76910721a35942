"""Reading a ratio file: the fraction to remove from each layer."""

import re
from pathlib import Path
from typing import Any

from torch import nn

from ...layers import BatchNorm
from ...utils import UserError, format_list, read_document, suggest
from ...utils.validation import Fraction, validate

KINDS = {"conv": nn.Conv2d, "fc": nn.Linear, "bn": BatchNorm}


def _parameter(key: str, net: nn.Module, source: str) -> str:
    """A parameter's or a module's own name comes first. Otherwise `conv2` is the second convolution."""
    parameters = dict(net.named_parameters())
    bare = key.strip().removeprefix("module.")
    for name in (key, bare, f"{bare}.weight"):
        if name in parameters:
            return name
    ordinal = re.fullmatch(r"(conv|fc|bn)([1-9]\d{0,5})(\.weight)?", bare.lower())
    if ordinal:
        layers = [name for name, module in net.named_modules() if isinstance(module, KINDS[ordinal[1]])]
        if int(ordinal[2]) > len(layers):
            raise UserError(f"{source}: the model has only {len(layers)} layer(s) of that kind")
        return f"{layers[int(ordinal[2]) - 1]}.weight"
    raise UserError(f"{source}: the model has no such layer{suggest(key, parameters)}")


def _table(document: object, model: str, path: str | Path) -> dict[str, Any]:
    if isinstance(document, dict) and "prune_ratios" not in document:
        nested = {key.lower(): v for key, v in document.items() if isinstance(v, dict) and "prune_ratios" in v}
        if len(nested) > 1 and model not in nested:
            raise UserError(f"{path} has ratios for {format_list(nested)}, and none for {model}; add them")
        document = nested.get(model) or next(iter(nested.values()), document)
    table = document.get("prune_ratios", document) if isinstance(document, dict) else None
    if not isinstance(table, dict) or not table:
        raise UserError(f"{path} holds no ratios; write one `layer: fraction removed` on each line")
    return table


def read_ratios(path: str | Path, net: nn.Module, model: str) -> dict[str, float]:
    """Return each listed parameter's sparsity, by its name. The file may nest them under `MODEL: prune_ratios:`."""
    ratios: dict[str, float] = {}
    for key, ratio in validate(dict[str, Fraction], _table(read_document(path), model, path), path).items():
        name = _parameter(key, net, f"{path}: {key}")
        if name in ratios:
            raise UserError(f"{path}: {key}: {name} is given twice")
        ratios[name] = ratio
    return ratios
