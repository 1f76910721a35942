"""From a network to a smaller one: find its parts, rank them, choose a plan within a budget, cut, and refit.

`prune.py channels`, `lib.api` and the search of a trained network all go through `Parts`.
"""

import copy
import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from ... import distributed
from ...export import channel_block
from ...genes import Genes, GeneSpace
from ...models import Cost, Model
from ...profiling import Budget
from ...runs import Run, cached_rankings
from ...utils import UserError, batch_length, flag, operation, same_as_flag, values
from ..unstructured.selection import Exclusion
from .channels import remove_channels
from .costs import CostFormula
from .groups import PARTS, find_parts
from .importance import Importance, bn
from .ranking import ImportanceInputs, Ranking
from .repairs import Examples
from .surgeon import error
from .surgery import ChannelGroup, pack_channels
from .widths import Limits, WidthChooser

# A smaller network as plain data: for each part its width, its heads, or whether the block stays. `Plans` adds more.
Plan = Genes
P = TypeVar("P", bound="Parts")
LATENCY_TERMS = ("macs", "layers", "activations")  # of the cost formula, of which latency is nearly a sum
RANKING_PASSES = 10  # over its examples take about as long as a ranking
LATENCY_MARGIN = 0.96  # the share of a latency budget that a plan spends, so that a later timing is within it too


@dataclass(frozen=True)
class PartSpec(Exclusion):
    """Which parts may go, and which widths may stay."""

    remove: Sequence[str] | None = flag(
        PARTS, None, "the kinds of part to remove (default: all three)", nargs="+", common=True
    )
    width_multiple: int | None = flag(
        values.positive_int, None, "widths are multiples of N (default: 8; less in layers under 128 wide)", common=True
    )
    min_density: float = same_as_flag(0.0)
    max_latency_ms: str | None = same_as_flag(None)
    latency_runtime: str | None = same_as_flag(None)
    kernel_block: int = 1  # the channels that the runtime takes at once, if the usual widths are to suit it


class Parts(GeneSpace):
    """A network's removable parts. Their `rankings` say which channels a narrower part keeps."""

    def __init__(
        self,
        model: Model,
        groups: Sequence[ChannelGroup],
        multiple: int | None = None,
        min_density: float = 0.0,
        rankings: Sequence[Ranking] = (),
        kernel_block: int = 1,
    ) -> None:
        self.model, self.groups, self.multiple, self.rankings = model, groups, multiple, rankings
        self.left_whole: dict[str, str] = {}  # by layer: why its channels all stay
        self._costs: dict[Plan, Cost] = {}
        self.chooser = chooser = WidthChooser(groups, CostFormula(model, groups), multiple, min_density, kernel_block)
        self._blocks = chooser.costs.blocks.tolist()  # the place of the block that each part lies in
        widths = zip(groups, chooser.narrowest.tolist(), chooser.step.tolist(), strict=True)
        GeneSpace.__init__(
            self, {group.name: [*range(least, group.size, step), group.size] for group, least, step in widths}
        )

    @staticmethod
    def find(model: Model, spec: PartSpec, importance: Importance = error) -> "Parts":
        """Return the parts that are safe to remove, and that the importance can rank. All ranks must call it."""
        kinds = spec.remove or PARTS
        if importance is not error:
            if "blocks" in (spec.remove or ()):
                raise UserError("only --importance error ranks blocks; change --remove")
            kinds = [kind for kind in kinds if kind != "blocks"]
        groups, left_whole = find_parts(model, spec.exclude, kinds)
        if importance is bn:  # it refuses a group that has no BatchNorm
            bn(ImportanceInputs(model, groups, [], None))
        works_in_blocks = spec.max_latency_ms and spec.latency_runtime not in ("pytorch", "pt2")
        multiple = spec.width_multiple or (channel_block() if works_in_blocks else None)
        parts = Parts(model, groups, multiple, spec.min_density, kernel_block=spec.kernel_block)
        parts.left_whole = left_whole
        return parts

    def ranked(self: P, model: Model, examples: Examples, importance: Importance = error, run: Run | None = None) -> P:
        """Return the parts of this model, which may have been trained since, with rank 0's rankings.

        Those by `error` are slow, so a `run` keeps them, and takes them from a run beside it if that has them.
        """

        def rank() -> list[dict[str, Any]]:
            inputs = ImportanceInputs(model.eval(), self.groups, examples.calibration, examples.labelled)
            with operation("ranking", RANKING_PASSES * sum(map(batch_length, examples.calibration))):
                rankings = importance(inputs)
            return distributed.on_main(lambda: [*map(vars, rankings)])

        found = (
            cached_rankings(run, model, (self.names, examples.calibration), rank)
            if run and importance is error
            else rank()
        )
        parts = copy.copy(self)
        parts.model, parts.rankings = model, [Ranking(**fields) for fields in found]
        return parts

    @property
    def kinds(self) -> list[str]:
        """Those of PARTS that can vary."""
        free = {group.kind for group, widths in zip(self.groups, self.choices, strict=True) if len(widths) > 1}
        return [kind for kind in PARTS if kind in free]

    def only(self, kinds: Collection[str]) -> "Parts":
        """Return the same parts, of which only these kinds can vary."""
        parts, is_free = self.costing(self.chooser.costs), [group.kind in kinds for group in self.groups]
        parts.chooser.narrowest = self.chooser.narrowest.where(
            torch.tensor(is_free, dtype=torch.bool), self.chooser.full
        )
        parts.choices = [widths if free else widths[-1:] for widths, free in zip(self.choices, is_free, strict=True)]
        return parts

    def costing(self, costs: CostFormula) -> "Parts":
        """Return the same parts under another formula of their cost."""
        parts = copy.copy(self)
        parts.chooser, parts._costs = copy.copy(self.chooser), {}
        parts.chooser.costs = costs
        return parts

    def chooser_for(self, budget: Budget) -> tuple[WidthChooser, Limits]:
        """Return the chooser of widths under a budget, and its limits."""
        chooser, limits = copy.copy(self.chooser), dict[str, float](budget.sizes)
        if budget.latency:
            constant, *weights = budget.latency.weights.tolist()
            chooser.time = dict(zip(LATENCY_TERMS, weights, strict=True))
            limits["time"] = max(1e-9, (budget.latency.allowed_ms - constant) * (1 - 1e-9))
        return chooser, limits

    def greedy(self, budget: Budget, start: Plan | None = None) -> Plan:
        """Return the plan that the cheapest removals lead to. A `start` is only narrowed, until it fits."""
        chooser, limits = self.chooser_for(budget)
        if not (self.kinds and limits):
            return self.largest() if start is None else start
        if start is not None:
            return self.canonical(chooser.path(self.rankings, limits, torch.tensor(start))[-1].tolist())
        return self.canonical(chooser.within(self.rankings, limits).tolist())

    def widened(self, budget: Budget, plan: Plan) -> Plan:
        """Return the plan with the most valuable steps taken back that the budget has room for."""
        chooser, limits = self.chooser_for(budget)
        if not (self.kinds and limits):
            return plan
        return self.canonical(chooser.within(self.rankings, limits, torch.tensor(plan)).tolist())

    def choose(self, budget: Budget) -> Plan:
        """Return the `greedy` plan. Under a latency limit, it is one that has been timed within that."""
        if budget.latency is None:
            return self.greedy(budget)
        if budget.latency.start_ms <= budget.latency.max_ms and not budget.sizes:
            return self.largest()
        budget.latency.aim(lambda: self.greedy(budget), LATENCY_MARGIN)
        return budget.latency.aimed or self.smallest()

    def kept(self, plan: Plan) -> dict[str, Tensor]:
        """Return, by the name of each part, the mask of the channels that stay. Until they are ranked, any do."""
        rankings = self.rankings or [Ranking.of(torch.arange(group.size)) for group in self.groups]
        return self.chooser.kept(rankings, torch.tensor(plan))

    def build(self, plan: Plan) -> Model:
        """Return a plan's network quickly, with no check and no repair."""
        return pack_channels(self.model, self.groups, self.kept(plan)).eval()

    def apply(self, plan: Plan, examples: Examples, repair: str = "refit") -> Model:
        """Return a plan's network, checked and repaired as `remove_channels` says. All ranks must call it."""
        if plan == self.largest():
            return copy.deepcopy(self.model).eval()
        return remove_channels(
            self.model, self.groups, self.kept(plan), examples.calibration, repair, examples.held_out
        )

    def cost(self, plan: Plan) -> Cost:
        if plan not in self._costs:
            self._costs[plan] = Cost(
                **{key: int(amount) for key, amount in self.chooser.costs(torch.tensor(plan)).items()}
            )
        return self._costs[plan]

    def latency_features(self, plan: Plan) -> list[float]:
        """Return a constant, and the plan's LATENCY_TERMS."""
        totals = self.chooser.costs.totals(torch.tensor(plan))
        return [1, *(float(totals[key]) for key in LATENCY_TERMS)]

    def canonical(self, genes: Sequence[int]) -> Plan:
        """What lies in a removed block has its full width."""
        runs, places = [*genes, 1], zip(genes, self.groups, self._blocks, strict=True)
        return tuple(gene if runs[block] or group.kind == "blocks" else group.size for gene, group, block in places)

    def encode(self, plan: Plan) -> list[int]:
        runs = [*plan, 1]
        return [gene * runs[block] for gene, block in zip(plan, self._blocks, strict=True)]

    def of_shares(self, shares: Sequence[float]) -> Plan:
        """Return the plan that comes nearest to keeping these shares of the parts."""
        pairs = zip(self.choices, shares, strict=True)
        return self.canonical(
            [min(widths, key=lambda width: abs(width - share * widths[-1])) for widths, share in pairs]
        )

    def sample(self, rng: random.Random) -> Plan:
        """Many independent genes would nearly always add up to the same cost, so they are drawn around a level."""
        level, dropping = rng.uniform(0.2, 1), rng.uniform(0, 0.4)
        blocks = self.chooser.is_block.tolist()
        return self.of_shares([rng.random() > dropping if block else level * rng.uniform(0.4, 1.6) for block in blocks])
