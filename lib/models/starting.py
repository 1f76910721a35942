"""The model that a run starts from: fresh or from weights, fitted to the data's classes and images."""

import inspect
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import torch
from torch import nn

from .. import distributed
from ..data import Data, unmatched
from ..layers import apply_masks, recalibrate, weights_of
from ..utils import Options, UserError, is_user_code, load_function, log, seed_torch
from .base import Card, Model
from .cascade import CASCADE
from .catalogue import HEAD_OPTIONS, PROVIDERS, TORCHVISION, build, load_tensors, mismatches, torchvision_name
from .classifier import Predictor
from .elastic import ResNetNAS
from .fastnet import FastNet
from .foreign import without_prefix
from .from_timm import TIMM, facts_by_timm_name, loaded_by_timm, resample_positions
from .from_transformers import TRANSFORMERS
from .heads import fit_head
from .outputs import note_outputs
from .published import torchvision_facts
from .rebuilding import builder_advice
from .remap import elastic_options, remap
from .weights import Weights, read_weights, torchvision_weights


@dataclass(frozen=True)
class ModelSpec:
    """Which classifier `starting_model` builds."""

    model: str | None = None  # None takes the name from the weights
    options: Options = field(default_factory=dict)
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    seed: int = 0
    supernet: bool = False  # whether its subnets will be trained
    calibration_images: int = 1024  # for new BatchNorm statistics, if the weights have to be cut to fit
    image_size: int | None = None  # as the user gave it, for weights that do not say theirs
    own_task: str | None = None  # as in Card
    bgr: bool | None = None  # as in Card; None leaves it to the weights


def starting_weights(
    init: str | None, pretrained: bool, model: str | None, classes: Sequence[str] | None = None
) -> Weights | None:
    """Read the weights that --init or --pretrained names, if either does. All ranks must call it."""
    if init and pretrained:
        raise UserError("--init and --pretrained both give starting weights; keep one")
    if pretrained:
        name = torchvision_name(model) if model else None
        if name is None:
            raise UserError(f"--pretrained needs a torchvision --model, such as resnet18 or {TORCHVISION}vgg16")
        weights = torchvision_weights(name)
    elif init:
        weights = _with_implied_input(read_weights(init), model)
    elif classes:
        raise UserError("leave out --classes: it names the outputs of the weights that --init gives")
    else:
        return None
    return with_given_classes(weights, classes) if classes else weights


def with_given_classes(weights: Weights, classes: Sequence[str]) -> Weights:
    """Return foreign weights with the names that the user has given to their outputs."""
    if weights.card:
        raise UserError(f"leave out --classes: {weights.source} is netcarve's own file, which names its classes")
    return replace(weights, hints=weights.hints | {"classes": list(classes), "classes_are_given": True})


def _with_implied_input(weights: Weights, model: str | None) -> Weights:
    """Return the weights with the published normalisation and view of their network, where they say none themselves."""
    name = model or weights.hints.get("name") or ""
    if weights.card or weights.is_described or weights.is_detector:
        return weights
    if name in ("", "resnet_nas"):
        implied = torchvision_facts("resnet50") if elastic_options(weights) else {}
    elif name.startswith(TIMM):
        implied = facts_by_timm_name(name.removeprefix(TIMM))
    else:
        known = torchvision_name(name)
        implied = torchvision_facts(known) if known else {}
    is_implied = bool(implied) and "image_size" not in weights.hints
    return replace(weights, hints=implied | {"view_is_implied": is_implied} | weights.hints)


def loads_own_weights(reference: str | None, model: Model) -> bool:
    """Return whether a user's function builds a trained network: one whose weights are mostly the same for any seed."""
    if not (reference and is_user_code(reference)):
        return False
    with torch.random.fork_rng(devices=[]):
        seed_torch(torch.device("cpu"), "other weights")
        again = own_network(reference, model.card).state_dict()
    ours = {name: weight for name, weight in weights_of(model.net).items() if name in again and weight.any()}
    same = sum(weight.numel() for name, weight in ours.items() if torch.equal(weight.cpu(), again[name]))
    return 2 * same > sum(weight.numel() for weight in ours.values())


def own_network(reference: str, card: Card) -> nn.Module:
    """Call the user's function with the card's options, and those of `offered` below that it names."""
    function = load_function(reference)
    offered = {"num_classes": card.output_count, "in_channels": card.channels, "image_size": card.image_size}
    signature = inspect.signature(function)
    options = {key: value for key, value in card.options.items() if key not in HEAD_OPTIONS}
    unused = [key for key in options if key not in signature.parameters]
    if unused:
        raise UserError(f"{reference} has no option --{unused[0].replace('_', '-')}; leave it out")
    arguments = {key: value for key, value in offered.items() if key in signature.parameters} | options
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise UserError(f"{reference} is {error}; it can be given {', '.join(offered)}") from None
    net = function(**arguments)
    if not isinstance(net, nn.Module):
        raise UserError(f"{reference} must return an nn.Module, not {type(net).__name__}")
    return net


def fresh_model(card: Card, reference: str | None) -> Predictor:
    """Build a card's model with fresh weights. A user's own network needs its FILE.py:FUNCTION as `reference`."""
    model = build(card, own_network(reference, card) if reference and is_user_code(reference) else None)
    model.reference = reference
    return model


def _normalisation(spec: ModelSpec, name: str, data: Data, weights: Weights | None) -> tuple[list[float], list[float]]:
    """The flags', else the weights' own, else the data set's. Its length is the model's number of channels."""
    known = weights.facts if weights else {}
    from_torchvision = torchvision_name(name) is not None
    channels = 3 if from_torchvision or name.startswith(TRANSFORMERS) else data.channels
    if weights:
        stem = next((tensor for tensor in weights.tensors.values() if tensor.ndim == 4 and tensor.numel() > 3), None)
        if weights.card or weights.is_described:
            channels = len(known["mean"])
        elif name.startswith(tuple(PROVIDERS)) and "name" in known:
            channels = known.get("options", {}).get("config", {}).get("num_channels", 3)
        elif stem is not None and stem.shape[1] in (1, 3):
            channels = stem.shape[1]
    chosen = []
    for key, typed, fallback in zip(("mean", "std"), (spec.mean, spec.std), (data.mean, data.std), strict=True):
        if typed and len(typed) not in (1, channels):
            raise UserError(f"--{key} has {len(typed)} numbers, and the model {channels} channel(s); give one each")
        values = list(typed or known.get(key) or fallback)
        chosen.append(values if len(values) == channels else [sum(values) / len(values)] * channels)
    return chosen[0], chosen[1]


def _refuse_unknown_input(spec: ModelSpec, name: str, data: Data, weights: Weights) -> None:
    """Weights give wrong answers, and no error, on another input than the one that they were made for."""
    missing = [f"--{key}" for key in ("mean", "std") if key not in weights.facts and not getattr(spec, key)]
    has_no_size = data.kind == "folder" or (not data.split and is_user_code(name))
    if has_no_size and "image_size" not in weights.facts and not spec.image_size:
        missing.append("--image-size")
    if missing:
        raise UserError(f"{weights.source} does not say what input it was trained on; give its {', '.join(missing)}")


def _load(model: Predictor, weights: Weights, supernet: bool) -> bool:
    """Returns whether the weights had to be cut."""
    if not weights.card:
        weights = replace(weights, tensors=without_prefix(weights.tensors, model.net.state_dict(), weights.source))
    if model.card.name.startswith(TIMM) and not weights.card:
        weights = replace(weights, tensors=loaded_by_timm(weights.tensors, weights.outputs or 0, model.card))
    net_tensors, tensors, cut = model.net.state_dict(), resample_positions(weights.tensors, model.net), False
    if isinstance(model.net, ResNetNAS) and not weights.edits:
        tensors, cut = remap(tensors, model.net, "none" if weights.is_supernet else "all" if supernet else "narrowed")
        if len({len(source.get("embedding.weight", ())) for source in (tensors, net_tensors)}) > 1:
            log("the embedding has another size, so it and the head are new")
            top = ("embedding.", "fc.")
            tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith(top)}
            tensors |= {key: tensor for key, tensor in net_tensors.items() if key.startswith(top)}
            model.card = replace(model.card, untrained_head=True)
    unchanged = [key for key in weights.masks if key in tensors and torch.equal(tensors[key], weights.tensors[key])]
    fitted = replace(weights, tensors=tensors, masks={key: weights.masks[key] for key in unchanged})
    fitted = fit_head(model, fitted)
    problems = mismatches(model.net, fitted.tensors)
    if problems:
        architecture = torchvision_name(model.card.name)
        advice = architecture and builder_advice(architecture, model.net, model.heads[0], tensors)
        raise UserError(f"{weights.source} does not fit {model.card.name} ({problems}); {advice or 'check --model'}")
    load_tensors(model.net, fitted.tensors)
    apply_masks(model.net, {} if supernet else fitted.masks)
    return cut


def _check_architecture(name: str, weights: Weights) -> None:
    """Equal keys prove nothing: timm's resnetaa50 has those of a ResNet-50, and computes another function."""
    published = weights.hints.get("name")
    if not published or is_user_code(name) or name.rpartition(":")[2] == published.rpartition(":")[2]:
        return
    if name != "resnet_nas" or ":" in published:
        raise UserError(f"{weights.source} is a {published}, which cannot be loaded as a {name}; leave out --model")


def _new_card(name: str, spec: ModelSpec, options: Options, data: Data, weights: Weights | None) -> Card:
    known = weights.facts if weights else {}
    if weights:
        _refuse_unknown_input(spec, name, data, weights)
    mean, std = _normalisation(spec, name, data, weights)
    inherited = {"edits": known.get("edits", {}), "untrained_head": known.get("untrained_head", False)}
    inherited["bgr"] = known.get("bgr", False) if spec.bgr is None else spec.bgr
    if weights and weights.outputs == 1 and len(data.classes) == 2 and not spec.own_task:
        inherited["one_output"] = not unmatched(data.classes, known.get("classes", data.classes))
    split = data.split or known.get("split", {})  # data that is only scored has none
    return Card(
        Path(name).name if is_user_code(name) else name,
        data.classes,
        mean=mean,
        std=std,
        options=options,
        split=split,
        own_task=spec.own_task,
        **asdict(data.view),
        **inherited,
    )


def refuse_detector(weights: Weights | None) -> None:
    """Raise a UserError if these are a face detector's weights, where a classifier's are needed."""
    if weights and weights.card and not weights.card["classes"]:
        raise UserError(f"{weights.source} was written by lib.api for a network of any task; open it by api.load")
    if weights and weights.card and weights.card["name"] == CASCADE:
        advice = "give its exported file to --evaluate or --predict, or open it by load_model"
        raise UserError(f"{weights.source} is a cascade of two networks, which cannot be trained or cut; {advice}")
    if weights and weights.is_detector:
        advice = "use train_retinaface.py, or prune it with gradual, oneshot or channels"
        raise UserError(f"{weights.source} is a face detector; {advice}")


def starting_model(spec: ModelSpec, data: Data, weights: Weights | None = None) -> Predictor:
    """Build a classifier for the data, fresh or from weights, on the CPU. All ranks must call it, and get the same."""
    refuse_detector(weights)
    stored = weights.card if weights and weights.card else {}
    name = spec.model or stored.get("name") or (weights.hints.get("name") if weights else None)
    if name is None or (spec.model is None and not stored and is_user_code(name)):
        raise UserError("the weights do not say which network they belong to; give --model")
    if weights:
        _check_architecture(name, weights)
    known = weights.facts if weights else {}
    options = known.get("options", {}) if name == known.get("name") or (stored and is_user_code(name)) else {}
    edits = weights.edits if weights else {}
    if edits and (spec.supernet or "arch" in spec.options):
        raise UserError("a network with removed channels or quantisers cannot be remapped; start from its original")
    options = (elastic_options(weights) if weights and name == "resnet_nas" else options) | spec.options
    if name == "resnet_nas" and "arch" not in options:
        raise UserError("resnet_nas needs an architecture; give --arch FILE, or --init a ResNet-50")
    if "cosine_scale" in spec.options and options.get("head") != "cosine":
        log("a linear head does not use --cosine-scale; --head cosine does")
    card = _new_card(name, spec, options, data, weights)
    seed_torch(torch.device("cpu"), spec.seed, "weights")
    model = fresh_model(card, spec.model)
    if is_user_code(name):
        note_outputs(model)
    if weights:
        if _load(model, weights, spec.supernet) and spec.calibration_images:
            log(f"{weights.source} is cut to fit the architecture, and gets new BatchNorm statistics")
            recalibrate(model.to(data.train.device), data.calibration(spec.calibration_images))
            model.cpu().train()
    elif isinstance(model.net, FastNet):
        images = torch.cat(data.calibration(max(16, min(2048, 2**21 // data.size**2)))).cpu()
        model.net.whiten(model.normalise(images))
        model.net.stem.weight.data = distributed.gather(model.net.stem.weight.data)[0]  # eigenvectors' signs may differ
    return model


def reinitialise(model: Model, seed: int, reference: str | None = None) -> None:
    """Draw the trainable weights and the statistics afresh. A user's own network needs its `file.py:function`."""
    seed_torch(torch.device("cpu"), seed, "new weights")
    fresh = fresh_model(model.card, reference)
    frozen = {name for name, parameter in model.net.named_parameters() if not parameter.requires_grad}
    drawn = {name: tensor for name, tensor in fresh.net.state_dict().items() if not name.endswith("running_range")}
    load_tensors(model.net, {name: tensor for name, tensor in drawn.items() if name not in frozen})
