"""Keeping rankings and a pruned model in the run folder, so that a resume or another budget need not redo them."""

import copy
import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor, nn

from .. import __version__, distributed
from ..checkpoint import fingerprint, save_model
from ..models import Model, Predictor, restore, to_device
from ..utils import UserError, log, map_tensors, read_checkpoint, tensors_in, write_checkpoint
from .run import Result, Run

M = TypeVar("M", bound=Model)


def reloaded_model(path: Path, original: M) -> tuple[M, dict[str, Any]]:
    """Return the model of a file that was made from `original`, on its device, and the file's notes."""
    content = read_checkpoint(path, "model")
    sync_bn = any(isinstance(module, nn.SyncBatchNorm) for module in original.modules())
    model = restore(content, copy.deepcopy(original.net).cpu())
    if isinstance(original, Predictor):
        model.reference = original.reference
    return to_device(model, original.mean.device, sync_bn), content["notes"]


def cached_model(run: Run, prune: Callable[[], tuple[Model, Result]], original: M) -> tuple[M, Result]:
    """Return the model and the metrics that `prune()` makes from `original`, by way of the run's pruned.pt."""
    path = run.folder / "pruned.pt"
    if not distributed.on_main(lambda: run.resume and path.exists()):
        model, metrics = prune()
        distributed.on_main(lambda: save_model(model, path, figures=metrics))
    model, notes = reloaded_model(path, original)  # also on the first pass: all ranks then hold rank 0's network
    return model, notes.get("figures", {})


def cached_rankings(
    run: Run, model: Model, inputs: object, rank: Callable[[], list[dict[str, Any]]]
) -> list[dict[str, Any]]:
    """Return what `rank()` gives for this model and these inputs, from this run or one beside it if either has it."""
    facts = __version__, fingerprint(model), model.card.mean, model.card.std, map_tensors(Tensor.size, inputs)
    digest = hashlib.sha256(repr(facts).encode())
    for tensor in tensors_in(inputs):
        digest.update(tensor.cpu().contiguous().numpy().tobytes())
    name = f"rankings-{digest.hexdigest()[:16]}.pt"

    def stored() -> Any:
        for path in (*run.folder.glob(name), *run.folder.absolute().parent.glob(f"*/{name}")):
            with suppress(UserError):  # a damaged one is only made again
                content = read_checkpoint(path, "rankings")["rankings"]
                log(f"the rankings are those of {path.parent}")
                return content
        return None

    rankings = distributed.on_main(stored) or rank()
    distributed.on_main(lambda: write_checkpoint(run.folder / name, "rankings", {"rankings": rankings}))
    return rankings
