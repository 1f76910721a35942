"""Finding how far a lever can go, with few measurements."""

from collections.abc import Iterable, Iterator

from ..utils import log
from .proposals import Proposal
from .state import SearchState

MAX_STEP_MAC_RATIO = 0.92  # each step of a ladder has at most this share of the MACs of the one before


def drop_similar_sizes(proposals: Iterable[Proposal], macs: int) -> list[Proposal]:
    """Return those of ever smaller proposals that are clearly smaller than the one before, and first than `macs`."""
    kept = []
    for proposal in proposals:
        if proposal.macs <= MAX_STEP_MAC_RATIO * macs:
            kept.append(proposal)
            macs = proposal.macs
    return kept


def log_skipped(search: SearchState, subject: str = "it") -> None:
    """Say that the running lever, or a part of it, is not tried."""
    files = search.allowed_files()
    goal = f"beat {files[0].speedup:.2f}x" if files else "meet the budget"
    log(f"{search.lever_name}: skipped, since {subject} cannot {goal}")


def bisect_sizes(
    search: SearchState, ladder: list[Proposal], largest_first: bool = False, subject: str = "it"
) -> Iterator[Proposal]:
    """Yield steps of a ladder until the boldest within the bound is known. The ladder begins with its mildest step.

    Steps that cannot beat the best file are left out. If the mildest step that can is over the bound, so are the rest.
    So that step comes first where the lever is behind already, or where it seldom pays: `largest_first`.
    """
    search.untried |= dict.fromkeys(ladder, search.lever_name)
    remaining_steps = [proposal for proposal in ladder if search.may_beat(proposal)]
    if ladder and not remaining_steps:
        log_skipped(search, subject)
    place = 0 if largest_first or len(remaining_steps) < len(ladder) else (len(remaining_steps) - 1) // 2
    while remaining_steps:
        yield remaining_steps[place]
        remaining_steps = (
            remaining_steps[place + 1 :] if search.is_within(remaining_steps[place]) else remaining_steps[:place]
        )
        remaining_steps = [proposal for proposal in remaining_steps if search.may_beat(proposal)]
        place = (len(remaining_steps) - 1) // 2
