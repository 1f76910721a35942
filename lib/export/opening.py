"""Opening one of netcarve's own exports, so that it can be scored and can predict."""

import json
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from ..data import View
from ..models import Card, Model
from ..utils import UserError, first_line, read_checkpoint, read_json
from .ncnn_files import NcnnModel
from .runtimes import OnnxModel, OpenVinoModel, openvino_core

NO_CARD = Card("", [], 0, [0.0], [1.0])


def _opened(path: Path) -> tuple[Model, dict[str, str]]:
    if path.suffix.lower() == ".onnx":
        model = OnnxModel(path, NO_CARD)
        return model, model.session.get_modelmeta().custom_metadata_map
    if path.suffix.lower() == ".param":
        notes = {key: json.dumps(value) for key, value in read_json(path.with_suffix(".json"), 16).items()}
        return NcnnModel(path, NO_CARD), notes
    graph = openvino_core().read_model(path)
    return OpenVinoModel(path, NO_CARD), graph.get_rt_info(["netcarve"]).value if graph.has_rt_info("netcarve") else {}


def _split_beside(path: Path, classes: list[str]) -> dict[str, Any] | None:
    """Where an export does not list the pictures that it has learnt from, the model file of its run does."""
    with suppress(UserError):
        card = read_checkpoint(path.with_name("model.pt"), "model")["card"]
        return card["split"] if card["classes"] == classes else None
    return None


def open_export(source: str, task: str, is_scored: bool = True) -> Model:
    """Return a file in its runtime, with the card that its metadata give. It must be a `classifier` or a `detector`."""
    path = Path(source)
    if path.suffix.lower() == ".pt2":
        raise UserError(f"{source} can hold code, so netcarve does not open it; give the ONNX file or model.pt")
    try:
        model, notes = _opened(path)
        facts = {key: json.loads(value) for key, value in notes.items()} if "netcarve" in notes else {}
    except UserError:
        raise
    except Exception as error:  # each runtime has errors of its own
        raise UserError(f"cannot open {source} ({first_line(error)[:200]}); check the file") from error
    if "classes" not in facts:
        raise UserError(
            f"{source} does not say its classes and its view, as netcarve's own exports do; "
            "give the checkpoint that it was exported from, with its --model"
        )
    if (facts["task"] == "detector") != (task == "detector") or "min_score" in facts:
        raise UserError(f"{source} is no {task} that netcarve can score; give one, exported without --nms")
    view = {part.name: facts[part.name] for part in fields(View) if part.name in facts}
    card = Card(facts["model"], facts["classes"], mean=[0.0] * facts["channels"], std=[1.0] * facts["channels"], **view)
    own_task = None if facts["task"] in ("classifier", "detector") else facts["task"]
    split = facts["split"] if "split" in facts else _split_beside(path, card.classes)
    if split is None and is_scored:
        raise UserError(f"{source} does not list the pictures that it has learnt from; put its model.pt beside it")
    model.card = replace(card, own_task=own_task, split=split or {})
    return model
