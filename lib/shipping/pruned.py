"""The end of every pruning command."""

from collections.abc import Mapping

from torch import Tensor

from .. import pruning
from ..export import RUNTIMES, ExportSpec, any_int8
from ..models import Model
from ..profiling import NO_FASTER, why_smaller_is_no_faster
from ..pruning import Examples
from ..runs import Result, Run
from ..tasks import Task
from ..utils import log
from .shipper import INT8_IMAGES, Shipper

FLOAT_CHECK_IMAGES = 4  # on which a file in floats is checked


def ship_pruned(
    shipper: Shipper, model: Model, result: Result, run: Run, scores: Mapping[str, Tensor] | None = None
) -> Result:
    """Write a pruned model's file, tables and report, and return the whole result. All ranks must call it.

    `result` has the test's keys and, if the start was trained, its score. `scores` are those that chose the masks.
    """
    task, start, runtime = shipper.task, shipper.start, shipper.stopwatch.runtime
    assert isinstance(task, Task)
    result = result | pruning.report_savings(start, model, run.folder, scores)
    examples = (
        task.examples(INT8_IMAGES) if any_int8([runtime]) else Examples(task.data.calibration(FLOAT_CHECK_IMAGES))
    )
    has_budget = "max_latency_ms" in result  # which was timed with every layer of int8 in integers
    has_accuracy = None not in (result.get(f"start_{task.test_metric}"), result[task.test_metric])
    spec = (
        ExportSpec(max_drop=None, float_layers=[]) if has_budget else ExportSpec(max_drop=1.0 if has_accuracy else None)
    )
    shipped, changes = shipper.ship(model, run.folder, examples, spec, has_accuracy=has_accuracy)
    if has_budget:  # the machine's speed may have drifted since the budget was set
        shipped |= {"latency_ms": result["start_latency_ms"] / shipped["speedup"]}
    result |= {key: value for key, value in shipped.items() if key not in result}
    where = f"at batch {shipper.stopwatch.batch_size} in {RUNTIMES[result['runtime']].describe()}"
    log(f"measured latency {result['latency_ms']:.3g} ms {where}, against {result['start_latency_ms']:.3g} ms before")
    if result["speedup"] < NO_FASTER:
        log(f"it is no faster than its start: {why_smaller_is_no_faster(start, model, result['runtime'])}")
    shipper.report(run, model, result, changes)
    return result
