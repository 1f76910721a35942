"""Removing channels, heads and blocks: the checked surgery, and the repair of what is left."""

import copy
from collections.abc import Sequence

from torch import Tensor

from ...layers import kind_of, recalibrate, weights_of
from ...models import Model
from ...utils import UserError
from .refit import refit
from .repairs import better_of, hold_out_examples
from .surgery import ChannelGroup, Kept, SurgeryCheck, pack_channels, surviving_entries


def pack_and_verify(model: Model, groups: Sequence[ChannelGroup], kept: Kept) -> Model:
    """Return a copy without the removed channels, once a trial shows that it equals the masked network."""
    if not SurgeryCheck(model)(groups, kept):
        raise UserError("these widths would change the network's outputs; try --width-multiple 8, or --exclude layers")
    return pack_channels(model, groups, kept)


def surviving_outputs(model: Model, groups: Sequence[ChannelGroup], kept: Kept) -> dict[str, Tensor]:
    """Return which of its outputs stay, for each tensor that loses any."""
    return {
        name: stays
        for (name, axis), stays in surviving_entries(model.net, groups, kept).items()
        if axis == kind_of(model.net.get_submodule(name.rpartition(".")[0])).outputs.get("weight", 0)
    }


def remove_channels(
    model: Model,
    groups: Sequence[ChannelGroup],
    kept: Kept,
    batches: Sequence[Tensor],
    repair: str = "refit",
    held_out: Sequence[Tensor] = (),
    memory: int | None = None,
) -> Model:
    """Return a narrower copy. `repair` is `refit`, `batchnorm` for new statistics alone, or `none`.

    A repair is kept only if it helps on the `held_out` examples, or with none on some of the `batches`. A refit's
    pass takes about so many bytes of `memory`.
    """
    packed = pack_and_verify(model, groups, kept).eval()
    if repair == "none":
        return packed
    if not held_out:
        batches, held_out = hold_out_examples(batches)
    repaired = copy.deepcopy(packed)
    if repair == "refit":
        readers = [name for name, _ in surviving_entries(model.net, groups, kept, "inputs")]
        # Where many parts are cut, the layers between them gain from a refit too.
        others = [name for name, weight in weights_of(packed.net).items() if weight.requires_grad and len(kept) > 1]
        refit(repaired, model, batches, [*readers, *others], surviving_outputs(model, groups, kept), None, memory)
    else:
        recalibrate(repaired, batches)
    repaired.round_weights()
    return better_of(repaired, packed, model, held_out, f"--repair {repair}")
