"""What a user may ask of the search for the fastest file."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..nas import Evolve, GeneticSpec
from ..utils import UserError, flag, values


@dataclass(frozen=True)
class FastestSpec:
    """The bound, and what the search may do within it."""

    max_drop: float = flag(
        values.non_negative, 1.0, "the most points of top-1, mAP or AP that the file may lose", common=True
    )
    confidence: float = flag(values.fraction, 0.9, "the share of searches in which that bound holds", common=True)
    backbones: Sequence[str] | None = flag(
        values.source,
        None,
        "pretrained networks that may replace yours; `small` is three MobileNets, and `none` keeps your network "
        "(default: small, where that is possible)",
        nargs="+",
        common=True,
    )
    cascade: bool = flag(
        bool, False, "let a second network answer the pictures that a fast one is unsure of", common=True
    )
    max_minutes: float | None = flag(values.positive, None, "return the best file after about so long", common=True)

    def __post_init__(self) -> None:
        if not 0.5 <= self.confidence < 1:
            raise UserError(f"the confidence must be from 0.5 to below 1, such as 0.9, and not {self.confidence:g}")


@dataclass(frozen=True)
class GeneticSettings:
    """How the genetic lever searches."""

    evolve: Evolve
    spec: GeneticSpec
    latency_samples: int = 8  # networks that are timed for the formula of latency
    fitness_images: int | None = None
