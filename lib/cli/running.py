"""What --out, --resume and --bench do to a script's main function."""

import json
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from .. import distributed
from ..data import Data, TrainingBatches, describe_change, summarise
from ..detection import FaceData
from ..models import Model
from ..profiling import bench_inference, bench_training
from ..runs import Result, Run
from ..schedulers import Schedule
from ..training import Method, Objective, StepSpec
from ..utils import UserError, log, migrate_summary, read_checkpoint, write_json
from .args import Args
from .pruning_flags import pretrain_epochs_of
from .specs import loop_spec
from .unused_flags import warn_of_unused_flags


def _refuse_other_data(folder: Path, summary: dict[str, Any]) -> None:
    """A run of release 0.1 has no data.json, but its model names the classes."""
    if (folder / "data.json").is_file():
        before = migrate_summary(json.loads((folder / "data.json").read_text()))
    elif (folder / "model.pt").is_file():
        before = {"classes": read_checkpoint(folder / "model.pt", "model")["card"]["classes"]}
    else:
        return
    if change := describe_change(before, summary):
        raise UserError(f"the data have changed since this run began ({change}); restore them, or start a new run")


def _may_make_model(args: Args) -> bool:
    """Whether the flags train a model, or prune a trained one."""
    flags = vars(args)
    if flags.get("bench") or flags.get("sensitivity") or flags.get("stage") == "verify":
        return False
    trains = flags.get("epochs") != 0 and flags.get("max_steps") != 0
    return trains or ("pretrain_epochs" in args and bool(args.init or args.pretrained or pretrain_epochs_of(args)))


def open_run(args: Args, data: Data | FaceData | None = None, *, aside: bool = False, makes_model: bool = True) -> Run:
    """Claim the run folder. Do it after the flags are checked, so that a mistake leaves nothing behind.

    The run notes its `data`, and a resume is refused if they have changed.
    An `aside`, such as a prediction, does not move the link `latest`. Only a run that `makes_model` may replace
    a trained one.
    """
    if args.open_inner:
        return args.open_inner(args, data)
    if not args.saved:  # a resumed run's settings also hold the defaults that its model set
        warn_of_unused_flags(args, data)
    summary = data and distributed.on_main(data.summary if isinstance(data, FaceData) else lambda: summarise(data))
    if summary and args.saved:
        distributed.on_main(lambda: _refuse_other_data(Path(args.out), summary))
    how = {"resume": args.resume, "overwrite": args.overwrite, "aside": aside, "script_file": args.script_file}
    run = Run(args.script, args.out, args.settings(), makes_model=makes_model and _may_make_model(args), **how)
    if summary:
        distributed.on_main(lambda: write_json(run.folder / "data.json", summary))
    return run


def benchmark(
    args: Args,
    model: Model,
    objective: Objective,
    batches: TrainingBatches,
    optimizer: Optimizer,
    schedule: Schedule,
    method: Method | None = None,
    spec: StepSpec | None = None,
) -> Result:
    """Return the throughput that --bench asks for: of training steps under an attached method, or of inference."""
    if args.bench == "train":
        spec = spec or loop_spec(args)
        result = bench_training(model, objective, batches, optimizer, schedule, spec, args.bench_steps, method)
    else:
        test, size = batches.data.test, batches.batch_size
        result = bench_inference(model, test, size, args.precision, args.compile, args.bench_steps)
    log(f"{result['images_per_second']:.0f} images/s; waiting for data: {result['data_wait_percent']:.1f}%")
    return result
