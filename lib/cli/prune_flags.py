"""The flags that prune.py's commands share."""

from argparse import BooleanOptionalAction as Switch
from typing import Any

from . import values as v
from .flags import (
    add_data_flags,
    add_head_flags,
    add_latency_flags,
    add_model_flags,
    add_objective_flags,
    add_repeat_flags,
    add_run_flags,
    add_training_flags,
)
from .parser import Parser

__all__ = ["add_pruning_flags", "add_target_flags"]

DEFAULT_MODEL = "lenet5"
PATTERNS = "weight, row (of a kernel), kernel, filter, column, a block such as 4x4, or N:M such as 2:4"


def add_target_flags(parser: Parser, more_patterns: tuple[str, ...] = (), **sparsity: Any) -> None:
    """For commands that mask weights. `sparsity` changes that flag's declaration."""
    add = parser.add_argument_group("what to prune").add_argument
    usual: dict[str, Any] = {"default": 0.9, "help": "the fraction removed"}
    add("--sparsity", type=v.fraction, metavar="S", **usual | sparsity)
    add("--linear-sparsity", type=v.fraction, metavar="S", help="the linear layers' own; unset: one budget for all")
    add("--ratios", type=v.path, metavar="FILE", help="each layer's own sparsity, in YAML; other layers stay dense")
    add(
        "--allocation",
        type=str.lower,
        choices=("global", "uniform", "erk"),
        help="how layers share the budget; unset: global for single weights, else uniform",
    )
    add("--pattern", type=v.pattern(*more_patterns), default="weight", help=", ".join((*more_patterns, PATTERNS)))
    add("--min-density", type=v.fraction, default=0.0, metavar="F", help="the least that any layer keeps")
    add("--dense-classifier", action=Switch, default=False, help="leave the last layer dense")
    add("--prune-biases", action=Switch, default=False, help="prune biases too")
    add("--prune-batchnorm", action=Switch, default=False, help="prune BatchNorm scales too")
    add(
        "--prune-shortcuts",
        action=Switch,
        default=False,
        help="give identity shortcuts a weight a channel, and prune it",
    )


def add_pruning_flags(parser: Parser, pretrain_epochs: int | None = 0, exclude: bool = True) -> None:
    """All that every command has. Unset `pretrain_epochs` are for commands that need a trained network."""
    group = parser.add_argument_group("pruning")
    add = group.add_argument
    if exclude:
        add("--exclude", nargs="+", metavar="NAME", help="leave these layers whole: names, or patterns such as 'fc*'")
    unset = "; unset: 0 with starting weights, else 3" if pretrain_epochs is None else ""
    add("--pretrain-epochs", type=v.natural, default=pretrain_epochs, metavar="N", help=f"dense training first{unset}")
    add("--pretrain-lr", type=v.positive, default=0.05, metavar="LR", help="its peak rate, under SGD and cosine decay")
    add_latency_flags(group)
    add_model_flags(parser, DEFAULT_MODEL)
    add_head_flags(parser)
    add_objective_flags(parser)
    add_repeat_flags(parser)
    add_data_flags(parser)
    add_training_flags(parser)
    add_run_flags(parser)
    parser.set_defaults(lr=0.05, nesterov=True)
