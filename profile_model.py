"""Measure, compare and export models. A MODEL is a model file, a run folder, other weights with --model, or a name.

python profile_model.py resnet50
python profile_model.py runs/train_cifar/latest runs/prune/latest --dataset cifar10 --batch-size 64
python profile_model.py runs/prune/latest --dataset cifar10 --export int8 openvino-int8 --max-drop 0.5
python profile_model.py unet.py:UNet --input-shape 3 256 256 --export onnx
python profile_model.py --results runs/prune runs/train_cifar/latest
"""

from collections.abc import Iterator
from pathlib import Path

import torch

from lib import cli, distributed
from lib.cli import values
from lib.data import SplitSpec
from lib.export import ExportSpec, as_traced, has_vnni, write_exports
from lib.profiling import (
    TimedModel,
    TimingSpec,
    compare,
    count,
    cpu_name,
    log_batches,
    log_comparison,
    log_layers,
    on_threads,
    plot_comparison,
    plot_layers,
    profile_layers,
)
from lib.runs import read_results, write_results
from lib.shipping import ShippingSpec, report_comparison
from lib.tasks import (
    LOSS_TERM_FLAGS,
    ProfiledModel,
    ProfileSpec,
    StartSpec,
    load_profiled_models,
    read_model_weights,
    shared_split,
)
from lib.utils import Figures, UserError, log, warn, write_csv, write_json

# Of the flags that ProfileSpec has through its parts, those that are for training.
TRAINING_FLAGS: tuple[str, ...] = (
    "label_smoothing",
    *LOSS_TERM_FLAGS,
)
TRAINING_FLAGS += ("temperature", "test_curve", "sync_bn", "fold_weights", "view_rule")


def flags() -> cli.Parser:
    """Declare this script's own flags, and add the shared groups."""
    parser, number = cli.Parser(__file__, __doc__), values.positive_int
    parser.usage = "%(prog)s MODEL... [flags]"
    add = cli.flag_adder(parser.add_argument_group("profile"))
    add("models", values.model_or_file, None, "the models; ratios are to the first", nargs="*", metavar="MODEL")
    add("--seconds", values.positive, 1.0, "seconds of timing for each model and export", needs="no --results")
    add("--threads", number, 1, "CPU threads on which every runtime is timed", needs="no --results")
    add("--results", values.path, None, "only gather the finished runs in these folders into tables", nargs="+")
    add, int8 = cli.flag_adder(parser.add_argument_group("export")), "--export int8|openvino-int8"
    bound = "keep the costliest layers in floats until int8 loses at most so much top-1 or AP on held-out images"
    add("--max-drop", values.non_negative, 1.0, bound, metavar="POINTS", needs=int8)
    add("--weight-bits", int, 7, "of int8's weights; 8 is wrong on x86 without VNNI", choices=(7, 8), needs=int8)
    add(
        "--nms",
        bool,
        False,
        "end a detector's graph in the threshold and NMS",
        needs="--export and no --export pt2|ncnn",
    )
    add("--min-score", values.fraction, 0.6, "lowest score of a face that --nms returns", needs="--nms")
    parser.add_flags(ProfileSpec, without=(*TRAINING_FLAGS, "data_dir"), needs="no --results")
    parser.add_flags(ShippingSpec, without=vars(TimingSpec()), needs="no --results")
    parser.add_flags(SplitSpec)  # what is left of it, --data-dir, does no harm with --results
    cli.add_run_flags(parser)
    parser.set_defaults(dataset=None)
    return parser


def profile_one(profiled: ProfiledModel, args: cli.Args, folder: Path, alone: bool) -> list[TimedModel]:
    """Profile, export and score one model. Returns it and its exports, ready to be timed."""
    model, card = profiled.model, profiled.model.card
    log(f"{profiled.name}: {card.name}, at {'x'.join(map(str, model.example().shape[1:]))}")
    with on_threads(args.threads):
        layers = profile_layers(model, profiled.batches, folder / "trace.json")
    cost = count(model, model.example())
    log_layers(layers.rows, screen=alone)
    write_csv(folder / "layers.csv", layers.rows)
    plot_layers(layers.rows, folder / "layers.png")
    times = {"profiled_ms": layers.profiled_ms, "layers_ms": sum(row["self_cpu_ms"] for row in layers.rows)}
    log(f"a pass takes {layers.profiled_ms:.3g} ms under the profiler, which slows it", screen=alone)

    row: Figures = {"model": profiled.name, "format": "pytorch", "device": model.mean.device.type}
    row |= {"image_size": card.image_size or None, "params": cost["params"], "macs": cost["macs"]}
    model_figures = cost | times | {"file_bytes": profiled.file_bytes, "peak_memory_bytes": layers.peak_memory_bytes}
    entries = [TimedModel(model, profiled.batches, row | model_figures | profiled.score(model))]
    try:
        for entry in export_one(profiled, args, folder, row) if args.export else ():
            entries.append(entry)
    except UserError as error:
        if alone:
            raise
        entries[0].row["export_failure"] = str(error)
        warn(f"{profiled.name} goes on without its other exports: {error}")
    return entries


def export_one(profiled: ProfiledModel, args: cli.Args, folder: Path, row: Figures) -> Iterator[TimedModel]:
    """Write, check and score each export of one model. `row` has what they share with it."""
    model = profiled.model
    min_score = args.min_score if args.nms else None
    max_drop = args.max_drop if profiled.held_out or profiled.held_out_accuracy else None
    spec = ExportSpec(args.weight_bits, max_drop, profiled.held_out_accuracy, min_score, profiled.held_out)
    batches = [as_traced(images, model.card) for images in profiled.batches]
    for export in write_exports(model, args.export, folder, profiled.batches, profiled.calibration, spec):
        export_figures = {
            "format": export.kind,
            "device": "cpu",
            "file": str(export.path),
            "export_error": export.error,
        }
        scores = profiled.score(export.before_nms or export.model)  # AP needs the faces below the threshold too
        yield TimedModel(export.model, batches, row | export_figures | export.facts | scores, export.before_nms)


def profile_all(args: cli.Args, device: torch.device) -> None:
    """Profile each model, time them all in turns, and write the comparison."""
    words = [*([args.init] if args.init else []), *(args.models or [])]
    all_weights = read_model_weights(words, args.fill(StartSpec))
    args.set_defaults(**shared_split(all_weights, args.dataset))
    models = load_profiled_models(words, all_weights, args.fill(ProfileSpec), device)
    if args.nms and any(profiled.model.task != "detector" for profiled in models):
        raise UserError("leave out --nms: it is for a face detector")
    run, alone = cli.open_run(args, makes_model=False), len(models) == 1
    folders = [run.folder if alone else run.subfolder(f"model-{number + 1}") for number in range(len(models))]
    groups = [profile_one(profiled, args, folder, alone) for profiled, folder in zip(models, folders, strict=True)]

    entries = [entry for group in groups for entry in group]
    with on_threads(args.threads):
        remarks = compare(entries, args.seconds)
    rows = [entry.row for entry in entries]
    for profiled, group, folder in zip(models, groups, folders, strict=True):
        if profiled.is_on_test_images:
            write_csv(folder / "batches.csv", [row for entry in group for row in log_batches(entry, profiled.labels)])
        result = group[0].row | {"exports": {entry.row["format"]: entry.row for entry in group[1:]}}
        if not alone:
            write_json(folder / "result.json", result)
    write_csv(run.folder / "models.csv", rows)
    if len(rows) > 1:
        plot_comparison(rows, run.folder / "models.png")

    threads, exports = args.threads, "; exports run on the CPU" * bool(args.export and device.type != "cpu")
    log(f"\nat batch {args.batch_size} on {device.type}, with {threads} thread(s), timed in turns{exports}")
    if args.export:
        log(f"the processor has {'' if has_vnni() else 'no '}AVX-512 VNNI; all floats are float32")
    log_comparison(rows)
    remarks += [f"{row['model']} is not exported: {row['export_failure']}" for row in rows if "export_failure" in row]
    for remark in remarks:
        log(remark)
    machine = {"cpu": cpu_name(), "threads": threads, "vnni": has_vnni()}
    found = machine | {"models": rows, "remarks": remarks}
    if len(rows) > 1:
        found["fastest"] = report_comparison([*zip(models, groups, strict=True)], machine, args.thumbnails, run)
    run.finish((result if alone else {}) | found)


def gather_results(args: cli.Args) -> None:
    """Write the tables and the plot of the finished runs in --results."""
    if args.models:
        raise UserError(f"--results measures no model; leave out {args.models[0]}, or put it after --results")
    runs = read_results(*args.results)
    run = cli.open_run(args, aside=True)
    write_results(runs, run.folder)
    log(f"results.csv, results.md, results.tex and results.png are in {run.folder}")
    run.finish({"runs": len(runs)})


def main(args: cli.Args) -> None:
    """Profile the models, or gather results, on rank 0."""
    args.check_unused()  # before any model is loaded
    if args.results:
        distributed.start("cpu")
        return distributed.on_main(distributed.alone()(lambda: gather_results(args)))
    if not args.models and not args.init and args.model:
        args.models = [args.model]
    if not args.models and not args.init:
        if args.names:
            raise UserError("--names has taken all the words after it; put the models first")
        raise UserError("give a model file, a run folder such as runs/prune/latest, or a name such as resnet20")
    device = distributed.start(args.device)
    if distributed.world_size() > 1:
        log("rank 0 measures alone, since the others would disturb it")
    distributed.on_main(distributed.alone()(lambda: profile_all(args, device)))


if __name__ == "__main__":
    cli.launch(flags(), main)
