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
from lib.models import starting_weights
from lib.profiling import count
from lib.runs import Result
from lib.schedulers import build_schedule
from lib.training import TrainingSetup, build_optimizer
from lib.utils import UserError


def flags() -> cli.Parser:
    """Declare this script's own flags, and add the shared groups."""
    parser = cli.Parser(__file__, __doc__)
    add = cli.flag_adder(parser.add_argument_group("gates"))
    budget = "budget of parameters: such as 300k, or 25% of the starting model's"
    add("--max-params", values.budget, None, budget, action=values.Target)
    add("--gate-weight", values.non_negative, 1.0, "weight of the penalty on the share of open gates")
    add("--regate-patience", values.natural, 2, "over the budget: epochs with no new best before new gates are trained")
    add("--patience", values.positive_int, 4, "within the budget: epochs with no new best before the rate falls")
    add("--gate-rounds", values.positive_int, 20, "rounds of gates, after which the lowest channels are removed anyway")
    cli.add_pruning_flags(parser, pretrain_epochs=None)
    parser.set_defaults(optimizer="adam", lr=3e-4, weight_decay=0.0, schedule="constant", val_fraction=None)
    return parser


@cli.repeatable
def main(args: cli.Args) -> Result:
    """Train gates under the teacher, and remove the channels that they shut."""
    device = distributed.start(args.device)
    weights = starting_weights(args.init, args.pretrained, args.model)
    args = cli.with_model_defaults(args, weights)  # such as the split that it was trained on
    args = args.with_defaults(val_fraction=0.1)
    data = cli.load_dataset(args, weights, device)
    batches, evaluator = cli.training_batches(args, data), cli.build_evaluator(args, data)
    model = cli.load_or_build_model(args, data, weights, device)
    objective = cli.build_objective(args, data, nn.CrossEntropyLoss(label_smoothing=args.label_smoothing))
    make_optimizer = partial(build_optimizer, spec=cli.optimizer_spec(args))  # from a model to its optimiser
    schedule = build_schedule(cli.schedule_spec(args), len(batches))
    training = TrainingSetup(batches, objective, make_optimizer, schedule, cli.loop_spec(args), evaluator.validate)

    if not (data.val or data.seen_val) or not args.epochs:
        raise UserError("gates are learned by training and judged on held-out images; raise --epochs or --val-fraction")
    args.refuse("an average of gates that open and shut is no network", "ema")
    groups, left_whole = pruning.find_groups(model, args.exclude)
    max_params = None
    if args.max_params:
        args.hold("it would outdate the phases that are done", "epochs", "max_steps")
        max_params = max(1, values.resolve_budget(args.max_params, count(model, model.example())["params"]))
        pruning.WidthChooser(groups, pruning.CostFormula(model, groups), multiple=1).require({"params": max_params})
    else:
        args.refuse("it is for --max-params", "regate_patience", "patience", "gate_rounds")

    run = cli.open_run(args, data)
    model = cli.pretrain(args, model, objective, batches, evaluator, run)
    original = copy.deepcopy(model).eval()
    training = replace(training, objective=cli.with_teacher(args, objective, original))
    if args.bench:
        gates = pruning.ChannelGates(groups, max_params)
        gates.attach(model)
        optimizer = make_optimizer(model)
        return run.finish(cli.benchmark(args, model, training.objective, batches, optimizer, schedule, gates))

    metrics = evaluator.measure("start", original) | {"left_whole": left_whole, "max_params": max_params}
    patience = args.only("regate_patience", "patience", "gate_rounds")
    phases = pruning.GatePhases(training, run, args.gate_weight, args.exclude, **patience)
    if max_params is None:
        best = phases.without_budget(model, groups)
    else:
        best = training.with_loop(epochs=0).fit(phases.to_budget(model, max_params), pruning.Masking(), run)
        metrics |= phases.totals()
    distributed.on_main(lambda: pruning.write_widths(original, best.model, run.folder))
    result = evaluator.test(best, run.folder) | metrics
    return run.finish(result | pruning.report_savings(best.model, cli.stopwatch(args, original), run.folder))


if __name__ == "__main__":
    cli.launch(flags(), main)
