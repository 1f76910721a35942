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
    classifier_result,
    confusion_size,
    describe_result,
    evaluate,
    evaluate_splits,
    fit_linear_probe,
    predict,
    with_tta,
    write_confusion,
    write_graph,
)
from lib.cli import values
from lib.data import Data, list_pictures, load_data, load_test_folder
from lib.layers import drop_masks, masks_of
from lib.models import Classifier, Weights, loads_own_weights, starting_model, starting_weights, to_device
from lib.pruning import Masking
from lib.runs import Result, Run
from lib.schedulers import build_schedule
from lib.training import build_optimizer, train
from lib.utils import UserError, describe_accuracy, is_user_code, log

DEFAULT_MODEL = "resnet20"
# The flags that --predict and --evaluate use. The others are for training.
RUN_FLAGS = {
    "config",
    "out",
    "overwrite",
    "resume",
    "data_dir",
    "device",
    "local_rank",
    "eval_batch_size",
    "workers",
    "tta",
}
MODEL_FLAGS = {"init", "pretrained", "model", "batchnorm", "shortcut", "widths", "arch", "space", "emb_size"}
VIEW_FLAGS = {"image_size", "crop_fraction", "interpolation", "mean", "std"}


def flags() -> cli.Parser:
    """Declare this script's own flags, and add the shared groups."""
    parser = cli.Parser(__file__, __doc__)
    add = cli.flag_adder(parser.add_argument_group("classification"))
    add("--freeze-backbone", bool, False, "train only the last layer, and keep the BatchNorm statistics")
    add("--keep-masks", bool, True, "hold a pruned model's zeros at zero")
    add("--tta", bool, False, "also report top1_tta, the accuracy with test-time flips and shifts")
    add("--evaluate-train", bool, False, "also measure accuracy on the unaugmented training images")
    add("--predict", values.path, None, "only classify these pictures and folders, with --init", nargs="+")
    add("--evaluate", values.path, None, "only score --init on every picture of this folder of classes", metavar="DIR")
    cli.add_model_flags(parser, DEFAULT_MODEL)
    cli.add_head_flags(parser)
    cli.add_objective_flags(parser)
    cli.add_repeat_flags(parser)
    cli.add_data_flags(parser)
    cli.add_training_flags(parser)
    cli.add_run_flags(parser)
    return parser


def score_on_test(args: cli.Args, model: Classifier, data: Data, run: Run, val_top1: float | None = None) -> Result:
    """Score a model on the test images, and write its confusion matrix."""
    test = evaluate(model, data.test, args.eval_batch_size, confusion_size(data.classes))
    write_confusion(test, data.classes, run)
    result = classifier_result(model, data, test, val_top1)
    if args.tta:
        result["top1_tta"] = evaluate(with_tta(model, data.flips), data.test, args.eval_batch_size).top1
        log(f"with test-time augmentation, top1 {describe_accuracy(result['top1_tta'], test.images)}")
    log(describe_result(result))
    return result


def load_training_data(args: cli.Args, weights: Weights | None, device: torch.device) -> tuple[cli.Args, Data]:
    """Return the flags and the data. Fine-tuning holds out a tenth, on which the start competes with the epochs."""
    if weights and args.epochs and args.is_open("val_fraction"):
        holding_out = args.with_defaults(val_fraction=0.1)
        data = load_data(cli.data_spec(holding_out, weights, keep_absent_classes=False), device)
        if data.val:  # otherwise the start has learnt from that tenth
            return holding_out, data
    return args, load_data(cli.data_spec(args, weights, keep_absent_classes=not args.epochs), device)


@cli.repeatable
def train_classifier(args: cli.Args) -> Result:
    """Train one classifier, and test its best epoch."""
    device = distributed.start(args.device)
    weights = starting_weights(args.init, args.pretrained, args.model)
    args = cli.with_model_defaults(args, weights)  # such as the split that it was trained on
    args, data = load_training_data(args, weights, device)
    batches = cli.training_batches(args, data)

    model_spec = cli.model_spec(args, data, weights, DEFAULT_MODEL)
    model = starting_model(model_spec, data, weights)
    is_trained = weights is not None or loads_own_weights(model_spec, model)
    sgd_lr = 0.01 if is_trained else 0.1
    args = cli.with_optimizer_defaults(args, model, batches, is_trained, sgd_lr, has_true_statistics=not args.arch)
    if not args.keep_masks:
        drop_masks(model.net)
    if args.freeze_backbone:
        if weights is None and not is_user_code(args.model or ""):  # a user's function may load weights itself
            raise UserError("--freeze-backbone would freeze random weights; give --init or --pretrained")
        model.freeze_backbone()
    model = to_device(model, device, args.sync_bn, args.early_size)

    criterion = nn.CrossEntropyLoss(label_smoothing=args.label_smoothing)
    objective = cli.build_objective(args, data, criterion)  # adds --mixup, --l1 and --teacher
    method = Masking() if masks_of(model.net) else None  # holds a pruned model's zeros at zero
    if method:
        method.attach(model)
    optimizer = build_optimizer(model, cli.optimizer_spec(args))
    schedule = build_schedule(cli.schedule_spec(args), len(batches))

    run, loop = cli.open_run(args, data), replace(cli.loop_spec(args), keep_start=is_trained and bool(data.val))
    cli.log_setup(model, data)
    if args.bench:
        return run.finish(cli.benchmark(args, model, objective, batches, optimizer, schedule, method))
    write_graph(model, run)
    start: Result = {}
    if is_trained and args.epochs:
        if model.card.untrained_head:
            fit_linear_probe(model, data, args.eval_batch_size)
        start["start_top1"] = evaluate(model.eval(), data.test, args.eval_batch_size).top1

    def validate(model: Classifier) -> dict[str, float]:
        """An epoch's metrics. The loop keeps the epoch of the best val_top1, or else the last."""
        splits = {"val_": data.val, "test_": data.test if args.test_curve else None}
        splits["clean_train_"] = data.train if args.evaluate_train else None
        return evaluate_splits(model, splits, args.eval_batch_size)

    best = train(model, objective, batches, optimizer, schedule, loop, run, evaluate=validate, method=method)

    result = score_on_test(args, best.model, data, run, best.row.get("val_top1")) | start | best.timing
    result |= {key: value for key, value in best.row.items() if key == "epoch" or key.startswith("clean_train_")}
    return run.finish(result)


def main(args: cli.Args) -> Result:
    """Train a classifier, or only score one with --evaluate, or only run one with --predict."""
    if not args.predict and not args.evaluate:
        return train_classifier(args)
    if args.predict:
        args.refuse("--predict takes pictures with no class; run the two apart", "evaluate")
    mode = {"predict"} if args.predict else {"evaluate", "limit_eval", "split_seed"}
    args.ignore("this run trains nothing", *sorted(args.changed - mode - RUN_FLAGS - MODEL_FLAGS - VIEW_FLAGS))
    device = distributed.start(args.device)
    weights = starting_weights(args.init, args.pretrained, args.model)

    if args.predict:
        model, pictures = cli.trained_classifier(args, weights, device), list_pictures(args.predict)
        run = cli.open_run(args, aside=True)
        return run.finish(predict(model, pictures, run.folder / "predictions.csv", args.eval_batch_size, args.tta))
    data = load_test_folder(cli.data_spec(args.replace(dataset=args.evaluate), weights), device)
    model = cli.trained_classifier(args, weights, device, data)
    run = cli.open_run(args, data, aside=True)
    log(f"scoring {model.card.name} on {len(data.test)} pictures, with {data.view.describe()}")
    return run.finish(score_on_test(args, model, data, run))


if __name__ == "__main__":
    cli.launch(flags(), main)
