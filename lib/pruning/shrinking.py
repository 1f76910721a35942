"""Shrinking a network under a teacher with learned gates, freely or to a budget.

Each phase is an inner run. A resume goes through the phases again, and finds those that are done in their checkpoints.
"""

import copy
import csv
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from .. import distributed
from ..checkpoint import save_model
from ..files import write_csv
from ..log import amount, say, silence
from ..loop import Outcome, Row
from ..models import Model
from ..profiling import count
from ..run import Run
from ..seeds import derive_seed
from ..training import Training
from .channels import checked_pack
from .gates import Gated, Gates
from .groups import find_groups
from .importance import Ranking
from .masking import Masking
from .surgery import Group
from .widths import Widths

__all__ = ["Shrinking"]


def stalled(patience: int) -> Callable[[list[Row]], bool]:
    """Whether so many epochs have passed since the best on validation data."""
    return lambda rows: len(rows) - 1 - max(range(len(rows)), key=lambda i: rows[i]["val_top1"]) >= patience


def keep_if_best(model: Model, params: int, val_top1: float, folder: Path) -> None:
    """One file for each size, to two significant digits, and their table."""
    folder.mkdir(exist_ok=True)
    name, table = f"params-{float(f'{params:.2g}'):.0f}.pt", folder / "sizes.csv"
    rows: dict[str, Any] = (
        {row["file"]: row for row in csv.DictReader(table.read_text().splitlines())} if table.exists() else {}
    )
    if name not in rows or val_top1 > float(rows[name]["val_top1"]):
        save_model(model, folder / name)
        write_csv(table, (rows | {name: {"file": name, "params": params, "val_top1": val_top1}}).values())


@dataclass
class Shrinking:
    training: Training  # its epochs are the most that one phase takes
    run: Run
    gate_weight: float = 1.0
    exclude: Sequence[str] | None = None
    regate_patience: int = 2
    patience: int = 4
    gate_rounds: int = 20
    phases: list[dict[str, Any]] = field(default_factory=list)

    def _gated(self, training: Training, gates: Gates) -> Training:
        return replace(training, objective=Gated(training.objective, gates, self.gate_weight))

    def freely(self, model: Model, groups: Sequence[Group]) -> Outcome[Model]:
        """Train with gates to the end. The result is the last epoch's, packed."""
        gates = Gates(groups, seed=self.training.loop.seed)

        def validate(gated: Model) -> Row:
            row, params = self.training.validate(gated), int(gates.size()["params"])
            say(f"packed, it has {amount(params)} parameters")
            distributed.on_main(
                lambda: keep_if_best(gates.packed(gated), params, row["val_top1"], self.run.folder / "sizes")
            )
            return row

        def export(gated: Model) -> None:
            save_model(gates.packed(gated), self.run.folder / "model.pt")

        hooks: Any = {"evaluate": validate, "export": export, "score": lambda row: row["step"]}
        outcome = self._gated(self.training, gates).fit(model, gates, self.run, **hooks)
        return replace(outcome, model=gates.packed(outcome.model))

    def _begin(self, kind: str) -> tuple[Training, Run]:
        """Each phase has its own order of images."""
        number = len(self.phases) + 1
        say(f"phase {number}: {kind}")
        self.phases.append({"phase": number, "kind": kind})
        return self.training.but(seed=derive_seed(self.training.loop.seed, number)), self.run.inner(f"phase-{number}")

    def _end(self, outcome: Outcome[Model]) -> Outcome[Model]:
        params = count(outcome.model, outcome.model.example())["params"]
        self.phases[-1] |= {"epochs": len(outcome.history), "params": params, "val_top1": outcome.row["val_top1"]}
        self.phases[-1] |= {"steps": outcome.history[-1]["step"], "train_seconds": outcome.timing["train_seconds"]}
        say(f"{amount(params)} parameters, {outcome.row['val_top1']:.2f}% on validation data")
        distributed.on_main(lambda: write_csv(self.run.folder / "phases.csv", self.phases))
        return outcome

    def _shrink(self, model: Model, size: int, most: int, last: bool) -> Model:
        with silence():
            groups, _ = find_groups(model, self.exclude)
        training, run = self._begin("gates")
        gates = Gates(groups, most, training.loop.seed)
        hooks: Any = {"until": lambda rows: rows[-1]["params"] < size, "score": lambda row: row["step"]}
        hooks["export"] = lambda gated: save_model(gates.packed(gated), run.folder / "model.pt")
        outcome = self._gated(training, gates).stage(model, gates, run, **hooks)
        if outcome.row["params"] <= most or (outcome.row["params"] < size and not last):
            return self._end(replace(outcome, model=gates.packed(outcome.model))).model
        say("the gates are not reaching the budget, so their lowest channels go now; a higher --gate-weight shuts more")
        model, trained = gates.without_gates(outcome.model)
        rankings, widths = [Ranking.of(gate.logits) for gate in trained], Widths(groups, gates.costs, multiple=1)
        model = checked_pack(model, groups, widths.kept(rankings, widths.within(rankings, {"params": most})))
        return self._end(replace(outcome, model=model, row=outcome.row | training.validate(model))).model

    def _fine_tune(self, model: Model, patience: int, **changes: Any) -> Outcome[Model]:
        training, run = self._begin("fine-tuning")
        return self._end(training.but(**changes).stage(model, Masking(), run, until=stalled(patience)))

    def to_budget(self, model: Model, most: int) -> Model:
        """Gates, packing and fine-tuning in turns. Within the budget, the rate falls to a tenth when progress stops."""
        for number in range(1, self.gate_rounds + 1):
            size = count(model, model.example())["params"]
            if size <= most:
                break
            if number > 1 and self.regate_patience:
                model = self._fine_tune(model, self.regate_patience).model
            model = self._shrink(model, size, most, last=number == self.gate_rounds)
        first = self._fine_tune(model, self.patience)
        shares = self.training.shares()
        second = self._fine_tune(copy.deepcopy(first.model), self.patience, rates=lambda step: shares(step) / 10)
        return max(second, first, key=lambda outcome: outcome.row["val_top1"]).model
