"""Learn a gate for each channel while the original teaches, then remove the channels whose gates have shut.

    python prune.py distill --init runs/train_cifar/latest                       # keeps the best model of each size
    python prune.py distill --init runs/train_cifar/latest --max-params 25%

With a budget, --epochs is the most that any one phase takes. To distil into another network, see train_cifar.py
--teacher.
"""

import copy
from dataclasses import replace
from functools import partial

from torch import nn

from lib import cli, distributed, pruning
from lib.cli import values
from lib.data import BatchSpec
from lib.profiling import BenchSpec, Budget, BudgetSpec, benchmark, cost_of
from lib.runs import Result
from lib.schedulers import ScheduleSpec, build_schedule
from lib.shipping import Shipper, ShippingSpec, ship_pruned
from lib.tasks import PretrainSpec, StartSpec, pretrain, read_start
from lib.training import (
    Distillation,
    DistillationSpec,
    LoopSpec,
    OptimizerSpec,
    TrainingSetup,
    build_optimizer,
)
from lib.utils import UserError


def flags() -> cli.Parser:
    """Declare this script's own flags, and add the shared groups."""
    parser = cli.Parser(__file__, __doc__)
    add = cli.flag_adder(parser.add_argument_group("gates"))
    add("--gate-weight", values.non_negative, 1.0, "weight of the penalty on the share of open gates")
    add(
        "--regate-patience",
        values.natural,
        2,
        "over the budget: epochs with no new best before new gates are trained",
        needs="--max-params",
    )
    add(
        "--patience",
        values.positive_int,
        4,
        "within the budget: epochs with no new best before the rate falls",
        needs="--max-params",
    )
    add(
        "--gate-rounds",
        values.positive_int,
        20,
        "rounds of gates, after which the lowest channels are removed anyway",
        needs="--max-params",
    )
    parser.add_flags(BudgetSpec, without=("max_macs", "max_latency_ms"), action=values.Target)
    parser.add_flags(pruning.Exclusion)
    cli.add_pruning_flags(parser)
    parser.set_defaults(optimizer="adam", lr=3e-4, weight_decay=0.0, schedule="constant", val_fraction=None)
    return parser


@cli.repeatable
def main(args: cli.Args) -> Result:
    """Train gates under the teacher, and remove the channels that they shut."""
    device = distributed.start(args.device)
    start = read_start(args.fill(StartSpec))
    args.set_defaults(**start.defaults)  # such as the split that its weights were trained on
    args.set_defaults(val_fraction=0.1)
    task = args.once("task", lambda: start.task(args.fill(start.task.Spec), start, device))
    model, batches = task.starting_model(), task.batches(args.fill(BatchSpec))
    criterion = nn.CrossEntropyLoss(label_smoothing=args.label_smoothing)  # or any function of (logits, labels)
    objective = task.objective(criterion)  # with --mixup, --l1 and --teacher
    make_optimizer = partial(build_optimizer, spec=args.fill(OptimizerSpec))  # from a model to its optimiser
    schedule = build_schedule(args.fill(ScheduleSpec), len(batches))
    training = TrainingSetup(batches, objective, make_optimizer, schedule, args.fill(LoopSpec), task.validate)

    if not task.has_held_out or not args.epochs:
        raise UserError("gates are learned by training and judged on held-out images; raise --epochs or --val-fraction")
    if args.ema:
        raise UserError("leave out --ema: an average of gates that open and shut is no network")
    parts = pruning.Parts.find(model, pruning.PartSpec(args.exclude, remove=["channels"], width_multiple=1))
    budget = Budget.of(args.fill(BudgetSpec), cost_of(model))
    budget.require(parts.cost(parts.smallest()))
    if args.max_params:
        args.hold("it would outdate the phases that are done", "epochs", "max_steps")

    run = cli.open_run(args, task.data)
    model = pretrain(args.fill(PretrainSpec), task, model, objective, batches, run)
    original = copy.deepcopy(model).eval()
    if not args.teacher:
        training = replace(training, objective=Distillation(objective, original, args.fill(DistillationSpec)))
    if args.bench:
        gates = pruning.ChannelGates(parts.groups, budget.params)
        gates.attach(model)
        bench, optimizer = args.fill(BenchSpec), make_optimizer(model)
        return run.finish(
            benchmark(bench, model, training.objective, batches, optimizer, schedule, training.loop, gates)
        )

    metrics = task.measure("start", original) | {"left_whole": list(parts.left_whole), "max_params": budget.params}
    patience = args.only("regate_patience", "patience", "gate_rounds")
    phases = pruning.GatePhases(training, run, args.gate_weight, args.exclude, **patience)
    if budget.params is None:
        best = phases.without_budget(model, parts.groups)
    else:
        best = training.with_loop(epochs=0).fit(phases.to_budget(model, budget.params), pruning.Masking(), run)
        metrics |= phases.totals()
    distributed.on_main(lambda: pruning.write_widths(original, best.model, run.folder))
    result, shipper = task.test(best, run.folder) | metrics, Shipper(task, original, args.fill(ShippingSpec))
    return run.finish(ship_pruned(shipper, best.model, result, run))


if __name__ == "__main__":
    cli.launch(flags(), main)
