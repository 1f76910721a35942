"""Train, evaluate or run the RetinaFace face detector (Deng et al. 2020).

    python train_retinaface.py --labels widerface/train/label.txt --backbone-init mobilenetV1X0.25_pretrain.tar
    python train_retinaface.py --init model.pt --evaluate widerface/val --ground-truth widerface/ground_truth
    python train_retinaface.py --init model.pt --labels faces/data.yaml --evaluate faces/data.yaml    # or COCO, or VOC
    python train_retinaface.py --init model.pt --detect photos/
    python train_retinaface.py --predictions folder/ --ground-truth widerface/ground_truth

With a detector as --init, and --evaluate or --detect, it trains only if --labels or --epochs asks for that.
--epochs and --batch-size default to 250 and 32, or to 100 and 24 for resnet50. The warm-up is a fiftieth of training.
--lr defaults to 0.001, or to 0.0001 for a trained detector.
"""

from dataclasses import replace
from typing import Any

from lib import cli, detection, distributed
from lib.checkpoint import save_model
from lib.cli import values
from lib.data import BatchSpec, ColumnSpec, list_pictures
from lib.export import open_export
from lib.layers import masks_of
from lib.models import Detector, Weights, read_weights, to_device
from lib.profiling import count
from lib.pruning import Masking
from lib.runs import Result, Run
from lib.schedulers import ScheduleSpec, build_schedule
from lib.tasks import DetectorTask, Start, StartSpec, face_spec_for
from lib.training import MANY_IMAGES, LoopSpec, OptimizerSpec, build_optimizer, train
from lib.utils import UserError, is_export, log

LR, FINE_TUNING_LR = 1e-3, 1e-4
CLASSIFIER_FLAGS = ("model", "pretrained", "classes", "check_start", "fold_weights", "view_rule", *vars(ColumnSpec()))


def flags() -> cli.Parser:
    """Declare this script's own flags, and add the shared groups."""
    parser, number = cli.Parser(__file__, __doc__), values.positive_int
    add = cli.flag_adder(parser.add_argument_group("detector"))
    add("--backbone", tuple(detection.BACKBONES), None, "feature network (default: the weights', or mobilenet0.25)")
    add("--init", values.source, None, "starting weights of a detector or a backbone: a file or a run folder")
    add(
        "--backbone-init",
        values.source,
        None,
        "starting weights of which only the backbone is taken",
        needs="no --init",
    )
    add("--prior-sizes", number, None, "sides of the priors, finest first (default: 16 32 64 128 256 512)", nargs="+")
    add("--image-size", values.pixels, None, "side of the training crops (default: --init's, 640, or 840 for resnet50)")
    add("--keep-every", number, None, "also keep the model of every N-th epoch, in epochs/")
    add("--detect", values.path, None, "draw and list the faces in these pictures and folders", nargs="+")
    add("--min-score", values.fraction, 0.6, "lowest score of a face that --detect reports", used_with="--detect")
    add("--predictions", values.path, None, "only score this folder of prediction files, with no model")
    add("--task", ("detector",), "detector", None)
    parser.add_flags(detection.FaceSpec, LoopSpec, OptimizerSpec, ScheduleSpec)
    parser.add_flags(BatchSpec, without=("augment", "shift", "padding", "flip", "early_size", "early_epochs"))
    parser.add_flags(StartSpec, without=CLASSIFIER_FLAGS)
    cli.add_run_flags(parser)
    parser.add_condition(
        "init", "backbone_init", "labels", "detect", "epochs", "limit_eval", "test_scale", needs="no --predictions"
    )
    parser.add_condition("evaluate", needs="no --predictions or no --ground-truth")
    parser.shown |= {"labels", "evaluate", "categories", "ground_truth", "test_scale"}
    parser.set_defaults(epochs=None, batch_size=None, lr=None, warmup_epochs=None)
    return parser


def build_model(args: cli.Args, weights: Weights | None) -> Detector:
    """Return a detector: fresh, on a pretrained backbone, or with all its weights."""
    sizes, each = args.prior_sizes, len(args.prior_sizes or ()) // 3
    if sizes and len(sizes) % 3:
        raise UserError("--prior-sizes needs equally many for each of the three levels, such as 16 32 64 128 256 512")
    levels = [sizes[level * each : (level + 1) * each] for level in range(3)] if sizes else None
    only_backbone = bool(args.backbone_init)
    return detection.starting_detector(weights, args.backbone, args.image_size, levels, args.seed, only_backbone)


def load_training_faces(args: cli.Args, start: Start, model: Detector, is_trained: bool) -> detection.FaceData:
    """Load --labels. Fine-tuning holds out a tenth, on which the start competes with the epochs."""
    spec, size, device = face_spec_for(args.fill(detection.FaceSpec), start), model.card.image_size, model.mean.device
    if is_trained and not args.chosen("val_fraction"):
        data = detection.load_faces(replace(spec, val_fraction=0.1), size, device)
        if data.val:  # otherwise the start has learnt from that tenth
            return data
    return detection.load_faces(spec, size, device)


def train_detector(
    args: cli.Args, model: Detector, data: detection.FaceData, is_trained: bool, test: detection.TestSet | None
) -> tuple[Detector, Run, Result]:
    """Train on --labels. Returns the best epoch's model, the run, which is still open, and the result so far."""
    model.card = replace(model.card, split=data.split)
    published = detection.BACKBONES[model.card.options["backbone"]]
    args.set_defaults(batch_size=min(published.batch_size, len(data.train)), epochs=published.epochs)
    args.set_defaults(warmup_epochs=args.epochs / 50)
    batches = detection.FaceBatches(data, args.fill(BatchSpec))
    held_out = detection.TestSet.of(data.val, args.test_scale)

    objective = detection.Detection(detection.MultiBoxLoss(model.priors))
    method = Masking() if masks_of(model.net) else None  # holds a pruned model's zeros at zero
    if method:
        method.attach(model)
    optimizer = build_optimizer(model, args.fill(OptimizerSpec))
    schedule = build_schedule(args.fill(ScheduleSpec), len(batches))
    loop = args.fill(LoopSpec, keep_start=is_trained and bool(data.val))

    run = cli.open_run(args, data, makes_model=loop.trains)
    log(f"{model.card.name}; {data.describe()}; {distributed.world_size()} process(es) on {data.device.type}")
    start = {f"start_{test.metric}": test.score(model)[test.metric]} if is_trained and test and test.truths else {}
    distributed.on_main(lambda: detection.draw_batch(*next(batches.epoch(0)), run.folder / "batch.png"))

    def keep_epoch(model: Detector, row: dict[str, float]) -> None:
        if args.keep_every and row["step"] % (args.keep_every * len(batches)) == 0:
            (run.folder / "epochs").mkdir(exist_ok=True)
            save_model(model, run.folder / "epochs" / f"epoch-{row['epoch']}.pt")

    best = train(
        model,
        objective,
        batches,
        optimizer,
        schedule,
        loop,
        run,
        evaluate=held_out.validate,
        method=method,
        each_epoch=keep_epoch,
    )
    metrics = {key: value for key, value in best.row.items() if key.endswith("loss") or key in ("val_ap", "epoch")}
    return best.model, run, metrics | start | best.timing


def score_predictions(args: cli.Args) -> Result:
    """Score the files of --predictions, which any detector may have written."""
    score = detection.score_files(args.predictions, args.ground_truth, args.evaluate, args.categories)
    run = cli.open_run(args, aside=True)
    result = score(run.folder)
    log(detection.describe_scores(result))
    return run.finish(result)


def detect_and_score(
    args: cli.Args, model: Any, pictures: list[str], test: detection.TestSet | None, run: Run
) -> Result:
    """Run a detector on the pictures of --detect, and score it on the test set."""
    result = detection.detect_and_draw(model, pictures, args.test_scale, args.min_score, run.folder) if pictures else {}
    if test:
        result |= (scores := test.score(model, run.folder))
        log(detection.describe_scores(scores))
    return result


def main(args: cli.Args) -> Result:
    """Train a detector if that is asked for, then run it on --detect and score it on --evaluate."""
    device = distributed.start(args.device)
    if args.origin.saved.get("epochs") and not args.epochs:
        raise UserError("a resume with --epochs 0 would lose the training; to evaluate it, give the run as --init")
    if args.predictions:
        return score_predictions(args)
    pictures, source = list_pictures(args.detect or ()), args.init or args.backbone_init
    if is_export(args.init) and (args.evaluate or pictures) and not (args.epochs or args.labels):
        file = open_export(args.init, "detector", is_scored=bool(args.evaluate)).to(device)
        test = detection.load_unseen_test_set(args.fill(detection.FaceSpec), file.card.split) if args.evaluate else None
        run = cli.open_run(args, aside=True)
        return run.finish(detect_and_score(args, file, pictures, test, run))
    weights = read_weights(source) if source else None
    start = Start(args.fill(StartSpec), "detector", DetectorTask, weights)
    args.set_defaults(**start.split)  # that its weights were trained on
    model = to_device(build_model(args, weights), device, args.sync_bn)

    asked_to_train = args.epochs or (args.epochs is None and (args.labels or args.backbone_init))
    is_trained = bool(args.init and weights and weights.is_detector)
    if asked_to_train or not (args.evaluate or pictures):
        data = load_training_faces(args, start, model, is_trained)
        test = detection.load_unseen_test_set(args.fill(detection.FaceSpec), data.split) if args.evaluate else None
        if is_trained and not args.chosen("lr") and len(data.train) < MANY_IMAGES:
            args.set_defaults(freeze_batchnorm=True)  # a few pictures' statistics would undo what it knows
        args.set_defaults(val_fraction=data.split["val_fraction"], lr=FINE_TUNING_LR if is_trained else LR)
        model, run, result = train_detector(args, model, data, is_trained, test)
    elif is_trained:
        if weights and weights.card and args.prior_sizes:
            raise UserError("leave out --prior-sizes: the model's boxes are relative to its own priors")
        test = (
            detection.load_unseen_test_set(args.fill(detection.FaceSpec), model.card.split) if args.evaluate else None
        )
        run, result = cli.open_run(args, aside=True), {}
        if not pictures:  # this also turns foreign weights into a model file
            distributed.on_main(lambda: save_model(model, run.folder / "model.pt"))
    else:
        raise UserError("there is no trained detector to run; give --init MODEL, or --labels to train one first")

    result |= count(model.eval(), model.example())
    return run.finish(result | detect_and_score(args, model, pictures, test, run))


if __name__ == "__main__":
    cli.launch(flags(), main)
