"""What the levers see of a search: its start, and the files that have been measured so far."""

import copy
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from .. import distributed
from ..checkpoint import save_model
from ..classification import HeadWeights, set_heads
from ..models import Cost, Model, Predictor
from ..nas import Distiller, PartSpace, SearchRecord, Space
from ..profiling import NO_FASTER, Budget
from ..runs import Run
from ..shipping import Shipper, on_main_alone
from ..tasks import ClassLabelTask, ScoredTask
from ..utils import expect, format_count, log, operation, report_progress
from .bound import Bound, Drops
from .measuring import FileMeasurer, Record, answers_in, as_record
from .proposals import START, MeasuredFile, Proposal, Student
from .settings import FastestSpec, GeneticSettings
from .validation import ClassValidation, ComparatorValidation, Validation

# A larger model of the same network takes at least this power of its share of the MACs, since some time is fixed.
LATENCY_MAC_EXPONENT = 0.7
EXPECTED_FILES_PER_LEVER = 2  # of each student and each kind of cut, for the estimate of the time left


@dataclass
class SearchState:
    """All ranks must call its methods, and rank 0 measures. `begin` must come first."""

    task: ScoredTask
    space: Space  # of the start's own network
    shipper: Shipper
    spec: FastestSpec
    limits: Budget = field(default_factory=Budget)  # on MACs and parameters
    least_speedup: float = 0.0  # that a limit on the latency asks for
    students: Sequence[Student] = ()
    distiller: Distiller | None = None
    genetic: GeneticSettings | None = None
    began: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        self.start: Model = self.space.supernet
        self.bound = Bound(self.spec.max_drop, self.spec.confidence)
        self.files: list[MeasuredFile] = []
        self.untried: dict[Proposal, str] = {}  # what levers have had no need to measure, with each lever's name
        self.lever_name = ""  # of the lever that is running
        self.is_out_of_time = False
        self._models: dict[Proposal, Model] = {}  # of the best file, since making a model can take minutes
        self._seconds_of_start = self._seconds_of_last_file = 0.0

    def begin(self, run: Run) -> None:
        """Choose the validation pictures, fit any new head, write start.pt, and add the start's own file."""
        self.run, self.validation = run, self._validation()
        self.measurer = FileMeasurer(self.shipper, self.validation, self.space.examples, self.bound)
        if isinstance(self.space, PartSpace):
            self.space = self._space_that_can_be_judged(self.space)
            self.space.cache = run
        self.record = SearchRecord(run, f"{self.space.digest()} on {self.validation.count} pictures")
        kinds = len(self.students) + (len(self.space.levers) if isinstance(self.space, PartSpace) else 1)
        expect({"file": (2 + EXPECTED_FILES_PER_LEVER * kinds) * self.validation.count} | self.task.shipping_costs())
        log(f"{self.validation.count} pictures judge each file")

        began = time.monotonic()
        with operation("file", self.validation.count):
            state = self.record.computed_once("start", lambda: on_main_alone(self.validation.run_start))
        seconds = distributed.on_main(lambda: time.monotonic() - began)
        self._seconds_of_start = self.record.computed_once("seconds of the start", lambda: seconds)
        self.validation.start_state = state
        self._apply_fitted_heads(self.start, cast(HeadWeights | None, state.get("heads")))
        distributed.on_main(lambda: save_model(self.start, run.folder / "start.pt"))
        runtime = self.shipper.stopwatch.runtime
        record = on_main_alone(lambda: as_record(runtime, 1.0, self.start, self.validation.start_result()))
        whole = self.space.largest()
        self.files.append(self._file(Proposal("the start", lambda: self.start, plan=whole), "none", record))

    def _validation(self) -> Validation:
        if isinstance(self.task, ClassLabelTask) and isinstance(self.start, Predictor):
            student_sizes = [size for student in self.students for size in student.sizes]
            may_cut_tail = isinstance(self.space, PartSpace) and "tail" in self.space.levers
            return ClassValidation(self.task, self.start, student_sizes, may_cut_tail)
        return ComparatorValidation(self.task, self.start)

    def _space_that_can_be_judged(self, space: PartSpace) -> PartSpace:
        """A network with a cut tail still knows the start's training pictures, so those would hide what it loses."""
        if "tail" not in space.levers or self.validation.has_unseen_pictures:
            return space
        log("tail: skipped, since the start may have learnt from all validation pictures; add other pictures in val/")
        return space.only([lever for lever in space.levers if lever != "tail"])

    def _apply_fitted_heads(self, model: Model, heads: HeadWeights | None) -> None:
        if heads:
            assert isinstance(model, Predictor)
            assert isinstance(self.validation, ClassValidation)
            set_heads(model, heads)
            model.card = self.validation.card_after_fitting(model.card)

    def _file(self, proposal: Proposal, lever: str, record: Record) -> MeasuredFile:
        drops = Drops.from_lists(record["drops"])
        return MeasuredFile(
            proposal,
            lever,
            record["runtime"],
            record["speedup"],
            Cost(*record["cost"]),
            record["image_size"],
            drops,
            self.bound.estimate(drops),
            self.bound.holds(drops),
            tuple(record.get("float_layers", ())),
            record["score"],
            answers_in(record),
            record["heads"],
        )

    # What a lever may ask.

    def allowed_files(self) -> list[MeasuredFile]:
        """Return the files that may be the answer, from the fastest on."""
        files = [file for file in self.files if file.is_within and not file.proposal.shrinks_from]
        files = [file for file in files if not self.limits.excess(file.cost) and file.speedup >= self.least_speedup]
        return sorted(files, key=lambda file: -file.speedup)

    @property
    def speedup_to_beat(self) -> float:
        """The speed-up that a new file needs. It is a little above the best so far, since timings are noisy."""
        files = self.allowed_files()
        return NO_FASTER * files[0].speedup if files else self.least_speedup

    def fastest_from_start_network(self) -> MeasuredFile:
        """Return the fastest file within the bound that has a plan in the start's space. Further cuts start from it."""
        variants = [file for file in self.files if file.is_within and file.proposal.plan is not None]
        return max((file for file in variants if not file.proposal.shrinks_from), key=lambda file: file.speedup)

    def is_within(self, proposal: Proposal) -> bool:
        """Return whether any file of a measured proposal is within the bound."""
        return any(file.is_within for file in self.files if file.proposal == proposal)

    def may_beat(self, proposal: Proposal) -> bool:
        """Return whether a proposal could be the best so far, judging by the nearest measured size of its network."""
        if self.limits.macs and proposal.macs > self.limits.macs:
            return False
        same_network = [file for file in self.files if file.proposal.network == proposal.network and not file.parts]
        if proposal.network == START:  # the kinds of cut turn MACs into time at different rates
            base = self.fastest_from_start_network()
            same_network = [file for file in same_network if file.lever == self.lever_name or file is base]
        if not same_network or not proposal.macs:
            return True
        nearest = min(same_network, key=lambda file: (abs(math.log(file.cost.macs / proposal.macs)), -file.speedup))
        gain = nearest.cost.macs / proposal.macs
        return nearest.speedup * (gain if gain > 1 else gain**LATENCY_MAC_EXPONENT) > self.speedup_to_beat

    def network_of(self, proposal: Proposal) -> Model:
        """Return the model that a proposal is made from: a student's, or the start."""
        return next((student.model for student in self.students if student.source == proposal.network), self.start)

    def model_of(self, file: MeasuredFile) -> Model:
        """Return a file's model, under the heads that were fitted to it."""
        model = self._models.get(file.proposal) or file.proposal.make()
        if file.heads:
            model = copy.deepcopy(model)
            self._apply_fitted_heads(model, file.heads)
        return model.eval()

    def has_time_left(self, passes: float = 0) -> bool:
        """Return whether --max-minutes allows one more file, whose making costs so many passes of one picture.

        It keeps time for shipping, which runs the start again. After the first False, no further lever runs.
        """
        if self.spec.max_minutes is None or self.is_out_of_time:
            return not self.is_out_of_time
        runs_of_start = 1 + passes / self.validation.count
        needed = time.monotonic() - self.began + runs_of_start * self._seconds_of_start + 2 * self._seconds_of_last_file
        self.is_out_of_time = distributed.on_main(lambda: needed > 60 * (self.spec.max_minutes or 0))
        if self.is_out_of_time:
            log(f"no further file fits into {self.spec.max_minutes:g} minutes, so the best file so far is the answer")
        return not self.is_out_of_time

    # What the loop over the levers calls.

    def proposals_of(self, lever: "Lever") -> Iterator[Proposal]:
        """Yield a lever's proposals, for as long as there is time. It sees each one's files before its next."""
        self.lever_name = lever.__name__
        for proposal in lever(self) if self.has_time_left() else ():
            if self.has_time_left():  # the lever may have worked for minutes to find its proposal
                yield proposal
            if not self.has_time_left():
                return

    def _with_known_formats(self, proposal: Proposal) -> Proposal:
        """Reuse what a network's earlier files have shown: its layers that int8 harms, or that int8 does not pay."""
        earlier = [file for file in self.files if file.proposal.network == proposal.network]
        float_layers = proposal.float_layers or next((file.float_layers for file in earlier if file.float_layers), ())
        has_int8 = any(file.runtime == self.shipper.int8_runtime for file in earlier)
        only_floats = proposal.network != START and bool(earlier) and not has_int8
        return replace(proposal, float_layers=float_layers, only_floats=only_floats)

    def measure(self, proposal: Proposal) -> None:
        """Make a proposal's files, time and judge them, and add them to `files` under the name of the running lever."""
        self.untried.pop(proposal, None)
        if any(file.proposal == proposal for file in self.files):
            return

        def work() -> list[Record]:
            model = self._models[proposal] = proposal.make()
            converted = self._with_known_formats(proposal)
            return on_main_alone(lambda: self.measurer.measure(converted, model, self.speedup_to_beat))

        began = time.monotonic()
        with operation("file", self.validation.count):
            records = self.record.computed_once(proposal, work)
        self._seconds_of_last_file = time.monotonic() - began
        for record in records:
            self.files.append(self._file(proposal, self.lever_name, record))
            log(describe_file(self.files[-1]))
        report_progress(f"{len(self.files)} files measured", seldom=True)
        best = [file.proposal for file in self.allowed_files()[:1]]
        self._models = {kept: model for kept, model in self._models.items() if kept in best}


Lever = Callable[[SearchState], Iterable[Proposal]]


def describe_file(file: MeasuredFile) -> str:
    """Write a measured file as one line."""
    proposal, (points, at_most) = file.proposal, file.estimate
    name = proposal.description if proposal.network == START else f"{proposal.network}, {proposal.description}"
    speed = f"{format_count(file.cost.macs)} MACs in {file.runtime} are {file.speedup:.2f}x as fast"
    loss = f"it loses about {points:.2f}, at most {at_most:.2f}" if math.isfinite(points) else "its outputs are useless"
    return f"{file.lever}: {name}: {speed}; {loss}; {'within' if file.is_within else 'over'} the bound"
