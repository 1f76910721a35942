"""The table of tasks. To add one, subclass PictureTask and give it a line in TASKS."""

from collections.abc import Collection
from dataclasses import asdict

from .. import distributed
from ..data import dataset_key, is_multilabel
from ..models import MULTILABEL, Model, Weights, read_weights, refuse_detector, starting_weights
from ..utils import UserError
from .classifier import ClassifierTask
from .detector import DetectorTask
from .multilabel import MultiLabelTask
from .pictures import PictureTask
from .task import Start, StartSpec, Task

TASKS: dict[str, type[Task]] = {"classifier": ClassifierTask, MULTILABEL: MultiLabelTask, "detector": DetectorTask}


def picture_tasks() -> dict[str, type[PictureTask]]:
    """Return those of TASKS that give one row of outputs for each picture."""
    return {name: task for name, task in TASKS.items() if issubclass(task, PictureTask)}


def implied_task(spec: StartSpec, weights: Weights | None) -> str:
    """Return the task of the weights. Where that is classification, a table of several labels a picture changes it."""
    name, dataset = weights.task if weights else "classifier", spec.dataset
    if name != "classifier" or not dataset or dataset_key(dataset) != "folder":
        return name
    earlier = [weights.split] if weights else []
    return MULTILABEL if distributed.on_main(lambda: is_multilabel(dataset, spec.columns, earlier)) else name


def read_start(spec: StartSpec, tasks: Collection[str] = ("classifier",)) -> Start:
    """Read the starting weights and the teacher's, and find their task among these. All ranks must call it."""
    weights = starting_weights(spec.init, spec.pretrained, spec.model, spec.class_names)
    name = spec.task or implied_task(spec, weights)
    if name != "detector" or name not in tasks:
        refuse_detector(weights)
    if name not in tasks:
        source = spec.init if weights and weights.task == name else spec.dataset
        raise UserError(f"{source} is for the task {name}, and this run needs one for {', '.join(tasks)}")
    return Start(spec, name, TASKS[name], weights, read_weights(spec.teacher) if spec.teacher else None)


def start_of_export(spec: StartSpec, file: Model, tasks: Collection[str]) -> Start:
    """Return the start of a run that only scores or runs an export."""
    weights = Weights(spec.init or "", {}, asdict(file.card))
    if weights.task not in tasks:
        raise UserError(f"{spec.init} is for the task {weights.task}, and this run needs one for {', '.join(tasks)}")
    return Start(spec, weights.task, TASKS[weights.task], weights)
