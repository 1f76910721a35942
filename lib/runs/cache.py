"""Keeping rankings and a pruned model in the run folder, so that a resume or another budget need not redo them."""

import copy
import hashlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import Tensor

from .. import __version__, distributed
from ..checkpoint import fingerprint, save_model
from ..models import Model, restore, to_device
from ..utils import UserError, log, map_tensors, read_checkpoint, tensors_in, write_checkpoint
from .run import Result, Run


def cached_model(
    run: Run, prune: Callable[[], tuple[Model, Result]], original: Model, sync_bn: bool = False, name: str = "pruned.pt"
) -> tuple[Model, Result]:
    """Return the model and the metrics that `prune()` makes from `original`, by way of a file of the run."""
    path, device = run.folder / name, original.mean.device
    if not distributed.on_main(lambda: run.resume and path.exists()):
        model, metrics = prune()
        distributed.on_main(lambda: save_model(model, path, figures=metrics))
    content = read_checkpoint(path, "model")  # also on the first pass: all ranks then hold rank 0's network
    model = restore(content, copy.deepcopy(original.net).cpu())
    return to_device(model, device, sync_bn and device.type == "cuda"), content["notes"].get("figures", {})


def cached_rankings(
    run: Run, model: Model, inputs: Any, rank: Callable[[], list[dict[str, Any]]]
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
