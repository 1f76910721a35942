"""The flags that prune.py's commands share."""

from typing import Any

from . import values as v
from .args import Args
from .flags import (
    add_data_flags,
    add_head_flags,
    add_latency_flags,
    add_model_flags,
    add_objective_flags,
    add_repeat_flags,
    add_run_flags,
    add_training_flags,
    shared_group,
)
from .help import flag_adder
from .parser import Parser

PRETRAIN_LR = "peak learning rate of --pretrain-epochs, by SGD (default: 0.05; trained weights are fine-tuned)"
DEFAULT_MODEL = "lenet5"
PATTERNS = "weight, row (of a kernel), kernel, filter, column, a block such as 4x4, or N:M such as 2:4"


def add_target_flags(parser: Parser, more_patterns: tuple[str, ...] = (), **sparsity: Any) -> None:
    """Add the flags that `sparsity_target` reads. `sparsity` changes the declaration of --sparsity."""
    add, patterns = shared_group(parser, "what to prune"), ", ".join((*more_patterns, PATTERNS))
    several = {} if "nargs" in sparsity else {"action": v.Target}  # with `nargs`, the script gets the whole list
    add("--sparsity", v.fraction, **{"default": 0.9, "help": "share of the weights to remove"} | several | sparsity)
    add("--linear-sparsity", v.fraction, None, "a separate sparsity for the linear layers (default: one for all)")
    add("--ratios", v.source, None, "YAML file of each layer's own sparsity; the layers that it omits stay dense")
    sharing = "how the layers share the sparsity; if unset, global for single weights and else uniform"
    add("--allocation", ("global", "uniform", "erk"), None, sharing)
    add("--pattern", v.pattern(*more_patterns), "weight", f"the unit that is removed: {patterns}")
    add("--min-density", v.fraction, 0.0, "share of its weights that every layer keeps at least")
    add("--dense-classifier", bool, False, "leave the last layer dense")
    add("--prune-biases", bool, False, "prune the biases too")
    add("--prune-batchnorm", bool, False, "prune the BatchNorm scales too")
    add("--prune-shortcuts", bool, False, "give identity shortcuts one weight per channel, and prune those too")
    parser.shown |= {"sparsity", "allocation", "pattern"}


def pretrain_epochs_of(args: Args) -> int:
    """Return --pretrain-epochs. Where it is unset, a model with no starting weights is trained for three epochs."""
    return (0 if args.init or args.pretrained else 3) if args.pretrain_epochs is None else args.pretrain_epochs


def _hold_steps(args: Args) -> None:
    if pretrain_epochs_of(args):
        args.hold("it would outdate the stages that are done", "max_steps")


def add_pruning_flags(parser: Parser, pretrain_epochs: int | None = 0, exclude: bool = True) -> None:
    """Add the flags that every command has. `pretrain_epochs` is None for one that needs a trained network."""
    group = parser.add_argument_group("pruning")
    add, unset = (
        flag_adder(group),
        " (default: 0 with starting weights, 10 for a LeNet, else 3)" * (pretrain_epochs is None),
    )
    if exclude:
        add("--exclude", str, None, "layers to leave whole: names, or patterns like 'fc*'", nargs="+", metavar="NAME")
    add("--pretrain-epochs", v.natural, pretrain_epochs, f"epochs of dense training before pruning{unset}")
    add = flag_adder(group, shared=True)
    add("--pretrain-lr", v.positive, None, PRETRAIN_LR)
    add_latency_flags(group)
    add_model_flags(parser, DEFAULT_MODEL)
    add_head_flags(parser)
    add_objective_flags(parser)
    add_repeat_flags(parser)
    add_data_flags(parser)
    add_training_flags(parser)
    add_run_flags(parser)
    parser.set_defaults(nesterov=True)
    parser.checks.append(_hold_steps)
