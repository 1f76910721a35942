"""predict.py, which runs the exports beside it with no netcarve."""

from collections.abc import Sequence
from pathlib import Path

from ..data import PICTURE_EXTENSIONS
from ..models import MULTILABEL, NMS_IOU, Model
from ..utils import log, template, write_text
from .runtimes import FILES, RUNTIMES

MARK = "# netcarve writes this file again with each export, unless you delete this line."


def write_predict_script(folder: Path, model: Model, kinds: Sequence[str], has_nms: bool) -> None:
    """Write the script for these `kinds` of file. It runs the last by default, and a pt2 only if that is all."""
    path = folder / "predict.py"
    if path.exists() and MARK.encode() not in path.read_bytes():
        log(f"{path} is your own, so it stays as it is")
        return
    default = max(reversed(kinds), key=lambda kind: kind != "pt2")
    task = model.task if model.task in ("classifier", MULTILABEL, "detector", "module") else "own"
    facts = {"task": task, "file": FILES[default], "libraries": {RUNTIMES[kind].library for kind in kinds}}
    script = template(Path(__file__).with_name("predict.py.jinja"))
    write_text(path, script.render(mark=MARK, has_nms=has_nms, nms_iou=NMS_IOU, endings=PICTURE_EXTENSIONS, **facts))
