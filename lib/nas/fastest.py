"""The fastest file that loses at most so many points: choosing among the contenders' files, and writing the result."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from .. import distributed
from ..export import RUNTIMES, ExportSpec
from ..models import Model
from ..profiling import NO_FASTER, Budget
from ..runs import Result, Run, files_of_run
from ..shipping import Point
from ..tasks import Changes
from ..utils import (
    Columns,
    UserError,
    atomic,
    expect,
    format_count,
    format_table,
    log,
    operation,
    plots,
    warn,
    write_csv,
)
from . import forecast
from .contender import INT8, SEARCH, WHOLE, Contender, File
from .front import STEP
from .workshop import write_subnet

FRONT_EVALUATIONS = 4  # for each further model that a front needs
COLUMNS: Columns = {
    "path": ("front", str),
    "network": ("network", str),
    "lever": ("lever", str),
    "runtime": ("runtime", str),
    "image_size": ("pixels", "{:.0f}".format),
    "macs": ("MACs", format_count),
    "speedup": ("speed-up", "{:.2f}x".format),
    "val_drop": ("estimated drop", "{:.2f}".format),
    "test": ("test drop", str),
    "mark": ("", str),
}


class Entry(NamedTuple):
    """A file, and the contender that it is from."""

    contender: Contender
    file: File

    def is_file_of(self, other: "Entry") -> bool:
        """Return whether both are one file, whichever lever has led to each."""
        return self == other._replace(file=replace(other.file, lever=self.file.lever))

    def row(self) -> Result:
        """Return its columns of the tables."""
        contender, file = self
        arch, space = contender.space.describe(file.genes), contender.space
        size = arch.get("image_size") if isinstance(arch, dict) else None
        row: Result = {"network": contender.name, "lever": file.lever, "runtime": file.runtime}
        row |= {"image_size": size or space.supernet.card.image_size} | space.cost(file.genes)._asdict()
        return row | {
            "speedup": file.speedup,
            "val_drop": contender.drop(file),
            "divergence": file.comparison.divergence,
        }


def describe_drop(result: Result) -> str:
    """Write a test drop with its interval."""
    return f"{result['drop']:.2f} ({result['drop_low']:.1f} to {result['drop_high']:.1f})"


class Fastest:
    """The search of --max-drop. The first contender is the start.

    `limits` are further budgets of the user's, and so is `max_share`, of the time that the start's float file takes.
    """

    def __init__(
        self, run: Run, contenders: Sequence[Contender], max_drop: float, limits: Budget, max_share: float = math.inf
    ) -> None:
        self.run, self.contenders, self.start = run, contenders, contenders[0]
        self.max_drop, self.limits, self.max_share = max_drop, limits, max_share
        self.winning_model: Model | None = None
        self._changes = Changes()  # of the winner

    def _allowed(self) -> list[Entry]:
        """The files within the bound and the limits, from the fastest on."""
        entries = [Entry(contender, file) for contender in self.contenders for file in contender.within()]
        fitting = [own for own in entries if not self.limits.excess(own.contender.space.cost(own.file.genes))]
        return sorted(
            (own for own in fitting if 1 / own.file.speedup <= self.max_share), key=lambda own: -own.file.speedup
        )

    def _winner(self) -> Entry:
        """A file that is hardly faster than the start is not worth any loss."""
        if not (allowed := self._allowed()):
            raise UserError(
                f"no file within the budget loses at most {self.max_drop:g} points; see files.csv, and raise one"
            )
        start = Entry(self.start, self.start.files[0])
        return start if start in allowed and allowed[0].file.speedup < NO_FASTER else allowed[0]

    def _search(self, files: int) -> Contender:
        """Other networks show their speed by their resolution alone. The best so far gets the genetic search."""

        def reach(contender: Contender) -> float:
            return max((file.speedup for file in contender.within()), default=0)

        def pull(contender: Contender, lever: str) -> None:
            contender.pull(lever, max(map(reach, self.contenders)))

        def expect_rounds(contender: Contender, first: int = 0, before: Iterable[forecast.Costs] = ()) -> None:
            rest = forecast.of_rounds(contender, first), forecast.of_shipping(contender, files)
            expect(forecast.total([*before, *rest]))

        start, stages = self.start, list[tuple[Callable[[], None], forecast.Costs]]()
        for contender in self.contenders:
            stages.append((contender.begin, forecast.of_beginning(contender)))
            if "resolution" in contender.space.levers:
                stages.append((partial(pull, contender, "resolution"), forecast.of_lever(contender, "resolution")))
        for lever in (lever for lever in start.space.levers if lever != "resolution"):
            stages.append((partial(pull, start, lever), forecast.of_lever(start, lever)))
        for number, (stage, _) in enumerate(stages):
            expect_rounds(start, before=(costs for _, costs in stages[number:]))
            stage()
        for contender in self.contenders:
            contender.settle()
        best = max(self.contenders, key=reach)
        for contender in self.contenders:
            if contender is not best:
                contender.space.release()
        if best.space.smallest() != best.space.largest():
            best.breed(self.limits, self.run, partial(expect_rounds, best))
        expect(forecast.of_shipping(best, files))
        return best

    def _entries(self) -> list[Entry]:
        return [Entry(contender, file) for contender in self.contenders for file in contender.files]

    def _pareto(self) -> list[Entry]:
        """The files that lose less than every faster one."""
        front: list[Entry] = []
        for entry in sorted(self._entries(), key=lambda own: -own.file.speedup):
            if not front or entry.contender.drop(entry.file) < front[-1].contender.drop(front[-1].file):
                front.append(entry)
        return front

    def _widen_front(self, best: Contender, count: int) -> None:
        """Measure a bolder file, and further ones for as long as the front is short."""
        for number in range(1, 2 * count):
            if number > 1 and len(self._pareto()) >= count:
                break
            boldest = max(best.files, key=lambda file: best.saving(file.genes)).genes
            saving = best.saving(boldest) + math.log(STEP)
            best.round(saving, FRONT_EVALUATIONS, boldest, self.limits, self.run, is_bounded=False)

    def _members(self, winner: Entry, count: int) -> list[Entry]:
        """The winner, and the files of the Pareto front that lie furthest apart in speed. The fastest is first."""
        chosen, on_front = [winner], self._pareto()

        def room(entry: Entry) -> tuple[bool, bool, float]:
            gap = min(abs(math.log(entry.file.speedup / other.file.speedup)) for other in chosen)
            return entry in on_front, entry.file.lever != WHOLE, gap

        def is_new(entry: Entry) -> bool:
            own = entry.contender, entry.file.genes, entry.file.runtime
            return all(own != (other.contender, other.file.genes, other.file.runtime) for other in chosen)

        while len(chosen) < count and (left := list(filter(is_new, self._entries()))):
            chosen.append(max(left, key=room))
        return sorted(chosen, key=lambda entry: -entry.file.speedup)

    def _ship(self, entry: Entry, folder: Path) -> Result:
        (contender, file), task = entry, entry.contender.fitness.task
        model = contender.fitness.final(file.genes, contender.run, distils=file.lever == SEARCH)
        write_subnet(contender.space, model, file.genes, folder)
        spec = ExportSpec(max_drop=None, float_layers=file.float_layers)
        result = task.result(model, None if math.isnan(file.comparison.score) else file.comparison.score)
        with operation("file", 2 * contender.file_cost):
            shipment = contender.workshop.ship(model, folder, contender.space.examples, spec, file.runtime, task)
        result |= shipment.result
        if folder == self.run.folder:
            self.winning_model, self._changes = model, shipment.changes
        if contender is self.start and file.lever == WHOLE:  # it is the very file that it was timed against
            result |= {"speedup": 1.0, "latency_ms": result["start_latency_ms"]}
        own = {"network": contender.name, "lever": file.lever, "val_drop": contender.drop(file)}
        return (
            result | own | {"val_divergence": file.comparison.divergence, "arch": contender.space.describe(file.genes)}
        )

    def _copy_winner(self, folder: Path) -> None:
        for path in files_of_run(self.run.folder):
            if path.parent == self.run.folder and path.name.startswith(("model.", "arch.", "space.", "predict.")):
                with atomic(folder / path.name) as copy:
                    copy.write(path.read_bytes())

    def _ship_front(self, winner: Entry, result: Result, count: int) -> None:
        members, metric = self._members(winner, count), self.start.fitness.task.test_metric
        rows: list[Result] = []
        if len(members) < count:
            warn(f"the front has {len(members)} models, not {count}: the network has no more")
        keys = ["file", "runtime", "image_size", "macs", "params", "latency_ms", "speedup", "val_drop"]
        keys += ["drop", "drop_low", "drop_high", metric, f"{metric}_low", f"{metric}_high", "test_images"]
        for number, member in enumerate(members, 1):
            own, arch = (
                self.run.finished(name := f"front-{number}") or {},
                member.contender.space.describe(member.file.genes),
            )
            is_done = json.dumps([own.get("arch"), own.get("runtime")]) == json.dumps([arch, member.file.runtime])
            if member == winner or not is_done:
                inner = self.run.fresh_inner(name)
                if member == winner:
                    distributed.on_main(partial(self._copy_winner, inner.folder))
                own = inner.finish(result if member == winner else self._ship(member, inner.folder))
            row = {"path": f"{name}/model.pt"} | {key: own[key] for key in keys}
            rows.append(row | {"file": f"{name}/{own['file']}", "winner": int(member == winner)})
        distributed.on_main(lambda: write_csv(self.run.folder / "front.csv", rows))
        log(
            format_table(
                [row | {"test": describe_drop(row), "mark": "winner" * row["winner"]} for row in rows], COLUMNS
            )
        )

    def _baselines(self) -> list[Entry | str]:
        """The best file of each lever, or its name if it has none within the bound."""
        start = self.start
        levers = [WHOLE, *[INT8] * bool(start.workshop.int8), *start.space.levers]
        found: list[Entry | str] = [
            Entry(start, files[0]) if (files := start.alone(lever)) else lever for lever in levers
        ]
        return found + [
            Entry(other, files[0])
            for other in self.contenders[1:]
            if (files := other.within(WHOLE, INT8, *other.space.levers))
        ]

    def _write_tables(self, winner: Entry | None = None, speedup: float = math.nan) -> None:
        """`speedup` is the winner's, as it was timed when it was shipped."""

        def row(entry: Entry) -> Result:
            return entry.row() | ({"speedup": speedup} if winner and entry.is_file_of(winner) else {})

        unpruned = Entry(self.start, (self.start.within(WHOLE, INT8) or self.start.files)[0])
        baselines = [
            row(own) if isinstance(own, Entry) else row(unpruned) | {"lever": own} for own in self._baselines()
        ]
        files = [
            row(own) | {"within": int(own.contender.allows(own.file)), "winner": int(own == winner)}
            for own in self._entries()
        ]
        distributed.on_main(lambda: write_csv(self.run.folder / "baselines.csv", baselines))
        distributed.on_main(lambda: write_csv(self.run.folder / "files.csv", files))
        distributed.on_main(lambda: _plot(files, self.max_drop, self.run.folder / "pareto.png"))
        if winner:
            log(format_table([*baselines, row(winner) | {"mark": "winner"}], COLUMNS))

    def _report(self, winner: Entry, result: Result) -> None:
        def point(entry: Entry) -> Point:
            contender, file = entry
            name = f"{file.lever} alone" if contender is self.start else contender.name
            speedup = result["speedup"] if entry.is_file_of(winner) else file.speedup
            return Point(name, RUNTIMES[file.runtime].describe(), speedup, contender.drop(file), is_estimated=True)

        assert self.winning_model
        baselines = self._baselines()
        levers = [point(entry) for entry in baselines[1:] if isinstance(entry, Entry)]
        for lever in (own for own in baselines if isinstance(own, str)):
            if tried := [file for file in self.start.files if file.lever == lever]:
                mildest = point(Entry(self.start, min(tried, key=self.start.drop)))
                levers.append(mildest._replace(name=f"{mildest.name}, over the bound"))
        self.start.workshop.report(self.run, self.winning_model, result, self._changes, levers)

    def _comment(self, result: Result) -> None:
        if result["network"] == self.start.name and result["lever"] == WHOLE:
            log("nothing within the bound is faster than the start, so the start is the answer")
        log(f"ship {self.run.home / result['file']}: {result['speedup']:.2f}x as fast as the start's float file")
        if "test_images" not in result:
            log(f"it loses {result['drop']:.3g} of the score, of {self.max_drop:g} allowed")
            return
        pictures = f"{result['test_images']} test pictures"
        log(f"it loses {describe_drop(result)} points on the {pictures}, of {self.max_drop:g} allowed")
        if result["drop_low"] > self.max_drop:
            warn("the test set shows a larger drop than --max-drop; the validation pictures may be unlike it")
        if (reach := result["drop_high"] - result["drop"]) > self.max_drop > 0:
            needed = math.ceil(result["test_images"] * (reach / self.max_drop) ** 2)
            log(f"that interval is wider than the bound; about {needed:,} test pictures would settle it")

    def __call__(self, front: int | None = None) -> Result:
        """Search, choose, and only then read the test set. All ranks must call it."""
        best = self._search(front or 1)
        if front and front > 1:
            self._widen_front(best, front)
        self._write_tables()
        winner = self._winner()
        result = self._ship(winner, self.run.folder) | {"max_drop": self.max_drop}
        if front:
            self._ship_front(winner, result, front)
        self._write_tables(winner, result["speedup"])
        self._comment(result)
        self._report(winner, result)
        seconds = sum(contender.board.seconds for contender in self.contenders)
        result |= {"start_macs": self.start.space.start_cost().macs, "candidates": len(best.board.candidates)}
        return result | self.limits.result() | {"search_seconds": seconds, "train_seconds": 0.0}


def _plot(files: Sequence[Result], max_drop: float, path: Path) -> None:
    def label(row: Result) -> str:
        own = "the start" if row["lever"] == WHOLE else row["lever"]
        return own if row["network"] == files[0]["network"] else row["network"]

    with plots.figure(path) as axes:
        for name in dict.fromkeys(map(label, files)):
            rows = [row for row in files if label(row) == name]
            axes.plot([row["speedup"] for row in rows], [row["val_drop"] for row in rows], "o", label=name)
        for row in (row for row in files if row["winner"]):
            axes.plot(row["speedup"], row["val_drop"], "r*", markersize=16, zorder=1, label="winner")
        axes.axhline(max_drop, color="grey", linestyle="--", label="the bound")
        axes.set(xlabel="measured speed-up over the start's float file", ylabel="estimated drop (points)")
        axes.invert_yaxis()
        axes.legend()
