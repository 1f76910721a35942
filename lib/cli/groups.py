"""The groups of flags that several scripts have. A script changes a default with `parser.set_defaults`."""

from collections.abc import Collection

from ..data import BatchSpec
from ..profiling import BenchSpec
from ..schedulers import ScheduleSpec
from ..shipping import ShippingSpec
from ..tasks import TASKS, PretrainSpec, StartSpec
from ..training import LoopSpec, OptimizerSpec
from ..utils import values
from .parser import Parser, flag_adder, flag_fields
from .sweeps import RepeatSpec

HARMLESS = {"eval_batch_size", "test_curve"}  # flags that change no result, which any task may be given


def add_run_flags(parser: Parser) -> None:
    """Add the flags of every script: the recipe, the run folder, the seed and the device."""
    group = parser.add_argument_group("run")
    add = flag_adder(group)
    add("--config", str, None, "a YAML or JSON recipe of flag values; flags on the command line win", metavar="FILE")
    add("--out", values.path, None, "the run folder (default: runs/SCRIPT/TIME)")
    group.add_argument("--resume", action="store_true", help="continue the run in --out, or the last one started")
    group.add_argument("--overwrite", action="store_true", help="replace the run that is in --out")
    add("--seed", values.natural, 0, "seed of the initial weights, the data order and the augmentation")
    add("--device", values.device, "auto", "auto, cpu, cuda or cuda:N")


def add_task_flags(parser: Parser, tasks: Collection[str] = TASKS, without: Collection[str] = ()) -> None:
    """Add the flags for the starting weights, and those of these `TASKS`. One task's flag is refused in the others."""
    purpose = "the kind of model (default: that of the starting weights, or classifier)" if len(tasks) > 1 else None
    flag_adder(parser)("--task", tuple(tasks), None, purpose, common=False)
    parser.add_flags(StartSpec, *(TASKS[name].Spec for name in tasks), without=without)
    uses = {name: {part.name for _, part in flag_fields(TASKS[name].Spec, declared=False)} for name in tasks}
    for dest in sorted(set().union(*uses.values()) - set.intersection(*uses.values()) - HARMLESS):
        parser.add_condition(dest, needs=f"--task {'|'.join(name for name in tasks if dest in uses[name])}")


def add_training_flags(parser: Parser, used_with: str = "") -> None:
    """Add the flags for the loop, the batches, the optimiser and its schedule."""
    parser.add_flags(LoopSpec, BatchSpec, OptimizerSpec, ScheduleSpec, used_with=used_with)


def add_pruning_flags(parser: Parser, tasks: Collection[str] = ("classifier",)) -> None:
    """Add the flags that each of prune.py's commands has."""
    parser.add_flags(PretrainSpec, ShippingSpec, RepeatSpec, BenchSpec)
    add_task_flags(parser, tasks)
    add_training_flags(parser)
    add_run_flags(parser)
    parser.set_defaults(nesterov=True)
