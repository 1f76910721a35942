"""timm's networks (Wightman 2019): building one by name, and reading what its config.json says."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..data import CROP_FRACTION, IMAGENET_MEAN
from ..utils import CardFields, UserError, first_line, suggest
from .base import Card
from .published import published_view

TIMM = "timm:"
# timm's networks of these names are torchvision's, key for key.
SAME_IN_TORCHVISION = re.compile(r"resnet(18|34|50|101|152)|resnext(50_32x4|101_32x8|101_64x4)d|wide_resnet(50|101)_2")
NOT_OF_THE_NETWORK = re.compile(r"pretrained.*|checkpoint_path|cache_dir|num_classes|in_chans|img_size")


def _create(
    name: str, channels: int, classes: int, shape: tuple[int, int], model_args: Mapping[str, Any] | None, **loading: Any
) -> nn.Module:
    import timm

    if ":" in name or not timm.is_model(name):
        raise UserError(f"timm has no model {name!r}{suggest(name, timm.list_models())}")
    arguments = {key: value for key, value in (model_args or {}).items() if not NOT_OF_THE_NETWORK.fullmatch(key)}
    settings = timm.get_pretrained_cfg(name.partition(".")[0])
    if settings and settings.fixed_input_size:
        arguments["img_size"] = shape[0] if shape[0] == shape[1] else shape
    return timm.create_model(name, num_classes=classes, in_chans=channels, **arguments, **loading)


def build_timm(
    name: str, channels: int, classes: int, shape: tuple[int, int], *, model_args: Mapping[str, object] | None = None
) -> nn.Module:
    """Build a network with fresh weights. It reads no file and no Hub, whatever the name or the arguments say."""
    try:
        return _create(name, channels, classes, shape, model_args)
    except (AssertionError, RuntimeError, TypeError) as error:
        raise UserError(
            f"timm cannot build {name} for {shape[0]} pixels ({first_line(error)}); change --image-size"
        ) from None


def loaded_by_timm(tensors: dict[str, Tensor], outputs: int, card: Card) -> dict[str, Tensor]:
    """Return published weights as timm's own loader has them at the card's size: renamed, reshaped and resampled.

    If timm cannot load them, they are returned as they are, for the caller to say what does not fit.
    """
    name, shape = card.name.removeprefix(TIMM), card.view.shape
    source = {"state_dict": dict(tensors), "num_classes": outputs, "input_size": (card.channels, *shape)}
    loading = {"pretrained": True, "pretrained_cfg_overlay": source | {"label_offset": 0, "custom_load": False}}
    try:
        with torch.random.fork_rng(devices=[]):
            net = _create(name, card.channels, outputs, shape, card.options.get("model_args"), **loading)
    except (AssertionError, KeyError, RuntimeError, TypeError):
        return tensors
    return dict(net.state_dict())


def resample_positions(tensors: dict[str, Tensor], net: Any) -> dict[str, Tensor]:
    """Return a vision transformer's weights with their position embedding at the network's image size."""
    old, new = tensors.get("pos_embed"), getattr(net, "pos_embed", None)
    if old is None or not isinstance(new, Tensor) or old.shape == new.shape or not hasattr(net, "num_prefix_tokens"):
        return tensors
    from timm.layers import resample_abs_pos_embed

    grid = net.patch_embed.grid_size
    return tensors | {"pos_embed": resample_abs_pos_embed(old, grid, num_prefix_tokens=new.shape[1] - math.prod(grid))}


def _input_facts(settings: Mapping[str, Any]) -> CardFields:
    """The normalisation and the view of a `pretrained_cfg`."""
    facts: CardFields = {key: list(settings[key]) for key in ("mean", "std") if settings.get(key)}
    if not settings.get("input_size"):
        return facts
    height, width = settings["input_size"][-2:]
    share, mode = settings.get("crop_pct") or CROP_FRACTION, settings.get("crop_mode")
    facts |= published_view(
        height, math.floor(height / share), settings.get("interpolation", "bicubic"), mode == "squash"
    )
    if height != width or mode == "border":  # such a view rounds each side down by itself
        facts |= {"crop_fraction": share, "aspect": width / height}
    if mode == "border":
        facts["border"] = [round(255 * mean) for mean in np.broadcast_to(facts.get("mean", IMAGENET_MEAN), 3).tolist()]
    return facts


def timm_facts(config: Mapping[str, Any]) -> CardFields:
    """Read the config.json of a timm model."""
    facts = _input_facts(config.get("pretrained_cfg", config))
    name = config.get("architecture")
    if name:
        arguments = config.get("model_args", {}) | {key: config[key] for key in ("global_pool",) if config.get(key)}
        is_plain = SAME_IN_TORCHVISION.fullmatch(name) and arguments in ({}, {"global_pool": "avg"})
        facts |= {"name": name} if is_plain else {"name": TIMM + name, "options": {"model_args": arguments}}
    if "num_classes" in config:
        facts["outputs"] = config["num_classes"]
    names = config.get("label_names")
    if isinstance(names, Mapping):  # by the output's index. Some outputs may have no name
        count = max(facts.get("outputs", 0), *(int(index) + 1 for index in names), 0)
        names = [names.get(str(index), index) for index in range(count)]
    if names:
        facts["classes"] = [str(name) for name in names]
    return facts


def timm_checkpoint_facts(
    checkpoint: Mapping[str, object], arguments: Mapping[str, object], stated: Mapping[str, object]
) -> dict[str, Any]:
    """Return the view that a checkpoint has `stated`, in the words of a `pretrained_cfg`, as the fields of a card.

    One that timm's own saver wrote also names its network, whose defaults hold for the `arguments` that were not given.
    """
    name = checkpoint.get("arch")
    if isinstance(name, str) and isinstance(checkpoint.get("version"), int) and ":" not in name:
        import timm

        if timm.is_model(name):
            defaults = timm.get_pretrained_cfg(name.partition(".")[0])
            with suppress(RuntimeError):  # there is no such tag
                defaults = timm.get_pretrained_cfg(name)
            config = {
                "architecture": name.partition(".")[0],
                "pretrained_cfg": (vars(defaults) if defaults else {}) | dict(stated),
            }
            options = {"global_pool": arguments.get("gp"), "model_args": arguments.get("model_kwargs") or {}}
            return timm_facts(config | options)
    facts = _input_facts({"interpolation": "bilinear"} | dict(stated))
    if "crop_pct" not in stated:  # the default of the network or of the data holds
        facts.pop("crop_fraction", None)
    return facts


def facts_by_timm_name(name: str) -> CardFields:
    """Return the input that a name such as `resnet18.a1_in1k` implies.

    A name with no tag implies nothing if its published weights are normalised in several ways.
    """
    import timm

    if ":" in name or not timm.is_model(name):
        return {}
    tagged = [name] if "." in name else [name, *timm.list_pretrained(f"{name}.*")]
    try:
        settings = [vars(found) for found in map(timm.get_pretrained_cfg, tagged) if found]
    except RuntimeError:  # there is no such tag
        return {}
    normalisations = {(tuple(setting["mean"]), tuple(setting["std"])) for setting in settings}
    return _input_facts(settings[0]) if len(normalisations) == 1 else {}
