"""Setting the training of a supernet up from its flags: its data, its network and its space."""

from dataclasses import replace

from .. import distributed, nas
from ..layers import open_choices
from ..models import Predictor, Weights, elastic_options, load_space, space_of, starting_model
from ..tasks import LOSS_TERM_FLAGS, PictureTask, StartSpec, picture_tasks, read_start
from ..utils import UserError, values
from .args import Args
from .groups import add_run_flags, add_task_flags, add_training_flags
from .parser import Parser, flag_adder

UNUSED_FLAGS = ("arch", "width_factor", "test_curve", *LOSS_TERM_FLAGS)  # of a task's flags


def add_supernet_flags(parser: Parser) -> None:
    """Add the flags that the training of every kind of supernet has."""
    add = flag_adder(parser.add_argument_group("supernet"))
    spaces = "model, nas-bench-macro, one that you have added, or for resnet_nas tiny, cifar, resnet50 or a file"
    add("--space", values.space, None, f"search space: {spaces} (default: that of --model or --init, or tiny)")
    calibration = "training images to calibrate a subnet (default: up to 1024)"
    add("--calibration-images", values.positive_int, None, calibration)
    add_task_flags(parser, picture_tasks(), without=UNUSED_FLAGS)
    add_training_flags(parser)
    add_run_flags(parser)
    parser.set_defaults(nesterov=True, temperature=10.0)
    parser.set_defaults(epochs=None, lr=None, warmup_epochs=None, shift=None, val_fraction=None)


def _network_defaults(args: Args, weights: Weights | None) -> dict[str, str]:
    """Return a --model and a --space that agree."""
    if args.space == "nas-bench-macro":
        if args.model not in (None, args.space):
            raise UserError("--space nas-bench-macro has its own network; for that of --model, give --space model")
        return {"model": args.space}
    is_elastic = args.model == "resnet_nas" or (not args.model and (not weights or elastic_options(weights)))
    if args.space in ("model", *nas.SPACES) or not (args.space or is_elastic):
        if not (args.model or weights):
            raise UserError(f"--space {args.space or 'model'} needs a network; give --init WEIGHTS or --model")
        return {"space": "model"}
    if args.model not in (None, "resnet_nas"):
        raise UserError(
            f"--space {args.space} is for resnet_nas; to search {args.model}, give --space model, or one that you added"
        )
    return {"model": "resnet_nas"}


def _elastic_resnet(args: Args, task: PictureTask) -> nas.ResNetSpace:
    """Return the space of a resnet_nas, whose supernet is fresh or grown from the starting weights."""
    weights, spec = task.start.weights, task.model_spec
    choices = space_of(weights, args.space)[0] if weights else load_space(args.space or "tiny")
    spec = replace(spec, options=choices.options(choices.largest()) | spec.options, supernet=True)
    spec = replace(spec, **args.only("calibration_images"))
    return nas.ResNetSpace(task.starting_model(starting_model(spec, task.data, weights), needs_accuracy=False), choices)


def open_supernet(args: Args) -> tuple[PictureTask, Predictor, nas.Space | None]:
    """Start the processes, and return the task, the network and its space of shared weights.

    An ordinary network, with no Choice modules, has no such space. Its parts are searched.
    """
    device = distributed.start(args.device)
    start = read_start(args.fill(StartSpec), picture_tasks())
    args.set_defaults(**_network_defaults(args, start.weights))
    start = replace(start, spec=args.fill(StartSpec))
    args.set_defaults(**{"val_fraction": 0.1} | start.defaults)  # such as the split that its weights were trained on
    is_model, spec = args.space == "model", args.fill(start.task.Spec, test_curve=False)
    task = picture_tasks()[args.task](spec, start, device, keep_absent_classes=is_model, accept_unlabelled=is_model)
    if not task.data.seen_val:
        task.held_out_images()
    if args.space not in ("model", "nas-bench-macro", *nas.SPACES):
        elastic = _elastic_resnet(args, task)
        return task, elastic.supernet, elastic
    model = task.starting_model()
    if args.space in nas.SPACES:
        return task, model, nas.users_space(args.space, model)
    if not open_choices(model.net):
        return task, model, None
    if task.data.is_unlabelled:
        raise UserError("a network of Choices trains on labels; give --dataset a folder of pictures for each class")
    return task, model, nas.ChoiceSpace(model)
