"""Shrinking a network under a teacher with learned gates, freely or to a budget.

Each phase is an inner run. A resume goes through the phases again, and finds those that are done in their checkpoints.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from ... import distributed
from ...checkpoint import save_model
from ...models import Model
from ...profiling import count
from ...runs import Run
from ...training import Outcome, Row, TrainingSetup, choosing_metric, last_epoch, validation_score
from ...utils import Figures, derive_seed, format_count, log, silence, write_csv
from ..unstructured.masking import Masking
from .channels import pack_and_verify
from .gates import ChannelGates, GatePenalty
from .groups import find_parts
from .importance import Ranking
from .surgery import ChannelGroup
from .widths import WidthChooser


def stalled(patience: int) -> Callable[[list[Row]], bool]:
    """Return a test of whether `patience` epochs have passed since the best on validation data."""
    return lambda rows: len(rows) - 1 - max(range(len(rows)), key=lambda i: validation_score(rows[i])) >= patience


def _chosen_by(row: Row) -> Row:
    return {key: score for key, score in row.items() if key == choosing_metric(row)}


def keep_if_best(model: Model, params: int, scores: Row, folder: Path) -> None:
    """Save the model if it is the best of its size, to two significant digits, and list it in sizes.csv."""
    folder.mkdir(exist_ok=True)
    name, path = f"params-{float(f'{params:.2g}'):.0f}.pt", folder / "sizes.csv"
    listed = pd.read_csv(path, dtype=str).to_dict("records") if path.exists() else []
    rows: Figures = {row["file"]: row for row in listed}
    if name not in rows or validation_score(scores) > float(validation_score(rows[name])):
        save_model(model, folder / name)
        write_csv(path, (rows | {name: {"file": name, "params": params} | _chosen_by(scores)}).values())


@dataclass
class GatePhases:
    """Trains gates, removes the channels that they shut, and fine-tunes, in phases."""

    training: TrainingSetup  # its epochs are the most that one phase takes
    run: Run
    gate_weight: float = 1.0
    exclude: Sequence[str] | None = None
    regate_patience: int = 2
    patience: int = 4
    gate_rounds: int = 20
    phases: list[dict[str, Any]] = field(default_factory=list)

    def _gated(self, training: TrainingSetup, gates: ChannelGates) -> TrainingSetup:
        return replace(training, objective=GatePenalty(training.objective, gates, self.gate_weight))

    def without_budget(self, model: Model, groups: Sequence[ChannelGroup]) -> Outcome[Model]:
        """Train with gates to the end. The result is the last epoch's, packed."""
        gates = ChannelGates(groups, seed=self.training.loop.seed)

        def validate(gated: Model) -> Row:
            row, params = self.training.validate(gated), int(gates.size()["params"])
            log(f"packed, it has {format_count(params)} parameters")
            folder = self.run.folder / "sizes"
            distributed.on_main(lambda: keep_if_best(gates.packed(gated), params, row, folder))
            return row

        def export(gated: Model) -> None:
            save_model(gates.packed(gated), self.run.folder / "model.pt")

        hooks: Any = {"evaluate": validate, "export": export, "score": last_epoch}
        outcome = self._gated(self.training, gates).fit(model, gates, self.run, **hooks)
        return replace(outcome, model=gates.packed(outcome.model))

    def _begin(self, kind: str) -> tuple[TrainingSetup, Run]:
        """Each phase has its own order of images."""
        number = len(self.phases) + 1
        log(f"phase {number}: {kind}")
        self.phases.append({"phase": number, "kind": kind})
        return self.training.with_seed(derive_seed(self.training.loop.seed, number)), self.run.inner(f"phase-{number}")

    def _end(self, outcome: Outcome[Model]) -> Outcome[Model]:
        params = count(outcome.model, outcome.model.example())["params"]
        self.phases[-1] |= {"epochs": len(outcome.history), "params": params} | _chosen_by(outcome.row)
        self.phases[-1] |= {"steps": outcome.history[-1]["step"], "train_seconds": outcome.timing["train_seconds"]}
        log(f"{format_count(params)} parameters, {choosing_metric(outcome.row)} {validation_score(outcome.row):.2f}")
        distributed.on_main(lambda: write_csv(self.run.folder / "phases.csv", self.phases))
        return outcome

    def _shrink(self, model: Model, size: int, max_params: int, last: bool) -> Model:
        with silence():
            groups, _ = find_parts(model, self.exclude, ["channels"])
        training, run = self._begin("gates")
        gates = ChannelGates(groups, max_params, training.loop.seed)
        hooks: Any = {"until": lambda rows: rows[-1]["params"] < size, "score": last_epoch}
        hooks["export"] = lambda gated: save_model(gates.packed(gated), run.folder / "model.pt")
        outcome = self._gated(training, gates).stage(model, gates, run, **hooks)
        if outcome.row["params"] <= max_params or (outcome.row["params"] < size and not last):
            return self._end(replace(outcome, model=gates.packed(outcome.model))).model
        log("the gates are not reaching the budget, so their lowest channels go now; a higher --gate-weight shuts more")
        model, trained = gates.without_gates(outcome.model)
        rankings, widths = [Ranking.of(gate.logits) for gate in trained], WidthChooser(groups, gates.costs, multiple=1)
        model = pack_and_verify(model, groups, widths.kept(rankings, widths.within(rankings, {"params": max_params})))
        return self._end(replace(outcome, model=model, row=outcome.row | training.validate(model))).model

    def _fine_tune(self, model: Model, patience: int, lr_divisor: int = 1) -> Outcome[Model]:
        training, run = self._begin("fine-tuning")
        training = replace(training, schedule=lambda step: self.training.schedule(step) / lr_divisor)
        return self._end(training.stage(model, Masking(), run, until=stalled(patience)))

    def to_budget(self, model: Model, max_params: int) -> Model:
        """Train gates, pack and fine-tune in turns. Within the budget, fine-tune again at a tenth of the rate."""
        for number in range(1, self.gate_rounds + 1):
            size = count(model, model.example())["params"]
            if size <= max_params:
                break
            if number > 1 and self.regate_patience:
                model = self._fine_tune(model, self.regate_patience).model
            model = self._shrink(model, size, max_params, last=number == self.gate_rounds)
        first = self._fine_tune(model, self.patience)
        second = self._fine_tune(copy.deepcopy(first.model), self.patience, lr_divisor=10)
        return max(second, first, key=lambda outcome: validation_score(outcome.row)).model

    def totals(self) -> dict[str, float]:
        """Return the keys of result.json that add up over the phases."""
        epochs, steps, seconds = (sum(row[key] for row in self.phases) for key in ("epochs", "steps", "train_seconds"))
        speed = steps * self.training.batches.batch_size / seconds if seconds else 0.0
        return {"phases": len(self.phases), "epoch": epochs, "train_seconds": seconds, "images_per_second": speed}
