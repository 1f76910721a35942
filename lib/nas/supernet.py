"""A supernet's model file: an ordinary one of its largest subnet, whose notes have the space and the data's split."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import pruning
from ..checkpoint import fingerprint, save_model
from ..data import DataSpec
from ..models import Card, Classifier, own_network, restore, to_device
from ..utils import UserError, finished_model_file, is_user_code, read_checkpoint
from .choices import ChoiceSpace
from .parts import PartSpace
from .space import space_from_json

SPLIT_FIELDS = ("dataset", "data_dir", "limit_train", "limit_eval", "val_fraction", "test_fraction", "split_seed")


def save_supernet(supernet: Classifier, path: Path, space: Any, data: DataSpec) -> None:
    """Write the model file of a supernet of any of netcarve's spaces."""
    split = {key: getattr(data, key) for key in (*SPLIT_FIELDS, "split_rule")} | asdict(supernet.card.view)
    if isinstance(space, PartSpace):
        parts = {"groups": [*map(vars, space.groups)], "rankings": [*map(vars, space.rankings)]}
        settings = {
            "multiple": space.multiple,
            "calibration_images": space.calibration_images,
            "updates": space.updates,
        }
        save_model(supernet, path, parts=parts | settings, split=split | {"accept_unlabelled": True})
    elif isinstance(space, ChoiceSpace):
        space.select(supernet, space.largest())
        save_model(supernet, path, choices=space.to_json(), split=split)
    else:
        save_model(supernet, path, space=space.to_json(), split=split)


def load_supernet(
    path: str | Path, model: str | None = None, device: torch.device | None = None
) -> tuple[Classifier, Any, dict[str, Any]]:
    """Return the supernet, its space, and the DataSpec fields that give its splits again.

    A user's own network needs its FILE.py:FUNCTION as `model`.
    """
    content = read_checkpoint(finished_model_file(path), "model")
    if not (notes := content["notes"]).keys() & {"space", "choices", "parts"}:
        raise UserError(f"{path} is not a supernet; make one of it by train_supernet.py --space model --init")
    card = Card(**content["card"])
    if model and not (is_user_code(model) and is_user_code(card.name)) and model != card.name:
        raise UserError(f"{path} is a {card.name}; leave out --model")
    supernet = restore(content, own_network(model, card) if model and is_user_code(model) else None)
    supernet = to_device(supernet, device) if device else supernet
    if parts := notes.get("parts"):
        groups = [pruning.ChannelGroup(**fields) for fields in parts.pop("groups")]
        rankings = [pruning.Ranking(**fields) for fields in parts.pop("rankings")]
        return supernet, PartSpace(supernet, groups, rankings, **parts), notes["split"]
    return supernet, ChoiceSpace(supernet) if "choices" in notes else space_from_json(notes["space"]), notes["split"]


def digest(supernet: Classifier, space: Any) -> str:
    """Return a digest of all the weights that a supernet's subnets get."""
    updates = space.updates.values() if isinstance(space, PartSpace) else ()
    return "".join(map(fingerprint, [supernet, *(nn.ParameterList(update.values()) for update in updates)]))
