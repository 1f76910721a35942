"""The calls that write and read files."""

from collections.abc import Collection, Iterable
from pathlib import Path

from torch import nn

from ..checkpoint import save_model
from ..export import FILES, ExportSpec, any_int8, export_model
from ..layers import carried_edits
from ..models import Card, Model, restore
from ..utils import log, model_file, read_checkpoint
from .folders import EXPORTS_RECORD_FILE, files_of_other_models, record_exports, refuse_unless_overwrite, replacing
from .inputs import model_and_examples
from .networks import Net, attach_edits_and_masks, isolated_torch_state, plain_copy
from .shrinking import names_as_list, require_known

SHAPE_EXAMPLES = 64  # that show which sizes a file in floats must take


@isolated_torch_state()
def export(
    net: nn.Module,
    batches: Iterable[object],
    folder: str | Path,
    formats: Collection[str] = ("onnx",),
    *,
    max_examples: int = 640,
    max_drop: float = 1.0,
    overwrite: bool = False,
    check_inputs: bool = True,
) -> dict[str, Path]:
    """Write the network in formats of `lib.export.FILES`, and return the files. Each is run and checked first.

    int8 keeps layers in floats until its squared error on held-out examples is at most `max_drop` percent of the
    outputs' variance. A folder that holds another model's files is refused. With `overwrite`, they are deleted.
    """
    formats = names_as_list(formats) or []
    require_known(formats, FILES, "there is no format")
    is_calibrated = any_int8(formats)  # otherwise only the examples' shapes count
    count = max_examples if is_calibrated else min(max_examples, SHAPE_EXAMPLES)
    model, examples = model_and_examples(net, batches, count, check_inputs and is_calibrated)
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    others = files_of_other_models(folder, model)
    refuse_unless_overwrite(folder, others, overwrite)
    record = [folder / EXPORTS_RECORD_FILE] if others and (folder / EXPORTS_RECORD_FILE).exists() else []
    with replacing(folder, [*others, *record]):
        try:
            exports = export_model(model, formats, folder, examples, examples, ExportSpec(max_drop=max_drop))
        finally:  # the formats before one that has failed are written
            record_exports(folder, model)
    return {file.kind: file.path for file in exports}


def save(net: nn.Module, path: str | Path) -> None:
    """Write the network's weights, masks and changes of structure. The file holds no code."""
    net = plain_copy(net)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    save_model(Model(net, Card(type(net).__name__, [], 0, [0.0], [1.0], edits=carried_edits(net))), path)


@isolated_torch_state()
def load(path: str | Path, net: Net) -> Net:
    """Return the network of a model file, in eval mode. `net` is a fresh instance of it, as it was before pruning."""
    model = restore(read_checkpoint(model_file(path), "model"), plain_copy(net))
    if model.card.classes:
        log(f"this network takes images normalised by {model.card.mean} and {model.card.std}; load_model adds that")
    attach_edits_and_masks(model.net, model.card.edits)
    return model.net
