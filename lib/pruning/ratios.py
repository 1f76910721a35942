"""Reading a ratio file: the fraction to remove from each layer."""

import re
from argparse import ArgumentTypeError
from pathlib import Path
from typing import Any

from torch import nn

from ..cli import values
from ..errors import UserError, some, suggest
from ..files import read_document
from ..models.edits import Norm

__all__ = ["read_ratios"]

KINDS = {"conv": nn.Conv2d, "fc": nn.Linear, "bn": Norm}


def _parameter(key: str, net: nn.Module) -> str:
    """A parameter's or a module's own name comes first. Otherwise `conv2` is the second convolution."""
    parameters = dict(net.named_parameters())
    bare = key.strip().removeprefix("module.")
    for name in (key, bare, f"{bare}.weight"):
        if name in parameters:
            return name
    if ordinal := re.fullmatch(r"(conv|fc|bn)([1-9]\d{0,5})(\.weight)?", bare.lower()):
        layers = [name for name, module in net.named_modules() if isinstance(module, KINDS[ordinal[1]])]
        if int(ordinal[2]) > len(layers):
            raise ValueError(f"the model has only {len(layers)} layer(s) of that kind")
        return f"{layers[int(ordinal[2]) - 1]}.weight"
    raise ValueError(f"the model has no such layer{suggest(key, parameters)}")


def _table(document: Any, model: str, path: str | Path) -> dict[str, Any]:
    if isinstance(document, dict) and "prune_ratios" not in document:
        nested = {key.lower(): v for key, v in document.items() if isinstance(v, dict) and "prune_ratios" in v}
        if len(nested) > 1 and model not in nested:
            raise UserError(f"{path} has ratios for {some(nested)}, and none for {model}; add them")
        document = nested.get(model) or next(iter(nested.values()), document)
    table = document.get("prune_ratios", document) if isinstance(document, dict) else None
    if not isinstance(table, dict) or not table:
        raise UserError(f"{path} holds no ratios; write one `layer: fraction removed` on each line")
    return table


def read_ratios(path: str | Path, net: nn.Module, model: str) -> dict[str, float]:
    """By parameter name. The file may nest them under `MODEL: prune_ratios:`."""
    ratios: dict[str, float] = {}
    for key, value in _table(read_document(path), model, path).items():
        try:
            name = _parameter(key, net)
            if name in ratios:
                raise ValueError(f"{name} is given twice")
            if isinstance(value, dict | list) or value is None:
                raise ValueError("expected one number, the fraction removed")
            ratios[name] = values.fraction(str(value))
        except (ValueError, ArgumentTypeError) as error:
            raise UserError(f"{path}: {key}: {error}") from None
    return ratios
