"""Train a supernet, whose subnets search_ga.py then scores without training each of them.

torchrun --nproc_per_node=4 train_supernet.py                  # an elastic ResNet, on the bundled images
torchrun --nproc_per_node=4 train_supernet.py --space model --model blocks.py:net --dataset cifar10
python train_supernet.py --space model --init hf:timm/resnet18.a1_in1k --dataset photos/ --epochs 0

In the first two, all subnets share the supernet's weights. They train for 12 epochs at --lr 0.2, or at 0.02 from
trained weights. The third network has no Choice modules, so supernet_commands/parts.py trains it, with this script's
sampler.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

from torch import Tensor, nn

from lib import cli, nas
from lib.cli import values
from lib.data import BatchSpec
from lib.genes import Genes
from lib.layers import recalibrate
from lib.models import Predictor
from lib.runs import Result
from lib.schedulers import ScheduleSpec, build_schedule
from lib.tasks import PictureTask
from lib.training import Batch, LoopSpec, Loss, Objective, OptimizerSpec, Row, build_optimizer, train
from lib.utils import UserError, flag_name, log

DEFAULTS = {"epochs": 12, "warmup_epochs": 0.5, "clip_grad": 2.0, "shift": 0, "calibration_images": 1024}
OPENING_EPOCH_SHARES = (0.24, 0.26, 0.36)  # of --epochs: the default of --opening-epochs
PARTS = "supernet_commands/parts.py"


def add_sampler_flags(parser: cli.Parser) -> None:
    """Add the flags that choose each step's subnets."""
    add = cli.flag_adder(parser.add_argument_group("sampler"))
    strategy = "which subnets each step trains (default: sandwich for resnet_nas, else uniform)"
    add("--strategy", ("sandwich", "uniform", "progressive"), None, strategy, used_with="--epochs")
    random_subnets = "random subnets in a step, beside the largest and smallest"
    add("--random-subnets", values.natural, 1, random_subnets, used_with="--strategy sandwich")
    opening = (
        "three epochs: widths start to vary, depths start to vary, all train (default: 24, 26 and 36% of --epochs)"
    )
    add("--opening-epochs", values.non_negative, None, opening, nargs="+", used_with="--strategy progressive")


def flags() -> cli.Parser:
    """Declare this script's own flags, and add the shared groups."""
    parser = cli.Parser(__file__, __doc__)
    add_sampler_flags(parser)
    cli.load_script(PARTS)["add_part_flags"](parser)
    cli.add_supernet_flags(parser)
    return parser


# A sampler returns the subnets of one step. The first learns the labels, and the others learn the first's outputs.


def sandwich(space: nas.Subnets, rng: random.Random, epoch: float, random_subnets: int = 1) -> list[Genes]:
    """Return the largest subnet, some random ones, and the smallest (Yu and Huang 2019)."""
    return [space.largest(), *(space.sample(rng) for _ in range(random_subnets)), space.smallest()]


def uniform(space: nas.Subnets, rng: random.Random, epoch: float) -> list[Genes]:
    """Return one random subnet (Guo et al. 2020)."""
    return [space.sample(rng)]


def progressive(space: nas.Subnets, rng: random.Random, epoch: float, opening: Sequence[float]) -> list[Genes]:
    """Return one random subnet of a growing space (Cai et al. 2020).

    Smaller widths open one by one between the first two epochs of `opening`, and smaller depths between the last two.
    """

    def share_opened(start: float, end: float) -> float:
        return 1.0 if epoch >= end else max(0.0, (epoch - start) / max(end - start, 1e-9))

    return [space.restricted_to_largest(share_opened(*opening[:2]), share_opened(*opening[1:])).sample(rng)]


def choose_sampler(args: cli.Args) -> nas.Sampler:
    """Return the sampler that the flags name."""
    args.set_defaults(strategy="sandwich" if args.model == "resnet_nas" else "uniform")
    if args.strategy == "sandwich":
        return partial(sandwich, random_subnets=args.random_subnets)
    if args.strategy == "uniform":
        return uniform
    args.set_defaults(opening_epochs=[share * args.epochs for share in OPENING_EPOCH_SHARES])
    if len(args.opening_epochs) != 3 or args.opening_epochs != sorted(args.opening_epochs):
        raise UserError("--opening-epochs needs three rising epochs: scales start, depths start, all is open")
    if args.opening_epochs[-1] >= args.epochs > 0:
        log("training ends before --opening-epochs has opened the space, so the small subnets stay untrained")
    return partial(progressive, opening=args.opening_epochs)


@dataclass
class SubnetLosses:
    """The objective. A step's first subnet minimises the loss on the labels, and the others learn its outputs.

    A block that a step skips has no gradient, and the optimiser leaves it alone. The unused slices of a block that runs
    have zero gradient, so weight decay and momentum still move them.
    """

    space: nas.Space
    subnets_of_step: nas.StepSampler
    label_objective: Objective

    @property
    def passes(self) -> int:
        return self.subnets_of_step.count

    def __call__(self, model: nn.Module, batch: Batch, step: int) -> Iterator[Loss]:
        teacher, *students = self.subnets_of_step(step)
        teacher_outputs: list[Tensor] = []

        def run_teacher(images: Tensor) -> Tensor:
            outputs = self.space.run(model, images, teacher)
            teacher_outputs.append(outputs.detach())
            return outputs

        yield from self.label_objective(cast(nn.Module, run_teacher), batch, step)
        for genes in students:
            outputs = self.space.run(model, batch[0], genes)
            loss = self.space.supernet.distillation_loss(outputs, teacher_outputs[0], temperature=1.0)
            yield loss, {"distill_loss": loss / len(students)}


def train_shared_weights(args: cli.Args, task: PictureTask, space: nas.Space, label_objective: Objective) -> Result:
    """Train a supernet whose subnets use its own weights: an elastic ResNet, a network with Choices, or your own."""
    args.set_defaults(**DEFAULTS, lr=0.02 if task.start.weights else 0.2)
    model, batches = space.supernet, task.batches(args.fill(BatchSpec))
    space.draw_calibration_images(task, args.calibration_images)
    if task.data.seen_val and task.start.weights:
        task.validate_by_agreement_with(space.extract(space.largest()))
    val, smallest_key = task.held_out_images(), f"val_smallest_{task.val_metric}"
    subnets_of_step = nas.StepSampler(choose_sampler(args), space, args.seed, len(batches))
    objective = SubnetLosses(space, subnets_of_step, label_objective)
    optimizer = build_optimizer(model, args.fill(OptimizerSpec))
    schedule = build_schedule(args.fill(ScheduleSpec), len(batches))
    loop = args.fill(LoopSpec, find_unused=space.skips_parameters)
    full_space_step = args.opening_epochs[-1] * len(batches) if args.strategy == "progressive" else 0  # a step

    def validate(supernet: Predictor) -> Row:
        trained = space.with_supernet(supernet)
        recalibrate(supernet, space.examples.calibration)  # this is the loop's copy, which is saved with these
        smallest = task.evaluate(trained.extract(space.smallest()), val)
        return task.evaluate(supernet, val).metrics("val_") | {smallest_key: smallest.score}

    def score(row: Row) -> float | None:
        """An epoch can be the result only once every subnet is being trained."""
        total = row[task.val_key] + row[smallest_key]
        return (-total if task.is_error else total) if row["step"] > full_space_step else None

    def save(supernet: Predictor) -> None:
        nas.save_supernet(space.with_supernet(supernet), run.folder / "model.pt", task.data_spec)

    run = cli.open_run(args, task.data, makes_model=loop.trains or bool(task.start.weights))
    best = train(model, objective, batches, optimizer, schedule, loop, run, evaluate=validate, score=score, export=save)
    trained = space.with_supernet(best.model)
    largest, smallest = trained.extract(space.largest()), trained.extract(space.smallest())
    return run.finish(nas.supernet_result(task, best, largest, smallest))


def main(args: cli.Args) -> Result:
    """Load the data and the network, and train its shared weights, or hand it over."""
    task, model, space = cli.open_supernet(args)
    # Any function from a batch's logits and labels to its mean loss will do. Other tasks bring their own.
    criterion = task.criterion(model) or nn.CrossEntropyLoss(label_smoothing=args.label_smoothing)
    parts = cli.load_script(PARTS)
    if space is None:
        return parts["train_parts"](args, task, model, task.objective(criterion), choose_sampler)
    for flag in filter(args.is_changed, parts["PART_FLAGS"]):
        raise UserError(f"leave out {flag_name(flag)}: it is for the parts of a network that has no Choice modules")
    return train_shared_weights(args, task, space, task.objective(criterion))


if __name__ == "__main__":
    cli.launch(flags(), main)
