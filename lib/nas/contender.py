"""One network's part in a search for the fastest file within a bound: each single lever, and then all together."""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

from .. import distributed
from ..genes import Genes
from ..profiling import Budget, LatencyLimit
from ..runs import Run
from ..tasks import Comparison
from ..utils import format_count, log, operation
from .candidates import best_of
from .drop_curve import DropCurve
from .genetic import GeneticSpec, evolve
from .scoreboard import Scoreboard
from .screening import Screening
from .workshop import Workshop

WHOLE, INT8, SEARCH = "none", "int8", "search"  # beside a space's levers: what has led to a file
LEAST_INT8_GAIN = 1.15  # the speed-up below which int8 is not worth a choice of layers
INT8_SHARE = 0.5  # of the allowed divergence, at most
WHOLE_BOUND_SAVES = 0.6  # about so much of the logarithm of the time, if other levers spend it. int8 must do better
LEVER_STEP, LEVER_STEPS = 0.96, 64  # a lever is tried at the powers of this share of the MACs
# A sketch's divergence on few pictures, as a share of which the finished model's is expected, and the files to try.
GRID_LEVERS = {"resolution": (0.85, 3), "tokens": (0.85, 3)}
OTHER_LEVERS = (0.6, 2)
FAR_BEHIND_STEP = 0.75  # of the expected one, for a lever that gets a single try
ROUND_SHARES = (0.5, 0.3, 0.2)  # of the evaluations. Each round ends in a file, which sets the next one's budget
LEAD, MOST_GROWTH = 0.05, 1.3  # of a round over the best file so far: added to its saving, and the factor on that
SAVING_POWER = 1.3  # the divergence grows as about this power of that logarithm's fall
FILE_PASSES = 2  # over the validation pictures take about as long as making a file and measuring it
SAMPLE_FILES = 0.6  # of that goes into timing one sample for the formula of latency
AIMED_SHARE, ENOUGH_SHARE = 0.93, 0.85  # of the allowed divergence


@dataclass(frozen=True)
class File:
    """A model in a runtime, as it was measured."""

    genes: Genes
    runtime: str
    speedup: float  # over the start's float file
    comparison: Comparison  # with its own original
    lever: str
    float_layers: tuple[str, ...] = ()  # of a file in int8


class Contender:
    """All ranks must call it. `handicap` is the drop of its original against the start, with the doubt about that."""

    def __init__(
        self,
        fitness: Screening,
        workshop: Workshop,
        run: Run,
        spec: GeneticSpec,
        max_drop: float,
        name: str = "start",
        handicap: float = 0.0,
        samples: int = 8,
    ) -> None:
        self.fitness, self.space, self.workshop, self.run, self.spec = fitness, fitness.space, workshop, run, spec
        self.name, self.handicap = name, max(0.0, handicap)  # a lead may be luck, so none is spent
        self.bound = max_drop - self.handicap
        self.board = Scoreboard(run, self.space, fitness)
        self.latency_samples = samples
        self.file_cost = FILE_PASSES * fitness.referee.examples  # the work of measuring one, as `expect` counts it
        self.timing_cost = round(SAMPLE_FILES * samples * self.file_cost)
        self.probes: list[Comparison] = []
        self.files: list[File] = []
        self.float_layers: list[str] = []
        self.runtimes = [workshop.floats]  # that its smaller models are tried in
        self.int8_divergence = 0.0  # that those have to share the bound with
        self._settled_curve: DropCurve | None = None

    @property
    def curve(self) -> DropCurve:
        """What has been learnt so far of its drops."""
        return self._settled_curve or DropCurve(
            [*self.probes, *(file.comparison for file in self.files)], self.bound, self.fitness.referee.drop_power
        )

    def _spent(self, file: File) -> float:
        return self.curve.divergence_of(file.comparison)

    def settle(self) -> None:
        """Learn no more of the curve, so that the search has a fixed aim. A grid's lever that now misses it retries."""
        self._settled_curve = self.curve
        for lever in GRID_LEVERS:
            if any(file.lever == lever for file in self.files) and not self.within(lever):
                log(f"{self.name}, {lever}: by what the other levers have shown, its files are over the bound")
                self.pull(lever)

    def _own_drop(self, file: File) -> float:
        """Plain int8 was not picked from many files, so an exact score of it, such as a user's, is not flattered."""
        measured = file.comparison.measured
        if file.lever == INT8 and not file.float_layers and measured and not measured.error:
            return measured.points
        return self.curve.estimate(file.comparison)

    def drop(self, file: File) -> float:
        """Return a file's estimated drop against the start."""
        return self.handicap + self._own_drop(file)

    def allows(self, file: File) -> bool:
        """Return whether a file is within the bound."""
        return self._own_drop(file) <= self.bound

    def within(self, *levers: str) -> list[File]:
        """Return the files that are within the bound, from the fastest on: all, or those of these levers."""
        files = [file for file in self.files if self.allows(file) and (not levers or file.lever in levers)]
        return sorted(files, key=lambda file: -file.speedup)

    def _measure(self, genes: Genes, lever: str, runtimes: Sequence[str] = ()) -> File:
        """Make a network's files, and return the fastest."""
        runtimes, distils = runtimes or self.runtimes, lever == SEARCH and self.fitness.distiller is not None
        unpruned = self.unpruned_speedup()

        def is_enough(speedup: float, comparison: Comparison | None) -> bool:
            return speedup <= unpruned if comparison is None else self.curve.allows(comparison)

        def work() -> list[list[object]]:
            model = self.fitness.extract(genes)
            model = self.fitness.distilled(model, genes, self.run) if distils else model
            with operation("file", self.file_cost):
                found = self.workshop.measure(
                    self.space, model, self.fitness.referee, runtimes, self.float_layers, is_enough
                )
            return [[runtime, speedup, comparison.to_list()] for runtime, speedup, comparison in found]

        rows = self.board.recorded(("files", genes, [*runtimes], distils, len(self.float_layers)), work)
        float_layers = {self.workshop.int8: tuple(self.float_layers)}  # by runtime
        files = [
            File(genes, runtime, speedup, Comparison.from_list(listed), lever, float_layers.get(runtime, ()))
            for runtime, speedup, listed in rows
        ]
        for file in files:
            if not any((own.genes, own.speedup, own.lever) == (genes, file.speedup, lever) for own in self.files):
                self.files.append(file)
                verdict = "within" if self.allows(file) else "over"
                log(
                    f"{self.name}, {lever}: {format_count(self.space.cost(genes).macs)} MACs in {file.runtime} are "
                    f"{file.speedup:.2f}x as fast, for about {self.drop(file):.2f} points; {verdict} the bound"
                )
        return files[0]

    def begin(self) -> None:
        """Learn the curve, measure the whole network's files, and decide on int8."""
        whole, workshop, fitness = self.space.largest(), self.workshop, self.fitness
        for genes in self.space.probes():
            listed = self.board.recorded(
                ("probe", genes),
                lambda: distributed.on_main(lambda: fitness.compare(genes).to_list()),  # noqa: B023
            )
            self.probes.append(Comparison.from_list(listed))
        if fitness.start is workshop.start:
            self.files.append(floats := File(whole, workshop.floats, 1.0, Comparison(0.0), WHOLE))
        else:
            floats = self._measure(whole, WHOLE, [workshop.floats])
        if workshop.int8 is None:
            return
        int8 = self._measure(whole, INT8, [workshop.int8])
        most = INT8_SHARE * self.curve.most_divergence
        leaves_enough = self.allows(int8) and (int8.comparison.divergence <= most or not self.space.levers)
        if not leaves_enough and int8.speedup >= LEAST_INT8_GAIN * floats.speedup:
            choose = partial(workshop.float_layers, self.space, fitness.referee, fitness.rough_images, most)
            self.float_layers = self.board.recorded("float layers", choose)
            int8 = self._measure(whole, INT8, [workshop.int8])
        price = WHOLE_BOUND_SAVES * int8.comparison.divergence / max(self.curve.most_divergence, 1e-12)
        if math.log(int8.speedup / floats.speedup) > price and self.allows(int8):
            self.runtimes, self.int8_divergence = [workshop.int8, workshop.floats], int8.comparison.divergence

    def pull(self, lever: str, best_speedup: float = 0.0) -> None:
        """Find how far one lever goes within the bound: first by sketches, and then by a few files.

        A slow lever that is far behind the `best_speedup` so far gets one file.
        """
        whole, (share, tries) = self.space.start_cost().macs, GRID_LEVERS.get(lever, OTHER_LEVERS)
        plan_at = cache(lambda step: self.space.alone(lever, Budget(int(whole * LEVER_STEP**step))))

        def is_too_bold(step: int) -> bool:
            if (genes := plan_at(step)) is None:
                return True
            divergence = self.board.scores([genes], self.fitness.rough_images)[0].divergence or 0.0
            return share * divergence + self.int8_divergence > self.curve.most_divergence

        far = next((step for step in (8, 16, 32) if is_too_bold(step)), LEVER_STEPS)
        step = bisect.bisect_left(range(1, far), True, far // 2 * (far > 8), key=is_too_bold)
        step, near, far = step or int(lever in GRID_LEVERS), 0, LEVER_STEPS  # the last two are within, and over
        if lever not in GRID_LEVERS and LEVER_STEP**-step < math.sqrt(best_speedup / self.unpruned_speedup()):
            step, tries = max(min(step, 1), round(FAR_BEHIND_STEP * step)), 1
        while tries and near < step < far and (genes := plan_at(step)) is not None:
            file, most = self._measure(genes, lever), self.curve.most_divergence
            is_within = self.allows(file)
            if is_within and self._spent(file) > (ENOUGH_SHARE if lever in GRID_LEVERS else INT8_SHARE) * most:
                break
            alike = [own for own in range(max(1, step - 8), min(LEVER_STEPS, step + 9)) if plan_at(own) == genes]
            near, far = (alike[-1], far) if is_within else (near, alike[0])
            step, tries = min(far - 1, max(near + 1, round(step * self._next_saving(file)))), tries - 1

    def unpruned_speedup(self) -> float:
        """Return the speed-up of the whole network's fastest file within the bound."""
        return max((file.speedup for file in self.within(WHOLE, INT8)), default=1e-9)

    def alone(self, lever: str) -> list[File]:
        """Return the files `within` the bound that use one lever, also if the search has come upon them."""
        found = [file for file in self.within(SEARCH) if self.space.uses_only(lever, file.genes)]
        files = self.within(lever) + ([] if self.fitness.distiller else [replace(own, lever=lever) for own in found])
        return sorted(files, key=lambda file: -file.speedup)

    def _next_saving(self, file: File) -> float:
        """The factor on a file's saving, in the logarithm of its cost, that should bring it to the bound."""
        shared = self.int8_divergence * (file.runtime == self.workshop.int8)
        allowed, spent = AIMED_SHARE * self.curve.most_divergence - shared, self._spent(file) - shared
        factor = min(2.0, max(0.3, (max(0.0, allowed) / max(spent, 1e-12)) ** (1 / SAVING_POWER)))
        return factor if self.allows(file) else min(0.95, factor)

    @cached_property
    def latency(self) -> LatencyLimit:
        """The formula of its latency, in the runtime that its files are likely to have."""
        stopwatch = self.workshop.stopwatch.timing_in(self.runtimes[0])
        with operation("file", self.timing_cost):
            latency = LatencyLimit(
                self.space, stopwatch, None, self.latency_samples, self.run.folder if self.run.resume else None
            )
        latency.keep_in(self.run.folder)
        return latency

    def saving(self, genes: Genes) -> float:
        """Return by how much the logarithm of a network's predicted time is below the whole one's."""
        return math.log(self.latency.predicted_ms(self.space.largest()) / self.latency.predicted_ms(genes))

    def _futility(self) -> Callable[[Genes], bool]:
        """A network that keeps no more of anything than one which is over the bound is over it too."""
        judged = [file for file in self.files if file.lever == SEARCH or not self.fitness.distiller]
        over = {file.genes for file in judged} - {file.genes for file in self.within()} - {self.space.largest()}
        return lambda genes: any(self.space.keeps_no_more(genes, other) for other in over)

    def round(
        self, saving: float, evaluations: int, start: Genes, limits: Budget, shown_in: Run, is_bounded: bool = True
    ) -> File | None:
        """Search under the budget of a `saving` and the user's `limits`, and return the best candidate's file."""
        is_futile = self._futility() if is_bounded else lambda genes: False
        space, board, latency = self.space, self.board, self.latency
        most_ms = max(latency.predicted_ms(space.largest()) / math.exp(saving), latency.predicted_ms(space.smallest()))
        budget = replace(limits, latency=latency.lowered(most_ms))
        moves, starts = space.along(budget, space.spending(budget, start))
        population = self.spec.population if not board.candidates else max(2, self.spec.population // 2)
        spec = replace(
            self.spec, evaluations=evaluations, population=population if evaluations > 2 * population else evaluations
        )
        for candidates in evolve(moves, board.race, budget, spec, starts, board.candidates, False, is_futile):
            board.note_generation(candidates, "latency_ms", shown_in)
        fitting = [own for own in board.candidates if not budget.excess(space.cost(own.genes), own.genes)]
        hopeful = [own for own in fitting if not is_futile(own.genes)]
        return self._measure(best_of(hopeful).genes, SEARCH) if hopeful else None

    def _aim(self, least: float) -> tuple[Genes, float]:
        """The file to start a round from, and the saving at which its best candidate should be at the bound.
        That lies between the best file within it, or the `least` saving, and the search's mildest file over it."""
        allowed = [own for own in self.within() if own.lever != INT8 or [*own.float_layers] == self.float_layers]
        best = allowed[0]
        within, over = max(least, self.saving(best.genes)), [own for own in self.files if own not in allowed]
        over = [own for own in over if own.runtime == self.runtimes[0] and self.saving(own.genes) > within]
        if missed := [own for own in over if own.lever == SEARCH]:
            mildest = min(missed, key=lambda own: self.saving(own.genes))
            low, high = (math.log(max(1e-12, self._spent(own))) for own in (best, mildest))
            share = (math.log(max(1e-12, AIMED_SHARE * self.curve.most_divergence)) - low) / max(high - low, 1e-9)
            return mildest.genes, within + min(0.8, max(0.2, share)) * (self.saving(mildest.genes) - within)
        if not within and over:
            nearest = max(over, key=lambda own: self.saving(own.genes) * self._next_saving(own))
            return nearest.genes, self.saving(nearest.genes) * self._next_saving(nearest) + LEAD
        return best.genes, within * min(MOST_GROWTH, self._next_saving(best)) + LEAD

    def breed(self, limits: Budget, shown_in: Run, before_round: Callable[[int], None]) -> None:
        """Search all genes together, under a budget that moves until the best candidate is at the bound."""
        total, done, least = sum(self.spec.sizes()), 0, 0.0
        for number in range(len(ROUND_SHARES)):
            if (evaluations := math.ceil(total * sum(ROUND_SHARES[: number + 1]) - 1e-9) - done) <= 0:
                continue
            before_round(number)
            genes, saving = self._aim(least)
            file, done = self.round(saving, evaluations, genes, limits, shown_in), done + evaluations
            if file and self.allows(file):
                is_close, least = self._spent(file) > ENOUGH_SHARE * self.curve.most_divergence, saving
                if number and (is_close or file.genes == self.space.smallest()):
                    break
