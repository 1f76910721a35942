"""Train, fine-tune, evaluate or run an image classifier, on CIFAR or any other data.

python train_cifar.py --config recipes/cifar10-fast90.yaml
python train_cifar.py --dataset photos/ --init hf:timm/resnet18.a1_in1k --freeze-backbone
python train_cifar.py --init runs/train_cifar/latest/model.pt --predict new_photos/
python train_cifar.py --init hf:timm/resnet18.a1_in1k --evaluate imagenet/val
"""

from dataclasses import replace

import torch
from torch import nn

from lib import cli, distributed
from lib.classification import (
    confusion_size,
    evaluate,
    logits_of_split,
    predict,
    with_tta,
    write_answers,
    write_confusion,
    write_graph,
    write_label_answers,
)
from lib.cli import values
from lib.data import BatchSpec, Data, list_pictures, load_test_folder
from lib.export import open_export
from lib.layers import drop_masks, masks_of
from lib.models import MULTILABEL, Predictor
from lib.profiling import BenchSpec, benchmark
from lib.pruning import Masking
from lib.runs import Result, Run
from lib.schedulers import ScheduleSpec, build_schedule
from lib.tasks import (
    ObjectiveSpec,
    PictureSpec,
    PictureTask,
    Start,
    StartSpec,
    data_spec_for,
    map_score,
    picture_result,
    picture_tasks,
    read_start,
    start_of_export,
    trained_classifier,
)
from lib.training import DistillationSpec, LoopSpec, OptimizerSpec, build_optimizer, train
from lib.utils import UserError, describe_accuracy, is_export, is_user_code, log, wilson_interval

DEFAULT_MODEL = "resnet20"
TRAINING = "no --predict and no --evaluate"  # the condition of the flags that are for training


def flags() -> cli.Parser:
    """Declare this script's own flags, and add the shared groups."""
    parser = cli.Parser(__file__, __doc__)
    add = cli.flag_adder(parser.add_argument_group("classification"))
    add("--freeze-backbone", bool, False, "train only the last layer, and keep the BatchNorm statistics")
    add("--keep-masks", bool, True, "hold a pruned model's zeros at zero")
    add(
        "--tta",
        bool,
        False,
        "also report top1_tta, the accuracy with test-time flips and shifts",
        needs="--task classifier",
    )
    add("--evaluate-train", bool, False, "also measure accuracy on the unaugmented training images")
    add("--predict", values.path, None, "only classify these pictures and folders, with --init", nargs="+")
    add(
        "--evaluate",
        values.path,
        None,
        "only score --init on this folder of classes, or table of labels",
        metavar="DIR",
        needs="no --predict",
    )
    parser.add_flags(ObjectiveSpec, cli.RepeatSpec, BenchSpec, used_with=TRAINING)
    parser.add_flags(DistillationSpec, used_with="--teacher")
    cli.add_task_flags(parser, picture_tasks())
    cli.add_training_flags(parser, used_with=TRAINING)
    cli.add_run_flags(parser)
    parser.add_condition("freeze_backbone", "keep_masks", "evaluate_train", "test_curve", used_with=TRAINING)
    parser.add_condition("dataset", "limit_train", "val_fraction", "test_fraction", used_with=TRAINING)
    parser.set_defaults(fold_weights=False)
    return parser


def score_on_test(args: cli.Args, model: Predictor, data: Data, run: Run, val_top1: float | None = None) -> Result:
    """Score a model on the test images, and write its confusion matrix. --evaluate also gets each picture's answer."""
    test = evaluate(model, data.test, args.eval_batch_size, confusion_size(data.classes), bool(args.evaluate))
    write_answers(test, data, run)
    write_confusion(test, data.classes, run)
    result = picture_result(model, data, test, {"val_top1": val_top1})
    if args.tta:
        result["top1_tta"] = evaluate(with_tta(model, data.flips), data.test, args.eval_batch_size).top1
        interval = wilson_interval(result["top1_tta"], test.images * test.independent_share)
        log(f"with test-time augmentation, top1 {describe_accuracy(result['top1_tta'], test.images, interval)}")
    return result


def score_labels_on_test(args: cli.Args, model: Predictor, data: Data, run: Run) -> Result:
    """Score a multi-label model on the test images, and write each picture's answer."""
    logits, labels, places = logits_of_split(model, data.test, args.eval_batch_size)
    write_label_answers(model.card, logits, data, places, run)
    return picture_result(model, data, map_score(model, data.test, logits, labels), {})


def load_task(args: cli.Args, start: Start, device: torch.device) -> PictureTask:
    """Load the data. Fine-tuning holds out a tenth, on which the start competes with the epochs."""
    kind = picture_tasks()[args.task]
    if start.weights and args.epochs and not args.chosen("val_fraction"):
        task = kind(args.replace(val_fraction=0.1).fill(kind.Spec), start, device, keep_absent_classes=False)
        if task.data.val:  # otherwise the start has learnt from that tenth
            args.set_defaults(val_fraction=0.1)
            return task
    return kind(args.fill(kind.Spec), start, device, keep_absent_classes=not args.epochs)


@cli.repeatable
def train_classifier(args: cli.Args) -> Result:
    """Train one classifier, and test its best epoch."""
    device = distributed.start(args.device)
    start = read_start(args.fill(StartSpec, default_model=DEFAULT_MODEL), picture_tasks())
    args.set_defaults(**start.defaults)  # such as the split that its weights were trained on
    task = load_task(args, start, device)
    model, batches, data = task.starting_model(needs_accuracy=False), task.batches(args.fill(BatchSpec)), task.data

    is_trained, chosen = start.is_trained(model), args.chosen("optimizer", "lr")
    sgd_lr = 0.01 if is_trained else 0.1
    args.set_defaults(
        **task.optimizer_defaults(
            model, batches, args.epochs, chosen, sgd_lr, is_trained, keeps_statistics=not args.arch
        )
    )
    if not args.keep_masks:
        drop_masks(model.net)
    if args.freeze_backbone:
        if start.weights is None and not is_user_code(args.model or ""):  # a user's function may load weights itself
            raise UserError("--freeze-backbone would freeze random weights; give --init or --pretrained")
        model.freeze_backbone()

    # Any function from a batch's logits and labels to its mean loss will do. Other tasks bring their own.
    criterion = task.criterion(model) or nn.CrossEntropyLoss(label_smoothing=args.label_smoothing)
    objective = task.objective(criterion)  # with --mixup, --l1 and --teacher
    method = Masking() if masks_of(model.net) else None  # holds a pruned model's zeros at zero
    if method:
        method.attach(model)
    optimizer = build_optimizer(model, args.fill(OptimizerSpec))
    schedule = build_schedule(args.fill(ScheduleSpec), len(batches))
    loop = args.fill(LoopSpec, keep_start=is_trained and bool(data.val))

    fits_head = is_trained and model.card.untrained_head
    run = cli.open_run(args, data, makes_model=loop.trains or fits_head)
    if args.bench:
        return run.finish(benchmark(args.fill(BenchSpec), model, objective, batches, optimizer, schedule, loop, method))
    write_graph(model, run)
    metrics: Result = {}
    if fits_head:
        task.fit_head(model)
    if is_trained and args.epochs:
        metrics = task.measure("start", model)

    def validate(model: Predictor) -> dict[str, float]:
        """An epoch's metrics. The loop keeps the epoch of the best val_top1, or else the last."""
        clean = task.evaluate(model, data.train).metrics("clean_train_") if args.evaluate_train else {}
        return task.validate(model) | clean

    best = train(model, objective, batches, optimizer, schedule, loop, run, evaluate=validate, method=method)

    if args.task == "classifier":
        result = score_on_test(args, best.model, data, run, best.row.get("val_top1"))
    else:
        result = task.result(best.model, best.row.get(task.val_key))
    result |= metrics | best.timing
    result |= {key: value for key, value in best.row.items() if key == "epoch" or key.startswith("clean_train_")}
    return run.finish(result)


def main(args: cli.Args) -> Result:
    """Train a classifier, or only score one with --evaluate, or only run one with --predict."""
    if not args.predict and not args.evaluate:
        return train_classifier(args)
    device, spec = distributed.start(args.device), args.fill(PictureSpec)
    start_spec = args.fill(StartSpec, dataset=args.evaluate, teacher=None)
    tasks = picture_tasks() if args.predict else ["classifier", MULTILABEL]  # --evaluate takes classes
    file = open_export(args.init, "classifier", is_scored=not args.predict) if is_export(args.init) else None
    start = start_of_export(start_spec, file, tasks) if file else read_start(start_spec, tasks)
    args.set_defaults(task=start.task_name)

    if args.predict:
        model, pictures = trained_classifier(spec, start, device, file=file), list_pictures(args.predict)
        run = cli.open_run(args, aside=True)
        return run.finish(predict(model, pictures, run.folder / "predictions.csv", args.eval_batch_size, args.tta))
    data = load_test_folder(data_spec_for(replace(spec.data, dataset=args.evaluate), start), device)
    model = trained_classifier(spec, start, device, data, file)
    run = cli.open_run(args, data, aside=True)
    log(f"scoring {model.card.name} on {len(data.test)} pictures, with {data.view.describe()}")
    if start.task_name == MULTILABEL:
        return run.finish(score_labels_on_test(args, model, data, run))
    return run.finish(score_on_test(args, model, data, run))


if __name__ == "__main__":
    cli.launch(flags(), main)
